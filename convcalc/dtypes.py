"""torch's dtypes by name, and their sizes in bytes."""

from __future__ import annotations

DEFAULT = "float32"
FLOATS = ("float32", "float64", "float16", "bfloat16")
ITEMSIZES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "complex64": 8,
    "complex128": 16,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
}
INDEX_BYTES = ITEMSIZES["int64"]
# What may follow a number of bytes.
BYTE_UNITS: dict[str, int] = {
    "B": 1,
    **{f"{letter}B": 1000**power for power, letter in enumerate("kMGT", 1)},
    **{f"{letter}iB": 1024**power for power, letter in enumerate("KMGT", 1)},
}


def has_gradients(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype
