"""Attention with `window` and `chunk`, against the gradients of real torch."""

import pytest
import torch

import convcalc
from tests.writers.networks import built

# The arguments, and whether step t attends to step s.
MASKS = {
    "causal,window=8": lambda t, s: t - 8 < s <= t,
    "window=7": lambda t, s: abs(s - t) <= 3,
    "window=4": lambda t, s: t - 2 <= s <= t + 1,
    "window=1": lambda t, s: s == t,
    "chunk=8": lambda t, s: s // 8 == t // 8,
    "chunk=8,window=16": lambda t, s: t // 8 - s // 8 in (0, 1),
    "chunk=4,window=6,causal": lambda t, s: t // 4 * 4 - 2 <= s <= t,
}
TYPES = ["mha", "transformer_layer", "TransformerDecoderLayer"]


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("mask", MASKS)
def test_each_step_reads_what_it_does_in_torch(kind, mask):
    layer = {"type": f"{kind}:heads=2,batch_first,{mask}"}
    inputs = {"x": [1, 27, 8]}
    if "Decoder" in kind:
        inputs["memory"], layer["from"] = [1, 5, 8], ["x", "memory"]
    spec = {"inputs": inputs, "layers": [layer]}
    report, model = convcalc.analyze(spec), built(convcalc.convert(spec, "torch")).eval()
    x, *memory = (torch.randn(shape, requires_grad=True) for shape in inputs.values())
    y = model(x, *memory) @ torch.randn(8)
    for t in range(27):
        (gradient,) = torch.autograd.grad(y[0, t], x, retain_graph=True)
        read = gradient[0].any(1).nonzero().flatten().tolist()
        assert read == [s for s in range(27) if MASKS[mask](t, s)]
        assert report.trace(t).positions == [read]
    assert report.verify().agrees


@pytest.mark.parametrize(
    ("mask", "rf", "lookahead"),
    [("causal,window=8", 22, 0), ("chunk=8", 8, 7), ("chunk=8,window=16", 32, 7)],
)
def test_three_layers_are_periodic_and_verified(mask, rf, lookahead):
    report = convcalc.analyze([f"transformer_layer:heads=2,batch_first,{mask}"] * 3, (1, 64, 8))
    assert (report.rf[0], report.lookahead[0]) == (rf, lookahead)
    assert not report.network.reads.is_listed(report.network.output)
    assert report.verify().complete


def test_a_window_must_cover_its_chunk(cli):
    result = cli("-i", "16,1,8", "-l", "mha:heads=2,chunk=8,window=4")
    assert result.returncode == 1
    assert "a window of 4 does not cover a chunk of 8" in result.stderr
