"""What convcalc raises, and where in the user's text it happened."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple


class Place(NamedTuple):
    """A spot in a file. Lines and columns count from 1; 0 means that there is none."""

    file: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return ":".join([self.file, *(str(part) for part in self[1:] if part)])


class Error(Exception):
    """The base of every error: a problem, where it is, and what would fix it."""

    exit_status = 2

    def __init__(self, problem: str, place: Place | None = None, fix: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.place = place
        self.fix = fix

    def at(self, place: Place | None, subject: str | None = None) -> Error:
        """This error, given its place and what it is about unless it already has a place."""
        if self.place is None:
            self.place = place
            self.problem = f"{subject}: {self.problem}" if subject else self.problem
        return self

    def __str__(self) -> str:
        where = f"{self.place}: " if self.place else ""
        return f"{where}{self.problem}" + (f"\nfix: {self.fix}" if self.fix else "")


class SpecError(Error):
    """The request is unusable: malformed, unknown, past a limit, or missing a package."""


class LimitError(SpecError):
    """The request is past one of the stated limits."""


class NoInput(SpecError):
    """Nothing gives the input's shape."""


class Unsolved(SpecError):
    """A layer has a `?`, which only the solver can fill."""


class NeedsBatch(SpecError):
    """A layer would mix the samples of a free batch N, or depends on how many there are."""

    def __init__(self, fix: str = "give the input a number in place of N") -> None:
        super().__init__("this needs the batch size, which the input leaves free as N", fix=fix)


class ShapeError(Error):
    """torch would reject the network. `report` holds the layers before the one at fault."""

    exit_status = 1

    def __init__(
        self, problem: str, place: Place | None, fix: str | None, layer: str, index: int
    ) -> None:
        super().__init__(problem, place, fix)
        self.layer = layer
        self.index = index
        self.report: Any = None  # a Report, which is defined far above this module


def quoted(value: object) -> str:
    """A user's value for a message, cut short so that a huge one cannot flood it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def nearest(word: str, known: Iterable[str]) -> str | None:
    """A fix that names the closest valid word, or lists them all where they are few."""
    from difflib import get_close_matches

    names = {name.lower(): name for name in known}
    if close := get_close_matches(word[:100].lower(), names, n=1):
        return f"did you mean {names[close[0]]}?"
    return f"choose from {', '.join(names.values())}" if 0 < len(names) <= 20 else None


def unknown(what: str, word: object, known: Iterable[str], place: Place | None = None) -> SpecError:
    return SpecError(f"unknown {what} {quoted(word)}", place, nearest(str(word), known))
