"""A graph's flat lists of nodes and blocks as the tree that they stand for."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from convcalc.graph import Block, Graph
from convcalc.readers.spec.naming import numbered


class Group(NamedTuple):
    block: Block
    members: list[int | Group]  # nodes by their index


def nested(graph: Graph, dissolved: Collection[int] = ()) -> Group:
    """The whole network as a group. The members of a dissolved block go to the one around it."""
    top = Group(Block("", graph.name or "", graph.layers, graph.output), [])
    groups: dict[int | None, Group] = {None: top}

    def group_of(index: int | None) -> Group:
        if index is not None and index not in groups:
            block = graph.blocks[index]
            groups[index] = outer = group_of(block.block)
            if index not in dissolved:
                groups[index] = Group(block, [])
                outer.members.append(groups[index])
        return groups[index]

    for index in graph.layers:
        group_of(graph.nodes[index].block).members.append(index)
    return top


def name_within(group: Group, name: str) -> str:
    return name.removeprefix(f"{group.block.name}.") if group.block.name else name


def automatic_number(name: str, stem: str) -> int | None:
    """2 for conv2, the name that a spec gives its second unnamed conv."""
    digits = name.removeprefix(stem).lstrip("_")
    if stem and digits.isdecimal() and len(digits) < 10 and numbered(stem, int(digits)) == name:
        return int(digits)
    return None
