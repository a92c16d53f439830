"""One entry of a `layers` list, in any of its forms, read once however often it is expanded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.errors import Place, SpecError, nearest, quoted
from convcalc.layers import folded
from convcalc.sources import document
from convcalc.sources.document import place_of
from convcalc.sources.expression import expression_of
from convcalc.sources.oneline import Line, lines_of, short_lines
from convcalc.sources.settings import entries

BODIES = ("type", "layers", "residual", "branches")
OPTIONS = ("name", "from", "repeat", "for", "if", "expect", "ignore", "shares", "shortcut", "merge")
_RESERVED = frozenset((*BODIES, *OPTIONS))


class Entry(NamedTuple):
    lines: Sequence[Line]  # none for a group, a residual or branches
    arguments: Mapping[Any, Any]  # from the mapping, for each of the lines
    options: Mapping[str, Any]  # by the names in BODIES and OPTIONS
    place: Place | None


def read_entry(value: Any, place: Place | None) -> Entry:
    if isinstance(value, str):
        return Entry(lines_of(value), {}, {}, place)
    if isinstance(value, list | tuple):
        return Entry((), {}, {"layers": value}, place)
    if not isinstance(value, Mapping) or not value:
        raise SpecError(f"a layer must be text or a mapping, not {quoted(value)}")
    options, arguments = _separated(value)
    bodies = [body for body in BODIES if body in options]
    if len(bodies) > 1:
        fix = "a recurrent layer's depth is num_layers" if bodies == ["type", "layers"] else None
        raise SpecError(f"an entry cannot have both {bodies[0]} and {bodies[1]}", fix=fix)
    for option, needs in (("shortcut", {"residual"}), ("merge", {"residual", "branches"})):
        if option in options and not needs.intersection(bodies):
            raise SpecError(f"{option} belongs beside {' or '.join(sorted(needs))}")
    if bodies == ["type"]:
        return Entry(lines_of(document.text(options["type"], "type")), arguments, options, place)
    if bodies:
        document.keyed(arguments, _RESERVED, "key")
        return Entry((), {}, options, place)
    return _keyed_by_type(options, arguments, place)


def _separated(fields: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    reserved = {key: value for key, value in fields.items() if folded(str(key)) in _RESERVED}
    rest = {key: value for key, value in fields.items() if key not in reserved}
    return document.keyed(reserved, _RESERVED, "key"), rest


def _keyed_by_type(options: dict[str, Any], fields: dict[Any, Any], place: Place | None) -> Entry:
    """`conv1d: {...}`, `conv: 64,k3`, or `conv1d:` with its arguments beside it."""
    if not fields:
        raise SpecError("this entry has no type", fix="add `type:`, or `layers:` for a group")
    (key, value), *beside = fields.items()
    guess = nearest(str(key), _RESERVED) or ""
    if guess.startswith("did") and (beside or isinstance(value, list)):
        raise SpecError(f"unknown key {quoted(key)}", place_of(key), guess)
    lines, arguments = lines_of(str(key)), dict(beside)
    if isinstance(value, Mapping):
        inner_options, inner = _separated(value)
        twice = [*(inner_options.keys() & {*options, *BODIES}), *(inner.keys() & arguments.keys())]
        if twice:
            raise SpecError(f"{twice[0]} is given twice, or does not belong inside {key}")
        return Entry(lines, inner | arguments, inner_options | options, place)
    if beside and not document.is_empty(value):
        raise SpecError("this entry has no type", fix="add `type:`, as in type: Conv2d")
    if isinstance(value, list | tuple):
        lines = [Line(str(key), [expression_of(item, 1) for item in value])]
    elif not document.is_empty(value):
        lines = short_lines(str(key), document.text(str(value), "a layer's settings"))
    return Entry(lines, arguments, options, place)


def references_of(value: Any) -> list[Any]:
    references = entries(value) or document.listed(value)
    if not references:
        raise SpecError("`from` names no layer", place_of(value))
    return list(references)
