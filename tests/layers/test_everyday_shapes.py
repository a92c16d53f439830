"""Worked examples: shapes, weights and states, and the layout that is inferred."""

import pytest

import convcalc

BIDIRECTIONAL = "Conv1d(40, 64, 5, 2) transpose(1, 2) LSTM(64, 128, 2, bidirectional=True"
PROJECTED = "LSTM(4, 6, 2, bidirectional=True, proj_size=3, batch_first=True)"


def analyze(shape, layers, **options):
    return convcalc.analyze([layers], input=shape, **options)


@pytest.mark.parametrize(
    ("shape", "layers", "output"),
    [
        ("1,1,5", "conv:k3", (1, 1, 3)),
        ("2,5,3", "transpose(1, 2) Conv1d(3, 4, 3)", (2, 4, 3)),
        ("2,5,3", "reshape(2, 3, 5) Conv1d(3, 4, 3)", (2, 4, 3)),
        ("3,5", "Conv1d(3, 4, 3)", (4, 3)),
        ("1,1,8", "conv:k3", (1, 1, 6)),
        ("1,1,8", "conv:k3,s2", (1, 1, 3)),
        ("1,1,8", "conv:k3,p1", (1, 1, 8)),
        ("1,1,8", "conv:k3,d2", (1, 1, 4)),
        ("1,1,8", "conv:k3,same", (1, 1, 8)),
        ("1,1,5", "pad(4, 0) conv:k3,d2", (1, 1, 5)),
        ("1,1,16,16", "conv:k3,p1", (1, 1, 16, 16)),
        ("1,1,16,16", "conv:k3,s2", (1, 1, 7, 7)),
        ("1,1,10,10", "conv:k5,p2", (1, 1, 10, 10)),
        ("16,3,32,32", "Conv2d(3, 64, 3, padding=1) MaxPool2d(2)", (16, 64, 16, 16)),
        ("16,3,32,32", "Conv2d(3, 64, 3, stride=2, padding=1)", (16, 64, 16, 16)),
        ("3,10,1", "RNN(1, 4, batch_first=True) select(1)", (3, 4)),
        ("1,3,8,8", "gap BatchNorm2d(3)", (1, 3, 1, 1)),
        ("1,1,28,28", "conv:6,k5 maxpool:2 conv:16,k5 maxpool:2 flatten", (1, 256)),
        ("1,1,32,32", "conv:6,k5 maxpool:2 conv:16,k5 maxpool:2 flatten", (1, 400)),
        ("1,1,50,37", "conv:6,k5 maxpool:2 conv:16,k5 maxpool:2 flatten", (1, 864)),
        ("N,4,36,36", "conv:32,k8,s4 conv:64,k4,s2 conv:64,k3", ("N", 64, 1, 1)),
    ],
)
def test_output(shape, layers, output):
    assert tuple(analyze(shape, layers).output) == output


@pytest.mark.parametrize(
    ("shape", "layers", "train"),
    [
        ("1,1,8", "conv:k9", False),
        ("1,1,8", "conv:k3,s2,same", False),
        ("1,2,4", "Conv1d(2, 3, 2, groups=2)", False),
        ("1,3,4", "Conv1d(3, 4, 2, groups=2)", False),
        ("1,3,8,8", "gap BatchNorm2d(3)", True),
        ("N,4,35,35", "conv:32,k8,s4 conv:64,k4,s2 conv:64,k3", False),
    ],
)
def test_rejected(shape, layers, train):
    with pytest.raises(convcalc.ShapeError):
        analyze(shape, layers, train=train)


@pytest.mark.parametrize(
    ("layer", "weight"),
    [
        ("Conv1d(2, 2, 2)", (2, 2, 2)),
        ("Conv1d(2, 2, 2, groups=2)", (2, 1, 2)),
        ("Conv1d(2, 4, 2, groups=2)", (4, 1, 2)),
    ],
)
def test_grouped_weights(layer, weight):
    assert tuple(analyze("1,2,4", layer)[0].weights["weight"]) == weight


