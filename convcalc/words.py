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


def bytes_text(count: int) -> str:
    """To three digits, in the largest binary unit that leaves at least one."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    size = count / 1024**power
    places = 0 if not power or size >= 100 else 1 if size >= 10 else 2
    return f"{size:,.{places}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def in_words(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last
