"""Inputs that no output reads at this input size: the first, the last, or some in between.

It walks from the outputs back to the input, with the positions of each strand that are read.
Where that set would be costly it takes a larger one, so what it calls unread always is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import gcd

from convcalc import limits
from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.strands import Jump, Strand
from convcalc.analysis.lint.finding import Finding, finding
from convcalc.indexing import runs
from convcalc.indexing.maps import Border, IndexMap, Pick, Window
from convcalc.indexing.runs import Run, Runs, TooScattered

# How many outputs at each end of an axis are followed one by one through a map that skips inputs.
_EDGE = 32


def unread_inputs(
    field: Field, ends: Sequence[Strand], strands: Sequence[Strand]
) -> Iterator[Finding]:
    """`strands` are all that lead to `ends`, from the last layer back to the input."""
    read = _positions_read(ends, strands)
    inputs, size = read[strands[-1]], strands[-1].size
    if not inputs:
        return
    if head := inputs[0][0]:
        culprit = _loser(read, lambda strand, some: bool(some) and some[0][0] > 0)
        message = f"the first {_inputs(head)} never read"
        skips = culprit.map and not culprit.map.solid
        fix = closing_gaps(culprit.map) if skips else _keeping(culprit.map, inputs)
        yield finding("unread-input", culprit.node, message, fix)
    if len(inputs) > 1:
        culprit = _loser(read, lambda strand, some: len(some) > 1)
        first, last = inputs[0][1], inputs[1][0] - 1
        gap = f"input {first:,} is" if first == last else f"inputs {first:,} to {last:,} are"
        message = f"{gap} never read" + (", nor are some later ones" if inputs[2:] else "")
        yield finding("unread-input", culprit.node, message, closing_gaps(culprit.map))
    if tail := size - inputs[-1][1]:
        culprit = _loser(read, lambda strand, some: not some or some[-1][1] < strand.size)
        code = "dropped-tail" if tail < _frame(field, ends[0], strands) else "unread-input"
        message = f"the last {_inputs(tail)} never read"
        yield finding(code, culprit.node, message, _keeping(culprit.map, inputs))


def _positions_read(ends: Sequence[Strand], strands: Sequence[Strand]) -> dict[Strand, Runs]:
    work = limits.HOLE_WORK + limits.HOLE_WORK_PER_LAYER * len(strands)
    budget = limits.Budget(work, TooScattered)
    wanted: dict[Strand, list[Run]] = {end: [(0, end.size)] for end in ends}
    read = {}
    for strand in strands:
        some = read[strand] = runs.joined(wanted[strand])
        if strand.map and some:
            try:
                some = _pulled(strand.map, some, budget)
            except TooScattered:
                some = _hull(strand.map, (some[0][0], some[-1][1]))
        for source in strand.sources:
            wanted.setdefault(source, []).extend(some)
    return read


def _pulled(index_map: IndexMap, outputs: Runs, budget: limits.Budget) -> Runs:
    """What `outputs` read. Away from the ends, inputs between two strides count as read."""
    if index_map.solid:
        budget.spend(len(outputs) - 1)
        return index_map.pull(outputs)
    start, stop = outputs[0][0], outputs[-1][1]
    inner_start, inner_stop = start + _EDGE, max(stop - _EDGE, start + _EDGE)
    edges = runs.clipped(outputs, start, inner_start) + runs.clipped(outputs, inner_stop, stop)
    middle = runs.clipped(outputs, inner_start, inner_stop)
    taps = max(len(index_map.taps(start)), 1)
    budget.spend((runs.size(edges) + len(middle)) * taps)
    if isinstance(window := index_map, Window):
        unstrided = Window(window.size_in, taps, 1, window.dilation, window.left)
        inner = unstrided.pull(
            tuple((a * window.stride, (b - 1) * window.stride + 1) for a, b in middle)
        )
    else:
        inner = tuple(run for some in middle for run in _hull(index_map, some))
    return runs.joined(index_map.pull(edges) + inner)


def _hull(index_map: IndexMap, outputs: Run) -> Runs:
    """One run that holds every real input of `outputs`."""
    if isinstance(index_map, Border):
        return ((0, index_map.size_in),)
    if index_map.solid:
        return index_map.pull((outputs,))
    inputs = index_map.cone().inputs(range(*outputs))
    return runs.clipped(((inputs.start, inputs.stop),), 0, index_map.size_in)


def _frame(field: Field, end: Strand, strands: Sequence[Strand]) -> Jump:
    """How many inputs may wait at the end for an output of their own."""
    jump = field.jump or 1
    if end.size * jump >= strands[-1].size:
        # No output is missing, as in a codec, whose frames are those of its bottleneck.
        jump = max(strand.jump for strand in strands)
    return jump + max(-(field.lookahead or 0), 0)


def _loser(read: Mapping[Strand, Runs], lacks: Callable[[Strand, Runs], bool]) -> Strand:
    """The last layer that leaves out positions of its source, where that reaches the input."""
    culprit, *later = reversed(list(read))
    lacking = {culprit}
    for strand in later:
        if lacking.intersection(strand.sources):
            if lacks(strand, read[strand]):
                lacking.add(strand)
            elif strand.map:
                culprit = strand
    return culprit


def _inputs(count: int) -> str:
    return "input is" if count == 1 else f"{count:,} inputs are"


def closing_gaps(window: IndexMap | None) -> str:
    """The fix for a layer that skips inputs between those that it reads."""
    if not isinstance(window, Window):
        return "average before shrinking, as mode=area or a pool does"
    if window.kernel < window.stride:
        return (
            f"its stride, {window.stride}, is above its kernel, {window.kernel}:"
            f" widen the kernel to {window.stride}, or pool first"
        )
    if window.kernel == 1:
        return "crop less"
    if gcd(window.dilation, window.stride) > 1:
        return f"choose a dilation with no factor in common with the stride, {window.stride}"
    return f"lower its dilation, {window.dilation}, or pad more"


def _keeping(window: IndexMap | None, inputs: Runs) -> str:
    """The fix for a layer that loses an end of the axis."""
    if isinstance(window, Pick):
        count = inputs[-1][1] - inputs[0][0]
        return f"the step that it takes reads only {count:,}: widen the field, or shorten the input"
    if isinstance(window, Window) and window.kernel == window.stride == 1:
        return "crop less, or shorten the input"
    if isinstance(window, Window) and window.size_in % window.stride == 0:
        enough = window.span - window.stride
        if 0 <= enough < window.left:
            return (
                f"its windows end before their frames: pad {enough} at the start with a pad layer,"
                f" in place of the {window.left} that its own padding adds"
            )
    return "its last window ends early: pad the end, or pick a size with `solve`"
