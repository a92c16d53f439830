"""The largest batch, size or variable at which a network stays within limits on its cost.

Costs mostly rise as one of those grows. So the search closes in on the limit from both sides, and
guesses where it lies from the last two values that it tried. They can also fall, as they do with a
stride, so it then looks further on, and starts again from any value that is within the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from math import ceil, exp, log
from typing import Any, NamedTuple

from convcalc.analysis.layout import layouts_of
from convcalc.analysis.network import Network
from convcalc.api import lower
from convcalc.errors import LimitError, SpecError, unknown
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
from convcalc.words import bytes_text, in_words

BATCH, SIZE = "batch", "size"
_COSTS = [name for name, key in KEYS.items() if key.kind in ("count", "bytes")]
_MOST = 2**32
_GUESSES = 10  # after that many, it halves what is left
_MOST_GROWTH = 64  # in one step, since a model may loop over its input
_MISFITS_IN_A_ROW = 64  # of the given network's length; fewer if the value makes it longer
_LAYERS_FITTED = 15_000  # a spec is quick to try, so its misfits may add up to so many layers
_DOUBLINGS = 6  # it looks so far past the limit for a cost that falls again,
_HOPELESS = 8  # but not once the cost is so many times the limit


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
        others = (index for index in range(len(self.layouts)) if index != graph.wrt)
        self.tied = any(map(self._following, others))  # other inputs grow with the main one

    def _following(self, index: int) -> dict[int, int]:
        """For each axis of that input that grows, the axis of the main input that it follows."""
        shape, layout = self.first.inputs[index].shape or (), self.layouts[index]
        if index == self.first.wrt:
            return {axis: axis for axis in self.sides}
        sizes = per_sample(shape)
        if self.name == BATCH and not self.is_variable:
            own = [axis for axis, size in enumerate(shape) if holds_batch(size)]
            own = own or [max(layout.find("N"), 0)] * bool(shape)
            return {axis: self.main for axis in own if sizes[axis] == self.start}
        # A mask's layout may be unknown, so its axes are recognised by their sizes.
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


def _cost(report: Report, limit: Expectation) -> int:
    return int(getattr(report.row(limit.layer), limit.key))


def _meets(report: Report, limit: Expectation) -> bool:
    """By the figure alone, even if that is only a lower bound."""
    cost, (operator, most, _) = _cost(report, limit), limit.condition
    return bool(cost <= most if operator == "<=" else cost < most)


class Point(NamedTuple):
    value: int
    report: Report
    load: float  # its cost divided by the limit; of several, the highest
    within: bool


class Search:
    def __init__(
        self, scale: Scale, limits: Sequence[Expectation], solve_sizes: Callable[[], Solution]
    ) -> None:
        self.scale, self.limits, self.solve_sizes = scale, limits, solve_sizes
        self.points: list[Point] = []
        self.misfits: set[int] = set()  # the values at which the network does not fit
        self.proven = False  # whether the solver has said which sizes work
        self.wasted = 0  # the layers of all the misfits

    def _at(self, value: int) -> Point | None:
        if value in self.misfits:
            return None
        network = Network(self.scale.graph(value))
        if network.rejection:
            resizes = self.scale.sides and self.scale.name != BATCH
            if resizes and not (self.misfits or self.scale.tied):
                self.proven = self.scale.learn(self.solve_sizes())
            self.misfits.add(value)
            # A model's recording ends at the misfit, but costs as much as a whole one.
            self.wasted += max(len(network.graph.nodes), len(self.scale.first.nodes))
            return None
        report = Report(network)
        load = max(_cost(report, one) / max(float(one.condition.value), 0.5) for one in self.limits)
        within = all(_meets(report, one) for one in self.limits)
        self.points.append(Point(value, report, load, within))
        return self.points[-1]

    def _nearest(self, value: int, step: int, stop: int) -> Point | None:
        """The first that fits from `value` on, short of `stop`."""
        first = self.scale.first
        allowed = self.wasted + _MISFITS_IN_A_ROW * len(first.nodes)
        while self.wasted < max(allowed, 0 if first.frozen else _LAYERS_FITTED):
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
        unbounded = high > _MOST
        guess: float = 2 * low if unbounded else (low + high) // 2
        if len(self.points) >= 2 and (unbounded or len(self.points) <= _GUESSES):
            before, last = self.points[-2:]
            rise = log(last.load / before.load) if before.load and last.load else 0
            power = rise and rise / log(last.value / before.value)
            if power > 0:
                guess = last.value * exp(min(-log(last.load) / power, log(_MOST_GROWTH)))
            elif unbounded:
                guess = last.value * _MOST_GROWTH
        return min(max(int(guess), low + 1), high - 1)

    def ends(self) -> tuple[Point | None, Point | None]:
        """The largest that is within the limits, and the next that fits."""
        best, past = self._closed_in(None, self.scale.start)
        while past and (again := self._within_again(past)):
            best, past = self._closed_in(again, 2 * again.value)
        return best, past

    def _within_again(self, past: Point) -> Point | None:
        if self.scale.name == BATCH and not self.scale.is_variable:
            return None
        with suppress(LimitError):
            for value in (past.value * 2**doubling for doubling in range(_DOUBLINGS)):
                # A model takes long to record, so the values below a misfit are not tried.
                stop = 2 * value - 1 if self.scale.first.frozen else value
                point = self._nearest(2 * value, -1, stop)
                if point is None or point.load > _HOPELESS:
                    break
                if point.within:
                    return point
        return None

    def _closed_in(self, best: Point | None, guess: int) -> tuple[Point | None, Point | None]:
        past, low, high = None, best.value if best else 0, _MOST + 1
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
        excesses = (_excess(past.report, one) for one in limits if not _meets(past.report, one))
        solution.past = f"at {_text(scale, past)}, {in_words(excesses)}"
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
        tried = next(more for more in count() if best.value + more + 1 not in search.misfits)
        note = f"no larger {name} that was tried fits, the next {tried:,} among them"
        solution.assumptions = Values((*solution.assumptions, note))
    return solution


def _excess(report: Report, limit: Expectation) -> str:
    """By how much it is missed, since a rounded figure may look the same as its limit."""
    figure = _cost(report, limit)
    over = ceil(figure - limit.condition.value)
    text = bytes_text if KEYS[limit.key].kind == "bytes" else "{:,}".format
    return f"{limit.key} is {text(over)} over" if over > 0 else f"{limit.key} is {text(figure)}"


def _text(scale: Scale, point: Point) -> str:
    is_size = scale.name == SIZE and not scale.is_variable
    return shape_text(point.report.network.input_sizes) if is_size else f"{point.value:,}"
