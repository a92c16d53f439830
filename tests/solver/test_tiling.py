"""Halos, confirmed by running real torch layers tile by tile."""

from fractions import Fraction
from functools import partial

import pytest
import torch
from torch import nn

import convcalc
from tests.solver import networks
from tests.solver.networks import Network, seeds

LOCAL = (
    *[partial(networks.conv, modes=("zeros", "zeros", "reflect", "replicate"))] * 3,
    networks.pool,
    networks.transposed,
    partial(networks.resize, scales=(2, 4, 0.5)),
    networks.crop,
)


def tiles_agree(run, x, jump, tile, before, after):
    """Along the last axis. The last tile takes whatever is left."""
    whole, size = run(x), x.shape[-1]
    starts = range(0, size - tile + 1, tile)
    for start in starts:
        stop = size if start == starts[-1] else start + tile
        first = max(start - before, 0)
        part = run(x[..., first : stop + after])
        last = whole.shape[-1] if stop == size else int(stop / jump)
        wanted = whole[..., int(start / jump) : last]
        offset = int((start - first) / jump)
        got = None if part is None else part[..., offset : offset + wanted.shape[-1]]
        if got is None or got.shape != wanted.shape or not torch.allclose(got, wanted, 0, 1e-12):
            return False
    return True


@pytest.mark.parametrize("seed", seeds(150))
def test_halos_are_sufficient_and_minimal(seed):
    network = Network(seed, 1, LOCAL)
    first = convcalc.solve(network.spec(), size=200 + seed % 50)
    if not first.solved:
        assert not any(network.shapes([size]) for size in range(1, 60))
        return
    if not first.align[0]:
        assert first.no_halo[0]
        return
    align, before, after = first.align[0], first.halo_before[0], first.halo_after[0]
    # Also past the small sizes at which an axis of length one is broadcast.
    tile = align * (max(first.sizes[0][-1]["from"], first.halo[0]) // align + 2)
    x = torch.randn(64, 1, first.tiled_size[0] + 4 * tile, dtype=torch.float64)

    def run(x):
        tensors = network.tensors(x)
        return tensors and tensors[-1]

    jump = Fraction(first.report.jump[0]).limit_denominator(10**4)
    assert tiles_agree(run, x, jump, tile, before, after)
    assert first.halo[0] == max(before, after)
    for size in range(x.shape[-1] - min(align - 1, 6), x.shape[-1]):
        if first.tiled_remainder[0] is None and run(x[..., :size]) is not None:
            assert tiles_agree(run, x[..., :size], jump, tile, before, after)
    if not first.halo_exact[0]:
        return
    assert before < align or not tiles_agree(run, x, jump, tile, before - align, after)
    assert after < align or not tiles_agree(run, x, jump, tile, before, after - align)


class UNet(nn.Module):
    """The padded U-Net along one axis, a few channels wide."""

    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList(self.double_conv(2) for _ in range(5))
        self.ups = nn.ModuleList(nn.ConvTranspose1d(2, 2, 2, 2) for _ in range(4))
        self.decoders = nn.ModuleList(self.double_conv(4) for _ in range(4))

    @staticmethod
    def double_conv(width):
        return nn.Sequential(nn.Conv1d(width, 2, 3, padding=1), nn.Conv1d(2, 2, 3, padding=1))

    def forward(self, x):
        skips = [self.encoders[0](x)]
        for encoder in self.encoders[1:]:
            skips.append(encoder(nn.functional.max_pool1d(skips[-1], 2)))
        x = skips.pop()
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), up(x)], 1))
        return x


def test_the_padded_unet_needs_96_on_tiles_aligned_to_16():
    solution = convcalc.solve("specs/unet_padded.yaml")
    assert (solution.halo, solution.align) == ([96, 96], [16, 16])
    torch.manual_seed(0)
    model, x = UNet().double(), torch.randn(8, 2, 768, dtype=torch.float64)
    for weight in model.parameters():
        nn.init.uniform_(weight, 0.1, 0.25)
    assert tiles_agree(model, x, 1, 128, 96, 96)
    assert not tiles_agree(model, x, 1, 128, 80, 96)
    assert not tiles_agree(model, x, 1, 128, 96, 80)
    misaligned = model(x[..., 256 - 120 : 384 + 120])[..., 120:-120]
    assert not torch.allclose(misaligned, model(x)[..., 256:384], 0, 1e-9)


def test_each_axis_of_an_image_has_its_own_halo():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.PixelUnshuffle(2),
        nn.Conv2d(4, 4, (3, 7), (1, 2), (1, 3)),
        nn.Conv2d(4, 9, 3, padding=(2, 1), dilation=(2, 1)),
        nn.PixelShuffle(3),
    ).double()
    solution, x = convcalc.solve(model, (1, 1, 96, 96)), torch.randn(2, 1, 96, 96).double()
    assert solution.align == [2, 4]
    for axis, run in enumerate((lambda x: model(x.mT).mT, model)):
        jump, align = Fraction(solution.align[axis], 3), solution.align[axis]
        before, after = solution.halo_before[axis], solution.halo_after[axis]
        assert tiles_agree(run, x, jump, 24, before, after)
        assert not tiles_agree(run, x, jump, 24, before - align, after)
        assert not tiles_agree(run, x, jump, 24, before, after - align)


def test_a_causal_network_needs_a_history():
    solution = convcalc.solve("specs/tcn.yaml")
    assert (solution.history, solution.halo_after) == ([60], [0])  # its field is 61
    assert convcalc.solve("specs/tcn.yaml", vars={"padding": "same"}).history == [None]


def test_padding_after_a_crop_needs_a_halo_that_the_field_does_not_show():
    solution = convcalc.solve(["crop(5, 0)", "pad(5, 0)"], input=(1, 1, 100))
    assert solution.report.rf == [1] and solution.halo_before == [5]


@pytest.mark.parametrize(
    ("layers", "culprit", "reason"),
    [
        ("conv:4,k3 groupnorm:2 conv:k3", "groupnorm1", "reads the whole axis"),
        ("conv:k3,causal transpose(1,2) gru:4,batch_first=true", "gru1", "all of its past"),
        ("upsample:size=50", None, "depends on the whole size"),
        ("upsample:size=100", None, "depends on the whole size"),
        ("upsample:1.15", None, "depends on the whole size"),
        ("upsample:2,linear,align_corners=true", None, "depends on the whole size"),
        ("adaptiveavgpool:10", None, "depends on the whole size"),
        ("slice(2,0,5000) conv:k3", None, "depends on the whole size"),
        ("center_crop:20", None, "depends on the whole size"),
        ("conv:k3,p1,padding_mode=circular", None, "the other end"),
        ("conv:k3 select(2)", None, "does not run along"),
        ("conv:3,k1 reshape(1,4,-1) conv:k3", None, "only a bound"),
    ],
)
def test_no_halo_is_given_where_none_is_proven(layers, culprit, reason):
    solution = convcalc.solve([layers], input=(1, 1, 100), layout="NCL")
    assert solution.halo == [None] and solution.align == [1 if solution.global_from[0] else None]
    assert solution.global_from == [culprit]
    assert reason in solution.no_halo[0]
