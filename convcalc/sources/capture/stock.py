"""torch.nn's own layers, read from their attributes, so that each is the row a spec would have."""

from __future__ import annotations

from functools import cache
from itertools import cycle
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from convcalc import layers
from convcalc.graph import Source
from convcalc.layers.declare import LayerType
from convcalc.sources.capture.ghosts import mapped, tensors_in
from convcalc.sources.capture.lowering import Lowering
from convcalc.sources.capture.prediction import predicted_of_module
from convcalc.sources.capture.products import mask_kind
from convcalc.sources.capture.results import Results
from convcalc.sources.capture.tape import Rejected
from convcalc.sources.capture.views import SAME

# Views, and a layer made of others, show more when their own code runs.
_LEFT_TO_RUN = ("Flatten", "Unflatten", "TransformerEncoderLayer")
_METHODS = ("forward", "_conv_forward", "_apply_instance_norm")


@cache
def layer_of(kind: type) -> LayerType | None:
    """The layer type of a class that computes just what torch's own does."""
    stock = next(base for base in kind.__mro__ if getattr(nn, base.__name__, None) is base)
    layer = layers.BY_NAME.get(layers.folded(stock.__name__))
    if not layer or layer.name != stock.__name__ or layer.hidden or layer.name in _LEFT_TO_RUN:
        return None
    same = all(getattr(kind, name, None) is getattr(stock, name, None) for name in _METHODS)
    return layer if same else None


def forward(
    results: Results, layer: LayerType, module: nn.Module, inputs: Any, more: dict[str, Any]
) -> Any:
    """Stands in for the module's own, which runs if the layer type cannot describe the call."""
    own = type(module).forward
    with torch._C.DisableTorchFunction():
        live = bool(inputs) and results.low.is_live(inputs[0])
        if live and layer.integers == "need":
            results.need_ids(inputs[0])
        try:
            source = _lowered(results.low, layer, module, inputs, more) if live else None
        except Rejected as rejected:
            if rejected.certain:
                raise
            source = None
        if source is not None:
            with torch._C._DisableTorchDispatch():
                return _returned(results, layer, module, inputs, more, source)
    return own(module, *inputs, **more)


def _lowered(
    low: Lowering, layer: LayerType, module: nn.Module, inputs: Any, more: dict[str, Any]
) -> Source | None:
    x, args = inputs[0], _arguments(layer, module)
    first_states = list(tensors_in((inputs[1:], more))) if isinstance(module, nn.RNNBase) else []
    if isinstance(module, nn.MultiheadAttention):
        args["causal"] = _is_causal(low, module, inputs, more)
        if args["causal"] is None:
            return None
    elif isinstance(module, nn.RNNBase):
        if any(map(low.is_live, first_states)):
            return None
    elif inputs[1:] or more:
        return None
    if "track_running_stats" in args:
        tracked = module.running_mean is not None
        if module.training != low.tape.train or tracked != args["track_running_stats"]:
            return None
        if low.is_live(module.running_mean) or low.is_live(module.running_var):
            return None
    if layer.integers == "need" and low.source(x) not in low.tape.raw:
        return None
    _, fit = low.tape.draft(layer, args, low.source(x))
    weights = [attrgetter(name)(module) for name in fit.weights]
    if [getattr(weight, "shape", None) for weight in weights] != list(fit.weights.values()):
        return None
    if first_states and [t.shape for t in first_states] != [s.shape for s in fit.states.values()]:
        return None
    if any(low.has_zeros(weight) for weight in weights if weight.dim() > 1 and not fit.states):
        return None
    for state in first_states:
        low.count(low.memory.value(state))
    return low.weighted(layer.name, args, x, weights)


def _is_causal(low: Lowering, module: nn.MultiheadAttention, inputs: Any, more: Any) -> bool | None:
    """None unless the call is self-attention over everything, or over the past."""
    x, mask = inputs[0], more.get("attn_mask")
    if [given is x for given in inputs] != [True] * 3 or more.get("key_padding_mask") is not None:
        return None
    length = x.shape[-2 if module.batch_first else 0] if x.dim() > 1 else 0
    if mask is not None and mask.shape != (length, length):
        return None
    hides = mask_kind(low, mask, (length, length), true_hides=True)
    return (
        True
        if hides == "future"
        else False
        if hides == "nothing" and not more.get("is_causal")
        else None
    )


def _arguments(layer: LayerType, module: nn.Module) -> dict[str, Any]:
    args = {p.name: getattr(module, p.name) for p in layer.params if hasattr(module, p.name)}
    if isinstance(module, nn.MultiheadAttention):
        args |= {"bias": module.in_proj_bias, "add_bias_kv": module.bias_k is not None}
        args |= {name: None for name in ("kdim", "vdim") if args[name] == module.embed_dim}
    if "bias" in args and not isinstance(args["bias"], bool):
        affine = args.get("affine", args.get("elementwise_affine", True))
        args["bias"] = isinstance(args["bias"], Tensor) or not affine
    return args


def _returned(
    results: Results,
    layer: LayerType,
    module: nn.Module,
    inputs: Any,
    more: dict[str, Any],
    source: Source,
) -> Any:
    x, shapes = inputs[0], results.low.tape.shapes
    sources = [some for state in ("", "h", "c") if (some := Source(source.node, state)) in shapes]
    results.afford(shapes[source])
    if results.compute:
        renormalised = [module.weight] if getattr(module, "max_norm", None) else []
        for tensor in tensors_in([*module.buffers(), *renormalised]):
            results.back_up(tensor)
        twins = type(module).forward(
            module, *mapped(results.twin, inputs), **mapped(results.twin, more)
        )
    else:
        twins = predicted_of_module(layer, module, x, [shapes[some] for some in sources], more)
    if isinstance(module, nn.MultiheadAttention):
        weights = results.unknown("attention_weights", twins[1], [results.low.source(x)], shown=0)
        return results.live(layer.name, source, twins[0]), weights
    idle = "Dropout" in layer.name and not (module.training and module.p)
    if idle or isinstance(module, nn.Identity):
        # Torch returns the input itself, so a later write to either changes both.
        return results.alias(layer.name, source, results.twin(x), x, SAME)
    if getattr(module, "inplace", False):
        results.memory.write(results.memory.value(x), source)
        return x
    remaining = cycle(sources)  # a pool's indices read what its values read
    return mapped(lambda twin: results.live(layer.name, next(remaining), twin), twins)
