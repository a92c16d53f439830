"""A graph analysed on its inputs: every shape, and the fields with respect to one input."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from convcalc.analysis import layout
from convcalc.analysis.fields import Reads
from convcalc.analysis.fields.figures import Field
from convcalc.analysis.shapes import Fitted, Rejection, Tensor, walk
from convcalc.errors import ShapeError, SpecError
from convcalc.graph import Graph, Output, TensorId, only_output
from convcalc.shapes import per_sample


class Shapes(NamedTuple):
    """The result of the shape pass, which is the same whichever input the fields speak of."""

    layouts: Sequence[str]  # by input
    fitted: Sequence[Fitted]  # by node, up to the one that is rejected
    rejection: Rejection | None


def shapes_of(graph: Graph) -> Shapes:
    layouts, fitted = layout.layouts_of(graph), list[Fitted]()
    try:
        fitted.extend(walk(graph, [layout.time_axis(letters) for letters in layouts]))
    except Rejection as rejection:
        return Shapes(layouts, fitted, rejection)
    return Shapes(layouts, fitted, None)


class Reading(NamedTuple):
    """The network under one of the layouts that its input may have."""

    layout: str  # with a T
    network: Network
    time: int  # which of that network's position axes is time


class Network:
    """If a layer is rejected, `rejection` says why and the rest covers the layers before it.

    `input`, `layout` and all about positions belong to the input that `graph.wrt` names.
    """

    def __init__(self, graph: Graph, shapes: Shapes | None = None) -> None:
        self.graph, self._shapes = graph, shapes or shapes_of(graph)
        self.layouts, self.fitted, self.rejection = self._shapes
        self.outputs: Sequence[Output] = [one for one in graph.outputs if not one.is_state]
        if self.rejection:
            self.outputs = only_output(TensorId(len(self.fitted) - 1))
        self.output = self.outputs[0].tensor

        self.input_id, self.layout = TensorId(graph.wrt), self.layouts[graph.wrt]
        self.input, self.rate = self.tensor(self.input_id).shape, graph.input.rate
        self.position_axes = layout.position_axes(self.layout)
        self.input_sizes = [per_sample(self.input)[axis] for axis in self.position_axes]
        time_axis = layout.time_axis(self.layout)
        # Which of the position axes, and so which entry of each figure, is time.
        self.time = None if time_axis is None else self.position_axes.index(time_axis)

    def tensor(self, tensor: TensorId) -> Tensor:
        fitted = self.fitted[tensor.node]
        return fitted.states[tensor.state] if tensor.state else fitted.output

    def error(self) -> ShapeError | None:
        if self.rejection is None:
            return None
        index, misfit = self.rejection.index, self.rejection.misfit
        node = self.graph.nodes[index]
        problem = f"{node.name} ({self.rejection.call.layer.name}): {misfit.problem}"
        return ShapeError(
            problem, node.place, misfit.fix, node.name, index - len(self.graph.inputs)
        )

    @cached_property
    def reads(self) -> Reads:
        return Reads(self.graph, self.layout, self.fitted)

    def fields(self, tensor: TensorId) -> tuple[Field, ...]:
        """A tensor's figures along each position axis of the input."""
        return self.reads.fields(tensor)

    @cached_property
    def by_input(self) -> list[Network]:
        """The network with respect to each of its inputs."""
        return [
            self
            if index == self.graph.wrt
            else Network(self.graph._replace(wrt=index), self._shapes)
            for index in range(len(self.graph.inputs))
        ]

    @property
    def judged(self) -> list[Network]:
        """What a verdict on the whole covers: this input, and every other that is a series."""
        return [self, *(n for n in self.by_input if n is not self and n.series_axis is not None)]

    @property
    def series_axis(self) -> int | None:
        """Which position axis is time, unless the input is a plain image or volume."""
        return self.time if len(self.position_axes) == 1 or "T" in self.layout else None

    @cached_property
    def readings(self) -> list[Reading]:
        """Empty where it is known which axis is time. Otherwise this network's own comes first."""
        networks, readings = {tuple(self.position_axes): self}, []
        for letters in layout.rival_layouts(self.graph, self.layouts, self.fitted):
            axes = tuple(layout.position_axes(letters))
            with suppress(SpecError):
                if axes not in networks:
                    networks[axes] = Network(self.graph.with_input(layout=letters))
                reading = Reading(letters, networks[axes], axes.index(letters.index("T")))
                # Time seldom comes before the batch, so that needs a layer that runs along it.
                field = reading.network.fields(self.output)[reading.time]
                if letters[0] != "T" or self.layout[0] != "N" or field.rf != 1 or field.lookahead:
                    readings.append(reading)
        return readings if len(readings) > 1 else []

    def disputed(
        self, tensor: TensorId, figure: Callable[[Field], Hashable], of_time: bool = False
    ) -> bool:
        """Whether a tensor's figure, on the time axis or on all, depends on a guessed layout."""
        answers = set()
        for _, network, time in self.readings:
            fields = network.fields(tensor)
            answers.add(figure(fields[time]) if of_time else tuple(map(figure, fields)))
        return len(answers) > 1

    def rests_on_a_guess(self, tensor: TensorId) -> bool:
        """Whether a tensor's field depends on which axes are taken for positions."""
        return self.disputed(tensor, Field.numbers)

    def causal(self, tensor: TensorId) -> bool | None:
        """None where a bound or a guessed layout leaves it open."""
        if self.time is None or (self.readings and self.disputed(tensor, Field.causal, True)):
            return None
        return self.fields(tensor)[self.time].causal()

    @property
    def layout_options(self) -> list[str]:
        """The values of `--layout` that would settle the guess."""
        named = f"{self.graph.input.name}=" if len(self.graph.inputs) > 1 else ""
        return [named + reading.layout for reading in self.readings]

    def needs_layout(self, subject: str) -> SpecError:
        choices = " or ".join(f"--layout {option}" for option in self.layout_options)
        return SpecError(
            f"{subject} depends on which axis is time, and the layers do not show that",
            fix=f"give {choices}, where T is time and C the channels",
        )
