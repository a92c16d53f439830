"""Where a tensor keeps each position axis of the input, and so what an index along it means."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from convcalc.analysis.flows import BLURRED, PLAIN, Packed, Role, Scrambled
from convcalc.analysis.network import Network
from convcalc.analysis.tracing.regions import Block, filled
from convcalc.graph import Source
from convcalc.indexing import boxes
from convcalc.indexing.boxes import Box
from convcalc.indexing.steps import Split
from convcalc.shapes import per_sample


class Places:
    """A flattened axis is unpacked first. A position axis that has collapsed has size one."""

    def __init__(self, network: Network, source: Source) -> None:
        self.unpacking: list[Split] = []
        factors: list[tuple[int, Role]] = []
        shape = per_sample(network.tensor(source).shape)
        for size, role in zip(shape, network.router.flows[source].roles, strict=True):
            if isinstance(role, Packed):
                self.unpacking.append(Split(len(factors), tuple(n for n, _ in role.factors)))
            factors += role.factors if isinstance(role, Packed) else [(size, role)]
        roles = [role for _, role in factors]
        self.rank = len(roles)
        self.axes = [
            roles.index(position) if position in roles else None
            for position in range(len(network.position_axes))
        ]
        for position in reversed(range(len(self.axes))):
            if self.axes[position] is None:
                self.axes[position] = self._stand_in(network, source, roles, position)
        self.sizes = [1 if axis is None else factors[axis][0] for axis in self.axes]

    def _stand_in(
        self, network: Network, source: Source, roles: Sequence[Role], position: int
    ) -> int | None:
        """The axis that took a position's place: tokens, or a decoder's behind a summary."""
        for axis, role in reversed(list(enumerate(roles))):
            if isinstance(role, Scrambled) and position in role.positions and axis not in self.axes:
                return axis
        axis, field = network.position_axes[position], network.fields(source)[position]
        if len(roles) != len(network.input) or source.state or field.lookahead is not None:
            return None
        return axis if roles[axis] in (PLAIN, BLURRED) else None

    def spread(self, positions: Box, channels: Box | None = None) -> list[Box]:
        """The tensor's elements at the given positions."""
        box = list(channels or (None,) * self.rank)
        for axis, some, size in zip(self.axes, positions, self.sizes, strict=True):
            if axis is not None and size > 1:
                box[axis] = some
        packed = [tuple(box)]
        for step in reversed(self.unpacking):
            packed = [new for old in packed for new in boxes.backward(step, old)]
        return packed

    def located(self, some: Sequence[Box]) -> Iterator[tuple[Block, Box]]:
        """The inverse of `spread`: elements as their positions and their channels."""
        for step in self.unpacking:
            some = [new for old in some for new in boxes.forward(step, old)]
        for box in some:
            positions = tuple([None if axis is None else box[axis] for axis in self.axes])
            channels = tuple([None if axis in self.axes else on for axis, on in enumerate(box)])
            yield filled(positions, self.sizes), channels


def series_axis(network: Network) -> int | None:
    """Which position axis is time, unless the input is a plain image or volume."""
    return network.time if len(network.position_axes) == 1 or "T" in network.layout else None
