"""Values as lines of YAML, laid out as a person would write a spec."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from convcalc.words import visible

_PLAIN = re.compile(r"-?\w[\w.]*(?:\([\w.=-]*\))?", re.ASCII)
_ONE_LINE_EACH = ("inputs", "outputs", "expect", "layers", "cases")


def yaml_lines(fields: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in fields.items():
        if key in _ONE_LINE_EACH and value and isinstance(value, dict):
            yield from (f"{indent}{key}:", *yaml_lines(value, indent + "  "))
        elif key in _ONE_LINE_EACH and isinstance(value, list):
            yield f"{indent}{key}:"
            for item in value:
                first, *others = yaml_lines(item, indent + "    ")
                yield from (f"{indent}  - {first.lstrip()}", *others)
        else:
            yield f"{indent}{flow(key)}: {flow(value)}"


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, Mapping):
        pairs = (f"{flow(key)}: {flow(inner)}" for key, inner in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    text = str(value)
    if _PLAIN.fullmatch(text):
        return text
    return '"' + visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'
