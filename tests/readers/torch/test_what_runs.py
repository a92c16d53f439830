"""A recording follows what torch really runs: patched modules, masks, chance and types."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convcalc import ShapeError, SpecError, analyze
from convcalc.readers.origin import Overrides
from convcalc.readers.torch import Model, internals
from tests.readers.torch.models import Net, conv, measured_reads

SHAPE = (1, 4, 16)


def rows(model, shape, **options):
    nodes = analyze(model, shape, **options).network.graph.nodes[1:]
    return [(node.name, node.layer.name, dict(node.args)) for node in nodes]


def test_a_patched_convolution():
    layer = conv(1)
    layer._conv_forward = lambda x, weight, bias: F.conv1d(F.avg_pool1d(x, 5, 1, 2), weight, bias)
    report = analyze(nn.Sequential(layer), SHAPE)
    assert list(report.trace([8]).positions[0]) == measured_reads(layer, SHAPE)[8]
    assert (report.rf, report.lookahead) == ([5], [2])


def test_an_edited_convolution():
    layer = conv(3, padding_mode="reflect")
    layer.dilation, layer.padding = (2,), (2,)
    report = analyze(nn.Sequential(layer), SHAPE)
    assert report.output == report["0"].output == layer(torch.ones(SHAPE)).shape == (1, 4, 14)


@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        (
            "Conv2d",
            {
                "in_channels": 2,
                "out_channels": 3,
                "kernel_size": 3,
                "padding": (1, 2),
                "padding_mode": "circular",
            },
            (1, 2, 6, 6),
        ),
        (
            "Conv1d",
            {
                "in_channels": 4,
                "out_channels": 3,
                "kernel_size": 4,
                "padding": "same",
                "padding_mode": "reflect",
            },
            SHAPE,
        ),
        ("ReflectionPad1d", {"padding": (2, 0)}, SHAPE),
        ("ConstantPad1d", {"padding": 2, "value": 0}, SHAPE),
        ("ZeroPad2d", {"padding": 1}, SHAPE),
        ("Identity", {}, SHAPE),
        ("ReLU6", {"inplace": True}, SHAPE),
        ("Dropout1d", {"p": 0.25}, SHAPE),
        ("Softsign", {}, SHAPE),
        ("Softmax2d", {}, SHAPE),
        ("SyncBatchNorm", {"num_features": 4}, SHAPE),
        ("LocalResponseNorm", {"size": 3}, SHAPE),
        ("LPPool1d", {"norm_type": 2, "kernel_size": 2}, SHAPE),
        ("AdaptiveAvgPool2d", {"output_size": (None, 2)}, SHAPE),
        ("Upsample", {"scale_factor": 0.5, "mode": "area"}, SHAPE),
        ("UpsamplingBilinear2d", {"scale_factor": 2}, (1, 2, 6, 6)),
        ("Embedding", {"num_embeddings": 9, "embedding_dim": 4, "max_norm": 1}, (1, 6)),
        ("RNN", {"input_size": 16, "hidden_size": 3, "nonlinearity": "relu"}, SHAPE),
        (
            "LSTM",
            {
                "input_size": 16,
                "hidden_size": 5,
                "num_layers": 2,
                "batch_first": True,
                "bidirectional": True,
                "proj_size": 3,
            },
            SHAPE,
        ),
    ],
)
@pytest.mark.parametrize("train", [False, True])
def test_a_module_is_one_row_of_its_own_type(name, args, shape, train):
    assert rows(nn.Sequential(getattr(nn, name)(**args)), shape, train=train) == [("0", name, args)]


def test_self_attention_is_one_row_each_time_it_is_called():
    def forward(m, x):
        y = m.mha(x, x, x)[0]
        return m.mha(y, y, y)[0]

    args = {"embed_dim": 16, "num_heads": 2, "batch_first": True}
    model = Net(forward, mha=nn.MultiheadAttention(**args))
    assert rows(model, ("N", 4, 16)) == [(n, "MultiheadAttention", args) for n in ("mha", "mha_2")]
    assert analyze(model, SHAPE).params == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    ("module", "spec"),
    [
        (nn.BatchNorm2d(4), "BatchNorm2d(4)"),
        (nn.LSTM(5, 3), "LSTM(5, 3)"),
        (nn.ReflectionPad1d(20), "ReflectionPad1d(20)"),
        (conv(3, 5, padding_mode="reflect"), "Conv1d(5, 5, 3)"),
    ],
)
def test_a_check_in_a_modules_own_code_gets_the_message_of_a_spec(module, spec):
    with pytest.raises(ShapeError) as of_model:
        analyze(nn.Sequential(module), SHAPE)
    with pytest.raises(ShapeError) as of_spec:
        analyze([spec], SHAPE)
    assert (of_model.value.layer, bool(of_model.value.fix)) == ("0", True)
    assert of_model.value.problem.partition(" ")[2] == of_spec.value.problem.partition(" ")[2]


def encoder(**options):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return Net(lambda m, x: m.t(x.mT, **options).mT, t=nn.TransformerEncoder(layer, 2))


FUTURE = torch.ones(16, 16).triu(1).bool()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "ahead"),
    [
        ({"mask": FUTURE.triu(2), "is_causal": True}, 2),
        ({"mask": torch.zeros_like(FUTURE), "is_causal": True}, 10),
        ({"mask": 0.5 * FUTURE.double()}, 0),  # the fused kernel hides whatever is not zero
    ],
)
def test_a_mask_that_torchs_kernels_read_differently_is_never_causal(options, ahead):
    model = encoder(**options).double()
    assert measured_reads(model, SHAPE)[5][-1] == 5 + ahead
    report = analyze(model, SHAPE, layout="NCT")
    if "is_causal" in options:  # the fused kernel's reads include those of the plain code
        assert report.exact and report.causal is False
        assert report.trace([5]).positions[0][-1] == 5 + ahead
    else:
        assert not report.exact and report.causal is None


def test_the_bound_on_a_hint_against_a_band_covers_what_the_hint_reads():
    band = FUTURE.triu(3) | FUTURE.triu(3).T

    def forward(m, x):
        x = x.mT
        return m.a(x, x, x, attn_mask=band, need_weights=False, is_causal=True)[0].mT

    model = Net(forward, a=nn.MultiheadAttention(4, 2, batch_first=True))
    assert measured_reads(model, SHAPE, train=True)[-1] == list(range(16))
    report = analyze(model, SHAPE, layout="NCT")
    assert not report.exact and report.rf[0] in (None, 16)


def test_a_hint_that_agrees_with_its_mask_stays_exact():
    report = analyze(encoder(mask=FUTURE, is_causal=True), SHAPE, layout="NCT")
    assert report.exact and report.causal


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_fixed_padding_mask_hides_its_steps():
    model = encoder(src_key_padding_mask=torch.arange(16)[None] > 9)
    report = analyze(model, SHAPE, layout="NCT")
    measured = measured_reads(model, SHAPE)[:10]  # a fused kernel gives zeros for the others
    assert [list(report.reads([step])[0]) for step in range(10)] == measured


@pytest.mark.parametrize(
    "draw",
    [
        lambda m: torch.rand(1).item() < 0.3,
        lambda m: torch.rand(()) < 0.3,
        lambda m: torch.empty(3).uniform_()[1:].sum().tolist() < 0.3,
        lambda m: torch.randperm(4).numpy()[0] == 0,
        lambda m: len((torch.rand(4) > 0.5).nonzero()) == 0,
        lambda m: F.dropout(torch.ones(1), 0.5).any(),
        lambda m: random.random() < 0.3,
        lambda m: np.random.rand() < 0.3,
        lambda m: m.generator.random() < 0.3,
    ],
)
def test_a_branch_on_a_random_value_is_a_bound(draw):
    model = Net(lambda m, x: m.a(x) if draw(m) else x * 2, a=conv(), generator=random.Random(0))
    report = analyze(model, SHAPE, layout="NCT")
    assert not report.exact and report.causal is None
    assert not all(fitted.fit.macs_exact for fitted in report.network.fitted)


def test_noise_and_fixed_branches_stay_exact():
    def forward(m, x):
        x = x + torch.randn_like(x) * torch.rand(())
        return m.a(x) if F.dropout(torch.ones(1), 0.5, False).item() else x

    report = analyze(Net(forward, a=conv()), SHAPE)
    assert report.exact and report.rf == [3]


def test_a_random_shape_is_refused():
    with pytest.raises(SpecError, match="depends on random numbers"):
        analyze(Net(lambda m, x: x[..., : random.randint(1, 999)]), (1, 1, 1000))


@pytest.mark.parametrize("reduce", [torch.any, torch.all, torch.sum, torch.amax])
def test_a_reduction_over_no_axes(reduce):
    model = Net(lambda m, x: reduce(x, dim=()))
    assert analyze(model, SHAPE).output == model(torch.ones(SHAPE)).shape


@pytest.mark.parametrize(
    ("function", "fix"),
    [
        (lambda m, x: m.a(x.double()), ".float()"),
        (lambda m, x: m.a((x > 0).long()), ".float()"),
        (lambda m, x: m.rnn(x.mT.half())[0], ".float()"),
        (lambda m, x: m.mha(*[x.mT.double()] * 3)[0], ".float()"),
        (lambda m, x: F.linear(m.a(x).mT, torch.ones(3, 4).double()), ".double()"),
        (lambda m, x: x @ x.mT.half(), ".half()"),
        (lambda m, x: F.layer_norm(x.double(), x.shape[1:], x[0]), ".float()"),
        (lambda m, x: x.long().add_(x), ".float()"),
        (lambda m, x: x.long().mean(), ".float()"),
        (lambda m, x: (x > 0).softmax(-1), ".float()"),
        (lambda m, x: F.interpolate(x.long(), scale_factor=2, mode="linear"), ".float()"),
        (lambda m, x: x.masked_fill(x, 0), ".bool()"),
        (lambda m, x: x.half().masked_fill(x > 0, -1e9), ".float()"),
        (lambda m, x: x.gather(2, x), ".long()"),
        (lambda m, x: x.scatter(2, (x > 9).long(), x.double()), ".double()"),
        (lambda m, x: F.scaled_dot_product_attention(x, x, x.double()), ".float()"),
    ],
)
@pytest.mark.parametrize("length", [16, 10**6])
def test_what_torch_rejects_for_its_type_is_rejected_with_a_fix(function, fix, length):
    model = Net(function, a=conv(), rnn=nn.GRU(4, 4), mha=nn.MultiheadAttention(4, 2))
    with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)):
        model(torch.ones(SHAPE))
    with pytest.raises(ShapeError) as caught:
        analyze(model, (1, 4, length))
    assert caught.value.fix.endswith(fix)


def test_the_input_has_a_type_that_the_model_takes():
    model = Net(lambda m, x: m.a(x) * m.gain, gain=nn.Parameter(torch.ones(()).double()), a=conv())
    assert analyze(model, SHAPE).output == model(torch.ones(SHAPE)).shape


def volume(x):
    return x.unflatten(1, (2, 2)).unflatten(-1, (4, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.local_response_norm(x.view(2, 2, 4, 4).unfold(-3, 2, 1), 1),
        lambda m, x: F.local_response_norm(volume(x), 1),
        lambda m, x: m.c(volume(x).movedim(-2, 1)[:, :2]).view(1, -1),
        lambda m, x: m.c(volume(x).movedim(-1, 1)[:, :2]).view(1, -1),
        lambda m, x: x.mT.flip(1).view(1, -1),
        lambda m, x: x.mT.softmax(1).view(1, -1),
        lambda m, x: F.pad(x.mT, (0, -1)).view(1, -1),
        lambda m, x: torch.einsum("ncl,oc->nol", x, x[0, :, :4]).view(1, -1),
        lambda m, x: torch.fft.rfft(x, dim=1).view(1, -1),
        lambda m, x: x[..., :1].expand(SHAPE).add_(1),
    ],
)
def test_a_view_fails_exactly_where_it_does_in_torch(function):
    model = Net(function, c=nn.Conv3d(2, 3, 1))
    try:
        expected = model(torch.ones(SHAPE)).shape
    except RuntimeError:
        with pytest.raises(ShapeError):
            analyze(model, SHAPE)
    else:
        assert analyze(model, SHAPE).output == expected


def test_a_view_of_a_large_result_without_a_rule():
    model, shape = Net(lambda m, x: x.mT.flip(1).view(1, -1)), (1, 4, 10**5)
    with pytest.raises(RuntimeError, match="view size"):
        model(torch.ones(shape))
    with pytest.raises(ShapeError, match="view size"):
        analyze(model, shape)


def test_a_counter_in_the_model_comes_back_as_it_was():
    def counting(m, x):
        m.calls.update(["old", "new"])
        return x.relu()

    model = Net(counting)
    model.calls = Counter(old=3)
    analyze(model, (1, 2, 8))
    assert model.calls == {"old": 3}


def test_a_run_on_real_values_leaves_running_statistics_alone():
    norm = nn.BatchNorm1d(4)
    Model(norm).graph(Overrides(SHAPE, train=True, real_values=True))
    assert not norm.running_mean.any() and not norm.num_batches_tracked


def test_a_private_part_that_torch_lacks_is_named():
    with pytest.raises(SpecError, match=r"has no torch:_C\._Renamed"):
        internals._private("torch:_C._Renamed")


def drawing_from(generator):
    return lambda: generator.random()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        drawing_from(np.random.default_rng(0)),
        random.Random(0).random,
    ],
)
def test_a_branch_on_a_generator_that_the_model_does_not_hold_is_a_bound(draw):
    assert not analyze(Net(lambda m, x: m.a(x) if draw() < 0.5 else x, a=conv()), SHAPE).exact


def test_a_generator_that_forward_seeds_gives_constants():
    model = Net(lambda m, x: m.a(x) * np.random.default_rng(0).random(), a=conv())
    assert analyze(model, SHAPE).exact


def test_a_model_built_in_inference_mode():
    with torch.inference_mode():
        model = conv()
    assert analyze(model, SHAPE).rf == [3]


def test_contiguous_lets_a_local_response_norm_take_its_view():
    model = Net(lambda m, x: m.norm(x.transpose(3, 4).contiguous()), norm=nn.LocalResponseNorm(2))
    x = torch.ones(1, 3, 4, 5, 6)
    assert analyze(model, x.shape).output == tuple(model(x).shape)


@pytest.mark.parametrize(
    ("function", "misfit"),
    [
        (lambda m, x: x.view(7), True),
        (lambda m, x: m.a(x.long()), True),
        (lambda m, x: x.view(1, -1, 12 // (x.size(-1) // 32)), True),
        (lambda m, x: x.viw(7), False),
    ],
)
def test_the_failing_node_tells_a_misfit_from_a_bug(function, misfit):
    assert Model(Net(function, a=conv())).graph(Overrides(SHAPE)).nodes[-1].misfit is misfit


def test_a_row_without_arguments_has_a_checksum_of_its_numbers():
    def checksum(alpha, length):
        model = Net(lambda m, x: torch.add(x, x.relu(), alpha=alpha))
        return Model(model).graph(Overrides((1, 4, length))).nodes[-1].checksum

    assert checksum(2, 12) == checksum(2, 20) != checksum(3, 12)


def test_a_running_statistic_that_took_in_the_input_is_no_constant():
    def forward(m, x):
        m.norm(x)
        return x - m.norm.running_mean[:, None]

    model = Net(forward, norm=nn.BatchNorm1d(4))
    assert measured_reads(model, (2, 4, 6), train=True)[0] == list(range(6))
    assert not analyze(model, (2, 4, 6), train=True).exact
    assert analyze(model, (2, 4, 6)).rf == (1,)


def test_vmap_is_refused_by_name():
    with pytest.raises(SpecError, match=r"calls torch\.vmap"):
        analyze(Net(lambda m, x: torch.vmap(m.conv)(x), conv=conv()), (2, 4, 6))
