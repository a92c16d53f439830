"""Rules for convolutions, pools and padding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

from convcalc.graph import TensorId
from convcalc.indexing.maps import Window
from convcalc.layers.conv import spans, tf_same
from convcalc.layers.declare import Args
from convcalc.readers.onnx import masks
from convcalc.readers.onnx.lowering import Lowering, Rule
from convcalc.readers.onnx.values import NoRule, Op, Value
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import indices_of

Pads = list[tuple[int, int]]  # before and after, for each axis
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _pairs(amounts: Sequence[int]) -> Pads:
    """ONNX lists all that goes before, and then all that goes after."""
    half = len(amounts) // 2
    return list(zip(amounts[:half], amounts[half:], strict=True))


def _from_last_axis(pads: Pads) -> list[int]:
    return [amount for pair in reversed(pads) for amount in pair]


def _halved(total: int, upper: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if upper else (total - total // 2, total // 2)


class _Sliding:
    """The settings that convolutions and pools share."""

    def __init__(self, op: Op, kernel: Sequence[int]) -> None:
        self.rank = rank = len(kernel)
        if rank not in (1, 2, 3):
            raise NoRule
        self.sizes, self.kernel = op[0].shape[-rank:], kernel
        self.stride = op.get("strides", [1] * rank)
        self.dilation = op.get("dilations", [1] * rank)
        self.spans = spans(Args(**self.args()))
        self.auto_pad = op.get("auto_pad", "NOTSET")
        self.pads = _pairs(op.get("pads", [0] * 2 * rank))
        if self.auto_pad.startswith("SAME"):
            pads = map(tf_same, self.sizes, self.spans, self.stride)
            self.pads = [(a, b) if self.auto_pad == "SAME_UPPER" else (b, a) for a, b in pads]

    def args(self) -> dict[str, Any]:
        return {"kernel_size": self.kernel, "stride": self.stride, "dilation": self.dilation}

    def is_same_with_gaps(self) -> bool:
        gaps = any(span < stride for span, stride in zip(self.spans, self.stride, strict=True))
        return gaps and self.auto_pad.startswith("SAME")

    def even_padding(self) -> list[int] | None:
        return [a for a, _ in self.pads] if all(a == b for a, b in self.pads) else None


def _convolved(
    low: Lowering, x: TensorId, weight: Value, bias: Value | None, args: dict[str, Any]
) -> TensorId:
    rank, transposed = weight.rank - 2, args["transposed"]
    if weight.live or (bias and bias.live):
        return low.log.add("convolve", args, x, *(low.source(v) for v in (weight, bias) if v))
    channels = (weight.shape[1] * args["groups"], weight.shape[0])[:: -1 if transposed else 1]
    args |= {"in_channels": channels[0], "out_channels": channels[1], "bias": bias is not None}
    mask = None
    if (zeros := masks.kernel_zeros(weight)) is not None:
        # Scattered zeros may as well come from pruning, so they give a bound.
        mask = partial(masks.floats, weight) if masks.has_empty_tap(zeros) else None
        axes = [axis for axis in range(1, weight.rank) if axis == 1 or weight.shape[axis] > 1]
        x = low.log.masked(x, axes, known=mask is not None)
    return low.weighted(f"Conv{'Transpose' * transposed}{rank}d", args, x, (weight, bias), mask)


def convolution(low: Lowering, op: Op, weight: Value, bias: Value | None) -> TensorId:
    slide, x = _Sliding(op, weight.shape[2:]), low.source(op[0])
    padding: Any = slide.even_padding()
    if slide.auto_pad == "SAME_UPPER" and not weight.live and not (bias and bias.live):
        padding = "tf_same" if max(slide.stride) > 1 else "same"
    elif padding is None:
        padding, x = 0, low.log.add("pad", {"pad": _from_last_axis(slide.pads)}, x)
    args = {"padding": padding, "groups": op.get("group", 1), "transposed": False}
    return _convolved(low, x, weight, bias, slide.args() | args)


def _transposed(low: Lowering, op: Op) -> TensorId:
    slide = _Sliding(op, op[1].shape[2:])
    extras, wanted = op.get("output_padding", [0] * slide.rank), op.get("output_shape")
    if wanted is None and slide.auto_pad.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(slide.sizes, slide.stride, strict=True)]
    if slide.is_same_with_gaps():
        low.disputed.append(op.node)
    crops = []
    for axis, (size, stride) in enumerate(zip(slide.sizes, slide.stride, strict=True)):
        before, after = slide.pads[axis]
        if wanted:
            total = (size - 1) * stride + slide.spans[axis] + extras[axis]
            total -= wanted[axis - slide.rank]
            before, after = _halved(total, slide.auto_pad == "SAME_UPPER")
            if total < 0:  # a longer output only goes on at its end
                before, after = 0, total
        crops.append((before, after - extras[axis]))
    args = slide.args() | {"groups": op.get("group", 1), "transposed": True}
    most = map(max, slide.stride, slide.dilation)
    if as_in_torch := all(0 <= a - b < top for (a, b), top in zip(crops, most, strict=True)):
        args |= {"padding": [a for a, _ in crops], "output_padding": [a - b for a, b in crops]}
    source = _convolved(low, low.source(op[0]), op[1], op.optional(2), args)
    if as_in_torch:
        return source
    return low.log.add("pad", {"pad": [-n for n in _from_last_axis(crops)]}, source, stem="crop")


def _pool(family: str, low: Lowering, op: Op) -> list[TensorId]:
    slide, x = _Sliding(op, op.get("kernel_shape", ())), low.source(op[0])
    ceil = bool(op.get("ceil_mode")) and slide.auto_pad == "NOTSET"
    if (
        slide.is_same_with_gaps()
        or (slide.auto_pad.startswith("SAME") and max(slide.dilation) > 1)
        or (slide.auto_pad == "VALID" and op.get("ceil_mode"))
    ):
        low.disputed.append(op.node)
    args = slide.args() | {"norm_type": op.get("p", 2), "ceil_mode": ceil}
    padding = slide.even_padding()
    # Torch's pools pad evenly and by little, and in 3-D some want the whole kernel inside.
    if (
        padding
        and family != "LPPool"
        and all(
            2 * pad <= kernel and (kernel <= size or slide.rank < 3)
            for pad, kernel, size in zip(padding, slide.kernel, slide.sizes, strict=True)
        )
    ):
        args["padding"] = padding
        args["count_include_pad"] = bool(op.get("count_include_pad")) or not any(padding)
    else:
        settings = slide.sizes, slide.kernel, slide.stride, slide.dilation, slide.pads
        pads = [
            _to_last_window(Window(size, kernel, stride, dilation, left, right, ceil))
            for size, kernel, stride, dilation, (left, right) in zip(*settings, strict=True)
        ]
        args["ceil_mode"] = False
        if any(amounts := _from_last_axis(pads)):
            x = low.log.add(
                "pad", {"pad": amounts, "value": -inf if family == "MaxPool" else None}, x
            )
    layer: Any = f"{family}{slide.rank}d"
    if family != "MaxPool" and max(slide.dilation) > 1:
        layer = fallbacks.like(op.type, f"MaxPool{slide.rank}d")
    pooled = low.log.add(layer, args, x)
    indices_are_read = any(name in low.readers for name in op.node.output[1:])
    return [pooled, indices_of(low.log, pooled) if indices_are_read else pooled]


def _to_last_window(window: Window) -> tuple[int, int]:
    """The padding with which rounding down gives the same windows."""
    if not window.ceil:
        return window.left, window.right
    return window.left, max(window.taps(window.size_out - 1).stop - window.size_in, 0)


def _global_pool(kind: str, low: Lowering, op: Op) -> TensorId:
    if op[0].rank not in (3, 4, 5):
        raise NoRule
    return low.add(f"Adaptive{kind}Pool{op[0].rank - 2}d", {"output_size": 1}, op[0])


def _pad(low: Lowering, op: Op) -> TensorId:
    x, mode = op[0], _PAD_MODES[op.get("mode", "constant")]
    pads: Pads = [(0, 0)] * x.rank
    for axis, pair in zip(
        op.get("axes", range(x.rank), 3), _pairs(op.get("pads", None, 1)), strict=True
    ):
        pads[axis] = pair
    padded = [axis for axis, pair in enumerate(pads) if any(pair)]
    if not padded:
        return low.source(x)
    if any(size + min(a, 0) + min(b, 0) < 1 for size, (a, b) in zip(x.shape, pads, strict=True)):
        raise NoRule
    if mode == "constant":
        fill = op.optional(2)
        value = fill.number() if fill else op.get("value")
        args = {"pad": _from_last_axis(pads[padded[0] :]), "value": value or None}
        source = low.add("pad", args, x)
        if max(pads[-1]) > 0:
            low.log.fills[source] = value or 0
        return low.also_reading(op.type, source, [fill])
    room = {"reflect": -1, "circular": 0}.get(mode, inf)
    if any(max(pads[axis]) > x.shape[axis] + room or min(pads[axis]) < 0 for axis in padded):
        shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
        return low.anywhere_along(op, padded, shape)
    if padded[0] >= 2 and x.rank <= 5:
        return low.add("pad", {"pad": _from_last_axis(pads[2:]), "mode": mode}, x)
    return low.add(fallbacks.BORDERED, {"pad": _from_last_axis(pads), "mode": mode}, x)


WINDOW_RULES: dict[str, Rule] = {
    "Conv": lambda low, op: convolution(low, op, op[1], op.optional(2)),
    "ConvTranspose": _transposed,
    "MaxPool": partial(_pool, "MaxPool"),
    "AveragePool": partial(_pool, "AvgPool"),
    "LpPool": partial(_pool, "LPPool"),
    "GlobalAveragePool": partial(_global_pool, "Avg"),
    "GlobalMaxPool": partial(_global_pool, "Max"),
    "Pad": _pad,
}
