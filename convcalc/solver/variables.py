"""The smallest value of a variable at which a network meets its expectations."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from convcalc import limits
from convcalc.api import lower, report_of
from convcalc.errors import Error, LimitError, SpecError
from convcalc.graph import Expectation
from convcalc.readers.origin import Origin, Overrides
from convcalc.report.expect import figure_at, outcomes
from convcalc.report.report import Report

_OVERHEAD = 8  # what one network costs beside its layers, counted in layers
_LARGEST_LEAP = 4_000  # layers
_WITH_A_VALUE_IN_SIGHT = 25  # times the usual work


class Searched(NamedTuple):
    tried: range
    report: Report | None  # at the last value tried, if that meets the expectations
    misses: Sequence[str] = ()  # what was wrong with the most telling values
    known: int | None = None  # a value beyond those tried that meets them


class _Attempt(NamedTuple):
    value: int
    layers: int
    report: Report | None = None  # if it meets the expectations
    miss: str = ""
    error: Error | None = None
    unproven: bool = False  # it misses only where a figure is a bound, so it may yet meet them

    @property
    def past_a_limit(self) -> bool:
        return isinstance(self.error, LimitError)


class VariableSearch(NamedTuple):
    """Looks for a value of `name` that meets `wanted`, or else the spec's own expectations."""

    origin: Origin
    overrides: Overrides
    name: str
    wanted: Sequence[Expectation]

    def overrides_at(self, value: int) -> Overrides:
        return self.overrides._replace(vars={**self.overrides.vars, self.name: value})

    def smallest(self, values: range | None) -> Searched:
        """Tries every value in turn, since nothing says that more of it is better."""
        known, work = None, inf
        if values is None:
            known = self._leap()
            values = range((known or limits.SOLVE_VALUES) + 1)
            work = limits.SOLVE_LAYERS * (_WITH_A_VALUE_IN_SIGHT if known else 1)
        attempts: list[_Attempt] = []
        for attempt in map(self._attempt, values):
            if attempt.report:
                return Searched(range(values.start, attempt.value + 1), attempt.report)
            if attempt.unproven:
                problem = f"cannot tell whether {attempt.value} works: {attempt.miss}"
                raise SpecError(problem, fix="search past it with --range, or expect less")
            if attempt.past_a_limit and attempts:
                break
            attempts.append(attempt)
            if (work := work - attempt.layers - _OVERHEAD) < 0:
                break
        _refuse_if_unusable(attempts)
        return Searched(values[: len(attempts)], None, _misses(attempts), known)

    def _leap(self) -> int | None:
        """Some value that meets them, looked for in doubling steps, to know how far to search."""
        attempts: list[_Attempt] = []
        for power in range(limits.SOLVE_RANGE.bit_length()):
            attempts.append(attempt := self._attempt(2**power))
            if attempt.report:
                return attempt.value
            if attempt.layers > _LARGEST_LEAP or attempt.past_a_limit:
                break
        # A fault that no value changes, such as an unknown name, needs no search.
        if len({attempt.miss for attempt in attempts}) == 1:
            _refuse_if_unusable(attempts)
        return None

    def _attempt(self, value: int) -> _Attempt:
        layers = 0
        try:
            graph = lower(self.origin, self.overrides_at(value))
            layers, report = len(graph.nodes), report_of(graph)
            found = outcomes(report, self.wanted or graph.expectations)
        except Error as error:
            # Without its frames and its report, since thousands of these may be kept.
            kind = type(error) if type(error) in (SpecError, LimitError) else Error
            bare = kind(error.problem, error.place, error.fix)
            return _Attempt(value, layers, None, error.problem, bare)
        missed = [outcome for outcome in found if not outcome.passed]
        if not missed:
            return _Attempt(value, layers, report)
        refuted = [outcome for outcome in missed if _is_exact(report, outcome.expectation)]
        return _Attempt(value, layers, None, str((refuted or missed)[0]), None, not refuted)


def _is_exact(report: Report, expectation: Expectation) -> bool:
    if expectation.key == "rejected":
        return True
    found = figure_at(report.row(expectation.layer), expectation.key).actual
    return not any(value.bound for value in (found if isinstance(found, list) else [found]))


def _refuse_if_unusable(attempts: Sequence[_Attempt]) -> None:
    """Many variables cannot be 0, so the fault at the next value says more."""
    errors = [attempt.error for attempt in attempts if isinstance(attempt.error, SpecError)]
    if len(errors) == len(attempts):
        raise errors[attempts[0].value == 0 and len(errors) > 1]


def _misses(attempts: Sequence[_Attempt]) -> list[str]:
    """The last value that fits and the one after it, or else an early one."""
    fitting = [index for index, attempt in enumerate(attempts) if attempt.error is None]
    telling = attempts[fitting[-1] : fitting[-1] + 2] if fitting else attempts[:2][-1:]
    return [f"at {attempt.value}, {attempt.miss}" for attempt in telling]
