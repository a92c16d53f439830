"""Matching the values in a parsed layer to the parameters of its type."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from convcalc.errors import SpecError, quoted, unknown
from convcalc.layers import BY_NAME, folded
from convcalc.layers.declare import INFERRED, REQUIRED, LayerType, Param
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.expression import Expression, Scope, evaluate, expression_of, parse
from convcalc.readers.spec.oneline import LayerText, belongs_to_an_entry
from convcalc.readers.spec.settings import at

_OF_AN_ENTRY = ("name", "from", "expect", "repeat")
_ABBREVIATED = re.compile(r"([A-Za-z]{1,2})([-\d?(].*)")


def matched_arguments(
    layer: LayerType, line: LayerText, more: Mapping[Any, Any], variables: Collection[str]
) -> dict[str, Expression]:
    """The line's arguments and those of its mapping, by parameter name."""
    arguments: dict[str, Expression] = {}

    def give(param: Param, value: Expression) -> None:
        if param.name in arguments:
            raise SpecError(f"{layer.name} is given {param.name} twice", fix="remove one")
        arguments[param.name] = value

    positional, order = list(line.positional), [p for p in layer.params if not p.keyword_only]
    for key, value in line.keywords:
        give(_param(layer, key), value)
    if line.pieces is not None:
        by_name = {param.name: param for param in order}
        inferable = [param for param in order if param.default is not INFERRED]
        order = [by_name[name] for name in layer.bare] or inferable
        for piece in line.pieces:
            param, value = _short_piece(layer, piece, variables)
            if param:
                give(param, value)
            else:
                positional.append(value)
    for param, value in _in_order(layer, order, positional):
        give(param, value)
    for key, raw in more.items():
        with at(place_of(key)):
            param, value = _param(layer, str(key)), expression_of(raw)
            give(param, ast.Tuple(value.elts) if isinstance(value, ast.List) else value)
    for param in layer.params:
        value_given = arguments.get(param.name)
        if (
            param.default is INFERRED
            and isinstance(value_given, ast.Name)
            and value_given.id == "_"
        ):
            del arguments[param.name]
        elif param.default is REQUIRED and value_given is None:
            if param.short_default is None or line.pieces is None:
                raise SpecError(f"{layer.name} needs {param.name}", fix=_how_to_give(param, line))
            arguments[param.name] = ast.Constant(param.short_default)
    return arguments


def values_of(
    layer: LayerType, arguments: Mapping[str, Expression], scope: Scope
) -> dict[str, Any]:
    """The arguments worked out, in the order of the layer's parameters."""
    values = {}
    for param in layer.params:
        if param.name in arguments:
            value = evaluate(arguments[param.name], scope, param.kind.words)
            single = param.variadic and not isinstance(value, list | tuple)
            values[param.name] = (value,) if single else value
    return values


def _how_to_give(param: Param, line: LayerText) -> str:
    if line.pieces is not None and param.letter:
        return f"add it, as in {param.letter}3 or {param.name}=3"
    return f"add {param.name}=..., {param.kind.label}"


def _in_order(
    layer: LayerType, order: Sequence[Param], values: list[Expression]
) -> list[tuple[Param, Expression]]:
    if order and order[0].variadic and values:
        whole = len(values) == 1 and not isinstance(values[0], ast.Constant | ast.UnaryOp)
        if not whole and not isinstance(values[0], ast.Tuple | ast.List):
            values = [ast.Tuple(values)]
    if len(values) > len(order):
        names = ", ".join(param.name for param in order)
        raise SpecError(
            f"{layer.name} is given too many values without names: {len(values)}",
            fix=f"it takes {names}; name any other" if names else "it takes none",
        )
    return list(zip(order, values, strict=False))


def _find(layer: LayerType, key: str) -> Param | None:
    for param in layer.params:
        if key and key in (param.name, param.letter):
            return param
    for param in layer.params:
        if folded(key) in map(folded, filter(None, (param.name, param.letter, *param.aliases))):
            return param
    return None


def _param(layer: LayerType, key: str) -> Param:
    if param := _find(layer, key):
        return param
    if folded(key) in _OF_AN_ENTRY:
        raise belongs_to_an_entry(folded(key), layer.name)
    if not layer.params:
        raise SpecError(f"{layer.name} takes no arguments, so not {quoted(key)}")
    names = [*(param.name for param in layer.params), *_OF_AN_ENTRY]
    raise unknown(f"argument of {layer.name}:", key, names)


def _is_flag(param: Param) -> bool:
    return param.kind.accepts(True) and param.kind.accepts(False) and not param.kind.accepts(0.5)


def _short_piece(
    layer: LayerType, piece: str, variables: Collection[str]
) -> tuple[Param | None, Expression]:
    if named := re.fullmatch(r"([\w-]+)\s*=(?!=)(.*)", piece):
        return _param(layer, named[1]), parse(named[2])
    abbreviated = _ABBREVIATED.fullmatch(piece)
    if abbreviated and (param := _find(layer, abbreviated[1])):
        if piece in variables:
            raise SpecError(
                f"{piece} is both a variable and short for {param.name}={abbreviated[2]}",
                fix="write key=value, or rename the variable",
            )
        return param, parse(abbreviated[2])
    if not re.fullmatch(r"[A-Za-z][\w-]+", piece) or "-" in piece[:2]:
        return None, parse(piece)
    for param in layer.params:
        if piece.lower() in param.kind.words:
            return param, ast.Constant(piece.lower())
    flags = [param for param in layer.params if _is_flag(param)]
    if (param := _find(layer, piece)) in flags:
        # A variable named after the flag sets it.
        return param, parse(piece) if piece in variables else ast.Constant(True)
    if piece.lower() in ("none", "inf") or piece.partition("-")[0] in variables:
        return None, parse(piece)
    if folded(piece) in BY_NAME:
        raise SpecError(f"{piece} is a layer of its own", fix="put a space before it, not a comma")
    words = [word for param in layer.params for word in param.kind.words]
    options = [*words, *(param.name for param in flags), *variables]
    letters = [
        f"{param.letter}{abbreviated[2]}" for param in layer.params if param.letter and abbreviated
    ]
    raise unknown(f"setting of {layer.name}:", piece, letters or options)
