"""Problems as lines of text, as JSON, and as GitHub annotations."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from convcalc.errors import Place
from convcalc.output.text import printable, say
from convcalc.report.problems import Problem


def print_problem(problem: Problem, stream: TextIO) -> None:
    sys.stdout.flush()
    say(problem.message, stream, problem.level, lead=f"{problem.place}: " if problem.place else "")
    if problem.fix and problem.level == "error":
        say(problem.fix, stream, "fix", indent=2)
    for detail in problem.details:
        say(detail, stream, indent=2)
    if problem.fix and problem.level != "error":
        say(problem.fix, stream, "fix", indent=2)


def print_assumptions(assumptions: Iterable[str], stream: TextIO | None = None) -> None:
    """What a network's source could not show. By default it goes to standard error."""
    sys.stdout.flush()
    for assumption in assumptions:
        say(assumption, stream or sys.stderr, "note")


def problem_dict(problem: Problem) -> dict[str, Any]:
    file, line, column = problem.place or (None, 0, 0)
    content = {
        "level": problem.level,
        "code": problem.code,
        "file": file,
        "line": line or None,
        "column": column or None,
        "layer": problem.layer,
        "message": problem.message,
        "details": list(problem.details),
        "fix": problem.fix,
    }
    if outcome := problem.outcome:
        content |= {
            "key": outcome.expectation.key,
            "expected": outcome.expectation.text,
            "actual": outcome.actual,
        }
    return content


def _in_workspace(place: Place | None) -> Place | None:
    """GitHub finds a file by its path from the workspace. An option or a pipe has no file."""
    if place is None or not os.path.lexists(place.file):
        return None
    if workspace := os.environ.get("GITHUB_WORKSPACE"):
        root, file = os.path.join(os.path.realpath(workspace), ""), os.path.realpath(place.file)
        if file.startswith(root):
            return place._replace(file=file.removeprefix(root).replace(os.sep, "/"))
    return place


def annotation(problem: Problem, strict: bool) -> str:
    def escaped(text: str, more: str = "") -> str:
        return "".join(f"%{ord(c):02X}" if c in "%" + more else c for c in printable(text))

    level = (
        "error" if problem.fails(strict) else "warning" if problem.level == "warning" else "notice"
    )
    place = zip(("file", "line", "col"), _in_workspace(problem.place) or (), strict=False)
    properties = [f"{key}={escaped(str(value), ':,')}" for key, value in place if value]
    lead = f"{problem.place}: " if problem.place and not properties else ""
    message = escaped(lead) + "%0A".join(map(escaped, problem.lines()))
    return f"::{level} {','.join([*properties, f'title=convcalc {problem.code}'])}::{message}"
