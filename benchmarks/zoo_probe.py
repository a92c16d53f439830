"""Measures what a model's outputs read by running its own forward. It uses nothing of convcalc.

A NaN is sent back as the gradient of one output position, and the input positions that it reaches
are the field: unlike a number, it cannot underflow or cancel. Only what would stop it or hide the
local field is replaced: activations, max pooling, and layers that mix a whole axis.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SELECTING = ("relu", "relu6", "hardtanh", "hardswish", "hardsigmoid", "clamp", "elu")
_STATISTICS = ("group_norm", "instance_norm")
_REDUCTIONS = ("mean", "sum", "amax", "norm", "linalg_vector_norm")
# The other axes are cut to the first of these widths that the model accepts.
_WIDTHS = (8, 32, 80)


class Transparent(TorchFunctionMode):
    """`pooled` is the last tensor that was summarised: a classifier's final feature map."""

    def __init__(self) -> None:
        super().__init__()
        self.pooled: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name.rstrip("_") in _SELECTING or name in _STATISTICS:
            return args[0] if name.endswith("_") or kwargs.get("inplace") else args[0].clone()
        if name == "max_pool2d":
            assert kwargs["dilation"] in (1, (1, 1))
            settings = (kwargs[key] for key in ("stride", "padding", "ceil_mode"))
            return F.avg_pool2d(*args, *settings)
        if name == "lstm":
            output, *states = func(args[0].detach(), *args[1:], **kwargs)
            return output + args[0].sum(-1, keepdim=True), *states
        if name == "scaled_dot_product_attention":
            alike = [tensor for tensor in args[:3] if tensor.shape[:-1] == args[0].shape[:-1]]
            return func(*args, **kwargs).detach() + sum(t.mean(-1, keepdim=True) for t in alike)
        if name == "matmul" and all(tensor.requires_grad for tensor in args):  # attention scores
            return func(*args).detach()
        dims = args[1] if len(args) == 2 else kwargs.get("dim")
        spatial = name in _REDUCTIONS and isinstance(dims, tuple | list) and len(dims) > 1
        if (spatial or name.startswith("adaptive_")) and args[0].requires_grad:
            self.pooled = args[0]
            return func(args[0].detach(), *args[1:], **kwargs)
        return func(*args, **kwargs)


def first_tensor(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    return first_tensor(next(iter(output.values() if isinstance(output, Mapping) else output)))


def local_span(
    model: nn.Module, shape: Sequence[int], axis: int, room: int, phases: int, time_first: bool
) -> int:
    """The widest span that one of `phases` outputs reads, on an axis at least `room` long."""
    length = -(-room // 64) * 64
    for sizes in _inputs(shape, axis, length):
        x = torch.randn(sizes).requires_grad_()
        try:
            with Transparent() as mode:
                output = first_tensor(model(x))
        except (RuntimeError, AssertionError, ValueError):
            continue
        features = output if output.dim() > 2 or mode.pooled is None else mode.pooled
        along = 1 if time_first else axis - x.dim()
        return max(_span(x, axis, features, along, phase) for phase in range(phases))
    raise ValueError("the model accepts no input that is long enough to probe")


def _inputs(shape: Sequence[int], axis: int, length: int) -> Iterator[list[int]]:
    first = 2 if len(shape) > 2 else 1
    for width in (*_WIDTHS, None):
        sizes = [*shape[:first], *(width or size for size in shape[first:])]
        sizes[axis] = length
        yield sizes
    yield list(shape)


def _span(x: Tensor, axis: int, features: Tensor, along: int, phase: int) -> int:
    gradient = torch.zeros_like(features)
    gradient.select(along, features.size(along) // 2 + phase).fill_(torch.nan)
    (reached,) = torch.autograd.grad(features, x, gradient, retain_graph=True)
    positions = reached.isnan().movedim(axis, 0).flatten(1).any(1).nonzero().flatten().tolist()
    if positions[0] == 0 or positions[-1] == x.size(axis) - 1:
        raise ValueError("the field reaches the end of the probed input")
    return int(positions[-1] - positions[0] + 1)


def reads_both_ends(model: nn.Module, shape: Sequence[int], axis: int) -> bool:
    """Whether a NaN near either end of the axis reaches the plain model's last output."""
    x = torch.randn(2, *shape[1:])
    x[0].select(axis - 1, 0).fill_(torch.nan)
    x[1].select(axis - 1, shape[axis] * 9 // 10).fill_(torch.nan)
    with torch.no_grad():
        return bool(first_tensor(model(x)).flatten(1)[:, -1].isnan().all())
