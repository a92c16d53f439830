"""What the onnx package can tell of one node: its results' shapes, and their values if fixed."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx

from convcalc.readers.onnx.arithmetic_rules import POINTWISE
from convcalc.readers.onnx.values import Array, Op, Value, domain_of

_SETTING = 64  # no operand that decides a shape has more entries
# Operators whose cost is near the size of their operands and results, so that folding is cheap.
_CHEAP = """Cast CastLike Clip Concat ConstantOfShape CumSum DequantizeLinear Expand EyeLike Flatten
    Gather GatherElements GatherND MatMul NonZero OneHot Pad QuantizeLinear Range ReduceL2 ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape ScatterND Sigmoid Slice Softmax Split
    Squeeze Tanh Tile Transpose Trilu Unsqueeze"""
FOLDED = frozenset((*_CHEAP.split(), *POINTWISE))


def inferred(
    op: Op, operands: Sequence[Value], opsets: Mapping[str, int]
) -> dict[str, onnx.TypeProto]:
    """The types of the results, as far as ONNX knows the operator and takes these operands."""
    types = {v.name: onnx.helper.make_tensor_type_proto(v.dtype, v.shape) for v in operands}
    data = {
        value.name: onnx.numpy_helper.from_array(value.values)
        for value in operands
        if value.values is not None and value.size <= _SETTING
    }
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    with suppress(
        onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError
    ):
        schema = onnx.defs.get_schema(op.type, op.opset, domain_of(op.node.domain))
        return onnx.shape_inference.infer_node_outputs(schema, op.node, types, data, None, imports)
    return {}


def sizes_of(kind: onnx.TypeProto | None) -> list[int | str] | None:
    """Each axis's size, or else its name, which may be empty. None if the rank is open too."""
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param)
        for dim in kind.tensor_type.shape.dim
    ]


def evaluated(op: Op, opsets: Mapping[str, int]) -> list[Array] | None:
    """By ONNX's reference implementation. None if that cannot run the node."""
    from onnx.reference import ReferenceEvaluator

    if op.type.endswith("uantizeLinear"):  # it has only their later forms, which cover the earlier
        opsets = {"": max(op.opset, 19)}
    feeds = {value.name: value.known() for value in op.operands}
    inputs = [onnx.helper.make_empty_tensor_value_info(name) for name in feeds]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in op.node.output]
    graph = onnx.helper.make_graph([op.node], "node", inputs, outputs)
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(map(np.asarray, ReferenceEvaluator(graph, dict(opsets)).run(None, feeds)))
    return None
