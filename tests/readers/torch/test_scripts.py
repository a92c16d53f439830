"""`--model FILE`: a script runs up to its first call of a model, and no further."""

import json
import os
import re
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
LATER = "import os; os.system('touch later')"  # unlike a file that Python makes, this one stays
OUTPUT = tuple(nn.Conv1d(2, 4, 3)(torch.zeros(5, 2, 9)).shape)


def scripting(*case):
    absent = not hasattr(torch.jit, "script")
    return pytest.param(*case, marks=pytest.mark.skipif(absent, reason="torch has no TorchScript"))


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
        scripting(f"torch.jit.trace(Net(), {X})"),
        f"m = Net()\nnn.utils.parametrizations.weight_norm(m.conv).weight.sum()\nm({X})",
        f"torch.save({X}, 'data.pt')\nNet()(torch.load('data.pt'))",
        f"m = Net()\nm.load_state_dict(torch.load('gone.pt')['weights'])\nm({X})",
        f"try:\n    m = torch.load('gone.pt')\nexcept OSError:\n    m = Net()\nm({X})",
        f"try:\n    from absent import Net\nexcept ImportError:\n    pass\nNet()({X})",
        f"import absent\nabsent.init(a=1).log()\nm = Net()\nabsent.Adam(m.parameters())\nm({X})",
        f"from absent.torchinfo import summary\nm = Net()\nsummary(m, (2, 9))\nm({X})",
        f"from absent.sub import *\nfrom absent import count\ncount(Net(), inputs=({X},))",
        f"import absent\nclass Data(absent.Set): pass\n@absent.timed()\ndef f(): Net()({X})\nf()",
        f"from tqdm.absent import tqdm\nfor _ in tqdm(range(2), desc='a'): Net()({X})",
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
    report = analyze(script(NET, rest, LATER))
    assert (report.input, report.output) == ((5, 2, 9), OUTPUT)
    assert not (tmp_path / "later").exists()


