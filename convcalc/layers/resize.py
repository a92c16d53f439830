"""Upsample in every mode, and resizing to match another layer."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from math import floor, isfinite, prod
from typing import Any

from convcalc.indexing.maps import IndexMap, Pick, Repeat
from convcalc.indexing.resampling import Antialiased, Nearest, Resample, ratio_of
from convcalc.indexing.steps import Along
from convcalc.layers import kinds, memory
from convcalc.layers.causes import REMOVED, Rank
from convcalc.layers.declare import POSITION_LETTERS, Args, Backend, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Kind, Misfit
from convcalc.layers.memory import Run, Use
from convcalc.layers.pool import area_map
from convcalc.shapes import shape_text

_MODES_FOR_UINT8 = ("nearest", "nearest-exact", "bilinear", "bicubic")
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
_RANK_OF_MODE = {"bicubic": 2} | {mode: rank for rank, mode in _LINEAR.items()}
_SCALE = Kind("a number ≥ 0", lambda v: kinds.is_number(v) and isfinite(v) and v >= 0)
_SIZE = Param("size", kinds.optional(kinds.per_axis(kinds.COUNT)), None)
_SCALE_FACTOR = Param("scale_factor", kinds.optional(kinds.per_axis(_SCALE)), None, "x", ("scale",))
_MODE = Param("mode", kinds.choice("nearest", *_RANK_OF_MODE, "nearest-exact", "area"), "nearest")
_ALIGN = Param("align_corners", kinds.optional(kinds.FLAG), None)


def _axes(call: Call, mode: str, align_corners: bool | None) -> range:
    call.need_rank(*("NC" + POSITION_LETTERS[rank] for rank in (1, 2, 3)))
    rank = len(call.shape) - 2
    if _RANK_OF_MODE.get(mode, rank) != rank:
        raise Misfit(
            f"got {shape_text(call.shape)}, but {mode} needs"
            f" {shape_text('NC' + POSITION_LETTERS[_RANK_OF_MODE[mode]])}",
            {"mode": _LINEAR[rank]} if call.channel_axis != 0 else None,
            Rank(["NC" + POSITION_LETTERS[_RANK_OF_MODE[mode]]]),
        )
    if align_corners is not None and mode not in _RANK_OF_MODE:
        raise Misfit(
            f"mode {mode} takes no align_corners, not even False", {"align_corners": REMOVED}
        )
    return range(2, rank + 2)


def _map(
    size: int,
    size_out: int,
    mode: str,
    align: bool,
    scale: float | None,
    recompute: bool,
    rank: int,
) -> IndexMap:
    if mode == "area":
        return area_map(size, size_out)
    if align and size_out == 1:
        return Pick(size, 0)
    if align and size == 1:
        return Repeat(size_out)
    if mode not in _RANK_OF_MODE:
        return Nearest(size, size_out, mode, scale, bool(scale) and not recompute, rank)
    kernel = "cubic" if mode == "bicubic" else "linear"
    # At an unchanged size the linear modes copy the axis, whatever the scale.
    by_sizes = not scale or recompute or align or (kernel == "linear" and size == size_out)
    return Resample(size, size_out, kernel, scale, None if by_sizes else ratio_of(scale), align)


def _resized(
    call: Call, args: Args, sizes: Sequence[int], scales: Sequence[float | None], *unread: None
) -> Fit:
    recompute = bool(getattr(args, "recompute_scale_factor", False))
    mode, align, rank = args.mode, args.align_corners, len(sizes)
    steps = [
        Along(axis, _map(call.size(axis), size, mode, align, scale, recompute, rank))
        for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), start=2)
    ]
    shape, others = (*call.shape[:2], *sizes), ("uint8",) if mode in _MODES_FOR_UINT8 else ()
    return Fit(shape, (steps, *unread), roles=call.channels_first(), other_dtypes=others)


def _upsample(call: Call, args: Args, **fixed: Any) -> Fit:
    args = Args(**vars(args), **fixed)
    axes = _axes(call, args.mode, args.align_corners)
    scales = args.scale_factor if args.scale_factor != (0,) * len(axes) else None
    if (args.size is None) == (scales is None):
        raise Misfit("needs exactly one of size and scale_factor", {"scale_factor": REMOVED})
    if isinstance(call.given.get("scale_factor"), list):
        raise Misfit("scale_factor takes a tuple, not a list", {"scale_factor": args.scale_factor})
    if None in (args.size or scales or ()):
        raise Misfit("size and scale_factor take None only in place of all their values")
    if scales is None:
        if getattr(args, "recompute_scale_factor", False):
            raise Misfit(
                "recompute_scale_factor has no use with a size", {"recompute_scale_factor": REMOVED}
            )
        return _resized(call, args, args.size, [None] * len(axes))
    # In floats, as torch does: 100 × 1.15 gives 114.
    sizes = [floor(call.size(i) * float(scale)) for i, scale in zip(axes, scales, strict=True)]
    if 0 in sizes:
        raise Misfit(f"scale_factor shrinks {shape_text(call.shape)} to size 0")
    return _resized(call, args, sizes, scales)


def antialiased(call: Call, args: Args) -> Fit:
    """Upsample's rule with antialias=True, which only the function has."""
    fit, steps = _upsample(call, args), []
    for step in fit.routes[0] or ():
        assert isinstance(step, Along) and isinstance(step.map, Resample)
        old = step.map
        ratio = Fraction(old.advance, old.period)
        new = Antialiased(old.size_in, old.size_out, old.kernel, old.scale, ratio)
        steps.append(Along(step.axis, new) if ratio > 1 else step)
    return fit._replace(routes=(steps,))


