"""The dtypes that a file gives its tensors and weights, as the footprints of its layers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx

from convcalc.dtypes import FLOATS, ITEMSIZES
from convcalc.graph.footprints import Footprint
from convcalc.readers.onnx.values import Op, Value
from convcalc.readers.ops.log import LayerLog

_RENAMED = {"float": "float32", "double": "float64"}


def dtype_of(value: Value) -> str | None:
    """torch's name for it, if torch has one."""
    name = onnx.TensorProto.DataType.Name(value.dtype).lower()
    return name if name in ITEMSIZES else _RENAMED.get(name)


def first_floats(values: Iterable[Value]) -> str | None:
    return next((dtype for dtype in map(dtype_of, values) if dtype in FLOATS), None)


class Footprints:
    """With `floats`, every float of the file is taken to have that dtype."""

    def __init__(self, log: LayerLog, floats: str | None) -> None:
        self.log, self.floats = log, floats
        self._stored: dict[str, Value] = {}  # the weights behind those that are converted
        self._rowless: list[str] = []  # casts and noise that no layer's footprint has yet

    def note(self, op: Op, result: Value, first: int) -> None:
        """A node's result. Its layers are the entries from `first` on."""
        if result.source is None and op.type in ("Cast", "DequantizeLinear"):
            self._stored[result.name] = self._stored.get(op[0].name, op[0])
        elif result.source and result.source.node >= first and not result.source.state:
            self.typed(result)
        elif op.type.startswith("Random"):
            self._rowless.append(f"{op.type}({op.attributes})")
        elif op.type in ("Cast", "CastLike") and result.dtype != op[0].dtype:
            self._rowless.append(f"Cast({dtype_of(result)})")
        if self._rowless and (last := len(self.log.entries) - 1) >= len(self.log.inputs):
            earlier = (self.log.entries[last].footprint or Footprint()).beside
            self._update(last, beside=[*earlier, *self._rowless])
            self._rowless = []

    def typed(self, value: Value) -> None:
        assert value.source is not None
        dtype = self.floats if self.floats and value.is_float else dtype_of(value)
        self._update(value.source.node, dtype=dtype, single=True)

    def owns(self, index: int, count: int, weights: Sequence[Value]) -> None:
        """A layer with `count` parameters, which the file holds in `weights`."""
        stored = [self._stored.get(one.name, one) for one in weights]
        if held := sum(one.size for one in stored):
            bits = sum(one.size * self._bits(one) for one in stored)
            self._update(index, weight_bytes=count * bits // held // 8)

    def _bits(self, value: Value) -> int:
        if self.floats and value.is_float:
            return 8 * ITEMSIZES[self.floats]
        name = onnx.TensorProto.DataType.Name(value.dtype)
        if name.endswith("INT4") or name.startswith("FLOAT4"):
            return 4
        return (
            16
            if name == "BFLOAT16"
            else 8 * onnx.helper.tensor_dtype_to_np_dtype(value.dtype).itemsize
        )

    def _update(self, index: int, **changes: Any) -> None:
        entry = self.log.entries[index]
        footprint = (entry.footprint or Footprint())._replace(**changes)
        self.log.entries[index] = entry._replace(footprint=footprint)
