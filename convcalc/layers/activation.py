"""Activations and dropout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Any

from convcalc.indexing.maps import Whole, Window
from convcalc.indexing.steps import Along
from convcalc.layers import checks, kinds, memory
from convcalc.layers.declare import INTEGER_DTYPES, Args, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Kind, Misfit
from convcalc.layers.memory import OUTPUT, Run, Use
from convcalc.shapes import per_sample, with_axis


def _same_shape(call: Call, args: Args) -> Fit:
    return Fit(call.shape, order=call.order)


def _reordered(call: Call, args: Args) -> Fit:
    """For the few pointwise layers that do not keep their input's order in memory."""
    return Fit(call.shape)


def _ordered(low: str, high: str, strictly: bool) -> Callable[[Call, Args], Fit]:
    def rule(call: Call, args: Args) -> Fit:
        lower, upper = getattr(args, low), getattr(args, high)
        if lower > upper or (strictly and lower == upper):
            raise Misfit(f"{low} is {lower}, which is not below {high}, {upper}")
        return Fit(call.shape)

    return rule


def _prelu(call: Call, args: Args) -> Fit:
    if args.num_parameters > 1:
        call.need_axes(2)
        checks.channels(call, args, "num_parameters", 1)
    return Fit(call.shape, weights={"weight": (args.num_parameters,)}, order=call.order)


