"""The JSON Schema of specs, from the declarations of the layers and of the report's keys.

Any value may be an expression, so it checks the keys and leaves the values to `convcalc check`.
"""

from __future__ import annotations

from typing import Any

from convcalc.keys import KEYS
from convcalc.layers import FAMILIES
from convcalc.layers.declare import INFERRED, REQUIRED, LayerType, Param
from convcalc.sources.entries import OPTIONS
from convcalc.sources.spec import CASE_KEYS, SPEC_KEYS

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


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _keys(*names: str) -> Schema:
    layers = _ref("entry")
    block = _object({"args": {}, "inputs": {}, "layers": layers})
    shapes: dict[str, Schema] = {
        **dict.fromkeys(("layers", "residual", "shortcut", "branches"), layers),
        "expect": _ref("expect"),
        "vars": {"type": "object"},
        "blocks": {"type": "object", "additionalProperties": {"anyOf": [block, {"type": "array"}]}},
        "cases": {"type": "array", "items": _ref("case")},
    }
    return {
        name: {"description": _DESCRIPTIONS[name], "allOf": [shapes.get(name, {})]}
        for name in names
    }


def _argument(param: Param) -> Schema:
    known = param.default is not REQUIRED and param.default is not INFERRED
    schema: Schema = {
        "description": param.kind.label,
        **({"default": param.default} if known else {}),
    }
    return schema | ({"examples": list(param.kind.words)} if param.kind.words else {})


def _arguments(layer: LayerType) -> Schema:
    named = {
        name: _argument(param)
        for param in layer.params
        for name in filter(None, (param.name, param.letter, *param.aliases))
    }
    options: Schema = {"^(" + "|".join(("type", *OPTIONS)) + ")$": {}}
    return {"description": layer.summary, **_object(named), "patternProperties": options}


def _spellings(layer: LayerType) -> list[str]:
    return list(dict.fromkeys([layer.name, layer.name.lower(), *layer.aliases]))


def _entry(layers: list[LayerType]) -> Schema:
    names = [layer.name for layer in layers]
    by_key = {
        spelling: {"anyOf": [_ref(layer.name), {"not": {"type": "object"}}]}
        for layer in layers
        for spelling in _spellings(layer)
    }
    by_type = [
        {
            "if": {"properties": {"type": {"enum": _spellings(layer)}}, "required": ["type"]},
            "then": _ref(layer.name),
        }
        for layer in layers
    ]
    own = {"type": {"type": "string", "examples": names}} | _keys(
        *OPTIONS, "layers", "residual", "branches"
    )
    mapping = {"type": "object", "properties": by_key | own, "allOf": by_type}
    group = {"type": "array", "items": _ref("entry")}
    return {"anyOf": [{"type": "string", "examples": names}, group, mapping]}


def schema() -> Schema:
    layers = [layer for family in FAMILIES.values() for layer in family]
    keys: Schema = {name: {"description": key.summary} for name, key in KEYS.items()}
    named = {"layers": {"type": "object", "additionalProperties": _ref("expect")}}
    conditions: Schema = _object(keys | _keys("rejected") | named) | {
        "patternProperties": {r"\.": {}}
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "convcalc spec",
        "anyOf": [
            _object(_keys(*SPEC_KEYS)) | {"patternProperties": {"^x-": {}}},
            {"type": "array", "items": _ref("entry")},
        ],
        "definitions": {
            "entry": _entry(layers),
            "expect": {"anyOf": [conditions, {"type": ["array", "string"]}]},
            "case": _object(_keys(*CASE_KEYS)),
            **{layer.name: _arguments(layer) for layer in layers},
        },
    }
