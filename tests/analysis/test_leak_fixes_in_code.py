"""Fixes for leaks that depend on how a module is called, applied as worded in real torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convcalc


class Calling(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def advice(model, shape=(1, 4, 24), layout="NCT"):
    with pytest.raises(AssertionError) as caught:
        convcalc.analyze(model, shape, layout=layout).expect(causal=True)
    return str(caught.value)


def test_the_first_call_of_a_shared_layer_needs_its_own_module():
    shared = Calling(lambda m, x: x + m.a(m.a(x)), a=nn.Conv1d(4, 4, 3, padding=1))
    assert "a module of its own, set padding=0, and put F.pad(x, (2, 0))" in advice(shared)
    mended = Calling(lambda m, x: x + m.a(m.b(F.pad(x, (2, 0)))), a=shared.a, b=nn.Conv1d(4, 4, 3))
    assert mended(torch.randn(1, 4, 24)).shape == (1, 4, 24)


@pytest.mark.parametrize("shift", [-1, 1])
def test_no_edit_is_offered_for_a_part_of_a_roll(shift):
    text = advice(Calling(lambda m, x: x + x.roll(shift, -1)))
    assert "a roll wraps" in text and "F.pad" not in text


def test_a_first_state_follows_the_directions():
    def model(directions):
        gru = nn.GRU(4, 5, batch_first=True, bidirectional=directions == 2)
        return Calling(lambda m, x: m.gru(x, torch.zeros(directions, 1, 5))[0], gru=gru)

    assert "needs half as many rows" in advice(model(2), (1, 24, 4), "NTC")
    assert model(1)(torch.randn(1, 24, 4)).shape == (1, 24, 5)


def test_an_output_size_follows_the_padding():
    up = nn.ConvTranspose1d(4, 4, 3, 2, 1)
    assert "must grow by the padding at both ends" in advice(
        Calling(lambda m, x: m.up(x[..., ::2], output_size=[24]), up=up)
    )
    mended = nn.ConvTranspose1d(4, 4, 3, 2)(torch.randn(1, 4, 12), output_size=[24 + 2])
    assert F.pad(mended, (0, -2)).shape == (1, 4, 24)
