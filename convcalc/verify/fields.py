"""The field's figures, predicted beside measured.

The analysis supplies the claims, and says which outputs are worth a look. What those outputs read
is found by running the whole network.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import count
from math import ceil, inf
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.analysis.trace import Trace
from convcalc.errors import SpecError
from convcalc.graph import TensorId
from convcalc.shapes import shape_text
from convcalc.verify import memory
from convcalc.verify.kit import Setup
from convcalc.verify.probe import CLEAR, Probe
from convcalc.verify.rejection import complaint
from convcalc.verify.results import Figure, Measurement, Progress
from convcalc.verify.runners import Runner, runner_of

Number = int | float | Fraction  # infinite where unbounded

# What an activation and a layer cost to run, in MACs.
_ELEMENT_COST, _LAYER_COST = 30, 2_000_000
_MOST_CUTS = 12


class Read(NamedTuple):
    """The first and last input of one output."""

    first: int
    last: int


def measure(network: Network, progress: Progress | None = None) -> Measurement:
    found = Measurement([], [], [], [])
    guessed = network.rests_on_a_guess(network.output)
    rivals = dict.fromkeys(reading.network for reading in network.readings if guessed)
    for each in {network: None, **rivals}:
        with runner_of(each) as runner:
            for position in range(len(each.position_axes)):
                axis = Axis(each, position, found, progress)
                axis.look(runner)
                if each is network:
                    found.figures.extend(axis.figures(confirming=not guessed))
    if guessed:
        found.notes[:] = ["the layout is a guess, so no figure is confirmed: give --layout"]
    return found._replace(notes=list(dict.fromkeys(found.notes)))


def _cost(network: Network, source: TensorId) -> float:
    """Of one run up to the tensor. It is infinite if the weights would not fit in memory."""
    layers = network.fitted[: source.node + 1]
    if 2 * memory.FLOAT_BYTES * sum(layer.params for layer in layers) > memory.allowance():
        return inf
    work = sum(layer.fit.macs + _ELEMENT_COST * layer.activations for layer in layers)
    return work + _LAYER_COST * len(layers)


class Axis:
    """Gathers the evidence along one position axis of the input."""

    def __init__(
        self, network: Network, position: int, found: Measurement, progress: Progress | None
    ) -> None:
        self.network, self.position, self.found, self.progress = network, position, found, progress
        self.field = field = network.fields(network.output)[position]
        self.letter = network.layout[network.position_axes[position]]
        claims = {"rf": field.rf, "local_rf": field.local_rf, "jump": field.jump}
        claims |= {"lookahead": field.lookahead}
        if field.rf is not None or field.local_rf is None:
            del claims["local_rf"]
        if field.jump is None:
            del claims["jump"]
        self.claims = {key: inf if claim is None else claim for key, claim in claims.items()}
        self.seen: dict[str, Number] = {}  # the most that any output showed of each figure
        self.confirmed: set[str] = set()
        self.obstacle: str | None = None
        self.failed = False
        self.witness: tuple[int, str] | None = None  # how far ahead, and in words
        self.runs = count(1)

    def look(self, runner: Runner) -> None:
        """On the input as given, and then on one that is long enough to show what is left."""
        network, watched = self.network, self._watched(runner)
        for source, keys in watched.items():
            self._watch(runner, network, source, keys)
        for source, keys in watched.items():
            left = set(keys) - self.confirmed
            if left and not (self.failed or self.field.doubt) and (other := self._resized(source)):
                with runner_of(other[0]) as other_runner:
                    self._watch(other_runner, *other, keys)
        is_time = self.position == network.series_axis
        if self.witness and self.witness[0] > 0 and (is_time or self.field.doubt):
            self.found.witnesses.append(self.witness[1])

    def _watched(self, runner: Runner) -> dict[TensorId, list[str]]:
        """The tensors to watch, and the figures that each can show.

        Behind a head or an axis-wide layer, some figures are those of an earlier tensor.
        """
        network, position, field = self.network, self.position, self.field
        tensors = [TensorId(index) for index in reversed(network.graph.layers)]
        timed = network.reads.last_with_axis(network.output, position)
        watched: dict[TensorId, list[str]] = {}
        for key in self.claims:
            candidates = [network.output]
            if key == "local_rf" or (key == "jump" and field.lookahead is None):
                figure = "rf" if key == "local_rf" else key
                candidates = [
                    tensor
                    for tensor in tensors
                    if getattr(own := network.fields(tensor)[position], figure) == self.claims[key]
                    and own.lookahead is not None
                    and network.reads.has_axis(tensor, position)
                ]
            elif key != "rf" and timed and timed != network.output and not field.doubt:
                alike = network.fields(timed)
                candidates = [timed, *(t for t in tensors if network.fields(t) is alike)]
            if source := next(filter(runner.shows, candidates), None):
                watched.setdefault(source, []).append(key)
        return watched

    def _watch(self, runner: Runner, network: Network, source: TensorId, keys: list[str]) -> None:
        cost, name = _cost(network, source), network.graph.nodes[source.node].name
        if cost > limits.MEASURE_RUN:
            self.obstacle = "the network is too large to run many times"
            return
        watch = Watch(network, source, self.position)
        spare = int(limits.MEASURE_SPARE / max(cost, 1))
        needed = watch.outputs_showing({key: self.claims[key] for key in keys})
        if not needed and spare < _MOST_CUTS and not self.field.doubt:
            return
        try:
            probe = Probe(runner, network, source, self.position, self._ran)
        except SpecError as error:
            self.obstacle = str(error.problem)
            return
        except Exception as error:
            self._disagree(network, name, f"torch raises {complaint(name, error)}")
            return
        if tuple(probe.y.shape) != (shape := Setup().sizes(network.tensor(source).shape)):
            problem = f"torch gives {shape_text(probe.y.shape)}, not {shape_text(shape)}"
            self._disagree(network, name, problem)
            return
        cuts = min(spare // 2, _MOST_CUTS) or int(bool(self.field.doubt))
        spare_outputs = watch.more_outputs(probe, cuts)
        for output in dict.fromkeys([*needed, *spare_outputs[: spare // 8 or cuts]]):
            if fault := watch.measure(probe, output, hurried=spare < 8 * _MOST_CUTS):
                self._disagree(network, name, f"along {self.letter}, in torch {fault}")
                break
        for key in keys:
            shown, certain = watch.figure(key, watch.reads), watch.figure(key, watch.certain)
            if shown is not None:
                self.seen[key] = max(self.seen.get(key, -inf), shown)
            if certain == self.claims[key]:
                self.confirmed.add(key)
        if network is self.network and (witness := watch.furthest_ahead()):
            ahead, output, last = witness
            of = "" if source == network.output else f" of {name}"
            axis = network.position_axes[self.position]
            words = f"output {output}{of} reads input {last} (along input axis {axis})"
            self.witness = max(self.witness or (ahead, words), (ahead, words))

    def _ran(self) -> None:
        if self.progress:
            self.progress(f"measuring along {self.letter}", next(self.runs), 0)

    def _disagree(self, network: Network, layer: str, problem: str) -> None:
        where = "" if network is self.network else f"on a {shape_text(network.input)} input, "
        if (layer, where + problem) not in self.found.disagreements:
            self.found.disagreements.append((layer, where + problem))
        self.failed = True

    def _resized(self, source: TensorId) -> tuple[Network, TensorId] | None:
        """The network and the tensor on an input that has room for the field, and little more."""
        network, position = self.network, self.position
        field, name = network.fields(source)[position], network.graph.nodes[source.node].name
        periods = [network.reads.period(axis) for axis in range(len(network.position_axes))]
        reach = max(abs(field.start or 0), abs(field.lookahead or 0), field.local_rf or 0)
        room = (field.local_rf or 0) + reach + 4 * max(periods[position], ceil(field.jump or 1))
        for others in (0, 1, 2, 4, 8, 12, 16, 64, inf):
            shape = list(network.input)
            for axis, size, period in zip(
                network.position_axes, network.input_sizes, periods, strict=True
            ):
                least = size % period or period
                shape[axis] = int(min(least + others * period, size))
                if axis == network.position_axes[position]:
                    shape[axis] = least + ceil(room / period) * period
            with suppress(SpecError):
                graph = network.graph.with_input(shape=tuple(shape), layout=network.layout)
                if graph.captured:
                    graph = graph.captured.record(graph.inputs).with_input(layout=network.layout)
                other = Network(graph)
                names = [node.name for node in graph.nodes[: len(other.fitted)]]
                same = TensorId(names.index(name), source.state) if name in names else None
                if same and _alike(other.fields(same)[position], field):
                    return other, same
            if len(periods) == 1:
                break
        return None

    def figures(self, confirming: bool) -> Iterator[Figure]:
        if self.field.rf == 0:
            self.found.notes.append(f"the output reads no input along {self.letter}")
            return
        for key, claim in self.claims.items():
            name, seen = f"{key} {self.letter}", self.seen.get(key)
            predicted = _text(key, claim)
            if self.field.doubt:
                predicted = (
                    "unknown" if claim == inf else f"{'~' if key == 'jump' else '≤'} {predicted}"
                )
            if key in self.confirmed and confirming and not (self.field.doubt or self.failed):
                yield Figure(name, predicted, _text(key, claim), True)
            elif self.failed and seen is not None and seen != claim:
                yield Figure(name, predicted, _text(key, seen), False)
            else:
                shown = "not measured"
                if seen is not None and key != "jump":
                    shown = "≥ " * (seen != inf) + _text(key, seen)
                yield Figure(name, predicted, shown, None)
                if not self.failed:
                    self.found.notes.append(f"{name} was not measured: {self._why_not(key)}")

    def _why_not(self, key: str) -> str:
        if self.field.doubt:
            return self.obstacle or "it is a bound, which no output was seen to exceed"
        if key not in self.seen and not self.obstacle and self.field.rf is None:
            return "an axis-wide layer hides it in a run of the whole network"
        if key == "jump":
            return self.obstacle or "the outputs do not step evenly, or are too few to show it"
        return self.obstacle or "no output was seen to reach it, even on a longer input"


def _alike(first: Field, second: Field) -> bool:
    return first._replace(global_from=None) == second._replace(global_from=None)


def _text(key: str, number: Number) -> str:
    if number == inf:
        return "unbounded" if key == "lookahead" else "global"
    return str(int(number)) if number == int(number) else f"{float(number):g}"


class Watch:
    """What the outputs of one tensor are predicted to read along one axis, and were seen to."""

    def __init__(self, network: Network, source: TensorId, position: int) -> None:
        self.network, self.source, self.position = network, source, position
        self.field, self.length = network.fields(source)[position], network.input_sizes[position]
        self.size = network.reads.length(source, position)
        self.timed = network.reads.has_axis(source, position)
        self.predicted: dict[int, Read | None] = {}
        self.reads: dict[int, Read] = {}  # each output reads at least this far
        self.certain: dict[int, Read] = {}  # and these no further

    def prediction(self, output: int) -> Read | None:
        """None where it is only a bound, or the output reads nothing."""
        if output not in self.predicted:
            self.predicted[output] = None
            axes = range(len(self.network.position_axes))
            at = tuple(output if axis == self.position else None for axis in axes)
            with suppress(SpecError):
                trace = Trace(self.network, self.source, at, forward=False)
                if trace.exact and output < self.size and (runs := trace.runs[self.position]):
                    self.predicted[output] = Read(runs[0][0], runs[-1][1] - 1)
        return self.predicted[output]

    def outputs_showing(self, claims: dict[str, Number]) -> list[int]:
        """Few outputs that would confirm the claims, if they read what is predicted."""
        telling = self.network.reads.telling_outputs(self.source, self.position)
        steps = int(self.network.reads.period(self.position) / (self.field.jump or 1))
        chosen: list[int] = []
        for key, claim in claims.items():
            for output in (*chosen, *telling):
                outputs = [output, output + steps] if key == "jump" else [output]
                reads = {t: read for t in outputs if t < self.size and (read := self.prediction(t))}
                if self.figure(key, reads) == claim:
                    chosen += outputs
                    break
        return chosen

    def more_outputs(self, probe: Probe, cuts: int) -> list[int]:
        """Those that change the earliest when the end of the input does, then the usual ones."""
        ahead = {}
        for cut in range(self.length - 1, 0, -max(self.length // max(cuts, 1), 1))[:cuts]:
            changes = probe.changes(cut, self.length, 0) or []
            self.size = len(changes) or self.size
            self.timed |= self.size == self.length > 1 and bool(self.field.doubt)
            if CLEAR in changes:
                output = changes.index(CLEAR)
                ahead[output] = cut - (self._frame_end(output) or 0)
        worst = sorted(ahead, key=ahead.__getitem__, reverse=True)[:1]
        return [*worst, *self.network.reads.telling_outputs(self.source, self.position)]

    def _frame_end(self, output: int) -> int | None:
        if self.size == self.length > 1:
            return output
        return self.network.reads.frame_end(self.source, self.position, output)

    def measure(self, probe: Probe, output: int, hurried: bool) -> str | None:
        """Finds what the output reads, and says how that contradicts the prediction, if it does."""
        field, predicted = self.field, self.prediction(output)
        first = probe.edge(output, -1, predicted and predicted.first, hurried)
        last = probe.edge(output, 1, predicted and predicted.last, hurried)
        if first and last:
            self.reads[output] = Read(first.position, last.position)
            if first.certain and last.certain:
                self.certain[output] = self.reads[output]
        for edge, side, claim in zip((first, last), (-1, 1), predicted or (), strict=False):
            if (
                edge
                and edge.position != claim
                and (edge.certain or side * (edge.position - claim) > 0)
            ):
                return f"output {output} reads as far as input {edge.position}, not {claim}"
        if (read := self.reads.get(output)) is None:
            return None
        reads = f"output {output} reads inputs {read.first} to {read.last}"
        wraps = self.network.reads.copies_borders
        if field.rf is not None and read.last - read.first >= field.rf and not wraps:
            return f"{reads}, which is more than a field of {field.rf}"
        ahead = self._ahead(output, read)
        if field.lookahead is not None and ahead is not None and ahead > field.lookahead:
            return f"{reads}, which is more than a lookahead of {field.lookahead}"
        return None

    def _ahead(self, output: int, read: Read) -> int | None:
        frame = self._frame_end(output) if self.timed else None
        return None if frame is None else read.last - frame

    def furthest_ahead(self) -> tuple[int, int, int] | None:
        """How far ahead some output was seen to read, that output, and its last input."""
        found = [(self._ahead(t, read), t, read.last) for t, read in self.reads.items()]
        return max(((a, t, last) for a, t, last in found if a is not None), default=None)

    def figure(self, key: str, reads: dict[int, Read]) -> Number | None:
        """The figure as far as these outputs show it."""
        field = self.field
        if key == "jump":
            steps = int(self.network.reads.period(self.position) / (field.jump or 1))
            pairs = [(read, reads[t + steps]) for t, read in reads.items() if t + steps in reads]
            moves = [later.last - read.last for read, later in pairs if steps]
            return Fraction(max(moves), steps) if moves else None
        # An output that reads to the end of the input shows all that an unbounded figure can.
        end = self.length - max(field.jump or 1, 1)
        if key == "lookahead":
            ahead = [(self._ahead(t, read), t, read) for t, read in reads.items()]
            if field.lookahead is None and any(t == 0 and r.last >= end and a for a, t, r in ahead):
                return inf
            return max((a for a, _, _ in ahead if a is not None), default=None)
        widest = max((read.last - read.first + 1 for read in reads.values()), default=None)
        beyond = widest is not None and (widest >= end or widest > (field.local_rf or inf))
        return inf if key == "rf" and field.rf is None and beyond else widest
