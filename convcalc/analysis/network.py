"""A graph analysed on its inputs: every shape, and the fields with respect to one input."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from convcalc.analysis import layout
from convcalc.analysis.fields import Reads
from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.routers import Routers
from convcalc.analysis.fitting import Shapes, shapes_of
from convcalc.analysis.shapes import Tensor
from convcalc.errors import ShapeError, SpecError
from convcalc.graph import Graph, Output, TensorId, only_output
from convcalc.indexing.maps import Segment
from convcalc.indexing.steps import Along
from convcalc.shapes import per_sample

if TYPE_CHECKING:
    from convcalc.analysis.memory import LayerMemory


class Reading(NamedTuple):
    """The network under one of the layouts that its input may have."""

    layout: str  # with a T
    network: Network
    time: int  # which of that network's position axes is time


class Network:
    """If a layer is rejected, `rejection` says why and the rest covers the layers before it.

    `input`, `layout` and all about positions belong to the input that `graph.wrt` names.
    """

    def __init__(
        self, graph: Graph, shapes: Shapes | None = None, routers: Routers | None = None
    ) -> None:
        self.graph, self._shapes = graph, shapes or shapes_of(graph)
        self.layouts, self.fitted, self.rejection = self._shapes
        self._routers = routers or Routers(graph, self.layouts, self.fitted)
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
        from convcalc.analysis.fixes.misfits import fix_for

        index, misfit = self.rejection.index, self.rejection.misfit
        node = self.graph.nodes[index]
        problem = f"{node.name} ({self.rejection.call.layer.name}): {misfit.problem}"
        fix = fix_for(self.graph, self.fitted, self.rejection)
        return ShapeError(problem, node.place, fix, node.name, index - len(self.graph.inputs))

    @cached_property
    def reads(self) -> Reads:
        return Reads(self.graph, self.fitted, self._routers)

    @cached_property
    def memory(self) -> list[LayerMemory]:
        """By node."""
        from convcalc.analysis.memory import memory_of

        return memory_of(self.graph, self.fitted)

    def fields(self, tensor: TensorId) -> tuple[Field, ...]:
        """A tensor's figures along each position axis of the input."""
        return self.reads.fields(tensor)

    @cached_property
    def by_input(self) -> list[Network]:
        """The network with respect to each of its inputs."""
        return [
            self
            if index == self.graph.wrt
            else Network(self.graph._replace(wrt=index), self._shapes, self._routers)
            for index in range(len(self.graph.inputs))
        ]

    @cached_property
    def series(self) -> list[Network]:
        """The inputs that have time, which `causal` covers; or this one, if none has."""
        plain = [each for each in self.by_input if each.series_axis is not None]
        leading = next((each for each in plain if not each._is_label), None)
        if leading is None:
            # Anything is causal along one step, so a label must not stand in for an image.
            images = [one for one in self.by_input if one.position_axes[1:] and not one.is_state]
            own = [self] * (self.time is not None)
            return list(dict.fromkeys([*(images if self._is_label else own), *plain]))
        timed = (each if each in plain else each._in_step_with(leading) for each in self.by_input)
        return [each for each in timed if each]

    @property
    def judged(self) -> list[Network]:
        """What a verdict on the whole covers: this input, and every other that is a series."""
        return [self, *(each for each in self.series if each is not self)]

    @cached_property
    def series_axis(self) -> int | None:
        """Which position axis is time, unless the input is a plain image, a volume or a state."""
        timed = len(self.position_axes) == 1 or "T" in self.layout or self.rate
        return self.time if timed and not self.is_state else None

    @property
    def _is_label(self) -> bool:
        """One step beside other inputs, as a class is given."""
        return self.input_sizes == [1] and len(self.graph.inputs) > 1

    def _in_step_with(self, series: Network) -> Network | None:
        """This input with a T on the axis that ends up on the time axis of `series`, as a video."""
        for output in self.outputs if self.position_axes[1:] and not self.is_state else ():
            last = series.reads.last_with_axis(output.tensor, series.time or 0)
            if not (last and self.reads.depends(last)):
                continue
            axes, time = self.reads.places(last).axes, series._time_in(last)
            for position, field in enumerate(self.fields(last)):
                # A summary of an image that is spread over time is no series.
                kept = field.lookahead is not None or self.reads.axes_holding(last, position)
                if kept and axes[position] == time:
                    letters = list(self.layout)
                    letters[self.position_axes[position]] = "T"
                    return Network(self.graph.with_input(layout="".join(letters)))
            if any(field.doubt for field in self.fields(last)):
                return self  # it may be one
        return None

    def _time_in(self, tensor: TensorId) -> int | None:
        """The axis of a tensor that holds this input's time."""
        return None if self.time is None else self.reads.places(tensor).axes[self.time]

    @cached_property
    def is_state(self) -> bool:
        """Whether the input only starts a recurrence, or is put before a series as its past."""
        views, uses = {self.input_id}, []
        for index in self.graph.layers if self.graph.inputs[1:] and not self.rejection else ():
            node = self.graph.nodes[index]
            if node.layer.view and node.sources[0] in views:
                views.add(TensorId(index))
            elif not views.isdisjoint(node.sources):
                leads = node.sources[0] in views and len(node.sources) > 1
                uses.append(self._continues(index) if leads else node.layer.starts_recurrence)
        return bool(uses) and all(uses)

    def _continues(self, index: int) -> bool:
        """Whether a layer appends another input's steps, and the first output reads up to those."""
        route, last = self.fitted[index].fit.routes[0], self.graph.nodes[index].sources[-1]
        if not (route and type(step := route[0]) is Along and type(step.map) is Segment):
            return False
        axes = self.reads.places(TensorId(index)).axes
        for axis, field, length in zip(
            axes, self.fields(self.output), self.input_sizes, strict=True
        ):
            ahead = inf if field.lookahead is None else field.lookahead
            if axis == step.axis and ahead + (field.jump or 1) < length:
                return False
        return any(
            (other.fields(self.output)[other.time or 0].lookahead or 0) >= 0
            for other in self.by_input
            if other is not self and other.reads.depends(last)
            if other._time_in(TensorId(index)) == step.axis
        )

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
