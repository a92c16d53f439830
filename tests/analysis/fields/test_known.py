"""Fields whose right values were published, measured on torch, or follow from the definitions."""

import json

import pytest

from convcalc import analyze
from convcalc.verify.fields import measure
from tests.conftest import ROOT

RECORDED = (ROOT / "tests/cases/fields.jsonl").read_text().splitlines()
CAUSAL = "conv:4,k3,causal"
HUGE = 10**12


def figures(report, *keys):
    return tuple(getattr(report, key)[0] for key in keys)


@pytest.mark.parametrize("line", RECORDED, ids=range(len(RECORDED)))
def test_recorded_networks(line):
    case = json.loads(line)
    report = analyze({"input": case["input"], "layers": case["layers"]})
    assert report.exact
    assert (report.rf, report.lookahead) == (case["rf"], case["lookahead"])
    assert list(report.jump) == pytest.approx(case["jump"])


@pytest.mark.parametrize(
    ("spec", "rf", "jump", "start"),
    [
        ("alexnet", 195, 32, -64),
        ("vgg16", 212, 32, -90),
        ("mobilenet_v1", 315, 32, -157),
        ("resnet50", 427, 32, -213),
        ("patchgan", 70, 8, -23),
        ("wavenet", 1024, 1, -1023),
        ("tcn", 61, 1, -60),
        ("wav2vec2", 400, 320, 0),
    ],
)
def test_real_networks(spec, rf, jump, start):
    report = analyze(ROOT / f"specs/{spec}.yaml")
    assert report.exact
    assert figures(report, "local_rf", "jump", "start") == (rf, jump, start)


@pytest.mark.parametrize(
    ("spec", "variables", "spans"),
    [
        ("unet", {}, (188, 204)),
        ("unet_padded", {}, (188, 204)),
        ("unet_padded", {"bilinear": True}, (220, 236)),
    ],
)
def test_unets(spec, variables, spans):
    report = analyze(ROOT / f"specs/{spec}.yaml", vars=variables)
    assert figures(report, "rf_min", "rf", "jump") == (*spans, 1)


def resnet50(stem_pool, blocks):
    """`blocks` has the stride and dilation of each bottleneck."""
    layers = ["conv:4,k7,s2,p3", stem_pool]
    for stride, dilation in blocks:
        body = f"conv:k1 conv:k3,s{stride},d{dilation},p{dilation} conv:k1"
        layers.append({"residual": [body], "shortcut": [f"conv:k1,s{stride}"]})
    return analyze(layers, input=(1, 3, 321, 321))


def test_tf_slim_resnet50_strides_in_each_stages_last_block():
    strides = [1, 1, 2, 1, 1, 1, 2, 1, 1, 1, 1, 1, 2, 1, 1, 1]
    report = resnet50("maxpool:3,s2,p1", [(stride, 1) for stride in strides])
    assert figures(report, "rf", "jump", "start") == (483, 32, -241)


def test_dilated_resnet50():
    strides = [1, 1, 1, 2] + [1] * 12
    dilations = [1] * 8 + [2] * 6 + [4] * 2
    report = resnet50("maxpool:3,s2,p1", zip(strides, dilations, strict=True))
    assert figures(report, "rf", "jump") == (427, 8)


def test_inception_v3():
    """Mixed_7c, by each module's branches."""

    def module(*branches):
        return {"branches": [[branch] for branch in branches], "merge": "cat"}

    k3, wide, tall = "conv:4,k3,p1", "conv:4,k1x7,p0x3", "conv:4,k7x1,p3x0"
    pool, down = "avgpool:3,s1,p1 conv:4,k1", "conv:4,k3,s2"
    layers = [
        f"{down} conv:k3 {k3} maxpool:3,s2 conv:k1 conv:k3 maxpool:3,s2",
        *[module("conv:4,k1", "conv:4,k5,p2", f"{k3} {k3}", pool)] * 3,
        module(down, f"{k3} {down}", "maxpool:3,s2"),
        *[module("conv:4,k1", f"{wide} {tall}", f"{tall} {wide} {tall} {wide}", pool)] * 4,
        module(down, f"{wide} {tall} {down}", "maxpool:3,s2"),
        *[module("conv:4,k1", "conv:4,k1x3,p0x1", f"{k3} conv:k1x3,p0x1", f"{k3} conv:k3x1,p1x0")]
        * 2,
    ]
    report = analyze(layers, input=(1, 3, 299, 299))
    assert (report.rf, report.jump) == ((1311, 1311), (32, 32))


