"""The library's results as text for `print`, and as HTML for a notebook."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from html import escape
from typing import Any

from convcalc.diffing.comparing import Diff
from convcalc.output import table, text
from convcalc.output.difference import print_diff
from convcalc.output.grid import Column
from convcalc.output.outline import Outline
from convcalc.output.problems import print_assumptions, print_problem
from convcalc.output.summary import summary
from convcalc.report.display import Form
from convcalc.report.problems import advice, problem_of
from convcalc.report.report import Report, Row
from convcalc.report.tracing import NamedTrace
from convcalc.words import visible

# Keeps a notebook from typesetting what lies between two dollar signs in a layer's name.
_PLAIN = 'class="tex2jax_ignore mathjax_ignore"'


def render(result: Any, form: Form) -> str:
    if form == "text":
        return _printed(lambda: _print(result))
    if not isinstance(result, Report):
        return f"<div {_PLAIN}>{_preformatted(lambda: _print(result))}</div>"
    outline = Outline(result, None)
    lines = outline.lines()
    grid = _html_table(table.columns_of(result, lines, brief=False))
    below = _preformatted(lambda: table.print_summary(result, outline, lines, by_default=True))
    return f"<div {_PLAIN}>{grid}{below}{_preformatted(lambda: _print_remarks(result))}</div>"


def _print(result: Any) -> None:
    if isinstance(result, Report):
        table.print_report(result)
        text.say()
        _print_remarks(result)
    elif isinstance(result, Row):
        text.say_labelled(summary(result))
    elif isinstance(result, NamedTrace):
        from convcalc.output.trace import print_trace

        print_trace(result, result.name)
    elif isinstance(result, Diff):
        print_diff(result)
        print_assumptions(result.assumptions, sys.stdout)
    elif result.error:
        print_problem(problem_of(result.error), sys.stdout)
    else:
        from convcalc.output.solution import print_solution

        print_solution(result)
        print_assumptions(result.assumptions, sys.stdout)


def _print_remarks(report: Report) -> None:
    """What the command line puts on standard error."""
    error = report.network.error()
    for problem in [problem_of(error)] if error else advice(report):
        print_problem(problem, sys.stdout)
    print_assumptions(report.network.graph.assumptions, sys.stdout)


def _printed(printing: Callable[[], None]) -> str:
    with redirect_stdout(io.StringIO()) as stream:
        printing()
    return stream.getvalue().strip("\n")


def _preformatted(printing: Callable[[], None]) -> str:
    printed = _printed(printing)
    return printed and f'<pre style="white-space:pre-wrap">{escape(printed)}</pre>'


def _html_table(columns: Sequence[Column]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("right" if column.right else "left" for column in columns)
        inner = (
            f'<{tag} style="text-align:{side};white-space:pre">{escape(visible(cell))}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(inner)}</tr>"

    body = (row("td", cells) for cells in zip(*(column.cells for column in columns), strict=True))
    head = row("th", [column.header for column in columns])
    return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"
