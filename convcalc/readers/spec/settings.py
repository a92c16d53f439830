"""Shapes, layouts, rates, flags and literals, in the many ways that people write them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, Place, SpecError, quoted
from convcalc.readers.spec.document import Fields, Items, Text, listed, place_of
from convcalc.readers.spec.expression import Scope, refuse_thousands, refuse_too_long, value_of
from convcalc.shapes import Dim, N, Shape

_FREE_BATCH = ("n", "b", "none", "null", "-1", "batch", "batch_size", "~")
_PLAIN_SIZE = r"(?:-?\d+N?|[NnBb_]|None|\.\.\.)"
_CROSSED = re.compile(rf"{_PLAIN_SIZE}(?:(?:\s*[xX]\s*|\s+){_PLAIN_SIZE})+")
DTYPE_MARK = re.compile(r"([^:]*):\s*([\w.]*)\s*")  # as in N,128:long


@contextmanager
def at(place: Place | None, what: str = "") -> Iterator[None]:
    """Give an error from inside that has no place of its own this one."""
    try:
        yield
    except SpecError as error:
        raise error.at(place, what) from None


def split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    pieces, start, depth = [], 0, 0
    for match in re.finditer(rf"""'[^']*'|"[^"]*"|[()\[\]]|({separator.pattern})""", text):
        depth += (match[0] in ("(", "[")) - (match[0] in (")", "]"))
        if match[1] is not None and depth == 0:
            pieces.append(text[start : match.start()])
            start = match.end()
    return [*pieces, text[start:]]


def entries(value: Any) -> list[Any] | None:
    """The entries of a list, however it is written; None for a single value."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else None
    text = value.strip()
    refuse_too_long(text)
    refuse_thousands(text)
    bracketed = re.fullmatch(r"(?:torch\.Size)?\(\[(.*)\]\)|\[(.*)\]|\(([^()]*)\)", text, re.DOTALL)
    if bracketed:
        text = "".join(filter(None, bracketed.groups())).strip()
    if _CROSSED.fullmatch(text):
        return re.findall(_PLAIN_SIZE, text)
    pieces = [piece.strip() for piece in split_outside_brackets(text, re.compile("[,×]"))]
    if len(pieces) == 1 and not bracketed:
        return None
    return pieces[:-1] if pieces[-1] == "" else pieces


def items_of(value: Any) -> Sequence[Any]:
    """As `entries`, but a single value is a list of one."""
    return entries(value) or listed(value)


def is_free_batch(entry: Any, scope: Scope) -> bool:
    if isinstance(entry, str):
        return entry not in scope and entry.lower() in _FREE_BATCH
    return entry is None or (type(entry) is int and entry == -1)


def is_tensor(value: Any) -> bool:
    """Whether it is a torch tensor or a numpy array. A numpy scalar is not: it has no length."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and hasattr(value, "__len__")


def shape_of(value: Any, scope: Scope, what: str = "input") -> Shape:
    with at(place_of(value), what):
        return sizes_of(value, scope)


def sizes_of(value: Any, scope: Scope) -> Shape:
    sizes = list(value.shape) if is_tensor(value) else entries(value)
    if sizes is None:
        single = value if is_free_batch(value, scope) else value_of(value, scope)
        sizes = list(single) if isinstance(single, tuple) else [single]
    if len(sizes) > limits.RANK:
        raise LimitError(f"past the limit of {limits.RANK} axes")
    shape = tuple(_size(entry, scope) for entry in sizes)
    if shape.count(N) > 1:
        raise SpecError("only the batch size can be left free", fix="give the others numbers")
    return shape


def _size(entry: Any, scope: Scope) -> Dim:
    size = N if is_free_batch(entry, scope) else value_of(entry, scope)
    if size == N:
        return N
    if type(size) is not int or size < 1:
        raise SpecError(
            f"a size must be a whole number from 1, not {quoted(entry)}",
            fix="write a shape such as N,3,224,224 or 1x3x224x224",
        )
    return size


def layout_of(value: Any) -> str:
    letters = "".join(map(str, entries(value) or [value])).upper().replace(" ", "")
    if "N" not in letters:
        letters = letters.replace("B", "N")
    once = letters.replace("C", "")
    if not re.fullmatch("[A-Z]+", letters) or len(set(once)) < len(once):
        raise SpecError(
            f"layout {quoted(value)} must be one letter for each axis, and only C may repeat",
            place_of(value),
            "write it as NCHW, NLC or NCFT",
        )
    return letters


def rate_of(value: Any, scope: Scope) -> float:
    with at(place_of(value), "rate"):
        spelled = re.fullmatch(r"(\d[\d._]*)\s*(k?)(?:hz)?", str(value).strip().lower())
        rate = value_of(spelled[1] if spelled else value, scope)
        if type(rate) not in (int, float) or not 1e-18 < rate < float("inf"):
            raise SpecError(f"must be positions per second, such as 16000, not {quoted(value)}")
        return float(rate * (1000 if spelled and spelled[2] else 1))


def literal(text: str) -> Any:
    """A Python literal, or else the text itself. Nothing is evaluated."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return str(text)


def forward_of(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Text from a file or the command line is read as a literal; a value from Python is kept."""

    def read(value: Any) -> Any:
        if isinstance(value, Fields):
            return forward_of(value)
        if isinstance(value, Items):
            return [read(item) for item in value]
        return literal(value) if isinstance(value, Text) else value

    return {str(key): read(value) for key, value in given.items()}


def flag_of(value: Any, scope: Scope, what: str) -> bool:
    with at(place_of(value), what):
        flag = value_of(value, scope)
        if not isinstance(flag, int):
            raise SpecError(f"must be true or false, not {quoted(value)}")
        return bool(flag)
