"""The layers of two networks in pairs, and what sets the two of a pair apart."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from convcalc.diffing.matching import Traits, matched
from convcalc.graph import TensorId
from convcalc.indexing.maps import Window
from convcalc.indexing.steps import Along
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


def _windows(row: Row) -> list[object]:
    routes = row.network.fitted[row.tensor.node].fit.routes
    maps = [step.map for route in routes for step in route or () if isinstance(step, Along)]
    return [one.key for one in maps if isinstance(one, Window)]


def changed_settings(old: Row, new: Row) -> list[str]:
    """Of two layers of one type. Those that follow from the input are figures, not settings."""
    before, after = settings_of(old), settings_of(new)
    ignored = _inferred(old) & _inferred(new)
    if old.network.graph.exported or new.network.graph.exported:
        ignored.add("inplace")  # ONNX has no such thing
    if (windows := _windows(old)) and windows == _windows(new):
        # Such as padding="same" and padding=1, which are two spellings of one window.
        ignored |= {"padding", "stride"}
    return [
        name
        for name in before | after
        if before.get(name) != after.get(name) and name not in ignored
    ]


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
