"""Plans for streams, each carried out in real torch."""

import json
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convcalc
from convcalc import stream
from tests.listed_models import Wired, attention, band, chunks
from tests.streaming.streamer import Streamer

CASES = int(os.environ.get("CONVCALC_CASES", 30))


def keeps_length(rng):
    k, d, s = rng.randint(1, 4), rng.choice((1, 1, 2)), rng.choice((2, 2, 3))
    mode = rng.choice(("zeros", "zeros", "reflect", "replicate"))
    k += k == 2 and mode == "reflect"  # that needs one step more only after an empty last chunk
    mask = rng.choice(("causal", "causal,window=3", "window=4", "chunk=2", "chunk=3,window=6"))
    return rng.choice(
        [
            f"conv:k{k},d{d},{rng.choice(('causal', 'same'))},padding_mode={mode}",
            f"pad(({k},0)) tanh conv:k{k + 1}",
            f"conv:k3,p2 crop({(left := rng.randint(0, 2))},{2 - left})",
            f"pad(({s},0)) conv:k{2 * s},s{s} convt:k{2 * s},s{s} crop(0,{s})",
            f"avgpool:{s} upsample:{s},{rng.choice(('nearest', 'linear'))}",
            "transpose(1,2) gru:2,batch_first transpose(1,2)",
            "permute(2,0,1) lstm:2,num_layers=2 permute(1,2,0)",
            f"transpose(1,2) tanh mha:1,batch_first,{mask} transpose(1,2)",
            "tanh cumsum(2) pointwise(div,50)",
        ]
    )


def changes_length(rng):
    k, s = rng.randint(1, 5), rng.randint(1, 3)
    return rng.choice(
        [
            f"conv:k{k},s{s},p{rng.randint(0, 2)},d{rng.choice((1, 1, 2))}",
            f"convt:k{k},s{s},p{rng.randint(0, 1)}",
            f"maxpool:{k},s{s}",
            "unflatten(1,(1,2)) transpose(2,3) flatten(2) conv:2,k2",
            f"frames(2,{k + 1},{s}) mean(3)",
        ]
    )


def drawn(seed):
    rng, layers = random.Random(seed), []
    for index in range(rng.randint(1, 3)):
        if rng.random() < 0.35:
            merge = rng.choice((f"add:from=fork{index}", f"cat:from=fork{index} conv:2,k2"))
            layers += [f"identity:name=fork{index}", keeps_length(rng), merge]
        else:
            layers.append(rng.choice((keeps_length, changes_length))(rng))
    return " ".join(layers)


def hold(source, shape, plan=None):
    """Streams it with what the plan states, and then with one step less of each cache."""
    plan = plan or stream(source, shape, layout="NCT")
    assert plan, plan.error
    streamer = Streamer(convcalc.analyze(source, shape, layout="NCT"))
    assert streamer.streams(plan)
    # With each chunk come the outputs that stand in it, and no smaller lookahead would do.
    last = plan.layers[-1].steps
    first = (plan.first_chunk - plan.lookahead) // plan.chunk
    assert all(n >= last * count for count, n in enumerate(streamer.outputs[:-1], first))
    assert plan.latency == plan.chunk + plan.lookahead
    assert streamer.spare_steps(plan) == []
    if plan.lookahead:
        plan.first_chunk -= 1
        streamer.streams(plan)
        middle = len(streamer.outputs) // 2
        assert streamer.outputs[middle] < last * (first + middle)
        plan.first_chunk += 1
    return plan


@pytest.mark.parametrize("seed", range(CASES))
def test_random_networks_stream_with_exactly_the_stated_caches(seed):
    layers = [drawn(seed)]
    print(*layers)
    for length in range(36, 400):
        try:
            plan = stream(layers, (1, 2, length), layout="NCT")
        except convcalc.ShapeError:
            continue
        assert plan, plan.error
        if length > 2 * plan.first_chunk + 8 * plan.chunk:
            hold(layers, (1, 2, length), plan)
            return
    pytest.fail("no length fits")


class Causal(nn.Conv1d):
    """Padded at the start by mirroring, as in EnCodec (Défossez et al. 2022)."""

    def forward(self, x):
        return super().forward(F.pad(x, (self.kernel_size[0] - self.stride[0], 0), "reflect"))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return x + super().forward(x.permute(2, 0, 1))[0].permute(1, 2, 0)


