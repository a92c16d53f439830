"""A question about sizes, and the parts of its answer that need no formula."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, partial
from operator import add
from typing import NamedTuple

from convcalc.analysis.network import Network
from convcalc.errors import Error, SpecError
from convcalc.graph import Source
from convcalc.report.report import Report
from convcalc.report.rows import Values
from convcalc.shapes import Dim, N, Shape, shape_text
from convcalc.solver import notation
from convcalc.solver.regions import Point
from convcalc.solver.sizes import Sizes
from convcalc.solver.solution import Solution
from convcalc.solver.tiling import tilings
from convcalc.solver.trials import Trials


class Unsolvable(Error):
    """No size, or no value, gives what was asked for."""

    exit_status = 1


class Question(NamedTuple):
    trials: Trials
    given: Point | None
    wanted: Shape | None
    layer: str | None

    def blank(self) -> Solution:
        frame = self.trials.frame
        return Solution(
            name=self.trials.first.name,
            layout=frame.layout,
            axes=Values(frame.letters),
            layer=self.layer,
            size=Values(self.given or ()),
            wanted=None if self.wanted is None else Values(self.wanted),
        )

    def source(self, network: Network) -> Source:
        return Report(network).row(self.layer).source

    def wanted_axes(self, shape: Sequence[object], axes: Sequence[int | None]) -> dict[int, Dim]:
        """The wanted size of each output axis. `axes` continue the input's position axes."""
        assert self.wanted is not None
        wanted, kept = self.wanted, sorted({axis for axis in axes if axis is not None})
        if kept and len(wanted) in (1, len(kept)):
            return dict(zip(kept, wanted * (len(kept) // len(wanted)), strict=True))
        if (first := len(shape) - len(wanted)) in (0, 1):
            pairs = enumerate(zip(wanted, shape[first:], strict=True), first)
            return {axis: size for axis, (size, has) in pairs if N not in (size, has)}
        some = f"its {len(kept)} position axes, or " if kept else ""
        raise SpecError(
            f"--output {shape_text(wanted)} does not match the output, which has {len(shape)} axes",
            fix=f"give {some}its whole shape",
        )

    def add_tiling(self, solution: Solution, network: Network) -> None:
        source, point = self.source(network), tuple(network.input_sizes)
        axes = range(len(point))
        found = tilings(network, source, cache(partial(self._longer, point)))
        solution.align, solution.halo_before, solution.halo_after, *others = map(
            Values, zip(*found, strict=True)
        )
        solution.no_halo, solution.global_from = others
        solution.halo = Values(t.align and max(t.before or 0, t.after or 0) for t in found)
        time = network.time
        causal = time is not None and network.fields(source)[time].causal()
        solution.history = Values(
            found[axis].before if causal and axis == time else None for axis in axes
        )
        solution.tiled_size, solution.report = Values(point), Report(network)

    def _longer(self, point: Point, extras: Sequence[int]) -> tuple[Network, Source] | None:
        try:
            network = self.trials.network(tuple(map(add, point, extras)))
        except SpecError:
            return None
        return None if network.rejection else (network, self.source(network))


def add_sides(solution: Solution, sides: Iterable[Sizes]) -> None:
    sides = list(sides)
    solution.min_size = Values(side.least for side in sides)
    solution.max_size = Values(side.most for side in sides)
    solution.rule = Values(map(notation.rule, sides))
    solution.sizes = Values(map(notation.data, sides))


def continued_axes(network: Network, source: Source) -> list[int | None]:
    """For each position axis of the input, the axis of the tensor that continues it."""
    roles, origins = network.router.flows[source].roles, network.tensor(source).origins
    return [
        roles.index(index) if index in roles else origins.index(axis) if axis in origins else None
        for index, axis in enumerate(network.position_axes)
    ]
