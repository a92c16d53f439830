"""A torch module as an origin of graphs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from convcalc.errors import NoInput
from convcalc.graph import Captured, Graph, Input
from convcalc.readers.origin import Overrides
from convcalc.readers.spec.reading import extended, model_settings
from convcalc.readers.spec.settings import shape_of
from convcalc.readers.torch.batch import with_free_batch
from convcalc.readers.torch.outline import Recording
from convcalc.shapes import N, Shape

if TYPE_CHECKING:
    import torch


class Model:
    """With `compute`, every operation also runs on real values, and its shape is compared."""

    def __init__(
        self, module: torch.nn.Module, name: str | None = None, compute: bool = False
    ) -> None:
        self.module, self.compute = module, compute
        self.name = name or type(module).__name__

    def graph(self, overrides: Overrides) -> Graph:
        """Records anew each time, because the sizes that `forward` computes hold for one input."""
        graph, scope = model_settings(overrides, ())
        graph = graph._replace(name=self.name, frozen=True)
        self.compute |= overrides.real_values
        if overrides.size is not None:
            graph = self._for_size(graph, shape_of(overrides.size, scope, "size"))
        elif graph.input.shape is not None:
            graph = self._for_input(graph, graph.input.shape)
        else:
            raise NoInput("there is no input shape", fix="give -i 1,3,224,224, or --size")
        plain = overrides._replace(size=None, layers=(), real_values=False)
        again = partial(self._on_input, plain)
        graph = graph._replace(captured=Captured(self.module, graph.outputs, again))
        return extended(graph, overrides, scope) if overrides.layers else graph

    def _on_input(self, overrides: Overrides, inputs: Sequence[Input]) -> Graph:
        return Model(self.module, self.name).graph(overrides._replace(input=inputs[0].shape))

    def _record(self, settings: Graph, shape: Shape) -> Recording:
        from convcalc.readers.torch.running import record

        return record(self.module, settings.with_input(shape=shape), self.compute)

    def _for_input(self, settings: Graph, shape: Shape) -> Graph:
        if N in shape:
            return with_free_batch(
                lambda inputs: self._record(settings, inputs[0].shape or ()), settings.inputs
            )
        return self._record(settings, shape).graph

    def _for_size(self, settings: Graph, size: Shape) -> Graph:
        """The first likely input that the model accepts, or else the likeliest."""
        from convcalc.readers.torch.sizing import inputs_of_size

        failures = []
        for shape in inputs_of_size(self.module, size, settings.input.layout):
            recording = self._record(settings, shape)
            if not recording.failed:
                return recording.graph
            failures.append(recording.graph)
        return failures[0]
