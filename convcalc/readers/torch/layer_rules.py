"""Rules for the operations that are layers or views: convolutions, pools, norms, slices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import isnan, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convcalc.graph import TensorId
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import (
    SAME,
    View,
    as_pairs,
    repeated,
    rolled,
    sliced,
    stacked,
    tiled,
)
from convcalc.readers.torch.fourier_rules import inverse_transform
from convcalc.readers.torch.index_rules import INDEX_RULES, indexed
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.operators import COPIES, Named
from convcalc.readers.torch.tensors import tensors_in

# A rule gives None where it does not apply; torch's own parts of the operation are tried next.
Rule = Callable[[Lowering, Named], TensorId | None]


def as_layer(layer: str, low: Lowering, call: Named, **changed: Any) -> TensorId:
    return low.add(layer, vars(call) | changed, call.self)


def _convolution(transposed: bool, low: Lowering, call: Named) -> TensorId | None:
    x, weight, bias = call.self, call.weight, call.bias
    transposed, rank = getattr(call, "transposed", transposed), weight.dim() - 2
    if rank not in (1, 2, 3):
        return None
    channels = (weight.size(1) * call.groups, weight.size(0))[:: -1 if transposed else 1]
    args = vars(call) | {"kernel_size": weight.shape[2:], "bias": bias is not None}
    args |= {"in_channels": channels[0], "out_channels": channels[1], "transposed": transposed}
    layer = f"Conv{'Transpose' * transposed}{rank}d"
    masked, mask = _zeros_in(low, weight, range(-rank - 1, 0))
    source = low.weighted(layer, args, x, (weight, bias), masked, mask)
    if source is None and x.dim() == weight.dim():
        kernels = map(low.source, tensors_in((weight, bias)))
        entry, fit = low.log.draft("convolve", args, masked(low.source(x)), *kernels)
        return low.log.keep(entry._replace(mask=mask), fit)
    return source


def _zeros_in(
    low: Lowering, weight: Tensor, dims: Sequence[int]
) -> tuple[Callable[[TensorId], TensorId], Callable[[], Any] | None]:
    """What marks a layer's input if its weight is masked, and that mask."""
    if not low.has_zeros(weight):
        return lambda source: source, None
    mask = low.mask_of(low.tracker.value(weight), weight)
    return partial(low.log.masked, dims=dims, known=mask is not None), mask


def _linear(low: Lowering, call: Named) -> TensorId | None:
    x, weight, bias = call.self, call.weight, call.bias
    if weight.dim() != 2 or not low.is_live(x):
        return None
    args = {"in_features": weight.size(1), "out_features": weight.size(0), "bias": bias is not None}
    return low.weighted("Linear", args, x, (weight, bias), *_zeros_in(low, weight, [-1]))


def looked_up_in(
    low: Lowering, table: Tensor, ids: Tensor, options: dict[str, Any]
) -> TensorId | None:
    if low.is_live(table) or table.dim() != 2:
        return None
    count, width = table.shape
    args = options | {"num_embeddings": count, "embedding_dim": width}
    raw = low.source(ids) in low.log.raw
    if raw and (source := low.weighted("Embedding", args, ids, [table])):
        return source
    # A fixed or shared table, or one for computed ids, reads each id just as an Embedding does.
    low.count(low.tracker.value(table))
    return _looked_up(low, ids, width, "mul")


def _index(low: Lowering, call: Named) -> TensorId | None:
    """`table[ids]` is an embedding."""
    ids, *others = call.indices
    if low.is_live(call.self):
        return indexed(low, call)
    if others or ids is None or ids.dtype not in (torch.int32, torch.int64) or call.self.dim() != 2:
        return None
    return looked_up_in(low, call.self, ids, {})


def _one_hot(low: Lowering, call: Named) -> TensorId | None:
    return _looked_up(low, call.self, call.num_classes, "eq") if call.num_classes > 0 else None


