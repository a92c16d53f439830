"""The figures of a receptive field, read off the strands."""

from __future__ import annotations

from collections.abc import Iterable
from math import ceil, floor
from typing import NamedTuple

from convcalc.analysis.borders import real_ends
from convcalc.analysis.strands import Jump, Strand, Strands
from convcalc.analysis.tables import NO_FIRST, NO_LAST, Read
from convcalc.analysis.tracks import Doubt, Track


class Field(NamedTuple):
    """The figures along one position axis of the input. None is unbounded, or unknown in doubt."""

    rf: int | None
    rf_min: int | None
    local_rf: int | None
    global_from: int | None
    jump: Jump | None
    start: int | None
    lookahead: int | None
    doubt: Doubt | None

    def causal(self) -> bool | None:
        if self.rf == 0 or (self.lookahead is not None and self.lookahead <= 0):
            return True
        return None if self.doubt else False


READS_NOTHING = Field(0, 0, 0, None, None, None, None, None)


class Spans(NamedTuple):
    widest: int
    narrowest: int
    start: int | None
    lookahead: Read
    witness: int | None  # an output that reads that far ahead
    doubt: Doubt | None = None


def frame_end(output: int, jump: Jump) -> int:
    """The last input of an output's own frame."""
    return -((output + 1) * jump.numerator // -jump.denominator) - 1


class Fields:
    """Reads figures off finished strands, each strand once."""

    def __init__(self, strands: Strands, input_sizes: Iterable[int]) -> None:
        self.ends = real_ends(strands)
        self.longest = max(input_sizes, default=1)
        self._spans: dict[Strand, Spans] = {}
        self._bounded: dict[Strand, Doubt] = {}
        for strand in strands.made.values():
            if not strand.table:
                self._note_untabled(strand)

    def _note_untabled(self, strand: Strand) -> None:
        """These depend on their sources, so they are taken in order, without recursion."""
        if strand.aligned:
            doubts = [self._bounded[source] for source in strand.sources if source in self._bounded]
            own = Doubt(strand.node, "its pattern of reads is too long to list")
            self._bounded[strand] = min(doubts, default=own)
            return
        spans = [self.spans(source) for source in strand.sources]
        self._spans[strand] = Spans(
            max(some.widest for some in spans),
            min(some.narrowest for some in spans),
            min((some.start for some in spans if some.start is not None), default=None),
            max(some.lookahead for some in spans),
            None,
            min((some.doubt for some in spans if some.doubt), default=None),
        )

    def field(self, track: Track) -> Field:
        timing = track.timing()
        if track.local is None or timing is None:
            return Field(None, None, None, track.global_from, None, None, None, track.doubt)
        local, placed = self.spans(track.local), self.spans(timing.local)
        ahead = timing.full and self.spans(timing.full)
        bounded, doubt = track.global_from is None, track.doubt
        if not (bounded or local.widest or doubt):
            doubt = Doubt(track.local.node, "it may keep only outputs that read nothing")
        return Field(
            local.widest if bounded else None,
            local.narrowest if bounded else None,
            local.widest,
            track.global_from,
            timing.local.jump,
            placed.start,
            ahead.lookahead if ahead and ahead.lookahead != NO_LAST else None,
            doubt or local.doubt or placed.doubt or (ahead.doubt if ahead else None),
        )

    def spans(self, strand: Strand) -> Spans:
        if strand not in self._spans:
            spans = self._from_table(strand) if strand.table else self._from_envelope(strand)
            self._spans[strand] = self._at_borders(strand, spans) if strand.copies else spans
        return self._spans[strand]

    def _from_table(self, strand: Strand) -> Spans:
        table = strand.table
        assert table
        outputs = range(strand.size if table.advance is None else len(table.firsts))
        firsts, lasts = table.at(table.firsts, outputs), table.at(table.lasts, outputs)
        widths = [b - a + 1 for a, b in zip(firsts, lasts, strict=True) if a != NO_FIRST] or [0]
        start = None if firsts[0] == NO_FIRST else firsts[0]
        return Spans(max(widths), min(widths), start, *_furthest(enumerate(lasts), strand.jump))

    def _from_envelope(self, strand: Strand) -> Spans:
        assert strand.envelope
        slope, low, high = strand.envelope
        width = floor(high - low) + 1
        ahead = max(slope * t + high - (t + 1) * strand.jump + 1 for t in (0, strand.size - 1))
        return Spans(width, width, ceil(low), floor(ahead), None, self._bounded[strand])

    def _at_borders(self, strand: Strand, spans: Spans) -> Spans:
        if strand not in self.ends:
            doubt = spans.doubt or Doubt(strand.node, "its borders are too wide to list")
            ahead = max(spans.lookahead, self.longest - 1)
            return spans._replace(lookahead=ahead, witness=None, doubt=doubt)
        ahead, witness = _furthest(self.ends[strand].lasts.items(), strand.jump)
        return (
            spans._replace(lookahead=ahead, witness=witness) if ahead > spans.lookahead else spans
        )


def _furthest(lasts: Iterable[tuple[int, Read]], jump: Jump) -> tuple[Read, int | None]:
    ahead = {output: last - frame_end(output, jump) for output, last in lasts}
    witness = max(ahead, key=ahead.__getitem__, default=None)
    return (NO_LAST, None) if witness is None else (ahead[witness], witness)
