"""The plan for a stream, as a table and in words."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from math import inf

from convcalc.output import text
from convcalc.output.figures import duration_text
from convcalc.report.values import bare
from convcalc.shapes import shape_text
from convcalc.streaming.plan import Kept, Stream
from convcalc.words import counted, in_words


def print_values(plan: Stream, keys: Sequence[str]) -> None:
    for value in [plan.get(key) for key in keys]:
        print(text.printable(json.dumps(value) if isinstance(value, dict) else bare(value)))


def print_stream(plan: Stream) -> None:
    from convcalc.output.grid import Column, print_grid

    if layers := [layer for layer in plan.layers if layer.state_bytes]:
        columns = [
            Column("Layer", [layer.name for layer in layers], least=16),
            Column("Type", [layer.type for layer in layers], least=10),
            Column("Steps", [f"{layer.steps:,}" for layer in layers], right=True),
            Column("Cache", list(map(_cache, layers)), least=12),
            Column("Delay", list(map(_delay, layers)), least=12),
            Column("Bytes", [_bytes(layer.state_bytes) for layer in layers], right=True),
        ]
        print_grid([column for column in columns if any(column.cells)])
        text.say()
    text.say_labelled(_summary(plan))


def _cache(layer: Kept) -> str:
    if layer.state:
        return ", ".join(f"{name} {shape_text(shape)}" for name, shape in layer.state.items())
    if not layer.cache:
        return ""
    steps = "global" if layer.cache == inf else f"{layer.cache:,}"
    if layer.first:
        steps = f"{layer.cache - layer.first:,} and the first {layer.first:,}"
    return f"{steps} (keys and values)" if layer.attends else steps


def _delay(layer: Kept) -> str:
    return ", ".join(f"{name} by {bare(steps)}" for name, steps in layer.delay.items())


def _bytes(count: float) -> str:
    return "growing" if count == inf else f"{count:,}"


def _summary(plan: Stream) -> Iterator[tuple[str, str]]:
    def steps(count: int | None) -> str:
        duration = f" ({duration_text(count, plan.rate)})" if plan.rate and count else ""
        return counted(count or 0, "step") + duration

    others = [f"{size:,} of {name}" for name, size in plan.chunks.items() if name != plan.wrt]
    beside = f" of {plan.wrt}, with {in_words(others)}" if others else ""
    yield "Chunk", f"{steps(plan.chunk)}{beside}, or any multiple of that"
    ahead = f"one chunk and a lookahead of {steps(plan.lookahead)}"
    yield "Latency", f"{steps(plan.latency)}: {ahead if plan.lookahead else 'one chunk'}"
    if plan.first_chunk != plan.latency:
        why = f"since the first outputs read {steps(plan.start_lookahead)} ahead"
        yield "Start", f"the first chunk has {steps(plan.first_chunk)}, {why}"
    elif plan.lookahead:
        yield "Start", f"the first chunk has {steps(plan.first_chunk)}"
    growing = [layer.name for layer in plan.layers if layer.state_bytes == inf]
    if growing:
        more = f" and {counted(len(growing) - 1, 'more layer')}" if growing[1:] else ""
        yield "State", f"grows without end, at {growing[0]}{more}"
    else:
        yield "State", f"{plan.state_bytes:,} bytes" if plan.state_bytes else "none"
    if plan.listed_at:
        yield (
            "Listed",
            f"the reads were listed on {plan.listed_at:,} steps, and are taken to go on so",
        )
