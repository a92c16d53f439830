"""Values and arithmetic in specs. Python parses them; only this module ever evaluates them."""

from __future__ import annotations

import ast
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from keyword import iskeyword
from math import ceil, floor, isnan
from numbers import Integral
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, SpecError, Unsolved, nearest, quoted
from convcalc.layers import WORDS
from convcalc.shapes import N, elements, holds_batch, times_batch

Expression = ast.expr
Scope = Mapping[str, Any]

UNKNOWN = "__unknown__"  # the variable that `?` stands for

_CONSTANTS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null"), None),
    "inf": float("inf"),
}
_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "int": int,
    "float": float,
    "round": round,
    "ceil": ceil,
    "floor": floor,
    "len": len,
    "range": range,
    "torch.Size": tuple,
}
# Quoted text, then what Python would misread: 3x5, 032, 4N, ? and typographic signs.
_RESPELL = re.compile(
    r"""'[^']*'|"[^"]*"|(?<![\w.])(?P<sizes>\d+(?:\s*[xX×]\s*\d+)+)"""
    r"""|(?<![\w.])(?P<times>[1-9]\d*)N\b|(?<![\w.])0+(?=\d)|[?−‘’“”]"""
)
_SIGNS = {"?": UNKNOWN, "−": "-", "‘": "'", "’": "'", "“": '"', "”": '"'}
_THOUSANDS = re.compile(r"(?<![\w.])[1-9]\d{0,2},0\d\d(?![\d.])")


def refuse_thousands(text: str) -> None:
    """Where commas separate values, 1,024 would quietly be 1 and 24."""
    if number := _THOUSANDS.search(text):
        raise separator_error(number[0])


def separator_error(text: str) -> SpecError:
    parts = re.split("[,. ]", text)
    values = ", ".join(part.lstrip("0") or "0" for part in parts)
    return SpecError(
        f"{quoted(text)} looks like one number with a thousands separator",
        fix=f"write {''.join(parts)}" + ("" if "." in text else f", or [{values}] for a list"),
    )


def _respelled(match: re.Match[str]) -> str:
    found = match[0]
    if match["sizes"]:
        return f"({','.join(size.lstrip('0') or '0' for size in re.findall(r'[0-9]+', found))})"
    if match["times"]:
        return f"({match['times']}*N)"
    return _SIGNS.get(found, "" if found[0] == "0" else found)


def refuse_too_long(text: str) -> None:
    if len(text) > limits.EXPRESSION_LENGTH:
        raise LimitError(f"past the limit of {limits.EXPRESSION_LENGTH:,} characters for a value")


