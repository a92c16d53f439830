"""A progress bar for work that takes long."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from convcalc.output import text

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1
_BAR = 20


@contextmanager
def progress_reporter() -> Iterator[Callable[[str, int, int], None]]:
    """One line on a terminal's standard error, shown once the work proves slow, then erased."""
    columns = text.width(sys.stderr)
    due: float | None = None
    drawn = False

    def report(stage: str, done: int, total: int) -> None:
        nonlocal due, drawn
        due = due or monotonic() + _QUIET_SECONDS
        if columns and monotonic() >= due:
            due, drawn = monotonic() + _REDRAW_SECONDS, True
            bar = ("█" * (_BAR * done // max(total, 1))).ljust(_BAR, "░")
            line = f"{bar} {stage} {done:,}/{total:,}" if total else f"{stage}: run {done:,}"
            _overwrite(line, columns)

    try:
        yield report
    finally:
        if columns and drawn:
            _overwrite("", columns)


def _overwrite(line: str, columns: int) -> None:
    shown = text.printable(line, sys.stderr)[: columns - 1].ljust(columns - 1)
    print(f"\r{shown}\r", end="", file=sys.stderr, flush=True)
