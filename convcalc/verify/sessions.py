"""Running an ONNX file in onnxruntime, with no custom operators and no other file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod, sqrt
from typing import Any

import numpy as np
import onnx
import onnxruntime

from convcalc.errors import Place, SpecError
from convcalc.graph import Exported
from convcalc.readers.onnx.values import Array
from convcalc.readers.onnx.walking import names_read
from convcalc.verify import memory


def complaint(error: Exception) -> str:
    """The first line, without the runtime's error code."""
    return str(error).partition("\n")[0].split(" : ")[-1]


class Runnable:
    """The file, changed so that it takes inputs of any shape."""

    def __init__(self, exported: Exported) -> None:
        self.exported = exported
        self.model = onnx.load(exported.path, "protobuf", load_external_data=False)
        graph, random = self.model.graph, np.random.default_rng(0)
        weights = {tensor.name for tensor in graph.initializer}
        tensors = list(_tensors_in(self.model))
        if (needed := memory.FLOAT_BYTES * sum(prod(t.dims) for t in tensors)) > memory.allowance():
            raise memory.too_large("its weights", needed, "verify a smaller model")
        self.lacks_weights = False
        for tensor in tensors:
            external = tensor.data_location == onnx.TensorProto.EXTERNAL
            self.lacks_weights |= external
            # A field holds for any weights, so those that start at zero get other values too.
            if external or (tensor.name in weights and _is_untrained(tensor)):
                tensor.CopyFrom(onnx.numpy_helper.from_array(_noise(tensor, random), tensor.name))
        types = {one.name: one.type.tensor_type.elem_type for one in graph.input}
        self.dtypes = [onnx.helper.tensor_dtype_to_np_dtype(types[n]) for n in exported.inputs]
        self.outputs = [one.name for one in graph.output]
        for one in graph.input:
            if one.name in exported.inputs:
                one.type.tensor_type.ClearField("shape")
        del graph.value_info[:]

    def session(self, wanted: Sequence[str], shapes_only: bool = False) -> Session:
        """For those tensors, or only their shapes. It runs no node that they do not need."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph, needed, nodes = model.graph, set(wanted), []
        for node in reversed(self.model.graph.node):
            if needed.intersection(node.output):
                needed.update(names_read(node))
                nodes.append(node)
        del graph.node[:], graph.output[:]
        graph.node.extend(reversed(nodes))
        for index, name in enumerate(wanted):
            result = f"convcalc result {index}"
            operator = "Shape" if shapes_only else "Identity"
            graph.node.append(onnx.helper.make_node(operator, [name], [result]))
            graph.output.append(onnx.helper.make_empty_tensor_value_info(result))
        return Session(model, self.exported)


class Session:
    def __init__(self, model: onnx.ModelProto, exported: Exported) -> None:
        self.inputs, options = exported.inputs, onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # The optimiser would put its own predictions in place of the shapes.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:
            problem = f"onnxruntime cannot load it: {complaint(error)}"
            raise SpecError(problem, Place(exported.path), "leave out --verify") from None

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return list(self.session.run(None, dict(zip(self.inputs, inputs, strict=True))))


def _tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """At any depth: branches, functions and attributes hold tensors too."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(inner)


def _is_untrained(tensor: onnx.TensorProto) -> bool:
    is_weight = tensor.data_type == onnx.TensorProto.FLOAT and prod(tensor.dims) > 1
    return is_weight and not onnx.numpy_helper.to_array(tensor).any()


def _noise(tensor: onnx.TensorProto, random: np.random.Generator) -> Array:
    """Weights that keep a signal at about its size. A vector may be a variance, so is positive."""
    shape, dtype = tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.kind != "f":
        return np.ones(shape, dtype)
    values = np.asarray(random.random(shape, np.float32))
    if len(shape) > 1:
        values = (values - 0.5) * sqrt(12 / max(prod(shape[1:]), 1))
    return values.astype(dtype)
