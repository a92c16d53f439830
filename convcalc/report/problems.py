"""Errors, failed expectations and warnings in one form, each with its place and fix."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, floor, isfinite
from typing import Any, Literal, NamedTuple

from convcalc import limits
from convcalc.errors import Error, Place, ShapeError, SpecError
from convcalc.graph import Expectation
from convcalc.readers.spec.expectations import ANY, expectations_of
from convcalc.report.expect import Outcome, outcomes, spelt_out
from convcalc.report.rows import Figures
from convcalc.shapes import Dim, N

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


def unmet(row: Figures, conditions: Sequence[Any]) -> list[Problem]:
    expectations = expectations_of(conditions, {}, None if row.kind == "network" else row.name)
    if not expectations:
        raise SpecError("expect() was given nothing to check")
    return failures(row, outcomes(row, expectations))


def failures(report: Figures | None, found: Sequence[Outcome]) -> list[Problem]:
    """Finding a cause walks the whole network, so only the first few get one."""
    failed = enumerate(outcome for outcome in found if not outcome.passed)
    return [_failure(report if n < limits.EXPLAINED else None, outcome) for n, outcome in failed]


def _failure(report: Figures | None, outcome: Outcome) -> Problem:
    """An unmet expectation, with a fix if it is on the output's shape or on causality."""
    expectation = outcome.expectation
    problem = Problem(
        "failed", "expect", str(outcome), expectation.place, expectation.layer, outcome=outcome
    )
    if report is None:
        return problem
    if expectation.key == "output":
        return problem._replace(fix=_output_fix(_row_of(report, expectation), expectation))
    allowed = _allowed_lookahead(expectation, report)
    if allowed is None:
        return problem
    return _with_leak(problem, _row_of(report, expectation), expectation, allowed)


def _with_leak(problem: Problem, row: Figures, expectation: Expectation, allowed: int) -> Problem:
    """With the layer at which the row begins to read more than `allowed` steps ahead, and a fix."""
    from convcalc.analysis.lint.leaks import find_leak

    covered = row.timed if expectation.key == "causal" else [(row.network, row.tensor)]
    # Certain leaks come first: they say more than those that a bound only leaves possible.
    for network, tensor in sorted(covered, key=lambda pair: pair[0].causal(pair[1]) is not False):
        if leak := find_leak(network, tensor, allowed):
            graph = network.graph
            node, way = graph.nodes[leak.node], ""
            if len(graph.inputs) > 1:
                way += f" from {graph.input.name}"
            if len(covered) > 1 and len(network.outputs) > 1:
                way += f" to outputs.{next(o.name for o in network.outputs if o.tensor == tensor)}"
            place = f" ({node.place})" if node.place else ""
            begins = f"the leak{way} begins at {node.name}{place}: {leak.witness}"
            cause, fix = leak.advise()
            return problem._replace(details=[begins] if fix else [begins, cause], fix=fix)
    if expectation.key == "lookahead" and expectation.condition.operator == "=":
        from convcalc.analysis.lint.leak_fixes import less_delay_for

        return problem._replace(fix=less_delay_for(row.network, row.tensor, allowed))
    return problem


def _row_of(report: Figures, expectation: Expectation) -> Figures:
    return report.rows.find(expectation.layer) if expectation.layer else report


def _output_fix(row: Figures, expectation: Expectation) -> str | None:
    """For a pattern of sizes and wildcards. A wildcard keeps the size that is there."""
    from convcalc.analysis.fixes.resizing import output_fix

    comparison, pattern, _ = expectation.condition
    network, shape = row.network, row.network.tensor(row.tensor).shape
    if comparison != "=" or not isinstance(pattern, tuple):
        return None
    wanted: list[Dim] = []
    for axis, part in enumerate(spelt_out(pattern, len(shape))):
        if part == ANY and axis < len(shape):
            wanted.append(shape[axis])
        elif part != ANY and part.operator == "=" and part.value == N and "N" in network.layout:
            wanted.append(network.input[network.layout.index("N")])
        elif part != ANY and part.operator == "=" and type(part.value) is int:
            wanted.append(part.value)
        else:
            return None
    return output_fix(network.graph, network.fitted, row.tensor, tuple(wanted))


def _allowed_lookahead(expectation: Expectation, report: Figures) -> int | None:
    """The most that an output may read ahead, if that is what the expectation limits."""
    comparison, value, milliseconds = expectation.condition
    if expectation.key == "causal":
        return 0 if value == (comparison == "=") else None
    if expectation.key not in ("lookahead", "lookahead_ms") or isinstance(value, tuple):
        return None
    if comparison not in ("=", "<", "<=") or not isfinite(value):
        return None
    if milliseconds or expectation.key == "lookahead_ms":
        value = value * (report.network.rate or 0) / 1000
    return int(ceil(value) - 1 if comparison == "<" else floor(value))


def advice(report: Figures) -> list[Problem]:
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
        for finding in report.rows.findings
    ]
