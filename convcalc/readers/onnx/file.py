"""Loading a file without copying its weights, which are nearly all of it and are seldom needed."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from convcalc.errors import Place, SpecError
from convcalc.readers.onnx.values import Value, domain_of

OLDEST_OPSET = 9
_LENGTH_FOLLOWS = 2  # protobuf's wire type for messages, strings and bytes


class File(NamedTuple):
    model: onnx.ModelProto  # without its initializers
    initializers: dict[str, Value]
    opsets: dict[str, int]  # by domain; ONNX's own is ""


def load(path: str) -> File:
    try:
        with open(path, "rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        loaded = _parsed(data)
    except OSError as error:
        raise SpecError(f"cannot read it: {error.strerror}", Place(path)) from None
    except (DecodeError, IndexError, KeyError, TypeError, ValueError):
        loaded = None
    if loaded is None or not loaded.model.graph.output or not loaded.opsets:
        fix = "export or download it again; in a clone, run `git lfs pull`"
        raise SpecError("this is no ONNX model, or it is damaged or cut short", Place(path), fix)
    opset = loaded.opsets.get("", OLDEST_OPSET)
    if opset < OLDEST_OPSET and any(_changed_since(opset, n) for n in loaded.model.graph.node):
        raise SpecError(
            f"its opset is {opset}, and those from {OLDEST_OPSET} on are read",
            Place(path),
            "export it again, or raise its opset with onnx.version_converter",
        )
    return loaded


def _changed_since(opset: int, node: onnx.NodeProto) -> bool:
    known = onnx.defs.has(str(node.op_type), OLDEST_OPSET)
    return not known or onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset


def _parsed(data: memoryview) -> File:
    header, graphs = _taken_out(data, onnx.ModelProto.GRAPH_FIELD_NUMBER)
    model, initializers = onnx.ModelProto.FromString(header), {}
    for graph in graphs:
        rest, tensors = _taken_out(graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
        model.graph.MergeFromString(rest)
        for whole in tensors:
            description, raw = _taken_out(whole, onnx.TensorProto.RAW_DATA_FIELD_NUMBER)
            tensor = onnx.TensorProto.FromString(description)
            initializers[tensor.name] = stored(tensor, raw[-1] if raw else None)
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    opsets = {domain_of(one.domain): one.version for one in model.opset_import}
    return File(model, initializers, opsets)


def stored(tensor: onnx.TensorProto, raw: memoryview | None = None) -> Value:
    """An initializer. Its values are unknown if another file holds them."""
    shape, values = tuple(tensor.dims), None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if raw is not None and len(raw) == prod(shape) * dtype.itemsize:
        values = np.frombuffer(raw, dtype).reshape(shape)
    elif tensor.data_location != onnx.TensorProto.EXTERNAL:
        if raw is not None:  # several values are packed into a byte
            tensor.raw_data = bytes(raw)
        values = onnx.numpy_helper.to_array(tensor)
    return Value(tensor.name, shape, tensor.data_type, values=values, stored=True)


def _taken_out(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """A protobuf message without one of its fields, and each content that the field has."""
    rest, contents, kept_from = [], [], 0
    for key, start, content, end in _fields(message):
        if key == number << 3 | _LENGTH_FOLLOWS:
            rest.append(message[kept_from:start])
            contents.append(message[content:end])
            kept_from = end
    return b"".join([*rest, message[kept_from:]]), contents


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's key, and where it starts, where its content does, and where it ends."""
    start = 0
    while start < len(message):
        key, content = _varint(message, start)
        if key & 7 == _LENGTH_FOLLOWS:
            length, content = _varint(message, content)
            end = content + length
        else:
            end = content + {1: 8, 5: 4}[key & 7] if key & 7 else _varint(message, content)[1]
        if end > len(message) or key < 8:
            raise DecodeError
        yield key, start, content, end
        start = end


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number that starts there, and where it ends."""
    number = 0
    for index in range(10):
        byte = data[at + index]
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise DecodeError