@pytest.mark.parametrize(
    ("shape", "layers", "output", "states"),
    [
        ("10,3,1", "RNN(1, 4)", (10, 3, 4), [(1, 3, 4)]),
        ("3,10,1", "RNN(1, 4, batch_first=True)", (3, 10, 4), [(1, 3, 4)]),
        ("8,40,100", BIDIRECTIONAL + ", batch_first=True)", (8, 48, 256), [(4, 8, 128)] * 2),
        ("8,40,100", BIDIRECTIONAL + ")", (8, 48, 256), [(4, 48, 128)] * 2),
        ("7,5,4", PROJECTED, (7, 5, 6), [(4, 7, 3), (4, 7, 6)]),
        ("5,4", PROJECTED, (5, 6), [(4, 3), (4, 6)]),
    ],
)
def test_states(shape, layers, output, states):
    last = analyze(shape, layers)[-1]
    assert (tuple(last.output), list(map(tuple, last.state.values()))) == (output, states)


@pytest.mark.parametrize(
    ("shape", "layers", "layout"),
    [
        ("8,3,32,32", "relu", "NCHW"),
        ("2,5,3", "transpose(1, 2) Conv1d(3, 4, 3)", "NLC"),
        ("8,32,32,3", "permute(0, 3, 1, 2) conv:4,k3", "NHWC"),
        ("3,5", "Conv1d(3, 4, 3)", "CL"),
        ("3,32,32", "MaxPool2d(2) unsqueeze(0) conv:4,k3", "CHW"),
        ("10,3,1", "RNN(1, 4)", "LNC"),
        ("100,8,4", "linear:3 lstm:4", "LNC"),
        ("10,3", "rnn:4", "LC"),
        ("8,1,28,28", "flatten linear:10", "NCHW"),
        ("8,784", "linear:10", "NC"),
        ("8,100,4", "linear:3", "NLC"),
        ("8,100,3", "mean(1) linear:3", "NLC"),
        ("8,3,100", "mean(2) linear:3", "NCL"),
        ("N,100", "reshape(N, 100, 1, 1) convt:4,k4", "NC"),
        ("8,100", "unsqueeze(1) conv:4,k3", "NL"),
        ("1,100", "reshape(1, 1, -1) conv:4,k3", "NL"),
        ("100", "unsqueeze(0) Conv1d(1, 4, 3)", "L"),
        ("8,40,100", "unsqueeze(1) conv:4,k3", "NHW"),
        ("8,100", "Embedding(10, 4) linear:3", "NL"),
        ("8,100", "Embedding(10, 4) transpose(1, 2) conv:4,k3", "NL"),
        ("100,8", "Embedding(10, 4) lstm:4", "LN"),
        # These first layers would run on either reading, so the convolution decides.
        ("8,100", "ReflectionPad1d(2) unsqueeze(1) conv:4,k3", "NL"),
        ("N,100", "LayerNorm(100) unsqueeze(1) conv:4,k3", "NL"),
        ("8,100,4", "LayerNorm(4) transpose(1, 2) conv:4,k3", "NLC"),
        # Frames folded into the batch.
        ("4,10,3,8,8", "flatten(0, 1) conv:4,k3", "NDCHW"),
        ("1,10,3,8,8", "flatten(0, 1) conv:4,k3", "NDCHW"),
        # Time is not the axis that was squeezed away.
        ("8,1,40,100", "squeeze(1) conv:4,k3", "NHCT"),
        ("8,1,28,28", "squeeze(1) lstm:4,batch_first", "NHTC"),
    ],
)
def test_inferred_layout(shape, layers, layout):
    assert analyze(shape, layers).layout == layout


def test_an_inferred_layout_reads_back():
    layout = analyze("2,3,4,5,6,7", "relu").layout
    assert len(analyze("2,3,4,5,6,7", "relu", layout=layout).rf) == 4
    layout = analyze("1,9,5,4,5", "mean((1, 4)) Conv2d(1, 1, 1)").layout
    assert analyze("1,9,5,4,5", "relu", layout=layout).layout == layout


def test_causality_is_judged_on_the_axis_that_the_layers_run_along():
    assert analyze("8,1,40,100", "squeeze(1) conv:4,k3,p1").causal is False
    assert analyze("8,1,40,100", "squeeze(1) conv:4,k3,causal").causal is True
