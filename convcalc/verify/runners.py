"""Running a whole network in torch or onnxruntime, from its inputs up to one of its tensors."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from itertools import chain
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from convcalc import limits
from convcalc.analysis.fitting import shapes_of
from convcalc.analysis.network import Network
from convcalc.errors import SpecError
from convcalc.graph import Captured, Exported, TensorId
from convcalc.layers.declare import cannot_rebuild
from convcalc.readers.torch import usercode
from convcalc.readers.torch.forward import named_tensors
from convcalc.readers.torch.state import preserved
from convcalc.readers.torch.undrawn import draw
from convcalc.shapes import Shape, batch_axes, elements, per_sample, shape_text
from convcalc.verify import memory
from convcalc.verify.real_layers import RealLayer, Setup, complaint, token_ids

# What an activation and a layer cost to run, in MACs.
_ELEMENT_COST, _LAYER_COST = 30, 2_000_000
_COSTLY = 10**8
TOO_LARGE = "the network is too large to run many times"
UNSTEADY = "the model gives different results for the same input"


class Unmeasurable(Exception):
    """Running the network can show nothing. The message says why."""


class Contradiction(Exception):
    """The undisturbed network does not run as predicted. The message says how."""


def run_cost(network: Network, tensor: TensorId) -> float:
    """Of one run up to the tensor, in MACs. It is infinite if the weights would not fit."""
    layers = network.fitted[: tensor.node + 1]
    if 2 * memory.FLOAT_BYTES * sum(layer.params for layer in layers) > memory.allowance():
        return inf
    work = sum(layer.fit.macs + _ELEMENT_COST * layer.activations for layer in layers)
    inputs = sum(elements(one.shape or ()) for one in network.graph.inputs)
    return work + inputs + _LAYER_COST * len(layers)


def folds_batch(shape: Shape) -> bool:
    """Whether one axis holds a free batch together with something else."""
    return any(per_sample(shape)[axis] > 1 for axis in batch_axes(shape))


def uniform(shape: Sequence[int], seed: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def has_fractions(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def differs(first: Tensor, second: Tensor) -> Tensor:
    """Element by element, where NaN equals NaN."""
    return (first != second) & ~(first.isnan() & second.isnan())


class Runner(ABC):
    name = "torch"
    takes_any_values = True  # so that an error or another shape is a disagreement

    def __init__(self, network: Network, batch: int, dtypes: Sequence[torch.dtype]) -> None:
        self.network, self.setup, self.dtypes = network, Setup(network.graph.train, batch), dtypes
        self._undisturbed: dict[TensorId, tuple[list[Tensor], Tensor]] = {}

    @abstractmethod
    def run(self, inputs: Sequence[Tensor], tensor: TensorId) -> Tensor:
        """Raises whatever the network raises. Dropout drops the same elements in each run."""

    def shows(self, tensor: TensorId) -> bool:
        """Whether `run` can return that tensor."""
        return True

    def carries_nan(self) -> bool:
        """Whether NaN is sure to reach all that reads it. A comparison, for one, swallows it."""
        return False

    def shape(self, tensor: TensorId) -> tuple[int, ...]:
        return self.setup.sizes(self.network.tensor(tensor).shape)

    def undisturbed(self, tensor: TensorId) -> tuple[list[Tensor], Tensor]:
        """Dummy inputs, and what the tensor is for them."""
        if run_cost(self.network, tensor) > limits.MEASURE_RUN:
            raise Unmeasurable(TOO_LARGE)
        if tensor not in self._undisturbed:
            try:
                self._undisturbed[tensor] = self._first_run(tensor)
            except SpecError as error:
                raise Unmeasurable(error.problem) from None
            except Unmeasurable:
                raise
            except Exception as error:
                raise self._unexpected(
                    f"{self.name} raises {complaint('the network', error)}"
                ) from None
        self.expect_shape(tensor, self._undisturbed[tensor][1])
        return self._undisturbed[tensor]

    def expect_shape(self, tensor: TensorId, real: Tensor | None) -> None:
        if real is None or real.shape != self.shape(tensor):
            given = "nothing" if real is None else shape_text(real.shape)
            raise self._unexpected(
                f"{self.name} gives {given}, not {shape_text(self.shape(tensor))}"
            )

    def _unexpected(self, problem: str) -> Exception:
        if self.takes_any_values:
            return Contradiction(problem)
        return Unmeasurable(f"on dummy values {problem}")

    def _first_run(self, tensor: TensorId) -> tuple[list[Tensor], Tensor]:
        """Integer inputs are all ones, or all zeros if ones give an error or no finite result."""
        if not all(map(has_fractions, self.dtypes)):
            with suppress(Exception):
                if (result := self.run(inputs := self.dummies(1), tensor)).isfinite().all():
                    return inputs, result
        return (inputs := self.dummies(0)), self.run(inputs, tensor)

    def _steady(
        self, tensor: TensorId, inputs: list[Tensor], result: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        again = self.run(inputs, tensor)
        if again.shape != result.shape or differs(again, result).any():
            raise Unmeasurable(UNSTEADY)
        return inputs, result

    def dummies(self, integer: int) -> list[Tensor]:
        shapes = [self.shape(TensorId(index)) for index in range(len(self.dtypes))]
        return [
            (uniform(shape, -seed) if has_fractions(dtype) else torch.full(shape, integer)).to(
                dtype
            )
            for seed, (shape, dtype) in enumerate(zip(shapes, self.dtypes, strict=True))
        ]


@contextmanager
def runner_of(network: Network) -> Iterator[Runner]:
    if network.graph.exported:
        yield FileRunner(network, network.graph.exported)
        return
    if network.graph.captured is None:
        with torch.device("cpu"):
            yield LayerRunner(network)
        return
    # No mode of any kind is set here: it would turn off torch's fused transformer kernels.
    draw(network.graph.captured.module.parameters())
    with ExitStack() as undo:
        # A field holds for any weights, so those that start at zero get other values for a while.
        for weight in _restore_later(network.graph.captured.module.parameters(), undo):
            if weight.requires_grad and not weight.any():
                weight.data.normal_(0, 0.1)
        yield ModuleRunner(network, network.graph.captured)


class LayerRunner(Runner):
    """A spec, as real layers that are built from the user's arguments."""

    def __init__(self, network: Network) -> None:
        graph, ids = network.graph, token_ids(network.graph)
        inputs = map(TensorId, range(len(graph.inputs)))
        dtypes = [torch.long if tensor in ids else torch.float32 for tensor in inputs]
        super().__init__(network, _cheapest_batch(network), dtypes)
        self.last_uses = graph.last_uses()
        self.layers: list[RealLayer] = []
        for node, fitted in zip(graph.nodes, network.fitted, strict=False):
            shared = {} if node.shares is None else self.layers[node.shares].weights
            self.layers.append(RealLayer.of(node, fitted, self.setup, shared))

    def run(self, inputs: Sequence[Tensor], tensor: TensorId) -> Tensor:
        tensors = {TensorId(index): x for index, x in enumerate(inputs)}
        for index in range(len(inputs), tensor.node + 1):
            layer, sources = self.layers[index], self.network.graph.nodes[index].sources
            given = [tensors[source] for source in sources]
            if self.setup.train:
                if not layer.weights:
                    layer(given)  # drawing its weights would change the dropout that follows
                torch.default_generator.manual_seed(index)
            tensors |= layer(given).tensors(index)
            if index < tensor.node:
                tensors = memory.still_needed(tensors, self.last_uses, index)
        return tensors[tensor]

    def carries_nan(self) -> bool:
        """Each layer is tried alone, with NaN all over one of its inputs at a time."""
        for index in range(len(self.dtypes), len(self.layers)):
            sources = self.network.graph.nodes[index].sources
            for poisoned, route in enumerate(self.network.fitted[index].fit.routes[: len(sources)]):
                given = [uniform(self.shape(source), index) for source in sources]
                given[poisoned].fill_(torch.nan)
                try:
                    if route is not None and not self.layers[index](given).output.isnan().any():
                        return False
                except Exception:
                    return False
        return True


