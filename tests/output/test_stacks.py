"""The table of models that repeat a block, and what the summary adds to figures that mislead."""

import json
import re

import pytest

from tests.output import stacked_models as models
from tests.output.test_listed import gradient, names_in
from tests.output.test_table import row
from tests.terminal import in_terminal


def model(name, shape):
    return ["--model", f"{models.__file__}:{name}", "-i", shape]


DECODER = model("Decoder", "1,6:long")


def test_the_first_layer_is_open_and_its_repeats_share_a_row(cli):
    printed = cli(*DECODER).stdout
    names = names_in(printed)
    assert names[:5] == ["embed", "layers", "0", "norm", "qkv"]
    assert names[-2:] == ["1–39", "outputs.hidden"]
    params = sum(one.numel() for one in models.Decoder().layers[1:].parameters())
    assert re.search(rf"1–39 +SmallDecoderLayer ×39 .* causal +{params:,} ", printed)


def test_states_and_constants_are_counted_once_and_json_keeps_them(cli):
    printed = cli(*DECODER).stdout
    assert "80 tensors (1×2×6×4)" in row(printed, "States")
    assert "40 outputs (scalar)" in row(printed, "Constant")
    assert printed.count("scalar") == 1 and "cache" not in printed
    report = json.loads(cli(*DECODER, "--format", "json").stdout)
    assert (len(report["state"]), len(report["outputs"])) == (80, 41)


def test_depth_and_layer_reach_a_repeated_block(cli):
    assert set(map(str, range(40))) <= set(names_in(cli(*DECODER, "--depth", 1).stdout))
    names = names_in(cli(*DECODER, "--layer", "layers.20").stdout)
    assert [name for name in names if name[0].isdigit()] == ["0", "1–19", "20", "21–39"]


def test_long_counts_are_rounded_before_a_name_is_split():
    printed = in_terminal([*DECODER, "--arg", "width=4096"], 90, NO_COLOR="1")
    assert max(map(len, printed.splitlines())) <= 90
    assert printed.count("SmallDecoderLayer") == 3
    layer = 4 * 4096**2 + 6 * 4096
    assert f" {39 * layer / 1e9:.2f}G " in printed
    assert f"{40 * layer + 10 * 4096:,} parameters" in printed


def test_blocks_that_widen_the_field_keep_their_rows(cli):
    printed = cli(*model("Stack", "1,2,16"), "--arg", "order=(0,1,2)").stdout
    assert names_in(printed) == ["blocks", "0", "1", "2"]


def test_a_block_that_is_called_again_counts_once(cli):
    assert "Sequential ×2" in row(cli(*model("Stack", "1,2,16")).stdout, "blocks")


@pytest.mark.parametrize(
    ("shape", "layers", "layout"),
    [("1,20,8", "unsqueeze(1) conv:4,k3", "NTC"), ("1,3,8,8,8", "conv:4,k3", "NCTHW")],
)
def test_an_input_that_may_have_time_is_told_its_layout(cli, shape, layers, layout):
    assert f"--layout {layout}" in row(cli("-i", shape, "-l", layers).stdout, "Layout")
    printed = cli("-i", shape, "-l", layers, "--layout", layout).stdout
    assert "Causal" in printed and "Layout" not in printed


def test_a_plain_image_network_gets_no_remarks(cli):
    assert not re.search("^(Layout|Jump)", cli("specs/unet.yaml").stdout, re.M)


def test_joined_heads_show_each_jump(cli):
    assert row(cli(*model("Heads", "1,1,16,16")).stdout, "Jump").endswith("jumps of 2 and 4")


def test_a_listed_field_of_nearly_everything_names_its_layer(cli):
    read = gradient(models.MaskedThenNormed(), (1, 2, 20), (0, 0)).any(0).sum()
    printed = cli(*model("MaskedThenNormed", "1,2,20")).stdout
    assert f"{read} (nearly global) from norm," in row(printed, "Field")


def test_no_figure_stands_beside_a_verdict_that_depends_on_the_layout(cli):
    printed = cli("-i", "1,48,7", "-l", "transpose(1,2) linear:48 transpose(1,2)").stdout
    assert row(printed, "Causal").endswith("not proven: it depends on the layout")


def test_an_unknown_field_is_not_said_to_be_listed(cli):
    printed = cli("--size", "16x16", "-l", "FractionalMaxPool2d(2,output_size=8)").stdout
    assert "maybe global" in printed and "Listed" not in printed
