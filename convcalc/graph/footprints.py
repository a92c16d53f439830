"""What a reader saw of a layer's memory, which its type and its shapes do not show.

A graph leaves out copies and casts, and does not say how long a variable holds on to a tensor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.layers.memory import Operand


class Held(NamedTuple):
    """A tensor, and the storage that it lies in."""

    operand: Operand
    storage: object  # equal for tensors that share it
    bytes: int  # of the whole storage; none are counted for weights and buffers


class Moment(NamedTuple):
    """The bytes of all activations around the operation that gave a layer."""

    before: int
    after: int  # with its results, and still with its operands
    earlier: int  # the most since the last layer, in operations that have no row


class Footprint(NamedTuple):
    """Whatever is missing here is worked out from the layer's type, as for a spec."""

    weight_bytes: int | None = None
    dtype: str | None = None  # of the output
    frozen: bool = False  # its weights need no gradient
    single: bool = False  # it is one operator, so it makes no tensor but its results
    # The rest is known only from a run.
    moment: Moment | None = None
    inputs: Sequence[Held | None] = ()
    output: Held | None = None
    also_kept: Sequence[Held] = ()  # what its row does not read: computed weights, and indices
    unlisted: Mapping[str, Any] = {}  # for `Run.unlisted`, with a Held for each tensor
    beside: Sequence[str] = ()  # the operations next to it that have no row, such as a cast
    returns_more: bool = False  # the call has further results, such as indices
    holds_more: bool = False  # in inference torch may run a fused kernel in its place
    keeps_more: bool = False  # work on weights alone came before it, and may keep tensors too
    autograd: bool | None = True  # False under no_grad; None where the model decides what to keep


def for_one_sample(two: Any, three: Any) -> Any:
    """A footprint, or a part of one, for a batch of one, from those for batches of two and three.

    Each size is taken to be a fixed part plus a part for each sample.
    """

    def size(at_two: int, at_three: int) -> int:
        return min(max(2 * at_two - at_three, at_two // 2), at_two)

    match two, three:
        case Footprint(), Footprint():
            pairs = zip(two.inputs, three.inputs, strict=False)
            return two._replace(
                moment=for_one_sample(two.moment, three.moment),
                inputs=[for_one_sample(*pair) for pair in pairs],
                output=for_one_sample(two.output, three.output),
                unlisted={
                    name: for_one_sample(value, three.unlisted.get(name))
                    for name, value in two.unlisted.items()
                },
            )
        case Moment(), Moment():
            return Moment(*map(size, two, three))
        case Held(), Held():
            elements = size(two.operand.elements, three.operand.elements)
            operand = two.operand._replace(elements=elements)
            return Held(operand, two.storage, size(two.bytes, three.bytes))
    return two


def joined(
    first: Footprint | None, main: Footprint | None, last: Footprint | None
) -> Footprint | None:
    """Of a chain of operations that is one layer, whose rule counts what lies between them."""
    if not (first and first.moment and main and main.moment and last):
        return main
    after = first.moment.before + main.moment.after - main.moment.before
    moment = first.moment._replace(after=after)
    beside = list(dict.fromkeys([*first.beside, *main.beside, *last.beside]))
    return main._replace(moment=moment, inputs=first.inputs, output=last.output, beside=beside)
