"""The dtypes that text gives its weights. They change no figure, but must agree."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from convcalc.errors import Place, SpecError, quoted, unknown
from convcalc.layers import FAMILIES
from convcalc.layers.declare import LayerType
from convcalc.readers.spec.document import place_of

DEFAULT = "float32"
_ALIASES = {
    "None": DEFAULT,
    "float": DEFAULT,
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "cfloat": "complex64",
    "cdouble": "complex128",
}
DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
# Other layers have no weights, or take several dtypes together as the norms do.
_NEED_ONE = {
    layer.name
    for family in ("Convolution", "Dense", "Recurrence", "Attention")
    for layer in FAMILIES[family]
    if any(param.name in ("bias", "embedding_dim") for param in layer.params)
}


def dtype_named(text: str) -> str:
    name = text.removeprefix("torch.")
    return _ALIASES.get(name, name)


def dtype_of(value: object) -> str:
    """torch's own name for the dtype of an input."""
    name = dtype_named(str(value).strip().lower())
    if name not in DTYPES:
        raise unknown("dtype", value, ("long", "float", *DTYPES), place_of(value))
    return name


def dtype_among(keywords: Iterable[ast.keyword]) -> str:
    given = (dtype_named(ast.unparse(word.value)) for word in keywords if word.arg == "dtype")
    return next(given, DEFAULT)


class OneDtype:
    """Refuses weights of a second dtype, which torch rejects unless something casts between."""

    def __init__(self) -> None:
        self.first: str | None = None

    def add(self, layer: LayerType, dtype: str, place: Place | None) -> None:
        if layer.name not in _NEED_ONE:
            return
        self.first = self.first or dtype
        if dtype != self.first:
            raise SpecError(
                f"this {layer.name} has weights of dtype {quoted(dtype)}, and an earlier layer of"
                f" {quoted(self.first)}: torch rejects that unless something casts between them",
                place,
                "give all layers one dtype, or none",
            )
