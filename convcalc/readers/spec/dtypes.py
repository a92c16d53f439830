"""The dtypes that text gives to inputs, and to weights, where they must all agree."""

from __future__ import annotations

from convcalc.errors import Place, SpecError, quoted, unknown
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


def dtype_named(text: str) -> str:
    name = text.removeprefix("torch.")
    return _ALIASES.get(name, name)


def dtype_of(value: object) -> str:
    """torch's own name for the dtype of an input."""
    name = dtype_named(str(value).strip().lower())
    if name not in DTYPES:
        raise unknown("dtype", value, ("long", "float", *DTYPES), place_of(value))
    return name


class OneDtype:
    """Refuses weights of a second dtype, which torch rejects unless something casts between."""

    def __init__(self) -> None:
        self.first: str | None = None

    def add(self, layer: LayerType, dtype: str, place: Place | None) -> None:
        if not layer.strict_dtype:
            return
        self.first = self.first or dtype
        if dtype != self.first:
            raise SpecError(
                f"this {layer.name} has weights of dtype {quoted(dtype)}, and an earlier layer of"
                f" {quoted(self.first)}: torch rejects that unless something casts between them",
                place,
                "give all layers one dtype, or none",
            )
