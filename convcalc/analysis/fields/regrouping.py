"""How splitting and merging axes moves the positions that lie on them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from convcalc import limits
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
from convcalc.analysis.fields.joining import Joiner
from convcalc.analysis.fields.tracks import MIXED
from convcalc.indexing import boxes
from convcalc.indexing.maps import Interleave, Window
from convcalc.indexing.steps import Merge, Split, Step

Factor = tuple[int, int | str]


def moved(flow: Flow, step: Step) -> Flow:
    """The flow with its boxes taken through a step; the roles are left to the caller."""
    parts = [Part(new, tracks) for box, tracks in flow.parts for new in boxes.forward(step, box)]
    return Flow(flow.roles, tuple(parts))


def _factors(roles: Sequence[Role], sizes: Sequence[int]) -> list[Factor]:
    factors: list[Factor] = []
    for role, size in zip(roles, sizes, strict=True):
        assert not isinstance(role, Scrambled)
        factors += role.factors if isinstance(role, Packed) else [(size, role)]
    return factors


def _role_of(factors: Sequence[Factor]) -> Role:
    wide = [role for size, role in factors if size > 1]
    # A position axis of size one gives way only to other positions, as in a row of tokens.
    stays = wide in ([], [BATCH]) or any(role in FEATURES for role in wide)
    kept = [(n, role) for n, role in factors if n > 1 or (stays and isinstance(role, int))]
    roles = {role for _, role in kept or factors}
    if len(kept) == 1:
        return kept[0][1]
    if roles == {IN_FRAME}:
        return IN_FRAME
    if not kept or roles.issubset(FEATURES):
        return BLURRED if roles & {*UNKNOWN_FEATURES} else BATCH if BATCH in roles else PLAIN
    return Packed(tuple(kept))


def finer(role: Role) -> tuple[int, int, int] | None:
    """(position, size, factor) where the axis is a position with only channels inside it."""
    if not isinstance(role, Packed):
        return None
    (size, position), *inner = role.factors
    if isinstance(position, int) and all(inside in FEATURES for _, inside in inner):
        return position, size, prod(size for size, _ in inner)
    return None


def fused(joiner: Joiner, flow: Flow, axis: int) -> Flow:
    """A pixel shuffle on an axis for which `finer` holds. Each box says which slots it fills."""
    role = flow.roles[axis]
    found = finer(role)
    assert found and isinstance(role, Packed)
    position, size, factor = found
    if any(inside in UNKNOWN_FEATURES for _, inside in role.factors):
        flow = joiner.unblurrable(flow)
    parts = []
    for box, tracks in flow.parts:
        shuffle = Interleave(size, factor, box[axis] or boxes.whole(factor))
        track = tracks[position].slid(shuffle, joiner.strands)
        new_tracks = (*tracks[:position], track, *tracks[position + 1 :])
        parts.append(Part((*box[:axis], None, *box[axis + 1 :]), new_tracks))
    return joiner.tidied(Flow(flow.roles, tuple(parts)).with_roles(axis, 1, position).settled())


def merge(joiner: Joiner, flow: Flow, step: Merge) -> Flow:
    axis, sizes = step.axis, step.sizes
    axes = range(axis, axis + len(sizes))
    old = flow.roles[axis : axes.stop]
    scrambled = [role for role in old if isinstance(role, Scrambled)]
    if scrambled:
        role: Role = Scrambled(
            frozenset(p for r in old for p in positions_in(r)), scrambled[0].node
        )
        flow = joiner.blurred(flow, axes)
    else:
        role = _role_of(_factors(old, sizes))
    found = finer(role)
    if found and step.fuse and found[0] in old and flow.has_features(outside=axes):
        slots = tuple(1 if r == found[0] else n for r, n in zip(old, sizes, strict=True))
        flow = moved(flow, Merge(axis, slots)).with_roles(axis, len(sizes), role)
        return fused(joiner, flow, axis)
    if isinstance(role, Packed) or (not scrambled and prod(sizes) > limits.CHANNEL_WIDTH):
        flow = joiner.blurred(flow, axes)
        role = _role_of(_factors(flow.roles[axis : axes.stop], sizes))
    flattened = PLAIN in old and not flow.has_features(outside=axes)
    flow = moved(flow, step).with_roles(axis, len(sizes), role).settled()
    return flow._replace(flattened=flattened)


def split(joiner: Joiner, flow: Flow, step: Split) -> Flow:
    axis, sizes, role = step.axis, step.sizes, flow.roles[step.axis]
    if isinstance(role, str) or not sizes:
        # An axis of size one behind the batch is a single channel.
        roles: list[Role] = [role] * len(sizes)
        if role == BATCH and prod(sizes) == max(sizes[:1], default=0):
            roles[1:] = [PLAIN] * (len(sizes) - 1)
        return joiner.tidied(moved(flow, step).with_roles(axis, 1, *roles).settled())
    grouped = (
        None if isinstance(role, Scrambled) else _regrouped(_factors([role], [prod(sizes)]), sizes)
    )
    if grouped is None:
        doubt = joiner.doubt("the reshape cuts across a position axis")
        positions = positions_in(role)
        flow = flow.settled().changed(
            positions, lambda track: track.scrambled(doubt, joiner.strands)
        )
        roles = [Scrambled(frozenset(positions), joiner.strands.node)] * len(sizes)
        return moved(flow, step).with_roles(axis, 1, *roles)
    groups, cuts = grouped
    for position, frames in cuts:
        flow = _slid(joiner, flow, position, frames)
    flow = moved(flow, step).with_roles(axis, 1, *map(_role_of, groups)).settled()
    if cuts and not all(map(_is_orderly, flow.roles[axis : axis + len(sizes)])):
        # As when `view` stands in for `transpose`: what looks like time now runs over others too.
        doubt = joiner.doubt(MIXED)
        flow = flow.changed(positions_in(role), lambda track: track.lost(doubt))
    elif cuts and isinstance(role, Packed) and sizes == tuple(n for n, _ in role.factors[::-1]):
        # It has the shape of a transpose, so these may be frames only by accident.
        flow = flow.changed(positions_in(role), lambda track: track.doubted(joiner.doubt(MIXED)))
    for new in range(axis, axis + len(sizes)):
        if finer(flow.roles[new]) and flow.has_features(outside=range(new, new + 1)):
            flow = fused(joiner, flow, new)
    return flow


def _is_orderly(role: Role) -> bool:
    """Whether an axis that holds a position runs through it once for each sample."""
    if not isinstance(role, Packed) or not positions_in(role) or finer(role):
        return True
    return sum(size > 1 and inner != BATCH for size, inner in role.factors) < 2


def _slid(joiner: Joiner, flow: Flow, position: int, window: Window) -> Flow:
    return flow.changed([position], lambda track: track.framed(window, joiner.strands))


def _regrouped(
    factors: Sequence[Factor], sizes: Sequence[int]
) -> tuple[list[list[Factor]], list[tuple[int, Window]]] | None:
    """The factors of each new axis, and the position axes that had to be cut into frames."""
    waiting = list(factors)
    groups: list[list[Factor]] = []
    cuts: list[tuple[int, Window]] = []
    for wanted in sizes:
        group = [waiting.pop(0)] if wanted == 1 and waiting and waiting[0][0] == 1 else []
        while wanted > 1:
            size, role = waiting.pop(0)
            if wanted % size:
                if size % wanted:
                    return None
                frame = size // wanted
                if isinstance(role, int):
                    cuts.append((role, Window(size, frame, frame)))
                waiting.insert(0, (frame, IN_FRAME if isinstance(role, int) else role))
                size = wanted
            group.append((size, role))
            wanted //= size
        groups.append(group)
    groups[-1] += waiting
    return groups, cuts
