"""Layers that join several inputs, and the constants that may be among them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from convcalc.errors import NeedsBatch
from convcalc.indexing.maps import Repeat, Segment
from convcalc.indexing.steps import Along, Merge, Step
from convcalc.layers import kinds, memory
from convcalc.layers.causes import Cause, Wants
from convcalc.layers.declare import Args, Backend, Call, Fit, Function, LayerType, Param
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import Run, Use
from convcalc.shapes import Dim, N, Shape, batch_axes, per_sample, shape_text, with_axis


def _conflict(
    call: Call, first: Shape, second: Shape, axis: int, joined: int | None = None
) -> Exception:
    """The error for inputs that differ on `axis`, counted from the end. `joined` is cat's axis."""
    pair = first[axis], second[axis]
    if batch_axes(pair) and (len(first) == len(second) or N not in pair):
        return NeedsBatch()
    front = max(len(first), len(second)) + axis
    on_channels = front == (1 if call.channel_axis is None else call.channel_axis)
    return Misfit(
        f"cannot {call.layer.name} {shape_text(first)} and {shape_text(second)}:"
        f" axis {front} is {first[axis]} in one and {second[axis]} in the other",
        {"dim": front} if joined is not None and on_channels else None,
        *_matching(call, first, second, joined),
    )


def _matching(call: Call, first: Shape, second: Shape, joined: int | None = None) -> list[Cause]:
    """Two ways to mend a merge: give either input the shape of the other."""
    causes: list[Cause] = []
    for own, other in ((first, second), (second, first)):
        shape = other if joined is None else with_axis(other, joined, own[joined])
        # By identity, as comparing sizes would make the solver branch.
        slots = [[given is one for given in call.shapes].index(True) for one in (own, other)]
        causes.append(Wants(shape, *slots))
    return causes


def broadcast_steps(shape: Shape, target: Shape) -> list[Step]:
    missing = len(target) - len(shape)
    sizes = zip((1,) * missing + per_sample(shape), per_sample(target), strict=True)
    grown = [Along(axis, Repeat(new)) for axis, (old, new) in enumerate(sizes) if old != new]
    return [*[Merge(0, ())] * missing, *grown]


