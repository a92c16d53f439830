"""Models that take or return several tensors."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from convcalc import SpecError, analyze
from tests.readers.torch.models import Net, conv, measured_reads

SHAPE = (1, 4, 12)


def names(report):
    return [row.name.removeprefix("outputs.") for row in report.outputs]


def states(report):
    return [one.name for one in report.network.graph.outputs if one.is_state]


def test_a_second_output_that_reads_ahead_is_not_causal():
    model = Net(lambda m, x: (m.a(F.pad(x, (2, 0))), m.b(x)), a=conv(padding=0), b=conv(9))
    report = analyze(model, SHAPE)
    assert measured_reads(model.b, SHAPE)[5][-1] == 5 + 4
    assert [row.lookahead for row in report.outputs] == [[0], [4]]
    assert report.causal is False


def pyramid():
    a, b = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1)
    return Net(lambda m, x: [x, y := m.a(x), m.b(y)], a=a, b=b)


def test_a_pyramid_lists_its_levels_also_as_a_block():
    report = analyze(pyramid(), ("N", 3, 64, 64))
    assert [row.rf for row in report.outputs] == [[1, 1], [3, 3], [7, 7]]
    report = analyze(Net(lambda m, x: m.levels(x)[-1], levels=pyramid()), (1, 3, 64, 64))
    assert [row.output[-1] for row in report["levels"].outputs] == [64, 32, 16]
    assert names(report) == ["0"]


@dataclass
class Heads:
    logits: torch.Tensor
    extras: dict
    loss: None = None


def test_outputs_are_named_by_index_or_key():
    pair = namedtuple("pair", "low high")

    def forward(m, x):
        return Heads(m.a(x), {"maps": [None, x[..., 1:]], "ends": pair(x[..., :2], x[..., 3:])})

    model = Net(forward, a=conv())
    report = analyze(model, SHAPE)
    assert names(report) == ["logits", "extras.maps.1", "extras.ends.low", "extras.ends.high"]
    real = report.network.graph.captured.call(model, [torch.ones(SHAPE)])
    assert {name: report[f"outputs.{name}"].output for name in names(report)} == {
        name: tuple(tensor.shape) for name, tensor in real.items()
    }


def test_the_first_output_is_one_that_reads_the_input():
    report = analyze(Net(lambda m, x: (torch.zeros(3), m.a(x)), a=conv()), SHAPE)
    assert (names(report), report.output) == (["1", "0"], SHAPE)


def attend(m, x):
    q, k, v = m.qkv(x).chunk(3, -1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True), (k, v)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.rnn(x), ["1.0", "1.1"]),
        (lambda m, x: [(both := m.rnn(x))[1][0][-1], both[0]], ["0"]),
        (attend, ["1.0", "1.1"]),
        (lambda m, x: {"y": m.qkv(x), "cache": [x[:, -2:]]}, ["cache.0"]),
    ],
)
def test_states_and_caches_beside_a_sequence(function, expected):
    model = Net(function, rnn=nn.LSTM(4, 4, batch_first=True), qkv=nn.Linear(4, 12))
    report = analyze(model, (1, 9, 4), layout="NTC")
    assert (states(report), report.causal, report.output[1]) == (expected, True, 9)


def test_a_state_alone_is_an_output():
    assert states(analyze(Net(lambda m, x: m.rnn(x)[1], rnn=nn.LSTM(4, 4)), (9, 1, 4))) == []


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Conv1d(2, 6, 5)

    def forward(self, query, document):
        return self.tower(query).mean(2) * self.tower(document).mean(2)


@pytest.mark.parametrize(
    "inputs",
    [
        [(1, 2, 20), (1, 2, 400)],
        [("N", 2, 20), ("N", 2, 400)],
        {"document": (1, 2, 400), "query": (1, 2, 20)},
        [torch.ones(1, 2, 20), torch.ones(1, 2, 400)],
    ],
)
def test_each_input_bears_its_cost(inputs):
    model = Towers()
    with FlopCounterMode(display=False) as flops:
        model(torch.ones(1, 2, 20), torch.ones(1, 2, 400))
    report = analyze(model, inputs)
    assert report.macs == flops.get_total_flops() // 2 == 24_720
    assert {one.name: one.shape[-1] for one in report.inputs} == {"query": 20, "document": 400}


class Voice(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.a = nn.Embedding(9, 4), conv()

    def forward(self, x, crop: int, ids, mask=None):
        y = x + self.a(self.table(ids).mT)
        return (y if mask is None else y.masked_fill(~mask, 0))[..., crop:]


def test_each_input_has_its_own_dtype_and_plain_arguments_are_skipped():
    report = analyze(Voice(), [SHAPE, (1, 12), "1,1,12:bool"], forward={"crop": 2}, wrt="ids")
    assert report.network.graph.captured.dtypes == [torch.float32, torch.long, torch.bool]
    assert (report.output, report.rf) == ((1, 4, 10), [3])


@pytest.mark.parametrize(
    ("inputs", "forward", "message"),
    [
        (SHAPE, {}, "needs crop, ids\nfix: add --forward crop=VALUE -i ids=SHAPE"),
        ({"x": SHAPE, "idz": (1, 12)}, {"crop": 1}, "did you mean ids"),
        ([SHAPE] * 5, {}, "too many positional arguments\nfix: it takes x, crop, ids, mask"),
    ],
)
def test_a_forward_that_cannot_be_called_names_the_options(inputs, forward, message):
    with pytest.raises(SpecError, match=message):
        analyze(Voice(), inputs, forward=forward)


class Trimmed(nn.Module):
    def forward(self, x, lengths):
        return x[..., : int(lengths.max())]


def test_a_size_that_an_input_holds_needs_an_example():
    assert analyze(Trimmed(), [torch.ones(SHAPE), torch.tensor([7])]).output == (1, 4, 7)
    with pytest.raises(SpecError, match="depends on the input's values"):
        analyze(Trimmed(), [SHAPE, "1:long"])


@pytest.mark.parametrize("threshold", [0.1, 1e9])
def test_a_detector_is_covered_up_to_its_selection(threshold):
    def forward(m, x):
        scores = m.head(x).flatten()
        return {"boxes": m.refine(scores[scores > threshold, None])}

    torch.manual_seed(0)
    model = Net(forward, head=nn.Conv1d(4, 4, 5, bias=False), refine=nn.Linear(1, 4))
    report = analyze(model, (1, 4, 200))
    assert names(report) == ["head", "selection"]
    assert (report.output, report.rf, report.macs_exact) == ((1, 4, 196), [5], False)
    assert report.params == sum(weight.numel() for weight in model.parameters())
    assert "up to selection1, where the model selects boxes" in report.network.graph.assumptions[0]


class Namesakes(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.audio = nn.Sequential(conv(3), nn.ReLU()), conv(5)

    def forward(self, text, audio):
        return self.text(text) + self.audio(audio)


def test_a_module_keeps_its_name_beside_an_input_of_that_name():
    report = analyze(Namesakes(), [(1, 4, 16), (1, 4, 16)], wrt="audio")
    assert (report["text"].params, report["audio"].rf) == (4 * 4 * 3 + 4, (5,))
    assert [one.name for one in report.inputs] == ["text", "audio"]


@pytest.mark.parametrize("pack", [lambda x, y: (x, {"a": y}.values()), lambda x, y: {0: y, "0": x}])
def test_no_output_hides_another(pack):
    report = analyze(Net(lambda m, x: pack(x, m.conv(x)), conv=conv()), (1, 4, 16))
    assert len(report.outputs) == 2 and report.causal is False


@pytest.mark.parametrize("pack", [set, iter])
def test_outputs_that_cannot_be_listed_are_refused(pack):
    with pytest.raises(SpecError, match="cannot be listed"):
        analyze(Net(lambda m, x: (x, pack([m.conv(x)])), conv=conv()), (1, 4, 16))


def test_a_module_called_outputs_leaves_that_name_to_the_outputs():
    heads = nn.ModuleList([conv(1), conv(1)])
    model = Net(lambda m, x: [head(x).cumsum(2) for head in m.outputs], outputs=heads)
    report = analyze(model, (1, 4, 16))
    assert report["outputs.0"].rf == (None,)
    assert [row.name for row in report.layers if row.name.startswith("outputs.")] == []
