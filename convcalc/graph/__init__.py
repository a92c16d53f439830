"""The one form that every reader gives: inputs, then layers in order, and the outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from convcalc.errors import Place
from convcalc.layers.declare import Fit, LayerType
from convcalc.shapes import Shape

if TYPE_CHECKING:
    from convcalc.graph.footprints import Footprint


class TensorId(NamedTuple):
    """A tensor: the output of the node at `node`, or one of its recurrent states."""

    node: int
    state: str = ""


class Input(NamedTuple):
    """One input of the network. Input number i is also the node at index i."""

    name: str = "input"
    shape: Shape | None = None
    layout: str | None = None  # as the user gave it
    rate: float | None = None  # time steps per second
    dtype: str | None = None  # torch's name for it; None is floats, or ids if they are looked up
    sized: bool = False  # the user gave only the sizes of the position axes
    by_name: bool = False  # a model takes it as a keyword, and not by position
    example: Any = None  # the user's own tensor, for a model that has to run on real values


class Output(NamedTuple):
    """One tensor that a network or a block returns."""

    name: str  # its index or key in what is returned, with dots between nested ones
    tensor: TensorId
    is_state: bool = False  # a recurrent state or a cache, returned beside a sequence


class Node(NamedTuple):
    name: str  # unique; dots join it to the names of its blocks
    layer: LayerType
    args: Mapping[str, Any]  # as given; nodes that share one object share the work of fitting
    sources: tuple[TensorId, ...]
    place: Place | None = None
    block: int | None = None  # index into Graph.blocks
    shares: int | None = None  # the earlier node whose weights this one uses
    # Tells apart recorded layers whose values differ in ways that `args` does not show.
    checksum: int | None = None
    # Gives a numpy array that broadcasts to a constant's shape, or to a layer's `weight`, if that
    # may be a mask. NaN stands for a value that is learned, and so could be any.
    mask: Callable[[], Any] | None = None
    misfit: bool = True  # false where a model failed by a bug, and not for a size or a dtype
    footprint: Footprint | None = None


class Block(NamedTuple):
    """A named run of nodes."""

    name: str
    type: str
    nodes: range
    output: TensorId
    place: Place | None = None
    block: int | None = None  # the block around it
    outputs: Sequence[Output] = ()  # all that it returns, where that is more than `output`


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
    # What its forward returned; appended layers come after. Empty if the graph ends sooner.
    outputs: Sequence[Output]
    record: Callable[[Sequence[Input]], Graph]  # the same module on other inputs
    # Runs a module (this one or a copy) on a tensor for each input, and names what it returns.
    call: Callable[[Any, Sequence[Any]], Mapping[str, Any]]
    dtypes: Sequence[Any]  # the torch.dtype that each input was recorded with


class Exported(NamedTuple):
    """The ONNX file that a graph was read from."""

    path: str
    record: Callable[[Sequence[Input]], Graph]  # the same file on other inputs
    inputs: Sequence[str]  # the file's name for each input
    tensors: Mapping[TensorId, str]  # and for each tensor that it has too
    modules: Collection[str]  # the last part of each name that the model's author chose


class Graph(NamedTuple):
    """A reader first makes one with the settings alone, and then adds the nodes and outputs."""

    inputs: Sequence[Input] = (Input(),)
    nodes: Sequence[Node] = ()  # one for each input, then the layers
    outputs: Sequence[Output] = ()
    blocks: Sequence[Block] = ()
    wrt: int = 0  # the input that field figures are with respect to
    forward: Mapping[str, Any] = {}  # the arguments of a model's forward that are no tensors
    name: str | None = None
    train: bool = False
    dtype: str | None = None  # of its weights and other floats, where something says so
    expectations: Sequence[Expectation] = ()
    silences: Sequence[Silence] = ()
    frozen: bool = False  # its sizes were recorded from code, and hold for these inputs alone
    captured: Captured | None = None
    exported: Exported | None = None
    assumptions: Sequence[str] = ()  # what its source cannot show, in words for the user
    pasted: bool = False  # it was read from the code or the printout of an nn.Sequential
    request: Any = None  # the origin and the overrides that it was lowered from

    @property
    def input(self) -> Input:
        """The input that field figures are with respect to."""
        return self.inputs[self.wrt]

    @property
    def output(self) -> TensorId:
        """The first output."""
        return self.outputs[0].tensor

    @property
    def layers(self) -> range:
        """The indices of the nodes that are not inputs."""
        return range(len(self.inputs), len(self.nodes))

    def with_input(self, **changes: Any) -> Graph:
        """The graph with some attributes of `input` changed."""
        inputs = list(self.inputs)
        inputs[self.wrt] = self.input._replace(**changes)
        return self._replace(inputs=inputs)

    def name_of(self, tensor: TensorId) -> str:
        name = self.nodes[tensor.node].name
        return f"{name}.{tensor.state}" if tensor.state else name

    def last_uses(self) -> dict[TensorId, int]:
        """For each tensor that is read, the last node that reads it. Outputs outlast them all."""
        last = {source: index for index, node in enumerate(self.nodes) for source in node.sources}
        return last | {output.tensor: len(self.nodes) for output in self.outputs}


INPUT_TYPE = LayerType(
    "input",
    "An input of the network.",
    (),
    lambda call, args: Fit(call.shape, ()),
    inputs=(0, 0),
    keeps_integers=True,
)


def input_nodes(inputs: Sequence[Input]) -> list[Node]:
    """What every graph's list of nodes starts with."""
    return [Node(one.name, INPUT_TYPE, {}, ()) for one in inputs]


def only_output(tensor: TensorId) -> list[Output]:
    return [Output("0", tensor)]
