"""Models whose reads a mask, a window or a loop decides."""

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Layer(nn.Module):
    def __init__(self, kind, way):
        super().__init__()
        self.kind, self.way, self.norm, self.qkv = kind, way, Norm(), nn.Linear(16, 48)

    def forward(self, x):
        i = torch.arange(x.shape[1])
        back, chunks = i[:, None] - i, i[:, None] // 8 - i // 8
        keep = {
            "causal": back >= 0,
            "early": back >= -1,
            "flipped": back <= 0,
            "band": (back >= 0) & (back < 8),
            "chunks": (chunks == 0) | (chunks == 1),
        }[self.kind]
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if self.way == "sdpa":
            return x + F.scaled_dot_product_attention(q, k, v, keep)  # sdpa
        scores = q @ k.mT / 4
        if self.way == "late":
            return x + (scores.softmax(-1) * keep) @ v  # late
        return x + scores.masked_fill(~keep, float("-inf")).softmax(-1) @ v  # fill


def attention(kind="band", way="fill"):
    return nn.Sequential(*(Layer(kind, way) for _ in range(3)))


class ConvFirst(nn.Module):
    """The mask is right, and the convolution leaks."""

    def __init__(self):
        super().__init__()
        self.conv, self.layer = nn.Conv1d(16, 16, 3, padding=1), Layer("causal", "fill")

    def forward(self, x):
        return self.layer(self.conv(x.mT).mT)


class MaskedConv(nn.Conv2d):
    def __init__(self, centre):
        super().__init__(1, 1, 3, padding=1)
        self.register_buffer("keep", torch.tensor([[1.0, 1, 1], [1, centre, 0], [0, 0, 0]]))

    def forward(self, x):
        return F.conv2d(x, self.weight * self.keep, padding=1)


def pixelcnn():
    return nn.Sequential(MaskedConv(0), MaskedConv(1), MaskedConv(1))


class Windows(nn.Module):
    def forward(self, x):
        n, c, h, w = x.shape
        tokens = x.view(n, c, h // 8, 8, w // 8, 8).permute(0, 2, 4, 3, 5, 1).reshape(-1, 1, 64, c)
        tokens = F.scaled_dot_product_attention(tokens, tokens, tokens)
        return tokens.view(n, h // 8, w // 8, 8, 8, c).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        state, steps = x.new_zeros(len(x), 16), []
        for step in x.unbind(1):
            state = torch.tanh(self.fc(state) + step)
            steps.append(state)
        return torch.stack(steps, 1)
