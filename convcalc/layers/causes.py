"""What a rule can say about why it does not fit. analysis/fixes makes edits of it, and tries them.

A rule need not be sure: an edit that does not mend the layer is never shown.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.shapes import Shape

REMOVED: Any = object()  # as an argument's value: leave the argument out


class Channels(NamedTuple):
    """The argument `name` differs from the size of an axis of the first input."""

    name: str
    wanted: int
    axis: int


class Rank(NamedTuple):
    """The first input needs as many axes as one of `forms`, such as NCHW."""

    forms: Sequence[str]


class Indivisible(NamedTuple):
    """The argument `name` must divide `total`."""

    name: str
    total: int


class LongKernel(NamedTuple):
    """The kernel is longer than the padded input."""


class Elements(NamedTuple):
    """The sizes of a reshape hold another number of values than its input."""

    sizes: Shape


class Wants(NamedTuple):
    """Input number `slot` would do if it had this shape, perhaps to match input number `like`."""

    shape: Shape
    slot: int = 0
    like: int | None = None


class MemoryOrder(NamedTuple):
    """torch must view the axes from `start` on as one."""

    start: int


class LargerBatch(NamedTuple):
    """Statistics need more than one sample."""


# A mapping holds other values for some arguments.
Cause = (
    Mapping[str, Any]
    | Channels
    | Rank
    | Indivisible
    | LongKernel
    | Elements
    | Wants
    | MemoryOrder
    | LargerBatch
)
