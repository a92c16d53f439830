"""What each output of a random operator reads, against onnxruntime."""

import random

import numpy as np
import onnxruntime
import pytest

import convcalc
from tests.readers.onnx.building import node, save

AUTO_PADS = ("NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


def sliding(rng, dilates=True):
    kernel, auto_pad = rng.randint(1, 4), rng.choice(AUTO_PADS)
    settings = {"kernel_shape": [kernel], "strides": [rng.randint(1, 3)], "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        settings["pads"] = [rng.randrange(kernel), rng.randrange(kernel)]
        settings["dilations"] = [rng.randint(1, 2) if dilates else 1]
    return settings


def conv(rng, size):
    settings = sliding(rng)
    return node("Conv", "x,w", **settings), {"w": np.ones((1, 1, *settings["kernel_shape"]))}


def transposed(rng, size):
    settings = sliding(rng)
    (kernel,), (stride,) = settings["kernel_shape"], settings["strides"]
    if settings["auto_pad"].startswith("SAME"):  # runtimes differ where there is nothing to crop
        settings["kernel_shape"] = [kernel := max(kernel, stride)]
    elif settings["auto_pad"] == "NOTSET" and rng.random() < 0.3:
        del settings["pads"]
        settings["output_shape"] = [(size - 1) * stride + kernel - rng.randrange(3)]
    else:
        settings["output_padding"] = [rng.randrange(stride)]
    return node("ConvTranspose", "x,w", **settings), {"w": np.ones((1, 1, kernel))}


def pool(rng, size):
    settings = sliding(rng)
    if settings["auto_pad"].startswith("SAME"):
        settings["strides"] = [min(*settings["strides"], *settings["kernel_shape"])]
    settings["ceil_mode"] = int(settings["auto_pad"] == "NOTSET" and rng.random() < 0.5)
    return node(rng.choice(("MaxPool", "AveragePool", "LpPool")), "x", **settings), {}


def resize(rng, size):
    placings = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    settings = {
        "mode": rng.choice(("nearest", "nearest", "linear")),
        "coordinate_transformation_mode": rng.choice((*placings, "half_pixel_symmetric")),
        "nearest_mode": rng.choice(("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    }
    if rng.random() < 0.5:
        scale = rng.choice((0.25, 0.5, 2.0, 4.0))
        return node("Resize", "x,,s", **settings), {"s": [1, 1, scale]}
    # Sizes at which floats are exact: runtimes differ on a sample halfway between two inputs.
    aligned = settings["coordinate_transformation_mode"] == "align_corners"
    sizes = (5, 9, 33) if aligned or settings["mode"] == "linear" else (2 * size, 4 * size)
    return node("Resize", "x,,,s", **settings), {"s": [1, 1, rng.choice(sizes)]}


def pad(rng, size):
    mode = rng.choice(("constant", "reflect", "edge", "wrap"))
    before, after = (rng.randint(-2 * (mode == "constant"), 4) for _ in range(2))
    return node("Pad", "x,p", mode=mode), {"p": [0, 0, before, 0, 0, after]}


def slicing(rng, size):
    start, stop, step = rng.choice((0, 1, 3, -7)), rng.choice((-1, 8, 2**62)), rng.randint(1, 3)
    if rng.random() < 0.4:
        start, stop, step = stop, rng.choice((0, -(2**62), 2**63 - 1)), -step
    return node("Slice", "x,a,b,c,d"), {"a": [start], "b": [stop], "c": [-1], "d": [step]}


def gather(rng, size):
    return node("Gather", "x,i", axis=2), {"i": sorted(rng.sample(range(-size, 0), 6))}


@pytest.mark.parametrize("draw", [conv, transposed, pool, resize, pad, slicing, gather])
def test_each_output_reads_what_it_does_in_onnxruntime(draw, tmp_path):
    exact, seeds = 0, range(150 if draw is resize else 60)
    for seed in seeds:
        rng = random.Random(seed)
        size = rng.randint(9, 14)
        made, constants = draw(rng, size)
        path = save(tmp_path / f"{seed}.onnx", [made], [1, 1, size], **constants)
        session = onnxruntime.InferenceSession(path)
        pulses = np.eye(size, dtype=np.float32).reshape(size, 1, 1, size)
        read = np.array([session.run(None, {"x": x})[0][0, 0] for x in pulses]).T > 1e-5
        report = convcalc.analyze(path, layout="NCT")
        assert report.output == (1, 1, len(read)), (made, constants)
        for output, row in enumerate(read if report.exact else ()):
            assert report.reads([output]) == [np.flatnonzero(row).tolist()], (made, constants, size)
        exact += report.exact
    assert exact > 0.9 * len(seeds)
