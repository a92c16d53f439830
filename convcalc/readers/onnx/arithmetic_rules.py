"""Rules for pointwise operators, reductions and products, and the masks among their operands."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import isfinite
from typing import Any

import numpy as np
import onnx

from convcalc import limits
from convcalc.graph import TensorId
from convcalc.layers import captured
from convcalc.layers.declare import Function
from convcalc.readers.onnx import masks
from convcalc.readers.onnx.lowering import Lowering, Rule
from convcalc.readers.onnx.values import NoRule, Op, Value
from convcalc.readers.onnx.window_rules import convolution
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import contracted, contraction_terms

_OPERATORS = ("add", "sub", "mul", "div")
# By torch's name for each, where it has one. The analysis follows masks through those it knows.
COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt"}
COMPARISONS |= {"GreaterOrEqual": "ge", "IsNaN": "isnan", "IsInf": "isinf"}
_SAME_NAME = """Add Sub Mul Div Pow Abs Neg Sign Exp Log Sqrt Reciprocal Sin Cos Tan Atan Erf Floor
    Ceil Round And Or Not Xor Where Mod Mean Acos Acosh Asin Asinh Atanh Cosh Sinh BitShift
    BitwiseAnd BitwiseOr BitwiseXor BitwiseNot Shrink Swish"""
POINTWISE = {name: name.lower() for name in _SAME_NAME.split()} | COMPARISONS
POINTWISE |= {"Sum": "add", "Max": "maximum", "Min": "minimum"}
_FOLLOWED = (*_OPERATORS, "and", "or", "not", "where")


def pointwise(name: str, low: Lowering, op: Op) -> TensorId:
    operands = op.operands
    if name in ("add", "mul", "maximum", "minimum") and not operands[0].live:
        operands.reverse()
    first, last = operands[0], operands[-1]
    number = last.number() if first.live and last.rank <= first.rank else None
    with_number = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
    # A stored zero is a weight that has not been trained yet.
    is_number = number is not None and isfinite(number) and (number or not last.stored)
    if len(operands) == 1 and op.type in ("Sum", "Mean", "Max", "Min"):
        return low.source(first)
    if len(operands) == 2 == captured.FUNCTIONS.get(with_number) and is_number:
        source = low.add("pointwise", {"function": with_number, "number": number}, first, stem=name)
    elif name in _OPERATORS:
        source = low.add(name, {}, *operands)
    elif captured.FUNCTIONS.get(name) == len(operands):
        source = low.add("pointwise", {"function": name}, *operands, stem=name)
    else:
        function = Function(name, (None,) * len(operands)) if name in _FOLLOWED else None
        source = low.add(fallbacks.elementwise(name, function), {}, *operands)
    return _marked(name, low, source, operands)


def _marked(name: str, low: Lowering, source: TensorId, operands: Sequence[Value]) -> TensorId:
    """The result of a pointwise operator, with a mark if some operands may be masks."""
    found = [value for value in operands if _is_mask(name, low.judged(value))]
    known = all(value.values is not None for value in found)
    if name in ("add", "sub", "where"):
        lowered = operands[1] if name == "sub" else None
        known &= not any(masks.raises(mask, -1 if mask is lowered else 1) for mask in found)
    dims = {dim for mask in found for dim in masks.varying(mask)}
    if name == "mul" and any(mask.size == 1 for mask in found):
        dims = set(range(len(low.log.shapes[source])))
    return low.log.masked(source, list(dims), known)


def _is_mask(name: str, value: Value) -> bool:
    if name == "or" or (name == "where" and value.dtype == onnx.TensorProto.BOOL):
        return not value.live
    if name in ("add", "sub", "where"):
        return masks.may_hide_by_size(value)
    return name in ("mul", "and", "div", "pow") and masks.may_hide_by_zeros(value)


def _is_nan(low: Lowering, op: Op) -> TensorId:
    """An exported attention replaces the NaN of a row with no weights. That changes no read."""
    after = low.only_reader(op, "Where")
    if after and after.input[2] == op[0].name and _is_softmax(low, op[0]):
        return low.source(op[0])
    return pointwise("isnan", low, op)


def _where(low: Lowering, op: Op) -> TensorId:
    """It has no row if it only puts a constant in place of a softmax's NaN."""
    condition, fill, kept = op[0], op[1], op[2]
    is_fixed = not fill.live and np.broadcast_shapes(fill.shape, kept.shape) == kept.shape
    if is_fixed and kept.live and condition.source == kept.source and _is_softmax(low, kept):
        return low.source(kept)
    return pointwise("where", low, op)


