"""The trace that the library returns."""

from __future__ import annotations

from convcalc.analysis.trace import Trace
from convcalc.report.display import Displayed


class NamedTrace(Trace, Displayed):
    """A finished trace, with the name of the row that it speaks of."""

    def __init__(self, trace: Trace, name: str) -> None:
        vars(self).update(vars(trace))
        self.name = name

    def __repr__(self) -> str:
        return f"<trace of {self.name}: at={self.at}, total={self.total}>"
