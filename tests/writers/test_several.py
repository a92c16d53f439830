"""Networks with several inputs and outputs, to a spec and to code."""

import inspect
import random

import pytest
import torch
from torch import nn

import convcalc
from convcalc import analyze, convert
from tests.writers.networks import CASES, Nested, built, figures, lint, reread
from tests.writers.test_to_yaml import comes_back

pytestmark = pytest.mark.filterwarnings("ignore")
VOCODER = {
    "inputs": {"wave": ["N", 1, 64], "mel": {"shape": ["N", 5, 16], "layout": "NCT", "rate": 50}},
    "layers": [
        "conv:4,k3,causal,name=a",
        "conv:4,k3,same,from=mel upsample:4",
        "add:from=a,name=mix",
    ],
    "outputs": {"audio": "mix", "dry": "a"},
}
FIELD = ("name", "output", "rf", "jump", "lookahead", "params", "macs")


def outputs_of(report):
    return [[getattr(row, key) for key in FIELD] for row in report.outputs]


def same_in_torch(source, **request):
    """The code runs, and captured again it has each output's figures for each input."""
    report, code = analyze(source, **request), convert(source, "torch", **request)
    model = built(code)
    shapes = [[3 if size == "N" else size for size in one.shape] for one in report.inputs]
    dtypes = [getattr(torch, one.dtype or "float32") for one in report.inputs]
    result = model(*(torch.zeros(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True)))
    assert sum(weight.numel() for weight in model.parameters()) == report.params
    inputs = [{"shape": i.shape, "dtype": i.dtype, "layout": i.layout} for i in report.inputs]
    for wrt in range(len(inputs)):
        again = analyze(model, inputs, wrt=wrt)
        assert outputs_of(again) == outputs_of(analyze(source, **request, wrt=wrt)), code
    return code, model, result


def test_a_spec_lists_its_inputs_and_outputs():
    assert comes_back(VOCODER, wrt="mel").splitlines() == [
        "inputs:",
        "  wave: [N, 1, 64]",
        "  mel: {shape: [N, 5, 16], layout: NCT, rate: 50}",
        "wrt: mel",
        "layers:",
        "  - {name: a, type: \"Conv1d(out_channels=4, kernel_size=3, padding='causal')\"}",
        "  - {type: \"Conv1d(out_channels=4, kernel_size=3, padding='same')\", from: mel}",
        "  - Upsample(scale_factor=4)",
        "  - {name: mix, type: add, from: [-1, a]}",
        "outputs:",
        "  audio: mix",
        "  dry: a",
    ]


def test_code_takes_and_returns_the_same_names():
    _, model, result = same_in_torch(VOCODER)
    assert list(inspect.signature(model.forward).parameters) == ["wave", "mel"]
    assert {name: one.shape for name, one in result.items()} == dict.fromkeys(
        ["audio", "dry"], (3, 4, 64)
    )


def test_each_output_gets_its_own_expectations(cli):
    spec = {"input": [1, 1, 32], "layers": ["conv:k3,name=a conv:k5,s2,name=b"], "outputs": "a,b"}
    text = convert(spec, expect=True)
    assert "outputs.0: {output: [1, 1, 30], rf: [3], jump: [1]," in text
    assert "outputs.1: {output: [1, 1, 13], rf: [7], jump: [2]," in text
    assert cli("check", "-", stdin=text).returncode == 0
    assert cli("check", "-", stdin=text.replace("kernel_size=5", "kernel_size=6")).returncode == 1


def test_cases_keep_their_inputs(cli):
    longer = {"inputs": {"wave": [1, 1, 80], "mel": [1, 5, 20]}, "expect": {"output": [1, 4, 80]}}
    by_mel = {"wrt": "mel", "expect": {"layers": {"outputs.audio": {"rf": 3, "rf_ms": 60}}}}
    text = convert(VOCODER | {"cases": [longer, by_mel]}, expect=True)
    assert len(reread(text).cases()) == 2
    assert cli("check", "-", stdin=text).returncode == 0


