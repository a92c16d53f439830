"""What the outputs near the ends really read, where padding copies inputs.

Zero padding only removes reads, so the unending axis covers it. Reflect, replicate and circular
padding add reads, which may lie ahead. One number per strand, the last input that its padding can
have copied, usually shows that they do not; otherwise it steers a search for the real reads.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Generator, Sequence
from itertools import chain
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.fields.strands import Strand, Strands, frame_end
from convcalc.analysis.fields.tables import NO_LAST, Read, Table
from convcalc.indexing.maps import Border, Prefix

Output = tuple[Strand, int]


class Ends(NamedTuple):
    table: Table
    inner: range  # the outputs for which the table is right
    copied: Read  # no other output reads past both this and its entry in the table
    last_input: int

    def ceiling(self, output: int) -> Read:
        return min(max(self.table.last(output), self.copied), self.last_input)


class Ahead(NamedTuple):
    lookahead: Read
    witness: int | None  # an output that reads that far ahead; None where this is only a bound


def interior(strand: Strand, sources: Sequence[range]) -> range:
    """The outputs that touch no padding, given those of the strand's sources.

    Where there are none, the start lies past the stop by as many outputs as are lacking.
    """
    start = max([inner.start for inner in sources], default=0)
    stop = min([inner.stop for inner in sources], default=strand.size)
    if strand.map:
        cone = strand.map.cone()
        start = cone.outputs(range(start - 1, start)).stop
        stop = cone.outputs(range(stop, stop + 1)).start
    return range(max(start, 0), min(stop, strand.size))


class Borders:
    """`ends` has every strand that is tabled all the way from the input."""

    def __init__(self, strands: Strands) -> None:
        self.ends: dict[Strand, Ends] = {}
        self._spend = limits.Budget(limits.BORDER_WORK, limits.Exhausted).spend
        self._lasts: dict[Output, Read] = {}
        for strand in strands.made.values():
            sources = [self.ends[source] for source in strand.sources if source in self.ends]
            if strand.table and len(sources) == len(strand.sources):
                self.ends[strand] = _ends(strand, strand.table, sources)

    def further(self, strand: Strand, lookahead: Read) -> Ahead | None:
        """How far ahead the strand's ends read, if further than `lookahead`."""
        ends, found = self.ends[strand], None
        inner = ends.inner or range(0)
        for output in chain(range(inner.start), range(inner.stop, strand.size)):
            frame = frame_end(output, strand.stamp)
            if ends.copied - frame <= lookahead:
                break
            try:
                ahead = self._real_last((strand, output)) - frame
            except limits.Exhausted:
                return Ahead(ends.copied - frame, None)
            if ahead > lookahead:
                lookahead, found = ahead, Ahead(ahead, output)
        return found

    def _real_last(self, wanted: Output) -> Read:
        """Runs `_search` on a stack of its own, since networks are deeper than Python's."""
        stack, answer = [(wanted, self._search(*wanted))], None
        while stack:
            self._spend()
            output, search = stack[-1]
            try:
                asked = search.send(answer)
            except StopIteration as done:
                answer = self._lasts[output] = done.value
                stack.pop()
            else:
                answer = self._lasts.get(asked)
                if answer is None:
                    stack.append((asked, self._search(*asked)))
        return answer

    def _search(self, strand: Strand, output: int) -> Generator[Output, Read, Read]:
        """The last real input of one output. Yields what it needs to know of the sources."""
        ends = self.ends[strand]
        if output in ends.inner:
            return ends.table.last(output)
        taps = strand.map.real(output) if strand.map else (output,)
        last, most = NO_LAST, ends.ceiling(output)
        for source in sorted(strand.sources, key=lambda source: self.ends[source].inner.stop):
            before = self.ends[source]
            if len(taps) > 2 and taps[0] not in before.inner:  # a mirror puts the last read first
                last = max(last, (yield source, taps[0]))
            for tap in reversed(taps):
                self._spend()
                if last < before.ceiling(tap) and tap < source.size:
                    last = max(last, (yield source, tap))
                elif before.table.rising:
                    break
                if last == most:
                    return last
        return last


def _ends(strand: Strand, table: Table, sources: Sequence[Ends]) -> Ends:
    if not sources:
        return Ends(table, range(strand.size), NO_LAST, strand.size - 1)
    inner, source = interior(strand, [ends.inner for ends in sources]), sources[0]
    copied = max([ends.copied for ends in sources])
    if type(strand.map) is Border:
        copied = min(max(copied, _copied(strand.map, source.table)), source.last_input)
    elif type(strand.map) is Prefix:
        # A prefix remembers what the start read, until its own reads catch up.
        caught_up = bisect_left(range(strand.size), copied, key=table.last)
        settled = inner.start + (0 if source.table.rising else len(source.table.lasts))
        inner = range(max(settled, caught_up), inner.stop)
    return Ends(table, inner, copied, source.last_input)


def _copied(border: Border, table: Table) -> Read:
    """The last input behind what the padding copies, where that is not plainly in its past."""
    pads = [range(min(border.left, border.size_out))]
    if not table.rising:
        pads.append(range(max(border.inside[1], 0), border.size_out))
    copies = (sorted([*border.real(pad[0]), *border.real(pad[-1])]) for pad in pads if pad)
    return max((table.extremes(range(a, b + 1))[1] for a, b in copies), default=NO_LAST)
