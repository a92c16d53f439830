"""What every source of networks offers, and what a request may change about one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from convcalc.graph import Graph


class Overrides(NamedTuple):
    """Values are as the user gave them: text, numbers or sequences."""

    input: Any = None
    size: Any = None
    layout: Any = None
    vars: Mapping[str, Any] = {}
    train: Any = None
    rate: Any = None
    layers: Sequence[str] = ()  # one-line layers to append


class Origin(Protocol):
    """A network that has been read once, and can be lowered for any overrides."""

    def graph(self, overrides: Overrides) -> Graph:
        """Its `input` is None if nothing gives one. `size` may be left to the caller."""
