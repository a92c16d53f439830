"""The command line in pipes, Makefiles and odd terminals."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import yaml

from convcalc.cli import COMMANDS
from tests.conftest import ROOT
from tests.terminal import in_terminal

STEM = ["-i", "1x3x224x224", "-l", "conv:64,k7,s2,p3 relu maxpool:3,s2,p1"]
IRREGULAR = ["-i", "2,12,4", "--layout", "NLC", "-l", "reshape:2,4,12"]


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ([*STEM, "--get", "output"], "1,64,56,56\n"),
        ([*STEM, "--get", "output.1", "--get", "output.-1", "--get", "exact"], "64\n56\ntrue\n"),
        ([*STEM, "--layer", "conv1", "--get", "weights.weight"], "64,3,7,7\n"),
        (["--size", "47", "-l", "conv:k3,d1/2/4,causal", "--get", "rf"], "15\n"),
        (["specs/resnet50.yaml", "--get", "rf", "--get", "output"], "global,global\nN,1000\n"),
        (["specs/resnet50.yaml", "--layer", "layer4", "--get", "rf.0"], "427\n"),
        (["specs/conv_rnn.yaml", "--get", "state.h", "--get", "causal"], "4,8,128\nfalse\n"),
        (["specs/wav2vec2.yaml", "--get", "jump_ms"], "20\n"),
        (["--size", "8", "-l", "upsample:2", "--get", "jump"], "0.5\n"),
    ],
)
def test_get_prints_the_bare_value_and_nothing_else(cli, arguments, printed):
    result = cli(*arguments)
    assert (result.returncode, result.stdout, result.stderr) == (0, printed, "")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--size", "8", "-l", "conv:k9", "--get", "output"], 1, "kernel 9"),
        ([*STEM, "--get", "output", "--expect", "rf>=96"], 1, "expected rf >=96, got 11,11"),
        ([*STEM, "--get", "output", "--get", "ouput"], 2, "did you mean output?"),
        ([*STEM, "--get", "output.4"], 2, "index from 0 to 3"),
        ([*STEM, "--get", "rf", "--layer", "conv2"], 2, "did you mean conv1?"),
        ([*IRREGULAR, "--get", "rf"], 2, "not known exactly"),
        (["-i", "4,8", "-l", "linear:2", "--get", "rf"], 2, "no position axis"),
        ([*STEM, "--get", "rf", "--format", "json"], 2, "no --format"),
        (["missing.yaml", "--get", "rf"], 2, "missing.yaml"),
    ],
)
def test_get_prints_nothing_on_failure(cli, arguments, status, cause):
    result = cli(*arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr


def test_json_has_the_documented_keys_and_figures(cli, tmp_path):
    spec = tmp_path / "tcn.yaml"
    spec.write_text(
        """
name: tcn
input: [N, 8, 128]
vars: {width: 64}
layers:
  - Conv1d(8, width, 1)
  - {type: Conv1d, name: wide, out_channels: width, kernel_size: 5, padding: causal}
  - conv1d: {out_channels: width, kernel_size: 3, padding: causal}
  - {type: add, from: [wide, -1]}
