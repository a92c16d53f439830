"""What is known of a network that was given no input shape."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from convcalc.errors import NoInput
from convcalc.graph import TensorId
from convcalc.shapes import Shape

if TYPE_CHECKING:
    from convcalc.analysis.lint import Finding

# These differ from one input to the next in nearly every network.
ALWAYS_OPEN = ("macs", "activations", "peak_bytes", "saved_bytes", "warnings", "rejected")
GIVE_ONE = "give the input with -i or --size, or as `input:` in the spec"


class Formula(str):
    """A size as Python in the sizes of the input's axes, such as `(L - 3) // 2 + 1`."""

    __slots__ = ()


class OpenFigures(NamedTuple):
    """With no input, the network is fitted on a made-up one. These replace its figures."""

    rules: Mapping[str, str]  # by the name of each open axis, the sizes that work, in words
    has_other_sizes: bool  # some combinations outside those rules work too
    shapes: Mapping[TensorId, Shape]
    weights: Mapping[int, Mapping[str, Shape]]  # by node
    inferred: Mapping[int, Mapping[str, Shape]]  # by node, each argument as a shape of one size
    varying: Mapping[TensorId, Collection[str]]  # the keys of the field that differ between inputs
    findings: Sequence[Finding]


def has_formula(shape: Sequence[object]) -> bool:
    return any(isinstance(size, Formula) for size in shape)


def depends_on_input(what: str) -> NoInput:
    return NoInput(f"{what} depends on the input's shape, and there is none", fix=GIVE_ONE)
