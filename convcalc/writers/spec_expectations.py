"""The `expect` of a written spec."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from math import inf
from typing import Any

from convcalc.api import report_of
from convcalc.errors import ShapeError
from convcalc.graph import Condition, Expectation, Graph
from convcalc.keys import KEYS
from convcalc.report.report import Report
from convcalc.writers.spec_layers import Entries

_BOUNDS = {"≤": "<=", "≥": ">="}


def todays_figures(report: Report, cases: Sequence[Graph]) -> Iterator[Expectation]:
    """A bound is expected only as a bound, and what is unknown not at all."""

    def each(operator: str, values: Iterable[Any]) -> Condition:
        return Condition("=", tuple(Condition(operator, inf if v is None else v) for v in values))

    for row in report.outputs:
        layer = row.name if len(report.outputs) > 1 else None
        yield Expectation("output", each("=", row.output), "", layer)
        if row.fields and not report.network.rests_on_a_guess(row.tensor):
            for key in ("rf", *["local_rf"] * (row.local_rf != row.rf), "jump", "lookahead"):
                operator = "=" if row.exact else _BOUNDS.get(KEYS[key].bound)
                values = getattr(row, key)
                if operator and (None not in values or (row.exact and key == "rf")):
                    yield Expectation(key, each(operator, values), "", layer)
    # Cases inherit `causal`, so it has to hold in each of them too.
    verdicts = {report.causal}
    for graph in cases:
        with suppress(ShapeError):
            verdicts.add(report_of(graph).causal)
    if verdicts in ({True}, {False}) and not report.layout_choices:
        yield Expectation("causal", Condition("=", report.causal), "")
    yield Expectation("params", Condition("=", report.params), "")


def _condition_text(condition: Any) -> Any:
    if not isinstance(condition, Condition):
        return condition  # a wildcard or a word
    operator, value = condition.operator, condition.value
    if isinstance(value, tuple):
        listed = tuple(map(_condition_text, value))
        return listed if operator == "=" else f"{operator} [{', '.join(map(str, listed))}]"
    if isinstance(value, Fraction):
        value = format(Decimal(value.numerator) / value.denominator, "f")
    value = "global" if value == inf else f"{value}ms" if condition.milliseconds else value
    return value if operator == "=" else f"{operator} {value}"


def expect_value(expectations: Iterable[Expectation], entries: Entries) -> Any:
    """The value of `expect`. Each layer that it names is marked, so that its name is written."""

    def mapping(pairs: list[tuple[str, Any]]) -> Any:
        """One mapping, or a list of them if a key has several conditions."""
        return dict(pairs) if len(dict(pairs)) == len(pairs) else [dict([pair]) for pair in pairs]

    by_layer: dict[str | None, list[tuple[str, Any]]] = {}
    for key, condition, _, layer, _ in expectations:
        if layer in entries.by_name:
            entries.by_name[layer].mentioned = True
            layer = entries.by_name[layer].full_name
        by_layer.setdefault(layer, []).append((key, _condition_text(condition)))
    own = by_layer.pop(None, [])
    layers = {layer: mapping(pairs) for layer, pairs in by_layer.items()}
    return mapping([*own, ("layers", layers)] if layers else own) or None
