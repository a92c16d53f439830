"""convcalc's library beside torchinfo, on ResNet-50. Needs torchvision; bench.py runs it."""

import resource
import subprocess
import sys

from timing import call, ratio, row, side_by_side, table
from torchinfo import summary
from torchvision.models import resnet50

import convcalc

TOOLS = {
    "convcalc": lambda model, side: convcalc.analyze(model, (1, 3, side, side)).to_dict(),
    "torchinfo": lambda model, side: summary(model, (1, 3, side, side), verbose=0),
}


def from_spec(side):
    return convcalc.analyze("specs/resnet50.yaml", (1, 3, side, side))


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory_above_model(tool, side):
    """In a process of its own, as a peak cannot be reset."""
    return float(subprocess.check_output([sys.executable, __file__, tool, str(side)]))


def compare(model):
    table("In process: ResNet-50", "Work", "convcalc", "torchinfo", "Ratio")
    for side in (224, 1024):
        jobs = [
            call(lambda side=side: from_spec(side).rf),
            call(lambda side=side: from_spec(side).to_dict()),
        ]
        peer = call(TOOLS["torchinfo"], model, side)
        report, everything, theirs = side_by_side([*jobs, peer], 15 if side == 224 else 5)
        row(f"Spec to a report, {side}×{side}", report, theirs, ratio(report, theirs))
        row(
            "The same, with warnings and `to_dict()`", everything, theirs, ratio(everything, theirs)
        )
    for side in (224, 2048):
        jobs = [call(tool, model, side) for tool in TOOLS.values()]
        costs = side_by_side(jobs, 15 if side == 224 else 3)
        memory = [f"{MEMORY[tool, side]:.0f} MiB above the model" for tool in TOOLS]
        cells = [f"{cost}, {above}" for cost, above in zip(costs, memory, strict=True)]
        row(f"Module to a report, {side}×{side}", *cells, ratio(*costs))


if len(sys.argv) > 1:
    loaded = resnet50().eval()
    before = peak()
    TOOLS[sys.argv[1]](loaded, int(sys.argv[2]))
    print(peak() - before)
else:
    # Before anything large is made here, because a child starts from its parent's peak.
    MEMORY = {
        (tool, side): memory_above_model(tool, side) for tool in TOOLS for side in (224, 2048)
    }
    compare(resnet50().eval())
