"""A graph analysed on its input: the shape pass, then the field pass."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from math import lcm
from typing import NamedTuple

from convcalc.analysis import layout
from convcalc.analysis.fields.figures import READS_NOTHING, Field, Fields
from convcalc.analysis.fields.places import Places
from convcalc.analysis.fields.routing import route
from convcalc.analysis.fields.strands import frame_end
from convcalc.analysis.shapes import Fitted, Rejection, Tensor, input_tensor, walk
from convcalc.errors import ShapeError, SpecError
from convcalc.graph import INPUT, Graph, TensorId
from convcalc.shapes import Shape, per_sample


class Reading(NamedTuple):
    """The network under one of the layouts that its input may have."""

    layout: str  # with a T
    network: Network
    time: int  # which of that network's position axes is time


class Network:
    """If a layer is rejected, `rejection` says why and the rest covers the layers before it."""

    def __init__(self, graph: Graph, shape: Shape) -> None:
        self.graph, self.input = graph, shape
        self.layout = layout.layout_of(graph, shape)
        self.position_axes = layout.position_axes(self.layout)
        time_axis = layout.time_axis(self.layout)
        # Which of the position axes, and so which entry of each figure, is time.
        self.time = None if time_axis is None else self.position_axes.index(time_axis)
        self.fitted: list[Fitted] = []
        self.rejection: Rejection | None = None
        try:
            self.fitted.extend(walk(graph, shape, time_axis))
        except Rejection as rejection:
            self.rejection = rejection
        self.output = TensorId(len(self.fitted) - 1) if self.rejection else graph.output
        self.router = route(graph, shape, self.layout, self.fitted)
        self.input_sizes = [per_sample(shape)[axis] for axis in self.position_axes]
        self.figures = Fields(self.router.strands, self.input_sizes)
        self.figures.settle(track for tracks in self.router.tracks.values() for track in tracks)
        self._fields: dict[int, tuple[Field, ...]] = {}

    def tensor(self, source: TensorId) -> Tensor:
        if source == INPUT:
            return input_tensor(self.input)
        fitted = self.fitted[source.node]
        return fitted.states[source.state] if source.state else fitted.output

    def fields(self, source: TensorId) -> tuple[Field, ...]:
        """A tensor's field along each position axis of the input."""
        tracks = self.router.tracks[source]
        if id(tracks) not in self._fields:
            fields = tuple([self.figures.field(track) for track in tracks])
            if not tracks or any(field.local_rf == 0 and field.rf == 0 for field in fields):
                fields = (READS_NOTHING,) * len(self.position_axes)
            self._fields[id(tracks)] = fields
        return self._fields[id(tracks)]

    def places(self, source: TensorId) -> Places:
        return Places(self.router, source, per_sample(self.tensor(source).shape))

    @property
    def series_axis(self) -> int | None:
        """Which position axis is time, unless the input is a plain image or volume."""
        return self.time if len(self.position_axes) == 1 or "T" in self.layout else None

    def length(self, source: TensorId, position: int) -> int:
        """How many outputs the tensor has along a position axis."""
        return self.places(source).sizes[position]

    def last_with_axis(self, source: TensorId, position: int) -> TensorId | None:
        """The tensor itself, or else the last before it, in which the position has an axis."""
        wanted = {source}
        for tensor in reversed(self.router.flows):
            if tensor in wanted and self.router.flows[tensor].parts:
                passing = tensor != source and position in self.router.stamped.get(tensor, ())
                if self.has_axis(tensor, position) and not passing:
                    return tensor
                wanted.update(self.graph.nodes[tensor.node].sources)
        return None

    def has_axis(self, source: TensorId, position: int) -> bool:
        """False once the position has collapsed, or has been flattened into features."""
        axis = self.places(source).axes[position]
        return axis is not None and not self.router.is_flattened(source, position)

    def frame_end(self, source: TensorId, position: int, output: int) -> int | None:
        """The input at which an output is stamped, where that is known."""
        if self.length(source, position) == self.input_sizes[position] > 1:
            return output
        jump = self.fields(source)[position].jump
        return None if jump is None else frame_end(output, jump)

    def telling_outputs(self, source: TensorId, position: int) -> list[int]:
        """A few outputs, among which are one that reads furthest ahead and one of the widest."""
        size, tracks = self.length(source, position), self.router.tracks[source]
        outputs = []
        for strand in (tracks[position].full, tracks[position].local) if tracks else ():
            if strand and strand.table:
                spans, period = self.figures.spans(strand), len(strand.table.lasts)
                for output in (spans.witness or 0, spans.widest_at):
                    outputs += [size // 2 // period * period + output % period, output]
        outputs += [size // 2, 0, size - 1]
        return [output for output in dict.fromkeys(outputs) if output < size]

    def period(self, position: int) -> int:
        """A shift of the input that moves every layer with a repeating pattern by whole steps."""
        strands = self.router.strands.made.values()
        tables = (s.table for s in strands if s.length == self.input_sizes[position])
        return lcm(*(table.advance or 1 for table in tables if table))

    @property
    def copies_borders(self) -> bool:
        """Whether some padding copies inputs, so that reads near the ends may wrap around."""
        return any(strand.copies for strand in self.router.strands.made.values())

    @cached_property
    def readings(self) -> list[Reading]:
        """Empty where it is known which axis is time. Otherwise this network's own comes first."""
        networks, readings = {tuple(self.position_axes): self}, []
        for letters in layout.rival_layouts(self.graph, self.input, self.layout, self.fitted):
            axes = tuple(layout.position_axes(letters))
            with suppress(SpecError):
                if axes not in networks:
                    networks[axes] = Network(self.graph._replace(layout=letters), self.input)
                reading = Reading(letters, networks[axes], axes.index(letters.index("T")))
                # Time seldom comes before the batch, so that needs a layer that runs along it.
                field = reading.network.fields(self.output)[reading.time]
                if letters[0] != "T" or self.layout[0] != "N" or field.rf != 1 or field.lookahead:
                    readings.append(reading)
        return readings if len(readings) > 1 else []

    def disputed(
        self, source: TensorId, figure: Callable[[Field], Hashable], of_time: bool = False
    ) -> bool:
        """Whether a tensor's figure, on the time axis or on all, depends on a guessed layout."""
        answers = set()
        for _, network, time in self.readings:
            fields = network.fields(source)
            answers.add(figure(fields[time]) if of_time else tuple(map(figure, fields)))
        return len(answers) > 1

    def causal(self, source: TensorId) -> bool | None:
        """None where a bound or a guessed layout leaves it open."""
        if self.time is None or (self.readings and self.disputed(source, Field.causal, True)):
            return None
        return self.fields(source)[self.time].causal()

    def rests_on_a_guess(self, source: TensorId) -> bool:
        """Whether a tensor's field depends on which axes are taken for positions."""
        return self.disputed(source, lambda field: field[:-1])

    def needs_layout(self, subject: str) -> SpecError:
        choices = " or ".join(f"--layout {reading.layout}" for reading in self.readings)
        return SpecError(
            f"{subject} depends on which axis is time, and the layers do not show that",
            fix=f"give {choices}, where T is time and C the channels",
        )

    def error(self) -> ShapeError | None:
        if self.rejection is None:
            return None
        index, misfit = self.rejection.index, self.rejection.misfit
        node = self.graph.nodes[index]
        problem = f"{node.name} ({self.rejection.call.layer.name}): {misfit.problem}"
        return ShapeError(problem, node.place, misfit.fix, node.name, index)
