"""The JSON Schema of specs, from the declarations of the layers and of the report's keys.

Any value may be an expression, so it checks keys and types and leaves the values to
`convcalc check`. `properties` hold the usual spellings, for completion; patterns take every
spelling that the parser does.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

from convcalc.keys import EXPECTABLE
from convcalc.layers import FAMILIES, folded
from convcalc.layers.declare import INFERRED, REQUIRED, LayerType, Param
from convcalc.readers.spec.entries import BODIES, OPTIONS
from convcalc.readers.spec.inputs import INPUT_KEYS
from convcalc.readers.spec.reading import CASE_KEYS, SPEC_KEYS, VERSION

Schema = dict[str, Any]

_DESCRIPTIONS = {
    "version": "The version of the spec format: 1.",
    "$schema": "Where an editor finds this schema.",
    "name": "A name, for tables, `from` and expectations.",
    "description": "Free text for people.",
    "frozen": "The layers' sizes were recorded from a model, and hold for this input alone.",
    "input": "The input shape, such as [N, 3, 224, 224].",
    "size": "The input's position axes alone, such as 224x224.",
    "layout": "A letter for each input axis: N batch, C channels, T time, others positions.",
    "rate": "Time steps per second, which adds milliseconds.",
    "train": "Take the layers in train mode.",
    "vars": "Variables for the layers' arguments; --set overrides them.",
    "blocks": "Named runs of layers with arguments, used like layer types.",
    "layers": "Layers, in order.",
    "expect": "Conditions on keys of the report.",
    "ignore": "Warning codes to silence.",
    "cases": "Other inputs or variables, each with its own expectations.",
    "rejected": "True, or the layer, where torch must reject the network.",
    "args": "The block's arguments, such as [width, stride=1].",
    "inputs": "Several inputs: a spec maps each name to a shape, and a block lists the names.",
    "shape": "The input's shape, such as [N, 3, 224, 224].",
    "dtype": "Of the network's floats, such as bfloat16; or of one input, such as long or bool.",
    "outputs": "The layers that the network returns, by name or in a list. Default: the last.",
    "forward": "In a contract, the arguments of the model's forward that are no tensors.",
    "wrt": "The input that field figures are with respect to. Default: the first.",
    "type": "A layer type, a block, or one-line layers.",
    "from": "What it reads: names, input, or -1 for the layer before.",
    "repeat": "How many times to repeat it.",
    "for": "Repeat it once for each value, as in {d: [1, 2, 4]}.",
    "if": "Leave it out unless this is true.",
    "shares": "An earlier layer whose weights it uses.",
    "residual": "Layers whose output is added to their input.",
    "shortcut": "Layers on a residual's other path.",
    "branches": "Lists of layers that read one input, and are concatenated.",
    "merge": "The layer that joins a residual or branches, such as mul.",
}


_LAYERS = [layer for family in FAMILIES.values() for layer in family]
# These are written as calls, and stand for the layers inside them.
_CONTAINERS = ("Sequential", "TransformerEncoder", "TransformerDecoder")
_RESERVED = (*BODIES, *OPTIONS)


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any_spelling(names: Iterable[str]) -> str:
    """A pattern for the names in any case, with any _ and -. A schema's patterns have no flags."""
    spelt = (
        "[-_]*".join(f"[{c}{c.upper()}]" if c.isalpha() else re.escape(c) for c in name)
        for name in dict.fromkeys(map(folded, names))
    )
    return f"[-_]*(?:{'|'.join(spelt)})[-_]*"


def _exactly(*names: str) -> str:
    return f"^{_any_spelling(names)}$"


def _starting_with(*types: str) -> str:
    """A pattern for one-line layers, of which the first has one of the types."""
    return rf"^\s*(?:torch\.)?(?:nn\.)?{_any_spelling(types)}(?![\w.]|-(?!>))"


def _names(*layers: LayerType) -> list[str]:
    return [name for layer in layers for name in (layer.name, *layer.aliases)]


def _has(key: Schema) -> Schema:
    """A mapping with at least one such key."""
    return {"type": "object", "not": {"propertyNames": {"not": key}}}


