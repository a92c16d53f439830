"""Small ONNX files, written by hand or exported from torch."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT


def node(operator, inputs, output="y", **attributes):
    return helper.make_node(operator, inputs.split(","), output.split(","), **attributes)


def save(path, nodes, shape, opset=19, output_shape=None, **constants):
    """A file from `x` to `y`. Lists of floats become float32."""
    arrays = {name: np.asarray(values) for name, values in constants.items()}
    tensors = [
        numpy_helper.from_array(a.astype(np.float32) if a.dtype == float else a, name)
        for name, a in arrays.items()
    ]
    x, y = (
        helper.make_tensor_value_info(name, FLOAT, sizes)
        for name, sizes in (("x", shape), ("y", output_shape))
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("custom", 1)]
    graph = helper.make_graph(nodes, "net", [x], [y], tensors)
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=9), path)
    return path


def need_exporter(dynamo):
    if dynamo and torch.__version__ < "2.9":
        pytest.skip("this torch has only a preview of the newer exporter")


def export(model, example, path, dynamo=False, **options):
    need_exporter(dynamo)
    if torch.__version__ >= "2.9":
        options["dynamo"] = dynamo
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (example,), path, verbose=False, **options)
    return path
