"""What the rules for operations are written against: tensors as sources, and their weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from convcalc.graph import TensorId
from convcalc.layers.declare import LayerType
from convcalc.readers.torch import internals, recorded, variation
from convcalc.readers.torch.ghosts import has_values, tensors_in
from convcalc.readers.torch.memory import Memory, Value
from convcalc.readers.torch.tape import Tape
from convcalc.readers.torch.views import viewed

# Added or subtracted before a softmax, a value this large hides entries as infinity does.
_HIDING = 1e4
# Among this many weights, one may be zero by chance.
_CHANCE = 10_000


class Lowering:
    def __init__(self, tape: Tape, model: nn.Module) -> None:
        self.tape = tape
        self.memory = Memory(tape, model, self._constant)
        self.escape: str | None = None  # how values of the input, or random ones, first left torch
        self.hidden_work = False  # whether the model may have computed with them out of sight
        self.counted: set[int] = set()  # parameters, each on one layer
        self._escaped: dict[TensorId, TensorId] = {}
        self._users: dict[tuple[Any, ...], int] = {}
        self._parameters: dict[int, TensorId] = {}

    def is_live(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and self.memory.is_live(tensor)

    def source(self, tensor: Tensor) -> TensorId:
        """Once values have left torch, any number or branch may depend on the whole input."""
        source = self.memory.content(self.memory.value(tensor))()
        if self.escape is None or source in self.tape.unknown:
            return source
        if source not in self._escaped:
            self._escaped[source] = self.tape.opaque(
                self.escape, tensor.shape, source, *self.tape.inputs
            )
            self.tape.unknown.add(self._escaped[source])
        return self._escaped[source]

    def add(
        self, layer: LayerType | str, args: Mapping[str, Any], *tensors: Tensor, stem: str = ""
    ) -> TensorId:
        return self.tape.add(layer, args, *map(self.source, tensors), stem=stem)

    def weighted(
        self,
        layer: str,
        args: Mapping[str, Any],
        x: Tensor,
        weights: Sequence[Tensor | None],
        before: Callable[[TensorId], TensorId] | None = None,
    ) -> TensorId | None:
        """The layer as the owner or sharer of `weights`, if each stands for one parameter.

        In that case `before` may put rows between `x` and the layer, which keep its shape.
        """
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
        if before:
            entry = entry._replace(sources=(before(entry.sources[0]),))
        source = self.tape.keep(entry, fit)
        if owners:
            self._users.setdefault(key, source.node)
        return source

    def also_reading(
        self, name: str, source: TensorId, others: Sequence[Tensor | None]
    ) -> TensorId:
        """`source`, marked as reading all of those `others` that depend on the input."""
        live = []
        for tensor in tensors_in(others):
            if self.is_live(tensor):
                live.append(self.source(tensor))
            else:
                self.count(self.memory.value(tensor))
        return self.tape.add(recorded.also_reading(name), {}, source, *live) if live else source

    def count(self, value: Value) -> None:
        """Give a row to each parameter behind a constant that has none yet."""
        for key, parameter in value.root.learned.items():
            if key not in self.counted and parameter.numel():
                self.counted.add(key)
                entry, fit = self.tape.draft("Parameter", {"shape": parameter.shape})
                name, _ = self.memory.parameters[key]
                self._parameters[key] = self.tape.keep(entry._replace(name=name), fit)

    def _constant(self, value: Value) -> TensorId:
        self.count(value)
        if row := self._parameters.get(id(value.parameter)):
            return row
        if value.base and value.view and id(value.root.parameter) in self._parameters:
            return viewed(self.tape, value.view, self.memory.content(value.base)())
        with internals.unrecorded():
            return self._described(value)

    def _described(self, value: Value) -> TensorId:
        """A constant with its one value; or else without the axes that only repeat it."""
        root, shape = value.root, value.shape
        tensor = value.tensor() if root.sample is None else root.sample
        if tensor is None or tensor.layout != torch.strided or not tensor.numel():
            return self.tape.add("constant", {"shape": shape})
        fixed = has_values(tensor) and not (root.free or root.random or root.learned)
        core = variation.narrowed(getattr(tensor, "twin", tensor), by_values=fixed)
        number = variation.only_value(core) if fixed else None
        args = {"shape": core.shape} if number is None else {"shape": shape, "value": number}
        entry, fit = self.tape.draft("constant", args)
        if root.parameter is None:
            checksum = variation.checksum(core)
        else:  # its place in the parameter tells as much, and a large one is slow to read
            checksum = hash((id(root.parameter), core.storage_offset(), core.stride()))
        source = self.tape.keep(entry._replace(checksum=checksum), fit)
        return source if fit.shape == shape else self.tape.add("expand", {"sizes": shape}, source)

    def _fixed(self, tensor: Tensor) -> Tensor | None:
        """Its values or a sample of them, if it is a constant that could not hold other ones."""
        root = self.memory.value(tensor).root
        return None if root.live or root.free else tensor if root.sample is None else root.sample

    def has_zeros(self, tensor: Tensor) -> bool:
        """Whether a constant is zero in places by design, as a mask is.

        One made from parameters that is zero throughout has only been initialised so.
        """
        values = self._fixed(tensor)
        if values is None or not has_values(values):
            return values is not None
        size = values.numel()
        zeros = size - int(values.count_nonzero())
        return (
            size // _CHANCE < zeros < size if self.memory.value(tensor).root.learned else zeros > 0
        )

    def hides(self, tensor: Tensor) -> bool:
        """Whether a constant is an additive mask."""
        values = self._fixed(tensor)
        if values is None or not values.is_floating_point():
            return False
        return not has_values(values) or bool(hiding(values).any())


def hiding(mask: Tensor) -> Tensor:
    return mask.abs() >= _HIDING


def _parameter_behind(value: Value) -> Tensor | None:
    """As a weight-normed kernel stands for its direction, which has as many entries."""
    if value.root.live or value.parameter is not None:
        return None if value.root.live else value.parameter
    return next((p for p in value.root.learned.values() if p.numel() == prod(value.shape)), None)
