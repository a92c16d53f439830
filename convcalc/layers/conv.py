"""Convolutions and transposed convolutions."""

from __future__ import annotations

from math import prod
from typing import Any

from convcalc.indexing.maps import Blocks, Border, Dense, Spread, Window
from convcalc.indexing.steps import Along, Route
from convcalc.layers import checks, kinds, memory
from convcalc.layers.causes import REMOVED
from convcalc.layers.declare import INFERRED, Args, Backend, Call, Fit, LayerType, Param, in_ranks
from convcalc.layers.kinds import Misfit, Quirk
from convcalc.layers.memory import Run, Use
from convcalc.layers.pad import padding_map
from convcalc.shapes import Shape, elements, shape_text

KERNEL = Param("kernel_size", kinds.per_axis(kinds.COUNT), letter="k", aliases=("kernel",))
STRIDE = Param("stride", kinds.per_axis(kinds.COUNT, broadcasts=True), 1, "s")
DILATION = Param("dilation", kinds.per_axis(kinds.COUNT, broadcasts=True), 1, "d")
PADDING = Param("padding", kinds.per_axis(kinds.at_least(0), broadcasts=True), 0, "p", ("pad",))
PADDING_OR_TF_SAME = PADDING._replace(kind=kinds.or_words(PADDING.kind, "tf_same"))
_IN = Param("in_channels", kinds.COUNT, INFERRED, aliases=("in",))
_OUT = Param("out_channels", kinds.COUNT, INFERRED, aliases=("out", "channels", "filters"))
_GROUPS = Param("groups", kinds.COUNT, 1, "g")
_BIAS = Param("bias", kinds.TRUTH, True)
_CHANNEL_BLOCK = 16  # the CPU kernels round channel counts up to this
_ANY_PADDING = kinds.or_words(
    kinds.per_axis(kinds.INTEGER, broadcasts=True), "same", "valid", "causal", "tf_same"
)


def _mix_channels(call: Call, args: Args, axis: int, transposed: bool = False) -> Along:
    call.infer(args, "out_channels", checks.channels(call, args, "in_channels", axis))
    size_in, size_out, groups = args.in_channels, args.out_channels, args.groups
    if groups == 1:
        return Along(axis, Dense(size_in, size_out))
    checks.divides(groups, "groups", size_in, "in_channels")
    # A lazy transposed convolution rounds its output channels down instead.
    refusal = Quirk if transposed and call.layer.hidden else Misfit
    checks.divides(groups, "groups", size_out, "out_channels", refusal=refusal)
    return Along(axis, Blocks(size_in, size_out, groups))


