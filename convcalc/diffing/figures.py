"""The figures of two rows side by side, for any key in the table of keys."""

from __future__ import annotations

from collections.abc import Iterable
from math import isinf
from typing import Any, NamedTuple

from convcalc.errors import SpecError
from convcalc.keys import KEYS
from convcalc.report.report import Row
from convcalc.report.values import Value, bare, value_at

GUESSED, OPEN = "needs a layout", "needs an input"
NO_RATE, NO_POSITIONS = "needs a rate", "has no position axis"


class Figure(NamedTuple):
    """One side's figure. It has no entries where there is none, as for `rf_ms` with no rate."""

    entries: tuple[Value, ...] = ()  # for each axis or shape, or else a single one
    unknown: str = ""  # why there is no figure to compare

    @property
    def exact(self) -> bool:
        return not self.unknown and not any(entry.bound for entry in self.entries)

    def for_json(self, key: str) -> Any:
        """A bound is text with its mark, so that no script takes it for the figure."""
        values = [
            str(one) if one.bound or (isinstance(one.value, float) and isinf(one.value)) else one[0]
            for one in self.entries
        ]
        if self.unknown or KEYS[key].kind in ("shape", "shapes", "axes", "words"):
            return self.unknown or values
        return values[0] if values else None


class Compared(NamedTuple):
    key: str
    old: Figure
    new: Figure
    of: str = ""  # the output that it describes, if not the first

    @property
    def name(self) -> str:
        return f"{self.of}.{self.key}" if self.of else self.key

    @property
    def differs(self) -> bool:
        return self.old != self.new

    @property
    def exact(self) -> bool:
        return self.old.exact and self.new.exact

    def to_dict(self) -> dict[str, Any]:
        old, new = self.old.for_json(self.key), self.new.for_json(self.key)
        return {"key": self.name, "old": old, "new": new, "exact": self.exact}


def why_none(row: Row, key: str) -> str:
    """Why the network has no such figure at all, if it has none."""
    if KEYS[key].kind == "duration" and not row.network.rate:
        return NO_RATE
    timeless = row.network.time is None and not (key == "causal" and row.timed)
    return NO_POSITIONS if KEYS[key].topic == "field" and timeless else ""


def figure_of(row: Row | None, key: str) -> Figure:
    kind, topic = KEYS[key].kind, KEYS[key].topic
    if row is None or why_none(row, key):
        return Figure()
    if row.lacks(key):
        return Figure(unknown=OPEN)
    if key == "layout" and row.layout_choices:
        return Figure(unknown=GUESSED)
    if kind == "shapes":
        return Figure(tuple(Value(tuple(shape)) for shape in _shapes(row, key)))
    try:
        found = value_at(row, key)
    except SpecError:
        if topic == "field" and any(network.readings for network, _ in (*row.covered, *row.timed)):
            return Figure(unknown=GUESSED)
        raise
    entries = found if isinstance(found, list) else [found]
    return Figure(tuple(sorted(entries, key=bare) if key == "warnings" else entries))


def _shapes(row: Row, key: str) -> Iterable[Iterable[Any]]:
    """In order and without their names, which an export chooses anew."""
    if key == "inputs":
        return [one.shape or () for one in row.inputs]
    if key == "outputs":
        return [one.output for one in row.outputs]
    shapes: dict[str, Iterable[Any]] = getattr(row, key)
    return shapes.values()
