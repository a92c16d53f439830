"""A gate passes only where what it states was checked, and holds."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import convcalc
from tests.conftest import ROOT

# A field of 25×25, and 626 parameters.
IMAGE = ["-i", "1,1,64,64", "-l", "conv:k25"]
# Warns of holes and of a short input.
TWO_WARNINGS = ["--size", "8", "-l", "conv:k3,d2/4,causal"]


@pytest.fixture
def spec(tmp_path):
    def write(text, name="net.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    "arguments",
    [
        *([*IMAGE, "--expect", f"rf>={n}"] for n in ("1,024", "1 024", "1.024", "12,500")),
        [*IMAGE, "--expect", "rf!=100,000"],
        [*IMAGE, "--expect", "params>=1.024"],
        [*IMAGE, "--expect", "output>=1,1,1,024"],
        ["--size", "1,024", "-l", "relu"],
        ["-i", "1,8", "-l", "linear:1,000"],
        ["-i", "1,8", "-l", "Linear(8,1,000)"],
    ],
)
def test_a_number_with_a_separator_is_not_read_as_two(cli, arguments):
    result = cli(*arguments)
    assert (result.returncode, "thousands separator" in result.stderr) == (2, True)


def test_nor_is_it_inside_a_yaml_list(cli):
    result = cli("-", stdin="input: [1, 1, 1,024]\nlayers: [relu]")
    assert (result.returncode, result.stderr[:20]) == (2, "<stdin>:1:15: error:")


def test_lists_and_single_numbers_keep_their_commas(cli):
    assert cli("specs/resnet50.yaml", "--layer=layer4", "--expect=rf=427,427").returncode == 0
    report = convcalc.analyze(["conv:k7x100"], "1,1,7,1123")
    report.expect("rf=[7,100]", "rf=7x100", "output.3=1,024", "rf.0<1,024", "macs=716,800")
    convcalc.analyze(["relu"], "1,128").expect("output=1,128")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("warnings=holes,short-input", 0),
        ("warnings!=holes", 1),
        ("warnings!=mixed-axes,holes", 1),
        ("warnings!=mixed-axes", 0),
        ("warnings!=none", 0),
        ("warnings!=hole", 2),
        ("warnings!=dropped-tail", 2),
        ("warnings.0!=holes", 2),
        ("type!=Conv1d", 2),
        ("params<=null", 2),
        ("params<=global", 2),
        ("params<inf", 2),
        ("rf<=null", 2),
        ("rf!=13,13", 2),
        ("global_from!=cnov1", 2),
        ("rejected!=cnov1", 2),
        ("rejected!=conv1", 0),
        ("layout!=ncl", 1),
    ],
)
def test_a_condition_that_could_not_fail_is_refused(cli, line, status):
    assert cli(*TWO_WARNINGS, "--expect", line).returncode == status


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("type!=Cnov1d", 2),
        ("type!=conv1d", 1),
        ("type!=conv", 1),
        ("type=nn.Conv1d", 0),
        ("type!=Linear", 0),
        ("from!=cnov1", 2),
        ("from!=input,conv1", 1),
        ("from!=input", 0),
    ],
)
def test_types_and_layers_are_known_names(cli, line, status):
    assert cli(*TWO_WARNINGS, "--layer", "conv2", "--expect", line).returncode == status


@pytest.mark.parametrize("expect", ["layers: {nope: {}}", "layers: {nope: }", "weights: {}"])
def test_an_empty_expectation_is_refused(cli, expect):
    text = f"input: [1, 1, 8]\nlayers: [relu]\nexpect: {{{expect}}}"
    assert cli("check", "-", stdin=text).returncode == 2


LEAKY_CASE = """\
vars: {p: causal}
layers: ["conv:k3,p=p"]
cases:
  - {size: 9, vars: {p: same}}
  - {size: 2, vars: {p: 0}, rejected: true}
