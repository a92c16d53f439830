"""Lowering operations to layers, for any reader that sees them one by one. It needs no torch."""
