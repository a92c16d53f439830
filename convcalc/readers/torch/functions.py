"""Functions of torch.nn.functional that are one layer, though their operators would not show it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F

from convcalc.graph import TensorId
from convcalc.readers.torch import operations
from convcalc.readers.torch.ghosts import tensors_in
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.signatures import Named

DROPOUTS = {
    "dropout": "Dropout",
    "alpha_dropout": "AlphaDropout",
    "feature_alpha_dropout": "FeatureAlphaDropout",
    **{f"dropout{rank}d": f"Dropout{rank}d" for rank in (1, 2, 3)},
}
# Their arguments have the names of the layer's.
_LAYERS = {
    **DROPOUTS,
    "local_response_norm": "LocalResponseNorm",
    "softmin": "Softmin",
    "softsign": "Softsign",
    "tanhshrink": "Tanhshrink",
    **{f"lp_pool{rank}d": f"LPPool{rank}d" for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": f"AdaptiveAvgPool{rank}d" for rank in (2, 3)},
}


def _interpolate(low: Lowering, call: Named) -> TensorId | None:
    sized_by_tensors = any(True for _ in tensors_in([call.size, call.scale_factor]))
    return (
        None if call.antialias or sized_by_tensors else operations.as_layer("Upsample", low, call)
    )


def _embedding(low: Lowering, call: Named) -> TensorId | None:
    return operations.looked_up_in(low, call.weight, call.self, vars(call))


RULES: dict[str, operations.Rule] = {
    **{name: partial(operations.as_layer, layer) for name, layer in _LAYERS.items()},
    "interpolate": _interpolate,
    "embedding": _embedding,
}
WHOLE: frozenset[Callable[..., Any]] = frozenset(
    (F.multi_head_attention_forward, *(getattr(F, name) for name in RULES))
)
