"""Runs one layer in real torch, from the user's arguments. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convcalc.analysis.fitting import Fitted
from convcalc.graph import Node
from convcalc.layers.declare import LayerType
from convcalc.shapes import Dim, N

Weights = dict[str, nn.Parameter]


class Ran(NamedTuple):
    output: Tensor
    states: dict[str, Tensor]
    weights: Weights


class Setup(NamedTuple):
    """How layers are run."""

    train: bool = False
    batch: int = 2  # what a free N stands for
    dtype: torch.dtype = torch.float32
    adapt: Callable[[nn.Module], Any] | None = None  # edits a new module, or returns its stand-in

    def sizes(self, shape: Sequence[Dim]) -> tuple[int, ...]:
        return tuple([self.batch if size == N else size for size in shape])


class TorchKit:
    """The `Kit` of real torch, for one call of one layer."""

    torch: Any = torch
    F: Any = nn.functional

    def __init__(
        self,
        layer: LayerType,
        arguments: Mapping[str, Any],
        inputs: Sequence[Tensor],
        time_axis: int | None,
        setup: Setup,
        shared: Weights,
    ) -> None:
        self.layer, self.arguments, self.inputs = layer, arguments, inputs
        self.setup, self.shared = setup, shared
        self.rank = inputs[0].dim() if inputs else 0
        self.layer_rank = layer.rank
        self.time_axis = None if time_axis is None else time_axis - self.rank
        self.weights: Weights = {}

    def module(self, *without: str, **changed: Any) -> Any:
        left_out = (*without, *self.layer.hidden)
        arguments = {name: value for name, value in self.arguments.items() if name not in left_out}
        return self._prepared(getattr(nn, self.layer.name)(**arguments | changed))

    def _prepared(self, module: Any) -> Any:
        if self.layer.hidden:  # a Lazy type
            module.initialize_parameters(self.inputs[0])
        module.to(self.setup.dtype).train(self.setup.train)
        for name, weight in list(module.named_parameters()):
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, self._kept(name, weight))
        stand_in = self.setup.adapt(module) if self.setup.adapt else None
        return module if stand_in is None else stand_in

    def _kept(self, name: str, weight: nn.Parameter) -> nn.Parameter:
        """The weight, or the shared one that takes its place."""
        self.weights[name] = self.shared.get(name, weight)
        if self.weights[name].shape != weight.shape:
            raise ValueError(f"{name} is {tuple(weight.shape)}, unlike the one that it shares")
        return self.weights[name]

    def sizes(self, shape: Sequence[Dim]) -> Any:
        return self.setup.sizes(shape)

    def ones(self, shape: Sequence[Dim]) -> Any:
        return torch.ones(self.sizes(shape), dtype=self.setup.dtype)

    def parameter(self, shape: Sequence[int]) -> Any:
        return self._kept("weight", nn.Parameter(self.ones(shape)))


def run_layer(
    layer: LayerType,
    arguments: Mapping[str, Any],
    inputs: Sequence[Tensor],
    time_axis: int | None,
    setup: Setup,
    shared: Weights | None = None,
) -> Ran:
    """Raises whatever torch raises. `shared` are the weights of the layer that this one shares."""
    if layer.integers == "no":
        inputs = [tensor.to(setup.dtype) for tensor in inputs]
    if arguments.get("inplace"):  # another layer may read the same tensor
        inputs = [tensor.clone() for tensor in inputs]
    kit = TorchKit(layer, arguments, inputs, time_axis, setup, shared or {})
    with torch.no_grad():
        result = layer.torch_form(kit, layer.complete(arguments), *inputs)
    output, *states = result if isinstance(result, tuple) else (result,)
    return Ran(output, dict(zip("hc", states, strict=False)), kit.weights)


def run_node(
    node: Node,
    fitted: Fitted,
    inputs: Sequence[Tensor],
    setup: Setup,
    shared: Weights | None = None,
    **changed: Any,
) -> Ran:
    """Of what was computed, this takes only the rank, the time axis and the inferred sizes."""
    arguments = {**node.args, **fitted.inferred, **changed}
    return run_layer(fitted.layer, arguments, inputs, fitted.time_axis, setup, shared)
