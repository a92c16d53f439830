"""The whole input shape that a size of the position axes stands for."""

from __future__ import annotations

import re
from contextlib import suppress

from convcalc.analysis.layout import layout_of
from convcalc.analysis.shapes import Fitted, Rejection, walk
from convcalc.graph import Graph
from convcalc.layers.declare import INFERRED
from convcalc.shapes import Shape, batch_of_one, for_each_position


def input_of_size(graph: Graph, size: Shape) -> Shape:
    """A batch of one, with the channels of the graph's own input or those its first layer names."""
    if graph.input is not None:
        layout = layout_of(graph, graph.input)
        return batch_of_one(layout, graph.input, for_each_position(size, layout))
    if graph.layout:
        size, patterns = for_each_position(size, graph.layout), [re.sub("[^NC]", "P", graph.layout)]
    else:
        rank = next((node.layer.rank for node in graph.nodes if node.layer.rank), 1)
        size = size * rank if len(size) == 1 else size
        patterns = [form.replace("P", "P" * len(size)) for form in ("NCP", "NPC", "PNC", "NP")]
    best, most = (1, *size), (False, -1)
    for pattern in patterns:
        shape = batch_of_one(pattern, _channels(graph, pattern, size), size)
        score = (re.sub("[^NC]", "P", layout_of(graph, shape)) == pattern, len(_fit(graph, shape)))
        if score == (True, len(graph.nodes)):
            return shape
        if score > most:
            best, most = shape, score
    return best


def _fit(graph: Graph, shape: Shape) -> list[Fitted]:
    fitted: list[Fitted] = []
    with suppress(Rejection):
        fitted.extend(walk(graph, shape))
    return fitted


def _channels(graph: Graph, pattern: str, size: Shape) -> int:
    """What the first layer with an input size names, unless the channels were flattened first."""
    for index, node in enumerate(graph.nodes):
        for param in node.layer.params:
            if param.default is INFERRED:
                named = node.args.get(param.name)
                if type(named) is not int or named < 1 or param.name.startswith("out_"):
                    return 1
                shape = batch_of_one(pattern, named, size)
                before = _fit(graph._replace(nodes=graph.nodes[:index]), shape)
                return 1 if before and pattern.find("C") not in before[-1].output.origins else named
    return 1
