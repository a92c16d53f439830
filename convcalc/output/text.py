"""Plain text on a terminal or in a pipe, where users' text must stay text."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from convcalc.errors import Error
from convcalc.words import visible

# What stands in for our own signs on a terminal that cannot show them.
_ASCII = str.maketrans(
    {
        "×": "x",
        "·": "*",
        "−": "-",
        "–": "-",
        "→": "->",
        "←": "<-",
        "…": "...",
        "≤": "<=",
        "≥": ">=",
        "≠": "!=",
        "⌊": "floor(",
        "⌋": ")",
        "⌈": "ceil(",
        "⌉": ")",
        "✓": "ok",
        "✗": "X",
        "█": "#",
        "▓": "%",
        "▒": "+",
        "░": ":",
        "▸": ">",
        "─": "-",
    }
)
_COLOURS = {"error": 31, "failed": 31, "warning": 33, "note": 36, "fix": 32}


def with_ascii_signs(text: str) -> str:
    return text if text.isascii() else text.translate(_ASCII)


def takes_unicode(stream: TextIO) -> bool:
    return (stream.encoding or "utf-8").lower().startswith("utf")


def printable(text: str, stream: TextIO | None = None) -> str:
    """One line, in characters that the stream can show."""
    text, stream = visible(text), stream or sys.stdout
    if text.isascii() or takes_unicode(stream):
        return text
    encoded = with_ascii_signs(text).encode(stream.encoding, "backslashreplace")
    return encoded.decode(stream.encoding)


def width(stream: TextIO | None = None) -> int | None:
    """The terminal's columns. A pipe has none, and is never wrapped."""
    stream = stream or sys.stdout
    if not stream.isatty():
        return None
    columns = os.environ.get("COLUMNS", "")
    return (
        int(columns) if columns.isdigit() else os.get_terminal_size(stream.fileno()).columns or 80
    )


def coloured(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or isinstance(stream, io.StringIO):  # notebooks force colour
        return False
    forced = os.environ.get("FORCE_COLOR", "").lower() not in ("", "0", "false")
    return forced or (stream.isatty() and os.environ.get("TERM") != "dumb")


def say(
    line: str = "",
    stream: TextIO | None = None,
    label: str = "",
    indent: int = 0,
    hanging: int = 2,
    lead: str = "",
) -> None:
    """Print `lead`, `label: ` and the line, wrapped at word ends on a terminal."""
    stream = stream or sys.stdout
    text = " " * indent + printable(lead + (f"{label}: {line}" if label else line), stream)
    columns = width(stream)
    if columns and len(text) > columns:
        from textwrap import fill

        text = fill(
            text,
            columns,
            subsequent_indent=" " * (indent + hanging),
            break_long_words=False,
            break_on_hyphens=False,
        )
    if label in _COLOURS and coloured(stream):
        text = text.replace(f"{label}:", f"\x1b[1;{_COLOURS[label]}m{label}:\x1b[0m", 1)
    print(text, file=stream)


def say_labelled(lines: Iterable[tuple[str, str]], width: int = 11) -> None:
    """Print each line beside its label, leaving out a label that repeats the one above."""
    previous = None
    for label, line in lines:
        say(f"{label if label != previous else '':<{width}}{line}", hanging=width)
        previous = label


def print_error(error: Error) -> None:
    sys.stdout.flush()
    say(error.problem, sys.stderr, "error", lead=f"{error.place}: " if error.place else "")
    if error.fix:
        say(error.fix, sys.stderr, "fix", indent=2)


def print_json(content: Mapping[str, Any]) -> None:
    """Print JSON with a line for each key and each layer, which suits people, diff and grep."""
    import json

    def value_text(value: Any) -> str:
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    entries = (f"  {json.dumps(key)}: {value_text(value)}" for key, value in content.items())
    print("{\n" + ",\n".join(entries) + "\n}")
