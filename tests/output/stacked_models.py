"""Models that repeat a block, return caches or join branches."""

import torch
from torch import nn
from torch.nn import functional


class SmallDecoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU())

    def forward(self, x, cache):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        cache += [k, v]
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.mlp(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, layers=40, width=8):
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.layers = nn.ModuleList(SmallDecoderLayer(width) for _ in range(layers))

    def forward(self, ids):
        x, cache = self.embed(ids), []
        for layer in self.layers:
            x = layer(x, cache)
        return {"hidden": x, "cache": cache, "seen": [torch.tensor(6) for _ in self.layers]}


class Stack(nn.Module):
    def __init__(self, order=(0, 1, 0), kernel=3):
        super().__init__()
        self.order = order
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv1d(2, 2, kernel, padding="same"), *(nn.ReLU() for _ in range(15)))
            for _ in set(order)
        )

    def forward(self, x):
        for index in self.order:
            x = self.blocks[index](x)
        return x


class Heads(nn.Module):
    def forward(self, x):
        return torch.cat([functional.max_pool2d(x, size).flatten(2) for size in (2, 4)], 2)


class MaskedThenNormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 2, 3, 2), nn.GroupNorm(1, 2)

    def forward(self, x):
        x = self.conv(x).transpose(1, 2)
        band = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-1)
        x = functional.scaled_dot_product_attention(x, x, x, band)
        return self.norm(x.transpose(1, 2)).relu()
