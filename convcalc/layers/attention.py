"""Self-attention and the transformer encoder layer."""

from __future__ import annotations

from typing import Any

from convcalc.indexing.maps import Dense, Prefix, Repeat, Whole
from convcalc.indexing.steps import Along
from convcalc.layers import checks, kinds
from convcalc.layers.declare import INFERRED, Args, Backend, Call, Fit, LayerType, Param
from convcalc.layers.dense import linear_weights
from convcalc.layers.kinds import Misfit
from convcalc.layers.recurrent import sequence_roles
from convcalc.shapes import elements, per_sample, shape_text, with_axis


def _projections(width: int, bias: bool, prefix: str) -> dict[str, tuple[int, ...]]:
    weights = linear_weights(3 * width, width, bias, f"{prefix}in_proj_")
    return weights | linear_weights(width, width, bias, f"{prefix}out_proj.")


def _scores(call: Call, args: Args, heads: int, keys: int) -> int:
    """torch holds the whole matrix of scores only where it has to drop some of them."""
    return 4 * elements(call.shape[:-1]) * heads * keys if call.train and args.dropout else 0


def _attend(call: Call, args: Args, width_name: str, heads_name: str, prefix: str = "") -> Fit:
    roles = sequence_roles(call, args.batch_first)
    width, axis = checks.channels(call, args, width_name, -1), roles.index("S")
    heads, length = getattr(args, heads_name), per_sample(call.shape)[axis]
    checks.divides(heads, heads_name, width, width_name)
    steps = [
        Along(axis, Prefix(length) if args.causal else Whole(length)),
        Along(len(roles) - 1, Whole(width)),
    ]
    macs = elements(call.shape) * (4 * width + 2 * length)
    scratch = 6 * elements(call.shape) + _scores(call, args, heads, length)
    scratch += 2 * length * length * args.causal
    weights = _projections(width, args.bias, prefix)
    advice = "it attends to later steps: mask them with causal=True"
    return Fit(
        call.shape, (steps,), weights, macs, roles=roles, scratch=scratch, leak_advice=advice
    )


def _attention(call: Call, args: Args) -> Fit:
    fit, width = _attend(call, args, "embed_dim", "num_heads"), args.embed_dim
    for name in ("kdim", "vdim"):
        if getattr(args, name) not in (None, width):
            raise Misfit(f"in self-attention {name} must be embed_dim, {width}", f"remove {name}")
    extra = dict.fromkeys(["bias_k", "bias_v"] if args.add_bias_kv else [], (1, 1, width))
    added_keys = bool(args.add_bias_kv) + bool(args.add_zero_attn)
    macs = fit.macs + 2 * elements(call.shape) * added_keys
    return fit._replace(weights={**fit.weights, **extra}, macs=macs)


def _encoder_layer(call: Call, args: Args) -> Fit:
    fit = _attend(call, args, "d_model", "nhead", "self_attn.")
    width, inner = args.d_model, args.dim_feedforward
    weights = {
        **fit.weights,
        **linear_weights(inner, width, args.bias, "linear1."),
        **linear_weights(width, inner, args.bias, "linear2."),
    }
    return fit._replace(
        weights=weights | _norms(args, "norm1", "norm2"),
        macs=fit.macs + elements(call.shape) * 2 * inner,
        scratch=fit.scratch + elements(call.shape[:-1]) * 2 * inner,
    )


def _norms(args: Args, *norms: str) -> dict[str, tuple[int, ...]]:
    names = ["weight", "bias"][: 1 + bool(args.bias)]
    return {f"{norm}.{name}": (args.d_model,) for norm in norms for name in names}


