"""Python syntax for the writers: safe names, and values and layers as `ast` nodes."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Iterable, Mapping
from math import isfinite
from typing import Any

from convcalc.errors import SpecError
from convcalc.graph import Node
from convcalc.graph.builder import numbered
from convcalc.layers.declare import INFERRED, REQUIRED, LayerType, Param, cannot_rebuild

# What an nn.Module has already: a submodule of such a name would be refused, or would break it.
MODULE_ATTRIBUTES = frozenset(
    """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad
    """.split()  # noqa: SIM905
)
# What the written code needs for itself, and the letters that linters take for digits.
CODE_NAMES = frozenset(("self", "super", "float", "torch", "nn", "F", "l", "I", "O"))
_LONGEST = 32


def snake_case(name: str, otherwise: str = "layer") -> str:
    """Only ASCII: Python takes some different Unicode names for the same one."""
    text = re.sub(r"[^A-Za-z0-9]+", "_", name)[-_LONGEST:].strip("_")
    return text if text[:1].isalpha() else f"{otherwise}_{text}".rstrip("_")


def camel_case(name: str, otherwise: str) -> str:
    text = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))
    return (text if text[:1].isalpha() else otherwise + text)[:_LONGEST]


class Namespace:
    """Hands out each name once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            count = self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}{'_' * wanted[-1].isdigit()}{count}"
        self._taken.add(name)
        return name


def automatic_number(name: str, stem: str) -> int | None:
    """2 for conv2, the name that a spec gives its second unnamed conv."""
    digits = name.removeprefix(stem).lstrip("_")
    if stem and digits.isdecimal() and len(digits) < 10 and numbered(stem, int(digits)) == name:
        return int(digits)
    return None


def expression(value: Any) -> ast.expr:
    """A value as it is written in Python. Syntax nodes may stand anywhere in it."""
    match value:
        case ast.expr():
            return value
        case list():
            return ast.List(list(map(expression, value)))
        case tuple():
            return ast.Tuple(list(map(expression, value)))
        case dict():
            return ast.Dict(list(map(expression, value)), list(map(expression, value.values())))
        case slice(start=start, stop=stop, step=step):
            return ast.Slice(*(None if x is None else expression(x) for x in (start, stop, step)))
        case str() if '"' not in value:
            # A Constant would be printed in single quotes, which formatters replace.
            return ast.Name(f'"{ascii(value)[1:-1]}"')
        case float() if not isfinite(value):
            return call("float", str(value))
        case int() | float() if value < 0:
            return ast.UnaryOp(ast.USub(), ast.Constant(-value))
    return ast.Constant(value)


def call(function: str | ast.expr, /, *values: Any, **named: Any) -> ast.Call:
    return ast.Call(
        ast.Name(function) if isinstance(function, str) else function,
        list(map(expression, values)),
        [ast.keyword(name, expression(value)) for name, value in named.items()],
    )


def need_expressible(node: Node, target: str) -> None:
    if node.layer.torch_form is cannot_rebuild:
        problem = f"{node.name}: {target} cannot express {node.layer.name}"
        fix = "give the model itself to other commands, with --model"
        raise SpecError(problem, node.place, fix)


def arguments_of(layer: LayerType, given: Mapping[str, Any]) -> dict[str, Any]:
    """All of a layer's arguments in their order, defaults included, with 3 for (3, 3)."""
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


def layer_call(layer: LayerType, arguments: Mapping[str, Any]) -> ast.Call:
    """The call as people write it: the first two sizes bare, the rest by name, and no defaults."""
    bare: list[Any] = []
    named = {}
    for index, param in enumerate(layer.params):
        value = arguments.get(param.name, param.default)
        if value == param.default:
            continue
        if index == 0 and param.variadic and isinstance(value, tuple | list) and value:
            bare = list(value)
        elif len(bare) == index < 2 and param.default in (REQUIRED, INFERRED):
            bare.append(value)
        else:
            named[param.name] = value
    return call(layer.name, *bare, **named)
