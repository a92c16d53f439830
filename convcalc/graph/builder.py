"""Building a graph layer by layer, with unique names and within the limits on its size."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, Place, SpecError, quoted, unknown
from convcalc.graph import Block, Graph, Node, Output, TensorId, input_nodes, only_output
from convcalc.layers.declare import LayerType


def stem_of(layer: LayerType) -> str:
    """What the automatic names of a type's layers start with."""
    return re.sub("[123]d$", "", (layer.eager_name or layer.name).lower())


def numbered(stem: str, count: int) -> str:
    return f"{stem}_{count}" if stem[-1].isdigit() else f"{stem}{count}"


def too_many(place: Place | None = None) -> SpecError:
    limit = f"{limits.LAYERS:,} layers or {limits.BLOCKS:,} blocks"
    return LimitError(f"this expands past the limit of {limit}", place)


class Names:
    """The names inside one block, or at the top, and what a `from` there refers to."""

    def __init__(
        self, tensor: TensorId, outer: Names | None = None, name: str = "", block: int | None = None
    ) -> None:
        self.outer, self.block = outer, block
        self.prefix = f"{name}." if outer else ""
        self.depth: int = outer.depth + 1 if outer else 0
        # By full name, shared by all blocks. A block has no tensor until it is closed.
        self.everywhere: dict[str, TensorId | None] = outer.everywhere if outer else {}
        self.inputs = {"input": tensor}
        self.history = [tensor]  # what -1, -2 and so on count back through
        self.last = tensor  # what the next layer reads, unless it says otherwise
        self.reserved: Collection[str] = ()  # names that the user gives to later layers
        self._counts: dict[str, int] = {}

    def is_taken(self, name: str) -> bool:
        return self.prefix + name in self.everywhere or name in self.inputs

    def claim(self, name: str) -> str:
        """The full name for a layer or block that is about to be made."""
        if self.is_taken(name):
            raise SpecError(f"the name {quoted(name)} is taken", fix="give each layer its own")
        self.everywhere[self.prefix + name] = None
        return self.prefix + name

    def automatic(self, stem: str) -> str:
        while True:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = numbered(stem, count)
            if name not in self.reserved and not self.is_taken(name):
                return name

    def made(self, full_name: str, tensor: TensorId) -> None:
        self.everywhere[full_name] = self.last = tensor
        self.history.append(tensor)

    def resolve(self, text: str) -> TensorId:
        """The tensor that a name, a state such as `lstm.h` or a step back such as -2 refers to."""
        if re.fullmatch(r"-\d{1,9}", text) and -len(self.history) <= int(text) < 0:
            return self.last if text == "-1" else self.history[int(text)]
        layer, _, state = text.rpartition(".")
        if found := self._find(text):
            return found
        if (found := self._find(layer)) and layer not in self.inputs and not found.state:
            return TensorId(found.node, state)
        if re.fullmatch(r"-?\d+", text):
            fix = "use a name, `input`, or -1 for the layer before"
            raise SpecError(f"`from: {text}` points at no layer", fix=fix)
        known = [name.removeprefix(self.prefix) for name, made in self.everywhere.items() if made]
        raise unknown("earlier layer", text, [*self.inputs, *known[-2000:]])

    def _find(self, name: str) -> TensorId | None:
        names: Names | None = self
        while names:
            if found := names.inputs.get(name) or self.everywhere.get(names.prefix + name):
                return found
            names = names.outer
        return None


class Builder:
    """Adds layers and blocks to a graph, which may have some already.

    `names` are those of the innermost open block.
    """

    def __init__(self, start: Graph) -> None:
        self.start = start
        self.nodes = list(start.nodes or input_nodes(start.inputs))
        self.blocks = list(start.blocks)
        self.names = names = Names(TensorId(0))
        names.inputs.update({one.name: TensorId(index) for index, one in enumerate(start.inputs)})
        for index in start.layers:
            names.made(start.nodes[index].name, TensorId(index))
        names.everywhere.update({block.name: block.output for block in start.blocks})
        names.last = start.output if start.outputs else names.last

    def add(
        self,
        name: str,
        layer: LayerType,
        args: Mapping[str, Any],
        sources: tuple[TensorId, ...],
        place: Place | None,
        shares: int | None = None,
    ) -> str:
        """Add a layer, and return its full name."""
        if len(self.nodes) - len(self.start.inputs) >= limits.LAYERS:
            raise too_many()
        full = self.names.claim(name)
        self.names.made(full, TensorId(len(self.nodes)))
        self.nodes.append(Node(full, layer, args, sources, place, self.names.block, shares))
        return full

    def open(self, name: str, label: str, source: TensorId, place: Place | None) -> None:
        """Start a block that reads `source`."""
        if len(self.blocks) >= limits.BLOCKS:
            raise too_many()
        if self.names.depth >= limits.NESTING:
            raise LimitError(
                f"blocks nest past the limit of {limits.NESTING}, as recursive ones do",
                fix="does a block use itself, or hide the layer type of its name?",
            )
        full, first = self.names.claim(name), len(self.nodes)
        self.blocks.append(Block(full, label, range(first, first), source, place, self.names.block))
        self.names = Names(source, self.names, full, len(self.blocks) - 1)

    def close(self) -> str:
        """End the innermost block, and return its full name."""
        inner = self.names
        assert inner.outer and inner.block is not None
        name, label, nodes, _, place, outer, _ = self.blocks[inner.block]
        nodes = range(nodes.start, len(self.nodes))
        self.blocks[inner.block] = Block(name, label, nodes, inner.last, place, outer)
        self.names = inner.outer
        self.names.made(name, inner.last)
        return name

    def finished(self, outputs: Sequence[Output] = ()) -> Graph:
        """The graph with these outputs, the first of which moves on to the last layer added."""
        first, *others = outputs or self.start.outputs or only_output(self.names.last)
        outputs = [first._replace(tensor=self.names.last), *others]
        return self.start._replace(nodes=self.nodes, blocks=self.blocks, outputs=outputs)
