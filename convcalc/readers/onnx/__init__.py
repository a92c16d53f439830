"""ONNX files. The `onnx` package is imported only once one is opened, and torch never."""

from importlib.util import find_spec

from convcalc.errors import Place, SpecError
from convcalc.readers.origin import Origin


def open_onnx(path: str) -> Origin:
    if find_spec("onnx") is None:
        fix = "run `pip install onnx`, or `pip install '.[onnx]'` in a clone"
        raise SpecError("reading an ONNX file needs the onnx package", Place(path), fix)
    from convcalc.readers.onnx.model import OnnxModel

    return OnnxModel(path)
