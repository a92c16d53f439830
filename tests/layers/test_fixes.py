"""The fix for a layer that does not fit: it says the right thing, and following it works."""

import re
from contextlib import suppress

import pytest
import torch

import convcalc
from convcalc.verdict import judge
from tests.layers.following import Layer, Written
from tests.layers.oracle.running import run

CONV = "Conv2d(3, 64, 3, padding=1)"


def rejection(shape, layers):
    with pytest.raises(convcalc.ShapeError) as caught:
        convcalc.analyze(layers, input=shape)
    return caught.value


def in_torch(shape, layers):
    x = torch.ones([5 if size == "N" else int(size) for size in shape.split(",")])
    for text in layers:
        x = run(text, [x.long() if text.startswith("Embedding") else x])[0]
    return x


@pytest.mark.parametrize(
    ("shape", "layers", "fix"),
    [
        ("N,3,8,8", [CONV, "Flatten()", "Linear(1050, 10)"], "set in_features=4096"),
        ("N,3,8,8", [CONV, "Linear(4096, 10)"], "put Flatten() before it"),
        ("N,3,8,8", [CONV, "Linear(100, 10)"], "put Flatten() before it, and set in_features=4096"),
        ("N,3,8,8", [CONV, "AdaptiveAvgPool2d(1)", "Linear(64, 10)"], "put Flatten() before it"),
        ("3,8,8", [CONV, "Flatten()", "Linear(4096, 10)"], "no batch axis"),
        ("N,9,3", ["LSTM(3, 4, bidirectional=True)", "Linear(4, 2)"], "set in_features=8"),
        ("2,5,3", ["Conv1d(3, 4, 3)"], "the 3 is on axis 2: put transpose(1, 2) before it"),
        ("N,9,9,3", [CONV], "put permute(0, 3, 1, 2) before it"),
        ("9,9,3", [CONV], "put permute(2, 0, 1) before it"),
        ("1,1,9,9", [CONV], "set in_channels=1"),
        # The 32 positions are no reason to transpose.
        ("N,3,32,32", [CONV, "ReLU()", "Conv2d(32, 8, 3)"], "set in_channels=64"),
        ("N,3,32,32", [CONV, "BatchNorm2d(32)"], "set num_features=64"),
        ("N,3,8,8", [CONV, "LayerNorm(64)"], "put permute(0, 2, 3, 1) before it"),
        ("N,3,8,8", [CONV, "LayerNorm((64, 7, 7))"], "set normalized_shape=[64, 8, 8]"),
        ("N,20", ["Embedding(9, 4)", "Conv1d(4, 4, 3)"], "put transpose(1, 2) before it"),
        ("N,3,20", ["Conv1d(3, 8, 3)", "GRU(8, 4)"], "put transpose(1, 2) before it"),
        ("N,3,20", ["Conv1d(3, 8, 3)", "GRU(6, 4)"], "transpose(1, 2) before it, and set input"),
        ("N,3,8,8", [CONV, "LSTM(64, 4, batch_first=True)"], "put Flatten(2) transpose(1, 2)"),
        ("N,3,1,8", [CONV, "LSTM(64, 4)"], "put squeeze(2) permute(2, 0, 1)"),
        ("8,100", ["Conv1d(1, 4, 3)"], "put unsqueeze(1) before it"),
        ("N,28,28", [CONV], "put unsqueeze(1) before it, and set in_channels=1"),
        ("28,28", ["Conv2d(1, 4, 3)"], "put unsqueeze(0) before it"),
        ("3,8,8", ["BatchNorm2d(3)"], "put unsqueeze(0) before it"),
        ("3,8,8", [CONV, "BatchNorm2d(64)"], "give the input the shape 1,3,8,8"),
        ("8,30", ["Linear(30, 64)", "Conv1d(64, 3, 1)"], "put unsqueeze(2) before it"),
        ("8,30", ["Linear(30, 64)", "Conv1d(1, 3, 3)"], "put unsqueeze(1) before it"),
        ("N,30", ["Linear(30, 64)", "ConvTranspose2d(64, 3, 4)"], "unsqueeze(2) unsqueeze(2)"),
        ("8,30", ["Linear(30, 64)", "BatchNorm2d(64)"], "use BatchNorm1d"),
        ("8,3,32", ["BatchNorm2d(3)"], "use BatchNorm1d"),
        ("N,3,8,8", [CONV, "BatchNorm1d(64)"], "use BatchNorm2d"),
        ("N,3,8,8", ["Conv1d(3, 4, 3)"], "use Conv2d"),
        ("8,3,32", [CONV], "use Conv1d"),
        ("32,144", ["Conv2d(1, 4, 3)"], "put reshape(32, 1, 12, 12) before it"),
        ("1,16,9,9", ["Conv2d(32, 64, 3, groups=32)"], "set in_channels=16 and groups=16"),
        ("1,24,9,9", ["Conv2d(32, 32, 3, groups=32)"], "out_channels=24 and groups=24"),
        ("1,24,9,9", ["GroupNorm(16, 64)"], "set num_channels=24 and num_groups=12"),
        ("9,1,20", ["TransformerEncoderLayer(64, 8)"], "set d_model=20 and nhead=5"),
        ("1,1,8", ["Conv1d(1, 1, 3, 2, 'same')"], "set padding=1"),
        ("1,1,8", ["MaxPool1d(3, 2, 2)"], "set padding=1"),
        ("1,1,8", ["ConvTranspose1d(1, 1, 3, 2, 1, 2)"], "set output_padding=1"),
        ("1,1,3", ["ReflectionPad1d(4)"], "put pad(1, 1) before it"),
        ("1,1,8", ["Upsample(4, mode='bilinear')"], "set mode=linear"),
        ("1,1,8", ["Upsample(4, align_corners=True)"], "remove align_corners"),
        ("1,3,7,7", ["PixelUnshuffle(2)"], "put pad(0, 1, 0, 1) before it"),
    ],
)
def test_following_the_fix_makes_torch_run(shape, layers, fix):
    error, sizes = rejection(shape, layers), [5 if n == "N" else int(n) for n in shape.split(",")]
    net = Written([Layer(f"n{i}", text) for i, text in enumerate(layers)], tuple(sizes), "spec")
    ids = lambda net: torch.ones(net.shape).long() if "Embedding" in layers[0] else None  # noqa: E731
    with pytest.raises((RuntimeError, ValueError, AssertionError)):
        net.in_torch(x=ids(net))
    assert fix in error.fix
    mended = net.following(error.fix, f"n{error.index}")
    assert mended.in_torch(x=ids(mended)).numel()


