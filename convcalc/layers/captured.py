"""Operations that models call as functions, and the types that only a recording can hold."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from convcalc.errors import SpecError
from convcalc.indexing.maps import Dense, Masked, Prefix, Shuffled, Whole
from convcalc.indexing.steps import Along, Merge, Opaque, Split, Step
from convcalc.layers import conv, kinds, merge, reduce
from convcalc.layers.declare import Args, Call, Fit, Kit, LayerType, Param, cannot_rebuild
from convcalc.layers.kinds import Kind, Misfit
from convcalc.shapes import Shape, elements, per_sample, shape_text

_KNOWN: dict[str, LayerType] = {
    layer.name: layer for family in (conv, merge, reduce) for layer in family.TYPES
}

# Functions of torch, by how many operands each takes.
_OPERANDS = {
    1: "abs neg sign exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal sin cos tan atan"
    " erf floor ceil round",
    2: "add sub rsub mul div pow maximum minimum atan2 clamp_min clamp_max eq ne lt le gt ge",
    3: "clamp lerp addcmul",
}
FUNCTIONS = {name: count for count, names in _OPERANDS.items() for name in names.split()}
_TENSORS_ONLY = {"maximum": 2, "minimum": 2, "atan2": 2, "lerp": 2, "addcmul": 3}
STATISTICS = ("var", "std", "logsumexp", "vector_norm")


def _broadcast(call: Call, *shapes: Shape) -> Fit:
    together = Call(call.layer, shapes, call.train, None)
    return _KNOWN["add"].rule(together, Args())


def _pointwise(call: Call, args: Args) -> Fit:
    wanted, tensors = FUNCTIONS[args.function], len(call.shapes)
    least = _TENSORS_ONLY.get(args.function, 1)
    if tensors + len(args.numbers) != wanted or tensors < least:
        raise Misfit(f"{args.function} takes {wanted} operands, at least {least} of them inputs")
    if args.function == "clamp" and tensors == 2:
        raise Misfit("clamp takes two numbers or two more inputs")
    return _broadcast(call, *call.shapes)


def _statistic_in_torch(torch: Kit, args: Args, x: Any) -> Any:
    dim = tuple(range(torch.rank)) if args.dim in (None, (), []) else args.dim
    if args.function == "vector_norm":
        return torch.torch.linalg.vector_norm(x, args.ord, dim, keepdim=args.keepdim)
    options = {} if args.function == "logsumexp" else {"correction": args.correction}
    return getattr(torch.torch, args.function)(x, dim, keepdim=args.keepdim, **options)


def _cumsum(call: Call, args: Args) -> Fit:
    sizes = per_sample(call.shape)
    return Fit(call.shape, ([Along(axis, Prefix(sizes[axis])) for axis in call.axes(args.dim)],))


def _matmul(call: Call, args: Args) -> Fit:
    left, right = call.shapes
    if not left or not right:
        raise Misfit("cannot matmul a scalar", "use mul")
    first, second = (1, *left)[-max(len(left), 2) :], (*right, 1)[: max(len(right), 2)]
    if first[-1] != second[-2]:
        raise Misfit(
            f"cannot matmul {shape_text(left)} and {shape_text(right)}: {first[-1]} columns meet"
            f" {second[-2]} rows",
            "transpose one of them, or match those sizes",
        )
    inner, rows, columns = call.size(-1), first[-2], second[-1]
    shape = (*_broadcast(call, first[:-2], second[:-2]).shape, rows, columns)
    rank, sizes = len(shape), per_sample(shape)
    routes: list[list[Step]] = [
        [
            *[Merge(0, ())] * (len(left) == 1),
            *merge.broadcast_steps(first, (*shape[:-1], inner)),
            Along(rank - 1, Dense(inner, sizes[-1])),
        ],
        [
            *[Merge(1, ())] * (len(right) == 1),
            *merge.broadcast_steps(second, (*shape[:-2], inner, columns)),
            Along(rank - 2, Dense(inner, sizes[-2])),
        ],
    ]
    dropped = [rank - 1] * (len(right) == 1) + [rank - 2] * (len(left) == 1)
    return Fit(
        tuple(size for axis, size in enumerate(shape) if axis not in dropped),
        [[*route, *(Split(axis, ()) for axis in dropped)] for route in routes],
        macs=elements(shape) * inner,
    )


def _attend(call: Call, args: Args) -> Fit:
    query, key, value = call.shapes
    if min(map(len, call.shapes)) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
        raise Misfit(
            f"got {', '.join(map(shape_text, call.shapes))}, needs …×L×E, …×S×E and …×S×V",
            "give the query, the key and the value, each with its features last",
        )
    batch = _broadcast(call, query[:-2], key[:-2], value[:-2]).shape
    length, span, width = call.size(-2), call.size(-2, key), call.size(-1, value)
    if args.is_causal and length != span:
        raise SpecError("is_causal is supported only where queries and keys are equally many")
    along = Along(len(batch), Prefix(span) if args.is_causal else Whole(span, length))
    routes = [
        [
            *merge.broadcast_steps(shape, (*batch, *shape[-2:])),
            Along(len(batch) + 1, Dense(call.size(-1, shape), width)),
            *[along] * (index > 0),
        ]
        for index, shape in enumerate(call.shapes)
    ]
    macs = elements(batch) * length * span * (call.size(-1) + width)
    return Fit((*batch, length, width), routes, macs=macs)


def _convolve(call: Call, args: Args) -> Fit:
    weight = per_sample(call.shapes[1])
    if not 3 <= len(weight) <= 5:
        raise Misfit(f"the weight, {shape_text(weight)}, needs 3 to 5 axes")
    channels = (weight[1] * args.groups, weight[0])[:: -1 if args.transposed else 1]
    layer = _KNOWN[f"Conv{'Transpose' * args.transposed}{len(weight) - 2}d"]
    given = vars(args) | dict(zip(("in_channels", "out_channels"), channels, strict=True))
    given["kernel_size"] = weight[2:]
    inner = Call(layer, call.shapes[:1], call.train, call.time_axis)
    fit = layer.rule(inner, layer.checked(given, layer.rank))
    if call.shapes[2:] and call.shapes[2] != channels[1:]:
        raise Misfit(f"the bias, {shape_text(call.shapes[2])}, needs {channels[1]} entries")
    kernels = [[Opaque(per_sample(shape), per_sample(fit.shape))] for shape in call.shapes[1:]]
    return fit._replace(routes=[*fit.routes, *kernels], weights={})


def _convolve_in_torch(torch: Kit, args: Args, x: Any, weight: Any, bias: Any = None) -> Any:
    options = {name: getattr(args, name) for name in ("stride", "padding", "dilation", "groups")}
    if args.transposed:
        options["output_padding"] = args.output_padding
    name = f"conv{'_transpose' * args.transposed}{torch.rank - 2}d"
    return getattr(torch.F, name)(x, weight, bias, **options)


def _unused(call: Call, args: Args) -> Fit:
    return Fit((), (), {"weight": (args.count,)})


def _recorded(name: str, rule: Callable[[Call, Args], Fit], *params: Param) -> LayerType:
    """A type that is in no spec, and has no torch form."""
    summary = "Recorded from a model."
    return LayerType(name, summary, params, rule, cannot_rebuild, inputs=(0, None), integers="pass")


_SHAPE = Param("shape", kinds.SIZES)


@cache
def opaque(name: str) -> LayerType:
    """An operation with no rule: its shape is torch's, and any output may read any input."""

    def rule(call: Call, args: Args) -> Fit:
        sizes = per_sample(args.shape)
        return Fit(tuple(args.shape), [[Opaque(per_sample(s), sizes)] for s in call.shapes])

    return _recorded(name, rule, _SHAPE)


