"""Halos behind axis-wide layers, confirmed in torch with the whole input's statistics."""

from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import convcalc
from tests.solver.models import Resizes
from tests.solver.test_tiling import tiles_agree


class Net(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.first, self.down = nn.Conv1d(1, 4, 5, padding=2), nn.Conv1d(4, 4, 3, 2, 1)
        self.inner = nn.Conv1d(4, 4, 3, padding=2, dilation=2)
        self.up, self.last = nn.ConvTranspose1d(4, 4, 2, 2), nn.Conv1d(8, 1, 3, padding=1)
        self.mixer = mixer

    def forward(self, x):
        skip = self.mixer(self.first(x)).tanh()
        below = self.mixer(self.inner(self.mixer(self.down(skip)))).tanh()
        return self.last(torch.cat([skip, self.up(below)], 1))


def normalising(groups):
    def statistics(x):
        var, mean = torch.var_mean(x.reshape(len(x), groups, -1), 2, correction=0, keepdim=True)
        scale = (var + 1e-5).rsqrt().repeat_interleave(4 // groups, 1)
        return scale, -scale * mean.repeat_interleave(4 // groups, 1)

    return statistics


# Each layer, and the scale and shift that it amounts to on an input.
MIXERS = {
    "instance": (nn.InstanceNorm1d(4), normalising(4)),
    "group": (nn.GroupNorm(2, 4), normalising(2)),
    "excitation": (
        lambda x: x * F.adaptive_avg_pool1d(x, 1).sigmoid(),
        lambda x: (x.mean(2, keepdim=True).sigmoid(), 0),
    ),
}


@pytest.mark.parametrize("name", MIXERS)
def test_the_local_halo_is_enough_and_least_with_frozen_statistics(name):
    torch.manual_seed(0)
    layer, statistics = MIXERS[name]
    model = Net(layer)
    solution = convcalc.solve(model, (1, 1, 128))
    assert solution.halo == [None] and solution.get("halo") == [float("inf")]
    assert "differ by their statistics" in " ".join(str(solution).split())
    (align,), (before,) = solution.align, solution.get("local_halo_before")
    (after,) = solution.get("local_halo_after")
    x, frozen = torch.randn(2, 1, 128, dtype=torch.float64), []
    whole = model.double()(x)
    assert not tiles_agree(model, x, Fraction(1), 32, before, after)

    def noting(x):
        frozen.append(statistics(x))
        return layer(x)

    del model.mixer
    model.mixer = noting
    model(x)

    def run(x):
        left = iter(frozen)
        model.mixer = lambda x: x * (pair := next(left))[0] + pair[1]
        return model(x)

    assert torch.allclose(run(x), whole)
    assert tiles_agree(run, x, Fraction(1), 16 * align, before, after)
    assert not tiles_agree(run, x, Fraction(1), 16 * align, before - align, after)
    assert not tiles_agree(run, x, Fraction(1), 16 * align, before, after - align)

    x.requires_grad_()
    furthest = [
        int(torch.autograd.grad(run(x)[0, 0, at], x)[0][0, 0].nonzero().max()) - at
        for at in (64, 65)
    ]
    model.mixer = layer
    report = convcalc.analyze(model.float(), (1, 1, 128))
    assert report.get("local_lookahead") == [max(furthest)] and report.lookahead == [None]


def test_a_summary_has_no_local_halo():
    solution = convcalc.solve(["conv:4,k3", "groupnorm:2", "AdaptiveAvgPool1d(1)"], size=32)
    assert solution.local_halo == solution.align == solution.halo_at == [None]
    with pytest.raises(convcalc.SpecError, match="does not run along this axis"):
        solution.get("local_halo")


def test_a_nearby_size_with_a_halo_is_named():
    model = Resizes().double()
    solution = convcalc.solve(model, size=(35, 205))
    assert solution.halo == [None, None] and solution.halo_at == [40, 208]
    assert "the size 40×208 has a halo" in str(solution)
    halo = convcalc.solve(model, size=solution.halo_at).halo[1]
    x = torch.randn(1, 1, 40, 208, dtype=torch.float64)
    assert tiles_agree(model, x, Fraction(1), 48, halo, halo)
