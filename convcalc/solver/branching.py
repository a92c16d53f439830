"""One layer on symbolic sizes: what its rule gives in each part of a region."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from convcalc.solver import conditions
from convcalc.solver.conditions import Condition
from convcalc.solver.effort import Budget, Undecided
from convcalc.solver.regions import Box, Region
from convcalc.solver.symbols import OPAQUE, Path

_IMPOSSIBLE = object()  # the result of a path whose assumptions contradict each other


class Fork(NamedTuple):
    condition: Condition
    yes: Any  # a result, or another fork
    no: Any


def decisions(run: Callable[[Path], Any], box: Box, budget: Budget) -> Any:
    """The tree of everything that `run` returns in the box, less the forks that change nothing."""

    def grown(planned: Sequence[bool]) -> Any:
        path = Path(box, planned, budget)
        tree = _result(run, path)
        for depth in reversed(range(len(planned), len(path.forks))):
            other = grown([*planned, *[True] * (depth - len(planned)), False])
            if tree is _IMPOSSIBLE:
                tree = other
            elif other is not _IMPOSSIBLE and other != tree:
                tree = Fork(path.forks[depth], tree, other)
        return tree

    return grown(())


def _result(run: Callable[[Path], Any], path: Path) -> Any:
    try:
        return run(path)
    except (LookupError, ZeroDivisionError):
        # No real sizes make a rule crash, so no real sizes take this path.
        if path.assumed:
            return _IMPOSSIBLE
        raise
    except TypeError:
        raise Undecided(OPAQUE) from None


def results(tree: Any, region: Region) -> Iterator[tuple[Any, Region]]:
    """Each result but None, with the part of the region that leads to it."""
    if type(tree) is not Fork:
        if tree is not None:
            yield tree, region
        return
    for condition, branch in ((tree.condition, tree.yes), (tree.condition.negated(), tree.no)):
        if branch is not None and (part := conditions.meeting([condition], region)):
            yield from results(branch, part)
