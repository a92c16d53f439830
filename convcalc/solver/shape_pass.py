"""The shape pass for all input sizes at once: which of them fit, and every size as a formula."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.analysis.shapes import Rejection, apply_rule
from convcalc.errors import NeedsBatch, Place, SpecError
from convcalc.graph import Graph, TensorId
from convcalc.indexing.maps import Border, Frames, IndexMap, Window
from convcalc.indexing.resampling import Resample
from convcalc.indexing.steps import Along, Route
from convcalc.layers.declare import Call, Fit
from convcalc.shapes import Dim, Shape, shape_text
from convcalc.solver import Undecided, algebra, conditions, regions
from convcalc.solver.algebra import Expression
from convcalc.solver.conditions import Condition
from convcalc.solver.regions import Box, Region
from convcalc.solver.symbols import Path, Symbol, decisions, expression_of, results

_STEPS_PER_LAYER = 8
_TOO_MANY_WAYS = "the layers behave in too many different ways"

Formulas = tuple[Dim | Expression, ...]  # a shape
Padding = tuple[tuple[int, int], ...]  # (axis, how many of its last positions are only padding)


class SymbolicTensor(NamedTuple):
    shape: Formulas
    padding: Padding = ()


class LayerResult(NamedTuple):
    """What a layer that fits makes."""

    tensors: tuple[tuple[str, SymbolicTensor], ...]  # by the name of the state; "" is the output
    weights: tuple[tuple[str, Formulas], ...]
    lossless: frozenset[Condition]


class Refusal(NamedTuple):
    """A rule cannot tell whether its layer fits."""

    problem: str
    place: Place | None
    fix: str | None
    needs_batch: bool


class Branch:
    """A region of input sizes in which every tensor has one formula."""

    def __init__(
        self, region: Region, lossless: Region | None, held: dict[TensorId | int, Any]
    ) -> None:
        self.region = region
        self.lossless = lossless  # may reach outside the region; None where it is not known
        self.held = held  # tensors by their source and weights by their layer, while needed
        self.known: dict[Hashable, LayerResult] = {}  # the region only shrinks, so these stay true

    def shape(self, source: TensorId) -> Formulas:
        tensor: SymbolicTensor = self.held[source]
        return tensor.shape

    def lossless_part(self) -> Region | None:
        if self.lossless is None:
            return None
        return [part for box in self.region for part in regions.common(self.lossless, box)]


class Narrowing(NamedTuple):
    """The input sizes that still fit before and after a layer that rejects some."""

    node: int
    before: Region
    after: Region


class ShapePass:
    """Runs every layer's rule on symbols, and splits the sizes where the rules branch.

    Afterwards `region` has the sizes that fit, and `branches` the formulas of the outputs and of
    `kept`. If no size fits, the last of the `narrowings` names the layer that rejected the rest.
    """

    def __init__(
        self,
        graph: Graph,
        shape: Formulas,
        box: Box,
        time: int | None,
        steps: int | None = None,
        kept: TensorId | None = None,
    ) -> None:
        """Raises Undecided after `steps` of work, or by default after the limit of `solve`."""
        self.graph, self.box = graph, box
        steps = steps or limits.SOLVE_STEPS + _STEPS_PER_LAYER * len(graph.nodes)
        self.budget = limits.Budget(steps, lambda: Undecided(_TOO_MANY_WAYS))
        self.time = None if time is None else shape[time]
        shapes = [
            shape if i == graph.wrt else one.shape or () for i, one in enumerate(graph.inputs)
        ]
        held: dict[Any, Any] = {TensorId(i): SymbolicTensor(some) for i, some in enumerate(shapes)}
        self.branches = [Branch([box], [box], held)]
        self.region: Region = [box]  # all that the branches hold
        self.narrowings: list[Narrowing] = []
        self.coupling: int | None = None  # the layer from which the axes depend on each other
        self.needs_batch = False  # sizes were left out that may fit some batch, but not a free one
        self._stuck: list[Branch] = []
        self._last_use = graph.last_uses() | {kept or graph.output: len(graph.nodes)}
        self._shared = {node.shares for node in graph.nodes}
        self._reached = {graph.wrt}  # the nodes that depend on the input, and so can lose some
        for index in graph.layers:
            self._visit(index)
            if not self.branches:
                break

    def _visit(self, index: int) -> None:
        if any(source.node in self._reached for source in self.graph.nodes[index].sources):
            self._reached.add(index)
        before, after, narrowed = self.branches, [], False
        for branch in before:
            self.budget.spend(regions.length(branch.region))
            outcomes = self._outcomes(index, branch)
            narrowed |= len(outcomes) != 1 or outcomes[0][1] is not branch.region
            if len(outcomes) == 1 and not narrowed:
                after.append(self._advanced(index, branch, outcomes[0][0]))
                continue
            for outcome, region in outcomes:
                new = Branch(region, branch.lossless, dict(branch.held))
                new.known = branch.known if len(outcomes) == 1 else {}
                after.append(self._advanced(index, new, outcome))
        self.branches, self._stuck = _merged(after) if len(after) > 1 else after, before
        if narrowed:
            region = regions.simplified([box for each in self.branches for box in each.region])
            self.narrowings.append(Narrowing(index, self.region, region))
            self.region = region
            if len(region) < 2 or self.coupling is None:
                self.coupling = index if len(region) > 1 else None

    def _outcomes(self, index: int, branch: Branch) -> list[tuple[LayerResult, Region]]:
        node = self.graph.nodes[index]
        if not all(source in branch.held for source in node.sources):
            return []
        inputs = tuple([branch.held[source] for source in node.sources])
        shared = None if node.shares is None else branch.held[node.shares]
        key = (id(node.layer), id(node.args), inputs, shared, index in self._shared)
        if known := branch.known.get(key):
            return [(known, branch.region)]
        run = partial(self._run, index, inputs, shared)
        tree = decisions(run, regions.hull(branch.region), self.budget)
        found: dict[LayerResult, Region] = {}
        for outcome, part in results(tree, branch.region):
            if type(outcome) is Refusal:
                self._refuse(outcome, part)
            else:
                found[outcome] = regions.joined(found[outcome] + part) if outcome in found else part
        for first, second in permutations(list(found), 2):
            if first in found and second in found and _stands_for(first, second, found[second]):
                found[first] = regions.joined(found[first] + found.pop(second))
        if len(found) == 1:
            branch.known[key] = next(iter(found))
        return list(found.items())

    def _refuse(self, refusal: Refusal, region: Region) -> None:
        problem, place, fix, needs_batch = refusal
        if not needs_batch:
            size = shape_text(regions.corner(region[0]))
            raise SpecError(f"cannot tell which sizes fit: at {size}, {problem}", place, fix)
        self.needs_batch = True

    def _run(
        self, index: int, inputs: Sequence[SymbolicTensor], shared: Any, path: Path
    ) -> LayerResult | Refusal | None:
        """One layer's rule along one path. None if the layer does not fit."""
        shapes = [_symbols(tensor.shape, path) for tensor in inputs]
        try:
            call, _, fit = apply_rule(self.graph, index, shapes, self._time_axis(inputs))
        except Rejection:
            return None
        except SpecError as error:
            return Refusal(error.problem, error.place, error.fix, isinstance(error, NeedsBatch))
        if shared is not None and fit.weights != {n: _symbols(s, path) for n, s in shared}:
            return None
        lossless: list[Condition] = []
        padding: Padding = ()
        for tensor, route in zip(inputs, fit.routes, strict=True):
            if route:
                found, padding = _lossless(route, tensor.padding)
                lossless += found
        states = [
            (name, SymbolicTensor(_formulas(state.shape))) for name, state in fit.states.items()
        ]
        weights = self._noted(index, call, fit).items()
        return LayerResult(
            (("", SymbolicTensor(_formulas(fit.shape), padding)), *states),
            tuple([(name, _formulas(shape)) for name, shape in weights]),
            frozenset([c for c in lossless if not conditions.settled(c, path.box)]),
        )

    def _noted(self, index: int, call: Call, fit: Fit) -> Mapping[str, Shape]:
        """The weights that a layer's result lists: those that a later layer shares."""
        return fit.weights if index in self._shared else {}

    def _time_axis(self, inputs: Sequence[SymbolicTensor]) -> int | None:
        if not inputs or not isinstance(self.time, Expression):
            return None
        axes = algebra.axes_of(self.time)
        found = enumerate(map(as_expression, inputs[0].shape))
        return next((a for a, size in found if algebra.axes_of(size) == axes), None)

    def _advanced(self, index: int, branch: Branch, outcome: LayerResult) -> Branch:
        node, held = self.graph.nodes[index], branch.held
        for source in node.sources:
            if self._last_use[source] == index:
                held.pop(source, None)
        for state, tensor in outcome.tensors:
            if TensorId(index, state) in self._last_use:
                held[TensorId(index, state)] = tensor
        if index in self._shared:
            held[index] = outcome.weights
        if outcome.lossless and branch.lossless and index in self._reached:
            try:
                branch.lossless = conditions.meeting(outcome.lossless, branch.lossless)
            except Undecided:
                branch.lossless = None
        return branch

    def conflict(self) -> list[int]:
        """Where nothing fits: the layers that reject what the last one needs, then that one."""
        *earlier, last = self.narrowings
        wanted: Region = []
        try:
            for branch in self._stuck:
                if anywhere := self._with_inputs(last.node, branch):
                    outcomes = self._outcomes(last.node, Branch(anywhere, None, branch.held))
                    wanted += [box for _, part in outcomes for box in part]
        except (Undecided, SpecError):
            wanted = [self.box]
        opposed = []
        for node, before, after in earlier:
            asked = [part for box in wanted for part in regions.common(before, box)]
            if regions.without(asked, after):
                opposed.append(node)
        return [*opposed, last.node]

    def _with_inputs(self, index: int, branch: Branch) -> Region:
        """All sizes for which the formulas of a layer's inputs give no empty axis."""
        sources = [source for source in self.graph.nodes[index].sources if source in branch.held]
        sizes = {size for s in sources for size in branch.shape(s) if isinstance(size, Expression)}
        factors = [part for size in sizes for part in algebra.factors(size)]
        return conditions.meeting([Condition(algebra.shifted(f, -1)) for f in factors], [self.box])


