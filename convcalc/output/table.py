"""The table of a report, and its summary."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from convcalc.analysis.fields.figures import Field
from convcalc.output import figures, text
from convcalc.output.grid import Column, fits, print_grid
from convcalc.output.outline import Line, Outline
from convcalc.report.report import Report, Row
from convcalc.report.values import field_value
from convcalc.shapes import N, shape_text
from convcalc.words import counted, in_words


def print_report(report: Report, depth: int | None = None, layer: str | None = None) -> None:
    """`layer` is opened in the table, and is what the summary speaks of."""
    row, outline = report.row(layer), Outline(report)
    level = outline.fitting_depth() if depth is None else depth
    lines = outline.lines(level, None if layer is None else row)
    columns = _columns(report, lines, brief=False)
    if not fits(columns, wrapping=False):
        columns = _columns(report, lines, brief=True)
    hidden = []
    while not fits(columns, wrapping=True) and columns[-1].header in ("MACs", "Params"):
        hidden.append(columns.pop().header)
    print_grid(columns)
    if report.network.rejection is None:
        text.say()
        for label, line in _summary(row):
            text.say(f"{label:<11}{line}", hanging=11)
        if outline.folded and depth is None:
            folded = counted(outline.folded, "block")
            text.say(f"{'Folded':<11}{folded}; --depth {level + 1} opens the next level")
        if hidden:
            text.say(f"{'Hidden':<11}{in_words(hidden[::-1])} by layer, for lack of width")


def shows_time(report: Row) -> bool:
    """Images have a first axis too, but nobody asks whether they are causal along it."""
    axes, rate = len(report.network.position_axes), report.network.rate
    return axes == 1 or "T" in report.layout or bool(axes and rate)


def _columns(report: Report, lines: Sequence[Line], brief: bool) -> list[Column]:
    network = report.network
    rate, time = None if brief else network.rate, network.time or 0

    def cells(first: str, cell: Callable[[Row], str]) -> list[str]:
        return [first, *(cell(line.row) if line.row else "" for line in lines)]

    def field_cells(key: str, cell: Callable[[Sequence[Field]], str]) -> list[str]:
        known: dict[int, str] = {}

        def remembered(row: Row) -> str:
            fields = row.fields
            if id(fields) not in known:
                positions = None if fields[time].doubt else getattr(fields[time], key)
                duration = figures.duration_text(positions, rate) if rate and positions else ""
                known[id(fields)] = cell(fields) + (duration and f" = {duration}")
            return known[id(fields)]

        return cells("", remembered)

    names = ["input", *("  " * line.depth + line.name for line in lines)]
    blocks = {
        index: "bold"
        for index, line in enumerate(lines, 1)
        if not (line.row and line.row.kind == "layer")
    }
    columns = [
        Column("Layer", names, styles={0: "dim", **blocks}, least=16),
        Column(
            "Settings", [report.layout, *_settings(report, lines, brief)], style="dim", least=13
        ),
        Column(
            "Output",
            cells(shape_text(report.input), lambda row: shape_text(row.output)),
            style="cyan",
        ),
    ]
    if network.position_axes:
        spans = field_cells("local_rf", figures.spans_text if brief else figures.rf_text)
        columns.append(Column("RF", spans, True, "magenta"))
        if brief and any(local := field_cells("local_rf", figures.local_text)):
            columns.append(Column("Local", local, True, "magenta"))
        columns.append(Column("Jump", field_cells("jump", figures.jump_text), True))
    if shows_time(report):
        ahead = field_cells("lookahead", lambda fields: figures.lookahead_text(fields[time]))
        for index, line in enumerate(lines if network.readings else (), 1):
            if line.row and not line.row.causal:
                ahead[index] = ahead[index].replace(" causal", "")
        causal = {index: "green" for index, cell in enumerate(ahead) if "causal" in cell}
        columns.append(Column("Lookahead", ahead, True, styles=causal))
    columns.append(Column("Params", cells("", lambda row: _count(row.params)), True))
    columns.append(Column("MACs", cells("", _macs), True))
    return columns


def _macs(row: Row) -> str:
    return _count(row.macs) if row.macs_exact else f"≥{row.macs:,}"


def _count(number: int) -> str:
    return f"{number:,}" if number else ""


def _settings(report: Report, lines: Sequence[Line], brief: bool) -> Iterator[str]:
    known: dict[int, str] = {}
    for line in lines:
        words = [line.label]
        if line.row and line.row.kind == "layer":
            fitted = report.network.fitted[line.row.tensor.node]
            if id(fitted) not in known:
                known[id(fitted)] = figures.settings_text(fitted, brief)
            named_after_type = (line.name.rstrip("0123456789_") or "?") in fitted.layer.name.lower()
            words = ["" if brief and named_after_type else fitted.layer.name, known[id(fitted)]]
        yield " ".join(filter(None, [*words, line.origin]))


def _summary(row: Row) -> Iterator[tuple[str, str]]:
    network = row.network
    yield "Output", shape_text(row.output) + (f" at {row.name}" if row.kind != "network" else "")
    if fields := row.fields:
        mixed = f" from {row.global_from}" if row.global_from else ""
        field = figures.rf_text(fields, shorten=False) + mixed
        yield "Field", f"{field}, jump {figures.jump_text(fields, shorten=False)}"
    if shows_time(row):
        yield from _timing(row)
    guessed = shows_time(row) or network.rests_on_a_guess(row.tensor)
    if guessed and (choices := row.layout_choices):
        options = " or ".join(f"--layout {choice}" for choice in choices)
        yield "Layout", f"{row.layout} is a guess, and these figures depend on it: give {options}"
    if doubt := row.doubt:
        yield "Bound", f"not exact from {network.graph.nodes[doubt.node].name} on: {doubt.reason}"
    each = " a sample" if N in network.input else ""
    macs = ("" if row.macs_exact else "≥") + counted(row.macs, "MAC")
    yield "Cost", f"{counted(row.params, 'parameter')}, {macs}{each}"


def _timing(row: Row) -> Iterator[tuple[str, str]]:
    network, time = row.network, row.network.time or 0
    field, rate, axis = row.fields[time], network.rate, network.position_axes[time]
    answer = {True: "yes", False: "no", None: "not proven"}[row.causal]
    along = f"along input axis {axis} ({row.layout[axis]})"
    if row.causal and (last := network.reads.last_with_axis(row.tensor, time)) not in (
        None,
        row.tensor,
    ):
        along += f" up to {row.network.graph.name_of(last or row.tensor)}"
    ahead = str(field_value(field, "lookahead")).replace("global", "unbounded")
    by_frame = (field.jump or 0) > 1 and network.reads.length(row.tensor, time) != network.input[
        axis
    ]
    stamped = "; an output is stamped at its frame's last input" if by_frame else ""
    yield "Causal", f"{answer} {along}, lookahead {ahead}{stamped}"
    if rate and not field.doubt:
        span = "field" if field.rf is not None else "local field"
        named = {span: field.local_rf, "jump": field.jump, "lookahead": field.lookahead}
        known = [
            f"{name} {figures.duration_text(n, rate)}" for name, n in named.items() if n is not None
        ]
        yield "Time", f"{', '.join(known)} at {rate:,.10g} Hz"
