"""A free batch that is folded into another axis gives the figures of every numeric batch."""

import json
from collections import Counter
from math import prod
from random import Random

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from convcalc import SpecError, analyze
from convcalc.shapes import at_batch

VIDEO = "flatten(0,1) conv:4,k3 gap reshape(N,8,4) gru:5,batch_first reshape:8N,5"


def factors(rng, total):
    sizes = []
    for _ in range(rng.randint(1, 3)):
        sizes.append(rng.choice([size for size in range(1, total + 1) if total % size == 0]))
        total //= sizes[-1]
    return [*sizes, total]


def drawn_layer(rng, shape):
    """A layer's text and its torch form, for a tensor of that shape under N."""
    sizes, rank = at_batch(shape, 1), len(shape)
    # Work along the batch itself is allowed, and mixes samples on purpose.
    axis = rng.choice([axis for axis in range(rank) if shape[axis] != "N"] or [None])
    first, second = sorted(rng.choices(range(rank), k=2))
    new = factors(rng, prod(sizes))
    new[rng.randrange(len(new))] = -1
    moves = [
        (f"reshape({new})", lambda x: x.reshape(new)),
        (f"Flatten({first}, {second})", nn.Flatten(first, second)),
        (f"transpose({first}, {second})", lambda x: x.transpose(first, second)),
    ]
    if axis is None or rng.random() < 0.55:
        return rng.choice(moves)
    work = [
        (f"cumsum({axis})", lambda x: x.cumsum(axis)),
        (f"sum({axis}, true)", lambda x: x.sum(axis, keepdim=True)),
    ]
    if shape[-1] != "N":
        work.append((f"Linear({sizes[-1]}, 2)", nn.Linear(sizes[-1], 2)))
    if rank == 3 and "N" not in shape[1:]:
        work += [(f"Conv1d({sizes[1]}, 2, 3, 1, 1)", nn.Conv1d(sizes[1], 2, 3, 1, 1))] * 4
    return rng.choice(work)


def run(functions, x):
    for function in functions:
        x = function(x)
    return x


def fields(report):
    return report.rf, report.jump, report.lookahead


def check_at(batch, report, layers, functions, shape):
    x = torch.ones(at_batch(shape, batch))
    with FlopCounterMode(display=False) as counter:
        y = run(functions, x)
    assert at_batch(report.output, batch) == y.shape
    assert report.macs * batch * 2 == counter.get_total_flops()
    # Each output reads one sample, and the same elements of it as in a batch of one.
    reads = [reads_of(functions, at_batch(shape, size)) for size in (1, batch)]
    assert (reads[1].any(2).sum(1) == 1).all()
    for sample in reads[1].unbind(1):
        assert torch.equal(sample[sample.any(1)], reads[0][:, 0])
    positions = [axis for axis, letter in enumerate(report.layout) if letter not in "NC"]
    for axis, rf in zip(positions, report.rf, strict=True):
        along = reads[1].any(1).unflatten(1, shape[1:]).movedim(axis, 1).flatten(2).any(2)
        spans = [read.max() - read.min() + 1 for read in map(torch.nonzero, along)]
        assert rf is None or rf >= max(spans)
    numeric = analyze(layers, x.shape, layout=report.layout)
    # A larger batch sees a folded axis in coarser steps than one sample does.
    if numeric.exact and report.exact and (batch == 1 or "N" in report.output):
        assert fields(numeric) == fields(report)
    return numeric.exact and report.exact


def reads_of(functions, shape):
    """For each output element, sample and element of that sample, whether it is read."""
    count = prod(shape)
    with torch.no_grad():
        zero = run(functions, torch.zeros(shape))
        lit = [run(functions, one.view(shape)) != zero for one in torch.eye(count)]
    return torch.stack(lit).view(count, -1).T.unflatten(1, (shape[0], -1))


