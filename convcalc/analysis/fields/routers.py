"""Running the field pass for each input of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from convcalc import limits
from convcalc.analysis.fields.flows import runs_over_positions
from convcalc.analysis.fields.routing import OtherInputs, Router
from convcalc.analysis.layout import position_axes, rival_layouts
from convcalc.analysis.shapes import Fitted
from convcalc.errors import SpecError
from convcalc.graph import Graph, TensorId
from convcalc.shapes import per_sample


class Routers:
    """Makes the router of each of a graph's inputs."""

    def __init__(self, graph: Graph, layouts: Sequence[str], fitted: Sequence[Fitted]) -> None:
        self.graph, self.layouts, self.fitted = graph, layouts, fitted
        self._alone: dict[int, Router] = {}  # each knows nothing of the other inputs

    def of(self, wrt: int) -> Router:
        return self._routed(wrt, partial(self._axes_of_others, wrt))

    @cached_property
    def _reached(self) -> set[int]:
        nodes = set(range(len(self.graph.inputs)))
        for index in self.graph.layers:
            if any(source.node in nodes for source in self.graph.nodes[index].sources):
                nodes.add(index)
        return nodes

    @cached_property
    def _guessed(self) -> set[int]:
        """The inputs whose positions may just as well lie on other axes."""
        return {
            index
            for index, layout in enumerate(self.layouts)
            for rival in rival_layouts(self.graph._replace(wrt=index), self.layouts, self.fitted)
            if position_axes(rival) != position_axes(layout)
        }

    def _reach(self, tensors: Sequence[TensorId]) -> bool:
        return len(self.layouts) > 1 and any(tensor.node in self._reached for tensor in tensors)

    def _axes_of_others(self, wrt: int, tensor: TensorId) -> list[int] | None:
        axes, unsure = set(), False
        sizes = per_sample(self.fitted[tensor.node].fit.shape)
        for other, layout in enumerate(self.layouts):
            if other == wrt or tensor.state or not position_axes(layout):
                continue
            if other not in self._alone:
                self._alone[other] = self._routed(other, lambda tensor: [])
            router = self._alone[other]
            roles = router.flows[tensor].roles
            held = {axis for axis, role in enumerate(roles) if runs_over_positions(role)}
            if held and other in self._guessed:
                unsure, held = True, set()
            # A position that was lost may be on another axis. Only its length then vouches for it.
            if held and any(track.local is None for track in router.tracks[tensor]):
                held = {axis for axis in held if sizes[axis] in router.lengths}
                unsure |= not held
            axes |= held
        # An axis of this input's own length would stand for it just as well.
        own = [self.fitted[wrt].output.shape[axis] for axis in position_axes(self.layouts[wrt])]
        long = {axis for axis, size in enumerate(sizes) if axis and size > 1 and size in own}
        rivalled = axes and long and long.isdisjoint(axes)
        return None if rivalled or (unsure and not axes) else sorted(axes)

    def _routed(self, wrt: int, foreign: Callable[[TensorId], list[int] | None]) -> Router:
        """Follow every fitted layer. Channels are told apart only if a first pass needs that."""
        shape, others = self.fitted[wrt].output.shape, OtherInputs(self._reach, foreign)
        for most_parts in (1, limits.CHANNEL_PARTS):
            router = Router(TensorId(wrt), shape, self.layouts[wrt], most_parts, others)
            for index, (node, layer) in enumerate(zip(self.graph.nodes, self.fitted, strict=False)):
                try:
                    if index != wrt:
                        router.visit(index, node.sources, layer)
                except SpecError as error:
                    raise error.at(node.place, node.name) from None
            if not router.wants_parts:
                break
        router.strands.finish()
        return router
