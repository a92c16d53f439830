"""What the random networks leave open: fields, tf_same's values, and the dtypes of inputs."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import convcalc
from convcalc.layers import FAMILIES

TOKENS = "batch_first=True, dim_feedforward=8, num_encoder_layers=1, num_decoder_layers=2"


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((1, 2, 23), ["conv:k2 maxpool:4,s3,tf_same conv:k2"]),
        ((1, 2, 11, 14), ["avgpool:3,s2,tf_same"]),
        ((1, 2, 9), ["conv:k2 convt:k5,s2,tf_same"]),
        ((1, 2, 9), ["convt:k2,s3,tf_same conv:k3"]),
        ((1, 2, 23), ["conv:k3,name=a maxpool:2 conv:k3,same MaxUnpool:2,from=a"]),
        (
            (1, 4, 12),
            ["conv:k3,same transpose(1,2)", "transpose:1,2,from=input Bilinear:3,from=-2"],
        ),
        ((2, 9), ["EmbeddingBag(5, 3)"]),
        (
            (1, 3, 9),
            [
                "conv:k3,name=a select(2,3) GRUCell:3,3,name=h select:2,5,from=a",
                {"type": "GRUCell(3, 3)", "from": ["-1", "h"]},
            ],
        ),
    ],
)
def test_torch_confirms_the_fields(shape, layers):
    verification = convcalc.analyze(layers, shape).verify()
    assert verification.agrees, verification.disagreements


@pytest.mark.parametrize(("wrt", "causal"), [("source", False), ("target", True)])
def test_a_transformer_reads_all_of_its_source_and_the_past_of_its_target(wrt, causal):
    layer = {"type": f"Transformer(4, 2, {TOKENS}, causal=True)", "from": ["source", "target"]}
    spec = {"inputs": {"source": [1, 7, 4], "target": [1, 5, 4]}, "layers": [layer]}
    report = convcalc.analyze(spec, wrt=wrt, layout={"source": "NTC", "target": "NTC"})
    assert (report.lookahead == (0,)) == causal
    assert report.verify().agrees


def test_random_windows_give_a_bound():
    assert not convcalc.analyze(["FractionalMaxPool2d(2, 5)"], (1, 2, 9, 9)).exact


@pytest.mark.parametrize(
    ("layer", "values"),
    [("maxpool:3,s2,tf_same", [-1, -3, -5]), ("avgpool:3,s2,tf_same", [-2, -4, -5.5])],
)
def test_tf_same_leaves_the_padding_out_of_a_pool(layer, values):
    exec(convcalc.convert([layer], "torch", input=(1, 1, 6)), scope := {})
    assert scope["Network"]()(-torch.arange(1.0, 7).view(1, 1, 6)).flatten().tolist() == values


def accepts(call, refusal):
    with suppress(refusal):
        call()
        return True
    return False


WITH_LIMITS = ("Threshold", "Hardtanh")  # releases differ on a negative one for uint8
CALLS = [
    *(f"{t.name}()" for t in FAMILIES["Activation and dropout"] if t.name not in WITH_LIMITS),
    *("Threshold(1, 2)", "Hardtanh(0, 2)"),
    *("MaxPool2d(2)", "AvgPool2d(2)", "AdaptiveAvgPool2d(2)", "AdaptiveMaxPool2d(2)", "Unfold(2)"),
    *("InstanceNorm2d(4)", "GroupNorm(2, 4, affine=False)", "LocalResponseNorm(2)", "Upsample(8)"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool])
def test_an_integer_input_is_refused_where_torch_rejects_it(dtype):
    for call in CALLS:
        x = torch.ones((2, 4, 4) if "1d" in call else (2, 4, 4, 4), dtype=dtype)
        real = accepts(lambda: eval(call, vars(nn).copy()).eval()(x), Exception)  # noqa: B023
        assert accepts(lambda: convcalc.analyze([call], x), convcalc.SpecError) == real, call  # noqa: B023


@pytest.mark.parametrize("between", ["Identity()", "GELU()", "MaxPool2d(2)"])
@pytest.mark.parametrize("weights", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_an_input_must_have_the_dtype_of_the_weights(dtype, weights, between):
    x, calls = torch.ones(1, 2, 6, 6, dtype=dtype), [between, f"Conv2d(2, 2, 1, dtype={weights})"]
    model = nn.Sequential(*(eval(call, {**vars(nn), "torch": torch}) for call in calls))
    real = accepts(lambda: model(x), RuntimeError)
    assert accepts(lambda: convcalc.analyze(calls, x), convcalc.SpecError) == real


def test_samples_that_meet_each_other_need_a_batch_size():
    with pytest.raises(convcalc.SpecError, match="needs the batch size"):
        convcalc.analyze(["transpose(0, 1) matmul:from=input+-1"], ("N", 64))


@pytest.mark.parametrize(("layer", "warned"), [("ZeroPad1d((0,12))", True), ("upsample:2", False)])
def test_series_whose_steps_last_differently_get_a_warning(layer, warned):
    inputs, rates = {"a": (1, 2, 24), "b": (1, 2, 12)}, {"a": 100, "b": 50}
    report = convcalc.analyze([f"conv:k1,from=b {layer} add:from=a"], inputs, rate=rates)
    assert any(one.code == "unequal-rates" for one in report.findings) == warned


def test_inputs_that_are_never_read_are_found_on_every_input():
    layers = ["conv:k1,s2,from=b add:from=a"]
    report = convcalc.analyze(layers, {"a": (1, 2, 12), "b": (1, 2, 24)})
    assert [one.code for one in report.findings] == ["unread-input"]
