"""Torch's recurrent operators and multi-head attention, each as the one layer that a spec has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from convcalc.graph import TensorId
from convcalc.readers.torch.ghosts import has_values, hollow, tensors_in
from convcalc.readers.torch.lowering import Lowering, hiding
from convcalc.readers.torch.products import mask_kind
from convcalc.readers.torch.results import Results
from convcalc.readers.torch.signatures import Call, Named
from convcalc.shapes import per_sample

_RECURRENT = {
    "lstm": ("LSTM", 4),
    "gru": ("GRU", 3),
    "rnn_tanh": ("RNN", 1),
    "rnn_relu": ("RNN", 1),
}


def _recurrent(results: Results, call: Call) -> Any:
    """The output and the final states. None for packed sequences, and for computed weights."""
    low, named, name = results.low, call.named, call.sig.name
    if hasattr(named, "batch_sizes") or named.self.dim() != 3:
        return None
    x, first_states, (layer, gates) = named.self, list(tensors_in(named.hx)), _RECURRENT[name]
    (rows, features), width = named.params[0].shape, named.params[1].size(1)
    args = vars(named) | {
        "input_size": features,
        "hidden_size": rows // gates,
        "proj_size": 0 if width == rows // gates else width,
        "bias": named.has_biases,
        "nonlinearity": "relu" if name == "rnn_relu" else "tanh",
    }
    _, fit = low.tape.draft(layer, args, low.source(x))
    if [state.shape for state in first_states] != [state.shape for state in fit.states.values()]:
        return None
    source = low.weighted(
        layer, args, x, named.params, lambda x: low.also_reading("first_state", x, first_states)
    )
    if source is None:
        return None
    sources = [source, *(TensorId(source.node, state) for state in fit.states)]
    twins = _by_torch(results, call, source, call.tensors)
    if twins is None:
        # Torch computes with time outermost, and batch_first only transposes the result.
        axes = 0, int(named.batch_first)
        output = hollow(per_sample(low.tape.shapes[source]), x.dtype).transpose(*axes)
        states = [hollow(state.shape, x.dtype) for state in first_states]
        twins = hollow(output.shape, x.dtype).transpose(*axes), *states
    return tuple(results.live(name, *pair) for pair in zip(sources, twins, strict=True))


def _by_torch(results: Results, call: Call, source: TensorId, operands: list[Tensor]) -> Any:
    """The real results, in a run that has values. Unless all types are one, the run needs them."""
    results.afford(results.low.tape.shapes[source])
    if results.compute:
        return results.by_torch(call.op, call.args, call.kwargs)
    x = operands[0]
    alike = x.is_floating_point() and all(operand.dtype == x.dtype for operand in operands)
    if not alike or torch.is_autocast_enabled(results.miniatures.device.type):
        results.need_values()
    return None


def _attention(results: Results, call: Call) -> Any:
    """The output and the attention weights. None unless it is self-attention."""
    low, named = results.low, call.named
    x, mask, padding = named.self, named.attn_mask, named.key_padding_mask
    if not _is_plain(low, named):
        return None
    length, *batch, width = x.shape
    hides = mask_kind(low, mask, (length, length), true_hides=True)
    # Every query has the same row of padding, so it never hides just the future.
    padded = mask_kind(low, padding, (0, length), true_hides=True)
    args = {
        "embed_dim": width,
        "num_heads": named.num_heads,
        "dropout": named.dropout_p,
        "bias": named.in_proj_bias is not None,
        "add_bias_kv": named.bias_k is not None,
        "add_zero_attn": named.add_zero_attn,
        "causal": hides == "future",
    }

    def with_masks(source: TensorId) -> TensorId:
        source = low.also_reading("attention_mask", source, [mask, padding])
        return low.tape.masked(source, [0]) if "else" in (hides, padded) else source

    weights = [named.in_proj_weight, named.in_proj_bias, named.bias_k, named.bias_v]
    weights += [named.out_proj_weight, named.out_proj_bias]
    source = low.weighted("MultiheadAttention", args, x, weights, with_masks)
    if source is None:
        return None
    floats = [some for some in call.tensors if some.dtype != torch.bool]
    twins = _by_torch(results, call, source, floats)
    if twins is None:
        heads = [] if named.average_attn_weights else [named.num_heads]
        keys = length + args["add_bias_kv"] + args["add_zero_attn"]
        shares = hollow((*batch, *heads, length, keys), x.dtype) if named.need_weights else None
        twins = hollow(x.shape, x.dtype), shares
    read = low.tape.entries[source.node].sources
    return (
        results.live(call.sig.name, source, twins[0]),
        results.unknown("attention_weights", twins[1], read, shown=0),
    )


def _is_plain(low: Lowering, named: Named) -> bool:
    """Whether it is self-attention in a form that torch accepts and the layer describes."""
    x, mask, padding = named.self, named.attn_mask, named.key_padding_mask
    if not x is named.key is named.value or x.dim() not in (2, 3):
        return False
    if named.use_separate_proj_weight or named.static_k is not None or named.static_v is not None:
        return False
    length, *batch, width = x.shape
    return (
        width == named.embed_dim_to_check
        and (not named.is_causal if mask is None else mask.shape == (length, length))
        and (padding is None or padding.shape == (*batch, length))
        and not any(map(low.has_zeros, (named.in_proj_weight, named.out_proj_weight)))
    )


def kernels_may_differ(low: Lowering, named: Named) -> bool:
    """Whether torch's fused self-attention would hide other positions than the code we record.

    Torch takes the fused kernel in eval mode without gradients. It ignores the `is_causal` hint,
    which the plain code follows in place of the mask. In an encoder layer it also hides every
    entry at which a mask of floats is not zero.
    """
    x, mask = named.self, named.attn_mask
    if mask is None or named.training or not x is named.key is named.value:
        return False
    if named.is_causal and mask_kind(low, mask, (len(x), len(x)), true_hides=True) != "future":
        return True
    encoder = any(isinstance(f.module, nn.TransformerEncoderLayer) for f in low.tape.stack[-2:-1])
    if not encoder or not mask.is_floating_point():
        return False
    return not has_values(mask) or bool(((mask != 0) & ~hiding(mask)).any())


ATTENTION = "multi_head_attention_forward"
# Each gives the call's results, or None where it does not apply.
RULES: dict[str, Callable[[Results, Call], Any]] = {
    **dict.fromkeys(_RECURRENT, _recurrent),
    ATTENTION: _attention,
}
