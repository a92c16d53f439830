"""The overlap and alignment at which tile-by-tile results equal the whole-input result.

Tiles start at multiples of `align`, and each answers for the outputs t with t·jump inside it. It
is cut with `before` and `after` more inputs, so that every value that those outputs need, in every
layer, is one that the tile computes and not padding in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import ceil, lcm
from typing import NamedTuple

from convcalc.analysis.network import Network
from convcalc.analysis.strands import Strand
from convcalc.graph import Source
from convcalc.indexing import runs
from convcalc.indexing.maps import Border, Resample, Window
from convcalc.indexing.runs import Runs, TooScattered
from convcalc.solver.algebra import is_exact

_FAR = 2**32


class Tiling(NamedTuple):
    align: int | None = None
    before: int | None = None
    after: int | None = None
    refusal: str | None = None
    culprit: str | None = None  # the layer that reads the whole axis


class _Refusal(Exception):
    """Why there is no halo, and then the layer that reads the whole axis, if one does."""


Longer = Callable[[Sequence[int]], tuple[Network, Source] | None]


def tilings(network: Network, source: Source, longer: Longer) -> list[Tiling]:
    """`longer` gives the network on an input that is so much longer on each axis, if it fits."""
    axes = range(len(network.position_axes))
    aligns = [0] * len(axes)
    for axis in axes:
        with suppress(_Refusal):
            aligns[axis] = _alignment(_strands(network, source, axis))
    # Far enough on to be past any slice's end, except that a model has to be run there.
    far = [a and a * (3 if network.graph.frozen else (_FAR // a) | 1) for a in aligns]
    near = [a and -size % a for a, size in zip(aligns, network.input_sizes, strict=True)]

    def strands_with(extras: Sequence[int], axis: int) -> list[Strand]:
        other = longer(tuple(extras)) or longer(tuple(extras[a] * (a == axis) for a in axes))
        if other is None:
            raise _Refusal("the network does not take tiles of every length")
        return _strands(*other, axis)

    def tiling(axis: int) -> Tiling:
        try:
            strands = _strands(network, source, axis)
            if unlike := _unlike(strands, strands_with(far, axis), far[axis]):
                raise _Refusal(_depends_on_size(network, unlike))
            # Tiles may end at multiples of the alignment only if the layers then read alike.
            with suppress(_Refusal):
                aligned = strands_with(near, axis) if near[axis] else strands
                strands = strands if _unlike(strands, aligned) else aligned
            return Tiling(aligns[axis], *_halo(strands, aligns[axis]))
        except _Refusal as refusal:
            return Tiling(None, None, None, *refusal.args)
        except TooScattered:
            return Tiling(refusal="the positions read are too scattered to follow")

    return [tiling(axis) for axis in axes]


def _alignment(strands: Sequence[Strand]) -> int:
    """The least shift of the input that moves every layer by whole periods."""
    return lcm(*((s.jump * (s.map.period if s.map else 1)).numerator for s in strands))


def _strands(network: Network, source: Source, axis: int) -> list[Strand]:
    """Those that lead to the tensor, sources first, if all of them repeat along the axis."""
    field, nodes = network.fields(source)[axis], network.graph.nodes
    if field.doubt:
        name = nodes[field.doubt.node].name
        raise _Refusal(f"the field is only a bound: at {name}, {field.doubt.reason}")
    track = network.router.tracks[source][axis] if field.rf != 0 else None
    if field.global_from is not None:
        name, layer = nodes[field.global_from].name, network.fitted[field.global_from].layer
        reads = "all of its past" if track and track.full and not track.kept else "the whole axis"
        raise _Refusal(f"no halo suffices: {name} ({layer.name}) reads {reads}", name)
    if track is None or track.local is None or track.kept:
        raise _Refusal("the output does not run along this axis")
    wanted, strands = {track.local}, []
    for strand in reversed(network.router.strands.made.values()):
        if strand in wanted:
            wanted.update(strand.sources)
            strands.append(strand)
    for strand in reversed(strands):
        if isinstance(strand.map, Border) and strand.map.mode == "circular":
            raise _Refusal(f"{nodes[strand.node].name} pads with the other end of the input")
        if not _repeats(strand):
            raise _Refusal(_depends_on_size(network, strand))
    return strands[::-1]


def _repeats(strand: Strand) -> bool:
    if strand.map is None:
        return strand.aligned and all(source.jump == strand.jump for source in strand.sources)
    scale = strand.map.scale if isinstance(strand.map, Resample) else None
    return strand.map.repeats and (not scale or is_exact(scale))


def _depends_on_size(network: Network, strand: Strand) -> str:
    return f"what {network.graph.nodes[strand.node].name} reads depends on the whole size"


def _unlike(strands: Sequence[Strand], others: Sequence[Strand], extra: int = 0) -> Strand | None:
    """The first strand that reads otherwise on a longer input, or does not grow by `extra`."""
    for strand, other in zip(strands, others, strict=False):
        settings = [each.map and (each.map.key[0], each.map.key[3:]) for each in (strand, other)]
        grown = (other.size - strand.size) * strand.jump
        if settings[0] != settings[1] or (extra and grown != extra):
            return strand
    longer = max(strands, others, key=len)
    return longer[-1] if len(strands) != len(others) else None


def _halo(strands: Sequence[Strand], align: int) -> tuple[int, int]:
    """Follows the outputs of one tile back, to see how far out each layer is needed."""
    size, last = strands[0].size, strands[-1]
    # Where outputs read in order, the two ends of a set decide everything before it.
    ordered = all(not s.map or s.map.solid or type(s.map) is Window for s in strands)
    needed: dict[Strand, Runs] = {last: ((0, align // last.jump),)}
    before = after = 0
    for strand in reversed(strands):
        if not (outputs := needed.get(strand)):
            continue
        start, stop = outputs[0][0], outputs[-1][1]
        before = max(before, ceil(-start * strand.jump))
        after = max(after, ceil((stop - strand.size) * strand.jump) + size - align)
        if strand.map and ordered:
            outputs = ((strand.map.taps(start)[0], strand.map.taps(stop - 1)[-1] + 1),)
        elif strand.map:
            outputs = strand.map.pull_unending(outputs)
        for source in strand.sources:
            needed[source] = runs.joined(needed.get(source, ()) + outputs)
    return before + -before % align, after + (size - after) % align
