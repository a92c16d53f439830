"""Expectations, in `show`, `check` and pytest."""

import json
from xml.etree import ElementTree

import pytest

import convcalc
from tests.conftest import ROOT

# Output 1×64×56×56, field 11, jump 4, 9,472 parameters.
STEM = convcalc.analyze(["conv:64,k7,s2,p3 relu maxpool:3,s2,p1"], "1x3x224x224")


CONDITIONS = [
    ("output=1,64,56,56", "output=1,64,56,57"),
    ("output=N,64,_,_", "output=N,64,_"),
    ("output=...,56", "output=...,64"),
    ("output=1,...,56,56", "output=1,64,...,56,56,56"),
    ("output=1x64x56x56", "output!=1x64x56x56"),
    ("output!=1,64,56", "output=56"),
    ("output.1=64", "output.1>64"),
    ("rf=11", "rf=11,12"),
    ("rf>=11", "rf>11"),
    ("rf<12", "rf<=10"),
    ("rf>=11,10", "rf>=11,12"),
    ("rf!=12", "rf!=11"),
    ("rf<global", "rf=global"),
    ("jump == 4", "jump=4,4,4"),
    ("params<=9.5k", "params<=9.4k"),
    ("params=9,472", "params=9.5k"),
    ("macs>0.1G", "macs>119M"),
    ("exact", "!exact"),
    ("causal=false", "causal"),
    ("layout=NCHW", "layout!=NCHW"),
    ("global_from=none", "global_from=conv1"),
    ("warnings=0", "warnings>0"),
    ("rejected=false", "rejected"),
]


@pytest.mark.parametrize(("true", "false"), CONDITIONS)
def test_a_condition_holds_or_fails(true, false):
    STEM.expect(true)
    with pytest.raises(AssertionError, match="expected"):
        STEM.expect(false)


def test_the_command_line_takes_the_same_conditions(cli):
    stem = ["-i", "1x3x224x224", "-l", "conv:64,k7,s2,p3 relu maxpool:3,s2,p1"]
    met, unmet = (
        cli(*stem, *(f"--expect={line}" for line in lines))
        for lines in zip(*CONDITIONS, strict=True)
    )
    assert (met.returncode, met.stderr) == (0, "")
    assert (unmet.returncode, unmet.stderr.count("failed: ")) == (1, len(CONDITIONS))


def test_keywords_take_python_values():
    STEM.expect(output=("N", 64, "_", 56), rf=11, jump=[4, 4], exact=True, params="<10k")
    STEM["conv1"].expect(output=(..., 112), weights={"bias": (64,)})
    with pytest.raises(AssertionError, match="conv1: expected rf = 11, got 7,7"):
        STEM["conv1"].expect(rf=11)
    with pytest.raises(convcalc.SpecError, match="nothing to check"):
        STEM.expect()


def test_a_free_batch_equals_no_number():
    report = convcalc.analyze(["relu"], "N,4")
    report.expect(output="N,4")
    for line in ("output=1,4", "output!=1,4", "output.0<100"):
        with pytest.raises(AssertionError):
            report.expect(line)


def test_global_compares_as_infinity_and_milliseconds_follow_the_rate():
    report = convcalc.analyze(ROOT / "specs/wav2vec2.yaml")
    report.expect("rf>1G", "rf=global", "local_rf=25ms", "jump<=0.02s", "jump_ms=20")
    for line in ("rf<=1G", "local_rf<25ms", "lookahead<=1s"):
        with pytest.raises(AssertionError):
            report.expect(line)
    with pytest.raises(convcalc.SpecError, match="need a rate"):
        STEM.expect("rf<25ms")


def test_a_bound_satisfies_only_what_it_proves():
    # The true field is 4: three taps, one of which may fall between two inputs.
    report = convcalc.analyze(["upsample:2,linear,align_corners conv:k5"], size=10**7)
    assert not report.exact
    report.expect("rf<=10", "rf!=11", "exact=false")
    for line in ("rf>=1", f"rf={report.rf[0]}", "rf<=1", "causal", "!causal"):
        with pytest.raises(AssertionError, match="does not prove"):
            report.expect(line)


def spec_file(tmp_path, text, name="net.yaml"):
    path = tmp_path / name
    path.write_text(text)
    return path


