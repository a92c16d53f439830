"""What every source of networks offers, and what a request may change about one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from convcalc.graph import Graph


class Overrides(NamedTuple):
    """Values are as the user gave them: text, numbers or sequences."""

    # A shape or an example tensor, or several: a list, or a mapping by name or by position.
    # A sequence of ready `Input`s is taken as it is.
    input: Any = None
    size: Any = None  # this and `layout` and `rate`: a mapping by input, or one value for `wrt`
    layout: Any = None
    vars: Mapping[str, Any] = {}
    train: Any = None
    rate: Any = None
    layers: Sequence[str] = ()  # one-line layers to append
    forward: Mapping[str, Any] = {}  # the arguments of a model's forward that are no tensors
    wrt: Any = None  # the name or position of the input that fields are with respect to
    contract: Mapping[str, Any] = {}  # for a model, the keys of the spec that these override
    real_values: bool = False  # a model runs on real tensors, so that torch confirms each shape

    def keywords(self) -> dict[str, Any]:
        """As the library's `analyze`, `solve` and `convert` take them."""
        internal = ("contract", "real_values")
        return {key: value for key, value in self._asdict().items() if key not in internal}


class Origin(Protocol):
    """A network that has been read once, and can be lowered for any overrides."""

    def graph(self, overrides: Overrides) -> Graph:
        """Its `input` is None if nothing gives one. `size` may be left to the caller."""
