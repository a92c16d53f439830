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
    def __init__(self, module: torch.nn.Module, name: str | None = None) -> None:
        self.module, self.name = module, name or type(module).__name__

    def graph(self, overrides: Overrides) -> Graph:
        """Records anew each time, because the sizes that `forward` computes hold for one input."""
        from convcalc.readers.torch.forward import positional_names

        names = [name for name in positional_names(self.module) if name not in overrides.forward]
        settings, scope = model_settings(overrides, names)
        settings = settings._replace(name=self.name, frozen=True)
        if overrides.size is not None:
            size = shape_of(overrides.size, scope, "size")
            graph = self._for_size(settings, size, overrides.real_values)
        else:
            graph = self._for_inputs(settings, settings.inputs, overrides.real_values)
        return extended(graph, overrides, scope) if overrides.layers else graph

    def _record(self, settings: Graph, compute: bool, inputs: Sequence[Input]) -> Recording:
        from convcalc.readers.torch import forward
        from convcalc.readers.torch.running import record

        recording = record(self.module, settings._replace(inputs=inputs), compute)
        captured = Captured(
            self.module,
            recording.graph.outputs if recording.whole else (),
            partial(self._for_inputs, settings),
            partial(forward.call, settings),
            recording.dtypes,
        )
        return recording._replace(graph=recording.graph._replace(captured=captured))

    def _for_inputs(self, settings: Graph, inputs: Sequence[Input], compute: bool = False) -> Graph:
        if any(one.shape is None for one in inputs):
            raise NoInput("there is no input shape", fix="give -i 1,3,224,224, or --size")
        record = partial(self._record, settings, compute)
        free = any(N in (one.shape or ()) for one in inputs)
        return with_free_batch(record, inputs) if free else record(inputs).graph

    def _for_size(self, settings: Graph, size: Shape, compute: bool) -> Graph:
        """The first likely input that the model accepts, or else the likeliest."""
        from convcalc.readers.torch.sizing import inputs_of_size

        failures = []
        for shape in inputs_of_size(self.module, size, settings.input.layout):
            recording = self._record(settings, compute, settings.with_input(shape=shape).inputs)
            if not recording.failed:
                return recording.graph
            failures.append(recording.graph)
        return failures[0]
