"""Values as one line of YAML."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from convcalc.words import visible

_PLAIN = re.compile(r"-?\w[\w.]*(?:\([\w.=-]*\))?", re.ASCII)


def flow(value: Any) -> str:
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
