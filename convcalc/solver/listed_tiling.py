"""Tiling a network whose reads are listed, and so hold for one size at a time.

The reads of a long input suggest the alignment and the halo. They are given only if tiles that are
cut by them then match the whole, element by element.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import ceil, lcm

import numpy as np

from convcalc import limits
from convcalc.analysis.fields.listing.arrays import Array
from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.shapes import shape_text
from convcalc.solver import tiling
from convcalc.solver.matching import Match, Needed, Run
from convcalc.solver.tiling import NoHalo, Tiling, resizes
from convcalc.solver.trials import Trials, wiring

_LONG_ENOUGH = 512  # if an output reads all of an input this long, no longer one is tried
_MOST_TIMES = 16  # inputs up to this many times the given length are searched for a period
_PAST_THE_END = 2**40
_MULTIPLES = 4  # of that period are tried as alignments, since inner layers may repeat less often


class ListedTiler:
    """Finds the tiling along one axis, where only the input that is solved for is cut."""

    def __init__(
        self, network: Network, targets: Sequence[TensorId], axis: int, trials: Trials
    ) -> None:
        self.network, self.axis, self.trials = network, axis, trials
        self.targets = list(filter(network.reads.depends, targets))
        self.size = network.input_sizes[axis]
        self._runs: dict[int, Run | None] = {}

    def tiling(self) -> Tiling:
        try:
            period, reach = self._pattern()
            refusals = []
            for align in range(period, (_MULTIPLES + 1) * period, period):
                # Tiles end on the alignment if they can, or else as far past it as the input does.
                for overhang in dict.fromkeys([0, self.size % align]):
                    try:
                        return self._aligned_to(align, overhang, reach)
                    except NoHalo as refusal:
                        refusals.append(refusal)
            raise refusals[0]
        except limits.Exhausted:
            raise NoHalo("the input is too large to compare tiles with it") from None

    def _run(self, size: int) -> Run | None:
        """None if that length does not fit. Raises NoHalo if it cannot be compared."""
        if size not in self._runs:
            network, sizes = self.network, [*self.network.input_sizes]
            sizes[self.axis] = size
            if size != self.size:
                if not (fitting := self.trials.fitting(self.trials.shapes(sizes), network.layouts)):
                    return None
                network = fitting
            if wiring(network.graph) != wiring(self.network.graph):
                raise NoHalo(f"the model runs other layers at {shape_text(sizes)}")
            for target in self.targets:
                self._check_runs_along(network, target)
            self._runs[size] = Run(network)
        return self._runs[size]

    def _needed_run(self, size: int) -> Run:
        if run := self._run(size):
            return run
        raise NoHalo("the network does not take tiles of every length")

    def _check_runs_along(self, network: Network, target: TensorId) -> None:
        field = network.fields(target)[self.axis]
        # A listed field is also global where a window is merely wider than this input.
        if field.doubt or not field.listed:
            tiling.refuse_unless_local(network, target, self.axis)
        if network.reads.listing.exhausted_at is not None:
            raise limits.Exhausted
        labels = network.reads.listing.results[target][self.axis].labels
        if labels is None or labels.min() < 0 or not (field.jump and field.rf != 0):
            raise NoHalo("the output does not run along this axis")

    def _readers(self, run: Run) -> Iterator[tuple[Fraction, Array, Array, Array]]:
        """For each target its jump, the inputs read, and their first and last readers."""
        for target in self.targets:
            yield self._jump(run, target), *run.readers(target, self.axis)

    def _jump(self, run: Run, target: TensorId) -> Fraction:
        return Fraction(run.network.fields(target)[self.axis].jump or 1)

    def _shortfall(self, run: Run) -> int:
        """How far the outputs stop before the input's end. A tile must be that much longer."""
        ends = [
            int(run.labels(target, self.axis).max() + 1) * self._jump(run, target)
            for target in self.targets
        ]
        return max(ceil(run.network.input_sizes[self.axis] - min(ends)), 0)

    def _pattern(self) -> tuple[int, int]:
        """After how many inputs the reads repeat, and how far they lie from their outputs."""
        size, reason = self.size, None
        while size <= max(_MOST_TIMES * self.size, _LONG_ENOUGH):
            try:
                run = self._needed_run(size)
            except NoHalo:
                if reason:
                    break
                raise
            readers = list(self._readers(run))
            reach = self._shortfall(run) + max(
                ceil(np.abs(outputs * float(jump) - inputs).max() + jump)
                for jump, inputs, *ends in readers
                for outputs in ends
            )
            periods = [_period(*some, range(reach, size - reach)) for some in readers]
            if all(periods):
                return lcm(*periods), reach
            is_global = 2 * reach >= size
            reads = "reach across the axis" if is_global else "do not repeat"
            reason = f"the reads {reads} at every length that could be tried, up to {size:,}"
            if is_global and size >= _LONG_ENOUGH:
                break
            size *= 2
        raise NoHalo(reason)

    def _aligned_to(self, align: int, overhang: int, reach: int) -> Tiling:
        size = max(self.size, 3 * reach + 6 * align)
        size += (self.size - size) % align
        end = size - (size - overhang) % align - align  # of a tile that is nearly the whole
        whole, before, after = self._needed_run(size), 0, self._shortfall(self._needed_run(end))
        for jump, inputs, firsts, lasts in self._readers(whole):
            steps = align // jump  # the outputs of one alignment
            inner = (inputs >= reach) & (inputs < size - reach)  # padding may copy the others
            before = int((lasts // steps * align - inputs)[inner].max(initial=before))
            after = int((inputs + 1 - (firsts // steps + 1) * align)[inner].max(initial=after))
        before, after = before + -before % align, after + (overhang - after) % align

        def compare(start: int, stop: int, tile: Run) -> None:
            kept = range(start and start + before, stop - after if stop < size else _PAST_THE_END)
            self._compare(whole, tile, start, kept)

        # Dropping one alignment at either end shifts every output, so it tests a cut anywhere.
        for start, stop in (align, size), (0, end):
            compare(start, stop, self._needed_run(stop - start))
        # Shorter inputs may run otherwise: the given one, and a first, middle and last tile.
        short = (max(before, after, align) // align + 1) * align
        for start, stop in [
            (size - self.size, size),
            (0, short + after),
            (align, min(align + before + short + after, size)),
            (max(size - size % align - short - before, 0), size),
        ]:
            if stop - start < size and (tile := self._run(stop - start)):
                compare(start, stop, tile)
        return Tiling(
            align=align,
            halo_exact=True,
            history=before if self.axis == self.network.time and not after else None,
            tiled_remainder=size % align if align > 1 else None,
            tiled_with={},
        ).with_halo(before, after)

    def _compare(self, whole: Run, tile: Run, start: int, kept: range) -> None:
        """Raises NoHalo unless the tile gives the outputs that stand at the inputs in `kept`."""
        match = Match(whole, tile, self.axis, start)
        for target in self.targets:
            jump = self._jump(whole, target)
            outputs = range(kept.start // jump, kept.stop // jump)
            for needed in match.needed(target, outputs, start // jump):
                if reason := _difference(tile.network, whole.network, needed):
                    raise NoHalo(reason.format(whole.network.graph.nodes[needed.node].name))


def _period(jump: Fraction, inputs: Array, firsts: Array, lasts: Array, inner: range) -> int:
    """The least shift that the readers of the `inner` inputs follow, or 0 if they show none."""
    # Each reader's distance from its input, in whole numbers. An unread input has none.
    distances = np.full((2, max(inputs[-1] + 1, inner.stop)), np.inf)
    distances[:, inputs] = np.stack([firsts, lasts]) * jump.numerator - inputs * jump.denominator
    distances = distances[:, inner]
    shifts = range(jump.numerator, len(inner) // 2 + 1, jump.numerator)
    return next((n for n in shifts if np.array_equal(distances[:, n:], distances[:, :-n])), 0)


def _difference(short: Network, long: Network, needed: Needed) -> str | None:
    """Why a layer may give other values on a tile, with {} where its name goes."""
    index, node = needed.node, short.graph.nodes[needed.node]
    if not needed.connected_alike or resizes(short, index) != resizes(long, index):
        return "what {} reads depends on the position or on the whole size"
    if index not in short.graph.layers:
        is_whole = index == short.graph.wrt or needed.same_places
        return None if is_whole else "{} varies along this axis, and cannot be cut"
    if needed.same_mask:
        return None
    if not node.sources:
        placed = needed.same_places or node.args.get("value") is not None
        if not (placed and tiling.is_same_constant(short, long, index)):
            return "{} varies with position or with the input's size"
    # The match has followed every element of a layer that only copies.
    only_copies = short.fitted[index].function.name == "copy" and "value" not in node.args
    if not (only_copies or tiling.has_same_numbers(short, long, index)):
        return "{} may compute with the input's size"
    return None
