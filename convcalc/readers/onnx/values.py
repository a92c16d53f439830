"""A file's tensors and nodes, as the rules see them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from convcalc.graph import TensorId

Array = NDArray[Any]


class NoRule(Exception):
    """The rule does not cover this form of its operator, which then gets a bound."""


class Value(NamedTuple):
    """A tensor. It is live if it depends on the values of an input, and otherwise fixed."""

    name: str
    shape: tuple[int, ...]
    dtype: int  # ONNX's number for it
    source: TensorId | None = None  # of a live one, in the log
    values: Array | None = None  # of a fixed one, if they are known
    stored: bool = False  # it is an initializer or made from one, so it may have been learned
    free: bool = False  # its values are unknown, but it is no mask: noise, or a scale for channels

    @property
    def live(self) -> bool:
        return self.source is not None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        name = onnx.TensorProto.DataType.Name(self.dtype)
        return "FLOAT" in name or name == "DOUBLE"

    def known(self) -> Array:
        if self.values is None:
            raise NoRule
        return self.values

    def number(self) -> float | None:
        """Its only value, in the fewest digits that give it."""
        if self.values is None or self.size != 1 or self.values.dtype.kind in "OSUc":
            return None
        if np.isnan(only := np.float64(self.values.item())):
            return None
        return int(only) if only.is_integer() and abs(only) < 2**53 else shortest(only)


def shortest(number: Any) -> float:
    """0.1 for the float32 that is nearest to it."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Op:
    """A node with its operands."""

    def __init__(self, node: onnx.NodeProto, inputs: Sequence[Value | None], opset: int) -> None:
        self.node, self.inputs, self.opset = node, inputs, opset
        self.type: str = node.op_type
        self.attributes = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise ValueError(f"it lacks input {index + 1}")
        return value

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def get(self, name: str, default: Any = None, index: int | None = None) -> Any:
        """An attribute, which later opsets may have made the input at `index`."""
        if index is not None and (given := self.optional(index)) is not None:
            return given.known().tolist()
        value = self.attributes.get(name, default)
        if isinstance(value, float):
            return shortest(value)
        return value.decode() if isinstance(value, bytes) else value

    def axis(self, default: int) -> int:
        """The attribute of that name, counted from the front."""
        return range(self[0].rank)[int(self.get("axis", default))]
