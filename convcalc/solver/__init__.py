"""Solving backwards: which input sizes work, which setting meets a target, and how to tile."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convcalc.solver.frame import nearest_sizes
    from convcalc.solver.solution import Solution
    from convcalc.solver.solving import solve

__all__ = ["Solution", "nearest_sizes", "solve"]

# Loaded on first use, so that an ordinary error pays for the hint alone.
_HOMES = {"Solution": "solution", "nearest_sizes": "frame", "solve": "solving"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
