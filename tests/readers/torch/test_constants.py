"""What a recording says about tensors that do not depend on the input."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convcalc.readers.origin import Overrides
from convcalc.readers.torch import Model, load_model
from convcalc.writers import convert
from tests.readers.torch.models import Net


def constants(model, shape=(1, 2, 5, 7), compute=False):
    nodes = Model(model).graph(Overrides(shape, real_values=compute)).nodes[1:]
    return [node for node in nodes if node.layer.name in ("constant", "expand")]


def arguments(*more, **options):
    return [dict(node.args) for node in constants(*more, **options)]


def test_equal_elements_give_a_value():
    model = Net(lambda m, x: x + torch.full_like(x, 0.5))
    assert arguments(model) == [{"shape": (1, 2, 5, 7), "value": 0.5}]
    huge = (1, 2, 10**5, 10**5)
    assert arguments(model, huge) == [{"shape": huge, "value": 0.5}]


def test_a_constant_keeps_only_the_axes_along_which_it_varies():
    model = Net(lambda m, x: x + torch.arange(5.0).view(5, 1).repeat(len(x), 2, 1, 7))
    assert arguments(model) == [{"shape": (1, 1, 5, 1)}, {"sizes": (1, 2, 5, 7)}]


def test_a_constant_repeated_along_a_free_batch():
    model = Net(lambda m, x: x + torch.arange(7.0).repeat(len(x), 1))
    assert arguments(model, ("N", 7)) == [{"shape": (1, 7)}, {"sizes": ("N", 7)}]


def test_weights_that_start_equal_still_vary():
    model = Net(
        lambda m, x: x + F.interpolate(m.places, x.shape[2:]),
        places=nn.Parameter(torch.zeros(1, 2, 3, 3)),
    )
    assert arguments(model) == [{"shape": (1, 2, 5, 7)}]


@pytest.mark.parametrize("compute", [False, True])
def test_a_constant_is_read_before_it_is_written_to(compute):
    def forward(m, x):
        padded = x.new_zeros(1, 2, 5, 9)
        padded[..., 2:] = x
        return padded

    assert arguments(Net(forward), compute=compute) == [{"shape": (1, 2, 5, 9), "value": 0}]


def test_checksums_tell_whether_a_constant_follows_the_size():
    def checksums(function):
        model = Net(lambda m, x: x + function(x).view(2, 1, 1))
        return {constants(model, (1, 2, side, side))[0].checksum for side in (5, 6)}

    assert len(checksums(lambda x: torch.arange(2.0))) == 1
    assert len(checksums(lambda x: torch.arange(2.0) / x.size(2))) == 2


@pytest.mark.parametrize("value", [0, -0.25, -torch.inf])
def test_the_value_survives_a_spec_and_torch_code(value, tmp_path):
    model = Net(lambda m, x: torch.cat([torch.full_like(x, value), x], -1))
    spec, code = tmp_path / "made.yaml", tmp_path / "made.py"
    spec.write_text(convert(model, "yaml", (1, 2, 3)))
    code.write_text(convert(spec, "torch"))
    x = torch.rand(1, 2, 3)
    assert torch.equal(load_model(f"{code}:Net").module(x), model(x))
