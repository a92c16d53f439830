"""What `stream` finds."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from math import inf
from typing import Any, NamedTuple

from convcalc.errors import Error, SpecError, unknown
from convcalc.report.report import VERSION
from convcalc.shapes import Shape

DURATIONS = ("chunk", "lookahead", "latency", "first_chunk", "start_lookahead")

_NOT_KEYS = ("layers", "error")


class Kept(NamedTuple):
    """What one layer keeps between chunks."""

    name: str
    type: str
    steps: int  # that it computes for each chunk
    cache: float  # steps of its input; infinite if they are never dropped
    first: int  # how many of those are the stream's first steps. The rest are the latest
    delay: dict[str, float]  # at a merge, the steps by which each early input is held back
    state: dict[str, Shape]
    state_bytes: float
    attends: bool  # its cache holds keys and values

    def to_dict(self) -> dict[str, Any]:
        return {key: _plain(value) for key, value in self._asdict().items()}


@dataclass
class Stream:
    """Each attribute is the JSON key of that name; docs/stream.md describes them."""

    name: str | None
    wrt: str
    layer: str | None
    rate: float | None
    chunk: int | None = None
    lookahead: int | None = None
    latency: int | None = None
    first_chunk: int | None = None
    start_lookahead: int | None = None
    chunks: dict[str, int] = field(default_factory=dict)
    state_bytes: float | None = None
    listed_at: int | None = None
    blocked_by: str | None = None
    assumptions: list[str] = field(default_factory=list)
    layers: list[Kept] = field(default_factory=list)
    error: Error | None = None  # why the network cannot stream

    @property
    def streams(self) -> bool:
        return self.error is None

    def __bool__(self) -> bool:
        return self.streams

    def __getitem__(self, name: str) -> Kept:
        by_name = {layer.name: layer for layer in self.layers}
        if name not in by_name:
            raise unknown("streamed layer", name, list(by_name)[:2000])
        return by_name[name]

    def _keys(self) -> dict[str, Any]:
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _NOT_KEYS}
        for key in DURATIONS:
            own[f"{key}_ms"] = (
                None if own[key] is None else self.rate and own[key] * 1000 / self.rate
            )
        problem = self.error and self.error.problem
        return {"version": VERSION, "streams": self.streams, "problem": problem, **own}

    def to_dict(self) -> dict[str, Any]:
        return {**_plain(self._keys()), "layers": [layer.to_dict() for layer in self.layers]}

    def get(self, path: str) -> Any:
        """The value that `--get` prints, such as `latency_ms` or `cache.conv1`."""
        key, _, name = path.strip().partition(".")
        keys = self._keys()
        if key not in (*keys, "cache", "delay") or (
            name and key not in ("cache", "delay", "chunks")
        ):
            raise unknown("key", path, [*keys, "cache.LAYER", "delay.LAYER"])
        if self.error and key not in ("streams", "blocked_by", "problem"):
            raise self.error
        if key in ("cache", "delay"):
            if not (name := name or self.layer or ""):
                raise SpecError(f"{key} belongs to a layer", fix=f"write {key}.LAYER")
            kept = self[name]
            return kept.cache if key == "cache" else max(kept.delay.values(), default=0)
        if key.endswith("_ms") and not self.rate:
            raise SpecError("milliseconds need a rate", fix="add `rate` to the spec, or --rate")
        if name and name not in self.chunks:
            raise unknown("series", name, self.chunks)
        return self.chunks[name] if name else keys[key]


def _plain(value: Any) -> Any:
    """For JSON, which has no infinity."""
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    return "global" if value == inf else list(value) if isinstance(value, tuple) else value
