"""Runs one layer in real torch, from the user's arguments. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convcalc.analysis.shapes import Fitted
from convcalc.errors import SpecError
from convcalc.graph import Graph, Node, TensorId
from convcalc.layers.declare import LayerType
from convcalc.shapes import Dim, at_batch
from convcalc.verify import memory

Weights = dict[str, nn.Parameter]


class Ran(NamedTuple):
    output: Tensor
    states: dict[str, Tensor]
    weights: Weights

    def tensors(self, node: int) -> dict[TensorId, Tensor]:
        named = {"": self.output, **self.states}
        return {TensorId(node, state): tensor for state, tensor in named.items()}


def token_ids(graph: Graph) -> set[TensorId]:
    """The tensors that an Embedding looks up, and all that they are made from."""
    ids: set[TensorId] = set()
    for index in reversed(graph.layers):
        if graph.nodes[index].layer.looks_up_ids or TensorId(index) in ids:
            ids.update(graph.nodes[index].sources)
    return ids


class Setup(NamedTuple):
    """How layers are run."""

    train: bool = False
    batch: int = 2  # what a free N stands for
    dtype: torch.dtype = torch.float32

    def sizes(self, shape: Sequence[Dim]) -> tuple[int, ...]:
        return at_batch(shape, self.batch)


def complaint(layer: str, error: Exception) -> str:
    """What torch raised, in one line. Running out of memory is no verdict on the layer."""
    if isinstance(error, SpecError):
        raise error
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        raise memory.exhausted(layer) from None
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


class RealLayer:
    """A layer in real torch, and the `Backend` that its torch form is given.

    Its module and weights are made on the first call, and serve for every later one.
    """

    torch: Any = torch
    F: Any = nn.functional

    def __init__(
        self,
        layer: LayerType,
        arguments: Mapping[str, Any],
        time_axis: int | None,
        setup: Setup,
        shared: Weights,
    ) -> None:
        """`shared` are the weights of the layer that this one shares."""
        self.layer, self.arguments, self.setup, self.shared = layer, arguments, setup, shared
        self.layer_rank, self._time_axis = layer.rank, time_axis
        self.weights: Weights = {}
        self._inputs: Sequence[Tensor] = ()
        self._module: nn.Module | None = None

    @classmethod
    def of(cls, node: Node, fitted: Fitted, setup: Setup, shared: Weights) -> RealLayer:
        """It takes only the rank, the time axis and inferred sizes from the analysis it checks."""
        return cls(fitted.layer, {**node.args, **fitted.inferred}, fitted.time_axis, setup, shared)

    def __call__(self, inputs: Sequence[Tensor]) -> Ran:
        """Raises whatever torch raises."""
        if not (self.layer.keeps_integers or self.layer.looks_up_ids):
            inputs = [tensor.to(self.setup.dtype) for tensor in inputs]
        if self.arguments.get("inplace"):  # another layer may read the same tensor
            inputs = [tensor.clone() for tensor in inputs]
        self._inputs = inputs
        with torch.no_grad():
            result = self.layer.torch_form(self, self.layer.complete(self.arguments), *inputs)
        self._inputs = ()
        output, *states = result if isinstance(result, tuple) else (result,)
        return Ran(output, dict(zip(self.layer.states, states, strict=False)), self.weights)

    @property
    def rank(self) -> int:
        return self._inputs[0].dim() if self._inputs else 0

    @property
    def time_axis(self) -> int | None:
        return None if self._time_axis is None else self._time_axis - self.rank

    def module(self, *without: str, **changed: Any) -> Any:
        if self._module is None:
            left_out = (*without, *self.layer.hidden)
            arguments = {k: value for k, value in self.arguments.items() if k not in left_out}
            self._module = self._prepared(getattr(nn, self.layer.name)(**arguments | changed))
        return self._module

    def _prepared(self, module: Any) -> Any:
        if self.layer.hidden:  # a Lazy type
            module.initialize_parameters(self._inputs[0])
        module.to(self.setup.dtype).train(self.setup.train)
        for name, weight in list(module.named_parameters()):
            owner, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(owner), leaf, self._kept(name, weight))
        return module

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