def _has_key(*names: str) -> Schema:
    return _has({"pattern": _exactly(*names)})


def _or_empty(schema: Schema) -> Schema:
    return {"anyOf": [schema, _ref("empty")]}


def _one_or_many(schema: Schema) -> Schema:
    return _or_empty({"if": {"type": "array"}, "then": {"items": schema}, "else": schema})


def _described(name: str) -> Schema:
    return {"description": _DESCRIPTIONS.get(name) or EXPECTABLE[name].summary}


def _object(names: Iterable[str], values: Mapping[str, Schema], *also: str) -> Schema:
    """A mapping with no keys but the names, and those that match the patterns in `also`."""
    return {
        "type": "object",
        "properties": {name: _described(name) for name in names},
        "patternProperties": {_exactly(name): values.get(name, {}) for name in names}
        | {pattern: {} for pattern in also},
        "additionalProperties": False,
    }


def _argument(param: Param) -> Schema:
    known = param.default is not REQUIRED and param.default is not INFERRED
    schema: Schema = {
        "description": param.kind.label,
        **({"default": param.default} if known else {}),
    }
    return schema | ({"examples": list(param.kind.words)} if param.kind.words else {})


def _layer_definitions(layer: LayerType) -> Schema:
    """The type's name, the keys that may stand beside it, and a mapping of those keys."""
    named = {
        name: _argument(param)
        for param in layer.params
        for name in filter(None, (param.name, param.letter, *param.aliases))
    }
    own = [{"pattern": _exactly(*named)}] if named else []
    return {
        f"{layer.name}.name": {"type": "string", "pattern": _starting_with(*_names(layer))},
        f"{layer.name}.key": {"anyOf": [_ref("reserved"), *own]},
        layer.name: {
            "description": layer.summary,
            "properties": named,
            "propertyNames": _ref(f"{layer.name}.key"),
        },
    }


def _typed() -> Schema:
    """`{type: Conv2d, ...}` takes the arguments of its type."""
    return {
        "allOf": [
            {
                "if": {"patternProperties": {_exactly("type"): _ref(f"{layer.name}.name")}},
                "then": _ref(layer.name),
            }
            for layer in _LAYERS
        ]
    }


def _keyed() -> Schema:
    """`conv2d: {...}`, or `conv2d:` with its arguments beside it."""
    forms = []
    for layer in _LAYERS:
        name, key = _ref(f"{layer.name}.name"), _ref(f"{layer.name}.key")
        forms.append(
            _has({"allOf": [name, {"not": _ref("reserved")}]})
            | {
                "propertyNames": {"anyOf": [name, key]},
                "patternProperties": {_exactly(*_names(layer)): _ref(layer.name)},
            }
        )
    return {"anyOf": [*forms, _has({"pattern": _starting_with(*_CONTAINERS)})]}


def _entry(own: str, with_blocks: bool) -> Schema:
    """A schema cannot look up a spec's blocks, so beside blocks any unknown name may be one."""
    line = {"type": "string"} if with_blocks else _ref("line")
    unknown_key = {"not": {"anyOf": [_ref("reserved"), _ref("line")]}}
    entries = _one_or_many(_ref(own))
    values = {
        **dict.fromkeys(("layers", "residual", "shortcut"), entries),
        **dict.fromkeys(("type", "merge"), line),
        "branches": _one_or_many(entries),
        "expect": _ref("layer_expect"),
    }
    mapping = _object(_RESERVED, values)
    mapping["additionalProperties"] = True  # a type's arguments, which are checked below
    mapping["properties"]["type"]["examples"] = [layer.name for layer in _LAYERS]
    mapping["properties"] |= {
        name: _ref(layer.name)
        for layer in _LAYERS
        for name in (layer.name, layer.name.lower())
        if name not in _RESERVED and not with_blocks
    }
    mapping["allOf"] = [
        _ref("options"),
        {"if": _has_key("type"), "then": _ref("typed")},
        {
            "if": _has_key(*BODIES),
            "else": {"anyOf": [_ref("keyed"), *[_has(unknown_key)] * with_blocks]},
        },
    ]
    return {"anyOf": [line, {"type": "array", "items": _ref(own)}, mapping]}