def _cheapest_batch(network: Network) -> int:
    """The batch size for a free N.

    It is 1 if the network is costly or folds the batch into another axis, and keeps its shapes.
    """
    graph, folds = network.graph, any(folds_batch(one.output.shape) for one in network.fitted)
    if not graph.train and (folds or run_cost(network, network.output) > _COSTLY):
        inputs = [one._replace(shape=per_sample(one.shape or ())) for one in graph.inputs]
        with suppress(SpecError):
            alone = [one.output.shape for one in shapes_of(graph._replace(inputs=inputs)).fitted]
            if alone == [per_sample(one.output.shape) for one in network.fitted]:
                return 1
    return memory.BATCH


class FileRunner(Runner):
    """An ONNX file in onnxruntime."""

    name = "onnxruntime"
    takes_any_values = False  # its shapes have been compared already

    def __init__(self, network: Network, exported: Exported) -> None:
        from convcalc.verify.sessions import Runnable

        self.file, self.tensors = Runnable(exported), exported.tensors
        dtypes = [getattr(torch, dtype.name, torch.float32) for dtype in self.file.dtypes]
        super().__init__(network, memory.BATCH, dtypes)
        self.session = lru_cache(1)(lambda name: self.file.session([name]))

    def shows(self, tensor: TensorId) -> bool:
        return tensor in self.tensors

    def run(self, inputs: Sequence[Tensor], tensor: TensorId) -> Tensor:
        (result,) = self.session(self.tensors[tensor]).run([x.numpy() for x in inputs])
        return torch.from_numpy(result)

    def _first_run(self, tensor: TensorId) -> tuple[list[Tensor], Tensor]:
        return self._steady(tensor, *super()._first_run(tensor))


