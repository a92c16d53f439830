"""The kinds of value that layer arguments take, checked as torch checks them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from convcalc.errors import nearest, quoted
from convcalc.layers.causes import Cause
from convcalc.shapes import holds_batch


class Misfit(Exception):
    """A layer does not fit its input or its own arguments. The walk adds which layer and where.

    A rule gives causes, likeliest first. Text is for a fix that is no edit of the graph, such as
    a cast, and is shown as it is.
    """

    def __init__(self, problem: str, *causes: Cause | str | None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = next((one for one in causes if isinstance(one, str)), None)
        self.causes = [one for one in causes if not isinstance(one, str | None)]


class Quirk(Misfit):
    """Refused on purpose, although torch may let it pass: by accident, or on some backends."""


class Kind(NamedTuple):
    label: str
    accepts: Callable[[Any], bool]
    words: tuple[str, ...] = ()  # the strings it takes, which need no quotes in a spec
    per_axis: bool = False  # one value stands for every axis
    broadcasts: bool = False  # so does a 1-tuple
    may_be_empty: bool = False  # () stands for None

    def checked(self, name: str, value: Any, rank: int) -> Any:
        """The value as rules use it: a per-axis one becomes a tuple of `rank` entries."""
        if isinstance(value, str) and value in self.words:
            return value
        listed = self.per_axis and isinstance(value, tuple | list)
        if not (all(map(self.accepts, value)) if listed else self.accepts(value)):
            fix = nearest(value, self.words) if isinstance(value, str) else None
            # torch looks at some arguments only when it comes to use them.
            raise Quirk(f"{name} must be {self.label}, not {quoted(value)}", fix)
        if not listed:
            return (value,) * rank if self.per_axis and value is not None else value
        if not value and self.may_be_empty:
            return None
        if len(value) == 1 and self.broadcasts:
            return tuple(value) * rank
        if len(value) != rank:
            raise Quirk(
                f"{name} has {len(value)} values for {rank} position "
                + ("axis" if rank == 1 else "axes"),
                {name: value[0]} if value else None,
            )
        return tuple(value)


def is_integer(value: object) -> bool:
    return type(value) is int


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def is_integers(value: object) -> bool:
    return isinstance(value, tuple | list) and all(map(is_integer, value))


def at_least(least: int) -> Kind:
    return Kind(f"an integer ≥ {least}", lambda value: is_integer(value) and value >= least)


def per_axis(kind: Kind, broadcasts: bool = False) -> Kind:
    return kind._replace(
        label=f"{kind.label}, or one per axis", per_axis=True, broadcasts=broadcasts
    )


def optional(kind: Kind) -> Kind:
    return kind._replace(
        label=f"{kind.label}, or None", accepts=lambda value: value is None or kind.accepts(value)
    )


def choice(*words: str) -> Kind:
    return Kind(f"one of {', '.join(words)}", lambda value: False, words)


def or_words(kind: Kind, *words: str) -> Kind:
    return kind._replace(label=f"{kind.label}, or {', '.join(words)}", words=words)


INTEGER = Kind("an integer", is_integer)
COUNT = at_least(1)
NUMBER = Kind("a number", is_number)
NOT_ZERO = Kind("a number other than 0", lambda value: is_number(value) and value != 0)
PROBABILITY = Kind("a number from 0 to 1", lambda value: is_number(value) and 0 <= value <= 1)
FLAG = Kind("true or false", lambda value: type(value) is bool)
# Some flags torch only tests for truth.
TRUTH = Kind("true or false", lambda value: value is None or type(value) in (bool, int))
INTEGERS = Kind("a list of integers", is_integers)
ONE_OR_MORE = Kind("an integer or a list of them", lambda v: is_integer(v) or is_integers(v))
SIZES = Kind(
    "a list of sizes, N, multiples of N or -1",
    lambda v: isinstance(v, tuple | list) and all(is_integer(s) or holds_batch(s) for s in v),
)
