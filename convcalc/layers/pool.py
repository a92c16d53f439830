"""Pooling: max, average, power-average and adaptive."""

from __future__ import annotations

from functools import partial
from math import floor, inf, isinf
from typing import Any

from convcalc.dtypes import INDEX_BYTES
from convcalc.indexing.maps import Dense, IndexMap, Shuffled, Spread, Window
from convcalc.indexing.resampling import Resample
from convcalc.indexing.steps import Along
from convcalc.layers import checks, kinds, memory
from convcalc.layers.causes import REMOVED, LongKernel
from convcalc.layers.conv import (
    DILATION,
    KERNEL,
    PADDING,
    PADDING_OR_TF_SAME,
    STRIDE,
    amounts_in_torch,
    tf_same,
)
from convcalc.layers.declare import (
    INTEGER_DTYPES,
    Args,
    Backend,
    Call,
    Fit,
    LayerType,
    Param,
    in_ranks,
)
from convcalc.layers.kinds import Kind, Misfit, Quirk
from convcalc.layers.memory import Run, Use
from convcalc.shapes import shape_text, with_axis

_KERNEL = KERNEL._replace(kind=STRIDE.kind)
_STRIDE = STRIDE._replace(
    kind=kinds.optional(STRIDE.kind)._replace(may_be_empty=True), default=None
)
_CEIL = Param("ceil_mode", kinds.FLAG, False, aliases=("ceil",))
_INDICES = Param("return_indices", kinds.TRUTH, False)


