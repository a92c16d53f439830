"""Sets of sizes on one axis, as stretches of a repeating pattern, and those sets in words."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from math import gcd, lcm
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.indexing import runs
from convcalc.indexing.runs import Run, Runs
from convcalc.limits import Budget
from convcalc.solver import Undecided

END = limits.NUMBER + 1  # a set that reaches it has no largest size
_TOO_LONG = "the pattern of working sizes is too long to list"
_LISTED = 12


_ALL: Runs = ((0, 1),)


class Stretch(NamedTuple):
    """The sizes from `start` to before `stop` whose remainder by `period` is in `residues`."""

    start: int
    stop: int
    period: int = 1
    residues: Runs = _ALL

    def up(self, size: int) -> int:
        """The pattern's first member from `size` on."""
        rest = size % self.period
        index = bisect_right(self.residues, rest, key=lambda run: run[1])
        if index == len(self.residues):
            return size - rest + self.period + self.residues[0][0]
        return size + max(self.residues[index][0] - rest, 0)

    def down(self, size: int) -> int:
        """The pattern's last member up to `size`."""
        rest = size % self.period
        index = bisect_right(self.residues, rest, key=lambda run: run[0]) - 1
        return min(size, size - rest - self.period * (index < 0) + self.residues[index][1] - 1)

    def between(self, start: int, stop: int) -> Iterator[Run]:
        """The pattern's longest runs from `start` to before `stop`."""
        gaps = self.opposite()
        while (start := self.up(start)) < stop:
            end = min(gaps.up(start), stop) if gaps.residues else stop
            yield start, end
            start = end

    def opposite(self) -> Stretch:
        edges = [0, *(edge for run in self.residues for edge in run), self.period]
        gaps = tuple((a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)
        return Stretch(self.start, self.stop, self.period, gaps)

    def cycle(self) -> Runs:
        """The residues, with a run that wraps around the period in one piece at the end."""
        first, last = self.residues[0], self.residues[-1]
        if len(self.residues) > 1 and first[0] == 0 and last[1] == self.period:
            return (*self.residues[1:-1], (last[0], self.period + first[1]))
        return self.residues


class Sizes:
    """Stretches in rising order, each of which starts and ends with a member."""

    __slots__ = ("stretches",)

    def __init__(self, stretches: Iterable[Stretch] = ()) -> None:
        tidy: list[Stretch] = []
        for stretch in filter(None, map(_trimmed, stretches)):
            while tidy and (both := _continued(tidy[-1], stretch)):
                stretch = both
                tidy.pop()
            tidy.append(stretch)
        self.stretches = tuple(tidy)

    @staticmethod
    def span(start: int = 1, stop: int = END) -> Sizes:
        return Sizes([Stretch(start, stop)])

    @staticmethod
    def listed(some: Runs) -> Sizes:
        """Sizes given run by run. Three or more evenly spaced runs become a pattern."""
        stretches: list[Stretch] = []
        for index, (start, stop) in enumerate(some):
            stretches.append(Stretch(start, stop))
            if index >= 2 and stretches[-3:] == [
                Stretch(*run) for run in some[index - 2 : index + 1]
            ]:
                (a, b), (c, d) = some[index - 2 : index]
                period = c - a
                if start - c == period and b - a == d - c == stop - start:
                    shifted = [(a % period + s, a % period + b - a + s) for s in (-period, 0)]
                    residues = runs.clipped(runs.joined(shifted), 0, period)
                    stretches[-3:] = [Stretch(a, stop, period, residues)]
        return Sizes(stretches)

    def __repr__(self) -> str:
        return f"Sizes({list(self.stretches)})"

    def __bool__(self) -> bool:
        return bool(self.stretches)

    def __hash__(self) -> int:
        return hash(self.stretches)

    def __eq__(self, other: object) -> bool:
        """Written alike. Sets that are written differently may still hold the same sizes."""
        return isinstance(other, Sizes) and self.stretches == other.stretches

    def __contains__(self, size: int) -> bool:
        return self.above(size) == size

    @property
    def least(self) -> int:
        return self.stretches[0].start

    @property
    def most(self) -> int | None:
        stop = self.stretches[-1].stop
        return None if stop == END else stop - 1

    def above(self, size: int) -> int | None:
        """The first member from `size` on."""
        later = (stretch for stretch in self.stretches if stretch.stop > size)
        found = next((stretch.up(max(size, stretch.start)) for stretch in later), END)
        return found if found < END else None

    def below(self, size: int) -> int | None:
        """The last member up to `size`."""
        earlier = (stretch for stretch in reversed(self.stretches) if stretch.start <= size)
        return next((stretch.down(min(size, stretch.stop - 1)) for stretch in earlier), None)

    def nearest(self, size: int) -> int:
        around = [found for found in (self.above(size), self.below(size)) if found]
        return min(around, key=lambda found: abs(found - size))

    def __and__(self, other: Sizes) -> Sizes:
        if self.stretches == other.stretches:
            return self
        ours, theirs, common = self.stretches, other.stretches, []
        i = j = 0
        while i < len(ours) and j < len(theirs):
            a, b = ours[i], theirs[j]
            start, stop = max(a.start, b.start), min(a.stop, b.stop)
            if start < stop:
                common.append(Stretch(start, stop, *_common_pattern(a, b)))
            i, j = (i + 1, j) if a.stop <= b.stop else (i, j + 1)
        return Sizes(common)

    def __invert__(self) -> Sizes:
        others, start = [], 1
        for stretch in self.stretches:
            others += [Stretch(start, stretch.start), stretch.opposite()]
            start = stretch.stop
        return Sizes([*others, Stretch(start, END)])

    def __sub__(self, other: Sizes) -> Sizes:
        return self & ~other

    def __or__(self, other: Sizes) -> Sizes:
        return self if self == other else ~(~self & ~other)


def _trimmed(stretch: Stretch) -> Stretch | None:
    start, stop = max(stretch.start, 1), min(stretch.stop, END)
    if not stretch.residues or start >= stop:
        return None
    if stretch.residues == ((0, stretch.period),):
        return stretch if stretch == (start, stop, 1, _ALL) else Stretch(start, stop)
    first_runs = list(islice(stretch.between(start, stop), 2))
    if len(first_runs) < 2:
        return Stretch(*first_runs[0]) if first_runs else None
    stop = stop if stop == END else stretch.down(stop - 1) + 1
    return Stretch(first_runs[0][0], stop, *_shortest_period(stretch))


def _shortest_period(stretch: Stretch) -> tuple[int, Runs]:
    cycle = stretch.cycle()
    most = gcd(len(cycle), stretch.period)
    for copies in (count for count in range(most, 1, -1) if most % count == 0):
        period, step = stretch.period // copies, len(cycle) // copies
        if cycle[step:] == tuple((a + period, b + period) for a, b in cycle[:-step]):
            return period, runs.clipped(stretch.residues, 0, period)
    return stretch.period, stretch.residues


def _continued(first: Stretch, second: Stretch) -> Stretch | None:
    """One stretch for both, if the pattern of either also describes the other and the gap."""
    if first.period == second.period and first.residues == second.residues:
        return first._replace(stop=second.stop) if first.up(first.stop) == second.start else None
    for pattern, other, start, stop in (
        (second, first, first.start, second.start),
        (first, second, first.stop, second.stop),
    ):
        pairs = zip_longest(pattern.between(start, stop), other.between(other.start, other.stop))
        if all(ours == theirs for ours, theirs in pairs):
            return pattern._replace(start=first.start, stop=second.stop)
    return None


def _common_pattern(a: Stretch, b: Stretch) -> tuple[int, Runs]:
    coarse, fine = (a, b) if a.period >= b.period else (b, a)
    if fine.period == 1:
        return coarse.period, coarse.residues
    budget = Budget(limits.SOLVE_RUNS, lambda: Undecided(_TOO_LONG))
    period, residues = lcm(a.period, b.period), []
    for start, stop in coarse.between(0, period):
        budget.spend()
        for run in fine.between(start, stop):
            budget.spend()
            residues.append(run)
    return period, tuple(residues)


def rule(sizes: Sizes) -> str:
    """The set in words, such as "multiples of 16, from 16"."""
    if not sizes:
        return "none"
    if sizes.least == sizes.most:
        return f"only {sizes.least}"
    return "; ".join(_shortened(map(_stretch_rule, sizes.stretches)))


def rule_so_far(sizes: Sizes, last: int) -> str:
    """The rule of sizes that were tried up to `last`, which must not read as the largest."""
    *earlier, final = sizes.stretches
    if final.up(final.stop) <= last:
        return f"{rule(sizes)} (larger sizes that were not tried may work too)"
    return f"{rule(Sizes([*earlier, final._replace(stop=END)]))} (as far as tried)"


def _shortened(items: Iterable[str]) -> list[str]:
    listed = list(items)
    return listed if len(listed) <= _LISTED else [*listed[: _LISTED - 1], "…", listed[-1]]


def _run(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start} to {stop - 1}"


def _stretch_rule(stretch: Stretch) -> str:
    start, stop, period, residues = stretch
    if period == 1:
        return _run(start, stop) if stop < END else f"any size from {start}"
    ends = f"from {start}" + (f" to {stop - 1}" if stop < END else "")
    if residues == ((0, 1),):
        return f"multiples of {period}, {ends}"
    if period == 2:
        return f"odd sizes, {ends}"
    *first, last = _shortened(_run(*run) for run in residues)
    remainders = f"{', '.join(first)} or {last}" if first else last
    return f"{remainders} more than a multiple of {period}, {ends}"


def as_data(sizes: Sizes) -> list[dict[str, Any]]:
    """The whole set for a program. Every range includes both of its ends."""
    return [
        {
            "from": start,
            "to": stop - 1 if stop < END else None,
            "period": period,
            "remainders": [[first, after - 1] for first, after in residues],
        }
        for start, stop, period, residues in sizes.stretches
    ]
