"""What one real torch layer reads along one axis, measured on a narrow copy of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from convcalc import limits
from convcalc.analysis.fitting import Fitted
from convcalc.graph import Node
from convcalc.shapes import per_sample, with_axis
from convcalc.verify.kit import Setup, TorchKit

# Primes, so that a comb's teeth seldom line up with a dilation.
_SPACINGS = (3, 7, 17, 37, 67, 131, 263, 521, limits.PROBE_TAPS)
REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)
NOTHING = -1


class Unmeasurable(Exception):
    """Says why, as a phrase about the layer."""


def afford(elements: int) -> None:
    if elements > limits.PROBE_ELEMENTS:
        raise Unmeasurable("is too large to probe")


class _Kit(TorchKit):
    """Builds the module once, however often the layer is called."""

    built: Any = None

    def module(self, *without: str, **changed: Any) -> Any:
        if self.built is None:
            self.built = super().module(*without, **changed)
        return self.built


def _ones_for_weights(module: nn.Module) -> None:
    for name, weight in module.named_parameters():
        weight.data.fill_(name == "weight")


class Copy:
    """A real layer from the user's arguments, some of them `changed` to make it narrow."""

    def __init__(
        self, node: Node, fitted: Fitted, setup: Setup, summing: bool = False, **changed: Any
    ) -> None:
        known = {*fitted.layer.hidden, *(param.name for param in fitted.layer.params)}
        self.arguments = {**node.args, **fitted.inferred}
        self.arguments |= {name: value for name, value in changed.items() if name in known}
        self.args = fitted.layer.complete(self.arguments)
        self.fitted = fitted
        self.built: Any = None
        self.setup = setup._replace(adapt=_ones_for_weights) if summing else setup
        self.shape = per_sample(fitted.inputs[0].shape)

    def __call__(self, *inputs: Tensor) -> Tensor:
        layer = self.fitted.layer
        kit = _Kit(layer, self.arguments, inputs, self.fitted.time_axis, self.setup, {})
        kit.built = self.built
        result = layer.torch_form(kit, self.args, *inputs)
        self.built = kit.built
        output: Tensor = result[0] if isinstance(result, tuple) else result
        return output

    def along(self, axis: int, x: Tensor) -> Tensor:
        """The output, where any second input only lends its size on `axis`."""
        others = (per_sample(tensor.shape)[axis] for tensor in self.fitted.inputs[1:])
        return self(x, *(x.new_empty(_sized(x.shape, axis, size)) for size in others))


def _sized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return per_sample(with_axis(tuple(shape), axis, size))


def _laid_along(values: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    return values.view(_sized([1] * len(shape), axis, -1)).expand(*shape).contiguous()


def _rows(y: Tensor, axis: int) -> Tensor:
    return y.movedim(axis, 0).reshape(y.shape[axis], -1)


def _ever_wider(shape: Sequence[int], axis: int, most: int) -> Iterator[list[int]]:
    """Shapes with `axis` whole and the others short, up to `shape` itself."""
    while True:
        narrow = [size if index == axis else min(size, most) for index, size in enumerate(shape)]
        afford(torch.Size(narrow).numel())
        yield narrow
        if narrow == list(shape):
            return
        most *= 2


def window_taps(copy: Copy, shape: Sequence[int], axis: int) -> Tensor:
    """[tap, output]: the inputs that each output reads, filled up with NOTHING.

    Switches on every n-th input, with n raised until no output sees two of them.
    """
    # torch returns garbage where circular padding wraps around more than a crop has left.
    amounts = getattr(copy.args, "pad", getattr(copy.args, "padding", ()))
    crops = -sum(min(n, 0) for n in amounts) if isinstance(amounts, tuple | list) else 0
    for narrow in _ever_wider(shape, axis, crops + max(amounts) + 1 if crops else 1):
        try:
            lit = _rows(copy.along(axis, torch.ones(narrow, dtype=torch.float64)), axis)
        except REFUSALS:
            if narrow == list(shape):
                raise
            continue
        lit = lit.nan_to_num(neginf=0).abs()
        if lit.any():
            break
    column = int(lit.sum(0).argmax())

    def respond(values: Tensor) -> Tensor:
        y = copy.along(axis, _laid_along(values, narrow, axis))
        return _rows(y, axis)[:, column].nan_to_num(neginf=0)

    size = shape[axis]
    rising = torch.arange(1, size + 1, dtype=torch.float64)
    falling = rising.flip(0) + torch.rand(size, dtype=torch.float64) / 2
    for spacing in (min(spacing, size) for spacing in _SPACINGS):
        afford(spacing * max(size, len(lit)) // 4)
        taps = []
        for phase in range(spacing):
            comb = torch.zeros_like(rising)
            comb[phase::spacing] = 1
            weight = respond(comb)
            seen = weight.abs() > 1e-9
            # A single tooth gives its own value back in both codes; a blend of two cannot.
            index = (respond(comb * rising) / weight).where(seen, 1).round().long() - 1
            check = respond(comb * falling) / weight - falling[index.clamp(0, size - 1)]
            if (seen & ~(check.abs() < 1e-5)).any():
                break
            taps.append(index.where(seen, NOTHING))
        else:
            found = torch.stack(taps).sort(0, descending=True).values
            return found[: max(int((found != NOTHING).sum(0).max()), 1)]
    raise Unmeasurable(f"has windows of more than {limits.PROBE_TAPS:,} positions")


def check_rounding(copy: Copy, axis: int, taps: Tensor) -> None:
    """torch picks nearest neighbours in floats, and some kernels take shortcuts."""
    mode, size, count = getattr(copy.args, "mode", ""), copy.shape[axis], taps.shape[1]
    if "nearest" not in (mode or copy.fitted.layer.name).lower():
        return
    scales = getattr(copy.fitted.args, "scale_factor", None)
    ratio = Fraction(size, count)
    if scales and scales[0] and not getattr(copy.args, "recompute_scale_factor", False):
        ratio = 1 / Fraction(scales[axis - 2]).limit_denominator(10**9)
    points = (2 * torch.arange(count) + (mode == "nearest-exact")) * ratio.numerator
    if not torch.equal(taps[0], (points // (2 * ratio.denominator)).clamp(max=size - 1)):
        raise Unmeasurable("has indices that torch rounds in floats")


def disturbed(
    copy: Copy, shape: Sequence[int], axis: int, stretches: Sequence[slice], masked: bool
) -> Tensor:
    """[stretch, output]: the outputs that change with each stretch of the inputs.

    NaN survives saturation and underflow, but also crosses a mask: `masked` layers get noise.
    """
    afford(torch.Size(shape).numel())
    x = torch.rand(*shape, dtype=torch.float64)
    y = copy.along(axis, x.clone())
    changes = []
    for stretch in stretches:
        poked = x.clone()
        part = poked.movedim(axis, 0)[stretch]
        part += torch.rand_like(part) if masked else torch.nan
        new = copy.along(axis, poked)
        changes.append(_rows(new != y if masked else new.isnan(), axis).any(1))
    return torch.stack(changes)
