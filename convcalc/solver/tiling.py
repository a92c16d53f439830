"""The overlap and alignment at which tile-by-tile results equal the whole-input result.

Tiles start at multiples of `align`, and each answers for the outputs t with t·jump inside it. It
is cut with `before` and `after` more inputs, so that every value that those outputs need, in every
layer, is one that the tile computes and not padding in its place. Other inputs that run
along the same axis are cut at the same places, in proportion to their length. The rest are given
whole to every tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, zip_longest
from math import ceil, lcm
from typing import NamedTuple

from convcalc.analysis.fields.strands import Strand
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Rejection, apply_rule
from convcalc.errors import SpecError
from convcalc.graph import Node, TensorId
from convcalc.indexing import runs
from convcalc.indexing.maps import Border, IndexMap, Repeat, Window
from convcalc.indexing.resampling import Resample
from convcalc.indexing.runs import Runs
from convcalc.indexing.steps import Along, Route
from convcalc.layers.declare import cannot_rebuild
from convcalc.shapes import per_sample, shape_text
from convcalc.solver.algebra import is_exact
from convcalc.solver.regions import Point
from convcalc.solver.trials import Trials, wiring

_FAR = 2**32  # an input this much longer shows a slice that ends at a fixed index
_PHASES = 32  # with a longer stride, the halo is given only for the given size's remainder


class Tiling(NamedTuple):
    """One axis's entries for the keys of these names."""

    no_halo: str | None = None
    global_from: str | None = None
    align: int | None = None
    halo: int | None = None
    halo_before: int | None = None
    halo_after: int | None = None
    local_halo: int | None = None
    local_halo_before: int | None = None
    local_halo_after: int | None = None
    no_local_halo: str | None = None
    halo_exact: bool | None = None
    history: int | None = None
    tiled_remainder: int | None = None
    tiled_with: dict[str, float] | None = None

    def with_halo(self, before: int, after: int, local: bool = False) -> Tiling:
        """A `local` halo holds only with axis-wide layers counted as pointwise."""
        halo = max(before, after)
        found = self._replace(local_halo=halo, local_halo_before=before, local_halo_after=after)
        return found if local else found._replace(halo=halo, halo_before=before, halo_after=after)


class NoHalo(Exception):
    """Its arguments are the reason and, if a layer reads the whole axis, that layer's name."""


class _Cut(NamedTuple):
    """An input that is cut into tiles."""

    input: int
    axis: int  # which of its position axes
    scale: Fraction  # its steps for each step of the input that is solved for


# For each input that is cut and each tensor that reads it, the strands from one to the other.
_Strands = dict[tuple[_Cut, TensorId], list[Strand]]


def cuts(network: Network, targets: Sequence[TensorId], axis: int) -> Iterator[_Cut]:
    """The input itself, every other series along time, and the images that line up with it."""
    yield _Cut(network.graph.wrt, axis, Fraction(1))
    ends = [*targets, *(output.tensor for output in network.outputs)]
    for index, other in enumerate(network.by_input):
        if other is network or not any(map(other.reads.depends, ends)):
            continue
        if any(map(other.rests_on_a_guess, targets)):
            refusal = other.needs_layout(f"where to cut {other.graph.input.name}")
            raise NoHalo(f"{refusal.problem}: {refusal.fix}")
        if axis == network.series_axis and other.series_axis is not None:
            theirs = other.series_axis
        elif len(other.input_sizes) == len(network.input_sizes) and any(
            other.reads.axes_holding(end, axis) for end in ends
        ):
            theirs = axis
        else:
            continue
        yield _Cut(index, theirs, Fraction(other.input_sizes[theirs], network.input_sizes[axis]))


