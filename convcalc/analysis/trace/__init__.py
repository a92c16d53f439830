"""Exactly which inputs an output reads, and which outputs an input reaches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import index as as_index
from typing import TYPE_CHECKING, Any

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.analysis.trace.sweep import Sweep, unending_field
from convcalc.errors import LimitError, SpecError, quoted
from convcalc.graph import TensorId
from convcalc.indexing import runs
from convcalc.indexing.boxes import Box
from convcalc.indexing.regions import Region, region_of, shadow, volume
from convcalc.indexing.runs import Runs, TooScattered

if TYPE_CHECKING:
    from convcalc.analysis.trace.grids import Grid

# One index per position axis; None stands for all of that axis.
Index = tuple[int | None, ...]


class Trace:
    """The inputs that the output at `at` reads or, if `forward`, the outputs that an input reaches.

    Every list has one entry per position axis of the input.
    """

    def __init__(
        self, network: Network, source: TensorId, at: Index, forward: bool, counts: bool = False
    ) -> None:
        self.network, self.source, self.at, self.forward = network, source, at, forward
        self.axes = [network.layout[axis] for axis in network.position_axes]
        self._far_end = source if forward else network.input_id
        self._near = network.reads.places(network.input_id if forward else source)
        self.start: Box = tuple(None if i is None else ((i, i + 1),) for i in at)
        self.listed = network.reads.is_listed(source)
        if self.listed:
            self._held = self._listed_sweep(source, at, forward)
        else:
            self._sweep = Sweep(network, source, self._near.spread(self.start), forward)
        self.sizes, self.region = self.passing(self._far_end)
        self.grid: Grid | None = None
        if counts:
            from convcalc.analysis.trace.counting import count_paths

            self.grid = count_paths(network, source, self.start, forward)

    def _listed_sweep(
        self, source: TensorId, at: Sequence[int | None], forward: bool
    ) -> Mapping[TensorId, Any]:
        try:
            return self.network.reads.listing.sweep(source, at, forward)
        except limits.Exhausted:
            raise TooScattered from None

    def passing(self, source: TensorId) -> tuple[list[int], Region]:
        """The sizes of a tensor on the way, and the positions in it that take part."""
        if self.listed:
            listing, held = self.network.reads.listing, self._held.get(source)
            if source not in listing.results:
                return [1] * len(self.axes), ()
            region = () if held is None else listing.region(source, held)
            return listing.places(source).sizes, region
        places = self.network.reads.places(source)
        located = places.located(self._sweep.held(source))
        return places.sizes, region_of(block for block, _ in located)

    def read_by(self, reader: TensorId, at: Sequence[int], earlier: TensorId) -> Region:
        """The positions of `earlier` that the position `at` of a tensor on the way reads."""
        if self.listed:
            some = self._listed_sweep(reader, at, False).get(earlier)
            return () if some is None else self.network.reads.listing.region(earlier, some)
        places = self.network.reads.places
        start = places(reader).spread(tuple(((index, index + 1),) for index in at))
        held = Sweep(self.network, reader, start, since=earlier).held(earlier)
        return region_of(block for block, _ in places(earlier).located(held))

    @property
    def unknown(self) -> str | None:
        """The layer from which on the reads are only bounded."""
        doubt = self.network.reads.trace_doubt(self.source)
        return doubt and self.network.graph.nodes[doubt.node].name

    @property
    def exact(self) -> bool:
        return self.unknown is None

    @cached_property
    def runs(self) -> list[Runs]:
        return [shadow(self.region, axis) for axis in range(len(self.axes))]

    @property
    def positions(self) -> list[list[int]]:
        if (most := max(map(runs.size, self.runs))) > limits.RUNS:
            raise LimitError(
                f"{most:,} positions are past the limit of {limits.RUNS:,} for a list",
                fix="take the trace's ranges instead",
            )
        return [list(runs.members(some)) for some in self.runs]

    @property
    def ranges(self) -> list[list[list[int]]]:
        """Pairs of first and last."""
        return [_pairs(some) for some in self.runs]

    @property
    def total(self) -> int:
        return volume(self.region)

    @property
    def rectangular(self) -> bool:
        """Whether it holds every combination of `positions`."""
        return len(self.region) < 2

    @cached_property
    def local_fields(self) -> list[Runs | None]:
        """The field with padding counted and axis-wide layers as pointwise, where it has one."""
        fields: list[Runs | None] = [None] * len(self.axes)
        figures = () if self.forward else self.network.fields(self.source)
        for axis, (figure, index) in enumerate(zip(figures, self.at, strict=False)):
            strand = self.network.reads.strand(self.source, axis)
            known = strand and strand.aligned and not figure.doubt
            if known and strand and index is not None and strand.size == self._near.sizes[axis]:
                try:
                    fields[axis] = unending_field(self.network, strand, index)
                except TooScattered:
                    continue
        return fields

    @property
    def fields(self) -> list[Runs | None]:
        """`local_fields`, less those that an axis-wide layer makes unbounded."""
        figures = self.network.fields(self.source)
        pairs = zip(self.local_fields, figures, strict=True)
        return [None if figure.rf is None else field for field, figure in pairs]

    @property
    def padding(self) -> list[int | None]:
        """How many positions of the field are not real inputs that it reads."""
        return [
            None if field is None else runs.size(runs.joined(field + real)) - runs.size(real)
            for field, real in zip(self.fields, self.runs, strict=True)
        ]

    @property
    def counts(self) -> list[Any] | None:
        """The paths through each of `positions`, nested by axis."""
        return None if self.grid is None else self.grid.nested(self.positions)

    def to_dict(self) -> dict[str, Any]:
        listed = max(map(runs.size, self.runs)) <= limits.RUNS
        figures: dict[str, Any] = {
            "axes": self.axes,
            "input_at" if self.forward else "at": list(self.at),
            "size": self.sizes,
            "total": self.total,
            "exact": self.exact,
            "rectangular": self.rectangular,
            "ranges": self.ranges,
            "boxes": [[_pairs(some) for some in block] for block in self.region],
            "positions": self.positions if listed else None,
        }
        if not self.forward:
            figures["field"] = [None if some is None else runs.size(some) for some in self.fields]
            figures["padding"] = self.padding
        if self.grid is not None:
            figures["counts"] = self.counts
        return figures


def _pairs(some: Runs) -> list[list[int]]:
    return [[start, stop - 1] for start, stop in some]


def trace(
    network: Network, source: TensorId, at: Any = None, input_at: Any = None, counts: bool = False
) -> Trace:
    """Trace back from the output position `at`, or forward from `input_at`.

    With neither, paths are counted over all outputs, and a plain trace starts at `typical_output`.
    """
    if not network.position_axes:
        raise SpecError(
            f"the input has no position axis to trace: its layout is {network.layout}",
            fix="name one with --layout, such as NL",
        )
    if network.rests_on_a_guess(source):
        raise network.needs_layout("a trace")
    if at is not None and input_at is not None:
        raise SpecError("give an output position or an input position, not both")
    if input_at is not None:
        return Trace(
            network, source, _checked(network, network.input_id, input_at, "input"), True, counts
        )
    if at is not None:
        if len(network.graph.inputs) > 1 and not network.reads.depends(source):
            raise SpecError(
                f"{network.graph.name_of(source)} does not read {network.graph.input.name}",
                fix="name an input that it reads with wrt",
            )
        return Trace(network, source, _checked(network, source, at, "output"), False, counts)
    every: Index = (None,) * len(network.position_axes)
    return Trace(
        network, source, every if counts else typical_output(network, source), False, counts
    )


def typical_output(network: Network, source: TensorId) -> Index:
    """The middle output; in a causal series the last, which has the most history."""
    sizes = network.reads.places(source).sizes
    at = [size // 2 for size in sizes]
    time = network.series_axis
    if time is not None and network.fields(source)[time].causal():
        at[time] = sizes[time] - 1
    return tuple(at)


def _checked(network: Network, source: TensorId, given: Any, what: str) -> Index:
    places, indices = network.reads.places(source), _indices(given)
    letters = [network.layout[axis] for axis in network.position_axes]
    if len(indices) == len(letters) - places.axes.count(None):
        rest = iter(indices)
        indices = [0 if axis is None else next(rest) for axis in places.axes]
    if len(indices) != len(letters):
        example = ",".join(str(size // 2) for size in places.sizes)
        raise SpecError(
            f"an {what} position takes an index for each of {', '.join(letters)}"
            f" and no other, not {quoted(given)}",
            fix=f"leave out the batch and the channels, as in {example}",
        )
    checked = []
    for index, size, axis, letter in zip(indices, places.sizes, places.axes, letters, strict=True):
        if index is not None and not -size <= index < size:
            gone = "use 0, or an earlier layer: that axis has collapsed"
            raise SpecError(
                f"the {what} has no position {quoted(index)} along {letter}",
                fix=gone if axis is None else f"use 0 to {size - 1}, or {-size} to -1 from the end",
            )
        checked.append(None if index is None else index % size)
    return tuple(checked)


def _indices(given: Any) -> list[int | None]:
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    try:
        if isinstance(given, str):
            words = given.strip("[]() ").replace("x", ",").replace("×", ",").split(",")
            items = [None if word.strip() in ("_", ":") else int(word) for word in words]
        return [None if item is None else as_index(item) for item in items]
    except (TypeError, ValueError):
        raise SpecError(
            f"a position takes whole numbers, not {quoted(given)}",
            fix="write one for each position axis, as in 40 or 12,-1; _ is the whole axis",
        ) from None
