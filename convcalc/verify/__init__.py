"""Comparison with real torch, which is imported only when a comparison runs."""
