"""Everything that can be wrong with one network, gathered for `show`, `check` and pytest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import floor, isfinite
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from convcalc.errors import Error, Place, ShapeError, SpecError, unknown
from convcalc.graph import Expectation, Graph
from convcalc.report.expect import Outcome, outcomes, rejection_outcome
from convcalc.report.report import Report
from convcalc.report.rows import Row
from convcalc.sources.expectations import expectations_of

if TYPE_CHECKING:
    from convcalc.verify import Verification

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


class Verdict(NamedTuple):
    report: Report | None  # of the layers that fit
    error: Error | None
    outcomes: Sequence[Outcome] = ()
    problems: Sequence[Problem] = ()
    verification: Verification | None = None

    def status(self, strict: bool) -> int:
        if self.error and self.error.exit_status > 1:
            return self.error.exit_status
        return int(any(problem.fails(strict) for problem in self.problems))


def problem_of(error: Error, details: Sequence[str] = ()) -> Problem:
    code, layer = ("shape", error.layer) if isinstance(error, ShapeError) else ("spec", None)
    return Problem("error", code, error.problem, error.place, layer, error.fix, details)


def judge(
    analyse: Callable[[], Report],
    expectations: Sequence[Expectation],
    advise: bool = True,
    verify: Callable[[Report], Verification] | None = None,
) -> Verdict:
    """Analyse, and test the expectations. `advise` also looks for warnings and notes."""
    error, report = None, None
    try:
        report = analyse()
    except ShapeError as rejection:
        error, report = rejection, rejection.report
    if error is None and report:
        found = outcomes(report, expectations)
        problems = [failure(report, outcome) for outcome in found if not outcome.passed]
        problems += advice(report) if advise else ()
    else:
        assert error
        found, problems = _after_rejection(error, expectations)
    verification = verify(report) if verify and report else None
    for layer, message in verification.disagreements if verification else ():
        nodes = report.network.graph.nodes if report else ()
        place = next((node.place for node in nodes if node.name == layer), None)
        problems.append(
            Problem("error", "verify", f"torch disagrees at {layer}: {message}", place, layer)
        )
    return Verdict(report, error, found, problems, verification)


def unmet(row: Row, conditions: Sequence[Any]) -> list[Problem]:
    expectations = expectations_of(conditions, {}, None if row is row.report else row.name)
    if not expectations:
        raise SpecError("expect() was given nothing to check")
    return [failure(row.report, o) for o in outcomes(row.report, expectations) if not o.passed]


def _after_rejection(
    error: ShapeError, expectations: Sequence[Expectation]
) -> tuple[list[Outcome], list[Problem]]:
    network = error.report.network if error.report else None
    if network:
        _check_names(network.graph, expectations)
    found = [rejection_outcome(e, error.layer) for e in expectations if e.key == "rejected"]
    if not (found and all(outcome.passed for outcome in found)):
        from convcalc.solver import nearest_sizes

        sizes = nearest_sizes(network) if network else None
        problems = [problem_of(error, [sizes] if sizes else ())]
        return found, problems + [failure(None, outcome) for outcome in found if not outcome.passed]
    # The rejection was wanted, so whatever else is expected has to hold before it.
    reached = (
        {row.name for row in (*error.report.layers, *error.report.blocks)} if error.report else ()
    )
    for expectation in expectations:
        if error.report and expectation.layer in reached:
            found += outcomes(error.report, [expectation])
        elif expectation.key != "rejected":
            found.append(Outcome(expectation, False, f"a rejection at {error.layer}"))
    return found, [failure(None, outcome) for outcome in found if not outcome.passed]


def _check_names(graph: Graph, expectations: Sequence[Expectation]) -> None:
    names = {node.name for node in graph.nodes} | {block.name for block in graph.blocks}
    for expectation in expectations:
        layer = expectation.layer
        if layer is not None and layer not in names and layer.rpartition(".")[0] not in names:
            raise unknown("layer", layer, sorted(names)[:2000], expectation.place)


def failure(report: Report | None, outcome: Outcome) -> Problem:
    expectation = outcome.expectation
    problem = Problem(
        "failed", "expect", str(outcome), expectation.place, expectation.layer, outcome=outcome
    )
    allowed = _allowed_lookahead(expectation, report) if report else None
    if report is None or allowed is None:
        return problem
    from convcalc.analysis.leak import find_leak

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
