"""Combining flows at a merge, and keeping the number of their parts in bounds."""

from __future__ import annotations

from collections.abc import Sequence

from convcalc.analysis.fields.flows import (
    BATCH,
    BLURRED,
    PLAIN,
    UNKNOWN_FEATURES,
    Flow,
    Part,
    Role,
    Scrambled,
    positions_in,
)
from convcalc.analysis.fields.strands import Strand, Strands
from convcalc.analysis.fields.tracks import Doubt, Track, united
from convcalc.indexing.boxes import Box

Tracks = tuple[Track, ...]


class Joiner:
    """Holds what one pass over a graph shares: the strands, and how many parts a flow may have."""

    def __init__(self, most_parts: int) -> None:
        self.strands = Strands()
        self.most_parts = most_parts
        self.wants_parts = False  # a bound arose that more parts might have avoided

    def doubt(self, reason: str) -> Doubt:
        return Doubt(self.strands.node, reason)

    def unblurrable(self, flow: Flow) -> Flow:
        self.wants_parts = True
        doubt = self.doubt("it takes apart channels that read different inputs")
        return flow.everywhere(lambda track: track.doubted(doubt))

    def overall(self, flow: Flow) -> Tracks:
        """What the tensor reads in any channel."""
        return self._united([part.tracks for part in flow.parts], flow.roles) if flow.parts else ()

    def _united(self, all_tracks: Sequence[Tracks], roles: Sequence[Role]) -> Tracks:
        if len(all_tracks) == 1:
            return all_tracks[0]
        aligned = {p: type(role) is not Scrambled for role in roles for p in positions_in(role)}
        by_axis = [(some, aligned.get(p)) for p, some in enumerate(zip(*all_tracks, strict=True))]
        # The axes of a square image read alike, and are united only once.
        once = {key: united(key[0], self.strands, key[1]) for key in dict.fromkeys(by_axis)}
        tracks = tuple([once[key] for key in by_axis])
        if len(tracks) > 1 and not _separable(all_tracks, tracks):
            doubt = self.doubt("its inputs have gaps that differ on several axes")
            return tuple(track.doubted(doubt) for track in tracks)
        return tracks

    def tidied(self, flow: Flow) -> Flow:
        """With one part for each box, and blurred if that still leaves too many."""
        if len(flow.parts) < 2:
            return flow
        by_box: dict[Box, list[Tracks]] = {}
        for box, tracks in flow.parts:
            by_box.setdefault(box, []).append(tracks)
        if len(by_box) > self.most_parts:
            return self.blurred(flow, range(len(flow.roles)))
        parts = [Part(box, self._united(some, flow.roles)) for box, some in by_box.items()]
        return Flow(flow.roles, tuple(parts))

    def blurred(self, flow: Flow, axes: range) -> Flow:
        """Forget how the field varies along `axes`."""
        varied = {axis for box, _ in flow.parts for axis in axes if box[axis]}
        if not varied:
            return flow
        roles = tuple(BLURRED if a in varied else role for a, role in enumerate(flow.roles))
        parts = [
            Part(tuple(None if a in varied else some for a, some in enumerate(box)), tracks)
            for box, tracks in flow.parts
        ]
        return self.tidied(Flow(roles, tuple(parts)))

    def merged(self, flows: Sequence[Flow]) -> Flow:
        """Flows of one shape, read together."""
        flows = [flow for flow in flows if flow.parts] or flows[:1]
        if len(flows) == 1 and len(flows[0].parts) < 2:
            return flows[0]
        roles = flows[0].roles
        if any(flow.roles != roles for flow in flows):
            roles, clashing = self._agreed(flows)
            flows = self._conformed(flows, roles, clashing)
        return self.tidied(Flow(roles, tuple([part for flow in flows for part in flow.parts])))

    def _agreed(self, flows: Sequence[Flow]) -> tuple[tuple[Role, ...], set[int]]:
        """The merged roles, and the positions that the flows hold in different places."""
        roles: list[Role] = []
        clashing: set[int] = set()
        seen: set[int] = set()
        for offered in zip(*(flow.roles for flow in flows), strict=True):
            held = list(dict.fromkeys(role for role in offered if positions_in(role)))
            positions = {position for role in held for position in positions_in(role)}
            orders = {role.node if isinstance(role, Scrambled) else role for role in held}
            if len(orders) > 1 or len({type(role) for role in held}) > 1:
                clashing |= positions
            if not any(isinstance(role, Scrambled) for role in held):
                clashing |= positions & seen
            seen |= positions
            if len(held) > 1:
                roles.append(Scrambled(frozenset(positions), self.strands.node))
            else:
                features = (role for role in (*UNKNOWN_FEATURES, BATCH) if role in offered)
                roles.append(held[0] if held else next(features, PLAIN))
        return tuple(roles), clashing

    def _conformed(
        self, flows: Sequence[Flow], roles: tuple[Role, ...], clashing: set[int]
    ) -> list[Flow]:
        doubt = self.doubt("its inputs hold a position axis in different places")
        conformed = [flow.changed(clashing, lambda track: track.lost(doubt)) for flow in flows]
        for axis, role in enumerate(roles):
            holders = [flow for flow in conformed if flow.roles[axis] == role]
            for index, flow in enumerate(conformed):
                if positions_in(role) and not positions_in(flow.roles[axis]):
                    onto = None if isinstance(role, Scrambled) else holders[0].parts[0].tracks
                    conformed[index] = self._spread(flow, axis, positions_in(role), onto)
        return conformed

    def _spread(self, flow: Flow, axis: int, positions: list[int], onto: Tracks | None) -> Flow:
        """A flow that lacks `positions`, merged with one that has them on `axis`."""
        if onto and flow.varies_along(axis):
            flow = self.unblurrable(flow)
        flow = self.blurred(flow, range(axis, axis + 1))
        parts = []
        for box, tracks in flow.parts:
            spread = list(tracks)
            for position in positions if onto else ():
                other = (onto or tracks)[position]
                spread[position] = tracks[position].broadcast(other, self.strands.node)
                if other.kept:
                    spread[position] = spread[position].collapsed()
            parts.append(Part(box, tuple(spread)))
        return Flow(flow.roles, tuple(parts))


def _separable(all_tracks: Sequence[Tracks], merged: Tracks) -> bool:
    """Whether a merge can be taken axis by axis.

    Where one input reads nothing on one axis, its reach on the others does not count there.
    """
    strands = [[track.local for track in tracks] for tracks in all_tracks]
    if not any(strand and strand.gaps for some in strands for strand in some):
        return True
    if sum(len(set(on_axis)) > 1 for on_axis in zip(*strands, strict=True)) < 2:
        return True
    whole = [track.local for track in merged]
    return any(all(map(_stands_for, some, whole)) for some in strands)


def _stands_for(strand: Strand | None, merge: Strand | None) -> bool:
    if not (strand and merge and strand.table and merge.table) or strand.gaps:
        return False
    own, period = strand.table, range(len(merge.table.firsts))
    reads = own.at(own.firsts, period), own.at(own.lasts, period)
    return reads == (merge.table.firsts, merge.table.lasts)
