"""A call that a script made, taken apart into inputs and plain arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convcalc.graph import Input
from convcalc.readers.torch import keras_models
from convcalc.readers.torch.forward import POSITIONAL, Slot, positional_names, replaced, slots_in
from convcalc.readers.torch.tensors import tensors_in


class ExampleCall(NamedTuple):
    inputs: Mapping[Any, Any] = {}  # by position or by name, as `Overrides.input` takes them
    forward: Mapping[str, Any] = {}  # the rest, with a Slot for each input inside a container
    training: bool = False  # the module's mode at the time

    def arguments_beside(self, inputs: Sequence[Input]) -> dict[str, Any]:
        """Those that still hold for these inputs."""
        names = {one.name for one in inputs}
        return {
            key: value
            for key, value in self.forward.items()
            if key not in names and names.issuperset(slots_in(value))
        }


def example_call(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> ExampleCall | None:
    """None if it has no tensor."""
    inputs: dict[Any, Any] = {}
    has_data = any(_is_input(x) and not _is_fixed_mask(x) for x in tensors_in([args, kwargs]))

    def is_input(value: Any) -> bool:
        return _is_input(value) and not (has_data and _is_fixed_mask(value))

    def slotted(name: str, value: Any) -> Any:
        def slot(path: str, item: Any) -> Any:
            if not is_input(item):
                return item
            own = re.sub(r"\W|^(?=\d)", "_", path)
            inputs[own] = _described(item)
            return Slot(own)

        return replaced(slot, value, name)

    names, forward = positional_names(module), {}
    kwargs = keras_models.without_added(module, kwargs)
    if all(map(is_input, args)):
        inputs |= dict(enumerate(map(_described, args)))
    elif len(args) > len(names):
        stems = [*names, "input", *(f"input{n}" for n in range(2, len(args) + 1))]
        forward[POSITIONAL] = list(map(slotted, stems, args))
    else:
        kwargs = {**dict(zip(names, args, strict=False)), **kwargs}
    for name, value in kwargs.items():
        if is_input(value):
            inputs[name] = _described(value)
        else:
            forward[name] = slotted(name, value)
    return (
        ExampleCall(inputs, forward, module.training and not keras_models.is_keras(module))
        if inputs
        else None
    )


def run_through(module: nn.Module, name: str) -> None:
    """Makes a method, such as `predict`, the module's `forward`. Inside it, the real one is."""
    method = getattr(type(module), name)

    @wraps(method)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        ours = vars(self).pop("forward")
        try:
            return method(self, *args, **kwargs)
        finally:
            vars(self)["forward"] = ours

    vars(module)["forward"] = MethodType(forward, module)


def declared_call(module: nn.Module) -> ExampleCall:
    """A Keras model knows its inputs without a call."""
    return example_call(module, [keras_models.declared_inputs(module)], {}) or ExampleCall()


def _is_input(value: Any) -> bool:
    """A lone number, such as a time step, is a plain argument."""
    if isinstance(value, Tensor):
        return bool(value.dim() and value.numel())
    return keras_models.is_symbol(value)


def _is_fixed_mask(value: Any) -> bool:
    """Such as a causal one. As an input it would hide nothing, since it might hold any values."""
    if not isinstance(value, Tensor) or value.dim() < 2 or value.size(-1) != value.size(-2):
        return False
    if value.is_meta or value.is_complex() or value.layout != torch.strided:
        return False
    # Unlike in a mask of padding, the first step never reads the last.
    squares = value.detach().reshape(-1, *value.shape[-2:])
    corner = squares[0, 0, -1]
    is_addend = float(corner) <= -100
    hidden = (squares <= -100 if is_addend else squares == corner).all(0)
    if not (hidden[0, -1] and (is_addend or len(torch.unique(squares)) == 2)):
        return False
    is_triangular = not (~hidden).triu(1).any()
    reads_others = (~hidden).tril(-1).any()  # a matrix of one-hot labels does not
    return bool(reads_others and (is_triangular or not hidden.diagonal().any()))


def _described(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else keras_models.as_input(value)
