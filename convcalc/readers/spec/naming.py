"""The names inside one block, and what a `from` there refers to."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from convcalc.errors import SpecError, quoted, unknown
from convcalc.graph import TensorId
from convcalc.layers.declare import LayerType
from convcalc.readers.spec import document
from convcalc.readers.spec.document import place_of


def stem_of(layer: LayerType) -> str:
    """What the automatic names of a type's layers start with."""
    return re.sub(r"^lazy|[123]d$", "", layer.name.lower())


def numbered(stem: str, count: int) -> str:
    return f"{stem}_{count}" if stem[-1].isdigit() else f"{stem}{count}"


class Names:
    def __init__(
        self, tensor: TensorId, outer: Names | None = None, name: str = "", block: int | None = None
    ) -> None:
        self.outer, self.block = outer, block
        self.prefix = f"{name}." if outer else ""
        self.depth: int = outer.depth + 1 if outer else 0
        self.everywhere: dict[str, TensorId | None] = outer.everywhere if outer else {}
        self.inputs = {"input": tensor}
        self.history = [tensor]
        self.last = tensor
        self.spoken_for: Collection[str] = ()
        self._counts: dict[str, int] = {}

    def claim(self, name: str) -> str:
        """The full name for a layer or block that is about to be made."""
        full = self.prefix + name
        if full in self.everywhere or name in self.inputs:
            raise SpecError(f"the name {quoted(name)} is taken", fix="give each layer its own")
        self.everywhere[full] = None
        return full

    def automatic(self, stem: str) -> str:
        while True:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = numbered(stem, count)
            if name not in self.spoken_for and self.prefix + name not in self.everywhere:
                return name

    def made(self, full_name: str, tensor: TensorId) -> None:
        self.everywhere[full_name] = self.last = tensor
        self.history.append(tensor)

    def resolve(self, reference: Any) -> TensorId:
        text = document.text(reference, "`from`").strip()
        if re.fullmatch(r"-\d{1,9}", text) and -len(self.history) <= int(text) < 0:
            return self.last if text == "-1" else self.history[int(text)]
        layer, _, state = text.rpartition(".")
        if found := self._find(text):
            return found
        if (found := self._find(layer)) and layer not in self.inputs and not found.state:
            return TensorId(found.node, state)
        if re.fullmatch(r"-?\d+", text):
            fix = "use a name, `input`, or -1 for the layer before"
            raise SpecError(f"`from: {text}` points at no layer", place_of(reference), fix)
        known = [name.removeprefix(self.prefix) for name, made in self.everywhere.items() if made]
        raise unknown("earlier layer", text, [*self.inputs, *known[-2000:]], place_of(reference))

    def _find(self, name: str) -> TensorId | None:
        names: Names | None = self
        while names:
            if found := names.inputs.get(name) or self.everywhere.get(names.prefix + name):
                return found
            names = names.outer
        return None