def encodec_encoder(width=2):
    layers = [Causal(1, width, 7)]
    for stride in (2, 4, 5, 8):
        unit = Residual(nn.ELU(), Causal(width, width, 3), nn.ELU(), Causal(width, width, 1))
        layers += [unit, nn.ELU(), Causal(width, width, 2 * stride, stride)]
    return nn.Sequential(*layers, Recurrent(width, width, 2), nn.ELU(), Causal(width, 4, 7))


def test_encodec_has_its_published_latency_and_waits_only_at_the_start():
    plan = stream(encodec_encoder(), (1, 1, 5120), rate=24000)
    assert round(plan.get("latency_ms"), 1) == 13.3
    assert plan.get("start_lookahead_ms") == 80
    hold(encodec_encoder(), (1, 1, 5120), plan)


class CumulativeNorm(nn.Module):
    def forward(self, x):
        count = torch.arange(1, x.shape[2] + 1)
        mean, power = (y.mean(1, keepdim=True).cumsum(2) / count for y in (x, x * x))
        return (x - mean) / ((power - mean * mean).abs() + 1).sqrt()


class ConvTasNet(nn.Module):
    """The causal form of Luo and Mesgarani (2019), with few channels and blocks."""

    def __init__(self, norm):
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(1, 4, 16, 8), nn.ConvTranspose1d(4, 1, 16, 8)
        self.separator = nn.Sequential(*(self.block(2**n, norm) for n in (0, 1, 2, 0)))

    def block(self, dilation, norm):
        depthwise = nn.ZeroPad1d((2 * dilation, 0)), nn.Conv1d(6, 6, 3, dilation=dilation, groups=6)
        return Residual(nn.Conv1d(4, 6, 1), nn.PReLU(), norm, *depthwise, nn.Conv1d(6, 4, 1))

    def forward(self, x):
        frames = self.encoder(x)
        return self.decoder(frames * self.separator(frames).sigmoid())


def test_conv_tasnet_has_the_published_latency_of_one_window():
    model = ConvTasNet(CumulativeNorm())
    assert stream(model, (1, 1, 320), rate=8000).get("latency_ms") == 2
    hold(model, (1, 1, 320))


def test_conv_tasnet_with_its_global_norm_cannot_stream():
    plan = stream(ConvTasNet(nn.GroupNorm(1, 6)), (1, 1, 320))
    assert not plan and plan.blocked_by == "separator.0.2"


@pytest.mark.parametrize(
    ("allowed", "cache"),
    [(band, 7), (chunks, 8), (lambda t, s: (s <= t) & ((s > t - 4) | (s < 2)), 3 + 2)],
)
def test_attention_written_out_keeps_the_keys_that_its_mask_still_shows(allowed, cache):
    plan = stream(attention(allowed, depth=1), (1, 64, 4), layout="NTC")
    cut, steps = 32, torch.arange(64)
    assert cut % plan.chunk == plan.lookahead == 0
    assert allowed(steps[cut:, None], steps[:cut]).any(0).sum() == cache
    assert [layer.cache for layer in plan.layers if layer.cache] == [cache, cache]
    assert max(layer.first for layer in plan.layers) == allowed(steps[-1], steps[:cut]).sum()