def _is_softmax(low: Lowering, value: Value) -> bool:
    return low.log.entries[low.source(value).node].layer.function == "softmax"


def _clip(low: Lowering, op: Op) -> TensorId:
    bounds = op.optional(1), op.optional(2)
    if any(bound and bound.number() is None for bound in bounds):
        return pointwise("clip", low, op)
    least, most = (
        b.number() if b else op.get(n) for b, n in zip(bounds, ("min", "max"), strict=True)
    )
    if (least, most) == (0, 6):
        return low.add("ReLU6", {}, op[0])
    numbers = [number for number in (least, most) if number is not None]
    name = "clamp_max" if least is None else "clamp_min" if most is None else "clamp"
    args = dict(zip(("function", "number", "second_number"), (name, *numbers), strict=False))
    return low.add("pointwise", args, op[0], stem="clip") if numbers else low.source(op[0])


def _triangle(low: Lowering, op: Op) -> TensorId:
    sides, keep = op[0].shape[-2:], np.triu if op.get("upper", 1) else np.tril
    if sides[0] * sides[1] > limits.LISTED_ARRAY:
        raise NoRule
    kept = keep(np.ones(sides, bool), int(np.ravel(op.get("k", 0, 1))[0]))
    mask = low.fixed(Value("", sides, onnx.TensorProto.BOOL, values=kept))
    source = low.log.add("mul", {}, low.source(op[0]), mask, stem=keep.__name__)
    return low.log.masked(source, [-2, -1], known=True)


_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "max", "ReduceMin": "min"}
_STATISTICS: dict[str, dict[str, Any]] = {
    "ReduceL1": {"function": "vector_norm", "ord": 1},
    "ReduceL2": {"function": "vector_norm"},
    "ReduceLogSumExp": {"function": "logsumexp"},
}
_OTHER_REDUCTIONS = ("ReduceProd", "ReduceLogSum", "ReduceSumSquare", "ArgMax", "ArgMin")


def _reduce(low: Lowering, op: Op) -> TensorId:
    axes = [op.axis(0)] if op.type.startswith("Arg") else op.get("axes", None, 1)
    if not op[0].rank or (axes in (None, []) and op.get("noop_with_empty_axes")):
        return low.source(op[0])
    args = {"dim": None if axes == [] else axes, "keepdim": bool(op.get("keepdims", 1))}
    if op.type in _STATISTICS:
        return low.add("statistic", args | _STATISTICS[op.type], op[0], stem=op.type)
    return low.add(_REDUCTIONS.get(op.type) or fallbacks.reduction(op.type), args, op[0])


def _cumulative(low: Lowering, op: Op) -> TensorId:
    axis = range(op[0].rank)[op[1].known().item()]
    if op.get("reverse") or op.get("exclusive"):
        return low.anywhere_along(op, [axis], op[0].shape)
    return low.add("cumsum", {"dim": axis}, op[0])


def _top(low: Lowering, op: Op) -> list[TensorId]:
    shape, axis = list(op[0].shape), op.axis(-1)
    shape[axis] = int(np.ravel(op.get("k", None, 1))[0])
    if not shape[axis]:
        raise NoRule
    return [low.anywhere_along(op, [axis], shape)] * 2


def _linear(low: Lowering, x: TensorId, weight: Value, bias: Value | None, flip: bool) -> TensorId:
    """`flip` says that the weight has its inputs first."""
    size_out, size_in = weight.shape[:: -1 if flip else 1]
    mask = None
    if masks.kernel_zeros(weight) is not None:
        x = low.log.masked(x, [-1], known=True)
        mask = partial(masks.floats, weight._replace(values=weight.known().T) if flip else weight)
    args = {"in_features": size_in, "out_features": size_out, "bias": bias is not None}
    return low.weighted("Linear", args, x, (weight, bias), mask)


def _is_bias(value: Value | None, size: int) -> bool:
    if value is None or value.live or value.shape[-1:] != (size,) or value.size != size:
        return False
    return value.values is None or not masks.may_hide_by_size(value)


