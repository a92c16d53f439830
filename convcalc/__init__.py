"""Shapes, receptive fields and causality of PyTorch networks, without importing torch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convcalc.errors import Error, ShapeError, SpecError
from convcalc.report.display import Displayed, Form

if TYPE_CHECKING:
    from convcalc.checking import check
    from convcalc.diffing.comparing import diff
    from convcalc.examples import example
    from convcalc.library import analyze
    from convcalc.output.plot import plot
    from convcalc.report.report import Report, Row
    from convcalc.solver.solving import solve
    from convcalc.streaming.planning import stream
    from convcalc.writers import convert

__version__ = "0.2.0"
__all__ = [
    "Error",
    "Report",
    "Row",
    "ShapeError",
    "SpecError",
    "analyze",
    "check",
    "convert",
    "diff",
    "example",
    "plot",
    "solve",
    "stream",
]

# Loaded on first use, so that a command pays only for what it runs.
_HOMES = {
    "Report": "convcalc.report.report",
    "Row": "convcalc.report.report",
    "analyze": "convcalc.library",
    "check": "convcalc.checking",
    "convert": "convcalc.writers",
    "diff": "convcalc.diffing.comparing",
    "example": "convcalc.examples",
    "plot": "convcalc.output.plot",
    "solve": "convcalc.solver.solving",
    "stream": "convcalc.streaming.planning",
}


def _render(result: Any, form: Form) -> str:
    from convcalc.output.notebook import render

    return render(result, form)


def _planned(row: Any, path: str) -> Any:
    from convcalc.planned import figure

    return figure(row, path)


Displayed.render, Displayed.planned = _render, _planned


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'convcalc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
