"""Rules for pointwise operations, reductions and products, and the masks among their operands."""

from __future__ import annotations

import zlib
from fractions import Fraction
from functools import partial
from math import isfinite
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from convcalc import layers
from convcalc.graph import TensorId
from convcalc.layers import captured
from convcalc.layers.declare import Function
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import contracted, contraction_terms
from convcalc.readers.torch.layer_rules import Rule
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.operators import ACTIVATIONS, REDUCTIONS, Named
from convcalc.readers.torch.tensors import mapped, tensors_in

_OPERATORS = ("add", "sub", "mul", "div")
_ADDING = ("add", "sub", "rsub")
_SELECTING = ("where", "masked_fill")
# The operations through which the analysis follows a mask: its name for each, and their operands.
_FOLLOWED = {
    **{name: (name, 2) for name in (*_OPERATORS, "rsub")},
    **{name: (name, 3) for name in _SELECTING},
    **{
        f"{kind}_{name}": (name, count)
        for kind in ("logical", "bitwise")
        for name, count in (("and", 2), ("or", 2), ("not", 1))
    },
}
_SCALING = ("mul", "addcmul", "lerp", "logical_and", "bitwise_and", "addcdiv", "div", "pow")


def pointwise(
    name: str, low: Lowering, call: Named, defaults: dict[str, Any], inplace: bool = False
) -> TensorId:
    tensors = list(tensors_in(vars(call)))
    flat = name == "hardtanh" and call.min_val == call.max_val  # the module refuses that
    if len(tensors) == 1 and not flat and (layer := ACTIVATIONS.get(layers.folded(name))):
        return low.add(layer, vars(call) | {"inplace": inplace}, *tensors)
    operands = [
        value
        for key, value in vars(call).items()
        if key not in ("alpha", "rounding_mode", "value") or value != defaults.get(key)
    ]
    numbers = operands[len(tensors) :]
    spelled = all(type(number) in (int, float) and isfinite(number) for number in numbers)
    followed = name in _FOLLOWED
    if name in _OPERATORS and len(operands) == len(tensors) == 2:
        source = low.add(name, {}, *tensors)
    elif name == "clamp" and len(tensors) == 1 and numbers.count(None) == 1:
        bound = Named(self=call.self, other=numbers[numbers[0] is None])
        return pointwise("clamp_max" if numbers[0] is None else "clamp_min", low, bound, {})
    elif spelled and not low.read_by and captured.FUNCTIONS.get(name) == len(operands):
        args = dict(zip(("function", "number", "second_number"), (name, *numbers), strict=False))
        source = low.add("pointwise", args, *tensors, stem=name)
    else:
        function = _function(name, operands)
        source, followed = _elementwise(name, low, call, function), function is not None
    masks = [tensor for tensor in tensors if _is_mask(name, low, tensor)]
    if name in _ADDING and abs(getattr(call, "alpha", 1)) >= 100:
        masks += filter(low.has_zeros, tensors)
    if name in _SELECTING:  # a high fill hides from a softmin
        followed &= not any(type(number) in (int, float) and number >= 100 for number in operands)
    dims = {dim for mask in masks for dim in varying(mask)}
    if name in _ADDING and masks:  # what raises some scores hides the others, which has no rule
        lowered = call.self if name == "rsub" else call.other if name == "sub" else None
        followed &= not any(low.raises(mask, -1 if mask is lowered else 1) for mask in masks)
    if name == "mul" and numbers == [0]:
        dims = set(range(len(low.log.shapes[source])))
    return low.log.masked(source, list(dims), followed and all(map(low.is_known, masks)))


def _function(name: str, operands: list[Any]) -> Function | None:
    known, count = _FOLLOWED.get(name, ("", 0))
    numbers = [None if isinstance(operand, Tensor) else operand for operand in operands]
    if len(operands) != count or not all(type(n) in (int, float, bool, NoneType) for n in numbers):
        return None
    if name.startswith("bitwise") and any(t.dtype != torch.bool for t in tensors_in(operands)):
        return None
    return Function(known, tuple(numbers))


def _elementwise(
    name: str, low: Lowering, call: Named, function: Function | None = None
) -> TensorId:
    """Its row has no arguments, so a checksum tells whether two recordings had the same numbers."""
    sources = map(low.source, tensors_in(vars(call)))
    entry, fit = low.log.draft(fallbacks.elementwise(name, function), {}, *sources)
    numbers = repr(mapped(lambda tensor: None, vars(call)))
    return low.log.keep(entry._replace(checksum=zlib.crc32(numbers.encode())), fit)


def _is_mask(name: str, low: Lowering, tensor: Tensor) -> bool:
    if name in _SELECTING:
        return low.hides(tensor) if tensor.dtype != torch.bool else not low.is_live(tensor)
    if name.endswith("_or"):
        return not low.is_live(tensor)
    return low.has_zeros(tensor) if name in _SCALING else name in _ADDING and low.hides(tensor)


