"""Rules for recurrence and attention, each as the one layer that a spec has."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convcalc.graph import TensorId
from convcalc.readers.ops.composites import repeated, started
from convcalc.readers.torch.executor import Executor
from convcalc.readers.torch.lowering import Lowering, hiding
from convcalc.readers.torch.operators import Named, OpCall
from convcalc.readers.torch.tensors import has_values, meta_tensor, tensors_in
from convcalc.shapes import per_sample

_GATES = {
    "lstm": ("LSTM", 4),
    "gru": ("GRU", 3),
    "rnn_tanh": ("RNN", 1),
    "rnn_relu": ("RNN", 1),
}


def _recurrent(executor: Executor, call: OpCall) -> Any:
    """The output and the final states. None for packed sequences, and for computed weights."""
    low, named, name = executor.low, call.named, call.sig.name
    if hasattr(named, "batch_sizes") or named.self.dim() != 3:
        return None
    x, first_states, (layer, gates) = named.self, list(tensors_in(named.hx)), _GATES[name]
    (rows, features), width = named.params[0].shape, named.params[1].size(1)
    args = vars(named) | {
        "input_size": features,
        "hidden_size": rows // gates,
        "proj_size": 0 if width == rows // gates else width,
        "bias": named.has_biases,
        "nonlinearity": "relu" if name == "rnn_relu" else "tanh",
    }
    _, fit = low.log.draft(layer, args, low.source(x))
    if [state.shape for state in first_states] != [state.shape for state in fit.states.values()]:
        return None
    source = low.weighted(layer, args, x, named.params, partial(_started, low, named, first_states))
    if source is None:
        return None
    sources = [source, *(TensorId(source.node, state) for state in fit.states)]
    backings = _by_torch(executor, call, source, call.tensors)
    if backings is None:
        # Torch computes with time outermost, and batch_first only transposes the result.
        axes = 0, int(named.batch_first)
        output = meta_tensor(per_sample(low.log.shapes[source]), x.dtype).transpose(*axes)
        states = [meta_tensor(state.shape, x.dtype) for state in first_states]
        backings = meta_tensor(output.shape, x.dtype).transpose(*axes), *states
    return tuple(executor.live(name, *pair) for pair in zip(sources, backings, strict=True))


def _started(low: Lowering, named: Named, states: list[Tensor], x: TensorId) -> TensorId:
    for state in filterfalse(low.is_live, states):
        low.count(low.tracker.value(state))
    live = [low.source(state) for state in states if low.is_live(state)]
    whole = not named.bidirectional and named.num_layers == 1
    return started(low.log, x, live, whole, named.batch_first)


def _by_torch(executor: Executor, call: OpCall, source: TensorId, operands: list[Tensor]) -> Any:
    """The real results, in a run that has values. Unless all types are one, the run needs them."""
    executor.afford(executor.low.log.shapes[source])
    if executor.compute:
        return executor.by_torch(call.op, call.args, call.kwargs)
    x = operands[0]
    alike = x.is_floating_point() and all(operand.dtype == x.dtype for operand in operands)
    if not alike or torch.is_autocast_enabled(executor.dry_runs.device.type):
        executor.need_values()
    return None


# Added before a softmax, this leaves a weight of exactly zero.
_BLOCKING = -1e9


def mask_kind(
    low: Lowering, mask: Tensor | None, lengths: tuple[int, int], true_hides: bool
) -> str:
    """What an attention mask is sure to hide: "nothing", the "future", or something "else".

    `lengths` are those of the queries and the keys.
    """
    if mask is None or low.is_live(mask):
        return "nothing"
    if low.tracker.is_random(mask):
        return "else"
    if lengths == (1, 1):
        return "future"
    if mask.is_floating_point() and not low.hides(mask):
        return "nothing"
    if not has_values(mask):
        return "else"
    hidden = mask <= _BLOCKING if mask.is_floating_point() else mask == true_hides
    dimmed = hiding(mask) if mask.is_floating_point() else hidden
    if not dimmed.any():
        return "nothing"
    if mask.shape[-2:] != lengths or lengths[0] != lengths[1]:
        return "else"
    future = torch.ones_like(hidden).triu(1)
    return "future" if (hidden == future).all() and (dimmed == future).all() else "else"


def scaled_dot_product(low: Lowering, call: Named) -> TensorId | None:
    query, key, mask = call.self, call.key, call.attn_mask
    if min(query.dim(), key.dim()) < 2:
        return None
    scores, lengths = (*query.shape[:-1], key.size(-2)), (query.size(-2), key.size(-2))
    if mask is not None:
        pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
        if mask.dim() > len(scores) or any(size not in (1, whole) for size, whole in pairs):
            return None
    hides = mask_kind(low, mask, lengths, true_hides=False)
    sources = [low.source(tensor) for tensor in (query, key, call.value)]
    grouped = getattr(call, "enable_gqa", False)  # new in torch 2.5
    if grouped and (copies := query.size(-3) // key.size(-3)) > 1:
        sources[1:] = [repeated(low.log, source, -3, copies) for source in sources[1:]]
    causal, square = call.is_causal or hides == "future", lengths[0] == lengths[1]
    args = {"is_causal": causal and square, "scale": call.scale}
    if mask is not None and (hides == "else" or low.is_live(mask)):
        sources.append(low.source(mask))
        args["false_hides"], known = (
            mask.dtype == torch.bool,
            low.is_known(mask) and not low.raises(mask, 1),
        )
    elif mask is not None:
        low.count(low.tracker.value(mask))
    if causal and not square:
        known = len(sources) == 3
        if known:
            sources.append(low.fixed_mask(torch.ones(lengths, dtype=torch.bool).tril()))
            args["false_hides"] = True
    if hides == "else" or (causal and not square):
        sources[1:3] = [low.log.masked(source, [-2], known) for source in sources[1:3]]
    return low.log.add("sdpa", args, *sources, stem="attention")


def _multi_head(executor: Executor, call: OpCall) -> Any:
    """The output and the attention weights. None unless it is self-attention."""
    low, named = executor.low, call.named
    x, mask, padding = named.self, named.attn_mask, named.key_padding_mask
    if not _is_plain(low, named):
        return None
    length, *batch, width = x.shape
    hides = mask_kind(low, mask, (length, length), true_hides=True)
    # Every query has the same row of padding, so it never hides just the future.
    padded = mask_kind(low, padding, (0, length), true_hides=True)
    if "else" in (hides, padded) or low.is_live(mask) or low.is_live(padding):
        return None  # its parts show what the masks hide
    args = {
        "embed_dim": width,
        "num_heads": named.num_heads,
        "dropout": named.dropout_p,
        "bias": named.in_proj_bias is not None,
        "add_bias_kv": named.bias_k is not None,
        "add_zero_attn": named.add_zero_attn,
        "causal": hides == "future",
    }

    weights = [named.in_proj_weight, named.in_proj_bias, named.bias_k, named.bias_v]
    weights += [named.out_proj_weight, named.out_proj_bias]
    source = low.weighted("MultiheadAttention", args, x, weights)
    if source is None:
        return None
    for bias in tensors_in([mask, padding]):
        low.count(low.tracker.value(bias))
    floats = [some for some in call.tensors if some.dtype != torch.bool]
    backings = _by_torch(executor, call, source, floats)
    if backings is None:
        heads = [] if named.average_attn_weights else [named.num_heads]
        keys = length + args["add_bias_kv"] + args["add_zero_attn"]
        shares = (
            meta_tensor((*batch, *heads, length, keys), x.dtype) if named.need_weights else None
        )
        backings = meta_tensor(x.shape, x.dtype), shares
    read = low.log.entries[source.node].sources
    return (
        executor.live(call.sig.name, source, backings[0]),
        executor.unknown("attention_weights", backings[1], read, shown=0),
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
    return _follows_hint(low, named) or (bool(_encoder(low)) and _is_bias(mask))


def _is_bias(mask: Tensor) -> bool:
    """Whether a mask may hold floats that are neither zero nor hide their entry."""
    return mask.is_floating_point() and (
        not has_values(mask) or bool(((mask != 0) & ~hiding(mask)).any())
    )


def _follows_hint(low: Lowering, named: Named) -> bool:
    """Whether the plain code takes `is_causal` at its word, though the mask says otherwise."""
    if not named.is_causal or named.need_weights or named.key_padding_mask is not None:
        return False
    return mask_kind(low, named.attn_mask, (len(named.self),) * 2, true_hides=True) != "future"


def hint_is_overruled(low: Lowering, named: Named) -> bool:
    """Whether inference runs a fused encoder layer whose mask shows more than the hint says.

    The reads of that kernel then include those of the plain code.
    """
    layer, mask = _encoder(low), named.attn_mask
    if not (layer and named.is_causal and mask is not None and low.is_known(mask)):
        return False
    attention = layer.self_attn
    return bool(
        type(layer).forward is nn.TransformerEncoderLayer.forward
        and torch.backends.mha.get_fastpath_enabled()
        and not (layer.training or torch.is_autocast_enabled() or _has_hooks(layer))
        and attention.batch_first
        and named.self.dim() == 3
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not (mask.tril().any() or _is_bias(mask))
    )


def _has_hooks(layer: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in layer.modules())


def _encoder(low: Lowering) -> nn.TransformerEncoderLayer | None:
    """The encoder layer whose attention is running."""
    callers = (call.module for call in low.log.stack[-2:-1])
    return next((m for m in callers if isinstance(m, nn.TransformerEncoderLayer)), None)


ATTENTION = "multi_head_attention_forward"
# Each gives the call's results, or None where it does not apply.
SEQUENCE_RULES: dict[str, Callable[[Executor, OpCall], Any]] = {
    **dict.fromkeys(_GATES, _recurrent),
    ATTENTION: _multi_head,
}


def unpacked(name: str, low: Lowering, named: Named) -> Callable[[], Any] | None:
    """What an operation on packed sequences does in plain operations, if all are equally long."""
    lengths = getattr(named, "lengths", getattr(named, "batch_sizes", None))
    if name not in _PACKED or lengths is None or not low.is_known(lengths):
        return None
    counts = lengths.tolist()
    return partial(_PACKED[name], named, counts[0], len(counts)) if len(set(counts)) == 1 else None


def _packed(named: Named, steps: int, batch: int) -> tuple[Tensor, Tensor]:
    x = named.self.transpose(0, 1) if named.batch_first else named.self
    if not 0 < steps <= len(x) or batch != x.size(1):
        raise RuntimeError(
            f"{batch} lengths of {steps} do not fit {len(x)} steps of {x.size(1)} samples"
        )
    return x[:steps].flatten(0, 1).clone(), torch.full((steps,), batch)


def _padded(named: Named, batch: int, steps: int) -> tuple[Tensor, Tensor]:
    x = named.self.unflatten(0, (steps, -1)).clone()
    if named.total_length > steps:
        x = F.pad(
            x, (*[0] * (2 * x.dim() - 1), named.total_length - steps), value=named.padding_value
        )
    return x.transpose(0, 1) if named.batch_first else x, torch.full((batch,), steps)


def _run_packed(layer: Any, named: Named, batch: int, steps: int) -> tuple[Tensor, ...]:
    x, _, *others = vars(named).values()
    output, *states = layer(x.unflatten(0, (steps, -1)), *others, False)
    return output.flatten(0, 1), *states


_PACKED: dict[str, Callable[[Named, int, int], Any]] = {
    "_pack_padded_sequence": _packed,
    "_pad_packed_sequence": _padded,
    **{name: partial(_run_packed, getattr(torch, name)) for name in _GATES},
}
