"""A torch model to try `--model` on: convcalc --model specs/keyword_net.py:KeywordNet --size 100"""

import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, dilation=dilation)

    def forward(self, x):
        past = F.pad(x, (2 * self.conv.dilation[0], 0))
        return x + self.conv(past).relu()


class KeywordNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv1d(40, width, 1)
        self.blocks = nn.ModuleList([Block(width, 1), Block(width, 2)])
        self.head = nn.Linear(width * 100, 12)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.flatten(1))
