"""From a source and a request to a report."""

from __future__ import annotations

from collections.abc import Mapping

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.layout import layouts_of
from convcalc.analysis.network import Network
from convcalc.errors import NoInput, SpecError
from convcalc.graph import Graph, Input
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec.inputs import index_of
from convcalc.readers.spec.settings import is_tensor, shape_of
from convcalc.report.report import Report
from convcalc.shapes import Shape


def lower(origin: Origin, overrides: Overrides) -> Graph:
    """The graph, with the input that the request stands for, if it gives one."""
    return _with_input(origin, overrides)._replace(request=(origin, overrides))


def _with_input(origin: Origin, overrides: Overrides) -> Graph:
    if overrides.input is not None and overrides.size is not None:
        raise SpecError("give an input or a size, not both")
    if is_tensor(overrides.size):
        raise SpecError("a size is that of the position axes alone", fix="give a tensor as input=")
    graph = origin.graph(overrides)
    if overrides.size is None:
        return graph
    if graph.exported and any(one.sized for one in graph.inputs):
        return graph  # the size went to the axes that the file leaves open
    if graph.frozen and not graph.exported and len(graph.inputs) == 1:
        return graph.with_input(sized=True)  # the model has found its own input of that size
    sizes = overrides.size if isinstance(overrides.size, Mapping) else {graph.wrt: overrides.size}
    inputs = list(graph.inputs)
    for key, size in sizes.items():
        index = index_of(key, inputs)
        inputs[index] = _resized(graph._replace(wrt=index), shape_of(size, {}, "size"))
    if graph.frozen:
        return origin.graph(overrides._replace(input=inputs, size=None))
    return graph._replace(inputs=inputs)


def _resized(graph: Graph, size: Shape) -> Input:
    """`graph.input` at a size. A lone input gets a batch of one; one of several keeps its batch."""
    from convcalc.analysis.sizing import input_of_size

    given = graph.input
    if len(graph.inputs) == 1:
        return given._replace(shape=input_of_size(graph, size), sized=given.shape is None)
    need_shapes(graph)
    axes = zip(
        layouts_of(graph)[graph.wrt], given.shape or (), input_of_size(graph, size), strict=True
    )
    return given._replace(shape=tuple(old if letter == "N" else new for letter, old, new in axes))


def takes_any_input(graph: Graph) -> bool:
    """Whether the input has no shape, and the graph can be analysed without one."""
    return graph.input.shape is None and len(graph.inputs) == 1 and not graph.frozen


def need_shapes(graph: Graph) -> None:
    missing = [one.name for one in graph.inputs if one.shape is None]
    if missing and len(graph.inputs) > 1:
        fix = f"give it in the spec, or with -i {missing[0]}=SHAPE"
        raise NoInput(f"the input {missing[0]} has no shape", fix=fix)
    if missing:
        fix = "give -i or --size; a spec file can also say `input: [N, 3, 224, 224]`"
        raise NoInput("there is no input shape", fix=fix)


def report_of(graph: Graph) -> Report:
    """Raises ShapeError, which holds the report of the layers that did fit."""
    need_shapes(graph)
    report = Report(Network(graph))
    if error := report.network.error():
        error.report = report
        raise error
    return with_known_time(report)


def with_known_time(report: Report) -> Report:
    """The report, unless it has a rate and only a guess of the axis that the rate belongs to."""
    if report.network.rate and any(
        report.network.disputed(row.tensor, Field.numbers, of_time=True)
        for row in (report.layers if report.network.readings else ())
    ):
        raise report.network.needs_layout("what a rate gives in milliseconds")
    return report
