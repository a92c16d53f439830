"""Runs every layer on a dummy tensor, and sets its real figures beside the predicted ones."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Fitted
from convcalc.graph import TensorId
from convcalc.layers.declare import cannot_rebuild
from convcalc.verify import memory
from convcalc.verify.kit import Ran, RealLayer, Setup, Weights, token_ids
from convcalc.verify.rejection import complaint, confirm
from convcalc.verify.results import Compared, LayerSizes, Progress, Sizes, Verification


def compare(network: Network, progress: Progress | None) -> Verification:
    run = _Run(network)
    layers = []
    for index in range(len(network.graph.inputs), len(network.fitted)):
        if progress:
            progress("running layers", index, len(network.fitted))
        layers.append(run.layer(index))
    refused = None
    if rejection := network.rejection:
        node = network.graph.nodes[rejection.index]
        types = [run.tensors[source].dtype for source in node.sources]
        run.tensors.clear()
        refused = confirm(node, rejection, types, run.setup, run.shared.get(node.shares, {}))
    pairs = zip(network.graph.nodes[network.graph.layers.start :], layers, strict=False)
    predicted = sum(layer.predicted.params for node, layer in pairs if node.shares is None)
    counted = all(layer.real or not layer.predicted.params for layer in layers)
    return Verification(
        str(torch.__version__),
        {one.name: run.setup.sizes(one.shape or ()) for one in network.graph.inputs},
        run.setup.train,
        layers,
        (predicted, run.params if counted else None),
        refused,
    )


class _Run:
    """Holds only the tensors and weights that a later layer needs."""

    def __init__(self, network: Network) -> None:
        self.network, nodes = network, network.graph.nodes
        self.setup = Setup(network.graph.train, memory.BATCH)
        self.last_uses = memory.last_uses(network)
        self.shared: dict[int | None, Weights] = {node.shares: {} for node in nodes}
        self.params = 0
        self.ids = token_ids(network.graph)
        self.tensors: dict[TensorId, Tensor] = {}
        for index in range(len(network.graph.inputs)):
            self._stand_in(TensorId(index))

    def layer(self, index: int) -> Compared:
        node, fitted = self.network.graph.nodes[index], self.network.fitted[index]
        compared = Compared(node.name, fitted.layer.name, _predicted(fitted, self.setup))
        if fitted.layer.torch_form is not cannot_rebuild:
            try:
                compared = compared._replace(real=_real(self._run(index)))
            except Exception as error:
                compared = compared._replace(error=complaint(node.name, error))
        if not compared.agrees:
            # Going on from the predicted shapes, one fault is reported once.
            for state in ("", *fitted.states):
                self._stand_in(TensorId(index, state))
        for source in self.last_uses[index]:
            del self.tensors[source]
        return compared

    def _run(self, index: int) -> Ran:
        node, fitted = self.network.graph.nodes[index], self.network.fitted[index]
        inputs = [self.tensors[source] for source in node.sources]
        if fitted.layer.integers == "need":  # zero is an id in every vocabulary
            inputs = [torch.zeros_like(tensor) for tensor in inputs]
        shared = self.shared[node.shares]
        ran = RealLayer.of(node, fitted, self.setup, shared)(inputs)
        self.tensors |= ran.tensors(index)
        self.params += sum(w.numel() for name, w in ran.weights.items() if name not in shared)
        if index in self.shared:
            self.shared[index] = ran.weights
        return ran

    def _stand_in(self, source: TensorId) -> None:
        tensor = self.network.tensor(source)
        dtype = torch.int64 if source in self.ids and tensor.raw else self.setup.dtype
        try:
            self.tensors[source] = torch.zeros(self.setup.sizes(tensor.shape), dtype=dtype)
        except RuntimeError:
            raise memory.exhausted("a dummy tensor") from None


def _predicted(fitted: Fitted, setup: Setup) -> LayerSizes:
    states = {name: setup.sizes(tensor.shape) for name, tensor in fitted.states.items()}
    return LayerSizes(setup.sizes(fitted.output.shape), states, fitted.params, fitted.fit.weights)


def _real(ran: Ran) -> LayerSizes:
    params = sum(weight.numel() for weight in ran.weights.values())
    return LayerSizes(tuple(ran.output.shape), _sizes(ran.states), params, _sizes(ran.weights))


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, Sizes]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
