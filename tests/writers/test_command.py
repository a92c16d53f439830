import resource
import subprocess
import sys

import pytest

from tests.conftest import ROOT

NETWORK = ("-i", "1,3,8,8", "-l", "conv:4,k3")
SPEC = "input: [1, 3, 8, 8]\nlayers:\n  - Conv2d(out_channels=4, kernel_size=3)\n"


def test_a_spec_goes_to_standard_output(cli):
    result = cli("convert", *NETWORK)
    assert (result.returncode, result.stdout, result.stderr) == (0, SPEC, "")
    assert "  output: [1, 4, 6, 6]\n" in cli("convert", *NETWORK, "--with-expect").stdout


def test_a_python_file_gets_torch_code(cli, tmp_path):
    assert cli("convert", *NETWORK, "-o", tmp_path / "net.py").stdout == ""
    assert (tmp_path / "net.py").read_text() == cli("convert", *NETWORK, "--to", "torch").stdout
    model = f"{tmp_path / 'net.py'}:Network"
    assert cli("--model", model, "-i", "1,3,8,8", "--get", "params").stdout == "112\n"


def test_a_file_is_replaced_only_when_forced(cli, tmp_path):
    path = tmp_path / "net.yaml"
    path.write_text("mine")
    result = cli("convert", *NETWORK, "-o", path)
    assert (result.returncode, path.read_text()) == (2, "mine")
    assert "--force" in result.stderr
    assert cli("convert", *NETWORK, "-o", path, "--force").returncode == 0
    assert path.read_text() == SPEC


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (("-i", "1,3,8,8", "-l", "conv:4,k9"), 1),
        ((*NETWORK, "--to", "onnx"), 2),
        ((*NETWORK, "--to", "torch", "--with-expect"), 2),
        (("-l", "conv:4,k3", "--to", "torch"), 2),
    ],
)
def test_a_failure_leaves_the_file_alone(cli, tmp_path, arguments, status):
    path = tmp_path / "net.yaml"
    path.write_text("mine")
    result = cli("convert", *arguments, "-o", path, "--force")
    assert (result.returncode, result.stdout) == (status, "")
    assert "error" in result.stderr and "Traceback" not in result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_write_that_stops_halfway_leaves_the_old_file(tmp_path):
    path = tmp_path / "net.yaml"
    path.write_text("mine")
    command = [sys.executable, "-B", "-m", "convcalc", "convert", "specs/resnet50.yaml"]
    result = subprocess.run(
        [*command, "-o", path, "--force"],
        cwd=ROOT,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
    )
    assert result.returncode == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_spec_is_utf8_on_any_terminal(cli):
    arguments = ("convert", "-i", "1,2", "-l", "relu:name=é")
    assert '{name: "é", ' in cli(*arguments, env={"PYTHONIOENCODING": "ascii"}).stdout