THREE_LEVELS = """\
input: [N, 1, 47]
layers:
  - name: stack
    layers:
      - {type: "conv:k3,causal", name: first, expect: {rf: 4}}
      - conv:k3,d2/4,causal
    expect: {rf: 16}
expect:
  output: [N, 1, 47]
  params: "> 1k"
"""


def test_check_reports_every_failure_with_its_place(cli, tmp_path):
    path = spec_file(tmp_path, THREE_LEVELS)
    result = cli("check", path, "specs/tcn.yaml")
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        f"{path}:5:56: failed: stack.first: expected rf = 4, got 3",
        f"{path}:7:14: failed: stack: expected rf = 16, got 15",
        f"{path}:10:3: failed: expected params > 1k, got 12",
        "FAILED: 10 expectations checked on 3 networks in 2 files, 3 failures",
    ]


def test_the_other_formats_of_check_report_the_same(cli, tmp_path):
    path = spec_file(tmp_path, THREE_LEVELS)
    results = {form: cli("check", path, "--format", form) for form in ("json", "github", "junit")}
    assert {result.returncode for result in results.values()} == {1}
    content = json.loads(results["json"].stdout)
    assert (content["ok"], content["summary"]["expectations"]) == (False, 4)
    first = {"line": 5, "column": 56, "key": "rf", "expected": "4", "actual": "3"}
    assert first.items() <= content["problems"][0].items()
    assert results["github"].stdout.startswith(f"::error file={path},line=5,col=56,")
    suite = ElementTree.fromstring(results["junit"].stdout).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")


def test_show_enforces_a_files_expectations_unless_its_network_changed(cli, tmp_path):
    path = spec_file(tmp_path, THREE_LEVELS)
    assert cli(path).returncode == 1
    for change in (["-i", "1,1,9"], ["--size", "9"], ["-l", "relu"]):
        result = cli(path, *change)
        assert (result.returncode, "skipped" in result.stderr) == (0, True)
    assert cli(path, "--size", "9", "--expect", "rf=16").returncode == 1
    assert convcalc.analyze(path).rf == [15]


def test_expect_speaks_of_the_named_layer(cli):
    assert cli("specs/resnet50.yaml", "--layer", "layer4", "--expect", "rf=427").returncode == 0
    assert cli("specs/resnet50.yaml", "--expect", "rf=427").returncode == 1


def test_a_failed_causal_expectation_names_the_leak(cli):
    result = cli("--size", "20", "-l", "conv:k3,causal conv:k3,same relu", "--expect", "causal")
    assert result.returncode == 1
    assert "the leak begins at conv2" in result.stderr
    assert "fix:" in result.stderr


CASES = """\
vars: {k: 3}
layers: [{type: conv, kernel_size: k}]
cases:
  - {input: [1, 1, 8], expect: {output: [1, 1, 6]}}
  - {input: [1, 1, 8], vars: {k: 5}, expect: {rf: 5}}
  - {input: [1, 1, 2], rejected: true}
  - {size: 2, expect: {rejected: conv1}}
"""


@pytest.mark.parametrize(
    ("old", "new", "status", "printed"),
    [
        ("", "", 0, "ok: 4 expectations checked on 4 networks"),
        ("rf: 5", "rf: 3", 1, "[case 2] expected rf = 3, got 5"),
        ("[1, 1, 2]", "[1, 1, 3]", 1, "[case 3] expected rejected = true, got a network that fits"),
        (", rejected: true", "", 1, "[case 3] conv1 (Conv1d)"),
        ("rejected: conv1", "rejected: relu1", 1, "got a rejection at conv1"),
        ("rejected: true", "rejected: true, expect: {rf: 3}", 1, "got a rejection at conv1"),
        ("{k: 5}", "{kk: 5}", 2, "unknown variable 'kk'"),
        ("cases:", "expect: {rf: 3}\ncases:", 1, "[case 2] expected rf = 3, got 5"),
    ],
)
def test_cases_have_their_own_expectations(cli, tmp_path, old, new, status, printed):
    result = cli("check", spec_file(tmp_path, CASES.replace(old, new)))
    assert (result.returncode, printed in result.stdout) == (status, True), result.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input: [1, 1, 8]\nlayers: [relu]\nexpect: {outptu: 3}", "did you mean output?"),
        ("input: [1, 1, 8]\nlayers: [relu]\nexpect: {layers: {relu2: {rf: 1}}}", "relu1?"),
        ("input: [1, 1, 2]\nlayers: ['conv:k3']\nexpect: {layers: {x: {rf: 1}}}", "layer 'x'"),
        ("input: [4, 8]\nlayers: [relu]\nexpect: {rf: 1}", "no position axis"),
        ("input: [1, 1, 8]\nlayers: [relu]\nexpect: {rf: }", "needs a value"),
        ("input: [1, 1, 8]\nlayers: [relu]\nexpect: [rf]", "has no value"),
        ("layers: [relu]\nexpect: {macs: 0}", "-i or --size"),
        ("input: [1, 1, 8]\nexpect: {rf: 1}", "no layers"),
        ("", "empty"),
    ],
)
def test_check_refuses_what_it_cannot_check(cli, tmp_path, text, cause):
    result = cli("check", spec_file(tmp_path, text), "specs/tcn.yaml")
    assert (result.returncode, cause in result.stdout) == (2, True), result.stdout