def _decoder_layer(call: Call, args: Args) -> Fit:
    fit, memory = _encoder_layer(call, args), call.shapes[1]
    axis, width = fit.roles.index("S"), args.d_model
    if len(memory) != len(call.shape) or with_axis(memory, axis) != with_axis(call.shape, axis):
        raise Misfit(
            f"got {shape_text(call.shape)} and a memory of {shape_text(memory)}, which may differ"
            f" only in length, on axis {axis}",
            "give both the same batch and width, and check batch_first",
        )
    length, remembered = per_sample(call.shape)[axis], per_sample(memory)[axis]
    steps = [
        Along(axis, Dense(remembered, 1)),
        Along(axis, Repeat(length)),
        Along(len(memory) - 1, Whole(width)),
    ]
    cross = _projections(width, args.bias, "multihead_attn.")
    return fit._replace(
        routes=(*fit.routes, steps),
        weights={**fit.weights, **cross, **_norms(args, "norm3")},
        macs=fit.macs
        + 2 * (elements(call.shape) * (width + remembered) + elements(memory) * width),
        scratch=fit.scratch + _scores(call, args, args.nhead, remembered),
    )


def _future(backend: Backend, args: Args, x: Any) -> Any:
    length = x.shape[-2 if args.batch_first else 0]
    return backend.torch.ones(length, length, dtype=backend.torch.bool, device=x.device).triu(1)


def _attention_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    mask = {"attn_mask": _future(backend, args, x)} if args.causal else {}
    return backend.module("causal")(x, x, x, need_weights=False, **mask)[0]


def _encoder_layer_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    mask = {"src_mask": _future(backend, args, x)} if args.causal else {}
    return backend.module("causal")(x, **mask)


def _decoder_layer_in_torch(backend: Backend, args: Args, x: Any, memory: Any) -> Any:
    mask = {"tgt_mask": _future(backend, args, x)} if args.causal else {}
    return backend.module("causal")(x, memory, **mask)


_BIAS = Param("bias", kinds.TRUTH, True)
_BATCH_FIRST = Param("batch_first", kinds.TRUTH, False)
_CAUSAL = Param("causal", kinds.FLAG, False, aliases=("is_causal",), keyword_only=True)
_TRANSFORMER = (
    Param("d_model", kinds.COUNT, INFERRED),
    Param("nhead", kinds.COUNT, aliases=("heads",)),
    Param("dim_feedforward", kinds.COUNT, 2048),
    Param("dropout", kinds.PROBABILITY, 0.1),
    Param("activation", kinds.choice("relu", "gelu"), "relu"),
    Param("layer_norm_eps", kinds.NUMBER, 1e-5),
    _BATCH_FIRST,
    Param("norm_first", kinds.TRUTH, False),
    _BIAS,
    _CAUSAL,
)

TYPES = [
    LayerType(
        "MultiheadAttention",
        "Self-attention; causal masks later positions.",
        (
            Param("embed_dim", kinds.COUNT, INFERRED),
            Param("num_heads", kinds.COUNT, aliases=("heads",)),
            Param("dropout", kinds.PROBABILITY, 0.0),
            _BIAS,
            Param("add_bias_kv", kinds.TRUTH, False),
            Param("add_zero_attn", kinds.TRUTH, False),
            Param("kdim", kinds.optional(kinds.COUNT), None),
            Param("vdim", kinds.optional(kinds.COUNT), None),
            _BATCH_FIRST,
            _CAUSAL,
        ),
        _attention,
        _attention_in_torch,
        aliases=("attention", "self_attention", "mha"),
        strict_dtype=True,
    ),
    LayerType(
        "TransformerEncoderLayer",
        "Self-attention and a feed-forward block; causal masks later positions.",
        _TRANSFORMER,
        _encoder_layer,
        _encoder_layer_in_torch,
        aliases=("transformer_layer",),
        strict_dtype=True,
    ),
    LayerType(
        "TransformerDecoderLayer",
        "As the encoder layer, and attending to a second input, the memory.",
        _TRANSFORMER,
        _decoder_layer,
        _decoder_layer_in_torch,
        inputs=(2, 2),
        strict_dtype=True,
    ),
]
