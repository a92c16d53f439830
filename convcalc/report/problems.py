"""Errors, failed expectations and warnings in one form, each with its place and fix."""

from __future__ import annotations

from collections.abc import Sequence
from math import floor, isfinite
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from convcalc.errors import Error, Place, ShapeError, SpecError
from convcalc.graph import Expectation
from convcalc.readers.spec.expectations import expectations_of
from convcalc.report.expect import Outcome, outcomes

if TYPE_CHECKING:
    from convcalc.report.report import Report
    from convcalc.report.rows import Row

Level = Literal["error", "failed", "warning", "note"]


class Problem(NamedTuple):
    level: Level
    code: str
    message: str
    place: Place | None = None
    layer: str | None = None
    fix: str | None = None
    details: Sequence[str] = ()
    outcome: Outcome | None = None

    def lines(self) -> list[str]:
        return [self.message, *self.details, *([f"fix: {self.fix}"] if self.fix else [])]

    def fails(self, strict: bool) -> bool:
        return self.level in ("error", "failed") or (strict and self.level == "warning")


def problem_of(error: Error, details: Sequence[str] = ()) -> Problem:
    code, layer = ("shape", error.layer) if isinstance(error, ShapeError) else ("spec", None)
    return Problem("error", code, error.problem, error.place, layer, error.fix, details)


def unmet(row: Row, conditions: Sequence[Any]) -> list[Problem]:
    expectations = expectations_of(conditions, {}, None if row is row.report else row.name)
    if not expectations:
        raise SpecError("expect() was given nothing to check")
    return [failure(row.report, o) for o in outcomes(row.report, expectations) if not o.passed]


def failure(report: Report | None, outcome: Outcome) -> Problem:
    expectation = outcome.expectation
    problem = Problem(
        "failed", "expect", str(outcome), expectation.place, expectation.layer, outcome=outcome
    )
    allowed = _allowed_lookahead(expectation, report) if report else None
    if report is None or allowed is None:
        return problem
    from convcalc.analysis.lint.leaks import find_leak

    leak = find_leak(report.network, report.row(expectation.layer).source, allowed)
    if leak is None:
        return problem
    node = report.network.graph.nodes[leak.node]
    begins = f"the leak begins at {node.name}" + (f" ({node.place})" if node.place else "")
    return problem._replace(details=(f"{begins}: {leak.witness}",), fix=leak.fix)


def _allowed_lookahead(expectation: Expectation, report: Report) -> int | None:
    """The most that an output may read ahead, if that is what the expectation limits."""
    comparison, value, milliseconds = expectation.condition
    if expectation.key == "causal":
        return 0 if value == (comparison == "=") else None
    if expectation.key not in ("lookahead", "lookahead_ms") or isinstance(value, tuple):
        return None
    if comparison not in ("=", "<", "<=") or not isfinite(value):
        return None
    if milliseconds or expectation.key == "lookahead_ms":
        value = value * (report.network.graph.rate or 0) / 1000
    return int(-floor(-value) - 1 if comparison == "<" else floor(value))


def advice(report: Report) -> list[Problem]:
    nodes = report.network.graph.nodes
    return [
        Problem(
            "warning" if finding.is_warning else "note",
            finding.code,
            f"{nodes[finding.node].name}: {finding.message} [{finding.code}]",
            nodes[finding.node].place,
            nodes[finding.node].name,
            finding.fix,
        )
        for finding in report.findings
    ]
