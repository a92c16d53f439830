"""Masks, windows and loops in the table, in leak messages, in traces and in plots."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
from matplotlib.collections import LineCollection

import convcalc
from tests.output import masked_models as models
from tests.output.test_plot import panels, words_in  # noqa: F401
from tests.terminal import in_terminal

FILE = Path(models.__file__)
ATTENTION = ["--model", f"{FILE}:attention", "-i", "1,64,16"]
HOLDS = "for this input size alone"


def gradient(model, shape, at):
    """Where the gradient of one output is not zero."""
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.double, requires_grad=True)
    model.double()(x)[at].sum().backward()
    return x.grad[0] != 0


def names_in(printed):
    return [line.split()[0] for line in printed.split("\n\n")[0].splitlines()[3:]]


def test_a_transformer_has_a_row_for_each_module_and_fits_100_columns():
    printed = in_terminal(ATTENTION, 100, NO_COLOR="1")
    layer = ["norm", "qkv", "matmul1", "masked_fill1", "matmul2", "add1"]
    assert names_in(printed) == [name for index in "012" for name in (index, *layer)]
    assert "← masked_fill1, qkv" in printed
    assert max(map(len, printed.splitlines())) <= 100
    assert re.search(r"Field +22, jump 1\n", printed)
    assert HOLDS in printed


def test_the_depth_that_the_table_names_shows_every_row(cli):
    (depth,) = re.findall(r"--depth (\d+) shows every row", cli(*ATTENTION).stdout)
    lines = cli(*ATTENTION, "--depth", depth).stdout
    records = csv.DictReader(cli(*ATTENTION, "--format", "csv").stdout.splitlines())
    layers = [name for name in names_in(lines) if name not in ("0", "1", "2", "norm")]
    assert layers == [record["name"].rpartition(".")[2] for record in records]
    assert "softmax1" in layers


def test_layer_opens_the_operations_of_one_module(cli):
    assert names_in(cli(*ATTENTION, "--layer", "1").stdout).count("softmax1") == 1


def test_a_global_listed_field_has_no_local_part(cli):
    printed = cli(*ATTENTION, "--arg", "kind=causal").stdout
    assert re.search(r"Field +global from", printed)
    assert not re.search("local|unknown|Leak|not exact", printed)


def test_a_periodic_network_is_not_said_to_hold_for_one_size(cli):
    assert HOLDS not in cli("specs/tcn.yaml").stdout


def test_windows_are_exact(cli):
    printed = cli("--model", f"{FILE}:Windows", "-i", "1,4,64,64", "--layout", "NCHW").stdout
    assert re.search(r"Field +8×8", printed)
    assert HOLDS in printed
    assert "not exact" not in printed


@pytest.mark.parametrize(
    ("kind", "way", "cause"),
    [
        ("early", "fill", "lets a step read 1 step ahead"),
        ("chunks", "sdpa", "lets a step read 7 steps ahead"),
        ("flipped", "fill", "lets a step read later steps"),
        ("causal", "late", "comes after 0.softmax1"),
    ],
)
def test_a_leak_names_the_mask_its_line_and_a_witness(cli, kind, way, cause):
    result = cli(*ATTENTION, f"--arg=kind={kind}", f"--arg=way={way}", "--expect", "causal=true")
    source = FILE.read_text().splitlines()
    (line,) = (n for n, text in enumerate(source, 1) if text.endswith(f"# {way}"))
    assert result.returncode == 1
    for printed in (result.stdout, result.stderr):
        assert re.search(rf"masked_models.py:{line}\): its mask 0\.constant\d {cause}", printed)
        assert "fix: " in printed
        output, read = map(int, re.search(r"output (\d+) reads input (\d+)", printed).groups())
        assert read > output
        assert gradient(models.attention(kind, way), (1, 64, 16), (0, output))[read].any()


@pytest.mark.parametrize("mask", ["chunk=8", "window=4"])
def test_the_fix_for_a_leaking_attention_layer_works(cli, mask):
    layer = f"attention:num_heads=2,batch_first,{mask}"
    request = ["-i", "1,32,16", "--expect", "causal", "-l"]
    assert "set causal=True" in cli(*request, layer).stderr
    assert cli(*request, f"{layer},causal=True").returncode == 0


def test_a_right_mask_is_not_blamed_for_another_leak(cli):
    result = cli("--model", f"{FILE}:ConvFirst", "-i", "1,64,16", "--expect", "causal=true")
    assert "the leak begins at conv " in result.stderr
    assert "its mask" not in result.stdout + result.stderr


def test_the_blind_spot_of_a_pixelcnn_shows(cli, panels):  # noqa: F811
    real = gradient(models.pixelcnn(), (1, 1, 11, 11), (0, 0, 5, 5))[0]
    assert real[2, 8] and not real[4, 8]
    network = ["--model", f"{FILE}:pixelcnn", "-i", "1,1,11,11"]
    traced = torch.zeros_like(real)
    for rows, columns in json.loads(cli("trace", *network, "--format", "json").stdout)["boxes"]:
        for (top, bottom), (left, right) in ((r, c) for r in rows for c in columns):
            traced[top : bottom + 1, left : right + 1] = True
    assert traced.equal(real)
    _, paths = panels(convcalc.analyze(models.pixelcnn(), input="1,1,11,11"))
    assert (~paths.images[0].get_array().mask).tolist() == real.tolist()


def test_counts_are_refused_behind_a_mask(cli):
    result = cli("trace", *ATTENTION, "--counts")
    assert result.returncode == 2
    assert "paths are not counted behind a mask" in result.stderr


def test_the_cone_of_banded_attention_follows_the_mask(panels):  # noqa: F811
    growth, cone = panels(convcalc.analyze(models.attention(), input="1,64,16"), at=[40])
    assert list(growth.lines[0].get_xdata()) == [1, 8, 15, 22]
    drawn = [one.get_segments() for one in cone.collections if isinstance(one, LineCollection)]
    assert [len(lines) for lines in drawn] == [15 * 8, 8 * 8, 8]
    assert {top[0] - foot[0] for lines in drawn for top, foot in lines} == set(range(8))


@pytest.mark.parametrize(
    ("name", "shape", "layout", "reads"),
    [("Loop", "1,12,16", "NTC", 12), ("Windows", "1,4,16,16", "NCHW", 64)],
)
def test_loops_and_windows_are_drawn(cli, tmp_path, name, shape, layout, reads):
    path = tmp_path / "field.svg"
    result = cli("plot", "--model", f"{FILE}:{name}", "-i", shape, "--layout", layout, "-o", path)
    assert result.returncode == 0, result.stderr
    assert f"reads {reads} inputs" in " ".join(filter(None, words_in(path)))


def test_a_trace_says_that_an_output_does_not_read_the_input():
    spec = {"inputs": {"a": [1, 1, 9], "b": [1, 1, 9]}, "layers": ["conv:k3", "conv:k3,from=b"]}
    with pytest.raises(convcalc.SpecError, match="conv2 does not read a"):
        convcalc.analyze(spec).trace(at=[3])
