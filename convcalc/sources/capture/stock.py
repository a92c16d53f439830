"""torch.nn's own layers, read from their attributes, so that each is the row a spec would have."""

from __future__ import annotations

from functools import cache
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from convcalc import layers
from convcalc.graph import Source
from convcalc.layers.declare import LayerType
from convcalc.sources.capture.arithmetic import mask_kind
from convcalc.sources.capture.ghosts import tensors_in
from convcalc.sources.capture.lowering import Lowering
from convcalc.sources.capture.operations import has_masked_taps

# Views, and a layer made of others, show more when their own code runs.
_LEFT_TO_RUN = ("Flatten", "Unflatten", "TransformerEncoderLayer")


@cache
def layer_of(kind: type[nn.Module]) -> LayerType | None:
    """The layer type of a class that computes just what torch's own does."""
    stock = next(base for base in kind.__mro__ if getattr(nn, base.__name__, None) is base)
    layer = layers.BY_NAME.get(layers.folded(stock.__name__))
    methods = ("forward", "_conv_forward", "_apply_instance_norm")
    if any(getattr(kind, name, None) is not getattr(stock, name, None) for name in methods):
        return None
    usable = layer and layer.name == stock.__name__ and not layer.hidden
    return layer if usable and stock.__name__ not in _LEFT_TO_RUN else None


def lowered(
    low: Lowering,
    layer: LayerType,
    module: nn.Module,
    inputs: tuple[Any, ...],
    more: dict[str, Any],
) -> Source | None:
    """None where the call is not one that the layer type describes."""
    x, args = inputs[0], _arguments(layer, module)
    if isinstance(module, nn.MultiheadAttention):
        hides = mask_kind(low, more.get("attn_mask"), true_hides=True)
        itself = len(inputs) == 3 and inputs[1] is x and inputs[2] is x
        if (
            not itself
            or more.get("key_padding_mask") is not None
            or hides not in ("nothing", "future")
        ):
            return None
        args["causal"] = hides == "future"
    elif isinstance(module, nn.RNNBase):
        if any(map(low.is_live, tensors_in((inputs[1:], more)))):
            return None
    elif inputs[1:] or more or args.get("return_indices"):
        return None
    if "track_running_stats" in args and module.training != low.tape.train:
        return None
    if layer.integers == "need" and low.source(x) not in low.tape.raw:
        return None
    _, fit = low.tape.draft(layer, args, low.source(x))
    weights = [attrgetter(name)(module) for name in fit.weights]
    if [getattr(weight, "shape", None) for weight in weights] != list(fit.weights.values()):
        return None
    first_states = list(tensors_in((inputs[1:], more))) if fit.states else []
    if first_states and [t.shape for t in first_states] != [s.shape for s in fit.states.values()]:
        return None
    if isinstance(module, nn.Linear) and low.zeros(weights[0]) is not None:
        return None
    if isinstance(module, nn.modules.conv._ConvNd) and has_masked_taps(low, weights[0]):
        return None
    for state in first_states:
        low.count(low.memory.value(state))
    return low.weighted(layer.name, args, x, weights)


def _arguments(layer: LayerType, module: nn.Module) -> dict[str, Any]:
    args = {p.name: getattr(module, p.name) for p in layer.params if hasattr(module, p.name)}
    if isinstance(module, nn.MultiheadAttention):
        args |= {"bias": module.in_proj_bias, "add_bias_kv": module.bias_k is not None}
        args |= {name: None for name in ("kdim", "vdim") if args[name] == module.embed_dim}
    if "bias" in args and not isinstance(args["bias"], bool):
        affine = args.get("affine", args.get("elementwise_affine", True))
        args["bias"] = isinstance(args["bias"], Tensor) or not affine
    return args