@cache
def elementwise(name: str) -> LayerType:
    """An operation that torch declares pointwise, in a form that `pointwise` cannot spell."""
    return _recorded(name, lambda call, args: _broadcast(call, *call.shapes))


@cache
def reduction(name: str) -> LayerType:
    return _recorded(name, _KNOWN["sum"].rule, *_KNOWN["sum"].params)


@cache
def shuffled(name: str) -> LayerType:
    """An operation that may read any entries along `dims`, and leaves the other axes alone."""

    def rule(call: Call, args: Args) -> Fit:
        before, after = per_sample(call.shape), per_sample(args.shape)
        steps = [Along(axis, Shuffled(before[axis], after[axis])) for axis in args.dims]
        return Fit(tuple(args.shape), (steps,))

    return _recorded(name, rule, _SHAPE, Param("dims", kinds.INTEGERS))


def _masked(call: Call, args: Args) -> Fit:
    sizes = per_sample(call.shape)
    return Fit(call.shape, ([Along(axis, Masked(sizes[axis])) for axis in args.dims],))


MASKED = _recorded("mask", _masked, Param("dims", kinds.INTEGERS))


def failing(name: str, problem: str) -> LayerType:
    """The place where a model raised."""

    def rule(call: Call, args: Args) -> NoReturn:
        raise Misfit(problem)

    return _recorded(name, rule)


