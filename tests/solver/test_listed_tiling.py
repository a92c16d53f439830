"""Halos of networks whose reads are listed, confirmed by running real torch tile by tile."""

from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

import convcalc
from convcalc.analysis.fields.listing import Listing
from tests import listed_models as models
from tests.listed_models import attention, band
from tests.solver.test_tiling import tiles_agree

SERIES = (1, 48, 4), "NTC"


def zeroed_start(x):
    return x + F.pad(x[:, 5:], (0, 0, 5, 0))


# The model, its input and layout, the axis that is cut, and the alignment and the two halos.
TILED = {
    "band": (attention(band), *SERIES, 1, (1, 21, 0)),
    "band wider than the input": (attention(band), (1, 12, 4), "NTC", 1, (1, 21, 0)),
    "chunks": (attention(models.chunks, 2), *SERIES, 1, (8, 16, 0)),
    "a short last chunk": (attention(models.chunks, 2), (1, 45, 4), "NTC", 1, (8, 16, 0)),
    "centred": (attention(lambda t, s: (t - s).abs() < 3, 2), *SERIES, 1, (1, 4, 4)),
    "cropped": (attention(band, 1, lambda x: x[:, :-3]), *SERIES, 1, (1, 7, 3)),
    "shifted windows": (models.shifted_windows(), (1, 2, 16, 32), "NCHW", 3, (8, 8, 8)),
    "video": (models.first_frame_repeated(), (1, 2, 16, 4, 4), "NCTHW", 2, (1, 2, 0)),
    "masked kernel": (models.MaskedKernel(), (1, 2, 20), "NCT", 2, (1, 2, 0)),
}


@pytest.mark.parametrize("name", TILED)
def test_the_halo_is_sufficient_and_minimal(name):
    model, shape, layout, axis, expected = TILED[name]
    solution = convcalc.solve(model, shape, layout=layout)
    position = solution.axes.index(layout[axis])
    figures = solution.align, solution.halo_before, solution.halo_after
    align, before, after = (figure[position] for figure in figures)
    assert (align, before, after) == expected
    assert solution.history[position] == (None if after else before)
    assert "longer inputs" in solution.assumptions[-1]

    def run(x):
        return model(x.movedim(-1, axis)).movedim(axis, -1)

    tile, jump = max(before, after) + align, Fraction(solution.report.jump[position])
    x = torch.randn(*shape[:axis], *shape[axis + 1 :], shape[axis] + 6 * tile, dtype=torch.float64)
    model.double()
    assert tiles_agree(run, x, jump, tile, before, after)
    assert not tiles_agree(run, x, jump, tile, before - align, after)
    assert not after or not tiles_agree(run, x, jump, tile, before, after - align)


def _ramp(x):
    return x * torch.arange(1, x.shape[1] + 1)[:, None]


UNTILED = {
    "causal": (attention(lambda t, s: s <= t, 1), "reach across"),
    "first step": (attention(lambda t, s: band(t, s) | (s == 0), 1), "reach across"),
    "one odd step": (attention(lambda t, s: band(t, s) & ((t != 30) | (s != 27)), 1), "position"),
    "position": (attention(band, 1, _ramp), "varies with position"),
    "size": (attention(band, 1, lambda x: x / x.shape[1]), "input's size"),
    "wrapped": (attention(band, 1, lambda x: x.roll(1, 1)), "reach across"),
    "padding inside": (attention(band, 1, zeroed_start), "position"),
}


@pytest.mark.parametrize("name", UNTILED)
def test_no_halo_is_given_where_the_reads_alone_would_mislead(name):
    model, reason = UNTILED[name]
    solution = convcalc.solve(model, SERIES[0], layout=SERIES[1])
    assert solution.halo[0] is None
    assert reason in solution.no_halo[0]


def test_windows_that_wrap_unmasked_have_no_halo():
    solution = convcalc.solve(models.shifted_windows(masked=False), (1, 2, 16, 16))
    assert list(solution.halo) == [None, None]


def test_the_sizes_that_are_tried_are_not_listed(monkeypatch):
    listed, original = [], Listing.__init__
    monkeypatch.setattr(Listing, "__init__", lambda *given: listed.append(original(*given)))
    solution = convcalc.solve(attention(band, 1), SERIES[0], layout=SERIES[1], output=40)
    assert len(solution.confirmed) > 60
    assert len(listed) < 8
