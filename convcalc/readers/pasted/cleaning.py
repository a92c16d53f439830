"""The lines of pasted code, without what came along from a terminal or a web page."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from convcalc.errors import Place

CHILD = re.compile(r"\((.+?)\): (?=\w)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FENCE = re.compile(r"```|~~~")
_PROMPT = re.compile(r"(?:>>>|In \[\d*\]:)\s*")
_CONTINUED = re.compile(r"\.\.\.:?\s*")
_OUTPUT = re.compile(r"Out ?\[\d*\]:\s*")
_QUOTED = re.compile(r"(?:>{1,2}(?!>)\s*)+")
# A notebook's commands that change no variable.
_MAGIC = re.compile(r"%%?(?:matplotlib|load_ext|autoreload|config|pip|conda|time$|capture)|![a-z]")
_STRING_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|#.*""")
_PLAIN_QUOTES = {"‘": "'", "’": "'", "“": '"', "”": '"'}
_SMART_QUOTE = re.compile(f"{_STRING_OR_COMMENT.pattern}|[{''.join(_PLAIN_QUOTES)}]")
_ASSIGNMENT = re.compile(r"([\w.]+(?:\s*,\s*[\w.]+)*)\s*(?::\s*[\w.\[\]]+\s*|[-+*/%]{1,2})?=(?!=)")
_STATEMENT = re.compile(
    r"(?:import|del)\s|from\s+[\w.]+\s+import\s|(?:torch\.)?nn\.\w+\("
    r"|(?:class|def|for|while|if|with|try)\b.*(?::$|:.*[(=])"
)
_CALL_OR_INDEX = re.compile(r"[\w.]+\(|[\w.]*\[")


class PastedLine(NamedTuple):
    """A line, from its first visible character."""

    text: str
    line: int
    column: int

    def place(self, file: str, offset: int = 0) -> Place:
        return Place(file, self.line, self.column + offset)

    def after(self, start: re.Match[str] | None) -> PastedLine:
        cut = start.end() if start else 0
        return PastedLine(self.text[cut:], self.line, self.column + cut)


def rows_of(data: bytes) -> list[PastedLine]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace").replace("\xa0", " ")
    text = _COLOUR.sub("", text)
    return [
        PastedLine(line.strip(), number, len(line) - len(line.lstrip()) + 1)
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1)
    ]


def code_among(rows: list[PastedLine]) -> list[PastedLine]:
    rows = _typed(_fenced(_quoted(rows)))
    return [_plainly_quoted(row) for row in rows if row.text and not _MAGIC.match(row.text)]


def without_comment(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda found: found[0] * (found[0][0] != "#"), text).strip()


def _plainly_quoted(row: PastedLine) -> PastedLine:
    if row.text.isascii():
        return row
    return row._replace(text=_SMART_QUOTE.sub(lambda q: _PLAIN_QUOTES.get(q[0], q[0]), row.text))


def _quoted(rows: list[PastedLine]) -> list[PastedLine]:
    """Without the `> ` of a mail or a forum, if that is where the layers are."""
    inside = {row.line: row.after(mark) for row in rows if (mark := _QUOTED.match(row.text))}
    outside = (row.text for row in rows if row.line not in inside)
    if not any("(" in row.text for row in inside.values()) or any(
        "Sequential(" in t for t in outside
    ):
        return rows
    return _marked(rows, inside)


def _marked(rows: list[PastedLine], inside: dict[int, PastedLine]) -> list[PastedLine]:
    return list(inside.values()) if is_printed(inside.values()) else _code(rows, inside)


def is_printed(rows: Iterable[PastedLine]) -> bool:
    return any(CHILD.match(row.text.partition("#")[0]) for row in rows)


def _fenced(rows: list[PastedLine]) -> list[PastedLine]:
    """What is inside Markdown fences, if there are any, with any code that stands outside them."""
    fences = [index for index, row in enumerate(rows) if _FENCE.match(row.text)]
    if not fences:
        return rows
    spans = zip(fences[::2], [*fences[1::2], len(rows)], strict=False)
    inside = {row.line: row for start, end in spans for row in rows[start + 1 : end]}
    return _marked(rows, inside)


def _typed(rows: list[PastedLine]) -> list[PastedLine]:
    """Of an interactive session, the input if it builds a model, and else the output."""
    first = next((row.line for row in rows if _PROMPT.match(row.text)), None)
    if first is None:
        return rows
    prompts = ((row, _PROMPT.match(row.text) or _CONTINUED.match(row.text)) for row in rows)
    typed = _code(rows, {row.line: row.after(prompt) for row, prompt in prompts if prompt})
    lines = {row.line for row in typed}
    answers = [
        row.after(_OUTPUT.match(row.text))
        for row in rows
        if row.text and row.line > first and row.line not in lines
    ]
    builds = any("Sequential(" in row.text or row.text.startswith("class ") for row in typed)
    return typed if builds or not answers else answers


def _code(rows: Sequence[PastedLine], marked: dict[int, PastedLine]) -> list[PastedLine]:
    """The lines that a prompt or a fence marks as code, and the others that may change the model.

    A notebook's cell, for one, has a prompt on its first line only. A line is left out as prose
    or output only if it assigns nothing, and calls nothing with a variable of the code.
    """
    code: list[PastedLine] = []
    variables: set[str] = set()
    open_brackets, in_code, in_traceback = 0, False, False
    for row in rows:
        text = _STRING_OR_COMMENT.sub("", marked.get(row.line, row).text).strip()
        assignment = _ASSIGNMENT.match(text)
        if row.line in marked:
            open_brackets, in_code, in_traceback = open_brackets if in_code else 0, True, False
        elif in_traceback or "Traceback (most recent call last)" in text:
            open_brackets, in_code, in_traceback = 0, False, True
        elif not open_brackets:
            uses_one = _CALL_OR_INDEX.match(text) and variables & {*re.findall(r"\w+", text)}
            in_code = bool(assignment or uses_one or _STATEMENT.match(text))
        if in_code:
            code.append(marked.get(row.line, row))
            if assignment and not open_brackets:
                variables.update(re.findall(r"\w+", assignment[1]))
        # Output goes on while its brackets are open, but a stray bracket in prose opens nothing.
        if in_code or open_brackets or _CALL_OR_INDEX.match(row.after(_OUTPUT.match(text)).text):
            opened = sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
            open_brackets = max(open_brackets + opened, 0)
    return code
