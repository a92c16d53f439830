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


def crops_by_a_negative_end(x):
    """Where there is nothing to crop, it keeps nothing."""
    up = F.interpolate(F.avg_pool1d(F.pad(x, (0, 5)), 16, ceil_mode=True), scale_factor=16)
    return F.pad(x, (0, 5)) + up[..., : x.shape[2] + 5 - up.shape[2]]


def narrows(x):
    """Unlike a slice, it fails where the tensor is too short."""
    up = F.pad(F.interpolate(F.avg_pool1d(x, 7, 16), scale_factor=16), (0, 4))
    return up.narrow(2, 0, x.shape[2])


def scales_by_a_ratio(x):
    """The float rounds down to a step too few at some sizes, such as 59."""
    return x + F.interpolate(down(x), scale_factor=x.shape[2] / down(x).shape[2])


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


@pytest.mark.parametrize("size", [32, 70])
@pytest.mark.parametrize("function", [crops_by_a_negative_end, narrows, scales_by_a_ratio])
def test_code_that_fails_at_a_few_sizes_gets_no_rule_that_includes_them(function, size):
    solution = convcalc.solve(Wired(function), (1, 1, size))
    sizes = range(1, 65)
    working = [size for size in sizes if length(function, size)]
    assert working == [size for size in sizes if is_listed(solution.sizes[0], size)]


def test_padding_that_mixes_up_the_axes_gets_no_rule():
    def run(x):
        skip = F.avg_pool2d(x, 2)
        up = doubled(F.avg_pool2d(skip, 2))
        rows, columns = skip.shape[2] - up.shape[2], skip.shape[3] - up.shape[3]
        return skip + F.pad(up, (0, rows, 0, columns))

    with pytest.raises(RuntimeError):
        run(torch.ones(1, 1, 16, 18))
    assert convcalc.solve(Wired(run), (1, 1, 16, 16)).searched


def test_a_name_that_passes_to_another_layer_gets_no_formula():
    def run(x):
        return doubled(resizes_if_needed(x))

    solution = convcalc.solve(Wired(run), (1, 1, 32), layer="upsample2")
    assert solution.report["upsample2"].output[2] == 64 and solution.formula == [None]


def test_positions_that_are_flattened_and_restored():
    def run(x, conv):
        batch, channels, height, width = (x := conv(x)).shape
        return x.view(batch, channels, height * width).softmax(2).view(x.shape)

    solution = convcalc.solve(Wired(run, nn.Conv2d(1, 2, 3)), (1, 1, 16, 16))
    assert (solution.formula, solution.min_size) == (["H - 2", "W - 2"], [3, 3])
