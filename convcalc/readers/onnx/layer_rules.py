"""Rules for activations, norms, recurrence and attention."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import onnx

from convcalc.graph import TensorId
from convcalc.readers.onnx import masks
from convcalc.readers.onnx.arithmetic_rules import pointwise
from convcalc.readers.onnx.lowering import Lowering, Rule
from convcalc.readers.onnx.movement_rules import picked
from convcalc.readers.onnx.values import NoRule, Op
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import started

# The layer of each, and the layer's names for its attributes.
_ACTIVATIONS: dict[str, tuple[str, Mapping[str, str]]] = {
    **{name: (name, {}) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Selu")},
    **{name: (name, {}) for name in ("Mish", "HardSigmoid", "HardSwish")},
    **{name: (name, {"alpha": "alpha"}) for name in ("Elu", "Celu")},
    "LeakyRelu": ("LeakyReLU", {"alpha": "negative_slope"}),
    "Gelu": ("GELU", {"approximate": "approximate"}),
}


def _activation(low: Lowering, op: Op) -> TensorId:
    layer, names = _ACTIVATIONS[op.type]
    return low.add(layer, {names[key]: op.get(key) for key in names if key in op.attributes}, op[0])


def _prelu(low: Lowering, op: Op) -> TensorId:
    x, slope = op[0], op[1]
    aligned = (1,) * (x.rank - slope.rank) + slope.shape
    if slope.live or (slope.size > 1 and aligned[1:2] != (slope.size,)):
        return pointwise("prelu", low, op)
    return low.weighted("PReLU", {"num_parameters": slope.size}, low.source(x), [slope])


def _softmax(low: Lowering, op: Op) -> TensorId:
    x, source = op[0], low.source(op[0])
    axis = op.axis(1 if op.opset < 13 else -1)
    layer = fallbacks.like(op.type, "Softmin") if op.type == "Hardmax" else op.type
    if op.opset < 13 and any(size > 1 for size in x.shape[axis + 1 :]):  # it spans all that follows
        source = low.log.add("Flatten", {"start_dim": axis}, source)
        return low.reshaped(low.log.add(layer, {"dim": axis}, source), x.shape)
    hidden = [axis] if low.log.fills.get(source, 0) <= -100 else []
    return low.log.add(layer, {"dim": axis}, low.log.masked(source, hidden, known=False))


def _normalised(low: Lowering, op: Op, layer: str, args: dict[str, Any]) -> TensorId:
    if any(value.live for value in op.operands[1:]) or any(op.node.output[1:]):
        raise NoRule
    args |= {"eps": op.get("epsilon", 1e-5), "bias": op.optional(2) is not None}
    return low.weighted(layer, args, low.source(op[0]), op.inputs[1:3])


def _batch_norm(low: Lowering, op: Op) -> TensorId:
    if not 2 <= op[0].rank <= 5 or op.get("training_mode"):
        raise NoRule
    return _normalised(low, op, f"BatchNorm{max(op[0].rank - 2, 1)}d", {"num_features": op[1].size})


def _instance_norm(low: Lowering, op: Op) -> TensorId:
    if not 3 <= op[0].rank <= 5 or set(op[0].shape[2:]) == {1}:
        raise NoRule
    args = {"num_features": op[1].size, "affine": True}
    return _normalised(low, op, f"InstanceNorm{op[0].rank - 2}d", args)


def _group_norm(low: Lowering, op: Op) -> TensorId:
    x, groups = op[0], op.get("num_groups")
    if op[1].size == groups != x.shape[1]:  # opset 18 has one weight for each group
        shape = (x.shape[0], groups, x.size // x.shape[0] // groups)
        grouped = x._replace(shape=shape, source=low.reshaped(low.source(x), shape))
        return low.reshaped(
            _instance_norm(low, Op(op.node, [grouped, *op.inputs[1:]], op.opset)), x.shape
        )
    args = {"num_groups": groups, "num_channels": x.shape[1]}
    return _normalised(low, op, "GroupNorm", args)


def _layer_norm(layer: str, low: Lowering, op: Op) -> TensorId:
    shape = op[0].shape[op.axis(-1) :]
    if any(weight.size != prod(shape) for weight in op.operands[1:]):  # they are broadcast
        raise NoRule
    return _normalised(low, op, layer, {"normalized_shape": shape})


def _response_norm(low: Lowering, op: Op) -> TensorId:
    if op.get("size") % 2 == 0 and op[0].rank != 4:
        raise NoRule
    args = {name: op.get(name) for name in ("size", "alpha", "beta") if name in op.attributes}
    layer = "LocalResponseNorm" if op.get("size") % 2 else "CrossMapLRN2d"
    return low.add(layer, args | {"k": op.get("bias", 1.0)}, op[0])


def _started(low: Lowering, op: Op, directions: int) -> TensorId:
    states = [low.source(state) for state in op.inputs[5:7] if state and state.live]
    return started(low.log, low.source(op[0]), states, directions == 1)


def _recurrent(low: Lowering, op: Op) -> list[TensorId]:
    x, weights, lengths = op[0], [op[1], op[2], op.optional(3)], op.optional(4)
    time, direction, log = op.get("layout", 0), op.get("direction", "forward"), low.log
    steps = x.shape[time]
    if any(weight and weight.live for weight in weights) or op.optional(7):
        raise NoRule
    if lengths and (lengths.known() != steps).any():
        raise NoRule

    def in_order(source: TensorId) -> TensorId:
        backwards = direction == "reverse"
        return picked(log, "flip", source, time, range(steps)[::-1]) if backwards else source

    directions, _, hidden = op[2].shape
    args = {"input_size": op[1].shape[2], "hidden_size": hidden, "bias": weights[2] is not None}
    args |= {"batch_first": bool(time), "bidirectional": directions == 2}
    source = in_order(_started(low, op, directions))
    source = low.weighted(op.type, args, source, weights)
    states = [TensorId(source.node, name) for name in log.entries[source.node].layer.states]
    source = log.add(
        "Unflatten", {"dim": 2, "unflattened_size": (directions, hidden)}, in_order(source)
    )
    if time:
        states = [log.add("permute", {"dims": (1, 0, 2)}, state) for state in states]
    else:
        source = log.add("permute", {"dims": (0, 2, 1, 3)}, source)
    return [source, *states]


def _attention(low: Lowering, op: Op) -> TensorId:
    """With the heads on an axis of their own, and no cache."""
    query, key, mask = op[0], op[1], op.optional(3)
    causal = bool(op.get("is_causal"))
    plain = op.attributes.keys() <= {"is_causal", "scale", "softcap", "qk_matmul_output_mode"}
    if not plain or any(op.inputs[4:]) or any(op.node.output[1:]) or query.rank != 4:
        raise NoRule
    if query.shape[1] != key.shape[1] or (causal and query.shape[2] != key.shape[2]):
        raise NoRule
    if mask and mask.shape[-1:] != key.shape[2:3]:
        raise NoRule
    sources = [low.source(value) for value in op.operands]
    truths = mask is not None and mask.dtype == onnx.TensorProto.BOOL
    if mask and not mask.live and (truths or masks.may_hide_by_size(mask)):
        known = mask.values is not None
        sources[1:3] = (low.log.masked(source, [-2], known) for source in sources[1:3])
    args = {"is_causal": causal, "scale": op.get("scale"), "false_hides": truths}
    return low.log.add("scaled_dot_product_attention", args, *sources)


LAYER_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ACTIVATIONS, _activation),
    "ThresholdedRelu": lambda low, op: low.add(
        "Threshold", {"threshold": op.get("alpha", 1.0), "value": 0}, op[0]
    ),
    "PRelu": _prelu,
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    "LpNormalization": lambda low, op: low.add(
        fallbacks.like(op.type, "Softmin"), {"dim": op.axis(-1)}, op[0]
    ),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": partial(_layer_norm, "LayerNorm"),
    "RMSNormalization": partial(_layer_norm, "RMSNorm"),
    "LRN": _response_norm,
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    "Attention": _attention,
}
