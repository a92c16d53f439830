"""What the rules for operations are written against: tensors as sources, and their weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from convcalc.graph import INPUT, Source
from convcalc.layers.declare import LayerType
from convcalc.sources.capture.ghosts import Ghost
from convcalc.sources.capture.memory import Memory, Value
from convcalc.sources.capture.tape import Tape

# Added before a softmax, a value this low hides an entry as surely as -inf does.
_HIDING = -1e4


class Lowering:
    def __init__(self, tape: Tape, model: nn.Module) -> None:
        self.tape, self.model = tape, model
        self.memory = Memory(tape, self._constant)
        self.escape: str | None = None  # how values of the input first left torch
        self.counted: set[int] = set()  # parameters, each on one layer
        self._escaped: dict[Source, Source] = {}
        self._users: dict[tuple[Any, ...], int] = {}
        self._parameters: dict[int, Source] = {}
        self._names: dict[int, str] = {}

    def is_live(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and self.memory.is_live(tensor)

    def source(self, tensor: Tensor) -> Source:
        """Once values have left torch, any number or branch may depend on the whole input."""
        source = self.memory.content(self.memory.value(tensor))()
        if self.escape is None or source in self.tape.unknown:
            return source
        if source not in self._escaped:
            self._escaped[source] = self.tape.opaque(self.escape, tensor.shape, source, INPUT)
            self.tape.unknown.add(self._escaped[source])
        return self._escaped[source]

    def add(
        self, layer: LayerType | str, args: Mapping[str, Any], *tensors: Tensor, stem: str = ""
    ) -> Source:
        return self.tape.add(layer, args, *map(self.source, tensors), stem=stem)

    def weighted(
        self, layer: str, args: Mapping[str, Any], x: Tensor, weights: Sequence[Tensor | None]
    ) -> Source | None:
        """The layer as the owner or sharer of `weights`, if each stands for one parameter."""
        entry, fit = self.tape.draft(layer, args, self.source(x))
        values = [self.memory.value(weight) for weight in weights if weight is not None]
        owners = [_parameter_behind(value) for value in values]
        key = (layer, *fit.weights.values(), *map(id, owners))
        sizes = sorted(prod(value.shape) for value in values)
        if any(owner is None for owner in owners) or sizes != sorted(
            map(prod, fit.weights.values())
        ):
            return None
        if key in self._users:
            entry = entry._replace(shares=self._users[key])
        elif len(set(map(id, owners)) - self.counted) < len(owners):
            return None
        self.counted.update(map(id, owners))
        for value in values:
            self.count(value)
        source = self.tape.keep(entry, fit)
        if owners:
            self._users.setdefault(key, source.node)
        return source

    def count(self, value: Value) -> None:
        """Give a row to each parameter behind a constant that has none yet."""
        for key, parameter in value.root.learned.items():
            if key not in self.counted and parameter.numel():
                self.counted.add(key)
                entry, fit = self.tape.draft("Parameter", {"shape": parameter.shape})
                self._parameters[key] = self.tape.keep(entry._replace(name=self._name(key)), fit)

    def _name(self, key: int) -> str | None:
        if key not in self._names:
            self._names = {id(tensor): name for name, tensor in self.model.named_parameters()}
        return self._names.get(key)

    def _constant(self, value: Value) -> Source:
        self.count(value)
        rows = [self._parameters.get(key) for key in value.root.learned]
        if value.root.free and len(rows) == 1 and rows[0]:
            if self.tape.shapes[rows[0]] == value.shape:
                return rows[0]
            if prod(value.shape) == prod(value.root.shape):
                return self.tape.add("reshape", {"shape": value.shape}, rows[0])
        return self.tape.add("constant", {"shape": value.shape})

    def zeros(self, tensor: Tensor) -> Tensor | None:
        """Where a constant is zero by design, as a mask is; None if nowhere.

        A parameter may come to hold any values, also one that starts as zero.
        """
        root = self.memory.value(tensor).root
        if root.live or root.free:
            return None
        if not has_values(tensor):
            return torch.ones(()).bool().expand(tensor.shape)
        zeros = tensor == 0
        return zeros if zeros.any() and not (root.learned and zeros.all()) else None

    def hides(self, tensor: Tensor) -> bool:
        """Whether a constant is an additive mask."""
        root = self.memory.value(tensor).root
        if root.live or root.free or not tensor.is_floating_point():
            return False
        return not has_values(tensor) or bool((tensor <= _HIDING).any())


def has_values(tensor: Tensor) -> bool:
    return not isinstance(tensor, Ghost) and not tensor.is_meta


def _parameter_behind(value: Value) -> nn.Parameter | None:
    """As a weight-normed kernel stands for its direction, which has as many entries."""
    size = prod(value.shape)
    candidates = () if value.root.live else value.root.learned.values()
    return next((parameter for parameter in candidates if parameter.numel() == size), None)
