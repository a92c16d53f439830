"""The field's figures, predicted beside measured.

The analysis supplies the claims, and says which outputs are worth a look. What those outputs read
is found by running the whole network.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import count
from math import ceil, gcd, inf, lcm
from typing import NamedTuple

from convcalc import limits
from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.analysis.trace import Trace
from convcalc.errors import SpecError
from convcalc.graph import Output, TensorId
from convcalc.shapes import shape_text
from convcalc.verify.probe import CLEAR, NAN, Probe
from convcalc.verify.rejection import complaint
from convcalc.verify.results import FieldCheck, Measurement, Progress
from convcalc.verify.runners import (
    TOO_LARGE,
    ModuleRunner,
    Runner,
    Unmeasurable,
    run_cost,
    runner_of,
)

Number = int | float | Fraction  # infinite where unbounded

_MOST_CUTS = 12  # places from which the rest of the input is disturbed, in search of a leak


class Extent(NamedTuple):
    """The first and last input that one output reads."""

    first: int
    last: int


def measure(network: Network, progress: Progress | None = None) -> Measurement:
    """Every output, along every position axis of every input that the verdict covers."""
    found = Measurement([], [], [], [])
    with runner_of(network) as runner:
        if isinstance(runner, ModuleRunner) and runner.captured.outputs:
            _compare_returned(runner, found)
        for each in () if found.disagreements else network.judged:
            for output in each.outputs:
                guessed = each.rests_on_a_guess(output.tensor)
                # Under a guess, a leak along any axis that may be time is worth a witness.
                rivals = [reading.network for reading in each.readings if guessed]
                for rival in dict.fromkeys([each, *rivals]):
                    for position in range(len(rival.position_axes)):
                        evidence = Evidence(rival, output, position, found, progress)
                        evidence.gather(runner)
                        if rival is each:
                            found.figures.extend(evidence.checks(guessed))
    disagreements, notes = dict.fromkeys(found.disagreements), dict.fromkeys(found.notes)
    return found._replace(disagreements=list(disagreements), notes=list(notes))


def _compare_returned(runner: ModuleRunner, found: Measurement) -> None:
    """The shape of all that a model's own forward returns, states included."""
    outputs = runner.captured.outputs
    try:
        inputs, first = runner.undisturbed(outputs[0].tensor)
        returned = runner.returned(inputs) if outputs[1:] else {outputs[0].name: first}
    except Exception as error:
        if obstacle := _obstacle(runner, error):
            found.notes.append(f"the shapes that forward returns were not compared: {obstacle}")
        else:
            found.disagreements.append(("forward", f"torch raises {complaint('forward', error)}"))
        return
    for name, tensor, _ in outputs:
        real = shape_text(returned[name].shape) if name in returned else "nothing"
        if real != (predicted := shape_text(runner.shape(tensor))):
            name, problem = f"outputs.{name}", f"torch gives {real}, not {predicted}"
            if runner.takes_any_values:
                found.disagreements.append((name, problem))
            else:
                found.notes.append(f"{name} may depend on the values: on dummy ones {problem}")


def _obstacle(runner: Runner, error: Exception) -> str | None:
    """Why nothing can be measured, unless the error is one that convcalc should have foreseen."""
    if isinstance(error, Unmeasurable | SpecError):
        return str(getattr(error, "problem", error))
    if runner.takes_any_values:
        return None
    return f"on dummy values torch raises {complaint('forward', error)}"


