"""ONNX files as people have them, through the library and the command line."""

import json
import random
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.numpy_helper import from_array
from torch import nn

import convcalc
from tests.conftest import ROOT
from tests.readers.onnx.building import FLOAT, export, node, save

RANDOM = np.random.default_rng(0)


def weights(*shape):
    return RANDOM.uniform(0.5, 1, shape)


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 3, padding=2, dilation=2), nn.BatchNorm2d(16)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 16, 4, 2), nn.Sequential(Unit(), Unit())
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.body(self.stem(x))
        return self.head(x.view(x.size(0), x.size(1), -1).transpose(1, 2))


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "net.onnx"
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    return export(Net(), torch.randn(1, 3, 32, 32), path, input_names=["x"], dynamic_axes=axes)


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_has_the_names_and_figures_of_its_module(dynamo, tmp_path):
    path = export(Net(), torch.randn(1, 3, 32, 32), tmp_path / "net.onnx", dynamo)
    for other in tmp_path.glob("*.data"):
        other.unlink()
    ours, module = convcalc.analyze(path), convcalc.analyze(Net().eval(), (1, 3, 32, 32))
    for name in ("stem", "body.0.conv", "body.1", "body", "head"):
        mine, theirs = ours.row(name), module.row(name)
        assert (mine.output, mine.rf, mine.macs) == (theirs.output, theirs.rf, theirs.macs)
    assert bool(ours.network.graph.assumptions) == dynamo
    verification = ours.verify()
    assert verification.agrees and all(one.agrees for one in verification.measurement.figures)
    assert verification.complete != dynamo


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"size": "20x40"}, (1, 3, 20, 40)),
        ({"vars": {"height": 20, "width": 40, "batch": 3}}, (3, 3, 20, 40)),
        ({"input": (2, 3, 11, 9)}, (2, 3, 11, 9)),
    ],
)
def test_open_axes_take_their_sizes_from_the_request(dynamic, options, shape):
    report = convcalc.analyze(dynamic, **options)
    assert (report.input, report.output) == (shape, tuple(Net()(torch.randn(shape)).shape))


def test_the_batch_can_stay_free(dynamic):
    assert convcalc.analyze(dynamic, "N,3,8,8").output == ("N", 9, 5)


def test_an_open_axis_with_no_size_is_named(cli, dynamic):
    result = cli(dynamic, "--get", "output")
    assert result.returncode == 2
    assert "batch×3×height×width" in result.stderr


def test_a_fixed_input_takes_another_size_with_a_note(tmp_path):
    path = save(tmp_path / "a.onnx", [node("Conv", "x,w")], [1, 2, 9], w=weights(4, 2, 3))
    report = convcalc.analyze(path, size=20)
    assert report.output == (1, 4, 18)
    assert "fixes x at 1×2×9" in report.network.graph.assumptions[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--get", "rf", "--layer", "body"], "20"),
        (["check", "--expect", "rf=20,20"], "1"),
        (["trace", "--at", "0,0", "--layer", "stem"], "reads 16 of"),
        (["solve"], "4"),
        (["convert", "--to", "torch"], "nn.Linear(16, 5)"),
        (["--verify"], "onnxruntime confirms"),
    ],
)
def test_every_command_takes_a_file(cli, dynamic, arguments, expected):
    result = cli(*arguments, dynamic, "--size", 24)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout


def test_torch_is_not_imported(dynamic):
    code = f"import convcalc, sys; convcalc.analyze({str(dynamic)!r}, 'N,3,8,8').to_dict()"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_misfit_names_its_layer_and_onnxruntime_confirms_it(cli, dynamic):
    result = cli(dynamic, "-i", "1,4,32,32", "--verify", "--format", "json")
    content = json.loads(result.stdout)
    assert result.returncode == 1
    assert content["verify"]["rejection"]["name"] == "stem"
    assert content["verify"]["rejection"]["verdict"] == "confirmed"


def test_a_file_may_be_larger_than_a_spec(tmp_path):
    path = save(tmp_path / "a.onnx", [node("MatMul", "x,w")], [1, 2500], w=weights(2500, 2000))
    assert convcalc.analyze(path).params == 5_000_000


