"""`diff`, and its result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from convcalc.diffing.figures import Compared, Figure, figure_of, why_none
from convcalc.diffing.layers import Pairing, has_unknown_settings, settings_of, shown_settings
from convcalc.errors import Error, ShapeError, SpecError, unknown
from convcalc.keys import KEYS, keys_about
from convcalc.library import analyze
from convcalc.report.display import Displayed
from convcalc.report.report import VERSION, Report, Row

SIDES = ("old", "new")
LAYERS = "layers"  # what `only` takes besides the keys
_KEYS = [key for key in KEYS if key not in ("name", "type", "from", "weights")]
_OUTPUT_KEYS = ["output", *keys_about("field", durations=True)]
_LAYER_KEYS = [*_OUTPUT_KEYS, *keys_about("cost"), "weights", "state"]


class LayerChange(NamedTuple):
    """An `affected` layer is the same on both sides, and has other figures."""

    change: Literal["added", "removed", "changed", "affected"]
    old: Row | None
    new: Row | None
    settings: Sequence[str]  # those that differ, as `Pairing.changes` names them
    figures: Sequence[Compared]  # those that differ

    def to_dict(self) -> dict[str, Any]:
        def described(row: Row) -> dict[str, Any]:
            sources = list(map(row.network.graph.name_of, row.sources))
            args = settings_of(row) | shown_settings(row, self.settings)
            return {"name": row.name, "type": row.type, "from": sources, "args": args}

        return {
            "change": self.change,
            "old": self.old and described(self.old),
            "new": self.new and described(self.new),
            "settings": list(self.settings),
            "figures": [one.to_dict() for one in self.figures],
        }


class Diff(Displayed):
    """What differs between two reports. If a side does not fit, nothing is compared."""

    def __init__(
        self, old: Report, new: Report, only: Sequence[str] = (), affected: bool = False
    ) -> None:
        self.old, self.new = old, new
        errors = zip(SIDES, (old.network.error(), new.network.error()), strict=True)
        self.misfits = {side: error for side, error in errors if error}
        self.layers: list[LayerChange] = []
        self.undecided_layers: list[str] = []  # they seem alike, but have settings that are unknown
        compared: list[Compared] = []
        if not self.misfits:
            self._pairing = Pairing(old, new)
            if LAYERS in only or not only:
                self.layers = [*self._layers(affected), *self._outputs()]
            compared = list(self._figures(only))
        self.figures = [one for one in compared if one.differs]
        # The same bound on both sides, or no figure on either, does not make them equal.
        self.undecided = [one for one in compared if not (one.differs or one.exact)]

    @property
    def differs(self) -> bool:
        return bool(self.misfits or self.layers or self.figures)

    @property
    def assumptions(self) -> list[str]:
        """What the sources could not show."""
        sides = zip(SIDES, (self.old, self.new), strict=True)
        return [f"{side} side: {one}" for side, r in sides for one in r.network.graph.assumptions]

    def __repr__(self) -> str:
        return f"<Diff: differs={self.differs}>"

    def _compared(self, old: Row | None, new: Row | None, key: str, of: str = "") -> Compared:
        before, after = figure_of(old, key), figure_of(new, key)
        if key == "global_from" and before.entries and after.entries:
            # It names a layer, and an insertion may have renamed that, or given its name away.
            (first,), (second,) = before.entries, after.entries
            if first.value and second.value:
                if self._pairing.are_one(self.old[first.value], self.new[second.value]):
                    before = before._replace(entries=(first._replace(value=second.value),))
                elif first.value == second.value:
                    renamed = second._replace(value=f"another {second.value}")
                    after = after._replace(entries=(renamed,))
        return Compared(key, before, after, of)

    def _figures(self, only: Sequence[str]) -> Iterator[Compared]:
        old, new = self.old, self.new
        keys = [key for key in _KEYS if key in only or not only]
        for key in keys:
            one = self._compared(old, new, key)
            if only and (why := why_none(old, key)) and not one.differs:
                one = Compared(key, Figure(unknown=why), Figure(unknown=why))
            # With one input, `inputs` only repeats `input`. Likewise for outputs.
            repeats = key in ("inputs", "outputs") and key[:-1] in keys
            if not (repeats and len(one.old.entries) == len(one.new.entries) == 1):
                yield one
        for before, after in zip_longest(old.outputs[1:], new.outputs[1:]):
            for key in keys:
                if key in _OUTPUT_KEYS:
                    yield self._compared(before, after, key, str((after or before).name))

    def _layers(self, affected: bool) -> Iterator[LayerChange]:
        for old, new in self._pairing.pairs:
            settings = self._pairing.changes(old, new) if old and new else []
            if old and new and not settings and has_unknown_settings(old, new):
                self.undecided_layers.append(str(new.name))
            if old and new and not (settings or affected):
                continue
            compared = (self._compared(old, new, key) for key in _LAYER_KEYS)
            figures = [one for one in compared if one.differs]
            if not (old and new):
                yield LayerChange("added" if new else "removed", old, new, [], figures)
            elif settings or figures:
                yield LayerChange(
                    "changed" if settings else "affected", old, new, settings, figures
                )

    def _outputs(self) -> Iterator[LayerChange]:
        """They are paired by place. A new name is no change, unless another output had it."""
        names = {row.name for row in self.old.outputs}
        for old, new in zip_longest(self.old.outputs, self.new.outputs):
            if not (old and new):
                yield LayerChange("added" if new else "removed", old, new, [], [])
            elif self._pairing.is_rewired(old, new) or new.name in names - {old.name}:
                yield LayerChange("changed", old, new, ["from"], [])

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "differs": self.differs,
            "misfits": [
                {"side": side, "layer": error.layer, "message": error.problem, "fix": error.fix}
                for side, error in self.misfits.items()
            ],
            "layers": [one.to_dict() for one in self.layers],
            "figures": [one.to_dict() for one in self.figures],
            "undecided": [one.to_dict() for one in self.undecided],
            "undecided_layers": self.undecided_layers,
            "assumptions": self.assumptions,
        }


@contextmanager
def naming(side: str) -> Iterator[None]:
    """Say which side an error is about."""
    try:
        yield
    except Error as error:
        error.problem = f"{side} side: {error.problem}"
        raise


def report_for(source: Any, settings: Mapping[str, Any]) -> Report:
    """The report of one side, whether it fits or not."""
    if isinstance(source, Report):
        if settings:
            raise SpecError(f"a report has its settings already, so it takes no {min(settings)}")
        return source
    try:
        return analyze(source, **settings)
    except ShapeError as error:
        if not isinstance(error.report, Report):
            raise  # a script failed before its model was reached
        return error.report


def known_keys(only: Sequence[str]) -> list[str]:
    keys = [only] if isinstance(only, str) else list(only)
    for key in keys:
        if key not in (*_KEYS, LAYERS):
            raise unknown("key", key, [*_KEYS, LAYERS])
    return keys


def _merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """One side's settings over those of both. A size replaces an input, and the other way round."""
    resized = {"input", "size"} if own.keys() & {"input", "size"} else set()
    settings = {key: value for key, value in shared.items() if key not in resized} | dict(own)
    for key in {"vars", "forward"} & shared.keys() & own.keys():
        settings[key] = {**shared[key], **own[key]}
    return settings


def diff(
    a: Any,
    b: Any = None,
    *,
    old: Mapping[str, Any] | None = None,
    new: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
    affected: bool = False,
    **settings: Any,
) -> Diff:
    """The layers and figures in which `b` differs from `a`.

    Each is a report, or what `analyze` takes; with no `b`, both sides are `a`. `settings` are the
    keywords of `analyze` for both sides, and `old` and `new` hold those for one. `only` names the
    keys to compare, or "layers". `affected` adds the layers that differ in their figures alone.
    """
    keys = known_keys(only)
    if b is None and not (old or new):
        raise SpecError("there is only one network", fix="give a second, or settings as new={...}")
    with naming("old"):
        before = report_for(a, _merged(settings, old or {}))
    with naming("new"):
        after = report_for(a if b is None else b, _merged(settings, new or {}))
    return Diff(before, after, keys, affected)
