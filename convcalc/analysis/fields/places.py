"""Where a tensor keeps each position axis of the input, and so what an index along it means."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from convcalc.analysis.fields.flows import Packed, Role, Scrambled
from convcalc.analysis.fields.routing import Router
from convcalc.graph import TensorId
from convcalc.indexing import boxes
from convcalc.indexing.boxes import Box
from convcalc.indexing.regions import Block, filled
from convcalc.indexing.steps import Split


class Places:
    """A flattened axis is unpacked first. A position axis that has collapsed has size one."""

    def __init__(self, router: Router, source: TensorId, shape: Sequence[int]) -> None:
        self.unpacking: list[Split] = []
        factors: list[tuple[int, Role]] = []
        flow = router.flows[source]
        for size, role in zip(shape, flow.roles, strict=True):
            if isinstance(role, Packed):
                self.unpacking.append(Split(len(factors), tuple(n for n, _ in role.factors)))
            factors += role.factors if isinstance(role, Packed) else [(size, role)]
        roles = [role for _, role in factors]
        self.axes = [
            roles.index(position) if position in roles else None
            for position in range(len(router.lengths))
        ]
        if stand_ins := _stand_ins(router, source):
            # The axis counts as it is, whatever was flattened into it.
            self.unpacking, factors = [], list(zip(shape, flow.roles, strict=True))
            self.axes = [
                stand_ins.get(
                    position, flow.roles.index(position) if position in flow.roles else None
                )
                for position in range(len(self.axes))
            ]
        self.rank = len(factors)
        self.sizes = [1 if axis is None else factors[axis][0] for axis in self.axes]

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


def _stand_ins(router: Router, source: TensorId) -> dict[int, int]:
    """By position, the axis that took its place: tokens, or a decoder's behind a summary."""
    axes: dict[int, int] = {}
    flow = router.flows[source]
    for axis, role in reversed(list(enumerate(flow.roles))):
        if isinstance(role, Scrambled) and (left := role.positions - {*axes, *flow.roles}):
            axes[max(left)] = axis
    for axis, position in enumerate(router.rebuilt.get(source, ())):
        if position is not None and not flow.holds(position):
            axes[position] = axis
    for position, axis in router.stamped.get(source, {}).items():
        axes[position] = axis
    return axes
