"""Inputs that are skipped all along an axis: inside each output's field, or between outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import gcd, isfinite

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.strands import Strand
from convcalc.analysis.lint.coverage import Coverage
from convcalc.analysis.lint.finding import Finding, finding
from convcalc.analysis.lint.unread import closing_gaps, unread_inputs
from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.indexing.maps import Window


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
    """Go back from `strand` for as long as a source is at fault too, to where the fault begins."""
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
        yield from unread_inputs(self.field, self.ends, self.strands)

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
        common = gcd(read, period)
        message = (
            f"only {read // common:,} of every {period // common:,} inputs"
            f" {'is' if read == common else 'are'} read by any output"
        )
        return finding("unread-input", culprit.node, message, closing_gaps(culprit.map))

    def _skips(self, strand: Strand) -> bool:
        read, period = self.coverage.share_read([strand]) or (1, 1)
        return read < period
