"""Linear and Embedding."""

from __future__ import annotations

from convcalc.indexing.maps import Dense, Repeat
from convcalc.indexing.steps import Along, Merge, Step
from convcalc.layers import checks, kinds
from convcalc.layers.declare import INFERRED, Args, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Misfit
from convcalc.shapes import elements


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
)

TYPES = [
    _LINEAR._replace(aliases=("fc", "dense")),
    _LINEAR._replace(name="LazyLinear", params=_OUT, hidden=("in_features",), eager_name="Linear"),
    LayerType(
        "Embedding",
        "Look up a vector for each token id, as a new last axis.",
        (
            Param("num_embeddings", kinds.COUNT),
            Param("embedding_dim", kinds.COUNT),
            Param("padding_idx", kinds.optional(kinds.INTEGER), None),
            Param("max_norm", kinds.optional(kinds.NUMBER), None),
            Param("norm_type", kinds.NUMBER, 2.0),
            Param("scale_grad_by_freq", kinds.FLAG, False),
            Param("sparse", kinds.FLAG, False),
        ),
        _embedding,
        looks_up_ids=True,
        strict_dtype=True,
    ),
]
