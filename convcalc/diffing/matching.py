"""Which layer of one network is which layer of another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

Pair = tuple[int | None, int | None]  # None on the side that lacks the layer

_CELLS = 500_000  # with more pairs than this, only those near the diagonal are tried
_LEAST_REACH = 32
_ROW = 10**12  # the worth of one row less, which outweighs any sum of hints


class Traits(NamedTuple):
    """What a layer is known by."""

    name: str
    stem: str  # its name without the numbers, which shift
    type: str
    settings: Hashable
    written: Hashable  # its settings without those that it takes from its input
    readers: int  # how many layers read it
    output: Hashable
    learns: bool  # it has weights


def _worth(old: Traits, new: Traits) -> int:
    """How much shorter the diff gets if the two are paired: by two rows if they are equal.

    Likeness in name, readers and shape decides between pairings that save equally many.
    """
    if old.type == new.type:
        saved = 2 * _ROW if old.written == new.written or old.settings == new.settings else _ROW
    elif old.name == new.name and not old.name.rpartition(".")[2].isdigit():
        saved = _ROW
    elif old.output == new.output and old.learns == new.learns:
        saved = _ROW // 2
    else:
        return 0
    return (
        saved
        + 10**6 * (old.stem == new.stem)
        + 10**4 * (old.readers == new.readers)
        + 10**2 * (old.output == new.output)
        + (old.name == new.name)
    )


def matched(old: Sequence[Traits], new: Sequence[Traits]) -> list[Pair]:
    """Every index of both sides in order, paired so that the fewest layers differ."""
    start, end = _common_ends(old, new, lambda one: one)
    if (len(old) - start - end) * (len(new) - start - end) > _CELLS:
        start, end = _common_ends(old, new, lambda one: (one.stem, one.type, one.written))
    middle = _aligned(old[start : len(old) - end], new[start : len(new) - end])
    return [
        *((index, index) for index in range(start)),
        *((a if a is None else a + start, b if b is None else b + start) for a, b in middle),
        *((len(old) - back, len(new) - back) for back in range(end, 0, -1)),
    ]


def _common_ends(
    old: Sequence[Traits], new: Sequence[Traits], key: Callable[[Traits], object]
) -> tuple[int, int]:
    """How many layers are alike at the start, and how many of the others at the end."""
    most = min(len(old), len(new))
    start = next((i for i in range(most) if key(old[i]) != key(new[i])), most)
    end = next((i for i in range(most - start) if key(old[~i]) != key(new[~i])), most - start)
    return start, end


def _aligned(old: Sequence[Traits], new: Sequence[Traits]) -> list[Pair]:
    """Needleman and Wunsch's alignment, in a band so that its cost grows linearly.

    difflib knows only equal and unequal, and is quadratic on layers that repeat.
    """
    count = max(len(old), 1)
    reach = max(_CELLS // count, _LEAST_REACH)
    # For the first i old layers: by the number of new ones, the most that pairs among them save.
    best = [dict.fromkeys(range(min(len(new) // count + reach, len(new)) + 1), 0)]
    for i, layer in enumerate(old, 1):
        above, row = best[-1], dict[int, int]()
        first, last = i * len(new) // count - reach, (i + 1) * len(new) // count + reach
        for j in range(max(first, 0), min(last, len(new)) + 1):
            paired = above[j - 1] + _worth(layer, new[j - 1]) if j - 1 in above else 0
            row[j] = max(paired, above.get(j, 0), row.get(j - 1, 0))
        best.append(row)
    pairs: list[Pair] = []
    i, j = len(old), len(new)
    while i or j:
        if best[i].get(j - 1) == best[i][j]:
            j -= 1
            pairs.append((None, j))
        elif best[i - 1].get(j) == best[i][j]:
            i -= 1
            pairs.append((i, None))
        else:
            i, j = i - 1, j - 1
            pairs.append((i, j))
    return pairs[::-1]
