"""Two small audio models to try: convcalc stream --model specs/audio.py:Codec --rate 16000"""

import torch.nn.functional as F
from torch import nn


class CausalConv(nn.Conv1d):
    def __init__(self, in_channels, out_channels, kernel_size, stride=1, pad="constant"):
        super().__init__(in_channels, out_channels, kernel_size, stride)
        self.pad = pad

    def forward(self, x):
        past = self.kernel_size[0] - self.stride[0]
        return super().forward(F.pad(x, (past, 0), mode=self.pad))


class Denoiser(nn.Sequential):
    """Causal, but with `pad="reflect"` its first outputs read the future."""

    def __init__(self, pad="constant"):
        super().__init__()
        self.stem = CausalConv(1, 16, 7, pad=pad)
        self.act = nn.ELU()
        self.head = CausalConv(16, 1, 7, pad=pad)


class Codec(nn.Sequential):
    """Turns every 32 samples into one frame, and back."""

    def __init__(self):
        super().__init__()
        self.stem = CausalConv(1, 16, 7)
        self.down1 = CausalConv(16, 32, 8, stride=4)
        self.act1 = nn.ELU()
        self.down2 = CausalConv(32, 64, 16, stride=8)
        self.up = nn.ConvTranspose1d(64, 16, 32, stride=32)
        self.act2 = nn.ELU()
        self.head = CausalConv(16, 1, 7)
