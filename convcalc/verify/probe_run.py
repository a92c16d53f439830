"""One probe of a network on one input: every layer's measured reach against its prediction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from convcalc.analysis.fields import Field
from convcalc.analysis.flows import Packed, positions_in
from convcalc.analysis.network import Network
from convcalc.analysis.strands import Strand, frame_end
from convcalc.graph import INPUT, Source
from convcalc.shapes import per_sample
from convcalc.verify.probe_layers import REFUSALS, Unmeasurable, afford
from convcalc.verify.probe_reach import (
    AHEAD,
    BACK,
    FULL,
    IN_PLACE,
    MIXED,
    SUMMARY,
    Passage,
    of_input,
    summarised,
)

Figure = int | float | Fraction  # infinite where unbounded


class Seen(NamedTuple):
    """What was measured of one tensor along one position axis; None where it shows nothing."""

    mixed: bool
    span: int | None = None
    jump: Figure | None = None
    lookahead: Figure | None = None


class Run:
    """Afterwards each (tensor, position axis) is in `seen`, or in `unseen` with the reason."""

    def __init__(self, network: Network, interiors: dict[Strand, range]) -> None:
        self.network, self.interiors = network, interiors
        self.seen: dict[tuple[Source, int], Seen] = {}
        self.unseen: dict[tuple[Source, int], str] = {}
        self.faults: dict[int, tuple[int, str]] = {}  # by position axis, the first node's
        self._passages: dict[int, Passage] = {}

    def probe(self, position: int, step: Callable[[], None]) -> None:
        network = self.network
        nodes = network.graph.nodes[: len(network.fitted)]
        last_reader = {source: index for index, node in enumerate(nodes) for source in node.sources}
        reaches = {INPUT: of_input(per_sample(network.input), network.position_axes[position])}
        self._compare(INPUT, position, reaches[INPUT])
        for index, node in enumerate(nodes):
            made = [Source(index, state) for state in ("", *network.fitted[index].states)]
            reasons = [self.unseen[s, position] for s in node.sources if s not in reaches]
            try:
                outputs = [] if reasons else self._through(index, position, reaches)
                for source, planes in zip(made, outputs, strict=False):
                    self._compare(source, position, planes)
                    reaches[source] = planes
            except Unmeasurable as error:
                reasons.append(f"{node.name} {error}")
            if reasons:
                self.unseen |= {(source, position): reasons[0] for source in made}
            for source in node.sources:
                if last_reader[source] == index:
                    reaches.pop(source, None)
            step()

    def _held(self, source: Source, position: int) -> list[int]:
        roles = self.network.router.flows[source].roles
        return [axis for axis, role in enumerate(roles) if position in positions_in(role)]

    def _through(self, index: int, position: int, reaches: dict[Source, Tensor]) -> list[Tensor]:
        node, fitted = self.network.graph.nodes[index], self.network.fitted[index]
        if id(fitted) not in self._passages:
            self._passages[id(fitted)] = Passage(node, fitted, self.network.graph.train)
        passage, inputs = self._passages[id(fitted)], [reaches[s] for s in node.sources]
        if passage.family == "Merging" and len(inputs) > 1:
            inputs = list(self._broadcast(index, position, inputs))
        held = self._held(node.sources[0], position) if inputs else []
        try:
            output = passage.output(inputs, held)
        except REFUSALS:
            raise Unmeasurable("does not run as a narrow copy") from None
        return [output, *(passage.state(output, held) for _ in fitted.states)]

    def _broadcast(self, index: int, position: int, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
        """The inputs of a merge, those that are spread back over the axis as summaries."""
        network, output = self.network, Source(index)
        shape = network.tensor(output).shape
        axes = [axis - len(shape) for axis in self._held(output, position)]
        for source, planes in zip(network.graph.nodes[index].sources, inputs, strict=True):
            own = (1,) * len(shape) + network.tensor(source).shape
            grows = network.fitted[index].layer.name != "cat" and any(
                own[axis] == 1 != shape[axis] for axis in axes
            )
            if axes and (grows or not self._held(source, position)):
                if bool(((planes[FULL] > 0) & (planes[MIXED] == 0)).any()):
                    raise Unmeasurable("spreads single positions over a whole axis")
                planes = summarised(planes)
            yield planes

    def _by_output(self, source: Source, position: int, planes: Tensor, size: int) -> Tensor | None:
        """[plane, output] over all channels, if the tensor still has its outputs in order."""
        held = self._held(source, position)
        if not held:
            return planes.reshape(4, -1).amax(1, keepdim=True) if size == 1 else None
        role = self.network.router.flows[source].roles[held[0]]
        if not isinstance(role, int | Packed):
            return None
        length = per_sample(self.network.tensor(source).shape)[held[0]]
        factors = role.factors if isinstance(role, Packed) else ((length, role),)
        afford(length)
        rows = planes.movedim(held[0] + 1, 1)
        rows = rows.reshape(4, rows.shape[1], -1).amax(2).expand(4, length)
        place = [inner for _, inner in factors].index(position)
        rows = rows.reshape(4, *(count for count, _ in factors)).movedim(place + 1, 1)
        return rows.reshape(4, rows.shape[1], -1).amax(2) if rows.shape[1] == size else None

    def _compare(self, source: Source, position: int, planes: Tensor) -> None:
        tracks, fields = self.network.router.tracks[source], self.network.fields(source)
        field = fields[position]
        mixed, local = int(planes[MIXED].max()), tracks[position].local if tracks else None
        seen = Seen(mixed > 0, None if planes[FULL].any() else 0)
        rows = self._by_output(source, position, planes, local.size) if local else None
        faults: list[str] = []
        if local and rows is not None and field.rf != 0:
            # Each output is held to its prediction only where no padding can have hidden a read.
            clear = all(t.local and self._settled(t.local) for t in tracks)
            strict = clear and mixed != SUMMARY and not any(f.doubt for f in fields)
            seen = self._seen(rows.double(), source, position, strict, faults)
        if mixed == IN_PLACE and field.lookahead is None and planes[FULL].max() == inf:
            seen = seen._replace(lookahead=inf)  # tokens have no frames, but read all of them
        faults += _excesses(seen, field, bool(planes[FULL].any()))
        self.seen[source, position] = seen
        if faults:
            self.faults.setdefault(position, (source.node, faults[0]))

    def _settled(self, strand: Strand) -> bool:
        """Whether every phase has an output that touches no padding."""
        table, inner = strand.table, self.interiors[strand]
        if not table or strand.gaps:
            return bool(table and table.advance and len(inner) >= len(table.firsts))
        return bool(inner)

    def _seen(
        self, rows: Tensor, source: Source, position: int, strict: bool, faults: list[str]
    ) -> Seen:
        track = self.network.router.tracks[source][position]
        field, local = self.network.fields(source)[position], track.local
        assert local
        read, table, inner = rows[AHEAD] > 0, local.table, self.interiors[local] or range(0)
        firsts = (self.network.input_sizes[position] - rows[BACK]).where(read, inf)
        lasts = (rows[AHEAD] - 1).where(read, -inf)
        within = slice(inner.start, inner.stop)
        # Copying padding wraps reads around, which makes them look further apart than they are.
        spans = (lasts - firsts + 1)[within if local.copies else slice(None)]
        span = int(spans.max()) if len(spans) and spans.max() > 0 else None
        jump: Figure | None = None
        period = len(table.firsts) if table and table.advance else inf
        if len(inner) > period:
            steps = lasts[within][int(period) :] - lasts[within][: -int(period)]
            steps = steps[steps.isfinite()]
            if len(steps) and steps.min() == steps.max():
                jump = Fraction(int(steps[0]), int(period))
        lookahead: Figure | None = None
        if not track.kept and rows[FULL].any():
            lookahead = _lookahead(rows[FULL], Fraction(local.jump))
        seen = Seen(bool(rows[MIXED].any()), span, None if track.kept else jump, lookahead)
        if strict and table:
            faults += _wrong_outputs(local, inner, firsts[within], lasts[within])
            if len(inner) >= (period if table.advance else local.size):
                faults += _shortfalls(seen, field, track.full is local and not local.copies)
        return seen


def _lookahead(full: Tensor, jump: Fraction) -> Figure:
    if full.max() == inf:
        return inf
    outputs = full.nonzero().view(-1)
    # Rounding can only mistake which outputs are furthest ahead by a little; settle it exactly.
    rough = full[outputs] - (outputs + 1) * torch.tensor(float(jump), dtype=torch.float64)
    furthest = outputs[rough.topk(min(len(rough), 2)).indices].tolist()
    return max(int(full[output]) - 1 - frame_end(output, jump) for output in furthest)


def _wrong_outputs(strand: Strand, inner: range, firsts: Tensor, lasts: Tensor) -> Iterator[str]:
    table = strand.table
    assert table
    outputs = torch.arange(inner.start, inner.stop) - table.origin
    predicted = torch.tensor([table.firsts, table.lasts], dtype=torch.float64)
    period = len(table.firsts)
    predicted = predicted[:, outputs % period] + outputs // period * (table.advance or 0)
    measured = torch.stack([firsts, lasts])
    for index in (predicted != measured).any(0).nonzero().view(-1)[:1].tolist():
        torchs, ours = (
            "nothing" if first == inf else f"inputs {first:.0f} to {last:.0f}"
            for first, last in (measured[:, index].tolist(), predicted[:, index].tolist())
        )
        yield f"in torch output {inner[index]} reads {torchs}, not {ours}"


def _excesses(seen: Seen, field: Field, reads: bool) -> Iterator[str]:
    """What torch reads beyond the prediction. These hold at any size, and for bounds too."""
    if seen.mixed and field.rf is not None:
        yield f"in torch the field is global, not {field.rf}"
    if reads and not seen.mixed and field.rf is None and not field.doubt:
        yield "in torch the field is not global"
    if seen.span and field.local_rf is not None and seen.span > field.local_rf:
        yield f"in torch the field spans {seen.span}, not {field.local_rf}"
    if seen.jump is not None and seen.jump != field.jump and not field.doubt:
        yield f"in torch the jump is {seen.jump}, not {field.jump}"
    if seen.lookahead is None or field.lookahead is None:
        return
    if seen.lookahead > field.lookahead:
        measured = "unbounded" if seen.lookahead == inf else seen.lookahead
        yield f"in torch the lookahead is {measured}, not {field.lookahead}"


def _shortfalls(seen: Seen, field: Field, timed_alike: bool) -> Iterator[str]:
    """What the prediction claims beyond torch, given a clear output of every phase."""
    if seen.span and seen.span != field.local_rf:
        yield f"in torch the field spans {seen.span}, not {field.local_rf}"
    if seen.lookahead is None or seen.lookahead == inf:
        return
    if field.lookahead is None:
        yield f"in torch the lookahead is {seen.lookahead}, not unbounded"
    elif timed_alike and seen.lookahead != field.lookahead:
        yield f"in torch the lookahead is {seen.lookahead}, not {field.lookahead}"
