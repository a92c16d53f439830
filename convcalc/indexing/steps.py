"""The steps that carry a tensor's indices through a layer."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convcalc.indexing.maps import Dense, IndexMap


class Along(NamedTuple):
    """An index map along one axis."""

    axis: int
    map: IndexMap


class Permute(NamedTuple):
    order: tuple[int, ...]


class Split(NamedTuple):
    """One axis becomes several of the given sizes. No sizes drops an axis of size one."""

    axis: int
    sizes: tuple[int, ...]


class Merge(NamedTuple):
    """Neighbouring axes of the given sizes become one. No sizes inserts an axis of size one."""

    axis: int
    sizes: tuple[int, ...]
    fuse: bool = True  # whether a position axis may absorb inner channels as finer positions


class Opaque(NamedTuple):
    """An operation with no rule: any output may read any input."""

    shape_in: tuple[int, ...]
    shape_out: tuple[int, ...]


Step = Along | Permute | Split | Merge | Opaque
Route = Sequence[Step]


def sizes_made(step: Step) -> Sequence[int]:
    """The sizes of the axes that the step makes anew, as opposed to those that it passes on."""
    if type(step) is Along:
        anew = isinstance(step.map, Dense) or step.map.size_in != step.map.size_out
        return [step.map.size_out] if anew else []
    if isinstance(step, Split | Merge) and max(step.sizes, default=1) < prod(step.sizes):
        return step.sizes if type(step) is Split else [prod(step.sizes)]
    return []


def reshaping(before: Sequence[int], after: Sequence[int], start: int = 0) -> list[Step]:
    """The steps of a reshape, touching the smallest groups of axes whose sizes agree."""
    steps: list[Step] = []
    axis = start
    for old, new in _groups(before, after):
        if len(old) != 1:
            steps.append(Merge(axis, tuple(old)))
        if len(new) != 1:
            steps.append(Split(axis, tuple(new)))
        axis += len(new)
    return steps


def _groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    old, new = list(before), list(after)
    groups: list[tuple[list[int], list[int]]] = []
    while old or new:
        spare_old, spare_new = old[:1] == [1], new[:1] == [1]
        if spare_old != spare_new:
            # An unmatched axis of size one joins the group before it, as Flatten would have it.
            groups = groups or [([], [])]
            groups[-1][spare_new].append((new if spare_new else old).pop(0))
            continue
        taken, made = [old.pop(0)], [new.pop(0)]
        while prod(taken) != prod(made):
            if prod(taken) < prod(made):
                taken.append(old.pop(0))
            else:
                made.append(new.pop(0))
        groups.append((taken, made))
    return groups
