"""Reductions over axes."""

from __future__ import annotations

from typing import Any

from convcalc.dtypes import INDEX_BYTES
from convcalc.indexing.maps import Dense
from convcalc.indexing.steps import Along, Split, Step
from convcalc.layers import kinds, memory
from convcalc.layers.declare import Args, Backend, Call, Fit, LayerType, Param
from convcalc.layers.memory import Run, Use
from convcalc.shapes import per_sample, with_axis


def _reduce(call: Call, args: Args) -> Fit:
    shape, sizes = call.shape, per_sample(call.shape)
    steps: list[Step] = []
    for axis in reversed(call.axes(None if args.dim in ((), []) else args.dim)):
        steps.append(Along(axis, Dense(sizes[axis], 1)))
        if not args.keepdim:
            steps.append(Split(axis, ()))
        shape = with_axis(shape, axis, *[1] * args.keepdim)
    return Fit(shape, (steps,))


def _extreme_memory(run: Run) -> Use:
    """`x.max(dim)` returns the indices and keeps those. `amax` has to find them again."""
    if run.returns_more:
        return Use(saved=run.output.elements * INDEX_BYTES)
    return Use((0, memory.OUTPUT))


def _reduction(
    name: str, method: str, summary: str, keeps: memory.Rule, keeps_integers: bool = True
) -> LayerType:
    def in_torch(backend: Backend, args: Args, x: Any) -> Any:
        if args.dim is None and args.keepdim is False:
            return getattr(x, method)()
        return getattr(x, method)(() if args.dim is None else args.dim, keepdim=args.keepdim)

    return LayerType(
        name,
        f"{summary} over the given axes, or over all.",
        (
            Param("dim", kinds.optional(kinds.ONE_OR_MORE), None, aliases=("axis", "dims")),
            Param("keepdim", kinds.FLAG, False),
        ),
        _reduce,
        in_torch,
        keeps_integers=keeps_integers,
        memory=keeps,
        other_dtypes=None if keeps_integers else (),
    )


SUM = _reduction("sum", "sum", "The sum", memory.KEEPS_NOTHING)

TYPES = [
    _reduction("mean", "mean", "The mean", memory.KEEPS_NOTHING, keeps_integers=False),
    SUM,
    _reduction("max", "amax", "The largest value", _extreme_memory),
    _reduction("min", "amin", "The smallest value", _extreme_memory),
]
