"""Edits that may give a tensor another shape: for a merge, and for an expected output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from convcalc.analysis.fixes.edits import (
    After,
    Fix,
    NewLayer,
    Set,
    fix,
    flatten,
    order_of,
    padding,
    reordering,
    unsqueeze,
)
from convcalc.analysis.fixes.trying import trials
from convcalc.analysis.fixes.wording import words
from convcalc.analysis.shapes import Fitted, Tensor
from convcalc.graph import Graph, TensorId
from convcalc.layers.conv import spans
from convcalc.shapes import Shape, per_sample

_WIDTHS = ("out_channels", "out_features", "hidden_size", "embedding_dim")
_MOST_SINGLE = 12


def tensor_of(fitted: Sequence[Fitted], tensor: TensorId) -> Tensor:
    made = fitted[tensor.node]
    return made.states[tensor.state] if tensor.state else made.output


def output_fix(graph: Graph, fitted: Sequence[Fitted], made: TensorId, wanted: Shape) -> str | None:
    """The fix that gives the tensor `made` the shape `wanted`, where every layer already fits."""
    name, tensor = graph.nodes[made.node].name, tensor_of(fitted, made)
    if made.state:
        return None
    appended = [fix(After(name, news)) for news in adapters(tensor, wanted)]
    for trial in trials(graph, [*earlier_settings(graph, fitted, made, wanted), *appended]):
        if trial.fitted[trial.edited.results[name]].output.shape == wanted:
            return words(graph, trial.fix)
    return None


def _changes(shape: Shape, wanted: Shape) -> dict[int, tuple[int, int]]:
    """By axis, the size that it has and the one that it needs."""
    pairs = enumerate(zip(per_sample(shape), per_sample(wanted), strict=True))
    return {axis: pair for axis, pair in pairs if pair[0] != pair[1]}


def channel_axis(tensor: Tensor) -> int:
    return 1 if tensor.channels is None else tensor.channels


def changes_channels(tensor: Tensor, wanted: Shape) -> bool:
    same_rank = len(tensor.shape) == len(wanted)
    return same_rank and channel_axis(tensor) in _changes(tensor.shape, wanted)


def earlier_settings(
    graph: Graph,
    fitted: Sequence[Fitted],
    made: TensorId,
    wanted: Shape,
    other: TensorId | None = None,
) -> Iterator[Fix]:
    """Other arguments for the layers that lead to `made` and not to `other`, nearest first."""
    tensor = tensor_of(fitted, made)
    if len(tensor.shape) != len(wanted):
        return
    path, index, shared = [], made.node, _ancestors(graph, other)
    while index not in shared and graph.nodes[index].sources:
        path.append((graph.nodes[index].name, fitted[index]))
        index = max(source.node for source in graph.nodes[index].sources)
    changes = _changes(tensor.shape, wanted)
    widths = []
    if width := changes.pop(channel_axis(tensor), None):
        widths = list(islice(_widths(path, *width), 1))
    if not changes:
        yield from map(fix, widths)
        return
    lacking = [new - old for old, new in zip(*map(per_sample, (tensor.shape, wanted)), strict=True)]
    windows = [(name, one) for name, one in path if one.layer.rank and _slides(one)]
    even = [Set(name, args) for name, one in windows if (args := _scaling_evenly(one))]
    others = [Set(name, args) for name, one in windows for args in _nudges(one, lacking)]
    for edit in (*even[:_MOST_SINGLE], *others[:_MOST_SINGLE]):
        yield fix(edit, *widths)
    if 1 < len(even) <= _MOST_SINGLE:
        yield fix(*reversed(even), *widths)


def _ancestors(graph: Graph, tensor: TensorId | None) -> set[int]:
    found = {tensor.node} if tensor else set()
    for index in reversed(range(len(graph.nodes))):
        if index in found:
            found.update(source.node for source in graph.nodes[index].sources)
    return found


def _widths(path: Sequence[tuple[str, Fitted]], old: int, new: int) -> Iterator[Set]:
    for name, one in path:
        for key in filter(vars(one.args).__contains__, _WIDTHS):
            yield Set(name, {key: getattr(one.args, key) * new // old})


def _slides(one: Fitted) -> bool:
    return hasattr(one.args, "kernel_size") and isinstance(getattr(one.args, "padding", ""), tuple)


def _scaling_evenly(one: Fitted) -> Mapping[str, Any]:
    """The padding that makes a layer scale sizes by exactly its stride. Empty if it has it."""
    args = one.args
    strides = args.stride or args.kernel_size
    overlaps = [span - stride for span, stride in zip(spans(args), strides, strict=True)]
    wanted: dict[str, Any] = {"padding": tuple(max(n + 1, 0) // 2 for n in overlaps)}
    if hasattr(args, "output_padding"):
        extras = (2 * pad - n for pad, n in zip(wanted["padding"], overlaps, strict=True))
        wanted["output_padding"] = tuple(extras)
    elif one.fit.weights and set(strides) == {1} and any(n % 2 for n in overlaps):
        wanted["padding"] = "same"
    return {name: value for name, value in wanted.items() if value != getattr(args, name)}


def _nudges(one: Fitted, lacking: Sequence[int]) -> Iterator[Mapping[str, Any]]:
    """Settings that change a size by a little."""
    if hasattr(one.args, "output_padding"):
        pairs = zip(one.args.output_padding, lacking[-one.layer.rank :], strict=False)
        yield {"output_padding": tuple(extra + more for extra, more in pairs)}
    elif hasattr(one.args, "ceil_mode"):
        yield {"ceil_mode": not one.args.ceil_mode}


def adapters(tensor: Tensor, wanted: Shape, like: str | None = None) -> Iterator[list[NewLayer]]:
    """Layers that may turn `tensor` into `wanted`. `like` names a node with those positions."""
    shape, rank = tensor.shape, len(tensor.shape)
    if rank < len(wanted):
        yield [unsqueeze(axis) for axis in range(rank, len(wanted))]
        yield from ([unsqueeze(axis)] for axis in (1, 0))
    elif rank > len(wanted):
        yield [flatten(max(len(wanted) - 1, 0))]
        yield from ([NewLayer("squeeze", {"dim": a})] for a in range(rank) if shape[a] == 1)
    elif sorted(map(str, shape)) == sorted(map(str, wanted)):
        yield [reordering(order_of(shape, wanted))]
    if rank != len(wanted) or min(per_sample(wanted), default=1) < 1:
        return
    changes, channels = _changes(shape, wanted), channel_axis(tensor)
    if 0 in changes and channels:
        return  # no layer changes the batch
    strides = tuple(
        round(old / new) or 1 for old, new in (changes.get(a, (1, 1)) for a in range(2, rank))
    )
    if width := changes.pop(channels, None):
        if channels == rank - 1:
            yield [NewLayer("Linear", {"in_features": width[0], "out_features": width[1]})]
        elif channels == 1 and rank <= 5:
            args = {"in_channels": width[0], "out_channels": width[1], "kernel_size": 1}
            yield [NewLayer(f"Conv{rank - 2}d", args | ({"stride": strides} if changes else {}))]
    elif changes:
        yield from _for_positions(rank, changes, wanted, strides, like)


def _for_positions(
    rank: int,
    changes: Mapping[int, tuple[int, int]],
    wanted: Shape,
    strides: tuple[int, ...],
    like: str | None,
) -> Iterator[list[NewLayer]]:
    resizable = 3 <= rank <= 5 and min(changes) > 1
    if resizable and all(-(old // -strides[a - 2]) == new > 1 for a, (old, new) in changes.items()):
        yield [NewLayer(f"AvgPool{rank - 2}d", {"kernel_size": strides, "ceil_mode": True})]
    if resizable and all(new // old > 1 < old for old, new in changes.values()):
        yield [
            NewLayer("resize_like", like=like)
            if like
            else NewLayer("Upsample", {"size": wanted[2:]})
        ]
    gaps = {axis: new - old for axis, (old, new) in changes.items()}
    if like:
        yield [NewLayer("crop_like" if max(gaps.values()) < 0 else "pad_like", like=like)]
    yield [padding(rank, {a: (int(n / 2), n - int(n / 2)) for a, n in gaps.items()})]
