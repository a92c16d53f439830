"""Layer types for operations that no spec can write. They have no torch form."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache, lru_cache, partial
from typing import NoReturn

from convcalc import layers
from convcalc.indexing.maps import Dense, Masked, Repeat, Shuffled, Spread, Take, Window
from convcalc.indexing.steps import Along, Merge, Opaque, Split, Step
from convcalc.layers import checks, kinds, memory
from convcalc.layers.captured import FUNCTIONS, MATMUL, broadcast, function_memory
from convcalc.layers.declare import Args, Call, Fit, Function, LayerType, Param, cannot_rebuild
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import Run, Use
from convcalc.layers.pad import padding_map
from convcalc.layers.resize import UPSAMPLE, antialiased
from convcalc.shapes import elements, per_sample, with_axis


def recorded(
    name: str, rule: Callable[[Call, Args], Fit], *params: Param, keeps: memory.Rule | None = None
) -> LayerType:
    summary = "Recorded from a model."
    return LayerType(
        name,
        summary,
        params,
        rule,
        cannot_rebuild,
        inputs=(0, None),
        keeps_integers=True,
        memory=keeps,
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

    return recorded(name, rule, _SHAPE)


@cache
def also_reading(name: str) -> LayerType:
    """The first input, where each element may also depend on any of the other inputs."""

    def rule(call: Call, args: Args) -> Fit:
        others = [[Opaque(per_sample(shape), per_sample(call.shape))] for shape in call.shapes[1:]]
        return Fit(call.shape, [(), *others])

    return recorded(name, rule, keeps=memory.passed_on)


@cache
def elementwise(name: str, function: Function | None = None) -> LayerType:
    """An operation that torch declares pointwise, in a form that `pointwise` cannot spell."""

    def rule(call: Call, args: Args) -> Fit:
        return broadcast(call, *call.shapes)._replace(function=function or Function(f"some {name}"))

    if function and function.name in _CONDITIONS:
        return recorded(name, rule, keeps=partial(_selection_memory, function))
    ruled = name in FUNCTIONS and name not in ("pow", "div")  # their rules take a tensor first
    return recorded(name, rule, keeps=partial(function_memory, name) if ruled else None)


_CONDITIONS = {"where": 0, "masked_fill": 1}  # which operand chooses


def _selection_memory(function: Function, run: Run) -> Use:
    condition = function.operands[: _CONDITIONS[function.name]].count(None)
    return memory.in_input_order(run, Use((condition,)))


@cache
def like(name: str, other: str) -> LayerType:
    """An operation that reads what a layer of the type `other` reads, for another function."""
    layer = layers.find(other)
    return recorded(name, layer.rule, *layer.params)._replace(rank=layer.rank)


def running(name: str) -> LayerType:
    return like(name, "cumsum")


@lru_cache
def taken(name: str, axis: int, indices: tuple[int, ...]) -> LayerType:
    """Fixed entries of one axis, in a fixed order."""

    def rule(call: Call, args: Args) -> Fit:
        step = Along(axis, Take(call.size(axis), indices))
        return Fit(with_axis(call.shape, axis, len(indices)), ([step],))

    def keeps(run: Run) -> Use:
        """Indices are kept, and cost nothing only if they are a buffer. A few do not matter."""
        many = 8 * len(indices) * memory.NEGLIGIBLE > run.output.bytes
        return Use(keeps_more=many and name != "flip")

    return recorded(name, rule, keeps=keeps)._replace(function="copy")


def reduction(name: str) -> LayerType:
    return like(name, "sum")


@cache
def shuffled(name: str, macs_exact: bool) -> LayerType:
    """An operation that may read any entries along `dims`, and leaves the other axes alone."""

    def rule(call: Call, args: Args) -> Fit:
        before, after = per_sample(call.shape), per_sample(args.shape)
        steps = [Along(axis, Shuffled(before[axis], after[axis])) for axis in args.dims]
        return Fit(tuple(args.shape), (steps,), macs_exact=macs_exact)

    return recorded(name, rule, _SHAPE, Param("dims", kinds.INTEGERS))


def _distances(call: Call, args: Args) -> Fit:
    return MATMUL.rule(call, args)._replace(macs=0, macs_exact=False)


def _unpooled(call: Call, args: Args) -> Fit:
    """Each value goes somewhere in the window that it came from, as the second input says."""
    first, steps = len(call.shape) - len(args.size), []
    for axis, (size, *window) in enumerate(
        zip(args.size, args.kernel, args.stride, args.padding, strict=True), first
    ):
        spread = partial(Spread, call.size(axis), window[0], window[1], 1, window[2])
        steps.append(Along(axis, spread(size - spread().size_out)))
    return Fit((*call.shape[:first], *args.size), (steps, steps))


def _bordered(call: Call, args: Args) -> Fit:
    """Padding with copies along any axes, where torch's takes only the last few."""
    shape, steps = call.shape, []
    for axis, (left, right) in enumerate(zip(args.pad[-2::-2], args.pad[::-2], strict=True)):
        if left or right:
            steps.append(Along(axis, padding_map(call.size(axis), left, right, args.mode, axis)))
            shape = with_axis(shape, axis, steps[-1].map.size_out)
    return Fit(shape, (steps,))


