"""The fix for a layer that does not fit: it says the right thing, and following it works."""

import re

import pytest
import torch

import convcalc
from convcalc.layers import find
from tests.layers.oracle.running import parsed, run

CONV = "Conv2d(3, 64, 3, padding=1)"


def rejection(shape, layers):
    with pytest.raises(convcalc.ShapeError) as caught:
        convcalc.analyze(layers, input=shape)
    return caught.value


def followed(layers, error):
    """The layers after doing just what the fix says."""
    name, values, keywords = parsed(layers[error.index])
    names = [param.name for param in find(name).params]
    arguments = dict(zip(names, values, strict=False)) | keywords
    arguments |= dict(re.findall(r"set (\w+)=(\[.*\]|\d+)", error.fix))
    name = next(iter(re.findall(r"use (\w+[123]d)", error.fix)), name)
    before = re.findall(r"\w+\(.*?\)", "".join(re.findall("put (.*) before it", error.fix)))
    changed = f"{name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"
    return [*layers[: error.index], *before, changed, *layers[error.index + 1 :]]


def in_torch(shape, layers):
    x = torch.ones([5 if size == "N" else int(size) for size in shape.split(",")])
    for text in layers:
        if text.startswith("permute"):
            x = x.permute(parsed(text)[1])
        else:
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
        ("8,30", ["Linear(30, 64)", "Conv1d(64, 3, 1)"], "put unsqueeze(2) before it"),
        ("8,30", ["Linear(30, 64)", "Conv1d(1, 3, 3)"], "put unsqueeze(1) before it"),
        ("N,30", ["Linear(30, 64)", "ConvTranspose2d(64, 3, 4)"], "unsqueeze(2) unsqueeze(2)"),
        ("8,30", ["Linear(30, 64)", "BatchNorm2d(64)"], "use BatchNorm1d"),
        ("8,3,32", ["BatchNorm2d(3)"], "use BatchNorm1d"),
        ("N,3,8,8", [CONV, "BatchNorm1d(64)"], "use BatchNorm2d"),
        ("N,3,8,8", ["Conv1d(3, 4, 3)"], "use Conv2d"),
        ("8,3,32", [CONV], "use Conv1d"),
    ],
)
def test_following_the_fix_makes_torch_run(shape, layers, fix):
    with pytest.raises((RuntimeError, ValueError)):
        in_torch(shape, layers)
    error = rejection(shape, layers)
    assert fix in error.fix
    mended = followed(layers, error)
    output = [5 if size == "N" else size for size in convcalc.analyze(mended, input=shape).output]
    assert output == list(in_torch(shape, mended).shape)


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
    lacking = int(re.search(r"(\d+) longer", rejection("1,1,5", [layer]).fix)[1])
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
        ("N,3,8", "conv:4,k1 add:from=-1+input", "N×4×8 and N×3×8", "kernel-1 convolution"),
        ("N,3,8", "conv:k3 add:from=-1+input", "N×3×6 and N×3×8", "crop_like"),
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


def test_a_torch_type_with_no_rule_is_not_taken_for_a_typo():
    with pytest.raises(convcalc.SpecError) as caught:
        convcalc.analyze(["MaxUnpool2d(2)"], input="1,1,4,4")
    assert "ConvTranspose" in caught.value.fix
