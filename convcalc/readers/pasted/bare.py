"""A file of layers, one to a line, as they would be written after `-l`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from convcalc.layers import BY_NAME, folded
from convcalc.readers.pasted.cleaning import PastedLine, without_comment
from convcalc.readers.spec.document import Text, placed

# A type, and then its arguments, the next layer or nothing. Not `linear = ...` or `conv: Module`.
_LAYER = re.compile(r"(?:torch\.)?(?:nn\.|F\.)?(\w+)(?: *\(|:\S|,?$| +[\w;→-])")


def are_bare_layers(rows: Sequence[PastedLine]) -> bool:
    first = next(filter(None, (without_comment(row.text) for row in rows)), "")
    return bool((start := _LAYER.match(first)) and folded(start[1]) in BY_NAME)


def layer_lines(rows: Sequence[PastedLine], file: str) -> list[Text]:
    """A line goes on for as long as a bracket is open."""
    lines: list[tuple[PastedLine, list[str]]] = []
    open_brackets = 0
    for row in rows:
        if text := without_comment(row.text):
            if open_brackets <= 0:
                lines.append((row, []))
            lines[-1][1].append(text)
            open_brackets += text.count("(") - text.count(")")
    return [placed(" ".join(pieces), row.place(file)) for row, pieces in lines]
