"""How a layer type declares its use of memory, and the rules that many types share.

A rule says what torch's CPU kernels do. Its sizes are in bytes, for one sample of a free batch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

from convcalc.indexing import strides
from convcalc.indexing.steps import Route
from convcalc.indexing.strides import Strides

OUTPUT = "output"
NEGLIGIBLE = 100  # a tensor may go uncounted if it is less than one part in so many of the rest


class Operand(NamedTuple):
    """A tensor as it lies in memory."""

    sizes: tuple[int, ...]  # with a free batch as two, since an axis of size one has no true stride
    strides: Strides
    elements: int  # with a free batch as one
    itemsize: int
    floats: bool
    learns: bool  # gradients flow back through it, to some weight

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize

    @property
    def is_contiguous(self) -> bool:
        return strides.is_dense(self.sizes, self.strides)

    def bytes_without(self, axes: slice) -> int:
        """The bytes of a tensor like this one, but without those axes."""
        return self.bytes // prod(self.sizes[axes])

    def merges(self, axes: slice) -> bool:
        """Whether those axes can be viewed as one."""
        sizes = self.sizes[axes]
        return strides.reshaped(sizes, self.strides[axes], [prod(sizes)]) is not None


class Run(NamedTuple):
    """One layer running."""

    args: SimpleNamespace
    train: bool
    inputs: Sequence[Operand]
    output: Operand  # as it would be if it were new and contiguous
    routes: Sequence[Route | None]
    learns: bool  # it has weights, and they are not frozen
    # A recorded call's own arguments, which its row may leave out. Attention has its tensors too.
    unlisted: Mapping[str, Any]
    returns_more: bool  # the recorded call has further results, such as indices

    @property
    def input(self) -> Operand:
        return self.inputs[0]


class Use(NamedTuple):
    """What a layer needs beyond its inputs and its output."""

    # What autograd keeps if gradients pass: inputs by number, OUTPUT, and `Run.unlisted` by name.
    kept: tuple[int | str, ...] = ()
    saved: int = 0  # it also keeps this much in tensors of its own
    passing: int = 0  # the most that tensors of its own hold in inference, beside the output
    shares: bool = False  # the output lies in the first input's storage
    room: int = 0  # the output's storage has at least this size, even if the output needs less
    strides: Strides | None = None  # of the output, unless it is contiguous
    dtype: str | None = None  # of the output, where that does not follow from the inputs
    holds_more: bool = False  # `passing` is only a lower bound
    keeps_more: bool = False  # `kept` and `saved` are only a lower bound

    def plus(self, other: Use) -> Use:
        """With another part of the same layer, whose tensors are alive at the same time."""
        return self._replace(
            kept=(*self.kept, *other.kept),
            saved=self.saved + other.saved,
            passing=self.passing + other.passing,
        )


Rule = Callable[[Run], Use]


def keeps(*kept: int | str) -> Rule:
    return lambda run: Use(kept)


KEEPS_NOTHING, KEEPS_INPUT, KEEPS_OUTPUT = keeps(), keeps(0), keeps(OUTPUT)


def allocated_as_input(run: Run) -> Use:
    """Torch makes the output like the input and then resizes it, which never frees any room."""
    return Use(room=run.input.bytes)


def unless_frozen(run: Run, use: Use) -> Use:
    """A frozen layer of several parts keeps less than `use` says, and no rule says how much."""
    return use if run.learns else use._replace(kept=(), saved=0, keeps_more=True)


def own(size: int) -> Use:
    """A tensor that the layer makes on its way, and that autograd keeps."""
    return Use(saved=size, passing=size)


def or_its_copy(key: int | str, operand: Operand, copied: bool, needed: bool = True) -> Use:
    """An operand that torch may copy into another order first. It keeps whichever it used."""
    if copied:
        return Use(saved=operand.bytes * needed, passing=operand.bytes)
    return Use((key,) * needed)


def in_input_order(run: Run, use: Use) -> Use:
    """For a layer whose output has its axes in the same order in memory as its input."""
    rank = len(run.output.sizes)
    whole = (one for one in run.inputs if len(one.sizes) == rank and 0 not in one.strides)
    first = max(whole, key=lambda one: one.elements, default=run.output)
    return use._replace(strides=strides.dense(run.output.sizes, strides.order_of(first.strides)))


def channels_last(operand: Operand) -> list[int] | None:
    """The order of its axes in memory, if it is an image or a volume in channels-last format."""
    order = [0, *range(2, len(operand.sizes)), 1]
    lies_so = len(order) in (4, 5) and strides.is_dense(operand.sizes, operand.strides, order)
    return order if lies_so and not operand.is_contiguous else None


def in_input_format(run: Run, use: Use) -> Use:
    """For a layer whose output is contiguous, unless its input has the channels last."""
    return use._replace(strides=strides.dense(run.output.sizes, channels_last(run.input)))


def passed_on(run: Run) -> Use:
    return Use(shares=True, strides=run.input.strides)


def viewed(run: Run) -> Use:
    return Use(shares=True, strides=strides.followed(run.input.strides, run.routes[0] or ()))


def reshaped(run: Run) -> Use:
    """A view where the strides allow one, and else a copy."""
    found = strides.reshaped(run.input.sizes, run.input.strides, run.output.sizes)
    return Use(shares=found is not None, strides=found)
