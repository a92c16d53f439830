"""Activations and dropout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Any

from convcalc.indexing.maps import Whole, Window
from convcalc.indexing.steps import Along
from convcalc.layers import checks, kinds
from convcalc.layers.declare import INTEGER_DTYPES, Args, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Kind, Misfit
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


def _pointwise(
    name: str, *params: Param, rule: Callable[[Call, Args], Fit] = _same_shape, **traits: Any
) -> LayerType:
    return LayerType(name, "Pointwise.", params, rule, pointwise=True, **traits)


def _number(name: str, default: float) -> Param:
    return Param(name, kinds.NUMBER, default)


_INPLACE = Param("inplace", kinds.TRUTH, False)
_DROP = (Param("p", kinds.PROBABILITY, 0.5), _INPLACE)
_FINITE = Kind("a finite number", lambda value: kinds.is_number(value) and isfinite(value))
_NOT_NEGATIVE = Kind("a finite number ≥ 0", lambda value: _FINITE.accepts(value) and value >= 0)
_SOFTMAX_DIM = (Param("dim", kinds.optional(kinds.INTEGER), None, aliases=("axis",)),)

_TYPES = [
    _pointwise("Identity", keeps_integers=True, function="copy"),
    _pointwise("LogSigmoid", rule=_reordered),
    *(_pointwise(name, function=name.lower()) for name in ("Sigmoid", "Tanh")),
    *map(_pointwise, ("Softsign", "Tanhshrink")),
    *(
        _pointwise(name, _INPLACE, keeps_integers=True, function="relu")
        for name in ("ReLU", "ReLU6")
    ),
    *(_pointwise(name, _INPLACE) for name in ("SELU", "Mish", "Hardsigmoid", "Hardswish")),
    _pointwise("SiLU", _INPLACE, aliases=("swish",)),
    _pointwise("ELU", _number("alpha", 1.0), _INPLACE),
    _pointwise("CELU", Param("alpha", kinds.NOT_ZERO, 1.0), _INPLACE),
    _pointwise("GELU", Param("approximate", kinds.choice("none", "tanh"), "none")),
    _pointwise("Hardshrink", _number("lambd", 0.5)),
    _pointwise("Softshrink", Param("lambd", _NOT_NEGATIVE, 0.5)),
    _pointwise("Softplus", _number("beta", 1.0), _number("threshold", 20.0)),
    _pointwise("LeakyReLU", _number("negative_slope", 0.01), _INPLACE, aliases=("lrelu",)),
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
    ),
    LayerType(
        "PReLU",
        "Pointwise, with a learned slope for all channels or for each.",
        (Param("num_parameters", kinds.COUNT, 1), _number("init", 0.25)),
        _prelu,
        pointwise=True,
    ),
    LayerType(
        "GLU",
        "Gate one half of an axis with the other.",
        (Param("dim", kinds.INTEGER, -1, aliases=("axis",)),),
        _glu,
    ),
    *(
        LayerType(name, "Normalise along one axis.", _SOFTMAX_DIM, _softmax, function=name.lower())
        for name in ("Softmax", "Softmin", "LogSoftmax")
    ),
    LayerType("Softmax2d", "Softmax over an image's channels.", (), _softmax2d),
    _pointwise("Dropout", *_DROP, function="copy"),
    _pointwise("AlphaDropout", *_DROP),
    _pointwise("Dropout1d", *_DROP, rule=_dropout1d),
    *(
        _pointwise(name, *_DROP, rule=partial(_channel_dropout, least))
        # Dropout3d adds a batch axis of its own.
        for name, least in (("Dropout2d", 2), ("Dropout3d", 1), ("FeatureAlphaDropout", 2))
    ),
]
# The others need floats.
_OTHER_DTYPES: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(("Identity", "Sigmoid", "Tanh")),
    **{layer.name: None for layer in _TYPES if "Dropout" in layer.name},
    **dict.fromkeys(("ReLU", "ReLU6", "Threshold", "Softsign", "Tanhshrink"), INTEGER_DTYPES),
    "Hardtanh": INTEGER_DTYPES[:-1],
}
TYPES = [layer._replace(other_dtypes=_OTHER_DTYPES.get(layer.name, ())) for layer in _TYPES]
