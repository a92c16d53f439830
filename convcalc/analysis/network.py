"""A graph analysed on its input: the shape pass, then the field pass."""

from __future__ import annotations

from convcalc.analysis import layout
from convcalc.analysis.fields import READS_NOTHING, Field, Fields
from convcalc.analysis.fitting import Fitted, Rejection, Tensor, input_tensor, walk
from convcalc.analysis.routing import route
from convcalc.errors import ShapeError
from convcalc.graph import INPUT, Graph, Source
from convcalc.shapes import Shape, per_sample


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
        self.output = Source(len(self.fitted) - 1) if self.rejection else graph.output
        self.router = route(graph, shape, self.layout, self.fitted)
        self.input_sizes = [per_sample(shape)[axis] for axis in self.position_axes]
        self.figures = Fields(self.router.strands, self.input_sizes)
        self.figures.settle(track for tracks in self.router.tracks.values() for track in tracks)
        self._fields: dict[int, tuple[Field, ...]] = {}

    def tensor(self, source: Source) -> Tensor:
        if source == INPUT:
            return input_tensor(self.input)
        fitted = self.fitted[source.node]
        return fitted.states[source.state] if source.state else fitted.output

    def fields(self, source: Source) -> tuple[Field, ...]:
        """A tensor's field along each position axis of the input."""
        tracks = self.router.tracks[source]
        if id(tracks) not in self._fields:
            fields = tuple([self.figures.field(track) for track in tracks])
            if not tracks or any(field.local_rf == 0 and field.rf == 0 for field in fields):
                fields = (READS_NOTHING,) * len(self.position_axes)
            self._fields[id(tracks)] = fields
        return self._fields[id(tracks)]

    def error(self) -> ShapeError | None:
        if self.rejection is None:
            return None
        index, misfit = self.rejection.index, self.rejection.misfit
        node = self.graph.nodes[index]
        problem = f"{node.name} ({self.rejection.call.layer.name}): {misfit.problem}"
        return ShapeError(problem, node.place, misfit.fix, node.name, index)
