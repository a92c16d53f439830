"""Solving and tiling where there are several inputs or outputs, held to real torch."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import convcalc

VOCODER = {
    "inputs": {"wave": [1, 1, 64], "mel": [1, 5, 16]},
    "layers": [
        "conv:4,k3,causal,from=wave,name=a",
        "conv:4,k5,same,from=mel upsample:4",
        "add:from=a,name=mix",
        "conv:4,k27,causal,from=a,name=wet",
    ],
    "outputs": {"audio": "mix", "wet": "wet"},
}


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv1d(1, 4, 3), nn.Conv1d(5, 4, 5, padding=2)
        self.c = nn.Conv1d(4, 4, 27)

    def forward(self, wave, mel):
        a = self.a(F.pad(wave, (2, 0)))
        return a + F.interpolate(self.b(mel), scale_factor=4), self.c(F.pad(a, (26, 0)))


def test_the_halo_covers_every_input_and_every_output():
    solution = convcalc.solve(VOCODER)
    (before,), (after,), (align,) = solution.halo_before, solution.halo_after, solution.align
    assert (align, solution.tiled_with) == (4, [{"mel": 0.25}])
    torch.manual_seed(0)
    model, wave, mel = Vocoder().double(), torch.randn(1, 1, 256), torch.randn(1, 5, 64)
    whole = model(wave.double(), mel.double())

    def tile_agrees(before, after, start=96, stop=160):
        first, end = start - before, stop + after
        parts = model(wave[..., first:end].double(), mel[..., first // 4 : end // 4].double())
        kept = [part[..., before : before + stop - start] for part in parts]
        return all(map(torch.allclose, kept, [output[..., start:stop] for output in whole]))

    assert tile_agrees(before, after)
    assert not tile_agrees(before - align, after) and not tile_agrees(before, after - align)
    by_mel = convcalc.solve(VOCODER, wrt="mel")
    assert (by_mel.halo_before, by_mel.halo_after) == ([before // 4], [after // 4])


def test_a_tied_input_is_named_with_shapes_that_work(cli):
    solution = convcalc.solve(VOCODER, wrt="mel")
    assert (solution.rule, solution.tied) == (["only 16"], ["wave"])
    Vocoder()(**{name: torch.zeros(shape) for name, shape in solution.tied_example.items()})
    spec = json.dumps(VOCODER)
    printed = cli("solve", "-", "--wrt", "mel", stdin=spec).stdout
    assert "only 16, with wave as given" in printed and "tied to that of wave" in printed
    result = cli("solve", "-", "--wrt", "mel", "--get", "max_size", stdin=spec)
    assert result.stdout == "16\n" and "tied to that of wave" in result.stderr


def conditioned(shape, *layers):
    first = "conv:4,k3,same,from=x,name=a"
    return {"inputs": {"x": [1, 1, 32], "y": shape}, "layers": [first, *layers]}


def test_an_input_without_positions_goes_whole_to_each_tile():
    solution = convcalc.solve(conditioned([1, 8], "linear:4,from=y unsqueeze:2 add:from=a"))
    assert (solution.rule, solution.tied) == (["any size from 1"], [])
    assert (solution.halo, solution.tiled_with) == ([1], [{}])


@pytest.mark.parametrize(
    ("shape", "layers", "reason"),
    [
        ([1, 1, 50], "conv:4,k3,from=y adaptiveavgpool:1 add:from=a", "the whole axis in y"),
        ([1, 1, 34], "conv:4,k3,from=y add:from=a", "y does not advance in proportion"),
        ([1, 1, 32], "conv:4,k3,same,from=y cat:from=a,dim=2", "depends on the whole size"),
    ],
)
def test_no_halo_is_given_that_the_second_input_would_break(shape, layers, reason):
    solution = convcalc.solve(conditioned(shape, layers))
    assert solution.halo == [None] and reason in solution.no_halo[0]


def test_history_needs_a_known_time_axis(cli):
    arguments = ("solve", "-i", "1,1,32,100", "-l", "pad:2,0,0,0 conv:k1x3", "--get", "history")
    result = cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--layout NCTW or --layout NCHT" in result.stderr
    assert cli(*arguments, "--layout", "NCHT").stdout == "none,2\n"


def test_a_model_is_tiled_as_its_spec_is():
    model = convcalc.solve(Vocoder(), [(1, 1, 64), (1, 5, 16)]).to_dict()
    spec = convcalc.solve(VOCODER).to_dict()
    for key in ("halo_before", "halo_after", "align", "tiled_with", "tied"):
        assert model[key] == spec[key]
