"""Layers that only rearrange axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convcalc.errors import NeedsBatch
from convcalc.indexing.steps import Merge, Permute, Split, reshaping
from convcalc.layers import kinds, memory
from convcalc.layers.declare import DIM, Args, Backend, Call, Fit, LayerType, Param
from convcalc.layers.free_batch import rearranged
from convcalc.layers.kinds import Misfit
from convcalc.shapes import N, batch_axes, per_sample, shape_text, with_axis


def _permuted(call: Call, order: Sequence[int]) -> Fit:
    in_memory = None
    if call.order and call.order.axes and not call.order.overlaps:
        in_memory = call.order._replace(axes=tuple(order.index(axis) for axis in call.order.axes))
    shape = tuple(call.shape[axis] for axis in order)
    return Fit(shape, ([Permute(tuple(order))],), order=in_memory)


def _transpose(call: Call, args: Args) -> Fit:
    first, second = call.axis(args.dim0, "dim0"), call.axis(args.dim1, "dim1")
    swap = {first: second, second: first}
    return _permuted(call, [swap.get(axis, axis) for axis in range(len(call.shape))])


def _permute(call: Call, args: Args) -> Fit:
    order = [call.axis(dim) for dim in args.dims]
    if sorted(order) != list(range(len(call.shape))):
        raise Misfit(f"dims must name each axis of {shape_text(call.shape)} once")
    return _permuted(call, order)


def _reshape(call: Call, args: Args) -> Fit:
    shape = rearranged(call.shape, tuple(args.shape))
    before, after = per_sample(call.shape), per_sample(shape)
    if N not in shape or N not in call.shape:
        return Fit(shape, (reshaping(before, after),))
    # The batch goes on as an axis of its own, whatever happens on either side of it.
    old, new = call.shape.index(N), shape.index(N)
    inner = reshaping(before[old + 1 :], after[new + 1 :], start=old + 1)
    return Fit(shape, (inner + reshaping(before[:old], after[:new]),))


def _flatten(call: Call, args: Args) -> Fit:
    start, end = call.axis(args.start_dim, "start_dim"), call.axis(args.end_dim, "end_dim")
    if start > end:
        raise Misfit(f"start_dim is axis {start}, after end_dim, axis {end}")
    sizes = call.shape[start : end + 1]
    shape = (*call.shape[:start], *rearranged(sizes, (-1,)), *call.shape[end + 1 :])
    return Fit(shape, ([Merge(start, per_sample(sizes))],))


def _unflatten(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    if not args.unflattened_size:
        raise Misfit("unflattened_size is empty")
    axis = call.axis(args.dim)
    sizes = rearranged((call.shape[axis],), tuple(args.unflattened_size))
    return Fit(with_axis(call.shape, axis, *sizes), ([Split(axis, per_sample(sizes))],))


def _unflatten_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    sizes = args.unflattened_size
    if isinstance(sizes, tuple | list) and batch_axes(sizes):
        return x.unflatten(args.dim, backend.sizes(sizes))
    return backend.module()(x)


def _squeeze(call: Call, args: Args) -> Fit:
    axes = call.axes(args.dim)
    if any(call.shape[axis] == N for axis in axes):
        raise NeedsBatch("a batch of 1 would be dropped too: name the other axes, as in squeeze(2)")
    dropped = [axis for axis in reversed(axes) if call.shape[axis] == 1]
    shape = tuple(size for axis, size in enumerate(call.shape) if axis not in dropped)
    return Fit(shape, ([Split(axis, ()) for axis in dropped],))


def _unsqueeze(call: Call, args: Args) -> Fit:
    axis = call.axis(args.dim, extra=1)
    return Fit((*call.shape[:axis], 1, *call.shape[axis:]), ([Merge(axis, ())],))


RESHAPE = LayerType(
    "reshape",
    "The same values in another shape. N is the free batch, 4N a multiple; one may be -1.",
    (Param("shape", kinds.SIZES, aliases=("size",), variadic=True),),
    _reshape,
    lambda backend, args, x: x.reshape(backend.sizes(args.shape)),
    aliases=("view",),
)

TYPES = [
    layer._replace(keeps_integers=True, view=True, memory=layer.memory or memory.reshaped)
    for layer in (
        LayerType(
            "transpose",
            "Swap two axes.",
            (Param("dim0", kinds.INTEGER), Param("dim1", kinds.INTEGER)),
            _transpose,
            lambda backend, args, x: x.transpose(args.dim0, args.dim1),
            memory=memory.viewed,
        ),
        LayerType(
            "permute",
            "Reorder the axes.",
            (Param("dims", kinds.INTEGERS, aliases=("order",), variadic=True),),
            _permute,
            lambda backend, args, x: x.permute(args.dims),
            memory=memory.viewed,
        ),
        RESHAPE,
        LayerType(
            "Flatten",
            "Join a range of axes.",
            (Param("start_dim", kinds.INTEGER, 1), Param("end_dim", kinds.INTEGER, -1)),
            _flatten,
        ),
        LayerType(
            "Unflatten",
            "Split one axis into several.",
            (DIM, Param("unflattened_size", kinds.SIZES, aliases=("sizes",))),
            _unflatten,
            _unflatten_in_torch,
        ),
        LayerType(
            "squeeze",
            "Drop the given axes if they have size 1, or all that have.",
            (DIM._replace(kind=kinds.optional(kinds.ONE_OR_MORE), default=None),),
            _squeeze,
            lambda backend, args, x: x.squeeze() if args.dim is None else x.squeeze(args.dim),
        ),
        LayerType(
            "unsqueeze",
            "Insert an axis of size 1.",
            (DIM,),
            _unsqueeze,
            lambda backend, args, x: x.unsqueeze(args.dim),
        ),
    )
]
