"""Operations that become several layers: writes through views, rolls, repeats and einsum."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.graph import TensorId
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.log import LayerLog
from convcalc.shapes import per_sample


class View(NamedTuple):
    layer: str | None  # None: the same elements in the same places
    args: Mapping[str, Any] = {}


SAME = View(None)
RESHAPES = ("reshape", "Flatten", "Unflatten", "squeeze", "unsqueeze")


def sliced(dim: int, start: int | None, stop: int | None, step: int = 1) -> View:
    return View("slice", {"dim": dim, "start": start or None, "stop": stop, "step": step})


def viewed(log: LayerLog, view: View, source: TensorId) -> TensorId:
    return source if view.layer is None else log.add(view.layer, view.args, source)


def indices_of(log: LayerLog, pooled: TensorId) -> TensorId:
    """A max pool's indices read what its values do, and add the place of their window."""
    places = log.add("constant", {"shape": log.shapes[pooled]})
    return log.add("add", {}, pooled, places, stem="indices")


def started(
    log: LayerLog, x: TensorId, states: Sequence[TensorId], whole: bool, batch_first: bool = False
) -> TensorId:
    """The input of a recurrent layer, with every step reading the first states.

    They are `whole` for one layer and one direction. Otherwise each part reaches other outputs.
    """
    if states and not whole:
        return log.add(fallbacks.STATE_READ, {}, x, *states)
    for state in states:
        each = log.add(fallbacks.STATE_SUMMED, {"dim": 2, "keepdim": True}, state)
        if batch_first:
            each = log.add("transpose", {"dim0": 0, "dim1": 1}, each)
        x = log.add(fallbacks.STATE_ADDED, {}, x, each)
    return x


def is_partial(view: View | None) -> bool:
    """Whether a write through it leaves some of the base as it was."""
    return view is None or view.layer in ("slice", "select", "expand", "frames")


def unviewed(log: LayerLog, view: View, new: TensorId, shape: Sequence[int]) -> TensorId:
    """The base, of `shape`, after `new` was written through a view of all of it."""
    if view.layer in RESHAPES:
        return log.add("reshape", {"shape": shape}, new)
    if view.layer == "permute":
        order = [dim % len(shape) for dim in view.args["dims"]]
        return log.add("permute", {"dims": [order.index(a) for a in range(len(shape))]}, new)
    return viewed(log, view, new)


def patched(log: LayerLog, view: View | None, new: TensorId, old: TensorId) -> TensorId:
    """The base after `new` was written over a part of `old`."""
    shape: Any = log.shapes[old]
    if view and view.layer in ("slice", "select"):
        dim = view.args["dim"] % len(shape)
        if view.layer == "select":
            start = view.args["index"] % shape[dim]
            part, new = range(start, start + 1), log.add("unsqueeze", {"dim": dim}, new)
        else:
            part = range(shape[dim])[view.args["start"] : view.args["stop"] : view.args["step"]]
        if part.step > 1:
            stop = min(part[-1] + part.step, shape[dim])
            new = viewed(
                log, sliced(dim, 0, stop - part[0]), _interleaved(log, new, old, dim, part)
            )
            part = range(part[0], stop)
        before = [viewed(log, sliced(dim, 0, part[0]), old)] if part[0] else []
        after = (
            [viewed(log, sliced(dim, part[-1] + 1, None), old)] if part[-1] + 1 < shape[dim] else []
        )
        return log.add("cat", {"dim": dim}, *before, new, *after) if before or after else new
    return log.opaque("write_through_view", shape, old, new)


def _interleaved(log: LayerLog, new: TensorId, old: TensorId, dim: int, part: range) -> TensorId:
    """From the first index of `part` on: `new` at its indices, and `old` between them."""
    longer = log.add(
        "pad", {"pad": [0, 0] * (len(log.shapes[old]) - 1 - dim) + [0, part.step]}, old
    )
    between = [
        viewed(log, sliced(dim, part[0] + offset, part[-1] + part.step, part.step), longer)
        for offset in range(1, part.step)
    ]
    phases = stacked(log, [new, *between], dim + 1)
    return log.add("Flatten", {"start_dim": dim, "end_dim": dim + 1}, phases)


def stacked(log: LayerLog, sources: Sequence[TensorId], dim: int) -> TensorId:
    pieces = [log.add("unsqueeze", {"dim": dim}, source) for source in sources]
    return log.add("cat", {"dim": dim}, *pieces, stem="stack") if pieces[1:] else pieces[0]