def as_expression(size: Dim | Expression) -> Expression:
    """A free batch counts as zero, which equals no size."""
    if isinstance(size, Expression):
        return size
    return algebra.number(0 if isinstance(size, str) else size)


def _symbols(shape: Formulas, path: Path) -> Any:
    return tuple([Symbol(size, path) if isinstance(size, Expression) else size for size in shape])


def _formulas(shape: Iterable[Any]) -> Formulas:
    return tuple([conditions.shortest(s.expression) if type(s) is Symbol else s for s in shape])


def _stands_for(first: LayerResult, second: LayerResult, region: Region) -> bool:
    """Whether `first` equals `second` throughout the region, as the two sides of a `max` may."""
    ours, theirs = first.tensors[0][1], second.tensors[0][1]
    rest_alike = (ours.padding, first.tensors[1:], first.weights) == (
        theirs.padding,
        second.tensors[1:],
        second.weights,
    )
    if not rest_alike or len(ours.shape) != len(theirs.shape):
        return False
    pairs = [(a, b) for a, b in zip(ours.shape, theirs.shape, strict=True) if a != b]
    if any(isinstance(size, str) for pair in pairs for size in pair):
        return False
    needed = [conditions.equal(*map(as_expression, pair)) for pair in pairs]
    needed += first.lossless ^ second.lossless
    return all(conditions.holds_throughout(condition, region) for condition in needed)