@pytest.mark.parametrize(
    "layer",
    [
        "Conv1d(1, 1, 9, dilation=3, padding=2)",
        "Conv1d(1, 1, 20, stride=4, padding=1, padding_mode='replicate')",
        "MaxPool1d(7, stride=4, dilation=2, ceil_mode=True)",
        "AvgPool1d(16, padding=3)",
    ],
)
def test_a_short_axis_is_told_exactly_what_it_lacks(layer):
    lacking = int(re.search(r"needs (\d+) more", rejection("1,1,5", [layer]).problem)[1])
    assert in_torch(f"1,1,{5 + lacking}", [layer]).shape == (1, 1, 1)
    with pytest.raises(RuntimeError):
        in_torch(f"1,1,{4 + lacking}", [layer])


def test_the_effective_kernel_is_set_against_the_padded_length():
    problem = rejection("1,1,8", ["conv:k5,d3,p1"]).problem
    assert "effective kernel 13 (kernel 5, dilation 3)" in problem
    assert "padded length 10" in problem


@pytest.mark.parametrize(
    ("shape", "layers", "shapes", "fix"),
    [
        (
            "N,3,8",
            "conv:4,k1 add:from=-1+input",
            "N×4×8 and N×3×8",
            "put Conv1d(3, 4, 1) between input",
        ),
        ("N,3,8", "conv:k3 add:from=-1+input", "N×3×6 and N×3×8", "set padding=1 in conv1"),
        ("N,3,9", "maxpool:2 upsample:2 add:from=input", "N×3×8 and N×3×9", "crop_like"),
        ("N,8,3", "linear:4 add:from=-1+input", "N×8×4 and N×8×3", "Linear"),
        ("N,8,3", "linear:4 cat:from=-1+input", "N×8×4 and N×8×3", "set dim=2"),
    ],
)
def test_a_merge_shows_both_shapes(shape, layers, shapes, fix):
    error = rejection(shape, [layers])
    assert shapes in error.problem
    assert fix in error.fix


@pytest.mark.parametrize(
    ("shape", "layers", "fix"),
    [
        ("N,30", "conv:4,k3", "put unsqueeze(1) before it"),
        ("N,4,6,6", "view(2, 72)", "write N for the batch"),
        ("N,4,1,1", "squeeze()", "name the other axes"),
    ],
)
def test_a_need_for_the_batch_size_names_the_likely_mistake(shape, layers, fix):
    with pytest.raises(convcalc.SpecError, match="needs the batch size") as caught:
        convcalc.analyze([layers], input=shape)
    assert fix in caught.value.fix


