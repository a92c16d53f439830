"""Rules for fixed indices. Each is run on the numbers of the entries, to see where they go."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from convcalc import limits
from convcalc.graph import TensorId
from convcalc.readers.ops import fallbacks
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.operators import Named


def _moved(
    name: str, low: Lowering, source: TensorId, axes: range, move: Callable[[Tensor], Tensor]
) -> TensorId | None:
    """`move` acts on a tensor that has only `axes`. What it returns takes their place."""
    sizes = [int(size) for size in low.log.shapes[source][axes.start : axes.stop]]
    if prod(sizes) > limits.LISTED_ARRAY:
        return None
    numbers = move(torch.arange(prod(sizes)).view(sizes))
    if not numbers.numel():
        return None
    if list(numbers.shape) == sizes and torch.equal(numbers.flatten(), torch.arange(prod(sizes))):
        return source
    if len(axes) > 1:
        source = low.log.add("Flatten", {"start_dim": axes[0], "end_dim": axes[-1]}, source)
    if not numbers.dim():
        return low.log.add("select", {"dim": axes[0], "index": int(numbers)}, source)
    source = low.log.add(
        fallbacks.taken(name, axes[0], tuple(numbers.flatten().tolist())), {}, source
    )
    if numbers.dim() > 1:
        return low.log.add("Unflatten", {"dim": axes[0], "unflattened_size": numbers.shape}, source)
    return source


def _is_fixed(low: Lowering, index: Tensor) -> bool:
    return low.is_known(index) and all(
        not p.requires_grad for p in low.tracker.value(index).root.learned.values()
    )


def _flip(low: Lowering, call: Named) -> TensorId | None:
    source: TensorId | None = low.source(call.self)
    for axis in (dim % call.self.dim() for dim in call.dims if call.self.dim()):
        if source and call.self.size(axis) > 1:
            source = _moved("flip", low, source, range(axis, axis + 1), lambda x: x.flip(0))
    return source


def _index_select(low: Lowering, call: Named) -> TensorId | None:
    if not call.self.dim() or not _is_fixed(low, call.index):
        return None
    axis, source = call.dim % call.self.dim(), low.source(call.self)
    return _moved(
        "index_select", low, source, range(axis, axis + 1), lambda x: x.index_select(0, call.index)
    )


def indexed(low: Lowering, call: Named) -> TensorId | None:
    """By tensors for neighbouring axes. Beside other axes, the batch is left to the bound."""
    places = [place for place, index in enumerate(call.indices) if index is not None]
    indices = tuple(call.indices[place] for place in places)
    if len(places) <= places[-1] - places[0] or not all(_is_fixed(low, i) for i in indices):
        return None
    count = sum(index.dim() if index.dtype in (torch.bool, torch.uint8) else 1 for index in indices)
    axes = range(places[0], places[0] + count)
    if (axes.start == 0 and count > 1) or axes.stop > call.self.dim():
        return None
    return _moved("index", low, low.source(call.self), axes, lambda x: x[indices])


def _gather(low: Lowering, call: Named) -> TensorId | None:
    x, index = call.self, call.index
    if not x.dim() or index.dim() != x.dim() or not _is_fixed(low, index):
        return None
    dim = call.dim % x.dim()
    alike = [
        axis
        for axis in range(x.dim())
        if axis != dim
        and index.size(axis) == x.size(axis)
        and torch.equal(index, index.narrow(axis, 0, 1).expand_as(index))
    ]
    others = [axis for axis in range(x.dim()) if axis not in alike]
    axes = range(others[0], others[-1] + 1)
    core = index[tuple(slice(None) if axis in axes else 0 for axis in range(x.dim()))]
    return _moved("gather", low, low.source(x), axes, lambda x: x.gather(dim - axes.start, core))


INDEX_RULES = {"flip": _flip, "index_select": _index_select, "gather": _gather}
