"""Finding the specs in files and folders."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

SUFFIXES = (".yaml", ".yml", ".json")


def spec_files(paths: Iterable[str]) -> Iterator[str]:
    """Each spec once. A folder that has none is given itself, for the caller to refuse."""
    seen = set()
    for path in paths:
        inside = list(_specs_under(path)) if os.path.isdir(path) else []
        for file in inside or [path]:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def _specs_under(path: str) -> Iterator[str]:
    unreadable: list[OSError] = []
    seen = set()
    for folder, inner, files in os.walk(path, onerror=unreadable.append, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()  # a link that leads back
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        specs = (name for name in files if name.lower().endswith(SUFFIXES) and name[0] != ".")
        yield from (os.path.join(folder, name) for name in sorted(specs))
    yield from (error.filename for error in unreadable)
