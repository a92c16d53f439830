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
_NONE = Values()
PerAxis = Values  # an entry for each position axis, which is None until it is found


@dataclass
class Solution:
    """Each attribute is the JSON key of that name; docs/solve.md describes them."""

    name: str | None = None
    layout: str | None = None
    axes: Values = _NONE
    layer: str | None = None
    size: PerAxis = _NONE
    fits: bool | None = None
    wanted: Values | None = None
    min_size: PerAxis = _NONE
    max_size: PerAxis = _NONE
    rule: PerAxis = _NONE
    sizes: PerAxis = _NONE
    below: PerAxis = _NONE
    above: PerAxis = _NONE
    nearest: PerAxis = _NONE
    coupled: bool = False
    coupled_at: str | None = None
    equal_sides: bool = False
    alternatives: Values = _NONE
    formula: PerAxis = _NONE
    output_formula: Values | None = None
    lossless: PerAxis = _NONE
    lossless_size: PerAxis = _NONE
    lossless_padding: PerAxis = _NONE
    ratio: PerAxis = _NONE
    proportional: PerAxis = _NONE
    proportional_size: PerAxis = _NONE
    proportional_padding: PerAxis = _NONE
    halo: PerAxis = _NONE
    halo_before: PerAxis = _NONE
    halo_after: PerAxis = _NONE
    align: PerAxis = _NONE
    history: PerAxis = _NONE
    tiled_size: PerAxis = _NONE
    no_halo: PerAxis = _NONE
    global_from: PerAxis = _NONE
    searched: Values | None = None
    why_searched: str | None = None
    confirmed: Values | None = None
    variable: str | None = None
    value: int | None = None
    range: Values | None = None
    conflict: Values = _NONE
    report: Report | None = field(default=None, repr=False)  # at a size, or the value, that works
    error: Error | None = None  # why there is no answer

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.type == "PerAxis" and not getattr(self, each.name):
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
        found = {"network": self.report.to_dict()} if self.report and self.variable else {}
        return self._keys() | found

    def get(self, path: str) -> Any:
        """The value that `--get` prints. One that is not known is refused, and never null."""
        key, _, index = path.strip().partition(".")
        keys = self._keys() | ({self.variable: self.value} if self.variable else {})
        if self.variable and self.report and key in KEYS:
            return exact_value(self.report.row(self.layer), path)
        if key not in keys:
            raise unknown("key", key, keys)
        value: Any = keys[key]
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
