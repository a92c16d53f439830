"""Each warning where it is due, and none where it is not."""

import json
import os
import random
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn

import convcalc
from convcalc.analysis.lint import CODES, findings

ROOT = Path(__file__).parents[2]
CASES = int(os.environ.get("CONVCALC_CASES", 200))


def found(layers, shape=None, **spec):
    layers = [layers] if isinstance(layers, str) else layers
    report = convcalc.analyze({"layers": layers, **spec}, shape)
    return [
        (one.code, report.network.graph.nodes[one.node].name, f"{one.message}; {one.fix}")
        for one in report.findings
    ]


@pytest.mark.parametrize(
    ("shape", "layers", "code", "layer", "words"),
    [
        ("8,40,100", "conv:64,k4,s2,p1 transpose(1,2) lstm:128", "along-batch", "lstm1", "=True"),
        ("1,40,100", "conv:64,k1 transpose(1,2) mha:heads=4", "along-batch", "multihead", "=True"),
        ("2,4,50", "conv:8,k3 lstm:8", "along-batch", "lstm1", "transpose(1, 2) before it"),
        ("N,8,5", "conv:k1 pad(1,0) reshape(N,6,8)", "mixed-axes", "reshape1", "transpose(1, 2)"),
        ("N,10,4", "gru:8", "along-batch", "gru1", "axis 0 of N×10×4"),
        ("10,N,4", "gru:8,batch_first=true", "along-batch", "gru1", "batch_first=False"),
        ("2,5,3", "reshape(2,3,5) conv:4,k3", "mixed-axes", "reshape1", "transpose(1, 2)"),
        ("N,64,128", "conv:k1 reshape(N,128,64)", "mixed-axes", "reshape1", "transpose(1, 2)"),
        ("N,8,5,7", "conv:k1 reshape(N,5,7,8)", "mixed-axes", "reshape1", "permute(0, 2, 3, 1)"),
        ("N,8,4,6", "conv:k1 reshape(N,24,8)", "mixed-axes", "reshape1", "permute"),
        ("N,8,5", "conv:k1 flatten unflatten(1,(5,8))", "mixed-axes", "unflatten1", "permute"),
        ("N,10,64", "linear:64 reshape(N,4,10,16)", "mixed-axes", "reshape1", "permute"),
        ("1,1,64", "conv:k5,d2/4,causal", "holes", "conv1", "13 of the 25"),
        ("1,1,64", "conv:k3,d2/2/2,same", "holes", "conv1", "7 of the 13"),
        ("1,1,64", "conv:k3,d1/4,same", "holes", "conv2", "from 4 to 3"),
        ("1,1,64", "conv:k3,d2/2,same gap flatten linear:2", "holes", "conv1", "5 of the 9"),
        ("1,1,32,32", "conv:k3,d2,same", "holes", "conv1", "along H and W,"),
        ("1,1,32,32", "conv:k3,d1x2,same", "holes", "conv1", "along W,"),
        ("1,1,32,32", "conv:k3,p1 conv:k1,s5,p2", "unread-input", "conv2", "3 of every 5"),
        ("1,1,29", "conv:k2,s3 conv:k3,p1", "unread-input", "conv1", "2 of every 3"),
        ("1,1,33", "conv:k3,s2,d2,p2", "unread-input", "conv1", "1 of every 2"),
        ("1,1,8,23", "maxpool:4 upsample:scale_factor=4", "unread-input", "maxpool1", "last 3"),
        ("1,1,40", "conv:k3,d1/2/4,causal select(2)", "unread-input", "select1", "first 25"),
        ("1,1,11", "conv:k3,d1/2/4,causal", "short-input", "conv3", "15 steps against 11"),
        ("1,1,23", "relu maxpool:4", "dropped-tail", "maxpool1", "last 3"),
        ("1,1,64", "conv:k8,s4,causal convt:k4,s4", "dropped-tail", "conv1", "pad 4 at the start"),
        ("1,1,20", "pad(2,-2) conv:k3,causal", "dropped-tail", "pad1", "last 2"),
        ("1,1,20", "conv:k3,causal bn relu bn", "train-leak", "batchnorm1", "--train"),
        ("1,1,20", "relu conv:k3 conv:k5", "shifted", "conv1", "shifted by 6"),
        ("1,1,21", "conv:k5,s2", "shifted", "conv1", "2·t + 4"),
        (f"1,1,{10**13}", f"conv:k3,d{10**12},same", "unchecked", "conv1", "too long"),
    ],
)
def test_the_finding_names_its_layer_and_figures(shape, layers, code, layer, words):
    ((found_code, name, text),) = found(layers, shape)
    assert (found_code, name[: len(layer)]) == (code, layer)
    assert words in text


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ("10,3,1", "rnn:4"),
        ("3,10,1", "rnn:4,batch_first=true"),
        ("N,4,12", "conv:k1 permute(2,0,1) lstm:8"),
        ("12,3,8,8", "conv:4,k8 reshape(3,4,4) lstm:8,batch_first=true"),
        ("N,64,32,32", "conv:k1 reshape(N,32,-1)"),
        ("N,10,64", "linear:64 reshape(N,10,4,16) transpose(1,2)"),
        ("N,8,5,7", "conv:k1 flatten(2) transpose(1,2)"),
        ("N,8,5,7", "conv:k1 flatten unflatten(1,(8,5,7))"),
        ("N,8,6,6", "conv:k1 pixelshuffle:2 pixelunshuffle:2 channelshuffle:2"),
        ("1,1,64", "conv:k2,d8/4/2/1,causal"),
        ("1,1,64", "conv:k3,d1/2/5/1/2/5,same"),
        ("1,1,32,32", [{"residual": ["conv:k3,s2,p1"], "shortcut": ["conv:k1,s2"]}]),
        ("1,1,15", "conv:k3,d1/2/4,causal"),
        ("N,8,49", "conv:k97,same transpose(1,2) mha:heads=2,batch_first=true"),
        ("1,1,8,2", "conv:k1,s1x3,p0x1,padding_mode=circular"),
        ("1,1,8,8", "conv:k3,d1/2/4,same"),
        ("N,4,50", "transpose(1,2) lstm:8,batch_first=true select(1)"),
        ("N,50,8", "mha:heads=2,batch_first=true select(1,0)"),
        ("N,4,96", "conv:k3,p1 linear:24"),
        ("N,8,1", "convt:k4 convt:k4,s2,p1"),
        ("1,1,20", "conv:k3,same bn"),
        ("N,1,20", "conv:4,k3,causal gap flatten bn"),
        (f"1,1,{2**40}", "conv:k2,causal,d" + "/".join(str(2**n) for n in range(38))),
    ],
)
def test_sound_networks_are_left_alone(shape, layers):
    assert found(layers, shape) == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("specs/*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_specs_raise_no_alarm(path):
    raised = findings(convcalc.analyze(path).network)
    assert [one for one in raised if one.is_warning or one.code == "unchecked"] == []


def random_stack(rng):
    layers = []
    for _ in range(rng.randint(1, 4)):
        kernel, stride, pad = rng.randint(1, 4), rng.choice([1, 1, 2, 3]), rng.randint(0, 2)
        dilation = rng.choice([1, 1, 2, 3])
        kind = rng.choice([nn.Conv1d] * 4 + [nn.ConvTranspose1d])
        layers.append(kind(1, 1, kernel, stride, pad, dilation=dilation, bias=False))
    return layers


def measured_reads(layers, length):
    """[output, input], from one-hot inputs."""
    y = torch.eye(length)[:, None]
    with torch.no_grad():
        for layer in layers:
            layer.weight.fill_(1)
            y = (layer(y) > 0).float()
    return y[:, 0].T > 0


def unread_in(reads):
    """How many inputs go unread at the start, the first gap after them, and how many at the end."""
    read = reads.any(0).nonzero()[:, 0].tolist()
    gaps = [(before + 1, after - 1) for before, after in pairwise(read) if after > before + 1]
    return read[0], gaps[:1], reads.shape[1] - 1 - read[-1]


def unread_as_told(told):
    text = " ".join(one.message for one in told)
    ends = dict(re.findall(r"the (first|last) (\d*) ?inputs? (?:is|are) never", text))
    head, tail = (int(ends.get(end, "0") or 1) for end in ("first", "last"))
    gaps = re.findall(r"inputs? (\d+)(?: to (\d+))? (?:is|are) never", text)
    return head, [(int(first), int(last or first)) for first, last in gaps], tail


def test_unread_inputs_of_a_short_axis_agree_with_torch():
    gaps = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        layers, length = random_stack(rng), rng.randint(2, 14)
        try:
            reads = measured_reads(layers, length)
            report = convcalc.analyze([repr(layer) for layer in layers], (1, 1, length))
        except (RuntimeError, convcalc.ShapeError):  # the axis is too short
            continue
        told = findings(report.network)
        if reads.any() and not any("of every" in one.message for one in told):
            assert unread_as_told(told) == unread_in(reads), (seed, layers)
            gaps += len(unread_in(reads)[1])
    assert gaps


def test_holes_and_unread_inputs_agree_with_torch():
    seen = set()
    for seed in range(CASES):
        rng = random.Random(seed)
        layers, length = random_stack(rng), rng.randint(700, 720)
        report = convcalc.analyze([repr(layer) for layer in layers], (1, 1, length))
        if not report.rf[0] or report.rf[0] > 100 or report.jump[0] > 27:
            continue
        reads, told = measured_reads(layers, length), findings(report.network)
        text = " ".join(one.message for one in told)
        rows = [row.nonzero()[:, 0] for row in reads[len(reads) // 3 : -len(reads) // 3]]
        spans = {(len(row), int(row[-1] - row[0]) + 1) for row in rows if len(row)}
        skips = not reads.any(0)[200:500].all()
        assert ("of every" in text) == skips, (seed, layers)
        if "holes" in text:
            assert any(f"only {count} of the {span} " in text for count, span in spans), seed
        elif not skips:
            assert any(count == span for count, span in spans), seed
        assert skips or unread_as_told(told) == unread_in(reads), (seed, layers)
        seen |= {one.code for one in told}
    assert seen >= {"holes", "unread-input", "dropped-tail"}


GRIDDED = {"type": "conv:k3,d2,same", "name": "wide"}


@pytest.mark.parametrize(
    "spec",
    [
        {"layers": [GRIDDED], "ignore": "holes"},
        {"layers": [{**GRIDDED, "ignore": ["holes", "shifted"]}]},
        {"layers": [{"residual": [{"residual": [GRIDDED]}], "ignore": "holes"}]},
    ],
)
def test_a_spec_a_block_or_a_layer_silences_a_code(spec):
    assert found(shape="1,1,32", **spec) == []


def test_silencing_one_layer_or_code_leaves_the_rest():
    layers = [{"type": "gru:4", "ignore": "along-batch"}, {"type": "lstm:4", "ignore": "holes"}]
    assert [one[:2] for one in found(layers, "N,9,4")] == [("along-batch", "lstm1")]


def test_a_repeated_mistake_does_not_flood():
    told = found([{"type": "gru:4", "repeat": 300}], "N,9,4")
    assert len(told) == 5
    assert "295 more" in told[-1][2]


def test_an_unknown_code_is_refused_at_its_place(cli):
    result = cli("-", stdin="input: [1, 1, 9]\nlayers: [relu]\nignore: [hole]\n")
    assert result.returncode == 2
    assert ":3:" in result.stderr
    assert "did you mean holes?" in result.stderr


def test_strict_fails_on_a_warning_and_not_on_a_note(cli):
    gridded = ("--size", "64", "-l", "conv:k5,d2/4,causal")
    assert [
        one["code"] for one in json.loads(cli(*gridded, "--format", "json").stdout)["warnings"]
    ] == ["holes"]
    assert cli(*gridded).returncode == 0
    assert cli(*gridded, "--strict").returncode == 1
    assert cli("--size", "23", "-l", "maxpool:4", "--strict").returncode == 0


def test_every_code_is_documented():
    page = (ROOT / "docs/warnings.md").read_text(encoding="utf-8")
    assert [code for code in CODES if f"| `{code}` |" not in page] == []


@pytest.mark.parametrize(
    ("length", "stride", "dilation"), [(10, 1, 8), (1000, 1, 800), (1000, 2, 801), (500, 2, 3)]
)
def test_the_gap_that_a_wide_dilation_leaves_is_reported(length, stride, dilation):
    conv = nn.Conv1d(1, 1, 2, stride, dilation=dilation, bias=False)
    told = findings(convcalc.analyze([repr(conv)], (1, 1, length)).network)
    assert unread_as_told(told) == unread_in(measured_reads([conv], length))


class RelativeShift(nn.Module):
    def __init__(self, pad, back):
        super().__init__()
        self.pad, self.back, self.scores = pad, back, nn.Linear(4, 11)

    def forward(self, x):
        scores = self.scores(x)
        shifted = self.pad(scores).view(2, 12, 6)[:, 1:]
        return shifted.reshape(scores.shape) if self.back else shifted


@pytest.mark.parametrize("back", [False, True])
@pytest.mark.parametrize(
    "pad", [lambda x: nn.functional.pad(x, (1, 0)), lambda x: torch.cat([x[..., :1] * 0, x], -1)]
)
def test_the_relative_shift_of_attention_is_no_mistake(pad, back):
    report = convcalc.analyze(RelativeShift(pad, back), (2, 6, 4), layout="NTC")
    assert "mixed-axes" not in [one.code for one in report.findings]
