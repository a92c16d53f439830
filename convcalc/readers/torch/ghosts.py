"""Tensors without storage, which stand for a model's activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from convcalc.readers.torch import internals

ATOMS = frozenset({int, float, bool, str, type(None)})


class Ghost(Tensor):
    """Its twin has the same sizes and strides: a meta tensor, or a real one where values matter.

    Nothing can read its memory, so every use of it passes through the recorder.
    """

    twin: Tensor

    __torch_function__ = internals.no_function_override

    @staticmethod
    def __new__(cls: type[Ghost], twin: Tensor, device: torch.device) -> Ghost:
        ghost: Ghost = internals.tensor_without_storage(
            cls, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=device
        )
        ghost.twin = twin
        return ghost

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **more: Any) -> Any:
        raise Unrecorded(
            "this tensor is convcalc's stand-in for an activation, and has no values outside the"
            " thread and the call that convcalc records"
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


class Unrecorded(RuntimeError):
    """The model did something that a recording cannot follow."""


def has_values(tensor: Tensor) -> bool:
    return not isinstance(tensor, Ghost) and not tensor.is_meta


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            if isinstance(item, Tensor):
                yield item
            elif type(item) not in ATOMS:
                yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name) for name in value.__dataclass_fields__])


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """An operation's arguments or results, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        items = [mapped(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    return value


def hollow(
    shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> Tensor:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
