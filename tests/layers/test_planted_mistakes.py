"""Common mistakes in random networks. Each printed fix is followed, and real torch judges it."""

import os
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch

import convcalc
from convcalc.analysis.lint.leaks import find_leak
from tests.layers.following import Layer, Written, arguments, call_of

CASES = int(os.environ.get("CONVCALC_CASES", 120))
FORMS = ("spec", "pasted", "module")
TORCH_REJECTS = (RuntimeError, ValueError, AssertionError, IndexError)


def sound_network(rng, form):
    """A body of convolutions, with shortcuts where the form allows them, and a head."""
    rank = rng.choice((1, 2, 2))
    shape = (rng.randint(2, 5), rng.choice((1, 3)), *[rng.choice((12, 16, 20))] * rank)
    net = Written([], shape, form)

    def add(text, *others):
        net.layers.append(Layer(f"n{len(net.layers)}", text, others))
        return net.layers[-1].name

    def out():
        return net.in_torch().shape

    add(f"Conv{rank}d({shape[1]}, {rng.choice((4, 6, 8))}, 3, padding=1)")
    kinds = ["conv", "grouped", "norm", "group norm", "pool", "up"]
    kinds += ["residual", "skip"] * (form != "pasted")
    for kind in rng.choices(kinds, k=rng.randint(2, 4)):
        (_, width, size, *_), start, k = out(), net.layers[-1].name, rng.choice((3, 5))
        if kind == "conv":
            add(f"Conv{rank}d({width}, {rng.choice((4, 6, 12))}, {k}, padding={k // 2})")
        elif kind == "grouped":
            add(f"Conv{rank}d({width}, {width}, 3, padding=1, groups={rng.choice((2, width))})")
        elif kind == "norm":
            add(f"BatchNorm{rank}d({width})")
        elif kind == "group norm":
            add(f"GroupNorm(2, {width})")
        elif kind == "pool" and size > 6:
            add(f"MaxPool{rank}d(2)")
        elif kind == "up" and size < 16:
            add(f"ConvTranspose{rank}d({width}, 4, 3, 2, 1, output_padding=1)")
        elif kind == "residual":
            add(f"Conv{rank}d({width}, {width}, {k}, padding={k // 2})")
            add(f"BatchNorm{rank}d({width})")
            add("add()", start)
        elif kind == "skip" and size % 2 == 0:
            add(f"Conv{rank}d({width}, 4, 3, 2, 1)")
            add(f"ConvTranspose{rank}d(4, 2, {k}, 2, {k // 2}, output_padding=1)")
            add("cat(dim=1)", start)
    if rank == 1 and form != "pasted" and rng.random() < 0.6:
        add("transpose(1, 2)")
        add(f"GRU({out()[2]}, 6, batch_first=True)")
        add("TransformerEncoderLayer(6, 2, 8, batch_first=True)")
    elif form != "pasted" and rng.random() < 0.5:
        add(f"reshape(-1, {out()[1:].numel()})")
    else:
        add("Flatten()")
    add(f"Linear({out()[-1]}, 7)")
    return net


def planted(rng, net):
    """The name of a mistake, and the network with it. It may do no harm."""
    index = rng.randrange(len(net.layers))
    layer = net.layers[index]
    kind, args = arguments(layer.text)

    def changed(new_kind=kind, **changes):
        layers = list(net.layers)
        layers[index] = replace(layer, text=call_of(new_kind, args | changes))
        return replace(net, layers=layers)

    batch, channels, *sizes = net.shape
    mistakes = {
        "other size": replace(net, shape=(batch, channels, *[sizes[0] + 3] * len(sizes))),
        "tiny input": replace(net, shape=(batch, channels, *[1] * len(sizes))),
        "channels last": replace(net, shape=(batch, *sizes, channels)),
        "no channel axis": replace(net, shape=(batch, *sizes)),
        "flat input": replace(net, shape=(batch, torch.Size(net.shape[1:]).numel())),
    }
    mistakes = dict(rng.sample(sorted(mistakes.items()), 1))
    widths = ("in_channels", "out_channels", "in_features", "num_features", "num_channels")
    for name in (*widths, "input_size", "hidden_size", "d_model"):
        if name in args:
            mistakes[f"wrong {name}"] = changed(**{name: args[name] * rng.choice((2, 3))})
    for name, value in {"padding": 0, "output_padding": 0, "stride": 2, "kernel_size": 25}.items():
        if kind.startswith(("Conv", "MaxPool")) and (name in args or name == "stride"):
            mistakes[f"wrong {name}"] = changed(**{name: value})
    if kind.endswith(("1d", "2d")):
        mistakes["wrong rank"] = changed(kind[:-2] + {"1d": "2d", "2d": "1d"}[kind[-2:]])
    if kind in ("Flatten", "transpose"):
        mistakes = {
            f"no {kind}": replace(net, layers=[*net.layers[:index], *net.layers[index + 1 :]])
        }
    if kind == "reshape":
        mistakes = {"wrong view": changed(shape=(-1, args["shape"][1] + 1))}
    return rng.choice(sorted(mistakes.items()))


