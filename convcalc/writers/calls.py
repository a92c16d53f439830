"""A layer and its arguments as a call, in the spelling that specs and Python share."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from typing import Any

from convcalc.errors import SpecError
from convcalc.graph import Node
from convcalc.layers.declare import INFERRED, REQUIRED, LayerType, Param, cannot_rebuild


class Code(str):
    """Source text that stands where a value would."""


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return f'"{repr(value)[1:-1]}"' if '"' not in value else repr(value)
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not isfinite(value):
        return f'float("{value}")'
    return repr(value)


def need_expressible(node: Node, target: str) -> None:
    if node.layer.torch_form is cannot_rebuild:
        raise SpecError(
            f"{node.name}: {target} cannot express {node.layer.name}",
            node.place,
            "give the model itself to other commands, with --model",
        )


def arguments_of(layer: LayerType, given: Mapping[str, Any]) -> dict[str, Any]:
    """In the layer's own order, with its defaults, and 3 for (3, 3)."""
    values = {param: given.get(param.name, param.default) for param in layer.params}
    return {
        param.name: _shortest(param, value, layer.rank)
        for param, value in values.items()
        if value is not INFERRED
    }


def _shortest(param: Param, value: Any, rank: int) -> Any:
    if param.kind.per_axis and isinstance(value, tuple | list) and value:
        whole = len(value) == rank or (len(value) == 1 and param.kind.broadcasts)
        if whole and all(type(entry) is int and entry == value[0] for entry in value):
            return value[0]
    return value


def is_default(param: Param, value: Any) -> bool:
    return bool(value == param.default)


def argument_text(layer: LayerType, arguments: Mapping[str, Any]) -> str:
    """As people write them: the first two sizes bare, the rest by name, and no defaults."""
    pieces: list[str] = []
    bare = 2
    for index, param in enumerate(layer.params):
        value = arguments.get(param.name, param.default)
        if is_default(param, value):
            bare = 0
        elif index == 0 and param.variadic and value:
            pieces, bare = list(map(literal, value)), 0
        elif index < bare and (param.default is REQUIRED or param.default is INFERRED):
            pieces.append(literal(value))
        else:
            pieces.append(f"{param.name}={literal(value)}")
            bare = 0
    return ", ".join(pieces)
