"""Putting counts, lists and users' names into sentences."""

from __future__ import annotations

from collections.abc import Iterable


def visible(text: str) -> str:
    """With control characters spelt out, so that a name cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_words(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last
