"""Figures and settings in the words of the table."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from math import inf
from typing import Any

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.shapes import Fitted
from convcalc.layers import kinds
from convcalc.layers.declare import INFERRED, REQUIRED, Param
from convcalc.report.open_input import has_formula
from convcalc.report.rows import Figures
from convcalc.report.values import bare, field_value
from convcalc.shapes import shape_text

OPEN = "?"  # stands for a figure that depends on an input that was not given
_WIDTHS_IN = ("in_channels", "in_features", "input_size", "num_embeddings")
_WIDTHS_OUT = ("out_channels", "out_features", "hidden_size", "embedding_dim")
_WIDTHS = (*_WIDTHS_IN, *_WIDTHS_OUT)
# They change no shape and no field, so they are the first to go where space is short.
_MINOR = ("bias", "inplace", "affine", "elementwise_affine", "dropout", "momentum", "scale")


def across(texts: Sequence[str], shorten: bool = True) -> str:
    """One figure for each axis, or a single one where they agree."""
    sign = " × " if any("–" in text or "/" in text for text in texts) else "×"
    return texts[0] if shorten and len(set(texts)) == 1 else sign.join(texts)


def sizes_text(shape: Sequence[object]) -> str:
    """A shape such as 1×3×8, or (N, C, L - 2) if it has formulas, where × would mean a product."""
    return f"({', '.join(map(str, shape))})" if has_formula(shape) else shape_text(shape)


def _number(field: Field, key: str) -> str:
    value, bound = field_value(field, key)
    if bound and value == inf:
        return "maybe global" if key == "rf" else "unknown"
    return bound + bare(value)


def span_text(field: Field) -> str:
    varies = field.rf_min != field.rf and not field.doubt
    return f"{field.rf_min}–{field.rf}" if varies else _number(field, "rf")


def spans_text(fields: Sequence[Field], shorten: bool = True) -> str:
    spans = [span_text(field) for field in fields]
    return across(spans, shorten or all(field.rf is None for field in fields))


def local_text(fields: Sequence[Field], shorten: bool = True) -> str:
    """The local field, or nothing where it equals the field or is not known."""
    unknown = any(field.listed and field.local_rf is None for field in fields)
    if unknown or all(field.rf == field.local_rf for field in fields):
        return ""
    return across([_number(field, "local_rf") for field in fields], shorten)


def rf_text(fields: Sequence[Field], shorten: bool = True) -> str:
    local = local_text(fields, shorten)
    return spans_text(fields, shorten) + (local and f" (local {local.replace('≤', 'at most ')})")


def field_text(row: Figures, shorten: bool = True) -> str:
    """As much of `rf_text` as is known."""
    if row.lacks("rf"):
        return OPEN
    whole = not (row.lacks("rf_min") or row.lacks("local_rf"))
    return rf_text(row.fields, shorten) if whole else across([_number(f, "rf") for f in row.fields])


def jump_text(fields: Sequence[Field], shorten: bool = True) -> str:
    return across([_jump(field) for field in fields], shorten)


def _jump(field: Field) -> str:
    return "?" if field.jump is None else "~" * bool(field.doubt) + str(field.jump)


def lookahead_text(field: Field) -> str:
    return _number(field, "lookahead") + (" causal" if field.causal() else "")


def duration_text(positions: float | Fraction, rate: float) -> str:
    return f"{float(positions * 1000 / rate):,.4f}".rstrip("0").rstrip(".") + " ms"


def settings_text(row: Figures, brief: bool = False) -> str:
    """The arguments that differ from their defaults, much as in the short form."""
    fitted = row.network.fitted[row.tensor.node]
    values = vars(fitted.args)
    if known := row.rows.open:
        inferred = known.inferred[row.tensor.node].items()
        values = values | {name: size if str(size).isalnum() else "?" for name, (size,) in inferred}
    widths = [str(values[name]) for name in _WIDTHS if name in values]
    words = ["→".join(widths)] if widths else []
    for param in fitted.layer.params:
        value = _one_if_alike(values[param.name]) if param.kind.per_axis else values[param.name]
        minor = param.name in _MINOR or param.kind in (kinds.NUMBER, kinds.PROBABILITY)
        left_out = param.name in _WIDTHS or param.default is INFERRED or (brief and minor)
        if value != param.default and not left_out:
            words.append(_setting(param, value, fitted))
    return " ".join(words)


def _one_if_alike(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value


def _setting(param: Param, value: Any, fitted: Fitted) -> str:
    if isinstance(value, str) or value is True:
        return param.name if value is True else value
    text = (
        "×".join(map(bare, value))
        if param.kind.per_axis and isinstance(value, tuple)
        else bare(value)
    )
    if param.letter:
        return param.letter + text
    if param.name in ("output_size", "size") and param.kind.per_axis:
        return f"to {text}"
    alone = param.variadic or (len(fitted.layer.params) == 1 and param.default is REQUIRED)
    return text if alone else f"{param.name}={text}"


def number_text(number: int | Fraction) -> str:
    if number >= 10**6:
        return f"{float(number):.1e}".replace("e+0", "e").replace("e+", "e").replace(".0e", "e")
    return f"{round(number):,}" if number >= 100 else f"{float(number):.3g}"
