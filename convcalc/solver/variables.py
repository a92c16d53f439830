"""The smallest value of a variable at which a network meets its expectations."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Rejection
from convcalc.api import lower, need_shapes, with_known_time
from convcalc.errors import Error, LimitError, SpecError
from convcalc.graph import Expectation, Graph
from convcalc.keys import EXPECTABLE
from convcalc.readers.origin import Origin, Overrides
from convcalc.report.expect import Outcome, figure_at, outcomes
from convcalc.report.report import Report
from convcalc.shapes import per_sample
from convcalc.solver import progress

_OVERHEAD = 8  # what one network costs beside its layers, counted in layers
_LARGEST_LEAP = 6_000  # likewise
_FEWEST_VALUES = 32  # that are tried, whatever they cost
_ENTRIES_PER_LAYER = 5  # of a table of reads, for the same cost
_SIZING = 30  # the search for an input of a size that none fits
_LISTED = 100  # times the usual cost, where reads are listed element by element
_RECORDED = 30  # likewise for a model
_STREAMED = 10  # for each step of the field
_PLANNED = 30  # likewise for each run of solve or stream
_WITH_A_VALUE_IN_SIGHT = 60  # times the usual work


class Searched(NamedTuple):
    tried: range
    report: Report | None  # at the last value tried, if that meets the expectations
    misses: Sequence[str] = ()  # what was wrong with the most telling values
    known: int | None = None  # a value beyond those tried that meets them


class _Attempt(NamedTuple):
    value: int
    work: int  # counted in layers
    report: Report | None = None  # if it meets the expectations
    miss: str = ""
    error: Error | None = None
    suggested: Sequence[int] = ()  # the sizes that a layer rejected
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
            progress.tell("trying values", len(attempts), len(values))
            if attempt.report:
                return Searched(range(values.start, attempt.value + 1), attempt.report)
            if attempt.unproven:
                problem = f"cannot tell whether {attempt.value} works: {attempt.miss}"
                raise SpecError(problem, fix="search past it with --range, or expect less")
            if attempt.past_a_limit and attempts:
                break
            attempts.append(attempt)
            if (work := work - attempt.work) < 0 and len(attempts) >= _FEWEST_VALUES:
                break
        _refuse_if_unusable(attempts)
        return Searched(values[: len(attempts)], None, _misses(attempts), known)

    def _leap(self) -> int | None:
        """Some value that meets them, looked for in doubling steps, to know how far to search."""
        attempts: list[_Attempt] = []
        for power in range(limits.SOLVE_RANGE.bit_length()):
            progress.tell("looking for a value that works", power)
            attempts.append(attempt := self._attempt(2**power))
            if attempt.report:
                return attempt.value
            if attempt.work > _LARGEST_LEAP or attempt.past_a_limit:
                break
        # The value may be a size that a layer is given, as the features of a Linear are.
        for value in attempts[0].suggested:
            if value <= limits.SOLVE_RANGE and self._attempt(value).report:
                return value
        # A fault that no value changes, such as an unknown name, needs no search.
        if len({attempt.miss for attempt in attempts}) == 1:
            _refuse_if_unusable(attempts)
        return None

    def _attempt(self, value: int) -> _Attempt:
        work = _OVERHEAD
        try:
            graph = lower(self.origin, self.overrides_at(value))
            work += len(graph.nodes) * (_RECORDED if graph.frozen else 1)
            need_shapes(graph)
            network = Network(graph)
            if network.rejection:
                work += _SIZING * (self.overrides.size is not None)
                return _rejected(value, work, graph, network.rejection)
            report = with_known_time(Report(network))
            found = outcomes(report, self.wanted or graph.expectations)
        except Error as error:
            # Without its frames and its report, since thousands of these may be kept.
            kind = type(error) if type(error) in (SpecError, LimitError) else Error
            bare = kind(error.problem, error.place, error.fix)
            return _Attempt(value, work, None, error.problem, bare)
        work += _work_on_figures(report, found)
        missed = [outcome for outcome in found if not outcome.passed]
        if not missed:
            return _Attempt(value, work, report)
        refuted = [outcome for outcome in missed if _is_exact(report, outcome.expectation)]
        return _Attempt(value, work, None, str((refuted or missed)[0]), unproven=not refuted)


def _rejected(value: int, work: int, graph: Graph, rejection: Rejection) -> _Attempt:
    """Without a fix, which would cost more than all the rest."""
    call, name = rejection.call, graph.nodes[rejection.index].name
    problem = f"{name} ({call.layer.name}): {rejection.misfit.problem}"
    sizes = sorted({size for shape in call.shapes for size in per_sample(shape)})
    return _Attempt(value, work, None, problem, Error(problem), sizes)


def _work_on_figures(report: Report, found: Sequence[Outcome]) -> int:
    """Counted in layers. A large stride costs far more than the layer that has it."""
    network, layers = report.network, len(report.network.graph.nodes)
    work = len(report.rows.plans) * layers * _PLANNED
    keys = (EXPECTABLE.get(one.expectation.key.partition(".")[0]) for one in found)
    if not any(key and key.topic not in ("cost", "") for key in keys):
        return work
    reads, axes = network.reads, range(len(network.position_axes))
    if any(command == "stream" for command, _ in report.rows.plans):  # it lists a few fields
        work += _STREAMED * sum(field.local_rf or 0 for field in report.fields)
    ends = [reads.strand(one.tensor, axis) for one in network.outputs for axis in axes]
    tables = (strand.table for strand in reads.upstream(list(filter(None, ends))))
    work += sum(len(table.firsts) for table in tables if table) // _ENTRIES_PER_LAYER
    is_listed = any(reads.is_listed(one.tensor) for one in network.outputs)
    return work + _OVERHEAD + layers * (_LISTED if is_listed else 2)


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
