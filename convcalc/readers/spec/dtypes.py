"""The dtypes that text gives to inputs, and to weights, where they must all agree."""

from __future__ import annotations

from convcalc.dtypes import DEFAULT, FLOATS, ITEMSIZES
from convcalc.errors import Place, SpecError, quoted, unknown
from convcalc.graph import Graph
from convcalc.layers.declare import LayerType
from convcalc.readers.spec.document import place_of

_ALIASES = {
    "None": DEFAULT,
    "float": DEFAULT,
    "double": "float64",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": DEFAULT,
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "cfloat": "complex64",
    "cdouble": "complex128",
}
DTYPES = tuple(ITEMSIZES)


def dtype_named(text: str) -> str:
    name = text.removeprefix("torch.")
    return _ALIASES.get(name, name)


def dtype_of(value: object) -> str:
    """torch's own name for the dtype of an input."""
    name = dtype_named(str(value).strip().lower())
    if name not in DTYPES:
        raise unknown("dtype", value, ("long", "float", *DTYPES), place_of(value))
    return name


def floats_of(value: object) -> str:
    """torch's own name for the dtype of a whole network."""
    name = dtype_named(str(value).strip().lower())
    if name not in FLOATS:
        problem = f"a network's dtype is one of {', '.join(FLOATS)}, not {quoted(value)}"
        fix = f"an input takes its own, as in -i 1,128:{name}" if name in DTYPES else None
        raise SpecError(problem, place_of(value), fix)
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

    def given_to(self, graph: Graph) -> Graph:
        """The graph with its layers' dtype, unless the request gave one.

        Pasted text that names no dtype says nothing, since print(model) leaves it out.
        """
        shown = self.first in ITEMSIZES and not (graph.pasted and self.first == DEFAULT)
        return graph._replace(dtype=graph.dtype or (self.first if shown else None))
