"""`--model FILE`: a script runs up to its first call of a model, and no further."""

import json
import os
import shlex
import sys
from textwrap import dedent

import pytest
import torch
from torch import nn

from convcalc import ShapeError, SpecError, analyze
from convcalc.readers.torch import load_model

NET = """\
class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv1d(2, width, 3)

    def forward(self, x):
        return self.conv(x)
"""
X = "torch.zeros(5, 2, 9)"
OUTPUT = tuple(nn.Conv1d(2, 4, 3)(torch.zeros(5, 2, 9)).shape)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes the parts to script.py, and loads its model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def load(*parts, name="script.py", args=None, words=()):
        (tmp_path / "script.py").write_text("".join(dedent(part) + "\n" for part in parts))
        return load_model(name, args, words)

    yield load
    sys.modules.pop("script", None)


def notes(report):
    return "\n".join(report.network.graph.assumptions)


@pytest.mark.parametrize(
    "rest",
    [
        f"Net()({X})",
        f"Net().forward({X})",
        f"Net()(x={X})",
        f"def main():\n    Net()({X})\nif __name__ == '__main__':\n    raise SystemExit(main())",
        f"nn.DataParallel(Net())({X})",
        f"Net().cuda()({X}.cuda())",
        "Net().to('cuda:0')(torch.zeros(5, 2, 9, device=torch.device('cuda')).to(0))",
        f"nn.MSELoss()({X}, {X})\nNet()({X})",
        "Net()(nn.AvgPool1d(2)(torch.zeros(5, 2, 18)))",
        f"torch.jit.trace(Net(), {X})",
        f"torch.save({X}, 'data.pt')\nNet()(torch.load('data.pt'))",
        f"m = Net()\nm.load_state_dict(torch.load('gone.pt')['weights'])\nm({X})",
        f"try:\n    m = torch.load('gone.pt')\nexcept OSError:\n    m = Net()\nm({X})",
        f"try:\n    from absent import Net\nexcept ImportError:\n    pass\nNet()({X})",
        f"import absent\nabsent.init(a=1).log(2)\nm = Net()\nabsent.watch(m)\nm({X})",
        f"from absent.sub import *\nfrom absent import count\ncount(Net(), inputs=({X},))",
        f"import absent\nclass Data(absent.Set): pass\nabsent.register()(Net)()({X})",
        f"import signal\nsignal.signal(signal.SIGTERM, print)\nNet()({X})",
        f"%matplotlib inline\n!pip install absent\nNet()({X})",
        f"import threading\nt = threading.Thread(target=Net(), args=[{X}])\nt.start()\nt.join()",
        """
        class Data(torch.utils.data.Dataset):
            shrink = nn.Conv1d(2, 2, 2)
            def __len__(self): return 20
            def __getitem__(self, index): return self.shrink(torch.zeros(2, 10)).detach()
        model = Net()
        for batch in torch.utils.data.DataLoader(Data(), 5, num_workers=2):
            model(batch)
        """,
        f"""
        class Probing(Net):
            def __init__(self):
                super().__init__()
                self.length = self.conv(torch.zeros(1, 2, 30)).size(-1)
        Probing()({X})
        """,
    ],
)
def test_the_report_is_of_the_first_call_of_the_model(script, tmp_path, rest):
    report = analyze(script(NET, rest, "open('later', 'w')"))
    assert (report.input, report.output) == ((5, 2, 9), OUTPUT)
    assert not (tmp_path / "later").exists()


def test_nothing_of_the_script_runs_after_the_call_or_reaches_standard_output(cli, tmp_path):
    rest = f"""
        import atexit, io, os, sys
        def save(): open("saved", "w")
        atexit.register(save)
        print("one"); os.system("echo two"); print("three", file=sys.__stdout__)
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, line_buffering=True)
        os.mkdir("runs"); os.chdir("runs")
        try:
            Net()({X})
        except BaseException:
            save()
        finally:
            save()
        """
    (tmp_path / "train.py").write_text(NET + dedent(rest))
    result = cli("--model", "train.py", "--format", "json", cwd=tmp_path)
    assert (result.returncode, json.loads(result.stdout)["output"]) == (0, list(OUTPUT))
    assert {"one", "two", "three"} <= set(result.stderr.split())
    assert "the call of Net at train.py:16" in result.stderr
    assert list(tmp_path.rglob("saved")) == []


