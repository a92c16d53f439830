"""Checks that several families share, each with the fix that people most often need."""

from __future__ import annotations

from math import prod

from convcalc.indexing.maps import Window
from convcalc.layers.declare import Args, Call
from convcalc.layers.kinds import Misfit
from convcalc.shapes import N, per_sample, shape_text


def channels(call: Call, args: Args, name: str, axis: int) -> int:
    """The channel or feature count on `axis`, which must equal the argument `name`."""
    axis %= len(call.shape)
    wanted = getattr(args, name)
    if call.shape[axis] == N and isinstance(wanted, int):
        raise _mismatch(call, name, wanted, axis)
    size = call.size(axis)
    if call.infer(args, name, size) != size:
        raise _mismatch(call, name, wanted, axis)
    return size


def _mismatch(call: Call, name: str, wanted: int, axis: int) -> Misfit:
    shape = call.shape
    problem = f"got {shape_text(shape)}, needs {name}={wanted} on axis {axis}, not {shape[axis]}"
    return Misfit(problem, _channel_fix(call, name, wanted, axis))


def _channel_fix(call: Call, name: str, wanted: int, axis: int) -> str:
    shape, rank = call.shape, len(call.shape)
    reads_last = axis == rank - 1 and name in ("in_features", "input_size")
    features = prod(per_sample(shape[1:]))
    if name == "in_features" and rank > 2 and wanted == features:
        return "put Flatten() before it"
    others = [other for other in range(min(axis, 1), rank) if shape[other] == wanted]
    if others:
        other = others[0 if reads_last else -1]
        if abs(other - axis) == 1:
            move = f"transpose({min(axis, other)}, {max(axis, other)})"
        else:
            order = [index for index in range(rank) if index != other]
            order.insert(axis, other)
            move = f"permute({', '.join(map(str, order))})"
        return f"the {wanted} is on axis {other}: put {move} before it"
    if name == "in_features" and N not in shape and wanted == prod(per_sample(shape)):
        return "the input has no batch axis, so Flatten() kept its channels: put N or 1 in front"
    if name == "in_features" and rank > 3:
        return f"put Flatten() before it, and set in_features={features}"
    if axis == 0 and call.layer.rank and (wanted == 1 or shape[0] == N):
        return "the input has no channel axis, so its batch was read as one: add unsqueeze(1)"
    return f"set {name}={shape[axis]}"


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


def divides(divisor: int, divisor_name: str, count: int, count_name: str) -> None:
    if count % divisor:
        below = count // divisor * divisor
        near = " or ".join(str(size) for size in (below, below + divisor) if size)
        raise Misfit(
            f"{count_name}, {count}, is not a multiple of {divisor_name}, {divisor}",
            f"make {count_name} {near}, or change {divisor_name}",
        )