@pytest.mark.parametrize(
    ("layers", "rf", "lookahead"),
    [
        ("conv:k3,d2,p4 crop:0,4", 5, 0),
        ("conv:k3,d2,p4 crop:4,0", 5, 4),
        ("ReflectionPad1d((6,0)) conv:k7", 7, 6),
        ("ReplicationPad1d((6,0)) conv:k7", 7, 0),
        ("CircularPad1d((6,0)) conv:k7", 7, 46),
        ("conv:k3,same", 3, 1),
        ("conv:k3,d1/2/4,causal", 15, 0),
        ("conv:k3,d1/2/4/8,same conv:k3,d1/2/4/8,same", 61, 30),
        ("conv:k5,d2/4,causal", 25, 0),
        ("conv:k3,d2/2/2", 13, 12),
        (f"{CAUSAL} groupnorm:2", None, None),
        (f"{CAUSAL} InstanceNorm1d(4)", None, None),
        (f"{CAUSAL} BatchNorm1d(4)", 3, 0),
        (f"{CAUSAL} transpose:1,2 LayerNorm(4)", 3, 0),
        (f"{CAUSAL} transpose:1,2 gru:4,batch_first=true", None, 0),
        (f"{CAUSAL} transpose:1,2 gru:4,batch_first=true,bidirectional=true", None, None),
        # A collapsed axis keeps the timing of the last layer that had it.
        (f"{CAUSAL} select:2,-1 linear:2", 3, 0),
        (f"{CAUSAL} adaptiveavgpool:1 flatten linear:2", None, 0),
        (f"{CAUSAL} flatten linear:2", None, 0),
        ("conv:1,k3,causal flatten linear:2", None, 0),
        ("conv:k3,same mean:2", None, 1),
        (f"{CAUSAL} linear:47", None, None),
    ],
)
def test_traps(layers, rf, lookahead):
    report = analyze([layers], input=(2, 1, 47))
    assert report.exact
    assert figures(report, "rf", "lookahead") == (rf, lookahead)
    assert report.causal == (lookahead == 0)


def test_batch_norm_leaks_in_train_mode():
    report = analyze([CAUSAL, "bn:name=norm"], input=(2, 1, 47), train=True)
    assert (report.causal, report.global_from, report.local_rf) == (False, "norm", (3,))


def test_a_summary_broadcast_back_is_unbounded():
    layers = [f"{CAUSAL},name=x mean:2,keepdim=true conv:k1", {"type": "mul", "from": ["x", -1]}]
    report = analyze(layers, input=(1, 1, 47))
    assert figures(report, "rf", "local_rf", "lookahead") == (None, 3, None)


def test_adaptive_pooling_reads_its_real_windows():
    # Five to three reads {0, 1}, {1, 2, 3} and {3, 4}.
    report = analyze(["adaptiveavgpool:3"], input=(1, 1, 5))
    assert figures(report, "rf_min", "rf", "jump") == (2, 3, 5 / 3)


def test_a_class_token_reads_the_whole_image():
    layers = [
        {"type": "conv:8,k4,s4 Flatten(2) transpose:1,2", "name": "patches"},
        "Parameter(1, 1, 8)",
        {"type": "cat", "from": [-1, "patches"]},
        "transformer_layer:nhead=2,batch_first=true select:1,0",
    ]
    report = analyze(layers, input=(1, 3, 16, 16))
    assert report.exact
    assert figures(report, "rf", "local_rf", "jump", "lookahead") == (None, 4, 4, None)
    assert report.verify().agrees


def test_steps_stacked_in_reverse_are_not_called_causal():
    steps = [["select:2,2 unsqueeze:2"], ["select:2,0 unsqueeze:2"]]
    report = analyze([{"branches": steps, "merge": "cat(2)"}], input=(1, 2, 3), layout="NCL")
    assert (report.exact, report.causal, report.reads([0])) == (True, False, [[2]])


