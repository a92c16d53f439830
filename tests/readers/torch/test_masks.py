"""Masks, windows and loops in models, held against the reads that real torch shows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convcalc import analyze, limits
from tests.readers.torch.models import Net, measured_reads

STEPS = torch.arange(40)
BACK, CHUNKS = STEPS[:, None] - STEPS, STEPS[:, None] // 8 - STEPS // 8
MASKS = {
    "causal": BACK >= 0,
    "early": BACK >= -1,
    "band": (BACK >= 0) & (BACK < 8),
    "chunks": (CHUNKS == 0) | (CHUNKS == 1),
}


def attention(seen, bias=0):
    def forward(m, x):
        x = x.mT
        for qkv in m.layers:
            q, k, v = qkv(x.tanh()).chunk(3, -1)
            x = x + (q @ k.mT / 4 + bias).masked_fill(~seen, -torch.inf).softmax(-1) @ v
        return x.mT

    return Net(forward, layers=nn.ModuleList(nn.Linear(4, 12) for _ in range(3)))


def ahead(measured, jump=1):
    return max(reads[-1] - (step + 1) * jump + 1 for step, reads in enumerate(measured))


@pytest.mark.parametrize("kind", MASKS)
def test_three_masked_layers(kind):
    model = attention(MASKS[kind])
    report, measured = analyze(model, (1, 4, 40), layout="NCT"), measured_reads(model, (1, 4, 40))
    widest = max(reads[-1] - reads[0] + 1 for reads in measured)
    assert report.exact and report.listed
    assert report.rf == [None if widest == 40 else widest]
    assert report.lookahead == [ahead(measured)]


def test_a_steep_bias_by_key_neither_hides_steps_nor_opens_the_mask():
    model = attention(MASKS["band"], bias=3.0 * (STEPS - 39))
    report = analyze(model, (1, 4, 40), layout="NCT")
    assert report.exact and report.causal
    assert set(report.reads([5])[0]) == set(measured_reads(model, (1, 4, 40))[5])


def test_outputs_for_repeated_queries_stand_at_their_own_steps():
    def forward(m, x):
        queries = x.mT.repeat_interleave(2, 1) / 9
        return F.scaled_dot_product_attention(queries, x.mT, x.mT, is_causal=True).mT

    model = Net(forward)
    assert measured_reads(model, (1, 4, 12))[10][-1] == 10  # though it stands at step 5
    report = analyze(model, (1, 4, 12), layout="NCT")
    assert (report.jump, report.causal) == ([0.5], False)


@pytest.mark.parametrize("order", [sorted, reversed])
def test_a_loop_over_strided_steps_reads_the_way_it_runs(order):
    def forward(m, x):
        x, state = x[..., 1::2], None
        y = torch.zeros_like(x)
        for step in order(range(6)):
            y[..., step] = state = m.cell(x[..., step], state)
        return y

    model = Net(forward, cell=nn.GRUCell(4, 4))
    report = analyze(model, (1, 4, 12), layout="NCT")
    assert report.exact and report.jump == [2]
    assert report.causal == (ahead(measured_reads(model, (1, 4, 12)), jump=2) <= 0)


def test_shifted_windows_in_two_dimensions():
    def attend(x):
        tokens = x.view(2, 3, 4, 3, 4).permute(1, 3, 2, 4, 0).reshape(9, 16, 2)
        tokens = F.scaled_dot_product_attention(tokens / 9, tokens, tokens)
        return tokens.view(3, 3, 4, 4, 2).permute(4, 0, 2, 1, 3).reshape(1, 2, 12, 12)

    model = Net(lambda m, x: attend(attend(x).roll((-2, -2), (2, 3))).roll((2, 2), (2, 3)))
    x = torch.randn(1, 2, 12, 12, generator=torch.Generator().manual_seed(0), requires_grad=True)
    model(x)[..., 3, 7].sum().backward()
    read = x.grad.abs().sum((0, 1)) > 0
    expected = [read.any(other).nonzero().flatten().tolist() for other in (1, 0)]
    report = analyze(model, (1, 2, 12, 12), layout="NCHW")
    assert report.exact and list(map(list, report.reads([3, 7]))) == expected


def test_patches_merged_behind_a_flip_keep_their_axis():
    model = Net(lambda m, x: m.fc(x.flip(-1).mT.reshape(1, 6, 8)).mT, fc=nn.Linear(8, 3))
    report = analyze(model, (1, 4, 12), layout="NCT")
    assert report.exact and report.jump == [2]
    assert [list(report.reads([t])[0]) for t in range(6)] == measured_reads(model, (1, 4, 12))


def test_past_the_limit_a_mask_gives_a_bound(monkeypatch):
    monkeypatch.setattr(limits, "LISTED_ARRAY", 1000)
    report = analyze(attention(MASKS["band"]), (1, 4, 40), layout="NCT")
    assert not report.exact and report.causal is None
