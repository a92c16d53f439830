"""The programs that convcalc is timed against."""

TORCHINFO_STEM = """
from torch import nn
from torchinfo import summary
stem = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
summary(stem, (1, 3, 224, 224))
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
