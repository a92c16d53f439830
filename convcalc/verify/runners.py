"""Running a whole network in real torch, from its input up to one of its tensors."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from convcalc.analysis.network import Network
from convcalc.graph import Captured, TensorId
from convcalc.readers.torch import usercode
from convcalc.readers.torch.ghosts import tensors_in
from convcalc.readers.torch.state import preserved
from convcalc.verify import memory
from convcalc.verify.kit import RealLayer, Setup


class Runner(Protocol):
    dtypes: list[torch.dtype]  # those that the input may need, the likeliest first

    def shows(self, source: TensorId) -> bool:
        """Whether `run` can return that tensor."""

    def run(self, x: Tensor, source: TensorId) -> Tensor:
        """The same input always gives the same result, dropout included."""


@contextmanager
def runner_of(network: Network) -> Iterator[Runner]:
    if network.graph.captured is None:
        with torch.device("cpu"):
            yield LayerRunner(network)
        return
    # No mode of any kind is set here: it would turn off torch's fused transformer kernels.
    with _weights_that_pass_everything(network.graph.captured.module):
        yield ModuleRunner(network, network.graph.captured)


class LayerRunner:
    """A spec, as real layers that are built from the user's arguments."""

    def __init__(self, network: Network) -> None:
        self.nodes, setup = network.graph.nodes, Setup(network.graph.train, memory.BATCH)
        self.last_uses = memory.last_uses(network)
        self.layers: list[RealLayer] = []
        for node, fitted in zip(self.nodes, network.fitted, strict=False):
            shared = {} if node.shares is None else self.layers[node.shares].weights
            self.layers.append(RealLayer.of(node, fitted, setup, shared))
        has_ids = any(node.layer.integers == "need" for node in self.nodes)
        self.dtypes = [torch.long if has_ids else setup.dtype]

    def shows(self, source: TensorId) -> bool:
        return True

    def run(self, x: Tensor, source: TensorId) -> Tensor:
        tensors = {TensorId(0): x}
        for index, layer in enumerate(self.layers[1 : source.node + 1], 1):
            inputs = [tensors[read] for read in self.nodes[index].sources]
            if layer.setup.train:
                if not layer.weights:
                    layer(inputs)  # drawing its weights would change the dropout that follows
                torch.default_generator.manual_seed(index)
            ran = layer(inputs)
            for state, tensor in {"": ran.output, **ran.states}.items():
                tensors[TensorId(index, state)] = tensor
            for done in self.last_uses[index] if index < source.node else ():
                del tensors[done]
        return tensors[source]


class _Reached(BaseException):
    """Ends a run at the module that is being watched."""


class ModuleRunner:
    """A model's own forward. Of its inner tensors it can show those that a module returns."""

    def __init__(self, network: Network, captured: Captured) -> None:
        self.network, self.model, self.output = network, captured.module, captured.outputs[0].tensor
        graph, modules = network.graph, dict(self.model.named_modules())
        rows = [
            (TensorId(index), node.name)
            for index, node in enumerate(graph.nodes)
            if index in graph.layers
        ]
        rows += [(block.output, block.name) for block in graph.blocks]
        self.paths = {source: name for source, name in rows if _takes_hooks(modules.get(name))}
        own = chain(self.model.parameters(), self.model.buffers())
        first = next((tensor for tensor in own if tensor.is_floating_point()), torch.empty(0))
        self.dtypes, self.device = [first.dtype, torch.long], first.device

    def shows(self, source: TensorId) -> bool:
        return source == self.output or source in self.paths

    def run(self, x: Tensor, source: TensorId) -> Tensor:
        returned: list[Any] = []

        def watch(module: nn.Module, inputs: Any, result: Any) -> None:
            returned.append(result)
            raise _Reached

        with preserved(self.model) as (model, undo), usercode.prints_to_stderr(), torch.no_grad():
            _restore_later(model.buffers(), undo)
            random.seed(0)
            model.train(self.network.graph.train)
            if source != self.output:
                undo.enter_context(
                    model.get_submodule(self.paths[source]).register_forward_hook(watch)
                )
            with suppress(_Reached):
                returned.append(model(x.to(self.device, copy=True)))
            shape = Setup(batch=memory.BATCH).sizes(self.network.tensor(source).shape)
            tensors = list(tensors_in(returned[0]))
            return next((t for t in tensors if t.shape == shape), tensors[0]).to("cpu", copy=True)


def _takes_hooks(module: nn.Module | None) -> bool:
    """A ModuleList is never called, and TorchScript calls its modules out of Python's sight."""
    return module is not None and not (
        isinstance(module, nn.ModuleList | nn.ModuleDict) or hasattr(module, "original_name")
    )


@contextmanager
def _weights_that_pass_everything(model: nn.Module) -> Iterator[None]:
    """A field holds for any weights, so those that start at zero get other values for a while."""
    with ExitStack() as undo:
        for weight in _restore_later(model.parameters(), undo):
            if weight.requires_grad and not weight.any():
                weight.data.normal_(0, 0.1)
        yield


def _restore_later(tensors: Iterator[Any], undo: ExitStack) -> list[Tensor]:
    real = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor) and not tensor.is_meta]
    for tensor in real:
        undo.callback(tensor.data.copy_, tensor.detach().clone())
    return real
