"""The table, as people see it."""

import csv
import re

import pytest

from tests.terminal import in_terminal


def row(printed, name):
    (line,) = (line for line in printed.splitlines() if re.match(rf"\s*{name}\s", line))
    return line


@pytest.mark.parametrize("columns", [80, 160])
@pytest.mark.parametrize(
    ("spec", "numbers"),
    [
        ("resnet50", ["N×2048×7×7", "427", "25,557,032", "2,049,000", "118,013,952"]),
        ("unet", ["N×2×388×388", "188–204"]),
        ("wav2vec2", ["N×512×49", "(local 400)", "25 ms", "20 ms"]),
        ("vgg16", ["102,764,544", "138,357,544"]),
    ],
)
def test_it_fits_the_terminal_with_every_number_whole(spec, numbers, columns):
    printed = in_terminal([f"specs/{spec}.yaml"], columns, NO_COLOR="1")
    assert max(map(len, printed.splitlines())) <= columns
    assert "…" not in printed
    assert [number for number in numbers if number not in printed] == []


def test_a_huge_shape_stays_whole_on_a_narrow_terminal():
    printed = in_terminal(["-i", "1,3,1000000000,1000000000", "-l", "conv:8,k3"], 40, NO_COLOR="1")
    assert "1×8×999999998×999999998" in row(printed, "conv1")


def test_resnet50_fits_a_screen_and_opens_with_depth(cli):
    assert len(in_terminal(["specs/resnet50.yaml"], 80).splitlines()) <= 45
    top = cli("specs/resnet50.yaml", "--depth", "0").stdout
    assert re.search(r"bottleneck ×3 +N×2048×7×7 +427 +32", row(top, "layer4"))
    assert cli("specs/resnet50.yaml", "--depth", "9").stdout.count("Conv2d") == 53


def test_a_branch_shows_where_it_comes_from(cli):
    assert "← bottom, enc4" in row(cli("specs/unet.yaml", "--depth", "0").stdout, "dec4")
    printed = cli("--size", "8", "-l", "conv:k3,p1 relu add:from=input").stdout
    assert "← relu1, input" in row(printed, "add1")


def test_lookahead_shows_for_a_time_axis_only(cli):
    assert "0 causal" in cli("specs/tcn.yaml").stdout
    assert "Lookahead" not in cli("specs/conv_pool.yaml").stdout
    assert "stamped at its frame's last input" in cli("--size", "8", "-l", "maxpool:2").stdout


def test_a_bound_is_marked(cli):
    printed = cli("-i", "2,6,4", "--layout", "NLC", "-l", "reshape:2,8,3").stdout
    assert re.search(r"≤6 +\? +unknown", row(printed, "reshape1"))
    assert "not exact from reshape1" in printed


def test_explain_fills_in_the_formulas(cli):
    printed = cli("specs/conv_rnn.yaml", "--explain").stdout
    assert "L: ⌊(100 − 1·(5 − 1) − 1) / 2⌋ + 1 = 48" in printed
    assert "weight 64×40×5, bias 64: 12,864 in all" in printed
    assert "state h 4×8×128" in printed


def test_a_misfit_prints_the_rows_that_fit_then_the_place_and_the_fix(cli, tmp_path):
    spec = tmp_path / "net.yaml"
    spec.write_text("input: [1, 1, 28, 28]\nlayers:\n- conv:6,k5\n- flatten\n- Linear(400, 120)\n")
    result = cli(spec)
    assert result.returncode == 1
    assert "1×3456" in row(result.stdout, "flatten1")
    assert "linear1" not in result.stdout
    assert result.stderr.startswith(f"{spec}:5:3: error: linear1")
    assert "in_features=3456" in result.stderr


def test_a_block_that_holds_the_misfit_is_open(cli):
    result = cli("specs/unet_padded.yaml", "-i", "1,3,350,525", "--depth", "0")
    assert result.returncode == 1
    assert "convtranspose1" in result.stdout


def test_layers_lists_the_types_and_their_arguments(cli):
    assert "TransformerEncoderLayer" in cli("layers").stdout
    assert re.search(r"stride +s +1 ", cli("layers", "conv2d").stdout)
    result = cli("layers", "conv2")
    assert (result.returncode, "did you mean Conv" in result.stderr) == (2, True)


def test_examples_are_listed_and_printed(cli):
    assert "resnet50" in cli("examples").stdout
    assert cli("-", "--get", "rf", stdin=cli("examples", "tcn").stdout).stdout == "61\n"


@pytest.mark.parametrize("form", ["csv", "markdown"])
def test_figures_that_rest_on_a_guessed_layout_are_left_empty(cli, form):
    def linear_cells(*options):
        layers = "transpose(1,2) linear:48 transpose(1,2)"
        result = cli("-i", "1,48,7", "-l", layers, "--format", form, *options)
        lines = result.stdout.splitlines()
        rows = csv.DictReader(lines, delimiter="," if form == "csv" else "|")
        rows = [{key.strip(): cell.strip() for key, cell in each.items()} for each in rows]
        (cells,) = (each for each in rows if each["name"] == "linear1")
        return cells["rf"], cells["lookahead"], cells["params"], result.stderr

    *cells, note = linear_cells()
    assert cells == ["", "", "2352"]
    assert "--layout NCT or --layout NTC" in note
    assert linear_cells("--layout", "NCT") == ("1", "0", "2352", "")
