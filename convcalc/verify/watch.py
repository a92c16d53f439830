"""One tensor's predicted reads along one axis, set against what a probe finds.

Here an `output` is an index along that axis of the tensor.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from math import inf, lcm
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.analysis.trace import Trace
from convcalc.errors import SpecError
from convcalc.graph import TensorId
from convcalc.verify.probe import CLEAR, NAN, Probe
from convcalc.verify.runners import Runner, Unmeasurable, run_cost

Number = int | float | Fraction  # infinite where unbounded

_MOST_CUTS = 12  # places from which the rest of the input is disturbed, in search of a leak


class Extent(NamedTuple):
    """The first and last input that one output reads."""

    first: int
    last: int


class Watch:
    """What the outputs of one tensor are predicted to read along one axis, and were seen to."""

    def __init__(self, network: Network, tensor: TensorId, position: int) -> None:
        self.network, self.tensor, self.position = network, tensor, position
        self.field, self.length = network.fields(tensor)[position], network.input_sizes[position]
        self.size = network.reads.length(tensor, position)
        self.timed = network.reads.has_axis(tensor, position)
        self.predicted: dict[int, Extent | None] = {}
        self.reads: dict[int, Extent] = {}  # each output reads at least this far
        self.certain: dict[int, Extent] = {}  # and these no further
        self.fault: str | None = None  # how an output contradicts the prediction
        self.witness: tuple[int, int, int] | None = None  # how far ahead, the output, the input

    def look(
        self,
        runner: Runner,
        claims: Mapping[str, Number],
        are_bounds: bool,
        wants_witness: bool,
        ran: Callable[[], None],
    ) -> None:
        """Measures the outputs that would show the claims, and more as far as the cost allows."""
        cost = run_cost(self.network, self.tensor)
        spare = int(limits.MEASURE_SPARE / max(cost, 1))  # runs beyond those that the claims need
        needed, reads_nothing = self._showing(claims), self.field.rf == 0
        worth_running = needed or are_bounds or reads_nothing or spare >= _MOST_CUTS
        if not worth_running and cost <= limits.MEASURE_RUN:
            return
        probe = Probe(runner, self.network, self.tensor, self.position, ran)
        cuts, hurried = min(spare // 2, _MOST_CUTS) or int(are_bounds), spare < 8 * _MOST_CUTS
        more = self._more_outputs(probe, cuts)[: spare // 8 or cuts]
        outputs = needed | {output: True for output in more if not (hurried and output in needed)}
        faults = (self._measure(probe, output, hurried, whole) for output, whole in outputs.items())
        self.fault = next(filter(None, faults), None)
        if reads_nothing:
            changes = (probe.changes(0, self.length, draw) or () for draw in (NAN, 0, 1))
            if not any(map(any, changes)):
                self.reads[0] = self.certain[0] = Extent(0, -1)
        self.witness = self._furthest_ahead(probe) if wants_witness else None
        if self.fault or (self.witness and are_bounds):
            probe.repeat()
        if probe.refused_noise and not (self.fault or are_bounds):
            raise Unmeasurable("the network does not run on every disturbed input")

    def _prediction(self, output: int) -> Extent | None:
        """None where it is only a bound, or the output reads nothing."""
        if output not in self.predicted:
            self.predicted[output] = None
            axes = range(len(self.network.position_axes))
            at = tuple(output if axis == self.position else None for axis in axes)
            with suppress(SpecError):
                trace = Trace(self.network, self.tensor, at, forward=False)
                if trace.exact and output < self.size and (runs := trace.runs[self.position]):
                    self.predicted[output] = Extent(runs[0][0], runs[-1][1] - 1)
        return self.predicted[output]

    @cached_property
    def _period(self) -> int:
        """After how many outputs the reads should repeat."""
        steps = Fraction(self.network.reads.period(self.position), self.field.jump or 1)
        if not self.field.listed:
            return int(steps)

        def last(output: int) -> int:
            return read.last if (read := self._prediction(output)) else -1

        # The outputs of one window end at the same input. The first window may be cut short.
        second = bisect_right(range(self.size), last(0), key=last)
        width = bisect_right(range(second, self.size), last(second), key=last)
        return lcm(steps.numerator, width or 1)

    def _showing(self, claims: Mapping[str, Number]) -> dict[int, bool]:
        """A few outputs that would confirm the claims, each with whether both its ends matter."""
        telling = self.network.reads.telling_outputs(self.tensor, self.position)
        chosen: dict[int, bool] = {}
        for key, claim in claims.items():
            for output in (*chosen, *telling):
                outputs = [output, output + self._period] if key == "jump" else [output]
                reads = {
                    t: read for t in outputs if t < self.size and (read := self._prediction(t))
                }
                if self.figure(key, reads) == claim:
                    chosen |= {t: chosen.get(t, False) or "rf" in key for t in outputs}
                    break
        return chosen

    def _more_outputs(self, probe: Probe, cuts: int) -> list[int]:
        """The output that is seen to read furthest ahead, then those that the analysis suggests."""
        ahead = {}
        for cut in range(self.length - 1, 0, -max(self.length // max(cuts, 1), 1))[:cuts]:
            changes = probe.changes(cut, self.length, 0) or []
            self.size = len(changes) or self.size
            self.timed |= self.size == self.length > 1 and bool(self.field.doubt)
            if CLEAR in changes:
                output = changes.index(CLEAR)
                ahead[output] = cut - (self._frame_end(output) or 0)
        worst = sorted(ahead, key=ahead.__getitem__, reverse=True)[:1]
        return [*worst, *self.network.reads.telling_outputs(self.tensor, self.position)]

    def _frame_end(self, output: int) -> int | None:
        if self.size == self.length > 1:
            return output
        return self.network.reads.frame_end(self.tensor, self.position, output)

    def _measure(self, probe: Probe, output: int, hurried: bool, whole: bool) -> str | None:
        """Finds what the output reads, and says how that contradicts the prediction, if it does.

        In a hurry only its last input is looked for, unless it is wanted `whole`.
        """
        field, predicted = self.field, self._prediction(output)
        claims = {-1: predicted and predicted.first, 1: predicted and predicted.last}
        if predicted and predicted.first < predicted.last and hurried and not whole:
            del claims[-1]
        edges = {side: probe.edge(output, side, claim, hurried) for side, claim in claims.items()}
        if (last := edges[1]) and (first := edges.get(-1, last)):
            self.reads[output] = Extent(first.position, last.position)
            if first.certain and last.certain:
                self.certain[output] = self.reads[output]
        for side, claim in claims.items():
            if claim is None or (edge := edges[side]) is None or edge.position == claim:
                continue
            if edge.certain or side * (edge.position - claim) > 0:
                return f"output {output} reads as far as input {edge.position}, not {claim}"
        if (read := self.reads.get(output)) is None:
            return None
        reads = f"output {output} reads inputs {read.first} to {read.last}"
        wraps = self.network.reads.copies_borders
        if field.rf is not None and read.last - read.first >= field.rf and not wraps:
            return f"{reads}, which is more than a field of {field.rf}"
        ahead = self._ahead(output, read)
        if field.lookahead is not None and ahead is not None and ahead > field.lookahead:
            return f"{reads}, which is more than a lookahead of {field.lookahead}"
        return None

    def _ahead(self, output: int, read: Extent) -> int | None:
        frame = self._frame_end(output) if self.timed else None
        return None if frame is None else read.last - frame

    def _furthest_ahead(self, probe: Probe) -> tuple[int, int, int] | None:
        """How far ahead some output reads, that output, and its last input. Noise proves it."""
        found = [(self._ahead(t, read) or 0, t, read.last) for t, read in self.reads.items()]
        for ahead, output, last in sorted(found, reverse=True):
            if ahead > 0 and any(probe.level(output, last, 1, draw) for draw in range(4)):
                return ahead, output, last
        return None

    def figure(self, key: str, reads: dict[int, Extent]) -> Number | None:
        """The figure as far as these outputs show it."""
        field = self.field
        if key == "jump":
            steps = self._period
            pairs = [(read, reads[t + steps]) for t, read in reads.items() if t + steps in reads]
            moves = [later.last - read.last for read, later in pairs if steps]
            return Fraction(max(moves), steps) if moves else None
        # An output that reads to the end of the input shows all that an unbounded figure can.
        end = self.length - max(field.jump or 1, 1)
        if key == "lookahead":
            ahead = [(self._ahead(t, read), t, read) for t, read in reads.items()]
            if field.lookahead is None and any(t == 0 and r.last >= end and a for a, t, r in ahead):
                return inf
            return max((a for a, _, _ in ahead if a is not None), default=None)
        widest = max((read.last - read.first + 1 for read in reads.values()), default=None)
        beyond = widest is not None and (widest >= end or widest > (field.local_rf or inf))
        return inf if key == "rf" and field.rf is None and beyond else widest