class Evidence:
    """What torch shows of one output's figures, along one position axis of one input."""

    def __init__(
        self,
        network: Network,
        output: Output,
        position: int,
        found: Measurement,
        progress: Progress | None,
    ) -> None:
        self.network, self.position, self.found, self.progress = network, position, found, progress
        self.output, self.output_name = output.tensor, f"outputs.{output.name}"
        self.field = field = network.fields(self.output)[position]
        self.letter = network.layout[network.position_axes[position]]
        # Messages name the output and the input only where there are several.
        self.of_output = f" of {self.output_name}" * (len(network.outputs) > 1)
        self.of_input = f" of {network.graph.input.name}" * (len(network.graph.inputs) > 1)
        claims = {"rf": field.rf, "local_rf": field.local_rf, "jump": field.jump}
        claims |= {"lookahead": field.lookahead}
        if field.rf is not None or field.local_rf is None:
            del claims["local_rf"]
        if field.jump is None:
            del claims["jump"]
        if field.rf == 0:
            claims = {"rf": 0}
        self.claims = {key: inf if claim is None else claim for key, claim in claims.items()}
        self.seen: dict[str, Number] = {}  # the most that any output showed of each figure
        self.confirmed: set[str] = set()
        self.obstacle: str | None = None
        self.failed = False
        self.witnesses: list[tuple[int, str]] = []  # how far ahead, and in words
        self.runs = count(1)

    def gather(self, runner: Runner) -> None:
        """On the input as given, and then on one that is long enough to show what is left."""
        watched = self._watched(runner)
        for tensor, keys in watched.items():
            self._watch(runner, self.network, tensor, keys)
        for tensor, keys in watched.items():
            if self.failed or self.field.doubt or self.field.rf == 0 or self.confirmed >= set(keys):
                continue
            if other := _resized(self.network, tensor, self.position):
                with runner_of(other[0]) as other_runner:
                    if other_runner.shows(other[1]):
                        self._watch(other_runner, *other, keys)
        if self.witnesses:
            self.found.witnesses.append(max(self.witnesses)[1])

    def _watched(self, runner: Runner) -> dict[TensorId, list[str]]:
        """The tensors to watch, and the figures that each can show.

        Behind a head or an axis-wide layer, some figures are those of an earlier tensor.
        """
        network, position, field = self.network, self.position, self.field
        tensors = _upstream(network, self.output)
        timed = network.reads.last_with_axis(self.output, position)
        watched: dict[TensorId, list[str]] = {}
        for key in self.claims:
            candidates = [self.output]
            if key == "local_rf" or (key == "jump" and field.lookahead is None):
                figure = "rf" if key == "local_rf" else key
                candidates = [
                    tensor
                    for tensor in tensors
                    if getattr(own := network.fields(tensor)[position], figure) == self.claims[key]
                    and own.lookahead is not None
                    and network.reads.has_axis(tensor, position)
                ]
            elif key != "rf" and timed and timed != self.output and not field.doubt:
                alike = network.fields(timed)
                candidates = [timed, *(t for t in tensors if network.fields(t) is alike)]
            if tensor := next(filter(runner.shows, candidates), None):
                watched.setdefault(tensor, []).append(key)
        return watched

    def _watch(self, runner: Runner, network: Network, tensor: TensorId, keys: list[str]) -> None:
        """`network` is this one, or the same on an input of another size."""
        name, watch = network.graph.name_of(tensor), Watch(network, tensor, self.position)
        try:
            fault, witness = self._probe(runner, watch, keys)
        except Unmeasurable as error:
            self.obstacle = str(error)
            return
        if fault:
            where = "" if network is self.network else f"on a {shape_text(network.input)} input, "
            self.found.disagreements.append((name, where + fault))
            self.failed = True
        for key in keys:
            if (shown := watch.figure(key, watch.reads)) is not None:
                self.seen[key] = max(self.seen.get(key, -inf), shown)
            if watch.figure(key, watch.certain) == self.claims[key]:
                self.confirmed.add(key)
        if witness:
            ahead, output, last = witness
            of = self.of_output if tensor == self.output else f" of {name}"
            along = f"(along input axis {network.position_axes[self.position]})"
            words = f"output {output}{of} reads input {last}{self.of_input} {along}"
            self.witnesses.append((ahead, words))

    def _probe(
        self, runner: Runner, watch: Watch, keys: list[str]
    ) -> tuple[str | None, tuple[int, int, int] | None]:
        """Fills in the watch. Gives what contradicts the prediction, and what reads ahead."""
        network, tensor, doubt = watch.network, watch.tensor, self.field.doubt
        cost = run_cost(network, tensor)
        spare = int(limits.MEASURE_SPARE / max(cost, 1))  # runs beyond those that the figures need
        needed = watch.outputs_showing({key: self.claims[key] for key in keys})
        if not (needed or doubt or self.field.rf == 0 or spare >= _MOST_CUTS):
            self.obstacle = TOO_LARGE if cost > limits.MEASURE_RUN else self.obstacle
            return None, None
        try:
            probe = Probe(runner, network, tensor, self.position, self._ran)
        except Exception as error:
            if obstacle := _obstacle(runner, error):
                raise Unmeasurable(obstacle) from None
            return f"torch raises {complaint(network.graph.name_of(tensor), error)}", None
        if probe.y.shape != runner.shape(tensor):
            problem = (
                f"torch gives {shape_text(probe.y.shape)}, not {shape_text(runner.shape(tensor))}"
            )
            if runner.takes_any_values:
                return problem, None
            raise Unmeasurable(f"on dummy values {problem}")
        cuts = min(spare // 2, _MOST_CUTS) or int(bool(doubt))
        hurried = spare < 8 * _MOST_CUTS
        more = watch.more_outputs(probe, cuts)[: spare // 8 or cuts]
        outputs = needed | {output: True for output in more if not (hurried and output in needed)}
        faults = (watch.measure(probe, t, hurried, whole) for t, whole in outputs.items())
        fault = next(filter(None, faults), None)
        if self.field.rf == 0 and not any(
            any(probe.changes(0, probe.length, draw) or ()) for draw in (NAN, 0, 1)
        ):
            watch.reads[0] = watch.certain[0] = Extent(0, -1)
        is_time = self.position == network.series_axis
        witness = watch.witness(probe) if network is self.network and (is_time or doubt) else None
        if fault or (witness and doubt):
            probe.repeat()
        if probe.refused_noise:
            self.obstacle = "the network does not run on every disturbed input"
            watch.certain.clear()
        return fault and f"along {self.letter}{self.of_input}, in torch {fault}", witness

    def _ran(self) -> None:
        if self.progress:
            self.progress(f"measuring along {self.letter}", next(self.runs), 0)

    def checks(self, guessed: bool) -> Iterator[FieldCheck]:
        for key, claim in self.claims.items():
            name, seen = f"{key} {self.letter}", self.seen.get(key)
            predicted, measured, agrees = _text(key, claim), "not measured", None
            if self.field.doubt:
                mark = "~" if key == "jump" else "≤"
                predicted = "unknown" if claim == inf else f"{mark} {predicted}"
            if key in self.confirmed and not (guessed or self.field.doubt or self.failed):
                measured, agrees = _text(key, claim), True
            elif self.failed and seen is not None and seen != claim:
                measured, agrees = _text(key, seen), False
            elif seen is not None and key != "jump":
                measured = "≥ " * (seen != inf) + _text(key, seen)
            if guessed:
                note = "the layout is a guess, so no figure is confirmed: give --layout"
                self.found.notes.append(note)
            elif agrees is None and not self.failed:
                subject = f"{name}{self.of_input}{self.of_output.replace(' of ', ' in ', 1)}"
                self.found.notes.append(f"{subject} was not measured: {self._why_not(key)}")
            names = self.output_name, self.network.graph.input.name
            yield FieldCheck(name, predicted, measured, agrees, *names)

    def _why_not(self, key: str) -> str:
        if self.field.doubt:
            return self.obstacle or "it is a bound, which no output was seen to exceed"
        if key not in self.seen and not self.obstacle and self.field.rf is None:
            return "an axis-wide layer hides it in a run of the whole network"
        if key == "jump":
            return self.obstacle or "the outputs do not step evenly, or are too few to show it"
        return self.obstacle or "no output was seen to reach it, even on a longer input"


def _upstream(network: Network, end: TensorId) -> list[TensorId]:
    """The outputs of the layers that lead to a tensor, from the last to the first."""
    graph, needed = network.graph, {end.node}
    for index in reversed(graph.layers):
        if index in needed:
            needed.update(source.node for source in graph.nodes[index].sources)
    return [TensorId(index) for index in reversed(graph.layers) if index in needed]


def _resized(network: Network, tensor: TensorId, position: int) -> tuple[Network, TensorId] | None:
    """The network and the tensor on an input that has room for the field, and little more."""
    field, name = network.fields(tensor)[position], network.graph.nodes[tensor.node].name
    sizes = network.input_sizes
    # Other series must grow in proportion, if they are to be merged with this one.
    series = [each for each in network.by_input if len(each.input_sizes) == len(sizes)]
    periods = [
        lcm(network.reads.period(axis), size // gcd(*(each.input_sizes[axis] for each in series)))
        for axis, size in enumerate(sizes)
    ]
    reach = max(abs(field.start or 0), abs(field.lookahead or 0), field.local_rf or 0)
    room = (field.local_rf or 0) + reach + 4 * max(periods[position], ceil(field.jump or 1))
    least = [size % period or period for size, period in zip(sizes, periods, strict=True)]
    for others in (0, 1, 2, 4, 8, 12, 16, 64, inf) if len(sizes) > 1 else (0,):
        wanted = [int(min(least[axis] + others * periods[axis], n)) for axis, n in enumerate(sizes)]
        wanted[position] = least[position] + ceil(room / periods[position]) * periods[position]
        for growing in dict.fromkeys([tuple(series), (network,)]):
            with suppress(SpecError):
                other = _scaled(network, growing, wanted)
                names = [node.name for node in other.graph.nodes[: len(other.fitted)]]
                same = TensorId(names.index(name), tensor.state) if name in names else None
                if same and _alike(other.fields(same)[position], field):
                    return other, same
    return None


def _scaled(network: Network, growing: Sequence[Network], sizes: Sequence[int]) -> Network:
    """With its input at these sizes, and the other inputs of `growing` in proportion."""
    graph = network.graph
    pairs = zip(graph.inputs, network.layouts, strict=True)
    inputs = [one._replace(layout=layout) for one, layout in pairs]
    for each in growing:
        shape = list(each.input)
        for position, axis in enumerate(each.position_axes):
            size = each.input_sizes[position] * sizes[position] // network.input_sizes[position]
            shape[axis] = max(size, 1)
        inputs[each.graph.wrt] = inputs[each.graph.wrt]._replace(shape=tuple(shape), example=None)
    if graph.captured:
        graph = graph.captured.record(inputs)
    return Network(graph._replace(inputs=inputs, wrt=network.graph.wrt))


def _alike(first: Field, second: Field) -> bool:
    return first._replace(global_from=None) == second._replace(global_from=None)


def _text(key: str, number: Number) -> str:
    if number == inf:
        return "unbounded" if key == "lookahead" else "global"
    return str(int(number)) if number == int(number) else f"{float(number):g}"


class Watch:
    """What the outputs of one tensor are predicted to read along one axis, and were seen to."""

    def __init__(self, network: Network, tensor: TensorId, position: int) -> None:
        self.network, self.tensor, self.position = network, tensor, position
        self.field, self.length = network.fields(tensor)[position], network.input_sizes[position]
        self.size = network.reads.length(tensor, position)
        self.timed = network.reads.has_axis(tensor, position)
        self.predicted: dict[int, Extent | None] = {}
        self.reads: dict[int, Extent] = {}  # each output reads at least this far
        self.certain: dict[int, Extent] = {}  # and these no further

    def prediction(self, output: int) -> Extent | None:
        """None where it is only a bound, or the output reads nothing."""
        if output not in self.predicted:
            self.predicted[output] = None
            axes = range(len(self.network.position_axes))
            at = tuple(output if axis == self.position else None for axis in axes)
            with suppress(SpecError):
                trace = Trace(self.network, self.tensor, at, forward=False)
                if trace.exact and output < self.size and (runs := trace.runs[self.position]):
                    self.predicted[output] = Extent(runs[0][0], runs[-1][1] - 1)
        return self.predicted[output]

    def outputs_showing(self, claims: dict[str, Number]) -> dict[int, bool]:
        """Few outputs that would confirm the claims, and whether their first input matters."""
        telling = self.network.reads.telling_outputs(self.tensor, self.position)
        steps = int(self.network.reads.period(self.position) / (self.field.jump or 1))
        chosen: dict[int, bool] = {}
        for key, claim in claims.items():
            for output in (*chosen, *telling):
                outputs = [output, output + steps] if key == "jump" else [output]
                reads = {t: read for t in outputs if t < self.size and (read := self.prediction(t))}
                if self.figure(key, reads) == claim:
                    chosen |= {t: chosen.get(t, False) or "rf" in key for t in outputs}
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
        return [*worst, *self.network.reads.telling_outputs(self.tensor, self.position)]

    def _frame_end(self, output: int) -> int | None:
        if self.size == self.length > 1:
            return output
        return self.network.reads.frame_end(self.tensor, self.position, output)

    def measure(self, probe: Probe, output: int, hurried: bool, whole: bool) -> str | None:
        """Finds what the output reads, and says how that contradicts the prediction, if it does."""
        field, predicted = self.field, self.prediction(output)
        claims = {-1: predicted and predicted.first, 1: predicted and predicted.last}
        if predicted and predicted.first < predicted.last and hurried and not whole:
            del claims[-1]
        edges = {side: probe.edge(output, side, claim, hurried) for side, claim in claims.items()}
        if (last := edges[1]) and (first := edges.get(-1, last)):
            self.reads[output] = Extent(first.position, last.position)
            if first.certain and last.certain:
                self.certain[output] = self.reads[output]
        for side, claim in claims.items():
            if claim is None or (edge := edges[side]) is None or edge.position == claim:
                continue
            if edge.certain or side * (edge.position - claim) > 0:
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

    def _ahead(self, output: int, read: Extent) -> int | None:
        frame = self._frame_end(output) if self.timed else None
        return None if frame is None else read.last - frame

    def witness(self, probe: Probe) -> tuple[int, int, int] | None:
        """How far ahead some output reads, that output, and its last input. Noise proves it."""
        found = [(self._ahead(t, read) or 0, t, read.last) for t, read in self.reads.items()]
        for ahead, output, last in sorted(found, reverse=True):
            if ahead > 0 and any(probe.level(output, last, 1, draw) for draw in range(4)):
                return ahead, output, last
        return None

    def figure(self, key: str, reads: dict[int, Extent]) -> Number | None:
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
