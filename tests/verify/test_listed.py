"""--verify where the reads are listed: every figure is confirmed, on the given size."""

import pytest
from torch import nn

from convcalc import analyze
from convcalc.verify import fields
from tests import listed_models as models

TOKENS = models.shifted_windows(finish=lambda x: x.flatten(1, 2))
CASES = {
    "band": (models.attention(models.band), (1, 64, 4), "NTC"),
    "band longer than the input": (models.attention(models.band), (1, 12, 4), "NTC"),
    "chunks": (models.attention(models.chunks), (1, 64, 4), "NTC"),
    "one step early": (models.attention(lambda t, s: s <= t + 1), ("N", 32, 4), "NTC"),
    "shifted windows": (models.shifted_windows(), (1, 2, 48, 32), "NCHW"),
    "tokens": (TOKENS, (1, 2, 48, 32), "NCHW"),
    "video": (models.first_frame_repeated(), (1, 2, 16, 8, 8), "NCTHW"),
    "masked kernel": (models.MaskedKernel(), (1, 2, 20), "NCT"),
    "loop": (models.time_loop(), (1, 12, 4), "NTC"),
}


@pytest.mark.parametrize("name", CASES)
def test_every_listed_figure_is_confirmed(name):
    model, shape, layout = CASES[name]
    report = analyze(model, shape, layout=layout)
    assert report.network.reads.is_listed(report.network.output)
    verification = report.verify()
    assert verification.disagreements == []
    assert {figure.agrees for figure in verification.measurement.figures} == {True}


def test_tokens_that_read_further_than_was_recorded_disagree():
    model = models.shifted_windows(finish=lambda x: x.flatten(1, 2))
    network = analyze(model, (1, 2, 48, 32)).network
    model.run = models.shifted_windows(False, lambda x: x.flatten(1, 2)).run
    assert fields.measure(network).disagreements


def test_a_layer_behind_contiguous_is_no_alarm():
    model = models.Wired(
        lambda x, norm: norm(x.transpose(3, 4).contiguous()), nn.LocalResponseNorm(2)
    )
    assert analyze(model, (1, 3, 4, 5, 6)).verify().complete
