"""The one form that every source lowers to: layers in order, each naming its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.errors import Place
from convcalc.layers.declare import LayerType
from convcalc.shapes import Shape


class TensorId(NamedTuple):
    """A tensor: the output of the node at `node`, or one of its recurrent states."""

    node: int
    state: str = ""


INPUT = TensorId(-1)


class Node(NamedTuple):
    name: str  # unique; dots join it to the names of its blocks
    layer: LayerType
    args: Mapping[str, Any]  # as given; nodes that share one object share the work of fitting
    sources: tuple[TensorId, ...]
    place: Place | None = None
    block: int | None = None  # index into Graph.blocks
    shares: int | None = None  # the earlier node whose weights this one uses
    # Of a recorded constant's values, where they are known. It is never written to a spec.
    checksum: int | None = None


class Block(NamedTuple):
    """A named run of nodes."""

    name: str
    type: str
    nodes: range
    output: TensorId
    place: Place | None = None
    block: int | None = None  # the block around it


class Condition(NamedTuple):
    operator: str  # = != < <= > >=
    value: Any  # a number, a flag, a word, None, or a tuple of conditions and wildcards
    milliseconds: bool = False


class Expectation(NamedTuple):
    """A condition on a key of the report, for the named layer or block, or the whole network."""

    key: str
    condition: Condition
    text: str  # the condition as the user wrote it
    layer: str | None = None
    place: Place | None = None


class Silence(NamedTuple):
    """A warning code that is not wanted, on the named layer or block, or anywhere."""

    code: str
    layer: str | None = None
    place: Place | None = None


class Captured(NamedTuple):
    """The torch module that a graph was recorded from."""

    module: Any
    output: TensorId  # what its forward returned; appended layers come after
    record: Callable[[Shape], Graph]  # the same module on another input


class Graph(NamedTuple):
    nodes: Sequence[Node] = ()
    output: TensorId = INPUT
    input: Shape | None = None
    blocks: Sequence[Block] = ()
    name: str | None = None
    layout: str | None = None
    rate: float | None = None
    train: bool = False
    expectations: Sequence[Expectation] = ()
    silences: Sequence[Silence] = ()
    frozen: bool = False  # its sizes were recorded from code, and hold for this input alone
    assumptions: Sequence[str] = ()  # what the source cannot show, and the figures take for granted
    sized: bool = False  # the user gave only the sizes of the position axes
    captured: Captured | None = None
