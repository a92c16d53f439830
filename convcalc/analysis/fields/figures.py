"""The figures of a receptive field, read off the strands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import ceil, floor
from typing import NamedTuple

from convcalc.analysis.fields.borders import Ahead, Borders
from convcalc.analysis.fields.strands import Jump, Strand, Strands, frame_end
from convcalc.analysis.fields.tables import NO_FIRST, NO_LAST, Read
from convcalc.analysis.fields.tracks import Doubt, Track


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
    listed: bool = False  # taken element by element from the real outputs, for this size alone

    def numbers(self) -> tuple[object, ...]:
        """All but the reason for a bound."""
        return self[:7]

    def past_listing(self, length: int) -> Field:
        """These figures of an input too large to list, with no bound wider than that input."""
        if not self.doubt:
            return self
        rf, rf_min, local_rf = (span and min(span, length) for span in self[:3])
        doubt = self.doubt._replace(
            reason=f"{self.doubt.reason}, and the input is too large to list its reads"
        )
        return self._replace(rf=rf, rf_min=rf_min, local_rf=local_rf, doubt=doubt)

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
    widest_at: int = 0  # an output with the widest span


class Figures:
    """Reads figures off finished strands, each strand once."""

    def __init__(self, strands: Strands, input_sizes: Iterable[int]) -> None:
        self.strands, self.longest = strands, max(input_sizes, default=1)
        self._unending: dict[Strand, Spans] = {}
        self._with_borders: dict[Strand, Spans] = {}
        self._bounded: dict[Strand, Doubt] = {}
        for strand in strands.made.values():
            if not strand.table:
                self._note_untabled(strand)

    @cached_property
    def borders(self) -> Borders:
        return Borders(self.strands)

    def settle(self, tracks: Iterable[Track]) -> None:
        """Borders share one budget, so which figures are bounds must not hang on who asks first."""
        if any(strand.copies for strand in self.strands.made.values()):
            for track in tracks:
                self.field(track)

    def _note_untabled(self, strand: Strand) -> None:
        """These depend on their sources, so they are taken in order, without recursion."""
        if strand.aligned:
            doubts = [self._bounded[source] for source in strand.sources if source in self._bounded]
            own = Doubt(strand.node, "its pattern of reads is too long to list")
            self._bounded[strand] = min(doubts, default=own)
            return
        self._unending[strand] = _side_by_side([self.unending(s) for s in strand.sources])
        if strand.copies:
            self._with_borders[strand] = _side_by_side([self.spans(s) for s in strand.sources])

    def field(self, track: Track) -> Field:
        timing = track.timing()
        if track.local is None or timing is None:
            return Field(None, None, None, track.global_from, None, None, None, track.doubt)
        local, placed = self.unending(track.local), self.unending(timing.local)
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

    def unending(self, strand: Strand) -> Spans:
        if strand not in self._unending:
            read = self._from_table if strand.table else self._from_envelope
            self._unending[strand] = read(strand)
        return self._unending[strand]

    def spans(self, strand: Strand) -> Spans:
        """The figures of the unending axis, with the lookahead of the real borders too."""
        if not strand.copies:
            return self.unending(strand)
        if strand not in self._with_borders:
            self._with_borders[strand] = self._at_borders(strand, self.unending(strand))
        return self._with_borders[strand]

    def _from_table(self, strand: Strand) -> Spans:
        table = strand.table
        assert table
        firsts, lasts = table.firsts, table.lasts
        if table.advance is None:
            firsts, lasts = (table.at(some, range(strand.size)) for some in (firsts, lasts))
        every_width = [b - a + 1 for a, b in zip(firsts, lasts, strict=True)]
        widths = [width for width in every_width if width > 0] or [0]
        widest_at = every_width.index(max(every_width))
        start = None if firsts[0] == NO_FIRST else firsts[0]
        outputs: Sequence[int] = range(len(lasts))
        if table.advance is not None and strand.stamp != strand.jump:
            # Reads and frames drift apart, so they are furthest apart at an end of the axis.
            every = range(strand.size)
            outputs = [*every[: len(lasts)], *every[-len(lasts) :]]
            lasts = table.at(table.lasts, outputs)
        ahead = [last - frame_end(t, strand.stamp) for t, last in zip(outputs, lasts, strict=True)]
        furthest = max(ahead)
        witness = outputs[ahead.index(furthest)]
        return Spans(max(widths), min(widths), start, furthest, witness, None, widest_at)

    def _from_envelope(self, strand: Strand) -> Spans:
        assert strand.envelope
        slope, low, high = strand.envelope
        width = floor(high - low) + 1
        ahead = max(slope * t + high - (t + 1) * strand.stamp + 1 for t in (0, strand.size - 1))
        return Spans(width, width, ceil(low), floor(ahead), None, self._bounded[strand])

    def _at_borders(self, strand: Strand, spans: Spans) -> Spans:
        if strand in self.borders.ends:
            further = self.borders.further(strand, spans.lookahead)
        else:
            further = Ahead(max(spans.lookahead, self.longest - 1), None)
        if further is None:
            return spans
        if further.witness is None and not spans.doubt:
            spans = spans._replace(doubt=Doubt(strand.node, "its borders are too wide to list"))
        return spans._replace(lookahead=further.lookahead, witness=further.witness)


def _side_by_side(spans: list[Spans]) -> Spans:
    return Spans(
        max(some.widest for some in spans),
        min(some.narrowest for some in spans),
        min((some.start for some in spans if some.start is not None), default=None),
        max(some.lookahead for some in spans),
        None,
        min((some.doubt for some in spans if some.doubt), default=None),
    )
