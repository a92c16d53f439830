"""Breaking long lines of written Python."""

from __future__ import annotations

import ast

WIDTH = 88
INDENT = "    "


def wrapped(indent: str, lead: str, node: ast.expr, tail: str = "") -> list[str]:
    """The text `lead`, `node`, `tail`, broken into lines much as code formatters do."""
    line = indent + lead + ast.unparse(node) + tail
    if lead == "return " and isinstance(node, ast.Tuple) and len(node.elts) > 1:
        line = indent + lead + ", ".join(map(ast.unparse, node.elts))
    if len(line) <= WIDTH and not _is_sequential(node):
        return [line]
    inner = indent + INDENT
    match node:
        case ast.Attribute(value, name):
            return _operand(indent, lead, value, f".{name}{tail}")
        case ast.Subscript(value, ast.Constant() as index):
            return _operand(indent, lead, value, f"[{ast.unparse(index)}]{tail}")
        case ast.Call(function, values, named):
            opening, closing = wrapped(indent, lead, function, "("), ")"
            items = [("", value) for value in values] + [(f"{k.arg}=", k.value) for k in named]
            together = ", ".join(key + ast.unparse(value) for key, value in items)
            if len(last := f"{opening[-1]}{together}){tail}") <= WIDTH and len(opening) > 1:
                return [*opening[:-1], last]
            if len(inner + together) <= WIDTH and not _is_sequential(node):
                return [*opening, inner + together, f"{indent}){tail}"]
        case ast.List(values) | ast.Tuple(values):
            bracket, closing = "[]" if isinstance(node, ast.List) else ("(", ")")
            opening, items = [indent + lead + bracket], [("", value) for value in values]
        case ast.Dict(keys, values):
            opening, closing = [indent + lead + "{"], "}"
            items = [(f"{ast.unparse(k)}: ", v) for k, v in zip(keys, values, strict=True) if k]
        case ast.BinOp():
            return [f"{indent}{lead}(", *_terms(inner, node), f"{indent}){tail}"]
        case _:
            return [line]
    lines = [line for key, value in items for line in wrapped(inner, key, value, ",")]
    return [*opening, *lines, indent + closing + tail]


def _is_sequential(node: ast.expr) -> bool:
    """A Sequential gets a line for each module, however short."""
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "nn.Sequential"


def _terms(indent: str, node: ast.BinOp) -> list[str]:
    """A line for each term of a sum or product."""
    left, sign = node.left, ast.unparse(ast.BinOp(ast.Name(""), node.op, ast.Name(""))).lstrip()
    if isinstance(left, ast.BinOp) and type(left.op) is type(node.op) is not ast.Pow:
        return [*_terms(indent, left), *_operand(indent, sign, node.right)]
    return [*_operand(indent, "", left), *_operand(indent, sign, node.right)]


def _operand(indent: str, lead: str, node: ast.expr, tail: str = "") -> list[str]:
    if isinstance(node, ast.BinOp | ast.UnaryOp):
        return wrapped(indent, f"{lead}(", node, f"){tail}")
    return wrapped(indent, lead, node, tail)
