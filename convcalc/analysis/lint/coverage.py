"""Which inputs inside its span each output reads, found in one pass along the strands.

Nearly every strand can be proved free of holes from its table alone. The rest carry a bit set for
each entry of the table, within a budget.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import lcm

from convcalc import limits
from convcalc.analysis.fields.strands import Strand
from convcalc.analysis.fields.tables import NO_FIRST, Table
from convcalc.indexing.maps import Segment, Window
from convcalc.indexing.resampling import Resample

# Shifting this many bits takes about as long as looking at one entry.
_BITS_PER_UNIT = 2048

# What one output reads: (first, last, bits). Bit i stands for input first + i, and 0 means all.
Piece = tuple[int, int, int]


class Coverage:
    """`bits` has a bit set for each entry of a strand's table, or an empty list for no holes.

    A strand that could not be worked out is missing from it.
    """

    def __init__(self, strands: Sequence[Strand]) -> None:
        self.bits: dict[Strand, list[int]] = {}
        self.gave_up: Strand | None = None
        work = limits.HOLE_WORK + limits.HOLE_WORK_PER_LAYER * len(strands)
        self._spend = limits.Budget(work, limits.Exhausted).spend
        self._tiled: set[Strand] = set()  # no holes, and no input between neighbouring outputs
        for strand in strands:
            if all(source in self.bits for source in strand.sources):
                try:
                    self._visit(strand)
                except limits.Exhausted:
                    self.gave_up = self.gave_up or strand

    def _visit(self, strand: Strand) -> None:
        index_map, table = strand.map, strand.table
        tiles = index_map is not None and index_map.solid and strand.sources[0] in self._tiled
        if tiles or not strand.sources:
            self.bits[strand] = []
            self._tiled.add(strand)
        elif table:
            bits = [] if self._stays_solid(strand, table) else self._listed(strand, table)
            self.bits[strand] = bits if any(bits) else []
            if not any(bits) and _touching(table, 1):
                self._tiled.add(strand)

    def _stays_solid(self, strand: Strand, table: Table) -> bool:
        if any(self.bits[source] for source in strand.sources):
            return False
        tables = [source.table for source in strand.sources if source.table]
        if isinstance(window := strand.map, Window):
            return window.kernel == 1 or _touching(tables[0], window.dilation)
        if strand.map:
            resized = isinstance(strand.map, Resample) and _touching(tables[0], 1)
            return resized or isinstance(strand.map, Segment)
        outputs = _outputs(table)
        firsts = map(max, *(some.at(some.firsts, outputs) for some in tables))
        lasts = map(min, *(some.at(some.lasts, outputs) for some in tables))
        return all(first <= last + 1 for first, last in zip(firsts, lasts, strict=True))

    def _listed(self, strand: Strand, table: Table) -> list[int]:
        bits = []
        for output in _outputs(table):
            taps = strand.map.taps(output) if strand.map else (output,)
            pieces = [piece for source in strand.sources for piece in self.pieces(source, taps)]
            bits.append(self._union(pieces))
        return bits

    def pieces(self, strand: Strand, outputs: Sequence[int]) -> list[Piece]:
        """What each of `outputs` reads, less those that read nothing."""
        table, bits = strand.table, self.bits[strand] or [0]
        assert table
        self._spend(len(outputs) + 1)
        spans = zip(table.at(table.firsts, outputs), table.at(table.lasts, outputs), strict=True)
        return [
            (first, last, bits[(output - table.origin) % len(bits)])
            for output, (first, last) in zip(outputs, spans, strict=True)
            if first != NO_FIRST
        ]

    def _union(self, pieces: list[Piece]) -> int:
        if len(pieces) < 2:
            return pieces[0][2] if pieces else 0
        pieces.sort()
        start, reach = pieces[0][0], pieces[0][0] - 1
        for first, last, bits in pieces:
            if not bits and first <= reach + 1:
                reach = max(reach, last)
        if reach == max(last for _, last, _ in pieces):
            return 0
        union = self._painted(pieces, start)
        return union if union & (union + 1) else 0

    def _painted(self, pieces: Sequence[Piece], start: int) -> int:
        self._spend(len(pieces) * (max(last for _, last, _ in pieces) - start) // _BITS_PER_UNIT)
        union = 0
        for first, last, bits in pieces:
            union |= (bits or (2 << last - first) - 1) << first - start
        return union

    def share_read(self, strands: Iterable[Strand]) -> tuple[int, int] | None:
        """(3, 5) if the outputs of `strands` together read 3 of every 5 inputs. None if unknown."""
        periodic = []
        for strand in strands:
            table = strand.table
            if strand in self._tiled or strand not in self.bits or not (table and table.advance):
                return None
            periodic.append((strand, len(table.firsts), table.advance))
        period, read = lcm(*(advance for _, _, advance in periodic)), 0
        try:
            self._spend(period // _BITS_PER_UNIT)
            for strand, phases, advance in periodic:
                self._spend(period // advance * phases)
                if pieces := self.pieces(strand, range(period // advance * phases)):
                    read |= self._painted(pieces, min(pieces)[0] // period * period)
        except limits.Exhausted:
            self.gave_up = self.gave_up or periodic[-1][0]
            return None
        while (periods := -(read.bit_length() // -period)) > 1:
            half = (periods + 1) // 2 * period
            read = read >> half | read & (1 << half) - 1
        return read.bit_count(), period


def _outputs(table: Table) -> range:
    return range(table.origin, table.origin + len(table.firsts))


def _touching(table: Table, step: int) -> bool:
    """Whether the spans of outputs `step` apart always overlap or touch."""
    if not table.rising:
        return False
    later = range(table.origin + step, _outputs(table).stop + (step if table.advance else 0))
    pairs = zip(table.at(table.firsts, later), table.lasts, strict=False)
    return all(first <= last + 1 for first, last in pairs)
