"""The fix for a layer that does not fit."""

from __future__ import annotations

from convcalc.analysis.shapes import Rejection
from convcalc.graph import Graph


def fix_for(graph: Graph, rejection: Rejection) -> str | None:
    return rejection.misfit.fix
