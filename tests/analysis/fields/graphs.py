"""Random networks, each layer written once for convcalc and run once in torch."""

import random
from dataclasses import replace
from fractions import Fraction
from math import ceil, prod

import torch
from torch import nn
from torch.nn import functional as F

from tests.analysis.fields.oracle import module, poisoned, probed_input, shaken, summing

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
MOST_ELEMENTS = 250_000


class Unfit(Exception):
    """The drawn layer does not suit the tensor, so another is drawn."""


def need(condition):
    if not condition:
        raise Unfit


class Network:
    """`spec` is for convcalc; `tensors` hold what torch does, after each drawn step."""

    def __init__(self, seed, plain=False):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        rank = self.pick(1, 1, 1, 2, 2, 3)
        longest = {1: 72, 2: 20, 3: 8}[rank]
        sizes = [self.random.randint(longest // 4, longest) for _ in range(rank)]
        if self.chance(0.5):
            sizes = [ceil(size / 4) * 4 for size in sizes]
        channels, self.train = self.pick(1, 2, 4), self.chance(0.2)
        self.layers, self.tensors = [], [probed_input(channels, sizes)]
        with torch.no_grad():
            for _ in range(self.random.randint(1, 8 - rank)):
                self.tensors.append(self.grown(self.tensors[-1], PLAIN_STEPS if plain else STEPS))
        self.spec = {
            "input": [1, channels, *sizes],
            "layout": "NC" + "DHW"[-rank:],
            "train": self.train,
            "layers": self.layers,
        }

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def each(self, x, *choices):
        return tuple(self.pick(*choices) for _ in x.shape)

    def grown(self, x, steps):
        while True:
            count = len(self.layers)
            try:
                y = self.random.choice(steps)(self, x)
                need(0 < y.lit.numel() <= max(MOST_ELEMENTS, x.lit.numel()))
                return y
            except (Unfit, RuntimeError, ValueError, AssertionError):
                del self.layers[count:]

    def write(self, sources, *texts):
        """Appends layers to the spec, and returns the last one's name."""
        for text in texts:
            name = f"n{len(self.layers)}"
            self.layers.append({"type": text, "name": name, "from": sources})
            sources = [name]
        return sources[0]

    def then(self, x, lit, *texts, **changes):
        return replace(x, name=self.write([x.name], *texts), lit=lit, **changes)

    def summed(self, x, text):
        return self.then(x, summing(module(text), x.lit), text)

    def stepped(self, x, ratios):
        for position, ratio in zip(x.order, ratios, strict=True):
            x = x.changed([position], lambda axis, ratio=ratio: axis.stepped(ratio))
        return x

    def conv(self, x, same=False):
        k, d, p = self.each(x, 1, 2, 3, 3, 4), self.each(x, 1, 1, 1, 2, 3), self.each(x, 0, 0, 1, 2)
        same = same or self.chance(0.2)
        s = self.each(x, 1) if same else self.each(x, 1, 1, 1, 2, 2, 3)
        groups = self.pick(*(g for g in (1, 1, 2, x.channels) if x.channels % g == 0))
        mode = self.pick("zeros", "zeros", "zeros", "reflect", "replicate", "circular")
        out = groups * self.pick(1, 2) if groups > 1 else self.pick(1, 2, 4)
        y = self.summed(
            x,
            f"Conv{len(k)}d({x.channels}, {out}, {k}, {s}, {'same' if same else p!r}, {d},"
            f" {groups}, padding_mode={mode!r})",
        )
        pads = [ceil(b * (a - 1) / 2) for a, b in zip(k, d, strict=True)] if same else p
        y = y.padded([(ceil(pad / stride),) * 2 for pad, stride in zip(pads, s, strict=True)])
        y = y.changed(x.order if mode != "zeros" else (), lambda axis: replace(axis, copies=True))
        return self.stepped(y, s)

    def transposed(self, x):
        k, s, d = self.each(x, 1, 2, 3, 4), self.each(x, 1, 2, 2, 3), self.each(x, 1, 1, 2, 3)
        p, extra = self.each(x, 0, 0, 1, 2), self.each(x, 0, 0, 1)
        out = self.pick(1, 2)
        y = self.summed(
            x, f"ConvTranspose{len(k)}d({x.channels}, {out}, {k}, {s}, {p}, {extra}, dilation={d})"
        )
        margins = [b * (a - 1) - c for a, b, c in zip(k, d, p, strict=True)]
        y = y.padded([(m, m + e) for m, e in zip(margins, extra, strict=True)])
        return self.stepped(y, [Fraction(1, stride) for stride in s])

    def pool(self, x):
        k, s, p = self.each(x, 1, 2, 2, 3), self.each(x, 1, 2, 2, 3), self.each(x, 0, 0, 1)
        kind, up = self.pick("Max", "Avg"), self.chance(0.3)
        dilation = f", dilation={self.each(x, 1, 1, 2)}" if kind == "Max" else ""
        y = self.summed(x, f"{kind}Pool{len(k)}d({k}, {s}, {p}{dilation}, ceil_mode={up})")
        return self.stepped(y.padded([(pad, pad + up) for pad in p]), s)

    def pad(self, x):
        mode = self.pick("constant", "constant", "reflect", "replicate", "circular")
        pairs = [(self.pick(-2, -1, 0, 1, 2, 4), self.pick(-1, 0, 0, 1, 3)) for _ in x.shape]
        need(all(size > 6 for size in x.shape) or min(map(min, pairs)) >= 0)
        amounts = tuple(amount for pair in reversed(pairs) for amount in pair)
        lit = F.pad(x.lit.double(), amounts, mode) > 0
        y = self.then(x, lit, f"pad({amounts}, mode={mode!r})").padded(pairs)
        return y.changed(x.order if mode != "constant" else (), lambda a: replace(a, copies=True))

    def resize(self, x, like=None):
        rank = len(x.shape)
        mode = self.pick("nearest", "nearest-exact", "area", *[LINEAR[rank]] * 2)
        mode = "bicubic" if rank == 2 and self.chance(0.2) else mode
        smooth = mode in ("bicubic", LINEAR[rank])
        align = self.chance(0.4) if smooth else None
        options = f"mode={mode!r}, align_corners={align}"
        scales = self.each(x, 2.0, 2.0, 2.0, 3.0, 0.5, 1.0, 1.5, 0.75, 1.7)
        sizes = like.shape if like else tuple(self.random.randint(2, 2 * n) for n in x.shape)
        by_scale = not like and self.chance(0.7)
        text = f"Upsample({f'scale_factor={scales}' if by_scale else f'size={sizes}'}, {options})"
        y = self.summed(x, text)
        if like:
            self.layers[-1] |= {"type": f"resize_like({options})", "from": [x.name, like.name]}
        need(min(*y.shape, *x.shape) > 1)
        ratios = [
            1 / Fraction(str(scale))
            if by_scale and not (align or mode == "area" or (mode == LINEAR[rank] and old == new))
            else Fraction(old, new)
            for old, new, scale in zip(x.shape, y.shape, scales, strict=True)
        ]
        if mode.startswith("nearest"):
            self._need_exact_indices(module(text), x.shape, ratios, mode == "nearest-exact")
        reach = (mode == "bicubic") + (smooth and not align)
        y = y.padded([(ceil(reach / ratio),) * 2 for ratio in ratios])
        resized = [p for p, a, b in zip(x.order, x.shape, y.shape, strict=True) if a != b]
        y = y.changed(resized if align else (), lambda axis: replace(axis, listed=True))
        return self.stepped(y, ratios)

    def _need_exact_indices(self, layer, shape, ratios, centred):
        """torch rounds nearest indices in floats, which is no part of the contract."""
        for dim, (size, ratio) in enumerate(zip(shape, ratios, strict=True)):
            ramp = torch.arange(size).double().view(-1, *[1] * (len(shape) - dim - 1))
            picked = layer(ramp.expand(1, 1, *shape).contiguous()).movedim(dim + 2, 0).flatten(1)
            exact = [int((i + Fraction(centred, 2)) * ratio) for i in range(len(picked))]
            need(picked[:, 0].tolist() == exact)

    def adaptive(self, x):
        sizes = tuple(self.random.randint(2, size + 2) for size in x.shape)
        y = self.summed(x, f"Adaptive{self.pick('Avg', 'Max')}Pool{len(sizes)}d({sizes})")
        return self.stepped(y, [Fraction(a, b) for a, b in zip(x.shape, sizes, strict=True)])

    def slice(self, x):
        dim = self.random.randrange(len(x.shape))
        start, stop, step = self.pick(0, 1, 3), self.pick(None, -1, -2), self.pick(1, 1, 2, 3)
        lit = x.lit[(slice(None),) * (dim + 2) + (slice(start, stop, step),)]
        y = self.then(x, lit, f"slice({dim + 2}, {start}, {stop}, {step})")
        return y.changed([x.order[dim]], lambda axis: axis.stepped(step))

    def transpose(self, x):
        need(len(x.shape) > 1)
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        dims = (0, 1, *(dim + 2 for dim in order))
        new = tuple(x.order[dim] for dim in order)
        return self.then(x, x.lit.permute(dims), f"permute{dims}", order=new)

    def channels(self, x):
        """Layers that tell channels apart."""
        start = self.random.randrange(x.channels)
        stop, step = self.random.randint(start + 1, x.channels), self.pick(1, 1, 2)
        text, run = self.pick(
            *[(f"slice(1, {start}, {stop}, {step})", lambda lit: lit[:, start:stop:step])] * 3,
            ("ChannelShuffle(2)", lambda lit: summing(nn.ChannelShuffle(2), lit)),
            ("GLU(1)", lambda lit: poisoned(nn.GLU(1), lit)),
            ("LocalResponseNorm(2)", lambda lit: poisoned(nn.LocalResponseNorm(2), lit)),
            ("Softmax(1)", lambda lit: poisoned(nn.Softmax(1), lit)),
            ("max(1, keepdim=True)", lambda lit: lit.any(1, keepdim=True)),
            ("ReLU()", lambda lit: poisoned(nn.ReLU(), lit)),
        )
        return self.then(x, run(x.lit), text)

    def shuffle(self, x):
        """Trades channels for positions, or back."""
        factor, shape = self.pick(2, 2, 3), x.shape
        need(len(shape) < 3)
        up = self.chance(0.5)
        if len(shape) == 2:
            y = self.summed(x, f"Pixel{'S' if up else 'Uns'}huffle({factor})")
        elif up:
            lit = x.lit.unflatten(1, (-1, factor)).transpose(2, 3).flatten(2)
            need(lit.shape[1] > 1)
            y = self.then(x, lit, f"Unflatten(1, (-1, {factor}))", "transpose(2, 3)", "Flatten(2)")
        else:
            lit = x.lit.unflatten(2, (-1, factor)).transpose(2, 3).flatten(1, 2)
            texts = f"Unflatten(2, (-1, {factor}))", "transpose(2, 3)", "Flatten(1, 2)"
            y = self.then(x, lit, *texts)
        need(min(*y.shape, *shape) > 1)
        return self.stepped(y, [Fraction(1, factor) if up else factor] * len(shape))

    def patches(self, x):
        need(len(x.shape) == 2)
        k, d, s = self.each(x, 1, 2, 3), self.each(x, 1, 1, 2), self.each(x, 1, 2, 3)
        p = self.each(x, 0, 0, 1)
        settings, text = zip(x.shape, k, d, p, s, strict=True), f"{k}, {d}, {p}, {s}"
        grid = tuple((n + 2 * c - b * (a - 1) - 1) // e + 1 for n, a, b, c, e in settings)
        need(min(grid) > 1)
        y = self.summed(self.summed(x, f"Unfold({text})"), f"Unflatten(2, {grid})")
        y = self.stepped(y.padded([(pad, pad) for pad in p]), s)
        if self.chance(0.4):
            return y
        if self.chance(0.6):
            y = self.summed(y, f"Conv2d({y.channels}, {prod(k)}, 1)")
        y = self.summed(self.summed(y, "Flatten(2)"), f"Fold({x.shape}, {text})")
        y = y.padded([(b * a + e,) * 2 for a, b, e in zip(k, d, s, strict=True)])
        return self.stepped(y, [Fraction(1, stride) for stride in s])

    def mixer(self, x, texts, full, local, positions, unbounded=True):
        """An axis-wide layer: `full` runs the real one, and `local` what it is pointwise."""
        total = sum(x.sizes)
        y = self.then(x, torch.cat([full(x.lit[:total]), local(x.lit[total:])]), *texts)
        return y.changed(
            positions, lambda a: replace(a, mixed=True, unbounded=a.unbounded or unbounded)
        )

    def norm(self, x):
        rank, groups = len(x.shape), self.pick(1, 2, x.channels)
        need(min(x.shape) > 1)
        dim = self.random.randrange(rank)
        text, positions = self.pick(
            (f"BatchNorm{rank}d({x.channels})", x.order if self.train else ()),
            (f"InstanceNorm{rank}d({x.channels})", x.order),
            (f"GroupNorm({groups}, {x.channels})", x.order),
            (f"LayerNorm({x.shape[-1]})", x.order[-1:]),
            (f"Softmax({dim + 2})", [x.order[dim]]),
        )
        layer = module(text).train(self.train)

        def full(lit):
            rows = lit.split(1 if "Batch" in text and self.train else len(lit))
            return torch.cat([poisoned(layer, row) for row in rows])

        def local(lit):
            if "Group" not in text:
                return lit
            by_group = lit.unflatten(1, (groups, -1))
            return by_group.any(2, keepdim=True).expand_as(by_group).flatten(1, 2)

        return self.mixer(x, [text], full, local, positions)

    def sequence(self, x):
        """Recurrence or attention, over the positions flattened to tokens."""
        need(prod(x.shape) <= 100 and min(x.shape) > 1)
        kind = self.pick("RNN", "GRU", "LSTM", "MultiheadAttention", "TransformerEncoderLayer")
        both = self.chance(0.3) or len(x.shape) > 1
        if kind in ("RNN", "GRU", "LSTM"):
            # A single bidirectional layer keeps each direction in channels of its own.
            text = f"{kind}({x.channels}, 2, {1 + both}, batch_first=True, bidirectional={both})"
            layer, width = module(text), 2 + 2 * both

            def run(lit):
                return poisoned(lambda x: layer(x)[0], lit)
        else:
            need(x.channels > 2 or kind == "MultiheadAttention")
            inner = "" if kind == "MultiheadAttention" else ", 2"
            text = f"{kind}({x.channels}, 1{inner}, batch_first=True)"
            layer, width = module(text), x.channels
            text = f"{text[:-1]}, causal={not both})"
            mask = None if both else torch.ones(x.shape * 2, dtype=torch.bool).triu(1)

            def run(lit):
                if inner:
                    return shaken(lambda x: layer(x, mask), lit)
                return shaken(lambda x: layer(x, x, x, attn_mask=mask)[0], lit)

        def full(lit):
            return run(lit.flatten(2).transpose(1, 2)).transpose(1, 2).unflatten(2, x.shape)

        def local(lit):
            return lit.any(1, keepdim=True).expand(-1, width, *x.shape)

        texts = "Flatten(2)", "transpose(1, 2)", text, "transpose(1, 2)", f"Unflatten(2, {x.shape})"
        return self.mixer(x, texts, full, local, x.order, both)

    def excite(self, x):
        """Squeeze-and-excitation, over all position axes or one of them."""
        need(min(x.shape) > 1)
        dims = self.pick(tuple(range(2, x.lit.dim())), (self.random.randrange(2, x.lit.dim()),))
        conv = f"Conv{len(x.shape)}d({x.channels}, {x.channels}, 1)"
        y = self.mixer(
            x,
            [f"mean({dims}, keepdim=True)", conv, "Sigmoid()"],
            lambda lit: summing(module(conv), lit.double().mean(dims, keepdim=True) > 0) | lit,
            lambda lit: summing(module(conv), lit),
            [x.order[dim - 2] for dim in dims],
        )
        return replace(y, name=self.write([x.name, y.name], "mul"))

    def collapse(self, x):
        """One position axis is reduced, or has one of its positions picked."""
        dim = self.random.randrange(len(x.shape))
        position, order = x.order[dim], x.order[:dim] + x.order[dim + 1 :]
        kept = x.changed([position], lambda axis: replace(axis, kept=x))
        if self.chance(0.5):
            index = self.pick(-1, -1, 0, x.shape[dim] // 2)
            lit = x.lit.select(dim + 2, index)
            return self.then(kept, lit, f"select({dim + 2}, {index})", order=order)
        y = self.then(kept, x.lit.any(dim + 2), f"mean({dim + 2})", order=order)
        return y.changed([position], lambda axis: replace(axis, mixed=True))

    def state(self, x):
        """The final state of a recurrence."""
        need(len(x.shape) == 1)
        kind, state = self.pick(("GRU", "h"), ("LSTM", "h"), ("LSTM", "c"))
        text = f"{kind}({x.channels}, 2, batch_first=True)"
        layer, total = module(text), sum(x.sizes)

        def final(steps):
            states = layer(steps.transpose(1, 2))[1]
            return (states["hc".index(state)] if kind == "LSTM" else states)[-1]

        local = x.lit[total:, :, -1].any(1, keepdim=True).expand(-1, 2)
        lit = torch.cat([poisoned(final, x.lit[:total]), local])
        name = self.write([f"{self.write([x.name], 'transpose(1, 2)', text)}.{state}"], "select(0)")
        y = replace(x, name=name, lit=lit, order=())
        return y.changed(x.order, lambda axis: replace(axis, mixed=True, kept=x))

    def head(self, x):
        need(x.channels > 1 or min(x.shape) > 1)
        y = self.summed(self.summed(x, "Flatten()"), f"Linear({prod(x.lit.shape[1:])}, 2)")
        return replace(y, order=()).changed(x.order, lambda a: replace(a, mixed=True, kept=x))

    def reshape(self, x):
        """Out to a shape that may cut across the axes, through a layer there, and back."""
        shape, rest = [], prod(x.lit.shape[1:])
        for _ in range(2):
            shape.append(self.pick(*(n for n in range(1, min(rest, 24) + 1) if rest % n == 0)))
            rest //= shape[-1]
        shape = (*self.random.sample([*shape, rest], 3),)
        y = self.then(x, x.lit.reshape(-1, *shape), f"reshape{(1, *shape)}")
        kernel = self.pick((1, 1), (3, 1), (1, 3))
        pool = f"MaxPool2d({kernel}, 1, {tuple(size // 2 for size in kernel)})"
        y = self.summed(y, self.pick("Identity()", pool, f"Conv2d({shape[0]}, {shape[0]}, 1)"))
        y = self.then(y, y.lit.reshape(x.lit.shape), f"reshape{(1, *x.lit.shape[1:])}")
        y = y.changed(x.order, lambda axis: replace(axis, regular=False, listed=False))
        return replace(y, ordinary=False, parted=True)

    def branch(self, x):
        y = x
        for _ in range(self.pick(1, 1, 2)):
            y = self.grown(y, BRANCH_STEPS)
        return self.merge(*self.random.sample([x, y], 2))

    def skip(self, x):
        return self.merge(x, self.random.choice(self.tensors))

    def merge(self, x, y):
        need(x.order == y.order)
        need(all(a.kept is b.kept for a, b in zip(x.axes, y.axes, strict=True)))
        if y.shape != x.shape:
            y = self.pick(self.resize, self.matched)(y, x)
        dim = self.pick(1, 1, 1, 1, 1, self.random.randrange(2, x.lit.dim()))
        if self.chance(0.5) and (x.channels == y.channels or 1 in (x.channels, y.channels)):
            text, lit, dim = self.pick("add", "mul"), x.lit | y.lit, 1
        else:
            text, lit = f"cat({dim})", torch.cat([x.lit, y.lit], dim)
        axes = tuple(a.joined(b) for a, b in zip(x.axes, y.axes, strict=True))
        differ = any(a.mixed != b.mixed for a, b in zip(x.axes, y.axes, strict=True))
        differ |= any(a.unbounded != b.unbounded for a, b in zip(x.axes, y.axes, strict=True))
        merged = replace(
            x,
            name=self.write([x.name, y.name], text),
            lit=lit,
            axes=axes,
            ordinary=x.ordinary and y.ordinary,
            parted=x.parted or y.parted or (differ and "cat" in text),
        )
        along = [x.order[dim - 2]] if dim > 1 else []
        return merged.changed(along, lambda axis: replace(axis, regular=False, listed=False))

    def matched(self, x, like):
        gaps = [new - old for old, new in zip(x.shape, like.shape, strict=True)]
        need(min(gaps) >= 0 or max(gaps) <= 0)
        lefts = [int(gap / 2) for gap in gaps]
        pairs = [(left, gap - left) for left, gap in zip(lefts, gaps, strict=True)]
        lit = F.pad(x.lit, tuple(amount for pair in reversed(pairs) for amount in pair))
        name = self.write([x.name, like.name], "pad_like" if max(gaps) > 0 else "crop_like")
        return replace(x, name=name, lit=lit).padded(pairs)


def _with_positions(step):
    def guarded(network, x):
        need(x.shape)
        return step(network, x)

    return guarded


def _same_conv(network, x):
    return network.conv(x, same=True)


def _pointwise(network, x):
    need(not x.shape)
    return network.summed(x, f"Linear({x.channels}, 2)")


_WEIGHTS = {
    "conv": 6, "transposed": 2, "pool": 2, "pad": 2, "resize": 3, "adaptive": 1, "slice": 1,
    "transpose": 1, "channels": 4, "shuffle": 3, "patches": 2, "norm": 1, "sequence": 2,
    "excite": 1, "collapse": 1, "state": 1, "head": 1,
    "reshape": 1, "branch": 5, "skip": 2,
}  # fmt: skip
STEPS = [
    _pointwise,
    *(_with_positions(getattr(Network, name)) for name, n in _WEIGHTS.items() for _ in range(n)),
]


def _dense_skip(network, x):
    y = network.conv(network.conv(x, same=True), same=True)
    name = network.write([x.name, y.name], "cat")
    return replace(y, name=name, lit=torch.cat([x.lit, y.lit], 1))


# What everyday networks are made of, for which a bound is never good enough.
PLAIN_STEPS = [
    *(Network.conv, Network.transposed, Network.pool, Network.pad, Network.resize),
    *(Network.adaptive, Network.norm, Network.sequence, Network.excite, _dense_skip),
]
BRANCH_STEPS = [
    *[_same_conv] * 6,
    *(Network.conv, Network.transposed, Network.pool, Network.pad, Network.resize),
    *(Network.channels, Network.norm, Network.sequence),
]
