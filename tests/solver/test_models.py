"""Models, whose recordings hold for one size only."""

import pytest
import torch

import convcalc
from convcalc.solver.nearest import nearest_sizes
from tests.solver.models import Asserts, LeNet, Resizes, Skips

NAMED = ("min_size", "max_size", "below", "above", "nearest", "lossless_size", "proportional_size")


def runs(model, size):
    try:
        return model(torch.ones(1, 1, *size)).numel() > 0
    except (RuntimeError, AssertionError):
        return False


@pytest.mark.parametrize(
    ("kind", "size", "expected", "searched"),
    [
        (LeNet, (28, 28), {"min_size": [32, 32], "max_size": [35, 35], "coupled": True}, False),
        (Skips, (35, 52), {"below": [32, 48], "above": [40, 56], "formula": ["H", "W"]}, False),
        (Skips, None, {"rule": ["multiples of 8, from 8"] * 2, "align": [8, 8]}, False),
        (Resizes, (35, 52), {"min_size": [8, 8], "fits": True, "formula": ["H", "W"]}, False),
        (Resizes, (32, 32), {"min_size": [8, 8], "max_size": [None, None]}, False),
        (Asserts, (33,), {"min_size": [10], "below": [30], "above": [35]}, True),
        (Asserts, (30,), {"rule": ["multiples of 5, from 10 (as far as tried)"]}, True),
    ],
)
def test_each_size_named_was_run(kind, size, expected, searched):
    model = kind()
    solution = convcalc.solve(model, size=size)
    assert {key: getattr(solution, key) for key in expected} == expected
    assert bool(solution.searched) == searched
    for point in filter(all, (getattr(solution, key) for key in NAMED)):
        assert point in solution.confirmed and runs(model, point)
    assert not runs(model, [side - 1 for side in solution.min_size])


@pytest.mark.parametrize(("kind", "least", "most"), [(Skips, 40, 40), (Resizes, 40, 40)])
def test_a_wanted_output(kind, least, most):
    solution = convcalc.solve(kind(), size=32, output=40)
    assert (solution.min_size, solution.max_size) == ([least] * 2, [most] * 2)


def test_an_error_names_the_nearest_sizes_of_a_model():
    with pytest.raises(convcalc.ShapeError) as raised:
        convcalc.analyze(Skips(), size=(35, 52))
    assert nearest_sizes(raised.value.report.network).endswith("32×48 and 40×56")
    for size in ((32, 48), (40, 56)):
        Skips()(torch.zeros(1, 1, *size))


class PoolsWithIndices(torch.nn.MaxPool1d):
    def forward(self, x):
        return torch.nn.functional.max_pool1d(x, self.kernel_size, return_indices=True)


def test_the_indices_of_a_max_pool_have_no_halo():
    model, x = PoolsWithIndices(2), torch.rand(1, 1, 32)
    assert not torch.equal(model(x)[1][..., 8:], model(x[..., 16:])[1])
    assert convcalc.solve(model, (1, 1, 32)).to_dict()["halo"] == [None]
