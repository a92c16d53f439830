"""The smallest value of a variable at which a network meets its expectations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from convcalc import limits
from convcalc.api import lower, report_of
from convcalc.errors import Error, ShapeError, SpecError
from convcalc.graph import Expectation
from convcalc.report.expect import outcomes
from convcalc.report.report import Report
from convcalc.sources.origin import Origin, Overrides

_OVERHEAD = 8  # what one network costs beside its layers, counted in layers
_LARGEST_LEAP = 4_000  # layers
_WITH_A_VALUE_IN_SIGHT = 25  # times the usual work


class Search(NamedTuple):
    tried: range
    report: Report | None  # at the last value tried, if that meets the expectations
    miss: str | None = None  # what was wrong with a value
    known: int | None = None  # a value beyond those tried that meets them


class _Attempts:
    def __init__(
        self, origin: Origin, overrides: Overrides, name: str, wanted: Sequence[Expectation]
    ) -> None:
        self.origin, self.overrides, self.name, self.wanted = origin, overrides, name, wanted
        self.layers = 0  # of the latest network
        self.error: Error | None = None
        self.misses: dict[type, tuple[int, str]] = {}

    def meeting(self, value: int) -> Report | None:
        """With no expectations given, those of the spec count."""
        overrides = self.overrides._replace(vars={**self.overrides.vars, self.name: value})
        self.error = None
        try:
            graph = lower(self.origin, overrides)
            self.layers = len(graph.nodes)
            report = report_of(graph)
            failed = [
                o for o in outcomes(report, self.wanted or graph.expectations) if not o.passed
            ]
        except Error as error:
            self.error = error
            if type(error) not in self.misses or value <= 1:
                self.misses[type(error)] = value, error.problem
            return None
        if failed:
            self.misses[Report] = value, str(failed[0])
        return None if failed else report

    @property
    def past_a_limit(self) -> bool:
        return isinstance(self.error, SpecError) and "past the limit" in self.error.problem

    def leap(self) -> int | None:
        """Some value that meets them, looked for in doubling steps, to know how far to search."""
        value = 1
        while value < limits.SOLVE_RANGE and self.layers < _LARGEST_LEAP and not self.past_a_limit:
            if self.meeting(value):
                return value
            value *= 2
        return None


def smallest(
    origin: Origin,
    overrides: Overrides,
    name: str,
    wanted: Sequence[Expectation],
    values: range | None,
) -> Search:
    """Tries every value in turn, since nothing says that more of it is better."""
    attempts, known, work = _Attempts(origin, overrides, name, wanted), None, float("inf")
    if values is None:
        known = attempts.leap()
        values = range((known or limits.SOLVE_VALUES) + 1)
        work = limits.SOLVE_LAYERS * (_WITH_A_VALUE_IN_SIGHT if known else 1)
    attempts.misses.clear()
    stop, unusable = values.start, None
    for value in values:
        if report := attempts.meeting(value):
            return Search(range(values.start, value + 1), report)
        unusable = attempts.error if value <= 1 or unusable is None else unusable
        if attempts.past_a_limit:
            break
        stop, work = value + 1, work - attempts.layers - _OVERHEAD
        if work < 0:
            break
    miss = attempts.misses.get(Report) or attempts.misses.get(ShapeError)
    if miss is None:
        assert unusable
        raise unusable
    return Search(range(values.start, stop), None, f"at {miss[0]}, {miss[1]}", known)