def rolled(log: LayerLog, source: TensorId, shifts: Iterable[tuple[int, int]]) -> TensorId:
    """`shifts` holds pairs of an axis and the steps to move along it."""
    for dim, shift in shifts:
        if cut := -shift % per_sample(log.shapes[source])[dim]:
            tail = log.add("slice", {"dim": dim, "start": cut}, source)
            head = log.add("slice", {"dim": dim, "stop": cut}, source)
            source = log.add("cat", {"dim": dim}, tail, head, stem="roll")
    return source


def repeated(log: LayerLog, source: TensorId, dim: int, times: int) -> TensorId:
    """Each entry of an axis, several times in a row."""
    source = log.add("unsqueeze", {"dim": dim + (dim >= 0)}, source)
    rank = len(log.shapes[source])
    axis = dim % (rank - 1)
    sizes = [times if index == axis + 1 else -1 for index in range(rank)]
    copies = log.add("expand", {"sizes": sizes}, source)
    return log.add("Flatten", {"start_dim": axis, "end_dim": axis + 1}, copies)


def tiled(log: LayerLog, source: TensorId, repeats: Sequence[int]) -> TensorId:
    """The whole tensor, several times along each axis. Extra entries add axes in front."""
    for _ in range(len(repeats) - len(log.shapes[source])):
        source = log.add("unsqueeze", {"dim": 0}, source)
    pairs = list(zip(log.shapes[source], repeats, strict=True))
    sizes = [times if size == 1 and times > 1 else -1 for size, times in pairs]
    source = log.add("expand", {"sizes": sizes}, source)
    for dim, (size, times) in enumerate(pairs):
        if size != 1 and times > 1:
            source = log.add("cat", {"dim": dim}, *[source] * times, stem="repeat")
    return source


def as_pairs(log: LayerLog, source: TensorId) -> TensorId:
    """Complex numbers as their real and imaginary parts, on a new last axis."""
    sizes = [*[-1] * len(log.shapes[source]), 2]
    return log.add("expand", {"sizes": sizes}, log.add("unsqueeze", {"dim": -1}, source))


def contraction_terms(
    equation: str, shapes: Sequence[Sequence[int]]
) -> tuple[str, str, str] | None:
    """The letters of two operands and their result, if this einsum is a plain contraction."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or given.count(",") != 1 or len(shapes) != 2:
        return None
    # Digits stand for the axes under an ellipsis, counted from the last.
    left, right = (
        term.replace("...", "9876543210"[7 + len(term) - len(shape) :])
        for term, shape in zip(given.split(","), shapes, strict=True)
    )
    result = result.replace("...", "".join(sorted(filter(str.isdigit, {*left, *right}))[::-1]))
    inner = set(left) - set(result)
    ranks = [len(set(left)), len(set(right)), len(set(result) & {*left, *right})]
    if ranks != [len(left), len(right), len(result)] or ranks[:2] != list(map(len, shapes)):
        return None
    if not inner or inner != set(right) - set(result):
        return None
    sizes = ((shapes[0][left.index(c)], shapes[1][right.index(c)]) for c in inner)
    return (left, right, result) if all(a == b for a, b in sizes) else None


def contracted(
    log: LayerLog, operands: Sequence[TensorId], terms: tuple[str, str, str]
) -> TensorId:
    """An einsum as one broadcast matmul. Torch's own steps would merge batch and positions."""
    left, right, result = terms
    inner = [letter for letter in left if letter not in result]
    # The last axis that only one operand has is its rows or columns; the rest broadcast.
    rows = [letter for letter in result if letter not in right][-1:] or ["<"]
    columns = [letter for letter in result if letter not in left][-1:] or [">"]
    batch = [letter for letter in result if letter not in rows + columns]
    factors = []
    for index, order in enumerate((rows + inner, inner + columns)):
        source = _arranged(log, operands[index], list(terms[index]), batch + order)
        if inner[1:]:
            first = len(batch) + 1 - index
            ends = {"start_dim": first, "end_dim": first + len(inner) - 1}
            source = log.add("Flatten", ends, source)
        factors.append(source)
    product = log.add("matmul", {}, *factors, stem="einsum")
    return _arranged(log, product, batch + rows + columns, list(result))


def _arranged(log: LayerLog, source: TensorId, have: list[str], want: list[str]) -> TensorId:
    """Moves the axes from one order of letters to another. A letter in only one has size 1."""
    if dropped := [axis for axis, letter in enumerate(have) if letter not in want]:
        source = log.add("squeeze", {"dim": dropped}, source)
    have = [letter for letter in have if letter in want]
    order = [have.index(letter) for letter in want if letter in have]
    if order != sorted(order):
        source = log.add("permute", {"dims": order}, source)
    for axis, letter in enumerate(want):
        if letter not in have:
            source = log.add("unsqueeze", {"dim": axis}, source)
    return source
