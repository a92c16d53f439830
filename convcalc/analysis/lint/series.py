"""What only matters where the axis is time."""

from __future__ import annotations

from collections.abc import Iterator

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.strands import Strand
from convcalc.analysis.lint.finding import Finding, finding
from convcalc.analysis.lint.skipping import origin
from convcalc.analysis.network import Network
from convcalc.analysis.trace.sweep import links_to
from convcalc.graph import TensorId
from convcalc.words import in_words


def series_findings(network: Network, output: TensorId) -> Iterator[Finding]:
    time = network.series_axis
    if time is None or network.input_sizes[time] == 1:
        return
    field, end = network.fields(output)[time], network.reads.strand(output, time)
    if field.doubt or not field.local_rf or end is None:
        return
    # A network that reads its whole input at every step has no history to fill.
    if field.lookahead is not None:
        yield from _too_short(network, end, network.input_sizes[time])
    if field.causal():
        yield from _leaks_in_training(network, output, time)
    elif not network.reads.is_collapsed(output, time):
        yield from _shifted(network, field, end, network.input_sizes[time])


def unequal_rates(network: Network, output: TensorId) -> Iterator[Finding]:
    """Each series is judged in its own steps, which must then line up in time."""
    rated = [each for each in network.by_input if each.rate and each.time is not None]

    def durations(tensor: TensorId) -> dict[str, str]:
        """One step in milliseconds, by input. Empty if they agree. Global reads are skipped."""
        fields = [(each, each.fields(tensor)[each.time or 0]) for each in rated]
        found = {
            each.graph.input.name: f"{1000 * field.jump / (each.rate or 1):.6g}"
            for each, field in fields
            if field.jump and field.rf and field.lookahead is not None and not field.doubt
        }
        return found if len(set(found.values())) > 1 else {}

    if len(rated) > 1 and durations(output):
        while earlier := next(filter(durations, network.graph.nodes[output.node].sources), None):
            output = earlier
        steps = in_words(f"{ms} ms of {name}" for name, ms in durations(output).items())
        message = f"one step here is {steps}, so the series drift apart"
        yield finding("unequal-rates", output.node, message, "resample them to one rate before it")


def _too_short(network: Network, end: Strand, size: int) -> Iterator[Finding]:
    spans = network.reads.spans
    if spans(end).narrowest > size:
        field = spans(end).widest
        yield finding(
            "short-input",
            origin(end, lambda strand: spans(strand).narrowest > size).node,
            f"the field outgrows the input here, and ends at {field:,} steps against {size:,}:"
            " every output reads padding",
            f"give at least {field:,} steps, or use fewer layers or smaller dilations",
        )


def _leaks_in_training(network: Network, output: TensorId, time: int) -> Iterator[Finding]:
    if not any(fitted.fit.leaks_in_training for fitted in network.fitted):
        return
    nodes = [
        made.node
        for read, made, _ in links_to(network, output)
        if network.fitted[made.node].fit.leaks_in_training
        and network.reads.axes_holding(read, time)
    ]
    if nodes:
        yield finding(
            "train-leak",
            nodes[-1],
            "the network is causal in eval mode only: in training this layer's statistics span"
            " all time steps, as --train shows",
            "use LayerNorm over the channels, or weight normalisation",
        )


def _is_unpadded(field: Field, end: Strand, size: int) -> bool:
    """Whether the first output's field and the last one's both lie inside the input."""
    if field.start != 0 or not field.rf or not end.table:
        return False
    return bool(end.table.at(end.table.lasts, [end.size - 1])[0] < size)


def _shifted(network: Network, field: Field, end: Strand, size: int) -> Iterator[Finding]:
    shift, jump = field.lookahead, field.jump
    if not (shift and jump and jump >= 1 and end.size > 1 and _is_unpadded(field, end, size)):
        return
    node = origin(end, lambda strand: network.reads.spans(strand).lookahead > 0).node
    fix, fitted = "align the targets with that input", network.fitted[node]
    if fitted.fit.weights and hasattr(fitted.args, "padding"):
        in_code = network.graph.pasted or network.graph.frozen
        fix += ", or pad the start of each layer's input" if in_code else ", or use padding=causal"
    last = "t" if jump == 1 else f"{jump}·t"
    yield finding(
        "shifted",
        node,
        f"nothing is padded, so the outputs are shifted by {shift:,}: output t reads up to input"
        f" {last} + {shift + jump - 1}",
        fix,
    )
