"""Random networks, and what real torch makes of them. Nothing here imports convcalc."""

from tests.layers.oracle import arguments  # noqa: F401  (it fills the register)
