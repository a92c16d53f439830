"""The field pass: follow the input's position axes through each layer's steps."""

from __future__ import annotations

from collections.abc import Sequence

from convcalc import limits
from convcalc.analysis import regrouping
from convcalc.analysis.fitting import Fitted
from convcalc.analysis.flows import (
    BATCH,
    BLURRED,
    PLAIN,
    Flow,
    Packed,
    Part,
    Scrambled,
    positions_in,
)
from convcalc.analysis.joining import Joiner, Tracks
from convcalc.analysis.layout import position_axes
from convcalc.analysis.tracks import Track
from convcalc.errors import SpecError
from convcalc.graph import INPUT, Graph, Source
from convcalc.indexing import boxes
from convcalc.indexing.maps import (
    Blocks,
    Border,
    Dense,
    IndexMap,
    Masked,
    Pick,
    Prefix,
    Repeat,
    Resample,
    Segment,
    Shuffled,
    Spread,
    Uneven,
    Whole,
    Window,
)
from convcalc.indexing.steps import Along, Merge, Opaque, Permute, Route, Split
from convcalc.shapes import Shape, per_sample


class Router(Joiner):
    """One pass over a graph. Afterwards `flows` and `tracks` hold every tensor's."""

    def __init__(self, shape: Shape, layout: str, most_parts: int) -> None:
        super().__init__(most_parts)
        axes, sizes = position_axes(layout), per_sample(shape)
        roots = [self.strands.root(sizes[axis]) for axis in axes]
        roles = [
            axes.index(axis) if axis in axes else BATCH if letter == "N" else PLAIN
            for axis, letter in enumerate(layout)
        ]
        tracks = tuple(Track(root, root) for root in roots)
        self.flows = {INPUT: Flow(tuple(roles), (Part((None,) * len(shape), tracks),))}
        self.tracks: dict[Source, Tracks] = {INPUT: tracks}

    def visit(self, index: int, sources: Sequence[Source], fitted: Fitted) -> None:
        self.strands.node = index
        fit, output = fitted.fit, Source(index)
        if len(sources) == 1 and not fit.routes[0]:
            self.flows[output] = self.flows[sources[0]]
            self.tracks[output] = self.tracks[sources[0]]
            return
        pairs = zip(sources, fit.routes, strict=True)
        read = [(self.flows[source], route) for source, route in pairs if route is not None]
        read = [(flow, route) for flow, route in read if flow.parts]
        axis = _channels_joined(read)
        if axis is not None and any(tensor.shape[axis] == 1 for tensor in fitted.inputs):
            read = self._stacked(read)
        if not read:
            flow = Flow((PLAIN,) * len(fit.shape), ())
        elif self.most_parts == 1 and axis is not None:
            flow = self.blurred(self.merged([flow for flow, _ in read]), range(axis, axis + 1))
            flow = flow.with_roles(axis, 1, BLURRED)
        else:
            alone = len(read) == 1
            flow = self.merged([self._follow(flow, route, alone, fitted) for flow, route in read])
        self._keep(output, flow)
        for name, state in fit.states.items():
            flow = self._follow(self.flows[sources[0]], state.route, False, fitted)
            self._keep(Source(index, name), flow)

    def _stacked(self, read: list[tuple[Flow, Route]]) -> list[tuple[Flow, Route]]:
        """Single steps stacked along a new axis, as by a loop over time, are positions again."""
        held = {p for flow, _ in read for role in flow.roles for p in positions_in(role)}
        rebuilt = []
        for position in set(range(len(self.tracks[INPUT]))) - held:
            steps = {part.tracks[position].local for flow, _ in read for part in flow.parts}
            kinds = {(step.size, step.jump) for step in steps if step}
            picks = len(steps) > 1 and {size for size, _ in kinds} == {1}
            if picks or (len(kinds) > 1 and len({jump for _, jump in kinds}) == 1):
                rebuilt.append(position)
        doubt = self.doubt("it rebuilds an axis from single steps")
        return [(f.changed(rebuilt, lambda t: t.doubted(doubt).untimed()), r) for f, r in read]

    def _keep(self, source: Source, flow: Flow) -> None:
        self.flows[source], self.tracks[source] = flow, self.overall(flow)

    def _follow(self, flow: Flow, route: Route, alone: bool, fitted: Fitted) -> Flow:
        for step in route:
            if type(step) is Along:
                if type(step.map) in (Masked, Shuffled):
                    flow = self._partly_known(flow, step, fitted)
                elif not step.map.identity:
                    flow = self._along(flow, step, alone)
            elif type(step) is Permute:
                roles = tuple([flow.roles[axis] for axis in step.order])
                flow = Flow(roles, regrouping.moved(flow, step).parts)
            elif type(step) is Split:
                flow = regrouping.split(self, flow, step)
            elif type(step) is Merge:
                flow = regrouping.merge(self, flow, step)
            elif type(step) is Opaque:
                reason = f"there is no rule for {fitted.layer.name}"
                flow = self._lost(regrouping.moved(flow, step), reason)
                flow = self.tidied(Flow((PLAIN,) * len(step.shape_out), flow.parts))
        return flow

    def _partly_known(self, flow: Flow, step: Along, fitted: Fitted) -> Flow:
        axis, positions = step.axis, positions_in(flow.roles[step.axis])
        varies = flow.varies_along(axis)
        if type(step.map) is Masked:
            doubt = self.doubt("a fixed mask hides some of its reads")
            doubtful = range(len(self.tracks[INPUT])) if varies else positions
            return flow.changed(doubtful, lambda track: track.doubted(doubt))
        reason = f"there is no rule for {fitted.layer.name}"
        if varies:
            doubt = self.doubt(reason)
            flow = flow.everywhere(lambda track: track.doubted(doubt))
        flow = self._lost(regrouping.moved(flow, step), f"{reason} along positions", positions)
        role = flow.roles[axis]
        if isinstance(role, Packed):
            role = Scrambled(frozenset(positions), self.strands.node) if positions else PLAIN
        return self.tidied(flow.with_roles(axis, 1, role))

    def _lost(self, flow: Flow, reason: str, positions: Sequence[int] | None = None) -> Flow:
        doubt = self.doubt(reason)
        if positions is None:
            return flow.everywhere(lambda track: track.lost(doubt))
        return flow.changed(positions, lambda track: track.lost(doubt))

    def _along(self, flow: Flow, step: Along, alone: bool) -> Flow:
        axis, index_map = step
        role = flow.roles[axis]
        if isinstance(role, int):
            # Beside constants alone, a concatenation is padding.
            if alone and isinstance(index_map, Segment):
                index_map = index_map.shift
            return self._along_position(flow, axis, role, index_map)
        if isinstance(role, Packed) and not positions_in(role):
            blurred = any(inner == BLURRED for _, inner in role.factors)
            flow = flow.with_roles(axis, 1, BLURRED if blurred else PLAIN)
        elif not isinstance(role, str):
            return self._along_packed(flow, step, role)
        return self._along_features(flow, step, alone)

    def _along_position(self, flow: Flow, axis: int, position: int, index_map: IndexMap) -> Flow:
        strands, size = self.strands, index_map.size_out
        if not isinstance(index_map, Whole | Pick):
            return flow.changed((position,), lambda track: track.slid(index_map, strands))
        if isinstance(index_map, Pick):
            flow = flow.changed([position], lambda t: t.collapsed().slid(index_map, strands))
        elif isinstance(index_map, Repeat):
            flow = flow.changed([position], lambda track: track.collapsed().untimed())
        elif isinstance(index_map, Dense) and (size == 1 or flow.flattened):
            flow = flow.changed([position], lambda track: track.collapsed().mixed(strands.node))
        else:
            return flow.changed(
                [position], lambda t: t.mixed(strands.node).stretched(size, strands)
            )
        return flow.with_roles(axis, 1, PLAIN)

    def _along_features(self, flow: Flow, step: Along, alone: bool) -> Flow:
        axis, index_map = step
        if type(index_map) in (Dense, Blocks) and not flow.varies_along(axis):
            return flow
        blurred = flow.roles[axis] == BLURRED
        grows = (
            isinstance(index_map, Spread | Resample | Repeat)
            and index_map.size_out > index_map.size_in
        )
        if grows and alone:
            # A decoder behind a summary: its outputs are positions again, and read all of it.
            gone = [p for p in range(len(self.tracks[INPUT])) if p not in flow.roles]
            flow = flow.changed(gone, Track.untimed)
        if isinstance(index_map, Whole):
            if blurred or type(index_map) is Uneven:
                flow = flow.with_roles(axis, 1, BLURRED if type(index_map) is Uneven else PLAIN)
            return self.tidied(regrouping.moved(flow, step))
        simple = index_map.solid and type(index_map) is not Border
        if not (simple or type(index_map) is Segment or _narrow(index_map)):
            varies = flow.varies_along(axis)
            flow = self.blurred(flow, range(axis, axis + 1))
            return self.unblurrable(flow) if varies else flow
        if blurred and not _reads_all(index_map):
            flow = self.unblurrable(flow)
        return self.tidied(regrouping.moved(flow, step))

    def _along_packed(self, flow: Flow, step: Along, role: Packed | Scrambled) -> Flow:
        axis, index_map = step
        node, positions = self.strands.node, positions_in(role)
        if isinstance(index_map, Whole | Prefix):
            return self._across_packed(flow, step, role)
        if isinstance(index_map, Segment) or (
            isinstance(index_map, Window) and index_map.kernel == 1
        ):
            if not (isinstance(index_map, Segment) or _reads_all(index_map)):
                flow = self._part_of_packed(flow, role)
            return flow.with_roles(axis, 1, Scrambled(frozenset(positions), node))
        if regrouping.finer(role):
            return self._along(regrouping.fused(self, flow, axis), step, True)
        flow = self._lost(flow, "it slides along a flattened axis", positions)
        return flow.with_roles(axis, 1, Scrambled(frozenset(positions), node))

    def _part_of_packed(self, flow: Flow, role: Packed | Scrambled) -> Flow:
        """Exact only where every entry reads it all, as when a class token is taken."""
        since = role.node if isinstance(role, Scrambled) else -1
        alike = isinstance(role, Scrambled) or all(inner != BLURRED for _, inner in role.factors)
        held = [part.tracks[position] for part in flow.parts for position in positions_in(role)]
        if alike and all(t.full is None and (t.global_from or 0) > since for t in held):
            return flow
        doubt = self.doubt("it takes part of a flattened axis")
        return flow.everywhere(lambda track: track.doubted(doubt))

    def _across_packed(self, flow: Flow, step: Along, role: Packed | Scrambled) -> Flow:
        """An axis-wide layer on a flattened axis."""
        axis, index_map = step
        strands, positions = self.strands, positions_in(role)
        if isinstance(index_map, Repeat):
            return flow.changed(positions, Track.untimed).with_roles(axis, 1, PLAIN)
        if isinstance(index_map, Prefix) and isinstance(role, Packed):
            size, outermost = role.factors[0]
            if isinstance(outermost, int):
                positions.remove(outermost)
                flow = flow.changed([outermost], lambda track: track.slid(Prefix(size), strands))
        flow = flow.changed(positions, lambda track: track.mixed(strands.node))
        # Beside an axis of features the entries are tokens, which now read their future.
        tokens = isinstance(role, Scrambled) or all(
            inner in positions_in(role) or inner == BATCH for _, inner in role.factors
        )
        if tokens and index_map.size_out > 1 and flow.has_features(outside=range(axis, axis + 1)):
            flow = flow.changed(positions, Track.untimed)
        if index_map.size_out != index_map.size_in or (isinstance(index_map, Dense) and not tokens):
            return flow.with_roles(axis, 1, PLAIN)
        return flow


