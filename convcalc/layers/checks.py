"""Checks that several families share."""

from __future__ import annotations

from convcalc.errors import NeedsBatch
from convcalc.indexing.maps import Window
from convcalc.layers.causes import Cause, Channels, Indivisible, LongKernel, Wants
from convcalc.layers.declare import Args, Call
from convcalc.layers.kinds import Misfit, Quirk
from convcalc.shapes import N, shape_text, with_axis


def channels(call: Call, args: Args, name: str, axis: int) -> int:
    """The channel or feature count on `axis`, which must equal the argument `name`."""
    axis %= len(call.shape)
    wanted = getattr(args, name)
    if call.shape[axis] == N and isinstance(wanted, int):
        raise _mismatch(call, name, wanted, axis)
    if call.shape[axis] == N and axis == 0 and call.layer.rank:
        step = f"unsqueeze({2 if call.channel_axis == 1 else 1})"
        raise NeedsBatch(
            f"an axis is missing, so the batch was read as channels: put {step} before it"
        )
    size = call.size(axis)
    if call.infer(args, name, size) != size:
        raise _mismatch(call, name, wanted, axis)
    return size


def _mismatch(call: Call, name: str, wanted: int, axis: int) -> Misfit:
    problem = f"got {shape_text(call.shape)}, but {name} needs {wanted} on axis {axis}"
    return Misfit(problem, Channels(name, wanted, axis))


def longer(call: Call, axis: int, by: int) -> Wants:
    return Wants(with_axis(call.shape, axis, call.size(axis) + by))


def fitting(window: Window, axis: int, call: Call) -> Window:
    """The window, which must fit its padded axis at least once."""
    if window.size_out >= 1:
        return window
    padded = window.size_in + window.left + window.right
    kernel = f"kernel {window.kernel}"
    if window.span != window.kernel:
        kernel = f"effective kernel {window.span} ({kernel}, dilation {window.dilation})"
    lacking = window.span - padded - (window.stride - 1 if window.ceil else 0)
    own_axis = axis < len(call.shape)  # Fold slides over its output
    raise Misfit(
        f"got {shape_text(call.shape)}: on axis {axis} the {kernel} is longer than the"
        f" padded length {padded}, so that axis needs {lacking} more",
        LongKernel(),
        longer(call, axis, lacking) if own_axis else None,
    )


def no_overflow(bits: int, **arguments: int) -> None:
    """From 2**bits on, torch fails or gives a wrong size, depending on the kernel that it picks."""
    for name, value in arguments.items():
        if value >= 2**bits:
            raise Quirk(f"{name} must be below 2**{bits}, or it overflows in torch")


def divides(
    divisor: int,
    divisor_name: str,
    count: int,
    count_name: str,
    cause: Cause | None = None,
    refusal: type[Misfit] = Misfit,
) -> None:
    """Without a `cause`, the fix is another value for the argument `divisor_name`."""
    if count % divisor:
        raise refusal(
            f"{count_name}, {count}, is not a multiple of {divisor_name}, {divisor}",
            cause or Indivisible(divisor_name, count),
        )
