"""Layers that trade positions for channels: pixel shuffles, Unfold and Fold."""

from __future__ import annotations

from math import prod

from convcalc.indexing.maps import Frames, Overlap, Window
from convcalc.indexing.steps import Along, Merge, Permute, Split, Step
from convcalc.layers import checks, kinds
from convcalc.layers.causes import Wants
from convcalc.layers.conv import DILATION, KERNEL, PADDING, STRIDE
from convcalc.layers.declare import Args, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import KEEPS_NOTHING, allocated_as_input
from convcalc.shapes import shape_text, with_axis

_Pair = tuple[int, int]


def _order(axis: int, *order: int) -> Permute:
    return Permute((*range(axis), *(axis + offset for offset in order)))


def _to_channels(axis: int, channels: int, rows: _Pair, columns: _Pair) -> list[Step]:
    """C, H·a, W·b becomes C·a·b, H, W, where `rows` is (H, a) and `columns` is (W, b)."""
    return [
        Split(axis + 2, columns),
        Split(axis + 1, rows),
        _order(axis, 0, 2, 4, 1, 3),
        Merge(axis, (channels, rows[1], columns[1])),
    ]


def _to_positions(axis: int, channels: int, rows: _Pair, columns: _Pair) -> list[Step]:
    """The inverse of `_to_channels`."""
    return [
        Split(axis, (channels, rows[1], columns[1])),
        _order(axis, 0, 3, 1, 4, 2),
        Merge(axis + 1, rows),
        Merge(axis + 2, columns),
    ]


def _image_roles(call: Call) -> str:
    return call.channels_first(2) if len(call.shape) <= 4 else "CPP"


def _pixel_shuffle(call: Call, args: Args) -> Fit:
    call.need_axes(3)
    factor, axis = args.upscale_factor, len(call.shape) - 3
    channels, height, width = (call.size(index) for index in (-3, -2, -1))
    enough = Wants(with_axis(call.shape, axis, channels * factor**2))
    checks.divides(factor**2, "upscale_factor squared", channels, "the channel count", enough)
    channels //= factor**2
    steps = _to_positions(axis, channels, (height, factor), (width, factor))
    shape = (*call.shape[:axis], channels, height * factor, width * factor)
    return Fit(shape, (steps,), roles=_image_roles(call))


def _pixel_unshuffle(call: Call, args: Args) -> Fit:
    call.need_axes(3)
    factor, axis = args.downscale_factor, len(call.shape) - 3
    channels, height, width = (call.size(index) for index in (-3, -2, -1))
    padded = Wants((*call.shape[:-2], height + -height % factor, width + -width % factor))
    checks.divides(factor, "downscale_factor", height, "the height", padded)
    checks.divides(factor, "downscale_factor", width, "the width", padded)
    steps = _to_channels(axis, channels, (height // factor, factor), (width // factor, factor))
    shape = (*call.shape[:axis], channels * factor**2, height // factor, width // factor)
    return Fit(shape, (steps,), roles=_image_roles(call))


def _windows(call: Call, args: Args, sizes: _Pair, axis: int) -> list[Window]:
    settings = zip(sizes, args.kernel_size, args.stride, args.dilation, args.padding, strict=True)
    return [
        checks.fitting(Window(size, kernel, stride, dilation, pad, pad), index, call)
        for index, (size, kernel, stride, dilation, pad) in enumerate(settings, start=axis + 1)
    ]


def _unfold(call: Call, args: Args) -> Fit:
    axis = call.spatial(2)[0] - 1
    down, across = _windows(call, args, (call.size(-2), call.size(-1)), axis)
    rows, columns = (down.size_out, down.kernel), (across.size_out, across.kernel)
    steps = [
        Along(axis + 1, Frames(down)),
        Along(axis + 2, Frames(across)),
        *_to_channels(axis, call.size(axis), rows, columns),
        Merge(axis + 1, (rows[0], columns[0]), fuse=False),
    ]
    shape = (*call.shape[:axis], call.size(axis) * prod(args.kernel_size), rows[0] * columns[0])
    return Fit(shape, (steps,), roles=call.channels_first(2))


def _fold(call: Call, args: Args) -> Fit:
    axis, area = call.spatial(1)[0] - 1, prod(args.kernel_size)
    checks.divides(area, "the kernel's area", call.size(axis), "the channel count")
    down, across = _windows(call, args, args.output_size, axis)
    rows, columns = (down.size_out, down.kernel), (across.size_out, across.kernel)
    if call.size(-1) != rows[0] * columns[0]:
        raise Misfit(
            f"got {shape_text(call.shape)}, needs {rows[0]}·{columns[0]} blocks on the last axis,"
            " as an Unfold with its settings makes of its output_size",
        )
    channels = call.size(axis) // area
    steps = [
        Split(axis + 1, (rows[0], columns[0])),
        *_to_positions(axis, channels, rows, columns),
        Along(axis + 1, Overlap(down)),
        Along(axis + 2, Overlap(across)),
    ]
    shape = (*call.shape[:axis], channels, *args.output_size)
    return Fit(shape, (steps,), roles=call.channels_first(1))


def _channel_shuffle(call: Call, args: Args) -> Fit:
    call.need_axes(3)
    checks.divides(args.groups, "groups", call.size(1), "the channel count")
    sizes = (args.groups, call.size(1) // args.groups)
    swap = Permute((0, 2, 1, *range(3, len(call.shape) + 1)))
    steps: list[Step] = [Split(1, sizes), swap, Merge(1, sizes[::-1])]
    return Fit(call.shape, (steps,), roles=call.channels_first())


_WINDOW = tuple(
    param._replace(kind=param.kind._replace(broadcasts=False))
    for param in (KERNEL, DILATION, PADDING, STRIDE)
)

_TYPES = [
    LayerType(
        "PixelShuffle",
        "Move channels into blocks of positions.",
        (Param("upscale_factor", kinds.COUNT),),
        _pixel_shuffle,
        keeps_integers=True,
    ),
    LayerType(
        "PixelUnshuffle",
        "Move blocks of positions into channels.",
        (Param("downscale_factor", kinds.COUNT),),
        _pixel_unshuffle,
        keeps_integers=True,
    ),
    LayerType(
        "Unfold",
        "Cut an image into flattened patches.",
        _WINDOW,
        _unfold,
        rank=2,
        other_dtypes=("bool",),
        memory=allocated_as_input,
    ),
    LayerType(
        "Fold",
        "Add flattened patches back into an image.",
        (Param("output_size", KERNEL.kind), *_WINDOW),
        _fold,
        rank=2,
        memory=allocated_as_input,
        other_dtypes=("bool",),
    ),
    LayerType(
        "ChannelShuffle",
        "Interleave groups of channels.",
        (Param("groups", kinds.COUNT, letter="g"),),
        _channel_shuffle,
        keeps_integers=True,
    ),
]
TYPES = [layer._replace(memory=layer.memory or KEEPS_NOTHING) for layer in _TYPES]
