"""The largest batch, size or variable at which a network stays within limits on its cost.

Costs never fall as one of those grows. So the search closes in on the limit from both sides, and
guesses where it lies from the last two values that it tried.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import exp, log
from typing import Any, NamedTuple

from convcalc.analysis.layout import layouts_of
from convcalc.analysis.network import Network
from convcalc.api import lower
from convcalc.errors import SpecError, unknown
from convcalc.graph import Expectation, Graph, Input
from convcalc.keys import KEYS
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec.reading import Spec
from convcalc.report.expect import outcomes
from convcalc.report.report import Report
from convcalc.report.rows import Values
from convcalc.shapes import Dim, holds_batch, per_sample, shape_text
from convcalc.solver.question import Unsolvable
from convcalc.solver.sizes import END, Sizes, Stretch
from convcalc.solver.solution import Solution
from convcalc.words import in_words

BATCH, SIZE = "batch", "size"
_COSTS = [name for name, key in KEYS.items() if key.kind in ("count", "bytes")]
_MOST = 2**32
_GUESSES = 10  # after that many, it halves what is left
_MOST_GROWTH = 64  # in one step, since a model may loop over its input
_MISFITS_IN_A_ROW = 64
_LAYERS_FITTED = 15_000  # a spec is quick to try, so its misfits may add up to so many layers


def need_limits(expectations: Sequence[Expectation]) -> None:
    fix = "give an upper limit on a cost, as in --expect 'peak_bytes<=8GiB'"
    if not expectations:
        raise SpecError("nothing limits the search for the largest", fix=fix)
    for one in expectations:
        if not is_limit(one):
            problem = f"the largest is found under upper limits on {', '.join(_COSTS)}"
            raise SpecError(f"{problem}, and {one.key} {one.text} is none", one.place, fix)


def is_limit(expectation: Expectation) -> bool:
    return expectation.key in _COSTS and expectation.condition.operator in ("<", "<=")


class Scale:
    """The network at each value of what grows. Of several axes, the value is the longest one's."""

    def __init__(self, origin: Origin, overrides: Overrides, graph: Graph, name: str) -> None:
        self.origin, self.overrides, self.first = origin, overrides, graph
        self.layouts, self.shape = layouts_of(graph), per_sample(graph.input.shape or ())
        layout = self.layouts[graph.wrt]
        self.letters = [letter for letter in layout if letter not in "NC"]
        variables = origin.variables(overrides) if isinstance(origin, Spec) else {}
        self.is_variable, self.name = name in variables, BATCH if name == "N" else name
        if self.is_variable:
            if name in overrides.vars:
                raise SpecError(f"{name} is both set and searched for", fix="leave it out of --set")
            grown, given = [], variables[name]
        else:
            each = {letter: [letter] for letter in self.letters}
            choices = {BATCH: ["N"], SIZE: ["T"] if "T" in layout else self.letters, **each}
            if self.name not in choices:
                raise unknown("thing to grow", name, [*choices, *variables])
            if not (grown := [layout.index(x) for x in choices[self.name] if x in layout]):
                fix = "name its axes with --layout, such as NCL"
                raise SpecError(f"the input, of layout {layout}, has no {self.name}", fix=fix)
            given = max(self.shape[axis] for axis in grown)
        self.start = given if type(given) is int and given > 0 else 1
        self.sides = {axis: Sizes.span() for axis in grown}  # the sizes that may work
        self.main = max(grown, key=self.shape.__getitem__, default=-1)
        self.sets_the_size = self.name != BATCH and len(grown) == len(self.letters)
        self.tied = any(self._following(index) for index in self._others())

    def _others(self) -> list[int]:
        return [index for index in range(len(self.layouts)) if index != self.first.wrt]

    def _following(self, index: int) -> dict[int, int]:
        """The axes of an input that grow, each with the axis of the main input that it equals."""
        shape, layout = self.first.inputs[index].shape or (), self.layouts[index]
        if index == self.first.wrt:
            return {axis: axis for axis in self.sides}
        sizes = per_sample(shape)
        if self.name == BATCH and not self.is_variable:
            own = [axis for axis, size in enumerate(shape) if holds_batch(size)]
            own = own or [max(layout.find("N"), 0)] * bool(shape)
            return {axis: self.main for axis in own if sizes[axis] == self.start}
        # Nothing may show the layout of a mask, but it is as long as its sequence.
        axes = [axis for axis, x in enumerate(layout) if x not in "NC"] or range(1, len(shape))
        equal = {self.shape[axis]: axis for axis in self.sides}
        return {axis: equal[sizes[axis]] for axis in axes if sizes[axis] in equal}

    def values(self, value: int, step: int) -> Iterator[int]:
        """Those that may work, from `value` up or down."""
        side = self.sides.get(self.main) or Sizes.span()
        while value > 0 and (near := side.above(value) if step > 0 else side.below(value)):
            yield near
            value = near + step

    def graph(self, value: int) -> Graph:
        if self.is_variable:
            variables = {**self.overrides.vars, self.name: value}
            return lower(self.origin, self.overrides._replace(vars=variables))
        sizes = {
            axis: side.below(max(self.shape[axis] * value // self.start, 1)) or side.least
            for axis, side in self.sides.items()
        }
        inputs = [self._resized(index, sizes) for index in range(len(self.layouts))]
        if self.first.frozen:
            return self.origin.graph(self.overrides._replace(input=inputs, size=None))
        return self.first._replace(inputs=inputs)

    def _resized(self, index: int, sizes: dict[int, int]) -> Input:
        one = self.first.inputs[index]
        shape: list[Dim] = list(per_sample(one.shape or ()))  # a free batch counts as one
        for axis, main in self._following(index).items():
            shape[axis] = sizes[main]
        return one._replace(shape=tuple(shape), example=None)

    def learn(self, solution: Solution) -> bool:
        """Takes the sizes that work from the solver. False unless they are proven."""
        for letter, stretches in zip(solution.axes, solution.sizes, strict=True):
            axis = self.layouts[self.first.wrt].index(letter)
            if axis in self.sides and stretches and not solution.searched:
                self.sides[axis] = Sizes(map(_stretch, stretches))
        return solution.solved and not solution.searched


def _stretch(data: dict[str, Any]) -> Stretch:
    residues = tuple((first, last + 1) for first, last in data["remainders"])
    return Stretch(data["from"], (data["to"] or END - 1) + 1, data["period"], residues)


class Point(NamedTuple):
    value: int
    report: Report
    load: float  # the largest share of a limit that it takes
    within: bool  # by the figures, even if they are only lower bounds


class Search:
    def __init__(
        self, scale: Scale, limits: Sequence[Expectation], solve_sizes: Callable[[], Solution]
    ) -> None:
        self.scale, self.limits, self.solve_sizes = scale, limits, solve_sizes
        self.points: list[Point] = []
        self.misfits: set[int] = set()
        self.proven = False  # whether the solver has said which sizes work
        self.spare = 0 if scale.first.frozen else _LAYERS_FITTED // len(scale.first.nodes)

    def _at(self, value: int) -> Point | None:
        if value in self.misfits:
            return None
        network = Network(self.scale.graph(value))
        if network.rejection:
            resizes = self.scale.sides and self.scale.name != BATCH
            if resizes and not (self.misfits or self.scale.tied):
                self.proven = self.scale.learn(self.solve_sizes())
            self.misfits.add(value)
            return None
        report, load, within = Report(network), 0.0, True
        for key, (operator, limit, _), _, layer, _ in self.limits:
            figure = getattr(report.row(layer), key)
            load = max(load, figure / max(float(limit), 0.5))
            within &= figure < limit or (figure == limit and operator == "<=")
        self.points.append(Point(value, report, load, within))
        return self.points[-1]

    def _nearest(self, value: int, step: int, stop: int) -> Point | None:
        """The first that fits from `value` on, short of `stop`."""
        for _ in range(max(self.spare - len(self.misfits), _MISFITS_IN_A_ROW)):
            # A misfit may teach the scale its sizes, so it is asked anew each time.
            near = next(self.scale.values(value, step), stop)
            if (stop - near) * step <= 0:
                break
            if point := self._at(near):
                return point
            value = near + step
        return None

    def _around(self, guess: int, low: int, high: int) -> Point | None:
        """One between `low` and `high` that fits. Multiples of the given value are likely to."""
        point = self._nearest(guess, -1, low) or self._nearest(guess + 1, 1, high)
        multiple = max(guess // self.scale.start, low // self.scale.start + 1) * self.scale.start
        return point or (self._at(multiple) if multiple < high else None)

    def untried(self, low: int, high: int) -> bool:
        """Whether some value between them might still fit."""
        values = (one for one in self.scale.values(low + 1, 1) if one not in self.misfits)
        return next(values, high) < high

    def _guess(self, low: int, high: int) -> int:
        """Where a power law through the last two points meets the limit."""
        guess: float = (low + high) // 2 if high <= _MOST else 2 * low
        if 2 <= len(self.points) <= _GUESSES or (high > _MOST and self.points[1:]):
            (a, _, at_a, _), (b, _, at_b, _) = self.points[-2:]
            power = log(at_b / at_a) / log(b / a) if at_a and at_b else 0
            steps = -log(at_b) / power if power > 0 else log(_MOST) if high > _MOST else None
            guess = guess if steps is None else b * exp(min(steps, log(_MOST_GROWTH)))
        return min(max(int(guess), low + 1), high - 1)

    def ends(self) -> tuple[Point | None, Point | None]:
        """The largest that is within the limits, and the next that fits."""
        best = past = None
        low, high, guess = 0, _MOST + 1, self.scale.start
        while low + 1 < high:
            point = self._around(guess, low, high)
            if point is None:
                high = guess
            elif point.within:
                best, low = point, max(point.value, guess)
            else:
                past, high = point, min(point.value, guess)
            guess = self._guess(low, high) if point else (low + high) // 2
        return best, past


def largest(
    scale: Scale, limits: Sequence[Expectation], solve_sizes: Callable[[], Solution]
) -> Solution:
    search = Search(scale, limits, solve_sizes)
    (best, past), name = search.ends(), scale.name
    wanted = in_words(f"{one.key} {one.text}" for one in limits)
    solution = Solution(name=scale.first.name, variable=name, largest=True, layer=limits[0].layer)
    if past:
        missed = [one for one in outcomes(past.report, limits) if not one.passed]
        solution.past = f"at {_text(scale, past)}, " + in_words(
            f"{one.expectation.key} is {one.actual.partition(', which')[0]}" for one in missed
        )
    if past and search.untried(best.value if best else 0, past.value):
        least = f"at least {_text(scale, best)} and " if best else ""
        problem = f"the largest {name} is {least}below {_text(scale, past)}"
        raise SpecError(
            f"{problem}; too few values fit for all of those to be tried",
            fix="try the values that you know to fit, with the same --expect",
        )
    if best is None:
        error = Network(scale.graph(scale.start)).error()
        why = solution.past or (error.problem if error else "none fits")
        solution.error = Unsolvable(f"no {name} meets {wanted}: {why}")
        return solution
    if best.value >= _MOST - _MISFITS_IN_A_ROW and not past:
        raise SpecError(f"{wanted} holds at any {name}, as far as {_MOST:,}")
    if unproven := next((one for one in outcomes(best.report, limits) if not one.passed), None):
        problem = f"the largest {name} is at most {_text(scale, best)}, where {unproven}"
        raise SpecError(
            problem, fix="leave a margin below that, or limit other layers with --layer"
        )
    network = best.report.network
    solution.value, solution.report, solution.layout = best.value, best.report, network.layout
    solution.size, solution.assumptions = (
        Values(network.input_sizes),
        Values(network.graph.assumptions),
    )
    if not (past or search.proven):
        note = f"no larger {name} that was tried fits, the next {_MISFITS_IN_A_ROW} among them"
        solution.assumptions = Values((*solution.assumptions, note))
    return solution


def _text(scale: Scale, point: Point) -> str:
    is_size = scale.name == SIZE and not scale.is_variable
    return shape_text(point.report.network.input_sizes) if is_size else f"{point.value:,}"
