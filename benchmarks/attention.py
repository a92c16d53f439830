"""Models whose reads are listed: beside TorchLens, and past the limits of listing.

Times are CPU time on one thread. Needs the zoo's packages; bench.py runs it.
"""

import resource
import subprocess
import sys
import time
import warnings

import torch
import torchlens
import transformers
from timing import Cost, call, ratio, row, side_by_side, table
from torchvision.models import swin_t

import convcalc


def swin(side):
    return swin_t().eval(), torch.randn(1, 3, side, side), "NCHW"


def gpt(tokens):
    """GPT-2's 12 layers of width 768, with the mask written out."""
    config = transformers.GPT2Config(
        n_positions=tokens, use_cache=False, attn_implementation="eager"
    )
    return transformers.GPT2Model(config).eval(), torch.randint(1, 99, (1, tokens)), "NT"


def ours(model, x, layout):
    report = convcalc.analyze(model, x, layout=layout)
    report.to_dict()
    return "exact" if report.exact else "bound"


def theirs(model, x, layout):
    with torch.no_grad():
        trace = torchlens.trace(model, x)
    return trace[trace.output_layers[0]].receptive_field.status.value


COMPARED = {"Swin-T, 224×224": (swin, 224), "GPT-2, 1,024 tokens": (gpt, 1024)}
LARGE = {
    "Swin-T, 512×512": (swin, 512),
    "Swin-T, 1024×1024": (swin, 1024),
    "Swin-T, 2048×2048": (swin, 2048),
    "GPT-2, 2,048 tokens": (gpt, 2048),
    "GPT-2, 4,096 tokens": (gpt, 4096),
    "GPT-2, 8,192 tokens": (gpt, 8192),
}


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def large(work):
    build, size = LARGE[work]
    case, start, before = build(size), time.process_time(), peak()
    answer = ours(*case)
    cost = Cost(time.process_time() - start)
    row(work, answer, cost, f"{peak():,.0f} MiB", f"{before:,.0f} MiB")


def compare():
    table("In process, beside TorchLens", "Work", "convcalc", "TorchLens", "Ratio")
    for work, (build, size) in COMPARED.items():
        case = build(size)
        answers = [tool(*case) for tool in (ours, theirs)]  # which warms both up
        jobs = [call(tool, *case, clock=time.process_time) for tool in (ours, theirs)]
        costs = side_by_side(jobs, 3, warm_up=False)
        row(work, *map("{}, {}".format, costs, answers), ratio(*costs))


warnings.simplefilter("ignore")
torch.set_num_threads(1)
if len(sys.argv) > 1:
    large(sys.argv[1])
else:
    # Each in a process of its own, and first, because a child starts from its parent's peak.
    table("Large inputs", "Work", "Answer", "Time", "Peak memory", "Before the analysis")
    for work in LARGE:
        subprocess.run([sys.executable, __file__, work], check=True)
    compare()
