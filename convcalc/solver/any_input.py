"""A report on a network with no input shape: sizes as formulas, and the fields that never vary.

The shape pass runs on symbols for the channels and the positions. The fields are taken on a few
real inputs, chosen so that a figure which depends on the size differs between two of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from math import lcm
from typing import Any

from convcalc import limits
from convcalc.analysis import layout
from convcalc.analysis.lint import Finding, findings
from convcalc.analysis.network import Network
from convcalc.analysis.sizing import input_of_size
from convcalc.errors import NeedsBatch, NoInput, SpecError
from convcalc.graph import Graph, TensorId
from convcalc.indexing.maps import Resample
from convcalc.indexing.steps import Along
from convcalc.keys import keys_about
from convcalc.layers.declare import Call, Fit
from convcalc.report.open_input import GIVE_ONE, Formula, OpenFigures
from convcalc.report.report import Report
from convcalc.shapes import N, Shape, holds_batch, shape_text
from convcalc.solver import Undecided, algebra, regions
from convcalc.solver.formulas import OutputFormulas
from convcalc.solver.regions import Point, Region
from convcalc.solver.shape_pass import Branch, Formulas, LayerResult, ShapePass
from convcalc.solver.sizes import Sizes, rule
from convcalc.solver.symbols import Symbol
from convcalc.solver.trials import open_input_of

_ORDINARY = 256
_STEPS_PER_LAYER = 8
_PROBED_LAYERS = 30_000  # fitted in all, to try every remainder of the size
_ARGUMENT = "="  # before the name of an inferred argument, which is kept among the weights
_FIELD_KEYS = keys_about("field")
_OF_A_GLOBAL_FIELD = {"rf", "rf_min", "global_from"}
_OF_ONE_SIZE = ("dropped-tail", "short-input")


def report_for_any_input(graph: Graph) -> Report:
    """Raises NoInput if no input can be found that fits, since its form is only a guess."""
    try:
        shapes = _fitting_form(graph)
        networks, unprobed = _probes(shapes)
        box, names = regions.main_box(shapes.region, None), shapes.names
        figures = OpenFigures(
            {
                name: rule(side)
                for name, side in zip(names, box, strict=True)
                if side.most != side.least
            },
            bool(regions.without(shapes.region, [box])),
            *_formulas(shapes, networks[0]),
            _varying(networks, unprobed),
            list(_findings(networks[0], networks[1])),
        )
    except Undecided as reason:
        problem = f"there is no input shape, and these layers need one: {reason}"
        raise NoInput(problem, fix=GIVE_ONE) from None
    return Report(networks[0], figures)


class _OpenPass(ShapePass):
    """Leaves open every axis but the batch, and keeps what each layer made of them."""

    def __init__(self, graph: Graph, letters: str) -> None:
        self.letters, self.axes = letters, [a for a, letter in enumerate(letters) if letter != "N"]
        self.names = [letters[a] + (str(a) if letters[a] in letters[:a] else "") for a in self.axes]
        self.made: dict[int, list[tuple[LayerResult, Region]]] = {}
        self.patterns: dict[Hashable, set[Hashable]] = {}
        self.shape = self.at([algebra.alone(algebra.Variable(i)) for i in range(len(self.axes))])
        steps = limits.SOLVE_STEPS + _STEPS_PER_LAYER * len(graph.nodes)
        budget = limits.Budget(steps, lambda: Undecided("they behave in too many different ways"))
        box = (Sizes.span(),) * len(self.axes)
        super().__init__(graph, self.shape, box, layout.time_axis(letters), budget)

    def at(self, point: Sequence[Any]) -> tuple[Any, ...]:
        sizes = iter(point)
        return tuple(N if letter == "N" else next(sizes) for letter in self.letters)

    def near(self, region: Region, size: int, more_channels: bool = False) -> Point:
        """The input in the region with positions nearest to `size`, and the fewest channels."""
        return tuple(
            side.nearest(size)
            if self.letters[axis] != "C"
            else side.above(side.least + more_channels) or side.least
            for axis, side in zip(self.axes, regions.main_box(region, None), strict=True)
        )

    def network(self, point: Point) -> Network:
        network = Network(self.graph.with_input(shape=self.at(point)))
        if network.rejection or network.position_axes != layout.position_axes(self.letters):
            raise Undecided("they do not show which axes hold positions")
        return network

    def is_steady(self, index: int) -> bool:
        """Whether a layer reads in one pattern at every size, as `tf_same` padding does not."""
        node = self.graph.nodes[index]
        patterns = self.patterns.get((id(node.layer), id(node.args)), set())
        return None not in patterns and len(patterns) < 2

    def _noted(self, index: int, call: Call, fit: Fit) -> dict[str, Any]:
        maps = [s.map for route in fit.routes for s in route or () if type(s) is Along]
        settings = tuple(index_map.key[3] for index_map in maps)
        # A ratio of two symbols is taken for 1, so a resize cannot show that it follows the size.
        follows = _has_symbol(settings) or any(isinstance(one, Resample) for one in maps)
        node = self.graph.nodes[index]
        patterns = self.patterns.setdefault((id(node.layer), id(node.args)), set())
        patterns.add(None if follows else repr(settings))
        inferred = {
            _ARGUMENT + key: (size,) for key, size in call.inferred.items() if type(size) is Symbol
        }
        return {**fit.weights, **inferred}

    def _advanced(self, index: int, branch: Branch, outcome: LayerResult) -> Branch:
        self.made.setdefault(index, []).append((outcome, branch.region))
        weights = tuple(pair for pair in outcome.weights if not pair[0].startswith(_ARGUMENT))
        return super()._advanced(index, branch, LayerResult(outcome.tensors, weights, frozenset()))


def _has_symbol(value: object) -> bool:
    return any(map(_has_symbol, value)) if isinstance(value, tuple) else type(value) is Symbol


def _fitting_form(graph: Graph) -> _OpenPass:
    """Plain features if the layers take them, and else the layout that `--size` would choose."""
    if graph.input.layout is None:
        with suppress(Undecided, SpecError):
            shapes = _OpenPass(graph, "NC")
            fitted = shapes.network(shapes.near(shapes.region, 1)).fitted if shapes.region else ()
            recurs = any("S" in layer.fit.roles for layer in fitted)
            if not recurs and any(layer.fit.macs for layer in fitted):
                return shapes
    shape = input_of_size(graph, (_ORDINARY,) * _rank_of_arguments(graph))
    letters = open_input_of(graph, shape).layout
    shapes = _OpenPass(graph, letters)
    if shapes.region:
        return shapes
    before = shapes.narrowings[-1].before
    shape = shapes.at(shapes.near(before, _ORDINARY))
    try:
        error = Network(graph.with_input(shape=shape)).error()
    except NeedsBatch:
        raise Undecided("they depend on the batch size") from None
    if error is None:
        raise Undecided("they do not show which axes hold positions")
    problem = f"there is no input shape, and none of layout {letters} fits: on {shape_text(shape)}"
    raise NoInput(f"{problem}, {error.problem}", error.place, GIVE_ONE)


def _rank_of_arguments(graph: Graph) -> int:
    """That of a kernel such as k3x5. `input_of_size` heeds a layout or a rank in a type's name."""
    given = (
        node.args.get(param.name)
        for node in graph.nodes
        for param in node.layer.params
        if param.kind.per_axis and node.layer.variants
    )
    return next((len(value) for value in given if isinstance(value, tuple | list) and value), 1)


