"""A layer in one line, as in torch or in the short form, matched to its parameters."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.dtypes import DEFAULT
from convcalc.errors import LimitError, SpecError, quoted, unknown
from convcalc.layers import BY_NAME, folded
from convcalc.layers.declare import INFERRED, REQUIRED, LayerType, Param
from convcalc.readers.spec.document import keyed, place_of
from convcalc.readers.spec.dtypes import dtype_named
from convcalc.readers.spec.expression import (
    Expression,
    Scope,
    evaluate,
    expression_of,
    parse,
    refuse_thousands,
)
from convcalc.readers.spec.settings import at, split_outside_brackets

_HEAD = re.compile(r"([\w.-]+)\s*(?:(\(.*\))|:(.*))?", re.DOTALL)
# Layers end at white space, unless it follows a comma or colon of the short form.
_BETWEEN_LAYERS = re.compile(
    r"(?<=\))\s*,\s*(?=[\w.]+\s*\(|$)|\s*(?:;|->|→)\s*|(?<![,:\s])\s+(?![\s,(])"
)
_COMMA, _SLASH = re.compile(","), re.compile("(?<!/)/(?!/)")
_OF_AN_ENTRY = ("name", "from", "expect", "repeat")
_ABBREVIATED = re.compile(r"([A-Za-z]{1,2})([-\d?(].*)")


class LayerText(NamedTuple):
    """One layer's text, before its type is known."""

    type: str
    positional: Sequence[Expression] = ()
    keywords: Sequence[tuple[str, Expression]] = ()
    pieces: Sequence[str] | None = None  # of the short form
    name: str | None = None
    sources: Sequence[str] | None = None
    dtype: str = DEFAULT


class _Stack(NamedTuple):
    params: Sequence[str]
    example: str


_STACKS = {
    "transformerencoder": _Stack(
        ("encoder_layer", "num_layers", "norm", "enable_nested_tensor", "mask_check"),
        "TransformerEncoder(TransformerEncoderLayer(512, 8), 6)",
    ),
    "transformerdecoder": _Stack(
        ("decoder_layer", "num_layers", "norm", "memory"),
        "TransformerDecoder(TransformerDecoderLayer(512, 8), 6, memory=encoder)",
    ),
}


def lines_of(text: str, known: dict[str, list[LayerText]]) -> list[LayerText]:
    """Every layer in `text`, with slash lists expanded. `known` keeps what has been read."""
    pieces = split_outside_brackets(text.strip(), _BETWEEN_LAYERS)
    lines = []
    for piece in filter(None, pieces):
        if piece not in known:
            known[piece] = _read(piece)
        lines += known[piece]
        if len(lines) > limits.LAYERS:
            raise LimitError(f"past the limit of {limits.LAYERS:,} layers")
    if not lines:
        raise SpecError("a layer is empty")
    return lines


def _read(text: str) -> list[LayerText]:
    match = _HEAD.fullmatch(text.rstrip(","))
    if match is None or len(text) > limits.EXPRESSION_LENGTH:
        long = f"it is past the limit of {limits.EXPRESSION_LENGTH:,} characters"
        unclosed = "a bracket is not closed" if text.count("(") != text.count(")") else None
        raise SpecError(
            f"cannot read the layer {quoted(text)}" + (f": {long}" if match else ""),
            fix=unclosed or "write it as Conv2d(3, 64, 3) or as conv:64,k3",
        )
    name, call, short = match.groups()
    name = _type_of_function(name)
    if call is None:
        return short_lines(name, short or "")
    if re.search(r"\bfrom\s*=", call):  # Python's parser would stop at its keyword
        raise _belongs_to_an_entry("from", name)
    node = parse(re.sub(r"\W|^(?=\d)", "_", name) + call)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise SpecError(f"{quoted(text)} is not a single call", fix="put a space between layers")
    line = line_of_call(name, node)
    container = folded(name.rpartition(".")[2])
    if container in _STACKS:
        return _stacked(_STACKS[container], line)
    if container == "sequential" and node.args and not line.keywords:
        return [inner for layer in node.args for inner in _read(ast.unparse(layer))]
    return [line]


