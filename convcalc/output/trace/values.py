"""One value of a trace, as `--get` prints it."""

from __future__ import annotations

from typing import Any

from convcalc.analysis.trace import Trace
from convcalc.errors import SpecError, quoted, unknown
from convcalc.report.values import bare


def value_text(trace: Trace, path: str) -> str:
    """Commas part a list's entries, and spaces part lists: the axes, or the rows of the counts."""
    key, *indices = path.strip().split(".")
    figures = trace.to_dict()
    if key not in figures.keys() - {"boxes"}:
        raise unknown("key", key, [known for known in figures if known != "boxes"])
    if not trace.exact and key not in ("axes", "at", "input_at", "size", "exact"):
        raise SpecError(
            f"{key} is only a bound: what {trace.unknown} reads is not known exactly",
            fix="trace an earlier layer with --layer, or read the bound from --format json",
        )
    value: Any = trace.positions if key == "positions" else figures[key]
    if key == "ranges":
        value = [[f"{first}-{last}" for first, last in axis] for axis in value]
    for index in indices:
        size = len(value) if isinstance(value, list) else 0
        if not (index.removeprefix("-").isdecimal() and len(index) < 20):
            raise SpecError(f"{key} takes a whole number after the dot, not {quoted(index)}")
        if not -size <= int(index) < size:
            raise SpecError(f"{key} has no entry {index}")
        value = value[int(index)]
    return _flat(value)


def _flat(value: Any) -> str:
    nested = isinstance(value, list) and value and isinstance(value[0], list)
    return " ".join(map(_flat, value)) if nested else bare(value)