def _resize_like(call: Call, args: Args) -> Fit:
    axes, like = _axes(call, args.mode, args.align_corners), call.shapes[1]
    if len(like) != len(call.shape):
        raise Misfit(f"cannot resize {shape_text(call.shape)} to {shape_text(like)}: ranks differ")
    return _resized(call, args, [call.size(axis, like) for axis in axes], [None] * len(axes), None)


def _resize_like_in_torch(backend: Backend, args: Args, x: Any, like: Any) -> Any:
    mode = {} if args.mode == "nearest" else {"mode": args.mode}
    return backend.F.interpolate(x, size=like.shape[2:], **mode, align_corners=args.align_corners)


def _memory(run: Run) -> Use:
    """Only the mode `area` keeps anything, as the adaptive pool that it is."""
    pools = getattr(run.args, "mode", "") == "area" and prod(run.output.sizes[2:]) > 1
    return memory.in_input_format(run, Use((0,) * pools))


def _upsampling(name: str, summary: str, **fixed: Any) -> LayerType:
    rule = partial(_upsample, **fixed)
    params = (_SIZE, _SCALE_FACTOR)
    return LayerType(name, summary, params, rule, bare=("scale_factor",), memory=_memory)


UPSAMPLE = LayerType(
    "Upsample",
    "Resize to a size or by a factor. In the short form a bare number is the factor.",
    (
        _SIZE,
        _SCALE_FACTOR,
        _MODE,
        _ALIGN,
        Param("recompute_scale_factor", kinds.optional(kinds.FLAG), None),
    ),
    _upsample,
    aliases=("interpolate", "resize"),
    bare=("scale_factor",),
    memory=_memory,
)

TYPES = [
    UPSAMPLE,
    _upsampling("UpsamplingNearest2d", "Nearest resize.", mode="nearest", align_corners=None),
    _upsampling(
        "UpsamplingBilinear2d",
        "Bilinear resize with aligned corners.",
        mode="bilinear",
        align_corners=True,
    ),
    LayerType(
        "resize_like",
        "Resize the first input to the positions of the second.",
        (_MODE, _ALIGN),
        _resize_like,
        _resize_like_in_torch,
        inputs=(2, 2),
        memory=_memory,
    ),
]