def _pool(call: Call, args: Args, whole_kernel: bool = False) -> Fit:
    axes = call.spatial(call.layer.rank)
    as_tf = getattr(args, "padding", None) == "tf_same"
    pads = (0,) * len(axes) if as_tf else getattr(args, "padding", (0,) * len(axes))
    dilations = getattr(args, "dilation", (1,) * len(axes))
    kernels = args.kernel_size
    settings = kernels, args.stride or kernels, dilations, pads
    shape, steps = call.shape, []
    for axis, kernel, stride, dilation, pad in zip(axes, *settings, strict=True):
        if stride is None:
            raise Misfit("stride takes None only in place of all its values")
        checks.no_overflow(31, kernel_size=kernel, stride=stride, dilation=dilation)
        if pad > kernel // 2:
            raise Misfit(
                f"padding {pad} is more than half the kernel, {kernel}",
                {"padding": tuple(min(p, k // 2) for p, k in zip(pads, kernels, strict=True))},
            )
        if whole_kernel and not as_tf and call.size(axis) < kernel:
            raise Misfit(
                f"got {shape_text(call.shape)}: in 3-D, axis {axis} must hold the kernel,"
                f" {kernel}, without padding",
                LongKernel(),
                checks.longer(call, axis, kernel - call.size(axis)),
            )
        size, span = call.size(axis), dilation * (kernel - 1) + 1
        left, right = tf_same(size, span, stride) if as_tf else (pad, pad)
        window = Window(size, kernel, stride, dilation, left, right, args.ceil_mode)
        steps.append(Along(axis, checks.fitting(window, axis, call)))
        shape = with_axis(shape, axis, window.size_out)
    return Fit(shape, (steps,), roles=call.channels_first(len(axes)))


def _max_pool(call: Call, args: Args) -> Fit:
    """In 1-D, torch takes integers only if it is asked for the indices too."""
    floats_only = call.layer.rank == 1 and not getattr(args, "return_indices", False)
    return _pool(call, args)._replace(other_dtypes=() if floats_only else INTEGER_DTYPES)


def _average_pool(call: Call, args: Args) -> Fit:
    return _pool(call, args, whole_kernel=call.layer.rank == 3)


def _power_pool(call: Call, args: Args) -> Fit:
    if isinf(args.norm_type):
        return _max_pool(call, args)
    if call.layer.rank == 1 and isinstance(call.given.get("kernel_size"), tuple | list):
        raise Misfit(
            "LPPool1d takes kernel_size as a number, not a list",
            {"kernel_size": args.kernel_size[0]},
        )
    return _average_pool(call, args)


def area_map(size_in: int, size_out: int) -> IndexMap:
    """Adaptive windows. To size one they are the whole axis, whatever its length."""
    return Dense(size_in, 1) if size_out == 1 else Resample(size_in, size_out, "area")


def _adaptive_pool(call: Call, args: Args, average: bool = False) -> Fit:
    try:
        axes = call.spatial(call.layer.rank)
    except Misfit as misfit:
        if average and call.layer.rank > 1:  # to size 1, torch takes a mean
            raise Quirk(misfit.problem, *misfit.causes) from None
        raise
    if args.output_size is None or args.output_size == (None,):
        raise Misfit("output_size takes None only for one axis of a 2-D or 3-D pool")
    shape, steps = call.shape, []
    for axis, size in zip(axes, args.output_size, strict=True):
        if size is not None:
            steps.append(Along(axis, area_map(call.size(axis), size)))
            shape = with_axis(shape, axis, size)
    return Fit(shape, (steps,), roles=call.channels_first(len(axes)))


def _pooled(run: Run) -> Use:
    """A pool keeps what it reads. With tf_same, that is a padded copy of its input."""
    if getattr(run.args, "padding", None) != "tf_same":
        return Use((0,))
    size = run.input.bytes
    for step in run.routes[0] or ():
        if isinstance(step, Along) and isinstance(window := step.map, Window):
            size = size // window.size_in * (window.left + window.size_in + window.right)
    return memory.own(size)


def _max_memory(run: Run) -> Use:
    """Even in inference torch notes where each maximum lies, except in MaxPool1d."""
    indices = run.output.elements * INDEX_BYTES
    plain = len(getattr(run.args, "kernel_size", ())) == 1 and not run.args.return_indices
    passing = 0 if plain or run.returns_more else indices
    return memory.in_input_format(run, _pooled(run).plus(Use((), indices, passing)))


def _average_memory(run: Run) -> Use:
    use = _pooled(run)
    if use.saved:  # tf_same divides by the pool of a tensor of ones
        use = use.plus(Use(saved=run.output.bytes, passing=run.input.bytes))
    return memory.in_input_format(run, use)


def _adaptive_average_memory(run: Run) -> Use:
    """To size one it is a mean, which keeps nothing."""
    return Use() if set(run.args.output_size) == {1} else _average_memory(run)


def _power_memory(run: Run) -> Use:
    """It is a power, an average, and then a few pointwise steps."""
    x, output = run.input.bytes, run.output.bytes
    if isinf(run.args.norm_type):
        return Use(
            (0,), x + run.output.elements * INDEX_BYTES, x + run.output.elements * INDEX_BYTES
        )
    return Use((0,), x + 4 * output, max(x, 3 * output))


def _values_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    if getattr(args, "padding", None) == "tf_same":
        padded = backend.F.pad(x, amounts_in_torch(backend, args, x), "constant", -inf)
        result = backend.module("padding")(padded)
    else:
        result = backend.module()(x)
    return result[0] if args.return_indices else result


def _average_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    if args.padding != "tf_same":
        return backend.module()(x)
    # TensorFlow leaves the padding out of the count.
    pool, amounts = backend.module("padding"), amounts_in_torch(backend, args, x)
    counts = pool(backend.F.pad(backend.torch.ones_like(x), amounts))
    return pool(backend.F.pad(x, amounts)) / counts


def _unpool(call: Call, args: Args) -> Fit:
    axes, before = call.spatial(call.layer.rank), call.shapes[1]
    settings = Args(**vars(args), ceil_mode=False)
    pooled = _pool(call.on(before), settings)
    if pooled.shape != call.shape:
        raise Misfit(
            f"got {shape_text(call.shape)}, but pooling {shape_text(before)} gives"
            f" {shape_text(pooled.shape)}; the second input is the one that the pool read"
        )
    spreads = []
    for axis, kernel, stride, pad in zip(
        axes, args.kernel_size, args.stride or args.kernel_size, args.padding, strict=True
    ):
        spread = partial(Spread, call.size(axis), kernel, stride, 1, pad)
        spreads.append(Along(axis, spread(call.size(axis, before) - spread().size_out)))
    return Fit(before, (spreads, [*(pooled.routes[0] or ()), *spreads]), roles=pooled.roles)


def _unpool_in_torch(backend: Backend, args: Args, x: Any, before: Any) -> Any:
    rank = backend.layer_rank
    pool = getattr(backend.F, f"max_pool{rank}d")
    indices = pool(before, args.kernel_size, args.stride, args.padding, return_indices=True)[1]
    return backend.module()(x, indices, before.shape[-rank:])


def _fractional_pool(call: Call, args: Args) -> Fit:
    axes, given = call.spatial(call.layer.rank), args.output_size or args.output_ratio
    if not given or (args.output_size and args.output_ratio) or None in given:
        raise Misfit("needs exactly one of output_size and output_ratio", {"output_ratio": REMOVED})
    shape, steps = call.shape, []
    for axis, kernel, wanted in zip(axes, args.kernel_size, given, strict=True):
        size = call.size(axis)
        size_out = wanted if args.output_size else floor(size * wanted)
        least = size_out + kernel - (len(axes) == 2)
        if size < least or size_out < 1:
            raise Misfit(
                f"got {shape_text(call.shape)}: axis {axis} has no room for {size_out} windows"
                f" of {kernel}",
                checks.longer(call, axis, least - size),
            )
        steps.append(Along(axis, Shuffled(size, size_out)))
        shape = with_axis(shape, axis, size_out)
    return Fit(shape, (steps,), roles=call.channels_first(len(axes)))


def _average_params(rank: int) -> tuple[Param, ...]:
    divisor = Kind("an integer other than 0", lambda value: kinds.is_integer(value) and value != 0)
    override = [Param("divisor_override", kinds.optional(divisor), None)] if rank > 1 else []
    included = Param("count_include_pad", kinds.FLAG, True)
    return (_KERNEL, _STRIDE, PADDING_OR_TF_SAME, _CEIL, included, *override)


_OUTPUT_SIZE = Param(
    "output_size", kinds.per_axis(kinds.optional(kinds.COUNT)), aliases=("size",), short_default=1
)
_RATIO = Kind("a number between 0 and 1", lambda value: kinds.is_number(value) and 0 < value < 1)
_FRACTIONS = (
    Param("output_size", kinds.optional(KERNEL.kind), None, aliases=("size",)),
    Param("output_ratio", kinds.optional(kinds.per_axis(_RATIO)), None, aliases=("ratio",)),
)

TYPES = [
    *in_ranks(
        "MaxPool",
        "Max pooling. The stride defaults to the kernel.",
        (_KERNEL, _STRIDE, PADDING_OR_TF_SAME, DILATION, _INDICES, _CEIL),
        _max_pool,
        torch_form=_values_in_torch,
        memory=_max_memory,
    ),
    *in_ranks(
        "MaxUnpool",
        "Undo a max pool. The second input is what that pool read, which gives indices and size.",
        (KERNEL, _STRIDE._replace(kind=kinds.optional(KERNEL.kind)), PADDING),
        _unpool,
        torch_form=_unpool_in_torch,
        memory=lambda run: memory.own(run.input.elements * INDEX_BYTES),
        inputs=(2, 2),
        other_dtypes=(),
    ),
    *(
        LayerType(
            f"FractionalMaxPool{rank}d",
            "Max pooling with windows at random places, so that its field is only a bound.",
            (KERNEL, *_FRACTIONS, _INDICES),
            _fractional_pool,
            _values_in_torch,
            rank=rank,
            memory=_max_memory,
            other_dtypes=(),
        )
        for rank in (2, 3)
    ),
    *in_ranks(
        "AvgPool",
        "Average pooling. The stride defaults to the kernel.",
        _average_params,
        _average_pool,
        memory=_average_memory,
        torch_form=_average_in_torch,
        other_dtypes=("int64",),
    ),
    *in_ranks(
        "LPPool",
        "Power-average pooling.",
        (Param("norm_type", kinds.NOT_ZERO), KERNEL, _STRIDE, _CEIL),
        _power_pool,
        memory=_power_memory,
    ),
    *in_ranks(
        "AdaptiveAvgPool",
        "Average pooling to a given size; size 1 is global.",
        (_OUTPUT_SIZE,),
        partial(_adaptive_pool, average=True),
        aliases=("gap", "globalavgpool"),
        memory=_adaptive_average_memory,
        other_dtypes=(),
    ),
    *in_ranks(
        "AdaptiveMaxPool",
        "Max pooling to a given size; size 1 is global.",
        (_OUTPUT_SIZE, _INDICES),
        _adaptive_pool,
        torch_form=_values_in_torch,
        aliases=("gmp", "globalmaxpool"),
        memory=_max_memory,
        other_dtypes=(),
    ),
]
