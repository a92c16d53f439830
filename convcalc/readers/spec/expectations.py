"""Reading expectations, from a spec, the command line or keyword arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction
from math import inf
from typing import Any

from convcalc import limits
from convcalc.dtypes import BYTE_UNITS
from convcalc.errors import Place, SpecError, quoted, unknown
from convcalc.graph import Condition, Expectation
from convcalc.keys import EXPECTABLE, Key
from convcalc.layers import folded
from convcalc.readers.spec import document
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.expression import Scope, separator_error, value_of
from convcalc.readers.spec.settings import (
    at,
    entries,
    flag_of,
    is_free_batch,
    is_tensor,
    items_of,
    layout_of,
)
from convcalc.shapes import N, holds_batch

ANY, ANY_AXES = "_", "..."
_OPERATOR = r"\s*(==|!=|<=|>=|=|<|>|≤|≥|≠)?\s*(.*?)\s*"
_SPELLINGS = {"==": "=", "≤": "<=", "≥": ">=", "≠": "!=", None: "="}
_SCALES = {"k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "B": 10**9, "T": 10**12}
_GROUPED = r"-?\d{1,3}(?:[,. ]\d{3})+(?:\s*(?:ms|s|[kKMGBT]))?"
_BY_SPELLING = {folded(name): name for name in (*EXPECTABLE, "rejected")}


def expectations_of(
    value: Any, scope: Scope, layer: str | None = None, place: Place | None = None
) -> list[Expectation]:
    """From a mapping of keys to conditions, or from lines such as `rf>=96`."""
    found: list[Expectation] = []
    for item in document.listed(value):
        where = place_of(item, place)
        if isinstance(item, Mapping):
            for key, condition in item.items():
                found += _under(key, condition, scope, layer, place_of(key, where))
        else:
            with at(where):
                found += _from_line(document.text(item, "an expectation"), scope, layer, where)
    return found


def _from_line(
    line: str, scope: Scope, layer: str | None, place: Place | None
) -> list[Expectation]:
    match = re.fullmatch(
        r"\s*(!|not\s+)?([\w.-]*\w)" + _OPERATOR, line[: limits.EXPRESSION_LENGTH + 1]
    )
    if match is None or bool(match[3]) != bool(match[4]) or (match[1] and match[3]):
        raise SpecError(
            f"cannot read the expectation {quoted(line)}",
            fix="write KEY OP VALUE in quotes, as in 'rf>=96' or 'output=N,64,_,_'",
        )
    negated, key, operator, condition = match.groups()
    if not operator:
        if (known := EXPECTABLE.get(_proper(key))) and known.kind != "flag":
            raise SpecError(
                f"the expectation {quoted(line)} has no value",
                fix=f"quote it, as in '{key}>=96': the shell takes > and < for itself",
            )
        return _under(key, not negated, scope, layer, place)
    return _under(key, operator + condition, scope, layer, place)


def _proper(key: str) -> str:
    head, dot, rest = key.partition(".")
    if folded(head) not in _BY_SPELLING:
        raise unknown("expectation key", head, _BY_SPELLING.values())
    return _BY_SPELLING[folded(head)] + dot + rest


def _under(
    key: Any, value: Any, scope: Scope, layer: str | None, place: Place | None
) -> list[Expectation]:
    with at(place):
        if folded(str(key)) == "layers" and layer is None:
            found = []
            for name, inner in document.mapping(value, "expect.layers").items():
                where = place_of(name, place)
                if not (own := expectations_of(inner, scope, str(name), where)):
                    fix = "give it a condition, as in {rf: 7}, or remove it"
                    raise SpecError(f"nothing is expected of {quoted(name)}", where, fix)
                found += own
            return found
        name = _proper(str(key))
        value = tuple(value.shape) if is_tensor(value) else value
        if (
            isinstance(value, Mapping)
            and value
            and name in EXPECTABLE
            and EXPECTABLE[name].kind == "shapes"
        ):
            return [
                expectation
                for part, inner in value.items()
                for expectation in _under(
                    f"{name}.{part}", inner, scope, layer, place_of(part, place)
                )
            ]
        condition = _condition(name, value, scope)
        return [Expectation(name, condition, _as_written(value), layer, place)]


def _as_written(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join("..." if entry is ... else str(entry) for entry in value) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value).lstrip("= ")


def _operator_and_rest(value: Any) -> tuple[str, Any]:
    match = isinstance(value, str) and re.fullmatch(
        _OPERATOR, value[: limits.EXPRESSION_LENGTH + 1], re.DOTALL
    )
    return (_SPELLINGS.get(match[1], match[1]), match[2]) if match else ("=", value)


def _condition(name: str, value: Any, scope: Scope) -> Condition:
    operator, rest = _operator_and_rest(value)
    if isinstance(rest, Mapping) or rest == "":
        raise SpecError(f"the expectation on {name} needs a value")
    if name == "rejected":
        is_flag = isinstance(rest, bool) or str(rest).lower() in ("true", "false", "yes", "no")
        return _equality(name, operator, flag_of(rest, {}, name) if is_flag else str(rest))
    key = EXPECTABLE[name.partition(".")[0]]
    if key.kind == "flag":
        return _equality(name, operator, flag_of(rest, scope, name))
    if name == "layout":
        return _equality(name, operator, layout_of(rest))
    if key.kind == "text":
        return _equality(
            name, operator, None if document.is_empty(rest) else document.text(rest, name)
        )
    if key.kind == "words":
        if "." in name:
            raise SpecError(f"an expectation takes {name.partition('.')[0]} whole, with no index")
        if not re.fullmatch("[0-9]{1,18}", str(rest)):
            words = [] if str(rest).lower() == "none" else items_of(rest)
            return _equality(
                name, operator, tuple(document.text(w, name) for w in words if w != "[]")
            )
        return Condition(operator, int(rest))
    # The number in outputs.1 names an output, where that in output.1 is an index.
    indexed = bool(re.search(r"\.-?\d+$", name)) and not name.startswith(("inputs.", "outputs."))
    single = key.kind in ("count", "bytes", "duration") or indexed
    if isinstance(rest, str) and re.fullmatch(_GROUPED, rest):
        rest = _ungrouped(name, key, rest, single)
    if not single and (listed := entries(rest)) is not None:
        return _list_condition(name, key, operator, listed, scope)
    condition = _number(name, key, operator, rest, scope)
    if single and isinstance(condition.value, tuple):
        raise SpecError(f"{name} needs one number, not {quoted(value)}")
    return condition


def _ungrouped(name: str, key: Key, text: str, single: bool) -> str:
    """Text such as 1,500 or 1.500, which may be one number, a list or a fraction."""
    if "." in text:
        whole = (
            text[-1].isdigit() and key.kind != "duration" and not name.startswith(("jump", "ratio"))
        )
        if whole:
            raise separator_error(text)
        return text
    if single:
        return re.sub("[, ]", "", text)
    # Sizes of the same order, as in 427,427, are a list. So is any shape, as in 1,128.
    if key.kind == "axes" and not re.fullmatch(r"-?[1-9]\d\d(?:[, ][1-9]\d\d)+", text):
        raise separator_error(text)
    return text


def _equality(name: str, operator: str, value: Any) -> Condition:
    if operator not in ("=", "!="):
        raise SpecError(f"{name} can be compared with = and != only")
    return Condition(operator, value)


def _list_condition(
    name: str, key: Key, operator: str, listed: list[Any], scope: Scope
) -> Condition:
    conditions: list[Any] = []
    for entry in listed:
        own, rest = _operator_and_rest(entry)
        if rest is ... or rest in (ANY, ANY_AXES, "…", "*"):
            conditions.append(ANY if rest in (ANY, "*") else ANY_AXES)
        else:
            shared = own == "=" and operator != "!="
            conditions.append(_number(name, key, operator if shared else own, rest, scope))
    if conditions.count(ANY_AXES) > 1:
        raise SpecError(f"the expectation on {name} has more than one ...")
    return Condition("!=" if operator == "!=" else "=", tuple(conditions))


def _bytes_in(unit: str) -> int:
    for name, size in BYTE_UNITS.items():
        if name.lower() == unit.lower():
            return size
    fix = f"write one of {', '.join(BYTE_UNITS)}; a GB is 1000³ bytes, and a GiB 1024³"
    raise SpecError(f"{quoted(unit)} is no unit of bytes", fix=fix)


def _number(name: str, key: Key, operator: str, value: Any, scope: Scope) -> Condition:
    if key.kind in ("shape", "shapes") and is_free_batch(value, scope):
        return _equality(f"N in {name}", operator, N)
    text = value.strip() if isinstance(value, str) else ""
    can_be_global = key.kind in ("axes", "duration")
    if can_be_global and text.lower() in ("global", "unbounded"):
        return Condition(operator, inf)
    if can_be_global and document.is_empty(value) and operator in ("=", "!="):
        return Condition(operator, inf)  # as the JSON report writes it
    if key.kind == "bytes" and (
        sized := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)\s*([a-zA-Z]+)", text)
    ):
        return Condition(operator, Fraction(sized[1]) * _bytes_in(sized[2]))
    if scaled := re.fullmatch(r"(-?\d{1,20}(?:\.\d{1,20})?)\s*(ms|s|[kKMGBT])", text):
        timed = scaled[2] in ("ms", "s")
        if timed and not (key.timed or key.kind == "duration"):
            raise SpecError(f"{name} is not measured in time")
        scale = {"ms": 1, "s": 1000, **_SCALES}[scaled[2]]
        return Condition(operator, Fraction(scaled[1]) * scale, timed and key.timed)
    number = value if text.lower() in ("global", "unbounded") else value_of(value, scope)
    if isinstance(number, tuple) and key.kind not in ("count", "bytes"):
        return _list_condition(name, key, operator, list(number), scope)
    if key.kind in ("shape", "shapes") and holds_batch(number):
        return _equality(f"N in {name}", operator, number)
    if type(number) not in (int, float) or (abs(number) == inf and not can_be_global):
        raise SpecError(f"{name} needs a number, not {quoted(value)}")
    return Condition(operator, number)
