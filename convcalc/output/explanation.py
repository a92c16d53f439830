"""`--explain`: the formula of each size with its numbers filled in, and the weights."""

from __future__ import annotations

from collections.abc import Iterator

from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Fitted
from convcalc.indexing.maps import Segment
from convcalc.indexing.steps import Along, Merge, Split
from convcalc.output import text
from convcalc.report.report import Report
from convcalc.shapes import elements, shape_text


def print_explanation(report: Report, layer: str | None = None) -> None:
    nodes, network = report.row(layer).nodes, report.network
    for index in nodes:
        fitted = network.fitted[index]
        if lines := list(_explained(fitted, network)):
            before = ", ".join(shape_text(tensor.shape) for tensor in fitted.inputs)
            text.say()
            name = network.graph.nodes[index].name
            text.say(f"{name} ({fitted.layer.name}): {before} → {shape_text(fitted.output.shape)}")
            for line in lines:
                text.say(line, indent=2)


def _explained(fitted: Fitted, network: Network) -> Iterator[str]:
    pieces = []
    for tensor, route in zip(fitted.inputs, fitted.fit.routes, strict=True):
        for step in route or ():
            if isinstance(step, Along) and isinstance(step.map, Segment):
                pieces.append(step)
            elif (
                isinstance(step, Along)
                and not step.map.identity
                and (formula := step.map.formula())
            ):
                origins = tensor.origins[network.graph.wrt]
                origin = origins[step.axis] if step.axis < len(origins) else None
                axis = f"axis {step.axis}" if origin is None else network.layout[origin]
                yield f"{axis}: {formula} = {step.map.size_out}"
            elif isinstance(step, Merge | Split) and len(step.sizes) > 1:
                sides = ["·".join(map(str, step.sizes)), str(elements(step.sizes))]
                yield f"axis {step.axis}: " + " = ".join(
                    sides if isinstance(step, Merge) else sides[::-1]
                )
    if pieces:
        total = " + ".join(str(piece.map.size_in) for piece in pieces)
        yield f"axis {pieces[0].axis}: {total} = {pieces[0].map.size_out}"
    if weights := fitted.fit.weights:
        shapes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in weights.items())
        yield f"{shapes}: {fitted.params:,} in all"
    if fitted.states:
        yield ", ".join(
            f"state {name} {shape_text(state.shape)}" for name, state in fitted.states.items()
        )
