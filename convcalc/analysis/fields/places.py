"""Where a tensor keeps each position axis of the input, and so what an index along it means."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from convcalc.analysis.fields.flows import Packed, Role, Scrambled
from convcalc.analysis.fields.routing import Router
from convcalc.graph import TensorId
from convcalc.indexing import boxes
from convcalc.indexing.boxes import Box
from convcalc.indexing.regions import Block, filled
from convcalc.indexing.steps import Split


class Places(NamedTuple):
    """For each position axis of the input, the axis that holds it and that axis's size.

    A position that has collapsed has no axis, and size 1.
    """

    rank: int
    axes: Sequence[int | None]
    sizes: list[int]
    unpacking: Sequence[Split]  # flattened axes are split up by these before `axes` are counted
    # Where no single axis holds each position, as among windows: numpy arrays that broadcast to the
    # tensor, behind one leading axis, and give the output that each element belongs to, or -1.
    labels: Sequence[Any] | None = None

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


def places_of(router: Router, tensor: TensorId, shape: Sequence[int]) -> Places:
    roles, stand_ins = router.flows[tensor].roles, _stand_ins(router, tensor)
    unpacking: list[Split] = []
    factors: list[tuple[int, Role]] = []
    for size, role in zip(shape, roles, strict=True):
        # Beside a stand-in, an axis counts as it is, whatever was flattened into it.
        if isinstance(role, Packed) and not stand_ins:
            unpacking.append(Split(len(factors), tuple(n for n, _ in role.factors)))
            factors += role.factors
        else:
            factors.append((size, role))
    own = {role: axis for axis, (_, role) in reversed(list(enumerate(factors)))}
    axes = [stand_ins.get(position, own.get(position)) for position in range(len(router.lengths))]
    sizes = [1 if axis is None else factors[axis][0] for axis in axes]
    return Places(len(factors), axes, sizes, unpacking)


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
