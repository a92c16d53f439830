"""Multiply-accumulates against torch's own counter, which counts each as two operations."""

from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import convcalc
from convcalc.readers.torch import load_model
from convcalc.writers import convert
from tests.layers.oracle.drawing import DRAWERS, INPUTS, RANKS, Draw
from tests.layers.oracle.networks import one_line
from tests.layers.oracle.running import run
from tests.readers.torch.models import Net

COUNTED = [
    *(f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)),
    *("Linear", "RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"),
    *("MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer", "Transformer"),
]


def counted_by_torch(function, *inputs, **options):
    # The counter sees only plain matrix products, which train mode and these switches bring out.
    unfused = torch.backends.mkldnn.flags(enabled=False)
    with unfused, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function(*inputs, **options)
    return counter.get_total_flops()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COUNTED)
def test_macs_are_half_of_torchs_flops(name):
    draw, compared = Draw(Random(name)), 0
    while compared < 12:
        shape = [draw.int(2, 8) for _ in range(draw.of(*RANKS[name]))]
        arguments = DRAWERS[name](draw, name, shape)
        layer = {"type": one_line(name, arguments, 0)}
        inputs = [torch.ones(shape)]
        if INPUTS[name] == (2,):  # a memory of another length
            axis = -2 if arguments.get("batch_first") else 0
            layer["from"] = ["input", -1]
            inputs.append(inputs[0].narrow(axis, 1, shape[axis] - 1))
        memory = [f"slice({axis}, 1)"] if "from" in layer else []
        try:
            report = convcalc.analyze([*memory, layer], input=shape, train=True)
        except convcalc.ShapeError:
            continue
        flops = counted_by_torch(run, layer["type"], inputs, train=True)
        assert 2 * report.macs == flops, (shape, layer)
        compared += 1


def modulated(m, x):
    return F.conv2d(x, m.conv.weight * m.style(x.mean((2, 3))).view(1, 64, 1, 1), padding=1)


def packed(m, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x, [x.size(1)] * len(x), batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(m.a(sequences)[0], batch_first=True)[0]


def looped(m, x):
    state = x.new_zeros(len(x), 16)
    for step in x.unbind(1):
        state = torch.tanh(m.fc(state) + step)
    return state


def lstm():
    return nn.LSTM(64, 256, batch_first=True)


def padded(kind):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return Net(lambda m, x: m.block(x, src_key_padding_mask=x[..., 0] == 0), block=kind(layer))


def with_weights(function):
    return Net(
        function,
        fc=nn.Linear(16, 16),
        w=nn.Parameter(torch.ones(4, 16)),
        mha=nn.MultiheadAttention(16, 2, batch_first=True),
        cell=nn.GRUCell(16, 16),
    )


TOKENS = (2, 4, 16)
MODELS = {
    "modulated convolution": (
        lambda: Net(modulated, conv=nn.Conv2d(64, 64, 3), style=nn.Linear(64, 64)),
        (1, 64, 32, 32),
    ),
    "packed sequence": (lambda: Net(packed, a=lstm()), (1, 100, 64)),
    "state from an encoder": (
        lambda: Net(lambda m, x: m.b(x, m.a(x)[1])[0], a=lstm(), b=lstm()),
        (1, 100, 64),
    ),
    "padding mask": (lambda: padded(lambda layer: layer), (1, 512, 64)),
    "padding mask of a stack": (
        lambda: padded(lambda one: nn.TransformerEncoder(one, 2)),
        (2, 9, 64),
    ),
    **{
        name: (lambda function=function: with_weights(function), TOKENS)
        for name, function in {
            "loop from zeros": looped,
            "cell from zeros": lambda m, x: m.cell(x[:, 0], m.cell(x.new_ones(2, 16))),
            "learned queries": lambda m, x: m.mha(m.w.expand(2, 4, 16), x, x)[0],
            "weights from weights": lambda m, x: x @ torch.einsum("ra,rb->ab", m.w, m.fc(m.w)),
            "transposed dynamic kernel": lambda m, x: F.conv_transpose1d(x, x.transpose(0, 1)),
            "unbatched dynamic kernel": lambda m, x: F.conv1d(x[0], x[..., :3]),
            "scaled sum": lambda m, x: torch.baddbmm(x[..., :4], x, x.mT, beta=2, alpha=3),
            "mask from the input": lambda m, x: F.scaled_dot_product_attention(
                x, x, x, x[..., :4] > 0
            ),
            "movement": lambda m, x: m.fc(x.flip(1).sort()[0].gather(1, (x > 9).long()).tril()),
            "a check of values": lambda m, x: m.fc(x) if x.isfinite().all() else x,
        }.items()
    },
}


def is_known(report):
    return all(fitted.fit.macs_exact for fitted in report.network.fitted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_a_models_macs_are_half_of_torchs_flops(name):
    make, shape = MODELS[name]
    model = make()
    report = convcalc.analyze(model, shape)
    assert 2 * report.macs == counted_by_torch(model.train(), torch.rand(shape))
    assert is_known(report)


def test_work_on_constants_follows_a_free_batch_and_survives_conversion(tmp_path):
    model, file = with_weights(looped), tmp_path / "made.py"
    each = counted_by_torch(model, torch.rand(1, 4, 16)) // 2
    file.write_text(convert(model, "torch", ("N", 4, 16)))
    for source in (model, load_model(f"{file}:Net")):
        assert convcalc.analyze(source, ("N", 4, 16)).macs == each


@torch.library.custom_op("convcalc_tests::smooth", mutates_args=())
def smooth(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: smooth(x),
        lambda m, x: torch.linalg.solve(x[..., :4] + 9 * torch.eye(4), x),
        lambda m, x: torch.fft.rfft(x).abs(),
        lambda m, x: torch.stft(x[0], 4, return_complex=True).abs(),
        lambda m, x: torch.cdist(x, x, p=1),
        lambda m, x: torch.from_numpy(x.numpy() @ x.numpy().swapaxes(1, 2)),
        lambda m, x: m.fc(x) if x.min() < 0 else x,
    ],
)
def test_a_cost_that_is_unknown_is_marked(function):
    assert not is_known(convcalc.analyze(with_weights(function), TOKENS))
