"""Giving up honestly: what the solver raises where it cannot prove an answer in good time."""

from __future__ import annotations


class Undecided(Exception):
    """No exact answer is in reach. The message says why, as a clause."""


class Budget:
    """A cap on work, counted in steps so that answers never depend on the machine."""

    def __init__(self, steps: int, reason: str) -> None:
        self.left, self.reason = steps, reason

    def spend(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise Undecided(self.reason)