def parse(text: str) -> Expression:
    refuse_too_long(text)
    if text.isascii() and text.isdigit():
        return ast.Constant(int(text))
    text = text.strip()
    if text.isascii() and text.isidentifier() and not iskeyword(text):
        return ast.Name(text)
    if text.lower() in WORDS and not text.isidentifier():
        return ast.Constant(text.lower())
    if text in ("", "~"):
        return ast.Constant(None)
    refuse_thousands(text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(_RESPELL.sub(_respelled, " ".join(text.split())), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise SpecError(f"cannot read {quoted(text)}: {getattr(error, 'msg', error)}") from None


def expression_of(value: Any, depth: int = 0) -> Expression:
    """A value from YAML or from Python."""
    if isinstance(value, str):
        return parse(value)
    if isinstance(value, list | tuple | range):
        if depth > 1 or len(value) > (limits.RANK if depth else limits.LAYERS):
            raise SpecError("a list is too long, or nested more than two deep")
        return ast.Tuple([expression_of(item, depth + 1) for item in value])
    if value is None or isinstance(value, bool | float):
        return ast.Constant(value)
    if isinstance(value, Integral):
        return ast.Constant(int(value))
    what = "a mapping" if isinstance(value, Mapping) else type(value).__name__
    raise SpecError(f"expected a number, a word or a list, not {what}")


def names_in(expression: Expression) -> list[str]:
    if type(expression) is ast.Constant:
        return []
    if type(expression) is ast.Name:
        return [expression.id]
    return [node.id for node in ast.walk(expression) if type(node) is ast.Name]


def evaluate(expression: Expression, scope: Scope, words: Sequence[str] = ()) -> Any:
    """The value. A bare name is a variable, else one of `words` or of any layer's words."""
    try:
        if type(expression) is ast.Constant and type(expression.value) is int:
            return _within_limits(expression.value)
        if type(expression) is ast.Name and expression.id in scope:
            return scope[expression.id]
        return _value(expression, scope, words)
    except (ArithmeticError, TypeError, ValueError, IndexError) as error:
        raise SpecError(f"cannot work out {quoted(ast.unparse(expression))}: {error}") from None
    except RecursionError:
        raise SpecError("an expression is nested too deeply") from None


def _value(node: Expression, scope: Scope, words: Sequence[str]) -> Any:
    def value(inner: Expression) -> Any:
        return _value(inner, scope, words)

    match node:
        case ast.Constant(constant) if constant is None or isinstance(constant, int | float | str):
            return _within_limits(constant)
        case ast.Name(name):
            return scope[name] if name in scope else _word(name, scope, words)
        case ast.Attribute(_, name) if name in words:  # F.gelu
            return name
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)) if name.lower() in words:
            return name.lower()  # nn.GELU()
        case ast.Tuple(items) | ast.List(items):
            values = [value(item) for item in items]
            for inner in values:
                if isinstance(inner, list | tuple) and not _is_flat(inner):
                    raise ValueError("a list is too long, or nested more than two deep")
            return values if isinstance(node, ast.List) else tuple(values)
        case ast.UnaryOp(ast.Not(), operand):
            return not value(operand)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _number(value(operand)) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, operation, right) if type(operation) in _BINARY:
            operands = [value(left), value(right)]
            if isinstance(operation, ast.Mult) and any(map(holds_batch, operands)):
                return _multiple_of_batch(operands)
            first, second = map(_number, operands)
            if isinstance(operation, ast.Pow) and abs(first) > 1 and second > 64:
                raise LimitError("a number is past the limit of 2**63")
            return _within_limits(_number(_BINARY[type(operation)](first, second)))
        case ast.Compare(left, [operation], [right]) if type(operation) in _BINARY:
            return _BINARY[type(operation)](value(left), value(right))
        case ast.BoolOp(operation, options):
            # As in Python, the result is the operand that decides: `0 or 64` is 64.
            for operand in options:
                result = value(operand)
                if bool(result) == isinstance(operation, ast.Or):
                    break
            return result
        case ast.IfExp(test, body, otherwise):
            return value(body if value(test) else otherwise)
        case ast.Subscript(items, index):
            return value(items)[value(index)]
        case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
            return _called(ast.unparse(function), [value(argument) for argument in arguments])
    raise SpecError(
        f"{quoted(ast.unparse(node))} is not something a spec can say",
        fix="use numbers, variables, + - * / // % **, comparisons, and " + ", ".join(_FUNCTIONS),
    )


def _multiple_of_batch(factors: list[Any]) -> str:
    if not any(type(factor) is int and factor > 0 for factor in factors):
        raise TypeError("N can be multiplied only by a whole number from 1")
    return times_batch(_within_limits(elements(factors)))


def _called(name: str, arguments: list[Any]) -> Any:
    if name == "round" and len(arguments) != 1:
        raise TypeError("round takes one number")
    result = _FUNCTIONS[name](*arguments)
    if isinstance(result, range):
        if len(result) > limits.LAYERS:
            raise LimitError(f"a range is past the limit of {limits.LAYERS:,} values")
        return tuple(result)
    return _within_limits(result)


def _is_flat(values: Sequence[Any]) -> bool:
    return len(values) <= limits.RANK and not any(isinstance(v, list | tuple) for v in values)


def _number(value: Any) -> int | float:
    if not isinstance(value, int | float):
        raise TypeError(f"{quoted(value)} is not a number")
    return value


def _within_limits(value: Any) -> Any:
    if isinstance(value, int | float) and not abs(value) <= limits.NUMBER:
        if isinstance(value, int):
            raise LimitError("a number is past the limit of 2**63")
        if isnan(value) or abs(value) != float("inf"):
            raise LimitError(f"{value} is past the limit of 2**63 for a number")
    return value


def _word(name: str, scope: Scope, words: Sequence[str]) -> Any:
    lowered = name.lower()
    if lowered in words:
        return lowered
    if lowered in _CONSTANTS:
        return _CONSTANTS[lowered]
    if name == N or lowered in WORDS:
        return N if name == N else lowered
    if name == UNKNOWN:
        raise Unsolved("`?` has no value", fix="`convcalc solve` finds one that meets --expect")
    fix = nearest(name, [*words, *scope]) or f"define it under `vars`, or with --set {name}=VALUE"
    raise SpecError(f"unknown name {quoted(name)}", fix=fix)


def value_of(value: Any, scope: Scope) -> Any:
    """A value from YAML or from Python, worked out."""
    return frozen(evaluate(expression_of(value), scope))


def frozen(value: Any) -> Any:
    """The value with its lists made tuples. Only a torch call tells the two apart."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value