BORDERED = recorded(
    "border_pad", _bordered, *layers.find("pad").params, keeps=layers.find("pad").memory
)
# A recurrent layer's first state: summed over its features, added to each step, or read at large.
STATE_SUMMED, STATE_ADDED, STATE_READ = (
    make("first_state")._replace(starts_recurrence=True)
    for make in (reduction, elementwise, also_reading)
)
DISTANCES = recorded("distances", _distances)
ANTIALIASED = recorded("antialiased_resize", antialiased, *UPSAMPLE.params, keeps=UPSAMPLE.memory)
UNPOOLED = recorded(
    "max_unpool",
    _unpooled,
    *(Param(name, kinds.INTEGERS) for name in ("size", "kernel", "stride", "padding")),
    keeps=memory.keeps(1),
)


def _masked(call: Call, args: Args) -> Fit:
    sizes = per_sample(call.shape)
    return Fit(call.shape, ([Along(axis, Masked(sizes[axis], args.known)) for axis in args.dims],))


MASKED = recorded(
    "mask",
    _masked,
    Param("dims", kinds.INTEGERS),
    Param("known", kinds.FLAG, True),
    keeps=memory.passed_on,
)._replace(function="copy", marks_mask=True)


def _stft(call: Call, args: Args) -> Fit:
    call.need_rank("NL", "L")
    axis, bins = len(call.shape) - 1, args.n_fft // 2 + 1 if args.onesided else args.n_fft
    size, (before, after) = call.size(axis), args.zeros
    checks.fitting(Window(size, args.n_fft, args.hop_length), axis, call)
    window = Window(size, args.n_fft - before - after, args.hop_length, 1, -before, -after)
    steps: list[Step] = [Along(axis, window), Merge(axis, ()), Along(axis, Repeat(bins))]
    shape = (*call.shape[:axis], bins, window.size_out)
    return Fit(shape, (steps,), roles="NP"[-axis - 1 :], macs_exact=False)


def _stft_memory(run: Run) -> Use:
    """It transforms a copy of the frames, which the window has weighted, or else a view of them."""
    if run.unlisted.get("window", True) is None and not any(run.args.zeros):
        return Use((0,), dtype="complex64")
    frames = run.input.bytes_without(slice(-1, None)) * run.output.sizes[-1] * run.args.n_fft
    return memory.own(frames)._replace(dtype="complex64")


def _istft(call: Call, args: Args) -> Fit:
    call.need_rank("NCL", "CL")
    axis, frames, (before, after) = len(call.shape) - 2, call.size(-1), args.zeros
    cropped = args.n_fft // 2 if args.center else 0
    length = args.length or (frames - 1) * args.hop_length + args.n_fft - 2 * cropped
    spread = partial(
        Spread, frames, args.n_fft - before - after, args.hop_length, 1, cropped - before
    )
    steps: list[Step] = [Along(axis, Dense(call.size(axis), 1)), Split(axis, ())]
    steps.append(Along(axis, spread(length - spread().size_out)))
    return Fit((*call.shape[:axis], length), (steps,), roles="NCP"[-axis - 2 :], macs_exact=False)


_FRAMES = (
    Param("n_fft", kinds.COUNT),
    Param("hop_length", kinds.COUNT),
    Param("zeros", kinds.INTEGERS, (0, 0)),  # at the two ends of the window
)
STFT = recorded("stft", _stft, *_FRAMES, Param("onesided", kinds.FLAG, True), keeps=_stft_memory)
ISTFT = recorded(
    "istft",
    _istft,
    *_FRAMES,
    Param("center", kinds.FLAG, True),
    Param("length", kinds.optional(kinds.COUNT), None),
)


def failing(name: str, problem: str, fix: str | None = None) -> LayerType:
    """The place where a model raised."""

    def rule(call: Call, args: Args) -> NoReturn:
        raise Misfit(problem, fix)

    return recorded(name, rule)
