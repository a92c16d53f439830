"""Runs every layer on a dummy tensor, and sets its real figures beside the predicted ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Fitted, Rejection
from convcalc.graph import Node, TensorId
from convcalc.layers.declare import INFERRED, Call, cannot_rebuild
from convcalc.layers.kinds import Quirk
from convcalc.shapes import batch_axes, shape_text
from convcalc.verify import memory
from convcalc.verify.real_layers import Ran, RealLayer, Setup, Weights, complaint, token_ids
from convcalc.verify.results import Compared, LayerSizes, Progress, RealShape, Refused, Verification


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
        inputs = [run.tensors[source] for source in node.sources]
        run.tensors.clear()
        refused = _put_to_torch(node, rejection, inputs, run.setup, run.shared.get(node.shares, {}))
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
        self.last_uses = network.graph.last_uses()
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
        self.tensors = memory.still_needed(self.tensors, self.last_uses, index)
        return compared

    def _run(self, index: int) -> Ran:
        node, fitted = self.network.graph.nodes[index], self.network.fitted[index]
        inputs = [self.tensors[source] for source in node.sources]
        if fitted.layer.looks_up_ids:  # zero is an id in every vocabulary
            inputs = [torch.zeros_like(tensor) for tensor in inputs]
        if self.network.graph.frozen:  # a recording leaves out `.contiguous()`
            inputs = [tensor.contiguous() for tensor in inputs]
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


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, RealShape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _put_to_torch(
    node: Node, rejection: Rejection, inputs: Sequence[Tensor], setup: Setup, shared: Weights
) -> Refused:
    """What torch makes of the layer that convcalc rejects."""

    def refused(verdict: str, message: str) -> Refused:
        return Refused(node.name, rejection.call.layer.name, verdict, message)

    call = rejection.call
    if call.layer.torch_form is cannot_rebuild:
        return refused("unchecked", "it cannot be rebuilt in torch")
    if call.layer.looks_up_ids and isinstance(rejection.misfit, Quirk):
        return refused("unchecked", "the layers before it ran on floats, which it never takes")
    # N promises every batch size, and one of them may fit by coincidence.
    for batch in range(setup.batch, setup.batch + 1 + any(map(batch_axes, call.shapes))):
        outcome = _outcome(node, call, inputs, setup._replace(batch=batch), shared)
        if isinstance(outcome, str):
            return refused("confirmed", f"torch rejects it too, with {outcome}")
    shape = shape_text(outcome)
    if 0 in outcome:
        return refused("empty", f"torch gives an empty tensor, {shape}, which convcalc refuses")
    if isinstance(rejection.misfit, Quirk):
        return refused("quirk", f"torch lets it pass, as {shape}; convcalc refuses it on purpose")
    return refused("disagrees", f"convcalc rejects it, but torch gives {shape}")


def _outcome(
    node: Node, call: Call, inputs: Sequence[Tensor], setup: Setup, shared: Weights
) -> RealShape | str:
    """The output's shape if torch takes the layer in any reading, else its first complaint."""
    complaints = []
    for arguments in _readings(node, call, setup):
        try:
            with _Rationed(node.name):
                zeros = list(map(_zeros, inputs, map(setup.sizes, call.shapes)))
                ran = RealLayer(call.layer, arguments, call.time_axis, setup, shared)(zeros)
            return tuple(ran.output.shape)
        except Exception as error:
            complaints.append(complaint(node.name, error))
    return complaints[0]


def _zeros(like: Tensor, shape: RealShape) -> Tensor:
    """If the shape is that of `like`, so are the strides. A `view`, for one, depends on them."""
    return torch.zeros_like(like) if like.shape == shape else like.new_zeros(shape)


def _readings(node: Node, call: Call, setup: Setup) -> Iterator[Mapping[str, Any]]:
    """The arguments to try. For a size that was not yet inferred, that of each axis is tried."""
    settled = {**node.args, **call.inferred}
    unsettled = [p.name for p in call.layer.params if p.default is INFERRED]
    sizes = setup.sizes(call.shape) or (1,)
    likeliest_first = dict.fromkeys((*sizes[1:2], *reversed(sizes)))
    for size in likeliest_first if set(unsettled) - set(settled) else sizes[:1]:
        yield dict.fromkeys(unsettled, size) | settled


class _Rationed(TorchFunctionMode):
    """A rejected layer has no predicted weights, so they are counted as torch asks for them."""

    def __init__(self, layer: str) -> None:
        self.layer, self.bytes = layer, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones):
            self.bytes += func(*args, **kwargs | {"device": "meta"}).nbytes
            if self.bytes > memory.allowance():
                raise memory.too_large(self.layer, self.bytes, "fix that layer first")
        return func(*args, **kwargs)