"""
OWN_INPUT = "input: [1, 1, 16]\n"


@pytest.mark.parametrize(
    ("more", "options"),
    [
        (OWN_INPUT, ["--expect", "causal"]),
        ("", ["--expect", "causal", "--size", "16"]),
        (OWN_INPUT + "expect: {causal: true}", []),
        (OWN_INPUT + "expect: {layers: {conv1: causal}}", []),
        ("expect: {lookahead: 0}", ["--size", "16"]),
    ],
)
def test_a_case_does_not_escape_what_holds_for_all(cli, spec, more, options):
    result = cli("check", spec(LEAKY_CASE + more), *options)
    assert (result.returncode, result.stdout.count("failed: ")) == (1, 1)
    assert "failed: [case 1] " in result.stdout


def test_a_case_may_state_its_own_causal(cli, spec):
    text = LEAKY_CASE.replace("same}", "same}, expect: {causal: false}")
    for more in (OWN_INPUT + "expect: {causal: true, output: [1, 1, 16]}", "expect: {rf: 3}"):
        assert cli("check", spec(text + more)).returncode == 0
    repeated = text.replace("same", "causal").replace("false", "true")
    assert cli("check", spec(repeated + "expect: causal")).returncode == 0
    assert cli("check", spec(text + OWN_INPUT), "--expect", "causal").returncode == 1


def test_a_layer_that_only_a_case_has_is_checked_there(spec):
    layers = "layers: [relu, {type: 'conv:k3', if: deep, expect: {rf: 4}}]\n"
    path = spec(f"{OWN_INPUT}vars: {{deep: false}}\n{layers}cases: [{{vars: {{deep: true}}}}]")
    assert [p.message for p in convcalc.check(path).problems] == [
        "[case 1] conv1: expected rf = 4, got 3"
    ]


WRONG = "vars: {k: 3}\nlayers: ['conv:k=k']\nexpect: {rf: 4}\n"


@pytest.mark.parametrize(
    ("more", "options"),
    [
        (OWN_INPUT, ["-i", "1x1x16"]),
        (OWN_INPUT, ["--size", "16", "--set", "k=3"]),
        ("input: [N, 1, 16]\nlayout: NCT", ["--size", "16", "--layout", "nct"]),
        ("", ["--size", "9"]),
        ("", ["-i", "2,1,9"]),
    ],
)
def test_show_enforces_expectations_where_options_change_nothing(cli, spec, more, options):
    result = cli(spec(WRONG + more), *options)
    assert (result.returncode, "expected rf = 4, got 3" in result.stderr) == (1, True)


def test_a_skip_fails_when_strict(cli, spec):
    arguments = [spec(WRONG + OWN_INPUT), "--size", "9", "--get", "rf"]
    lenient, strict = cli(*arguments), cli(*arguments, "--strict")
    assert (lenient.returncode, lenient.stdout, "skipped" in lenient.stderr) == (0, "3\n", True)
    assert (strict.returncode, strict.stdout, "skipped" in strict.stderr) == (1, "", True)


def test_a_file_that_checks_nothing_cannot_hide_behind_another(cli, spec):
    path = spec(OWN_INPUT + "layers: [relu]")
    result = cli("check", path, "specs/tcn.yaml", "--strict")
    assert result.returncode == 1
    assert result.stdout.startswith(f"{path}: failed: no expectation was checked")
    junit = cli("check", path, "--strict", "--format", "junit").stdout
    assert ElementTree.fromstring(junit).find(".//failure").text.startswith(f"{path}: no ")


@pytest.mark.parametrize(
    ("more", "options", "place"), [("expect: {rf: 3}", [], ":3:10"), ("", ["--expect=rf=3"], "")]
)
def test_an_expectation_whose_cases_are_all_rejected_fails(cli, spec, more, options, place):
    path = spec(f"layers: ['conv:k3']\ncases: [{{size: 2, rejected: true}}]\n{more}")
    result = cli("check", path, *options)
    assert result.returncode == 1
    assert result.stdout.startswith(f"{path}{place}: failed: rf was never checked")


def test_a_linked_folder_is_followed_once(cli, spec, tmp_path):
    spec(OWN_INPUT + "layers: [relu]", "specs/fine.yaml")
    spec(OWN_INPUT + WRONG, "elsewhere/wrong.yaml")
    (tmp_path / "specs/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "specs")
    result = cli("check", "specs", cwd=tmp_path)
    assert (result.returncode, "in 2 files, 1 failure" in result.stdout) == (1, True)
    assert result.stdout.startswith("specs/link/wrong.yaml:")


MODEL = """\
from torch import nn

class BadSize(ValueError):
    pass

class Net(nn.Module):
    def forward(self, x):
        length = x.shape[-1]
        if length == 1:
            raise BadSize("too short")
        assert length != 2
        if length == 3:
            return x.view(7)
        if length == 4:
            return nn.functional.max_pool1d(x, 5)
        if length == 5:
            return misspelt(x)
        if length == 6:
            return self.missing(x)
        raise NotImplementedError
