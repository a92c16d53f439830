"""The named blocks of a spec, which are called like layer types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.errors import SpecError, quoted
from convcalc.layers import folded
from convcalc.layers.declare import REQUIRED, Args, Call, Fit, LayerType, Param
from convcalc.layers.kinds import Kind
from convcalc.readers.spec import document
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.expression import expression_of
from convcalc.readers.spec.settings import at, entries

_ANYTHING = Kind("any value", lambda value: True)


class Definition(NamedTuple):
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
            inputs = [identifier(one, "an input") for one in _names(fields.get("inputs"))]
            counts = (len(inputs) or 1,) * 2
            signature = LayerType(
                name, "", _params(fields.get("args")), _never_fitted, inputs=counts
            )
            definitions[folded(name)] = Definition(signature, inputs, fields["layers"])
    return definitions


def _names(value: Any) -> Sequence[Any]:
    return entries(value) or document.listed(value)


def _params(args: Any) -> tuple[Param, ...]:
    """From `[width, stride=1]` or `{width: , stride: 1}`."""
    pairs: list[tuple[Any, Any]] = []
    for item in [args] if isinstance(args, Mapping) else _names(args):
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
    return tuple(Param(name, _ANYTHING, default) for name, default in params.items())
