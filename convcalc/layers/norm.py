"""Normalisation. Statistics taken over an axis make every output read all of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

from convcalc.errors import SpecError
from convcalc.indexing.maps import Blocks, Whole, Window
from convcalc.indexing.steps import Along
from convcalc.layers import checks, kinds, memory
from convcalc.layers.causes import Cause, LargerBatch, MemoryOrder, Rank
from convcalc.layers.declare import (
    INFERRED,
    POSITION_LETTERS,
    Args,
    Call,
    Fit,
    LayerType,
    Param,
    in_ranks,
)
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import Run, Use
from convcalc.shapes import N, Shape, elements, per_sample, shape_text, with_axis


def _normalised(
    call: Call,
    axes: Iterable[int],
    weights: Mapping[str, tuple[int, ...]],
    roles: str,
    *first: Along,
    running: bool = False,
) -> Fit:
    """With statistics over `axes`. In eval mode, `running` ones take their place."""
    if running and not call.train:
        return Fit(call.shape, weights=weights, roles=roles, leaks_in_training=True)
    sizes = per_sample(call.shape)
    steps = [*first, *(Along(axis, Whole(sizes[axis])) for axis in axes)]
    cause = f"{'in train mode ' if running else ''}its statistics span all time steps"
    return Fit(call.shape, (steps,), weights, roles=roles, leak_cause=cause)


def _affine(shape: tuple[int, ...], affine: bool, bias: bool) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(["weight", "bias"][: bool(affine) + bool(affine and bias)], shape)


def _channel_weights(call: Call, args: Args, name: str, axis: int) -> dict[str, tuple[int, ...]]:
    """torch checks the channel count only against weights and running statistics."""
    if args.affine or getattr(args, "track_running_stats", False):
        checks.channels(call, args, name, axis)
    elif getattr(args, name) is INFERRED:
        call.infer(args, name, call.size(axis))
    return _affine((getattr(args, name),), args.affine, args.bias)


def _need_several(call: Call, sizes: Iterable[Any], *causes: Cause) -> None:
    sizes = tuple(sizes)
    if elements(sizes) == 1 and N not in sizes:
        raise Misfit(f"got {shape_text(call.shape)}: statistics need more than one value", *causes)


def _batch_norm(call: Call, args: Args) -> Fit:
    if rank := call.layer.rank:
        call.need_rank("NC" + POSITION_LETTERS[rank], *(["NC"] if rank == 1 else []))
    call.need_axes(2)
    weights = _channel_weights(call, args, "num_features", 1)
    axes = [0, *range(2, len(call.shape))] if call.train or not args.track_running_stats else []
    if args.eps < 0 or (axes and args.eps == 0):
        raise Misfit(f"eps must be above 0, not {args.eps}")
    if axes:
        _need_several(call, (call.shape[axis] for axis in axes), LargerBatch())
    return _normalised(call, axes, weights, call.channels_first(), running=args.track_running_stats)


def _instance_norm(call: Call, args: Args) -> Fit:
    axes = call.spatial(call.layer.rank)
    kept = args.affine or args.track_running_stats
    if call.layer.hidden and kept and axes[0] == 1 and call.size(0) != call.size(1):
        raise Misfit(
            f"got {shape_text(call.shape)}, but the lazy form counts its channels on axis 1",
            Rank(["NC" + POSITION_LETTERS[call.layer.rank]]),
        )
    weights = _channel_weights(call, args, "num_features", axes[0] - 1)
    roles = call.channels_first(len(axes))
    if call.train or not args.track_running_stats:
        _need_several(call, call.shape[axes[0] :])
    return _normalised(call, axes, weights, roles, running=args.track_running_stats)


def _group_norm(call: Call, args: Args) -> Fit:
    call.need_axes(2)
    size, groups = call.size(1), args.num_groups
    weights = _channel_weights(call, args, "num_channels", 1)
    checks.divides(groups, "num_groups", args.num_channels, "num_channels")
    checks.divides(groups, "num_groups", size, "the channel count")
    values = (call.shape[0], size // groups, *call.shape[2:])
    _need_several(call, values, {"num_groups": 1}, LargerBatch())
    mixed = Along(1, Blocks(size, size, groups) if groups > 1 else Whole(size))
    return _normalised(call, range(2, len(call.shape)), weights, call.channels_first(), mixed)


def _layer_norm(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    if args.normalized_shape is INFERRED or isinstance(args.normalized_shape, int):
        checks.channels(call, args, "normalized_shape", -1)
        args.normalized_shape = (args.normalized_shape,)
    elif len(args.normalized_shape) == 1:  # as torch's module holds one number
        checks.channels(
            call, Args(normalized_shape=args.normalized_shape[0]), "normalized_shape", -1
        )
    sizes = tuple(args.normalized_shape)
    if not sizes or call.shape[-len(sizes) :] != sizes:
        last = [size for size in call.shape[-len(sizes) :] if isinstance(size, int)]
        raise Misfit(
            f"got {shape_text(call.shape)}, needs it to end in {shape_text(sizes)}",
            {"normalized_shape": last},
        )
    axes = range(len(call.shape) - len(sizes), len(call.shape))
    weights = _affine(sizes, args.elementwise_affine, getattr(args, "bias", False))
    return _normalised(call, axes, weights, "C" if len(sizes) == 1 else "")


def _last_axes_in_a_row(order: tuple[int, ...], shape: Shape) -> bool:
    """Whether the axes after the third can be viewed as one. Axes of size 1 may lie anywhere."""
    if not order:
        return sum(size != 1 for size in shape[3:]) < 2
    long = [axis for axis in order if shape[axis] != 1]
    places = [long.index(axis) for axis in sorted(long) if axis >= 3]
    return all(after == before + 1 for before, after in pairwise(places))


def _response_norm(call: Call, args: Args, cross_map: bool = False) -> Fit:
    if cross_map:
        call.need_rank("NCHW")
    call.need_axes(3)
    if call.order and not _last_axes_in_a_row(call.order.axes, call.shape):
        problem = "with its last axes out of order in memory, and torch must view them as one"
        if not call.order.certain:
            raise SpecError(
                f"cannot tell: {shape_text(call.shape)} may come {problem}",
                fix="put Flatten(3) before it, and Unflatten after it",
            )
        raise Misfit(f"got {shape_text(call.shape)} {problem}", MemoryOrder(3))
    before = (args.size - cross_map) // 2
    window = Window(call.size(1), args.size, left=before, right=args.size - 1 - before)
    padded = elements(with_axis(call.shape, 1, window.size_in + args.size))
    return Fit(call.shape, ([Along(1, window)],), roles=call.channels_first(), scratch=2 * padded)


def _measures(run: Run) -> bool:
    return run.train or not run.args.track_running_stats


def _batch_memory(run: Run) -> Use:
    """A mean and a deviation for each channel, if it takes them from the batch."""
    statistics = 2 * run.input.sizes[1] * run.input.itemsize * _measures(run)
    return memory.in_input_format(run, Use((0,), statistics, statistics))


def _instance_memory(run: Run) -> Use:
    """It is a batch norm on a contiguous input, with its weights repeated for each sample."""
    x, args = run.input, run.args
    positions = sum(isinstance(step, Along) for step in run.routes[0] or ()) or len(x.sizes) - 2
    each = 2 * _measures(run) + bool(args.affine) + 2 * bool(args.track_running_stats)
    statistics = memory.own(each * x.bytes_without(slice(-positions, None)))
    return memory.or_its_copy(0, x, not x.is_contiguous).plus(statistics)


def _group_memory(run: Run) -> Use:
    x = run.input
    use = memory.or_its_copy(0, x, not (x.is_contiguous or memory.channels_last(x)))
    statistics = memory.own(2 * run.args.num_groups * x.bytes_without(slice(1, None)))
    return memory.in_input_format(run, use.plus(statistics))


def _layer_memory(run: Run) -> Use:
    statistics = 2 * run.input.bytes // prod(run.args.normalized_shape)
    return Use((0,), statistics, statistics)


def _rms_memory(run: Run) -> Use:
    """It is a chain of pointwise steps, in float32 at least."""
    x, narrow = run.input, run.input.itemsize < 4
    wide = x.elements * max(x.itemsize, 4)
    scales, weighted = wide // prod(run.args.normalized_shape), bool(run.args.elementwise_affine)
    saved = wide * run.learns + (scales + wide * narrow) * x.learns
    passing = scales + wide * (weighted + 2 * narrow) - x.bytes * narrow
    return memory.in_input_order(run, Use((0,) * (x.learns and not narrow), saved, passing))


def _response_memory(run: Run) -> Use:
    """It pools the padded squares, and divides by a power of that."""
    x, channels = run.input, run.input.sizes[1]
    padded = x.bytes // channels * (channels + run.args.size - 1)
    return Use((0,), padded + 2 * x.bytes, 2 * x.bytes)


_EPS = Param("eps", kinds.NUMBER, 1e-5)
_BIAS = Param("bias", kinds.TRUTH, True, keyword_only=True)
_FEATURES = Param("num_features", kinds.COUNT, INFERRED, aliases=("channels",))
_SHAPE = Param("normalized_shape", kinds.ONE_OR_MORE, INFERRED)
_ELEMENTWISE = Param("elementwise_affine", kinds.TRUTH, True)
_RESPONSE = (
    Param("size", kinds.COUNT),
    Param("alpha", kinds.NUMBER, 1e-4),
    Param("beta", kinds.NUMBER, 0.75),
    Param("k", kinds.NUMBER, 1.0),
)


def _running(default: bool) -> tuple[Param, ...]:
    return (
        _EPS,
        Param("momentum", kinds.optional(kinds.NUMBER), 0.1),
        Param("affine", kinds.TRUTH, default),
        Param("track_running_stats", kinds.TRUTH, default),
        _BIAS,
    )


def _with_lazy(
    name: str, summary: str, rule: Any, default: bool, alias: str, **traits: Any
) -> list[LayerType]:
    traits |= {"other_dtypes": ()}
    lazy = traits | {"hidden": ("num_features",), "eager_name": name}
    return [
        *in_ranks(name, summary, (_FEATURES, *_running(default)), rule, aliases=(alias,), **traits),
        *in_ranks(f"Lazy{name}", summary, _running(True), rule, **lazy),
    ]


_BATCH = "Batch statistics in train mode, fixed ones in eval mode."

TYPES = [
    *_with_lazy("BatchNorm", _BATCH, _batch_norm, True, "bn", flat=True, memory=_batch_memory),
    LayerType(
        "SyncBatchNorm",
        _BATCH,
        (_FEATURES, *_running(True)),
        _batch_norm,
        other_dtypes=(),
        memory=_batch_memory,
    ),
    *_with_lazy(
        "InstanceNorm",
        "Statistics over each channel.",
        _instance_norm,
        False,
        "inorm",
        memory=_instance_memory,
    ),
    LayerType(
        "GroupNorm",
        "Statistics over each group of channels.",
        (
            Param("num_groups", kinds.COUNT, letter="g", aliases=("groups",)),
            Param("num_channels", kinds.COUNT, INFERRED, aliases=("channels",)),
            _EPS,
            Param("affine", kinds.TRUTH, True),
            _BIAS,
        ),
        _group_norm,
        aliases=("gn",),
        memory=_group_memory,
        other_dtypes=(),
    ),
    LayerType(
        "LayerNorm",
        "Statistics over the last axes.",
        (_SHAPE, _EPS, _ELEMENTWISE, _BIAS._replace(keyword_only=False)),
        _layer_norm,
        aliases=("ln",),
        memory=_layer_memory,
        other_dtypes=(),
    ),
    LayerType(
        "RMSNorm",
        "Root mean square over the last axes.",
        (_SHAPE, Param("eps", kinds.optional(kinds.NUMBER), None), _ELEMENTWISE),
        _layer_norm,
        memory=_rms_memory,
        other_dtypes=(),
    ),
    LayerType(
        "LocalResponseNorm",
        "Normalise over nearby channels.",
        _RESPONSE,
        _response_norm,
        aliases=("lrn",),
        memory=_response_memory,
        other_dtypes=("int64",),
    ),
    LayerType(
        "CrossMapLRN2d",
        "Normalise over nearby channels.",
        _RESPONSE,
        partial(_response_norm, cross_map=True),
        memory=lambda run: Use((0, memory.OUTPUT), passing=run.input.bytes),
        other_dtypes=(),
    ),
]
