"""The bytes of specs and of recorded models, against what real torch holds and keeps."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import convcalc
from benchmarks import measured_memory as measured
from convcalc import layers

PLAIN = """conv:k3,same conv:k4,same conv:k3,causal conv:k1 convt:k3,p1 bn inorm gn:2 ln RMSNorm(12)
    Conv2d(8,8,3,padding=1,padding_mode='reflect') InstanceNorm2d(8,affine=True) relu gelu tanh elu
    prelu softmax:1 Dropout(0.1) Dropout2d(0.1) Identity maxpool:3,s1,p1 avgpool:3,s1,p1 gap:12
    transpose(2,3) linear:12 pointwise(mul,2) pointwise(exp) pointwise(pow,2) cumsum:2 Softsign
    ChannelShuffle(2) LogSigmoid Tanhshrink"""
IN_PLACE = {f"{name}(inplace=True)": getattr(nn, name) for name in ("ReLU", "SiLU", "LeakyReLU")}
MERGES = ["add:from=input", "mul:from=input", "matmul:from=input"]
SEQUENCE_LAYERS = [
    "LSTM(32,48{})",
    "LSTM(32,48,2,dropout=0.1,bidirectional=True{})",
    "GRU(32,48,2,dropout=0.1{})",
    "RNN(32,48{})",
    "MultiheadAttention(32,4,dropout=0.1,causal=True{})",
    "TransformerEncoderLayer(32,4,96{})",
    "TransformerEncoderLayer(32,4,96,activation='gelu',norm_first=True{})",
    "TransformerDecoderLayer:4,96,from=-1+input{}",
    "Transformer:4,2,2,96,from=-1+input{}",
]


def module_of(line, shape, train):
    scope = {}
    exec(convcalc.convert([line], input=shape, to="torch", train=train), scope)
    *_, kind = (v for v in scope.values() if isinstance(v, type) and issubclass(v, nn.Module))
    return kind().train(train)


def assert_measured(report, model, x, saved=0.02, peak=0.05):
    assert report.saved_exact
    assert report.peak_exact
    assert report.weight_bytes == measured.weight_bytes(model)
    assert report.saved_bytes == pytest.approx(measured.saved_bytes(model, [x]), rel=saved)
    if peak is not None:
        assert report.peak_bytes == pytest.approx(measured.peak_bytes(model, [x]), rel=peak)


def drawn(seed, extras):
    """Layers that keep the shape, with some before the first weight; the input; and the mode."""
    draw, choices = random.Random(seed), [*PLAIN.split(), *extras, *extras]
    lines = [*draw.choices(choices, k=3), "conv:k1", *draw.choices(choices, k=5)]
    return lines, torch.randn(draw.choice([1, 3]), 8, 12, 12), draw.random() < 0.5


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(30))
def test_random_chains(seed):
    lines, x, train = drawn(seed, IN_PLACE)
    model = nn.Sequential(
        *(
            IN_PLACE[line](inplace=True) if line in IN_PLACE else module_of(line, x.shape, train)
            for line in lines
        )
    ).train(train)
    for source in (lines, model):
        assert_measured(convcalc.analyze(source, x.shape, train=train), model, x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(30, 50))
def test_random_branches(seed):
    lines, x, train = drawn(seed, MERGES)
    model = module_of(" ".join(lines), x.shape, train)
    assert_measured(convcalc.analyze(model, x.shape, train=train), model, x)
    # The written module's variables hold on to tensors that the spec is done with.
    assert_measured(convcalc.analyze(lines, x.shape, train=train), model, x, peak=None)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its LSTM and attention keep more")
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("layer", SEQUENCE_LAYERS)
def test_recurrence_and_attention(layer, batch_first, train):
    line = f"linear:32 {layer.format(',batch_first=True' * batch_first)}"
    shape = (4, 40, 32) if batch_first else (40, 4, 32)
    model, x = module_of(line, shape, train), torch.randn(shape)
    for source in ([line], model):
        assert_within(convcalc.analyze(source, shape, train=train), model, x, allocator=True)


def assert_within(report, model, x, allocator=False):
    """Each figure is as near as is promised, or else it is marked and no more than the truth."""
    # Watching the operators makes a recurrent layer add its bias in a copy.
    if allocator and any(
        getattr(one, "mode", "") in ("GRU", "RNN_TANH") or getattr(one, "proj_size", 0)
        for one in model.modules()
    ):
        peak = x.nbytes + measured.allocated_bytes(lambda: model(x))
    else:
        peak = measured.peak_bytes(model, [x])
    saved = measured.saved_bytes(model, [x])
    assert report.weight_bytes == measured.weight_bytes(model)
    assert (
        0.9 * peak * report.peak_exact
        <= report.peak_bytes
        <= peak * (1.1 if report.peak_exact else 1.01)
    )
    assert (
        0.95 * saved * report.saved_exact
        <= report.saved_bytes
        <= saved * (1.05 if report.saved_exact else 1.01)
    )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its recurrent layers keep more")
@pytest.mark.parametrize("seed", range(40))
def test_recurrence_step_by_step(seed):
    pick = random.Random(seed).choice
    hidden, first, steps, batch = pick([8, 32, 128]), pick([0, 1]), pick([2, 32, 64]), pick([1, 3])
    kind, more = pick([("GRU", ""), ("RNN", ""), ("LSTM", f",proj_size={hidden // pick([2, 8])}")])
    options = f"{pick([1, 2, 3])},batch_first={bool(first)}{more}"
    options += f",bidirectional={pick([False, False, True])}"
    shape = (*(steps, batch)[:: -1 if first else 1], pick([4, 16, 200]))
    line = f"{kind}({shape[-1]},{hidden},{options})"
    report, model = convcalc.analyze([line], shape), module_of(line, shape, False)
    assert_within(report, model, torch.randn(shape), allocator=True)
    assert report.peak_exact or steps == 2 or "bidirectional=True" in line


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its attention keeps more")
@pytest.mark.parametrize("steps", [4, 256])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        "MultiheadAttention(32,4",
        "MultiheadAttention(32,1",
        "TransformerEncoderLayer(32,4,32",
        "TransformerEncoderLayer(32,4,1024,activation='gelu',norm_first=True",
        "TransformerEncoderLayer(32,4,1024,bias=False",
    ],
)
def test_the_fast_path_of_attention_against_the_allocator(layer, causal, steps):
    line, x = f"{layer},batch_first=True,causal={causal})", torch.randn(3, steps, 32)
    model = module_of(line, x.shape, False)
    spec, recorded = (convcalc.analyze(source, x.shape) for source in ([line], model))
    peak = x.nbytes + measured.allocated_bytes(lambda: model(x))
    assert spec.peak_exact
    assert recorded.peak_exact or causal
    if "32,1" not in layer and "bias" not in layer:  # the others have a workspace in their kernel
        assert spec.peak_bytes == pytest.approx(peak, rel=0.02)
    assert_within(spec, model, x)
    assert_within(recorded, model, x)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its LSTM and attention keep more")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "layer",
    [
        "LSTM(32,48,batch_first=True)",
        "LSTM(32,48,bias=False)",
        "RNN(32,4,batch_first=True,bidirectional=True)",
        "MultiheadAttention(32,4,dropout=0.1,batch_first=True)",
        "MultiheadAttention(32,4,add_bias_kv=True,add_zero_attn=True,batch_first=True)",
        "TransformerEncoderLayer(32,4,64,batch_first=True,causal=True)",
        "unsqueeze:0 maxpool:3,s2,tf_same",
        "unsqueeze:0 avgpool:3,s2,tf_same",
        "Unfold(3) Fold((40,32),3) gelu",
        "unsqueeze:0 CrossMapLRN2d(3)",
    ],
)
def test_training_in_each_dtype(layer, dtype):
    line, x = f"linear:32 {layer}", torch.randn(3, 40, 32, dtype=getattr(torch, dtype))
    model = module_of(line, x.shape, True).to(x.dtype)
    for source in ([line], model):
        report = convcalc.analyze(source, x.shape, train=True, dtype=dtype)
        assert_within(report, model, x, allocator=True)
        assert report.saved_exact or "LSTM" in layer or "LRN" in layer


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its attention holds tensors for longer")
@pytest.mark.parametrize("seed", range(16))
def test_attention_that_returns_its_weights(seed):
    pick = random.Random(seed).choice
    options = pick([{}, {"add_bias_kv": True}, {"dropout": 0.1}])
    module, average = nn.MultiheadAttention(16, pick([1, 4]), **options), pick([True, False])
    model = Behind(lambda m, x: m(x, x, x, average_attn_weights=average)[0], module)
    x = torch.randn(pick([8, 64]), 3, 16)
    report = convcalc.analyze(model, x.shape, train=True)
    assert_measured(report, model, x, saved=0.05, peak=0.1)


def test_every_layer_type_says_what_it_keeps():
    types = [layer for family in layers.FAMILIES.values() for layer in family]
    assert [layer.name for layer in types if layer.memory is None] == ["EmbeddingBag"]


class Around(nn.Module):
    """Two linear layers, with a function between them."""

    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(16, 16), nn.Linear(16, 16), between
        self.table = nn.Parameter(torch.randn(2, 24, 24))

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def held_by_a_variable(_, x):
    wide = x.repeat(1, 1, 1, 8)
    return (wide.sum(-1, keepdim=True) + x).repeat(1, 1, 1, 8)[..., :16]


def frozen_part(model, x):
    with torch.no_grad():
        y = model.first(x).tanh()
    return x * y.sigmoid()


def written_in_place(_, x):
    y = x.tanh() + 1
    y += x
    y[..., :4] *= 2
    return y.relu_()


BETWEEN = {
    "a variable": held_by_a_variable,
    "no_grad": frozen_part,
    "in place": written_in_place,
    "a copy": lambda _, x: x.relu().transpose(1, 2).contiguous(),
    "a reshape that copies": lambda _, x: x.relu().transpose(1, 2).reshape(3, -1, 16),
    "a cast": lambda _, x: x.double().softmax(-1).float(),
    "detach": lambda _, x: x.detach().tanh().exp(),
    "indices": lambda _, x: x - x.max(-1, keepdim=True).values,
    "a mask": lambda _, x: x.masked_fill(x > 0, 0.0),
    "fused attention": lambda _, x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "dropped attention": lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    "a learned mask": lambda m, x: F.scaled_dot_product_attention(x, x, x, m.table[None] + 0),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_only_a_run_shows(name):
    model, x = Around(BETWEEN[name]), torch.randn(3, 2, 24, 16)
    report = convcalc.analyze(model, x.shape)
    assert report.saved_bytes == pytest.approx(measured.saved_bytes(model, [x]), rel=0.01)
    assert report.peak_bytes == pytest.approx(measured.peak_bytes(model, [x]), rel=0.1)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.exp()


UNKNOWN = {
    "no rule": lambda _, x: x.gather(-1, x.argsort(-1)),
    "a custom function": lambda _, x: Exponential.apply(x),
    "a checkpoint": lambda _, x: checkpoint(lambda y: y.exp().exp(), x, use_reentrant=False),
    "work on weights": lambda m, x: m.table.exp().sin() @ x,
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_is_a_bound_that_proves_only_its_side(name):
    model, x = Around(UNKNOWN[name]), torch.randn(3, 2, 24, 16)
    report = convcalc.analyze(model, x.shape)
    assert not report.saved_exact
    assert report["first"].saved_exact
    assert x.nbytes <= report.saved_bytes <= measured.saved_bytes(model, [x])
    report.expect(f"saved_bytes>={x.nbytes}")
    with pytest.raises(AssertionError, match="does not prove it"):
        report.expect("saved_bytes<=1GiB")
    with pytest.raises(convcalc.SpecError, match="keeps for backward is not known"):
        report.get("saved_bytes")


class Behind(nn.Module):
    """A function of a module and of a linear layer's output."""

    def __init__(self, function, module=None):
        super().__init__()
        self.first, self.function, self.module = nn.Linear(16, 16), function, module

    def forward(self, x):
        return self.function(self.module, self.first(x))


