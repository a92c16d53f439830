"""The inputs that a size of the position axes may stand for."""

from __future__ import annotations

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from convcalc.shapes import Shape, batch_of_one, for_each_position

_WIDTHS = ("in_channels", "num_features", "input_size", "embed_dim", "in_features")
_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def inputs_of_size(model: nn.Module, size: Shape, layout: str | None) -> list[Shape]:
    """A batch of one, with the channels that the model's first layer names. Likeliest first."""
    first = next((m for m in model.modules() if _width(m) or isinstance(m, nn.Embedding)), model)
    if layout:
        return [batch_of_one(layout, _width(first) or 1, for_each_position(size, layout))]
    kernels = (m.kernel_size for m in model.modules() if isinstance(m, _CONVOLUTIONS))
    size = size * len(next(kernels, (1,))) if len(size) == 1 else size
    patterns = ["NC{}", "N{}C", "N{}"]
    if isinstance(first, nn.Embedding):
        patterns = ["N{}"]
    elif not getattr(first, "batch_first", True):
        patterns = ["{}NC", *patterns]
    elif isinstance(first, nn.Linear | nn.RNNBase | nn.MultiheadAttention):
        patterns = ["N{}C", "NC{}", "N{}"]
    return [
        batch_of_one(pattern.format("P" * len(size)), channels, size)
        for channels in dict.fromkeys((_width(first) or 1, 1))
        for pattern in patterns
    ]


def _width(module: nn.Module) -> int | None:
    """The channels that a layer with weights of its own expects."""
    if next(module.parameters(recurse=False), None) is None and not is_parametrized(module):
        return None
    widths = (getattr(module, name, None) for name in _WIDTHS)
    return next((width for width in widths if type(width) is int and width), None)
