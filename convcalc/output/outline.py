"""The lines of the table: inputs, layers, blocks and outputs, and where each one reads from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from convcalc.graph import Block, TensorId
from convcalc.graph.tree import Tree, tree_of
from convcalc.output.folding import Folding, has_several_outputs, reads_an_input
from convcalc.report.report import Report, Row
from convcalc.shapes import Shape
from convcalc.words import counted

SCREEN_ROWS = 30


class Line(NamedTuple):
    depth: int
    name: str
    row: Row | None  # None for an input, and for the heading of an open block
    label: str = ""  # what it is, unless it is a layer
    origin: str = ""  # where it reads from, unless that is the line above
    shape: Shape | None = None  # of an input


def _is_around(member: int | Tree, focus: Row | None) -> bool:
    if isinstance(member, int) or focus is None:
        return False
    return f"{focus.name}.".startswith(f"{member.block.name}.")


class Outline:
    def __init__(self, report: Report, depth: int | None) -> None:
        self.report, self.graph = report, report.network.graph
        self.tree = tree_of(self.graph)
        # For each tensor, the blocks that return it, outermost first, and their names for it.
        self.returning: dict[TensorId, list[tuple[Block, str]]] = {}
        for block in self.graph.blocks:
            names = {one.tensor: f"{block.name}.outputs.{one.name}" for one in block.outputs}
            if not has_several_outputs(block):
                names = {block.output: block.name}
            for tensor, name in names.items():
                if tensor.node in block.nodes:
                    self.returning.setdefault(tensor, []).append((block, name))
        # The small operations of a long captured model are one more level, below all its blocks.
        levels = max((block.name.count(".") + 1 for block in self.graph.blocks), default=0)
        self.full_depth = levels + 1
        long = (
            bool(self.graph.captured or self.graph.exported)
            and len(self.graph.layers) > SCREEN_ROWS
        )
        folds = long and (depth or 0) < self.full_depth and not report.network.rejection
        self.folding = Folding(report.network, folds)
        self.joins_repeats = depth is None
        self.depth = self._fitting_depth() if depth is None else depth
        self.folded = 0  # the blocks that a greater depth would open
        self.left_out = 0  # the small operations that have no line

    def _fitting_depth(self) -> int:
        """The deepest level at which the table still fits a screen.

        It ends one level inside a repeated block, which is enough to show what is repeated.
        """
        depth, rows, level, repeated = 0, 0, [self.tree], False
        while level:
            runs = [run for tree in level for run in self._runs(tree, None)]
            for first, *repeats in runs:
                rows += bool(repeats) + (isinstance(first, Tree) or first not in self.folding.small)
            if rows > SCREEN_ROWS:
                break
            if repeated:
                return depth
            repeated = any(run[1:] for run in runs)
            inner = (first for first, *_ in runs if isinstance(first, Tree))
            depth, level = depth + 1, [tree for tree in inner if not self.folding.is_one_row(tree)]
        return max(depth - 1, 0)

    def _runs(self, tree: Tree, focus: Row | None) -> list[list[int | Tree]]:
        """Each member, with the blocks after it that repeat it."""
        runs: list[list[int | Tree]] = []
        for member in tree.members:
            may_join = runs and self.joins_repeats and not _is_around(member, focus)
            if may_join and self.folding.repeats(runs[-1][-1], member):
                runs[-1].append(member)
            else:
                runs.append([member])
        return runs

    def lines(self, focus: Row | None = None) -> list[Line]:
        """Blocks open down to `depth`, and also around `focus` and around a layer that failed."""
        lines = [*self._inputs(), *self._within(self.tree, 0, focus)]
        several = len(self.graph.inputs) > 1 or len(self.graph.outputs) > 1
        if several and not self.report.network.rejection:
            lines += self._outputs(self.report, self.tree, 0)
        return lines

    def _inputs(self) -> Iterator[Line]:
        for index, one in enumerate(inputs := self.report.inputs):
            mark = " (--wrt)" if len(inputs) > 1 and index == self.graph.wrt else ""
            yield Line(0, one.name, None, f"{one.layout}{mark}", shape=one.shape)

    def _outputs(self, owner: Row, tree: Tree, level: int) -> Iterator[Line]:
        """What the network or a block returns. The summary counts states and constants."""
        for row in owner.outputs:
            if reads_an_input(row.network, row.tensor):
                origin = tree.local_name(self._name(row.tensor, tree.block.nodes.stop, tree))
                yield Line(level, tree.local_name(str(row.name)), row, "", f"← {origin}")

    def _within(self, tree: Tree, level: int, focus: Row | None) -> Iterator[Line]:
        stop = self.report.rows.fitting.stop
        for member, *repeats in self._runs(tree, focus):
            if (member if isinstance(member, int) else member.block.nodes.start) >= stop:
                return
            if isinstance(member, int):
                row = self.report.rows.layer(member)
                asked = focus is not None and focus.name in (row.name, tree.block.name)
                if member in self.folding.small and not asked:
                    self.left_out += 1
                    continue
                yield Line(level, tree.local_name(str(row.name)), row, "", self._origin(row, tree))
                continue
            block = member.block
            name = tree.local_name(block.name)
            around = _is_around(member, focus)
            whole = self.folding.is_one_row(member)
            if (level < self.depth and not whole) or around or block.nodes.stop > stop:
                yield Line(level, name, None, self._label(member, False))
                yield from self._within(member, level + 1, focus)
            else:
                self.folded += not whole
                self.left_out += len(block.nodes) if whole else 0
                row = self.report[block.name]
                yield Line(level, name, row, self._label(member, True), self._origin(row, tree))
            if has_several_outputs(block) and block.nodes.stop <= stop:
                yield from self._outputs(self.report[block.name], member, level + 1)
            if blocks := [one.block for one in repeats if isinstance(one, Tree)]:
                yield self._repeated(blocks, tree, level)

    def _repeated(self, blocks: list[Block], tree: Tree, level: int) -> Line:
        """One line for them all, with their total cost."""
        first, last = blocks[0], blocks[-1]
        nodes = range(first.nodes.start, last.nodes.stop)
        row = Row(self.report.rows, "block", last.name, last.type, last.output, nodes)
        name, label = tree.local_name(first.name), first.type
        if blocks[1:]:
            end = tree.local_name(last.name).removeprefix(name.rstrip("0123456789"))
            name, label = f"{name}–{end}", f"{label} ×{len(blocks)}"
        self.folded += len(blocks)
        return Line(level, name, row, label, self._origin(row, tree))

    def _label(self, tree: Tree, folded: bool) -> str:
        block, inner = tree.block, tree.subtrees
        if len(inner) == len(tree.members) > 1:
            (kind, *others) = {child.block.type for child in inner}
            # A second call of entry 0 of a list is named 0_2, and is no further entry.
            entries = {re.sub(r"(\.\d+)_\d+$", r"\1", child.block.name) for child in inner}
            if not others:
                return f"{kind} ×{len(entries)}"
        if block.name.rpartition(".")[2].rstrip("0123456789_") != block.type != "block":
            return block.type
        return counted(len(block.nodes), "layer") if folded else ""

    def _origin(self, row: Row, tree: Tree) -> str:
        sources, above = self.folding.rows_behind(row.sources), row.nodes[0] - 1
        while TensorId(above) in self.folding.behind:
            above -= 1
        if sources == [TensorId(above)] or not sources:
            return ""
        names = (self._name(source, row.nodes[0], tree) for source in sources)
        return "← " + ", ".join(self._nearby(name, tree) for name in names)

    def _nearby(self, name: str, tree: Tree) -> str:
        """In a long model, a name leaves out the start of the path that it shares with `tree`."""
        around = tree.block.name
        while self.folding.active and around:
            rest = name.removeprefix(f"{around}.")
            # From inside blocks.1, its neighbour is still blocks.0: a bare 0 would be unclear.
            if rest != name and (around == tree.block.name or not rest[0].isdigit()):
                return rest
            around = around.rpartition(".")[0]
        return tree.local_name(name)

    def _name(self, source: TensorId, reader: int, tree: Tree) -> str:
        """A tensor goes by the outermost block that has returned it before the node `reader`.

        If there is none, it goes by its layer.
        """
        for block, name in self.returning.get(source, ()):
            is_around = f"{tree.block.name}.".startswith(f"{block.name}.")
            if block.nodes.stop <= reader and not is_around:
                return name
        return self.graph.name_of(source)