def _product(low: Lowering, left: Value, right: Value, sources: list[TensorId]) -> TensorId:
    if masks.may_hide_by_zeros(right):
        dims = range(-left.rank, 0) if right.rank > 2 else [-1]
        sources[0] = low.log.masked(sources[0], dims, right.values is not None)
    if masks.may_hide_by_zeros(left) or low.log.fills.get(sources[0]) == 0:
        dims = range(-right.rank, 0) if left.rank > 2 else [-min(right.rank, 2)]
        sources[1] = low.log.masked(sources[1], dims, left.values is not None)
    return low.log.add("matmul", {}, *sources)


def _matmul(low: Lowering, op: Op, right: Value) -> TensorId:
    left = op[0]
    if right.live or right.rank != 2:
        return _product(low, left, right, [low.source(left), low.source(right)])
    # A Linear is exported as a product and then a sum.
    result, bias = op.node.output[0], None
    if (after := low.only_reader(op, "Add")) and op.type == "MatMul":
        addend = low.values.get(next((name for name in after.input if name != result), ""))
        bias = addend if addend and addend.rank == 1 and _is_bias(addend, right.shape[1]) else None
    source = _linear(low, low.source(left), right, bias, flip=True)
    if after and bias:
        low.absorbed[after.output[0]] = source
    return source


def _gemm(low: Lowering, op: Op) -> TensorId:
    def turned(index: int, flag: str) -> TensorId:
        source = low.source(op[index])
        return low.log.add("permute", {"dims": (1, 0)}, source) if op.get(flag) else source

    if not op.get("alpha", 1) or op[1].rank != 2 or (op[0].rank != 2 and op.get("transA")):
        raise NoRule
    addend, flip = op.optional(2) if op.get("beta", 1) else None, not op.get("transB")
    if op[1].live:
        source = _product(low, op[0], op[1], [turned(0, "transA"), turned(1, "transB")])
    else:
        bias = addend if _is_bias(addend, op[1].shape[flip]) else None
        source = _linear(low, turned(0, "transA"), op[1], bias, flip)
        addend = None if bias else addend
    if addend is None:
        return source
    return _marked("add", low, low.log.add("add", {}, source, low.source(addend)), [addend])


def _einsum(low: Lowering, op: Op) -> TensorId:
    terms = contraction_terms(op.get("equation"), [value.shape for value in op.operands])
    if terms is None:
        raise NoRule
    sources = [low.source(value) for value in op.operands]
    for index, other in ((0, 1), (1, 0)):
        if masks.may_hide_by_zeros(op[other]):
            shared = [axis for axis, letter in enumerate(terms[index]) if letter in terms[other]]
            sources[index] = low.log.masked(sources[index], shared, op[other].values is not None)
    return contracted(low.log, sources, terms)


def _quantised(weight_at: int, zero_at: int, low: Lowering, op: Op) -> TensorId:
    """A product in integers. Its other operands are scales and zero points, and then a bias."""
    weight, zero, convolves = op[weight_at], op.optional(zero_at), "Conv" in op.type
    if zero and weight.values is not None:
        shift = zero.known().reshape(-1, *[1] * (weight.rank - 1)) if convolves else zero.known()
        weight = weight._replace(values=weight.values.astype(np.float32) - shift)
    source = convolution(low, op, weight, op.optional(8)) if convolves else _matmul(low, op, weight)
    return low.also_reading(
        op.type, source, [*op.inputs[1:weight_at], *op.inputs[weight_at + 1 : 8]]
    )


def _quantised_by_range(low: Lowering, op: Op) -> list[TensorId]:
    """The scale and the zero point come from the whole tensor."""
    scale = low.add(fallbacks.reduction("value_range"), {}, op[0])
    return [
        low.log.add(fallbacks.elementwise("quantize"), {}, low.source(op[0]), scale),
        scale,
        scale,
    ]


ARITHMETIC_RULES: dict[str, Rule] = {
    **{operator: partial(pointwise, name) for operator, name in POINTWISE.items()},
    **dict.fromkeys((*_REDUCTIONS, *_STATISTICS, *_OTHER_REDUCTIONS), _reduce),
    "IsNaN": _is_nan,
    "Where": _where,
    "Clip": _clip,
    "Trilu": _triangle,
    "CumSum": _cumulative,
    "TopK": _top,
    "MatMul": lambda low, op: _matmul(low, op, op[1]),
    "Gemm": _gemm,
    "DynamicQuantizeLinear": _quantised_by_range,
    "Einsum": _einsum,
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), partial(_quantised, 1, 3)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), partial(_quantised, 3, 5)),
}
