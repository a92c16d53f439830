"""What `convcalc trace` prints: a trace in words and pictures, or one of its values."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from convcalc.analysis.trace import Trace
from convcalc.analysis.trace.grids import Grid
from convcalc.errors import SpecError, quoted, unknown
from convcalc.indexing import runs
from convcalc.indexing.runs import Run, Runs
from convcalc.output import strips, text
from convcalc.output.figures import duration_text, number_text
from convcalc.output.strips import View
from convcalc.output.text import say
from convcalc.report.values import bare
from convcalc.shapes import shape_text
from convcalc.words import counted

_INDENT = 2
_MOST_BOXES = 6
_MOST_PIECES = 12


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
    signs = {strips.ALL: verb, strips.SOME: "in part", strips.PADDING: "padding"}
    if len(trace.axes) == 2:
        pictures = [("", *strips.plane(trace.region, fields, trace.sizes, room))]
    else:
        titles = [f"along {letter}" if len(trace.axes) > 1 else "" for letter in trace.axes]
        pictures = [
            (title, *strips.strip(trace.runs[axis], fields[axis], trace.sizes[axis], room))
            for axis, title in enumerate(titles)
        ]
    for title, lines, views in pictures:
        used = [f"{sign} {word}" for sign, word in signs.items() if sign in "".join(lines)]
        _print_picture(lines, title)
        say("   ".join(used + _scale(views)), indent=_INDENT)


def _print_counts(trace: Trace, grid: Grid, room: int) -> None:
    rank = len(trace.axes)
    if rank < 3 and (table := strips.numbers(grid, trace.runs, room)):
        _print_picture(table)
    elif rank == 2:
        lines, views = strips.shaded(grid, trace.region, trace.sizes, room)
        _print_picture(lines)
        key = f"{' '.join(strips.SHADES)} paths, in quarters of the most"
        say("   ".join([key, *_scale(views)]), indent=_INDENT)
    else:
        for axis, letter in enumerate(trace.axes):
            lines, views = strips.chart(grid.summed_onto([axis]), trace.sizes[axis], room)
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


def _run_text(run: Run) -> str:
    start, stop = run
    return str(start) if stop - start == 1 else f"{start}{'–' if start >= 0 else ' to '}{stop - 1}"


def _pieces(some: Runs) -> Iterator[str]:
    """Each run, or several that repeat at an even step."""
    first = 0
    while first < len(some):
        last, step = first, some[min(first + 1, len(some) - 1)][0] - some[first][0]
        while last + 1 < len(some) and some[last + 1] == tuple(e + step for e in some[last]):
            last += 1
        if last - first < 4:
            last = first
            yield _run_text(some[first])
        else:
            yield "{}, {}, …, {}".format(*(_run_text(some[i]) for i in (first, first + 1, last)))
        first = last + 1


def ranges_text(some: Runs) -> str:
    """Such as `0, 2, …, 40, 45–47`. Of very many stretches, only the first few are listed."""
    pieces = list(_pieces(some))
    if len(pieces) <= _MOST_PIECES:
        return ", ".join(pieces) or "none"
    shown = ", ".join(map(_run_text, some[:6]))
    return f"{shown} and {len(some) - 6:,} more stretches, up to {some[-1][1] - 1}"


def position_text(trace: Trace) -> str:
    return ",".join("_" if index is None else str(index) for index in trace.at)


def value_text(trace: Trace, path: str) -> str:
    """For `--get`. Commas separate entries, and spaces separate axes or rows of counts."""
    key, *indices = path.strip().split(".")
    figures = trace.to_dict()
    if key not in figures.keys() - {"boxes"}:
        raise unknown("key", key, [known for known in figures if known != "boxes"])
    if not trace.exact and key not in ("axes", "at", "input_at", "size", "exact"):
        raise SpecError(
            f"{key} is only a bound: what {trace.unknown} reads is not known exactly",
            fix="trace an earlier layer with --layer, or read the bound from --format json",
        )
    value: Any = trace.positions if key == "positions" else figures[key]
    if key == "ranges":
        value = [[f"{first}-{last}" for first, last in axis] for axis in value]
    for index in indices:
        size = len(value) if isinstance(value, list) else 0
        if not (index.removeprefix("-").isdecimal() and len(index) < 20):
            raise SpecError(f"{key} takes a whole number after the dot, not {quoted(index)}")
        if not -size <= int(index) < size:
            raise SpecError(f"{key} has no entry {index}")
        value = value[int(index)]
    return _flat(value)


def _flat(value: Any) -> str:
    nested = isinstance(value, list) and value and isinstance(value[0], list)
    return " ".join(map(_flat, value)) if nested else bare(value)