def test_a_quantised_channels_last_model(tmp_path):
    nodes = [
        node("QuantizeLinear", "x,scale,zero", "q"),
        node("DequantizeLinear", "q,scale,zero", "r"),
        node("Transpose", "r", "t", perm=[0, 3, 1, 2]),
        node("DequantizeLinear", "integers,scale,zero", "w"),
        node("Conv", "t,w", "c", strides=[2, 2], auto_pad="SAME_UPPER"),
        node("Transpose", "c", "u", perm=[0, 2, 3, 1]),
        node("Resize", "u,,factors", mode="linear"),
    ]
    integers = RANDOM.integers(-9, 9, (8, 3, 3, 3), np.int8)
    constants = {"scale": 0.01, "zero": np.int8(0), "factors": [1.0, 2, 2, 1]}
    path = save(tmp_path / "a.onnx", nodes, [1, 16, 16, 3], integers=integers, **constants)
    report = convcalc.analyze(path)
    assert (report.layout, report.output, report.params) == ("NHWC", (1, 16, 16, 8), 216)
    assert report.verify().complete


def test_a_mask_that_was_folded_into_a_kernel_is_seen(tmp_path):
    kernel = weights(4, 4, 5) * [1, 1, 1, 0, 0]
    path = save(tmp_path / "a.onnx", [node("Conv", "x,w", pads=[2, 2])], [1, 4, 20], w=kernel)
    report = convcalc.analyze(path)
    assert (report.rf, report.causal, report.exact) == ((3,), True, True)


@pytest.mark.parametrize("external", [False, True])
def test_a_mask_of_attention_is_applied_or_leaves_a_bound(external, tmp_path):
    nodes = [
        node("Transpose", "x", "keys", perm=[0, 2, 1]),
        node("MatMul", "x,keys", "scores"),
        node("Add", "scores,mask", "masked"),
        node("Softmax", "masked", "shares"),
        node("MatMul", "shares,x"),
    ]
    path = save(tmp_path / "a.onnx", nodes, [1, 20, 4], mask=np.triu(np.full((20, 20), -1e9), 1))
    onnx.save(onnx.load(path), path, save_as_external_data=external)
    report = convcalc.analyze(path, layout="NTC")
    assert (report.causal, report.exact) == ((None, False) if external else (True, True))


@pytest.mark.parametrize(
    ("unknown", "stated"),
    [
        (node("ReverseSequence", "x,lengths", batch_axis=0, time_axis=1), None),
        (node("Mine", "x", domain="custom"), [1, 9, 2]),
    ],
)
def test_an_operator_with_no_rule_gives_a_bound(unknown, stated, tmp_path):
    path = save(tmp_path / "a.onnx", [unknown], [1, 9, 2], output_shape=stated, lengths=[5])
    report = convcalc.analyze(path, layout="NTC")
    assert (report.output, report.exact, report.causal) == ((1, 9, 2), False, None)


def test_a_size_that_depends_on_values_ends_the_graph_until_it_is_set(tmp_path):
    nodes = [node("Conv", "x,w", "c"), node("NonZero", "c", "n"), node("Cast", "n", to=1)]
    path = save(tmp_path / "a.onnx", nodes, [1, 2, 9], w=weights(4, 2, 3))
    report = convcalc.analyze(path)
    assert report.output == (1, 4, 7)
    assert "--set nonzero=COUNT" in report.network.graph.assumptions[0]
    assert convcalc.analyze(path, vars={"nonzero": 11}).output == (3, 11)


