"""What `solve` finds."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from math import inf
from typing import Any

from convcalc.errors import Error, SpecError, quoted, unknown
from convcalc.keys import KEYS
from convcalc.report.report import VERSION, Report
from convcalc.report.rows import Values
from convcalc.report.values import exact_value

_TILING = ("halo", "halo_before", "halo_after", "align", "history")
_NOT_KEYS = ("report", "error")


def _per_axis() -> Any:
    return field(default=Values(), metadata={"per_axis": True})


@dataclass
class Solution:
    """Each attribute is the JSON key of that name; docs/solve.md describes them."""

    name: str | None = None
    layout: str | None = None
    axes: Values = Values()
    layer: str | None = None
    size: Values = _per_axis()
    fits: bool | None = None
    wanted: Values | None = None
    min_size: Values = _per_axis()
    max_size: Values = _per_axis()
    rule: Values = _per_axis()
    sizes: Values = _per_axis()
    below: Values = _per_axis()
    above: Values = _per_axis()
    nearest: Values = _per_axis()
    coupled: bool = False
    coupled_at: str | None = None
    equal_sides: bool = False
    alternatives: Values = Values()
    formula: Values = _per_axis()
    output_formula: Values | None = None
    lossless: Values = _per_axis()
    lossless_size: Values = _per_axis()
    lossless_padding: Values = _per_axis()
    ratio: Values = _per_axis()
    proportional: Values = _per_axis()
    proportional_size: Values = _per_axis()
    proportional_padding: Values = _per_axis()
    halo: Values = _per_axis()
    halo_before: Values = _per_axis()
    halo_after: Values = _per_axis()
    align: Values = _per_axis()
    history: Values = _per_axis()
    tiled_size: Values = _per_axis()
    no_halo: Values = _per_axis()
    global_from: Values = _per_axis()
    searched: Values | None = None
    why_searched: str | None = None
    confirmed: Values | None = None
    variable: str | None = None
    value: int | None = None
    range: Values | None = None
    conflict: Values = Values()
    report: Report | None = field(default=None, repr=False)  # at a size, or the value, that works
    error: Error | None = None  # why there is no answer

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.metadata and not getattr(self, each.name):
                setattr(self, each.name, Values([None] * len(self.axes)))

    @property
    def solved(self) -> bool:
        return self.error is None

    def _keys(self) -> dict[str, Any]:
        own = {
            f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.name not in _NOT_KEYS
        }
        problem = self.error and self.error.problem
        return {"version": VERSION, "solved": self.solved, "problem": problem, **own}

    def to_dict(self) -> dict[str, Any]:
        found = self.report and self.variable is not None
        return self._keys() | ({"network": self.report.to_dict()} if found and self.report else {})

    def get(self, path: str) -> Any:
        """The value that `--get` prints. One that is not known is refused, and never null."""
        key, _, index = path.strip().partition(".")
        keys = self._keys() | ({self.variable: self.value} if self.variable else {})
        if self.variable and self.report and key in KEYS:
            return exact_value(self.report.row(self.layer), path)
        if key not in keys:
            raise unknown("key", key, keys)
        value = keys[key]
        entries = range(len(value) if isinstance(value, list) else 0)
        if index and index not in map(str, range(-len(entries), len(entries))):
            raise SpecError(f"{key} has no entry {quoted(index)}")
        for axis in [entries[int(index)]] if index else entries:
            if value[axis] is None:
                value[axis] = self._missing(key, axis)
        return value[int(index)] if index else value

    def _missing(self, key: str, axis: int) -> float | None:
        if key in _TILING and self.global_from[axis]:
            return None if key == "align" else inf
        if key in _TILING and self.no_halo[axis]:
            raise SpecError(f"there is no {key}: {self.no_halo[axis]}")
        if self.searched and key not in ("size", "no_halo", "global_from", "history"):
            first, last = self.searched
            problem = f"{key} is not known: sizes were tried one by one, from {first} to {last}"
            raise SpecError(f"{problem}, because {self.why_searched}")
        return None


def _plain(value: Any) -> Any:
    return [_plain(entry) for entry in value] if isinstance(value, tuple | list) else value
