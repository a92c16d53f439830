"""One entry of a `layers` list, in any of its forms, read once however often it is expanded."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from convcalc import limits
from convcalc.errors import Place, SpecError, nearest, quoted
from convcalc.graph import Silence
from convcalc.layers import BY_NAME, folded
from convcalc.readers.spec import document
from convcalc.readers.spec.blocks import identifier
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.expression import Scope, evaluate, expression_of, value_of
from convcalc.readers.spec.oneline import Line, lines_of, short_lines
from convcalc.readers.spec.settings import at, entries

BODIES = ("type", "layers", "residual", "branches")
OPTIONS = ("name", "from", "repeat", "for", "if", "expect", "ignore", "shares", "shortcut", "merge")
_RESERVED = frozenset((*BODIES, *OPTIONS))


class Entry:
    def __init__(
        self, lines: Sequence[Line], arguments: Mapping[Any, Any], options: Mapping[str, Any]
    ) -> None:
        self.lines = lines  # none for a group, a residual or branches
        self.arguments = arguments  # from the mapping, for each of the lines
        self.options = options  # by the names in BODIES and OPTIONS
        self.name = name_of(options["name"]) if "name" in options else None
        self.references = _references(options["from"]) if "from" in options else None
        self._condition = expression_of(options["if"]) if "if" in options else None

    def applies(self, scope: Scope) -> bool:
        truth = self._condition is None or evaluate(self._condition, scope)
        if not (isinstance(truth, int) or isinstance(self._condition, ast.BoolOp)):
            raise SpecError(f"`if` must be true or false, not {quoted(truth)}")
        return bool(truth)


def read_entry(value: Any, known: dict[str, list[Line]]) -> Entry:
    if isinstance(value, str):
        return Entry(lines_of(value, known), {}, {})
    if isinstance(value, list | tuple):
        return Entry((), {}, {"layers": value})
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
        return Entry(lines_of(document.text(options["type"], "type"), known), arguments, options)
    if bodies:
        if "shares" in options:
            raise SpecError("`shares` goes on a layer, not on a block")
        document.keyed(arguments, _RESERVED, "key")
        return Entry((), {}, options)
    return _keyed_by_type(options, arguments, known)


def _separated(fields: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    if _RESERVED.issuperset(fields):
        return dict(fields), {}
    reserved = {key: value for key, value in fields.items() if folded(str(key)) in _RESERVED}
    rest = {key: value for key, value in fields.items() if key not in reserved}
    return document.keyed(reserved, _RESERVED, "key"), rest


def _keyed_by_type(
    options: dict[str, Any], fields: dict[Any, Any], known: dict[str, list[Line]]
) -> Entry:
    """`conv1d: {...}`, `conv: 64,k3`, or `conv1d:` with its arguments beside it."""
    if not fields:
        raise SpecError("this entry has no type", fix="add `type:`, or `layers:` for a group")
    (key, value), *beside = fields.items()
    could_be_an_option = (beside or isinstance(value, list)) and folded(str(key)) not in BY_NAME
    if could_be_an_option and (guess := nearest(str(key), _RESERVED) or "").startswith("did"):
        raise SpecError(f"unknown key {quoted(key)}", place_of(key), guess)
    lines, arguments = lines_of(str(key), known), dict(beside)
    if isinstance(value, Mapping):
        inner_options, inner = _separated(value)
        twice = [*(inner_options.keys() & {*options, *BODIES}), *(inner.keys() & arguments.keys())]
        if twice:
            raise SpecError(f"{twice[0]} is given twice, or does not belong inside {key}")
        return Entry(lines, inner | arguments, inner_options | options)
    if beside and not document.is_empty(value):
        raise SpecError("this entry has no type", fix="add `type:`, as in type: Conv2d")
    if isinstance(value, list | tuple):
        lines = [Line(str(key), [expression_of(item, 1) for item in value])]
    elif not document.is_empty(value):
        lines = short_lines(str(key), document.text(str(value), "a layer's settings"))
    return Entry(lines, arguments, options)


def _references(value: Any) -> list[Any]:
    references = entries(value) or document.listed(value)
    if not references:
        raise SpecError("`from` names no layer", place_of(value))
    return list(references)


def name_of(value: Any) -> str:
    name = document.text(value, "a name").strip()
    if len(name) > limits.NAME_LENGTH or not name:
        raise SpecError(f"a name must have 1 to {limits.NAME_LENGTH} characters", place_of(value))
    return name


def repetitions(options: Mapping[str, Any], scope: Scope) -> tuple[int, dict[str, Any]]:
    """How often an entry repeats, and each loop variable's values."""
    if "repeat" in options and "for" in options:
        raise SpecError("an entry takes repeat or for, not both", fix="nest one inside `layers`")
    loop = options.get("for", options.get("repeat"))
    with at(place_of(loop)):
        if not isinstance(loop, Mapping) or not loop:
            count = value_of(loop, scope) if "repeat" in options else None
            if type(count) is not int or count < 0:
                fix = "write `repeat: 3`, or `for: {d: [1, 2, 4]}`"
                raise SpecError(f"cannot repeat over {quoted(loop)}", fix=fix)
            return count, {}
        lists = {identifier(key, "a variable"): value_of(some, scope) for key, some in loop.items()}
        lengths = {len(some) if isinstance(some, tuple) else None for some in lists.values()}
        if len(lengths) > 1 or (count := lengths.pop()) is None:
            raise SpecError("each variable of `for` needs a list, and all of one length")
        return count, lists


def silences_of(value: Any, layer: str | None, place: Place | None) -> list[Silence]:
    return [
        Silence(document.text(code, "ignore", place), layer, place_of(code, place))
        for code in entries(value) or document.listed(value)
    ]
