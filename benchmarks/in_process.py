"""The rows that call each tool as a library. bench.py runs this with the zoo's packages."""

import gc
import resource
import sys
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import models
import networks
import torch
import torchinfo
from timing import Cost, beside, call, row, side_by_side, table
from tools import TOOLS, ask_torchlens
from zoo_probe import local_span

import convcalc

SIZED = {
    "ResNet-50": (models.resnet, "{0}×{0}"),
    "Swin-T": (models.swin, "{0}×{0}"),
    "GPT-2": (models.gpt, "{0:,} tokens"),
}


def field(*network):
    return convcalc.analyze(*network).rf


def everything(*network):
    return convcalc.analyze(*network).to_dict()


def in_a_row(path, runs):
    """The mean of several runs, so that each size pays for collecting its own garbage."""
    gc.collect()
    start = time.perf_counter()
    for _ in range(runs):
        everything(path)
    return Cost((time.perf_counter() - start) / runs)


def headline():
    model, x = models.resnet(224)
    spec = "specs/resnet50.yaml", tuple(x.shape)
    jobs = {
        ("ResNet-50 spec to its field, in process", "20x faster"): call(field, *spec),
        ("The same, with `to_dict()`", "12x faster"): call(everything, *spec),
        ("ResNet-50 module to its field, in process", "3x faster"): call(field, model, x),
    }
    summary = call(lambda: torchinfo.summary(model, input_data=x, verbose=0))
    *costs, theirs = side_by_side([*jobs.values(), summary], 15)
    # Before TorchLens runs, as its wrappers and its objects stay in the process.
    with tempfile.TemporaryDirectory() as folder:
        paths = {count: Path(folder, f"{count}.yaml") for count in (10_000, 1_000)}
        for count, path in paths.items():
            path.write_text(networks.chain(count), encoding="utf-8")
        jobs_by_size = [partial(in_a_row, path, 40_000 // count) for count, path in paths.items()]
        many, few = side_by_side(jobs_by_size, 3, warm_up=False)
    ours, lens = side_by_side([call(field, model, x), call(ask_torchlens, model, x)], 5)

    for (work, target), cost in zip(jobs, costs, strict=True):
        beside(work, cost, "torchinfo", theirs, target)
    beside("The same", ours, "TorchLens", lens, "50x faster")
    beside("10,000 layers with torch imported", many, "1,000 layers", few, "12x the time")


def verdict(answer, right):
    if answer.kind == "none":
        return "none"
    if answer.kind == "bound" and (answer.field is None or answer.field >= right):
        return f"bound: {answer.field or 'global'}"
    return f"{'right' if answer.field == right else 'wrong'}: {answer.field or 'global'}"


def complaint(ask):
    """What the tool says of a network that does not fit, with the error that caused it."""
    try:
        ask(*models.misfit())
    except Exception as error:
        errors = filter(None, (error, error.__cause__))
        lines = (line for one in errors for line in traceback.format_exception_only(one))
        return " ".join("".join(lines).split())
    return "nothing"


def answers():
    def measured(model, x, phases):
        return model, x, local_span(model, x.shape, 3, room=640, phases=phases, time_first=False)

    cases = {
        "ResNet-50 before its last pool": measured(*models.resnet_features(), phases=1),
        "A U-Net with bilinear upsampling": measured(*models.unet(), phases=8),
        # A shifted window overlaps two plain ones, each of 7 patches of 4 pixels.
        "Swin-T's first stage": (*models.swin_stage(), 2 * 7 * 4),
    }
    headers = (f"{name} ({right})" for name, (*_, right) in cases.items())
    table("What each tool answers", "Tool", *headers, "A Linear that does not fit")
    for name, ask in TOOLS.items():
        verdicts = [verdict(ask(model, x), right) for model, x, right in cases.values()]
        row(name, *verdicts, complaint(ask))


def sized(model, size):
    build, unit = SIZED[model]
    return f"{model}, {unit.format(size)}", build(size)


def once(tool, case):
    """The kind of the tool's answer, and the processor time that it took on one thread."""
    torch.set_num_threads(1)
    start = time.process_time()
    answer = TOOLS[tool](*case)
    return answer.kind, Cost(time.process_time() - start)


def attention():
    """One run each, as the ratios are large and TorchLens takes long on GPT-2."""
    for tool in ("convcalc", "TorchLens"):
        once(tool, models.swin_stage())  # to pay for what each does only on its first call
    for model, size in (("Swin-T", 224), ("GPT-2", 1024)):
        work, case = sized(model, size)
        (our_kind, ours), (their_kind, theirs) = once("convcalc", case), once("TorchLens", case)
        beside(work, ours, "TorchLens", theirs, our_kind, their_kind)


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def large(tool, model, size):
    """One row for each process, as a peak cannot be reset."""
    work, case = sized(model, int(size))
    before = peak()
    kind, cost = once(tool, case)
    row(work, tool, kind, Cost(cost.seconds, peak()), f"{before:,.0f} MiB")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (headline, answers, attention, large)}
    parts[sys.argv[1]](*sys.argv[2:])