def elementwise(call: Call, args: Args) -> Fit:
    shapes = list(dict.fromkeys(call.shapes))
    if len(shapes) == 1:
        return Fit(call.shape, ((),) * len(call.shapes))
    sizes: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        wide = [shape for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        for other in wide[1:]:
            if other[axis] != wide[0][axis]:
                raise _conflict(call, wide[0], other, axis)
        sizes.append(wide[0][axis] if wide else 1)
    if len(batch_axes(sizes)) > 1:
        raise NeedsBatch()
    return Fit(tuple(sizes), [broadcast_steps(shape, tuple(sizes)) for shape in call.shapes])


def _cat(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    axis, rank = call.axis(args.dim), len(call.shape)
    for other in call.shapes[1:]:
        if len(other) != rank:
            raise Misfit(
                f"cannot cat {shape_text(call.shape)} and {shape_text(other)}: ranks differ",
                *_matching(call, call.shape, other),
            )
        for index in range(rank):
            if index != axis and other[index] != call.shape[index]:
                raise _conflict(call, call.shape, other, index - rank, axis)
    sizes = [call.size(axis, shape) for shape in call.shapes]
    *offsets, total = accumulate(sizes, initial=0)
    pieces = zip(sizes, offsets, strict=True)
    routes = [[Along(axis, Segment(size, total, offset))] for size, offset in pieces]
    return Fit(with_axis(call.shape, axis, total), routes)


def _expand(call: Call, args: Args) -> Fit:
    missing = len(args.sizes) - len(call.shape)
    if missing < 0:
        raise Misfit(f"cannot expand {shape_text(call.shape)} to fewer axes")
    shape: list[Dim] = []
    for axis, (old, new) in enumerate(zip((1,) * missing + call.shape, args.sizes, strict=True)):
        shape.append(old if new == -1 and axis >= missing else new)
        if old not in (1, shape[-1]) or per_sample(shape)[-1] < 1:
            if isinstance(old, str):
                raise NeedsBatch()
            raise Misfit(
                f"cannot expand {shape_text(call.shape)} to {shape_text(args.sizes)}: only axes"
                " of size 1 can grow",
            )
    return Fit(tuple(shape), (broadcast_steps(call.shape, tuple(shape)),))


def _constant(call: Call, args: Args) -> Fit:
    shape = tuple(args.shape)
    if any(size < 1 for size in per_sample(shape)):
        raise Misfit(f"sizes must be positive, not {shape_text(shape)}")
    value = getattr(args, "value", None)
    return Fit(shape, (), function=None if value is None else Function("constant", (value,)))


def _parameter(call: Call, args: Args) -> Fit:
    return _constant(call, args)._replace(weights={"weight": tuple(args.shape)})


def _constant_in_torch(backend: Backend, args: Args) -> Any:
    ones = backend.ones(args.shape)
    return ones if args.value in (None, 1) else ones * args.value


def factors_kept(run: Run, first: int = 0) -> Use:
    """Of the product of two inputs, each is kept for the gradient of the other."""
    pairs = zip((first + 1, first), run.inputs[first:], strict=False)
    return Use(tuple(other for other, one in pairs if one.learns and other < len(run.inputs)))


def quotient_kept(run: Run) -> Use:
    return Use((0, 1) if run.inputs[-1].learns else (1,)) if run.inputs[1:] else Use()


def _operator_memory(keeps: memory.Rule, run: Run) -> Use:
    """Further inputs join one at a time, each to the result so far."""
    use = keeps(run._replace(inputs=run.inputs[:2]))
    for index in range(2, len(run.inputs)):
        so_far = run.output._replace(learns=any(one.learns for one in run.inputs[:index]))
        kept = keeps(run._replace(inputs=(so_far, run.inputs[index]))).kept
        use = use.plus(Use((index,) * (1 in kept), so_far.bytes * (0 in kept)))
    use = use._replace(passing=run.output.bytes * (len(run.inputs) > 2))
    return memory.in_input_order(run, use)


def _operator(
    name: str, verb: str, apply: Callable[[Any, Any], Any], keeps: memory.Rule, **options: Any
) -> LayerType:
    def in_torch(backend: Backend, args: Args, *inputs: Any) -> Any:
        return reduce(apply, inputs)

    options["memory"] = partial(_operator_memory, keeps)
    summary = f"{verb} the inputs, with broadcasting."
    return LayerType(
        name, summary, (), elementwise, in_torch, inputs=(2, None), function=name, **options
    )


CONSTANT = LayerType(
    "constant",
    "A fixed tensor that reads no input. Give value if all its elements are equal.",
    (
        Param("shape", kinds.SIZES, variadic=True),
        Param("value", kinds.optional(kinds.NUMBER), None, keyword_only=True),
    ),
    _constant,
    _constant_in_torch,
    memory=memory.KEEPS_NOTHING,
    inputs=(0, 0),
)

TYPES = [
    _operator("add", "Add", operator.add, memory.KEEPS_NOTHING, keeps_integers=True, copies=True),
    _operator("sub", "Subtract", operator.sub, memory.KEEPS_NOTHING, keeps_integers=True),
    _operator(
        "mul", "Multiply", operator.mul, factors_kept, keeps_integers=True, aliases=("multiply",)
    ),
    _operator("div", "Divide", operator.truediv, quotient_kept),
    LayerType(
        "cat",
        "Concatenate the inputs along an axis.",
        (Param("dim", kinds.INTEGER, 1, aliases=("axis",)),),
        _cat,
        lambda backend, args, *inputs: backend.torch.cat(list(inputs), dim=args.dim),
        inputs=(2, None),
        aliases=("concat", "concatenate"),
        memory=lambda run: memory.in_input_format(run, Use()),
        function="copy",
        keeps_integers=True,
    ),
    LayerType(
        "expand",
        "Repeat axes of size 1; -1 keeps an axis.",
        (Param("sizes", kinds.SIZES, aliases=("shape",), variadic=True),),
        _expand,
        lambda backend, args, x: x.expand(backend.sizes(args.sizes)),
        memory=memory.viewed,
        function="copy",
        keeps_integers=True,
    ),
    LayerType(
        "Parameter",
        "A learned tensor that reads no input, such as a position embedding.",
        (Param("shape", kinds.INTEGERS, variadic=True),),
        _parameter,
        lambda backend, args: backend.parameter(args.shape),
        memory=memory.KEEPS_NOTHING,
        inputs=(0, 0),
    ),
    CONSTANT,
]
