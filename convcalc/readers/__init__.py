"""Everything that a network can be read from, each lowered to a graph."""