def _merged(branches: Sequence[Branch]) -> list[Branch]:
    alike: dict[Hashable, list[Branch]] = {}
    for branch in branches:
        alike.setdefault(frozenset(branch.held.items()), []).append(branch)
    return [some[0] if len(some) == 1 else _united(some) for some in alike.values()]


def _united(branches: Sequence[Branch]) -> Branch:
    region = regions.joined([box for branch in branches for box in branch.region])
    return Branch(region, lossless_region(branches), branches[0].held)


def lossless_region(branches: Iterable[Branch]) -> Region | None:
    parts = [branch.lossless_part() for branch in branches]
    if None in parts:
        return None
    return regions.joined([box for part in parts for box in part or ()])


def _lossless(route: Route, before: Padding) -> tuple[list[Condition], Padding]:
    """What must hold for a route to lose no input to rounding, and the padding that it leaves."""
    found: list[Condition] = []
    padding, made = dict(before), set[int]()
    for step in route:
        if type(step) is not Along:
            padding, made = {}, set()
            continue
        axis, index_map = step
        found += _reads_to_the_end(index_map, padding.pop(axis, 0))
        shifts = isinstance(index_map, Window) and index_map.kernel == index_map.stride == 1
        if isinstance(index_map, Window | Border) and (shifts or isinstance(index_map, Border)):
            padding[axis] = index_map.right
            made.add(axis)
    kept = [(axis, size) for axis, size in padding.items() if axis in made and type(size) is int]
    return found, tuple(kept)


def _reads_to_the_end(index_map: IndexMap, padding: int) -> Iterator[Condition]:
    window = index_map.window if isinstance(index_map, Frames) else index_map
    if isinstance(window, Window) and window.stride > 1:
        # A stride that is longer than its window skips that much anyway.
        reach = (window.size_out - 1) * window.stride - window.left
        reach += max(window.span, window.stride)
        yield Condition(expression_of(reach - window.size_in + max(padding, -window.right, 0)))
    elif isinstance(index_map, Resample) and index_map.scale:
        scale = Fraction(index_map.scale).limit_denominator(10**6)
        made = algebra.multiple(expression_of(index_map.size_out), scale.denominator)
        yield Condition(algebra.plus(made, expression_of(index_map.size_in), -scale.numerator))
