"""The result of `--verify`: each predicted figure beside the real one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from convcalc.output import text
from convcalc.output.grid import Column, fits, print_grid
from convcalc.shapes import shape_text
from convcalc.words import counted

if TYPE_CHECKING:
    from convcalc.verify.results import Compared, Measurement, RealShape, Verification

_MARKS = {True: "✓", False: "✗", None: "?"}
_STYLES = {"✓": "green", "✗": "bold red", "?": "yellow"}
_VERDICT_MARKS = {"confirmed": "✓", "disagrees": "✗"}

_Line = tuple[str, str, str, str, str, str]  # name, two shapes, two counts and a mark


def print_verification(verification: Verification) -> None:
    mode = "train" if verification.train else "eval"
    inputs = [f"{name} {shape_text(sizes)}" for name, sizes in verification.inputs.items()]
    text.say()
    how = f"Real layers in torch {verification.version}, on the CPU in {mode} mode"
    if verification.runtime != "torch":
        how = f"The file in {verification.runtime} {verification.version}, on the CPU"
    text.say(f"{how}, with {', '.join(inputs)}")
    if verification.layers or verification.rejection:
        text.say()
        _print_layers(verification)
    if verification.measurement:
        _print_field(verification.measurement, verification.runtime)
    text.say()
    _print_verdict(verification)


def _layer_lines(layer: Compared) -> Iterator[_Line]:
    ours, real = layer.predicted, layer.real
    missing = "rejected" if layer.error else "not checked"
    counts = f"{ours.params:,}", f"{real.params:,}" if real else ""
    yield (
        layer.name,
        shape_text(ours.output),
        shape_text(real.output) if real else missing,
        *(("", "") if counts[0] == "0" and counts[1] in ("0", "") else counts),
        _MARKS[layer.agrees],
    )
    for name, sizes in ours.states.items():
        state: RealShape | None = real.states.get(name) if real else None
        shown = "" if state is None else shape_text(state)
        yield f"  .{name}", shape_text(sizes), shown, "", "", _MARKS[state == sizes]


def _print_layers(verification: Verification) -> None:
    lines = [line for layer in verification.layers for line in _layer_lines(layer)]
    predicted, real = verification.params
    if rejection := verification.rejection:
        outcome = {"confirmed": "rejected", "empty": "empty", "unchecked": "not checked"}
        shown = outcome.get(rejection.verdict, "accepted")
        mark = _VERDICT_MARKS.get(rejection.verdict, "?")
        lines.append((rejection.name, "rejected", shown, "", "", mark))
    elif predicted and real is not None and len(verification.layers) > 1:
        lines.append(("total", "", "", f"{predicted:,}", f"{real:,}", _MARKS[predicted == real]))
    names, shapes, real_shapes, counts, real_counts, marks = zip(*lines, strict=True)
    pairs = [Column("output", shapes), Column(verification.runtime, real_shapes)]
    if any(counts):
        pairs += [Column("params", counts, right=True), Column("torch", real_counts, right=True)]
    name, mark_column = Column("layer", names, least=10), _marks(marks)
    if len(pairs) == 2 or fits([name, *pairs, mark_column], wrapping=True):
        print_grid([name, *pairs, mark_column])
    else:
        print_grid([name, *pairs[:2], mark_column])
        text.say()
        print_grid([name, *pairs[2:], mark_column])


def _marks(marks: tuple[str, ...]) -> Column:
    return Column("", marks, styles={row: _STYLES[mark] for row, mark in enumerate(marks)})


def _print_field(measurement: Measurement, runtime: str) -> None:
    if rows := measurement.figures:
        names = {"output": [row.output for row in rows], "input": [row.input for row in rows]}
        text.say()
        print_grid(
            [
                *(Column(title, cells) for title, cells in names.items() if len(set(cells)) > 1),
                Column("field", [row.figure for row in rows], least=10),
                Column("predicted", [row.predicted for row in rows], right=True),
                Column("measured", [row.measured for row in rows], right=True, least=12),
                _marks(tuple(_MARKS[row.agrees] for row in rows)),
            ]
        )
    if measurement.notes or measurement.witnesses:
        text.say()
    for witness in measurement.witnesses:
        text.say(f"In {runtime}, {witness}.")
    for note in measurement.notes:
        text.say(note, label="note")


def _print_verdict(verification: Verification) -> None:
    runtime = verification.runtime
    for layer, message in verification.disagreements:
        text.say(f"{layer}: {message}", label="failed")
    if not verification.agrees:
        text.say(
            f"✗ {runtime} disagrees with convcalc. Trust {runtime}, and please report this network."
        )
        return
    unchecked = verification.unchecked
    if checked := len(verification.layers) - len(unchecked):
        compared = "shapes, weights and parameter counts" if runtime == "torch" else "shapes"
        text.say(
            f"✓ {runtime} agrees on the {compared} of "
            + (f"{checked:,} of " if unchecked else "")
            + counted(len(verification.layers), "layer")
        )
    rows = verification.measurement.figures if verification.measurement else []
    if measured := sum(row.agrees is True for row in rows):
        part = "" if measured == len(rows) else f"{measured} of "
        text.say(f"✓ measuring in {runtime} confirms {part}the field's {len(rows)} figures")
    if missing := len(rows) - measured:
        text.say(f"? {counted(missing, 'figure')} of the field could not be measured")
    if unchecked:
        text.say(f"? {counted(len(unchecked), 'layer')} cannot be rebuilt, so not checked")
    if rejection := verification.rejection:
        mark = _VERDICT_MARKS.get(rejection.verdict, "?")
        text.say(f"{mark} {rejection.name}: {rejection.message}")
    elif not verification.layers:
        text.say("There are no layers to check.")
