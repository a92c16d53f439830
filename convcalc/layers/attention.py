"""Self-attention and the transformer encoder layer."""

from __future__ import annotations

from typing import Any

from convcalc.indexing.maps import Dense, Prefix, Whole
from convcalc.indexing.steps import Along
from convcalc.layers import checks, kinds
from convcalc.layers.declare import INFERRED, Args, Call, Fit, Kit, LayerType, Param
from convcalc.layers.dense import linear_weights
from convcalc.layers.kinds import Misfit
from convcalc.layers.recurrent import sequence_roles
from convcalc.shapes import elements, per_sample


def _attend(call: Call, args: Args, width_name: str, heads_name: str, prefix: str = "") -> Fit:
    roles = sequence_roles(call, args.batch_first)
    width, axis = checks.channels(call, args, width_name, -1), roles.index("S")
    checks.divides(getattr(args, heads_name), heads_name, width, width_name)
    length = per_sample(call.shape)[axis]
    steps = [
        Along(axis, Prefix(length) if args.causal else Whole(length)),
        Along(len(roles) - 1, Dense(width, width)),
    ]
    weights = linear_weights(3 * width, width, args.bias, f"{prefix}in_proj_")
    weights |= linear_weights(width, width, args.bias, f"{prefix}out_proj.")
    macs = elements(call.shape) * (4 * width + 2 * length)
    return Fit(call.shape, (steps,), weights, macs, roles=roles)


def _attention(call: Call, args: Args) -> Fit:
    fit, width = _attend(call, args, "embed_dim", "num_heads"), args.embed_dim
    for name in ("kdim", "vdim"):
        if getattr(args, name) not in (None, width):
            raise Misfit(f"in self-attention {name} must be embed_dim, {width}", f"remove {name}")
    extra = dict.fromkeys(["bias_k", "bias_v"] if args.add_bias_kv else [], (1, 1, width))
    return fit._replace(weights={**fit.weights, **extra})


def _encoder_layer(call: Call, args: Args) -> Fit:
    fit = _attend(call, args, "d_model", "nhead", "self_attn.")
    width, inner = args.d_model, args.dim_feedforward
    weights = {
        **fit.weights,
        **linear_weights(inner, width, args.bias, "linear1."),
        **linear_weights(width, inner, args.bias, "linear2."),
    }
    for norm in ("norm1", "norm2"):
        weights |= {
            f"{norm}.{name}": (width,) for name in ["weight", "bias"][: 1 + bool(args.bias)]
        }
    return fit._replace(weights=weights, macs=fit.macs + elements(call.shape) * 2 * inner)


def _future(torch: Kit, args: Args, x: Any) -> Any:
    length = x.shape[-2 if args.batch_first else 0]
    return torch.torch.ones(length, length, dtype=torch.torch.bool, device=x.device).triu(1)


def _attention_in_torch(torch: Kit, args: Args, x: Any) -> Any:
    mask = {"attn_mask": _future(torch, args, x)} if args.causal else {}
    return torch.module("causal")(x, x, x, need_weights=False, **mask)[0]


def _encoder_layer_in_torch(torch: Kit, args: Args, x: Any) -> Any:
    mask = {"src_mask": _future(torch, args, x)} if args.causal else {}
    return torch.module("causal")(x, **mask)


_BIAS = Param("bias", kinds.TRUTH, True)
_BATCH_FIRST = Param("batch_first", kinds.TRUTH, False)
_CAUSAL = Param("causal", kinds.FLAG, False, aliases=("is_causal",), keyword_only=True)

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
    ),
    LayerType(
        "TransformerEncoderLayer",
        "Self-attention and a feed-forward block; causal masks later positions.",
        (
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
        ),
        _encoder_layer,
        _encoder_layer_in_torch,
        aliases=("transformer_layer",),
    ),
]
