"""Operations that models call as functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from convcalc.errors import SpecError
from convcalc.indexing import strides
from convcalc.indexing.maps import Dense, Frames, Prefix, Shuffled, Whole, Window
from convcalc.indexing.steps import Along, Merge, Opaque, Permute, Route, Split, Step
from convcalc.layers import checks, conv, kinds, memory, merge
from convcalc.layers.causes import Wants
from convcalc.layers.declare import DIM, Args, Backend, Call, Fit, Function, LayerType, Order, Param
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import OUTPUT, Operand, Run, Use
from convcalc.layers.reduce import SUM
from convcalc.shapes import Shape, elements, per_sample, shape_text, with_axis

_CONVOLUTIONS = {layer.name: layer for layer in conv.TYPES}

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


def broadcast(call: Call, *shapes: Shape) -> Fit:
    return merge.elementwise(call.on(*shapes), Args())


def _numbers(args: Args) -> list[float]:
    return [number for number in (args.number, args.second_number) if number is not None]


def _pointwise(call: Call, args: Args) -> Fit:
    wanted, tensors = FUNCTIONS[args.function], len(call.shapes)
    least = _TENSORS_ONLY.get(args.function, 1)
    if tensors + len(_numbers(args)) != wanted or tensors < least:
        raise Misfit(f"{args.function} takes {wanted} operands, at least {least} of them inputs")
    if args.function == "clamp" and tensors == 2:
        raise Misfit("clamp takes two numbers or two more inputs")
    function = Function(args.function, (*[None] * tensors, *_numbers(args)))
    return broadcast(call, *call.shapes)._replace(function=function)


def _inputs_kept(run: Run) -> Use:
    return Use(tuple(range(len(run.inputs))))


def _power_kept(run: Run) -> Use:
    return Use((0, 1, OUTPUT) if run.inputs[-1].learns else (0, 1)) if run.inputs[1:] else Use((0,))


def _blend_kept(run: Run) -> Use:
    return Use((0, 1, 2) if run.inputs[-1].learns else (2,)) if run.inputs[2:] else Use()


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_WHOLE = "abs neg sign floor ceil round square add sub rsub mul pow maximum minimum clamp addcmul"
# What each keeps for backward. The others keep all their inputs.
_KEPT: dict[str, memory.Rule] = {
    **dict.fromkeys(("neg", "sign", "floor", "ceil", "round"), memory.KEEPS_NOTHING),
    **dict.fromkeys(("add", "sub", "rsub", *_COMPARISONS), memory.KEEPS_NOTHING),
    **dict.fromkeys(("exp", "expm1", "sqrt", "rsqrt", "reciprocal", "tan"), memory.KEEPS_OUTPUT),
    "mul": merge.factors_kept,
    "div": merge.quotient_kept,
    "pow": _power_kept,
    "lerp": _blend_kept,
    "addcmul": lambda run: merge.factors_kept(run, first=1),
}


def function_memory(name: str, run: Run) -> Use:
    """Of one of `FUNCTIONS`."""
    use = memory.in_input_order(run, _KEPT.get(name, _inputs_kept)(run))
    if name in _COMPARISONS:
        return use._replace(dtype="bool")
    return use if name.partition("_")[0] in _WHOLE.split() else use._replace(dtype="float32")


def _statistic_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    dim = tuple(range(backend.rank)) if args.dim in (None, (), []) else args.dim
    if args.function == "vector_norm":
        return backend.torch.linalg.vector_norm(x, args.ord, dim, keepdim=args.keepdim)
    options = {} if args.function == "logsumexp" else {"correction": args.correction}
    return getattr(backend.torch, args.function)(x, dim, keepdim=args.keepdim, **options)


def _cumsum(call: Call, args: Args) -> Fit:
    sizes = per_sample(call.shape)
    return Fit(call.shape, ([Along(axis, Prefix(sizes[axis])) for axis in call.axes(args.dim)],))


def _frames(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    axis, rank = call.axis(args.dim), len(call.shape)
    window = checks.fitting(Window(call.size(axis), args.size, args.step), axis, call)
    steps: list[Step] = [
        Along(axis, Frames(window)),
        Split(axis, (window.size_out, args.size)),
        Permute((*range(axis + 1), *range(axis + 2, rank + 1), axis + 1)),
    ]
    shape = (*with_axis(call.shape, axis, window.size_out), args.size)
    if not (call.order and call.order.axes) or call.order.overlaps:
        return Fit(shape, (steps,))
    # In memory the entries lie just inside their windows. Of two axes with equal strides, torch
    # takes the longer for the outer one.
    axes = call.order.axes
    place = axes.index(axis) + (args.step > 1 or args.size <= window.size_out)
    return Fit(
        shape, (steps,), order=Order((*axes[:place], rank, *axes[place:]), True, call.order.certain)
    )


def _frames_memory(run: Run) -> Use:
    steps, axis = list(run.input.strides), run.args.dim
    steps.append(steps[axis])
    steps[axis % len(run.input.sizes)] *= run.args.step
    return Use(shares=True, strides=tuple(steps))


def _matmul(call: Call, args: Args) -> Fit:
    left, right = call.shapes
    if not left or not right:
        raise Misfit("cannot matmul a scalar")
    first, second = (1, *left)[-max(len(left), 2) :], (*right, 1)[: max(len(right), 2)]
    if first[-1] != second[-2]:
        raise Misfit(
            f"cannot matmul {shape_text(left)} and {shape_text(right)}: {first[-1]} columns meet"
            f" {second[-2]} rows",
            Wants((*right[:-2], *right[-2:][::-1]), 1),
            Wants((*left[:-2], *left[-2:][::-1])),
            Wants((*left[:-1], second[-2])),
        )
    inner, rows, columns = call.size(-1), first[-2], second[-1]
    shape = (*broadcast(call, first[:-2], second[:-2]).shape, rows, columns)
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


def _batched(key: int | str, operand: Operand, batch: Sequence[int], needed: bool) -> Use:
    """A factor of a batched product, whose leading axes are broadcast and then viewed as one."""
    missing = len(batch) + 2 - len(operand.sizes)
    sizes, steps = (1,) * missing + operand.sizes, (0,) * missing + operand.strides
    spread = tuple(step * (size > 1) for size, step in zip(sizes[:-2], steps, strict=False))
    copied = strides.reshaped(batch, spread, [prod(batch)]) is None
    return memory.or_its_copy(key, operand, copied, needed)


def _matmul_memory(run: Run) -> Use:
    left, right = run.inputs
    if len(right.sizes) <= 2:
        copied = right.learns and not left.merges(slice(-1))
        return memory.or_its_copy(0, left, copied, right.learns).plus(Use((1,) * left.learns))
    if len(left.sizes) <= 2:
        copied = left.learns and prod(right.sizes[:-2]) > 1
        copied &= not right._replace(
            sizes=(*right.sizes[:-2], right.sizes[-1]),
            strides=(*right.strides[:-2], right.strides[-1]),
        ).merges(slice(None))
        return memory.or_its_copy(1, right, copied, left.learns).plus(Use((0,) * right.learns))
    batch = run.output.sizes[:-2]
    matrices = run.output.elements // prod(run.output.sizes[-2:])
    left, right = (one._replace(elements=matrices * prod(one.sizes[-2:])) for one in run.inputs)
    return _batched(0, left, batch, right.learns).plus(_batched(1, right, batch, left.learns))


def unfused_attention(run: Run, queries: int, keys: int, values: int, scores: int) -> Use:
    """Attention as two products and a softmax, which torch works out in float32 at least.

    The numbers count elements. Values are counted only where they have to be widened.
    """
    dropout = bool(run.unlisted.get("dropout_p") or (run.train and vars(run.args).get("dropout")))
    size, wide = run.input.itemsize, max(run.input.itemsize, 4)
    widened, output = (queries + keys + values) * (wide > size), run.output.elements
    # The scaled queries stay throughout. Beside them lie in turn:
    moments = [
        (keys + scores) * wide,  # the scaled keys and their product,
        scores * (2 + dropout) * wide,  # the scores, their softmax and a dropout mask,
        (scores + output) * (wide + size * (wide > size)),  # and the results, in both dtypes
    ]
    saved = queries + keys + values * (wide > size) + scores * (1 + 2 * dropout)
    passing = (widened + queries) * wide + max(moments) - run.output.bytes
    return Use(saved=saved * wide, passing=passing)


def _attend_memory(run: Run) -> Use:
    """Torch fuses attention where it can, but not for the gradient of a learned mask."""
    # A recorded call's own operands are not yet repeated for groups of heads, nor is its mask gone.
    key, value, mask = ("key", "value", "attn_mask") if "key" in run.unlisted else (1, 2, 3)
    operands: Mapping[Any, Any] = {**dict(enumerate(run.inputs)), **run.unlisted}
    three, hiding = (run.input, operands[key], operands[value]), operands.get(mask)
    unfused = _unfused_memory(run, value, operands[value])
    if (
        any(len(one.sizes) != 4 or one.strides[-1] != 1 for one in three)
        or len({(one.sizes[0], one.sizes[-1]) for one in three}) > 1
        or (len({one.sizes[1] for one in three}) > 1 and not run.unlisted.get("enable_gqa"))
        or run.unlisted.get("dropout_p")
        or (hiding and len(hiding.sizes) == 3)
    ):
        return unfused
    # It never holds the scores, but only their log-sum-exp for each query.
    queries = run.output.elements // run.output.sizes[-1]
    use = Use((0, key, value, OUTPUT)).plus(memory.own(queries * max(run.input.itemsize, 4)))
    if hiding:  # one of booleans is first made one of floats
        floats = memory.own(hiding.elements * run.input.itemsize)
        use = use.plus(Use((mask,)) if hiding.floats else floats)
    use = unfused._replace(passing=use.passing) if hiding and hiding.learns else use
    return memory.in_input_order(run._replace(inputs=[run.input]), use)


def _unfused_memory(run: Run, name: int | str, given: Operand) -> Use:
    """`given` has the values as the call got them, before any are repeated for groups of heads."""
    size, batch = run.input.itemsize, run.output.sizes[:-2]
    queries, keys, values = (one.elements for one in run.inputs[:3])
    scores = run.output.elements // run.output.sizes[-1] * given.sizes[-2]
    use = unfused_attention(run, queries, keys, values, scores)
    mask = run.output.sizes[-2] * given.sizes[-2] * size * run.args.is_causal
    use = use.plus(Use(passing=mask))
    if values != given.elements:
        use = use.plus(Use(saved=values * size * (size >= 4), passing=(keys + values) * size))
    elif size >= 4:
        use = use.plus(_batched(name, given, batch, True)._replace(passing=0))
    # A product may also copy an operand that it broadcasts.
    if any(prod(one.sizes[:-2]) < prod(batch) for one in run.inputs[:3]):
        return use._replace(holds_more=True, keeps_more=True)
    return use


def _attend(call: Call, args: Args) -> Fit:
    query, key, value, *masks = call.shapes
    if min(map(len, call.shapes[:3])) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
        raise Misfit(f"got {', '.join(map(shape_text, call.shapes))}, needs …×L×E, …×S×E and …×S×V")
    batch = broadcast(call, query[:-2], key[:-2], value[:-2]).shape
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
        for index, shape in enumerate(call.shapes[:3])
    ]
    for mask in masks:
        scores = (*batch, length, span)
        if broadcast(call, scores, mask).shape != scores:
            raise Misfit(
                f"the mask, {shape_text(mask)}, is larger than the scores, {shape_text(scores)}"
            )
        routes.append(
            [*merge.broadcast_steps(mask, scores), Along(len(batch) + 1, Dense(span, width))]
        )
    function = Function("attention", (0,) if args.false_hides else ())
    macs = elements(batch) * length * span * (call.size(-1) + width)
    cause = "it attends to later steps"
    return Fit((*batch, length, width), routes, macs=macs, leak_cause=cause, function=function)


def _attend_in_torch(
    backend: Backend, args: Args, query: Any, key: Any, value: Any, *masks: Any
) -> Any:
    masks = tuple(mask.bool() if args.false_hides else mask for mask in masks)
    return backend.F.scaled_dot_product_attention(
        query, key, value, *masks, is_causal=args.is_causal, scale=args.scale
    )


def _convolve(call: Call, args: Args) -> Fit:
    weight = tuple(call.size(axis, call.shapes[1]) for axis in range(len(call.shapes[1])))
    if not 3 <= len(weight) <= 5:
        raise Misfit(f"the weight, {shape_text(weight)}, needs 3 to 5 axes")
    channels = (weight[1] * args.groups, weight[0])[:: -1 if args.transposed else 1]
    layer = _CONVOLUTIONS[f"Conv{'Transpose' * args.transposed}{len(weight) - 2}d"]
    given = vars(args) | dict(zip(("in_channels", "out_channels"), channels, strict=True))
    given["kernel_size"] = weight[2:]
    inner = Call(layer, call.shapes[:1], call.train, call.time_axis)
    fit = layer.rule(inner, layer.checked(given, layer.rank))
    if call.shapes[2:] and call.shapes[2] != channels[1:]:
        raise Misfit(f"the bias, {shape_text(call.shapes[2])}, needs {channels[1]} entries")
    sizes = per_sample(fit.shape)
    kernels = [
        _kernel_route(per_sample(shape), sizes, args.transposed) for shape in call.shapes[1:]
    ]
    return fit._replace(routes=[*fit.routes, *kernels], weights={})


def _kernel_route(weight: Sequence[int], output: Sequence[int], transposed: bool) -> Route:
    """Each output channel reads its own part of a weight or a bias."""
    if transposed or len(output) < len(weight):
        return [Opaque(tuple(weight), tuple(output))]
    # Near the borders some taps meet only padding, which matters if the taps differ in their reads.
    steps: list[Step] = [Along(axis, Shuffled(weight[axis], 1)) for axis in range(2, len(weight))]
    steps += [Along(1, Dense(weight[1], 1))] if weight[1:] else [Merge(1, ())] * (len(output) - 1)
    steps.append(Permute((1, 0, *range(2, len(output)))))
    return steps + merge.broadcast_steps((1, output[1], *[1] * len(output[2:])), tuple(output))


def _convolve_in_torch(backend: Backend, args: Args, x: Any, weight: Any, bias: Any = None) -> Any:
    options = {name: getattr(args, name) for name in ("stride", "padding", "dilation", "groups")}
    if args.transposed:
        options["output_padding"] = args.output_padding
    name = f"conv{'_transpose' * args.transposed}{backend.rank - 2}d"
    return getattr(backend.F, name)(x, weight, bias, **options)


def _unused(call: Call, args: Args) -> Fit:
    return Fit((), (), {"weight": (args.count,)})


def _precomputed(call: Call, args: Args) -> Fit:
    return Fit(call.shape, macs=elements(call.shape) * args.terms)


def _precomputed_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    rows = x.unsqueeze(-1).expand((*[-1] * backend.rank, args.terms))
    return (rows @ backend.ones((args.terms, 1))).squeeze(-1)


CUMSUM = LayerType(
    "cumsum",
    "The running sum along one axis.",
    (DIM,),
    _cumsum,
    lambda backend, args, x: x.cumsum(args.dim),
    memory=memory.KEEPS_NOTHING,
    keeps_integers=True,
)
MATMUL = LayerType(
    "matmul",
    "The matrix product of two inputs.",
    (),
    _matmul,
    lambda backend, args, left, right: backend.torch.matmul(left, right),
    function="matmul",
    memory=_matmul_memory,
    inputs=(2, 2),
)

TYPES = [
    LayerType(
        "pointwise",
        "A pointwise function of torch, on the inputs and then the numbers: pointwise(pow, 2).",
        (
            Param("function", kinds.choice(*FUNCTIONS)),
            Param("number", kinds.optional(kinds.NUMBER), None),
            Param("second_number", kinds.optional(kinds.NUMBER), None),
        ),
        _pointwise,
        lambda backend, args, *inputs: getattr(backend.torch, args.function)(
            *inputs, *_numbers(args)
        ),
        inputs=(1, 3),
        memory=lambda run: function_memory(run.args.function, run),
        keeps_integers=True,
    ),
    LayerType(
        "statistic",
        "A variance, deviation, log-sum-exp or norm over the given axes, or over all.",
        (
            Param("function", kinds.choice(*STATISTICS)),
            *SUM.params,
            Param("correction", kinds.NUMBER, 1),
            Param("ord", kinds.NUMBER, 2),
        ),
        SUM.rule,
        _statistic_in_torch,
        memory=lambda run: Use((0,) if run.args.function == "var" else (0, OUTPUT)),
        other_dtypes=(),
    ),
    CUMSUM,
    LayerType(
        "frames",
        "Tensor.unfold: cut one axis into windows, whose entries go on a new last axis.",
        (
            DIM,
            Param("size", kinds.COUNT, letter="k"),
            Param("step", kinds.COUNT, 1, "s"),
        ),
        _frames,
        lambda backend, args, x: x.unfold(args.dim, args.size, args.step),
        keeps_integers=True,
        view=True,
        memory=_frames_memory,
    ),
    MATMUL,
    LayerType(
        "scaled_dot_product_attention",
        "Attention of a query, a key and a value. A fourth input is its mask.",
        (
            Param("is_causal", kinds.FLAG, False, aliases=("causal",)),
            Param("scale", kinds.optional(kinds.NUMBER), None),
            Param("false_hides", kinds.FLAG, False, keyword_only=True),
        ),
        _attend,
        _attend_in_torch,
        inputs=(3, 4),
        aliases=("sdpa",),
        attends=True,
        memory=_attend_memory,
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
        memory=conv.convolve_memory,
    ),
    LayerType(
        "unused",
        "Parameters that count but that no layer reads, such as an auxiliary head in eval mode.",
        (Param("count", kinds.COUNT),),
        _unused,
        lambda backend, args: backend.parameter((args.count,)).sum(),
        inputs=(0, 0),
        memory=memory.KEEPS_NOTHING,
    ),
    LayerType(
        "precomputed",
        "The MACs of work on weights and constants: so many terms for each element of its input.",
        (Param("terms", kinds.COUNT),),
        _precomputed,
        _precomputed_in_torch,
        memory=memory.passed_on,
    ),
]
