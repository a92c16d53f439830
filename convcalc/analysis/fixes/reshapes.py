"""Fixes for a reshape that does not fit, or that fits only by changing the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from convcalc import layers
from convcalc.analysis.fixes.edits import Fix, NewLayer, Replace, Set, fix, flatten
from convcalc.analysis.fixes.resizing import earlier_settings, tensor_of
from convcalc.analysis.fixes.trying import trials
from convcalc.analysis.fixes.wording import words
from convcalc.analysis.shapes import Fitted
from convcalc.graph import Graph, Node, TensorId
from convcalc.shapes import Shape, elements, with_axis

_SOME_LINEAR = "the Linear that reads it"


def keeping_the_batch(
    graph: Graph, fitted: Sequence[Fitted], index: int, sizes: Shape
) -> Iterator[Fix]:
    """`sizes` are those that the reshape at `index` asks for."""
    node = graph.nodes[index]
    tensor = tensor_of(fitted, node.sources[0])
    shape = tensor.shape
    if "shape" not in node.args:  # an Unflatten
        axis = node.args["dim"] % len(shape)
        wanted = with_axis(shape, axis, abs(elements(sizes)))
        yield from earlier_settings(graph, fitted, node.sources[0], wanted)
        for free in range(len(sizes)):
            yield fix(Set(node.name, {"unflattened_size": list(with_axis(sizes, free, -1))}))
        return
    if len(shape) < 2 or tensor.channels == 0:
        yield fix(Replace(node.name, [flatten(0)]))
        return
    if len(shape) == 2 < len(sizes) and -1 not in sizes[1:]:
        wanted = (shape[0], elements(sizes[1:]))
        yield from earlier_settings(graph, fitted, node.sources[0], wanted)
    for free in range(1, len(sizes)) if len(sizes) > 2 else ():
        kept = with_axis((shape[0], *sizes[1:]), free, -1)
        yield fix(Replace(node.name, [NewLayer("reshape", {"shape": kept})]))
    yield fix(Replace(node.name, [flatten()]))


def batch_fix(graph: Graph, fitted: Sequence[Fitted], index: int) -> str | None:
    """For a reshape that fits, but changes the batch."""
    fixes = keeping_the_batch(graph, fitted, index, fitted[index].fit.shape)
    name, batch = graph.nodes[index].name, fitted[index].inputs[0].shape[0]
    for trial in trials(graph, fixes, first_reader(graph, index)):
        if trial.fitted[trial.edited.results[name]].output.shape[0] == batch:
            return words(graph, trial.fix, index)
    return None


def first_reader(graph: Graph, index: int) -> str:
    """The first layer with weights after `index`, whose input size has to change with a fix."""
    reached = {index}
    for later in range(index + 1, len(graph.nodes)):
        node = graph.nodes[later]
        if any(source.node in reached for source in node.sources):
            if node.layer.strict_dtype:
                return node.name
            reached.add(later)
    return graph.nodes[index].name


def with_awaited_linear(graph: Graph, sizes: Shape) -> Graph:
    """A recording ends at the reshape that failed, so the Linear after it is missing.

    This adds one that has not run yet and takes the reshape's width, so that the fix can name it.
    """
    if not graph.captured or len(sizes) != 2:
        return graph
    ran = {node.name for node in graph.nodes}
    names = [
        name
        for name, module in graph.captured.module.named_modules()
        if getattr(module, "in_features", None) == sizes[1] and name not in ran
    ]
    if not names:
        return graph
    name = _SOME_LINEAR if names[1:] else names[0]
    last = TensorId(len(graph.nodes) - 1)
    linear = Node(name, layers.find("Linear"), {"in_features": sizes[1]}, (last,))
    return graph._replace(nodes=[*graph.nodes, linear])