"""
    )
    content = json.loads(cli(spec, "--format", "json").stdout)
    whole = {"version": 1, "name": "tcn", "input": ["N", 8, 128], "layout": "NCL"}
    whole |= {"output": ["N", 64, 128], "rf": [7], "rf_min": [7], "local_rf": [7], "jump": [1]}
    whole |= {"global_from": None, "start": [-6], "lookahead": [0], "causal": True, "exact": True}
    whole |= {"params": 33472, "macs": 4259840, "activations": 32768, "warnings": []}
    assert whole.items() <= content.items()
    wide = {"name": "wide", "type": "Conv1d", "from": ["conv1"], "rf": [5], "params": 20544}
    assert wide.items() <= content["layers"][1].items()
    assert content["layers"][1]["weights"] == {"weight": [64, 64, 5], "bias": [64]}
    assert len(content["layers"]) == 4


def test_json_of_a_misfit_has_the_error_and_no_figure_of_the_whole(cli):
    result = cli("--size", "8", "-l", "conv:k3 conv:k9", "--format", "json")
    content = json.loads(result.stdout)
    assert result.returncode == 1
    assert (content["error"]["layer"], content["error"]["index"]) == ("conv2", 1)
    assert [layer["output"] for layer in content["layers"]] == [[1, 1, 6]]
    assert "output" not in content


def test_csv_and_markdown_have_a_row_for_each_layer(cli):
    rows = list(csv.DictReader(io.StringIO(cli(*STEM, "--format", "csv").stdout)))
    assert [row["output"] for row in rows] == ["1,64,112,112", "1,64,112,112", "1,64,56,56"]
    assert [row["rf"] for row in rows] == ["7,7", "7,7", "11,11"]
    lines = cli(*STEM, "--format", "markdown").stdout.splitlines()
    assert len(lines) == 5
    assert "| 1,64,56,56 | 11,11 | 4,4 |" in lines[-1]


def test_a_spec_comes_from_standard_input(cli):
    spec = (ROOT / "specs/patchgan.yaml").read_text(encoding="utf-8")
    assert cli("-", "--get", "rf", stdin=spec).stdout == "70,70\n"
    assert cli("check", "-", stdin=spec.replace("rf: 70", "rf: 71")).stdout.startswith("<stdin>:")


def test_a_pipe_gets_no_colour_and_no_wrapping(cli):
    narrow = cli("specs/resnet50.yaml", env={"COLUMNS": "30"}).stdout
    assert narrow == cli("specs/resnet50.yaml", env={"COLUMNS": "300"}).stdout
    assert "\x1b" not in narrow


def test_a_terminal_gets_colour_unless_told_not_to():
    assert "\x1b[" in in_terminal(STEM, 80)
    assert "\x1b" not in in_terminal(STEM, 80, NO_COLOR="1")


@pytest.mark.parametrize("form", ["table", "json", "csv"])
def test_a_closed_pipe_is_quiet(form):
    line = f"'{sys.executable}' -m convcalc - --size 9 --format {form} --depth 0 | head -n 1"
    spec = b"[{type: relu, repeat: 5000}]"
    result = subprocess.run(line, shell=True, input=spec, capture_output=True, cwd=ROOT)
    assert (len(result.stdout.splitlines()), result.stderr) == (1, b"")


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp1252", "cp437"])
def test_a_terminal_without_utf8_works(encoding):
    result = subprocess.run(
        [sys.executable, "-m", "convcalc", *STEM, "-l", "relu:name=层", "--explain"],
        env={**os.environ, "PYTHONIOENCODING": encoding},
        capture_output=True,
        cwd=ROOT,
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"1x64x56x56" in result.stdout
    assert b"floor((224 + 3 + 3 - 1*(7 - 1) - 1) / 2) + 1 = 112" in result.stdout


def test_help_fits_80_columns_and_cuts_no_summary_short(cli):
    def help_of(*command):
        result = cli(*command, "--help", env={"COLUMNS": "80"})
        assert result.returncode == 0
        assert max(map(len, result.stdout.splitlines())) <= 80
        assert re.search(r"^ +convcalc \S", result.stdout, re.MULTILINE)  # an example
        return result.stdout

    listed = help_of().partition("Commands:\n")[2]
    summaries = dict(line.split(maxsplit=1) for line in listed.splitlines())
    assert tuple(summaries) == COMMANDS
    for command, summary in summaries.items():
        assert help_of(command).split("\n\n")[1].strip() == summary


def test_version_and_completion(cli):
    assert re.fullmatch(r"convcalc \d+\.\d+\.\d+\n", cli("--version").stdout)

    def completed(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return cli(env={"_CONVCALC_COMPLETE": "complete_bash", **words}).stdout.split()

    assert completed("convcalc ch") == ["check"]
    assert completed("convcalc check --format ju") == ["junit"]
    assert completed("convcalc specs/tcn.yaml --expl") == ["--explain"]


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (STEM, {"torch", "numpy", "matplotlib", "yaml", "pydantic", "rich.console", "csv"}),
        ([*STEM, "--get", "rf"], {"rich", "convcalc.analysis.memory", "convcalc.analysis.lint"}),
        (["specs/resnet50.yaml", "--get", "output"], {"torch", "rich"}),
        (["check", "specs"], {"torch", "rich"}),
        (["trace", "specs/tcn.yaml", "--at", "40"], {"torch"}),
        (["solve", "specs/unet.yaml"], {"torch"}),
        (["convert", "specs/unet.yaml", "--to", "torch"], {"torch"}),
        (["--help"], {"torch"}),
    ],
)
def test_heavy_packages_are_not_imported(cli, arguments, absent):
    result = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not imported & absent


def test_the_pre_commit_hook_runs_check_on_specs_alone(cli):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    names = ["specs/tcn.convcalc.yaml", "a/net.convcalc.yml", "specs/openapi.yaml"]
    names += ["specs/contract.yaml", ".github/workflows/ci.yml", "convcalc.schema.json"]
    assert [name for name in names if re.search(hook["files"], name)] == names[:2]
    program, *arguments = hook["entry"].split()
    assert (program, cli(*arguments, "specs/tcn.yaml").returncode) == ("convcalc", 0)


HOSTILE = ["[bold red]x[/]", "a\x1b[2Jb", "a\n::error::b", "<a b='&'>", "a|b", "=1+1", "%0A"]


@pytest.fixture
def hostile(tmp_path):
    path = tmp_path / "a,b::c.json"
    layers = [{"type": "relu", "name": name, "expect": {"rf": 2}} for name in HOSTILE]
    path.write_text(json.dumps({"input": [1, 1, 8], "layers": layers}))
    return path


def test_names_stay_text_in_the_formats_of_show(cli, hostile):
    table = cli(hostile)
    assert "[bold red]x[/]" in table.stdout
    assert r"a\x1b[2Jb" in table.stdout
    assert "\x1b" not in table.stdout + table.stderr
    assert not re.search("^::", table.stdout + table.stderr, re.MULTILINE)
    layers = json.loads(cli(hostile, "--format", "json").stdout)["layers"]
    assert [layer["name"] for layer in layers] == HOSTILE
    rows = list(csv.DictReader(io.StringIO(cli(hostile, "--format", "csv").stdout)))
    assert [rows[4]["name"], rows[5]["name"], rows[6]["from"]] == ["a|b", "'=1+1", "'=1+1"]
    lines = cli(hostile, "--format", "markdown").stdout.splitlines()
    assert len(lines) == 2 + len(HOSTILE)
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1
    assert r"\<a b='\&'\>" in lines[5]


def test_names_stay_text_in_the_formats_of_check(cli, hostile):
    *annotations, _ = cli("check", hostile, "--format", "github").stdout.splitlines()
    assert len(annotations) == len(HOSTILE)
    assert all(re.match(r"::error file=[^,:]*a%2Cb%3A%3Ac\.json,line=1,", a) for a in annotations)
    assert "::%250A: expected" in annotations[-1]
    junit = ElementTree.fromstring(cli("check", hostile, "--format", "junit").stdout)
    assert "<a b='&'>: expected" in junit.find(".//failure").text
    assert "\x1b" not in cli("check", hostile).stdout
