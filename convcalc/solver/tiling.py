"""The overlap and alignment at which tile-by-tile results equal the whole-input result.

Tiles start at multiples of `align`, and each answers for the outputs t with t·jump inside it. It
is cut with `before` and `after` more inputs, so that every value that those outputs need, in every
layer, is one that the tile computes and not padding in its place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from math import ceil, lcm
from typing import NamedTuple

from convcalc.analysis.fields.strands import Strand
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Rejection, apply_rule
from convcalc.errors import SpecError
from convcalc.graph import Node, TensorId
from convcalc.indexing import runs
from convcalc.indexing.maps import Border, Repeat, Resample, Window
from convcalc.indexing.runs import Runs, TooScattered
from convcalc.indexing.steps import Along
from convcalc.layers.declare import cannot_rebuild
from convcalc.shapes import shape_text
from convcalc.solver.algebra import is_exact
from convcalc.solver.regions import Point
from convcalc.solver.trials import Trials, wiring

_FAR = 2**32  # past the end of any slice
_PHASES = 32  # with a longer stride, the halo is given for one remainder of the size alone


class Tiling(NamedTuple):
    """One axis's entries for the keys of these names."""

    no_halo: str | None = None
    global_from: str | None = None
    align: int | None = None
    halo: int | None = None
    halo_before: int | None = None
    halo_after: int | None = None
    halo_exact: bool | None = None
    history: int | None = None
    tiled_remainder: int | None = None


class _NoHalo(Exception):
    """Why there is no halo, and then the layer that reads the whole axis, if one does."""


def tilings(network: Network, source: TensorId, trials: Trials) -> Iterator[Tiling]:
    """How to tile along each position axis, so as to get the tensor at `source`."""
    for axis in range(len(network.position_axes)):
        try:
            yield _Axis(network, source, axis, trials).tiling()
        except _NoHalo as refusal:
            yield Tiling(*refusal.args)
        except TooScattered:
            yield Tiling("the positions read are too scattered to follow")


def continued_axes(network: Network, source: TensorId) -> list[int | None]:
    """For each position axis of the input, the axis of the tensor that continues it."""
    roles, origins = network.reads.roles(source), network.tensor(source).origins[network.graph.wrt]
    return [
        roles.index(index) if index in roles else origins.index(axis) if axis in origins else None
        for index, axis in enumerate(network.position_axes)
    ]


