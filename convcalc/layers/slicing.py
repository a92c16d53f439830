"""Layers that keep part of an axis, or match it to another layer's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convcalc import limits
from convcalc.indexing.maps import Excerpt, Pick, Window
from convcalc.indexing.steps import Along, Split, Step
from convcalc.layers import kinds, memory
from convcalc.layers.causes import Rank, Wants
from convcalc.layers.declare import DIM, Args, Backend, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Misfit, Quirk
from convcalc.shapes import shape_text, with_axis


def _end(index: int | None, size: int, default: int) -> int:
    """As Python clamps it, but in arithmetic alone, which the solver can follow."""
    return default if index is None else max(size + index, 0) if index < 0 else min(index, size)


def _sliced(call: Call, dim: int, wanted: slice) -> Fit:
    call.need_axes(1)
    axis = call.axis(dim)
    size = call.size(axis)
    start, stride = _end(wanted.start, size, 0), wanted.step or 1
    count = (_end(wanted.stop, size, size) - start + stride - 1) // stride
    if count < 1:
        raise Misfit(f"got {shape_text(call.shape)}: nothing is left of axis {axis}")
    # The length is fixed if both ends are counted from the same end of the axis.
    fixed = ((wanted.start or 0) < 0) == (wanted.stop is None or wanted.stop < 0)
    right = start + (count - 1) * stride + 1 - size
    window = (Excerpt if fixed else Window)(size, stride=stride, left=-start, right=right)
    # x[..., -1:] is the last step with its axis kept, not a shift by the whole length.
    last_step = wanted.start == -1 and size > 1
    step = Along(axis, Pick(size, start) if last_step else window)
    return Fit(with_axis(call.shape, axis, count), ([step],))


def _index(x: Any, dim: int, wanted: slice | int) -> Any:
    others = [slice(None)] * min(max(dim, -dim - 1), limits.RANK)
    return x[(..., wanted, *others) if dim < 0 else (*others, wanted)]


def _slice_of(args: Args) -> slice:
    return slice(args.start, args.stop, None if args.step == 1 else args.step)


def _crop_of(args: Args) -> slice:
    return slice(args.left or None, -args.right or None)


def _select(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    axis = call.axis(args.dim)
    size = call.size(axis)
    if not -size <= args.index < size:
        raise Misfit(
            f"got {shape_text(call.shape)}: axis {axis} has no index {args.index}",
            {"index": -1 if args.index > 0 else 0},
        )
    steps: list[Step] = [Along(axis, Pick(size, args.index % size)), Split(axis, ())]
    return Fit(with_axis(call.shape, axis), (steps,))


def _centred(call: Call, sizes: Sequence[int], grow: bool, *unread: None) -> Fit:
    """The last axes cropped or padded to `sizes`, an odd remainder going to the end."""
    first, steps = len(call.shape) - len(sizes), []
    for axis, wanted in enumerate(sizes, start=first):
        change = wanted - call.size(axis)
        if change and grow != (change > 0):
            raise Quirk(
                f"cannot {'pad' if grow else 'crop'} {shape_text(call.shape)} to"
                f" {shape_text(sizes)}: axis {axis} is too {'long' if grow else 'short'}, and it is"
                " the first input that changes",
                Wants((*call.shape[:first], *sizes)),
            )
        left = change // 2 if grow else -(-change // 2)
        kind = Window if unread else Excerpt
        steps.append(Along(axis, kind(call.size(axis), left=left, right=change - left)))
    return Fit((*call.shape[:first], *sizes), (steps, *unread), roles="P" * len(sizes))


def _need_positions(call: Call) -> None:
    if len(call.shape) < 3:
        raise Quirk(
            f"got {shape_text(call.shape)}, which has no axis after the batch and the channels",
            Rank(["NCL"]),
        )


def _center_crop(call: Call, args: Args) -> Fit:
    _need_positions(call)
    rank = len(call.shape) - 2
    return _centred(call, kinds.per_axis(kinds.COUNT).checked("size", args.size, rank), False)


def _sizes_of_second(call: Call) -> list[int]:
    _need_positions(call)
    like = call.shapes[1]
    if len(like) != len(call.shape):
        raise Quirk(f"cannot match {shape_text(call.shape)} to {shape_text(like)}: ranks differ")
    return [call.size(axis, like) for axis in range(2, len(like))]


def _center_crop_in_torch(backend: Backend, x: Any, sizes: Any) -> Any:
    # Unlike a slice, narrow refuses a size that the axis does not have.
    for axis in range(2, backend.rank):
        x = x.narrow(axis, (x.shape[axis] - sizes(axis)) // 2, sizes(axis))
    return x


def _crop_to_size_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    size = args.size
    return _center_crop_in_torch(
        backend, x, lambda i: size if isinstance(size, int) else size[i - 2]
    )


def _pad_like_in_torch(backend: Backend, args: Args, x: Any, like: Any) -> Any:
    gaps = [like.shape[axis] - x.shape[axis] for axis in reversed(range(2, backend.rank))]
    return backend.F.pad(x, tuple(side for gap in gaps for side in (gap // 2, (gap + 1) // 2)))


_END = kinds.optional(kinds.INTEGER)

TYPES = [
    layer._replace(keeps_integers=True, memory=layer.memory or memory.viewed)
    for layer in (
        LayerType(
            "slice",
            "Python's start:stop:step along one axis.",
            (
                DIM,
                Param("start", _END, None),
                Param("stop", _END, None, aliases=("end",)),
                Param("step", kinds.COUNT, 1),
            ),
            lambda call, args: _sliced(call, args.dim, _slice_of(args)),
            lambda backend, args, x: _index(x, args.dim, _slice_of(args)),
            view=True,
        ),
        LayerType(
            "crop",
            "Drop positions from the start and the end of one axis.",
            (
                Param("left", kinds.at_least(0), 0),
                Param("right", kinds.at_least(0), 0),
                DIM._replace(default=-1),
            ),
            lambda call, args: _sliced(call, args.dim, _crop_of(args)),
            lambda backend, args, x: _index(x, args.dim, _crop_of(args)),
            aliases=("trim",),
            view=True,
        ),
        LayerType(
            "select",
            "Take one index of an axis, by default the last step, and drop the axis.",
            (DIM, Param("index", kinds.INTEGER, -1)),
            _select,
            lambda backend, args, x: _index(x, args.dim, args.index),
            view=True,
        ),
        LayerType(
            "center_crop",
            "Keep the middle of every axis after the second.",
            (Param("size", kinds.ONE_OR_MORE),),
            _center_crop,
            _crop_to_size_in_torch,
            aliases=("centre_crop",),
        ),
        LayerType(
            "crop_like",
            "Centre-crop the first input to the positions of the second.",
            (),
            lambda call, args: _centred(call, _sizes_of_second(call), False, None),
            lambda backend, args, x, like: _center_crop_in_torch(
                backend, x, lambda i: like.shape[i]
            ),
            inputs=(2, 2),
        ),
        LayerType(
            "pad_like",
            "Zero-pad the first input, on both sides, to the positions of the second.",
            (),
            lambda call, args: _centred(call, _sizes_of_second(call), True, None),
            _pad_like_in_torch,
            memory=memory.KEEPS_NOTHING,
            inputs=(2, 2),
        ),
    )
]
