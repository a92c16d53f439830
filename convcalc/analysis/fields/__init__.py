"""The field engine: what every tensor reads of one input. `Reads` is its whole interface."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import lcm
from typing import TYPE_CHECKING

from convcalc.analysis.fields.figures import READS_NOTHING, Field, Figures, Spans
from convcalc.analysis.fields.flows import Role, positions_in
from convcalc.analysis.fields.places import Places, places_of
from convcalc.analysis.fields.routers import Routers
from convcalc.analysis.fields.strands import Strand, frame_end
from convcalc.analysis.fields.tracks import Doubt
from convcalc.analysis.shapes import Fitted
from convcalc.collector import uncollected
from convcalc.graph import Graph, TensorId
from convcalc.shapes import per_sample

if TYPE_CHECKING:
    from convcalc.analysis.fields.listing import Listing


class Reads:
    """Answers for `graph.input`. A `position` is the number of one of its position axes."""

    @uncollected()
    def __init__(self, graph: Graph, fitted: Sequence[Fitted], routers: Routers) -> None:
        self._graph, self._fitted = graph, fitted
        self._router = routers.of(graph.wrt)
        self.lengths = self._router.lengths  # of the input's position axes
        self._figures = Figures(self._router.strands, self.lengths)
        self._figures.settle(track for tracks in self._router.tracks.values() for track in tracks)
        self._by_tensor: dict[TensorId, tuple[Field, ...]] = {}
        self._fields: dict[int, tuple[Field, ...]] = {}
        self._listed_fields: dict[tuple[int, int], tuple[Field, ...]] = {}

    def fields(self, tensor: TensorId) -> tuple[Field, ...]:
        """The tensor's figures along each position axis. Tensors that read alike share a tuple."""
        found = self._by_tensor.get(tensor)
        if found is None:
            found = self._periodic(tensor)
            if self._in_doubt(found):
                found = self._settled(tensor, found)
            self._by_tensor[tensor] = found
        return found

    def _settled(self, tensor: TensorId, periodic: tuple[Field, ...]) -> tuple[Field, ...]:
        results = self.listing.results.get(tensor)
        key = id(periodic), id(results)
        if key not in self._listed_fields:
            self._listed_fields[key] = tuple(self._listed(tensor, periodic))
        return self._listed_fields[key]

    def _listed(self, tensor: TensorId, periodic: Sequence[Field]) -> Iterator[Field]:
        if tensor not in self.listing.results:
            yield from map(Field.past_listing, periodic, self.lengths)
            return
        sizes = zip(self.periodic_places(tensor).sizes, self.places(tensor).sizes, strict=True)
        for own, result, (size, listed_size) in zip(
            periodic, self.listing.results[tensor], sizes, strict=True
        ):
            holds = not own.doubt and size == listed_size and result.field.rf != 0
            yield own if holds else result.field

    @staticmethod
    def _in_doubt(fields: Sequence[Field]) -> bool:
        return any(field.doubt for field in fields)

    @cached_property
    def listing(self) -> Listing:
        """It imports numpy, so it is made only when the periodic tables leave a doubt."""
        from convcalc.analysis.fields.listing import Listing

        return Listing(self._graph, self._fitted, self._router, self._periodic)

    def is_listed(self, tensor: TensorId) -> bool:
        """Whether the tensor's reads were taken element by element, for this input size alone."""
        return self._in_doubt(self._periodic(tensor)) and tensor in self.listing.results

    def trace_doubt(self, tensor: TensorId) -> Doubt | None:
        """Why a trace would only be a bound. It needs no table, so their limits do not count."""
        if self.is_listed(tensor):
            return min((field.doubt for field in self.fields(tensor) if field.doubt), default=None)
        return min(
            (track.doubt for track in self._router.tracks[tensor] if track.doubt), default=None
        )

    def _periodic(self, tensor: TensorId) -> tuple[Field, ...]:
        tracks = self._router.tracks[tensor]
        if id(tracks) not in self._fields:
            fields = tuple([self._figures.field(track) for track in tracks])
            if not tracks or any(field.local_rf == 0 and field.rf == 0 for field in fields):
                fields = (READS_NOTHING,) * len(self.lengths)
            self._fields[id(tracks)] = fields
        return self._fields[id(tracks)]

    def local_lookahead(self, tensor: TensorId, position: int) -> int | None:
        """The lookahead with axis-wide layers counted as pointwise. None where it is not known."""
        field, tracks = self.fields(tensor)[position], self._router.tracks[tensor]
        if field.rf is not None:
            return field.lookahead
        timing = None if field.listed else tracks[position].timing()
        spans = self.spans(timing.local) if timing and not timing.local.stretched else None
        return spans.lookahead if spans and spans.witness is not None else None

    def depends(self, tensor: TensorId) -> bool:
        """Whether any path leads from the input to the tensor."""
        return bool(self._router.flows[tensor].parts)

    # Where the positions lie in a tensor.

    def roles(self, tensor: TensorId) -> tuple[Role, ...]:
        """What each axis of the tensor holds."""
        return self._router.flows[tensor].roles

    def axes_holding(self, tensor: TensorId, position: int) -> list[int]:
        roles = self.roles(tensor)
        return [axis for axis, role in enumerate(roles) if position in positions_in(role)]

    def places(self, tensor: TensorId) -> Places:
        return (
            self.listing.places(tensor) if self.is_listed(tensor) else self.periodic_places(tensor)
        )

    def periodic_places(self, tensor: TensorId) -> Places:
        """Those that the periodic tables go by, whether or not the tensor is listed."""
        fitted = self._fitted[tensor.node]
        made = fitted.states[tensor.state] if tensor.state else fitted.output
        return places_of(self._router, tensor, per_sample(made.shape))

    def length(self, tensor: TensorId, position: int) -> int:
        """How many outputs the tensor has along the position axis."""
        return self.places(tensor).sizes[position]

    def has_axis(self, tensor: TensorId, position: int) -> bool:
        """False once the position has collapsed, or has been flattened into features."""
        axis = self.places(tensor).axes[position]
        return axis is not None and (
            self.is_listed(tensor) or not self._router.is_flattened(tensor, position)
        )

    def last_with_axis(self, tensor: TensorId, position: int) -> TensorId | None:
        """The tensor itself, or else the last before it, in which the position has an axis."""
        wanted = {tensor}
        for earlier in reversed(self._router.flows):
            if earlier in wanted and self.depends(earlier):
                passing = earlier != tensor and position in self._router.stamped.get(earlier, ())
                if self.has_axis(earlier, position) and not passing:
                    return earlier
                wanted.update(self._graph.nodes[earlier.node].sources)
        return None

    def frame_end(self, tensor: TensorId, position: int, output: int) -> int | None:
        """The input at which an output is stamped, where that is known."""
        if self.length(tensor, position) == self.lengths[position] > 1:
            return output
        jump = self.fields(tensor)[position].jump
        return None if jump is None else frame_end(output, jump)

    def telling_outputs(self, tensor: TensorId, position: int) -> list[int]:
        """A few outputs, among which are one that reads furthest ahead and one of the widest."""
        size, tracks = self.length(tensor, position), self._router.tracks[tensor]
        listed = self.is_listed(tensor)
        outputs = [*self.listing.results[tensor][position].telling] if listed else []
        for strand in (tracks[position].full, tracks[position].local) if tracks else ():
            if strand and strand.table:
                spans, period = self.spans(strand), len(strand.table.lasts)
                for output in (spans.witness or 0, spans.widest_at):
                    outputs += [size // 2 // period * period + output % period, output]
        outputs += [size // 2, 0, size - 1]
        return [output for output in dict.fromkeys(outputs) if output < size]

    # The network as one position axis sees it: a graph of strands.

    def strand(self, tensor: TensorId, position: int) -> Strand | None:
        """The tensor's own, with axis-wide layers as pointwise. None where it is not known."""
        tracks = self._router.tracks[tensor]
        return (
            tracks[position].local if tracks and not self.fields(tensor)[position].listed else None
        )

    def is_collapsed(self, tensor: TensorId, position: int) -> bool:
        """Whether the tensor keeps the jump and the lookahead of an earlier one."""
        tracks = self._router.tracks[tensor]
        return bool(tracks and tracks[position].kept)

    def upstream(self, ends: Sequence[Strand]) -> Iterator[Strand]:
        """The strands that `ends` depend on, themselves included, each after all that read it."""
        wanted = set(ends)
        for strand in reversed(self._router.strands.made.values()):
            if strand in wanted:
                wanted.update(strand.sources)
                yield strand

    def spans(self, strand: Strand) -> Spans:
        return self._figures.spans(strand)

    def period(self, position: int) -> int:
        """A shift of the input that moves every layer with a repeating pattern by whole steps."""
        strands = self._router.strands.made.values()
        tables = (strand.table for strand in strands if strand.length == self.lengths[position])
        return lcm(*(table.advance or 1 for table in tables if table))

    @property
    def copies_borders(self) -> bool:
        """Whether some padding copies inputs, so that reads near the ends may wrap around."""
        return any(strand.copies for strand in self._router.strands.made.values())
