"""The first and last input that each output index reads, and how an index map changes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate
from math import inf
from typing import Any, NamedTuple

from convcalc.indexing.maps import Cone, IndexMap, Prefix, Window

# An input position, or an infinity that loses every min or max where an output reads nothing.
Read = Any
NO_FIRST, NO_LAST = inf, -inf


class Table:
    """Entries from `origin` on. With an `advance` they repeat, that much further each time."""

    __slots__ = ("advance", "firsts", "lasts", "origin", "rising")

    def __init__(
        self, firsts: list[Read], lasts: list[Read], advance: int | None, origin: int = 0
    ) -> None:
        self.firsts, self.lasts, self.advance, self.origin = firsts, lasts, advance, origin
        # Then a window's extremes lie at its two ends.
        self.rising: bool = NO_FIRST not in firsts and (
            len(firsts) == 1 or (self._rises(firsts) and self._rises(lasts))
        )

    def _rises(self, values: list[Read]) -> bool:
        wraps = self.advance is None or values[-1] <= values[0] + self.advance
        return wraps and values == sorted(values)

    def at(self, values: list[Read], indices: Iterable[int]) -> list[Read]:
        """`firsts` or `lasts` at the given indices."""
        advance, period, origin = self.advance, len(values), self.origin
        if advance is None:
            return [values[index - origin] for index in indices]
        if indices == range(period):
            return values
        return [values[index % period] + index // period * advance for index in indices]

    def last(self, index: int) -> Read:
        if self.advance is None:
            return self.lasts[index - self.origin]
        periods, phase = divmod(index, len(self.lasts))
        return self.lasts[phase] + periods * self.advance

    def extremes(self, taps: Sequence[int]) -> tuple[Read, Read]:
        """The first and last input that any of `taps` reads."""
        if self.rising and taps:
            return self.at(self.firsts, taps[:1])[0], self.last(taps[-1])
        # A tap one period later reads strictly later, so the middle of a long window never counts.
        some = len(self.firsts) if isinstance(taps, range) else len(taps)
        return (
            min(self.at(self.firsts, taps[:some]), default=NO_FIRST),
            max(self.at(self.lasts, taps[-some:]), default=NO_LAST),
        )


def cost(table: Table, index_map: IndexMap, outputs: int) -> int:
    """Roughly how many entries `through` would look at."""
    if table.rising or isinstance(index_map, Prefix):
        return outputs * (1 if isinstance(index_map, Window) else 4)
    _, low, high, scale = index_map.cone()
    taps = index_map.kernel if isinstance(index_map, Window) else (high - low) // scale + 1
    return outputs * (3 + min(taps, len(table.firsts)))


def through(table: Table, index_map: IndexMap, outputs: range, advance: int | None) -> Table:
    """The table after the map, for the given outputs."""
    if isinstance(index_map, Prefix):
        lead = 0 if table.advance is None else len(table.lasts)
        lasts = table.at(table.lasts, range(outputs.start - lead, outputs.stop))
        firsts, lasts = table.at(table.firsts, outputs), list(accumulate(lasts, max))[lead:]
    elif table.rising and isinstance(index_map, Window):
        stride, reach = index_map.stride, index_map.span - 1
        start = outputs.start * stride - index_map.left
        stop = start + len(outputs) * stride
        firsts = table.at(table.firsts, range(start, stop, stride))
        lasts = table.at(table.lasts, range(start + reach, stop + reach, stride))
    elif table.rising and index_map.solid:
        taps = list(map(index_map.taps, outputs))
        firsts = table.at(table.firsts, [some[0] for some in taps])
        lasts = table.at(table.lasts, [some[-1] for some in taps])
    else:
        pairs = [table.extremes(index_map.taps(output)) for output in outputs]
        firsts, lasts = [first for first, _ in pairs], [last for _, last in pairs]
    return Table(firsts, lasts, advance, outputs.start)


def widest(tables: Sequence[Table], outputs: range, advance: int | None) -> Table:
    """The table of a merge: the extremes, entry by entry."""
    firsts = map(min, *[table.at(table.firsts, outputs) for table in tables])
    lasts = map(max, *[table.at(table.lasts, outputs) for table in tables])
    return Table(list(firsts), list(lasts), advance, outputs.start)


class Envelope(NamedTuple):
    """A bound in place of a table: output t reads from slope·t + low to slope·t + high."""

    slope: Fraction
    low: Fraction
    high: Fraction

    @staticmethod
    def around(table: Table, slope: Fraction) -> Envelope:
        rise, run = slope.numerator, slope.denominator
        firsts = (run * first - rise * t for t, first in enumerate(table.firsts, table.origin))
        lasts = (run * last - rise * t for t, last in enumerate(table.lasts, table.origin))
        low, high = min(firsts), max(lasts)
        if NO_FIRST in (low, -high):
            low = high = 0
        return Envelope(slope, Fraction(low, run), Fraction(high, run))

    def through(self, cone: Cone) -> Envelope:
        step = self.slope / cone.scale
        return Envelope(step * cone.slope, self.low + step * cone.low, self.high + step * cone.high)

    def joined(self, other: Envelope, outputs: range) -> Envelope:
        drifts = [(other.slope - self.slope) * t for t in (outputs.start, outputs.stop - 1)]
        low, high = other.low + min(drifts), other.high + max(drifts)
        return Envelope(self.slope, min(self.low, low), max(self.high, high))
