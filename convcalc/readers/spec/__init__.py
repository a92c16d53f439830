"""YAML specs and one-line layers."""