def _formulas(shapes: _OpenPass, network: Network) -> tuple[Any, Any, Any]:
    """The `shapes`, `weights` and `inferred` of `OpenFigures`."""

    @cache
    def written(pieces: tuple[tuple[Formulas, tuple[Any, ...]], ...]) -> Shape:
        working = [
            (shape, [part for box in region for part in regions.common(shapes.region, box)])
            for shape, region in pieces
        ]
        formulas = OutputFormulas([(shape, region) for shape, region in working if region])
        texts = [formulas.text(axis, shapes.names) or "?" for axis in range(len(formulas.shape))]
        return tuple(int(t) if t.isdigit() else t if holds_batch(t) else Formula(t) for t in texts)

    def by_name(named: Iterable[tuple[str, Formulas, Region]]) -> dict[str, Shape]:
        pieces: dict[str, list[Any]] = {}
        for name, shape, region in named:
            pieces.setdefault(name, []).append((shape, tuple(region)))
        return {name: written(tuple(some)) for name, some in pieces.items()}

    tensors = {network.input_id: written(((shapes.shape, tuple(shapes.region)),))}
    weights, inferred = {}, {}
    for index, results in shapes.made.items():
        made = by_name((s, t.shape, region) for one, region in results for s, t in one.tensors)
        tensors |= {TensorId(index, state): shape for state, shape in made.items()}
        noted = by_name((n, shape, region) for one, region in results for n, shape in one.weights)
        weights[index] = {name: shape for name, shape in noted.items() if name[0] != _ARGUMENT}
        inferred[index] = {name[1:]: shape for name, shape in noted.items() if name[0] == _ARGUMENT}
    return tensors, weights, inferred


