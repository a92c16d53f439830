"""An ONNX file's predicted shapes, beside those that onnxruntime gives."""

from __future__ import annotations

import numpy as np
import onnxruntime

from convcalc.analysis.network import Network
from convcalc.errors import Place, SpecError
from convcalc.graph import Exported, TensorId
from convcalc.shapes import at_batch
from convcalc.verify import memory
from convcalc.verify.results import Compared, LayerSizes, Refused, Verification
from convcalc.verify.sessions import Runnable, complaint


def compare(network: Network, exported: Exported) -> Verification:
    """Covers each row that is a tensor of the file. Appended layers stay unchecked."""
    graph, file = network.graph, Runnable(exported)
    shapes = {one.name: at_batch(one.shape or (), memory.BATCH) for one in graph.inputs}
    inputs = list(map(np.ones, shapes.values(), file.dtypes))
    rows = range(len(graph.inputs), len(network.fitted))
    names = {i: exported.tensors[TensorId(i)] for i in rows if TensorId(i) in exported.tensors}
    real: dict[int, LayerSizes] = {}
    failure = None
    if names:
        session = file.session(list(names.values()), shapes_only=True)
        try:
            for index, shape in zip(names, session.run(inputs), strict=True):
                real[index] = LayerSizes(tuple(shape.tolist()), {}, 0, {})
        except Exception as error:
            failure = complaint(error)
    if failure and any(dtype.kind != "f" for dtype in file.dtypes):  # ids and lengths have meaning
        problem = f"on dummy values onnxruntime raises {failure}"
        raise SpecError(problem, Place(exported.path), "leave out --verify")
    layers = []
    for index in rows:
        node, fitted = graph.nodes[index], network.fitted[index]
        if index in names or node.place != Place(exported.path):
            predicted = LayerSizes(at_batch(fitted.output.shape, memory.BATCH), {}, 0, {})
            raised = failure if index == max(names, default=None) else None
            layers.append(
                Compared(node.name, fitted.layer.name, predicted, real.get(index), raised)
            )
    refused = None
    if rejection := network.rejection:
        node = graph.nodes[rejection.index]
        refused = Refused(node.name, node.layer.name, "unchecked", "it is not in the file")
        if node.place == Place(exported.path):
            session = file.session(file.outputs, shapes_only=True)
            try:
                session.run(inputs)
                verdict, message = "disagrees", "convcalc rejects it, but onnxruntime runs the file"
            except Exception as error:
                verdict, message = "confirmed", f"onnxruntime fails too: {complaint(error)}"
            refused = refused._replace(verdict=verdict, message=message)
    params = sum(
        f.params for n, f in zip(graph.nodes, network.fitted, strict=False) if n.shares is None
    )
    version = str(onnxruntime.__version__)
    return Verification(
        version, shapes, False, layers, (params, None), refused, None, "onnxruntime"
    )
