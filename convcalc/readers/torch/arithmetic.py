"""Pointwise operations, reductions, products and attention, and the masks among their operands."""

from __future__ import annotations

import zlib
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from convcalc import layers
from convcalc.graph import TensorId
from convcalc.layers import activation, captured
from convcalc.readers.torch import recorded
from convcalc.readers.torch.ghosts import mapped, tensors_in
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.signatures import Named, Signature

# By torch's name of the operation, folded.
ACTIVATIONS = {
    layers.folded(layer.name): layer.name for layer in activation.TYPES if layer.pointwise
} | {"featuredropout": "Dropout"}
_OPERATORS = ("add", "sub", "mul", "div")
_ADDING = ("add", "sub", "rsub")
_UNTAGGED = ("masked_fill", "floor_divide", "rsub", "where")
_SELECTING = ("where", "masked_fill")
_SCALING = ("mul", "addcmul", "lerp", "logical_and", "bitwise_and", "addcdiv", "div", "pow")
_REDUCTIONS = {
    "mean": "mean",
    "sum": "sum",
    "amax": "max",
    "amin": "min",
    "max": "max",
    "min": "min",
}
REDUCING = frozenset(
    (*_REDUCTIONS, "var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm", "norm")
) | {"prod", "argmax", "argmin", "any", "all", "median", "nansum", "nanmean", "aminmax"}


def is_pointwise(sig: Signature) -> bool:
    """By torch's own tag, or by name. An operation made of others is judged by its parts."""
    if sig.name == "where" and len(sig.arguments) == 1:
        return False
    tagged = sig.pointwise and (not sig.composite or sig.name in captured.FUNCTIONS)
    return tagged or sig.name in _UNTAGGED or layers.folded(sig.name) in ACTIVATIONS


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
    if name in _OPERATORS and len(operands) == len(tensors) == 2:
        source = low.add(name, {}, *tensors)
    elif name == "clamp" and len(tensors) == 1 and numbers.count(None) == 1:
        bound = Named(self=call.self, other=numbers[numbers[0] is None])
        return pointwise("clamp_max" if numbers[0] is None else "clamp_min", low, bound, {})
    elif spelled and not low.escape and captured.FUNCTIONS.get(name) == len(operands):
        args = dict(zip(("function", "number", "second_number"), (name, *numbers), strict=False))
        source = low.add("pointwise", args, *tensors, stem=name)
    else:
        source = _elementwise(name, low, call)
    dims = {dim for tensor in tensors if _is_mask(name, low, tensor) for dim in varying(tensor)}
    if name == "mul" and numbers == [0]:
        dims = set(range(len(low.tape.shapes[source])))
    return low.tape.masked(source, list(dims))


def _elementwise(name: str, low: Lowering, call: Named) -> TensorId:
    """Its row has no arguments, so a checksum tells whether two recordings had the same numbers."""
    sources = map(low.source, tensors_in(vars(call)))
    entry, fit = low.tape.draft(recorded.elementwise(name), {}, *sources)
    numbers = repr(mapped(lambda tensor: None, vars(call)))
    return low.tape.keep(entry._replace(checksum=zlib.crc32(numbers.encode())), fit)


def _is_mask(name: str, low: Lowering, tensor: Tensor) -> bool:
    if name in _SELECTING:
        return tensor.dtype == torch.bool and not low.is_live(tensor)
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
    if name in _REDUCTIONS:
        return low.add(_REDUCTIONS[name], args, call.self)
    order, correction = args.get("ord", args.get("p")), args.get("correction")
    args["ord"] = 2 if order is None else order
    args["correction"] = int(args.get("unbiased", 1)) if correction is None else correction
    if function in captured.STATISTICS and isfinite(args["ord"]):
        return low.add("statistic", args | {"function": function}, call.self, stem=function)
    return low.add(recorded.reduction(name), args, call.self)
