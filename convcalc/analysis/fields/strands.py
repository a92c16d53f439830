"""The network as one position axis sees it: a graph of index maps and merges.

Most strands get a periodic table when they are made, at a cost that does not depend on the
input's size. The rest are listed position by position at the end, or bounded if that is too dear.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from fractions import Fraction
from math import gcd, lcm

from convcalc import limits
from convcalc.analysis.fields import tables
from convcalc.analysis.fields.tables import NO_FIRST, Envelope, Table
from convcalc.errors import LimitError
from convcalc.indexing.maps import Border, IndexMap, Segment, Stretch
from convcalc.indexing.resampling import Resample

Jump = int | Fraction


def frame_end(output: int, jump: Jump) -> int:
    """The last input of an output's own frame."""
    return -((output + 1) * jump.numerator // -jump.denominator) - 1


class Strand:
    """One axis of a tensor: the input itself, a map of one source, or a merge of several."""

    __slots__ = (
        "aligned",
        "copies",
        "envelope",
        "gaps",
        "jump",
        "length",
        "map",
        "node",
        "partial",
        "size",
        "sources",
        "spliced",
        "stretched",
        "table",
    )

    def __init__(
        self,
        node: int,
        size: int,
        jump: Jump,
        sources: Sequence[Strand] = (),
        index_map: IndexMap | None = None,
    ) -> None:
        self.node = node  # the layer that first made it
        self.size, self.jump, self.sources, self.map = size, jump, sources, index_map
        self.table: Table | None = None
        self.envelope: Envelope | None = None
        self.aligned = True  # False: the sources lie side by side, and no output reads two
        self.gaps = False  # some outputs may read nothing
        self.copies = False  # padding that copies real inputs lies on the way here
        self.partial = False  # it covers only a part of the input, whatever the input's length
        self.spliced: bool = type(index_map) is Segment or any(s.spliced for s in sources)
        self.stretched: bool = type(index_map) is Stretch or (
            bool(sources) and all(source.stretched for source in sources)
        )
        self.length: int = sources[0].length if sources else size  # of the input

    @property
    def stamp(self) -> Jump:
        """Inputs per output frame. On an axis as long as the input, output t stands at input t."""
        return 1 if self.size == self.length > 1 and self.aligned else self.jump


class Strands:
    """Makes strands, each only once, so that both axes of a square image share their work."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Strand] = {}  # in an order where sources come first
        self.node = 0
        self.work = limits.TABLE_WORK

    def afford(self, entries: int, work: int) -> bool:
        if entries > limits.PERIOD or work > self.work + limits.TABLE_WORK_PER_LAYER * len(
            self.made
        ):
            return False
        self.work -= work
        return True

    def root(self, size: int) -> Strand:
        strand = self.made.setdefault(size, Strand(0, size, 1))
        strand.table = Table([0], [0], 1)
        return strand

    def along(self, source: Strand, index_map: IndexMap) -> Strand:
        key = (source, index_map.key)
        if strand := self.made.get(key):
            return strand
        jump = source.jump * index_map.advance
        if index_map.period > 1 or type(jump) is not int:
            jump = Fraction(jump, index_map.period)
            jump = jump if jump.denominator > 1 else jump.numerator
        if max(jump.numerator, jump.denominator).bit_length() > limits.JUMP_BITS:
            raise LimitError(f"the jump is past the limit of 2**{limits.JUMP_BITS}")
        strand = self.made[key] = Strand(self.node, index_map.size_out, jump, (source,), index_map)
        strand.copies = source.copies or type(index_map) is Border
        strand.gaps = source.gaps or index_map.gaps
        strand.partial = source.partial or (
            index_map.fixed
            and (strand.size + 1) * jump <= min(strand.length, source.size * source.jump)
        )
        if source.table and index_map.repeats:
            period = len(source.table.firsts)
            period = period // gcd(period, index_map.advance) * index_map.period
            # An odd resize ratio is a fact about this size: it has no phases beyond the axis.
            odd = isinstance(index_map, Resample) and min(index_map.period, index_map.advance) > 1
            work = tables.cost(source.table, index_map, period)
            if not (odd and period > strand.size) and self.afford(period, work):
                advance = int(period * jump)
                strand.table = tables.through(source.table, index_map, range(period), advance)
                strand.gaps = NO_FIRST in strand.table.firsts
        return strand

    def join(self, sources: Sequence[Strand], aligned: bool = True) -> Strand:
        sources = tuple(dict.fromkeys(sources))
        if len(sources) == 1:
            return sources[0]
        aligned = aligned and all(source.aligned for source in sources)
        if strand := self.made.get((sources, aligned)):
            return strand
        jumps = {source.jump for source in sources}
        # Where jumps differ, as after a resize between odd sizes, the roundest is the intended one.
        jump = min(jumps, key=lambda jump: (jump.denominator, jump)) if aligned else max(jumps)
        strand = self.made[sources, aligned] = Strand(self.node, sources[0].size, jump, sources)
        strand.aligned = aligned
        strand.copies = any(source.copies for source in sources)
        strand.partial = all(source.partial for source in sources)
        pieces = [s.sources[0] if type(s.map) is Segment else s for s in sources]
        strand.gaps = any(piece.gaps for piece in pieces)
        known = [source.table for source in sources if source.table]
        if aligned and len(jumps) == 1 and len(known) == len(sources):
            period = lcm(*(len(table.firsts) for table in known))
            if self.afford(period, period * len(known)):
                strand.table = tables.widest(known, range(period), int(period * jump))
                strand.gaps = NO_FIRST in strand.table.firsts
        return strand

    def finish(self) -> None:
        """Give every strand without a periodic table a list of its real positions, or a bound."""
        needed = {s: range(s.size) for s in self.made.values() if s.aligned and not s.table}
        for strand in reversed(needed):
            wanted = strand.map.cone().inputs(needed[strand]) if strand.map else needed[strand]
            for source in strand.sources:
                if had := needed.get(source):
                    needed[source] = range(min(had.start, wanted.start), max(had.stop, wanted.stop))
        for strand, outputs in needed.items():
            strand.table = self._listed(strand, outputs)
            if not strand.table:
                strand.envelope = _bound(strand, outputs)

    def _listed(self, strand: Strand, outputs: range) -> Table | None:
        known = [source.table for source in strand.sources if source.table]
        count = outputs.stop - outputs.start
        if len(known) < len(strand.sources):
            return None
        if not strand.map:
            affordable = self.afford(count, count * len(known))
            return tables.widest(known, outputs, None) if affordable else None
        affordable = self.afford(count, tables.cost(known[0], strand.map, count))
        return tables.through(known[0], strand.map, outputs, None) if affordable else None


def _envelope(strand: Strand) -> Envelope:
    if strand.envelope is None:
        assert strand.table
        strand.envelope = Envelope.around(strand.table, Fraction(strand.jump))
    return strand.envelope


def _bound(strand: Strand, outputs: range) -> Envelope:
    envelope, *others = map(_envelope, strand.sources)
    for other in others:
        envelope = envelope.joined(other, outputs)
    return envelope.through(strand.map.cone()) if strand.map else envelope
