"""Rows of networks with several inputs or outputs."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from convcalc import analyze, solve

TWO = {
    "input": [1, 3, 16, 16],
    "layers": ["conv:4,k3,name=a conv:k3,name=b"],
    "outputs": ["a", "b"],
}
LEAKS_B = """
inputs: {a: [N, 1, 16], b: [N, 1, 16]}
layers: ["conv:4,k3,causal,name=x", "conv:4,k3,same,from=b,name=y", "add:from=x,name=mix"]
"""


def net(forward, **layers):
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def test_each_output_has_its_own_figures_and_can_be_expected():
    report = analyze(TWO)
    assert [report[f"outputs.{i}"].to_dict()["rf"] for i in (0, 1, 0, 1)] == [[3, 3], [5, 5]] * 2
    report.expect("outputs.1=1,4,12,12", "inputs.input.2=16", outputs={0: [1, 4, 14, 14]})
    with pytest.raises(AssertionError):
        report.expect("outputs.0=1,4,12,12")
    report["a"].outputs[0].expect(rf=3)


def test_a_module_called_outputs_does_not_hide_the_outputs():
    model = net(
        lambda self, x: [F.max_pool1d(head(x), 5, 1, 2) for head in self.outputs],
        outputs=nn.ModuleList([nn.Conv1d(1, 4, 1), nn.Conv1d(1, 4, 1)]),
    )
    report = analyze(model, (1, 1, 16))
    assert report["outputs.0"].lookahead == (2,)
    with pytest.raises(AssertionError):
        report.outputs[0].expect("lookahead<=0")


def test_an_output_counts_the_weights_that_it_shares():
    model = net(lambda self, a, b: (self.conv(a), self.conv(b)), conv=nn.Conv1d(1, 4, 3))
    report, count = analyze(model, [(1, 1, 16)] * 2), sum(map(torch.numel, model.parameters()))
    assert [row.params for row in (report, *report.outputs)] == [count] * 3


def test_a_returned_state_is_not_replaced_by_the_last_layers():
    layers = ["LSTM(4,6,batch_first=True)", "LSTM(6,3,batch_first=True)"]
    report = analyze({"layers": layers, "outputs": {"y": "lstm2", "h": "lstm1.h"}}, (1, 8, 4))
    _, (h, _) = nn.LSTM(4, 6, batch_first=True)(torch.zeros(1, 8, 4))
    assert report.state == {"h": h.shape}


def test_naming_a_row_or_an_input_hides_no_leak(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(LEAKS_B)
    report = analyze(tmp_path / "a.yaml")
    assert [row["causal"] for row in report.to_dict()["layers"]] == [True, False, False]
    result = cli(tmp_path / "a.yaml", "--layer", "outputs.0", "--expect", "causal")
    assert result.returncode == 1 and "no: outputs.0 reads b 1 step ahead" in result.stdout
    assert cli("-", "--wrt", "b", stdin=LEAKS_B + "expect: {causal: true}").returncode == 1


def test_solving_for_a_kernel_that_is_an_input():
    solution = solve(
        net(lambda self, x, z: F.conv1d(x, z)), [(1, 1, 24), (1, 1, 8)], wrt="z", layout="NCT"
    )
    assert solution.rule[0].startswith("1 to 24")