def _channels_joined(read: Sequence[tuple[Flow, Route]]) -> int | None:
    """The axis of a concatenation along channels. Dense skips make too many to follow each."""
    if len(read) < 2 or len(read[0][1]) != 1 or type(step := read[0][1][0]) is not Along:
        return None
    plain = type(step.map) is Segment and all(type(f.roles[step.axis]) is str for f, _ in read)
    return step.axis if plain else None


def _narrow(index_map: IndexMap) -> bool:
    """Whether following the map channel by channel is affordable."""
    taps = len(index_map.taps(index_map.size_out // 2))
    return max(index_map.size_in, index_map.size_out * taps) <= limits.CHANNEL_WIDTH


def _reads_all(index_map: IndexMap) -> bool:
    if isinstance(index_map, Window) and index_map.kernel < index_map.stride:
        return False
    return index_map.pull(boxes.whole(index_map.size_out)) == boxes.whole(index_map.size_in)


def route(graph: Graph, shape: Shape, layout: str, fitted: Sequence[Fitted]) -> Router:
    """Follow every fitted layer. Channels are told apart only if a first pass shows the need."""
    for most_parts in (1, limits.CHANNEL_PARTS):
        router = Router(shape, layout, most_parts)
        for index, (node, layer) in enumerate(zip(graph.nodes, fitted, strict=False)):
            try:
                router.visit(index, node.sources, layer)
            except SpecError as error:
                raise error.at(node.place, node.name) from None
        if not router.wants_parts:
            break
    router.strands.finish()
    return router