def _type_of_function(name: str) -> str:
    """F.relu is ReLU. Other functions than the pointwise ones differ from their modules."""
    owner, _, function = name.rpartition(".")
    layer = BY_NAME.get(folded(function))
    if owner not in ("F", "nn.functional", "torch.nn.functional") or layer is None:
        return name
    if not layer.pointwise:
        problem = f"{name} does not take the arguments of the layer {layer.name}"
        raise SpecError(
            problem, fix=f"write it as {layer.name}(...), or give the code with --model"
        )
    return layer.name


def line_of_call(name: str, call: ast.Call, ignored: Collection[str] = ()) -> LayerText:
    """A torch constructor's call, without the `ignored` keywords and those that place weights."""
    keywords = {str(word.arg): word.value for word in call.keywords}
    dtype = dtype_named(ast.unparse(keywords["dtype"])) if "dtype" in keywords else DEFAULT
    left_out = ("device", "dtype", "process_group", *ignored)
    kept = [(str(word.arg), word.value) for word in call.keywords if word.arg not in left_out]
    return LayerText(name, call.args, kept, dtype=dtype)


def _stacked(stack: _Stack, line: LayerText) -> list[LayerText]:
    """TransformerEncoder(layer, count, norm) is that many copies of the layer, then the norm."""
    named = dict(zip(stack.params, line.positional, strict=False)) | dict(line.keywords)
    given = keyed(named, stack.params, "argument")
    layer, count, norm = map(given.get, stack.params[:3])
    copies = count.value if isinstance(count, ast.Constant) else None
    fix = f"write {stack.example}, or use `repeat`"
    if (
        not isinstance(layer, ast.Call)
        or type(copies) is not int
        or not 0 < copies <= limits.LAYERS
    ):
        raise SpecError(f"{line.type} needs a layer and a plain number of copies", fix=fix)
    lines = _read(ast.unparse(layer))
    if "memory" in stack.params:
        memory = ast.unparse(given["memory"]).strip("'") if "memory" in given else ""
        if not memory or memory.startswith("-"):
            raise SpecError(f"{line.type} needs the name of what it attends to", fix=fix)
        lines = [one._replace(sources=[memory]) for one in lines]
    last = _read(ast.unparse(norm)) if norm and ast.unparse(norm) != "None" else []
    return lines * copies + last


def short_lines(type_name: str, arguments: str) -> list[LayerText]:
    refuse_thousands(arguments)
    pieces = [piece.strip() for piece in split_outside_brackets(arguments, _COMMA)]
    columns = [_slashed(piece) for piece in pieces if piece]
    counts = {len(column) for column in columns} - {1}
    if len(counts) > 1:
        raise SpecError(f"the slash lists in {quoted(arguments)} differ in length")
    lines = []
    for index in range(max(counts, default=1)):
        row = [column[index % len(column)] for column in columns]
        links = [
            piece.partition("=") for piece in row if piece.lower().startswith(("name=", "from="))
        ]
        link = {key.lower(): value for key, _, value in links}
        if len(link) < len(links):
            raise SpecError("name or from is given twice")
        own = [piece for piece in row if not piece.lower().startswith(("name=", "from="))]
        sources = link["from"].split("+") if "from" in link else None
        lines.append(LayerText(type_name, pieces=own, name=link.get("name"), sources=sources))
    return lines


def _slashed(piece: str) -> list[str]:
    """d1/2/4 is d1, d2 and d4."""
    if "/" not in piece:
        return [piece]
    first, *rest = split_outside_brackets(piece, _SLASH)
    if "" in (first, *rest):
        raise SpecError(f"a value is missing from the slash list {quoted(piece)}")
    lead = re.match(r"\w+=|[A-Za-z]{1,2}(?=[-\d?(])|", first)
    prefix = lead[0] if lead else ""
    return [first, *(prefix + value.removeprefix(prefix) for value in rest)]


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
        raise _belongs_to_an_entry(folded(key), layer.name)
    if not layer.params:
        raise SpecError(f"{layer.name} takes no arguments, so not {quoted(key)}")
    names = [*(param.name for param in layer.params), *_OF_AN_ENTRY]
    raise unknown(f"argument of {layer.name}:", key, names)


def _belongs_to_an_entry(key: str, layer: str) -> SpecError:
    fix = f'write it in a spec, as {{type: "{layer}(...)", {key}: ...}}'
    if key in ("name", "from"):
        fix += f", or in the short form, as {layer.lower()}:...,{key}=..."
    return SpecError(f"{key} is no argument of {layer}", fix=fix)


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
