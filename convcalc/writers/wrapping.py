"""Breaking a long statement into lines, as code formatters do."""

from __future__ import annotations

import re
from collections.abc import Iterator

WIDTH = 88
INDENT = "    "
_TOKEN = re.compile(r"""\"[^"]*"|'[^']*'|[()\[\]]|, | (?:[-+*/@%:=]|//) """)


def _outermost(text: str) -> Iterator[re.Match[str]]:
    """The brackets, commas and operators that no bracket encloses."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth -= token[0] in ")]"
        if depth == 0 and token[0][0] not in "\"'":
            yield token
        depth += token[0] in "(["


def statement_lines(lead: str, expression: str, indent: str, width: int = WIDTH) -> list[str]:
    """`lead` is what comes before the expression, such as `x = `."""
    if len(indent + lead + expression) <= width:
        return [indent + lead + expression]
    if any(token[0] not in "()[]" for token in _outermost(expression)):
        return [f"{indent}{lead}(", *_inside(expression, indent + INDENT), f"{indent})"]
    return _at_bracket(lead + expression, indent, width)


def _at_bracket(text: str, indent: str, width: int = WIDTH) -> list[str]:
    """Opens the outermost pair of brackets that holds the most."""
    brackets = [token.start() for token in _outermost(text) if token[0] in "()[]"]
    if len(indent + text) <= width or not brackets:
        return [indent + text]
    pairs = zip(brackets[::2], brackets[1::2], strict=True)
    start, end = max(pairs, key=lambda pair: pair[1] - pair[0])
    inside = _inside(text[start + 1 : end], indent + INDENT)
    return [indent + text[: start + 1], *inside, *_at_bracket(text[end:], indent)]


def _inside(text: str, indent: str) -> list[str]:
    if len(indent + text) <= WIDTH:
        return [indent + text]
    tokens = [token for token in _outermost(text) if token[0] not in "()[]"]
    if commas := [token.start() for token in tokens if token[0] == ", "]:
        spans = zip([-2, *commas], [*commas, len(text)], strict=True)
        return [line for a, b in spans for line in _inside(text[a + 2 : b] + ",", indent)]
    cuts = [token.start() + 1 for token in tokens]
    spans = zip([0, *cuts], [*cuts, len(text)], strict=True)
    return [line for a, b in spans for line in _at_bracket(text[a:b].rstrip(), indent)]
