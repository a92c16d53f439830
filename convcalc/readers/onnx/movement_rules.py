"""Rules for operators that only move, copy or pick values."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from convcalc import limits
from convcalc.graph import TensorId
from convcalc.readers.onnx.lowering import Lowering, Rule
from convcalc.readers.onnx.values import Array, NoRule, Op
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import patched, sliced, tiled, viewed
from convcalc.readers.ops.log import LayerLog


def _same(low: Lowering, op: Op) -> TensorId:
    """A cast or a quantisation has no row, unless its scale follows an input."""
    return low.also_reading(op.type, low.source(op[0]), op.inputs[1:])


def _dropout(low: Lowering, op: Op) -> list[TensorId]:
    return [low.source(op[0])] * 2


def _reshape(low: Lowering, op: Op) -> TensorId:
    x, shape = op[0], op.get("shape", None, 1)
    shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return low.reshaped(low.source(x), shape)


def _flatten(low: Lowering, op: Op) -> TensorId:
    x, axis = op[0], op.get("axis", 1)
    if axis == 1 and x.rank > 1:
        return low.add("Flatten", {}, x)
    return low.add("reshape", {"shape": (prod(x.shape[:axis]), prod(x.shape[axis:]))}, x)


def _unsqueeze(low: Lowering, op: Op) -> TensorId:
    source, axes = low.source(op[0]), np.ravel(op.get("axes", None, 1)).tolist()
    for axis in sorted(range(op[0].rank + len(axes))[axis] for axis in axes):
        source = low.log.add("unsqueeze", {"dim": axis}, source)
    return source


def _transpose(low: Lowering, op: Op) -> TensorId:
    return low.add("permute", {"dims": op.get("perm", [*range(op[0].rank)][::-1])}, op[0])


def picked(log: LayerLog, name: str, source: TensorId, axis: int, at: Sequence[int]) -> TensorId:
    """Some entries of an axis: as a slice if they rise evenly."""
    size, step = log.shapes[source][axis], at[1] - at[0] if len(at) > 1 else 1
    if step > 0 and (isinstance(at, range) or list(at) == [*range(at[0], at[-1] + 1, step)]):
        stop = at[-1] + 1 if at[-1] + step < int(size) else None
        return source if len(at) == size else viewed(log, sliced(axis, at[0], stop, step), source)
    if len(at) > limits.CONSTANT_ELEMENTS:
        raise NoRule
    return log.add(fallbacks.taken(name, axis, tuple(at)), {}, source)


def _quantised(low: Lowering, op: Op) -> TensorId:
    """It has a row only behind a mask, since it may clip what was hidden back into view."""
    source = _same(low, op)
    seen, waiting = set[int](), [source.node]
    while waiting:
        entry = low.log.entries[waiting.pop()]
        if entry.layer.marks_mask:
            return low.log.add(fallbacks.elementwise("quantize"), {}, source)
        if entry.layer.function != "softmax" and not entry.layer.strict_dtype:
            waiting += (new := {one.node for one in entry.sources} - seen)
            seen |= new
    return source


def _slice(low: Lowering, op: Op) -> TensorId:
    x, starts, stops = op[0], op.get("starts", None, 1), op.get("ends", None, 2)
    axes, steps = op.get("axes", range(len(starts)), 3), op.get("steps", [1] * len(starts), 4)
    # Runtimes take the largest integer for "to the end", also when going backwards.
    stops = [
        -stop if step < 0 and stop in (2**31 - 1, 2**63 - 1) else stop
        for stop, step in zip(stops, steps, strict=True)
    ]
    cuts = list(zip(axes, map(slice, starts, stops, steps), strict=True))
    if not all(range(x.shape[axis])[cut] for axis, cut in cuts):
        raise NoRule
    source = low.source(x)
    for axis, cut in cuts:
        size = x.shape[axis]
        if cut.step < 0:
            source = picked(low.log, "flip", source, axis % x.rank, range(size)[cut])
        elif len(range(size)[cut]) < size or cut.step > 1:
            stop = (
                None
                if cut.stop >= min(size, 2**31 - 1) and (cut.start or cut.stop > size)
                else cut.stop
            )
            source = viewed(low.log, sliced(axis, cut.start, stop, cut.step), source)
    return source


def _split(low: Lowering, op: Op) -> list[TensorId]:
    axis, count = op.axis(0), len(op.node.output)
    size = op[0].shape[axis]
    most = -(-size // count)
    sizes = op.get("split", None, 1) or [most] * (count - 1) + [size - most * (count - 1)]
    if min(sizes) < 1:
        raise NoRule
    if sum(sizes) != size:
        problem = (
            f"pieces of {', '.join(map(str, sizes))} do not add up to the {size} of axis {axis}"
        )
        low.add(fallbacks.failing("Split", problem), {}, op[0])
    ends = pairwise(accumulate(sizes, initial=0))
    return [viewed(low.log, sliced(axis, *pair), low.source(op[0])) for pair in ends]


def _concat(low: Lowering, op: Op) -> TensorId:
    pieces = [value for value in op.operands if value.size]
    return low.add("cat", {"dim": op.get("axis")}, *pieces) if pieces[1:] else low.source(pieces[0])


def _gather(low: Lowering, op: Op) -> TensorId:
    x, ids, axis = op[0], op[1], op.axis(0)
    if not x.live:
        return _looked_up(low, op)
    if ids.values is None and not ids.live and ids.rank:  # they are in another file
        source = low.anywhere_along(op, [axis], (*x.shape[:axis], ids.size, *x.shape[axis + 1 :]))
        return low.log.add("Unflatten", {"dim": axis, "unflattened_size": ids.shape}, source)
    return _indexed(low.log, op.type, low.source(x), axis, ids.known())


def _gather_by_tuples(low: Lowering, op: Op) -> TensorId:
    """As one index into the first axes together."""
    x, tuples = op[0], op[1].known()
    if op.get("batch_dims"):
        raise NoRule
    source, sizes = low.source(x), x.shape[: tuples.shape[-1]]
    if len(sizes) > 1:
        source = low.log.add("Flatten", {"start_dim": 0, "end_dim": len(sizes) - 1}, source)
    indices = np.ravel_multi_index(tuple(np.moveaxis(tuples % sizes, -1, 0)), sizes)
    return _indexed(low.log, op.type, source, 0, np.asarray(indices))


def _indexed(log: LayerLog, name: str, source: TensorId, axis: int, indices: Array) -> TensorId:
    size = int(log.shapes[source][axis])
    if not indices.size:
        raise NoRule
    for index in (int(indices.min()), int(indices.max())):
        if not indices.ndim or not -size <= index < size:  # select refuses one that is outside
            return log.add("select", {"dim": axis, "index": index}, source)
    source = picked(log, name, source, axis, (indices.ravel() % size).tolist())
    if indices.ndim > 1:
        return log.add("Unflatten", {"dim": axis, "unflattened_size": indices.shape}, source)
    return source


def _looked_up(low: Lowering, op: Op) -> TensorId:
    table, ids = op[0], low.source(op[1])
    if op.axis(0) or table.rank != 2:
        raise NoRule
    count, width = table.shape
    if ids in low.log.raw:
        args = {"num_embeddings": count, "embedding_dim": width}
        return low.weighted("Embedding", args, ids, [table])
    low.source(table)  # its parameters count
    row = low.log.add("constant", {"shape": [width]})
    column = low.log.add("unsqueeze", {"dim": -1}, ids)
    return low.log.add("pointwise", {"function": "mul"}, column, row, stem="lookup")


def _scatter(low: Lowering, op: Op) -> TensorId:
    """An assignment to slices, which the file spells out place by place."""
    old, places, new = op[0], op[1].known(), op[2]
    if op.get("reduction", "none") != "none" or not new.size:
        raise NoRule
    depth = places.shape[-1]
    places = places.reshape(-1, depth) % old.shape[:depth]
    spans = [_span(np.unique(column).tolist()) for column in places.T]
    if prod(map(len, spans)) != len(places) or not np.array_equal(
        np.stack(np.meshgrid(*spans, indexing="ij"), -1).reshape(-1, depth), places
    ):
        raise NoRule
    views = [
        sliced(axis, span.start, span.stop, span.step)
        for axis, span in enumerate(spans)
        if len(span) < old.shape[axis]
    ]
    source = low.reshaped(low.source(new), (*map(len, spans), *old.shape[depth:]))
    bases = [low.source(old)] if views else []
    for view in views[:-1]:
        bases.append(viewed(low.log, view, bases[-1]))
    for view, base in zip(reversed(views), reversed(bases), strict=True):
        source = patched(low.log, view, source, base)
    return source


def _span(entries: Sequence[int]) -> range:
    """The even steps from the first entry to the last, as the first two set them."""
    return range(entries[0], entries[-1] + 1, entries[1] - entries[0] if entries[1:] else 1)


def _expand(low: Lowering, op: Op) -> TensorId:
    x, sizes = op[0], op.get("shape", None, 1)
    if 0 in sizes:
        raise NoRule
    sizes = [1] * (x.rank - len(sizes)) + sizes
    new = len(sizes) - x.rank
    kept = [-1 if size == 1 and axis >= new else size for axis, size in enumerate(sizes)]
    return low.add("expand", {"sizes": kept}, x)


def _depth_to_space(low: Lowering, op: Op) -> TensorId:
    side, (batch, channels, height, width) = op.get("blocksize"), op[0].shape
    source = low.source(op[0])
    if op.get("mode", "DCR") == "CRD" or channels == side**2:
        return low.log.add("PixelShuffle", {"upscale_factor": side}, source)
    source = low.reshaped(source, (batch, side, side, -1, height, width))
    source = low.log.add("permute", {"dims": (0, 3, 4, 1, 5, 2)}, source)
    return low.reshaped(source, (batch, -1, height * side, width * side))


def _space_to_depth(low: Lowering, op: Op) -> TensorId:
    side, (batch, channels, height, width) = op.get("blocksize"), op[0].shape
    source = low.source(op[0])
    if op.get("mode", "DCR") == "CRD" or channels == 1:
        return low.log.add("PixelUnshuffle", {"downscale_factor": side}, source)
    source = low.reshaped(source, (batch, channels, height // side, side, width // side, side))
    source = low.log.add("permute", {"dims": (0, 3, 5, 1, 2, 4)}, source)
    return low.log.add("Flatten", {"start_dim": 1, "end_dim": 3}, source)


def _tile(low: Lowering, op: Op) -> TensorId:
    repeats = op.get("repeats", None, 1)
    if not all(1 <= times <= limits.LAYERS for times in repeats):
        raise NoRule
    return tiled(low.log, low.source(op[0]), repeats)


MOVEMENT_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Cast", "DequantizeLinear"), _same),
    "QuantizeLinear": _quantised,
    "CastLike": lambda low, op: low.source(op[0]),
    "Dropout": _dropout,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": lambda low, op: low.add("squeeze", {"dim": op.get("axes", None, 1)}, op[0]),
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Gather": _gather,
    "GatherND": _gather_by_tuples,
    "ScatterND": _scatter,
    "Expand": _expand,
    "Tile": _tile,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
