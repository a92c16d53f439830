"""The steady state of a stream, read off the middle of a schedule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf, isqrt
from typing import NamedTuple

import numpy as np

from convcalc.analysis.fields.listing.arrays import Array
from convcalc.graph import TensorId
from convcalc.indexing.maps import Whole
from convcalc.indexing.steps import Along
from convcalc.streaming.schedule import Schedule, Wait

_MOST_PERIODS = 4096  # of the convolutions, in one chunk of a mask or a window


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


def steady_state(schedule: Schedule, targets: Sequence[TensorId], period: int) -> Steady:
    """`period` is a shift of the input that moves all strided layers by whole steps."""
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
    times, unsteady, kept = chunks * chunk + lookahead, lags > lookahead, {}
    for wait in schedule.waits:
        sizes = wait.kept(times)
        if _grows(wait, middle):
            # Attention may keep its first steps for ever, and drop those behind them.
            early, late = (wait.pending(int(time)) for time in times[-2:])
            kept[wait.node, wait.source] = late if early == late else inf
        else:
            kept[wait.node, wait.source] = int(sizes[-1])
            unsteady |= sizes > sizes[-1]
    first = int(times[np.flatnonzero(unsteady).max(initial=-1) + 1])
    return Steady(chunk, lookahead, first, steps, kept)


def _need_progress(schedule: Schedule, targets: Sequence[TensorId], ends: Array) -> None:
    """Names the first layer that waits for the input's end, or whose output has ended."""
    stalled = [t for t in schedule.ready if not np.ptp(schedule.count(t, ends))]
    if not set(stalled).intersection(targets):
        return
    waiting = [tensor for tensor in stalled if schedule.ready[tensor][-1] > ends[-1]]
    if not waiting:
        raise TooShort(stalled[0].node, "it keeps only the first steps")
    fit = schedule.network.fitted[waiting[0].node].fit
    maps = [step.map for route in fit.routes for step in route or () if type(step) is Along]
    sizes = {len(wait.ready) for wait in schedule.waits if wait.node == waiting[0].node}
    if any(isinstance(one, Whole) and one.size_in in sizes for one in maps):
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
