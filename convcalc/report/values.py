"""One value of a report by its key, with whether it is only a bound."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import inf
from typing import Any, NamedTuple

from convcalc.analysis.fields.figures import Field
from convcalc.errors import SpecError, quoted, unknown
from convcalc.keys import KEYS, LACKS
from convcalc.layers import folded
from convcalc.report.open_input import depends_on_input, has_formula
from convcalc.report.rows import Figures, plain

UNPROVEN = "?"
_BY_SPELLING = {folded(name): name for name in KEYS}


class Value(NamedTuple):
    """An unbounded figure is infinite."""

    value: Any
    bound: str = ""  # ≤, ≥ or UNPROVEN, where the true value is not known

    def __str__(self) -> str:
        if self.bound == UNPROVEN or (self.bound and self.value in (inf, None)):
            return "unknown"
        return self.bound + bare(self.value)


def bare(value: Any) -> str:
    """A value as `--get` prints it."""
    if isinstance(value, Value):
        return str(value)
    if isinstance(value, list | tuple):
        return ",".join(map(bare, value))
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or value == -inf:
        return "none"
    if isinstance(value, float):
        return "global" if value == inf else repr(value).removesuffix(".0")
    return str(value)


def field_value(field: Field, key: str) -> Value:
    value = plain(getattr(field, key))
    if value is None and key not in ("jump", "start"):
        value = -inf if field.rf == 0 else inf
    if key == "local_rf" and field.listed and field.rf is None:
        return Value(value, UNPROVEN)  # listing cannot tell which layers are the axis-wide ones
    return Value(value, (KEYS[key].bound or UNPROVEN) if field.doubt else "")


def value_at(row: Figures, path: str) -> Value | list[Value]:
    """The value at a key such as `rf`, `output.1` or `state.h`."""
    head, _, rest = path.strip().partition(".")
    key = _BY_SPELLING.get(folded(head))
    if key is None:
        raise unknown("key", head, KEYS)
    found = _whole(row, key)
    if isinstance(found, Mapping):
        name = next((name for name in found if f"{rest}.".startswith(f"{name}.")), None)
        if name is None:
            if not found:
                raise SpecError(
                    f"{row.name or 'the network'} has no {key}", fix="name a layer that has"
                )
            names = [f"{key}.{name}" for name in found]
            if not rest:
                raise SpecError(f"{key} needs a name", fix=f"write {' or '.join(names[:8])}")
            raise unknown("key", path, names)
        found, rest = _each(found[name]), rest[len(name) + 1 :]
    if not rest:
        return found
    indices = range(-len(found), len(found)) if isinstance(found, list) else ()
    if not isinstance(found, list) or rest not in map(str, indices):
        fix = f"use an index from 0 to {len(found) - 1}" if indices else None
        raise SpecError(f"{key} has no entry {quoted(rest)}", fix=fix)
    return found[int(rest)]


def _each(values: Iterable[Any]) -> list[Value]:
    return [Value(value) for value in values]


def _whole(row: Figures, key: str) -> Value | list[Value] | Mapping[str, Any]:
    kind = KEYS[key].kind
    row.need_known(key)
    if KEYS[key].topic == "field":
        _refuse_a_guess(row, key)
    if kind in ("axes", "duration") or key == "causal":
        return _figure(row, key)
    if key == "global_from":
        return Value(row.global_from, UNPROVEN if any(f.doubt for f in row.fields) else "")
    if key in LACKS:
        return Value(getattr(row, key), "" if getattr(row, LACKS[key].flag) else KEYS[key].bound)
    if key == "from":
        return _each(map(row.network.graph.name_of, row.sources))
    if key == "warnings":
        own = (one for one in row.rows.all_findings if one.is_warning and one.node in row.nodes)
        return _each(dict.fromkeys(warning.code for warning in own))
    if key == "inputs":
        return {one.name: one.shape for one in row.inputs}
    if key == "outputs":
        return {one.name: row.rows.shape(one.tensor) for one in row.returned}
    value = getattr(row, key)
    return _each(value) if kind == "shape" else value if kind == "shapes" else Value(value)


def _refuse_a_guess(row: Figures, key: str) -> None:
    """Refuse a figure that another possible layout of the input would change."""

    def figure(field: Field) -> Any:
        if key == "causal":
            return field.causal()
        if key in ("exact", "listed", "local_lookahead"):
            return field.numbers()
        return getattr(field, key.removesuffix("_ms")), bool(field.doubt)

    if key == "causal" and row.causal is False:
        return  # one certain leak settles it
    of_time = key == "causal" or KEYS[key].kind == "duration"
    covered = row.timed if key == "causal" else [(row.network, row.tensor)]
    for network, tensor in covered:
        if network.disputed(tensor, figure, of_time):
            raise network.needs_layout(key)


def _figure(row: Figures, key: str) -> Value | list[Value]:
    time = row.network.time
    if key == "causal" and row.timed:
        return Value(row.causal, UNPROVEN if row.causal is None else "")
    if time is None:
        raise SpecError(
            f"there is no {key}: the input, of layout {row.layout or 'none'}, has no position axis",
            fix="if one axis is a position, say so with a layout such as NL",
        )
    if key == "local_lookahead":
        return [
            Value(ahead, UNPROVEN if ahead is None else KEYS[key].bound * bool(field.doubt))
            if field.rf != 0
            else field_value(field, "lookahead")
            for field, ahead in zip(row.fields, row.local_lookahead, strict=True)
        ]
    if KEYS[key].kind == "axes":
        return [field_value(field, key) for field in row.fields]
    return in_milliseconds(row, field_value(row.fields[time], key.removesuffix("_ms")))


def in_milliseconds(row: Figures, positions: Value) -> Value:
    rate = row.network.rate
    if rate is None:
        raise SpecError("milliseconds need a rate", fix="add `rate: 16000` to the spec, or --rate")
    return (
        positions
        if positions.value is None
        else positions._replace(value=positions.value * 1000 / rate)
    )


def _first_lacking(row: Figures, key: str) -> Figures:
    """The first of a row's layers that makes a cost only a bound."""
    layers: Iterable[Figures] = map(row.rows.layer, row.nodes)
    return next(layer for layer in layers if not getattr(layer, LACKS[key].flag))


def exact_value(row: Figures, path: str) -> Any:
    """The value for a script, which must never take a bound for the figure."""
    found = value_at(row, path)
    key = _BY_SPELLING.get(folded(path.strip()))
    if isinstance(found, Value) and found.bound and key in LACKS:
        layer = _first_lacking(row, key)
        raise SpecError(
            f"{key} is not known exactly ({found}): {LACKS[key].reason.format(layer.name)}",
            layer.place,
            "ask about another layer with --layer, or read the bound from --format json",
        )
    values = found if isinstance(found, list) else [found]
    if has_formula([value.value for value in values]):
        raise depends_on_input(f"{path} ({bare(found)})")
    bounded = any(value.bound for value in values)
    doubt = row.doubt_about(folded(path)) if bounded else None
    if bounded and not doubt:
        raise SpecError(
            f"{path} is not known: the reads were listed one by one, which shows no local field",
            fix="ask about a layer before the field becomes global, with --layer",
        )
    if doubt:
        node = row.network.graph.nodes[doubt.node]
        raise SpecError(
            f"{path} is not known exactly ({bare(found)}): at {node.name}, {doubt.reason}",
            node.place,
            "ask about an earlier layer with --layer, or read the bound from --format json",
        )
    return [entry.value for entry in found] if isinstance(found, list) else found.value
