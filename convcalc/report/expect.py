"""Whether a report meets expectations. One that is not proven fails."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from convcalc.errors import SpecError
from convcalc.graph import Condition, Expectation
from convcalc.keys import KEYS
from convcalc.report.values import UNPROVEN, Value, bare, in_milliseconds, value_at
from convcalc.shapes import N
from convcalc.sources.expectations import ANY, ANY_AXES

if TYPE_CHECKING:
    from convcalc.report.report import Report
    from convcalc.report.rows import Row

_COMPARE: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
Truth = bool | None  # None: neither proven nor refuted


class Outcome(NamedTuple):
    expectation: Expectation
    passed: bool
    actual: str

    @property
    def expected(self) -> str:
        key, _, text, *_ = self.expectation
        return f"{key} {text}" if text.startswith(tuple("<>!≤≥≠")) else f"{key} = {text}"

    def __str__(self) -> str:
        layer = self.expectation.layer
        return f"{f'{layer}: ' if layer else ''}expected {self.expected}, got {self.actual}"


def outcomes(report: Report, expectations: Iterable[Expectation]) -> list[Outcome]:
    found = []
    for expectation in expectations:
        try:
            found.append(_outcome(report.row(expectation.layer), expectation))
        except SpecError as error:
            raise error.at(expectation.place) from None
    return found


def rejection_outcome(expectation: Expectation, layer: str | None) -> Outcome:
    """For `rejected`, given the layer that torch would reject, if any."""
    comparison, wanted, _ = expectation.condition
    if expectation.layer and wanted is True:
        wanted = expectation.layer
    met = (
        (layer is not None) == wanted
        if isinstance(wanted, bool)
        else f"{layer}.".startswith(f"{wanted}.")
    )
    actual = "a network that fits" if layer is None else f"a rejection at {layer}"
    return Outcome(expectation, met == (comparison == "="), actual)


def _outcome(row: Row, expectation: Expectation) -> Outcome:
    key, condition, *_ = expectation
    if key == "rejected":
        return rejection_outcome(expectation, None)
    kind, actual = KEYS[key.partition(".")[0]].kind, value_at(row, key)
    if kind == "words" and isinstance(actual, list):
        words = [value.value for value in actual]
        listed = isinstance(condition.value, tuple)
        got, wanted = (
            (sorted(words), sorted(condition.value)) if listed else (len(words), condition.value)
        )
        return Outcome(
            expectation, _COMPARE[condition.operator](got, wanted), bare(words) or "none"
        )
    values, shown = actual if isinstance(actual, list) else [actual], bare(actual) or "a scalar"
    if isinstance(condition.value, tuple):
        truth = _matches(row, condition, values)
    elif condition.milliseconds:
        value = values[row.network.time or 0] if isinstance(actual, list) else actual
        truth = _holds(row, condition, value)
        shown = f"{value} ({in_milliseconds(row, value)} ms)"
    elif kind in ("shape", "shapes") and condition.operator in ("=", "!="):
        truth = _matches(
            row, Condition(condition.operator, (Condition("=", condition.value),)), values
        )
    else:
        truth = _all([_holds(row, condition, value) for value in values])
    if truth is None and (doubt := row.doubt) and any(value.bound for value in values):
        layer = row.network.graph.nodes[doubt.node].name
        shown += f", which does not prove it: at {layer}, {doubt.reason}"
    return Outcome(expectation, truth is True, shown)


def _all(truths: Sequence[Truth]) -> Truth:
    return False if False in truths else None if None in truths else True


def _matches(row: Row, pattern: Condition, values: Sequence[Value]) -> Truth:
    conditions = list(pattern.value)
    if ANY_AXES in conditions:
        index = conditions.index(ANY_AXES)
        conditions[index : index + 1] = [ANY] * (len(values) - len(conditions) + 1)
    truth: Truth = False
    if len(conditions) == len(values):
        pairs = zip(conditions, values, strict=True)
        truth = _all([_holds(row, wanted, value) for wanted, value in pairs if wanted != ANY])
    return truth if truth is None or pattern.operator == "=" else not truth


def _holds(row: Row, condition: Condition, actual: Value) -> Truth:
    comparison, wanted, milliseconds = condition
    value, bound = in_milliseconds(row, actual) if milliseconds else actual
    if wanted == N and "N" in row.layout and isinstance(value, int | str):
        wanted = row.network.input[row.layout.index("N")]
    if isinstance(wanted, Fraction) and isinstance(value, float):
        wanted = float(wanted)
    if bound == UNPROVEN or (value == N != wanted and isinstance(wanted, int | float | Fraction)):
        return None
    if value is None and comparison not in ("=", "!="):
        return None
    if not bound or value is None:
        return None if bound else _COMPARE[comparison](value, wanted)
    toward = "<" if bound == "≤" else ">"
    proving = toward if comparison == "!=" else comparison
    return True if proving.startswith(toward) and _COMPARE[proving](value, wanted) else None
