"""Models that take a size from another tensor, against real torch at every size."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import convcalc
from tests.solver.models import Wired


def down(x):
    return F.avg_pool1d(x, 3, 2)


def doubled(x):
    return F.interpolate(x, scale_factor=2)


def resizes(x):
    skip = down(x)
    return skip + F.interpolate(down(down(skip)), size=skip.shape[2:], mode="linear")


def resizes_if_needed(x):
    up = doubled(F.max_pool1d(x, 2))
    return x + (up if up.shape == x.shape else F.interpolate(up, size=x.shape[2:]))


def crops(x):
    up = doubled(down(down(x)))
    start = (x.shape[2] - up.shape[2]) // 2
    return up + x[..., start : start + up.shape[2]]


def pads(x):
    up = doubled(down(x))
    gap = x.shape[2] - up.shape[2]
    return x + F.pad(up, (gap // 2, gap - gap // 2))


def needs_even_sizes(x):
    return resizes(x + doubled(F.max_pool1d(x, 2, ceil_mode=True)))


def rounds_elsewhere(x):
    """Its size is that of the pool on all but 2 of 16 remainders."""
    return F.interpolate(F.avg_pool1d(x, 16), size=(x.shape[2] + 2) // 16)


def caps_its_size(x):
    return F.interpolate(down(x), size=min(x.shape[2], 5000))


def length(function, size):
    try:
        return function(torch.ones(1, 1, size)).shape[2]
    except RuntimeError:
        return None


@pytest.mark.parametrize("size", [32, 46])
@pytest.mark.parametrize("function", [resizes, resizes_if_needed, crops, pads, needs_even_sizes])
def test_the_rule_and_the_formula_hold(function, size):
    solution = convcalc.solve(Wired(function), (1, 1, size))
    assert not solution.searched
    lengths = {size: length(function, size) for size in range(1, 150)}
    working = [size for size, found in lengths.items() if found]
    assert working == [size for size in lengths if is_listed(solution.sizes[0], size)]
    assert all(eval(solution.formula[0], {"L": size}) == lengths[size] for size in working)


def is_listed(stretches, size):
    return any(
        one["from"] <= size <= (one["to"] or size)
        and any(first <= size % one["period"] <= last for first, last in one["remainders"])
        for one in stretches
    )


@pytest.mark.parametrize("function", [rounds_elsewhere, caps_its_size])
def test_a_size_that_only_looks_like_a_tensors_gets_no_formula(function):
    solution = convcalc.solve(Wired(function), (1, 1, 32))
    assert solution.searched and solution.formula == [None]
    assert "as far as tried" in solution.rule[0]


def test_positions_that_are_flattened_and_restored():
    def run(x, conv):
        batch, channels, height, width = (x := conv(x)).shape
        return x.view(batch, channels, height * width).softmax(2).view(x.shape)

    solution = convcalc.solve(Wired(run, nn.Conv2d(1, 2, 3)), (1, 1, 16, 16))
    assert (solution.formula, solution.min_size) == (["H - 2", "W - 2"], [3, 3])
