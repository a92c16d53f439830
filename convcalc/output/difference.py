"""A diff as tables, for a terminal or for a pull request."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from convcalc.diffing.comparing import SIDES, Diff, LayerChange
from convcalc.diffing.figures import Compared, Figure, figure_of
from convcalc.diffing.layers import BESIDE, shown_settings
from convcalc.keys import KEYS
from convcalc.output import text
from convcalc.output.figures import across, settings_text, sizes_text
from convcalc.output.grid import Column, fits, print_grid
from convcalc.output.problems import print_problem
from convcalc.output.records import markdown_text
from convcalc.report.problems import problem_of
from convcalc.words import counted, in_words

if TYPE_CHECKING:
    from convcalc.report.report import Row

_SIGNS = {"added": "+", "removed": "-", "changed": "~", "affected": ""}
_STYLES = {"added": "green", "removed": "red", "changed": "yellow", "affected": "dim"}
_BESIDE_A_LAYER = {"output": "Output", "rf": "RF", "params": "Params", "macs": "MACs"}


def _figure_text(key: str, figure: Figure) -> str:
    kind, entries = KEYS[key].kind, figure.entries
    if figure.unknown or not entries:
        return figure.unknown or "none"
    if kind == "shape":
        return sizes_text([entry.value for entry in entries])
    if kind == "shapes":
        return ", ".join(sizes_text(entry.value) for entry in entries)
    if kind == "axes":
        return across([str(entry) for entry in entries])
    return ", ".join(f"{e.bound}{e.value:,}" if type(e.value) is int else str(e) for e in entries)


def _change_text(one: Compared) -> str:
    if not one.exact:
        return "not exact"
    pairs = list(zip(one.old.entries, one.new.entries, strict=False))
    numbers = all(type(entry.value) is int for pair in pairs for entry in pair)
    if KEYS[one.key].kind == "shape" or not numbers or len(one.old.entries) != len(one.new.entries):
        return ""
    change = across([f"{new.value - old.value:+,}" for old, new in pairs])
    if KEYS[one.key].topic == "cost" and (before := pairs[0][0].value):
        return f"{change} ({pairs[0][1].value / before - 1:+.1%})"
    return change


def _figure_columns(figures: Sequence[Compared]) -> list[Column]:
    def cells(one: Compared) -> tuple[str, ...]:
        return _figure_text(one.key, one.old), _figure_text(one.key, one.new), _change_text(one)

    # rf, rf_min and local_rf mostly agree, and then share a row.
    groups = groupby(figures, key=lambda one: (one.of, KEYS[one.key].topic, cells(one)))
    rows = [(", ".join(one.name for one in alike), *key[2]) for key, alike in groups]
    names, old, new, change = zip(*rows, strict=True)
    columns = [Column("Figure", names, least=14)]
    columns += [Column("Old", old, True, least=16), Column("New", new, True, least=16)]
    return [*columns, Column("Change", change, True)] if any(change) else columns


def _layer_text(row: Row | None, change: LayerChange) -> str:
    if row is None:
        return ""
    if row.kind == "block":
        return f"split into {counted(len(row.nodes), 'layer')}"
    words = [str(row.type)]
    if row.kind == "layer":
        words.append(settings_text(row))
        other = change.new if row is change.old else change.old
        if other and other.kind == "layer" and settings_text(other) == words[-1]:
            values = shown_settings(row, change.settings)
            words += [f"{name}={value}" for name, value in values.items() if name != BESIDE]
            words += [f"beside {values[BESIDE]}"] if BESIDE in values else []
        words += ["with other values"] * ("values" in change.settings and row is change.new)
    if "from" in change.settings or row.kind == "output":
        words.append("← " + ", ".join(map(row.network.graph.name_of, row.sources)))
    return " ".join(filter(None, words))


def _layer_name(change: LayerChange) -> str:
    old, new = (row and row.name for row in (change.old, change.new))
    return f"{new} (was {old})" if old and new and old != new else str(new or old)


def _layer_figure(change: LayerChange, key: str) -> str:
    rows = [row for row in (change.old, change.new) if row and row.kind != "output"]
    figures = [figure_of(row, key) for row in rows]
    if len(figures) == 2 and figures[0] == figures[1] and (figures[0].exact or figures[0].unknown):
        return ""
    texts = ["?" if one.unknown else _figure_text(key, one) for one in figures]
    return "" if texts in (["0"], ["none"]) else " → ".join(texts)


def _layer_columns(layers: Sequence[LayerChange]) -> list[Column]:
    styles = {index: _STYLES[one.change] for index, one in enumerate(layers)}
    columns = [
        Column("", [_SIGNS[one.change] for one in layers], styles=styles),
        Column("Layer", list(map(_layer_name, layers)), styles=styles, least=16),
    ]
    for side in SIDES:
        cells = [
            "" if one.change == "affected" else _layer_text(getattr(one, side), one)
            for one in layers
        ]
        columns.append(Column(side.title(), cells, least=16))
    for key, header in _BESIDE_A_LAYER.items():
        cells = [_layer_figure(one, key) for one in layers]
        columns.append(Column(header, cells, key != "output", least=14))
    return [column for column in columns if any(column.cells)]


def _closing_lines(diff: Diff) -> Iterator[str]:
    def reason(one: Compared) -> str:
        return one.old.unknown or "has only a bound"

    def named(one: Compared) -> str:
        bound = _figure_text(one.key, one.old)
        return one.name if bound in (one.old.unknown, "unknown") else f"{one.name} {bound}"

    for why, alike in groupby(sorted(diff.undecided, key=reason), key=reason):
        yield f"Not compared, as each side {why}: {in_words(map(named, alike))}."
    if diff.undecided_layers:
        yield f"Not compared, as some settings are unknown: {in_words(diff.undecided_layers)}."
    if diff.misfits:
        yield "Nothing was compared."
    elif not diff.differs:
        partly = diff.undecided or diff.undecided_layers
        yield "No differences in the rest." if partly else "No differences."


def print_diff(diff: Diff, labels: Sequence[str] = ()) -> None:
    """`labels` say what the old and the new side are."""
    text.say_labelled(zip(map(str.title, SIDES), labels, strict=False), 5)
    tables = []
    if diff.layers:
        columns = _layer_columns(diff.layers)
        if not fits(columns, wrapping=False):
            columns = [column for column in columns if column.header != "MACs"]
        while not fits(columns, wrapping=True) and columns[-1].header in _BESIDE_A_LAYER.values():
            columns.pop()
        tables.append(columns)
    if diff.figures:
        tables.append(_figure_columns(diff.figures))
    for columns in tables:
        text.say()
        print_grid(columns)
    for side, error in diff.misfits.items():
        text.say()
        text.say(f"The {side} side does not fit:")
        print_problem(problem_of(error), sys.stdout)
    if lines := list(_closing_lines(diff)):
        text.say()
    for line in lines:
        text.say(line)


def _markdown_table(columns: Sequence[Column]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |"

    rule = "|" + "".join("--:|" if column.right else "---|" for column in columns)
    rows = zip(*(column.cells for column in columns), strict=True)
    return "\n".join([line([column.header for column in columns]), rule, *map(line, rows)])


def print_markdown(diff: Diff, labels: Sequence[str]) -> None:
    sides = zip(SIDES, labels, strict=True)
    parts = ["\n".join(f"- {side.title()}: {markdown_text(label)}" for side, label in sides)]
    if diff.layers:
        parts.append(_markdown_table(_layer_columns(diff.layers)))
    if diff.figures:
        parts.append(_markdown_table(_figure_columns(diff.figures)))
    for side, error in diff.misfits.items():
        parts.append(f"**The {side} side does not fit:** {markdown_text(error.problem)}")
    print(*parts, *map(markdown_text, _closing_lines(diff)), sep="\n\n")
