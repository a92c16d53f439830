"""Trying a fix: apply it, run the shape pass, and set the arguments that have to follow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import isqrt
from typing import Any, NamedTuple

from convcalc.analysis.fitting import shapes_of
from convcalc.analysis.fixes.edits import Edit, Edited, Fix, OtherInput, Set, applied
from convcalc.analysis.shapes import Fitted, Rejection
from convcalc.errors import SpecError
from convcalc.graph import Graph
from convcalc.layers.causes import Channels, Indivisible

_MOST_FIXES = 40
_MOST_FOLLOWING = 6
_MOST_DIVISORS = 10_000


class Trial(NamedTuple):
    fix: Fix  # includes the later arguments that had to change with it
    edited: Edited
    fitted: Sequence[Fitted]

    @property
    def all_fit(self) -> bool:
        return len(self.fitted) == len(self.edited.graph.nodes)


def trials(graph: Graph, fixes: Iterable[Fix], through: str | None = None) -> Iterator[Trial]:
    """The fixes that work: every layer fits, or at least all up to the one named `through`."""
    for fix in islice(fixes, _MOST_FIXES):
        if graph.exported and not all(isinstance(edit, OtherInput) for edit in fix.edits):
            continue  # the layers of an ONNX file cannot be edited
        try:
            trial = _tried(graph, fix, through)
        except SpecError:
            continue
        if trial:
            yield trial


def _tried(graph: Graph, fix: Fix, through: str | None) -> Trial | None:
    for _ in range(_MOST_FOLLOWING):
        fix = fix._replace(edits=_joined(fix.edits))
        edited = applied(graph, fix.edits)
        _, fitted, rejection = shapes_of(edited.graph)
        if rejection is None or rejection.index > edited.results.get(through or "", len(fitted)):
            return Trial(fix, edited, fitted)
        name, args = edited.graph.nodes[rejection.index].name, settled(rejection)
        if not (name and args):
            return None
        fix = fix._replace(edits=[*fix.edits, Set(name, args)])
    return None


def settled(rejection: Rejection) -> Mapping[str, Any]:
    """New values for arguments that only have to match the layer's input, such as in_channels."""
    call = rejection.call
    match rejection.misfit.causes:
        case [Channels(name, _, axis)] if isinstance(call.shape[axis], int):
            args = {name: call.shape[axis]}
        case [Indivisible(name, count)] if name in call.given:
            args = {name: _divisor(count, call.given[name])}
        case [{"normalized_shape": sizes}]:
            args = {"normalized_shape": sizes}
        case _:
            return {}
    return args if takes(rejection, args) else {}


def takes(rejection: Rejection, args: Mapping[str, Any]) -> bool:
    return {param.name for param in rejection.call.layer.params}.issuperset(args)


def _divisor(count: int, most: int) -> int:
    """The largest divisor of `count` that is at most `most`."""
    small = [n for n in range(1, min(isqrt(count), _MOST_DIVISORS) + 1) if count % n == 0]
    return max(n for one in small for n in (one, count // one) if n <= most)


def _joined(edits: Sequence[Edit]) -> list[Edit]:
    """The edits, with all the `Set`s of one node merged into one."""
    joined: dict[object, Edit] = {}
    for index, edit in enumerate(edits):
        if isinstance(edit, Set) and isinstance(earlier := joined.get(edit.node), Set):
            edit = Set(edit.node, {**earlier.args, **edit.args})
        joined[edit.node if isinstance(edit, Set) else index] = edit
    return list(joined.values())
