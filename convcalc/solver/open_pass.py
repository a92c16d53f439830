"""The shape pass for a network with no input shape, on symbols for its channels and positions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from convcalc.analysis import layout
from convcalc.analysis.network import Network
from convcalc.analysis.sizing import input_of_size
from convcalc.errors import NeedsBatch, NoInput, SpecError
from convcalc.graph import Graph, TensorId
from convcalc.indexing.resampling import Resample
from convcalc.layers.declare import Call, Fit
from convcalc.report.open_input import GIVE_ONE, Formula
from convcalc.shapes import N, Shape, holds_batch, shape_text
from convcalc.solver import ORDINARY, Undecided, algebra, regions
from convcalc.solver.formulas import OutputFormulas
from convcalc.solver.regions import Point, Region
from convcalc.solver.shape_pass import Branch, Formulas, LayerResult, ShapePass
from convcalc.solver.sizes import Sizes
from convcalc.solver.symbols import Symbol
from convcalc.solver.tiling import maps_of
from convcalc.solver.trials import open_input_of

_ARGUMENT = "="  # inferred arguments are kept among the weights, with this before their names


class NoInputFits(NoInput):
    """No input of the layout that was guessed fits the layers."""


class OpenPass(ShapePass):
    """Leaves open every axis but the batch, and keeps what each layer made of them."""

    def __init__(self, graph: Graph, letters: str) -> None:
        self.letters, self.axes = letters, [a for a, letter in enumerate(letters) if letter != "N"]
        self.names = [letters[a] + (str(a) if letters[a] in letters[:a] else "") for a in self.axes]
        self.made: dict[int, list[tuple[LayerResult, Region]]] = {}
        self.patterns: dict[Hashable, set[Hashable]] = {}
        self.shape = self.at([algebra.alone(algebra.Variable(i)) for i in range(len(self.axes))])
        box = (Sizes.span(),) * len(self.axes)
        super().__init__(graph, self.shape, box, layout.time_axis(letters))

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
        maps = maps_of(fit.routes)
        settings = tuple(index_map.key[3] for index_map in maps)
        # A ratio of two symbols is taken for 1, so any resize may depend on the size.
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


def fitting_form(graph: Graph) -> OpenPass:
    """Plain features if the layers take them, and else the layout that `--size` would choose."""
    if graph.input.layout is None:
        with suppress(Undecided, SpecError):
            shapes = OpenPass(graph, "NC")
            fitted = shapes.network(shapes.near(shapes.region, 1)).fitted if shapes.region else ()
            recurs = any("S" in layer.fit.roles for layer in fitted)
            if not recurs and any(layer.fit.macs for layer in fitted):
                return shapes
    shape = input_of_size(graph, (ORDINARY,) * _rank_of_arguments(graph))
    letters = open_input_of(graph, shape).layout
    shapes = OpenPass(graph, letters)
    if shapes.region:
        return shapes
    before = shapes.narrowings[-1].before
    shape = shapes.at(shapes.near(before, ORDINARY))
    try:
        error = Network(graph.with_input(shape=shape)).error()
    except NeedsBatch:
        raise Undecided("they depend on the batch size") from None
    if error is None:
        raise Undecided("they do not show which axes hold positions")
    problem = f"there is no input shape, and none of layout {letters} fits: on {shape_text(shape)}"
    raise NoInputFits(f"{problem}, {error.problem}", error.place, GIVE_ONE)


def _rank_of_arguments(graph: Graph) -> int:
    """That of a kernel such as k3x5. `input_of_size` heeds a layout or a rank in a type's name."""
    given = (
        node.args.get(param.name)
        for node in graph.nodes
        for param in node.layer.params
        if param.kind.per_axis and node.layer.variants
    )
    return next((len(value) for value in given if isinstance(value, tuple | list) and value), 1)


def all_formulas(shapes: OpenPass, network: Network) -> tuple[Any, Any, Any]:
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
