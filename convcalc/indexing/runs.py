"""Sets of indices as sorted, disjoint, half-open runs, so that a long stretch costs nothing."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator

from convcalc import limits
from convcalc.errors import SpecError

Run = tuple[int, int]
Runs = tuple[Run, ...]


class TooScattered(SpecError):
    """A set would take more separate runs than the limit allows."""

    def __init__(self) -> None:
        super().__init__(
            f"this would follow more than {limits.RUNS:,} separate positions",
            fix="use a smaller input or an earlier layer",
        )


def afford(count: int) -> None:
    if count > limits.RUNS:
        raise TooScattered


def joined(runs: Iterable[Run]) -> Runs:
    """The union of runs in any order; empty ones vanish."""
    merged: list[Run] = []
    for start, stop in sorted(runs):
        if start >= stop:
            continue
        if merged and start <= merged[-1][1]:
            if stop > merged[-1][1]:
                merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)


def of(indices: Iterable[int]) -> Runs:
    return joined((index, index + 1) for index in indices)


def clipped(runs: Runs, start: int, stop: int) -> Runs:
    return tuple((max(a, start), min(b, stop)) for a, b in runs if b > start and a < stop)


def size(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def members(runs: Runs) -> Iterator[int]:
    """Every index, in order. Refuses a set too large to walk."""
    afford(size(runs))
    return (index for start, stop in runs for index in range(start, stop))


def holds(runs: Runs, index: int) -> bool:
    after = bisect_right(runs, index, key=lambda run: run[0])
    return after > 0 and index < runs[after - 1][1]
