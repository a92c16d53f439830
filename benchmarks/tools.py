"""Each tool, asked for the field of a model's output along its last axis.

`python tools.py NAME` asks one about ResNet-50. A tool is imported only when it is asked, so that
such a process pays for no other.
"""

import sys
from typing import NamedTuple

import models
import torch


class Answer(NamedTuple):
    kind: str  # exact, bound or none
    field: int | None = None  # None if global, or if there is no answer


def ask_convcalc(model, x):
    import convcalc

    report = convcalc.analyze(model, x)
    return Answer("exact" if report.exact else "bound", report.rf[-1])


def ask_torchinfo(model, x):
    import torchinfo

    str(torchinfo.summary(model, input_data=x, verbose=0))
    return Answer("none")  # it has no such column


def ask_torchscan(model, x):
    """It has a column for the field, which it fills for single layers."""
    import torchscan

    whole = torchscan.crawl_module(model, args=(x,))["layers"][0]
    field = whole["metrics"].get("receptive_field")
    return Answer("exact", field["value"]) if field else Answer("none")


def ask_torchlens(model, x):
    import torchlens

    with torch.no_grad():
        trace = torchlens.trace(model, x)
    field = trace[trace.output_layers[0]].receptive_field
    if field.axes is None:
        return Answer("none")
    return Answer("bound" if field.status.value == "upper_bound" else "exact", field.axes[-1].size)


# TorchLens comes last, because it leaves its wrappers on torch's functions.
TOOLS = {
    "convcalc": ask_convcalc,
    "torchinfo": ask_torchinfo,
    "torchscan": ask_torchscan,
    "TorchLens": ask_torchlens,
}

if __name__ == "__main__":
    TOOLS[sys.argv[1]](*models.resnet(224))
