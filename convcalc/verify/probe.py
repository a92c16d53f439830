"""Measures the receptive field, jump and lookahead on real torch layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from math import ceil, inf, lcm
from typing import Any, NamedTuple

import torch

from convcalc import limits
from convcalc.analysis.borders import interior
from convcalc.analysis.network import Network
from convcalc.analysis.strands import Strand
from convcalc.errors import SpecError
from convcalc.graph import Source
from convcalc.shapes import shape_text
from convcalc.verify.probe_run import Figure, Run

Progress = Callable[[str, int, int], None]


class Row(NamedTuple):
    """One figure of the output on one axis. `agrees` is None where it was not measured."""

    figure: str
    predicted: str
    measured: str
    agrees: bool | None


class Measurement(NamedTuple):
    rows: list[Row]
    disagreements: list[tuple[str, str]]  # the layer's name, and what torch does there
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "figures": [row._asdict() for row in self.rows],
            "disagreements": [{"layer": name, "message": why} for name, why in self.disagreements],
            "notes": self.notes,
        }


def measure(network: Network, progress: Progress | None = None) -> Measurement:
    """Compares every layer with its prediction; the rows speak of the network's output."""
    if len(network.fitted) > limits.PROBE_LAYERS:
        return Measurement([], [], [f"fields are measured up to {limits.PROBE_LAYERS:,} layers"])
    runs: list[Run] = []
    result = _measurement(network, runs)
    for probed in _inputs_to_probe(network):
        runs.append(_run(probed, progress))
        result = _measurement(network, runs)
        if result.disagreements or all(row.agrees for row in result.rows):
            break
    return result


def _interiors(network: Network) -> dict[Strand, range]:
    interiors: dict[Strand, range] = {}
    for strand in network.router.strands.made.values():
        interiors[strand] = interior(strand, [interiors[source] for source in strand.sources])
    return interiors


def _inputs_to_probe(network: Network) -> Iterator[Network]:
    """The network as it is, then on an input just long enough to show each phase unpadded."""
    longest = max(network.input_sizes, default=0)
    if longest <= limits.PROBE_LENGTH:
        yield network
    periodic = [(s, s.table, inner) for s, inner in _interiors(network).items() if s.table]
    step = lcm(*(table.advance or 1 for _, table, _ in periodic))
    shape = list(network.input)
    for axis, size in zip(network.position_axes, network.input_sizes, strict=True):
        lacking = max(
            (2 * len(table.firsts) + inner.start - inner.stop) * strand.jump
            for strand, table, inner in periodic
            if table.advance and _root(strand).size == size
        )
        if lacking > 0 or size > limits.PROBE_LENGTH:
            shape[axis] = size + ceil(lacking / step) * step
    sizes = [int(shape[axis]) for axis in network.position_axes]
    if sizes != network.input_sizes and max(sizes) <= limits.PROBE_LENGTH:
        try:
            yield Network(network.graph._replace(layout=network.layout), tuple(shape))
        except SpecError:
            return


def _root(strand: Strand) -> Strand:
    while strand.sources:
        strand = strand.sources[0]
    return strand


def _run(network: Network, progress: Progress | None) -> Run:
    run, done = Run(network, _interiors(network)), count(1)
    total = len(network.fitted) * len(network.position_axes)
    with torch.no_grad():
        for position in range(len(network.position_axes)):
            run.probe(position, lambda: progress and progress("measuring", next(done), total))
    return run


def _measurement(network: Network, runs: list[Run]) -> Measurement:
    result = Measurement([], [], [])
    for position, axis in enumerate(network.position_axes):
        letter = network.layout[axis]
        faulty = [run for run in runs if position in run.faults]
        for run in faulty[:1]:
            node, message = run.faults[position]
            where = f"along {letter}"
            if run.network is not network:
                where += f" of a {shape_text(run.network.input)} input"
            result.disagreements.append((network.graph.nodes[node].name, f"{where}, {message}"))
        evidence = Evidence(network, runs, position, bool(faulty))
        result.rows.extend(evidence.rows(letter))
        result.notes.extend(note for note in evidence.notes if note not in result.notes)
    return result


