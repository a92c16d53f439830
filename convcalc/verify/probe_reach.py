"""Carries the first and last input that each element reads through real torch layers.

A reach is four planes over a tensor, for one position axis of the input. Each is 0 where nothing
is read and combines by maximum, and axes along which it is constant are kept at size one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from convcalc import limits
from convcalc.analysis.fitting import Fitted
from convcalc.graph import Node
from convcalc.layers import FAMILIES
from convcalc.shapes import per_sample
from convcalc.verify.kit import Setup
from convcalc.verify.probe_layers import (
    NOTHING,
    Copy,
    Unmeasurable,
    afford,
    check_rounding,
    disturbed,
    window_taps,
)

# The input's size less the first read, and the last read plus one, with axis-wide layers as
# pointwise; the last read plus one through those layers too; how the axis has been mixed.
BACK, AHEAD, FULL, MIXED = range(4)
IN_PLACE, SUMMARY = 1, 2  # a summary has no place on the axis, so BACK and AHEAD leave it out

_FAMILY = {layer.name: family for family, layers in FAMILIES.items() for layer in layers}
_FAMILY |= {
    "pointwise": "Merging",
    "statistic": "Reduction",
    "cumsum": "Activation and dropout",
    "frames": "Slicing",
}
_WINDOWS = ("Convolution", "Pooling", "Resizing", "Padding")
_SEQUENCES = ("Recurrence", "Attention")
_MIXERS = ("Reduction", "Dense", "Normalisation", "Activation and dropout", *_SEQUENCES)
_MOVERS = ("Patches", "Slicing", "Rearranging")
_VIEWS = ("transpose", "permute", "squeeze", "unsqueeze", "expand")
_NEIGHBOURLY = ("GLU", "LocalResponseNorm")  # windows, however much of an axis they cover
_SHORT = 5  # positions enough to tell pointwise, prefix and whole apart
_NARROW = {"in_channels": 1, "out_channels": 1, "groups": 1, "value": 0}


def of_input(shape: Sequence[int], axis: int) -> Tensor:
    counts = torch.arange(1, shape[axis] + 1, dtype=torch.float32)
    planes = torch.stack([counts.flip(0), counts, counts, torch.zeros_like(counts)])
    return planes.view(4, *(-1 if index == axis else 1 for index in range(len(shape))))


def compact(planes: Tensor) -> Tensor:
    for dim in range(1, planes.dim()):
        if planes.stride(dim) == 0:
            planes = planes.narrow(dim, 0, 1)
    for dim in range(1, planes.dim()):
        first = planes.narrow(dim, 0, 1)
        if planes.shape[dim] > 1 and torch.equal(planes, first.expand_as(planes)):
            planes = first.clone()
    return planes


def summarised(planes: Tensor) -> Tensor:
    summary = torch.tensor([0, 0, inf, SUMMARY]).view(4, *[1] * (planes.dim() - 1))
    return summary.where(planes[FULL] > 0, 0)


def _common_shape(tensors: Sequence[Tensor]) -> list[int]:
    return [max(sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]


def _gathered(planes: Tensor, axis: int, taps: Tensor) -> Tensor:
    dim = axis + 1
    if planes.shape[dim] == 1:
        if bool((taps[0] != NOTHING).all()):
            return planes
        taps = taps[:1].clamp(max=0)
    afford(planes.numel() // planes.shape[dim] * taps.shape[1] // 4)
    padded = torch.cat([torch.zeros_like(planes.narrow(dim, 0, 1)), planes], dim)
    return reduce(torch.maximum, (padded.index_select(dim, row - NOTHING) for row in taps))


class Passage:
    """Takes reaches through one layer, measuring each of its axes once."""

    def __init__(self, node: Node, fitted: Fitted, train: bool) -> None:
        self.node, self.fitted, self.name = node, fitted, fitted.layer.name
        self.family = _FAMILY.get(self.name)
        self.shapes = [per_sample(tensor.shape) for tensor in fitted.inputs]
        self.shape_out = per_sample(fitted.output.shape)
        self.setup = Setup(train and self.family == "Normalisation", 1, torch.float64)
        self.taps: dict[int, Tensor] = {}
        self.patterns: dict[int, str] = {}

    def output(self, inputs: Sequence[Tensor], held: Sequence[int]) -> Tensor:
        """`held` are the axes of the first input on which the position axis lies."""
        if not inputs:
            return torch.zeros(4, *[1] * len(self.shape_out))
        if self.name == "Embedding":
            return inputs[0].unsqueeze(-1)
        if self.family in _WINDOWS or self.name == "pad_like":
            return compact(self._slid(inputs[0], held))
        if self.family in _MIXERS and len(inputs) == 1:
            return self._mixed(inputs[0], held)
        if self.family in _MOVERS or self.name == "expand":
            return self._moved(inputs[0])
        if self.family == "Merging":
            return compact(self._merged(inputs))
        raise Unmeasurable("has no probe")

    def state(self, output: Tensor, held: Sequence[int]) -> Tensor:
        """A recurrent state is the output's last step, in either direction."""
        axis = int(self.fitted.args.batch_first and len(self.shape_out) == 3)
        state = output.select(axis + 1, -1).amax(-1, keepdim=True).unsqueeze(1)
        return summarised(state) if {axis, len(self.shape_out) - 1} & {*held} else state

    def _slid(self, planes: Tensor, held: Sequence[int]) -> Tensor:
        shape, axes = list(self.shapes[0]), range(len(self.shape_out))
        if self.family == "Convolution":
            axes = axes[-self.fitted.layer.rank :]
            planes = self._grouped(planes, axes[0] - 1, held)
            shape[axes[0] - 1] = 1
        adaptive = "Adaptive" in self.name or getattr(self.fitted.args, "mode", "") == "area"
        for axis in axes:
            varies = planes.shape[axis + 1] > 1
            if adaptive and self.shape_out[axis] == 1:
                planes = self._across(planes, axis, axis in held)
            elif varies or shape[axis] != self.shape_out[axis] or axis >= len(shape) - 3:
                planes = _gathered(planes, axis, self._taps(shape, axis))
        return planes

    def _taps(self, shape: Sequence[int], axis: int) -> Tensor:
        if axis not in self.taps:
            norm = inf if abs(getattr(self.fitted.args, "norm_type", 1)) == inf else 1
            copy = Copy(self.node, self.fitted, self.setup, True, norm_type=norm, **_NARROW)
            taps = window_taps(copy, shape, axis)
            if self.family == "Resizing" and axis > 1:
                check_rounding(copy, axis, taps)
            self.taps[axis] = taps
        return self.taps[axis]

    def _grouped(self, planes: Tensor, axis: int, held: Sequence[int]) -> Tensor:
        """A narrow copy has one channel, which stands for each group of the real layer."""
        groups, dim = self.fitted.args.groups, axis + 1
        if axis in held and groups > 1:
            raise Unmeasurable("takes positions as groups of channels")
        if axis in held:
            return self._whole(planes, axis)
        if planes.shape[dim] == 1 or groups == 1:
            return planes.amax(dim, keepdim=True)
        by_group = torch.unflatten(planes, dim, (groups, -1)).amax(dim + 1)
        return by_group.repeat_interleave(self.shape_out[axis] // groups, dim)

    def _mixed(self, planes: Tensor, held: Sequence[int]) -> Tensor:
        before = planes
        for axis in range(len(self.shapes[0])):
            planes = self._across(planes, axis, axis in held)
        if len(self.shape_out) < len(self.shapes[0]):
            dims = self.fitted.args.dim
            gone = torch.tensor(dims if dims not in (None, (), []) else range(planes.dim() - 1))
            planes = planes.squeeze((gone.view(-1) % (planes.dim() - 1) + 1).tolist())
        return planes if planes is before else compact(planes)

    def _across(self, planes: Tensor, axis: int, positions: bool) -> Tensor:
        dim = axis + 1
        if not positions and planes.shape[dim] == 1:
            return planes
        if self.name == "CrossMapLRN2d" and axis == 1:
            raise Unmeasurable("keeps a running sum, which NaN would cross")
        pattern = self._pattern(axis)
        if pattern == "pointwise":
            return planes
        if pattern == "irregular" and positions and self.name not in _NEIGHBOURLY:
            raise Unmeasurable("mixes positions in groups")
        if pattern == "irregular" or self.name in _NEIGHBOURLY:
            return self._by_stretches(planes, axis)
        if not positions:
            whole = pattern == "whole"
            return planes.amax(dim, keepdim=True) if whole else planes.cummax(dim).values
        if pattern == "whole":
            return self._whole(planes, axis)
        mixed = planes.clone()
        mixed[FULL] = planes[FULL].cummax(axis).values
        mixed[MIXED] = planes[MIXED].cummax(axis).values.clamp(min=IN_PLACE) * (mixed[FULL] > 0)
        return mixed

    def _whole(self, planes: Tensor, axis: int) -> Tensor:
        overall = planes.amax(axis + 1, keepdim=True)
        if self.family == "Reduction" or not 1 < self.shape_out[axis] == self.shapes[0][axis]:
            return summarised(overall)
        mixed, read = planes.clone(), overall[FULL] > 0
        mixed[FULL] = torch.where(read, inf, 0)
        mixed[MIXED] = overall[MIXED].clamp(min=IN_PLACE) * read
        return mixed

    def _mixer(self, axis: int, size: int) -> tuple[Copy, list[int]]:
        """A copy, and an input that is short on every axis that the layer leaves free."""
        shape = list(self.shapes[0])
        fixed: Sequence[int] = ()
        if self.family in _SEQUENCES:
            fixed = [len(shape) - 1]
        elif hasattr(self.fitted.args, "normalized_shape"):
            fixed = range(len(shape) - len(self.fitted.args.normalized_shape), len(shape))
        elif self.family == "Normalisation" or getattr(self.fitted.args, "num_parameters", 1) > 1:
            unbatched = "Instance" in self.name and len(shape) == self.fitted.layer.rank + 1
            fixed = [0 if unbatched else 1]
        shape = [size if index in fixed else 2 for index, size in enumerate(shape)]
        if axis not in fixed:
            shape[axis] = size
        widths = dict.fromkeys(("in_features", "out_features"), shape[-1])
        changed: dict[str, Any] = {"keepdim": True, "num_layers": 1, "dim_feedforward": 1, **widths}
        return Copy(self.node, self.fitted, self.setup, **changed), shape

    def _pattern(self, axis: int) -> str:
        if axis not in self.patterns:
            real = self.shapes[0][axis]
            copy, shape = self._mixer(axis, real if self.name == "GLU" and real > 1 else _SHORT)
            size = shape[axis]
            # A transformer layer's norms turn a single feature into a constant.
            if size == 1 or (shape[-1] == 1 and "Transformer" in self.name):
                raise Unmeasurable("is too narrow to show what it mixes")
            poked = torch.tensor([0, size // 2, size - 1]).unsqueeze(1)
            stretches = [slice(index, index + 1) for index in poked.view(-1).tolist()]
            changed = disturbed(copy, shape, axis, stretches, self.family == "Attention")
            outputs = torch.arange(changed.shape[1])
            known = {"pointwise": outputs == poked, "prefix": outputs >= poked}
            found = (name for name, pattern in known.items() if torch.equal(changed, pattern))
            self.patterns[axis] = "whole" if changed.all() else next(found, "irregular")
        return self.patterns[axis]

    def _by_stretches(self, planes: Tensor, axis: int) -> Tensor:
        """Probes each stretch of the axis that reads alike, rather than each of its entries."""
        size, dim = self.shapes[0][axis], axis + 1
        differs = planes.diff(dim=dim).nan_to_num().movedim(dim, 0).flatten(1).any(1)
        starts = [0, *(differs.nonzero().view(-1) + 1).tolist()]
        if len(starts) > limits.PROBE_TAPS:
            raise Unmeasurable("is too large to probe")
        stretches = list(map(slice, starts, [*starts[1:], size]))
        changed = disturbed(*self._mixer(axis, size), axis, stretches, masked=False)
        taps = torch.tensor(starts).unsqueeze(1).where(changed, NOTHING)
        return _gathered(planes, axis, taps.sort(0, descending=True).values)

    def _moved(self, planes: Tensor) -> Tensor:
        """These layers only copy values, so the planes themselves can go through them."""
        if self.family != "Slicing" and self.name not in _VIEWS:
            afford(max(prod(self.shapes[0]), prod(self.shape_out)))
        copy = Copy(self.node, self.fitted, Setup(batch=1))
        others = [torch.zeros(()).expand(shape) for shape in self.shapes[1:]]
        moved = []
        for plane in planes:
            x = plane.expand(self.shapes[0])
            y = self._folded(copy, x) if self.name == "Fold" else copy(x, *others)
            moved.append(compact(y.unsqueeze(0))[0])
        common = _common_shape(moved)
        return torch.stack([plane.expand(common) for plane in moved])

    def _folded(self, copy: Copy, x: Tensor) -> Tensor:
        """Fold sums what overlaps, so it gets one slot of the kernel at a time."""
        area = prod(self.fitted.args.kernel_size)
        afford(area * x.numel() // 16)
        slots = torch.arange(x.shape[-2]).unsqueeze(1) % area
        return reduce(torch.maximum, (copy(x.where(slots == slot, 0)) for slot in range(area)))

    def _merged(self, inputs: Sequence[Tensor]) -> Tensor:
        rank = len(self.shape_out)
        aligned = [x.view(4, *[1] * (rank + 1 - x.dim()), *x.shape[1:]) for x in inputs]
        common = _common_shape(aligned)
        if self.name != "cat":
            afford(prod(common) // 4)
            return reduce(torch.maximum, aligned)
        dim, pieces = self.fitted.args.dim % rank + 1, []
        afford(prod(common) // common[dim] * self.shape_out[dim - 1] // 4)
        for x, shape in zip(aligned, self.shapes, strict=True):
            pieces.append(x.expand(*common[:dim], shape[dim - 1], *common[dim + 1 :]))
        copy = Copy(self.node, self.fitted, Setup(batch=1))
        return torch.stack([copy(*(piece[plane] for piece in pieces)) for plane in range(4)])