def test_a_reshape_across_positions_counts_all_channels_of_an_output():
    # Position 0 of the result holds elements 0, 5 and 10: steps 0, 1 and 3 of the input.
    report = analyze(["reshape:1,3,5"], input=(1, 5, 3), layout="NLC")
    assert report.exact
    assert report.trace([0]).positions == [[0, 1, 3]]


def test_frames_pooled_and_put_back_read_ahead():
    layers = ["reshape(1, 1, 22, 3)", "MaxPool2d((1, 3), 1, (0, 1))", "reshape(1, 2, 33)"]
    report = analyze(layers, input=(1, 2, 33), layout="NCL")
    assert report.rf[0] >= 3
    assert report.lookahead[0] >= 1


@pytest.mark.parametrize(
    ("layers", "rf", "lookahead"),
    [
        (f"conv:k{10**9}", 10**9, 10**9 - 1),
        (f"conv:k3,d{10**9},causal", 2 * 10**9 + 1, 0),
        (f"conv:k{2 * 10**9 + 1},same,padding_mode=reflect", 2 * 10**9 + 1, 10**9),
        (f"conv:k{10**9 + 1},causal,padding_mode=reflect", 10**9 + 1, 10**9),
        ("conv:k3,same,padding_mode=circular", 3, HUGE - 1),
    ],
)
def test_huge_sizes_are_exact(layers, rf, lookahead):
    report = analyze([layers], input=(1, 1, HUGE))
    assert report.exact
    assert figures(report, "rf", "lookahead") == (rf, lookahead)


def test_a_vocoder_with_reflect_padding_is_exact_and_confirmed():
    layers = []
    for stride in (8, 8, 2, 2):
        layers.append(f"convtranspose:k{2 * stride},s{stride},p{stride // 2}")
        for dilation in (1, 3, 9):
            layers.append({"residual": [f"ReflectionPad1d({dilation}) conv:k3,d{dilation}"]})
    short, long = (analyze(layers, input=(1, 2, size)) for size in (40, HUGE))
    assert all(row.exact for row in long.layers)
    assert (long.rf, long.lookahead) == (short.rf, short.lookahead)
    assert all(row.agrees for row in measure(short.network).figures)


def test_an_irregular_pattern_on_a_huge_input_is_a_bound():
    report = analyze(["Upsample(scale_factor=2, mode='linear', align_corners=True)"], (1, 1, HUGE))
    assert not report.exact
    assert report.rf[0] >= 2


def test_the_forward_half_of_a_bidirectional_layer_is_causal():
    report = analyze(["gru:3,batch_first,bidirectional slice:2,0,3"], "1,9,4")
    assert (report["gru1"].causal, report["gru1"].exact) == (False, True)
    assert (report.causal, report.exact, report.reads([4])) == (True, True, [[0, 1, 2, 3, 4]])


def test_attention_whose_features_are_positions_reads_ahead_along_them():
    # The patches stay in place, and each is mixed with all the others.
    report = analyze(["Unfold(1) TransformerEncoderLayer(6, 1, batch_first=True)"], "1,2,2,3")
    assert (report.lookahead, report.causal) == ((None, None), False)


@pytest.mark.parametrize(
    ("layers", "shape", "layout"),
    [
        ("upsample:2 unflatten(2,(2,-1)) mean(2)", (1, 4, 16), "NCT"),
        ("reshape(4,2,-1) conv:k3,p1", (4, 16, 2), "NTC"),
        ("reshape(1,8,12) conv:k1", (1, 12, 8), "NTC"),
        ("unflatten(2,(4,6)) mean(2)", (1, 1, 24), "NCT"),
        ("reshape(1,1,4,6) select(2,-1)", (1, 1, 24), "NCT"),
        ("reshape(1,10,-1) gru:4,batch_first", (1, 2, 3, 10), "NCFT"),
    ],
)
def test_a_reshape_that_brings_later_steps_forward_is_never_causal(layers, shape, layout):
    assert analyze([layers], shape, layout=layout).causal is not True
