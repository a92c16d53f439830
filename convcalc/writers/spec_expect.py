"""The `expect` of a written spec: the source's own, and today's figures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from math import inf
from typing import Any

from convcalc.graph import Condition, Expectation
from convcalc.keys import KEYS
from convcalc.report.report import Report
from convcalc.writers.flow import flow

_BOUNDS = {"≤": "<=", "≥": ">="}
Pairs = list[tuple[str, Any]]


def todays_figures(report: Report) -> list[Expectation]:
    """A bound is expected only as a bound, and what is unknown not at all."""
    found = {"output": _each("=", report.output)}
    if report.fields and not report.network.rests_on_a_guess(report.tensor):
        local = ["local_rf"] if report.local_rf != report.rf else []
        for key in ("rf", *local, "jump", "lookahead"):
            operator = "=" if report.exact else _BOUNDS.get(KEYS[key].bound)
            values = getattr(report, key)
            if operator and (None not in values or (report.exact and key == "rf")):
                found[key] = _each(operator, [inf if value is None else value for value in values])
        if report.causal is not None:
            found["causal"] = Condition("=", report.causal)
    found["params"] = Condition("=", report.params)
    return [Expectation(key, condition, "") for key, condition in found.items()]


def _each(operator: str, values: Iterable[Any]) -> Condition:
    return Condition("=", tuple(Condition(operator, value) for value in values))


def _written(condition: Any) -> Any:
    if not isinstance(condition, Condition):
        return condition  # a wildcard or a word
    operator, value = condition.operator, condition.value
    if isinstance(value, tuple):
        listed = [_written(entry) for entry in value]
        return listed if operator == "=" else f"{operator} [{', '.join(map(str, listed))}]"
    if isinstance(value, Fraction):
        value = format(Decimal(value.numerator) / value.denominator, "f")
    value = "global" if value == inf else f"{value}ms" if condition.milliseconds else value
    return value if operator == "=" else f"{operator} {value}"


def _as_value(pairs: Pairs) -> Any:
    """A mapping, or a list of them where a key has several conditions."""
    return dict(pairs) if len(dict(pairs)) == len(pairs) else [dict([pair]) for pair in pairs]


def expect_lines(expectations: Iterable[Expectation], indent: str = "") -> Iterator[str]:
    by_layer: dict[str | None, Pairs] = {}
    for key, condition, _, layer, _ in expectations:
        by_layer.setdefault(layer, []).append((key, _written(condition)))
    if by_layer:
        yield f"{indent}expect:"
    own = by_layer.pop(None, [])
    lead = indent + ("  " if isinstance(_as_value(own), dict) else "  - ")
    yield from (f"{lead}{flow(key)}: {flow(value)}" for key, value in own)
    if by_layer:
        yield f"{lead}layers:"
    for layer, pairs in by_layer.items():
        yield f"{' ' * len(lead)}  {flow(layer)}: {flow(_as_value(pairs))}"
