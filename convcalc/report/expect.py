"""Whether a report meets expectations. One that is not proven fails."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from math import inf
from typing import Any, NamedTuple

from convcalc.errors import SpecError, unknown
from convcalc.graph import Condition, Expectation, Graph
from convcalc.keys import EXPECTABLE, LACKS, PLANNED
from convcalc.layers import BY_NAME, find, folded
from convcalc.readers.spec.dtypes import dtype_of
from convcalc.readers.spec.expectations import ANY, ANY_AXES
from convcalc.report.display import Displayed
from convcalc.report.open_input import Formula, depends_on_input
from convcalc.report.rows import Figures
from convcalc.report.values import UNPROVEN, Value, bare, in_milliseconds, value_at
from convcalc.shapes import at_batch, holds_batch
from convcalc.words import bytes_text, counted

_COMPARE: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
Truth = bool | None  # None: neither proven nor refuted


class Figure(NamedTuple):
    """What an expectation is held against."""

    actual: Value | list[Value]
    why_unknown: str = ""
    assumptions: Sequence[str] = ()


def figure_at(row: Figures, path: str) -> Figure:
    if path.partition(".")[0] not in PLANNED:
        return Figure(value_at(row, path))
    figure: Figure = Displayed.planned(row, path)
    return figure


class Outcome(NamedTuple):
    expectation: Expectation
    passed: bool
    actual: str
    assumptions: Sequence[str] = ()  # that the figure rests on

    @property
    def expected(self) -> str:
        key, _, text, *_ = self.expectation
        return f"{key} {text}" if text.startswith(tuple("<>!≤≥≠")) else f"{key} = {text}"

    def __str__(self) -> str:
        layer = self.expectation.layer
        return f"{f'{layer}: ' if layer else ''}expected {self.expected}, got {self.actual}"


def outcomes(report: Figures, expectations: Iterable[Expectation]) -> list[Outcome]:
    found = []
    for expectation in expectations:
        try:
            found += [_outcome(*pair) for pair in _subjects(report, expectation)]
        except SpecError as error:
            raise error.at(expectation.place) from None
    return found


def _subjects(report: Figures, expectation: Expectation) -> list[tuple[Figures, Expectation]]:
    """The rows that must meet it. If it is on the field and names no layer, every output must."""
    if expectation.layer is not None:
        return [(report.rows.find(expectation.layer), expectation)]
    key = EXPECTABLE.get(expectation.key.partition(".")[0])
    if key and key.topic == "field" and key.kind != "flag" and len(report.network.outputs) > 1:
        outputs = report.rows.outputs_of(report)
        return [(row, expectation._replace(layer=row.name)) for row in outputs]
    return [(report, expectation)]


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


def _outcome(row: Figures, expectation: Expectation) -> Outcome:
    key, condition, *_ = expectation
    if key == "rejected":
        row.need_known(key)
        check_names(row.network.graph, [expectation._replace(layer=None)])
        return rejection_outcome(expectation, None)
    if condition.milliseconds and f"{key}_ms" in PLANNED:
        # A stream may follow another input than the report does, at another rate.
        key, condition = f"{key}_ms", condition._replace(milliseconds=False)
    kind = EXPECTABLE[key.partition(".")[0]].kind
    actual, why_unknown, assumptions = figure_at(row, key)
    if kind in ("words", "text"):
        return _words_outcome(row, expectation, actual)
    values, shown = actual if isinstance(actual, list) else [actual], bare(actual) or "a scalar"
    if isinstance(condition.value, tuple):
        if kind == "axes" and condition.operator == "!=":
            _need_one_for_each(key, condition, values)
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
    if kind == "bytes" and 1024 <= (values[0].value or 0) < inf:
        shown += f" ({values[0].bound}{bytes_text(values[0].value)})"
    if key != expectation.key and not why_unknown:
        shown += " ms"
    if truth is not True and why_unknown:
        shown += f": {why_unknown}"
    elif truth is None and key in LACKS:
        shown += f", which does not prove it: {LACKS[key].reason.format('some operation')}"
    elif truth is None and (doubt := row.doubt_about(key)) and any(value.bound for value in values):
        layer = row.network.graph.nodes[doubt.node].name
        shown += f", which does not prove it: at {layer}, {doubt.reason}"
    return Outcome(expectation, truth is True, shown, assumptions)


def _need_one_for_each(key: str, pattern: Condition, values: Sequence[Value]) -> None:
    """Refuse a list of the wrong length, with which `!=` would always pass."""
    if ANY_AXES not in pattern.value and len(pattern.value) != len(values):
        raise SpecError(
            f"{key} has {counted(len(values), 'value')} here, not {len(pattern.value)}",
            fix="give one number for each position axis, or one for all",
        )


def _words_outcome(row: Figures, expectation: Expectation, actual: Value | list[Value]) -> Outcome:
    key, (comparison, wanted, _), *_ = expectation
    if isinstance(actual, Value):
        same = _is_named(row, key, actual.value, wanted)
        return Outcome(expectation, not actual.bound and same == (comparison == "="), bare(actual))
    words = [value.value for value in actual]
    if not isinstance(wanted, tuple):
        passed = _COMPARE[comparison](len(words), wanted)
    else:
        _need_known(row, key, wanted)
        if comparison == "=":
            passed = sorted(words) == sorted(wanted)
        else:
            # `!= holes` forbids holes, whatever else there is; `!= none` asks for anything.
            passed = set(words).isdisjoint(wanted) if wanted else bool(words)
    return Outcome(expectation, passed, bare(words) or "none")


def _need_known(row: Figures, key: str, words: Iterable[str]) -> None:
    """Refuse a misspelt word, with which `!=` would always pass."""
    from convcalc.analysis.lint.finding import WARNINGS

    for word in words:
        if key == "warnings" and word not in WARNINGS:
            raise unknown("warning code", word, WARNINGS)
        if key != "warnings" and word not in (one.name for one in row.inputs):
            row.rows.find(word)


def _is_named(row: Figures, key: str, actual: str | None, wanted: str | None) -> bool:
    if key == "type":
        return _is_of_type(row, wanted)
    if key == "dtype":
        return actual == dtype_of(wanted)
    if key == "global_from" and wanted is not None:
        _need_known(row, key, [wanted])
        return f"{actual}.".startswith(f"{wanted}.")
    return actual == wanted


def _is_of_type(row: Figures, wanted: str | None) -> bool:
    """Types are spelt as in a spec, so `conv` stands for Conv1d, Conv2d and Conv3d."""
    if row.type is None:
        raise SpecError("the whole network has no type", fix="name a layer, as with --layer")
    present = {str(one.type) for one in (*row.rows.layers, *row.rows.blocks)}
    name = str(wanted)
    if folded(name) == folded(row.type):
        return True
    if folded(name) in map(folded, present) and folded(name) not in BY_NAME:
        return False
    layer = find(name, tuple(present))
    return row.type in (layer.name, *(variant.name for variant in layer.variants.values()))


def names_of(graph: Graph) -> set[str]:
    """Of the layers, the blocks and the outputs."""
    names = {graph.nodes[index].name for index in graph.layers}
    names.update(f"outputs.{output.name}" for output in graph.outputs)
    for block in graph.blocks:
        names.update([block.name], (f"{block.name}.outputs.{one.name}" for one in block.outputs))
    return names


def check_names(graph: Graph, expectations: Iterable[Expectation]) -> None:
    """Refuse a name that is no layer or block. The network need not fit."""
    names = names_of(graph)
    for key, (comparison, wanted, _), _, layer, place in expectations:
        if layer is not None and layer not in names and layer.rpartition(".")[0] not in names:
            raise unknown("layer", layer, sorted(names)[:2000], place)
        if (key, comparison) == ("rejected", "!=") and wanted not in (True, False, *names):
            raise unknown("layer", wanted, sorted(names)[:2000], place)


def _all(truths: Sequence[Truth]) -> Truth:
    return False if False in truths else None if None in truths else True


def spelt_out(pattern: Sequence[Any], length: int) -> list[Any]:
    """With `...` replaced by as many `_` as make the pattern that long."""
    parts = list(pattern)
    if ANY_AXES in parts:
        index = parts.index(ANY_AXES)
        parts[index : index + 1] = [ANY] * (length - len(parts) + 1)
    return parts


def _matches(row: Figures, pattern: Condition, values: Sequence[Value]) -> Truth:
    conditions = spelt_out(pattern.value, len(values))
    truth: Truth = False
    if len(conditions) == len(values):
        pairs = zip(conditions, values, strict=True)
        truth = _all([_holds(row, wanted, value) for wanted, value in pairs if wanted != ANY])
    return truth if truth is None or pattern.operator == "=" else not truth


def _holds(row: Figures, condition: Condition, actual: Value) -> Truth:
    comparison, wanted, milliseconds = condition
    value, bound = in_milliseconds(row, actual) if milliseconds else actual
    if isinstance(value, Formula):
        raise depends_on_input(f"the size {value}")
    if holds_batch(wanted) and "N" in row.layout and isinstance(value, int | str):
        batch = row.network.input[row.layout.index("N")]
        wanted = at_batch([wanted], batch)[0] if isinstance(batch, int) else wanted
    if isinstance(wanted, Fraction) and isinstance(value, float):
        wanted = float(wanted)
    if bound == UNPROVEN or (holds_batch(value) and isinstance(wanted, int | float | Fraction)):
        return None
    if value is None and comparison not in ("=", "!="):
        return None
    if not bound or value is None:
        # The JSON report has null both for no figure and for an unbounded one.
        return None if bound else _COMPARE[comparison](inf if value is None else value, wanted)
    # A bound can only prove a comparison in its own direction: ≤5 proves <6, but never >2.
    toward = "<" if bound == "≤" else ">"
    proving = toward if comparison == "!=" else comparison
    return True if proving.startswith(toward) and _COMPARE[proving](value, wanted) else None
