"""The user's code changes no file that was there before it ran."""

import os
import sqlite3
from contextlib import closing

import pytest
import torch

from convcalc import analyze
from tests.readers.torch.test_scripts import NET, OUTPUT, X, script, scripting  # noqa: F401

OLD = ("best.pt", "log.csv", "a.npy", "a.h5", "a.keras", "runs/one/log.txt", "runs/notes.txt")
START = "import csv, io, logging, os, pickle, shutil, tempfile\nfrom pathlib import Path\nm = Net()"


@pytest.fixture
def old_files(tmp_path):
    """Fails the test if one of them changes, or if anything but code is added."""
    (tmp_path / "runs/one").mkdir(parents=True)
    for name in OLD:
        (tmp_path / name).write_text("old")
    (tmp_path / "latest").symlink_to("best.pt")

    def state():
        paths = sorted(one for one in tmp_path.rglob("*") if ".py" not in one.suffix)
        paths = [one for one in paths if one.name != "__pycache__"]
        files = filter(os.path.isfile, paths)
        return paths, [(x.read_bytes(), x.stat().st_mtime_ns, x.is_symlink()) for x in files]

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
        scripting(
            "torch.jit.script(nn.Linear(2, 2)).save('best.pt')\n"
            "torch.jit.load(open('best.pt', 'rb'))"
        ),
        scripting("torch.jit.save(torch.jit.script(nn.Linear(2, 2)), Path('best.pt'))"),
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
        "np.savetxt('log.csv', [1, 2])\nassert np.loadtxt('log.csv').sum() == 3",
        "import tarfile\nwith tarfile.open('a.h5', 'w') as t: t.add('log.csv')",
        "os.remove('runs/notes.txt')\nassert os.listdir('runs') == ['one']",
        "os.remove('a.npy')\nassert [one.name for one in Path().glob('a.[nh]*')] == ['a.h5']",
        "assert os.system('rm -r runs') and os.system('echo >log.csv') and not os.system('true')",
        "import subprocess\ntry:\n    subprocess.run(['mv', 'runs', 'b'])\nexcept OSError: pass",
        "torch.save(m.state_dict(), 'first.pt')\ntorch.load('first.pt', mmap=True)",
        "os.makedirs('runs/two/a')\nopen('runs/two/a/log', 'w')\nos.symlink('two', 'runs/last')",
        "os.mkdir('part')\ntorch.save(1, 'part/a.pt')\nos.rename('part', 'whole')",
        "os.mkdir('new')\nshutil.move('runs', 'new')\nos.symlink('../runs', 'new/link')",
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


def test_a_database_is_kept(script):  # noqa: F811
    with closing(sqlite3.connect("runs.db")) as before:
        before.execute("create table runs(loss)")
    drop = "import sqlite3\nbase = sqlite3.connect('runs.db')\nbase.execute('drop table runs')"
    assert analyze(script(NET, drop, "base.close()", f"Net()({X})")).output == OUTPUT
    with closing(sqlite3.connect("runs.db")) as after:
        assert after.execute("select * from runs").fetchall() == []


def test_forward_finds_what_the_script_made(script, old_files):  # noqa: F811
    net = NET.replace("return", "assert open('new/log').read() == 'a'\n        return")
    made = "os.mkdir('new')\nPath('new/log').write_text('a')"
    assert analyze(script(net, START, made, f"m({X})")).output == OUTPUT


def test_only_data_and_caches_stay(script, tmp_path):  # noqa: F811
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/index").write_text("old")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    rest = """
        with tempfile.TemporaryDirectory(dir=".") as folder:
            torch.save(1, folder + "/part")
            shutil.move(folder + "/part", "data.pt")
        assert torch.load("data.pt") == 1
        Path("cache/index").write_text("new")
        class Data(torch.utils.data.Dataset):
            def __init__(self): Path("set/a").touch()
        def download(): Path("fetched").touch()
        os.mkdir("set"), Data(), Path("set/done").touch(), download()
        os.mkdir("shared"), os.system("touch shared/other")
        """
    assert analyze(script(NET, START, rest, f"m({X})")).output == OUTPUT
    assert sorted(os.listdir(tmp_path)) == ["cache", "fetched", "script.py", "set", "shared"]
    assert sorted(os.listdir("set")) == ["a", "done"]
    assert (tmp_path / "cache/index").read_text() == "new"


def test_a_first_load_of_a_checkpoint_does_not_stop_the_script(cli, tmp_path):
    torch.save(torch.nn.Conv1d(2, 4, 3).state_dict(), tmp_path / "best.pt")
    rest = f"m = Net()\nm.conv.load_state_dict(torch.load('best.pt'))\nm({X})"
    (tmp_path / "test.py").write_text(NET + rest)
    assert cli("--model", "test.py", "--get", "rf", cwd=tmp_path).stdout == "3\n"


@pytest.mark.parametrize("first", ["", "open('data.csv')"])
def test_an_imported_module_neither_trains_nor_saves(script, old_files, tmp_path, capfd, first):  # noqa: F811
    name = f"trainer{len(first)}"
    (tmp_path / f"{name}.py").write_text(
        "import torch\ntorch.save(1, 'best.pt')\n"
        "torch.ones(1, requires_grad=True).backward()\nprint('went on')"
    )
    model = script(NET, first, f"import {name}\nimport {name}")
    assert analyze(model, (5, 2, 9)).output == OUTPUT
    assert "went on" not in capfd.readouterr().err


def test_forward_and_a_handler_at_exit_change_no_file(cli, old_files, tmp_path):
    (tmp_path / "logs.py").write_text("import atexit\natexit.register(lambda: open('a.h5', 'w'))")
    net = NET.replace("return", "open('log.csv', 'w').close()\n        return")
    (tmp_path / "train.py").write_text(f"import logs\n{net}Net()({X})")
    assert cli("--model", "train.py", "--verify", cwd=tmp_path).returncode == 0