MODELS = """
import torch, torch.nn as nn, torch.nn.functional as F

class Digits(nn.Module):  # for 32 by 32
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)
        self.head = nn.Linear(400, 9)
    def body(self, x):
        return F.max_pool2d(self.second(F.max_pool2d(self.first(x), 2)), 2)
    def forward(self, x):
        return self.head(self.body(x).view(-1, 400))

class UNet(nn.Module):
    def forward(self, x):
        skips = [x := F.max_pool2d(x, 2) if level else x for level in range(5)]
        for skip in reversed(skips[:-1]):
            x = torch.cat([F.interpolate(x, scale_factor=2), skip], 1)
        return x

class OneNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 5, 1), nn.BatchNorm1d(2)
    def forward(self, x):
        return self.norm(self.conv(self.norm(x)))
"""


def model(name):
    exec(MODELS, scope := {})
    return scope[name]()


def details(network, shape):
    verdict = judge(lambda: convcalc.analyze(network, shape), ())
    return "\n".join(line for problem in verdict.problems for line in problem.lines())


@pytest.mark.parametrize("shape", [(4, 3, 64, 64), (25, 3, 28, 28), (2, 3, 52, 52)])
def test_a_view_for_another_size_gets_a_flatten_whether_it_fails_or_changes_the_batch(shape):
    digits = model("Digits")
    features = digits.body(torch.ones(shape)).flatten(1).size(1)
    printed = details(digits, shape)
    assert f"fix: replace it with x.flatten(1), and set in_features={features} in head" in printed
    assert printed.count("fix:") == 1
    if shape[0] == 4:
        assert "built for 32×32" in printed
    else:
        assert f"batch of {len(digits(torch.ones(shape)))} where the input has" in printed


@pytest.mark.parametrize(
    "layers", ["linear:8 reshape(-1, 8) linear:2", "reshape(-1, 6) linear:2", "reshape(2, 2, -1)"]
)
def test_a_batch_that_is_folded_or_split_on_purpose_gets_no_warning(layers):
    assert "changed-batch" not in details([layers], (4, 5, 6))


def test_a_model_whose_branches_miss_is_told_the_nearest_sizes():
    unet, works = model("UNet"), []
    for size in range(96, 113):
        with suppress(RuntimeError):
            works.append(unet(torch.ones(1, 1, size, size)).size(-1))
    sizes = " and ".join(f"{size}×{size}" for size in works)
    assert details(unet, (1, 1, 100, 100)).endswith(f"the nearest sizes that work are {sizes}")


class Attends(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.mask = torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0), None

    def forward(self, x):
        return self.block(x, self.mask)


def test_attention_in_code_is_given_a_mask_and_not_an_argument_that_torch_lacks():
    attends, x = Attends(), torch.randn(6, 1, 4, requires_grad=True)
    with pytest.raises(AssertionError, match="call block with the mask") as caught:
        convcalc.analyze(attends, x.shape).expect("causal")
    attends.mask = eval(str(caught.value).partition("the mask ")[2], {"nn": torch.nn, "length": 6})
    attends(x)[2, 0, 0].backward()
    assert x.grad[2].any() and not x.grad[3:].any()


def test_a_module_that_is_called_twice_is_not_just_resized():
    assert "a module of its own, and set num_features=5" in details(model("OneNorm"), (2, 2, 4))


def test_no_size_is_named_that_would_work_only_by_chance():
    head = "Conv2d(3, 6, 5) maxpool:2 conv:16,k5 maxpool:2 flatten Linear(400, 10)"
    assert details([head], (1, 3, 1200, 800)).count("built for 32×32") == 1
    assert "works" not in details(["Conv2d(3, 6, 5) Linear(40, 10)"], (1, 3, 32, 32))
    assert "works" not in details(["conv:k3,s2,p1 add:from=input"], (1, 3, 32, 32))


@pytest.mark.parametrize(
    ("layers", "expected", "fix"),
    [
        ("conv:8,k5,s2,p2 convt:2,k5,s2,p2", "output=1,2,60", "set output_padding=1 in convt"),
        ("conv:k5,s3,causal", "lookahead=0", "set padding=0 in conv1, and put pad(2, 0) before"),
    ],
)
def test_a_failed_expectation_has_a_fix(cli, layers, expected, fix):
    result = cli("-i", "1,1,60", "-l", layers, "--expect", expected)
    assert (result.returncode, "fix: " in result.stderr, fix in result.stderr) == (1, True, True)
