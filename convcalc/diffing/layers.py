"""The layers of two networks in pairs, and what sets the two of a pair apart."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from convcalc.analysis.shapes import Fitted
from convcalc.diffing.matching import Traits, matched
from convcalc.graph import Node, TensorId
from convcalc.graph.footprints import Held
from convcalc.indexing.maps import Shuffled, Take
from convcalc.indexing.steps import Along, Opaque, Step
from convcalc.report.report import Report, Row
from convcalc.report.values import bare
from convcalc.shapes import Shape

BESIDE = "beside"  # stands among the settings for `Footprint.beside`
# These only say what a layer reads, and have several spellings: padding="same" may be padding=1.
_SPELLINGS = {"padding", "stride", "shape", "dim", "dims", "dim0", "dim1", "start_dim", "end_dim"}


def settings_of(row: Row) -> dict[str, str]:
    """A layer's arguments with their defaults, and with what it takes from its input."""
    if row.kind != "layer":
        return {}
    index, known = row.tensor.node, row.rows.open
    values: dict[str, Any] = vars(row.network.fitted[index].args)
    if known:
        values = values | dict(known.inferred[index])
    return {name: bare(value) for name, value in values.items()}


def shown_settings(row: Row, names: Sequence[str]) -> dict[str, str]:
    """The value of each of those settings that has one."""
    values, owner = settings_of(row) | _recorded_settings(row), _node(row).shares
    if owner is not None:
        values["shares"] = row.network.graph.nodes[owner].name
    return {name: values[name] for name in names if values.get(name)}


def _recorded_settings(row: Row) -> dict[str, str]:
    """What a reader saw of a layer beyond its settings: further arguments, and work beside it."""
    footprint, own = _node(row).footprint, settings_of(row)
    if footprint is None or row.kind != "layer":
        return {}
    given = {name: value for name, value in footprint.unlisted.items() if name not in own}
    arguments = {name: bare(value) for name, value in given.items() if not isinstance(value, Held)}
    return arguments | {BESIDE: ", ".join(footprint.beside)}


def _node(row: Row) -> Node:
    return row.network.graph.nodes[row.tensor.node]


def _fitted(row: Row) -> Fitted:
    return row.network.fitted[row.tensor.node]


def _steps(row: Row) -> list[Step]:
    return [step for route in _fitted(row).fit.routes for step in route or ()]


def _reads(row: Row) -> list[object]:
    """Which inputs each output reads, in a form that can be compared."""
    return [
        (step.axis, type(step.map), step.map.key) if isinstance(step, Along) else (type(step), step)
        for step in _steps(row)
    ]


def _has_no_rule(row: Row) -> bool:
    if row.kind != "layer" or _fitted(row).layer.memory:
        return False
    return any(
        isinstance(step, Opaque) or (isinstance(step, Along) and isinstance(step.map, Shuffled))
        for step in _steps(row)
    )


def _are_read_alike(old: Row, new: Row) -> bool:
    """Whether one reader gave both. Each notes other things about a layer."""
    first, second = old.network.graph, new.network.graph
    return (not first.exported, not first.captured) == (not second.exported, not second.captured)


def _have_one_size(old: Row, new: Row) -> bool:
    def shapes(row: Row) -> list[Shape]:
        return [one.shape for one in _fitted(row).inputs] or [_fitted(row).output.shape]

    return shapes(old) == shapes(new)


def _has_fixed_values(row: Row) -> bool:
    """Whether its checksum stands for values that training leaves alone."""
    node = _node(row)
    # A constant with no mask is a single number, or was made from weights or from noise.
    return node.checksum is not None and bool(node.sources or node.mask)


def has_unknown_settings(old: Row, new: Row) -> bool:
    """Whether they may differ in something that cannot be compared."""
    if _are_read_alike(old, new):
        return _has_no_rule(new) and not new.network.graph.captured
    return any(
        _has_no_rule(row) or _has_fixed_values(row) or _recorded_settings(row).get(BESIDE)
        for row in (old, new)
    )


def _written_changes(old: Row, new: Row) -> list[str]:
    before, after = settings_of(old), settings_of(new)
    # What a layer takes from its input is a figure, and no setting.
    ignored = set(_fitted(old).inferred) & set(_fitted(new).inferred)
    if old.network.graph.exported or new.network.graph.exported:
        ignored.add("inplace")  # ONNX has no such thing
    if _has_no_rule(old):
        ignored.add("shape")  # it is the output's, as torch gave it
    elif _steps(old) and _reads(old) == _reads(new) and old.output == new.output:
        # An average counts a padding that is a number, and leaves out that of tf_same.
        ignored |= _SPELLINGS - {"padding"} if "count_include_pad" in before else _SPELLINGS
    names = [name for name in before | after if name not in ignored]
    return [name for name in names if before.get(name) != after.get(name)]


