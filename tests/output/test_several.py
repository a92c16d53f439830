"""What `show`, `trace` and `plot` print of several inputs and outputs."""

import csv
import json
import re

import pytest

from tests.output.test_plot import words_in
from tests.output.test_table import row
from tests.terminal import in_terminal

VOCODER = """
inputs:
  wave: [N, 1, 64]
  mel: {shape: [N, 5, 16], layout: NCT}
layers:
  - conv:4,k3,causal,from=wave,name=a
  - conv:4,k5,same,from=mel upsample:4
  - add:from=a,name=mix
outputs: {dry: a, audio: mix}
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "vocoder.yaml").write_text(VOCODER)
    return tmp_path / "vocoder.yaml"


def test_the_table_has_every_input_and_output(spec):
    printed = in_terminal([spec, "--wrt", "mel"], 80, NO_COLOR="1")
    assert max(map(len, printed.splitlines())) <= 80
    assert re.search(r"^wave +NCL +N×1×64\nmel +NCT \(--wrt\) +N×5×16$", printed, re.M)
    assert re.search(r"← mix +N×4×64 +5 +1/4 +2$", row(printed, "outputs.audio"))
    assert row(printed, "outputs.dry").endswith("N×4×64")
    assert "mel N×5×16, time is axis 2 (T); the fields are with respect to it" in printed
    assert "dry: N×4×64, does not read mel" in printed


def test_the_causal_line_names_a_leak_from_another_input_to_another_output(cli, spec):
    assert row(cli(spec).stdout, "Causal").endswith("no: outputs.audio reads mel 2 steps ahead")
    spec.write_text(VOCODER.replace("same", "causal"))
    assert row(cli(spec).stdout, "Causal").endswith("yes for every output, along wave and mel")


def test_csv_gains_rows_for_the_outputs_that_cost_nothing(cli, spec):
    rows = list(csv.DictReader(cli(spec, "--format", "csv").stdout.splitlines()))
    assert [(each["name"], each["rf"], each["macs"]) for each in rows[-2:]] == [
        ("outputs.dry", "3", ""),
        ("outputs.audio", "3", ""),
    ]
    assert "outputs" not in cli("specs/tcn.yaml", "--format", "csv").stdout


def test_trace_follows_one_output_to_one_input(cli, spec):
    arguments = ("trace", spec, "--wrt", "mel", "--at", "40")
    printed = cli(*arguments, "--layer", "outputs.audio").stdout
    assert printed.startswith("output 40 of outputs.audio (N×4×64) reads 5 of 16 inputs of mel")
    assert cli(*arguments).stdout.startswith("outputs.dry does not read mel; it reads wave")
    result = cli(*arguments, "--format", "json")
    assert json.loads(result.stdout)["total"] == 0 and "does not read mel" in result.stderr


def test_plot_draws_one_output_against_one_input(cli, spec, tmp_path):
    arguments = ("plot", spec, "--wrt", "mel", "-o", tmp_path / "a.svg")
    result = cli(*arguments)
    assert result.returncode == 2 and "outputs.dry does not read mel" in result.stderr
    assert cli(*arguments, "--layer", "outputs.audio").returncode == 0
    assert {"mel", "receptive field: 5"} <= set(words_in(tmp_path / "a.svg"))


@pytest.mark.parametrize("command", ["trace", "solve", "plot"])
def test_every_command_says_what_it_assumed(cli, tmp_path, command):
    printed = "Net(\n  (a): Conv1d(1, 1, kernel_size=(3,))\n  (b): ReLU()\n)\n"
    note = cli("-", "--size", 9, "--get", "rf", stdin=printed).stderr
    picture = ("-o", tmp_path / "a.svg") if command == "plot" else ()
    assert note and cli(command, "-", "--size", 9, *picture, stdin=printed).stderr == note


MODEL = """
from torch import nn

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv1d(1, 4, 3, 2, 1), nn.Conv1d(4, 4, 3, 2, 1)

    def forward(self, x):
        return [y := self.a(x), self.b(y)]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.gru = Encoder(), nn.GRU(4, 6, batch_first=True)

    def forward(self, x):
        return self.gru(self.encoder(x)[0].transpose(1, 2))
"""


def test_a_block_lists_its_outputs_and_a_state_is_called_one(cli, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    printed = cli("--model", tmp_path / "net.py:Net", "-i", "1,1,32", "--depth", 0).stdout
    assert re.search(r"^  outputs.1 +← b +1×4×8 +7 +4 ", printed, re.M)
    assert "← encoder.outputs.0" in row(printed, "transpose1")
    assert printed.count("1×1×6") == 1
    assert row(printed, "States").endswith("outputs.1 (1×1×6)")
