"""The whole input shape that a size of the position axes stands for."""

from __future__ import annotations

import re

from convcalc.analysis.fitting import shapes_of
from convcalc.analysis.layout import layouts_of
from convcalc.graph import Graph
from convcalc.layers.declare import INFERRED
from convcalc.shapes import Shape, batch_of_one, for_each_position


def input_of_size(graph: Graph, size: Shape) -> Shape:
    """A batch of one, with the channels of the graph's own input or those its first layer names."""
    given = graph.input
    if given.shape is not None:
        layout = layouts_of(graph)[graph.wrt]
        return batch_of_one(layout, given.shape, for_each_position(size, layout))
    if given.layout:
        size, patterns = for_each_position(size, given.layout), [_pattern(given.layout)]
    else:
        rank = next((node.layer.rank for node in graph.nodes if node.layer.rank), 1)
        size = size * rank if len(size) == 1 else size
        patterns = [form.replace("P", "P" * len(size)) for form in ("NCP", "NPC", "PNC", "NP")]
    best, most = (1, *size), (False, -1)
    for pattern in patterns:
        shape = batch_of_one(pattern, _channels(graph, pattern, size), size)
        layouts, fitted, _ = shapes_of(graph.with_input(shape=shape))
        score = (_pattern(layouts[graph.wrt]) == pattern, len(fitted))
        if score == (True, len(graph.nodes)):
            return shape
        if score > most:
            best, most = shape, score
    return best


def _pattern(layout: str) -> str:
    return re.sub("[^NC]", "P", layout)


def _channels(graph: Graph, pattern: str, size: Shape) -> int:
    """What the first layer with an input size names, unless the channels were flattened first."""
    for index, node in enumerate(graph.nodes):
        for param in node.layer.params:
            if param.default is INFERRED:
                named = node.args.get(param.name)
                if type(named) is not int or named < 1 or param.name.startswith("out_"):
                    return 1
                before = graph._replace(nodes=graph.nodes[:index])
                last = shapes_of(
                    before.with_input(shape=batch_of_one(pattern, named, size))
                ).fitted[-1]
                return named if pattern.find("C") in last.output.origins[graph.wrt] else 1
    return 1
