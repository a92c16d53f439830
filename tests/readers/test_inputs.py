"""Several inputs and outputs: in specs, on the command line, in contracts and in the library."""

import json
import shlex

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convcalc
from convcalc.graph import Input

SPEC = """\
inputs:
  wave: [N, 1, 64]
  mel: {shape: [N, 5, 16], layout: NCT, rate: 50}
layers:
  - conv:4,k3,causal,from=wave,name=a
  - conv:4,k5,same,from=mel upsample:4
  - add:from=a,name=mix
outputs: {audio: mix, dry: a}
"""


class Twin(nn.Module):
    """What SPEC describes."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv1d(1, 4, 3), nn.Conv1d(5, 4, 5, padding="same")

    def forward(self, wave, mel, factor=4):
        dry = self.a(F.pad(wave, (2, 0)))
        return {"audio": dry + F.interpolate(self.b(mel), scale_factor=factor), "dry": dry}


MODEL = f"{__file__}:Twin"


def real_field(output, wrt):
    inputs = {"wave": torch.randn(1, 1, 64), "mel": torch.randn(1, 5, 16)}
    inputs[wrt].requires_grad_()
    (gradient,) = torch.autograd.grad(Twin()(**inputs)[output][..., 32].sum(), inputs[wrt])
    return int(gradient.abs().sum((0, 1)).count_nonzero())


@pytest.fixture
def spec(tmp_path):
    (path := tmp_path / "two.yaml").write_text(SPEC)
    return path


@pytest.mark.parametrize("output, wrt", [("audio", "wave"), ("audio", "mel"), ("dry", "wave")])
def test_each_output_has_a_field_on_each_input(cli, spec, output, wrt):
    asked = ["--wrt", wrt, "--layer", f"outputs.{output}", "--get", "rf"]
    assert cli(spec, *asked).stdout == f"{real_field(output, wrt)}\n"
    for source, shapes in [(spec, None), (Twin(), [(1, 1, 64), (1, 5, 16)])]:
        report = convcalc.analyze(source, shapes, wrt=wrt)
        assert report[f"outputs.{output}"].rf == [real_field(output, wrt)]
        assert report.params == sum(one.numel() for one in Twin().parameters())


@pytest.mark.parametrize(
    "options, batch",
    [
        ("-i 2,1,32 -i 2,5,8", 2),
        ("-i 2,1,32 -i mel=2x5x8:float", 2),
        ("-i mel=2,5,8 -i wave=2,1,32", 2),
        ("--size 32 --size mel=8", "N"),
    ],
)
def test_options_change_inputs_by_position_or_by_name(cli, spec, options, batch):
    report = json.loads(cli(spec, *options.split(), "--format", "json").stdout)
    wave, mel = report["inputs"]
    assert (wave["name"], wave["shape"]) == ("wave", [batch, 1, 32])
    assert (mel["name"], mel["shape"], mel["layout"]) == ("mel", [batch, 5, 8], "NCT")


def test_a_lone_rate_is_for_the_input_of_wrt(spec):
    assert convcalc.analyze(spec, wrt="mel").get("jump_ms") == 1000 / 50 / 4
    assert convcalc.analyze(spec, wrt="mel", rate=100).get("jump_ms") == 1000 / 100 / 4
    assert [one.rate for one in convcalc.analyze(spec, rate={"wave": 200}).inputs] == [200, 50]


def test_appended_layers_continue_the_first_output(cli, spec):
    result = cli(spec, "-l", "maxpool:2", "--get", "outputs.audio", "--get", "outputs.dry")
    assert result.stdout == "N,4,32\nN,4,64\n"


def test_a_state_after_a_sequence_is_not_judged():
    spec = {"input": [1, 9, 3], "layers": ["lstm:4,batch_first,name=r"], "outputs": ["r", "r.c"]}
    report = convcalc.analyze(spec)
    _, (_, cell) = nn.LSTM(3, 4, batch_first=True)(torch.ones(1, 9, 3))
    assert (report.causal, len(report.outputs), report.state["1"]) == (True, 1, tuple(cell.shape))


@pytest.mark.parametrize(
    "given",
    [
        [(2, 1, 32), (2, 5, 8)],
        ["2,1,32", "2x5x8"],
        {"mel": torch.Size([2, 5, 8]), "wave": [2, 1, 32]},
        (torch.ones(2, 1, 32), torch.ones(2, 5, 8)),
        {"wave": torch.ones(2, 1, 32), "mel": {"shape": (2, 5, 8), "dtype": torch.float32}},
        [Input("wave", (2, 1, 32)), Input("mel", (2, 5, 8))],
    ],
)
def test_the_library_takes_shapes_and_tensors(spec, given):
    real = Twin()(torch.ones(2, 1, 32), torch.ones(2, 5, 8))["audio"]
    for source in (spec, Twin()):
        report = convcalc.analyze(source, given)
        assert report.output == tuple(real.shape)
        assert {one.name: one.shape[1] for one in report.inputs} == {"wave": 1, "mel": 5}


def test_one_tensor_is_one_input_which_its_parameter_also_names():
    ids = torch.zeros(2, 7, dtype=torch.long)

    class Lookup(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens)

    report = convcalc.analyze(Lookup(9, 4), ids, wrt="tokens", layout={"tokens": "NT"})
    (only,) = report.inputs
    assert (only.name, only.shape, only.dtype, only.layout) == ("input", (2, 7), "int64", "NT")


def test_forward_takes_literals_and_runs_nothing(cli, tmp_path):
    shapes = ["--model", MODEL, "-i", "1,1,32", "-i", "1,5,16"]
    assert cli(*shapes, "--forward", "factor=2", "--get", "output").stdout == "1,4,32\n"
    call = f"factor=open({str(tmp_path / 'ran')!r}, 'w')"
    assert cli(*shapes, "--forward", call).returncode != 0
    assert not (tmp_path / "ran").exists()


CONTRACT = """\
inputs: [[N, 1, 32], [N, 5, 16]]
forward: {factor: 2}
wrt: mel
expect:
  outputs.dry: [N, 4, 32]
  layers: {outputs.audio: {rf: %d}}
