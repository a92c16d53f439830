"""The entries of a `layers` list in all their forms, and the definitions under `blocks`."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.errors import Place, SpecError, nearest, quoted
from convcalc.graph import Silence
from convcalc.layers import BY_NAME, folded
from convcalc.layers.declare import REQUIRED, Args, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Kind
from convcalc.readers.spec import document
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.expression import Scope, evaluate, expression_of, value_of
from convcalc.readers.spec.oneline import LayerText, lines_of, short_lines
from convcalc.readers.spec.settings import at, items_of

BODIES = ("type", "layers", "residual", "branches")
OPTIONS = ("name", "from", "repeat", "for", "if", "expect", "ignore", "shares", "shortcut", "merge")
_RESERVED = frozenset((*BODIES, *OPTIONS))


class Entry:
    """One item of a `layers` list, read once however often it is expanded."""

    def __init__(
        self, lines: Sequence[LayerText], arguments: Mapping[Any, Any], options: Mapping[str, Any]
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


def read_entry(value: Any, known: dict[str, list[LayerText]]) -> Entry:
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
    options: dict[str, Any], fields: dict[Any, Any], known: dict[str, list[LayerText]]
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
        lines = [LayerText(str(key), [expression_of(item, 1) for item in value])]
    elif not document.is_empty(value):
        lines = short_lines(str(key), document.text(str(value), "a layer's settings"))
    return Entry(lines, arguments, options)


def _references(value: Any) -> Sequence[Any]:
    references = items_of(value)
    if not references:
        raise SpecError("`from` names no layer", place_of(value))
    return references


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
        for code in items_of(value)
    ]


class Definition(NamedTuple):
    """A named block of a spec, which is called like a layer type."""

    signature: LayerType  # its parameters' defaults are expressions
    inputs: Sequence[str]  # what its layers call the tensors in its `from`
    layers: Any


def _never_fitted(call: Call, args: Args) -> Fit:
    raise AssertionError("a block is expanded into layers before the shape pass")


def identifier(value: Any, what: str) -> str:
    name = document.text(value, what)
    if not name.isidentifier() or name == "N":
        fix = "use letters, digits and _; N is the free batch size"
        raise SpecError(f"{quoted(value)} cannot be the name of {what}", place_of(value), fix)
    return name


def definitions_of(blocks: Any) -> dict[str, Definition]:
    """By folded name."""
    definitions: dict[str, Definition] = {}
    for key, body in document.mapping(blocks, "blocks").items():
        with at(place_of(key)):
            name = identifier(key, "a block")
            if folded(name) in definitions:
                raise SpecError(f"the block {name} is defined twice")
            if not isinstance(body, Mapping):
                body = {"layers": body}
            fields = document.keyed(body, ("args", "inputs", "layers"), "key of a block")
            if "layers" not in fields:
                raise SpecError(f"the block {name} has no layers")
            inputs = [identifier(one, "an input") for one in items_of(fields.get("inputs"))]
            counts = (len(inputs) or 1,) * 2
            signature = LayerType(
                name, "", _params(fields.get("args")), _never_fitted, inputs=counts
            )
            definitions[folded(name)] = Definition(signature, inputs, fields["layers"])
    return definitions


def _params(args: Any) -> tuple[Param, ...]:
    """From `[width, stride=1]` or `{width: , stride: 1}`."""
    pairs: list[tuple[Any, Any]] = []
    for item in [args] if isinstance(args, Mapping) else items_of(args):
        if isinstance(item, Mapping):
            pairs += item.items()
        else:
            name, _, default = document.text(item, "an argument").partition("=")
            pairs.append((name.strip(), default))
    params = {
        identifier(name, "an argument"): REQUIRED
        if default in ("", None)
        else expression_of(default)
        for name, default in pairs
    }
    if len(params) < len(pairs):
        raise SpecError("an argument is listed twice", place_of(args))
    anything = Kind("any value", lambda value: True)
    return tuple(Param(name, anything, default) for name, default in params.items())