def varying(mask: Tensor) -> list[int]:
    """The axes, counted from the end, along which it differs; for a single value, all of them."""
    return [dim for dim in range(-mask.dim(), 0) if mask.size(dim) > 1 or mask.numel() == 1]


def reduction(name: str, low: Lowering, call: Named) -> TensorId | None:
    if len(list(tensors_in(vars(call)))) > 1:
        return None
    if name in ("any", "all") and getattr(call, "dim", None) == []:  # others then take every axis
        return _elementwise(name, low, call)
    args: dict[str, Any] = vars(call) | {
        "dim": getattr(call, "dim", None) if call.self.dim() else None
    }
    function = "vector_norm" if name.endswith("norm") else name
    if name in REDUCTIONS:
        return low.add(REDUCTIONS[name], args, call.self)
    order, correction = args.get("ord", args.get("p")), args.get("correction")
    args["ord"] = 2 if order is None else order
    args["correction"] = int(args.get("unbiased", 1)) if correction is None else correction
    if function in captured.STATISTICS and isfinite(args["ord"]):
        return low.add("statistic", args | {"function": function}, call.self, stem=function)
    return low.add(fallbacks.reduction(name), args, call.self)


def _matmul(low: Lowering, call: Named) -> TensorId:
    left, right = tensors_in(vars(call))
    sources = [low.source(left), low.source(right)]
    if low.has_zeros(right):
        sources[0] = low.log.masked(
            sources[0], range(-left.dim(), 0) if right.dim() > 2 else [-1], low.is_known(right)
        )
    if low.has_zeros(left) or low.log.fills.get(sources[0]) == 0:
        inner = [-min(right.dim(), 2)]
        sources[1] = low.log.masked(
            sources[1], range(-right.dim(), 0) if left.dim() > 2 else inner, low.is_known(left)
        )
    return low.log.add("matmul", {}, *sources)


def _scaled(low: Lowering, source: TensorId, factor: float) -> TensorId:
    scale = {"function": "mul", "number": factor}
    return source if factor == 1 else low.log.add("pointwise", scale, source, stem="mul")


def _add_product(low: Lowering, call: Named) -> TensorId | None:
    bias, left, right = tensors_in(vars(call))
    if not call.alpha:
        return None
    source = _scaled(low, _matmul(low, Named(self=left, other=right)), call.alpha)
    if not call.beta:
        return source
    source = low.log.add("add", {}, source, _scaled(low, low.source(bias), call.beta))
    return low.log.masked(source, varying(bias), low.is_known(bias)) if low.hides(bias) else source


def _einsum(low: Lowering, call: Named) -> TensorId | None:
    terms = contraction_terms(call.self, [tensor.shape for tensor in call.tensors])
    if terms is None:
        return None
    operands = [low.source(tensor) for tensor in call.tensors]
    for index, other in ((0, 1), (1, 0)):
        if low.has_zeros(call.tensors[other]):
            shared = [axis for axis, letter in enumerate(terms[index]) if letter in terms[other]]
            operands[index] = low.log.masked(
                operands[index], shared, low.is_known(call.tensors[other])
            )
    return contracted(low.log, operands, terms)


def _triangle(name: str, low: Lowering, call: Named) -> TensorId:
    kept = getattr(torch.ones(call.self.shape[-2:], dtype=torch.bool), name)(call.diagonal)
    source = low.log.add("mul", {}, low.source(call.self), low.fixed_mask(kept), stem=name)
    return low.log.masked(source, [-2, -1], known=True)


def _loss(name: str, low: Lowering, call: Named) -> TensorId:
    source = _elementwise(name, low, call)
    return low.log.add(fallbacks.reduction(name), {}, source) if call.reduction else source


def _distances(low: Lowering, call: Named) -> TensorId:
    """Between each row of one operand and each row of the other."""
    left, right = map(low.source, tensors_in(vars(call)))
    right = low.log.add("transpose", {"dim0": -2, "dim1": -1}, right)
    return low.log.add(fallbacks.DISTANCES, {}, left, right)


def _by_experts(low: Lowering, call: Named) -> TensorId | None:
    """Each row meets one of several matrices. Which one follows the input, so this is a bound."""
    if (call.self.dim(), call.mat2.dim()) != (2, 3) or call.self.size(1) != call.mat2.size(1):
        return None
    shape, terms = (call.self.size(0), call.mat2.size(2)), Fraction(call.self.size(1))
    sources = map(low.source, tensors_in([call.self, call.mat2, call.offs, call.bias]))
    return low.log.opaque("grouped_mm", shape, *sources, macs_each=terms)


PRODUCT_RULES: dict[str, Rule] = {
    "_grouped_mm": _by_experts,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "einsum": _einsum,
    **dict.fromkeys(("_euclidean_dist", "_cdist_forward"), _distances),
    **{name: partial(_triangle, name) for name in ("tril", "triu")},
    **{f"{name}_loss": partial(_loss, f"{name}_loss") for name in ("mse", "smooth_l1", "huber")},
}