class Evidence:
    """What the runs show of the output's figures along one position axis."""

    def __init__(self, network: Network, runs: list[Run], position: int, faulty: bool) -> None:
        self.network, self.runs, self.position, self.faulty = network, runs, position, faulty
        self.field = network.fields(network.output)[position]
        self.notes: list[str] = []

    def rows(self, letter: str) -> Iterator[Row]:
        field, output = self.field, self.network.output
        tracks = self.network.router.tracks[output]
        track = tracks[self.position] if tracks else None
        timing = track and track.timing()
        if not track or not timing or field.rf == 0:
            why = "it reads no input" if field.rf == 0 else "its field is unknown"
            self.notes.append(f"the output was not measured along {letter}: {why}")
            return
        seen = [run.seen[output, self.position] for run in self._runs_with(output)]
        if field.rf is None:
            mixed: list[Figure] = [inf] if seen and seen[0].mixed else []
            yield self._row(f"rf {letter}", inf, mixed, "global")
        figures = (
            ("rf" if field.rf else "local_rf", "span", field.local_rf, track.local),
            ("jump", "jump", field.jump, timing.local),
            ("lookahead", "lookahead", field.lookahead, timing.full),
        )
        for name, key, predicted, strand in figures:
            values = [getattr(some, key) for some in seen]
            if track.kept and seen:
                values += self._before_collapse(key, strand)
            measured = [value for value in values if value is not None]
            yield self._row(f"{name} {letter}", inf if predicted is None else predicted, measured)

    def _runs_with(self, source: Source) -> list[Run]:
        """Those that reached the tensor, on an input for which the prediction is the same."""
        field = self.network.fields(source)[self.position]
        return [
            run
            for run in self.runs
            if (source, self.position) in run.seen
            and run.network.fields(source)[self.position] == field
        ]

    def _before_collapse(self, key: str, strand: Strand | None) -> Iterator[Figure | None]:
        """A collapsed axis keeps the figures of the last layers that had it."""
        wanted, waiting = set(), [strand]
        while waiting:
            wanted.add(next_one := waiting.pop())
            if next_one and not next_one.map and key != "jump":
                waiting += [source for source in next_one.sources if source not in wanted]
        for source, tracks in self.network.router.tracks.items():
            track = tracks[self.position] if tracks else None
            if track and (track.full if key == "lookahead" else track.local) in wanted:
                for run in self._runs_with(source):
                    yield getattr(run.seen[source, self.position], key)

    def _row(
        self, name: str, predicted: Figure, values: list[Figure], endless: str = "unbounded"
    ) -> Row:
        def text(figure: Figure) -> str:
            whole = figure != inf and figure == int(figure)
            return endless if figure == inf else str(int(figure)) if whole else f"{float(figure):g}"

        measured, bound = max(values, default=None), self.field.doubt and predicted != inf
        claim = f"≤ {text(predicted)}" if bound and "jump" not in name else text(predicted)
        if measured is not None and (measured == predicted or self.faulty):
            return Row(name, claim, text(measured), measured == predicted)
        self.notes.append(f"{name} was not measured: {self._obstacle(name, bool(bound))}")
        shown = "not measured" if measured is None or "jump" in name else f"≥ {text(measured)}"
        return Row(name, claim, shown, None)

    def _obstacle(self, name: str, bound: bool) -> str:
        key = self.network.output, self.position
        for run in self.runs:
            if key in run.unseen:
                return run.unseen[key]
        if not self._runs_with(self.network.output):
            return f"the input is longer than {limits.PROBE_LENGTH:,}, and a shorter one differs"
        if bound:
            return "it is a bound, which no output exceeds"
        if "jump" in name:
            return "the outputs do not step evenly, or are too few to show it"
        return "no output shows all of it, and a longer input does not help"