def _options() -> Schema:
    """Which of an entry's own keys go together."""
    apart = [*combinations(BODIES, 2), ("repeat", "for")]
    only_reserved = {"propertyNames": _ref("reserved"), "not": _has_key("shares")}
    return {
        "allOf": [
            *({"not": {"allOf": [_has_key(one), _has_key(other)]}} for one, other in apart),
            {"if": _has_key("layers", "residual", "branches"), "then": only_reserved},
            {"if": _has_key("shortcut"), "then": _has_key("residual")},
            {"if": _has_key("merge"), "then": _has_key("residual", "branches")},
        ]
    }


def _expect(of_layers: bool) -> Schema:
    names = [*EXPECTABLE, "rejected"]
    key = _any_spelling(names)
    filled = {"allOf": [_ref("layer_expect"), {"not": _or_empty({"enum": [{}, []]})}]}
    named = {"layers": _or_empty({"type": "object", "additionalProperties": filled})}
    mapping = _object([*names, *["layers"] * of_layers], named, rf"^{key}\.")
    mapping["properties"] |= {
        name: {"description": EXPECTABLE[name].summary} for name in EXPECTABLE
    }
    line = {"type": "string", "pattern": rf"^\s*(?:!|not\s+)?{key}(?![\w-])"}
    return _one_or_many({"anyOf": [mapping, line]})


def _spec(entry: Schema) -> Schema:
    entries = _one_or_many(entry)
    block = _object(("args", "inputs", "layers"), {"layers": entries})
    body = {"if": {"type": "object"}, "then": {"allOf": [block, _has_key("layers")]}}
    one_input = {"if": {"type": "object"}, "then": _object(INPUT_KEYS, {})}
    listed_input = {"allOf": [one_input, {"type": ["object", "array", "string"]}]}
    inputs = {"type": ["object", "array"], "additionalProperties": one_input, "items": listed_input}
    common = {
        "expect": _ref("expect"),
        "input": one_input,
        "inputs": _or_empty(inputs),
        **dict.fromkeys(("vars", "forward"), _or_empty({"type": "object"})),
    }
    case = _or_empty(_object(CASE_KEYS, common))
    values = {
        **common,
        "version": {"enum": [VERSION, str(VERSION)]},
        "layers": entries,
        "blocks": _or_empty({"type": "object", "additionalProperties": body | {"else": entries}}),
        "cases": _or_empty({"type": "array", "items": case}),
    }
    return {"anyOf": [_object(SPEC_KEYS, values, "^x-"), {"type": "array", "items": entry}]}


def _defines_block(name: Schema) -> Schema:
    return {**_has_key("blocks"), "patternProperties": {_exactly("blocks"): _has(name)}}


def schema() -> Schema:
    types = [*_names(*_LAYERS), *_CONTAINERS]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "convcalc spec",
        "if": _defines_block({}),
        # A block with a type's name hides the type, and takes arguments of its own.
        "then": {
            "if": _defines_block(_ref("line")),
            "then": _spec({}),
            "else": _spec(_ref("entry_or_block")),
        },
        "else": _spec(_ref("entry")),
        "definitions": {
            "empty": {
                "type": ["null", "string"],
                "pattern": "^(?:|~|[nN][uU][lL][lL]|[nN][oO][nN][eE])$",
            },
            "reserved": {"pattern": _exactly(*_RESERVED)},
            "line": {"type": "string", "pattern": _starting_with(*types), "examples": types},
            "entry": _entry("entry", with_blocks=False),
            "entry_or_block": _entry("entry_or_block", with_blocks=True),
            "options": _options(),
            "typed": _typed(),
            "keyed": _keyed(),
            "expect": _expect(of_layers=True),
            "layer_expect": _expect(of_layers=False),
            **{name: part for one in _LAYERS for name, part in _layer_definitions(one).items()},
        },
    }
