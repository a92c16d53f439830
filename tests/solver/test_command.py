"""`convcalc solve` as a user runs it."""

import json
import subprocess
import sys

import pytest

import convcalc

UNET, PADDED = "specs/unet.yaml", "specs/unet_padded.yaml"


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ([UNET, "--get", "min_size", "--get", "max_size.0"], ["188,188", "none"]),
        ([UNET, "--output", "388x388", "--get", "max_size"], ["587,587"]),
        ([PADDED, "--get", "halo", "--get", "align"], ["96,96", "16,16"]),
        (["specs/wav2vec2.yaml", "--get", "formula"], ["(L - 400) // 320 + 1"]),
        (["specs/wav2vec2.yaml", "--get", "halo"], ["global"]),
        (["specs/tcn.yaml", "--for", "depth", "--expect", "rf>=1000", "--get", "value"], ["8"]),
        (["--model", "tests.solver.models:Skips", "--size", 35, "--get", "above"], ["40,40"]),
    ],
)
def test_get(cli, arguments, lines):
    result = cli("solve", *arguments)
    assert (result.returncode, result.stdout.splitlines(), result.stderr) == (0, lines, "")


def test_an_input_that_does_not_fit_is_answered_in_words(cli):
    result = cli("solve", PADDED, "--size", "350x525")
    assert result.returncode == 0
    for words in ("multiples of 16, from 16", "336×512 below", "352×528 above", "halo of 96"):
        assert words in result.stdout


def test_the_ordinary_error_ends_with_the_nearest_sizes(cli):
    result = cli("--size", "10", "-l", "conv:k5 maxpool:2 conv:k5")
    assert result.returncode == 1
    assert result.stderr.rstrip().endswith("the nearest size that works is 14")


def test_a_question_mark_shows_the_network_and_the_range(cli):
    result = cli("solve", "--size", 28, "-l", "conv:k5,p?", "--expect", "output=1,1,28")
    assert result.returncode == 0
    assert "? = 2" in result.stdout and "from 0 to 2" in result.stdout and "k5 p2" in result.stdout


def test_json_is_what_the_library_gives(cli):
    content = json.loads(cli("solve", PADDED, "--format", "json").stdout)
    assert content == convcalc.solve(PADDED).to_dict()
    assert (content["min_size"], content["max_size"]) == ([16, 16], [None, None])


def test_json_says_why_there_is_no_answer(cli):
    result = cli("solve", "-i", "1,1,9", "-l", "conv:4,k3 Conv1d(5,4,3)", "--format", "json")
    content = json.loads(result.stdout)
    assert (result.returncode, content["solved"], content["conflict"]) == (1, False, ["conv2"])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([UNET, "--output", "390"], 1, "588×588 gives 404×404"),
        (["-i", "1,1,9", "-l", "upsample:2 flatten Linear(7,2)"], 1, "no input size works"),
        (["--size", 9, "-l", "conv:k3,p?", "--expect", "rf>5", "--range", "1..9"], 1, "1 to 9"),
        ([UNET, "--output", "1x2x3x4x5"], 2, "does not match"),
        ([UNET, "--expect", "rf>=3"], 2, "nothing to search for"),
        ([UNET, "--for", "depth"], 2, "unknown variable"),
        ([UNET, "--layer", "nowhere"], 2, "unknown layer"),
        ([UNET, "--get", "min_sise"], 2, "did you mean min_size"),
        ([UNET, "--get", "min_size.2"], 2, "no entry"),
        (["specs/tcn.yaml", "--for", "depth", "--range", "many"], 2, "cannot read the range"),
        (["specs/tcn.yaml", "--for", "depth", "--range", "0..9999999"], 2, "past the limit"),
        (["-i", "2,3", "-l", "linear:4"], 2, "no position axis"),
        (["--size", 64, "-l", "upsample:size=9", "--get", "halo"], 2, "whole size"),
    ],
)
def test_failures(cli, arguments, status, words):
    result = cli("solve", *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr and "Traceback" not in result.stderr


def test_solving_a_spec_never_imports_torch():
    code = f"import sys, convcalc; convcalc.solve({UNET!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