def _looked_up(low: Lowering, ids: Tensor, width: int, function: str) -> TensorId:
    operands = low.add("unsqueeze", {"dim": -1}, ids), low.log.add("constant", {"shape": [width]})
    return low.log.add("pointwise", {"function": function}, *operands, stem="lookup")


def _overwritten(low: Lowering, call: Named) -> TensorId:
    """By copy_, fill_ or zero_."""
    target, new = call.self, getattr(call, "src", getattr(call, "value", 0))
    if not isinstance(new, Tensor):
        return low.log.add("constant", {"shape": target.shape, "value": _number(new)})
    source, extra = low.source(new), new.dim() - target.dim()
    if extra > 0:
        source = low.log.add("squeeze", {"dim": tuple(range(extra))}, source)
    same = low.log.shapes[source] == target.shape
    return source if same else low.log.add("expand", {"sizes": target.shape}, source)


def _number(scalar: complex) -> float | None:
    """A number as a spec would write it, if it can."""
    return None if isinstance(scalar, complex) or isnan(scalar) else scalar + 0


def _normalised(
    low: Lowering, call: Named, layer: str | None, args: dict[str, Any], affine: str = "affine"
) -> TensorId | None:
    """A norm; or if its weights are not its own, a bare one and then a scale and a shift."""
    x, weight, bias = call.self, call.weight, getattr(call, "bias", None)
    statistics = getattr(call, "running_mean", None), getattr(call, "running_var", None)
    if any(map(low.is_live, statistics)):
        return None
    args = (
        vars(call) | args | {affine: weight is not None, "bias": bias is not None or weight is None}
    )
    if layer and (source := low.weighted(layer, args, x, (weight, bias))):
        return source
    source = low.add(layer, args | {affine: False}, x) if layer else low.source(x)
    for operator, factor in (("mul", weight), ("add", bias)):
        if factor is not None:
            operand = low.source(factor)
            if affine == "affine" and x.dim() > 2:
                shape = (-1, *[1] * (x.dim() - 2))
                operand = low.log.add("reshape", {"shape": shape}, operand)
            source = low.log.add(operator, {}, source, operand)
    return source


def _running_norm(kind: str, flag: str, low: Lowering, call: Named) -> TensorId | None:
    """The layer takes statistics when the call does, whatever mode the rest is in."""
    x, measures, tracked = call.self, getattr(call, flag), call.running_mean is not None
    if x.dim() not in (2, 3, 4, 5):
        return None
    sized = next((t for t in (call.weight, call.running_mean) if t is not None), None)
    args = {
        "num_features": x.size(1) if sized is None else sized.numel(),
        "track_running_stats": tracked and measures == low.log.train,
    }
    frozen = low.log.train and not measures
    return _normalised(low, call, None if frozen else f"{kind}{max(x.dim() - 2, 1)}d", args)


def _group_norm(low: Lowering, call: Named) -> TensorId | None:
    channels = prod(call.self.shape[1:2] if call.weight is None else call.weight.shape)
    return _normalised(low, call, "GroupNorm", {"num_channels": channels})


def _layer_norm(layer: str, low: Lowering, call: Named) -> TensorId | None:
    return _normalised(low, call, layer, {}, "elementwise_affine")


def _prelu(low: Lowering, call: Named) -> TensorId | None:
    return low.weighted("PReLU", {"num_parameters": call.weight.numel()}, call.self, [call.weight])


def _pool(layer: str, low: Lowering, call: Named) -> TensorId:
    return as_layer(layer, low, call, stride=call.stride or None)


def _resize(mode: str, low: Lowering, call: Named) -> TensorId | None:
    if not hasattr(call, "scale_factors"):
        return None
    return as_layer(
        "Upsample", low, call, mode=mode, size=call.output_size, scale_factor=call.scale_factors
    )


