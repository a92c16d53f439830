"""Judges a program with several inputs and outputs, one pair of input and output at a time."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from torch import nn

import convcalc
from tests.programs.blocks import STATE
from tests.programs.drawing import Port
from tests.programs.judging import Trial
from tests.programs.oracle import Oracle


def member(returned, name):
    for key in () if torch.is_tensor(returned) else name.split("."):
        returned = returned[int(key) if key.isdigit() else key]
    return returned


def inputs_beside(program, wrt, port):
    """All the ports, once that of `wrt` has another batch or length. The series keep in step."""
    old = program.inputs[wrt].size("T")
    ports = {name: one.resized("N", port.size("N")) for name, one in program.inputs.items()}
    return {
        name: one.resized("T", one.size("T") * port.size("T") // old) if one.positions else one
        for name, one in ports.items()
    }


class OnePair(nn.Module):
    """The program as a function from one input to one output. The other inputs are drawn."""

    def __init__(self, pair):
        super().__init__()
        self.pair, self.model = pair, pair.program.build()

    def forward(self, x):
        pair = self.pair
        ports = inputs_beside(pair.program, pair.wrt, replace(pair.input, shape=tuple(x.shape)))
        inputs = {name: port.sample() for name, port in ports.items()} | {pair.wrt: x}
        return member(self.model(**inputs), pair.name)


class Pair:
    """Stands for a program of one input and one output."""

    def __init__(self, program, wrt, name, output):
        self.program, self.wrt, self.name = program, wrt, name
        self.input, self.output = program.inputs[wrt], output
        self.has, self.source = program.has, program.source
        self.oracles = cache(lambda port: Oracle(self, port))

    def build(self):
        return OnePair(self).eval()


def analyze(program, kind, stated, ports, wrt=None):
    shapes = {name: f"{','.join(map(str, p.shape))}:{p.dtype}" for name, p in ports.items()}
    source = program.build()
    if kind == "spec":
        layers = [*program.spec, "identity:name=last"]
        outputs = {name: "last" if one == "x" else one for name, one in program.names}
        outputs = {name.replace(".", "_"): layer for name, layer in outputs.items()}
        source, shapes = {"inputs": shapes, "layers": layers, "outputs": outputs}, None
    layout = {name: port.layout for name, port in ports.items()} if stated else None
    return convcalc.analyze(source, shapes, layout=layout, wrt=wrt)


def row_name(name, kind):
    return "outputs." + (name.replace(".", "_") if kind == "spec" else name)


class PairTrial(Trial):
    """Its `report` is the row of one output, with respect to one input."""

    def analyze(self, port):
        pair = self.program
        ports = inputs_beside(pair.program, pair.wrt, port)
        report = analyze(pair.program, self.kind, self.layout, ports, pair.wrt)
        return report[row_name(pair.name, self.kind)]

    def causal(self, report):
        return report.network.causal(report.tensor)  # a row's own verdict covers every series

    def costs(self, report):
        return ()  # a row has only the cost of the layers that it needs

    def body_of_head(self):
        return ()  # the program before the head is no part of a pair


def judge_several(program, seed):
    """As `judge`. One kind of source is drawn, and whether the layouts are stated."""
    rng = random.Random(seed)
    kind, stated = rng.choice(["model", "spec"] if program.spec else ["model"]), rng.random() < 0.7
    with torch.no_grad():
        returned = program.build()(*(port.sample() for port in program.inputs.values()))
    layouts = {"x": program.output.layout, **dict(program.taps)}
    ports = {
        name: Port(layouts[variable], tuple(member(returned, name).shape))
        for name, variable in program.names
    }
    outputs = {name: port for name, port in ports.items() if port.layout != STATE}
    try:
        report = analyze(program, kind, stated, program.inputs)
    except convcalc.Error as error:
        return [f"{kind}: torch accepts it, but: {error}"], None
    faults = list(listed(report, kind, ports, outputs))
    trials = [
        PairTrial(pair, kind, stated, pair.oracles)
        for wrt, port in program.inputs.items()
        if port.positions and not faults
        for pair in (Pair(program, wrt, *output) for output in outputs.items())
    ]
    for trial in trials:
        pair = trial.program
        faults += [f"outputs.{pair.name} for {pair.wrt}: {fault}" for fault in trial.faults()]
    if trials:
        faults += Trial.costs(trials[0], report)
        faults += verdicts(report, trials)
        with suppress(convcalc.Error):
            faults += [f"verify: {fault}" for fault in report.verify().disagreements]
    return [f"{kind}, layouts {'stated' if stated else 'guessed'}: {f}" for f in faults], report


def listed(report, kind, ports, outputs):
    """Every output is a row, in order, and a returned state is listed as a state."""
    rows = [(row.name, row.output) for row in report.outputs]
    if not report.exact and len(rows) == len(ports):
        outputs = ports  # behind a branch, a state is not known for one
    if rows != (real := [(row_name(name, kind), port.shape) for name, port in outputs.items()]):
        yield f"outputs: {rows}, but torch returns {real}"
    for name in ports.keys() - outputs.keys():
        if report.state.get(name) != ports[name].shape:
            yield f"state: {report.state}, but torch returns {ports[name].shape} as {name}"


def verdicts(report, trials):
    """Those on the whole network cover every pair, each of which was held against torch."""
    if report.causal:
        for trial in trials:
            if (ahead := (trial.report and trial.measured_lookahead("T", trial.oracle())) or 0) > 0:
                pair = trial.program
                yield f"causal: true, but outputs.{pair.name} reads {pair.wrt} {ahead} ahead"
    rows = [trial.report for trial in trials]
    if report.causal is False and all(t.report and t.causal(t.report) for t in trials):
        yield "causal: false, but every output is causal for every series"
    if report.exact and not all(row and row.exact for row in rows):
        yield "exact: true, but some output's figures for some series are bounds"
