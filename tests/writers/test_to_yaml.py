import pytest
import torch
from torch import nn

import convcalc
from convcalc import SpecError, analyze, convert
from tests.writers.networks import CASES, SPECS, every_type, figures, nested, reread


def comes_back(source, **request):
    text = convert(source, **request)
    again = analyze(reread(text))
    request.pop("expect", None)
    assert figures(again) == figures(analyze(source, **request)), text
    return text


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_a_shipped_spec_keeps_every_figure_and_is_then_stable(path):
    text = comes_back(path)
    assert [line.partition("#")[0].rstrip() for line in text.splitlines() if line[0] != "#"] == (
        convert(reread(text)).splitlines()
    )


def test_shipped_specs_still_pass_their_checks(cli, tmp_path):
    for path in SPECS:
        (tmp_path / path.name).write_text(convert(path, expect=True), encoding="utf-8")
    result = cli("check", tmp_path)
    assert result.returncode == 0, result.stdout


def test_every_layer_type_keeps_every_figure(cli, tmp_path):
    count = 0
    for count, (spec, _) in enumerate(every_type(CASES or 500), 1):
        (tmp_path / f"{count}.yaml").write_text(comes_back(spec, expect=True), encoding="utf-8")
    assert count > 200
    result = cli("check", tmp_path)
    assert result.returncode == 0, [x for x in result.stdout.split("\n") if "failed" in x][:9]


def test_groups_skips_shared_weights_and_awkward_names_come_back():
    texts = [comes_back(spec) for spec, _ in nested(CASES or 300)]
    assert len(texts) > 200
    for feature in ("shares:", "layers: []", "from: input"):
        assert any(feature in text for text in texts)


def test_a_spec_says_only_what_is_needed():
    layers = [
        "Conv2d(3, 8, (3, 3), (1, 1), padding=(1, 1))",
        {"name": "body", "residual": ["conv:k3,p1 relu"]},
        "flatten linear:10",
    ]
    assert convert(layers, input="N,3,8,8", rate=50, train=True).splitlines() == [
        "input: [N, 3, 8, 8]",
        "rate: 50",
        "train: true",
        "layers:",
        "  - Conv2d(3, 8, kernel_size=3, padding=1)",
        "  - name: body  # residual",
        "    layers:",
        "      - Conv2d(kernel_size=3, padding=1)",
        "      - ReLU()",
        "      - {type: add, from: [-1, input]}",
        "  - Flatten()",
        "  - Linear(out_features=10)",
    ]


def test_a_spec_needs_no_input():
    text = convert(["conv:8,k3 relu"])
    assert analyze(reread(text), (1, 3, 9, 9)).output == (1, 8, 7, 7)
    with pytest.raises(SpecError, match="no input"):
        convert(["conv:8,k3 relu"], expect=True)


def test_the_output_may_be_a_state():
    layers = ["lstm:4,name=rnn", {"from": "rnn.c", "layers": []}]
    assert analyze(reread(convert(layers, input=(5, 2, 3)))).output == (1, 2, 4)


CONDITIONS = {
    "input": ["N", 2, 40],
    "rate": 1000,
    "layers": [
        {"type": "conv:4,k5,s2", "name": "a b", "ignore": ["holes"], "expect": ["rf>=3", "rf<9"]},
        {"name": "head", "layers": ["gap"], "ignore": "holes"},
    ],
    "ignore": ["holes"],
    "expect": [
        *("output=N,...,_", "output!=N,4,>=2", "rf=global", "local_rf>=2.5ms", "params<=1.2k"),
        *("params>1", "not causal", "layout=NCL", "warnings=none", "global_from!=a", "jump=2.0"),
        {"layers": {"a b": {"weights": {"bias": [4]}, "global_from": None, "rf": 99}}},
    ],
}


def test_expectations_and_silences_mean_what_they_meant_even_if_they_fail():
    def meaning(source):
        graph = analyze(source).network.graph
        expected = {(e.layer, e.key, e.condition) for e in graph.expectations}
        return expected, {silence[:2] for silence in graph.silences}

    assert meaning(reread(convert(CONDITIONS))) == meaning(CONDITIONS)


