"""Checks that several families share, each with the fix that people most often need."""

from __future__ import annotations

from math import prod

from convcalc.errors import NeedsBatch
from convcalc.indexing.maps import Window
from convcalc.layers.declare import Args, Call
from convcalc.layers.kinds import Misfit
from convcalc.shapes import N, batch_axes, per_sample, shape_text


def channels(call: Call, args: Args, name: str, axis: int) -> int:
    """The channel or feature count on `axis`, which must equal the argument `name`."""
    axis %= len(call.shape)
    wanted = getattr(args, name)
    if call.shape[axis] == N and isinstance(wanted, int):
        raise _mismatch(call, name, wanted, axis)
    if call.shape[axis] == N and axis == 0 and call.layer.rank:
        raise NeedsBatch(_no_channel_axis(call, name, call.size(1) if call.channel_axis else 1))
    size = call.size(axis)
    if call.infer(args, name, size) != size:
        raise _mismatch(call, name, wanted, axis)
    return size


def _mismatch(call: Call, name: str, wanted: int, axis: int) -> Misfit:
    shape = call.shape
    problem = f"got {shape_text(shape)}, but {name} needs {wanted} on axis {axis}"
    return Misfit(problem, _channel_fix(call, name, wanted, axis))


def _channel_fix(call: Call, name: str, wanted: int, axis: int) -> str:
    shape, rank, made = call.shape, len(call.shape), call.channel_axis
    features = prod(per_sample(shape[1:]))
    if name == "in_features" and rank > 2 and wanted == features:
        return "put Flatten() before it"
    batched = shape[0] == N or wanted == 1 or made == 1 or (rank > 2 and shape[1] == wanted)
    if axis == 0 and call.layer.rank and made != 0 and batched:
        return _no_channel_axis(call, name, wanted)
    # Once a layer has made channels, an equal size on another axis is a coincidence.
    for other in (1, rank - 1) if made is None else (made,):
        if other < rank and shape[other] == wanted:
            return f"the {wanted} is on axis {other}: put {_move(other, axis, rank)} before it"
    if name == "in_features" and not batch_axes(shape) and wanted == prod(per_sample(shape)):
        return "the input has no batch axis: give it one, or put Flatten(0) before it"
    if made not in (None, axis) or (made is None and rank > 3):
        if name == "in_features" and rank > 2:
            return f"put Flatten() before it, and set {name}={features}"
        if made is not None:
            return f"put {_move(made, axis, rank)} before it, and set {name}={shape[made]}"
    if shape[axis] == N:
        return "that axis is the batch: move the channels there with transpose or permute"
    return f"set {name}={shape[axis]}"


def _no_channel_axis(call: Call, name: str, wanted: int) -> str:
    """A batch that lacks one axis looks like a single sample, whose channels are the batch."""
    if wanted != 1 and (call.shape[1] == wanted or call.channel_axis == 1):
        count = call.shape[1]
        stem, rank = call.layer.unranked_name, call.layer.rank
        fix = f"use {stem}{rank - 1}d" if stem and rank > 1 else "put unsqueeze(2) before it"
    else:
        count, fix = 1, "put unsqueeze(1) before it"
    change = "" if count == wanted else f", and set {name}={count}"
    return f"an axis is missing, so the batch was read as channels: {fix}{change}"


def _move(axis: int, to: int, rank: int) -> str:
    if abs(axis - to) == 1:
        return f"transpose({min(axis, to)}, {max(axis, to)})"
    order = [index for index in range(rank) if index != axis]
    order.insert(to, axis)
    return f"permute({', '.join(map(str, order))})"


def fitting(window: Window, axis: int, call: Call) -> Window:
    """The window, which must fit its padded axis at least once."""
    if window.size_out >= 1:
        return window
    padded = window.size_in + window.left + window.right
    kernel = f"kernel {window.kernel}"
    if window.span != window.kernel:
        kernel = f"effective kernel {window.span} ({kernel}, dilation {window.dilation})"
    lacking = window.span - padded - (window.stride - 1 if window.ceil else 0)
    raise Misfit(
        f"got {shape_text(call.shape)}: on axis {axis} the {kernel} is longer than the"
        f" padded length {padded}",
        f"make that axis {lacking} longer here, by padding or a larger input, or shrink the kernel",
    )


def divides(
    divisor: int, divisor_name: str, count: int, count_name: str, refusal: type[Misfit] = Misfit
) -> None:
    if count % divisor:
        below = count // divisor * divisor
        near = " or ".join(str(size) for size in (below, below + divisor) if size)
        raise refusal(
            f"{count_name}, {count}, is not a multiple of {divisor_name}, {divisor}",
            f"make {count_name} {near}, or change {divisor_name}",
        )
