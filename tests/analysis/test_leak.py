"""Where a leak begins, its witness, and that its fix works."""

import pytest
import torch
from torch import nn

import convcalc
from convcalc.analysis.lint.leaks import find_leak

SERIES = (2, 4, 32)
CAUSAL = "conv:k3,causal"


def leak_of(layers, shape=SERIES, allowed=0, **options):
    report = convcalc.analyze([layers] if isinstance(layers, str) else layers, shape, **options)
    leak = find_leak(report.network, report.tensor, allowed)
    return leak and (report.network.graph.nodes[leak.node].name, leak)


@pytest.mark.parametrize(
    ("layers", "culprit", "ahead", "advice", "mended"),
    [
        (f"{CAUSAL} conv:k5,same", "conv2", 2, "padding=causal", f"{CAUSAL} conv:k5,causal"),
        ("conv:k4", "conv1", 3, "padding=causal", "conv:k4,causal"),
        ("pad(1,0) conv:k4", "conv1", 2, "put pad(2, 0)", "pad(3,0) conv:k4"),
        ("maxpool:3,s1,p1", "maxpool1", 1, "put pad(2, 0)", "pad(2,0) maxpool:3,s1"),
        (
            "conv:k3,d2,p4 crop(left=4)",
            "crop1",
            4,
            "with pad(0, -4)",
            "conv:k3,d2,p4 crop(right=4)",
        ),
        (
            "ReflectionPad1d((6,0)) conv:k7",
            "reflectionpad1",
            6,
            "ReplicationPad1d",
            "ReplicationPad1d((6,0)) conv:k7",
        ),
        (f"{CAUSAL},padding_mode=circular", "conv1", 31, "replicate", CAUSAL),
        (
            "conv:k4,s4 upsample:scale_factor=4",
            "upsample1",
            3,
            "pad(3, -3)",
            "conv:k4,s4 upsample:scale_factor=4 pad(3,-3)",
        ),
        ("convt:k5,p2", "convtranspose1", 2, "pad(0, -4)", "convt:k5 crop(right=4)"),
        (
            "conv:k4,s4 convt:k8,s4,p2",
            "convtranspose1",
            5,
            "pad(5, -5)",
            "conv:k4,s4 convt:k8,s4,p2 pad(5,-5)",
        ),
        (f"{CAUSAL} groupnorm:2", "groupnorm1", 31 - 16, "LayerNorm", CAUSAL),
        (f"{CAUSAL} instancenorm", "instancenorm1", 31 - 16, "LayerNorm", CAUSAL),
        (f"{CAUSAL} linear:32", "linear1", 31 - 16, "Conv1d(4, 4, 1)", f"{CAUSAL} conv:k1"),
        (f"{CAUSAL} Softmax(2)", "softmax1", 31 - 16, "set dim=1", f"{CAUSAL} Softmax(1)"),
        (
            "transpose(1,2) gru:4,batch_first=true,bidirectional=true",
            "gru1",
            31 - 16,
            "bidirectional=False",
            "transpose(1,2) gru:4,batch_first=true",
        ),
        (
            "transpose(1,2) mha:heads=2,batch_first=true",
            "multiheadattention1",
            31 - 16,
            "causal=True",
            "transpose(1,2) mha:heads=2,batch_first=true,causal=true",
        ),
        ([{"branches": [CAUSAL, "gap"], "merge": "mul"}], "mul1", 31 - 16, "summary", CAUSAL),
    ],
)
def test_each_cause_gets_its_own_fix(layers, culprit, ahead, advice, mended):
    name, leak = leak_of(layers)
    assert name.endswith(culprit)
    assert leak.input - leak.output >= ahead
    assert f"output {leak.output} reads input {leak.input}" in leak.witness
    assert advice in (leak.fix or leak.advise()[0])
    assert leak_of(mended) is None


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv1d(1, 1, 4, padding="same", dilation=2)],
        [nn.ReflectionPad1d((6, 0)), nn.Conv1d(1, 1, 7)],
        [nn.Conv1d(1, 1, 4, 4), nn.ConvTranspose1d(1, 1, 8, 4, 2)],
        [nn.AvgPool1d(2), nn.Upsample(scale_factor=2, mode="linear"), nn.Conv1d(1, 1, 3, 2)],
        [nn.ZeroPad1d((2, 0)), nn.Conv1d(1, 1, 3), nn.GroupNorm(1, 1)],
    ],
)
def test_torch_confirms_the_witness(layers):
    _, leak = leak_of([repr(layer) for layer in layers], (1, 1, 48))
    torch.manual_seed(0)
    x = torch.randn(1, 1, 48, requires_grad=True)
    y = nn.Sequential(*layers)(x)
    y[0, 0, leak.output].backward()
    assert x.grad[0, 0].nonzero().max() == leak.input
    assert leak.input >= (leak.output + 1) * round(48 / y.shape[-1])


class Attends(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


def test_attention_in_a_module_is_told_to_mask():
    assert "is_causal=True" in leak_of(Attends(), (2, 9, 4), layout="NLC")[1].fix


def test_the_published_witness():
    _, leak = leak_of("conv:k3,same", (1, 1, 5))
    assert leak.witness == "output 2 reads input 3 (t + 1)"


def test_batch_norm_leaks_in_train_mode_only():
    assert leak_of(f"{CAUSAL} bn") is None
    name, leak = leak_of(f"{CAUSAL} bn", train=True)
    assert (name, leak.fix[:13]) == ("batchnorm1", "in train mode")


def test_a_leak_that_is_made_good_is_not_blamed():
    assert leak_of("conv:k3,same pad(1,-1) conv:k5,same")[0] == "conv2"
    assert leak_of("conv:k3,same conv:k5,same", allowed=1)[0] == "conv2"
    assert leak_of("conv:k3,same conv:k5,same", allowed=3) is None


def test_a_later_and_worse_cause_is_named_too():
    name, leak = leak_of("conv:k3,same groupnorm:2")
    assert name == "conv1"
    assert "Then at groupnorm1, its statistics" in leak.fix


def test_late_data_needs_a_delay():
    _, leak = leak_of(f"pad(1,-1) {CAUSAL}", allowed=-3)
    assert "(t − 1)" in leak.witness
    assert "pad(2, -2)" in leak.fix
    assert leak_of(f"pad(3,-3) {CAUSAL}", allowed=-3) is None


def test_behind_a_head_the_witness_is_the_last_layer_with_time():
    _, leak = leak_of("conv:k3,same relu gap flatten linear:2")
    assert leak.witness == "output 16 of relu1 reads input 17 (t + 1)"


def test_a_short_input_hides_nothing():
    _, leak = leak_of("conv:k3,d8,same", (1, 1, 4))
    assert (leak.output, leak.witness) == (
        None,
        "on a long enough input, output t reads input t + 8",
    )


def test_a_failed_expectation_explains_itself(cli):
    result = cli("specs/tcn.yaml", "--set", "padding=same", "--expect", "causal")
    assert result.returncode == 1
    for words in (
        "begins at level1.conv1",
        "output 64 of level4.relu3 reads input 94 (t + 30)",
        "padding=causal",
    ):
        assert words in result.stderr