@pytest.mark.parametrize("kept", [0, 1, 200, -1])
def test_a_file_that_is_cut_short_gets_one_line(cli, dynamic, tmp_path, kept):
    (tmp_path / "cut.onnx").write_bytes(dynamic.read_bytes()[:kept])
    result = cli("cut.onnx", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("cut.onnx: error: this is no ONNX model, or it is damaged")


def test_no_damage_gives_a_traceback(tmp_path):
    model = nn.Sequential(nn.Conv1d(1, 1, 2), nn.MaxPool1d(2), nn.Upsample(9), nn.LSTM(9, 1))
    whole = export(model, torch.randn(1, 1, 9), tmp_path / "whole.onnx").read_bytes()
    refused = 0
    for seed in range(400):
        rng, data = random.Random(seed), bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice((0, 1, 2, 7, 255, rng.randrange(256)))
        (path := tmp_path / f"{seed}.onnx").write_bytes(data)
        try:
            json.dumps(convcalc.analyze(path).to_dict())
        except convcalc.Error:
            refused += 1
    assert 0 < refused < 400


def run(path, **shapes):
    feeds = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def joined(path, second_length):
    """A file that joins two inputs along their last axes."""
    model = onnx.load(save(path, [node("Concat", "x,b", axis=2)], [1, 3, "length"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", FLOAT, [1, 3, second_length]))
    onnx.save(model, path)
    return path


def test_a_size_goes_to_the_input_that_it_names(tmp_path):
    path = joined(tmp_path / "a.onnx", "other")
    real = run(path, x=(1, 3, 10), b=(1, 3, 50)).shape
    assert convcalc.analyze(path, size={"b": 50, "x": 10}).output == real
    for size, problem in [({"nosuch": 50}, "nosuch"), ({"x": 10}, "b is 1×3×other")]:
        with pytest.raises(convcalc.Error, match=problem):
            convcalc.analyze(path, size=size)
    with pytest.raises(convcalc.Error, match="b has no open axis"):
        convcalc.analyze(joined(tmp_path / "fixed.onnx", 7), size={"x": 10, "b": 50})
    path = joined(tmp_path / "shared.onnx", "length")
    assert convcalc.analyze(path, size={"b": 9}).output == run(path, x=(1, 3, 9), b=(1, 3, 9)).shape


@pytest.mark.parametrize(
    ("axes", "shape"),
    [(["T", "batch", 3], (100, 1, 3)), (["N", "batch", 3], (100, 1, 3)), (["frames", 3], (100, 3))],
)
def test_a_first_axis_is_not_always_the_batch(axes, shape, tmp_path):
    path = save(tmp_path / "a.onnx", [node("MatMul", "x,w")], axes, w=weights(3, 4))
    with pytest.raises(convcalc.Error, match="leaves its size open"):
        convcalc.analyze(path)
    assert convcalc.analyze(path, size=100).output == run(path, x=shape).shape


@pytest.mark.parametrize(("length", "ahead"), [(16, 9), (16, 14), (1100, 1080)])
def test_a_matrix_with_few_zeros_hides_reads(length, ahead, tmp_path):
    matrix = np.triu(weights(length, length), -ahead)
    path = save(tmp_path / "a.onnx", [node("MatMul", "x,w")], ["N", 1, length], w=matrix)
    pulses = np.eye(length, dtype=np.float32)[:, None]
    read = onnxruntime.InferenceSession(path).run(None, {"x": pulses})[0][:, 0, 0]
    report = convcalc.analyze(path, layout="NCT")
    assert not report.exact or report.reads([0]) == [np.flatnonzero(read).tolist()]


def test_what_replaces_the_nan_of_a_softmax_is_read(tmp_path):
    nodes = [
        node("Softmax", "x", "shares", axis=1),
        node("IsNaN", "shares", "nan"),
        node("Conv", "x,w", "c", pads=[4, 4]),
        node("Where", "nan,c,shares"),
    ]
    path = save(tmp_path / "a.onnx", nodes, [1, 3, 20], w=weights(3, 3, 9))
    spoiled = np.ones((1, 3, 20), np.float32)
    spoiled[0, 0, 10] = np.inf
    session = onnxruntime.InferenceSession(path)
    spoiled_twice = spoiled.copy()
    spoiled_twice[0, 0, 14] = -np.inf
    once, twice = (session.run(None, {"x": x})[0][0, 0, 10] for x in (spoiled, spoiled_twice))
    assert np.isinf(once) and np.isnan(twice)
    assert 14 in convcalc.analyze(path).reads([10])[0]


def test_weights_in_constant_nodes_are_parameters(tmp_path):
    conv = nn.Conv1d(3, 4, 3)
    tensors = {"w": conv.weight, "b": conv.bias.view(1, 4, 1)}
    nodes = [
        onnx.helper.make_node("Constant", [], [name], value=from_array(one.detach().numpy()))
        for name, one in tensors.items()
    ]
    path = save(
        tmp_path / "a.onnx", [*nodes, node("Conv", "x,w", "c"), node("Add", "c,b")], [1, 3, 9]
    )
    assert convcalc.analyze(path).params == sum(one.numel() for one in conv.parameters())


def test_a_loaded_model_is_asked_for_as_a_file(dynamic):
    with pytest.raises(convcalc.Error, match="from a ModelProto") as caught:
        convcalc.analyze(onnx.load(dynamic))
    assert ".onnx file" in caught.value.fix


def test_a_keras_export_has_the_names_of_its_layers():
    """Keras 3.16 wrote it through tf2onnx: a U-Net of one level with three ways of upsampling."""
    report = convcalc.analyze(ROOT / "tests/readers/onnx/keras_unet.onnx", size=32)
    assert (report.layout, report.output) == ("NHWC", (1, 32, 32, 1))
    assert report.row("separable_conv2d").rf == (8, 8)
    assert report.verify().complete


def test_a_mask_that_is_quantised_may_hide_nothing(tmp_path):
    nodes = [
        node("Transpose", "x", "keys", perm=[0, 2, 1]),
        node("MatMul", "x,keys", "scores"),
        node("Add", "scores,mask", "masked"),
        node("QuantizeLinear", "masked,scale,zero", "q"),
        node("DequantizeLinear", "q,scale,zero", "clipped"),
        node("Softmax", "clipped", "shares"),
        node("MatMul", "shares,x"),
    ]
    constants = {"mask": np.triu(np.full((8, 8), -1e4), 1), "scale": 0.02, "zero": np.uint8(128)}
    path = save(tmp_path / "a.onnx", nodes, [1, 8, 4], **constants)
    last_step = np.zeros((1, 8, 4), np.float32)
    last_step[0, 7] = 1
    assert onnxruntime.InferenceSession(path).run(None, {"x": last_step})[0][0, 0].all()
    assert not convcalc.analyze(path, layout="NTC").causal


@pytest.mark.parametrize(
    "made",
    [
        node("MaxPool", "x", kernel_shape=[3], strides=[2], auto_pad="VALID", ceil_mode=1),
        node("MaxPool", "x", kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"),
        node("ConvTranspose", "x,w", strides=[3], auto_pad="SAME_UPPER"),
    ],
)
def test_a_size_that_onnxruntime_disputes_has_a_note(made, tmp_path):
    path = save(tmp_path / "a.onnx", [made], [1, 3, 10], w=weights(3, 3, 2))
    report = convcalc.analyze(path)
    agrees = report.output == run(path, x=(1, 3, 10)).shape
    assert agrees or "onnxruntime may differ" in report.network.graph.assumptions[0]


def test_a_norm_has_the_parameters_that_the_file_holds(tmp_path):
    nodes = [node("LayerNormalization", "x,w", axis=1)]
    path = save(tmp_path / "a.onnx", nodes, [1, 2, 10], w=weights(10))
    assert convcalc.analyze(path).params == onnx.load(path).graph.initializer[0].dims[0]


def test_a_group_norm_may_have_one_weight_for_each_group(tmp_path):
    nodes = [node("GroupNormalization", "x,w,b", num_groups=2)]
    path = save(tmp_path / "a.onnx", nodes, [1, 4, 10], 18, w=weights(2), b=weights(2))
    report = convcalc.analyze(path)
    assert (report.output, report.params) == (run(path, x=(1, 4, 10)).shape, 4)


def test_an_input_of_no_known_type_is_refused(tmp_path):
    model = onnx.load(path := save(tmp_path / "a.onnx", [node("Relu", "x")], [1, 2, 6]))
    model.graph.input[0].type.tensor_type.elem_type = 127
    onnx.save(model, path)
    with pytest.raises(convcalc.Error, match="no known type"):
        convcalc.analyze(path)


@pytest.mark.parametrize("external", [False, True])
def test_a_run_without_the_real_weights_is_no_complete_verification(external, tmp_path):
    path = save(tmp_path / "a.onnx", [node("Conv", "x,w")], [1, 16, 20], w=weights(16, 16, 3))
    onnx.save(onnx.load(path), path, save_as_external_data=external)
    verification = convcalc.analyze(path).verify()
    assert (verification.agrees, verification.complete) == (True, not external)


def test_an_axis_with_a_made_up_name_is_not_offered_to_set():
    with pytest.raises(convcalc.SpecError) as refusal:
        convcalc.analyze(ROOT / "tests/readers/onnx/keras_unet.onnx")
    assert "--size 256" in refusal.value.fix
    assert "--set" not in refusal.value.fix
