"""Where a network begins to read the future, an output that does, and what would stop it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from typing import NamedTuple

from convcalc.analysis.fields import Field, frame_end
from convcalc.analysis.flows import positions_in
from convcalc.analysis.network import Network
from convcalc.analysis.strands import Jump
from convcalc.analysis.tracing import Trace
from convcalc.analysis.tracing.places import Places
from convcalc.analysis.tracing.sweep import links_into
from convcalc.graph import INPUT, Source
from convcalc.indexing.maps import Border, Dense, IndexMap, Resample, Spread, Whole, Window
from convcalc.indexing.runs import TooScattered
from convcalc.indexing.steps import Along, Merge, Permute, Split


class Leak(NamedTuple):
    node: int  # from this layer on, the lookahead stays too high
    witness: str
    fix: str
    output: int | None = None  # the witness's real positions, where the input is long enough
    input: int | None = None


def find_leak(network: Network, source: Source, allowed: float = 0) -> Leak | None:
    """None where the lookahead of `source` on the time axis is at most `allowed`."""
    if network.time is None or source == INPUT:
        return None
    search = _Search(network, network.time, allowed)
    if not search.excess(source):
        return None
    path = [source]
    while True:
        read = [link.read for link in links_into(network, path[-1]) if link.read != INPUT]
        worst = max(read, key=search.excess, default=None)
        if worst is None or not search.excess(worst):
            break
        path.append(worst)
    # Once time has collapsed, the lookahead is that of the last layer that had it.
    timed = next((tensor for tensor in path if search.has_time(tensor)), None)
    sentence, output, read_input = search.witness(timed or path[-1], timed != source)
    return Leak(path[-1].node, sentence, search.fix(path[-1], source), output, read_input)


class _Search:
    def __init__(self, network: Network, time: int, allowed: float) -> None:
        self.network, self.time, self.allowed = network, time, allowed

    def field(self, tensor: Source) -> Field:
        return self.network.fields(tensor)[self.time]

    def excess(self, tensor: Source) -> float:
        field = self.field(tensor)
        if field.lookahead is None:
            return 0 if field.rf == 0 else float("inf")
        return max(field.lookahead - self.allowed, 0)

    def has_time(self, tensor: Source) -> bool:
        return self.time in self.network.router.flows[tensor].roles

    def witness(self, tensor: Source, named: bool) -> tuple[str, int | None, int | None]:
        field, nodes = self.field(tensor), self.network.graph.nodes
        of = f" of {nodes[tensor.node].name}" if named else ""
        jump = field.jump or 1
        ahead, output, last = max(
            self._confirmed(tensor, field), key=lambda found: found[0], default=(None, 0, 0)
        )
        if ahead is not None and ahead > self.allowed:
            if jump == 1:
                where = f"t {'−' if ahead < 0 else '+'} {abs(ahead):,}"
            else:
                where = f"its own frame ends at input {frame_end(output, jump)}"
            return f"output {output}{of} reads input {last} ({where})", output, last
        if field.doubt:
            layer = nodes[field.doubt.node].name
            return (
                f"no leak is proven, and none is ruled out at {layer}: {field.doubt.reason}",
                None,
                None,
            )
        if field.lookahead is None:
            reads = "reads inputs any number of steps ahead"
        elif jump == 1:
            reads = f"reads input t {'−' if field.lookahead < 0 else '+'} {abs(field.lookahead):,}"
        else:
            reads = f"reads {field.lookahead:,} past the end of its frame"
        return f"on a longer input, output t{of} {reads}", None, None

    def _confirmed(self, tensor: Source, field: Field) -> Iterator[tuple[int, int, int]]:
        """For a few likely outputs: how far ahead each really reads, itself, and its last input."""
        track = self.network.router.tracks[tensor][self.time]
        if not self.has_time(tensor) or field.jump is None:
            return
        size = Places(self.network, tensor).sizes[self.time]
        outputs = [size // 2, 0]
        if track.full and track.full.table:
            worst = self.network.figures.spans(track.full).witness or 0
            period = len(track.full.table.firsts)
            outputs = [size // 2 // period * period + worst % period, worst, *outputs]
        elif not track.full:
            outputs.reverse()
        for output in dict.fromkeys(output for output in outputs if output < size):
            at = [
                output if axis == self.time else None
                for axis in range(len(self.network.input_sizes))
            ]
            with suppress(TooScattered):
                trace = Trace(self.network, tensor, tuple(at), forward=False)
                if trace.exact and (read := trace.runs[self.time]):
                    ahead = read[-1][1] - 1 - frame_end(output, field.jump)
                    yield ahead, output, read[-1][1] - 1
                    if field.lookahead is None or ahead == field.lookahead:
                        return

    def fix(self, culprit: Source, end: Source) -> str:
        field = self.field(culprit)
        if field.doubt:
            return "keep time an axis of its own, and use layers that convcalc has a rule for"
        maps = list(self._maps_on_time(culprit))
        if field.lookahead is None:
            return self._unbounded_fix(culprit, maps)
        if self.allowed < 0 and field.lookahead <= 0:
            steps = _steps(self.field(end).lookahead or 0, self.allowed, 1)
            return f"nothing delays the input enough: pad {steps} at its start, and drop as many at its end"
        read = links_into(self.network, culprit)[0].read
        fixes = [self._map_fix(index_map, culprit, read) for index_map in maps]
        delay = _steps(field.lookahead, self.allowed, field.jump or 1)
        return "; ".join(filter(None, fixes)) or (
            f"delay its output: pad {delay} at the start, and drop as many at the end"
        )

    def _maps_on_time(self, tensor: Source) -> Iterator[IndexMap]:
        for read, _, route in links_into(self.network, tensor):
            roles = self.network.router.flows[read].roles
            axes = [axis for axis, role in enumerate(roles) if self.time in positions_in(role)]
            for step in route:
                if isinstance(step, Permute | Split | Merge):
                    break
                if isinstance(step, Along) and step.axis in axes:
                    yield step.map

    def _map_fix(self, index_map: IndexMap, culprit: Source, read: Source) -> str | None:
        field = self.field(culprit)
        ahead = field.lookahead or 0
        delay = _steps(ahead, self.allowed, field.jump or 1)
        if isinstance(index_map, Border) and index_map.mode != "replicate" and index_map.left > 0:
            return (
                f"{index_map.mode} padding copies later inputs to the start: pad with zeros, or"
                " replicate"
            )
        if isinstance(index_map, Spread) and index_map.padding:
            return (
                f"padding={index_map.padding} trims the start of its output: use padding=0, and"
                f" crop {2 * index_map.padding} from the end"
            )
        if isinstance(index_map, Resample | Spread) and index_map.period > index_map.advance:
            nearest = not isinstance(index_map, Resample) or index_map.kernel.startswith("nearest")
            cause = (
                "upsampling shows a frame before its last input has come"
                if nearest
                else "interpolation reads the next step"
            )
            return f"{cause}: pad {delay} at the start of its output, and drop as many at the end"
        if isinstance(index_map, Window):
            return self._window_fix(index_map, culprit, read)
        return None

    def _window_fix(self, window: Window, culprit: Source, read: Source) -> str | None:
        if window.kernel == 1:
            wrong_end = f"it trims the start, which moves later steps earlier: trim {-window.left:,} from the end instead"
            return wrong_end if window.left < 0 else None
        route = links_into(self.network, culprit)[0].route
        borders = [s.map for s in route if isinstance(s, Along) and isinstance(s.map, Border)]
        padded = window.right > 0 or any(border.right > 0 for border in borders)
        if not padded and borders:
            return None
        fitted = self.network.fitted[culprit.node]
        lookahead, jump = self.field(culprit).lookahead or 0, self.field(read).jump or 1
        more = _steps(lookahead, self.allowed, jump)
        unpadded = not window.left and not padded and self.field(read).start == 0
        if (padded or unpadded) and fitted.fit.weights and self.allowed >= 0:
            remedy = f"use padding=causal, which pads {window.span - 1:,} at the start only"
        elif padded:
            remedy = f"pad the start only, by {window.span - 1:,}, in a layer of its own"
        else:
            remedy = f"pad {more} more at the start of its input"
        cause = (
            "it pads both ends, so its window is centred" if padded else "its window reaches ahead"
        )
        return f"{cause}: {remedy}"

    def _unbounded_fix(self, culprit: Source, maps: list[IndexMap]) -> str:
        fitted = self.network.fitted[culprit.node]
        args = vars(fitted.args)
        if not any(isinstance(index_map, Whole) and index_map.size_in > 1 for index_map in maps):
            return (
                "it spreads a summary of the whole sequence back over time: summarise only the"
                " past, with a causal pool or a recurrence"
            )
        if args.get("bidirectional"):
            return "its backward direction starts at the end: set bidirectional=False"
        if "S" in fitted.fit.roles:
            return "it attends to later steps: mask them, with causal=True"
        if "eps" in args:
            when = "in train mode " if args.get("track_running_stats") else ""
            return (
                f"{when}its statistics span all time steps: use LayerNorm over the channels alone,"
                " or weight normalisation"
            )
        if any(isinstance(index_map, Dense) for index_map in maps):
            return "it mixes all time steps: transpose so that it acts on the channels, or use a causal convolution"
        return "it acts along time: point it at the channels"


def _steps(lookahead: float, allowed: float, jump: Jump) -> str:
    """How many steps of the given jump make up for the excess."""
    count = ceil((lookahead - allowed) / jump)
    return f"{count:,} step{'' if count == 1 else 's'}"
