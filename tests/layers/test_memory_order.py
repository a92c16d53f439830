"""LocalResponseNorm takes a view of its input, so torch rejects some orders of axes in memory."""

from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convcalc import ShapeError, SpecError, analyze
from convcalc.layers import BY_NAME

CASES = 500


def test_the_fix_for_frames_before_a_response_norm_works():
    with pytest.raises(ShapeError) as caught:
        analyze(["frames(-3,2,1)", "LocalResponseNorm(1)"], (2, 3, 4, 5))
    assert "Flatten(3)" in caught.value.fix
    x = F.local_response_norm(torch.ones(2, 3, 4, 5).unfold(-3, 2, 1).flatten(3), 1)
    fixed = ["frames(-3,2,1)", "Flatten(3)", "LocalResponseNorm(1)"]
    assert analyze(fixed, (2, 3, 4, 5)).output == x.shape


@pytest.mark.parametrize(
    ("shape", "layers"), [("2,3,4,5", "frames(-3,2,1) relu"), ("2,3,4,5,6", "transpose(3,4) PReLU")]
)
def test_verification_confirms_the_rejection(cli, shape, layers):
    result = cli("-i", shape, "-l", f"{layers} LocalResponseNorm(1)", "--verify")
    assert result.returncode == 1 and "torch rejects it too" in result.stdout + result.stderr


def test_frames_behind_a_convolution_are_not_said_to_fit(cli):
    with pytest.raises(RuntimeError, match="view"):
        F.local_response_norm(nn.Conv2d(3, 3, 1)(torch.ones(2, 3, 4, 5)).unfold(-3, 2, 1), 1)
    result = cli("-i", "2,3,4,5", "-l", "conv:k1 frames(-3,2,1) LocalResponseNorm(1)")
    assert result.returncode == 2 and "cannot tell" in result.stderr


POINTWISE = sorted(
    {layer.name for layer in BY_NAME.values() if layer.pointwise} - {"Threshold", "Dropout1d"}
)


def step(rng, x, train):
    """A layer, what it makes of `x`, and whether convcalc still knows the order after it."""
    axis, order = rng.randrange(x.dim()), rng.sample(range(x.dim()), x.dim())
    size, stride, name = rng.randint(1, x.size(axis)), rng.randint(1, 2), rng.choice(POINTWISE)
    return rng.choice(
        [
            (f"permute({order})", x.permute(order), True),
            (f"frames({axis}, {size}, {stride})", x.unfold(axis, size, stride), False),
            (f"unsqueeze({axis})", x.unsqueeze(axis), False),
            (name, getattr(nn, name)().train(train)(x), name in ("Tanh", "ReLU", "PReLU")),
            ("Softmax(1)", x.softmax(1), False),
        ]
    )


@pytest.mark.filterwarnings("ignore:dropout")
def test_rejections_are_torchs():
    rejected = 0
    for seed in range(CASES):
        rng = Random(seed)
        shape, train = [rng.randint(1, 5) for _ in range(rng.randint(4, 5))], rng.random() < 0.5
        x, layers, known = torch.ones(shape), [], True
        for _ in range(rng.randint(1, 3)):
            layer, x, keeps = step(rng, x, train)
            layers.append(layer)
            known &= keeps
        spec = {"input": shape, "layers": [*layers, "LocalResponseNorm(2)"], "train": train}
        try:
            expected = F.local_response_norm(x, 2).shape
        except RuntimeError:
            if known:
                rejected += 1
                with pytest.raises(ShapeError, match="in memory"):
                    analyze(spec)
            else:
                with pytest.raises((ShapeError, SpecError), match="in memory"):
                    analyze(spec)
        else:
            try:
                assert analyze(spec).output == expected, spec
            except SpecError as refusal:
                assert not known and "cannot tell" in refusal.problem, spec
    assert rejected > CASES / 100
