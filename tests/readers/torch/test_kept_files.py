"""The user's code changes no file that was there before it ran."""

import os

import pytest
import torch

from convcalc import analyze
from tests.readers.torch.test_scripts import NET, OUTPUT, X, script  # noqa: F401

OLD = ("best.pt", "log.csv", "a.npy", "a.h5", "a.keras", "runs/one/log.txt", "runs/notes.txt")
START = "import csv, io, logging, os, pickle, shutil, tempfile\nfrom pathlib import Path\nm = Net()"


@pytest.fixture
def old_files(tmp_path):
    """Fails the test if one of them changes."""
    (tmp_path / "runs/one").mkdir(parents=True)
    for name in OLD:
        (tmp_path / name).write_text("old")
    (tmp_path / "latest").symlink_to("best.pt")

    def state():
        paths = [tmp_path / name for name in (*OLD, "latest")]
        return [(one.read_bytes(), one.stat().st_mtime_ns, one.is_symlink()) for one in paths]

    before = state()
    yield
    assert state() == before


@pytest.mark.parametrize(
    "change",
    [
        "with open('best.pt', 'wb') as f: torch.save(m, f)",
        "with open('best.pt', 'wb') as f: pickle.dump(m.state_dict(), f)",
        "torch.save(m.state_dict(), 'latest')\nm.load_state_dict(torch.load('best.pt'))",
        "torch.save(m.state_dict(), 'part')\nos.replace('part', 'best.pt')\ntorch.load('best.pt')",
        "torch.jit.script(nn.Linear(2, 2)).save('best.pt')\ntorch.jit.load(open('best.pt', 'rb'))",
        "torch.jit.save(torch.jit.script(nn.Linear(2, 2)), Path('best.pt'))",
        "np.save('a', np.ones(3))\nassert np.load('a.npy').sum() == 3",
        "np.ones(3).tofile('a.npy')",
        "log = open('log.csv', 'w')\ncsv.writer(log).writerow(['loss'])",
        "print('er', file=open('log.csv', 'a'))\nassert open('log.csv').read() == 'older\\n'",
        "logging.FileHandler('log.csv', 'w').close()",
        "Path('log.csv').write_text('new')\nassert Path('log.csv').read_text() == 'new'",
        "os.truncate('log.csv', 1)\nassert os.path.getsize('log.csv') == 1",
        "os.write(os.open('log.csv', os.O_WRONLY), b'new')",
        "Path('log.csv').unlink()\nassert not os.path.exists('log.csv')\nopen('log.csv', 'x')",
        "os.remove('latest')\nos.symlink('log.csv', 'latest')",
        "shutil.copy2('log.csv', 'best.pt')",
        "os.rename('log.csv', 'log.bak')\nassert open('log.bak').read() == 'old'",
        "shutil.move('runs', 'before')\nos.mkdir('runs')\nshutil.rmtree('before')",
        "shutil.rmtree('runs')\nos.makedirs('runs/one')\nassert os.listdir('runs') == ['one']",
        "shutil.rmtree('runs', True)\nos.mkdir('runs')\ntorch.save(1, 'runs/notes.txt')",
        "os.remove('runs/one/log.txt')\nos.removedirs('runs/one')\nopen('runs/notes.txt')",
        "os.chdir('runs')\nopen('../log.csv', 'w')",
        "try:\n    io.FileIO('log.csv', 'w')\nexcept PermissionError:\n    pass",
    ],
)
@pytest.mark.parametrize("name", ["script.py", "script.py:m"])
def test_the_script_goes_on_and_the_file_is_kept(script, old_files, change, name):  # noqa: F811
    assert analyze(script(NET, START, change, f"m({X})", name=name)).output == OUTPUT


@pytest.mark.parametrize(
    ("package", "change"),
    [
        ("onnx", f"torch.onnx.export(m, ({X},), 'best.pt', dynamo=False)"),
        ("h5py", "import h5py\nh5py.File('a.h5', 'w').close()\nh5py.File('a.h5').close()"),
        ("safetensors", "from safetensors.torch import *\nsave_file(m.state_dict(), 'best.pt')"),
    ],
)
def test_other_packages_writers(script, old_files, package, change):  # noqa: F811
    pytest.importorskip(package)
    model = script(NET, START, change, f"m({X})", name="script.py:m")
    assert analyze(model).output == OUTPUT and not model.notes


def test_new_and_temporary_files_and_caches_work(script, tmp_path):  # noqa: F811
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/index").write_text("old")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    rest = """
        with tempfile.TemporaryDirectory(dir=".") as folder:
            torch.save(1, folder + "/part")
            shutil.move(folder + "/part", "data.pt")
        Path("cache/index").write_text("new")
        """
    assert analyze(script(NET, START, rest, f"m({X})")).output == OUTPUT
    assert sorted(os.listdir(tmp_path)) == ["cache", "data.pt", "script.py"]
    assert torch.load("data.pt") == 1 and (tmp_path / "cache/index").read_text() == "new"


def test_a_first_load_of_a_checkpoint_does_not_stop_the_script(cli, tmp_path):
    torch.save(torch.nn.Conv1d(2, 4, 3).state_dict(), tmp_path / "best.pt")
    rest = f"m = Net()\nm.conv.load_state_dict(torch.load('best.pt'))\nm({X})"
    (tmp_path / "test.py").write_text(NET + rest)
    assert cli("--model", "test.py", "--get", "rf", cwd=tmp_path).stdout == "3\n"


@pytest.mark.parametrize("first", ["", "open('data.csv')"])
def test_an_imported_module_neither_trains_nor_saves(script, old_files, tmp_path, first):  # noqa: F811
    name = f"trainer{len(first)}"
    (tmp_path / f"{name}.py").write_text(
        "import torch\ntorch.save(1, 'best.pt')\n"
        "torch.ones(1, requires_grad=True).backward()\nopen('later', 'w')"
    )
    model = script(NET, first, f"import {name}\nimport {name}")
    assert analyze(model, (5, 2, 9)).output == OUTPUT and not (tmp_path / "later").exists()


def test_forward_and_a_handler_at_exit_change_no_file(cli, old_files, tmp_path):
    (tmp_path / "logs.py").write_text("import atexit\natexit.register(lambda: open('a.h5', 'w'))")
    net = NET.replace("return", "open('log.csv', 'w').close()\n        return")
    (tmp_path / "train.py").write_text(f"import logs\n{net}Net()({X})")
    assert cli("--model", "train.py", "--verify", cwd=tmp_path).returncode == 0
