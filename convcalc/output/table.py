"""The table of a report, with the columns that the terminal has room for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from convcalc.output import figures, text
from convcalc.output.grid import Column, breaks_words, fits, print_grid
from convcalc.output.outline import Line, Outline
from convcalc.output.summary import summary
from convcalc.report.report import Report, Row
from convcalc.words import counted, in_words

_COSTS = ("Params", "MACs")


def print_report(report: Report, depth: int | None = None, layer: str | None = None) -> None:
    """`layer` is opened in the table, and is what the summary speaks of."""
    row, outline = report.row(layer), Outline(report, depth)
    lines = outline.lines(None if layer is None else row)
    columns = columns_of(report, lines, brief=False)
    if not fits(columns, wrapping=False):
        columns = columns_of(report, lines, brief=True)
        if breaks_words(columns):
            columns = [_rounded(one) if one.header in _COSTS else one for one in columns]
    hidden = []
    while not fits(columns, wrapping=True) and columns[-1].header in _COSTS:
        hidden.append(columns.pop().header)
    print_grid(columns)
    print_summary(row, outline, lines, depth is None)
    if hidden and report.network.rejection is None:
        text.say_labelled([("Hidden", f"{in_words(hidden[::-1])} by layer, for lack of width")])


def _rounded(column: Column) -> Column:
    """A column that reaches a billion, with 1.23G for 1,234,567,890. Bounds stay whole."""

    def rounded(cell: str) -> str:
        if not cell[:1].isdigit():
            return cell
        number = float(f"{int(cell.replace(',', '')):.3g}")
        power = min(f"{number:,.0f}".count(","), 5)
        return f"{number / 1000**power:g}{' kMGTP'[power]}".strip()

    is_long = any(cell.count(",") > 2 for cell in column.cells)
    return column._replace(cells=list(map(rounded, column.cells))) if is_long else column


def print_summary(row: Row, outline: Outline, lines: Sequence[Line], by_default: bool) -> None:
    """`by_default` says that the depth of the outline was not asked for."""
    if row.network.rejection is None:
        text.say()
        text.say_labelled(summary(row, [line.row for line in lines if line.row]))
        text.say_labelled(("Folded", line) for line in _folded(outline, by_default))


def _folded(outline: Outline, by_default: bool) -> Iterator[str]:
    if outline.folded and by_default:
        blocks = counted(outline.folded, "block")
        yield f"{blocks}; --depth {outline.depth + 1} opens the next level"
    if outline.left_out:
        operations = counted(outline.left_out, "operation")
        yield f"{operations}; --depth {outline.full_depth} shows every row"


def columns_of(report: Report, lines: Sequence[Line], brief: bool) -> list[Column]:
    network = report.network
    is_open = report.rows.open is not None
    rate, time = None if brief else network.rate, network.time or 0

    def cost_cells(cell: Callable[[Row], str]) -> list[str]:
        """Outputs get empty cells: their cost is already in the rows of their layers."""
        return [cell(line.row) if line.row and line.row.kind != "output" else "" for line in lines]

    def field_cells(key: str, cell: Callable[[Row], str]) -> list[str]:
        known: dict[int, str] = {}  # most rows share their fields with the row above

        def remembered(row: Row) -> str:
            fields = row.fields
            if id(fields) not in known or is_open:
                positions = (
                    None if fields[time].doubt or row.lacks(key) else getattr(fields[time], key)
                )
                duration = figures.duration_text(positions, rate) if rate and positions else ""
                known[id(fields)] = cell(row) + (duration and f" = {duration}")
            return known[id(fields)] if network.reads.depends(row.tensor) else ""

        return [remembered(line.row) if line.row else "" for line in lines]

    names = ["  " * line.depth + line.name for line in lines]
    styles = {
        index: "dim" if index < len(network.graph.inputs) else "bold"
        for index, line in enumerate(lines)
        if not (line.row and line.row.kind == "layer")
    }
    shapes = (line.row.output if line.row else line.shape for line in lines)
    outputs = ["" if shape is None else figures.sizes_text(shape) for shape in shapes]
    columns = [
        Column("Layer", names, styles=styles, least=16),
        Column("Settings", list(_settings(report, lines, brief)), style="dim", least=13),
        Column("Output", outputs, style="cyan", least=20 if is_open else None),
    ]
    if network.position_axes:
        apart = brief and not is_open  # the local field gets a column of its own
        spans = field_cells("local_rf", _spans if apart else figures.field_text)
        columns.append(Column("RF", spans, True, "magenta"))
        if apart and any(local := field_cells("local_rf", _local)):
            columns.append(Column("Local", local, True, "magenta"))
        columns.append(Column("Jump", field_cells("jump", _jump), True))
    if network.series_axis is not None:
        ahead = field_cells("lookahead", _lookahead)
        for index, line in enumerate(lines if network.readings else ()):
            if line.row and (line.row.lacks("causal") or not network.causal(line.row.tensor)):
                ahead[index] = ahead[index].replace(" causal", "")
        causal = {index: "green" for index, cell in enumerate(ahead) if "causal" in cell}
        columns.append(Column("Lookahead", ahead, True, styles=causal))
    columns.append(Column("Params", cost_cells(_params), True))
    return columns if is_open else [*columns, Column("MACs", cost_cells(_macs), True)]


def _spans(row: Row) -> str:
    return figures.spans_text(row.fields)


def _local(row: Row) -> str:
    return figures.local_text(row.fields)


def _jump(row: Row) -> str:
    return figures.OPEN if row.lacks("jump") else figures.jump_text(row.fields)


def _lookahead(row: Row) -> str:
    if row.lacks("lookahead"):
        return figures.OPEN
    return figures.lookahead_text(row.fields[row.network.time or 0])


def _params(row: Row) -> str:
    return figures.OPEN if row.lacks("params") else _count(row.params)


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
            if id(fitted) not in known or report.rows.open:
                known[id(fitted)] = figures.settings_text(line.row, brief)
            named_after_type = (line.name.rstrip("0123456789_") or "?") in fitted.layer.name.lower()
            words = ["" if brief and named_after_type else fitted.layer.name, known[id(fitted)]]
        yield " ".join(filter(None, [*words, line.origin]))
