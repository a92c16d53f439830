"""What `solve` finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from math import inf
from typing import Any

from convcalc.errors import Error, SpecError, quoted, unknown
from convcalc.keys import KEYS
from convcalc.report.display import Displayed
from convcalc.report.report import VERSION, Report
from convcalc.report.rows import Values
from convcalc.report.values import exact_value
from convcalc.shapes import Shape, shape_text
from convcalc.solver.tiling import Tiling
from convcalc.words import counted

_HALOS = ("halo", "halo_before", "halo_after", "history")
_LOCAL_HALOS = ("local_halo", "local_halo_before", "local_halo_after")
_OF_THE_INPUT = ("fits", "below", "above", "nearest", "lossless_padding", "proportional_padding")
# The keys that only a proof gives, and trying sizes one by one does not.
_PROVEN = ("coupled", "coupled_at", "alternatives", "needs_batch")
_NOT_KEYS = ("report", "error")
_NONE = Values()
PerAxis = Values  # an entry for each position axis, which is None until it is found


@dataclass
class Solution(Displayed):
    """Each attribute is the JSON key of that name; docs/solve.md describes them."""

    name: str | None = None
    wrt: str | None = None
    held: dict[str, Shape] = field(default_factory=dict)
    tied: Values = _NONE
    tied_example: dict[str, Shape] = field(default_factory=dict)
    layout: str | None = None
    layout_choices: Values = _NONE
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
    needs_batch: bool = False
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
    local_halo: PerAxis = _NONE
    local_halo_before: PerAxis = _NONE
    local_halo_after: PerAxis = _NONE
    halo_exact: PerAxis = _NONE
    halo_at: PerAxis = _NONE
    align: PerAxis = _NONE
    history: PerAxis = _NONE
    tiled_size: PerAxis = _NONE
    tiled_remainder: PerAxis = _NONE
    tiled_with: PerAxis = _NONE
    no_halo: PerAxis = _NONE
    no_local_halo: PerAxis = _NONE
    global_from: PerAxis = _NONE
    searched: Values | None = None
    why_searched: str | None = None
    confirmed: Values | None = None
    variable: str | None = None
    value: int | None = None
    range: Values | None = None
    largest: bool = False
    past: str | None = None
    conflict: Values = _NONE
    assumptions: Values = _NONE
    report: Report | None = field(default=None, repr=False)  # at a size, or the value, that works
    error: Error | None = None  # why there is no answer

    def __post_init__(self) -> None:
        for key in _PER_AXIS:
            setattr(self, key, getattr(self, key) or Values([None] * len(self.axes)))

    @property
    def solved(self) -> bool:
        return self.error is None

    def __bool__(self) -> bool:
        return self.solved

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
        keys, named = self._keys(), {self.variable: self.value} if self.variable else {}
        keys = named | keys if self.largest else keys | named
        if self.variable and self.report and key in KEYS:
            return exact_value(self.report.row(self.layer), path)
        if key not in keys:
            raise unknown("key", key, keys)
        value: Any = keys[key]
        entries = range(len(value) if isinstance(value, list) else 0)
        if index and index not in map(str, range(-len(entries), len(entries))):
            raise SpecError(f"{key} has no entry {quoted(index)}")
        axes = [entries[int(index)]] if index else entries
        if key == "history" and self.layout_choices and self.report:
            raise self.report.network.needs_layout(key)
        if reason := self._why_unknown(key, value, axes):
            raise SpecError(f"{key} is not known: {reason}")
        if key in (*_HALOS, *_LOCAL_HALOS, "align"):
            value = [self._tiling(key, axis, axes) if axis in axes else None for axis in entries]
        return value[int(index)] if index else value

    def _why_unknown(self, key: str, value: Any, axes: Sequence[int]) -> str | None:
        """Why a value is not known. If it is known, a null in it means that there is none."""
        if self.largest:
            has_none = value is None or value == []
            return "only the largest was searched for" if has_none and key != "past" else None
        if key in _PER_AXIS and not self.axes:
            return "the network's sizes could not be solved for"
        missing = [axis for axis in axes if value[axis] is None]
        if key in _OF_THE_INPUT and not all(self.size):
            return "no input size was given"
        if key in ("halo_exact", "tiled_remainder", "tiled_with"):
            return next(filter(None, (self.no_local_halo[axis] for axis in axes)), None)
        if key in Tiling._fields or key in ("size", "halo_at"):
            return None
        if self.searched and (missing or key in (*_PROVEN, "output_formula")):
            first, last = self.searched
            return f"sizes {first} to {last} were tried one by one, because {self.why_searched}"
        if self.equal_sides and (key in _PROVEN[1:] or (missing and key in ("below", "above"))):
            return "the axes depend on each other, and only equal sides were considered"
        if key.startswith(("formula", "output_formula", "ratio", "proportional")):
            if self.output_formula is None:
                return "the number of the output's axes depends on the size"
            missing = [axis for axis in missing if self.ratio[axis]]
        subsets = {"lossless": self.lossless, "proportional": self.proportional}
        rules = subsets.get(key.partition("_")[0])
        if rules and any(rules[axis] is None for axis in missing):
            return "its sizes follow no pattern that can be proven"
        return None

    def is_bound(self, key: str, axis: int) -> bool:
        """Whether the figure is a halo that is enough, where a shorter one may do."""
        is_halo = key in (*_HALOS, *_LOCAL_HALOS) and getattr(self, key)[axis] is not None
        return is_halo and not self.halo_exact[axis]

    def _tiling(self, key: str, axis: int, asked: Sequence[int]) -> float | None:
        value: int | None = getattr(self, key)[axis]
        if self.is_bound(key, axis):
            fix = "that much is enough: read it from --format json"
            raise SpecError(f"{key} is not known exactly (≤{value})", fix=fix)
        if value is not None:
            return value
        if self.global_from[axis] and key not in _LOCAL_HALOS:
            return None if key == "align" else inf
        if key == "history" and any(self.history[other] is not None for other in asked):
            return None  # nothing streams along the other axes
        reason = self.no_local_halo[axis] or f"{self.axes[axis]} is not the time axis"
        if after := self.halo_after[axis]:
            reason = f"a chunk needs {counted(after, 'input')} past its end"
        near = f"the size {shape_text(self.halo_at)} has one" if all(self.halo_at) else None
        raise SpecError(f"there is no {key}: {reason}", fix=near)


_PER_AXIS = [each.name for each in fields(Solution) if each.type == "PerAxis"]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    return [_plain(entry) for entry in value] if isinstance(value, tuple | list) else value
