"""No verdict rests on a guess. Each leak here is confirmed by a gradient in real torch."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convcalc
from convcalc.analysis.lint.leaks import find_leak
from tests.conftest import ROOT

CAUSAL = "conv:4,k3,causal"


class Wired(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def last_read(model, shape, output_axis, output, input_axis):
    x = torch.rand(shape, requires_grad=True)
    y = model(x).select(output_axis, output)
    y.backward(torch.rand_like(y))
    return int(x.grad.movedim(input_axis, 0).flatten(1).any(1).nonzero().max())


@pytest.mark.parametrize(
    "rest",
    [
        "flatten linear:16 linear:256 reshape(1,4,64) conv:1,k3,causal",
        "flatten linear:128 reshape(1,4,32) conv:1,k1",
        "gap linear:64",
        "gap flatten linear:64 relu",
        "gap pad(9,0)",
        "gap Upsample(size=20)",
        "select(2) unsqueeze(1) expand(1,20,4) gru:4,batch_first",
    ],
)
def test_time_rebuilt_from_a_summary_is_not_causal(cli, rest):
    result = cli("-i", "1,1,64", "-l", f"{CAUSAL} {rest}", "--expect", "causal", "--verify")
    assert result.returncode == 1
    assert re.search(r"output \d+ reads input 63", result.stderr)
    assert "disagrees" not in result.stdout


@pytest.mark.parametrize(
    "layers",
    [
        "conv:64,k3,causal gap flatten",  # its 64 channels were there before time collapsed
        f"{CAUSAL} gap flatten linear:64 linear:10",
        f"{CAUSAL} gap flatten linear:10 GLU",
    ],
)
def test_a_head_stays_causal_and_says_up_to_where(cli, layers):
    result = cli("-i", "1,1,64", "-l", layers, "--expect", "causal")
    assert result.returncode == 0
    assert "yes along input axis 2 (L) up to conv1" in result.stdout


def test_a_width_that_equals_the_length_is_no_time_axis():
    squeeze = "conv:64,k3,s2,causal,name=x gap conv:k1 sigmoid mul:from=x"
    tokens = "conv:8,k4,s4 Flatten(2) transpose(1,2) linear:16"
    assert convcalc.analyze([squeeze], (1, 1, 64)).exact
    assert convcalc.analyze([tokens], (1, 3, 16, 16)).rf == (4, 4)


def test_an_output_as_long_as_the_input_is_stamped_by_its_index(cli):
    model = nn.Sequential(nn.ZeroPad1d((15, 0)), nn.Conv1d(1, 4, 16, 8), nn.Upsample(size=65))
    assert last_read(model, (1, 1, 65), 2, 58, 2) == 64
    result = cli(
        "-i", "1,1,65", "-l", "conv:4,k16,s8,causal Upsample(size=65)", "--expect", "causal"
    )
    assert result.returncode == 1
    assert "output 58 reads input 64" in result.stderr
    assert convcalc.analyze(model, (1, 1, 65)).lookahead == (6,)


def heads_merged_wrongly(x, qkv):
    q, k, v = (part.view(1, 64, 4, 8).transpose(1, 2) for part in qkv(x).split(32, 2))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).contiguous().view(1, 64, 32)


def view_for_transpose(x, conv):
    return conv(F.pad(x, (2, 0))).view(1, -1, 8)


@pytest.mark.parametrize(
    ("model", "shape", "axis", "output"),
    [
        (Wired(heads_merged_wrongly, nn.Linear(32, 96)), (1, 64, 32), 1, 15),
        (Wired(view_for_transpose, nn.Conv1d(1, 8, 3)), (1, 1, 64), 2, 7),
    ],
)
def test_a_view_that_scrambles_time_is_not_causal_and_has_a_witness(model, shape, axis, output):
    assert last_read(model, shape, 1, output, axis) == 63
    report = convcalc.analyze(model, shape)
    assert not report.causal
    verification = report.verify()
    assert verification.agrees
    assert f"output {output} reads input 63" in verification.measurement.witnesses[0]


@pytest.mark.parametrize(
    "layers",
    [
        "conv:8,k4,s2,causal reshape(1,32,8) linear:8",
        "conv:4,k3,causal reshape(1,64,4) conv:2,k3,causal",
    ],
)
def test_a_view_for_a_transpose_is_not_causal_at_any_length(cli, layers):
    assert cli("-i", "1,1,64", "-l", layers, "--expect", "causal").returncode == 1


MIXER = ("-i", "1,48,7", "-l", "transpose(1,2) linear:48 transpose(1,2)")


@pytest.mark.parametrize(
    "request_",
    [
        ("--expect", "causal"),
        ("--expect", "rf<=1"),
        ("--expect", "exact"),
        ("--get", "rf"),
        ("--get", "lookahead"),
        ("--rate", "50"),
        ("trace",),
        ("solve",),
    ],
)
def test_what_depends_on_a_guessed_layout_exits_2(cli, request_):
    result = cli(*request_, *MIXER)
    assert result.returncode == 2
    assert "--layout NCT or --layout NTC" in result.stderr


def test_a_guessed_layout_is_marked_and_never_confirmed(cli):
    assert "NCL is a guess" in cli(*MIXER).stdout
    content = json.loads(cli(*MIXER, "--verify", "--format", "json").stdout)
    assert (content["causal"], content["layout_choices"]) == (None, ["NCT", "NTC"])
    assert not content["verify"]["complete"]
    assert not any(figure["agrees"] for figure in content["verify"]["field"]["figures"])
    assert cli(*MIXER, "--get", "params").stdout == f"{48 * 49}\n"
    assert cli(*MIXER, "--layout", "NTC", "--get", "rf").stdout == "global\n"


@pytest.mark.parametrize(
    ("layers", "shape", "layout", "causal"),
    [
        ("relu", (1, 9, 4), None, True),  # every layout agrees
        ("cumsum(0) relu", (9, 2, 4), None, True),
        ("Softmax(0)", (9, 2, 4), None, None),  # time may come first
        ("conv:k1x3,p0x1", (1, 2, 6, 16), None, None),
        ("conv:k1x3,p0x1", (1, 2, 6, 16), "NCHW", None),
        ("conv:k1x3,p0x1", (1, 2, 6, 16), "NCTF", True),
        ("conv:k1x3,p0x1", (1, 2, 6, 16), "NCFT", False),
        ("conv:k3,p1", (1, 2, 6, 16), None, False),
        ("conv:k3,causal", (1, 2, 6, 16), None, True),
        ("conv:k3x1,p1x0", (1, 2, 16, 1), None, False),  # an axis of size 1 is not time
        ("linear:4 gru:4,batch_first", (1, 9, 4), None, True),
    ],
)
def test_a_verdict_stands_if_every_possible_layout_gives_it(layers, shape, layout, causal):
    assert convcalc.analyze([layers], shape, layout=layout).causal is causal


def test_a_recurrence_across_frequencies_is_not_causal():
    def run(x, conv, gru):
        steps = conv(x).permute(0, 3, 1, 2).flatten(2)
        return gru(steps)[0].view(1, 16, 4, 6).permute(0, 2, 3, 1)

    model = Wired(run, nn.Conv2d(2, 4, 1), nn.GRU(24, 12, batch_first=True, bidirectional=True))
    assert last_read(model, (1, 2, 6, 16), 3, 0, 3) == 15
    assert convcalc.analyze(model, (1, 2, 6, 16)).causal is False


def test_a_loop_over_time_is_not_called_leaky():
    def run(x, fc):
        state, steps = x.new_zeros(1, 16), []
        for step in x.unbind(1):
            steps.append(state := torch.tanh(fc(state) + step))
        return torch.stack(steps, 1)

    model = Wired(run, nn.Linear(16, 16))
    assert last_read(model, (1, 12, 16), 1, 5, 1) == 5
    assert convcalc.analyze(model, (1, 12, 16)).causal is None
    assert convcalc.analyze(model, (1, 12, 16), layout="NTC").causal is not False


def test_an_axis_of_size_one_is_still_that_axis():
    def run(x, down, fc):
        y = down(x)
        return F.interpolate(fc(y.flatten(2).mT).mT.reshape(y.shape), scale_factor=4)

    report = convcalc.analyze(Wired(run, nn.Conv2d(2, 3, 4, 4), nn.Linear(3, 3)), (1, 2, 64, 4))
    assert (report.output[2:], report.jump, report.rf) == ((64, 4), (1, 1), (4, 4))


def test_a_reduction_over_a_fixed_slice_is_not_global():
    model = Wired(lambda x, conv: conv(x)[..., :8].mean(2, keepdim=True), nn.Conv1d(1, 4, 3))
    assert last_read(model, (1, 1, 64), 2, 0, 2) == 9
    assert convcalc.analyze(model, (1, 1, 64)).rf == (10,)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizes_read_what_floats_pick(mode):
    for size, size_out in [(2, 82), (26, 44), (6, 37), (14, 46), (3, 141), (7, 21)]:
        picked = F.interpolate(torch.arange(size).float().view(1, 1, -1), size_out, mode=mode)
        report = convcalc.analyze([f"Upsample(size={size_out}, mode='{mode}')"], (1, 1, size))
        for output, read in enumerate(picked.view(-1).long().tolist()):
            trace = report.trace([output])
            assert trace.positions == [[read]] if trace.exact else read in trace.positions[0]
        assert report.exact or mode == "nearest-exact"


def test_a_pad_that_the_next_window_uses_does_not_make_a_leak_good():
    padded = "ZeroPad1d((4,0)) conv:k5 ZeroPad1d((4,0)) conv:k5"
    report = convcalc.analyze([f"avgpool:5,s1,p2 {padded}"], (1, 1, 32))
    leak = find_leak(report.network, report.tensor)
    assert report.network.graph.nodes[leak.node].name == "avgpool1"
    assert "set padding=0, and put pad(4, 0) before it" in leak.fix
    assert convcalc.analyze([f"pad(4,0) avgpool:5,s1 {padded}"], (1, 1, 32)).causal


def test_the_manuals_test_of_a_new_layer_fails_with_a_wrong_kernel(monkeypatch):
    monkeypatch.setitem(convcalc.layers.BY_NAME, "hold", None)
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert "kernel=args.times," in code
    with pytest.raises(AssertionError):
        exec(code.replace("kernel=args.times,", "kernel=args.times + 2, padding=1,"), {})


class Pair(Wired):
    def forward(self, x, y):
        return self.function(x, y, *self.layers)


def first_output_reads(model, shapes, axis):
    """The last step of the second input that output 0 reads. Both have time on `axis`."""
    x, y = (torch.rand(shape, requires_grad=True) for shape in shapes)
    model(x, y).select(axis, 0).square().sum().backward()
    return int(y.grad.movedim(axis, 0).flatten(1).any(1).nonzero().max())


@pytest.mark.parametrize("length", [12, 24, 48])
@pytest.mark.parametrize(
    "merge",
    [
        lambda x, y: x * y.mean(1, keepdim=True),
        lambda x, y: x + y[:, -1:],
        lambda x, y: (x @ y.mT).softmax(-1) @ y,
        lambda x, y: x @ (y.mT @ y),
    ],
)
def test_a_summary_of_another_series_reads_ahead_whatever_its_length(merge, length):
    model, shapes = Pair(merge), [(1, 24, 4), (1, length, 4)]
    assert first_output_reads(model, shapes, 1) == length - 1
    report = convcalc.analyze(model, shapes, layout={"x": "NTC", "y": "NTC"}, wrt="y")
    assert report.causal is not True
    assert not report.exact or report.reads([0])[0][-1] == length - 1


def test_a_decoder_reads_all_of_a_longer_memory():
    layer = "TransformerDecoderLayer(4,2,8,batch_first=True,causal=True)"
    spec = {
        "inputs": {"tgt": [1, 8, 4], "mem": [1, 12, 4]},
        "layers": [{"type": layer, "from": ["tgt", "mem"]}],
    }
    report = convcalc.analyze(spec)
    assert report.exact and report.causal is False


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("shape", "ahead"),
    [
        ((1, 24), lambda y: F.pad(y[:, 2:], (0, 2))[:, None]),
        ((1, 12), lambda y: y.roll(-1, 1).repeat_interleave(2, 1)[:, None]),
        ((1, 24), lambda y: y.sum(1)[:, None, None]),
        ((1, 2, 4, 24), lambda y: F.avg_pool2d(y, 3, 1, 1).mean(2)),
    ],
)
def test_a_track_or_a_spectrogram_beside_a_series_has_time(shape, ahead, swapped):
    model = Pair(lambda x, y, conv: conv(x) + ahead(y), nn.Conv1d(2, 2, 1))
    shapes = [(1, 2, 24), shape]
    assert first_output_reads(model, shapes, -1) > 0
    if swapped:
        model = Pair(lambda y, x, conv: conv(x) + ahead(y), nn.Conv1d(2, 2, 1))
        shapes.reverse()
    assert convcalc.analyze(model, shapes).causal is not True


@pytest.mark.parametrize("layers", [1, 2])
def test_a_first_state_has_no_time(layers):
    model = Pair(lambda x, h, gru: gru(x, h), nn.GRU(4, 4, layers, batch_first=True))
    report = convcalc.analyze(model, [(1, 8, 4), (layers, 1, 4)])
    assert report.causal and report.exact


def test_a_cache_is_the_past_but_a_series_that_comes_first_is_not():
    shapes = [(1, 2, 8), (1, 2, 2)]
    streaming = Pair(lambda x, cache, conv: conv(torch.cat([cache, x], 2)), nn.Conv1d(2, 2, 3))
    assert convcalc.analyze(streaming, shapes).causal
    joined = Pair(lambda x, y: F.pad(torch.cat([y, x], 2), (-1, 1)))
    assert first_output_reads(joined, shapes, -1) == 1
    assert convcalc.analyze(joined, shapes, layout={"x": "NCT", "y": "NCT"}).causal is False


def test_a_series_that_is_joined_in_front_and_read_step_by_step_is_no_cache():
    model, shapes = Pair(lambda x, y: torch.cat([y, x], 2)[..., 1:17] + x), [(1, 2, 16)] * 2
    assert first_output_reads(model, shapes, -1) == 1
    assert convcalc.analyze(model, shapes, layout={"x": "NCT", "y": "NCT"}).causal is False


def test_a_vector_that_weighs_the_channels_is_no_series():
    model = Pair(lambda x, y, conv: torch.einsum("bct,bc->bt", conv(x), y), nn.Conv1d(2, 8, 1))
    assert convcalc.analyze(model, [(1, 2, 16), (1, 8)]).causal


@pytest.mark.parametrize("after", ["", "conv:k1", "conv:k2,g4,causal", "upsample:2"])
def test_a_reshape_in_place_of_the_transpose_back_behind_a_stride(after):
    x = torch.rand(1, 2, 32, requires_grad=True)
    nn.Conv1d(2, 4, 2, 2)(x).mT.reshape(1, 4, 16)[..., 0].sum().backward()
    layers = [f"conv:4,k2,s2 transpose(1,2) linear:4 reshape(1,4,16) {after}"]
    report = convcalc.analyze(layers, (1, 2, 32), layout="NCT")
    assert report.causal is (False if after else None)
    assert not after or report.reads([0])[0] == x.grad.any(1)[0].nonzero().flatten().tolist()


def test_heads_merged_wrongly_behind_a_stride():
    def run(x, conv):
        heads = conv(x).mT.unflatten(2, (2, 2)).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return y.contiguous().view(1, 16, 4)

    model = Wired(run, nn.Conv1d(1, 4, 2, 2))
    report = convcalc.analyze(model, (1, 1, 32))
    assert report.exact and report.jump == [2]
    assert report.lookahead == [last_read(model, (1, 1, 32), 1, 7, 2) - 15]


def test_an_axis_that_a_stride_left_with_one_step_survives_in_the_batch():
    def run(x, gru, conv):
        bands = F.avg_pool2d(x, 3, 2).permute(0, 2, 3, 1)
        return conv(gru(bands.flatten(0, 1))[0].view(2, 1, 7, 5).permute(0, 3, 1, 2))

    model = Wired(run, nn.GRU(4, 5, batch_first=True), nn.Conv2d(5, 4, 3, padding=1))
    report = convcalc.analyze(model, (2, 4, 4, 16), layout="NCFT")
    assert model(torch.ones(2, 4, 4, 16)).shape[2:] == (1, 7)
    assert list(map(list, report.trace(input_at=[0, 0]).positions)) == [[0], [*range(7)]]


@pytest.mark.parametrize("wrt", ["img", "x"])
def test_an_image_beside_a_series_is_not_judged(wrt):
    layers = ["conv:4,k3,same gap flatten unsqueeze:-1,name=b", f"{CAUSAL},from=x add:from=b"]
    assert convcalc.analyze(layers, {"img": (1, 3, 8, 8), "x": (1, 4, 16)}, wrt=wrt).get("causal")


@pytest.mark.parametrize(
    ("forward", "jump"),
    [
        (lambda x: torch.stack([x[..., i : i + 2] for i in range(0, 20, 2)], 2).mean(3), 2),
        (lambda x: torch.stack([x[..., i : i + 6] for i in range(0, 15, 2)], 2).mean(3), 2),
        (lambda x: x.reshape(4, 1, 2, 20).transpose(2, 3).reshape(4, 1, 40), 0.5),
    ],
)
def test_frames_and_shuffles_as_exporters_write_them(forward, jump):
    report = convcalc.analyze(Wired(forward), (4, 2, 20), layout="NCT")
    assert report.exact and report.jump == [jump]
    assert report.reads([3])[0][-1] == last_read(Wired(forward), (4, 2, 20), 2, 3, 2)


def test_a_lone_step_that_is_repeated_reads_nothing_ahead():
    layer = nn.Upsample(scale_factor=2, mode="linear", align_corners=True)
    assert convcalc.analyze(layer, (1, 8, 1), layout="NCT").causal is not False


def test_a_lone_step_is_not_taken_for_the_heads_that_its_mask_is_spread_over():
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Wired(lambda x, layer: layer(x, src_key_padding_mask=x[..., 0] > 9), encoder)
    report = convcalc.analyze(model, (2, 1, 4), layout="NTC")
    assert not report.exact or report.jump == [1]


def test_random_windows_behind_a_norm_leave_the_jump_unknown():
    assert not convcalc.analyze(["inorm FractionalMaxPool2d(2,9)"], (1, 2, 26, 26)).exact


@pytest.mark.parametrize("strided", ["keys", "queries"])
def test_local_figures_follow_the_queries_where_the_keys_have_another_length(strided):
    def attended(x, first, stride, last, attend=F.scaled_dot_product_attention):
        x = first(x)
        q, k = (x, stride(x)) if strided == "keys" else (stride(x), x)
        return last(attend(q.mT, k.mT, k.mT).mT)

    layers = nn.Conv1d(1, 4, 3, padding=1), nn.Conv1d(4, 4, 8, 8), nn.Conv1d(4, 1, 3, padding=1)
    x = torch.rand(1, 1, 64, requires_grad=True)
    y = attended(x, *layers, attend=lambda q, k, v: q)
    y[0, 0, 4].backward()
    read, jump = x.grad.flatten().nonzero(), 64 // y.size(-1)
    report = convcalc.analyze(Wired(attended, *layers), x.shape)
    assert (report.jump, report.local_rf) == ([jump], [len(read)])
    assert report.local_lookahead == [int(read.max()) - (5 * jump - 1)]


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(10, 4), nn.Conv2d(2, 4, 3, padding=1)

    def forward(self, label, x):
        return self.conv(x).flatten(2).mT * self.table(label).reshape(len(x), 1, 4)


@pytest.mark.parametrize("wrt", ["x", "label"])
@pytest.mark.parametrize("label", [(1,), (2,), (2, 1)])
def test_a_label_beside_an_image_is_no_series_to_be_causal_along(label, wrt):
    model, x = Conditioned(), torch.rand(label[0], 2, 6, 6, requires_grad=True)
    inputs = {"label": torch.zeros(label, dtype=torch.long), "x": x}
    model(**inputs)[0, 0].sum().backward()
    assert x.grad[0, :, 1, 1].any()
    assert convcalc.analyze(model, inputs, wrt=wrt).causal is not True


class Gained(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.spread, self.gru = spread, nn.GRU(4, 4)

    def forward(self, x, gain):
        return self.gru(x * self.spread(gain))[0]


AHEAD = {
    "rolled": lambda gain: gain.roll(-1)[:, None, None],
    "normalised": lambda gain: gain.norm(),
    "framed": lambda gain: gain.view(6, 2).mean(1).repeat_interleave(2).view(12, 1, 1),
}


@pytest.mark.parametrize("batch", [2, 12])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", AHEAD)
def test_a_list_as_long_as_a_series_is_no_label(name, order, batch):
    model, gain = Gained(AHEAD[name]), torch.rand(12, requires_grad=True)
    inputs = dict([("x", torch.rand(12, batch, 4)), ("gain", gain)][::order])
    model(**inputs)[0].sum().backward()
    assert gain.grad[1:].any()
    assert convcalc.analyze(model, inputs).causal is not True


@pytest.mark.parametrize("batch", [2, 12])
def test_a_list_that_meets_the_batch_is_a_label_wherever_the_batch_lies(batch):
    model, x = Gained(lambda gain: gain[None, :, None]), torch.rand(12, batch, 4).requires_grad_()
    inputs = {"x": x, "gain": torch.rand(batch)}
    model(**inputs)[0].sum().backward()
    assert not x.grad[1:].any()
    report = convcalc.analyze(model, inputs)
    assert (report.causal, report.inputs[1].layout) == (True, "N")


class Modulated(Conditioned):
    def forward(self, token, x):
        return self.conv(x).flatten(2).mT * F.linear(token, self.table.weight[:4])


def test_nor_is_one_token_beside_an_image():
    inputs = {"token": (2, 1, 4), "x": (2, 2, 6, 6)}
    for layout in (None, {"token": "NLC"}):
        assert convcalc.analyze(Modulated(), inputs, layout=layout).causal is not True


class Gated(nn.Module):
    def forward(self, x, gate):
        return x.permute(0, 2, 1) * gate.roll(-1, 2)


def test_one_inputs_guessed_layout_proves_nothing_of_anothers():
    x, gate = torch.rand(2, 16, 3), torch.rand(2, 3, 16, requires_grad=True)
    Gated()(x, gate)[0, 0, 4].backward()
    assert gate.grad[0, 0, 5]
    assert convcalc.analyze(Gated(), [x.shape, gate.shape]).causal is None


@pytest.mark.parametrize("threshold", [0, 1e9])
def test_work_on_selected_steps_has_no_exact_cost(threshold):
    def routed(x, expert):
        chosen, y = x[..., 0] > threshold, x.clone()
        y[chosen] = expert(x[chosen])
        return y

    model = Wired(routed, nn.Linear(4, 4))
    report = convcalc.analyze(model, (1, 32, 4), layout="NTC")
    assert report.output == model(torch.randn(1, 32, 4)).shape
    assert not report.macs_exact
