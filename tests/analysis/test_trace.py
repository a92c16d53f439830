"""Traces through the library and the command line. Figures are worked by hand or from torch."""

import json
from itertools import product

import pytest
import torch
from torch import nn

import convcalc
from tests.conftest import ROOT
from tests.terminal import in_terminal

CROSS = {"branches": ["conv:k1x7,same", "conv:k7x1,same"], "merge": "cat"}


def network(layers, shape):
    return convcalc.analyze(
        {"input": shape, "layers": layers if type(layers) is list else [layers]}
    )


@pytest.mark.parametrize(
    ("shape", "layers", "at", "reads"),
    [
        ("1,1,8", "conv:k3,d2", [0], [[0, 2, 4]]),
        ("1,1,8", "conv:k3,s2", [-1], [[4, 5, 6]]),
        ("1,1,5", "pad(4,0) conv:k3,d2", [4], [[0, 2, 4]]),
        ("1,1,10", "conv:k4,same,padding_mode=circular", [0], [[0, 1, 2, 9]]),
        ("1,1,2", "ConvTranspose1d(1,1,2,2,0,1)", [4], [[]]),
        ("1,1,5", "AdaptiveAvgPool1d(3)", [1], [[1, 2, 3]]),
        ("1,1,8", "Upsample(scale_factor=0.25,mode='linear')", [1], [[5, 6]]),
        ("2,5,3", "transpose(1,2) Conv1d(3,4,3)", [1], [[1, 2, 3]]),
        ("10,3,1", "RNN(1,4)", [2], [[0, 1, 2]]),
        ("1,2,6,9", "conv:k2x3,s2x3 transpose(2,3)", [2, 0], [[4, 5], [0, 1, 2]]),
        ("1,2,6,9", "conv:k2x3,s2x3 flatten", [1, 2], [[2, 3], [6, 7, 8]]),
        ("1,2,4,4", "maxpool:3 gap flatten linear:3", [0, -1], [[0, 1, 2], [0, 1, 2]]),
        ("1,2,3,5", "conv:k1x2 mean(2)", [1], [[0, 1, 2], [1, 2]]),
        ("1,1,9", "conv:k3,causal select(2)", [0], [[6, 7, 8]]),
        ("1,1,3", "conv:k1 flatten linear:8 unflatten(1,(2,4)) convt:k2,s2", [7], [[0, 1, 2]]),
        ("1,1,4,5", "conv:k2", [None, 1], [[0, 1, 2, 3], [1, 2]]),
    ],
)
def test_an_output_reads_exactly_these_inputs(shape, layers, at, reads):
    assert network(layers, shape).reads(at) == reads


def test_branching_networks_read_what_was_measured_on_torch():
    cases = (ROOT / "tests/cases/reads.jsonl").read_text().splitlines()
    assert cases
    for case in map(json.loads, cases):
        report = network(case["layers"], case["input"])
        assert {at: report.reads([int(at)])[0] for at in case["reads"]} == case["reads"]


def test_both_directions_agree_with_torch_at_every_position():
    layers = [
        nn.Conv2d(1, 4, (3, 1), (2, 1), (2, 0), padding_mode="reflect", bias=False),
        nn.PixelShuffle(2),
        nn.ConvTranspose2d(1, 1, (1, 2), (1, 3), dilation=(1, 2), bias=False),
        nn.AvgPool2d(2, 3),
    ]
    report = convcalc.analyze([repr(layer) for layer in layers], (1, 1, 7, 5))
    stack = nn.Sequential(*layers).requires_grad_(False)
    for weight in stack.parameters():
        weight.fill_(1)
    lit = stack(torch.eye(35).view(35, 1, 7, 5))[:, 0].unflatten(0, (7, 5)) > 0

    def drawn(trace):
        picture = torch.zeros(trace.sizes, dtype=torch.bool)
        for rows, columns in trace.to_dict()["boxes"]:
            for (top, bottom), (left, right) in product(rows, columns):
                picture[top : bottom + 1, left : right + 1] = True
        return picture

    for y, x in product(range(7), range(5)):
        assert torch.equal(drawn(report.trace(input_at=[y, x])), lit[y, x])
    for y, x in product(*map(range, lit.shape[2:])):
        assert torch.equal(drawn(report.trace([y, x])), lit[:, :, y, x])


def test_a_cross_is_not_a_rectangle(cli):
    trace = network([CROSS], "1,1,9,9").trace()
    assert (trace.total, trace.rectangular) == (13, False)
    result = cli("trace", "-", stdin=json.dumps({"input": [1, 1, 9, 9], "layers": [CROSS]}))
    assert "not a rectangle" in result.stdout
    assert result.stdout.count("██") == 13