cases:
  - {inputs: {wave: [N, 1, 64]}, forward: {factor: 4}, expect: {output: [N, 4, 64]}}
  - {size: {wave: 16, mel: 8}, expect: {output: [N, 4, 16]}}
  - {wrt: wave, expect: {rf: 3}}
  - {size: 15, rejected: true}
"""


@pytest.mark.parametrize("error, status", [(0, 0), (1, 1)])
def test_a_contract_gives_inputs_forward_and_wrt(tmp_path, error, status):
    (path := tmp_path / "contract.yaml").write_text(CONTRACT % (real_field("audio", "mel") + error))
    result = convcalc.check(path, model=Twin())
    assert (result.status, result.counts()["networks"]) == (status, 5), result


@pytest.mark.parametrize(
    "options, message",
    [
        ("--wrt mell", "--wrt: error: unknown input 'mell'\n  fix: did you mean mel?"),
        ("-i mell=1,5,16", "-i: error: unknown input 'mell'"),
        ("--layout mell=NCT", "--layout: error: unknown input 'mell'"),
        ("--size mell=8", "--size: error: unknown input 'mell'"),
        ("-i 1,1,64 -i 1,5,16 -i 1,2", "there is no input number 3"),
        ("-i 1,1,64 -i wave=1,1,64", "the input wave is given twice"),
        ("-i mel=1,5,16 -i 1,1,64", "has no name, but follows one that has"),
        ("-i mel=", "-i takes one value for each input"),
        ("-i mel=1,5,16:lng", "mel: unknown dtype 'lng'"),
        ("--forward factor=2", "only a model's forward takes arguments"),
    ],
)
def test_a_misused_option_is_refused(cli, spec, options, message):
    result = cli(spec, *shlex.split(options))
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "lines, place, message",
    [
        ("inputs: [1, 2]", "2:9", "inputs must map each name to a shape"),
        ("input: [1, 2]\ninputs: {a: [1, 2]}", "3:9", "not both"),
        ("inputs: {a.b: [1, 2]}", "2:10", "cannot be the name of an input"),
        ("inputs: {a: [1, 0]}", "2:13", "a: a size must be a whole number"),
        ("inputs: {a: {shap: [1, 2]}}", "2:14", "unknown key of an input 'shap'"),
        ("inputs: {a: {shape: [1, 2], dtype: lng}}", "2:36", "unknown dtype"),
        ("inputs: {a: [1, 2]}\nwrt: b", "3:6", "unknown input 'b'"),
        ("inputs: {r: [1, 2]}", "1:10", "the name 'r' is taken"),
        ("input: [1, 2]\nforward: {t: 1}", "3:14", "only a model's forward"),
        ("input: [1, 2]\noutputs: {y: q}", "3:14", "unknown earlier layer 'q'"),
        ("input: [1, 2]\noutputs: {y: r.h}", "3:14", "r has no state 'h'"),
        ("input: [1, 2]\noutputs: {y: [r, r]}", "3:14", "an output must be a word"),
        ("input: [1, 2]\noutputs: []", "3:10", "outputs must name 1 to"),
    ],
)
def test_a_misused_key_is_refused_at_its_place(tmp_path, lines, place, message):
    (path := tmp_path / "bad.yaml").write_text(f"layers: [{{type: relu, name: r}}]\n{lines}\n")
    with pytest.raises(convcalc.SpecError) as caught:
        convcalc.analyze(path)
    assert str(caught.value.place) == f"{path}:{place}"
    assert message in caught.value.problem


def test_an_input_needs_a_shape_and_a_reader():
    with pytest.raises(convcalc.SpecError, match="the input b has no shape"):
        convcalc.analyze({"inputs": {"a": [1, 2], "b": None}, "layers": ["add:from=b"]})
    with pytest.raises(convcalc.SpecError, match="no layer reads the input 'input2'"):
        convcalc.analyze(["relu"], [(1, 2), (1, 2)])
    assert convcalc.analyze(["cat:1,from=input2"], [(1, 2), (1, 3)]).output == (1, 5)
