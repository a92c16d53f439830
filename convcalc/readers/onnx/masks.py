"""Telling a mask from a learned weight, when a file stores both alike."""

from __future__ import annotations

import numpy as np

from convcalc.readers.onnx.values import Array, Value
from convcalc.readers.ops.thresholds import CHANCE, DIMMING, HIDING

_SAMPLE = 1024


def may_hide_by_zeros(value: Value) -> bool:
    """Whether it may be a mask as a factor. A weight of zeros alone is merely untrained."""
    if value.values is None:
        return not (value.live or value.free)
    zeros = value.size - np.count_nonzero(value.values)
    return bool(value.size // CHANCE < zeros < value.size if value.stored else zeros)


def may_hide_by_size(value: Value) -> bool:
    """Whether it may be a mask when it is added, as -inf is before a softmax."""
    if not value.is_float or value.values is None:
        return value.is_float and not (value.live or value.free)
    sizes = np.abs(floats(value))
    return bool((sizes >= (DIMMING if (sizes < DIMMING / 4).any() else HIDING)).any())


def raises(value: Value, sign: int) -> bool:
    """Whether, times `sign`, it lifts some entries far above zero, which hides the others."""
    return value.values is not None and bool((sign * floats(value) >= HIDING).any())


def is_mask(value: Value) -> bool:
    return value.values is not None and (may_hide_by_zeros(value) or may_hide_by_size(value))


def floats(value: Value) -> Array:
    with np.errstate(over="ignore"):
        return value.known().astype(np.float32, copy=False)


def varying(value: Value) -> list[int]:
    """The axes, counted from the end, along which it differs; for a single value, all of them."""
    return [dim for dim in range(-value.rank, 0) if value.shape[dim] > 1 or value.size == 1]


def kernel_zeros(weight: Value) -> Array | None:
    """Where the weight of a layer is zero, if that is more than chance or rounding would give.

    An exporter multiplies a mask into its weight. That shows at the weight's ends, so the
    rest is read only then.
    """
    if weight.values is None:
        return None
    flat = weight.values.reshape(-1)
    # A band or a triangle over positions empties a corner of a matrix, however little it hides.
    cornered = weight.rank == 2 and not weight.values[np.ix_([0, -1], [0, -1])].all()
    if not cornered and flat[:_SAMPLE].all() and flat[-_SAMPLE:].all():
        return None
    zeros: Array = weight.values == 0
    by_design = cornered or zeros.mean() >= 1 / 4 or has_empty_tap(zeros)
    return zeros if by_design and not zeros.all() else None


def has_empty_tap(zeros: Array) -> bool:
    return bool(zeros.all((0, 1)).any())
