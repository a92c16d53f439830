"""The field's figures, predicted beside measured.

The analysis supplies the claims, and says which outputs are worth a look. What those outputs read
is found by running the whole network.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from math import inf

from convcalc.analysis.network import Network
from convcalc.graph import Output, TensorId
from convcalc.shapes import shape_text
from convcalc.verify.resizing import resized
from convcalc.verify.results import FieldCheck, Measurement, Progress
from convcalc.verify.runners import (
    Contradiction,
    FileRunner,
    ModuleRunner,
    Runner,
    Unmeasurable,
    runner_of,
)
from convcalc.verify.watch import Number, Watch

_OTHER_WEIGHTS = (
    "random values stood in for the weights in another file, so the real model may read less"
)


def measure(network: Network, progress: Progress | None = None) -> Measurement:
    """Every output, along every position axis of every input that the verdict covers."""
    found = Measurement([], [], [], [])
    with runner_of(network) as runner:
        if isinstance(runner, ModuleRunner) and runner.captured.outputs:
            _compare_returned(runner, found)
        if isinstance(runner, FileRunner) and runner.file.lacks_weights:
            found.notes.append(_OTHER_WEIGHTS)
        for each in () if found.disagreements else network.judged:
            for output in each.outputs:
                guessed = each.rests_on_a_guess(output.tensor)
                # If the layout is a guess, leaks are looked for along each axis that may be time.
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
    first, *others = runner.captured.outputs
    output = first
    try:
        inputs, _ = runner.undisturbed(first.tensor)
        returned = runner.returned(inputs) if others else {}
        for output in others:
            runner.expect_shape(output.tensor, returned.get(output.name))
    except Contradiction as error:
        found.disagreements.append((f"outputs.{output.name}", str(error)))
    except Unmeasurable as error:
        found.notes.append(f"the shapes that forward returns were not compared: {error}")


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
        """Measure on the given input, and then on a longer one for figures not yet confirmed."""
        watched = self._watched(runner)
        for tensor, keys in watched.items():
            self._watch(runner, self.network, tensor, keys)
        # Listed figures hold for the given size alone.
        for tensor, keys in () if self.field.listed else watched.items():
            if self.failed or self.field.doubt or self.field.rf == 0 or self.confirmed >= set(keys):
                continue
            if other := resized(self.network, tensor, self.position):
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
        is_time = self.position == network.series_axis
        wants_witness = network is self.network and (is_time or bool(self.field.doubt))
        try:
            claims = {key: self.claims[key] for key in keys}
            watch.look(runner, claims, bool(self.field.doubt), wants_witness, self._ran)
            fault = (
                watch.fault
                and f"along {self.letter}{self.of_input}, in {runner.name} {watch.fault}"
            )
        except Contradiction as error:
            fault = str(error)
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
        if watch.witness:
            ahead, output, last = watch.witness
            of = self.of_output if tensor == self.output else f" of {name}"
            along = f"(along input axis {network.position_axes[self.position]})"
            words = f"output {output}{of} reads input {last}{self.of_input} {along}"
            self.witnesses.append((ahead, words))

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
        tried = "" if self.field.listed else ", even on a longer input"
        return self.obstacle or f"no output was seen to reach it{tried}"


def _upstream(network: Network, end: TensorId) -> list[TensorId]:
    """The outputs of the layers that lead to a tensor, from the last to the first."""
    graph, needed = network.graph, {end.node}
    for index in reversed(graph.layers):
        if index in needed:
            needed.update(source.node for source in graph.nodes[index].sources)
    return [TensorId(index) for index in reversed(graph.layers) if index in needed]


def _text(key: str, number: Number) -> str:
    if number == inf:
        return "unbounded" if key == "lookahead" else "global"
    return str(int(number)) if number == int(number) else f"{float(number):g}"