def test_a_shortcut_that_reads_more_than_its_branch_counts():
    block = {"branches": ["crop(1,0) conv:k1,s3", "conv:k1,s3"], "merge": "add"}
    assert network([block], "1,1,9").reads([None]) == [[0, 1, 3, 4, 6, 7]]


@pytest.mark.parametrize(
    ("shape", "layers", "at", "field", "padding"),
    [
        ("1,1,11", "conv:k3,d1/2/4,causal", -1, 15, 4),
        ("1,1,64", "conv:k5,d2/4,causal", 4, 13, 10),
        ("1,1,20", "ReflectionPad1d((6,0)) conv:k7", 0, 7, 6),
        ("1,1,20", "conv:k3 groupnorm:1", 3, None, None),
    ],
)
def test_how_much_of_the_field_is_padding(shape, layers, at, field, padding):
    figures = network(layers, shape).trace(at).to_dict()
    assert (figures["field"], figures["padding"]) == ([field], [padding])


def test_the_default_is_the_middle_or_the_end_of_a_causal_series():
    assert network("conv:k3,same", "1,1,9").trace().at == (4,)
    assert network("conv:k3,causal", "1,1,9").trace().at == (8,)
    assert network("relu", "1,1,9,5").trace().at == (4, 2)


def test_the_size_of_the_input_costs_nothing():
    hour = convcalc.analyze(ROOT / "specs/wavenet.yaml", size=57_600_000)
    assert hour.trace([-1]).ranges == [[[57_600_000 - 1024, 57_599_999]]]
    huge = convcalc.analyze(ROOT / "specs/resnet50.yaml", size=(2**30, 2**30)).trace()
    assert huge.total == 2**60
    with pytest.raises(convcalc.SpecError, match="limit"):
        huge.positions  # noqa: B018


class Sorts(nn.Module):
    def forward(self, x):
        return x.sort(-1).values


def test_an_unknown_rule_makes_a_bound(cli):
    assert not convcalc.analyze(Sorts(), (1, 2, 9), layout="NCL").trace([3]).exact
    arguments = (
        "trace",
        "--model",
        "tests.analysis.test_trace:Sorts",
        "-i",
        "1,2,9",
        "--layout",
        "NCL",
    )
    assert "at most 9 of 9" in cli(*arguments).stdout
    assert cli(*arguments, "--get", "positions").returncode == 2


def test_values_for_scripts(cli):
    keys = [word for key in ("ranges", "padding", "positions.0.-1") for word in ("--get", key)]
    assert cli("trace", "specs/tcn.yaml", "--at", "40", *keys).stdout == "0-40\n20\n40\n"
    result = cli(
        "trace", "specs/tcn.yaml", "--layer", "level1", "--input-at", "-3", "--format", "json"
    )
    figures = json.loads(result.stdout)
    assert (figures["layer"], figures["positions"]) == ("level1", [[125, 126, 127]])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("specs/tcn.yaml --at 128", "use 0 to 127"),
        ("specs/tcn.yaml --at 1,2", "an index for each of L"),
        ("specs/tcn.yaml --at 1.5", "whole numbers"),
        ("specs/tcn.yaml --at 1 --input-at 1", "not both"),
        ("specs/tcn.yaml --get position", "did you mean positions?"),
        ("specs/tcn.yaml --get ranges.1", "no entry 1"),
        ("specs/resnet50.yaml --at 3,3", "collapsed"),
        ("-i 4,8 -l linear:2", "no position axis"),
    ],
)
def test_an_unusable_request_says_why(cli, arguments, words):
    result = cli("trace", *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_a_scaled_strip_never_shows_holes_as_read(cli):
    strip = cli("trace", "--size", "4000", "-l", "conv:k1000,d2").stdout
    assert "▒▒▒" in strip
    assert "█" not in strip


def test_a_terminal_without_unicode_gets_the_same_strip(cli):
    arguments = ("trace", "-i", "1,1,8", "-l", "conv:k3,d2,p2", "--at", "0")
    printed = cli(*arguments, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "  :: .. ## .. ## .. .. .. .. ..\n" in printed
    assert "\\" not in printed


@pytest.mark.parametrize(
    ("columns", "arguments"),
    [
        (80, "specs/wavenet.yaml --size 1000000000000000 --at -1 --counts"),
        (80, "specs/resnet50.yaml --layer layer2 --size 1000000000000x300 --at -1,0"),
        (40, "specs/unet.yaml"),
        (40, "specs/tcn.yaml --counts"),
    ],
)
def test_pictures_fit_the_terminal(columns, arguments):
    printed = in_terminal(["trace", *arguments.split()], columns)
    assert "█" in printed
    assert max(map(len, printed.splitlines())) <= columns
