"""Networks that run, but are probably wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from convcalc.analysis.lint.axes import misused_axes
from convcalc.analysis.lint.batch import changed_batch
from convcalc.analysis.lint.finding import CODES, Finding
from convcalc.analysis.lint.series import series_findings, unequal_rates
from convcalc.analysis.lint.skipping import skipped_inputs
from convcalc.analysis.lint.taps import wasted_taps
from convcalc.analysis.network import Network
from convcalc.errors import unknown
from convcalc.graph import Graph

__all__ = ["CODES", "Finding", "few", "findings"]

_MOST_OF_A_KIND = 5


def findings(network: Network) -> list[Finding]:
    """The warnings, then the notes, each in the order of the layers, less those silenced."""
    found = [one for each in network.judged for one in misused_axes(each)]
    # The field of half a network says little: later layers may fill what it skips.
    if not network.rejection:
        found += wasted_taps(network)
        for output in dict.fromkeys(one.tensor for one in network.outputs):
            found += changed_batch(network.by_input[0], output)
            found += unequal_rates(network, output)
            for each in network.by_input:
                if each is network or (each.position_axes and each.reads.depends(output)):
                    found += [*skipped_inputs(each, output), *series_findings(each, output)]
    # A reshape that changes the batch may mix axes too, and one fix mends both.
    rebatched = {("mixed-axes", one.node) for one in found if one.code == "changed-batch"}
    found = [one for one in found if (one.code, one.node) not in rebatched]
    found = _unsilenced(network.graph, list(dict.fromkeys(found)))
    return sorted(found, key=lambda finding: (not finding.is_warning, finding.node))


def _unsilenced(graph: Graph, found: list[Finding]) -> list[Finding]:
    for silence in graph.silences:
        if silence.code not in CODES:
            raise unknown("warning code", silence.code, CODES, silence.place)
    silenced = {(silence.code, silence.layer) for silence in graph.silences}

    def is_silenced(code: str, index: int) -> bool:
        names, block = [None, graph.nodes[index].name], graph.nodes[index].block
        while block is not None:
            names.append(graph.blocks[block].name)
            block = graph.blocks[block].block
        return any((code, name) in silenced for name in names)

    return [one for one in found if not is_silenced(one.code, one.node)] if silenced else found


def few(found: Sequence[Finding]) -> list[Finding]:
    """A mistake in a repeated block is one mistake, and must not flood the output."""
    totals, kept = Counter(one.code for one in found), []
    seen: Counter[str] = Counter()
    for one in found:
        seen[one.code] += 1
        if seen[one.code] == _MOST_OF_A_KIND < totals[one.code]:
            more = totals[one.code] - _MOST_OF_A_KIND
            kept.append(one._replace(message=f"{one.message} (and {more:,} more like it)"))
        elif seen[one.code] <= _MOST_OF_A_KIND:
            kept.append(one)
    return kept