def _weights(args: Args, rows: int, columns: int) -> dict[str, tuple[int, ...]]:
    weight = (rows, columns // args.groups, *args.kernel_size)
    return {"weight": weight, "bias": (args.out_channels,)} if args.bias else {"weight": weight}


def _fit(
    call: Call, shape: Shape, steps: Route, weights: dict[str, tuple[int, ...]], macs: int
) -> Fit:
    rank = call.layer.rank
    positions = elements(shape[-rank:]) + elements(call.shape[-rank:])
    scratch = _CHANNEL_BLOCK * elements(shape[: -rank - 1]) * positions
    return Fit(shape, (steps,), weights, macs, roles=call.channels_first(rank), scratch=scratch)


def spans(args: Args) -> list[int]:
    """How many inputs the kernel covers on each axis."""
    dilations = getattr(args, "dilation", (1,) * len(args.kernel_size))
    return [d * (k - 1) + 1 for k, d in zip(args.kernel_size, dilations, strict=True)]


def tf_same(size: int, span: int, stride: int) -> tuple[int, int]:
    """TensorFlow's padding: just enough for ⌈size / stride⌉ windows, with an odd one at the end."""
    total = max(span - 1 - (size - 1) % stride, 0)
    return total // 2, total - total // 2


def _pads(call: Call, args: Args, axes: range, index: int) -> tuple[int, int]:
    if not isinstance(args.padding, str):
        if args.padding[index] < 0 and args.padding_mode == "zeros":
            raise Misfit("padding must not be negative", {"padding": REMOVED})
        checks.no_overflow(61, padding=args.padding[index])
        return args.padding[index], args.padding[index]
    stride, total = args.stride[index], args.dilation[index] * (args.kernel_size[index] - 1)
    time_axis = call.time_axis if call.time_axis in axes else axes[0]
    if args.padding == "valid":
        return 0, 0
    if args.padding == "causal" and axes[index] == time_axis:
        return total, 0
    if args.padding == "same" and stride > 1:
        raise Misfit(
            f"padding='same' needs stride 1, not {stride}",
            {"padding": tuple(span // 2 for span in spans(args))},
        )
    if args.padding == "tf_same":
        return tf_same(call.size(axes[index]), total + 1, stride)
    return total // 2, total - total // 2


def _need_whole_tuples(call: Call, args: Args) -> None:
    """Outside the zeros mode, torch pads only as many axes as a 1-tuple names."""
    name = "dilation" if args.padding == "same" else "padding"
    given = call.given.get(name)
    if isinstance(given, tuple | list) and len(given) == 1:
        raise Quirk(
            f"with padding_mode {args.padding_mode}, a 1-tuple {name} does not reach every axis",
            {name: given[0]},
        )


def _conv(call: Call, args: Args) -> Fit:
    axes = call.spatial(call.layer.rank)
    if args.padding_mode != "zeros" and len(axes) > 1:
        _need_whole_tuples(call, args)
    steps, sizes = [_mix_channels(call, args, axes[0] - 1)], []
    for index, axis in enumerate(axes):
        size, (left, right) = call.size(axis), _pads(call, args, axes, index)
        if args.padding_mode != "zeros":
            steps.append(Along(axis, padding_map(size, left, right, args.padding_mode, axis)))
            size, left, right = size + left + right, 0, 0
        window = Window(
            size, args.kernel_size[index], args.stride[index], args.dilation[index], left, right
        )
        # torch keeps the remainder of padded length / stride in 32 bits.
        if window.stride >= 2**31 and size + left + right >= 2**31:
            checks.no_overflow(31, stride=window.stride)
        steps.append(Along(axis, checks.fitting(window, axis, call)))
        sizes.append(window.size_out)
    shape = (*call.shape[: axes[0] - 1], args.out_channels, *sizes)
    weights = _weights(args, args.out_channels, args.in_channels)
    macs = elements(shape) * prod(weights["weight"][1:])
    return _fit(call, shape, steps, weights, macs)


def _on_axis(value: Any, axis: int) -> int:
    return value if isinstance(value, int) else int(value[axis % len(value)])


def _window_on(args: Args, axis: int) -> tuple[int, int]:
    """The span and the stride on an axis counted from the end, from unchecked arguments."""
    dilation, kernel = (
        _on_axis(getattr(args, "dilation", 1), axis),
        _on_axis(args.kernel_size, axis),
    )
    return dilation * (kernel - 1) + 1, _on_axis(args.stride or args.kernel_size, axis)


def amounts_in_torch(backend: Backend, args: Args, x: Any) -> tuple[Any, ...]:
    """What F.pad needs for causal or tf_same padding."""
    rank, amounts = backend.layer_rank, []
    time_axis = max(backend.time_axis or -rank, -rank)
    for axis in range(-1, -rank - 1, -1):
        span, stride = _window_on(args, axis)
        total = span - 1
        if args.padding == "tf_same" and stride > 1:
            total = backend.torch.sym_max(-x.shape[axis] % stride + (span - stride), 0)
        causal = args.padding == "causal" and axis == time_axis
        amounts += [total, 0] if causal else [total // 2, total - total // 2]
    return tuple(amounts)


def _conv_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    if args.padding not in ("causal", "tf_same"):
        return backend.module()(x)
    conv, amounts = backend.module("padding", "padding_mode"), amounts_in_torch(backend, args, x)
    if args.padding_mode == "zeros":
        return conv(backend.F.pad(x, amounts))
    return conv(backend.F.pad(x, amounts, mode=args.padding_mode))


def _conv_transpose(call: Call, args: Args) -> Fit:
    axes = call.spatial(call.layer.rank)
    steps, sizes = [_mix_channels(call, args, axes[0] - 1, transposed=True)], []
    pads, extras = args.padding, args.output_padding
    if pads == "tf_same":
        if any(extras):
            raise Misfit("tf_same sets the output's size itself", {"output_padding": REMOVED})
        overlaps = [span - stride for span, stride in zip(spans(args), args.stride, strict=True)]
        pads = [max(overlap, 0) // 2 for overlap in overlaps]
        extras = [2 * pad - overlap for pad, overlap in zip(pads, overlaps, strict=True)]
    settings = args.kernel_size, args.stride, args.dilation, pads, extras
    for axis, kernel, stride, dilation, padding, extra in zip(axes, *settings, strict=True):
        checks.no_overflow(31, stride=stride, dilation=dilation, padding=padding)
        if extra >= max(stride, dilation):
            steps_up = zip(args.output_padding, args.stride, strict=True)
            raise Misfit(
                f"output_padding {extra} must be below the stride or the dilation",
                {"output_padding": tuple(min(one, step - 1) for one, step in steps_up)},
            )
        spread = Spread(call.size(axis), kernel, stride, dilation, padding, extra)
        if spread.size_out < 1:
            raise Misfit(
                f"got {shape_text(call.shape)}: padding {padding} crops axis {axis} to"
                f" {spread.size_out}",
                {"padding": REMOVED},
            )
        steps.append(Along(axis, spread))
        sizes.append(spread.size_out)
    shape = (*call.shape[: axes[0] - 1], args.out_channels, *sizes)
    weights = _weights(args, args.in_channels, args.out_channels)
    macs = elements(call.shape) * prod(weights["weight"][1:])
    return _fit(call, shape, steps, weights, macs)


def _conv_transpose_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    if args.padding != "tf_same":
        return backend.module()(x)
    windows = [_window_on(args, axis) for axis in range(-backend.layer_rank, 0)]
    extras = tuple(max(stride - span, 0) for span, stride in windows)
    overlaps = [max(span - stride, 0) for span, stride in reversed(windows)]
    crops = tuple(-side for total in overlaps for side in (total // 2, total - total // 2))
    return backend.F.pad(backend.module("padding", output_padding=extras)(x), crops)


def _conv_memory(run: Run) -> Use:
    """Torch pads a copy of the input, unless it pads with zeros and equally on both sides."""
    args, x = run.args, run.input
    mode, size, copied = getattr(args, "padding_mode", "zeros"), x.bytes, False
    for step in run.routes[0] or ():
        if type(step) is Along and isinstance(window := step.map, Window | Border):
            whole = mode != "zeros" or args.padding in ("causal", "tf_same")
            added = window.right + (window.left if whole else -window.left)
            size, copied = size // window.size_in * (window.size_in + added), copied or whole
    use = memory.own(size) if copied or size != x.bytes else Use((0,))
    mirrors = mode in ("reflect", "replicate") and x.learns
    return memory.in_input_format(run, use.plus(Use((0,) * mirrors)))


def convolve_memory(run: Run) -> Use:
    """Of a convolution whose weight is its second input."""
    return _conv_memory(run).plus(Use((1,)))


def _with_lazy(name: str, summary: str, *params: Param, **options: Any) -> list[LayerType]:
    options |= {"strict_dtype": True, "bare": ("out_channels", "kernel_size", "stride", "padding")}
    lazy: dict[str, Any] = options | {"aliases": (), "hidden": ("in_channels",), "eager_name": name}
    return [
        *in_ranks(name, summary, (_IN, _OUT, *params), **options),
        *in_ranks(f"Lazy{name}", summary, (_OUT, *params), **lazy),
    ]


TYPES = [
    *_with_lazy(
        "Conv",
        "Convolution. Padding may also be causal (all before, on the time axis) or tf_same.",
        KERNEL,
        STRIDE,
        PADDING._replace(kind=_ANY_PADDING),
        DILATION,
        _GROUPS,
        _BIAS,
        Param("padding_mode", kinds.choice("zeros", "reflect", "replicate", "circular"), "zeros"),
        rule=_conv,
        torch_form=_conv_in_torch,
        memory=_conv_memory,
    ),
    *_with_lazy(
        "ConvTranspose",
        "Transposed convolution. With tf_same padding, sizes grow by just the stride.",
        KERNEL,
        STRIDE,
        PADDING_OR_TF_SAME,
        Param("output_padding", PADDING.kind, 0, "op"),
        _GROUPS,
        _BIAS,
        DILATION,
        Param("padding_mode", kinds.choice("zeros"), "zeros"),
        rule=_conv_transpose,
        torch_form=_conv_transpose_in_torch,
        memory=_conv_memory,
        aliases=("convt", "deconv"),
    ),
]
