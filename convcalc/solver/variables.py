"""The smallest value of a variable at which a network meets its expectations."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Rejection
from convcalc.api import lower, need_shapes, takes_any_input, with_known_time
from convcalc.errors import Error, LimitError, NoInput, SpecError
from convcalc.graph import Expectation, Graph
from convcalc.indexing.maps import Window
from convcalc.keys import EXPECTABLE
from convcalc.layers.causes import Channels
from convcalc.readers.origin import Origin, Overrides
from convcalc.report.expect import Outcome, figure_at, outcomes
from convcalc.report.report import Report
from convcalc.shapes import per_sample
from convcalc.solver import progress
from convcalc.solver.any_input import report_for_any_input
from convcalc.solver.open_pass import NoInputFits

# Work is counted in layers built, so that every machine stops a search at the same value.
_PER_NETWORK = 8  # on top of its layers
_PER_SIZING = 30  # for the search for an input, where --size gives none that fits
_ENTRIES_PER_LAYER = 5  # of a table of reads, which cost as much as one layer
_READS_PER_LAYER = 40  # likewise for the reads that a stream schedules: taps times the field
# How many times more a layer costs:
_FOR_FIELDS, _IF_LISTED, _IF_RECORDED, _FOR_ANY_INPUT, _FOR_A_PLAN = 2, 100, 30, 30, 30

_LARGEST_LEAP = 12_000  # the work of one value
_FEWEST_VALUES = 10  # a search may always do the work of this many of its cheapest values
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
        known, allowed = None, inf
        if values is None and (needed := self._needed_by_a_layer()):
            values = range(needed, needed + 1)
        elif values is None:
            known = self._leap()
            values = range((known or limits.SOLVE_VALUES) + 1)
            allowed = limits.SOLVE_LAYERS * (_WITH_A_VALUE_IN_SIGHT if known else 1)
        attempts, spent = list[_Attempt](), 0
        for attempt in map(self._attempt, values):
            progress.tell("trying values", len(attempts), len(values))
            if attempt.report:
                return Searched(range(values.start, attempt.value + 1), attempt.report)
            if isinstance(attempt.error, NoInput):
                raise attempt.error
            if attempt.unproven:
                problem = f"cannot tell whether {attempt.value} works: {attempt.miss}"
                raise SpecError(problem, fix="search past it with --range, or expect less")
            if attempt.past_a_limit and attempts:
                break
            attempts.append(attempt)
            spent += attempt.work
            if spent > allowed and spent >= _FEWEST_VALUES * _cheapest(attempts):
                break
        _refuse_if_unusable(attempts)
        return Searched(values[: len(attempts)], None, _misses(attempts), known)

    def _needed_by_a_layer(self) -> int | None:
        """The only value that can fit, where the variable is a layer's input size and no more."""
        with suppress(Error):
            graph = lower(self.origin, self.overrides_at(1))
            need_shapes(graph)
            if not (rejection := Network(graph).rejection):
                return None
            for cause in rejection.misfit.causes:
                if isinstance(cause, Channels) and cause.wanted == 1:
                    size = per_sample(rejection.call.shape)[cause.axis]
                    other = lower(self.origin, self.overrides_at(size))
                    *earlier, last = _settings(graph, rejection.index)
                    if _settings(other, rejection.index) == [*earlier, last | {cause.name: size}]:
                        return size
        return None

    def _leap(self) -> int | None:
        """Some value that meets them, looked for in doubling steps, to know how far to search."""
        attempts: list[_Attempt] = []
        for power in range(limits.SOLVE_RANGE.bit_length()):
            progress.tell("looking for a value that works", power)
            attempts.append(attempt := self._attempt(2**power))
            if attempt.report:
                return attempt.value
            # At worst the work is exponential in the value, as it is in the depth of a TCN.
            growth = attempt.work / attempts[-2].work if power and not attempts[-2].error else 1
            if attempt.work * growth**2 > _LARGEST_LEAP or attempt.past_a_limit:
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
        work = _PER_NETWORK
        try:
            graph = lower(self.origin, self.overrides_at(value))
            work += len(graph.nodes) * (_IF_RECORDED if graph.frozen else 1)
            wanted = self.wanted or graph.expectations
            if wanted and takes_any_input(graph):
                report = report_for_any_input(graph)
                work += (_PER_NETWORK + len(graph.nodes)) * (_FOR_ANY_INPUT + _stride(report))
            else:
                need_shapes(graph)
                report = Report(Network(graph))
            if rejection := report.network.rejection:
                work += _PER_SIZING * (self.overrides.size is not None)
                return _rejected(value, work, graph, rejection)
            found = outcomes(with_known_time(report), wanted)
        except NoInputFits as error:
            return _Attempt(value, work, None, error.problem, Error(error.problem))
        except Error as error:
            # A copy without the traceback and the report, since thousands of these may be kept.
            kind = type(error) if type(error) in (SpecError, LimitError, NoInput) else Error
            bare = kind(error.problem, error.place, error.fix)
            return _Attempt(value, work, None, error.problem, bare)
        work += _work_on_figures(report, found)
        missed = [outcome for outcome in found if not outcome.passed]
        if not missed:
            return _Attempt(value, work, report)
        refuted = [outcome for outcome in missed if _is_exact(report, outcome.expectation)]
        return _Attempt(value, work, None, str((refuted or missed)[0]), unproven=not refuted)


