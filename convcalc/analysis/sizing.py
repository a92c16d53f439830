"""The whole input shape that a size of the position axes stands for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from convcalc.analysis.fitting import Rejection, walk
from convcalc.analysis.layout import layout_of, position_axes
from convcalc.errors import SpecError
from convcalc.graph import Graph
from convcalc.layers.declare import INFERRED
from convcalc.shapes import Shape


def input_of_size(graph: Graph, size: Shape) -> Shape:
    """A batch of one, with the channels of the graph's own input or those its first layer names."""
    if graph.input is not None or graph.layout:
        own = (
            graph.input
            if graph.input is not None
            else (_named_channels(graph),) * len(graph.layout or "")
        )
        layout = layout_of(graph, own)
        count = len(position_axes(layout))
        if len(size) not in (1, count) or not count:
            raise SpecError(
                f"--size has {len(size)} values, but layout {layout} has {count} position axes"
            )
        return _shaped(layout, own, size * (count // len(size)))
    rank = next((node.layer.rank for node in graph.nodes if node.layer.rank), 1)
    size = size * rank if len(size) == 1 else size
    best, most = (1, *size), (False, -1)
    for pattern, shape in _candidates(_named_channels(graph), size):
        fitted = 0
        with suppress(Rejection):
            for _ in walk(graph, shape):
                fitted += 1
        score = (re.sub("[^NC]", "P", layout_of(graph, shape)) == pattern, fitted)
        if score == (True, len(graph.nodes)):
            return shape
        if score > most:
            best, most = shape, score
    return best


def _shaped(layout: str, channels: Shape, size: Shape) -> Shape:
    sizes = iter(size)
    return tuple(
        1 if letter == "N" else channels[axis] if letter == "C" else next(sizes)
        for axis, letter in enumerate(layout)
    )


def _candidates(channels: int, size: Shape) -> Iterator[tuple[str, Shape]]:
    positions = "P" * len(size)
    for count in dict.fromkeys((channels, 1)):
        for pattern in (f"NC{positions}", f"N{positions}C", f"{positions}NC", f"N{positions}"):
            yield pattern, _shaped(pattern, (count,) * len(pattern), size)


def _named_channels(graph: Graph) -> int:
    for node in graph.nodes:
        for param in node.layer.params:
            if param.default is INFERRED:
                named = node.args.get(param.name)
                return (
                    named
                    if type(named) is int and named > 0 and param.name != "out_channels"
                    else 1
                )
    return 1
