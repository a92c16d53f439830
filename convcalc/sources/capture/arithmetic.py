"""Pointwise operations, reductions, products and attention, and the masks among their operands."""

from __future__ import annotations

from math import isfinite
from types import SimpleNamespace as Call
from typing import Any

import torch
from torch import Tensor

from convcalc import layers
from convcalc.graph import Source
from convcalc.layers import activation, captured
from convcalc.sources.capture.ghosts import tensors_in
from convcalc.sources.capture.lowering import Lowering, has_values
from convcalc.sources.capture.operations import Rule

# By torch's name of the operation, folded. Only these are pointwise without torch's tag.
ACTIVATIONS = {
    layers.folded(layer.name): layer.name
    for layer in activation.TYPES
    if layer.summary == "Pointwise." and layer.name != "Identity"
} | {"featuredropout": "Dropout"}
_OPERATORS = ("add", "sub", "mul", "div")
_SELECTING = ("where", "masked_fill")
_SCALING = ("mul", "addcmul", "lerp", "logical_and", "bitwise_and", "pow")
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


def pointwise(name: str, low: Lowering, call: Call, defaults: dict[str, Any]) -> Source:
    tensors = list(tensors_in(vars(call)))
    if len(tensors) == 1 and (layer := ACTIVATIONS.get(layers.folded(name))):
        return low.add(layer, vars(call), *tensors)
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
        bound = Call(self=call.self, other=numbers[numbers[0] is None])
        return pointwise("clamp_max" if numbers[0] is None else "clamp_min", low, bound, {})
    elif spelled and captured.FUNCTIONS.get(name) == len(operands):
        source = low.add("pointwise", {"function": name, "numbers": numbers}, *tensors, stem=name)
    else:
        source = low.add(captured.elementwise(name), {}, *tensors)
    dims = {dim for tensor in tensors if _is_mask(name, low, tensor) for dim in _varying(tensor)}
    if name == "mul" and numbers == [0]:
        dims = set(range(len(low.tape.shapes[source])))
    return low.tape.masked(source, list(dims))


def _is_mask(name: str, low: Lowering, tensor: Tensor) -> bool:
    if name in _SELECTING:
        return tensor.dtype == torch.bool and not low.is_live(tensor)
    if name in _SCALING:
        # In train mode, a mask that is one value a sample is dropout, drawn anew each time.
        per_sample = low.tape.train and tensor.dim() > 1 and tensor.numel() == len(tensor)
        return not per_sample and low.zeros(tensor) is not None
    return name == "add" and low.hides(tensor)


def _varying(mask: Tensor) -> list[int]:
    """The axes, counted from the end, along which it differs; for a single value, all of them."""
    return [dim for dim in range(-mask.dim(), 0) if mask.size(dim) > 1 or mask.numel() == 1]


def reduction(name: str, low: Lowering, call: Call) -> Source | None:
    if len(list(tensors_in(vars(call)))) > 1:
        return None
    args = vars(call) | {"dim": getattr(call, "dim", None) if call.self.dim() else None}
    function = "vector_norm" if name.endswith("norm") else name
    if name in _REDUCTIONS:
        return low.add(_REDUCTIONS[name], args, call.self)
    order, correction = args.get("ord", args.get("p")), args.get("correction")
    args["ord"] = 2 if order is None else order
    args["correction"] = int(args.get("unbiased", 1)) if correction is None else correction
    if function in captured.STATISTICS and isfinite(args["ord"]):
        return low.add("statistic", args | {"function": function}, call.self, stem=function)
    return low.add(captured.reduction(name), args, call.self)


def _matmul(low: Lowering, call: Call) -> Source:
    left, right = tensors_in(vars(call))
    sources = [low.source(left), low.source(right)]
    if low.zeros(right) is not None:
        sources[0] = low.tape.masked(sources[0], [-1])
    if low.zeros(left) is not None:
        sources[1] = low.tape.masked(sources[1], [-min(right.dim(), 2)])
    return low.tape.add("matmul", {}, *sources)


def _add_product(low: Lowering, call: Call) -> Source | None:
    bias, left, right = tensors_in(vars(call))
    if (call.alpha, call.beta) != (1, 1):
        return None
    source = low.tape.add("add", {}, _matmul(low, Call(self=left, other=right)), low.source(bias))
    return low.tape.masked(source, _varying(bias)) if low.hides(bias) else source


def mask_kind(low: Lowering, mask: Tensor | None, true_hides: bool) -> str:
    """What an attention mask hides: nothing, the future, something else, or unknown entries."""
    if mask is None:
        return "nothing"
    if low.is_live(mask):
        return "unknown"
    low.count(low.memory.value(mask))
    if mask.is_floating_point() and not low.hides(mask):
        return "nothing"
    if not has_values(mask):
        return "other"
    hidden = mask <= -1e9 if mask.is_floating_point() else mask == true_hides
    if not mask.is_floating_point() and not hidden.any():
        return "nothing"
    square = mask.dim() > 1 and mask.size(-1) == mask.size(-2) > 1
    return "future" if square and (hidden == torch.ones_like(hidden).triu(1)).all() else "other"


def _attention(low: Lowering, call: Call) -> Source | None:
    hides = mask_kind(low, call.attn_mask, true_hides=False)
    sources = [low.source(tensor) for tensor in (call.self, call.key, call.value)]
    if hides == "unknown":
        return None
    if call.enable_gqa and (copies := call.self.size(-3) // call.key.size(-3)) > 1:
        sources[1:] = [low.tape.add("cat", {"dim": -3}, *[s] * copies) for s in sources[1:]]
    causal = call.is_causal or hides == "future"
    square = call.self.shape[-2:-1] == call.key.shape[-2:-1]
    args = {"is_causal": causal and square, "scale": call.scale}
    source = low.tape.add("sdpa", args, *sources, stem="attention")
    return low.tape.masked(source, [-2]) if hides == "other" or (causal and not square) else source


RULES: dict[str, Rule] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "scaled_dot_product_attention": _attention,
}