def test_expectations_for_another_input_are_left_out_and_it_says_so():
    text = convert(CONDITIONS, input=(1, 2, 50))
    assert "left out" in text.splitlines()[0]
    assert not analyze(reread(text)).network.graph.expectations


def test_cases_keep_their_own_settings_and_take_the_rest_from_the_request(cli):
    cases = [
        {"size": 9, "expect": {"output": [1, 2, 7], "rf": "global", "local_rf_ms": 30}},
        {"train": False, "rate": 1000, "expect": {"rf_ms": 3}},
    ]
    spec = {"description": "a: b", "input": [2, 2, 5], "layers": ["conv:k3 bn"], "cases": cases}
    text = convert(spec, train=True, rate=100)
    assert len(reread(text).cases()) == 2 and 'description: "a: b"' in text
    assert cli("check", "-", stdin=text).returncode == 0


def test_a_case_takes_the_requests_input_if_the_spec_has_none(cli):
    spec = {"layers": ["conv:k3"], "cases": [{"train": True, "expect": {"output": [1, 1, 7]}}]}
    text = convert(spec, input=(1, 1, 9), expect=True)
    assert len(reread(text).cases()) == 1
    assert cli("check", "-", stdin=text).returncode == 0


def test_todays_figures_catch_a_later_change(cli):
    text = convert(["conv:k3,d1/2/4,causal"], size=47, expect=True)
    assert "  rf: [15]\n" in text
    assert cli("check", "-", stdin=text).returncode == 0
    assert cli("check", "-", stdin=text.replace("dilation=4", "dilation=5")).returncode == 1


def test_a_bound_is_expected_only_as_a_bound(cli):
    layers, shape = ["upsample:size=10000003,linear,align_corners", "conv:k3"], (1, 1, 20000003)
    assert not analyze(layers, shape).exact
    text = convert(layers, input=shape, expect=True)
    assert 'rf: ["<= ' in text and "jump" not in text
    assert cli("check", "-", stdin=text).returncode == 0


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.ReLU(inplace=True))
        self.mix = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3, padding=2))
        self.blocks = nn.ModuleList(nn.Conv1d(2, 2, 1) for _ in range(2))
        self.rnn, self.aux = nn.GRU(2, 3, batch_first=True), nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.ones(2, 1))

    def forward(self, x):
        a, b = self.stem(x).chunk(2, dim=1)
        y = self.mix(self.mix(a * torch.sigmoid(b))[..., :-2])[..., :-2] * self.scale + x / 2
        for block in self.blocks:
            y = y + block(y)
        return self.rnn(nn.functional.interpolate(y, size=x.shape[-1] // 2).mT)[1]


@pytest.mark.parametrize("shape", [(1, 2, 16), ("N", 2, 16)])
def test_a_model_keeps_every_figure_and_stays_frozen(shape):
    text = comes_back(Gated(), input=shape)
    assert "frozen at this input" in text.splitlines()[0]
    with pytest.raises(SpecError, match="frozen"):
        analyze(reread(text), (1, 2, 32))


@pytest.mark.parametrize("to", ["yaml", "torch"])
def test_an_operation_with_no_rule_is_refused_by_name(to):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.fft(x).real

    with pytest.raises(SpecError, match=r"cannot express \w*fft"):
        convert(Spectrum(), to, (1, 2, 8))


def test_what_would_pass_a_limit_when_written_out_is_refused():
    blocks = {f"b{depth}": [f"b{depth + 1}"] for depth in range(40)} | {"b40": ["relu"]}
    with pytest.raises(SpecError, match=r"cannot express.*nested"):
        convert({"input": [1, 1, 4], "blocks": blocks, "layers": ["b0"]})


def test_a_rejected_network_is_not_written():
    with pytest.raises(convcalc.ShapeError):
        convert(["conv:k9"], input=(1, 1, 8))
