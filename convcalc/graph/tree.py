"""A graph's flat lists of nodes and blocks, as the tree that they stand for."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from convcalc.graph import Block, Graph


class Tree(NamedTuple):
    """A block and what it holds, in order: layers by their node's index, and inner blocks."""

    block: Block
    members: list[int | Tree]

    @property
    def subtrees(self) -> list[Tree]:
        return [member for member in self.members if isinstance(member, Tree)]

    def local_name(self, name: str) -> str:
        """`conv1` for `body.conv1`, if this is the block `body`."""
        return name.removeprefix(f"{self.block.name}.") if self.block.name else name


def tree_of(graph: Graph, dissolved: Collection[int] = ()) -> Tree:
    """The whole network as one nameless block. Blocks that hold no layer are left out.

    The blocks whose indices are in `dissolved` hand their members to the block around them.
    """
    whole = Block("", graph.name or "", graph.layers, graph.output, outputs=graph.outputs)
    trees: dict[int | None, Tree] = {None: Tree(whole, [])}

    def holder(index: int | None) -> Tree:
        if index is not None and index not in trees:
            block = graph.blocks[index]
            trees[index] = outer = holder(block.block)
            if index not in dissolved:
                trees[index] = Tree(block, [])
                outer.members.append(trees[index])
        return trees[index]

    for index in graph.layers:
        holder(graph.nodes[index].block).members.append(index)
    return trees[None]
