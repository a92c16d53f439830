"""Fixes: edits of the graph, each tried before it is put into words."""
