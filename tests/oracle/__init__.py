"""Random networks, and what real torch makes of them. Nothing here imports convcalc."""
