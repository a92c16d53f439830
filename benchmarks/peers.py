"""The programs that convcalc is timed against, and the networks that it is timed on."""

STEM = ["-i", "1x3x224x224", "-l", "conv:64,k7,s2,p3 relu maxpool:3,s2,p1"]

TORCHINFO_STEM = """
from torch import nn
from torchinfo import summary
stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
summary(stem, (1, 3, 224, 224))
"""

TORCHINFO_RESNET = """
from torchinfo import summary
from torchvision.models import resnet50
summary(resnet50(), (1, 3, 224, 224))
"""

EXPORT_RESNET = """
import torch
from torchvision.models import resnet50
torch.onnx.export(resnet50().eval(), (torch.randn(1, 3, 224, 224),), {path!r}, dynamo={dynamo})
"""

BARE_TYPER = """
import typer
from rich.console import Console
from rich.table import Table

def main(name: str = "x"):
    table = Table("Layer", "Output", "RF")
    for _ in range(3):
        table.add_row(name, "1x64x56x56", "11")
    Console().print(table)

typer.run(main)
"""

SHAPEFLOW_STEM = """
from typing import Annotated
import torch
from torch import nn
from torchshapeflow import Shape

class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 64, 7, stride=2, padding=3)

    def forward(self, x: Annotated[torch.Tensor, Shape("B", 3, 224, 224)]):
        return self.conv(x)
"""

VOCODER = """
input: [1, 80, 800]
rate: 86
blocks:
  unit:
    args: [k, d]
    layers:
      - residual: ["lrelu conv:k=k,d=d,same,reflect lrelu conv:k=k,same,reflect"]
  stack:
    args: [k]
    layers: [{type: "unit(k, d)", for: {d: [1, 3, 5]}}]
layers:
  - conv:512,k7,p3
  - for: {width: [256, 128, 64, 32], up: [8, 8, 2, 2]}
    layers:
      - lrelu convtranspose:width,k=2*up,s=up,p=up//2
      - {branches: [stack(3), stack(7), stack(11)], merge: add}
  - conv:1,k7,p3 tanh
"""


def chain(count):
    """Written out line by line, with settings that vary."""
    lines = [f"Conv1d(8, 8, {2 * (i % 5) + 1}, padding={i % 5})" for i in range(count // 2)]
    return "input: [N, 8, 10000000]\nlayers:\n" + "".join(f"- {line}\n- ReLU()\n" for line in lines)


def dense_skips(count):
    """Every second layer merges three earlier ones."""
    pairs = (
        f"- {{type: 'conv:k3,p1', name: c{i}}}\n"
        f"- {{type: add, from: [-1, c{max(i - 1, 0)}, c{i // 2}]}}\n"
        for i in range(count // 2)
    )
    return "input: [N, 8, 10000000]\nlayers:\n" + "".join(pairs)
