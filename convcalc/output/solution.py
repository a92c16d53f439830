"""A solution in words."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from convcalc.output import text
from convcalc.report.values import bare
from convcalc.shapes import Shape, holds_batch, shape_text
from convcalc.solver.solution import Solution
from convcalc.words import counted, in_words

_LABEL_WIDTH = 12
_ALTERNATIVES = 6
_LOCAL = "axis-wide layers count as pointwise, so tiles differ by their statistics and context"
Lines = Iterator[tuple[str, str]]


def print_values(solution: Solution, keys: Sequence[str]) -> None:
    """Print each key's value, or none if one is unknown. Nested values are printed as JSON."""
    for value in [solution.get(key) for key in keys]:
        entries = value if isinstance(value, list) else []
        nested = isinstance(value, dict) or any(
            isinstance(v, list | dict) or ("," in str(v) and len(entries) > 1) for v in entries
        )
        print(text.printable(json.dumps(value, ensure_ascii=False) if nested else bare(value)))
    if not solution.variable:
        sys.stdout.flush()
        for _, line in _other_inputs(solution):
            text.say(line, sys.stderr, "note")


def print_solution(solution: Solution) -> None:
    if solution.report and solution.variable:
        from convcalc.output.table import print_report

        text.say(_largest(solution) if solution.largest else _smallest(solution))
        text.say()
        print_report(solution.report, layer=solution.layer)
        return
    parts = (_other_inputs, _sizes, _given, _formulas, _rounding, _tiles, _caveats)
    text.say_labelled((line for part in parts for line in part(solution)), _LABEL_WIDTH)


def _smallest(solution: Solution) -> str:
    assert solution.range
    first, last = solution.range
    found = f"{solution.variable} = {solution.value}"
    if first == last:
        return f"{found} works"
    return f"{found} is the smallest that works; every value from {first} to {last} was tried"


def _largest(solution: Solution) -> str:
    value = shape_text(solution.size) if solution.variable == "size" else solution.value
    why = f"within the limit; {solution.past}" if solution.past else "that was found to fit"
    return f"{solution.variable} = {value} is the largest {why}"


def _by_axis(solution: Solution, label: str, lines: Sequence[str | None]) -> Lines:
    """One line if all axes agree."""
    alike: dict[str, list[str]] = {}
    for letter, line in zip(solution.axes, lines, strict=True):
        if line:
            alike.setdefault(line, []).append(letter)
    for line, letters in alike.items():
        yield label, f"{in_words(letters)}: {line}" if len(lines) > 1 else line


def _shapes_text(shapes: Mapping[str, Shape]) -> str:
    return in_words(f"{name} at {shape_text(shape)}" for name, shape in shapes.items())


def _other_inputs(solution: Solution) -> Lines:
    if solution.held:
        held = _shapes_text(solution.held)
        yield "Inputs", f"the sizes are those of {solution.wrt}, with {held}"
    if solution.tied:
        tie = f"the size of {solution.wrt} is tied to that of {in_words(solution.tied)}"
        example = _shapes_text(solution.tied_example)
        yield "Tied", f"{tie}; other sizes work if they change together, such as {example}"


def _sizes(solution: Solution) -> Lines:
    if solution.wanted:
        yield "Wanted", f"the output {shape_text(solution.wanted)}"
    limited = solution.held and (solution.tied or any(solution.max_size) or solution.searched)
    held = f", with {in_words(solution.tied or solution.held)} as given" if limited else ""
    yield from _by_axis(solution, "Sizes", [rule and rule + held for rule in solution.rule])
    if all(solution.min_size):
        yield "Smallest", shape_text(solution.min_size)
    if all(solution.max_size):
        yield "Largest", shape_text(solution.max_size)
    yield from (("Coupled", line) for line in _coupling(solution))
    if solution.needs_batch:
        yield "Batch", "sizes that need a number for the batch, in place of N, are left out"


def _coupling(solution: Solution) -> Iterator[str]:
    # Nobody wants an image that is one pixel high, though broadcasting often lets it fit.
    shown = [rules for rules in solution.alternatives if "only 1" not in rules][:_ALTERNATIVES]
    if solution.equal_sides and solution.coupled:
        yield "the axes depend on each other; these figures are for equal sides only"
    elif shown:
        where = f" at {solution.coupled_at}" if solution.coupled_at else ""
        yield f"the axes depend on each other{where}; these sizes work too:"
        for rules in shown:
            sides = zip(solution.axes, rules, strict=True)
            yield " with ".join(f"{letter} {rule.removeprefix('only ')}" for letter, rule in sides)
        if more := len(solution.alternatives) - len(shown):
            yield f"and {more:,} more, which --format json lists"
    elif solution.alternatives:
        yield "some sizes with a side of 1 work too, which --format json lists"


def _given(solution: Solution) -> Lines:
    if solution.fits is None:
        return
    size = shape_text(solution.size)
    if solution.nearest == solution.size or (solution.fits and not solution.wanted):
        yield "Input", f"{size} {'gives it' if solution.wanted else 'works'}"
        return
    around = [(solution.below, " below"), (solution.above, " above")]
    near = [f"{shape_text(point)}{side}" for point, side in around if all(point)]
    near = near or [shape_text(solution.nearest)] * all(solution.nearest)
    verdict = "gives another output" if solution.fits else "does not fit"
    nearest = f"; the nearest {'are' if near[1:] else 'is'} {' and '.join(near)}" if near else ""
    yield "Input", f"{size} {verdict}{nearest}"