def turned_on_again(_, x):
    with torch.no_grad(), torch.enable_grad():
        return x.tanh().exp().sin()


def autocast(module, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return module(x)


def frozen(module, *names):
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(bool(names) and name not in names)
    return module


def attention(**options):
    module = nn.MultiheadAttention(16, 4, batch_first=True)
    return Behind(lambda module, x: module(x, x, x, **options)[0], module)


EXACT = {
    "a cast weight": Behind(
        lambda m, x: F.linear(x, m.weight.to(x.dtype)), nn.Linear(16, 64, bias=False).bfloat16()
    ),
    "live dropout": Behind(lambda _, x: F.dropout(x)),
    "a new leaf": Behind(lambda _, x: x.detach().requires_grad_().tanh().exp()),
    "a softmax that casts": Behind(lambda _, x: (x @ x.mT).bfloat16().softmax(-1, torch.float32)),
    "no window": Behind(lambda _, x: x.flatten(1).stft(64, return_complex=True).abs()),
    "folded patches": Behind(lambda _, x: F.fold(F.unfold(x[None], 3), (64, 16), 3).sin()),
    "few patches": Behind(lambda _, x: F.unfold(x[None], 1, stride=4).sin()),
    "a fixed index": Behind(lambda _, x: x.gather(0, torch.zeros(3, 64, 16, dtype=torch.long))),
    "attention to few keys": Behind(
        lambda _, x: F.scaled_dot_product_attention(x, *[x[:, :4]] * 2)
    ),
    "a causal mask of its own": Behind(
        lambda _, x: F.scaled_dot_product_attention(*[x[:1]] * 3, is_causal=True)
    ),
    "attention's weights": attention(),
    "those of each head": attention(average_attn_weights=False),
}
MAY_BE_BOUNDS = {
    "a loss": Behind(lambda _, x: F.mse_loss(x, x + 1)),
    "one head of keys": Behind(
        lambda _, x: F.scaled_dot_product_attention(x[None], *[x[None, :1]] * 2)
    ),
    "autocast": Behind(autocast, nn.Linear(16, 16)),
    "enable_grad": Behind(turned_on_again),
    "only a bias learns": Behind(lambda m, x: m(x), frozen(nn.Linear(16, 16), "weight")),
    "a frozen GRU": Behind(lambda m, x: m(x.mT[..., :16])[0], frozen(nn.GRU(16, 32))),
    "frozen attention": Behind(lambda m, x: m(x, x, x)[0], frozen(nn.MultiheadAttention(16, 2))),
    "a number's power": Behind(lambda _, x: 2**x),
    "a number's quotient": Behind(lambda _, x: torch.div(1, x)),
    "many indices": Behind(lambda _, x: x[:, torch.arange(64).repeat(8)]),
    "padded attention": attention(key_padding_mask=torch.arange(64).expand(3, 64) > 50),
    "no padding": attention(key_padding_mask=torch.zeros(3, 64).bool(), need_weights=False),
}


@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize("name", [*EXACT, *MAY_BE_BOUNDS])
def test_a_figure_is_right_or_marked(name):
    model, x = (EXACT | MAY_BE_BOUNDS)[name].eval(), torch.randn(3, 64, 16)
    report = convcalc.analyze(model, x.shape)
    assert_within(report, model, x)
    assert (report.peak_exact and report.saved_exact) or name in MAY_BE_BOUNDS


def test_frozen_weights_need_nothing_kept():
    model, x = Around(lambda _, x: x.tanh().exp()), torch.randn(3, 16)
    model.first.requires_grad_(False)
    assert_measured(convcalc.analyze(model, x.shape), model, x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_another_dtype(dtype):
    model, x = Around(lambda _, x: x.float().softmax(-1).to(x.dtype)), torch.randn(30, 16)
    report = convcalc.analyze(model, x.shape, dtype=dtype)
    assert model.first.weight.dtype == torch.float32
    assert report.verify().agrees
    assert_measured(report, model.to(getattr(torch, dtype)), x.to(getattr(torch, dtype)))
    assert convcalc.analyze(model, x.shape).dtype == dtype


def test_ids_and_indices_stay_int64():
    line = "Embedding(50,8) transpose(1,2) gmp:4"
    model, ids = module_of(line, (3, 20), False).half(), torch.zeros(3, 20, dtype=torch.long)
    assert_measured(convcalc.analyze([line], ids.shape, dtype="half"), model, ids, 0, 0)


def test_a_free_batch_counts_one_sample_of_a_larger_batch():
    line = "conv:8,k3 bn relu transpose(1,2) flatten linear:4"
    model = module_of(line, ("N", 3, 9), True)
    two, three = (measured.saved_bytes(model, [torch.randn(n, 3, 9)]) for n in (2, 3))
    for source in ([line], model):
        assert convcalc.analyze(source, ("N", 3, 9), train=True).saved_bytes == 2 * two - three


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_onnx_file(tmp_path, dtype):
    model = nn.Sequential(
        *(nn.Embedding(50, 8), nn.Conv1d(12, 6, 3), nn.ReLU(), nn.AvgPool1d(2), nn.Flatten()),
        *(nn.Linear(18, 4), nn.Sigmoid()),
    ).to(dtype)
    ids, path = torch.zeros(3, 12, dtype=torch.long), tmp_path / "net.onnx"
    torch.onnx.export(model, (ids,), path, dynamo=False)
    assert_measured(convcalc.analyze(path), model, ids, 0, 0)
    assert_measured(convcalc.analyze(path, dtype="double"), model.double(), ids, 0, 0)