def test_standard_input_and_the_scripts_own_options(cli):
    text = f"""\
import argparse
options = argparse.ArgumentParser()
options.add_argument("--width", type=int, required=True)
options.add_argument("data")
{NET}
Net(options.parse_args().width)({X})
"""
    result = cli("--model", "-", "--get", "output", "--", "--width", "6", "a.csv", stdin=text)
    assert (result.returncode, result.stdout) == (0, "5,6,7\n")
    result = cli("--model", "-", stdin=text)
    assert result.returncode == 2 and "options after `--`" in result.stderr


def test_a_script_that_dies_of_a_shape_is_diagnosed_at_the_layers_line(script):
    model = script(
        """\
        net = nn.Sequential(
            nn.Flatten(),
            nn.Linear(10, 3),
        )
        """,
        f"try:\n    net({X})\nexcept RuntimeError:\n    pass",
    )
    with pytest.raises(ShapeError, match=r"(?s)script.py:3: .*in_features=18"):
        analyze(model)


def test_a_script_that_dies_only_in_train_mode(script):
    net = "nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))"
    with pytest.raises(ShapeError) as raised:
        analyze(script(f"{net}(torch.zeros(1, 3))"))
    assert "train mode" in notes(raised.value.report)
    assert analyze(script(f"{net}.eval()(torch.zeros(1, 3))")).output == (1, 4)


def test_inputs_inside_containers_and_plain_arguments(script):
    model = script(
        """
        class Mix(nn.Conv1d):
            def forward(self, times, batch, extra=None):
                return super().forward(batch["wave"] + batch["more"][0]).repeat(1, 1, times)
        """,
        f"Mix(2, 4, 3)(2, dict(wave={X}, more=[torch.zeros(1, 2, 1)], name='a'))",
    )
    report = analyze(model)
    assert [one.name for one in report.inputs] == ["batch_wave", "batch_more_0"]
    assert report.output == (5, 4, 14) and report.verify().agrees
    assert analyze(model, {0: "1,2,20", 1: "1,2,1"}, forward={"times": 3}).output == (1, 4, 54)


@pytest.mark.parametrize(("offset", "causal"), [(1, True), (2, False)])
def test_an_attention_mask_that_the_script_passes_is_followed(script, offset, causal):
    layer = "nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)"
    mask = f"torch.ones(6, 6).triu({offset}).bool()"
    assert analyze(script(f"{layer}(torch.rand(2, 6, 8), {mask})")).causal is causal


def test_given_inputs_replace_the_scripts(script):
    model = script(f"nn.LSTM(9, 3)({X}, (torch.zeros(1, 2, 3), torch.zeros(1, 2, 3)))")
    assert len(analyze(model).inputs) == 3
    assert analyze(model, {0: "7,1,9"}).output == (7, 1, 3)
    model = script(NET, f"Net()({X})")
    assert analyze(model, "N,2,20").output == ("N", 4, 18)
    assert analyze(model, size=20).verify().complete


def test_a_forward_that_asks_for_a_gpu(script):
    model = script(
        """
        class Shift(nn.Conv1d):
            def forward(self, x):
                return super().forward(x.cuda()) + torch.ones(1, device="cuda")
        """,
        f"Shift(2, 4, 3)({X})",
    )
    report = analyze(model)
    assert report.output == OUTPUT and report.verify().complete


@pytest.mark.parametrize(
    "parts",
    [
        [NET],
        [NET, "net = Net()\nloss = nn.L1Loss()\nact = nn.ReLU()\nexit(0)\nnet = Net(9)"],
        [NET, "def main():\n    print(Net())\nmain()"],
        [NET, "class Outer(nn.Sequential):\n    def __init__(self): super().__init__(Net())"],
        ["open('data.csv')\nopen('later', 'w')", NET],
        ["open('data.csv')\nWIDTH = 4\nnet = nn.Sequential(nn.Conv1d(2, WIDTH, 3))"],
        [NET, "net = Net()\ntorch.save(net.state_dict(), 'net.pt')"],
        [NET, "torch.multiprocessing.Process(target=open, args=('later', 'w')).start()"],
    ],
)
def test_with_no_call_the_model_is_what_nothing_else_uses(script, tmp_path, monkeypatch, parts):
    monkeypatch.setattr(sys, "stdin", None)  # `exit` closes it
    model = script(*parts)
    assert analyze(model, (5, 2, 9)).output == OUTPUT
    assert not (tmp_path / "later").exists()
    with pytest.raises(SpecError, match="no input shape"):
        analyze(model)


def test_a_failure_before_the_call_is_told(script):
    report = analyze(script(NET, "net = Net()\nopen('data.csv')"), (5, 2, 9))
    assert "failed at script.py:10 (FileNotFoundError" in notes(report)


