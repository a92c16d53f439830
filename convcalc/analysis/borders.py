"""What the outputs near the ends really read, where padding copies inputs.

Zero padding only removes reads, so the unending axis covers it. Reflect, replicate and circular
padding add reads, which may lie ahead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convcalc.analysis.strands import Strand, Strands
from convcalc.analysis.tables import NO_LAST, Read, Table
from convcalc.indexing.maps import Prefix


class Ends(NamedTuple):
    """The last real input of each output outside `inner`; inside, the table is right."""

    inner: range
    lasts: dict[int, Read]
    table: Table

    def last(self, output: int) -> Read:
        if output in self.lasts:
            return self.lasts[output]
        return self.table.at(self.table.lasts, (output,))[0]


def interior(strand: Strand, sources: Sequence[range]) -> range:
    """The outputs that touch no padding, given those of the strand's sources.

    Where there are none, the start lies past the stop by as many outputs as are lacking.
    """
    start = max((inner.start for inner in sources), default=0)
    stop = min((inner.stop for inner in sources), default=strand.size)
    if strand.map:
        cone = strand.map.cone()
        start = cone.outputs(range(start - 1, start)).stop
        stop = cone.outputs(range(stop, stop + 1)).start
    return range(max(start, 0), min(stop, strand.size))


def real_ends(strands: Strands) -> dict[Strand, Ends]:
    """The ends of every strand behind copying padding. One that was too dear is left out."""
    wanted = {strand for strand in strands.made.values() if strand.copies}
    for strand in reversed(strands.made.values() if wanted else ()):
        if strand in wanted:
            wanted.update(strand.sources)
    ends: dict[Strand, Ends] = {}
    for strand in strands.made.values() if wanted else ():
        sources = [ends[source] for source in strand.sources if source in ends]
        ready = strand in wanted and len(sources) == len(strand.sources)
        if ready and (found := _ends(strand, sources, strands)):
            ends[strand] = found
    return ends


def _ends(strand: Strand, sources: list[Ends], budget: Strands) -> Ends | None:
    if strand.table is None:
        return None
    index_map, size = strand.map, strand.size
    if isinstance(index_map, Prefix):
        return _running(strand, sources[0], strand.table, budget)
    taps = max(len(index_map.taps(0)), 2) if index_map else len(sources)
    inner = interior(strand, [source.inner for source in sources]) or range(0)
    count = size - len(inner)
    if not budget.afford(count, count * taps):
        return None
    if index_map:
        last = sources[0].last
        lasts = {t: max(map(last, index_map.real(t)), default=NO_LAST) for t in _outer(inner, size)}
    else:
        lasts = {t: max(source.last(t) for source in sources) for t in _outer(inner, size)}
    return Ends(inner, lasts, strand.table)


def _outer(inner: range, size: int) -> Iterator[int]:
    yield from range(inner.start)
    yield from range(inner.stop, size)


def _running(strand: Strand, source: Ends, table: Table, budget: Strands) -> Ends | None:
    """A prefix remembers what the start read, until its own reads catch up."""
    ends, latest, start = Ends(source.inner, {}, table), NO_LAST, 0
    while start < strand.size:
        latest = max(latest, source.last(start))
        if start in source.inner and latest == ends.last(start):
            break
        if not budget.afford(start, 2):
            return None
        ends.lasts[start] = latest
        start += 1
    stop = max(source.inner.stop, start)
    latest = ends.last(stop - 1) if stop else NO_LAST
    for output in range(stop, strand.size):
        latest = ends.lasts[output] = max(latest, source.last(output))
    return ends._replace(inner=range(start, stop))
