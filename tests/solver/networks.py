"""Random networks, each as a spec and as real torch layers written without convcalc."""

import os
import random
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

torch.set_num_threads(1)


def seeds(usual):
    return range(int(os.environ.get("CONVCALC_CASES", usual)))


class Layer(NamedTuple):
    spec: Any
    run: Any
    sources: tuple = (-1,)  # as indices into the tensors so far, where 0 is the input
    keeps_all: Any = None  # (size in, size out) -> whether rounding lost nothing


def _reaches_the_end(stride, span, left):
    return lambda size, out: (out - 1) * stride - left(size) + max(span, stride) >= size


def conv(rng, rank, modes=("zeros", "zeros", "zeros", "reflect", "replicate", "circular")):
    k, s, d = rng.randint(1, 4), rng.choice((1, 1, 2, 2, 3)), rng.choice((1, 1, 2))
    span, mode = d * (k - 1) + 1, rng.choice(modes)
    padding = rng.choice((0, 0, 1, 2, 3, "tf_same", "causal" if rank == 1 else 1))
    module = getattr(nn, f"Conv{rank}d")(1, 1, k, s, 0, d).double()

    def pads(size):
        if padding == "tf_same":
            total = max((-(-size // s) - 1) * s + span - size, 0)
            return total // 2, total - total // 2
        return (span - 1, 0) if padding == "causal" else (padding, padding)

    def run(x):
        amounts = [amount for size in reversed(x.shape[2:]) for amount in pads(size)]
        return module(F.pad(x, amounts, mode="constant" if mode == "zeros" else mode))

    spec = f"Conv{rank}d(1, 1, {k}, {s}, {padding!r}, {d}, padding_mode={mode!r})"
    return Layer(spec, run, keeps_all=_reaches_the_end(s, span, lambda size: pads(size)[0]))


def pool(rng, rank):
    k, s, ceil = rng.randint(1, 4), rng.randint(1, 3), rng.random() < 0.5
    p, name = rng.randint(0, k // 2), f"{rng.choice(('Max', 'Avg'))}Pool{rank}d"
    module = getattr(nn, name)(k, s, p, ceil_mode=ceil)
    spec = f"{name}({k}, {s}, {p}, ceil_mode={ceil})"
    return Layer(spec, module, keeps_all=_reaches_the_end(s, k, lambda size: p))


def transposed(rng, rank):
    k, s, p, d = rng.randint(1, 4), rng.randint(1, 3), rng.randint(0, 2), rng.choice((1, 1, 2))
    extra = rng.randrange(s)
    module = getattr(nn, f"ConvTranspose{rank}d")(1, 1, k, s, p, extra, dilation=d).double()
    return Layer(f"ConvTranspose{rank}d(1, 1, {k}, {s}, {p}, {extra}, dilation={d})", module)


def resize(rng, rank, scales=(2, 2, 3, 0.5, 1.5, 1.15, 0.7)):
    scale = rng.choice(scales)
    mode = rng.choice(("nearest", "linear" if rank == 1 else "bilinear"))
    module = nn.Upsample(scale_factor=scale, mode=mode)
    spec = f"Upsample(scale_factor={scale}, mode={mode!r})"
    return Layer(spec, module, keeps_all=lambda size, out: out * 100 == size * round(scale * 100))


def crop(rng, rank):
    left, right = rng.randint(0, 3), rng.randint(0, 3)
    return Layer(f"crop({left}, {right})", lambda x: x[..., left : -right or None])


def sliced(rng, rank):
    start, stop = rng.choice((None, 2, -9)), rng.choice((None, 12, -1))
    return Layer(f"slice(-1, {start}, {stop})", lambda x: x[..., start:stop])


def adaptive(rng, rank):
    size = rng.randint(1, 6)
    return Layer(f"AdaptiveAvgPool{rank}d({size})", getattr(nn, f"AdaptiveAvgPool{rank}d")(size))


def norm(rng, rank):
    return Layer(f"InstanceNorm{rank}d(1)", getattr(nn, f"InstanceNorm{rank}d")(1))


def _crop_like(x, like):
    for axis in range(2, x.dim()):
        if x.shape[axis] < like.shape[axis]:
            raise ValueError("too short")
        x = x.narrow(axis, (x.shape[axis] - like.shape[axis]) // 2, like.shape[axis])
    return x


def _pad_like(x, like):
    gaps = [like.shape[axis] - x.shape[axis] for axis in reversed(range(2, x.dim()))]
    if min(gaps) < 0:
        raise ValueError("too long")
    return F.pad(x, [side for gap in gaps for side in (gap // 2, gap - gap // 2)])


_MATCHES = {
    "crop_like": _crop_like,
    "pad_like": _pad_like,
    "resize_like": lambda x, like: F.interpolate(x, size=like.shape[2:]),
}


def skip(rng, rank, layers, plain):
    """A level of a U-Net, which fits only some sizes unless its two sides are matched."""
    start, stride = len(layers), rng.choice((2, 2, 3))
    kind, ceil = f"AvgPool{rank}d", rng.random() < 0.3
    down = getattr(nn, kind)(stride, ceil_mode=ceil)
    spec = f"{kind}({stride}, ceil_mode={ceil})"
    layers.append(Layer(spec, down, keeps_all=_reaches_the_end(stride, stride, lambda size: 0)))
    if rng.random() < 0.3 and start < 4:
        skip(rng, rank, layers, plain)
    elif rng.random() < 0.4:
        layers.append(rng.choice(plain)(rng, rank))
    layers.append(resize(rng, rank, (stride,)))
    other = start
    if name := rng.choice((None, None, None, *_MATCHES)):
        pair = (start, len(layers)) if name == "crop_like" else (len(layers), start)
        layers.append(Layer(name, _MATCHES[name], pair))
        other = pair[1]
    if rng.random() < 0.5:
        layers.append(Layer("add", torch.add, (other, -1)))
    else:
        layers.append(Layer("cat", lambda *xs: torch.cat(xs, 1), (other, -1)))
        layers.append(Layer("sum(1, keepdim=True)", lambda x: x.sum(1, keepdim=True)))


def head(rng, layers):
    count = rng.choice((1, 2, 4, 6, 9, 12))
    if rng.random() < 0.3:
        layers.append(Layer(f"reshape(-1, {count})", lambda x: x.reshape(-1, count)))
    else:
        layers.append(Layer("Flatten()", nn.Flatten()))
    layers.append(Layer(f"Linear({count}, 2)", nn.Linear(count, 2).double()))


class Network:
    def __init__(self, seed, rank, plain, heads=0.0):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.rank, self.layers = rank, []
        for _ in range(rng.randint(1, 4)):
            if rng.random() < 0.25:
                skip(rng, rank, self.layers, plain)
            else:
                self.layers.append(rng.choice(plain)(rng, rank))
        self.has_head = rng.random() < heads
        if self.has_head:
            head(rng, self.layers)

    def spec(self):
        def name(index):
            return -1 if index < 0 else f"n{index}" if index else "input"

        entries = [
            {"type": layer.spec, "name": name(index), "from": list(map(name, layer.sources))}
            for index, layer in enumerate(self.layers, 1)
        ]
        layout = "NCL" if self.rank == 1 else "NCHW"
        return {"input": [1, 1, *[32] * self.rank], "layout": layout, "layers": entries}

    def tensors(self, x):
        """The input and every layer's output, or None if torch rejects it or an axis is empty."""
        tensors = [x]
        with torch.no_grad():
            for layer in self.layers:
                try:
                    tensors.append(layer.run(*(tensors[index] for index in layer.sources)))
                except (RuntimeError, ValueError):
                    return None
                if not tensors[-1].numel():
                    return None
        return tensors

    def shapes(self, size):
        tensors = self.tensors(torch.ones(1, 1, *size, dtype=torch.float64))
        return tensors and [tuple(tensor.shape) for tensor in tensors]

    def loses_nothing(self, shapes):
        return all(
            layer.keeps_all(size, out)
            for layer, before, after in zip(self.layers, shapes, shapes[1:], strict=False)
            if layer.keeps_all
            for size, out in zip(before[2:], after[2:], strict=True)
        )


EVERY_KIND = (conv, conv, conv, pool, pool, transposed, resize, crop, sliced, adaptive, norm)
