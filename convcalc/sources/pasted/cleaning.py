"""The lines of pasted code, without what came along from a terminal or a web page."""

from __future__ import annotations

import codecs
import re
from typing import NamedTuple

from convcalc.errors import Place

_FENCE = re.compile(r"```|~~~")
_PROMPT = re.compile(r"(?:>>>|In \[\d*\]:)\s*")
_CONTINUED = re.compile(r"\.\.\.:?\s*")
_OUTPUT = re.compile(r"Out ?\[\d*\]:\s*")


class Row(NamedTuple):
    """A line, from its first visible character."""

    text: str
    line: int
    column: int

    def place(self, file: str, offset: int = 0) -> Place:
        return Place(file, self.line, self.column + offset)

    def after(self, start: re.Match[str] | None) -> Row:
        cut = start.end() if start else 0
        return Row(self.text[cut:], self.line, self.column + cut)


def rows_of(data: bytes) -> list[Row]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace").replace("\xa0", " ")
    return [
        Row(line.strip(), number, len(line) - len(line.lstrip()) + 1)
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)
    ]


def code_among(rows: list[Row]) -> list[Row]:
    return [row for row in _typed(_fenced(rows)) if row.text]


def _fenced(rows: list[Row]) -> list[Row]:
    """What is inside Markdown fences, if there are any."""
    fences = [index for index, row in enumerate(rows) if _FENCE.match(row.text)]
    spans = zip(fences[::2], [*fences[1::2], len(rows)], strict=False)
    return [row for start, end in spans for row in rows[start + 1 : end]] if fences else rows


def _typed(rows: list[Row]) -> list[Row]:
    """Of an interactive session, the input if it builds a Sequential, and else the output."""
    if not any(_PROMPT.match(row.text) for row in rows):
        return rows
    typed, answers = [], []
    for row in rows:
        if prompt := _PROMPT.match(row.text) or _CONTINUED.match(row.text):
            typed.append(row.after(prompt))
        elif typed:
            answers.append(row.after(_OUTPUT.match(row.text)))
    return typed if not answers or any("Sequential(" in row.text for row in typed) else answers
