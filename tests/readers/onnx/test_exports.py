"""Random torch programs, exported, against real torch and against their module's report."""

import os
from functools import cache

import onnxruntime
import pytest
import torch

import convcalc
from tests.programs.blocks import IDLE
from tests.programs.drawing import draw
from tests.programs.judging import Trial
from tests.programs.oracle import Oracle
from tests.readers.onnx.building import export, need_exporter

CASES = int(os.environ.get("CONVCALC_CASES", 100))
FIGURES = ("rf", "jump", "lookahead")


class Exported(Trial):
    def __init__(self, program, file):
        self.file = file
        super().__init__(program, "onnx", True, cache(lambda port: Oracle(program, port)))

    def analyze(self, port):
        return convcalc.analyze(self.file(port), layout=self.layout)

    def costs(self, report):
        """An exporter folds norms and constant work, so there may be less of both."""
        if report.macs > self.oracle().macs and not self.program.has(IDLE):
            yield f"macs: {report.macs}, but torch counts {self.oracle().macs}"


@torch.no_grad()
def behaves_alike(model, port, path):
    """An exporter freezes a random branch, and gets some writes through views wrong."""
    session = onnxruntime.InferenceSession(path)
    for x in (port.sample() for _ in range(12)):
        (theirs,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        ours = model(x.clone())
        if ours.shape != theirs.shape or not torch.allclose(ours, torch.tensor(theirs), atol=1e-4):
            return False
    return True


def faults_of(program, folder, dynamo):
    """None if torch cannot export it faithfully."""
    if any(block.name == "any over no axis" for block in program.blocks):
        return None  # both exporters write a reduction over every axis, which few inputs show
    model = program.build()
    with torch.no_grad():
        for weight in model.parameters():  # the zeros of a fresh model would be folded away
            weight += 0.1 * torch.rand_like(weight)

    @cache
    def file(port):
        path = folder / f"{len(os.listdir(folder))}.onnx"
        return export(
            model, port.sample(), path, dynamo, **{"external_data": False} if dynamo else {}
        )

    try:
        if not behaves_alike(model, program.input, file(program.input)):
            return None
        module = convcalc.analyze(model, program.input.shape, layout=program.input.layout)
    except Exception:
        return None
    trial = Exported(program, file)
    report = trial.report
    if report is None or report.network.graph.assumptions:  # a size depends on values
        return [str(trial.error)] if isinstance(trial.error, convcalc.ShapeError) else None
    faults = trial.faults()
    if report.exact and module.exact and not (report.listed or module.listed):
        pairs = {key: (getattr(report, key), getattr(module, key)) for key in FIGURES}
        faults += [f"{key}: {a}, but the module has {b}" for key, (a, b) in pairs.items() if a != b]
    return faults


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "every"), [(False, 1), (True, 10)], ids=["script", "dynamo"])
def test_no_figure_of_an_export_is_wrong(dynamo, every, tmp_path):
    need_exporter(dynamo)
    torch.set_num_threads(1)
    programs = {seed: draw(seed) for seed in range(0, 3 * CASES, 3 * every)}
    found = {seed: faults_of(one, tmp_path, dynamo) for seed, one in programs.items() if one.output}
    failures = [
        f"seed {seed}: {faults}\n{programs[seed]}" for seed, faults in found.items() if faults
    ]
    assert not failures, "\n".join(failures)
    assert sum(faults is not None for faults in found.values()) > 0.6 * len(found)
