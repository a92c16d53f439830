"""What the rules are written against: a file's tensors as tensors of the log, and their weights."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import onnx

from convcalc.graph import TensorId
from convcalc.layers.declare import LayerType
from convcalc.readers.onnx import masks
from convcalc.readers.onnx.footprints import Footprints
from convcalc.readers.onnx.values import Op, Value
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.log import LayerLog
from convcalc.shapes import per_sample


class Lowering:
    def __init__(
        self,
        log: LayerLog,
        readers: Mapping[str, Sequence[onnx.NodeProto | None]],
        floats: str | None,
    ):
        """`readers` has the nodes that read each tensor, and None if it is an output."""
        self.log, self.readers = log, readers
        self.footprints = Footprints(log, floats)
        self.values: dict[str, Value] = {}
        self.absorbed: dict[str, TensorId] = {}  # results that an earlier node's layer gave too
        self.disputed: list[onnx.NodeProto] = []  # where onnxruntime leaves ONNX's definition
        self._rows: dict[str, TensorId] = {}  # of fixed tensors
        self._widths: set[int] = set()  # the numbers of channels that layers have given
        self._weights_in_nodes = False  # some exporters write Constant nodes, not initializers
        self._owners: dict[tuple[Any, ...], int] = {}

    def source(self, value: Value) -> TensorId:
        """The log's tensor for it. A fixed one gets its row when it is first read."""
        if value.source is not None:
            return value.source
        if value.name not in self._rows:
            self._rows[value.name] = self.fixed(value)
        return self._rows[value.name]

    def fixed(self, value: Value) -> TensorId:
        values, args = value.values, dict[str, Any](shape=value.shape)
        is_weight = value.stored or (self._weights_in_nodes and self._per_channel(value))
        learned = is_weight and value.is_float and not masks.is_mask(value)
        if values is not None and not learned and (values == values.flat[0]).all():
            args["value"] = value._replace(shape=(), values=values.reshape(-1)[:1]).number()
        entry, fit = self.log.draft("Parameter" if learned else "constant", args)
        if values is not None and not learned and args.get("value") is None:
            checksum = zlib.crc32(values.tobytes())
            entry = entry._replace(checksum=checksum, mask=partial(masks.floats, value))
        source = self.log.keep(entry, fit)
        self.footprints.owns(source.node, value.size * learned, [value])
        return source

    def add(
        self, layer: LayerType | str, args: Mapping[str, Any], *values: Value, stem: str = ""
    ) -> TensorId:
        return self.log.add(layer, args, *map(self.source, values), stem=stem)

    def weighted(
        self,
        layer: str,
        args: Mapping[str, Any],
        x: TensorId,
        weights: Sequence[Value | None],
        mask: Callable[[], Any] | None = None,
    ) -> TensorId:
        """Adds a layer that owns `weights`, or shares them with the first that read them."""
        entry, fit = self.log.draft(layer, args, x)
        key = (layer, *fit.weights.values(), *(weight.name for weight in weights if weight))
        source = self.log.keep(entry._replace(shares=self._owners.get(key), mask=mask), fit)
        if fit.weights:
            count = sum(map(prod, fit.weights.values()))
            self.footprints.owns(source.node, count, [weight for weight in weights if weight])
            self._owners.setdefault(key, source.node)
            self._weights_in_nodes = not any(weight and weight.stored for weight in weights)
            self._widths.add(per_sample(fit.shape)[1 if fit.roles.startswith("NC") else -1])
        return source

    def only_reader(self, op: Op, operator: str) -> onnx.NodeProto | None:
        """The node of that operator, if nothing else reads the result of `op`."""
        first, *others = self.readers.get(op.node.output[0], [None])
        return first if first and first.op_type == operator and not others else None

    def judged(self, value: Value) -> Value:
        """An unread weight with one entry for each channel is a scale or a bias, and no mask."""
        return value._replace(free=True) if value.stored and self._per_channel(value) else value

    def _per_channel(self, value: Value) -> bool:
        return value.size in value.shape and value.size in self._widths

    def also_reading(self, name: str, source: TensorId, others: Sequence[Value | None]) -> TensorId:
        """`source`, marked as reading all of those `others` that are live."""
        live = [other.source for other in others if other and other.source is not None]
        scalars = all(self.log.shapes[other] == () for other in live)
        layer = fallbacks.elementwise(name) if scalars else fallbacks.also_reading(name)
        return self.log.add(layer, {}, source, *live) if live else source

    def anywhere_along(self, op: Op, axes: Sequence[int], shape: Sequence[int]) -> TensorId:
        """A bound along some axes of the first operand, which leaves the others exact."""
        return self.add(fallbacks.shuffled(op.type, True), {"shape": shape, "dims": axes}, op[0])

    def reshaped(self, source: TensorId, shape: Sequence[int]) -> TensorId:
        same = self.log.shapes[source] == tuple(shape)
        return source if same else self.log.add("reshape", {"shape": shape}, source)


# A rule adds layers and returns the last, or one for each result. It may raise NoRule.
Rule = Callable[[Lowering, Op], TensorId | list[TensorId]]