def _stride(report: Report) -> int:
    """With no input, each remainder by it may have been probed."""
    return max((int(field.jump or 0) for field in report.fields), default=0)


def _cheapest(attempts: Sequence[_Attempt]) -> int:
    """The least work that a value took, among those that fit if any did."""
    return min((one.work for one in attempts if not one.error), default=attempts[-1].work)


def _settings(graph: Graph, last: int) -> list[dict[str, Any]]:
    """The shape of each input, then the arguments of each layer up to the node `last`."""
    shapes = [{"shape": one.shape} for one in graph.inputs]
    return shapes + [dict(node.args) for node in graph.nodes[len(shapes) : last + 1]]


def _rejected(value: int, work: int, graph: Graph, rejection: Rejection) -> _Attempt:
    """The error has no fix, since finding one would cost more than the attempt."""
    call, name = rejection.call, graph.nodes[rejection.index].name
    problem = f"{name} ({call.layer.name}): {rejection.misfit.problem}"
    sizes = sorted({size for shape in call.shapes for size in per_sample(shape)})
    return _Attempt(value, work, None, problem, Error(problem), sizes)


def _work_on_figures(report: Report, found: Sequence[Outcome]) -> int:
    """Counted in layers. A large stride costs far more than the layer that has it."""
    network, layers = report.network, len(report.network.graph.nodes)
    work = len(report.rows.plans) * (_PER_NETWORK + layers) * _FOR_A_PLAN
    keys = (EXPECTABLE.get(one.expectation.key.partition(".")[0]) for one in found)
    if not any(key and key.topic not in ("cost", "") for key in keys):
        return work
    reads, axes = network.reads, range(len(network.position_axes))
    ends = [reads.strand(one.tensor, axis) for one in network.outputs for axis in axes]
    strands = list(reads.upstream(list(filter(None, ends))))
    if any(command == "stream" for command, _ in report.rows.plans):
        taps = sum(one.map.kernel if isinstance(one.map, Window) else 1 for one in strands)
        work += taps * sum(field.local_rf or 0 for field in report.fields) // _READS_PER_LAYER
    tables = (strand.table for strand in strands)
    work += sum(len(table.firsts) for table in tables if table) // _ENTRIES_PER_LAYER
    is_listed = any(reads.is_listed(one.tensor) for one in network.outputs)
    return work + _PER_NETWORK + layers * (_IF_LISTED if is_listed else _FOR_FIELDS)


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
