"""Resize, which is an Upsample where torch has its way of placing samples."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from math import floor, lcm
from typing import Any

import numpy as np

from convcalc.graph import TensorId
from convcalc.indexing.maps import Border
from convcalc.indexing.resampling import Resample, ratio_of
from convcalc.indexing.steps import Along, Step
from convcalc.layers import kinds
from convcalc.layers.declare import Args, Call, Fit, Param
from convcalc.readers.onnx.lowering import Lowering, Rule
from convcalc.readers.onnx.values import NoRule, Op, shortest
from convcalc.readers.ops import fallbacks

_HALF = Fraction(1, 2)
_PLACINGS = (
    *("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn"),
    *("asymmetric", "align_corners"),
)
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
_IN_TORCH = {
    "linear": {3: "linear", 4: "bilinear", 5: "trilinear"},
    "cubic": {4: "bicubic"},
}


class _Placed(Resample):
    """A resize whose output t samples the input at `step`·t + `first`."""

    def __init__(
        self, size_in: int, size_out: int, kernel: str, step: Fraction, first: Fraction
    ) -> None:
        super().__init__(size_in, size_out, kernel, ratio=step)
        self.unit = lcm(step.denominator, first.denominator)
        self.slope, self.offset = int(step * self.unit), int(first * self.unit)
        self.identity &= first == 0
        self.key += (first,)


def _samples(placing: str, size: int, size_out: int, step: Fraction) -> tuple[Fraction, Fraction]:
    """How far apart the outputs sample the input, and where the first does."""
    if placing == "align_corners":
        return Fraction(size - 1, max(size_out - 1, 1)) or step / size_out, Fraction(0)
    if placing == "asymmetric" or (placing == "pytorch_half_pixel" and size_out == 1):
        return step, Fraction(0)
    if placing == "half_pixel_symmetric":
        return step, (step - 1 + size - size_out * step) / 2
    return step, step / 2 if placing == "tf_half_pixel_for_nn" else (step - 1) / 2


def _rounded_down(rounding: str, step: Fraction, first: Fraction) -> Fraction:
    """The first sample, moved so that rounding down picks what `rounding` does."""
    least = Fraction(1, lcm(2, step.denominator, first.denominator))
    shifts = (Fraction(0), 1 - least, _HALF - least, _HALF)
    return first + shifts[_ROUNDINGS.index(rounding)]


def _resized(call: Call, args: Args) -> Fit:
    steps: list[Step] = []
    shape = list(call.shape)
    for index, axis in enumerate(args.dims):
        size, size_out = call.size(axis), args.size[index]
        step = ratio_of(args.scale[index]) if args.scale else Fraction(size, size_out)
        step, first = _samples(args.placing, size, size_out, step)
        if args.mode == "nearest":
            first = _rounded_down(args.rounding, step, first)
            before, after = (
                max(-floor(first), 0),
                max(floor(first + step * (size_out - 1)) + 1 - size, 0),
            )
            if before or after:  # a sample past an end takes the entry at that end
                steps.append(Along(axis, Border(size, before, after, "replicate")))
                size, first = size + before + after, first + before
        placed = _Placed(size, size_out, args.mode, step, first)
        placed.repeats = args.placing not in ("align_corners", "half_pixel_symmetric")
        steps.append(Along(axis, placed))
        shape[axis] = size_out
    return Fit(tuple(shape), (steps,))


_RESIZE = fallbacks.recorded(
    "Resize",
    _resized,
    Param("dims", kinds.INTEGERS),
    Param("size", kinds.INTEGERS),
    Param("scale", kinds.optional(kinds.Kind("numbers", lambda value: True)), None),
    Param("mode", kinds.choice("nearest", "linear", "cubic"), "nearest"),
    Param("placing", kinds.choice(*_PLACINGS)),
    Param("rounding", kinds.choice(*_ROUNDINGS), "floor"),
)


def _target(op: Op) -> tuple[list[int], list[float] | None]:
    """The output's shape, and each axis's scale unless the sizes alone say it."""
    x, shape = op[0], list(op[0].shape)
    axes, sizes = op.get("axes", range(x.rank)), op.get("sizes", None, 3)
    policy = op.get("keep_aspect_ratio_policy", "stretch")
    if sizes and policy == "stretch":
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
        return shape, None
    if sizes:
        ratios = [size / shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        given = [min(ratios) if policy == "not_larger" else max(ratios)] * len(ratios)
    else:
        given = list(map(shortest, op.get("scales", None, 1 if op.opset < 11 else 2)))
    scales = [1.0] * x.rank
    for axis, scale in zip(axes, given, strict=True):
        scales[axis] = scale
        if scale.is_integer():
            shape[axis] *= int(scale)
        else:  # in float32, as the runtime has it
            shape[axis] = int(np.float32(scale) * np.float32(shape[axis]) + 0.5 * bool(sizes))
    return shape, scales


def _torch_mode(mode: str, placing: str, rounding: str, shape: Sequence[int]) -> str | None:
    centred = placing == "half_pixel" or (placing == "pytorch_half_pixel" and 1 not in shape[2:])
    if mode != "nearest":
        return _IN_TORCH[mode].get(len(shape)) if centred or placing == "align_corners" else None
    if (placing, rounding) == ("asymmetric", "floor"):
        return "nearest"
    exact = centred and rounding == "round_prefer_ceil"
    return (
        "nearest-exact"
        if exact or (placing, rounding) == ("tf_half_pixel_for_nn", "floor")
        else None
    )


def _resize(low: Lowering, op: Op) -> TensorId:
    x, mode, old = op[0], op.get("mode", "nearest"), op.opset < 11
    placing = op.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    rounding = op.get("nearest_mode", "floor" if old else "round_prefer_floor")
    if placing not in _PLACINGS:
        raise NoRule
    shape, scales = _target(op)
    axes = [a for a in range(x.rank) if shape[a] != x.shape[a] or (scales and scales[a] != 1)]
    if not axes:
        return low.source(x)
    shrinks = any(shape[axis] < x.shape[axis] for axis in axes)
    smoothed = shrinks and mode != "nearest" and op.get("antialias")
    sized_alike = not scales or shape == [
        floor(n * s) for n, s in zip(x.shape, scales, strict=True)
    ]
    whole = not scales or all(
        n * ratio_of(s) == size for n, s, size in zip(shape, scales, x.shape, strict=True)
    )
    in_torch = _torch_mode(mode, placing, rounding, shape)
    if old and shrinks and mode == "nearest":  # old opsets leave the rounding to the runtime
        return low.anywhere_along(op, axes, shape)
    if placing == "align_corners" and not whole:  # runtimes disagree on where the corner is
        return low.anywhere_along(op, axes, shape)
    if in_torch and axes[0] >= 2 and x.rank <= 5 and sized_alike:
        args: dict[str, Any] = {"scale_factor": scales[2:]} if scales else {"size": shape[2:]}
        args |= {"mode": in_torch, "align_corners": placing == "align_corners" or None}
        if not smoothed:
            return low.add("Upsample", args, x)
        if placing != "align_corners":
            return low.add(fallbacks.ANTIALIASED, args, x)
    if smoothed:
        return low.anywhere_along(op, axes, shape)
    args = {"dims": axes, "size": [shape[axis] for axis in axes], "mode": mode, "placing": placing}
    args["scale"] = scales and [scales[axis] for axis in axes]
    return low.add(_RESIZE, args | {"rounding": rounding if mode == "nearest" else "floor"}, x)


RESIZE_RULES: dict[str, Rule] = {"Resize": _resize, "Upsample": _resize}