@pytest.mark.parametrize(
    ("allowed", "chunk", "cache"),
    [
        (lambda t, s: (s <= t) & (s >= t - 9) & ((t - s) % 3 == 0), 1, 9),
        (lambda t, s: (s <= t) & (s // 8 == t // 8), 8, 0),
    ],
)
def test_a_step_with_one_key_holds_nothing_up(allowed, chunk, cache):
    plan = stream(attention(allowed, depth=1), (1, 64, 4), layout="NTC")
    assert (plan.chunk, plan.first_chunk) == (chunk, chunk)
    assert plan.state_bytes == cache * 2 * 4 * 4  # keys and values of four floats


@pytest.mark.parametrize(
    "layers",
    [
        " ".join(["conv:k2,d9,causal tanh"] * 8),
        "crop(20,0) pad((0,20)) conv:k2 pad((20,0)) crop(0,20)",
        "identity:name=a conv:k3,d7,same conv:k3,d9,same,padding_mode=reflect add:from=a",
    ],
)
def test_fields_that_are_far_longer_than_any_cache(layers):
    hold([layers], (1, 2, 110))


def relative_attention(table):
    """Each step attends to itself and 4 before it. `table` gives 4 × (2n - 1) values."""

    def run(x):
        batch, steps, _ = x.shape
        shifted = F.pad(x @ table(steps), (1, 0)).view(batch, 2 * steps, steps)[:, 1:]
        scores = x @ x.mT + shifted.reshape(batch, steps, 2 * steps - 1)[..., :steps]
        back = torch.arange(steps)[:, None] - torch.arange(steps)
        return scores.masked_fill((back < 0) | (back > 4), -torch.inf).softmax(-1) @ x

    return run


class Distances(nn.Module):
    def __init__(self, learned):
        super().__init__()
        self.learned, self.table = learned, nn.Parameter(torch.randn(4, 1023))

    def forward(self, x):
        return relative_attention(self.cut)(relative_attention(self.cut)(x))

    def cut(self, n):
        if self.learned:
            return self.table[:, 512 - n : 511 + n]
        return (torch.arange(n - 1, -n, -1) * torch.arange(1, 5)[:, None]).sin()


@pytest.mark.parametrize("learned", [False, True])
def test_a_relative_shift_keeps_only_keys_and_values(learned):
    model, x = Distances(learned), torch.randn(1, 32, 4)
    assert torch.allclose(model(x)[:, 20], model(x[:, 12:21])[:, -1], atol=1e-4)
    plan = stream(model, x.shape, layout="NTC")
    assert (plan.latency, plan.first_chunk) == (1, 1)
    assert [layer.cache for layer in plan.layers if layer.state_bytes] == [4] * 4


def test_a_table_that_is_stretched_to_the_length_cannot_stream():
    run = relative_attention(lambda n: torch.linspace(-1, 1, 2 * n - 1).repeat(4, 1))
    x = torch.randn(1, 32, 4)
    assert not torch.allclose(run(x)[:, 20], run(x[:, 16:21])[:, -1], atol=1e-4)
    assert not stream(Wired(run), x.shape, layout="NTC")


def test_reads_that_are_too_many_to_list_are_refused(monkeypatch):
    monkeypatch.setattr(convcalc.limits, "LISTED_ARRAY", 400)
    with pytest.raises(convcalc.SpecError, match="too long"):
        stream(["conv:k2,d30"], (1, 1, 64))


def test_long_kernels():
    plan = stream(["conv:k4001,causal conv:k4001,causal"])
    assert (plan.latency, [layer.cache for layer in plan.layers]) == (1, [4000, 4000])
    hold(["conv:k11,s2,d2,p3 crop(2,1) conv:k7,p9"], (1, 2, 120))


def test_a_plan_that_would_fill_the_memory_is_refused():
    with pytest.raises(convcalc.SpecError, match="past the limit of 16,000,000"):
        stream("specs/tcn.yaml", vars={"depth": 20})


def test_with_no_input_a_length_that_fits_is_found():
    plan = stream(["conv:k512,s256 conv:k3"])
    assert (plan.chunk, plan.latency, plan["conv1"].cache) == (256, 512 + 2 * 256, 256)


def test_a_second_series_is_cut_in_step_and_holds_the_first_back():
    layers = ["conv:4,k3,causal,name=dry", "conv:4,k5,same,from=mel upsample:4 add:from=dry"]
    plan = stream({"inputs": {"wave": [1, 1, 64], "mel": [1, 5, 16]}, "layers": layers})
    # The centred kernel waits for two frames of four samples each.
    assert (plan.chunks, plan.lookahead) == ({"wave": 4, "mel": 1}, 8)
    assert plan["add1"].delay == {"dry": 8}


@pytest.mark.parametrize(
    ("layers", "culprit"),
    [
        ("instancenorm", "instancenorm1"),
        ("gap flatten linear:3", "adaptiveavgpool1"),
        ("flatten Linear(256,3)", "linear1"),
        ("transpose(1,2) gru:4,batch_first,bidirectional", "gru1"),
        ("conv:k3,same,padding_mode=circular", "conv2"),
        ("Upsample(size=100)", "upsample1"),
        ("Upsample(scale_factor=2,mode='linear',align_corners=True)", "upsample1"),
        ("slice(2,0,8)", "slice1"),
        ("slice(2,-100)", "slice1"),
        ("cat:2,from=conv1", "cat1"),
    ],
)
def test_the_layer_that_cannot_stream_is_named_and_those_before_it_stream(layers, culprit):
    network = [f"conv:4,k3,causal {layers}"]
    plan = stream(network, (1, 1, 64))
    assert not plan and plan.blocked_by == culprit
    assert stream(network, (1, 1, 64), layer=plan.error.fix.split()[-1])["conv1"].cache == 2


@pytest.mark.parametrize(
    "forward", [lambda x: x / x.shape[2], lambda x: x + torch.linspace(0, 1, x.shape[2])]
)
def test_values_that_follow_the_length_cannot_stream(forward):
    assert not torch.equal(forward(torch.ones(1, 1, 8)), forward(torch.ones(1, 1, 16))[..., :8])
    assert "input's length" in stream(Wired(forward), (1, 1, 16), layout="NCT").error.problem


def test_a_bound_is_no_verdict():
    with pytest.raises(convcalc.SpecError, match="cannot tell whether it streams"):
        stream(Wired(lambda x: x.sort(2)[0]), (1, 1, 16), layout="NCT")


def test_the_command_prints_values_and_json(cli):
    network = ["stream", "--rate", "1000", "-l", "conv:k5,d2,same,name=wide"]
    result = cli(*network, "--get", "cache.wide", "--get", "latency_ms")
    assert (result.returncode, result.stdout.split()) == (0, ["8", "5"])
    assert json.loads(cli(*network, "--format", "json").stdout)["layers"][0]["cache"] == 8


def test_the_command_fails_on_a_network_that_cannot_stream(cli):
    result = cli("stream", "-i", "1,4,64", "-l", "conv:k3 instancenorm", "--get", "latency")
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot stream instancenorm1" in result.stderr


@pytest.mark.parametrize(
    ("layers", "chunk"),
    [("conv:k3,s2 conv:k2,s3", 6), ("upsample:2 conv:k1,s4", 2), ("upsample:0.8", 5)],
)
def test_the_chunk_is_the_least_input_that_adds_whole_outputs(layers, chunk):
    assert stream([layers], (1, 1, 100)).chunk == chunk


def test_the_state_is_as_large_as_the_tensors_that_torch_would_keep():
    plan = stream(["conv:6,k3,d2,causal transpose(1,2) lstm:5,batch_first"], (2, 3, 64))
    kept = [torch.ones(2, 3, 4), *nn.LSTM(6, 5)(torch.ones(1, 2, 6))[1]]
    assert plan.state_bytes == sum(tensor.nbytes for tensor in kept)


def test_padding_at_the_end_keeps_the_steps_that_it_mirrors():
    cache = stream(["ReflectionPad1d((0,4)) conv:k4,s4"], (1, 1, 64)).layers[0].cache
    x, pad = torch.rand(1, 64), nn.ReflectionPad1d((0, 4))
    assert torch.equal(pad(x[:, -cache:])[:, -4:], pad(x)[:, -4:])
    with pytest.raises(RuntimeError):
        pad(x[:, 1 - cache :])


def test_a_kernel_wider_than_a_listed_input_still_counts():
    conv = nn.Conv1d(2, 2, 3, dilation=128, padding="same")
    plan = stream(Wired(lambda x, conv: conv(x) - x[..., :1], conv), (1, 2, 64))
    assert (plan.lookahead, plan.layers[0].cache) == (128, 256)


def test_a_table_that_is_read_from_its_end_cannot_stream():
    model = Wired(lambda x, table: x + table.weight[:, -x.shape[2] :], nn.Linear(640, 2))
    assert not stream(model, (1, 2, 64), layout="NCT")


def test_the_series_need_not_be_the_first_input():
    class Conditioned(nn.Conv1d):
        def forward(self, speaker, x):
            return super().forward(x) + speaker[..., None]

    plan = stream(Conditioned(2, 5, 3), [(1, 5), (1, 2, 64)])
    assert (plan.wrt, plan.latency) == ("x", 3)


class Two(Wired):
    def forward(self, x, y):
        return self.run(x, y, *self.parts)


def test_a_second_series_may_have_a_frame_more():
    model = Two(lambda x, y, conv: conv(x) + y, nn.Conv1d(1, 2, 8, 4, 4))
    assert stream(model, [(1, 1, 64), (1, 2, 17)]).chunks == {"x": 4, "y": 1}


def test_a_cache_that_is_passed_in_and_returned_is_no_stream():
    def run(x, cache, conv):
        return conv(joined := torch.cat([cache, x], 2)), joined[..., -2:]

    plan = stream(Two(run, nn.Conv1d(2, 2, 3)), [(1, 2, 32), (1, 2, 2)])
    assert (plan.latency, plan.layers[-1].cache) == (1, 2)


def test_padding_by_the_length_is_an_assumption():
    assert "1 past a multiple of 2" in stream(["conv:k5,s2,tf_same"], (1, 1, 49)).assumptions[0]
    assert stream(["conv:k5,s2,p2"], (1, 1, 49)).assumptions == []


def test_a_table_of_positions_may_be_as_long_as_the_input():
    model = Wired(lambda x, table: x + table.weight[:, : x.shape[2]], nn.Linear(48, 2))
    assert stream(model, (1, 2, 48), layout="NCT").latency == 1
