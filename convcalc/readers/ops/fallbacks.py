"""Layer types for operations that no spec can write. They have no torch form."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NoReturn

from convcalc.indexing.maps import Masked, Repeat, Shuffled, Window
from convcalc.indexing.steps import Along, Merge, Opaque, Step
from convcalc.layers import checks, kinds
from convcalc.layers.captured import broadcast
from convcalc.layers.declare import Args, Call, Fit, LayerType, Param, cannot_rebuild
from convcalc.layers.kinds import Misfit
from convcalc.layers.reduce import SUM
from convcalc.shapes import elements, per_sample


def _recorded(name: str, rule: Callable[[Call, Args], Fit], *params: Param) -> LayerType:
    summary = "Recorded from a model."
    return LayerType(
        name, summary, params, rule, cannot_rebuild, inputs=(0, None), keeps_integers=True
    )


_SHAPE = Param("shape", kinds.SIZES)
FREE = Fraction(0)


@cache
def opaque(name: str, macs_each: Fraction | None = FREE) -> LayerType:
    """An operation with no rule: its shape is torch's, and any output may read any input.

    `macs_each` is its cost for each element of the output, or None if that is unknown.
    """

    def rule(call: Call, args: Args) -> Fit:
        sizes = per_sample(args.shape)
        routes = [[Opaque(per_sample(shape), sizes)] for shape in call.shapes]
        macs = elements(sizes) * macs_each.numerator // macs_each.denominator if macs_each else 0
        return Fit(tuple(args.shape), routes, macs=macs, macs_exact=macs_each is not None)

    return _recorded(name, rule, _SHAPE)


@cache
def also_reading(name: str) -> LayerType:
    """The first input, where each element may also depend on any of the other inputs."""

    def rule(call: Call, args: Args) -> Fit:
        others = [[Opaque(per_sample(shape), per_sample(call.shape))] for shape in call.shapes[1:]]
        return Fit(call.shape, [(), *others])

    return _recorded(name, rule)


@cache
def elementwise(name: str) -> LayerType:
    """An operation that torch declares pointwise, in a form that `pointwise` cannot spell."""
    return _recorded(name, lambda call, args: broadcast(call, *call.shapes))


@cache
def reduction(name: str) -> LayerType:
    return _recorded(name, SUM.rule, *SUM.params)


@cache
def shuffled(name: str, macs_exact: bool) -> LayerType:
    """An operation that may read any entries along `dims`, and leaves the other axes alone."""

    def rule(call: Call, args: Args) -> Fit:
        before, after = per_sample(call.shape), per_sample(args.shape)
        steps = [Along(axis, Shuffled(before[axis], after[axis])) for axis in args.dims]
        return Fit(tuple(args.shape), (steps,), macs_exact=macs_exact)

    return _recorded(name, rule, _SHAPE, Param("dims", kinds.INTEGERS))


def _masked(call: Call, args: Args) -> Fit:
    sizes = per_sample(call.shape)
    return Fit(call.shape, ([Along(axis, Masked(sizes[axis])) for axis in args.dims],))


MASKED = _recorded("mask", _masked, Param("dims", kinds.INTEGERS))


def _stft(call: Call, args: Args) -> Fit:
    call.need_rank("NL", "L")
    axis, bins = len(call.shape) - 1, args.n_fft // 2 + 1 if args.onesided else args.n_fft
    window = checks.fitting(Window(call.size(axis), args.n_fft, args.hop_length), axis, call)
    steps: list[Step] = [Along(axis, window), Merge(axis, ()), Along(axis, Repeat(bins))]
    shape = (*call.shape[:axis], bins, window.size_out)
    return Fit(shape, (steps,), roles="NP"[-axis - 1 :], macs_exact=False)


STFT = _recorded(
    "stft",
    _stft,
    Param("n_fft", kinds.COUNT),
    Param("hop_length", kinds.COUNT),
    Param("onesided", kinds.FLAG, True),
)


def failing(name: str, problem: str, fix: str | None = None) -> LayerType:
    """The place where a model raised."""

    def rule(call: Call, args: Args) -> NoReturn:
        raise Misfit(problem, fix)

    return _recorded(name, rule)