def _formulas(solution: Solution) -> Lines:
    label, whole = "Output", solution.output_formula
    outputs = solution.report.outputs if solution.report else []
    name = solution.layer or (outputs[0].name if outputs[1:] else None)
    of = f" at {name}" if name else ""
    if whole is None:
        return
    if all(size.isdigit() or holds_batch(size) for size in whole):
        yield label, f"{shape_text(whole)}{of}, for every size that works"
    else:
        yield label, f"({', '.join(whole)}{',' * (len(whole) == 1)}){of}"


def _padded(solution: Solution, size: Sequence[Any], padding: Sequence[Any]) -> str | None:
    if not any(padding) or not all(size):
        return None
    amounts = in_words(map(str, padding))
    return f"pad {shape_text(solution.size)} by {amounts} to {shape_text(size)}"


def _subset(solution: Solution, rules: Sequence[str | None]) -> list[str | None]:
    names = {"none": "no size"}
    pairs = zip(rules, solution.rule, strict=True)
    return [
        "every size that works" if r and r == rule else names.get(r or "", r) for r, rule in pairs
    ]


def _fraction(ratio: float) -> Fraction:
    return Fraction(ratio).limit_denominator(max(10**6, round(1 / ratio)))


def _ratio_line(ratio: float | None, rule: str | None) -> str | None:
    if ratio is None or rule in (None, "no size"):
        return None
    return f"{_fraction(ratio)} times the input's size, for {rule}"


def _rounding(solution: Solution) -> Lines:
    yield from _by_axis(solution, "Lossless", _subset(solution, solution.lossless))
    line = _padded(solution, solution.lossless_size, solution.lossless_padding)
    if line and solution.lossless != solution.rule:
        yield "Lossless", line
    keeps = all(ratio in (1, None) for ratio in solution.ratio)
    label = "Keeps size" if keeps else "Exact ratio"
    rules = _subset(solution, solution.proportional)
    lines = rules if keeps else list(map(_ratio_line, solution.ratio, rules))
    yield from _by_axis(solution, label, lines)
    if line := _padded(solution, solution.proportional_size, solution.proportional_padding):
        yield label, line


def _tiles(solution: Solution) -> Lines:
    axes = range(len(solution.axes))
    yield from _by_axis(solution, "Tiling", [_whole_tile(solution, axis) for axis in axes])
    local = [_tile(solution, axis) if solution.global_from[axis] else None for axis in axes]
    yield from _by_axis(solution, "Local halo", local)
    if any(local):
        yield "Local halo", _LOCAL
    if solution.axes and all(solution.halo_at):
        halo = "local halo" if any(solution.global_from) else "halo"
        yield "Tiling", f"the size {shape_text(solution.halo_at)} has a {halo}"
    figures = solution.axes, solution.history, solution.align, solution.halo_exact
    for letter, history, align, exact in zip(*figures, strict=True):
        # An image's first axis may be causal too, but nobody streams along it.
        if history is not None and (letter == "T" or len(solution.axes) == 1):
            chunks = f", in chunks that are multiples of {align}" if align > 1 else ""
            most = "" if exact else "at most "
            yield "Streaming", f"keep a history of {most}{counted(history, 'input')}{chunks}"


def _whole_tile(solution: Solution, axis: int) -> str | None:
    reason: str | None = solution.no_halo[axis]
    if not reason:
        return _tile(solution, axis)
    return reason if solution.global_from[axis] else f"no halo is given: {reason}"


def _tile(solution: Solution, axis: int) -> str | None:
    align, before, after = (
        s[axis] for s in (solution.align, solution.local_halo_before, solution.local_halo_after)
    )
    if align is None:
        return None
    halo = f"{before} on each side" if before == after else f"{before} before and {after} after"
    line = f"a halo of {'' if solution.halo_exact[axis] else 'at most '}{halo}"
    line += f", on tiles aligned to {align}" if align > 1 else ""
    if (remainder := solution.tiled_remainder[axis]) is not None:
        sizes = f"{remainder} more than a multiple" if remainder else "that are multiples"
        line += f", for sizes {sizes} of {align}"
    if solution.report and len(solution.report.outputs) > 1 and not solution.layer:
        line += ", for every output"
    for name in solution.held:
        if scale := solution.tiled_with[axis].get(name):
            scaled = f", scaled by {_fraction(scale)}" * (scale != 1)
            line += f"; cut {name} at the same places{scaled}"
        else:
            line += f"; give each tile all of {name}"
    return line


def _caveats(solution: Solution) -> Lines:
    if solution.searched:
        first, last = solution.searched
        several = len(solution.axes) > 1
        how = " with equal sides" if solution.equal_sides else " on each axis alone" * several
        near = ", and those near the input" if solution.fits is False else ""
        yield "Searched", f"sizes {first} to {last}{how}{near}, because {solution.why_searched}"
    if solution.confirmed:
        runs = counted(len(solution.confirmed), "size")
        rest = "" if solution.searched else "; other sizes are assumed to run the same layers"
        yield "Confirmed", f"the model ran at {runs}, with every size named here{rest}"
