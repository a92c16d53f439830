"""The steady state of a stream, read off the middle of a schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf, isqrt
from typing import NamedTuple

import numpy as np

from convcalc.analysis.fields.listing.arrays import Array
from convcalc.graph import TensorId
from convcalc.indexing.maps import Whole
from convcalc.solver.tiling import maps_of
from convcalc.streaming.schedule import Schedule, Wait

_MOST_PERIODS = 4096  # a mask may need a chunk of up to this many periods of the strided layers


class CannotStream(Exception):
    def __init__(self, node: int | None, reason: str, fix: str | None = None) -> None:
        super().__init__(reason)
        self.node, self.reason, self.fix = node, reason, fix


class TooShort(CannotStream):
    """The pattern may repeat on a longer input."""


class Steady(NamedTuple):
    """Chunks end `lookahead` inputs past a multiple of `chunk`, from `first_chunk` on."""

    chunk: int
    lookahead: int
    first_chunk: int
    steps: dict[TensorId, int]  # that each tensor gains with one chunk
    kept: dict[tuple[int, TensorId], float]  # by layer and input; infinite if it keeps growing
    firsts: dict[tuple[int, TensorId], int]  # how many of those are the first steps, not the latest


def steady_state(schedule: Schedule, period: int) -> Steady:
    """`period` is a shift of the input that moves all strided layers by whole steps."""
    targets = schedule.targets
    middle = np.arange(schedule.length // 3, 2 * schedule.length // 3)
    _need_progress(schedule, targets, middle[[0, -1]])
    chunk = next((n for n in _chunks(period, len(middle) // 2) if _repeats(schedule, middle, n)), 0)
    if not chunk:
        raise TooShort(None, f"its reads do not repeat within {schedule.length:,} steps")
    ends = middle[[0, chunk]]
    steps = {tensor: int(np.ptp(schedule.count(tensor, ends))) for tensor in schedule.ready}
    chunks = np.arange(1, schedule.length // 2 // chunk + 1)
    # By chunk, how long after its end its last output is ready.
    lags = np.max(
        [schedule.ready[t].take(chunks * steps[t] - 1, mode="clip") for t in targets], axis=0
    )
    lags -= chunks * chunk
    lookahead = max(int(lags[-1]), 0)
    times, unsteady = chunks * chunk + lookahead, lags > lookahead
    kept, firsts = dict[tuple[int, TensorId], float](), {}
    for wait in schedule.waits:
        key, sizes = (wait.node, wait.source), wait.kept(times)
        if not _grows(wait, middle):
            kept[key] = max(int(sizes[-1]), wait.at_the_end)
            unsteady |= sizes > kept[key]
        elif wait.pending(times[-2:-1]) == wait.pending(times[-1:]):
            # Attention may keep its first steps for ever, and drop those behind them.
            kept[key], firsts[key] = wait.pending(times[-1:]), wait.pending(middle)
        else:
            kept[key] = inf
    first = int(times[np.flatnonzero(unsteady).max(initial=-1) + 1])
    return Steady(chunk, lookahead, first, steps, kept, firsts)


def need_same_stream(short: Schedule, long: Schedule, ours: Steady, theirs: Steady) -> None:
    """Raises CannotStream unless the longer input only has more of the same chunks."""
    for tensor, steps in theirs.steps.items():
        more = len(long.ready[tensor]) - len(short.ready[tensor])
        if steps and more * theirs.chunk >= steps * (long.length - short.length + theirs.chunk):
            raise CannotStream(tensor.node, "it waits for the end of the input")
    if ours != theirs:
        changed = (key[0] for key, steps in ours.kept.items() if theirs.kept.get(key) != steps)
        raise CannotStream(next(changed, None), "what it reads depends on the input's length")


def _need_progress(schedule: Schedule, targets: Sequence[TensorId], ends: Array) -> None:
    """Names the first layer that waits for the input's end, or whose output has ended."""
    stalled = [t for t in schedule.ready if not np.ptp(schedule.count(t, ends))]
    if not set(stalled).intersection(targets):
        return
    waiting = [tensor for tensor in stalled if schedule.ready[tensor][-1] > ends[-1]]
    if not waiting:
        raise TooShort(stalled[0].node, "it keeps only the first steps")
    fit = schedule.network.fitted[waiting[0].node].fit
    sizes = {len(wait.ready) for wait in schedule.waits if wait.node == waiting[0].node}
    if any(isinstance(one, Whole) and one.size_in in sizes for one in maps_of(fit.routes)):
        raise CannotStream(waiting[0].node, fit.leak_cause or "it reads the whole time axis")
    raise TooShort(waiting[0].node, "it waits for the end of the input")


def _chunks(period: int, most: int) -> Iterator[int]:
    small = [n for n in range(1, isqrt(period) + 1) if period % n == 0]
    yield from sorted({n for n in (*small, *(period // n for n in small)) if n <= most})
    yield from range(2 * period, min(most, _MOST_PERIODS * period) + 1, period)


def _repeats(schedule: Schedule, times: Array, chunk: int) -> bool:
    """Whether each tensor gains equally many steps with every chunk, and each cache stays."""
    for tensor in reversed(schedule.ready):
        counts = schedule.count(tensor, times)
        if np.ptp(counts[chunk:] - counts[:-chunk]):
            return False
    caches = (wait.kept(times) for wait in schedule.waits if not _grows(wait, times))
    return all(np.array_equal(sizes[chunk:], sizes[:-chunk]) for sizes in caches)


def _grows(wait: Wait, times: Array) -> bool:
    """Whether the very first steps are still needed, though more keep coming."""
    early, late = wait.kept(times[[0, -1]])
    return bool(late - early == np.ptp(np.searchsorted(wait.ready, times[[0, -1]], "right")) > 0)