@pytest.mark.parametrize(("case", "written"), [({"size": 9}, True), ({"train": True}, False)])
def test_causal_is_expected_only_if_every_case_has_it(cli, case, written):
    spec = {"input": [2, 2, 5], "layers": ["conv:k3,causal bn"]}
    text = convert(spec | {"cases": [case | {"expect": {"params": 18}}]}, expect=True)
    assert ("causal: true" in text) == written
    assert cli("check", "-", stdin=text).returncode == 0


def test_inputs_may_wait_for_their_shapes():
    text = convert({"inputs": {"a": {}, "b": {"layout": "NCT"}}, "layers": ["add:from=b"]})
    assert analyze(reread(text), [(1, 2, 3), (1, 2, 3)]).inputs[1].layout == "NCT"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True)

    def forward(self, ids, mask):
        return self.rnn(self.embed(ids) * mask.unsqueeze(-1))


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv1d(2, 2, 3, 2, 1) for _ in range(3))

    def forward(self, x):
        levels = [x := down(x) for down in self.down]
        return {'to"p': levels[-1], "levels": levels[:2]}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4)

    def forward(self, x):
        key = self.key(x)
        out = nn.functional.scaled_dot_product_attention(x, key, key, is_causal=True)
        return {"logits": out, "past_key_values": [key]}


def test_dtypes_and_states_come_back():
    inputs = ["2,7:long", "2,7:bool"]
    text = comes_back(Tagger(), input=inputs)
    assert "mask: {shape: [2, 7], dtype: bool}" in text
    _, _, (y, (h, c)) = same_in_torch(Tagger(), input=inputs)
    assert (y.shape, h.shape, c.shape) == ((2, 7, 5), (1, 2, 5), (1, 2, 5))


def test_a_layer_with_the_name_of_an_input_gets_another():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.text = nn.Conv1d(1, 1, 3, padding=1)

        def forward(self, text, audio):
            return self.text(text) + audio

    again = analyze(reread(convert(Towers(), input=[(1, 1, 8)] * 2)))
    assert (again["text_"].rf, again.output) == ((3,), (1, 1, 8))


def test_nested_outputs_keep_their_names():
    comes_back(Pyramid(), input=(1, 2, 32))
    assert list(same_in_torch(Pyramid(), input=(1, 2, 32))[2]) == ['to"p', "levels.0", "levels.1"]


def test_a_cache_is_left_out_of_a_spec_and_it_says_so():
    report, text = analyze(Decoder(), (1, 6, 4)), convert(Decoder(), input=(1, 6, 4))
    assert list(report.state) == ["past_key_values.0"] and "# Left out: 1 cache" in text
    assert outputs_of(analyze(reread(text))) == outputs_of(report)


def test_random_groups_with_awkward_names_for_inputs_and_outputs(tmp_path):
    names = ["x", "out", "self", "class", "l", "skip", "conv1", "relu1", "layers", "é", "null"]
    codes = []
    for seed in range(CASES or 30):
        pick = random.Random(seed)
        network = Nested(seed, inputs=pick.sample(names, 3))
        tensors = pick.choices(network.tensors, k=pick.randint(1, 4))
        outputs = pick.choice([tensors, dict(zip(pick.sample(names, 4), tensors, strict=False))])
        spec = network.spec | {"outputs": outputs}
        try:
            report = analyze(spec)
        except convcalc.Error:
            continue  # a name drawn at random meant another layer
        text = convert(spec, expect=True)
        assert figures(analyze(reread(text))) == figures(report), text
        (tmp_path / f"{seed}.yaml").write_text(text, encoding="utf-8")
        codes.append(same_in_torch(spec)[0])
    assert len(codes) > 15 and convcalc.check(tmp_path)
    lint(codes, tmp_path)
