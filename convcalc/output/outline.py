"""Which layers and blocks the table shows, at what depth, and where each one reads from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from convcalc.graph import Block, TensorId
from convcalc.graph.tree import Tree, tree_of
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
        self.tree = tree_of(self.graph)
        self.ending_in: dict[TensorId, list[Block]] = {}
        for block in self.graph.blocks:
            if block.nodes:
                self.ending_in.setdefault(block.output, []).append(block)
        self.folded = 0

    def fitting_depth(self) -> int:
        """The deepest level at which the table still fits a screen."""
        depth, rows, level = 0, 0, [self.tree]
        while level and (rows := rows + sum(len(tree.members) for tree in level)) <= SCREEN_ROWS:
            depth, level = depth + 1, [inner for tree in level for inner in tree.subtrees]
        return max(depth - 1, 0)

    def lines(self, depth: int, focus: Row | None = None) -> list[Line]:
        """Blocks open down to `depth`, and also around `focus` and around a layer that failed."""
        return list(self._within(self.tree, 0, depth, focus))

    def _within(self, tree: Tree, level: int, depth: int, focus: Row | None) -> Iterator[Line]:
        stop = self.report.rows.fitting.stop
        for member in tree.members:
            if (member if isinstance(member, int) else member.block.nodes.start) >= stop:
                return
            if isinstance(member, int):
                row = self.report.rows.layer(member)
                yield Line(level, tree.local_name(str(row.name)), row, "", self._origin(row, tree))
                continue
            block = member.block
            name = tree.local_name(block.name)
            around = focus is not None and f"{focus.name}.".startswith(f"{block.name}.")
            if level < depth or around or block.nodes.stop > stop:
                yield Line(level, name, None, self._label(member, False))
                yield from self._within(member, level + 1, depth, focus)
            else:
                self.folded += 1
                row = self.report[block.name]
                yield Line(level, name, row, self._label(member, True), self._origin(row, tree))

    def _label(self, tree: Tree, folded: bool) -> str:
        block, inner = tree.block, tree.subtrees
        if len(inner) == len(tree.members) > 1:
            (kind, *others) = {child.block.type for child in inner}
            if not others:
                return f"{kind} ×{len(inner)}"
        if block.name.rpartition(".")[2].rstrip("0123456789_") != block.type != "block":
            return block.type
        return counted(len(block.nodes), "layer") if folded else ""

    def _origin(self, row: Row, tree: Tree) -> str:
        sources = row.sources
        if sources == [TensorId(row.nodes[0] - 1)] or not sources:
            return ""
        return "← " + ", ".join(tree.local_name(self._name(source, row)) for source in sources)

    def _name(self, source: TensorId, reader: Row) -> str:
        """The outermost finished block that ends in `source`, or else its layer."""
        blocks = self.ending_in.get(source, ())
        ended = (block.name for block in blocks if block.nodes.stop <= reader.nodes[0])
        return next(ended, self.graph.name_of(source))
