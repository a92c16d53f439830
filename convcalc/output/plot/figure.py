"""The whole plot: which layers it shows, and its two panels side by side."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from math import inf, prod
from typing import Any

from matplotlib.figure import Figure
from matplotlib.style import context

from convcalc.analysis.fixes.edits import NewLayer, Replace, applied
from convcalc.analysis.network import Network
from convcalc.analysis.trace import Trace, trace
from convcalc.analysis.trace.sweep import links_into
from convcalc.graph import TensorId
from convcalc.output.plot.panels import INK, SETTINGS, Stage, draw_cone, draw_growth, draw_paths
from convcalc.output.trace import position_text
from convcalc.report.report import Report
from convcalc.shapes import shape_text
from convcalc.words import counted, visible

_NAME_LENGTH = 28
_TITLE_LENGTH = 48
_MOST_STAGES = 40


def picture(report: Report, source: TensorId, at: Any, form: str) -> bytes:
    stages = _stages_to(report.network, source)
    # A global pool reads all inputs alike, so the last layer that has positions is drawn instead.
    spread = [
        stage for stage in stages[1:] if prod(report.network.reads.places(stage.last).sizes) > 1
    ]
    if at is None and spread and any(field.rf is None for field in stages[-1].fields):
        source = spread[-1].last
    found = trace(report.network, source, at)
    content = io.BytesIO()
    with context(["default", SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {"Date": None, "Creator": None} if form == "svg" else {"Software": None}
        figure = _figure(report, stages, found)
        figure.savefig(content, format=form, dpi=130, metadata=metadata, bbox_inches="tight")
    return content.getvalue()


def _short(name: str, length: int = _NAME_LENGTH, start: int = 0) -> str:
    """A long name with its middle cut out. The first piece that is kept begins at `start`."""
    if len(name) <= length:
        return name
    head = "…" * bool(start) + name[start : start + length // 3]
    return f"{head}…{name[len(head) + 1 - length :]}"


def _labels(names: Sequence[str]) -> list[str]:
    """Short names. Those that would be equal keep the place at which they first differ."""
    labels = [_short(name) for name in names]
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        alike = [index for index, other in enumerate(labels) if other == label]
        columns = zip(*(names[index] for index in alike), strict=False)
        start = next((max(at - 3, 0) for at, some in enumerate(columns) if len(set(some)) > 1), 0)
        for index in alike:
            labels[index] = _short(names[index], start=start)
    counts = Counter(labels)
    return [f"{label} ({row})" if counts[label] > 1 else label for row, label in enumerate(labels)]


def _local(found: Trace) -> Trace | None:
    """The same trace without the norms and attention that read everything, if it is then local."""
    network, graph = found.network, found.network.graph
    if found.listed or all(field.rf for field in network.fields(found.source)):
        return None
    edits = [
        Replace(node.name, [NewLayer("Identity")])
        for node, one in zip(graph.nodes, network.fitted, strict=False)
        if one.fit.leak_cause and not one.states and one.fit.shape == one.inputs[0].shape
    ]
    edited = applied(graph.with_input(layout=network.layout), edits)
    source = found.source._replace(node=edited.results[graph.nodes[found.source.node].name])
    local = Network(edited.graph)
    wanted = [field.local_rf for field in network.fields(found.source)]
    same = not local.rejection and [field.rf for field in local.fields(source)] == wanted
    return Trace(local, source, found.at, forward=False) if same and all(wanted) else None


def _figure(report: Report, stages: list[Stage], found: Trace) -> Figure:
    series = len(found.axes) == 1
    height = max(1.5 + (0.26 if len(stages) < 20 else 0.16) * len(stages), 3 if series else 4.6)
    figure = Figure((10, height), layout="constrained")
    growth, reads = figure.subplots(1, 2, width_ratios=(1, 2.4 if series else 1.25), sharey=series)
    draw_growth(growth, report.network, stages)
    names = [visible(report.network.graph.name_of(stage.tensors[0])) for stage in stages]
    growth.set_yticks(range(len(stages)), _labels(names))
    growth.set_ylim(-0.5, len(stages) - 0.5)
    growth.tick_params(axis="y", length=0, labelcolor=INK, labelsize=8)
    local = None if series else _local(found)
    if series:
        draw_cone(reads, found, [stage for stage in stages if stage.last.node <= found.source.node])
        reads.tick_params(axis="y", length=0)
        reads.spines["left"].set_visible(False)
    else:
        draw_paths(reads, local or found)
    name = _short(visible(report.network.graph.name_of(found.source)))
    caption = (
        f"output {position_text(found)} of {name} reads"
        f" {'' if found.exact else 'at most '}{counted(found.total, 'input')}"
    )
    lines = textwrap.wrap(caption, _TITLE_LENGTH * (3 if series else 2) // 2)
    if local:
        lines.append(f"shown: the {local.total:,} of its local field")
    reads.set_title("\n".join(lines))
    title = (
        f"{_short(visible(report.name or 'network'), _TITLE_LENGTH)} on {shape_text(report.input)}"
    )
    if len(report.inputs) > 1:
        title += f", with respect to {_short(visible(report.network.graph.input.name))}"
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold")
    return figure


def _settled(network: Network, path: list[TensorId]) -> list[TensorId]:
    """A path back to the input, without the tensors whose field a later one narrows again.

    Attention scores before their mask are such tensors.
    """
    kept = path[:1]
    for tensor in path[1:-1]:
        pairs = zip(network.fields(tensor), network.fields(kept[-1]), strict=True)
        passing = any(
            (own.doubt and not later.doubt)
            or (own.rf or inf) > (later.rf or inf)
            or (later.causal() and not own.causal() and own.lookahead is None)
            for own, later in pairs
        )
        if not passing:
            kept.append(tensor)
    return [*kept, path[-1]]


def _stages_to(network: Network, source: TensorId) -> list[Stage]:
    """The stages on the widest path from the input to `source`; of very many, an even sample."""

    def reach(tensor: TensorId) -> list[tuple[bool, int]]:
        return [(field.rf is None, field.local_rf or 0) for field in network.fields(tensor)]

    def look(tensor: TensorId) -> object:
        fields, sizes = network.fields(tensor), network.reads.places(tensor).sizes
        if network.reads.is_listed(source):  # each slice and roll of a window changes the sizes
            return [field.rf for field in fields], prod(sizes) > 1
        return [(field.rf, field.local_rf, field.jump) for field in fields], sizes

    path = [source]
    while path[-1] != network.input_id:
        read = (link.read for link in links_into(network, path[-1]))
        path.append(max(read, key=reach, default=network.input_id))
    if network.reads.is_listed(source):
        path = _settled(network, path)
    groups = [list(group) for _, group in groupby(reversed(path), look)]
    # Pointwise layers at the start are the input's stage, unless there is nothing else to show.
    groups[:1] = (
        [[network.input_id]]
        if len(groups) > 1 or source == network.input_id
        else [[network.input_id], [source]]
    )
    if len(groups) > _MOST_STAGES:
        groups = [
            groups[slot * (len(groups) - 1) // (_MOST_STAGES - 1)] for slot in range(_MOST_STAGES)
        ]
    return [Stage(group, network.fields(group[-1])) for group in groups]
