"""The type and strides of a result whose shape a rule gave.

The meta device could tell, but loading its rules takes longer than a whole recording.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from convcalc.layers import folded
from convcalc.layers.declare import LayerType
from convcalc.shapes import Shape, per_sample
from convcalc.sources.capture import arithmetic, operations
from convcalc.sources.capture.ghosts import hollow, mapped
from convcalc.sources.capture.signatures import Call


def predicted(call: Call, sizes: Shape) -> Tensor:
    shape, name, first = per_sample(sizes), call.sig.name, call.tensors[0]
    dtype = getattr(call.named, "dtype", None)
    if name in operations.COPIES:
        order = call.kwargs.get("memory_format")
        if order in (None, torch.preserve_format):
            return _in_order(shape, dtype or first.dtype, first)
        return torch.empty(shape, dtype=dtype or first.dtype, device="meta", memory_format=order)
    pointwise = arithmetic.is_pointwise(call.sig)
    if pointwise or name in arithmetic.REDUCING or name == "cumsum":
        most = 1 if pointwise else 2
        args, kwargs = mapped(
            lambda t: torch.ones([min(size, most) for size in t.shape], dtype=t.dtype),
            (call.args, call.kwargs),
        )
        like = next((t for t in call.tensors if pointwise and t.shape == shape), None)
        like = None if name == "masked_fill" else like
        dtype = call.op(*args, **kwargs).dtype
        return hollow(shape, dtype) if like is None else _in_order(shape, dtype, like)
    if name in ("cat", "stack"):
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in call.tensors))
    if name == "stft":
        dtype = first.dtype.to_complex() if call.named.return_complex else first.dtype
        axes = first.dim() - 1, first.dim()  # torch computes it frame by frame
        return hollow(shape, dtype).transpose(*axes).contiguous().transpose(*axes)
    if name == "scaled_dot_product_attention" and first.dim() == 4 and first.stride(-1) == 1:
        return _in_order(shape, first.dtype, first)
    circular = getattr(call.named, "mode", None) == "circular"
    make = _laid_out("circularpad" if circular else name, name in operations.IMAGE_RULES, False)
    return make(shape, dtype or first.dtype, first)


def predicted_of_module(
    layer: LayerType, module: nn.Module, x: Tensor, shapes: Sequence[Shape], options: dict[str, Any]
) -> Any:
    """What a stock module returns. `shapes` are those of its output and its states."""
    shape, *states = map(per_sample, shapes)
    dtype = module.weight.dtype if isinstance(module, nn.Embedding) else x.dtype
    if not isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        image = layer.rank or isinstance(module, nn.Upsample | nn.GroupNorm | nn.PixelShuffle)
        pointwise = layer.summary.startswith("Pointwise")
        output = _laid_out(layer.name, bool(image), pointwise)(shape, dtype, x)
        indexed = getattr(module, "return_indices", False)
        return (output, hollow(shape, torch.long, output.stride())) if indexed else output
    # They compute with time outermost, and batch_first only transposes the result.
    swapped = module.batch_first and len(shape) == 3
    length, *batch, width = (shape[1], shape[0], shape[2]) if swapped else shape
    output = hollow((length, *batch, width), dtype).transpose(0, int(swapped))
    if isinstance(module, nn.RNNBase):
        last = tuple(hollow(state, dtype) for state in states)
        return output, last if last[1:] else last[0]
    heads = [] if options.get("average_attn_weights", True) else [module.num_heads]
    keys = length + (module.bias_k is not None) + module.add_zero_attn
    weights = hollow((*batch, *heads, length, keys), dtype)
    return output, weights if options.get("need_weights", True) else None


def _laid_out(name: str, image: bool, pointwise: bool) -> Callable[..., Tensor]:
    """How the operation or module of this name orders its result in memory."""
    name = folded(name)
    if pointwise or name.endswith(("glu", "avgpool1d")):
        return _in_order
    always = name.endswith(("avgpool3d", "convtranspose3d")) or name.startswith("circularpad")
    return _image if image and not always else _contiguous


def _contiguous(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    return hollow(shape, dtype)


def _in_order(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """With its axes in the same order in memory as those of `like`, as pointwise results are."""
    if like.is_contiguous() or len(shape) != like.dim() or 0 in like.stride():
        return hollow(shape, dtype)
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda a: (like.stride(a), like.size(a), -a)):
        strides[axis], step = step, step * shape[axis]
    return hollow(shape, dtype, strides)


def _image(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Channels last if `like` is, as the results of convolutions and pools are."""
    strides = like.stride()
    last = like.dim() in (4, 5) and strides[1] < strides[-1] <= strides[-2] <= strides[0]
    return _in_order(shape, dtype, like) if last else hollow(shape, dtype)
