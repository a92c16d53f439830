"""Parsing layers that are written in one line, as Conv2d(3, 64, 3) or as conv:64,k3."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from convcalc import limits
from convcalc.dtypes import DEFAULT
from convcalc.errors import LimitError, SpecError, quoted
from convcalc.layers import BY_NAME, folded
from convcalc.readers.spec.document import keyed
from convcalc.readers.spec.dtypes import dtype_named
from convcalc.readers.spec.expression import (
    Expression,
    parse,
    refuse_thousands,
)
from convcalc.readers.spec.settings import split_outside_brackets

_HEAD = re.compile(r"([\w.-]+)\s*(?:(\(.*\))|:(.*))?", re.DOTALL)
# Layers end at white space, unless it follows a comma or colon of the short form.
_BETWEEN_LAYERS = re.compile(
    r"(?<=\))\s*,\s*(?=[\w.]+\s*\(|$)|\s*(?:;|->|→)\s*|(?<![,:\s])\s+(?![\s,(])"
)
_COMMA, _SLASH = re.compile(","), re.compile("(?<!/)/(?!/)")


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


_WEIGHT_WRAPPERS = ("weightnorm", "spectralnorm", "orthogonal")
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
        raise belongs_to_an_entry("from", name)
    node = parse(re.sub(r"\W|^(?=\d)", "_", name) + call)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise SpecError(f"{quoted(text)} is not a single call", fix="put a space between layers")
    line = line_of_call(name, node)
    container = folded(name.rpartition(".")[2])
    if container in _WEIGHT_WRAPPERS and node.args and isinstance(node.args[0], ast.Call):
        raise SpecError(
            f"a spec takes no {name}, which changes weights but no shape or field",
            fix=f"write the layer alone, as {quoted(ast.unparse(node.args[0]))}, or give the code"
            " with --model to count its parameters too",
        )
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


def belongs_to_an_entry(key: str, layer: str) -> SpecError:
    fix = f'write it in a spec, as {{type: "{layer}(...)", {key}: ...}}'
    if key in ("name", "from"):
        fix += f", or in the short form, as {layer.lower()}:...,{key}=..."
    return SpecError(f"{key} is no argument of {layer}", fix=fix)
