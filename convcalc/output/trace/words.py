"""Sets of positions and large counts in few words."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

from convcalc.analysis.trace import Trace
from convcalc.indexing.runs import Run, Runs

_MOST_PIECES = 12


def _run_text(run: Run) -> str:
    start, stop = run
    return str(start) if stop - start == 1 else f"{start}{'–' if start >= 0 else ' to '}{stop - 1}"


def _pieces(some: Runs) -> Iterator[str]:
    """Each run, or several that repeat at an even step."""
    first = 0
    while first < len(some):
        last, step = first, some[min(first + 1, len(some) - 1)][0] - some[first][0]
        while last + 1 < len(some) and some[last + 1] == tuple(e + step for e in some[last]):
            last += 1
        if last - first < 4:
            last = first
            yield _run_text(some[first])
        else:
            yield "{}, {}, …, {}".format(*(_run_text(some[i]) for i in (first, first + 1, last)))
        first = last + 1


def ranges_text(some: Runs) -> str:
    """An ellipsis continues the step before it; a count stands for stretches that are left out."""
    pieces = list(_pieces(some))
    if len(pieces) <= _MOST_PIECES:
        return ", ".join(pieces) or "none"
    shown = ", ".join(map(_run_text, some[:6]))
    return f"{shown} and {len(some) - 6:,} more stretches, up to {some[-1][1] - 1}"


def number_text(number: int | Fraction) -> str:
    if number >= 10**6:
        return f"{float(number):.1e}".replace("e+0", "e").replace("e+", "e").replace(".0e", "e")
    return f"{round(number):,}" if number >= 100 else f"{float(number):.3g}"


def position_text(trace: Trace) -> str:
    return ",".join("_" if index is None else str(index) for index in trace.at)