def test_a_named_model_is_not_trained_and_keeps_the_inputs_of_its_call(script, tmp_path):
    rest = f"first, net = Net(9), Net()\nfirst({X})\nnet({X}).sum().backward()\nopen('later', 'w')"
    assert analyze(script(NET, rest, name="script.py:net")).output == OUTPUT
    assert not (tmp_path / "later").exists()


def test_a_variable_of_the_main_program_can_be_named(script, tmp_path):
    rest = f"""
        def main():
            first, second = Net(9), Net()
            first({X})
            second({X})
            open("later", "w")
        if __name__ == "__main__":
            main()
        """
    assert "leaves out second: name one, as in script.py:second" in notes(
        analyze(script(NET, rest))
    )
    assert analyze(script(NET, rest, name="script.py:second")).output == OUTPUT
    assert not (tmp_path / "later").exists()


def test_code_pasted_from_a_page(script):
    assert analyze(script("It fails:\n```python", NET, f"Net()({X})\n```")).output == OUTPUT


def test_code_pasted_from_a_session(script):
    session = "".join(f"... {line}\n" for line in NET.splitlines()).replace("...", ">>>", 1)
    assert analyze(script(session, f">>> Net()({X})\ntensor([0.])")).output == OUTPUT


def test_only_model_runs_a_file_and_the_refusal_gives_the_command(cli, tmp_path):
    (tmp_path / "my net.py").write_text(f"open('ran', 'w')\n{NET}")
    result = cli("my net.py", "-i", "5,2,9", "--get", "rf", cwd=tmp_path)
    assert result.returncode == 2 and not (tmp_path / "ran").exists()
    command = shlex.split(result.stderr.rpartition("convcalc ")[2])
    assert cli(*command, cwd=tmp_path).stdout == "3\n"


def test_a_class_takes_arguments(script):
    needy = NET.replace("width=4", "width")
    with pytest.raises(SpecError, match=r"--arg width=VALUE, or .*FILE:small"):
        script(needy, "def small(): return Net(4)")
    assert analyze(script(needy, args={"width": "4"}), (5, 2, 9)).output == OUTPUT


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["x = 1"], "builds no module"),
        ([NET, "a, b = Net(), Net(2)"], "several: a, b\nfix: .* --model script.py:b"),
        (["import absent\nnet = absent.resnet()"], "No module named 'absent'"),
        (["import absent", NET.replace("nn.Conv1d", "absent.Conv")], "py:5: .*named 'absent'"),
        (["import absent", NET.replace("nn.Module", "absent.Module")], "named 'absent'"),
        (["import absent", NET.replace("self.conv(x)", "absent.f(x)")], "py:8: .*named 'absent'"),
        (["import absent", NET.replace(", 3)", ", 3 if absent.on else 5)")], "named 'absent'"),
        (
            ["open('data.csv')\nparts = []\nparts += [nn.ReLU()]\nnet = nn.Sequential(*parts)"],
            "csv",
        ),
        (["1 +"], "script.py:1: .*SyntaxError"),
    ],
)
def test_what_gives_no_model_is_a_clear_error(script, parts, message):
    with pytest.raises(SpecError, match=message):
        analyze(script(*parts), (5, 2, 9))


def test_a_notebook(script, tmp_path):
    cells = [("markdown", "# Net("), ("code", "%%bash\nls -l"), ("code", f"%%time\n{NET}")]
    cells += [("code", "Net()(torch.zeros(5, 3, 9))")]
    cells = [{"cell_type": kind, "source": text.splitlines(True)} for kind, text in cells]
    (tmp_path / "book.ipynb").write_text(json.dumps({"cells": cells}))
    with pytest.raises(ShapeError, match=r"book.ipynb\[2\]:8: "):
        analyze(load_model("book.ipynb"))
    assert analyze(load_model("book.ipynb:Net"), (5, 2, 9)).output == OUTPUT


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("trace --at 0 --get positions", "0"),
        ("solve --get min_size", "3"),
        ("check --expect rf=3", "ok"),
        ("convert", "Conv1d"),
        ("plot -o field.svg", ""),
    ],
)
def test_every_command_takes_a_script(cli, tmp_path, command, printed):
    (tmp_path / "train.py").write_text(f"{NET}Net()({X})")
    result = cli(*command.split(), "--model", "train.py", cwd=tmp_path)
    assert result.returncode == 0 and printed in result.stdout, result.stderr