def runs(net, until=None):
    try:
        net.in_torch(until)
    except TORCH_REJECTS:
        return False
    return True


@pytest.mark.parametrize("form", FORMS)
def test_every_fix_mends_its_layer(form, tmp_path):
    seen = Counter()
    for seed in range(CASES):
        rng = Random(seed)
        mistake, net = planted(rng, sound_network(rng, form))
        if runs(net):
            continue
        with pytest.raises(convcalc.ShapeError) as caught:
            net.analyze(tmp_path)
        layer, fix = caught.value.layer.partition(".")[0], caught.value.fix
        story = f"seed {seed}, {mistake}: {caught.value} in {net}"
        assert fix and not runs(net, layer), story
        assert runs(net.following(fix, layer), layer), story
        seen[mistake] += 1
    assert len(seen) >= 12 and seen.total() > CASES / 2, seen


@pytest.mark.parametrize("form", FORMS)
def test_the_fix_for_an_expected_output_gives_it(form, tmp_path):
    failed = 0
    for seed in range(CASES // 2):
        rng = Random(seed)
        sound = sound_network(rng, form)
        sound.layers = sound.layers[: rng.randint(2, len(sound.layers))]
        wanted, (mistake, net) = tuple(sound.in_torch().shape), planted(rng, sound)
        if not mistake.startswith("wrong") or not runs(net) or net.in_torch().shape == wanted:
            continue
        with pytest.raises(AssertionError, match="fix: ") as caught:
            net.analyze(tmp_path).expect(output=wanted)
        fix = str(caught.value).partition("fix: ")[2]
        assert net.following(fix).in_torch().shape == wanted, f"seed {seed}: {fix} in {net}"
        failed += 1
    assert failed >= 5


LEAKS = [
    "Conv1d(4, 4, 5, padding=2)",
    "Conv1d(4, 4, 3, padding='same', dilation=2)",
    "Conv1d(4, 4, 3, padding=1, padding_mode='reflect')",
    "Conv1d(4, 4, 4)",
    "Conv1d(4, 4, 4, stride=2, padding=1)",
    "AvgPool1d(5, 1, 2)",
    "MaxPool1d(3, 1, 1)",
    "ConvTranspose1d(4, 4, 5, padding=2)",
    "ZeroPad1d((-2, 2))",
    "ReflectionPad1d((3, 0))",
    "AvgPool1d(2); Upsample(scale_factor=2)",
    "ZeroPad1d(1); Conv1d(4, 4, 3)",
    "GroupNorm(2, 4)",
    "InstanceNorm1d(4)",
    "Softmax(2)",
    "Linear(32, 32)",
]
CAUSAL = ["Tanh()", "Conv1d(4, 4, 1)", "ZeroPad1d((4, 0)); Conv1d(4, 4, 3, dilation=2)"]


def reads_ahead(net, layer, jump):
    """Whether some output's gradient reaches past the end of its own frame."""
    x = torch.randn(net.shape, requires_grad=True)
    y = net.in_torch(layer, x)
    weights = torch.randn(y.shape[:2])
    for t in range(y.shape[-1]):
        (gradient,) = torch.autograd.grad((y[..., t] * weights).sum(), x, retain_graph=True)
        if gradient[..., (t + 1) * jump :].any():
            return True
    return False


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("leak", LEAKS)
def test_the_fix_for_a_leak_stops_it(leak, form, tmp_path):
    rng = Random(leak + form)
    torch.manual_seed(0)
    texts = "; ".join([CAUSAL[2], rng.choice(CAUSAL), leak, *rng.choices(CAUSAL, k=2)]).split("; ")
    net = Written([Layer(f"n{i}", text) for i, text in enumerate(texts)], (2, 4, 32), form)
    report = net.analyze(tmp_path)
    found = find_leak(report.network, report.tensor)
    layer = report.network.graph.nodes[found.node].name.partition(".")[0]
    jump = 2 if "stride=2" in leak else 1
    assert reads_ahead(net, layer, jump)
    mended = net.following(found.fix.partition(". From")[0], layer)
    assert not reads_ahead(mended, layer, jump) and runs(mended), found.fix
