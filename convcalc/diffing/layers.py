"""The layers of two networks in pairs, and what sets the two of a pair apart."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from convcalc.diffing.matching import Traits, matched
from convcalc.graph import TensorId
from convcalc.indexing.maps import IndexMap, Shuffled, Take, Window
from convcalc.indexing.steps import Along, Opaque, Step
from convcalc.report.report import Report, Row
from convcalc.report.values import bare


def settings_of(row: Row) -> dict[str, str]:
    """A layer's arguments with their defaults, and with what it takes from its input."""
    if row.kind != "layer":
        return {}
    index, known = row.tensor.node, row.rows.open
    values: dict[str, Any] = vars(row.network.fitted[index].args)
    if known:
        values = values | dict(known.inferred[index])
    return {name: bare(value) for name, value in values.items()}


def _inferred(row: Row) -> set[str]:
    return set(row.network.fitted[row.tensor.node].inferred)


def _steps(row: Row) -> list[Step]:
    routes = row.network.fitted[row.tensor.node].fit.routes
    return [step for route in routes for step in route or ()]


def _maps(row: Row, kind: type[IndexMap]) -> list[object]:
    alongs = [step for step in _steps(row) if isinstance(step, Along)]
    return [(step.axis, step.map.key) for step in alongs if isinstance(step.map, kind)]


def has_unknown_settings(row: Row) -> bool:
    """Whether it is an operation with no rule, whose arguments a reader does not keep."""
    if row.kind != "layer" or row.network.fitted[row.tensor.node].layer.memory:
        return False
    return any(isinstance(step, Opaque) for step in _steps(row)) or bool(_maps(row, Shuffled))


def _values_differ(old: Row, new: Row) -> bool:
    """In what no argument holds: the indices taken, a fixed mask, or an operation's numbers."""
    graphs = [row.network.graph for row in (old, new)]
    before, after = graphs[0].nodes[old.tensor.node], graphs[1].nodes[new.tensor.node]
    shapes = [
        [row.network.fitted[one.node].output.shape for one in row.sources] or row.output
        for row in (old, new)
    ]
    if old.kind != "layer" or shapes[0] != shapes[1] or graphs[0].exported != graphs[1].exported:
        return False  # indices and masks follow the size, and each reader has its own checksums
    fixed = all(one.checksum is not None and (one.sources or one.mask) for one in (before, after))
    return _maps(old, Take) != _maps(new, Take) or (fixed and before.checksum != after.checksum)


def changed_settings(old: Row, new: Row) -> list[str]:
    """Of two layers of one type. Those that follow from the input are figures, not settings."""
    before, after = settings_of(old), settings_of(new)
    ignored = _inferred(old) & _inferred(new)
    if old.network.graph.exported or new.network.graph.exported:
        ignored.add("inplace")  # ONNX has no such thing
    if has_unknown_settings(old):
        ignored.add("shape")  # it is the output's, as torch gave it
    if (windows := _maps(old, Window)) and windows == _maps(new, Window):
        # Such as padding="same" and padding=1, which are two spellings of one window.
        ignored |= {"padding", "stride"}
    changed = [
        name
        for name in before | after
        if before.get(name) != after.get(name) and name not in ignored
    ]
    return changed or ["values"] * _values_differ(old, new)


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
        settings, inferred = settings_of(like), _inferred(like)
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
    def __init__(self, old: Report, new: Report) -> None:
        before, after = _units(old, new), _units(new, old)
        self.pairs = [
            (None if a is None else before[a], None if b is None else after[b])
            for a, b in matched(list(_traits(before, new)), list(_traits(after, old)))
        ]
        # For each side, by node: the number of its pair, and the numbers of the pairs whose
        # results it stands for. A layer that only one side has stands for all that it reads.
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

    def is_rewired(self, old: Row, new: Row) -> bool:
        """Whether it reads other tensors, beyond what added and removed layers explain."""

        def agree(before: TensorId, after: TensorId) -> bool:
            first, second = self._origins[0][before.node], self._origins[1][after.node]
            return before.state == after.state and (first == second or bool(first & second))

        before, after = old.sources, new.sources
        orders = [after, after[::-1]] if new.type in ("add", "mul") else [after]
        return len(before) != len(after) or not any(all(map(agree, before, o)) for o in orders)