def test_nothing_of_the_script_runs_after_the_call_or_reaches_standard_output(cli, tmp_path):
    rest = f"""
        import atexit, io, os, sys
        def save(): os.system("touch saved")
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
        ["open('data.csv')", LATER, NET],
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
    rest = f"first, net = Net(9), Net()\nfirst({X})\nnet({X}).sum().backward()\n{LATER}"
    assert analyze(script(NET, rest, name="script.py:net")).output == OUTPUT
    assert not (tmp_path / "later").exists()


def test_a_variable_of_the_main_program_can_be_named(script, tmp_path):
    rest = f"""
        def main():
            first, second = Net(9), Net()
            first({X})
            second({X})
            {LATER}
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
    (tmp_path / "my net.py").write_text(f"{LATER}\n{NET}")
    result = cli("my net.py", "-i", "5,2,9", "--get", "rf", cwd=tmp_path)
    assert result.returncode == 2 and not (tmp_path / "later").exists()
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
        (
            ["np.load('data.npy')", NET.replace("width=4", "width")],
            "(?s)script.py:1: .*data.npy.*script.py:Net.*--arg width",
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


@pytest.mark.parametrize(
    "rest",
    [
        "m = Net()\nabsent.prune(m)",
        "m = Net()\nabsent.prune(layers=[(m.conv, 'weight')])",
        "m = Net()\nabsent.prune(m.named_modules())",
        "m = Net()\nm = absent.wrap(m)",
        "absent.patch(Net)\nm = Net()",
        "Net.forward = absent.patch(Net.forward)\nm = Net()",
        "@absent.patch\ndef build(): return Net()\nm = build()",
        "settings = {'width': 4}\nabsent.override(settings)\nm = Net(**settings)",
    ],
)
def test_a_missing_package_that_may_change_the_model_is_refused(script, rest):
    with pytest.raises(SpecError, match=r"script.py:\d+: .*'absent'.* may change"):
        script(NET, "import absent", rest, f"m({X})")
    with pytest.raises(SpecError, match="absent"):
        script(NET, "import absent", rest, name="script.py:m")


SET = "import types\nK, cfg, table = 3, types.SimpleNamespace(k=0, lr=1), {'k': 0}\n"
SET += NET.replace("width, 3", "width, K + cfg.k + table['k']")


@pytest.mark.parametrize(
    "later",
    [
        "K = 5",
        "if True:\n    K += 2",
        "cfg.k = 2",
        "table['k'] = 2",
        "table.update(k=2)",
        "setattr(cfg, 'k', 2)",
        "def tune():\n    global K\n    K = 5\ntune()",
        "def tune():\n    cfg.k = 2\ndef main():\n    tune()\nmain()",
        "Net.forward = lambda self, x: x",
        "exec('K = 5')",
    ],
)
@pytest.mark.parametrize("name", ["script.py", "script.py:Net"])
def test_a_setting_that_a_line_left_out_may_change_is_refused(script, later, name):
    with pytest.raises(SpecError, match=r"data.csv.* may change Net"):
        script(SET, "open('data.csv')", later, name=name)


@pytest.mark.parametrize(
    "parts",
    [
        ["open('data.csv')", "def main():\n    Net(width=9)\nmain()"],
        ["net = Net()\nopen('data.csv')", "net.conv = nn.Conv1d(2, 4, 5)"],
        ["open('data.csv')", "net = Net().cuda()\nnet.conv.stride = (2,)"],
        ["net = Net()\nopen('data.csv')", "same = net.eval()\nsame.conv.stride = (2,)"],
        ["net = Net()\nopen('data.csv')", "net.to('cuda', torch.half)"],
        ["net = Net()\nopen('data.csv')", "def cut(a, b): b.conv = a\ncut(None, net)"],
        ["net = Net()\nopen('data.csv')", "def f(a): g(b=a)\ndef g(b): del b.conv\nf(net)"],
        ["net = Net()\nopen('data.csv')", "def f(*a): del a[0].conv\nf(net)"],
    ],
)
def test_a_model_that_a_line_left_out_may_change_needs_its_class_named(script, parts):
    with pytest.raises(SpecError, match=r"(?s)may change .* --model script.py:Net"):
        script(SET, *parts)
    assert analyze(script(SET, *parts, name="script.py:Net"), (5, 2, 9)).output == OUTPUT


@pytest.mark.parametrize("data_first", [True, False])
def test_a_training_script_that_lacks_its_data_needs_no_name(script, data_first):
    build = """
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model = Net(6).to(device)
        """
    train = """
        def train(net, batches):
            net.train()
            for x in batches:
                net(x.to(device)).sum().backward()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, data)
        torch.save(model.eval().state_dict(), "last.pt")
        """
    parts = [build, "data = np.load('data.npy')"][:: -1 if data_first else 1]
    assert analyze(script(NET, *parts, train), (5, 2, 9)).output == (5, 6, 7)


def test_lines_left_out_may_read_the_settings(script):
    rest = "for x in open('data.csv'):\n    print(cfg, range(K), max(cfg.lr, table['k']), Net()(x))"
    assert analyze(script(SET, rest, name="script.py:Net"), (5, 2, 9)).output == OUTPUT


@pytest.mark.parametrize(
    ("mask", "causal"),
    [
        ("torch.ones(6, 6).tril().bool()", True),
        ("torch.ones(2, 1, 6, 6).tril().bool()", True),
        ("torch.full((6, 6), -torch.inf).triu(1)", True),
        ("torch.ones(6, 6).tril(1).bool()", False),
        ("torch.ones(6, 6).triu().bool()", False),
        ("(torch.arange(6) < 4).expand(6, 6)", False),
    ],
)
@pytest.mark.parametrize("call", ["Attend(4, 4)(x, {})", "Attend(4, 4)(x, more=dict(see={}))"])
def test_a_mask_is_known_by_its_values(script, mask, causal, call):
    attend = """
        class Attend(nn.Linear):
            def forward(self, x, allowed=None, more=None):
                x = super().forward(x)[:, None]
                mask = more["see"] if more else allowed
                return F.scaled_dot_product_attention(x, x, x, mask)[:, 0]
        x = torch.rand(2, 6, 4)
        """
    assert analyze(script(attend, call.format(mask))).causal is causal


PAIR = """
class Pair(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv1d(4, 1, 5)

    def predict(self, x, pad=0):
        x = F.pad(x, (pad, 0))
        return self.head(self.body(x))

    def body(self, x):
        return self.conv(x) + self(x)

    def fit(self, batches):
        for x in batches:
            self.predict(x) if x.dim() == 3 else self.conv(x)
net = Pair()
"""


@pytest.mark.parametrize(("call", "pad"), [(f"net.predict({X}, 6)", 6), (f"net.fit([{X}])", 0)])
def test_a_method_that_calls_the_layers_is_the_call(script, call, pad):
    report = analyze(script(NET, PAIR, call))
    real = nn.Sequential(nn.ZeroPad1d((pad, 0)), nn.Conv1d(2, 4, 3), nn.Conv1d(4, 1, 5))
    assert (report.input, report.output) == ((5, 2, 9), real(torch.zeros(5, 2, 9)).shape)
    assert "call of net.predict" in notes(report) and report.verify().agrees


def test_a_training_method_that_calls_parts_is_refused(script):
    rest = "net.fit([torch.zeros(2, 9)])\nnet.head.bias.sum().backward()\nnet.eval()"
    with pytest.raises(SpecError, match=r"(?s)net.fit calls parts.*script.py:net.conv"):
        script(NET, PAIR, rest)
    assert analyze(script(NET, PAIR, rest, name="script.py:net"), (5, 2, 9)).output == OUTPUT


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(5, 2, 3),
        nn.Conv2d(1, 2, 3),
        nn.Conv3d(2, 1, 1),
        nn.Embedding(9, 4),
        nn.Linear(7, 2),
    ],
)
def test_the_input_that_is_advised_fits_the_first_layer(layer):
    with pytest.raises(SpecError) as raised:
        analyze(layer)
    shape = tuple(map(int, re.search(r"-i ([\d,]+\d)", str(raised.value))[1].split(",")))
    x = torch.zeros(shape, dtype=torch.long if isinstance(layer, nn.Embedding) else None)
    assert analyze(layer, shape).output == layer(x).shape and shape[0] == 1


def test_the_module_beside_the_file_comes_first(script, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "kernel_of_net.py").write_text("K = 5")
    (tmp_path / "other/kernel_of_net.py").write_text("K = 3")
    text = "from kernel_of_net import K\n" + NET.replace(", 3)", ", K)")
    (tmp_path / "other/nets_beside.py").write_text(text)
    assert analyze(load_model("other/nets_beside.py:Net"), (5, 2, 9)).output == OUTPUT
