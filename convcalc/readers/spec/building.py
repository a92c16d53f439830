"""The nodes and blocks of a graph as they are made, within the limits on their number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, Place, SpecError, quoted
from convcalc.graph import Block, Input, Node, TensorId, input_nodes
from convcalc.layers.declare import LayerType
from convcalc.readers.spec.naming import Names


def too_many() -> SpecError:
    return LimitError(
        f"this expands past the limit of {limits.LAYERS:,} layers or {limits.BLOCKS:,} blocks"
    )


class Builder:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.nodes: list[Node] = input_nodes(inputs)
        self.blocks: list[Block] = []
        self.top = Names(TensorId(0))
        self.top.inputs.update({one.name: TensorId(index) for index, one in enumerate(inputs)})
        self._most_nodes = len(inputs) + limits.LAYERS
        self._links = 0

    def add(
        self,
        name: str,
        layer: LayerType,
        args: Mapping[str, Any],
        sources: tuple[TensorId, ...],
        names: Names,
        place: Place | None,
        shares: Any = None,
    ) -> str:
        """Returns the node's full name."""
        if len(self.nodes) >= self._most_nodes:
            raise too_many()
        owner = None if shares is None else self._owner(shares, layer, names)
        full = names.claim(name)
        names.made(full, TensorId(len(self.nodes)))
        self.nodes.append(Node(full, layer, args, sources, place, names.block, owner))
        return full

    def open(
        self, name: str, label: str, start: TensorId, names: Names, place: Place | None
    ) -> Names:
        """Start a block that reads `start`."""
        if len(self.blocks) >= limits.BLOCKS:
            raise too_many()
        if names.depth >= limits.NESTING:
            raise LimitError(
                f"blocks nest past the limit of {limits.NESTING}, as recursive ones do",
                fix="does a block use itself, or hide the layer type of its name?",
            )
        full, first = names.claim(name), len(self.nodes)
        self.blocks.append(Block(full, label, range(first, first), start, place, names.block))
        return Names(start, names, full, len(self.blocks) - 1)

    def close(self, inner: Names) -> str:
        """End a block. Returns its full name."""
        assert inner.outer and inner.block is not None
        name, label, nodes, _, place, outer, _ = self.blocks[inner.block]
        nodes = range(nodes.start, len(self.nodes))
        self.blocks[inner.block] = Block(name, label, nodes, inner.last, place, outer)
        inner.outer.made(name, inner.last)
        return name

    def sources(
        self, layer: LayerType, references: Sequence[Any] | None, names: Names
    ) -> tuple[TensorId, ...]:
        """What a layer reads. A merge with one source joins it to the layer before."""
        least, most = layer.inputs
        if references is None and least < 2:
            return (names.last,) * least
        sources = [r if isinstance(r, TensorId) else names.resolve(r) for r in references or ()]
        if len(sources) == 1 and least == 2:
            sources.insert(0, names.last)
        if len(sources) < least or (most is not None and len(sources) > most):
            wanted = f"{least} or more" if most is None else str(least)
            raise SpecError(
                f"{layer.name} is given {len(sources) or 1} inputs, and takes {wanted}",
                fix="name them, as in `from: [conv1, -1]` or add:from=conv1" if least > 1 else None,
            )
        self._links += len(sources)
        if self._links > limits.LAYER_INPUTS:
            raise LimitError(f"past the limit of {limits.LAYER_INPUTS:,} inputs of merges")
        return tuple(sources)

    def _owner(self, reference: Any, layer: LayerType, names: Names) -> int:
        index = names.resolve(reference).node
        if self.nodes[index].layer.rule is not layer.rule:
            raise SpecError(f"{quoted(reference)} is no {layer.name}, so it has no weights for one")
        shared = self.nodes[index].shares
        return index if shared is None else shared
