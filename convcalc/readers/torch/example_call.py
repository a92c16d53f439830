"""A call that a script made, taken apart into inputs and plain arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convcalc.graph import Input
from convcalc.readers.torch import keras_models
from convcalc.readers.torch.forward import POSITIONAL, Slot, positional_names, replaced, slots_in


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

    def slotted(name: str, value: Any) -> Any:
        def slot(path: str, item: Any) -> Any:
            if not _is_input(item):
                return item
            own = re.sub(r"\W|^(?=\d)", "_", path)
            inputs[own] = _described(item)
            return Slot(own)

        return replaced(slot, value, name)

    names, forward = positional_names(module), {}
    kwargs = keras_models.without_added(module, kwargs)
    masks = [
        name
        for name, x in (*zip(names, args, strict=False), *kwargs.items())
        if _is_fixed_mask(name, x)
    ]
    if all(map(_is_input, args)) and not {*masks} & {*names[: len(args)]}:
        inputs |= dict(enumerate(map(_described, args)))
    elif len(args) > len(names):
        stems = [*names, "input", *(f"input{n}" for n in range(2, len(args) + 1))]
        forward[POSITIONAL] = list(map(slotted, stems, args))
    else:
        kwargs = {**dict(zip(names, args, strict=False)), **kwargs}
    for name, value in kwargs.items():
        if name in masks:
            forward[name] = value
        elif _is_input(value):
            inputs[name] = _described(value)
        else:
            forward[name] = slotted(name, value)
    return (
        ExampleCall(inputs, forward, module.training and not keras_models.is_keras(module))
        if inputs
        else None
    )


def declared_call(module: nn.Module) -> ExampleCall:
    """A Keras model knows its inputs without a call."""
    return example_call(module, [keras_models.declared_inputs(module)], {}) or ExampleCall()


def _is_input(value: Any) -> bool:
    """A lone number, such as a time step, is a plain argument."""
    if isinstance(value, Tensor):
        return bool(value.dim() and value.numel())
    return keras_models.is_symbol(value)


def _is_fixed_mask(name: str, value: Any) -> bool:
    """Such as a causal one. As an input it would hide nothing, since it might hold any values."""
    if not isinstance(value, Tensor) or not re.fullmatch(r"(attn_|src_|tgt_|causal_)?mask", name):
        return False
    if value.dim() < 2 or value.is_meta or value.numel() != value.size(-1) ** 2:
        return False
    # Each step reads itself and the first does not read the last, unlike in a mask of padding.
    square = value.reshape(value.size(-1), -1)
    shown = square == square[0, 0]
    return len(torch.unique(square)) == 2 and bool(shown.diagonal().all() and not shown[0, -1])


def _described(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else keras_models.as_input(value)
