"""Files that people have and convcalc does not read, each with the way on."""

from __future__ import annotations

import re
from typing import NamedTuple

from convcalc.errors import Place, SpecError
from convcalc.readers.origin import NeedsRunning

_HEAD = 2**16  # bytes that are searched
_TORCH = "give the model's code with --model FILE.py, or an ONNX file from torch.onnx.export"
_KERAS = (
    "give the code that builds it with --model FILE.py, or the ONNX file from"
    ' model.export("model.onnx", format="onnx")'
)
_CONVERT = "convert it to ONNX, and give the .onnx file"


class Format(NamedTuple):
    what: str
    way_on: str | None  # None: `--model` reads it
    start: bytes = b""  # a pattern that matches from the file's first byte
    suffixes: tuple[str, ...] = ()


def _line(pattern: bytes) -> bytes:
    return rb"(?:.*\n)?[ \t]*" + pattern


def _json_key(key: bytes) -> bytes:
    return rb'\s*\{.*"(?:' + key + rb')"\s*:'


# The first that matches is named.
_FORMATS = (
    Format("a saved Keras model", _KERAS, rb"\x89HDF", (".keras", ".h5", ".hdf5")),
    Format(
        "a TensorFlow model", f"{_CONVERT}: tf2onnx does that", rb"....TFL3", (".pb", ".tflite")
    ),
    Format("a file of weights alone", _TORCH, rb'....\0{4}\{"|GGUF', (".safetensors", ".gguf")),
    Format("a TorchScript file", _TORCH, rb"PK\x03\x04.*/code/__torch__", (".torchscript", ".ptl")),
    Format(
        "a torch checkpoint or TorchScript file, which could run code as it loads",
        _TORCH,
        rb"PK\x03\x04.*/data\.pkl|\x80[\x02-\x05]",
        (".pt", ".pth", ".pt2", ".ckpt", ".pkl", ".pth.tar"),
    ),
    Format(
        "a compiled model", "give the ONNX file that it was made from", b"", (".engine", ".trt")
    ),
    Format("a Core ML model", "give the model that it was converted from", b"", (".mlmodel",)),
    Format("a Caffe model", _CONVERT, _line(rb"layers? *\{"), (".prototxt", ".caffemodel")),
    Format("a Darknet config", _CONVERT, _line(rb"\[convolutional\]")),
    Format("an ONNX file under another name", "end its name in .onnx", rb"\x08[\x03-\x0f][\x12:]"),
    Format("a notebook", None, _json_key(b"cell_type|nbformat"), (".ipynb",)),
    Format("a Keras config", _KERAS, _json_key(b"class_name")),
    Format(
        "a Hugging Face config",
        "build the model in a script, with AutoModel.from_config, and give that with --model",
        _json_key(b"model_type|architectures"),
    ),
    Format(
        "a YOLO config, which leaves its blocks to YOLO's own code",
        "export the model, as in `yolo export model=best.pt format=onnx`, and give the .onnx file",
        _line(rb"backbone:.{0,500}\[[\s\[]*-1, *\d"),
    ),
    Format("Keras code", None, _line(rb"(?:>>> )?(?:import|from) +(?:tensorflow|keras)\b")),
)
# These list output shapes, but neither the layers' settings nor how they connect.
_SUMMARIES = (
    Format("a torchinfo summary", _TORCH, rb".*Layer \(type[ :](?:depth-idx|\(var_name)"),
    Format("a torchsummary table", _TORCH, rb".*Layer \(type\) +Output Shape.*\[-1, "),
    Format("a Keras summary", _KERAS, rb".*Layer \(type\)[^\n]*Output Shape"),
)


def refuse_known_format(data: bytes, file: str) -> None:
    """For a file that is no spec. Text that holds a torch Sequential is left to its reader."""
    head = data[:_HEAD]
    readable = b"\0" not in head and re.search(rb"nn\.Sequential\(|^Sequential\(\s+\(", head, re.M)
    for known in (*_FORMATS, *_SUMMARIES):
        by_content = known.start and not readable and re.match(known.start, head, re.DOTALL)
        if file.lower().endswith(known.suffixes) or by_content:
            if known.way_on is None:
                raise NeedsRunning(f"this is {known.what}, which has to run", Place(file))
            lacks = ": it shows neither settings nor connections" * (known in _SUMMARIES)
            problem = f"convcalc does not read {known.what}{lacks}"
            raise SpecError(problem, Place(file), known.way_on)
