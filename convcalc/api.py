"""From a source and a request to a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.errors import NoInput, SpecError
from convcalc.graph import Graph
from convcalc.readers.opening import open_source
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec.settings import shape_of
from convcalc.report.report import Report


def lower(origin: Origin, overrides: Overrides) -> Graph:
    """The graph, with the input that the request stands for, if it gives one."""
    if overrides.input is not None and overrides.size is not None:
        raise SpecError("give an input or a size, not both")
    graph = origin.graph(overrides)
    if overrides.size is not None and (graph.frozen or graph.input.shape is None):
        graph = graph.with_input(sized=True)
    if overrides.size is None or graph.frozen:
        return graph
    from convcalc.analysis.sizing import input_of_size

    return graph.with_input(shape=input_of_size(graph, shape_of(overrides.size, {}, "size")))


def report_of(graph: Graph) -> Report:
    """Raises ShapeError, which holds the report of the layers that did fit."""
    if any(one.shape is None for one in graph.inputs):
        fix = "add `input: [N, 3, 224, 224]` to the spec, or give -i or --size"
        raise NoInput("there is no input shape", fix=fix)
    report = Report(Network(graph))
    if error := report.network.error():
        error.report = report
        raise error
    if graph.input.rate and any(
        report.network.disputed(row.tensor, Field.numbers, of_time=True)
        for row in (report.layers if report.network.readings else ())
    ):
        raise report.network.needs_layout("what a rate gives in milliseconds")
    return report


def analyze(
    source: Any,
    input: Any = None,
    *,
    size: Any = None,
    layout: Any = None,
    vars: Mapping[str, Any] | None = None,
    train: bool | None = None,
    rate: Any = None,
    layers: Sequence[str] = (),
    forward: Mapping[str, Any] | None = None,
    wrt: str | int | None = None,
) -> Report:
    """Compute every layer's shape and field.

    `source` is a path, a spec as a mapping, a list of layers or a `torch.nn.Module`. The other
    arguments override the spec's own, and `layers` are appended to it.
    """
    overrides = Overrides(input, size, layout, vars or {}, train, rate, layers, forward or {}, wrt)
    return report_of(lower(open_source(source), overrides))
