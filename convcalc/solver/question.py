"""What `solve` was asked about sizes, and the answers that a proof and a scan share."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from convcalc.analysis.network import Network
from convcalc.errors import Error, SpecError
from convcalc.graph import TensorId
from convcalc.indexing.runs import TooScattered
from convcalc.report.report import Report
from convcalc.report.rows import Values
from convcalc.shapes import Dim, Shape, holds_batch, shape_text
from convcalc.solver.regions import Point
from convcalc.solver.sizes import Sizes, as_data, rule
from convcalc.solver.solution import Solution
from convcalc.solver.tiling import NoHalo, Tiler, Tiling, cuts
from convcalc.solver.trials import Trials, tied_inputs

_PATTERN_GOES_ON = (
    "the halo assumes that the model's masks and windows go on alike on longer inputs"
)


class Unsolvable(Error):
    """No size, or no value, gives what was asked for."""

    exit_status = 1


class Question(NamedTuple):
    """`given` is the user's input size, and `wanted` the output that they ask for at `layer`."""

    trials: Trials
    given: Point | None
    wanted: Shape | None
    layer: str | None

    def blank(self) -> Solution:
        opened, graph = self.trials.input, self.trials.first
        return Solution(
            name=graph.name,
            wrt=graph.input.name,
            held={one.name: one.shape or () for one in graph.inputs if one is not graph.input},
            layout=opened.layout,
            axes=Values(opened.letters),
            layer=self.layer,
            assumptions=Values(graph.assumptions),
            size=Values(self.given or ()),
            wanted=None if self.wanted is None else Values(self.wanted),
        )

    def source(self, network: Network) -> TensorId:
        return Report(network).row(self.layer).tensor

    def wanted_axes(self, shape: Sequence[object], axes: Sequence[int | None]) -> dict[int, Dim]:
        """The wanted size of each output axis. `axes` continue the input's position axes."""
        assert self.wanted is not None
        wanted, kept = self.wanted, sorted({axis for axis in axes if axis is not None})
        if kept and len(wanted) in (1, len(kept)):
            return dict(zip(kept, wanted * (len(kept) // len(wanted)), strict=True))
        if (first := len(shape) - len(wanted)) in (0, 1):
            pairs = enumerate(zip(wanted, shape[first:], strict=True), first)
            return {
                axis: size
                for axis, (size, has) in pairs
                if not (holds_batch(size) or holds_batch(has))
            }
        some = f"its {len(kept)} position axes, or " if kept else ""
        raise SpecError(
            f"--output {shape_text(wanted)} does not match the output, which has {len(shape)} axes",
            fix=f"give {some}its whole shape",
        )

    def targets(self, network: Network) -> list[TensorId]:
        """What tiles have to reproduce."""
        return [self.source(network)] if self.layer else [one.tensor for one in network.outputs]

    def _tiling(self, network: Network, axis: int) -> Tiling:
        whole = self._found_tiling(network, axis, local=False)
        if not whole.global_from:
            return whole._replace(no_local_halo=whole.no_halo)
        local = self._found_tiling(network, axis, local=True)
        return local._replace(
            no_halo=whole.no_halo, global_from=whole.global_from, no_local_halo=local.no_halo
        )

    def _found_tiling(self, network: Network, axis: int, local: bool) -> Tiling:
        targets = self.targets(network)
        try:
            alone = len(list(cuts(network, targets, axis))) == 1
            if alone and not local and any(map(network.reads.is_listed, targets)):
                from convcalc.solver.listed_tiling import ListedTiler  # it imports numpy

                return ListedTiler(network, targets, axis, self.trials).tiling()
            return Tiler(network, targets, axis, self.trials, local).tiling()
        except NoHalo as refusal:
            return Tiling(*refusal.args)
        except TooScattered:
            return Tiling("the positions read are too scattered to follow")

    def _size_with_a_halo(self, solution: Solution, network: Network) -> Point | None:
        """A size a little larger that has a halo on the axes that have none.

        A resize or crop that only makes up for rounding does nothing at a size that needs none.
        """
        reads, targets = network.reads, self.targets(network)
        axes = range(len(network.position_axes))
        lacking = [
            axis
            for axis in axes
            if not solution.align[axis] and all(reads.has_axis(one, axis) for one in targets)
        ]
        if not lacking:
            return None
        rounded = list(network.input_sizes)
        for axis in lacking:
            jumps = (network.fields(TensorId(index))[axis].jump for index in network.graph.layers)
            stride = max((jump for jump in jumps if type(jump) is int), default=1)
            rounded[axis] += -rounded[axis] % stride
        for point in dict.fromkeys(map(tuple, (solution.lossless_size, rounded))):
            with suppress(SpecError):
                if all(point) and point != solution.tiled_size and self.trials.fits(point):
                    other = self.trials.network(point)
                    if all(self._tiling(other, axis).align for axis in lacking):
                        return point
        return None

    def add_tiling(self, solution: Solution, network: Network) -> None:
        found = [self._tiling(network, axis) for axis in range(len(network.position_axes))]
        for key, entries in zip(Tiling._fields, zip(*found, strict=True), strict=True):
            setattr(solution, key, Values(entries))
        solution.tiled_size, solution.report = Values(network.input_sizes), Report(network)
        solution.halo_at = Values(self._size_with_a_halo(solution, network) or [None] * len(found))
        listed = any(map(network.reads.is_listed, self.targets(network)))
        if listed and any(solution.align) and network.graph.frozen:
            solution.assumptions = Values((*solution.assumptions, _PATTERN_GOES_ON))
        streams = any(after == 0 for after in solution.halo_after)
        if streams and len(solution.axes) > 1 and network.readings:
            solution.history = Values([None] * len(solution.axes))
            solution.layout_choices = Values(network.layout_options)

    def add_ties(self, solution: Solution) -> None:
        if solution.report and solution.held:
            largest = all(solution.max_size) and self.trials.fits(solution.max_size)
            network = self.trials.network(solution.max_size if largest else solution.tiled_size)
            solution.tied_example = tied_inputs(self.trials, network)
            solution.tied = Values(list(solution.tied_example)[1:])


def continued_axes(network: Network, source: TensorId) -> list[int | None]:
    """For each position axis of the input, the axis of the tensor that continues it."""
    roles, origins = network.reads.roles(source), network.tensor(source).origins[network.graph.wrt]
    return [
        roles.index(index) if index in roles else origins.index(axis) if axis in origins else None
        for index, axis in enumerate(network.position_axes)
    ]


def add_sides(solution: Solution, sides: Sequence[Sizes]) -> None:
    solution.rule = Values(map(rule, sides))
    solution.sizes = Values(map(as_data, sides))