"""


def test_only_a_misfit_is_a_rejection(cli, spec, tmp_path):
    spec(MODEL, "net.py")
    cases = [{"input": [1, 1, length], "rejected": True} for length in range(1, 8)]
    spec(json.dumps({"cases": cases}), "contract.json")
    result = cli("check", "contract.json", "--model=net.py:Net", "--format=json", cwd=tmp_path)
    content = json.loads(result.stdout)
    assert result.returncode == 1
    assert [network["ok"] for network in content["networks"]] == [True] * 4 + [False] * 3
    assert "[contract.json, case 5]" in content["problems"][0]["message"]
    assert "got NameError" in content["problems"][1]["message"]


def test_the_result_of_check_is_true_only_for_a_pass(spec):
    assert convcalc.check(ROOT / "specs/tcn.yaml")
    assert not convcalc.check(ROOT / "specs/missing.yaml")
    result = convcalc.check(spec(OWN_INPUT + WRONG))
    assert not result
    assert "expected rf = 4, got 3" in repr(result)


def redirected(line):
    line = f"'{sys.executable}' -m convcalc {line}"
    return subprocess.run(line, shell=True, capture_output=True, text=True, cwd=ROOT)


@pytest.mark.parametrize("target", [">&-", *[">/dev/full"] * os.path.exists("/dev/full")])
@pytest.mark.parametrize(
    "command",
    [
        "specs/tcn.yaml",
        "specs/tcn.yaml --get rf",
        "check specs/tcn.yaml --expect rf=1",
        "convert specs/tcn.yaml",
        "schema",
        "--help",
    ],
)
def test_output_that_cannot_be_written_is_one_line_and_exit_2(command, target):
    result = redirected(f"{command} {target}")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert result.stderr.startswith("error: cannot write the output: ")


def test_other_closed_streams(tmp_path):
    assert redirected(f"convert specs/tcn.yaml -o {tmp_path}/a.yaml >&-").returncode == 0
    result = redirected("specs/tcn.yaml --get nope 2>&-")
    assert (result.returncode, result.stdout) == (2, "")
    result = redirected("- <&-")
    assert (result.returncode, "cannot read" in result.stderr) == (2, True)


def test_a_failure_names_its_spec_from_the_workspace(cli, spec, tmp_path):
    path = spec(OWN_INPUT + "layers: [relu]", "nets/net.yaml")
    arguments = ["check", "--expect", "rf=2"]
    assert cli(*arguments, path).stdout.startswith(f"{path}: failed: expected rf = 2")
    arguments += ["--format", "github"]
    for given in (path, "net.yaml"):
        result = cli(*arguments, given, cwd=path.parent, env={"GITHUB_WORKSPACE": str(tmp_path)})
        assert result.stdout.startswith("::error file=nets/net.yaml,title=")
    assert cli(*arguments, "--size", "8", "-l", "relu").stdout.startswith("::error title=")


def test_junit_gives_each_network_its_own_name(cli, spec):
    cases = [{"name": name, "size": 8} for name in ("a", "a", "a (2)", "a")]
    text = json.dumps({"layers": ["relu"], "cases": cases})
    junit = cli("check", spec(text), spec(text, "other.yaml"), "--format", "junit").stdout
    assert len({case.get("name") for case in ElementTree.fromstring(junit).iter("testcase")}) == 8


def test_a_contract_without_its_model_names_the_option(cli, spec):
    path = spec(OWN_INPUT + "cases: [{size: 8}, {size: 9}]")
    result = cli("check", path.parent)
    assert (result.returncode, result.stdout.count("--model")) == (2, 1)


def test_a_case_that_changes_one_input_keeps_the_others_from_the_command_line(cli):
    spec = "inputs: {a: , b: [1, 1, 8]}\nlayers: [cat:from=b]\n"
    spec += "cases: [{inputs: {b: [1, 3, 8]}, expect: {output: [1, 5, 8]}}]"
    result = cli("check", "-", "-i", "a=1,2,8", stdin=spec)
    assert result.returncode == 0, result.stdout + result.stderr


def test_another_wrt_says_that_causal_is_still_checked(cli):
    result = cli("specs/vocoder.yaml", "--wrt", "mel")
    assert "1 of 1 met" in result.stdout
    assert "except causal, because of --wrt" in result.stderr


def test_a_check_of_the_command_line_alone_counts_no_file(cli):
    result = cli("check", "-l", "conv:k3", "--size", "9", "--expect", "rf=3")
    assert result.stdout == "ok: 1 expectation checked on 1 network\n"