def _probes(shapes: _OpenPass) -> tuple[list[Network], set[int]]:
    """The network on telling inputs, and the layers whose patterns were too many to try.

    The first two are long inputs of different lengths. The others try each range of sizes with
    formulas of its own and, if a pattern depends on the size, each remainder by the strides.
    """
    period = _period(shapes)
    base = period * max(_ORDINARY // period, 4)
    sizes, unsteady = [base, 3 * base], {i for i in shapes.graph.layers if not shapes.is_steady(i)}
    if unsteady and period * len(shapes.graph.nodes) <= _PROBED_LAYERS:
        sizes, unsteady = [*sizes, *range(base + 1, base + period)], set()
    points = [shapes.near(shapes.region, size) for size in sizes]
    boxes = {box for results in shapes.made.values() for _, region in results for box in region}
    parts = {part for box in boxes for part in regions.common(shapes.region, box)}
    for part in parts:
        far = 3 * max(base, *regions.corner(part))
        points += [shapes.near([part], base), shapes.near([part], far, more_channels=True)]
    others = sorted(set(points) - {*points[:2]})
    if len(others) * len(shapes.graph.nodes) > 10 * _PROBED_LAYERS:
        raise Undecided("they behave in too many different ways")
    return [shapes.network(point) for point in (*points[:2], *others)], unsteady


def _period(shapes: _OpenPass) -> int:
    """How many inputs make whole steps of every layer whose jump does not follow the size."""

    def jumps(size: int) -> list[Any]:
        network = shapes.network(shapes.near(shapes.region, size))
        return [field.jump for i in shapes.graph.layers for field in network.fields(TensorId(i))]

    pairs = zip(jumps(_ORDINARY), jumps(2 * _ORDINARY), strict=True)
    return lcm(*(jump.numerator for jump, other in pairs if jump and jump == other))


def _varying(networks: Sequence[Network], unprobed: set[int]) -> dict[TensorId, set[str]]:
    """For each tensor, the keys of its field that cannot be given."""
    first, varying = networks[0], {}
    irregular = set(unprobed)  # nodes at which equal figures on the probes may be a coincidence
    for index, node in enumerate(first.graph.nodes):
        for state in ("", *first.fitted[index].states):
            tensor = TensorId(index, state)
            each = [network.fields(tensor) for network in networks]
            keys = {
                key
                for key in ("rf", "rf_min", "local_rf", "global_from", "jump", "start", "lookahead")
                if len({tuple(getattr(field, key) for field in fields) for fields in each}) > 1
            }
            if len({network.causal(tensor) for network in networks}) > 1:
                keys.add("causal")
            fields = [field for fields in each for field in fields]
            if (
                "jump" in keys
                or any(source.node in irregular for source in node.sources)
                or not all(_repeats(network, tensor) for network in networks)
            ):
                irregular.add(index)
            if any(field.doubt or field.listed for field in fields):
                keys = set(_FIELD_KEYS)
            elif index in irregular:
                is_global = all(field.rf is None for field in fields)
                keys |= set(_FIELD_KEYS) - {
                    "exact",
                    "listed",
                    *(_OF_A_GLOBAL_FIELD if is_global else ()),
                }
            varying[tensor] = keys
    return varying


def _repeats(network: Network, tensor: TensorId) -> bool:
    """False where the pattern of reads belongs to one size, as behind `align_corners`."""
    strands = (network.reads.strand(tensor, axis) for axis in range(len(network.position_axes)))
    return not any(one and one.table and one.table.advance is None for one in strands)


def _findings(network: Network, longer: Network) -> Iterator[Finding]:
    on_both = set(findings(longer))
    for finding in findings(network):
        if finding.code not in _OF_ONE_SIZE:
            example = f"on an input such as {shape_text(network.input)}, " * (
                finding not in on_both
            )
            yield finding._replace(message=example + finding.message)
