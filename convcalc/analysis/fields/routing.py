"""The field pass: follow the input's position axes through each layer's steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.fields import regrouping
from convcalc.analysis.fields.flows import (
    BATCH,
    BLURRED,
    FEATURES,
    IN_FRAME,
    PLAIN,
    UNKNOWN_FEATURES,
    Flow,
    Packed,
    Part,
    Role,
    Scrambled,
    positions_in,
)
from convcalc.analysis.fields.joining import Joiner, Tracks
from convcalc.analysis.fields.tracks import MIXED, Track
from convcalc.analysis.layout import position_axes
from convcalc.analysis.shapes import Fitted, Origins, follow, slid_axes
from convcalc.graph import TensorId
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
    Segment,
    Shuffled,
    Take,
    Uneven,
    Whole,
    Window,
)
from convcalc.indexing.steps import Along, Merge, Opaque, Permute, Route, Split, Step, sizes_made
from convcalc.shapes import Shape, per_sample


class OtherInputs(NamedTuple):
    """What a router may ask about the inputs that it does not follow."""

    reach: Callable[[Sequence[TensorId]], bool]  # whether any of the tensors depends on an input
    # Those of a tensor that run over their positions. None if there are some, but not known which.
    axes: Callable[[TensorId], list[int] | None]


class Router(Joiner):
    """One pass over a graph. Afterwards `flows` and `tracks` hold every tensor's."""

    def __init__(
        self,
        root: TensorId,
        shape: Shape,
        layout: str,
        most_parts: int,
        others: OtherInputs,
    ) -> None:
        super().__init__(most_parts)
        self.others = others
        self.meetings: set[int] = set()  # the layers that also read what only another input gives
        axes, sizes = position_axes(layout), per_sample(shape)
        roots = [self.strands.root(sizes[axis]) for axis in axes]
        roles = [
            axes.index(axis) if axis in axes else BATCH if letter == "N" else PLAIN
            for axis, letter in enumerate(layout)
        ]
        tracks = tuple(Track(root, root) for root in roots)
        self.flows = {root: Flow(tuple(roles), (Part((None,) * len(shape), tracks),))}
        self.tracks: dict[TensorId, Tracks] = {root: tracks}
        self.lengths, self.input_axes = [sizes[axis] for axis in axes], axes
        # Axes that were made after a position collapsed, and that stand for it. A layer slides
        # along the `rebuilt` ones. The `stamped` ones only have the input's length.
        self.rebuilt: dict[TensorId, Origins] = {}
        self.stamped: dict[TensorId, dict[int, int]] = {}  # the axis, by position
        # Tensors that do not read this input, but hold a fixed mask joined with another input.
        self.masks: set[TensorId] = set()
        self._by_time = sorted(range(len(axes)), key=lambda p: layout[axes[p]] != "T")
        self._regrown: set[int] = set()  # positions for which this layer made such an axis

    def visit(self, index: int, sources: Sequence[TensorId], fitted: Fitted) -> None:
        self.strands.node = index
        fit, output = fitted.fit, TensorId(index)
        masks = self.masks and not fit.weights and not self.masks.isdisjoint(sources)
        if (masks or fitted.layer.marks_mask) and not any(self.flows[s].parts for s in sources):
            self.masks.add(output)
        if len(sources) == 1 and not fit.routes[0]:
            for known in (self.flows, self.tracks, self.rebuilt, self.stamped):
                if sources[0] in known:
                    known[output] = known[sources[0]]  # type: ignore[assignment]
            return
        pairs = zip(sources, fit.routes, strict=True)
        links = [(s, route) for s, route in pairs if route is not None and self.flows[s].parts]
        apart = [source for source in sources if not self.flows[source].parts]
        if links and apart and self.others.reach(apart):
            self.meetings.add(index)
        self._make(output, fit.shape, links, fitted)
        if masks and links:
            doubt = self.doubt(str(Masked.doubt))
            self.flows[output] = self.flows[output].everywhere(lambda track: track.doubted(doubt))
            self.tracks[output] = tuple(track.doubted(doubt) for track in self.tracks[output])
        for name, state in fit.states.items():
            self._make(TensorId(index, name), state.shape, [(sources[0], state.route)], fitted)

    def _make(
        self, made: TensorId, shape: Shape, links: Sequence[tuple[TensorId, Route]], fitted: Fitted
    ) -> None:
        self._regrown = set()
        read = [(self._sliding(source, route, made, fitted), route) for source, route in links]
        axis = _channels_joined(read)
        if axis is not None:
            read = self._concatenated(read)
        if not read:
            flow = Flow((PLAIN,) * len(shape), ())
        elif self.most_parts == 1 and axis is not None:
            flow = self.blurred(self.merged([flow for flow, _ in read]), range(axis, axis + 1))
            flow = flow.with_roles(axis, 1, BLURRED)
            self._note_regrown(read[0][0], read[0][1][0], flow)
        else:
            alone = len(read) == 1
            flow = self.merged([self._follow(flow, route, alone, fitted) for flow, route in read])
        if made.node in self.meetings:
            flow = self._spread_over_others(made, per_sample(shape), flow)
        self.flows[made] = flow
        for source, _ in links:
            for position in self.stamped.get(source, ()):
                if flow.keeps_apart(position) == self.flows[source].keeps_apart(position):
                    self._regrown.add(position)
        if self._regrown:
            flow = self._stamp(made, per_sample(shape), flow, fitted.layer.view)
        self.tracks[made] = self.overall(flow)

    def _spread_over_others(self, made: TensorId, sizes: Sequence[int], flow: Flow) -> Flow:
        """A summary that is merged into another input's steps has positions again: those steps."""
        gone = [p for p in self._by_time if not flow.holds(p)]
        foreign = self.others.axes(made) if gone else []
        if foreign is None:
            return self._lost(flow, MIXED, gone)
        axes = [axis for axis in foreign if sizes[axis] > 1 and not positions_in(flow.roles[axis])]
        if not axes:
            return flow
        marks = dict(zip(axes, gone, strict=False))
        self.rebuilt[made] = tuple(map(marks.get, range(len(sizes))))
        return self._rebuilt(flow, gone)

    def own_axis(self, source: TensorId, position: int) -> tuple[int, Fraction] | None:
        """The axis that holds nothing but the position, and its jump, where both are known."""
        roles, tracks = self.flows[source].roles, self.tracks[source]
        local = tracks[position].local if tracks and position in roles else None
        return (roles.index(position), Fraction(local.jump)) if local and local.jump else None

    def is_flattened(self, source: TensorId, position: int) -> bool:
        """Whether the position lies among features, on an axis that does not stand for it."""
        flow = self.flows[source]
        packed = flow.holds(position) and not flow.keeps_apart(position)
        return packed and position not in self.stamped.get(source, ())

    def _sliding(self, source: TensorId, route: Route, made: TensorId, fitted: Fitted) -> Flow:
        """The flow of `source`, with collapsed positions on the axes that it slides along."""
        flow = self.flows[source]
        gone = [p for p in self._by_time if p not in flow.roles and not flow.keeps_apart(p)]
        if not gone or not flow.parts:
            return flow
        marks = list(self.rebuilt.get(source) or [None] * len(flow.roles))
        slid = [axis for axis in slid_axes(fitted, route) if flow.roles[axis] in FEATURES]
        for axis in slid:
            waiting = [p for p in sorted(gone) if p not in flow.roles]
            dormant = [p for p in waiting if all(t[p].is_dormant() for _, t in flow.parts)]
            if dormant and _size(route, axis) == 1:
                flow = flow.with_roles(axis, 1, dormant[0]).settled()
                continue
            if marks[axis] is None:
                order = gone if len(slid) == 1 else waiting
                marks[axis] = next((p for p in order if p not in marks), None)
            flow = self._rebuilt(flow, waiting)
        if any(mark is not None for mark in marks):
            self.rebuilt.setdefault(made, follow(tuple(marks), route))
        return flow

    def _rebuilt(self, flow: Flow, positions: Sequence[int]) -> Flow:
        """With the positions on a new axis. Those that lay among features were never summed up."""
        flattened = [position for position in positions if flow.holds(position)]
        flow = self._lost(flow, MIXED, flattened)
        return flow.changed(positions, lambda track: track.rebuilt(self.strands.node))

    def _concatenated(self, read: list[tuple[Flow, Route]]) -> list[tuple[Flow, Route]]:
        """Different steps or frames side by side, as after a loop, may be positions again."""
        stacked = []
        for position in range(len(self.lengths)):
            steps = {part.tracks[position].local for flow, _ in read for part in flow.parts}
            picked = [step for step in steps if step and step.partial]
            # Nearly whole stretches are rather shifted copies, which stay on their own axis.
            if any(flow.holds(position) for flow, _ in read):
                picked = [step for step in picked if 2 * step.size * step.jump <= step.length]
            if len(picked) > 1:
                stacked.append(position)
        reason = "it lays single steps side by side"
        return [(self._lost(flow, reason, stacked), route) for flow, route in read]

    def _note_regrown(self, before: Flow, step: Step, after: Flow) -> None:
        """Notes the positions for which the step makes another axis of the input's length."""
        for position, length in enumerate(self.lengths):
            if length in sizes_made(step) and length > 1 and after.parts:
                old, new = (flow.parts[0].tracks[position].local for flow in (before, after))
                cut = type(step) is Split and old is not new
                if cut or not after.keeps_apart(position):
                    self._regrown.add(position)

    def _stamp(self, made: TensorId, sizes: Sequence[int], flow: Flow, reshaped: bool) -> Flow:
        """The flow as an output, in which a late axis of the input's length holds positions."""
        stamped: dict[int, int] = {}
        for position in filter(self._regrown.__contains__, self._by_time):
            length, usual = self.lengths[position], self.input_axes[position]
            if position in flow.roles and sizes[flow.roles.index(position)] == length:
                continue
            if (
                position in self.rebuilt.get(made, ())
                and sizes[self.rebuilt[made].index(position)] == length
            ):
                usual = self.rebuilt[made].index(position)
            axes = [
                axis
                for axis, (size, role) in enumerate(zip(sizes, flow.roles, strict=True))
                if size == length and _may_be_features(role)
            ]
            # Steps that were moved into channels may make an axis of this length by chance.
            torn = position in flow.roles or (
                len(sizes) > 2 and any(flow.roles[axis] in UNKNOWN_FEATURES for axis in axes)
            )
            if axes and reshaped and torn:
                doubt = self.doubt(MIXED)
                self.flows[made] = self.flows[made].changed(
                    [position], partial(Track.doubted, doubt=doubt)
                )
            if axes:
                flow = self._rebuilt(flow, [position])
            if free := [axis for axis in axes if axis not in stamped.values()]:
                stamped[position] = usual if usual in free else free[0]
        if stamped:
            self.stamped[made] = stamped
        return flow

    def _follow(self, flow: Flow, route: Route, alone: bool, fitted: Fitted) -> Flow:
        for step in route:
            before = flow
            if type(step) is Along:
                if type(step.map) in (Shuffled, Take):
                    flow = self._shuffled(flow, step, fitted)
                elif step.map.doubt:
                    flow = self._along(self._doubted(flow, step), step, alone)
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
            if type(step) is not Along or type(flow.roles[step.axis]) is not int:
                self._note_regrown(before, step, flow)
        return flow

    def _doubted(self, flow: Flow, step: Along) -> Flow:
        doubt = self.doubt(str(step.map.doubt))
        varies = flow.varies_along(step.axis)
        # A position that has collapsed may have been rebuilt on this axis.
        on_axis, every = positions_in(flow.roles[step.axis]), range(len(self.lengths))
        doubtful = [p for p in every if varies or p in on_axis or not flow.holds(p)]
        return flow.changed(doubtful, lambda track: track.doubted(doubt))

    def _shuffled(self, flow: Flow, step: Along, fitted: Fitted) -> Flow:
        axis, positions = step.axis, positions_in(flow.roles[step.axis])
        varies = flow.varies_along(axis)
        reason = f"there is no rule for {fitted.layer.name}"
        if varies:
            doubt = self.doubt(reason)
            flow = flow.everywhere(lambda track: track.doubted(doubt))
        step = Along(axis, Shuffled(step.map.size_in, step.map.size_out))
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
            blurred = any(inner in UNKNOWN_FEATURES for _, inner in role.factors)
            flow = flow.with_roles(axis, 1, BLURRED if blurred else PLAIN)
        elif not isinstance(role, str):
            return self._along_packed(flow, step, role)
        return self._along_features(flow, step)

    def _along_position(self, flow: Flow, axis: int, position: int, index_map: IndexMap) -> Flow:
        strands, size = self.strands, index_map.size_out
        if not isinstance(index_map, Whole | Pick):
            return flow.changed((position,), lambda track: track.slid(index_map, strands))
        if IN_FRAME in flow.roles and size == 1:
            flow = self._lost(
                flow, "it keeps the steps of a frame, and drops the frames", [position]
            )
        if isinstance(index_map, Pick):
            flow = flow.changed([position], lambda t: t.collapsed().slid(index_map, strands))
        elif isinstance(index_map, Repeat):
            flow = flow.changed([position], lambda t: t.collapsed().rebuilt(strands.node))
        elif isinstance(index_map, Dense) and (
            size == 1 or flow.flattened or strands.node in self.meetings
        ):
            flow = flow.changed([position], lambda t: t.collapsed().read_whole(1, strands))
        else:
            return flow.changed(
                [position], lambda t: t.read_whole(size, strands).stretched(size, strands)
            )
        return flow.with_roles(axis, 1, PLAIN)

    def _along_features(self, flow: Flow, step: Along) -> Flow:
        axis, index_map = step
        if type(index_map) in (Dense, Blocks) and not flow.varies_along(axis):
            return flow
        blurred = flow.roles[axis] in UNKNOWN_FEATURES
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
        alike = isinstance(role, Scrambled) or all(
            inner not in UNKNOWN_FEATURES for _, inner in role.factors
        )
        held = [part.tracks[position] for part in flow.parts for position in positions_in(role)]
        if alike and all(t.full is None and (t.global_from or 0) > since for t in held):
            return flow.changed(positions_in(role), Track.untimed)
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
        doubt = self.doubt("it runs over only a part of the input")
        for position in positions:
            tracks = [part.tracks[position] for part in flow.parts]
            if any(track.local and track.local.partial and track.full for track in tracks):
                flow = flow.changed([position], lambda track: track.doubted(doubt))
        flow = flow.changed(positions, lambda track: track.mixed(strands.node))
        # Beside an axis of features the entries are tokens, which now read their future.
        tokens = isinstance(role, Scrambled) or all(
            inner in positions_in(role) or inner == BATCH for _, inner in role.factors
        )
        tokens = tokens and flow.has_features(outside=range(axis, axis + 1))
        if (tokens or isinstance(index_map, Prefix)) and index_map.size_out > 1:
            flow = flow.changed(positions, Track.untimed)
        if index_map.size_out != index_map.size_in or (isinstance(index_map, Dense) and not tokens):
            return flow.with_roles(axis, 1, PLAIN)
        return flow


def _size(route: Route, axis: int) -> int:
    return next(s.map.size_in for s in route if type(s) is Along and s.axis == axis)


def _may_be_features(role: Role) -> bool:
    return role in FEATURES or (isinstance(role, Packed) and role.has_features)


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
