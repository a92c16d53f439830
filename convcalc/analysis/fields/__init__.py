"""The field engine: which inputs each tensor reads along the position axes of one input."""
