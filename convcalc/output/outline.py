"""Which layers and blocks the table shows, at what depth, and where each one reads from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from convcalc.graph import TensorId
from convcalc.report.report import Report, Row
from convcalc.words import counted

SCREEN_ROWS = 30


class Line(NamedTuple):
    depth: int
    name: str
    row: Row | None  # None for the heading of an open block
    label: str = ""  # of a block
    origin: str = ""  # where it reads from, unless that is the line above


class Outline:
    def __init__(self, report: Report) -> None:
        self.report, self.graph = report, report.network.graph
        self.children: dict[int | None, list[int]] = {}
        self.depths: list[int] = []
        self.ending_in: dict[TensorId, list[int]] = {}
        for index, block in enumerate(self.graph.blocks):
            self.depths.append(0 if block.block is None else self.depths[block.block] + 1)
            if block.nodes:
                self.children.setdefault(block.block, []).append(index)
                self.ending_in.setdefault(block.output, []).append(index)
        self.folded = 0

    def fitting_depth(self) -> int:
        """The deepest level at which the table still fits a screen."""
        rows = Counter(self.depths)
        rows.update(
            0 if node.block is None else self.depths[node.block] + 1
            for node in self.graph.nodes[self.graph.layers.start :]
        )
        totals = accumulate(rows[depth] for depth in range(len(rows)))
        return max(sum(total <= SCREEN_ROWS for total in totals) - 1, 0)

    def lines(self, depth: int, focus: Row | None = None) -> list[Line]:
        """Blocks open down to `depth`, and also around `focus` and around a layer that failed."""
        return list(self._within(None, self.report.rows.fitting, 0, depth, focus))

    def _within(
        self, parent: int | None, nodes: range, level: int, depth: int, focus: Row | None
    ) -> Iterator[Line]:
        prefix = "" if parent is None else self.graph.blocks[parent].name + "."
        starting = {self.graph.blocks[i].nodes.start: i for i in self.children.get(parent, ())}
        index, stop = nodes.start, min(nodes.stop, self.report.rows.fitting.stop)
        while index < stop:
            if index not in starting:
                row = self.report.rows.layer(index)
                yield Line(
                    level, str(row.name).removeprefix(prefix), row, "", self._origin(row, prefix)
                )
                index += 1
                continue
            number = starting[index]
            block = self.graph.blocks[number]
            name, index = block.name.removeprefix(prefix), block.nodes.stop
            around = focus is not None and f"{focus.name}.".startswith(f"{block.name}.")
            if level < depth or around or index > stop:
                yield Line(level, name, None, self._label(number, False))
                yield from self._within(number, block.nodes, level + 1, depth, focus)
            else:
                self.folded += 1
                row = self.report[block.name]
                yield Line(level, name, row, self._label(number, True), self._origin(row, prefix))

    def _label(self, number: int, folded: bool) -> str:
        block = self.graph.blocks[number]
        inner = [self.graph.blocks[index] for index in self.children.get(number, ())]
        if len(inner) > 1 and sum(len(child.nodes) for child in inner) == len(block.nodes):
            (kind, *others) = {child.type for child in inner}
            if not others:
                return f"{kind} ×{len(inner)}"
        if block.name.rpartition(".")[2].rstrip("0123456789_") != block.type != "block":
            return block.type
        return counted(len(block.nodes), "layer") if folded else ""

    def _origin(self, row: Row, prefix: str) -> str:
        sources = row.sources
        if sources == [TensorId(row.nodes[0] - 1)] or not sources:
            return ""
        return "← " + ", ".join(self._name(source, row, prefix) for source in sources)

    def _name(self, source: TensorId, reader: Row, prefix: str) -> str:
        """The outermost finished block that ends in `source`, as seen from inside `prefix`."""
        blocks = (self.graph.blocks[index] for index in self.ending_in.get(source, ()))
        ended = (block.name for block in blocks if block.nodes.stop <= reader.nodes[0])
        return next(ended, self.report.network.graph.name_of(source)).removeprefix(prefix)
