"""The answers about sizes that follow from the layers' rules, for all sizes at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convcalc.analysis.network import Network
from convcalc.errors import ShapeError
from convcalc.graph import TensorId
from convcalc.report.rows import Values, plain
from convcalc.shapes import shape_text
from convcalc.solver import ORDINARY, Undecided, regions
from convcalc.solver.following import Following, is_sizing
from convcalc.solver.formulas import OutputFormulas
from convcalc.solver.question import Question, Unsolvable, add_sides, continued_axes
from convcalc.solver.regions import Box, Point, Region
from convcalc.solver.shape_pass import ShapePass, lossless_region
from convcalc.solver.sizes import Sizes, rule
from convcalc.solver.solution import Solution
from convcalc.solver.trials import confirm, wiring

_NAMED = ("min_size", "max_size", "below", "above", "nearest", "lossless_size", "proportional_size")


class Proof:
    """Fills in a solution from the shape pass. A model is recorded at the size `anchor`.

    With `equal_sides`, only inputs whose sides are all equal count, and boxes have one side.
    `follows` stands in for a recording whose sizes follow those of other tensors.
    """

    def __init__(
        self, question: Question, anchor: Point, equal_sides: bool, follows: Following | None = None
    ) -> None:
        self.question, self.anchor, self.equal_sides = question, anchor, equal_sides
        self.trials, self.input = question.trials, question.trials.input
        self.graph = follows.graph if follows else self.trials.graph(anchor)
        self.follows, self.count = follows, len(self.input.axes)
        self.given = question.given and question.given[: 1 if equal_sides else None]
        self.solution = question.blank()
        self.solution.equal_sides = self.solution.coupled = equal_sides

    def solved(self) -> Solution:
        solution, shapes = self.solution, self._shape_pass(None)
        region = shapes.region
        if not region:
            return self._conflict(shapes)
        box = regions.main_box(region, self.given)
        near = regions.nearest_point(box, self.given or (ORDINARY,) * len(box))
        network = self.trials.network(self.anchor if self.graph.frozen else self._each(near))
        if error := network.error():
            return self._unsolvable([error.layer], error, "")
        recorded = self.trials.network(self.follows.point) if self.follows else network
        source = self.question.source(recorded)
        # Where resizes come and go, a name such as upsample2 passes from one layer to another.
        renumbered = wiring(recorded.graph) != wiring(network.graph)
        if renumbered and self.question.layer and is_sizing(self.graph.nodes[source.node]):
            raise Undecided(f"{self.question.layer} is not the same layer at every size")
        followed = shapes if source == self.graph.output else self._shape_pass(source)
        output = OutputFormulas([(one.shape(source), one.region) for one in followed.branches])
        axes = self._output_axes(output, recorded, source)
        self._add_formulas(output, axes, box)
        self._add_lossless(shapes, box)
        self._add_valid(region, shapes.coupling)
        solution.needs_batch = shapes.needs_batch
        if self.question.wanted is not None:
            self._narrow(output, axes, box)
        if self.graph.frozen:
            named = [tuple(getattr(solution, key)) for key in _NAMED]
            named += self.follows.telling if self.follows else ()
            agrees = self.follows.agrees if self.follows else None
            confirm(self.trials, self.anchor, shapes, list(filter(all, named)), agrees)
        self.question.add_tiling(solution, network)
        return solution

    def _shape_pass(self, kept: TensorId | None) -> ShapePass:
        return self.input.shape_pass(self.graph, kept=kept, equal_sides=self.equal_sides)

    def _each(self, entries: Sequence[Any] | None) -> Any:
        """One entry for each position axis. With equal sides, the single entry is repeated."""
        entries = entries or [None]
        return Values(tuple(entries) * (self.count // len(entries)))

    def _add_valid(self, region: Region, coupling: int | None) -> None:
        solution, given = self.solution, self.question.given
        box = regions.main_box(region, self.given)
        add_sides(solution, self._each(box))
        solution.min_size, solution.max_size = map(
            self._each, regions.extremes([box, *region], box)
        )
        solution.coupled = self.equal_sides or len(region) > 1
        if len(region) > 1 and coupling is not None:
            solution.coupled_at = self.graph.nodes[coupling].name
        others = sorted(regions.joined(regions.without(region, [box])), key=regions.corner)
        solution.alternatives = Values(Values(map(rule, other)) for other in others)
        if given is None:
            return
        low, high = ((min(given),), (max(given),)) if self.equal_sides else (given, given)
        solution.below = self._each(regions.around([box, *others], low)[0])
        solution.above = self._each(regions.around([box, *others], high)[1])
        solution.nearest = self._each(regions.nearest_point(box, high))
        if solution.fits is None:
            solution.fits = self.trials.fits(given)

    def _output_axes(
        self, output: OutputFormulas, network: Network, source: TensorId
    ) -> list[int | None]:
        axes = continued_axes(network, source)
        if len(network.tensor(source).shape) != len(output.shape):
            axes = [None] * self.count
        for index in range(0 if self.equal_sides else self.count):
            if len(following := output.axes_following(index)) == 1:
                axes[index] = following[0]
        return axes

    def _add_formulas(self, output: OutputFormulas, axes: Sequence[int | None], box: Box) -> None:
        solution, letters = self.solution, self.input.letters
        whole = [output.text(axis, letters) for axis in range(len(output.shape))]
        solution.output_formula = Values(whole) if output.same_rank else None
        solution.formula = Values(None if axis is None else whole[axis] for axis in axes)
        ratios = [None if axis is None else output.ratio(axis) for axis in axes]
        solution.ratio = Values(map(plain, ratios))
        sides = [
            output.proportional(axis, index % len(box), ratio, box)
            if axis is not None and ratio
            else None
            for index, (axis, ratio) in enumerate(zip(axes, ratios, strict=True))
        ]
        solution.proportional, solution.proportional_size, solution.proportional_padding = (
            self._with_padding(sides)
        )

    def _add_lossless(self, shapes: ShapePass, box: Box) -> None:
        region = lossless_region(shapes.branches)
        if region is None:
            return
        region = regions.simplified(regions.common(region, box))
        sides = regions.main_box(region, self.given) if region else [Sizes()]
        solution = self.solution
        solution.lossless, solution.lossless_size, solution.lossless_padding = self._with_padding(
            self._each(sides)
        )

    def _with_padding(self, sides: Sequence[Sizes | None]) -> tuple[Values, Values, Values]:
        """The rule of each side, its first size from the input's on, and the difference."""
        given = self.question.given or (0,) * self.count
        starts = [max(given)] * self.count if self.equal_sides else given
        sizes = [side.above(at) if side else None for side, at in zip(sides, starts, strict=True)]
        return (
            Values(None if side is None else rule(side) for side in sides),
            Values(sizes),
            Values(
                size - at if size and at else None for size, at in zip(sizes, given, strict=True)
            ),
        )

    def _narrow(self, output: OutputFormulas, axes: Sequence[int | None], box: Box) -> None:
        wanted = self.question.wanted_axes(output.shape, axes)
        if region := output.giving(wanted):
            coupled_at = self.solution.coupled_at
            self._add_valid(region, None)
            self.solution.coupled_at = coupled_at if len(region) > 1 else None
            return
        near = [output.nearest(wanted, box, step) for step in (-1, 1)]
        options = [
            f"{shape_text(self._each(point))} gives {shape_text(sizes)}"
            for point, sizes in dict.fromkeys(filter(None, near))
            if self.trials.fits(self._each(point))
        ]
        solution, blank = self.solution, self.question.blank()
        for key in ("min_size", "max_size", "rule", "sizes", "below", "above", "nearest"):
            setattr(solution, key, getattr(blank, key))
        problem = f"no input gives the output {shape_text(self.question.wanted or ())}"
        solution.error = Unsolvable(problem, fix=", and ".join(options) or None)

    def _conflict(self, shapes: ShapePass) -> Solution:
        if self.equal_sides:
            raise Undecided("the axes depend on each other, and no equal sides work")
        *earlier, last = (self.graph.nodes[node].name for node in shapes.conflict())
        box = regions.main_box(shapes.narrowings[-1].before, self.given)
        point = regions.nearest_point(box, self.given or regions.corner(box))
        error = self.trials.network(point).error()
        if error is None:
            raise Undecided("the model's code computes with its input's size")
        if error.layer != last:
            return self._unsolvable([error.layer], error, "")
        clash = f"{last} needs a size that {', '.join(earlier)} cannot take; " if earlier else ""
        return self._unsolvable([*earlier, last], error, f"{clash}at {shape_text(point)}, ")

    def _unsolvable(self, layers: Sequence[str], error: ShapeError, lead: str) -> Solution:
        solution = self.solution
        solution.conflict, solution.fits = Values(layers), False if self.given else None
        problem = f"no input size works: {lead}{error.problem}"
        solution.error = Unsolvable(problem, error.place, error.fix)
        return solution