def test_a_missing_path_and_a_folder_without_specs_are_refused(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("no spec")
    for paths in ([tmp_path], [tmp_path / "none.yaml", "specs"], []):
        assert cli("check", *paths).returncode == 2


def test_a_run_that_checked_nothing_says_so_and_fails_when_strict(cli, tmp_path):
    (tmp_path / "deep").mkdir()
    spec_file(tmp_path, "input: [1, 1, 8]\nlayers: [relu]", "deep/net.YML")
    result = cli("check", tmp_path)
    assert (result.returncode, "0 expectations checked" in result.stdout) == (0, True)
    assert cli("check", tmp_path, "--strict").returncode == 1


def test_strict_fails_on_a_warning(cli, tmp_path):
    path = spec_file(tmp_path, "input: [1, 1, 64]\nlayers:\n- conv:k3,d2/2/2\nexpect: {rf: 13}")
    for command in ("show", "check"):
        assert [cli(command, path, *more).returncode for more in ([], ["--strict"])] == [0, 1]
    assert cli(path, "--strict", "--get", "rf").stdout == ""


def test_check_verifies_with_torch(cli):
    result = cli("check", "specs/grouped.yaml", "--verify")
    assert (result.returncode, "3 verified" in result.stdout) == (0, True)


def test_every_shipped_spec_meets_expectations_of_its_own():
    result = convcalc.check(ROOT / "specs", strict=True)
    assert (result.status, result.problems) == (0, [])
    assert all(checked.verdict.outcomes for checked in result.networks)


MODEL = """\
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(2, 4, 5)
        self.head = nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x):
        x = self.stem(x)
        return x + self.head(x)
"""
CONTRACT = """\
input: [N, 2, 20]
expect:
  output: [N, 4, 16]
  layers:
    stem: {rf: 5}
cases:
  - {input: [1, 2, 4], rejected: true}
  - {input: [3, 2, 9], expect: {output: [3, 4, 5], rf: 7}}
"""


@pytest.mark.parametrize(
    ("contract", "status", "printed"),
    [
        (CONTRACT, 0, "ok: 5 expectations checked on 3 networks"),
        (CONTRACT.replace("rf: 5", "rf: 3"), 1, "stem: expected rf = 3, got 5"),
        (CONTRACT + "layers: [relu]", 2, "has no layers of its own"),
        (CONTRACT + "model: net:Net", 2, "unknown key 'model'"),
    ],
)
def test_a_contract_applies_to_a_model(cli, tmp_path, contract, status, printed):
    (tmp_path / "net.py").write_text(MODEL)
    result = cli("check", spec_file(tmp_path, contract), "--model", "net:Net", cwd=tmp_path)
    assert (result.returncode, printed in result.stdout) == (status, True), result.stdout


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ("conv:8,k3,causal lstm:8", "put transpose(1, 2) before it, put transpose(1, 2) after it"),
        ("conv:8,k3,causal mha:heads=2", "set batch_first=True and causal=True"),
        ("conv:k3,same conv:k9,same", "conv2 adds 4 of the 5"),
        ("conv:k3,same conv:k9,same", "of conv2 reads input"),
    ],
)
def test_a_leak_is_put_down_to_its_main_cause(cli, layers, words):
    assert words in cli("-i", "1,1,32", "-l", layers, "--expect", "causal").stderr