class _Axis:
    """A tile is an input of another length, so the network must compute alike at other lengths."""

    def __init__(self, network: Network, source: TensorId, axis: int, trials: Trials) -> None:
        self.network, self.source, self.axis, self.trials = network, source, axis, trials
        self.size, self.strands = network.input_sizes[axis], _strands(network, source, axis)
        # The least shift of the input that moves every layer by whole periods.
        periods = (s.jump * (s.map.period if s.map else 1) for s in self.strands)
        self.align = lcm(*(period.numerator for period in periods))

    def tiling(self) -> Tiling:
        size, align, graph = self.size, self.align, self.network.graph
        if not self._strands_at(size + align * (3 if graph.frozen else (_FAR // align) | 1)):
            raise _NoHalo("the network does not take tiles of every length")
        # Tiles may end at multiples of the alignment only if the layers then read alike.
        aligned = None
        with suppress(_NoHalo):
            aligned = self._strands_at(size + -size % align) if size % align else self.strands
        before, after, exact = _halo(aligned or self.strands, align)
        if graph.frozen:  # its code may take another path from some size on
            tile = self._at_least(before + after + 4 * align)
            for point in chain([tile], self.trials.huge_sizes(graph, self._at_least)):
                self._strands_at(point[self.axis])
        remainder = size % align if not aligned or self._remainder_matters() else None
        history = before if self.axis == self.network.time and not after else None
        halo = max(before, after)
        return Tiling(None, None, align, halo, before, after, exact, history, remainder)

    def _remainder_matters(self) -> bool:
        """Whether a strided layer may read otherwise once its input is a few steps longer."""
        strides = {(s.map.advance, ceil(s.sources[0].jump)) for s in self.strands if s.map}
        if any(stride > _PHASES for stride, _ in strides):
            return True
        steps = {phase * jump for stride, jump in strides for phase in range(1, stride)}
        try:
            for step in sorted(steps):
                # Other layers may take only some lengths, so go on to one that fits.
                for extra in range(step, self.align, step)[:_PHASES]:
                    if self._strands_at(self.size + extra):
                        break
        except _NoHalo:
            return True
        return False

    def _at_least(self, size: int) -> Point:
        return self._point(size + (self.size - size) % self.align)

    def _point(self, size: int) -> Point:
        return tuple(size if a == self.axis else n for a, n in enumerate(self.network.input_sizes))

    def _strands_at(self, size: int) -> list[Strand] | None:
        """None if that length does not fit. Raises _NoHalo if the network computes otherwise."""
        extra, nodes = size - self.size, self.network.graph.nodes
        # Some models take only squares.
        together = tuple(max(n + extra, 1) for n in self.network.input_sizes)
        other = self.trials.fitting(self._point(size)) or self.trials.fitting(together)
        if other is None:
            return None
        if wiring(other.graph) != wiring(self.network.graph):
            raise _NoHalo(f"the model runs other layers at {shape_text(other.input_sizes)}")
        strands = _strands(other, self.source, self.axis)
        for ours, theirs in zip_longest(self.strands, strands):
            if not (ours and theirs and _reads_alike(ours, theirs, extra, self.align)):
                raise _NoHalo(_depends_on_size(self.network, ours or theirs))
        short, long = (self.network, other) if extra > 0 else (other, self.network)
        for index, reads_input in _layers_behind(self.network, self.source).items():
            if not (reads_input or _is_same_constant(short, long, index)):
                raise _NoHalo(f"{nodes[index].name} varies with position or with the input's size")
            if not _has_same_numbers(short, long, index):
                raise _NoHalo(f"{nodes[index].name} may compute with the input's size")
        return strands


def _layers_behind(network: Network, source: TensorId) -> dict[int, bool]:
    """The layers whose values reach the tensor, in order, and whether each reads the input."""
    behind: dict[int, list[int]] = {}
    wanted = {source.node}
    for index in reversed(range(source.node + 1)):
        if index in wanted:
            node, fit = network.graph.nodes[index], network.fitted[index].fit
            pairs = zip(node.sources, fit.routes, strict=True)
            behind[index] = [read.node for read, route in pairs if route is not None]
            wanted.update(behind[index])
    layers = (index for index in reversed(behind) if index in network.graph.layers)
    return {index: network.reads.depends(TensorId(index)) for index in layers}


def _is_same_constant(short: Network, long: Network, index: int) -> bool:
    """Whether a layer that reads no input gives the same values, at most repeated further."""
    node, ours, theirs = short.graph.nodes[index], short.fitted[index], long.fitted[index]
    if node.sources:
        return _effects(short, index) == _effects(long, index)
    if _only_value(node) is not None:
        return _only_value(node) == _only_value(long.graph.nodes[index])
    known = bool(ours.fit.weights) or not short.graph.frozen or node.checksum is not None
    return known and ours.fit.shape == theirs.fit.shape


def _effects(network: Network, index: int) -> list[object]:
    """A layer's steps in a form that compares, less those that only repeat one value."""
    nodes, found = network.graph.nodes, list[object]()
    for source, route in zip(nodes[index].sources, network.fitted[index].fit.routes, strict=True):
        for step in route or ():
            if not isinstance(step, Along):
                found.append(step)
                continue
            uniform = step.map.size_in == 1 or _only_value(nodes[source.node]) is not None
            if not (uniform and isinstance(step.map, Repeat | Resample)):
                found.append((step.axis, step.map.key))
    return found


def _only_value(node: Node) -> float | None:
    """The value throughout a constant, if it has one."""
    return None if node.sources else node.args.get("value")


def _has_same_numbers(short: Network, long: Network, index: int) -> bool:
    """Whether a layer's arguments differ only where they have to, to give the longer shape."""
    ours, theirs, fitted = short.graph.nodes[index], long.graph.nodes[index], long.fitted[index]
    if ours.args == theirs.args:
        # A recorded operation that no spec can write may have had numbers that were not kept.
        hidden = ours.layer.torch_form is cannot_rebuild and not ours.layer.params
        return ours.checksum == theirs.checksum and not (hidden and ours.checksum is None)
    try:
        shapes = [tensor.shape for tensor in fitted.inputs]
        return apply_rule(short.graph, index, shapes, fitted.time_axis)[2].shape != fitted.fit.shape
    except (Rejection, SpecError):
        return True


def _strands(network: Network, source: TensorId, axis: int) -> list[Strand]:
    """Those that lead to the tensor, sources first, if all of them repeat along the axis."""
    field, nodes = network.fields(source)[axis], network.graph.nodes
    if field.doubt:
        name = nodes[field.doubt.node].name
        raise _NoHalo(f"the field is only a bound: at {name}, {field.doubt.reason}")
    end = network.reads.strand(source, axis) if field.rf != 0 else None
    collapsed = network.reads.is_collapsed(source, axis)
    if field.global_from is not None:
        name, layer = nodes[field.global_from].name, network.fitted[field.global_from].layer
        reads = "the whole axis" if collapsed or field.lookahead is None else "all of its past"
        raise _NoHalo(f"no halo suffices: {name} ({layer.name}) reads {reads}", name)
    if end is None or collapsed:
        raise _NoHalo("the output does not run along this axis")
    strands = list(network.reads.upstream([end]))
    for strand in reversed(strands):
        if isinstance(strand.map, Border) and strand.map.mode == "circular":
            raise _NoHalo(f"{nodes[strand.node].name} pads with the other end of the input")
        if not _repeats(strand):
            raise _NoHalo(_depends_on_size(network, strand))
    return strands[::-1]


def _repeats(strand: Strand) -> bool:
    if strand.map is None:
        return strand.aligned and all(source.jump == strand.jump for source in strand.sources)
    scale = strand.map.scale if isinstance(strand.map, Resample) else None
    return strand.map.repeats and (not scale or is_exact(scale))


def _depends_on_size(network: Network, strand: Strand) -> str:
    return f"what {network.graph.nodes[strand.node].name} reads depends on the whole size"


def _reads_alike(ours: Strand, theirs: Strand, extra: int, align: int) -> bool:
    """Whether an input that is `extra` longer leaves a strand's index map, and lengthens it."""
    settings = [each.map and (each.map.key[0], each.map.key[3:]) for each in (ours, theirs)]
    grown = (theirs.size - ours.size) * ours.jump
    return settings[0] == settings[1] and (grown == extra or extra % align != 0)


def _halo(strands: Sequence[Strand], align: int) -> tuple[int, int, bool]:
    """The halo before and after, and whether no shorter one would do.

    It follows the outputs of one tile back, to see how far out each layer is needed.
    """
    size, last = strands[0].size, strands[-1]
    # Where outputs read in order, the two ends of a set decide everything before it.
    ordered = all(not s.map or s.map.solid or type(s.map) is Window for s in strands)
    needed: dict[Strand, Runs] = {last: ((0, align // last.jump),)}
    reach: dict[Strand, tuple[int, int]] = {}
    for strand in reversed(strands):
        if not (outputs := needed.get(strand)):
            continue
        start, stop = outputs[0][0], outputs[-1][1]
        before = max(ceil(-start * strand.jump), 0)
        after = max(ceil((stop - strand.size) * strand.jump) + size - align, 0)
        reach[strand] = before + -before % align, after + (size - after) % align
        if strand.map and ordered:
            outputs = ((strand.map.taps(start)[0], strand.map.taps(stop - 1)[-1] + 1),)
        elif strand.map:
            outputs = strand.map.pull_unending(outputs)
        for source in strand.sources:
            needed[source] = runs.joined(needed.get(source, ()) + outputs)
    before, after = map(max, zip(*reach.values(), strict=True))
    # A position that reads no input holds a mere bias, which padding may happen to equal.
    certain = [ends for strand, ends in reach.items() if strand is last or not strand.gaps]
    return before, after, (before, after) == tuple(map(max, zip(*certain, strict=True)))
