"""Linear and Embedding."""

from __future__ import annotations

from convcalc.indexing.maps import Dense, Repeat
from convcalc.indexing.steps import Along, Merge, Split, Step
from convcalc.layers import checks, kinds, memory
from convcalc.layers.declare import INFERRED, REQUIRED, Args, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import Run, Use
from convcalc.shapes import elements, per_sample, shape_text


def linear_weights(
    rows: int, columns: int, bias: bool, prefix: str = ""
) -> dict[str, tuple[int, ...]]:
    weights: dict[str, tuple[int, ...]] = {f"{prefix}weight": (rows, columns)}
    return weights | {f"{prefix}bias": (rows,)} if bias else weights


def _linear(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    size_in = checks.channels(call, args, "in_features", -1)
    size_out = call.infer(args, "out_features", size_in)
    shape = (*call.shape[:-1], size_out)
    steps = [Along(len(shape) - 1, Dense(size_in, size_out))]
    weights = linear_weights(size_out, size_in, args.bias)
    return Fit(shape, (steps,), weights, elements(shape) * size_in, roles="C")


def _embedding(call: Call, args: Args) -> Fit:
    count, width, rank = args.num_embeddings, args.embedding_dim, len(call.shape)
    if args.padding_idx is not None and not -count <= args.padding_idx < count:
        raise Misfit(f"padding_idx {args.padding_idx} is not among the {count} embeddings")
    steps: list[Step] = [Merge(rank, ()), Along(rank, Repeat(width))]
    return Fit((*call.shape, width), (steps,), {"weight": (count, width)})


def _embedding_bag(call: Call, args: Args) -> Fit:
    call.need_rank("NL")  # one axis would need offsets
    if args.mode == "max" and (args.scale_grad_by_freq or args.sparse):
        raise Misfit("mode max takes neither scale_grad_by_freq nor sparse", {"mode": "mean"})
    fit, width = _embedding(call, args), args.embedding_dim
    steps: list[Step] = [Along(1, Dense(per_sample(call.shape)[1], 1)), Split(1, ())]
    steps += [Merge(1, ()), Along(1, Repeat(width))]
    return Fit((call.shape[0], width), (steps,), fit.weights, roles="NP")


def _bilinear(call: Call, args: Args) -> Fit:
    call.need_axes(1)
    first = checks.channels(call, args, "in1_features", -1)
    leading, other = call.shape[:-1], call.shapes[1]
    if len(other) != len(call.shape) or other[:-1] != leading:
        raise Misfit(
            f"got {shape_text(call.shape)} and {shape_text(other)}, which may differ only on"
            " their last axis"
        )
    second = call.size(-1, other)
    if call.infer(args, "in2_features", second) != second:
        problem = f"got {shape_text(other)}, but in2_features needs {args.in2_features}"
        raise Misfit(problem, {"in2_features": second})
    size_out = args.out_features
    shape = (*leading, size_out)
    routes = [[Along(len(leading), Dense(size, size_out))] for size in (first, second)]
    weights = linear_weights(size_out, first, args.bias) | {"weight": (size_out, first, second)}
    return Fit(shape, routes, weights, elements(shape) * second * (first + 1), roles="C")


def _linear_memory(run: Run) -> Use:
    """All axes but the last become the rows of one matrix."""
    return memory.or_its_copy(0, run.input, not run.input.merges(slice(-1)), run.learns)


_OUT = (
    Param("out_features", kinds.COUNT, INFERRED, aliases=("out", "features", "units")),
    Param("bias", kinds.TRUTH, True),
)
_LINEAR = LayerType(
    "Linear",
    "A dense layer over the last axis.",
    (Param("in_features", kinds.COUNT, INFERRED, aliases=("in",)), *_OUT),
    _linear,
    bare=("out_features",),
    strict_dtype=True,
    memory=_linear_memory,
)

_TABLE = (Param("num_embeddings", kinds.COUNT), Param("embedding_dim", kinds.COUNT))
_PADDING_ID = Param("padding_idx", kinds.optional(kinds.INTEGER), None)
_SCALING = (
    Param("max_norm", kinds.optional(kinds.NUMBER), None),
    Param("norm_type", kinds.NUMBER, 2.0),
    Param("scale_grad_by_freq", kinds.FLAG, False),
)
_SPARSE = Param("sparse", kinds.FLAG, False)

TYPES = [
    _LINEAR._replace(aliases=("fc", "dense")),
    _LINEAR._replace(name="LazyLinear", params=_OUT, hidden=("in_features",), eager_name="Linear"),
    LayerType(
        "Bilinear",
        "A bilinear form of the last axes of two inputs.",
        (
            Param("in1_features", kinds.COUNT, INFERRED),
            Param("in2_features", kinds.COUNT, INFERRED),
            _OUT[0]._replace(default=REQUIRED),
            _OUT[1],
        ),
        _bilinear,
        memory=memory.keeps(0, 1),
        inputs=(2, 2),
        bare=("out_features",),
        strict_dtype=True,
    ),
    LayerType(
        "Embedding",
        "Look up a vector for each token id, as a new last axis.",
        (*_TABLE, _PADDING_ID, *_SCALING, _SPARSE),
        _embedding,
        memory=memory.KEEPS_INPUT,
        looks_up_ids=True,
        strict_dtype=True,
    ),
    LayerType(
        "EmbeddingBag",
        "Look up each row of token ids, and reduce its vectors to one. It takes no offsets.",
        (
            *_TABLE,
            *_SCALING,
            Param("mode", kinds.choice("sum", "mean", "max"), "mean"),
            _SPARSE,
            Param("include_last_offset", kinds.FLAG, False, keyword_only=True),
            _PADDING_ID._replace(keyword_only=True),
        ),
        _embedding_bag,
        looks_up_ids=True,
        strict_dtype=True,
    ),
]