def _glu(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    axis = call.axis(args.dim)
    size = call.size(axis)
    if size % 2:
        raise Misfit(
            f"cannot halve axis {axis}, of size {size}",
            {"dim": call.channel_axis or 1},
            checks.longer(call, axis, 1),
        )
    halves = Window(size, kernel=2, dilation=size // 2)
    return Fit(with_axis(call.shape, axis, size // 2), ([Along(axis, halves)],))


def _over(call: Call, dim: int) -> Fit:
    sizes = per_sample(call.shape)
    return Fit(call.shape, ([Along(axis, Whole(sizes[axis])) for axis in call.axes(dim)],))


def _softmax(call: Call, args: Args) -> Fit:
    implicit = 0 if len(call.shape) in (0, 1, 3) else 1
    return _over(call, implicit if args.dim is None else args.dim)


def _softmax2d(call: Call, args: Args) -> Fit:
    call.spatial(2)
    return _over(call, -3)._replace(roles=call.channels_first(2))


def _dropout1d(call: Call, args: Args) -> Fit:
    call.spatial(1)
    return Fit(call.shape)


def _channel_dropout(least: int, call: Call, args: Args) -> Fit:
    if call.train and 0 < args.p < 1:
        call.need_axes(least)
    return Fit(call.shape)


def _in_place(run: Run) -> bool:
    return bool(getattr(run.args, "inplace", False))


def _pointwise_memory(keeps: memory.Rule, run: Run) -> Use:
    use = keeps(run)
    if use.shares or _in_place(run):
        return use._replace(shares=True, strides=run.input.strides)
    return memory.in_input_order(run, use)


def _keeps_either(run: Run) -> Use:
    """The gradient follows from the output too, so in place the input needs no copy."""
    return Use((OUTPUT if _in_place(run) else 0,))


def _keeps_input_and_a_step(run: Run) -> Use:
    return _keeps_either(run).plus(memory.own(run.input.bytes))


def _softmax_memory(run: Run) -> Use:
    """Asked for another dtype, it first casts its input."""
    return Use((OUTPUT,), passing=run.output.bytes * (run.input.itemsize != run.output.itemsize))


def _dropout_memory(run: Run, alike: slice = slice(0)) -> Use:
    """It multiplies by a mask of floats, which has no axes for those that are dropped `alike`."""
    if not (run.train and run.args.p):
        return memory.passed_on(run)
    return memory.own(run.input.bytes_without(alike) if run.args.p < 1 else 0)


def _alpha_dropout_memory(run: Run) -> Use:
    """It also adds a shift, which it makes from the mask."""
    use = _dropout_memory(run)
    return use._replace(passing=2 * use.passing)


def _channel_dropout_memory(unbatched: int | None, run: Run) -> Use:
    return _dropout_memory(run, slice(1 if len(run.input.sizes) == unbatched else 2, None))


def _pointwise(
    name: str,
    *params: Param,
    rule: Callable[[Call, Args], Fit] = _same_shape,
    keeps: memory.Rule = memory.KEEPS_INPUT,
    **traits: Any,
) -> LayerType:
    traits["memory"] = partial(_pointwise_memory, keeps)
    return LayerType(name, "Pointwise.", params, rule, pointwise=True, **traits)


def _number(name: str, default: float) -> Param:
    return Param(name, kinds.NUMBER, default)


_INPLACE = Param("inplace", kinds.TRUTH, False)
_DROP = (Param("p", kinds.PROBABILITY, 0.5), _INPLACE)
_FINITE = Kind("a finite number", lambda value: kinds.is_number(value) and isfinite(value))
_NOT_NEGATIVE = Kind("a finite number ≥ 0", lambda value: _FINITE.accepts(value) and value >= 0)
_SOFTMAX_DIM = (Param("dim", kinds.optional(kinds.INTEGER), None, aliases=("axis",)),)

_TYPES = [
    _pointwise("Identity", keeps_integers=True, function="copy", keeps=memory.passed_on),
    _pointwise("LogSigmoid", rule=_reordered, keeps=_keeps_input_and_a_step),
    *(
        _pointwise(name, function=name.lower(), keeps=memory.KEEPS_OUTPUT)
        for name in ("Sigmoid", "Tanh")
    ),
    _pointwise("Softsign", keeps=_keeps_input_and_a_step),
    _pointwise("Tanhshrink", keeps=lambda run: memory.own(run.input.bytes)),
    _pointwise("ReLU", _INPLACE, keeps_integers=True, function="relu", keeps=memory.KEEPS_OUTPUT),
    _pointwise("ReLU6", _INPLACE, keeps_integers=True, function="relu"),
    _pointwise("SELU", _INPLACE, keeps=_keeps_either),
    *(_pointwise(name, _INPLACE) for name in ("Mish", "Hardsigmoid", "Hardswish")),
    _pointwise("SiLU", _INPLACE, aliases=("swish",)),
    _pointwise("ELU", _number("alpha", 1.0), _INPLACE, keeps=_keeps_either),
    _pointwise("CELU", Param("alpha", kinds.NOT_ZERO, 1.0), _INPLACE, keeps=_keeps_either),
    _pointwise("GELU", Param("approximate", kinds.choice("none", "tanh"), "none")),
    _pointwise("Hardshrink", _number("lambd", 0.5)),
    _pointwise("Softshrink", Param("lambd", _NOT_NEGATIVE, 0.5)),
    _pointwise("Softplus", _number("beta", 1.0), _number("threshold", 20.0)),
    _pointwise(
        "LeakyReLU",
        _number("negative_slope", 0.01),
        _INPLACE,
        aliases=("lrelu",),
        keeps=_keeps_either,
    ),
    _pointwise(
        "Threshold",
        Param("threshold", kinds.NUMBER),
        Param("value", kinds.NUMBER),
        _INPLACE,
        keeps_integers=True,
    ),
    _pointwise(
        "Hardtanh",
        _number("min_val", -1.0),
        _number("max_val", 1.0),
        _INPLACE,
        rule=_ordered("min_val", "max_val", strictly=True),
        keeps_integers=True,
    ),
    _pointwise(
        "RReLU",
        Param("lower", _FINITE, 1 / 8),
        Param("upper", _FINITE, 1 / 3),
        _INPLACE,
        rule=_ordered("lower", "upper", strictly=False),
        keeps=_keeps_input_and_a_step,
    ),
    LayerType(
        "PReLU",
        "Pointwise, with a learned slope for all channels or for each.",
        (Param("num_parameters", kinds.COUNT, 1), _number("init", 0.25)),
        _prelu,
        memory=partial(_pointwise_memory, memory.KEEPS_INPUT),
        pointwise=True,
    ),
    LayerType(
        "GLU",
        "Gate one half of an axis with the other.",
        (Param("dim", kinds.INTEGER, -1, aliases=("axis",)),),
        _glu,
        memory=memory.KEEPS_INPUT,
    ),
    *(
        LayerType(
            name,
            "Normalise along one axis.",
            _SOFTMAX_DIM,
            _softmax,
            function=name.lower(),
            memory=keeps,
        )
        for name, keeps in (
            ("Softmax", _softmax_memory),
            ("Softmin", lambda run: Use((OUTPUT,), passing=run.input.bytes)),
            ("LogSoftmax", _softmax_memory),
        )
    ),
    LayerType(
        "Softmax2d", "Softmax over an image's channels.", (), _softmax2d, memory=memory.KEEPS_OUTPUT
    ),
    _pointwise("Dropout", *_DROP, function="copy", keeps=_dropout_memory),
    _pointwise("AlphaDropout", *_DROP, keeps=_alpha_dropout_memory),
    _pointwise("Dropout1d", *_DROP, rule=_dropout1d, keeps=partial(_channel_dropout_memory, 2)),
    *(
        _pointwise(
            name,
            *_DROP,
            rule=partial(_channel_dropout, least),
            keeps=partial(_channel_dropout_memory, unbatched),
        )
        # Dropout3d adds a batch axis of its own.
        for name, least, unbatched in (
            ("Dropout2d", 2, None),
            ("Dropout3d", 1, 4),
            ("FeatureAlphaDropout", 2, None),
        )
    ),
]
# The others need floats.
_OTHER_DTYPES: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(("Identity", "Sigmoid", "Tanh")),
    **{layer.name: None for layer in _TYPES if "Dropout" in layer.name},
    **dict.fromkeys(("ReLU", "ReLU6", "Threshold", "Softsign", "Tanhshrink"), INTEGER_DTYPES),
    "Hardtanh": INTEGER_DTYPES,
}
TYPES = [layer._replace(other_dtypes=_OTHER_DTYPES.get(layer.name, ())) for layer in _TYPES]