def _pad(low: Lowering, call: Named) -> TensorId:
    source = as_layer("pad", low, call, value=call.value or None)
    if getattr(call, "mode", "constant") == "constant" and max(call.pad[:2], default=0) > 0:
        low.log.fills[source] = call.value or 0
    return source


def _softmax(low: Lowering, call: Named) -> TensorId:
    """Scores that were padded with a blocking value are masked by that."""
    source = low.source(call.self)
    hidden = [call.dim] if low.log.fills.get(source, 0) <= -100 else []
    return low.log.add("Softmax", vars(call), low.log.masked(source, hidden, known=False))


def _frames(low: Lowering, call: Named) -> tuple[TensorId, dict[str, Any]]:
    """The input of an stft or an istft, and its frames, less the zeros at their window's ends."""
    source, window, length = low.source(call.self), call.window, call.win_length or call.n_fft
    before, taps = (call.n_fft - length) // 2, range(length)
    if window is not None:
        low.count(low.tracker.value(window))
    if window is not None and low.has_zeros(window):
        nonzero = window.nonzero().flatten().tolist() if low.is_known(window) else []
        if nonzero and len(nonzero) == nonzero[-1] - nonzero[0] + 1:
            taps = range(nonzero[0], nonzero[-1] + 1)
        else:
            source = low.log.masked(source, [-1], known=False)
    zeros = before + taps.start, call.n_fft - before - taps.stop
    return source, vars(call) | {"hop_length": call.hop_length or call.n_fft // 4, "zeros": zeros}


def _stft(low: Lowering, call: Named) -> TensorId | None:
    if getattr(call, "center", False) or low.is_live(call.window) or call.self.is_complex():
        return None
    source, args = _frames(low, call)
    source = low.log.add(fallbacks.STFT, args | {"onesided": call.onesided is not False}, source)
    return source if call.return_complex else as_pairs(low.log, source)


def _istft(low: Lowering, call: Named) -> TensorId | None:
    if low.is_live(call.window) or not call.self.is_complex():
        return None
    source, args = _frames(low, call)
    return low.log.add(fallbacks.ISTFT, args, source)


def _quantised(low: Lowering, call: Named) -> TensorId | None:
    """Rounding, by a scale and a zero point that do not follow the input."""
    if low.is_live(call.scale) or low.is_live(call.zero_point):
        return None
    return low.also_reading(
        "",
        low.add(fallbacks.elementwise("fake_quantize"), {}, call.self),
        [call.scale, call.zero_point],
    )


def _running(name: str, low: Lowering, call: Named) -> TensorId | None:
    return low.add(fallbacks.running(name), vars(call), call.self) if call.self.dim() else None


def _cat(low: Lowering, call: Named) -> TensorId:
    tensors = [tensor for tensor in call.self if tensor.numel()]
    return low.add("cat", vars(call), *tensors) if len(tensors) > 1 else low.source(tensors[0])


def _stack(low: Lowering, call: Named) -> TensorId:
    return stacked(low.log, [low.source(tensor) for tensor in call.self], call.dim)


def _roll(low: Lowering, call: Named) -> TensorId | None:
    if len(call.dims) != len(call.shifts):
        return None
    return rolled(low.log, low.source(call.self), zip(call.dims, call.shifts, strict=True))


def _repeat_interleave(low: Lowering, call: Named) -> TensorId | None:
    if not isinstance(getattr(call, "repeats", None), int) or call.dim is None or call.repeats < 1:
        return None
    return repeated(low.log, low.source(call.self), call.dim, call.repeats)


def _repeat(low: Lowering, call: Named) -> TensorId | None:
    if len(call.repeats) < call.self.dim() or min(call.repeats, default=1) < 1:
        return None
    return tiled(low.log, low.source(call.self), call.repeats)


_RESIZES = {
    "nearest": ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    "nearest-exact": tuple(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    "linear": ("upsample_linear1d",),
    "bilinear": ("upsample_bilinear2d",),
    "bicubic": ("upsample_bicubic2d",),
    "trilinear": ("upsample_trilinear3d",),
}
_PLAIN = {
    "log_softmax": "LogSoftmax",
    "glu": "GLU",
    "cumsum": "cumsum",
    "pixel_shuffle": "PixelShuffle",
    "pixel_unshuffle": "PixelUnshuffle",
    "channel_shuffle": "ChannelShuffle",
    "im2col": "Unfold",
    "col2im": "Fold",
    **{f"adaptive_avg_pool{rank}d": f"AdaptiveAvgPool{rank}d" for rank in (1, 2, 3)},
    **{f"adaptive_max_pool{rank}d": f"AdaptiveMaxPool{rank}d" for rank in (1, 2, 3)},
}
_POOLS = {"max_pool{}d": "MaxPool", "max_pool{}d_with_indices": "MaxPool", "avg_pool{}d": "AvgPool"}

LAYER_RULES: dict[str, Rule] = {
    **{name: partial(as_layer, layer) for name, layer in _PLAIN.items()},
    **{name: partial(_resize, mode) for mode, names in _RESIZES.items() for name in names},
    **{
        name.format(rank): partial(_pool, f"{layer}{rank}d")
        for name, layer in _POOLS.items()
        for rank in (1, 2, 3)
    },
    **{f"conv{rank}d": partial(_convolution, False) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": partial(_convolution, True) for rank in (1, 2, 3)},
    **dict.fromkeys(("convolution", "_convolution"), partial(_convolution, False)),
    "batch_norm": partial(_running_norm, "BatchNorm", "training"),
    "group_norm": _group_norm,
    "prelu": _prelu,
    "softmax": _softmax,
    "pad": _pad,
    "constant_pad_nd": _pad,
    "cat": _cat,
    **dict.fromkeys(COPIES, lambda low, call: low.source(call.self)),
    **dict.fromkeys(("copy", "fill", "zero"), _overwritten),
    "index": _index,
    "one_hot": _one_hot,
    "linear": _linear,
    "embedding": lambda low, call: looked_up_in(low, call.self, call.indices, {}),
    "instance_norm": partial(_running_norm, "InstanceNorm", "use_input_stats"),
    "layer_norm": partial(_layer_norm, "LayerNorm"),
    "rms_norm": partial(_layer_norm, "RMSNorm"),
    "_fft_c2r": inverse_transform,
    "stft": _stft,
    "istft": _istft,
    **{name: partial(_running, name) for name in ("cumprod", "cummax", "cummin", "logcumsumexp")},
    **INDEX_RULES,
    "stack": _stack,
    **dict.fromkeys(
        ("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"), _quantised
    ),
    "roll": _roll,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
}


# Functions of torch.nn.functional that are one layer, though their operators would not show it.
DROPOUTS = {
    "dropout": "Dropout",
    "alpha_dropout": "AlphaDropout",
    "feature_alpha_dropout": "FeatureAlphaDropout",
    **{f"dropout{rank}d": f"Dropout{rank}d" for rank in (1, 2, 3)},
}
# Their arguments have the names of the layer's.
_LAYERS = {
    **DROPOUTS,
    "local_response_norm": "LocalResponseNorm",
    "softmin": "Softmin",
    "softsign": "Softsign",
    "tanhshrink": "Tanhshrink",
    **{f"lp_pool{rank}d": f"LPPool{rank}d" for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": f"AdaptiveAvgPool{rank}d" for rank in (2, 3)},
}


def _interpolate(low: Lowering, call: Named) -> TensorId | None:
    sized_by_tensors = any(True for _ in tensors_in([call.size, call.scale_factor]))
    if sized_by_tensors or (
        call.antialias and (call.align_corners or call.mode not in ("bilinear", "bicubic"))
    ):
        return None
    return low.add(fallbacks.ANTIALIASED if call.antialias else "Upsample", vars(call), call.self)


def _unpool(rank: int, low: Lowering, call: Named) -> TensorId | None:
    """Only with the indices of a pool that has the same windows."""
    indices = low.tracker.value(call.indices)
    if indices not in low.pools or indices.version:
        return None
    pool = low.log.entries[low.pools[indices].node]
    if pool.layer.name != f"MaxPool{rank}d" or call.indices.shape != call.self.shape:
        return None
    mine = pool.layer.checked(vars(call), rank)
    windows = [
        (args.kernel_size, args.stride or args.kernel_size, args.padding, args.dilation)
        for args in (mine, pool.layer.checked(pool.args, rank))
    ]
    if windows[0] != windows[1]:
        return None
    kernel, stride, padding, _ = windows[0]
    each = zip(call.self.shape[-rank:], kernel, stride, padding, strict=True)
    size = (call.output_size or [(n - 1) * s + k - 2 * p for n, k, s, p in each])[-rank:]
    args = {"size": size, "kernel": kernel, "stride": stride, "padding": padding}
    return low.log.add(fallbacks.UNPOOLED, args, low.source(call.self), low.pools[indices])


def _embedding(low: Lowering, call: Named) -> TensorId | None:
    return looked_up_in(low, call.weight, call.self, vars(call))


FUNCTION_RULES: dict[str, Rule] = {
    **{name: partial(as_layer, layer) for name, layer in _LAYERS.items()},
    **{f"max_unpool{rank}d": partial(_unpool, rank) for rank in (1, 2, 3)},
    "interpolate": _interpolate,
    "embedding": _embedding,
}
WHOLE_FUNCTIONS: frozenset[Callable[..., Any]] = frozenset(
    (F.multi_head_attention_forward, *(getattr(F, name) for name in FUNCTION_RULES))
)


def _slice(call: Named) -> list[View]:
    stop = None if call.end is None or call.end >= 2**62 else call.end
    whole = not call.start and stop is None and call.step == 1
    return [SAME if whole else sliced(call.dim, call.start, stop, call.step)]


def _pieces(dim: int, sizes: Sequence[int]) -> list[View]:
    return [sliced(dim, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _split(call: Named) -> list[View]:
    if isinstance(call.split_size, list):
        return _pieces(call.dim, call.split_size)
    whole, rest = divmod(call.self.size(call.dim), max(call.split_size, 1))
    return _pieces(call.dim, [call.split_size] * whole + [rest] * bool(rest))


def _one(layer: str, **renamed: str) -> Callable[[Named], list[View]]:
    def rule(call: Named) -> list[View]:
        args = {name: value for name, value in vars(call).items() if name != "self"}
        return [View(layer, args | {name: args[torch] for name, torch in renamed.items()})]

    return rule


# Each gives one view for each result. Others are either made of these, or unknown.
VIEWS: dict[str, Callable[[Named], list[View]]] = {
    **dict.fromkeys(("alias", "detach", "lift_fresh"), lambda call: [SAME]),
    "view.default": _one("reshape", shape="size"),
    "_unsafe_view": _one("reshape", shape="size"),
    "reshape": _one("reshape"),
    "flatten": _one("Flatten"),
    "unflatten": _one("Unflatten", unflattened_size="sizes"),
    "squeeze": _one("squeeze"),
    "unsqueeze": _one("unsqueeze"),
    "transpose": _one("transpose"),
    "permute": _one("permute"),
    "t": lambda call: [View("transpose", {"dim0": 0, "dim1": -1})],
    "expand": _one("expand", sizes="size"),
    "select": _one("select"),
    "slice": _slice,
    "unfold": _one("frames", dim="dimension"),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "split_with_sizes": lambda call: _pieces(call.dim, call.split_sizes),
    "unbind": lambda call: [
        View("select", {"dim": call.dim, "index": index})
        for index in range(call.self.size(call.dim))
    ],
}