class _Reached(BaseException):
    """Ends a run at the module that is being watched."""


class ModuleRunner(Runner):
    """A model's own forward. Of its inner tensors it can show those that a module returns."""

    def __init__(self, network: Network, captured: Captured) -> None:
        super().__init__(network, memory.BATCH, captured.dtypes)
        graph, self.captured = network.graph, captured
        self.output_names = {output.tensor: output.name for output in captured.outputs}
        modules = dict(captured.module.named_modules())
        rows = [(TensorId(index), graph.nodes[index].name) for index in graph.layers]
        rows += [(block.output, block.name) for block in graph.blocks]
        self.paths = {tensor: name for tensor, name in rows if _takes_hooks(modules.get(name))}
        own = chain(captured.module.parameters(), captured.module.buffers())
        self.device = next((tensor.device for tensor in own), torch.device("cpu"))
        # Lengths and indices must make sense, and an operation with no rule may look at values.
        self.takes_any_values = all(map(has_fractions, self.dtypes)) and not any(
            node.layer.torch_form is cannot_rebuild for node in graph.nodes
        )

    def shows(self, tensor: TensorId) -> bool:
        return tensor in self.output_names or tensor in self.paths

    def dummies(self, integer: int) -> list[Tensor]:
        """The user's own tensors serve where there are any."""
        pairs = zip(self.network.graph.inputs, super().dummies(integer), strict=True)
        return [x if one.example is None else one.example.detach().cpu() for one, x in pairs]

    def _first_run(self, tensor: TensorId) -> tuple[list[Tensor], Tensor]:
        if self.device.type == "meta":
            raise Unmeasurable("the model is on the meta device, which holds no values")
        return self._steady(tensor, *super()._first_run(tensor))

    def run(self, inputs: Sequence[Tensor], tensor: TensorId) -> Tensor:
        if tensor in self.output_names:
            return self.returned(inputs)[self.output_names[tensor]]
        for result in self.returned(inputs, self.paths[tensor]).values():
            if result.shape == self.shape(tensor):
                return result
        raise Unmeasurable(f"{self.paths[tensor]} does not return the tensor that shows it")

    def returned(self, inputs: Sequence[Tensor], path: str | None = None) -> Mapping[str, Tensor]:
        """What the model returns, or else the module at `path` in its first call."""
        results: dict[str, Tensor] = {}

        def stop(module: nn.Module, given: Any, result: Any) -> None:
            results.update(named_tensors(result))
            raise _Reached

        with preserved(self.captured.module) as (model, undo), usercode.prints_to_stderr():
            _restore_later(model.buffers(), undo)
            random.seed(0)
            model.train(self.setup.train)
            if path is not None:
                undo.enter_context(model.get_submodule(path).register_forward_hook(stop))
            with suppress(_Reached), torch.no_grad():
                whole = self.captured.call(model, [x.to(self.device, copy=True) for x in inputs])
                results.update(whole if path is None else {})
            return {name: result.to("cpu", copy=True) for name, result in results.items()}


def _takes_hooks(module: nn.Module | None) -> bool:
    """Whether a hook of ours would see what the module computes.

    A ModuleList is never called, TorchScript calls its modules out of Python's sight, and a hook of
    the model's own may change the result.
    """
    if module is None or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    return not (hasattr(module, "original_name") or module._forward_hooks)


def _restore_later(tensors: Iterator[Any], undo: ExitStack) -> list[Tensor]:
    def restore(tensor: Tensor, saved: Tensor) -> None:
        # An expanded tensor cannot be written to, so only what changed is.
        if tensor.shape == saved.shape and differs(tensor.data, saved).any():
            tensor.data.copy_(saved)

    dense = [
        tensor
        for tensor in tensors
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout == torch.strided
    ]
    for tensor in dense:
        undo.callback(restore, tensor, tensor.detach().clone())
    return dense
