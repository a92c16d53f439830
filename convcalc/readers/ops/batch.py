"""A free batch: record at several batch sizes, and keep what follows the batch as N."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from convcalc import layers
from convcalc.errors import Error, NeedsBatch, SpecError
from convcalc.graph import Graph, Input, Node, Output, TensorId
from convcalc.graph.footprints import for_one_sample
from convcalc.layers import kinds
from convcalc.layers.kinds import Misfit
from convcalc.readers.ops.log import fitted
from convcalc.shapes import Dim, Shape, at_batch, elements, times_batch

# Two batch sizes show which sizes follow the batch. A batch of 1 and a large one are then checked
# too, since code often takes another path there.
_FIRST, _SECOND, _LARGE = 2, 3, 257
_CONSTANT, _EXPAND, _RESHAPE = map(layers.find, ("constant", "expand", "reshape"))


class Recording(NamedTuple):
    graph: Graph  # if the model failed, it ends with the layer at fault
    shapes: list[Shape]  # of the nodes that fit
    computed: bool  # whether the run needed real values
    dtypes: Sequence[Any]  # of the inputs
    whole: bool = True  # false if it ends before forward does, at a selection by values

    @property
    def failed(self) -> bool:
        return len(self.shapes) < len(self.graph.nodes)


def with_free_batch(
    record: Callable[[Sequence[Input]], Recording], inputs: Sequence[Input]
) -> Graph:
    """The graph for `inputs`, in whose shapes every N is the same free batch.

    `record` runs the model on inputs whose sizes are all numbers.
    """
    shapes_in = [one.shape or () for one in inputs]

    def at(batch: int) -> Recording:
        return record([one._replace(shape=at_batch(one.shape or (), batch)) for one in inputs])

    first, second = at(_FIRST), at(_SECOND)
    nodes = [_freed(*pair) for pair in zip_longest(first.graph.nodes, second.graph.nodes)]
    shapes = _shapes(nodes, shapes_in, first)
    runs = [(_FIRST, first), (_SECOND, second)]
    if first.failed or second.failed:
        # A model written for a batch of one is not wrong: it only cannot take N.
        if not at(1).failed:
            raise _refusal((first if first.failed else second).graph.nodes[-1])
    else:
        # A large batch is too costly on real values. A batch of one may fail, as in BatchNorm.
        others = [1] + [_LARGE] * (not first.computed)
        runs += [(batch, at(batch)) for batch in others]
        runs = [(batch, run) for batch, run in runs if batch > 1 or not run.failed]
    for batch, run in runs:
        _compare(nodes, shapes, batch, run, first)
    freed = zip(first.graph.inputs, shapes_in, strict=True)
    return first.graph._replace(
        nodes=nodes, inputs=[one._replace(shape=shape) for one, shape in freed]
    )


def _outline(node: Node) -> tuple[Any, ...]:
    """Its type and arguments, without the sizes: those are compared through its shape."""
    sizes = [param.name for param in node.layer.params if param.kind is kinds.SIZES]
    return node.layer.name, {name: value for name, value in node.args.items() if name not in sizes}


def _refusal(node: Node) -> Error:
    return NeedsBatch().at(node.place, node.name)


def _freed(first: Node | None, second: Node | None) -> Node:
    if first is None or second is None:
        raise _refusal(first or second)  # type: ignore[arg-type]
    args = dict(first.args)
    for param in first.layer.params:
        if param.kind is kinds.SIZES and param.name in second.args:
            pairs = zip_longest(args[param.name], second.args[param.name])
            args[param.name] = tuple(_freed_size(*pair) for pair in pairs)
    if first.layer is _CONSTANT and args.get("value") != second.args.get("value"):
        args.pop("value", None)
    return first._replace(args=args, footprint=for_one_sample(first.footprint, second.footprint))


def _freed_size(first: int, second: int | None) -> Dim:
    times = (first or 0) // _FIRST
    follows_batch = times > 0 and (first, second) == (times * _FIRST, times * _SECOND)
    return times_batch(times) if follows_batch else first


def _shapes(nodes: Sequence[Node], inputs: Sequence[Shape], run: Recording) -> list[Shape]:
    """Each node's shape under N, by its own rule. One that failed must fail under N too."""
    known = {TensorId(index): shape for index, shape in enumerate(inputs)}
    for index, node in enumerate(nodes[len(inputs) :], len(inputs)):
        try:
            fit = fitted(node.layer, node.args, [known[s] for s in node.sources], run.graph.train)
        except (Misfit, SpecError) as error:
            if index == len(run.shapes) and isinstance(error, Misfit):
                break
            raise _refusal(node) from None
        if index == len(run.shapes):
            raise _refusal(node)
        known[TensorId(index)] = fit.shape
        known |= {TensorId(index, name): state.shape for name, state in fit.states.items()}
    return [known[TensorId(index)] for index in range(len(run.shapes))]


def _compare(
    nodes: Sequence[Node], shapes: Sequence[Shape], batch: int, run: Recording, first: Recording
) -> None:
    """The nodes with `batch` in place of N must be what that batch really gave."""
    sized = [at_batch(shape, batch) for shape in shapes]
    freed = _steps(nodes, sized, first.graph.outputs, batch)
    really = _steps(run.graph.nodes, run.shapes, run.graph.outputs, batch)
    for (node, step), (other, same) in zip_longest(freed, really, fillvalue=(None, None)):
        if step != same:
            raise _refusal(node or other or nodes[-1])


def _steps(
    nodes: Sequence[Node], shapes: Sequence[Shape], outputs: Sequence[Output], batch: int
) -> list[tuple[Node, Any]]:
    """Each node, and then each output, with what must be equal in two graphs of one batch size.

    On a batch of one torch leaves out an `expand` and adds reshapes of its own, as in `linear`.
    There those are passed over, and only the outputs' shapes are compared axis by axis.
    """
    steps: list[tuple[Node, Any]] = []
    numbers: dict[int, int] = {}
    for index, node in enumerate(nodes):
        sources = [(numbers[source.node], source.state) for source in node.sources]
        if batch == 1 and (node.layer is _EXPAND or node.layer is _RESHAPE):
            numbers[index] = sources[0][0]
            continue
        numbers[index] = len(steps)
        size: object = shapes[index : index + 1]  # a layer that failed has none
        if batch == 1:
            size = None if node.layer is _CONSTANT else elements(shapes[index])
        steps.append((node, (None if node.layer is _CONSTANT else _outline(node), sources, size)))
    for name, (index, state), _ in outputs:
        steps.append((nodes[index], (name, numbers[index], state, shapes[index : index + 1])))
    return steps
