"""A trace in the terminal."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from math import prod

from convcalc.analysis.trace import Trace
from convcalc.analysis.trace.grids import Grid
from convcalc.indexing import runs
from convcalc.output import text
from convcalc.output.text import say
from convcalc.output.trace import drawing
from convcalc.output.trace.views import View
from convcalc.output.trace.words import number_text, position_text, ranges_text
from convcalc.shapes import shape_text
from convcalc.words import counted

_INDENT = 2
_MOST_BOXES = 6


def print_trace(trace: Trace, name: str) -> None:
    say(_headline(trace, name))
    if not trace.exact:
        say(f"this is a bound: what {trace.unknown} reads is not known exactly")
    if not trace.region:
        return
    print()
    for axis, letter in enumerate(trace.axes):
        say(f"{letter}  {ranges_text(trace.runs[axis])}{_duration(trace, axis)}", indent=_INDENT)
        if remark := _field_remark(trace, axis):
            say(remark, indent=_INDENT + 3)
    if not trace.rectangular:
        _print_boxes(trace)
    room = max(min(text.width() or 80, 120) - 2 * _INDENT, 16)
    if trace.grid is None:
        _print_region(trace, room)
    else:
        _print_counts(trace, trace.grid, room)


def _headline(trace: Trace, name: str) -> str:
    tensor = f"{name} ({shape_text(trace.network.tensor(trace.source).shape)})"
    share = f"{'' if trace.exact else 'at most '}{trace.total:,} of" if trace.total else "none of"
    sizes = shape_text(f"{size:,}" for size in trace.sizes)
    plural = "s" * (prod(trace.sizes) > 1)
    graph = trace.network.graph
    of = f" of {graph.input.name}" if len(graph.inputs) > 1 else ""
    if trace.forward:
        reached = f"{share} {sizes} output{plural} of {tensor}"
        return f"input {position_text(trace)}{of} reaches {reached}"
    every = all(index is None for index in trace.at)
    subject = (
        f"all outputs of {tensor} read"
        if every
        else f"output {position_text(trace)} of {tensor} reads"
    )
    return f"{subject} {share} {sizes} input{plural}{of}"


def _duration(trace: Trace, axis: int) -> str:
    rate, some = trace.network.rate, trace.runs[axis]
    if trace.forward or not rate or axis != trace.network.time:
        return ""
    from convcalc.output.figures import duration_text

    return f" ({duration_text(some[-1][1] - some[0][0], rate)})"


def _field_remark(trace: Trace, axis: int) -> str | None:
    local, padding = trace.local_fields[axis], trace.padding[axis]
    mixer = trace.network.fields(trace.source)[axis].global_from
    if mixer is not None and not trace.forward:
        remark = f"global from {trace.network.graph.nodes[mixer].name} on"
        return f"{remark}; the local field is {ranges_text(local)}" if local else remark
    if not local or padding is None:
        return None
    count, span = runs.size(local), local[-1][1] - local[0][0]
    spread = f" over a span of {span:,}" if span > count else ""
    share = f"{padding:,} ({min(max(round(100 * padding / count), 1), 99 + (padding == count))}%)"
    return f"field of {count:,}{spread}, " + (f"{share} of it padding" if padding else "no padding")


def _print_boxes(trace: Trace) -> None:
    print()
    say(f"not a rectangle, but these {len(trace.region):,} together:", indent=_INDENT)
    for block in trace.region[:_MOST_BOXES]:
        sides = (f"{a} {ranges_text(some)}" for a, some in zip(trace.axes, block, strict=True))
        say(" × ".join(sides), indent=2 * _INDENT)
    if len(trace.region) > _MOST_BOXES:
        say("and more, which --format json lists", indent=2 * _INDENT)


def _print_picture(lines: Sequence[str], title: str = "") -> None:
    print()
    for line in [title, *lines] if title else lines:
        print(" " * _INDENT + text.printable(line))


def _scale(views: Sequence[View]) -> list[str]:
    if all(view.scale == 1 for view in views):
        return []
    return [f"a cell is {shape_text(f'{view.scale:,}' for view in views)} positions"]


def _print_region(trace: Trace, room: int) -> None:
    # Each axis's field says where its padding is, but not how the axes combine.
    fields = [(field or ()) if trace.rectangular else () for field in trace.fields]
    verb = "reached" if trace.forward else "read"
    signs = {drawing.ALL: verb, drawing.SOME: "in part", drawing.PADDING: "padding"}
    if len(trace.axes) == 2:
        pictures = [("", *drawing.plane(trace.region, fields, trace.sizes, room))]
    else:
        titles = [f"along {letter}" if len(trace.axes) > 1 else "" for letter in trace.axes]
        pictures = [
            (title, *drawing.strip(trace.runs[axis], fields[axis], trace.sizes[axis], room))
            for axis, title in enumerate(titles)
        ]
    for title, lines, views in pictures:
        used = [f"{sign} {word}" for sign, word in signs.items() if sign in "".join(lines)]
        _print_picture(lines, title)
        say("   ".join(used + _scale(views)), indent=_INDENT)


def _print_counts(trace: Trace, grid: Grid, room: int) -> None:
    rank = len(trace.axes)
    if rank < 3 and (table := drawing.numbers(grid, trace.runs, room)):
        _print_picture(table)
    elif rank == 2:
        lines, views = drawing.shaded(grid, trace.region, trace.sizes, room)
        _print_picture(lines)
        key = f"{' '.join(drawing.SHADES)} paths, in quarters of the most"
        say("   ".join([key, *_scale(views)]), indent=_INDENT)
    else:
        for axis, letter in enumerate(trace.axes):
            lines, views = drawing.chart(grid.summed_onto([axis]), trace.sizes[axis], room)
            _print_picture(lines, f"paths along {letter}" if rank > 1 else "")
            for scale in _scale(views):
                say(f"{scale}, and shows their mean", indent=_INDENT)
    falling = sorted(filter(None, grid.cells), reverse=True)
    running = list(accumulate(falling))
    half = bisect_left(running, (running[-1] + 1) // 2) + 1
    each = "–".join(map(number_text, dict.fromkeys([falling[-1], falling[0]])))
    uneven = f"; half of them go through {counted(half, 'position')}" * (falling[0] > falling[-1])
    print()
    say(f"{number_text(running[-1])} path{'s' * (running[-1] > 1)}, {each} a position{uneven}")
