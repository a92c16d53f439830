"""Everything that can be wrong with one network, gathered for `show` and `check`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from convcalc.errors import Error, ShapeError
from convcalc.graph import Expectation
from convcalc.report.expect import Outcome, check_names, outcomes, rejection_outcome
from convcalc.report.problems import Problem, advice, failures, problem_of
from convcalc.report.report import Report

if TYPE_CHECKING:
    from convcalc.verify import Verification

ASSUMED = "assumed"  # the code of a note that is printed even beside a bare value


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


def judge(
    analyse: Callable[[], Report],
    expectations: Sequence[Expectation],
    advise: bool = True,
    verify: Callable[[Report], Verification] | None = None,
) -> Verdict:
    """Analyse, and test the expectations. `advise` also looks for warnings and notes."""
    error = None
    report: Report | None
    try:
        report = analyse()
    except ShapeError as rejection:
        error, report = rejection, rejection.report
        found, problems = _after_rejection(rejection, expectations)
    else:
        found = outcomes(report, expectations)
        problems = failures(report, found)
        problems += advice(report) if advise else ()
    verification = None
    if verify and report:
        verification = verify(report)
        problems += _disagreements(report, verification)
    assumptions = dict.fromkeys(report.network.graph.assumptions if report else ())
    assumptions |= dict.fromkeys(one for outcome in found for one in outcome.assumptions)
    problems += [Problem("note", ASSUMED, assumption) for assumption in assumptions]
    return Verdict(report, error, found, problems, verification)


def _disagreements(report: Report, verification: Verification) -> Iterator[Problem]:
    places = {node.name: node.place for node in report.network.graph.nodes}
    for layer, how in verification.disagreements:
        message = f"{verification.runtime} disagrees at {layer}: {how}"
        yield Problem("error", "verify", message, places.get(layer), layer)


def _with_sizes(error: ShapeError) -> Problem:
    """The error, and other sizes of the input that would work."""
    from convcalc.solver.nearest import is_merge, nearest_sizes

    network = error.report.network if error.report else None
    if not (network and (sizes := nearest_sizes(network))):
        return problem_of(error)
    # The model works at other sizes and is often a library's, so the fix is to the input.
    if network.graph.frozen and is_merge(network.rejection):
        return problem_of(error)._replace(fix=f"resize or pad the input: {sizes}")
    return problem_of(error, [sizes])


def _after_rejection(
    error: ShapeError, expectations: Sequence[Expectation]
) -> tuple[list[Outcome], list[Problem]]:
    network = error.report.network if error.report else None
    if network:
        check_names(network.graph, expectations)
    found = [rejection_outcome(e, error.layer) for e in expectations if e.key == "rejected"]
    node = network.graph.nodes[network.rejection.index] if network and network.rejection else None
    if node and not node.misfit:
        actual = f"{node.layer.name}, which is an error in the model's code and no misfit"
        found = [outcome._replace(passed=False, actual=actual) for outcome in found]
    if not (found and all(outcome.passed for outcome in found)):
        return found, [_with_sizes(error), *failures(None, found)]
    # The rejection was wanted, so whatever else is expected has to hold before it.
    reached = (
        {row.name for row in (*error.report.layers, *error.report.blocks)} if error.report else ()
    )
    for expectation in expectations:
        if error.report and expectation.layer in reached:
            found += outcomes(error.report, [expectation])
        elif expectation.key != "rejected":
            found.append(Outcome(expectation, False, f"a rejection at {error.layer}"))
    return found, failures(None, found)
