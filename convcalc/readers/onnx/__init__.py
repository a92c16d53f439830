"""ONNX files. The `onnx` package is imported only once one is opened, and torch never."""

from convcalc.errors import Place, SpecError
from convcalc.readers.origin import Origin


def open_onnx(path: str) -> Origin:
    raise SpecError("ONNX files cannot be read yet", Place(path))
