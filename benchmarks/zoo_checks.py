"""What the zoo checks on one model. Each check gives a short outcome, or raises Wrong."""

from __future__ import annotations

import tempfile
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from zoo_models import END_IN_TOKENS, PUBLISHED, Entry, QuickInit
from zoo_probe import first_tensor, local_span, reads_both_ends
from zoo_sweep import WHOLE_MODEL, Ends, enlivened, sweep

import convcalc
from convcalc.layers.declare import cannot_rebuild
from convcalc.readers.torch import Model, load_model
from convcalc.report.report import Report
from convcalc.writers import convert

FIGURES = (
    *("output", "rf", "rf_min", "local_rf", "jump", "start", "lookahead"),
    *("causal", "exact", "params", "macs"),
)
# Room beyond the predicted field, so that a wider one would show.
MARGIN = 128


class Wrong(Exception):
    pass


def same(what: str, ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise Wrong(f"{what}: {ours}, not {theirs}")


def figures(report: Report) -> str:
    if not report.rf:
        raise Wrong(f"the layout {report.layout} has no position axis")
    if doubt := report.doubt:
        return f"bound at {report.network.graph.nodes[doubt.node].name}: {doubt.reason}"
    return "exact"


def shapes(entry: Entry, model: nn.Module, report: Report) -> str:
    """Against a plain run, for the output and for every module that runs once."""
    seen: dict[str, list[Any]] = {}
    hooks = [
        module.register_forward_hook(
            lambda _, inputs, output, name=name: seen.setdefault(name, []).append(
                tuple(output.shape) if isinstance(output, torch.Tensor) else None
            )
        )
        for name, module in model.named_modules()
    ]
    with torch.no_grad():
        output = first_tensor(model(entry.example(tuple(report.input))))
    for hook in hooks:
        hook.remove()
    same("output", report.output, tuple(output.shape))
    same("params", report.params, sum(parameter.numel() for parameter in model.parameters()))
    rows = [row for row in (*report.layers, *report.blocks) if len(seen.get(row.name, ())) == 1]
    for row in rows:
        same(f"output of {row.name}", row.output, seen[row.name][0] or row.output)
    return "equal"


def field(entry: Entry, model: nn.Module, report: Report) -> str:
    shape, axes = tuple(report.input), report.network.position_axes
    if entry.convolutional:
        same("exact", report.exact, True)
    if entry.name in PUBLISHED:
        same("published field", report.local_rf, [PUBLISHED[entry.name]] * len(axes))
    if entry.small:
        return swept(entry, report)
    if not report.exact:
        return "bound"
    pooled = len(report.output) == 2
    if report.rf[0] is None and not (entry.convolutional and pooled):
        same("reads the whole axis", True, reads_both_ends(model, shape, axes[0]))
    if entry.name.startswith(END_IN_TOKENS) or report.local_rf[0] is None:
        same("rf", report.rf, [None] * len(axes))
        return "global"
    for axis, predicted, start, jump in zip(
        axes, report.local_rf, report.start, report.jump, strict=True
    ):
        room = 2 * (max(-start, predicted + start) + int(jump)) + MARGIN
        measured = local_span(model, shape, axis, room, entry.phases, entry.time_first)
        same(f"field along axis {axis}", predicted, measured)
    return "measured"


def swept(entry: Entry, report: Report) -> str:
    """No module may read more than its figure, and the output should read just as much."""
    x = entry.example(tuple(report.input))
    x = x if entry.tokens else x.double()
    with QuickInit():  # anew, as one that has run may keep tensors in float32
        model = enlivened(entry.build().eval().double())
    rows = {row.name: row for row in (*report.layers, *report.blocks)} | {WHOLE_MODEL: report}
    short = []
    for position, axis in enumerate(report.network.position_axes):
        found = sweep(model, x, axis)
        for name in found.keys() & rows.keys():
            _at_most(f"rf of {name} along {axis}", rows[name].rf[position], found[name].widest())
        ends = found[WHOLE_MODEL]
        pairs = {"rf": (report.rf[position] or x.size(axis), ends.widest())}
        if len(report.rf) == 1 and len(report.output) > 2 and report.lookahead[0] is not None:
            ahead = _lookahead(ends, 1 if entry.time_first else -1, report.jump[0])
            _at_most("lookahead", report.lookahead[0], ahead)
            pairs["lookahead"] = report.lookahead[0], ahead
        short += [f"{key} {seen} of {ours}" for key, (ours, seen) in pairs.items() if seen != ours]
    if not report.exact:
        return "bound"
    return f"not reached: {', '.join(short)}" if short else "measured"


def _lookahead(ends: Ends, time: int, jump: float) -> int:
    lasts = ends.last.movedim(time, 0).flatten(1).amax(1).tolist()
    return max(last - ceil((step + 1) * jump) + 1 for step, last in enumerate(lasts))


def _at_most(what: str, ours: int | None, seen: int) -> None:
    if ours is not None and seen > ours:
        raise Wrong(f"{what}: {ours}, but torch shows {seen}")


def _same_figures(trip: str, again: Any, first: Any, keys: tuple[str, ...] = FIGURES) -> None:
    for key in keys:
        same(f"{key} after {trip}", getattr(again, key), getattr(first, key))


def round_trips(model: nn.Module, report: Report) -> str:
    """The model as a spec, and that spec as torch code."""
    try:
        text = convert(Model(model), to="yaml", input=tuple(report.input))
    except convcalc.SpecError as error:
        nodes = report.network.graph.nodes
        recorded = [node.layer.name for node in nodes if node.layer.torch_form is cannot_rebuild]
        if not recorded or recorded[0] not in error.problem:
            raise
        return f"refused: {recorded[0]}"
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.yaml")
        spec.write_text(text, encoding="utf-8")
        again = convcalc.analyze(spec)
        _same_figures("YAML", again, report)
        for row in report.layers:
            _same_figures(f"YAML, at {row.name}", again[row.name], row, (*FIGURES, "activations"))
        return through_torch(spec)


def through_torch(spec: Path) -> str:
    report, code = convcalc.analyze(spec), convert(spec, to="torch")
    name = code.rpartition("\nclass ")[2].partition("(")[0]
    with tempfile.TemporaryDirectory() as folder, QuickInit():
        Path(folder, "generated.py").write_text(code, encoding="utf-8")
        model = load_model(f"{Path(folder, 'generated.py')}:{name}")
    given = [
        {"shape": tuple(one.shape), "layout": one.layout, "dtype": one.dtype}
        for one in report.inputs
    ]
    again = convcalc.analyze(model, given)
    _same_figures("torch code", again, report)
    return "kept"