def ending_of(seed):
    rng = Random(seed)
    shape, layout = rng.choice([(("N", 2, 12), "NCT"), (("N", 3, 2, 4), "NTCW")])
    layers, functions, report, folded = [], [], None, False
    for _ in range(6):
        text, function = drawn_layer(rng, report.output if report else shape)
        try:
            report = analyze([*layers, text], shape, layout=layout)
        except SpecError as error:
            assert "needs the batch size" in error.problem
            continue
        for weight in function.parameters() if isinstance(function, nn.Module) else ():
            nn.init.ones_(weight)
        layers.append(text)
        functions.append(function)
        folded |= "N" not in report.output
    if not folded:
        return "never folded"
    exact = [check_at(batch, report, layers, functions, shape) for batch in (1, 2, 3)]
    return all(exact)


def test_random_folds_match_torch_at_numeric_batches():
    endings = Counter(map(ending_of, range(300)))
    assert endings[True] > 50


@pytest.mark.parametrize(
    "layers",
    [
        "flatten(0,1) softmax(0)",
        "flatten(0,1) gru:4",
        "flatten(0,1) mean(0)",
        "flatten(0,1) slice(0,1)",
        "flatten(0,1) transpose(0,1) linear:4",
        "flatten(0,1) unflatten(0,(4,-1))",
        "flatten(0,1) reshape(2,-1,6)",
        "flatten(0,1) reshape(8,6)",
        "transpose(0,1) flatten(0,1) reshape(-1,4,6)",
        "flatten:0,1,name=a transpose:0,1,from=input flatten(0,1) add:from=a",
    ],
)
def test_what_mixes_samples_asks_for_a_number(cli, layers):
    result = cli("-i", "N,4,6", "-l", layers)
    assert result.returncode == 2 and "needs the batch size" in result.stderr
    assert cli("-i", "2,4,6", "-l", layers).returncode == 0


def test_a_multiple_of_the_batch_is_text_in_reports_and_expectations(cli):
    arguments = ["-i", "N,8,3,16,16", "-l", VIDEO]
    assert json.loads(cli(*arguments, "--format", "json").stdout)["output"] == ["8N", 5]
    assert cli(*arguments, "--verify", "--expect", "output=8N,5").returncode == 0
    assert cli(*arguments, "--expect", "output=4*N,5").returncode == 1
    assert cli(*arguments, "--expect", "output=16,5").returncode != 0
    fixed = ["-i", "2,8,6", "-l", "flatten(0,1)", "--layout", "NTC"]
    assert cli(*fixed, "--expect", "output=8N,6").returncode == 0


def test_a_multiple_of_the_batch_survives_conversion(cli):
    arguments = ["convert", "-i", "N,8,3,16,16", "-l", f"{VIDEO} unflatten(0,(2N,4))"]
    scope = {}
    exec(cli(*arguments, "--to", "torch").stdout, scope)
    assert scope["Network"]()(torch.ones(3, 8, 3, 16, 16)).shape == (6, 4, 5)
    assert cli("-", "--expect", "output=2N,4,5", stdin=cli(*arguments).stdout).returncode == 0


class Windows(nn.Module):
    """Attention inside shifted windows of four steps, as in Swin."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(6, 18)

    def forward(self, x):
        windows = x.roll(-2, 1).reshape(len(x) * 3, 4, 6)
        q, k, v = self.qkv(windows).chunk(3, -1)
        return ((q @ k.mT).softmax(-1) @ v).view(x.shape)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x[:, :3], x, x)[0]


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(1, 2, 3), nn.GRU(8, 4, batch_first=True)

    def forward(self, x):
        frames = self.conv(x.reshape(-1, 1, 6))
        return self.gru(frames.view(len(x), 12, -1))[0]


@pytest.mark.parametrize("kind", [Windows, CrossAttention, Frames])
@pytest.mark.parametrize("batch", [2, 3])
def test_models_that_fold_their_batch(kind, batch):
    model = kind()
    free, numeric = (analyze(model, (size, 12, 6), layout="NTC") for size in ("N", batch))
    with FlopCounterMode(display=False) as counter:
        output = model(torch.ones(batch, 12, 6))
    assert at_batch(free.output, batch) == output.shape
    assert free.macs * batch * 2 == counter.get_total_flops()
    assert fields(free) == fields(numeric)
