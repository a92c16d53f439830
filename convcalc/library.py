"""`analyze`, and the report on a network that may have no input shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from convcalc.api import lower, report_of, takes_any_input, with_known_time
from convcalc.graph import Graph
from convcalc.readers.opening import open_source
from convcalc.readers.origin import Overrides
from convcalc.report.report import Report


def open_report_of(graph: Graph) -> Report:
    """As `report_of`, except that a lone input needs no shape."""
    if not takes_any_input(graph):
        return report_of(graph)
    from convcalc.solver.any_input import report_for_any_input

    return with_known_time(report_for_any_input(graph))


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
    dtype: Any = None,
) -> Report:
    """Compute every layer's shape and field.

    `source` is a path, a spec as a mapping, a list of layers or a `torch.nn.Module`. The other
    arguments override the spec's own, and `layers` are appended to it. `input` is a shape or an
    example tensor, or a list or mapping of them. `forward` holds a module's other arguments, and
    `wrt` names the input that field figures are with respect to. `dtype` is that of the floats, for
    the bytes. With no input, sizes are formulas, and a figure that depends on the input raises
    SpecError.
    """
    overrides = Overrides(
        input, size, layout, vars or {}, train, rate, layers, forward or {}, wrt, dtype
    )
    return open_report_of(lower(open_source(source), overrides))
