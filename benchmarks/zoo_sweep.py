"""Measures what every module reads by disturbing one input position at a time, in float64.

The model is not changed, so masks and windows act as they do in use. It uses nothing of convcalc.
A read can be lost to rounding or to a ReLU, so the true spans are at least those found.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from zoo_probe import first_tensor

WHOLE_MODEL = ""


class Ends(NamedTuple):
    """For each element of a tensor, the first and the last position that changed it, or -1."""

    first: Tensor
    last: Tensor

    def widest(self) -> int:
        return int(((self.last - self.first + 1) * (self.last >= 0)).max())


def enlivened(model: nn.Module) -> nn.Module:
    """Zeros and tiny scales, as in a fresh residual branch or codebook, would hide reads."""
    for tensor in (*model.parameters(), *(one for one in model.buffers() if one.dim() > 1)):
        if tensor.is_floating_point() and tensor.numel() and tensor.abs().max() < 1e-2:
            tensor.detach().uniform_(0, 0.2)
    return model


def outputs(model: nn.Module, x: Tensor) -> dict[str, Tensor]:
    """What the model returns, and each module that runs once and returns a tensor."""
    seen = defaultdict(list)
    hooks = [
        module.register_forward_hook(
            lambda _, inputs, output, name=name: seen[name].append(
                output.clone() if isinstance(output, Tensor) else None
            )
        )
        for name, module in model.named_modules()
    ]
    with torch.no_grad():
        returned = first_tensor(model(x))
    for hook in hooks:
        hook.remove()
    once = {name: runs[0] for name, runs in seen.items() if len(runs) == 1 and runs[0] is not None}
    return once | {WHOLE_MODEL: returned}


def sweep(model: nn.Module, x: Tensor, axis: int) -> dict[str, Ends]:
    calm = outputs(model, x)
    found = {
        name: Ends(*torch.full((2, *one.shape), -1, dtype=torch.int16))
        for name, one in calm.items()
    }
    for position in range(x.size(axis)):
        disturbed = x.clone()
        there = disturbed.select(axis, position)
        there += 10 * torch.randn_like(there) if x.is_floating_point() else 1
        for name, output in outputs(model, disturbed).items():
            changed, (first, last) = output != calm[name], found[name]
            first.masked_fill_(changed & (first < 0), position)
            last.masked_fill_(changed, position)
    return found