_NUMBERS = Kind(
    "a list of numbers", lambda v: isinstance(v, tuple | list) and all(map(kinds.is_number, v))
)

TYPES = [
    LayerType(
        "pointwise",
        "A pointwise function of torch, on the inputs and then the numbers: pointwise(pow, 2).",
        (
            Param("function", kinds.choice(*FUNCTIONS)),
            Param("numbers", _NUMBERS, (), variadic=True),
        ),
        _pointwise,
        lambda torch, args, *inputs: getattr(torch.torch, args.function)(*inputs, *args.numbers),
        inputs=(1, 3),
        integers="pass",
    ),
    LayerType(
        "statistic",
        "A variance, deviation, log-sum-exp or norm over the given axes, or over all.",
        (
            Param("function", kinds.choice(*STATISTICS)),
            *_KNOWN["sum"].params,
            Param("correction", kinds.NUMBER, 1),
            Param("ord", kinds.NUMBER, 2),
        ),
        _KNOWN["sum"].rule,
        _statistic_in_torch,
    ),
    LayerType(
        "cumsum",
        "The running sum along one axis.",
        (Param("dim", kinds.INTEGER, aliases=("axis",)),),
        _cumsum,
        lambda torch, args, x: x.cumsum(args.dim),
        integers="pass",
    ),
    LayerType(
        "matmul",
        "The matrix product of two inputs.",
        (),
        _matmul,
        lambda torch, args, left, right: torch.torch.matmul(left, right),
        inputs=(2, 2),
    ),
    LayerType(
        "scaled_dot_product_attention",
        "Attention of a query, a key and a value.",
        (
            Param("is_causal", kinds.FLAG, False, aliases=("causal",)),
            Param("scale", kinds.optional(kinds.NUMBER), None),
        ),
        _attend,
        lambda torch, args, *inputs: torch.F.scaled_dot_product_attention(
            *inputs, is_causal=args.is_causal, scale=args.scale
        ),
        inputs=(3, 3),
        aliases=("sdpa",),
    ),
    LayerType(
        "convolve",
        "Convolve the first input with the second as its weight, and a third as its bias.",
        (
            Param("stride", kinds.ONE_OR_MORE, 1, "s"),
            Param("padding", kinds.or_words(kinds.ONE_OR_MORE, "same", "valid"), 0, "p"),
            Param("dilation", kinds.ONE_OR_MORE, 1, "d"),
            Param("groups", kinds.COUNT, 1, "g"),
            Param("transposed", kinds.FLAG, False),
            Param("output_padding", kinds.ONE_OR_MORE, 0, "op"),
        ),
        _convolve,
        _convolve_in_torch,
        inputs=(2, 3),
    ),
    LayerType(
        "unused",
        "Parameters that count but that no layer reads, such as an auxiliary head in eval mode.",
        (Param("count", kinds.COUNT),),
        _unused,
        lambda torch, args: torch.parameter((args.count,)).sum(),
        inputs=(0, 0),
    ),
]
