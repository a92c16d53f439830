"""Path counts against torch: with one channel and weights of one, a gradient counts the paths."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import convcalc

CASES = int(os.environ.get("CONVCALC_CASES", 150))


def summed(x, kernel, **settings):
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(kernel) - 1]
    return convolve(x, torch.ones(1, x.shape[1], *kernel, dtype=x.dtype), **settings)


def random_layer(rng, rank):
    """An entry of a spec, and the same layer in torch."""

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    kernel, stride, dilation, pad = each(1, 2, 3), each(1, 1, 2, 3), each(1, 1, 2), each(0, 1, 2)
    kind = rng.choice(["conv", "conv", "pool", "transposed", "nearest", "residual", "cat", "gate"])
    if kind == "conv":
        mode = rng.choice(["zeros", "reflect", "replicate", "circular"])
        sides = [amount for amount in reversed(pad) for _ in range(2)]
        return (
            f"Conv{rank}d(out_channels={rng.randint(1, 3)}, kernel_size={kernel}, stride={stride},"
            f" padding={pad}, dilation={dilation}, padding_mode={mode!r})",
            lambda x: summed(
                F.pad(x, sides, mode.replace("zeros", "constant")),
                kernel,
                stride=stride,
                dilation=dilation,
            ),
        )
    if kind == "pool":
        return f"MaxPool{rank}d({kernel}, {stride})", lambda x: summed(x, kernel, stride=stride)
    if kind == "transposed":
        spread = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
        return (
            f"ConvTranspose{rank}d(out_channels=2, kernel_size={kernel}, stride={stride})",
            lambda x: spread(x, torch.ones(1, 1, *kernel, dtype=x.dtype), stride=stride),
        )
    if kind == "nearest":
        return "Upsample(scale_factor=2)", lambda x: F.interpolate(x, scale_factor=2)
    if kind == "gate":
        return (
            {"branches": ["relu", "gap conv:k1 sigmoid"], "merge": "mul"},
            lambda x: x + x.sum(list(range(2, x.dim())), keepdim=True),
        )
    kernels = each(1, 3, 5), each(1, 3, 9)
    convs = [f"Conv{rank}d(kernel_size={kernel}, padding='same')" for kernel in kernels]
    if kind == "residual":
        return {"residual": convs[:1]}, lambda x: x + summed(x, kernels[0], padding="same")
    return (
        {"branches": convs, "merge": "cat"},
        lambda x: sum(summed(x, kernel, padding="same") for kernel in kernels),
    )


def dense(trace):
    counts = torch.zeros(trace.sizes, dtype=torch.float64)
    for point, count in trace.grid.items():
        counts[point] = count
    return counts


def assert_counts(report, function, rng):
    x = torch.zeros(1, 1, *report.input[2:], dtype=torch.float64, requires_grad=True)
    y = function(x)[0, 0]
    at = [rng.randrange(size) for size in y.shape]
    input_at = [rng.randrange(size) for size in x.shape[2:]]
    impulse = torch.zeros_like(x)
    impulse[(0, 0, *input_at)] = 1
    expected = [
        ({}, torch.autograd.grad(y.sum(), x, retain_graph=True)[0]),
        ({"at": at}, torch.autograd.grad(y[tuple(at)], x)[0]),
        ({"input_at": input_at}, function(impulse)),
    ]
    for request, measured in expected:
        trace = report.trace(**request, counts=True)
        assert torch.equal(dense(trace), measured[0, 0]), request
        assert trace.total == measured.count_nonzero(), request


def test_random_networks_count_as_torch_does():
    compared = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        rank = rng.choice([1, 1, 2, 2, 3])
        entries, functions = zip(
            *(random_layer(rng, rank) for _ in range(rng.randint(1, 5 - rank // 2 * rank // 2))),
            strict=True,
        )
        shape = [1, rng.randint(1, 2), *(rng.randint(4, 30 // rank) for _ in range(rank))]
        try:
            report = convcalc.analyze({"input": shape, "layers": list(entries)})
        except convcalc.ShapeError:
            continue

        def network(x, functions=functions):
            for function in functions:
                x = function(x)
            return x

        if torch.Size(report.output).numel() < 100_000:
            assert_counts(report, network, rng)
            compared += 1
    assert compared > CASES * 0.7


@pytest.mark.parametrize(
    ("layers", "function"),
    [
        (
            "conv:8,k3 pixelshuffle:2 conv:k2",
            lambda x: summed(F.interpolate(summed(x, (3, 3)), scale_factor=2), (2, 2)),
        ),
        (
            "pixelunshuffle:2 conv:5,k3",
            lambda x: summed(F.pixel_unshuffle(x, 2), (3, 3)),
        ),
        (
            "conv:6,k3,s2 flatten linear:4",
            lambda x: summed(x, (3, 3), stride=2).sum((2, 3), keepdim=True),
        ),
        (
            "conv:6,k3 flatten(2) transpose(1,2) linear:4",
            lambda x: summed(x, (3, 3)),
        ),
    ],
)
def test_channels_never_multiply_the_paths_through_a_reshape(layers, function):
    assert_counts(convcalc.analyze([layers], (1, 3, 10, 14)), function, random.Random(0))


def test_a_recurrence_has_one_path_to_each_earlier_step():
    report = convcalc.analyze(["conv:4,k2 transpose(1,2) gru:8,batch_first=true"], (1, 2, 21))
    assert_counts(report, lambda x: summed(x, (2,)).cumsum(-1), random.Random(1))


def test_five_inputs_lie_in_one_to_three_windows(cli):
    assert convcalc.analyze(["conv:7,k3"], (2, 3, 5)).trace(counts=True).counts == [1, 2, 3, 2, 1]
    result = cli("trace", "-i", "1,1,5", "-l", "conv:k3", "--counts")
    assert "paths  1 2 3 2 1" in result.stdout


@pytest.mark.parametrize(
    ("layers", "size", "limit"),
    [(["conv:k3"], 57_600_000, "additions"), (["conv:k3,p1"] * 700, 9, "2\\*\\*1000")],
)
def test_too_much_counting_is_refused(layers, size, limit):
    with pytest.raises(convcalc.SpecError, match=limit):
        convcalc.analyze(layers, size=size).trace(counts=True)
