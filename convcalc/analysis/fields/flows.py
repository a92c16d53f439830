"""Where the input's position axes lie in a tensor, and what each part of the tensor reads."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from convcalc.analysis.fields.tracks import Track
from convcalc.indexing.boxes import Box

# What an axis holds, other than positions.
BATCH = "batch"
PLAIN = "plain"  # channels or features; the parts' boxes say how the field varies along it
BLURRED = "blurred"  # the same, but how it varies is no longer known
IN_FRAME = "in frame"  # the steps inside each frame of a position axis that was cut; blurred too
FEATURES = (PLAIN, BLURRED, IN_FRAME)
UNKNOWN_FEATURES = (BLURRED, IN_FRAME)


class Packed(NamedTuple):
    """Several axes flattened into one, outermost first, each as (size, role)."""

    factors: tuple[tuple[int, int | str], ...]

    @property
    def has_features(self) -> bool:
        return any(role in FEATURES for _, role in self.factors)


class Scrambled(NamedTuple):
    """Positions that the layer at `node` left in an order that has no index map."""

    positions: frozenset[int]
    node: int


# An integer is the input's position axis of that number.
Role = int | str | Packed | Scrambled


class Part(NamedTuple):
    """The channels in `box` read what `tracks` says, one track per position axis."""

    box: Box
    tracks: tuple[Track, ...]


class Flow(NamedTuple):
    roles: tuple[Role, ...]
    parts: tuple[Part, ...]  # none for a constant
    flattened: bool = False  # Flatten has just made features of one channel's positions

    def with_roles(self, axis: int, count: int, *roles: Role) -> Flow:
        """With `count` axes from `axis` on replaced by `roles`."""
        return Flow((*self.roles[:axis], *roles, *self.roles[axis + count :]), self.parts)

    def changed(self, positions: Collection[int], change: Callable[[Track], Track]) -> Flow:
        parts = []
        for box, tracks in self.parts:
            new = list(tracks)
            for position in positions:
                new[position] = change(tracks[position])
            parts.append(Part(box, tuple(new)))
        return Flow(self.roles, tuple(parts))

    def everywhere(self, change: Callable[[Track], Track]) -> Flow:
        return self.changed(range(len(self.parts[0].tracks) if self.parts else 0), change)

    def settled(self) -> Flow:
        """With the timing frozen on exactly those positions that have no axis of their own."""
        live = [role for role in self.roles if isinstance(role, int)]
        return self.everywhere(Track.collapsed).changed(live, Track.resumed)

    def holds(self, position: int) -> bool:
        return any(position in positions_in(role) for role in self.roles)

    def keeps_apart(self, position: int) -> bool:
        """Whether the position lies on an axis without features: its own, or one of tokens."""
        return any(position in positions_in(r) and runs_over_positions(r) for r in self.roles)

    def varies_along(self, axis: int) -> bool:
        return self.roles[axis] in UNKNOWN_FEATURES or any(box[axis] for box, _ in self.parts)

    def has_features(self, outside: range) -> bool:
        return any(r in FEATURES for a, r in enumerate(self.roles) if a not in outside)


def positions_in(role: Role) -> list[int]:
    if isinstance(role, Packed):
        return [inner for _, inner in role.factors if isinstance(inner, int)]
    if isinstance(role, Scrambled):
        return sorted(role.positions)
    return [role] if isinstance(role, int) else []


def runs_over_positions(role: Role) -> bool:
    return bool(positions_in(role)) and not (isinstance(role, Packed) and role.has_features)
