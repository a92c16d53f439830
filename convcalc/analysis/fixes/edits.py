"""The edits that a fix is made of, and the graph that applying them gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc import layers
from convcalc.graph import Graph, Node, TensorId
from convcalc.layers.causes import REMOVED
from convcalc.shapes import Shape


class NewLayer(NamedTuple):
    type: str
    args: Mapping[str, Any] = {}
    like: str | None = None  # the node that is its second input, as for crop_like


class Set(NamedTuple):
    """Change some arguments of a layer. If it shared its weights, it gets its own."""

    node: str
    args: Mapping[str, Any]


class Retype(NamedTuple):
    """Change a layer's type, and keep its arguments."""

    node: str
    type: str


class Before(NamedTuple):
    node: str
    layers: Sequence[NewLayer]
    slot: int = 0  # which of its inputs passes through them


class After(NamedTuple):
    node: str
    layers: Sequence[NewLayer]


class Replace(NamedTuple):
    node: str
    layers: Sequence[NewLayer]


class OtherInput(NamedTuple):
    node: str
    shape: Shape


Edit = Set | Retype | Before | After | Replace | OtherInput


class Fix(NamedTuple):
    edits: Sequence[Edit]
    reason: str = ""  # shown before the edits, as in "an axis is missing"


def fix(*edits: Edit, reason: str = "") -> Fix:
    return Fix(edits, reason)


def padding(rank: int, amounts: Mapping[int, tuple[int, int]]) -> NewLayer:
    """Zeros before and after some of `rank` axes. Negative amounts crop."""
    axes = reversed(range(min(amounts), rank))
    return NewLayer("pad", {"pad": tuple(n for axis in axes for n in amounts.get(axis, (0, 0)))})


def unsqueeze(axis: int) -> NewLayer:
    return NewLayer("unsqueeze", {"dim": axis})


def flatten(start: int = 1) -> NewLayer:
    return NewLayer("Flatten", {"start_dim": start})


def reordering(order: Sequence[int]) -> NewLayer:
    moved = [axis for axis, old in enumerate(order) if axis != old]
    if len(moved) == 2:
        return NewLayer("transpose", {"dim0": moved[0], "dim1": moved[1]})
    return NewLayer("permute", {"dims": tuple(order)})


def order_of(before: Sequence[object], after: Sequence[object]) -> list[int]:
    """The permutation that turns one shape into another with the same sizes."""
    order: list[int] = []
    for size in after:
        order.append(
            next(a for a, old in enumerate(before) if str(old) == str(size) and a not in order)
        )
    return order


def moving(axis: int, to: int, rank: int) -> NewLayer:
    order = [index for index in range(rank) if index != axis]
    order.insert(to, axis)
    return reordering(order)


class Edited(NamedTuple):
    graph: Graph  # without blocks
    results: Mapping[str, int]  # by an old node's name: the node whose output its readers now get


def applied(graph: Graph, edits: Sequence[Edit]) -> Edited:
    by_node: dict[str, list[Edit]] = {}
    for edit in edits:
        by_node.setdefault(edit.node, []).append(edit)
        if isinstance(edit, OtherInput):
            graph = _on_input(graph, edit)
    nodes: list[Node] = []
    own: list[int] = []  # by old index: where that node is now
    results: dict[str, int] = {}

    def moved(tensor: TensorId) -> TensorId:
        if tensor.state:
            return TensorId(own[tensor.node], tensor.state)
        return TensorId(results[graph.nodes[tensor.node].name])

    def chained(news: Sequence[NewLayer], source: TensorId) -> TensorId:
        for new in news:
            sources = (source, TensorId(results[new.like])) if new.like else (source,)
            # No user's layer has an empty name.
            nodes.append(Node("", layers.find(new.type), new.args, sources))
            source = TensorId(len(nodes) - 1)
        return source

    for node in graph.nodes:
        sources, after = list(map(moved, node.sources)), list[NewLayer]()
        node = node._replace(shares=None if node.shares is None else own[node.shares])
        for edit in by_node.get(node.name, ()):
            match edit:
                case Set(_, args):
                    kept = {k: v for k, v in {**node.args, **args}.items() if v is not REMOVED}
                    node = node._replace(args=kept, shares=None)
                case Retype(_, name):
                    node = node._replace(layer=layers.find(name), shares=None)
                case Before(_, news, slot):
                    sources[slot] = chained(news, sources[slot])
                case After(_, news):
                    after += news
                case Replace(_, [*news, last]):
                    sources = [chained(news, sources[0])]
                    node = Node(node.name, layers.find(last.type), last.args, ())
        own.append(len(nodes))
        nodes.append(node._replace(sources=tuple(sources), block=None))
        results[node.name] = chained(after, TensorId(own[-1])).node
    outputs = [one._replace(tensor=moved(one.tensor)) for one in graph.outputs]
    return Edited(graph._replace(nodes=nodes, outputs=outputs, blocks=()), results)


def _on_input(graph: Graph, edit: OtherInput) -> Graph:
    """A model or a file is read anew, since it may compute with the sizes."""
    inputs = [
        one._replace(shape=edit.shape, example=None) if one.name == edit.node else one
        for one in graph.inputs
    ]
    source = graph.captured or graph.exported
    return source.record(inputs) if source else graph._replace(inputs=inputs)
