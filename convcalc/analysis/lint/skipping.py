"""Inputs that are skipped: by each output inside its own field, or by all outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import gcd, isfinite

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.strands import Jump, Strand
from convcalc.analysis.lint.coverage import Coverage
from convcalc.analysis.lint.finding import Finding, finding
from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.indexing.maps import IndexMap, Pick, Window


def skipped_inputs(network: Network, output: TensorId) -> Iterator[Finding]:
    """Each finding once, naming the axes that it holds for."""
    letters: dict[Finding, list[str]] = {}
    by_ends: dict[tuple[Strand, ...], list[Finding]] = {}
    for axis, field in enumerate(network.fields(output)):
        others = (network.fields(other.tensor)[axis] for other in network.outputs)
        doubted = any(other.doubt or other.listed for other in others)
        if doubted or not field.local_rf or network.input_sizes[axis] == 1:
            continue
        ends = _ends(network, output, axis)
        if ends not in by_ends:
            by_ends[ends] = list(_Axis(network, field, axis, ends).findings())
        for found in by_ends[ends]:
            letters.setdefault(found, []).append(network.layout[network.position_axes[axis]])
    for found, some in letters.items():
        along = f"along {' and '.join(some)}, " if len(network.position_axes) > 1 else ""
        yield found._replace(message=along + found.message)


def _ends(network: Network, output: TensorId, axis: int) -> tuple[Strand, ...]:
    """The output's strand, then the other outputs' and those that an axis-wide layer may read."""
    tensors = [output, *(other.tensor for other in network.outputs)]
    mixers = [network.fields(tensor)[axis].global_from for tensor in tensors]
    stop = max(tensor.node for tensor in tensors) + 1
    for index in range(min((node for node in mixers if node is not None), default=stop), stop):
        if network.fields(TensorId(index))[axis].global_from is not None:
            tensors += network.graph.nodes[index].sources
    strands = (network.reads.strand(tensor, axis) for tensor in tensors)
    return tuple(dict.fromkeys(strand for strand in strands if strand))


def origin(strand: Strand, at_fault: Callable[[Strand], object]) -> Strand:
    """The strand from which a fault lasts all the way to `strand`."""
    while earlier := next(filter(at_fault, strand.sources), None):
        strand = earlier
    return strand


class _Axis:
    def __init__(self, network: Network, field: Field, axis: int, ends: Sequence[Strand]) -> None:
        self.field, self.size = field, network.input_sizes[axis]
        self.ends, self.spans = ends, network.reads.spans
        self.strands = list(network.reads.upstream(ends))
        self.coverage = Coverage(self.strands[::-1])

    def findings(self) -> Iterator[Finding]:
        # Inputs skipped all along the axis make holes and ragged ends too: it is one mistake.
        if found := self._between_outputs():
            yield found
            return
        if found := self._holes():
            yield found
        elif strand := self.coverage.gave_up:
            message = "the pattern of reads is too long to check for holes and skipped inputs"
            yield finding("unchecked", strand.node, message, "look at one output with `trace`")
        yield from self._at_the_ends()

    def _holes(self) -> Finding | None:
        end = self.ends[0]
        holed = [bits for bits in self.coverage.bits.get(end, ()) if bits]
        # A few outputs with holes are a seam, as after a concatenation along the axis.
        if not (holed and end.table) or 2 * len(holed) < sum(map(isfinite, end.table.firsts)):
            return None
        widest = max(holed, key=int.bit_length)
        culprit = origin(end, self.coverage.bits.get)
        local = "" if self.field.rf else ", axis-wide layers aside"
        message = (
            f"an output reads only {widest.bit_count():,} of the {widest.bit_length():,} positions"
            f" that its field spans{local}; the holes begin here"
        )
        return finding("holes", culprit.node, message, self._filling(culprit))

    def _filling(self, culprit: Strand) -> str:
        window, source = culprit.map, culprit.sources[0]
        if not isinstance(window, Window) or window.dilation == 1:
            return "widen an earlier kernel, so that neighbouring positions leave no gap"
        spans = self.coverage.pieces(source, [source.table.origin if source.table else 0])
        most = max([(last - first + 1) // source.jump for first, last, _ in spans] + [1])
        return (
            f"lower this dilation from {window.dilation} to {min(most, window.dilation - 1)}, or"
            " put less dilated layers before it, as in dilations 1, 2, 4"
        )

    def _between_outputs(self) -> Finding | None:
        if any(end.size == 1 for end in self.ends):
            return None
        read, period = self.coverage.share_read(self.ends) or (1, 1)
        if read == period:
            return None
        culprit = origin(self.ends[0], self._skips)
        if self.size < period + self.spans(culprit).widest:
            return None  # the axis is all border, and too short for the pattern to show
        window, common = culprit.map, gcd(read, period)
        if not isinstance(window, Window):
            fix = "average before shrinking, as mode=area or a pool does"
        elif window.kernel < window.stride:
            fix = f"its stride, {window.stride}, is above its kernel, {window.kernel}:"
            fix += f" widen the kernel to {window.stride}, or pool first"
        else:
            fix = f"choose a dilation with no factor in common with the stride, {window.stride}"
        message = (
            f"only {read // common:,} of every {period // common:,} inputs"
            f" {'is' if read == common else 'are'} read by any output"
        )
        return finding("unread-input", culprit.node, message, fix)

    def _skips(self, strand: Strand) -> bool:
        read, period = self.coverage.share_read([strand]) or (1, 1)
        return read < period

    def _at_the_ends(self) -> Iterator[Finding]:
        wanted = {end: range(end.size) for end in self.ends}
        for strand in self.strands:
            read = _hull(strand.map, wanted[strand]) if strand.map else wanted[strand]
            for source in strand.sources:
                had = wanted.get(source) or read
                both = range(min(had.start, read.start), max(had.stop, read.stop))
                wanted[source] = both if read else had
        read = wanted[self.strands[-1]]
        if head := read and read.start:
            culprit = self._dropper(wanted, lambda strand, kept: kept.start > 0)
            message = f"the first {_inputs(head)} never read"
            yield finding("unread-input", culprit.node, message, _keeping(culprit, read))
        if tail := read and self.size - read.stop:
            culprit = self._dropper(wanted, lambda strand, kept: kept.stop < strand.size)
            code = "dropped-tail" if tail < self._frame() else "unread-input"
            message = f"the last {_inputs(tail)} never read"
            yield finding(code, culprit.node, message, _keeping(culprit, read))

    def _frame(self) -> Jump:
        """How many inputs may wait at the end for an output of their own."""
        jump = self.field.jump or 1
        if self.ends[0].size * jump >= self.size:
            # No output is missing, as in a codec, whose frames are those of its bottleneck.
            jump = max(strand.jump for strand in self.strands)
        return jump + max(-(self.field.lookahead or 0), 0)

    def _dropper(
        self, wanted: dict[Strand, range], is_cut: Callable[[Strand, range], bool]
    ) -> Strand:
        """The last layer that loses an end of its source, of those that lose it for good."""
        cut = {self.strands[-1]}
        culprit = self.strands[-1]
        for strand in reversed(self.strands):
            if cut.intersection(strand.sources):
                if is_cut(strand, wanted[strand]):
                    cut.add(strand)
                elif strand.map:
                    culprit = strand
        return culprit


def _hull(index_map: IndexMap, outputs: range) -> range:
    """A range that holds every real input of `outputs`."""
    if not outputs:
        return outputs
    if index_map.solid and not isinstance(index_map, Window):
        read = index_map.pull(((outputs.start, outputs.stop),))
        return range(read[0][0], read[-1][1]) if read else range(0)
    inputs = index_map.cone().inputs(outputs)
    return range(max(inputs.start, 0), min(inputs.stop, index_map.size_in))


def _inputs(count: int) -> str:
    return "input is" if count == 1 else f"{count:,} inputs are"


def _keeping(culprit: Strand, read: range) -> str:
    window, count = culprit.map, read.stop - read.start
    if isinstance(window, Pick):
        return f"the step that it takes reads only {count:,}: widen the field, or shorten the input"
    if isinstance(window, Window) and window.kernel == window.stride == 1:
        return "crop less, or shorten the input"
    if isinstance(window, Window) and window.size_in % window.stride == 0:
        enough = window.span - window.stride
        if 0 <= enough < window.left:
            return (
                f"its windows end before their frames: pad {enough} at the start, not {window.left}"
            )
    return "its last window ends early: pad the end, or pick a size with `solve`"
