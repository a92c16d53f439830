"""LocalResponseNorm takes a view of its input, so torch rejects some orders of axes in memory."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

from convcalc import ShapeError, analyze


def test_the_fix_for_frames_before_a_response_norm_works():
    with pytest.raises(ShapeError) as caught:
        analyze(["frames(-3,2,1)", "LocalResponseNorm(1)"], (2, 3, 4, 5))
    assert "Flatten(3)" in caught.value.fix
    x = F.local_response_norm(torch.ones(2, 3, 4, 5).unfold(-3, 2, 1).flatten(3), 1)
    fixed = ["frames(-3,2,1)", "Flatten(3)", "LocalResponseNorm(1)"]
    assert analyze(fixed, (2, 3, 4, 5)).output == x.shape


def step(rng, x):
    axis, order = rng.randrange(x.dim()), rng.sample(range(x.dim()), x.dim())
    size, stride = rng.randint(1, x.size(axis)), rng.randint(1, 2)
    return rng.choice(
        [
            (f"permute({order})", x.permute(order)),
            (f"frames({axis}, {size}, {stride})", x.unfold(axis, size, stride)),
            (f"unsqueeze({axis})", x.unsqueeze(axis)),
            ("Tanh", x.tanh()),
            ("Softmax(1)", x.softmax(1)),
        ]
    )


@pytest.mark.parametrize("seed", range(100))
def test_rejections_are_torchs(seed):
    rng = Random(seed)
    shape = [rng.randint(1, 5) for _ in range(rng.randint(4, 5))]
    x, layers = torch.ones(shape), []
    for _ in range(rng.randint(1, 3)):
        layer, x = step(rng, x)
        layers.append(layer)
    try:
        expected = F.local_response_norm(x, 2).shape
    except RuntimeError:
        with pytest.raises(ShapeError, match="in memory"):
            analyze([*layers, "LocalResponseNorm(2)"], shape)
    else:
        assert analyze([*layers, "LocalResponseNorm(2)"], shape).output == expected
