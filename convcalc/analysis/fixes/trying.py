"""Trying a fix: apply it, run the shape pass, and set the arguments that have to follow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import isqrt
from typing import Any, NamedTuple

from convcalc.analysis.fixes.edits import Edit, Edited, Fix, OtherInput, Set, applied
from convcalc.analysis.layout import layouts_of, time_axis
from convcalc.analysis.shapes import Fitted, Rejection, walk
from convcalc.errors import SpecError
from convcalc.graph import Graph
from convcalc.layers.causes import Channels, Indivisible

_MOST_FIXES = 40
_MOST_FOLLOWING = 6
_MOST_DIVISORS = 10_000


class Trial(NamedTuple):
    fix: Fix  # with the arguments that had to follow
    edited: Edited
    fitted: Sequence[Fitted]

    @property
    def all_fit(self) -> bool:
        return len(self.fitted) == len(self.edited.graph.nodes)


def shape_pass(graph: Graph) -> tuple[list[Fitted], Rejection | None]:
    fitted: list[Fitted] = []
    try:
        fitted.extend(walk(graph, [time_axis(layout) for layout in layouts_of(graph)]))
    except Rejection as rejection:
        return fitted, rejection
    return fitted, None


def trials(graph: Graph, fixes: Iterable[Fix], through: str | None = None) -> Iterator[Trial]:
    """Those of `fixes` with which every layer fits, up to the one named `through` if given."""
    for fix in islice(fixes, _MOST_FIXES):
        if graph.exported and not all(isinstance(edit, OtherInput) for edit in fix.edits):
            continue  # nobody edits the layers of a file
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
        fitted, rejection = shape_pass(edited.graph)
        if rejection is None or rejection.index > edited.results.get(through or "", len(fitted)):
            return Trial(fix, edited, fitted)
        name, args = edited.graph.nodes[rejection.index].name, settled(rejection)
        if not (name and args):
            return None
        fix = fix._replace(edits=[*fix.edits, Set(name, args)])
    return None


def settled(rejection: Rejection) -> Mapping[str, Any]:
    """The arguments that follow from the rejected layer's input, if only they are wrong."""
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
    """The largest of `count` that is at most `most`."""
    small = [n for n in range(1, min(isqrt(count), _MOST_DIVISORS) + 1) if count % n == 0]
    return max(n for one in small for n in (one, count // one) if n <= most)


def _joined(edits: Sequence[Edit]) -> list[Edit]:
    """With one `Set` for each node."""
    joined: dict[object, Edit] = {}
    for index, edit in enumerate(edits):
        if isinstance(edit, Set) and isinstance(earlier := joined.get(edit.node), Set):
            edit = Set(edit.node, {**earlier.args, **edit.args})
        joined[edit.node if isinstance(edit, Set) else index] = edit
    return list(joined.values())