def _recorded_changes(old: Row, new: Row) -> list[str]:
    before, after = _recorded_settings(old), _recorded_settings(new)
    modes = {(row.network.graph.train, row.dtype) for row in (old, new)}
    # The arguments of a call follow the mode and the dtype, and many follow the size too.
    if len(modes) > 1 or not _have_one_size(old, new):
        unaffected = before.keys() - {BESIDE, "dtype", "train", "training"}
        before = {name: before[name] for name in unaffected if _has_no_rule(old)}
    return [name for name in after if before.get(name, after[name]) != after[name]]


def _values_differ(old: Row, new: Row) -> bool:
    """Whether they take other indices, or are fixed constants with other values."""
    if not _have_one_size(old, new):
        return False  # indices and masks follow the size
    if _has_fixed_values(old) and _has_fixed_values(new):
        return _node(old).checksum != _node(new).checksum
    takes = any(isinstance(step, Along) and isinstance(step.map, Take) for step in _steps(old))
    return takes and _reads(old) != _reads(new)


def _changed_settings(old: Row, new: Row) -> list[str]:
    if (old.type, old.kind) != (new.type, new.kind):
        return ["type"]
    if (written := _written_changes(old, new)) or not _are_read_alike(old, new):
        return written
    return _recorded_changes(old, new) or (["values"] if _values_differ(old, new) else [])


def _units(report: Report, other: Report) -> list[Row]:
    """The layers. Those into which an export has split one layer of `other` count as one."""
    if not report.network.graph.exported or other.network.graph.exported:
        return report.layers
    whole = {row.name for row in other.layers}
    split = {block.nodes[0]: block for block in report.blocks if block.name in whole}
    units: list[Row] = []
    for row in report.layers:
        if not units or row.tensor.node not in units[-1].nodes:
            units.append(split.get(row.tensor.node, row))
    return units


def _traits(units: list[Row], other: Report) -> Iterator[Traits]:
    readers = Counter(source for row in units for source in row.sources)
    for row in units:
        name = str(row.name)
        like = row if row.kind == "layer" else other[name]
        settings, inferred = settings_of(like), _fitted(like).inferred
        settings.pop("inplace", None)
        yield Traits(
            name,
            re.sub(r"\d+", "", name),
            str(like.type),
            repr(settings),
            repr({key: value for key, value in settings.items() if key not in inferred}),
            readers[row.tensor],
            tuple(row.output),
            bool(like.weights),
        )


class Pairing:
    """The layers of both sides in order. A pair has None on a side that lacks the layer."""

    def __init__(self, old: Report, new: Report) -> None:
        before, after = _units(old, new), _units(new, old)
        self.pairs = [
            (None if a is None else before[a], None if b is None else after[b])
            for a, b in matched(list(_traits(before, new)), list(_traits(after, old)))
        ]
        # Each pair has a number, and inputs have negative ones. For each side, `_numbers` has the
        # number of each node. `_origins` has the same, but looks through added and removed layers
        # to what they read, so that the layer after an inserted one is not taken for rewired.
        inputs = [range(len(report.inputs)) for report in (old, new)]
        self._numbers = [{index: ~index for index in side} for side in inputs]
        self._origins = [{index: {~index} for index in side} for side in inputs]
        for number, pair in enumerate(self.pairs):
            for row, numbers, origins in zip(pair, self._numbers, self._origins, strict=True):
                if row is not None:
                    read = {one for source in row.sources for one in origins[source.node]}
                    numbers |= dict.fromkeys(row.nodes, number)
                    origins |= dict.fromkeys(row.nodes, {number} if all(pair) else read)

    def are_one(self, old: Row, new: Row) -> bool:
        return self._numbers[0][old.tensor.node] == self._numbers[1][new.tensor.node]

    def changes(self, old: Row, new: Row) -> list[str]:
        """The names of the settings that differ, and `type`, `values`, `shares` and `from`."""
        changed = _changed_settings(old, new)
        if old.kind != new.kind:  # a split layer lists what it reads in another way
            return changed
        # An inserted layer may come between an operation with no row and the row that notes it.
        number = self._numbers[1][new.tensor.node]
        if BESIDE in changed and not all(map(all, self.pairs[max(number - 1, 0) : number + 2])):
            changed.remove(BESIDE)
        if self._shares_otherwise(old, new):
            changed.append("shares")
        return [*changed, "from"] if self.is_rewired(old, new) else changed

    def _shares_otherwise(self, old: Row, new: Row) -> bool:
        if old.network.graph.exported or new.network.graph.exported:
            return False  # an exporter merges weights that happen to be equal
        first, second = _node(old).shares, _node(new).shares
        if first is None or second is None:
            return first != second
        return self._numbers[0][first] != self._numbers[1][second]

    def is_rewired(self, old: Row, new: Row) -> bool:
        """Whether it reads other tensors, beyond what added and removed layers explain."""

        def agree(before: TensorId, after: TensorId) -> bool:
            first, second = self._origins[0][before.node], self._origins[1][after.node]
            return before.state == after.state and (first == second or bool(first & second))

        before, after = old.sources, new.sources
        commutes = new.type in ("add", "mul") and _node(new).checksum is None  # as alpha= has one
        orders = [after, after[::-1]] if commutes else [after]
        return len(before) != len(after) or not any(all(map(agree, before, o)) for o in orders)
