"""True dependencies, measured by running real torch layers on one-hot inputs.

The batch axis carries the probes. For each position axis of the input there is a row for each of
its positions, the same again with axis-wide layers as pointwise, and a row that marks the outputs
which may have touched padding.
"""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import ceil, lcm

import torch
from torch import nn


@dataclass(frozen=True)
class Axis:
    """What the generator knows of one position axis of the input, in one tensor."""

    jump: Fraction = Fraction(1)
    period: int = 1  # in input positions
    mixed: bool = False  # an axis-wide layer has run along it
    unbounded: bool = False  # and has read the future
    copies: bool = False
    regular: bool = True  # the reads repeat with the period
    listed: bool = False  # the reads hold for this size alone
    kept: "Probed | None" = None  # the last tensor that had the axis

    def stepped(self, ratio):
        jump = self.jump * ratio
        return replace(self, jump=jump, period=lcm(self.period, jump.numerator))

    def joined(self, other):
        flags = ("mixed", "unbounded", "copies", "listed")
        return replace(
            self,
            period=lcm(self.period, other.period),
            regular=self.regular and other.regular and self.jump == other.jump,
            **{flag: getattr(self, flag) or getattr(other, flag) for flag in flags},
        )


@dataclass(frozen=True)
class Probed:
    name: str
    lit: torch.Tensor = field(repr=False)  # [row, channel, *positions]
    sizes: tuple  # of the input's position axes
    order: tuple  # which of them each position axis of this tensor is
    axes: tuple
    ordinary: bool = True  # nothing on the way excuses a bound
    parted: bool = False  # its channels differ in more than the generator keeps track of

    @property
    def channels(self):
        return self.lit.shape[1]

    @property
    def shape(self):
        return tuple(self.lit.shape[2:])

    def changed(self, positions, change):
        axes = tuple(change(a) if p in positions else a for p, a in enumerate(self.axes))
        return replace(self, axes=axes)

    def rows(self, position, kind):
        start, total = sum(self.sizes[:position]), sum(self.sizes)
        if kind == "padding":
            return self.lit[2 * total + position][None]
        start += total * (kind == "local")
        return self.lit[start : start + self.sizes[position]]

    def reads(self, position, kind):
        """[output, input] along one axis, in any channel and at any other position."""
        rows = self.rows(position, kind)
        if position not in self.order:
            return rows.flatten(1).any(1)[None]
        rows = rows.movedim(self.order.index(position) + 2, 0)
        return rows.flatten(2).any(2)

    def padded(self, margins):
        """With that many outputs at the (start, end) of each axis marked as touching padding."""
        lit = self.lit.clone()
        for dim, (position, (start, end)) in enumerate(zip(self.order, margins, strict=True)):
            marks = lit[2 * sum(self.sizes) + position].movedim(dim + 1, 0)
            marks[: max(start, 0)] = True
            marks[max(len(marks) - max(end, 0), 0) :] = True
        return replace(self, lit=lit)


def probed_input(channels, sizes):
    slabs = []
    for position, size in enumerate(sizes):
        shape = [size, 1, *(size if p == position else 1 for p in range(len(sizes)))]
        slabs.append(torch.eye(size, dtype=torch.bool).view(shape).expand(size, channels, *sizes))
    marks = torch.zeros(len(sizes), channels, *sizes, dtype=torch.bool)
    lit = torch.cat([*slabs, *slabs, marks])
    return Probed("input", lit, tuple(sizes), tuple(range(len(sizes))), (Axis(),) * len(sizes))


def module(text):
    return eval(text, vars(nn).copy()).double().eval()


def summing(layer, lit):
    """Through a layer with weights 1 and bias 0. Uneven inputs keep bicubic from cancelling."""
    for name, weight in layer.named_parameters() if isinstance(layer, nn.Module) else ():
        weight.data.fill_(name == "weight")
    x = lit.double()
    if getattr(layer, "mode", "") == "bicubic":
        x *= 1 + torch.rand(x.shape[1:], dtype=torch.float64)
    return layer(x).nan_to_num(neginf=0).abs() > 1e-9


def poisoned(layer, lit):
    x = torch.rand(lit.shape[1:], dtype=torch.float64)
    return layer(x.where(~lit, torch.nan)).isnan()


def shaken(layer, lit):
    """For masked layers, which NaN would cross."""
    x, noise = torch.rand(2, *lit.shape[1:], dtype=torch.float64)
    y = layer(torch.cat([x[None], x + noise * lit]))
    return (y[1:] - y[:1]).abs() > 1e-13


def ends(reads):
    """The first and last input of each output, or None."""
    some = reads.any(1).tolist()
    firsts = reads.byte().argmax(1).tolist()
    lasts = (reads.shape[1] - 1 - reads.flip(1).byte().argmax(1)).tolist()
    return [(a, b) if read else None for read, a, b in zip(some, firsts, lasts, strict=True)]


def lookahead(reads, jump):
    """An output that is as long as the input is stamped by its index."""
    pairs, jump = enumerate(ends(reads)), 1 if len(reads) == reads.shape[1] > 1 else jump
    return max((pair[1] - (ceil((t + 1) * jump) - 1) for t, pair in pairs if pair), default=None)


def clear_outputs(tensor, position):
    marks = tensor.reads(position, "padding")[:, 0].tolist()
    return [output for output, marked in enumerate(marks) if not marked]


def shows_every_phase(tensor, position):
    axis, clear = tensor.axes[position], clear_outputs(tensor, position)
    if position not in tensor.order:
        return bool(clear)
    if axis.listed:
        return len(clear) == tensor.shape[tensor.order.index(position)]
    phases = axis.period / axis.jump
    return axis.regular and len({output % phases for output in clear}) == phases
