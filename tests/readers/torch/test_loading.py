"""`--model` and `--arg`."""

import sys

import pytest
from torch import nn

from convcalc import ShapeError, SpecError, analyze
from convcalc.readers.torch import load_model

NETS = """\
import argparse
from torch import nn
from .sizes import KERNEL

print("importing", argparse.ArgumentParser().parse_args())


class Net(nn.Module):
    def __init__(self, width, kernel=KERNEL, mode="zeros", bias=True):
        super().__init__()
        self.conv = nn.Conv2d(3, width, kernel, padding_mode=mode, bias=bias)

    def forward(self, x):
        print("running", x)
        return self.conv(x)


def broken():
    return 1 / 0


def number():
    return 1


built = Net(5)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    package = tmp_path / "zoo_of_one"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "sizes.py").write_text("KERNEL = 3\n")
    (package / "nets.py").write_text(NETS)
    (tmp_path / "unfinished.py").write_text("x = 1\ndef (\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith(("zoo_of_one", "unfinished"))]:
        del sys.modules[name]


@pytest.mark.parametrize("where", ["zoo_of_one.nets", "zoo_of_one/nets.py"])
def test_classes_and_instances_load_quietly(project, capsys, where):
    args = {"width": "7", "kernel": "(3, 5)", "mode": "reflect", "bias": "false"}
    report = analyze(load_model(f"{where}:Net", args), (1, 3, 9, 9))
    assert (report.name, report.output, report.params) == ("Net", (1, 7, 7, 5), 7 * 3 * 3 * 5)
    assert analyze(load_model(f"{where}:built.conv"), (1, 3, 9, 9)).output == (1, 5, 7, 7)
    printed = capsys.readouterr()
    assert printed.out == "" and "running" in printed.err


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("zoo_of_one.nets", {}, "takes FILE, FILE:NAME or MODULE:NAME"),
        ("zoo_of_one.nest:Net", {}, "no module 'zoo_of_one.nest'"),
        ("missing.py:Net", {}, "no such Python file"),
        ("unfinished.py:Net", {}, "unfinished.py:2: .*SyntaxError"),
        ("zoo_of_one.nets:Nett", {}, "did you mean Net"),
        ("zoo_of_one.nets:Net", {}, "'width'\nfix: it takes width, kernel"),
        ("zoo_of_one.nets:Net", {"width": "__import__('os')"}, "nets.py:11: .*TypeError"),
        ("zoo_of_one.nets:built", {"width": "1"}, "takes no --arg"),
        ("zoo_of_one.nets:broken", {}, "nets.py:19: .*ZeroDivisionError"),
        ("zoo_of_one.nets:number", {}, "not a torch.nn.Module"),
        ("zoo_of_one.nets:KERNEL", {}, "not a module, class or function"),
    ],
)
def test_what_cannot_be_loaded_is_a_clear_error(project, name, args, message):
    with pytest.raises(SpecError, match=message):
        load_model(name, args)


def test_the_command_line(project, cli):
    model = ("--model", "zoo_of_one.nets:Net", "--arg", "width=4")
    result = cli(*model, "--size", "9", "--layer", "conv", "--get", "output", cwd=project)
    assert (result.returncode, result.stdout) == (0, "1,4,7,7\n")
    result = cli(*model, "-i", "1,2,9,9", cwd=project)
    assert result.returncode == 1 and "nets.py:15" in result.stderr
    assert "in_channels=2" in result.stderr and "Traceback" not in result.stderr


def test_size_finds_the_channels_before_a_pixel_unshuffle():
    model = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 4, 3))
    assert analyze(model, size=16).input == (1, 3, 16, 16)
    with pytest.raises(ShapeError, match="multiple of downscale_factor") as raised:
        analyze(model, size=15)
    assert raised.value.report.input == (1, 3, 15, 15)


def test_size_cannot_stand_for_two_inputs():
    with pytest.raises(SpecError, match=r"also takes input2\nfix: .* each with -i"):
        analyze(nn.Bilinear(2, 2, 2), size=16)