class Tiler:
    """Finds the tiling along one axis.

    A tile is an input of another length, so the network must compute alike at other lengths.
    With `local`, layers that read the whole axis count as pointwise.
    """

    def __init__(
        self,
        network: Network,
        targets: Sequence[TensorId],
        axis: int,
        trials: Trials,
        local: bool = False,
    ) -> None:
        self.local = local
        self.network, self.targets, self.axis, self.trials = network, targets, axis, trials
        self.size, self.cuts = network.input_sizes[axis], list(cuts(network, targets, axis))
        if not any(map(network.reads.depends, targets)):
            raise NoHalo("the output does not run along this axis")
        self.strands = self._strands_of(network)
        self._check_inputs_line_up()
        # The least shift of the input that moves every input and every layer by whole periods.
        periods = [1 / cut.scale for cut in self.cuts] + [
            strand.jump * (strand.map.period if strand.map else 1) / cut.scale
            for (cut, _), strands in self.strands.items()
            for strand in strands
        ]
        self.align = lcm(*(period.numerator for period in periods))

    def tiling(self) -> Tiling:
        size, align, graph = self.size, self.align, self.network.graph
        # An odd multiple, so that nothing fits merely because it is a power of two.
        longer = size + align * (3 if graph.frozen else (_FAR // align) | 1)
        if not self._strands_at(longer):
            raise NoHalo("the network does not take tiles of every length")
        # Tiles can end on the alignment only if the layers read the same way at such a length.
        aligned = None
        with suppress(NoHalo):
            aligned = self._strands_at(size + -size % align) if size % align else self.strands
        halos = [
            [ceil(side / cut.scale) for side in _halo(strands, int(align * cut.scale))]
            for (cut, _), strands in (aligned or self.strands).items()
        ]
        before, after, *certain = map(max, zip(*halos, strict=True))
        if graph.frozen:  # its code may take another path from some size on
            tile = self._at_least(before + after + 4 * align)
            for point in chain([tile], self.trials.huge_sizes(graph, self._at_least)):
                self._strands_at(point[self.axis])
        remainder_matters = not aligned or self._remainder_matters()
        streams = self.axis == self.network.time and not (after or self.local)
        return Tiling(
            align=align,
            halo_exact=certain == [before, after],
            history=before if streams else None,
            tiled_remainder=size % align if remainder_matters else None,
            tiled_with={graph.inputs[cut.input].name: float(cut.scale) for cut in self.cuts[1:]},
        ).with_halo(before, after, self.local)

    def _strands_of(self, network: Network) -> _Strands:
        return {
            (cut, target): _repeating_strands(
                network.by_input[cut.input], target, cut.axis, self.local
            )
            for cut in self.cuts
            for target in self.targets
            if network.by_input[cut.input].reads.depends(target)
        }

    def _check_inputs_line_up(self) -> None:
        """The cut inputs must advance together, and the others must not run along the axis."""
        network, inputs = self.network, self.network.graph.inputs
        steps: dict[TensorId, object] = {}
        for (cut, target), strands in self.strands.items():
            axes = network.by_input[cut.input].reads.axes_holding(target, cut.axis)
            step = axes, strands[-1].jump / cut.scale
            if steps.setdefault(target, step) != step:
                name = inputs[cut.input].name
                raise NoHalo(f"{name} does not advance in proportion to its length")
        for whole in sorted({*range(len(inputs))} - {cut.input for cut in self.cuts}):
            sizes = per_sample(inputs[whole].shape or ())
            for tensor in map(TensorId, self._layers_behind()):
                origins = network.tensor(tensor).origins[whole]
                along = [origins[axis] for axis in network.reads.axes_holding(tensor, self.axis)]
                if any(origin is not None and sizes[origin] > 1 for origin in along):
                    raise NoHalo(f"{inputs[whole].name} varies along this axis, and cannot be cut")

    def _layers_behind(self) -> list[int]:
        """The layers whose values reach the targets, in order."""
        graph, behind = self.network.graph, {target.node for target in self.targets}
        for index in reversed(graph.layers):
            if index in behind:
                routes = self.network.fitted[index].fit.routes
                pairs = zip(graph.nodes[index].sources, routes, strict=True)
                behind.update(read.node for read, route in pairs if route is not None)
        return [index for index in graph.layers if index in behind]

    def _remainder_matters(self) -> bool:
        """Whether a strided layer may read otherwise once its input is a few steps longer."""
        strides = {
            (strand.map.advance, ceil(strand.sources[0].jump / cut.scale))
            for (cut, _), strands in self.strands.items()
            for strand in strands
            if strand.map
        }
        if any(stride > _PHASES for stride, _ in strides):
            return True
        steps = {phase * jump for stride, jump in strides for phase in range(1, stride)}
        try:
            for step in sorted(steps):
                # Other layers may take only some lengths, so go on to one that fits.
                for extra in range(step, self.align, step)[:_PHASES]:
                    if self._strands_at(self.size + extra):
                        break
        except NoHalo:
            return True
        return False

    def _at_least(self, size: int) -> Point:
        size += (self.size - size) % self.align
        return tuple(size if a == self.axis else n for a, n in enumerate(self.network.input_sizes))

    def _longer(self, extra: int, every_axis: bool) -> Network | None:
        """The network on inputs that are `extra` longer, if they fit."""
        shapes = [list(one.shape or ()) for one in self.network.graph.inputs]
        for cut in self.cuts:
            each, more = self.network.by_input[cut.input], extra * cut.scale
            if more.denominator > 1:
                return None
            for axis, size in enumerate(each.input_sizes):
                if every_axis or axis == cut.axis:
                    shapes[cut.input][each.position_axes[axis]] = max(size + int(more), 1)
        return self.trials.fitting(tuple(map(tuple, shapes)), self.network.layouts)

    def _strands_at(self, size: int) -> _Strands | None:
        """None if that length does not fit. Raises NoHalo if the network computes otherwise."""
        network, extra = self.network, size - self.size
        # Some models take only squares.
        other = self._longer(extra, every_axis=False) or self._longer(extra, every_axis=True)
        if other is None:
            return None
        if wiring(other.graph) != wiring(network.graph):
            raise NoHalo(f"the model runs other layers at {shape_text(other.input_sizes)}")
        found = self._strands_of(other)
        for (cut, target), strands in self.strands.items():
            growth = extra * cut.scale if extra % self.align == 0 else None
            for ours, theirs in zip_longest(strands, found.get((cut, target), ())):
                if not (ours and theirs and _reads_alike(ours, theirs, growth)):
                    raise NoHalo(_depends_on_size(network, ours or theirs))
        short, long = (network, other) if extra > 0 else (other, network)
        cut_inputs = [network.by_input[cut.input].reads for cut in self.cuts]
        for index in self._layers_behind():
            name = network.graph.nodes[index].name
            is_tiled = any(reads.depends(TensorId(index)) for reads in cut_inputs)
            if not (is_tiled or is_same_constant(short, long, index)):
                raise NoHalo(f"{name} varies with position or with the input's size")
            if not has_same_numbers(short, long, index):
                raise NoHalo(f"{name} may compute with the input's size")
        return found


def is_same_constant(short: Network, long: Network, index: int) -> bool:
    """Whether a layer that reads no tile gives the same values, at most repeated further."""
    node, ours, theirs = short.graph.nodes[index], short.fitted[index], long.fitted[index]
    if node.sources:
        return _effects(short, index) == _effects(long, index)
    if _only_value(node) is not None:
        return _only_value(node) == _only_value(long.graph.nodes[index])
    known = bool(ours.fit.weights) or not short.graph.frozen or node.checksum is not None
    return known and ours.fit.shape == theirs.fit.shape


def _effects(network: Network, index: int) -> list[object]:
    """A layer's steps in a comparable form, without those that only repeat one value."""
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


def has_same_numbers(short: Network, long: Network, index: int) -> bool:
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


def refuse_unless_local(network: Network, source: TensorId, axis: int, local: bool = False) -> None:
    field, nodes = network.fields(source)[axis], network.graph.nodes
    if field.doubt:
        name = nodes[field.doubt.node].name
        raise NoHalo(f"the field is only a bound: at {name}, {field.doubt.reason}")
    if field.global_from is not None and not local:
        collapsed = network.reads.is_collapsed(source, axis)
        name, layer = nodes[field.global_from].name, network.fitted[field.global_from].layer
        reads = "the whole axis" if collapsed or field.lookahead is None else "all of its past"
        reads += f" in {network.graph.input.name}" if len(network.graph.inputs) > 1 else ""
        raise NoHalo(f"no halo suffices: {name} ({layer.name}) reads {reads}", name)


def _repeating_strands(network: Network, source: TensorId, axis: int, local: bool) -> list[Strand]:
    """The strands up to the tensor, sources first. Raises NoHalo unless all of them repeat."""
    field, nodes = network.fields(source)[axis], network.graph.nodes
    if field.listed and not field.doubt:
        raise NoHalo("its reads are listed, and tiles are then compared for one cut input only")
    refuse_unless_local(network, source, axis, local)
    end = network.reads.strand(source, axis) if field.rf != 0 else None
    if end is None or network.reads.is_collapsed(source, axis):
        output = network.graph.name_of(source) if len(network.outputs) > 1 else "the output"
        raise NoHalo(f"{output} does not run along this axis")
    strands = list(network.reads.upstream([end]))
    for strand in reversed(strands):
        if isinstance(strand.map, Border) and strand.map.mode == "circular":
            raise NoHalo(f"{nodes[strand.node].name} pads with the other end of the input")
        if not _repeats(strand):
            raise NoHalo(_depends_on_size(network, strand))
    return strands[::-1]


def _repeats(strand: Strand) -> bool:
    if strand.map is None:
        return strand.aligned and all(source.jump == strand.jump for source in strand.sources)
    return _map_repeats(strand.map)


def maps_of(routes: Iterable[Route | None]) -> list[IndexMap]:
    return [step.map for route in routes for step in route or () if type(step) is Along]


def resizes(network: Network, index: int) -> list[object]:
    """What decides the weights of a layer's interpolations. Reading the same inputs does not."""
    maps = [one for one in maps_of(network.fitted[index].fit.routes) if isinstance(one, Resample)]
    return [one.key[3:] if _map_repeats(one) else one.key for one in maps]


def _map_repeats(index_map: IndexMap) -> bool:
    scale = index_map.scale if isinstance(index_map, Resample) else None
    return index_map.repeats and (not scale or is_exact(scale))


def _depends_on_size(network: Network, strand: Strand) -> str:
    return f"what {network.graph.nodes[strand.node].name} reads depends on the whole size"


def _reads_alike(ours: Strand, theirs: Strand, growth: Fraction | None) -> bool:
    """Whether a strand keeps its index map on a longer input, and grows by that many inputs."""
    settings = [each.map and (each.map.key[0], each.map.key[3:]) for each in (ours, theirs)]
    grown = (theirs.size - ours.size) * ours.jump
    return settings[0] == settings[1] and growth in (None, grown)


def _halo(strands: Sequence[Strand], align: int) -> list[int]:
    """Four figures: a halo that is enough, before and after, then the part that is surely needed.

    It follows the outputs of one tile back, to see how far out each layer is needed.
    """
    size, last = strands[0].size, strands[-1]
    # If later outputs always read later inputs, only the two ends of a set need following.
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
    # A position that reads no input holds a mere bias, which padding may happen to equal.
    certain = [ends for strand, ends in reach.items() if strand is last or not strand.gaps]
    return [*map(max, zip(*reach.values(), strict=True)), *map(max, zip(*certain, strict=True))]
