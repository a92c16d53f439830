"""Specs as people write and save them."""

import json

import pytest

import convcalc

CLEAN = """\
input: [N, 3, 32, 32]
layers:
  - {type: Conv2d, out_channels: 32, kernel_size: [3, 5], bias: true}
  - {type: MaxPool2d, kernel_size: 2, stride: null}
"""
# As torch gives them.
ANSWER = "N,32,15,14\n1472\n"
GET = ["--get", "output", "--get", "params"]
LAYERS = "layers:\n  - conv:32,k3x5\n  - maxpool:2\n"

SAME = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n".encode(),
    "trailing marker": f"---\n{CLEAN}---\n".encode(),
    "json": json.dumps(
        {"input": [None, 3, 32, 32], "layers": ["Conv2d(3, 32, (3, 5))", {"MaxPool2d": 2}]},
        indent="\t",
    ).encode(),
    "anchors": b"""
input: [N, 3, &side 32, *side]
layers:
  - {<<: &wide {type: conv2d, out_channels: *side, kernel_size: 9}, kernel_size: [3, 5]}
  - maxpool:2
""",
    "anchors apart": f"x-pool: &pool maxpool:2\ninput: N,3,32,32\n{LAYERS}".replace(
        "- maxpool:2", "- *pool"
    ).encode(),
    "sequential": b"""input: N,3,32,32
layers: nn.Sequential(nn.Conv2d(3, 32, (3, 5), dtype=torch.half), nn.MaxPool2d(2))""",
    "upper case": CLEAN.upper().encode(),
    "snake case": CLEAN.replace("MaxPool2d", "max_pool2d").encode(),
    "prefix": CLEAN.replace("Conv2d", "torch.nn.Conv2d").replace("Max", "nn.Max").encode(),
    "kernel": CLEAN.replace("kernel_size", "kernel").encode(),
    "quoted numbers": CLEAN.replace("32", '"32"').encode(),
    "python words": CLEAN.replace("null", "None").replace("true", "True").encode(),
    "leading zero": CLEAN.replace("32", "032").encode(),
    "crossed": CLEAN.replace("[3, 5]", "3x5").encode(),
    "tuple": b"input: [N, 3, 32, 32]\nlayers:\n- conv2d:\n    out: 32\n    k: (3, 5)\n- maxpool: 2",
    "unindented": b"input: [N, 3, 32, 32]\nlayers:\n- conv2d:\n  out: 32\n  k: 3x5\n- maxpool: 2",
    "listed": b"input: [N, 3, 32, 32]\nlayers:\n- Conv2d: [3, 32, [3, 5]]\n- maxpool: k2",
    "trailing commas": b"input: N,3,32,32\nlayers:\n- nn.Conv2d(3, 032, (3, 5)),\n- MaxPool2d(2),",
    **{
        shape: f"input: {shape}\n{LAYERS}".encode()
        for shape in (
            *("N×3×32×32", "Nx3x32x32", "N x 3 x 32 x 32", "(None, 3, 32, 32)", "[-1, 3, 32, 32]"),
            *("[B, 3, 32, 32]", "torch.Size([-1, 3, 32, 32])", "N, 3, 2**5, 4*8"),
        )
    },
}


@pytest.mark.parametrize("variant", SAME)
def test_it_reads_like_the_clean_file(cli, tmp_path, variant):
    path = tmp_path / "net.yaml"
    path.write_bytes(SAME[variant])
    result = cli(path, *GET)
    assert (result.returncode, result.stdout, result.stderr) == (0, ANSWER, "")


def test_a_bare_list_of_layers_takes_its_input_from_the_command_line(cli):
    result = cli("-", "-i", "B,3,32,32", *GET, stdin="- conv:32,k3x5\n- maxpool:2\n")
    assert (result.returncode, result.stdout) == (0, ANSWER)


HEAD = "input: [1, 3, 32, 32]\n"
AMBIGUOUS = [
    (HEAD + "input: [1]\nlayers: [relu]", "2:1", "duplicate key 'input'"),
    (HEAD + "Input: [1]\nlayers: [relu]", "2:1", "input is given twice"),
    (HEAD + "layers:\n- {type: conv, k: 3, kernel_size: 3}", "3:22", "kernel_size twice"),
    (HEAD + "layer: [relu]", "2:1", "did you mean layers?"),
    (HEAD + "layers:\n- type: conv\n  k: 3\n  strid: 2", "5:3", "did you mean stride?"),
    (HEAD + "layers:\n- {type: relu, expcet: {rf: 1}}", "3:16", "did you mean expect?"),
    (HEAD + "layers:\n- {layers: [relu], repet: 2}", "3:20", "did you mean repeat?"),
    (HEAD + "layers:\n- Conv2D(3, 8, 3, paddng=1)", "3:3", "did you mean padding?"),
    (HEAD + "layers:\n- Cnov2d(3, 8, 3)", "3:3", "did you mean Conv2d?"),
    (HEAD + "layers:\n- conv:8,k3,casual", "3:3", "did you mean causal?"),
    (HEAD + "layers:\n- conv:8,k3,relu", "3:3", "put a space before it"),
    (HEAD + "layers:\n- Conv2d(8, 3)", "3:3", "needs kernel_size"),
    (HEAD + "layers:\n- Conv2d(3, 8, 3", "3:3", "bracket is not closed"),
    (HEAD + "layers:\n- {type: add, from: [input, nothing]}", "3:29", "unknown earlier layer"),
    ("```yaml\n" + HEAD + "layers: [relu]\n```", "1:1", "a Markdown fence"),
    ("name:\u00a0net\n" + HEAD + "layers: [relu]", "1", "a no-break space"),
    (HEAD + "layers:\n\t- relu", "3:1", "a tab"),
    (HEAD + "layers: [Conv2d(3, 8, 3), ReLU()]", "2:10", "commas inside"),
    (HEAD + "layers: [conv:8,k3, relu]", "2:10", "commas inside"),
    (HEAD + "layers: [relu]\n---\n" + HEAD, "4:1", "several YAML documents"),
    (HEAD + "layers: [relu]\nexpect:\n  rf: >= 7", "4:8", "quote a value"),
    (HEAD + "layers: [relu]\nversion: 2", "3:10", "version 1"),
    (HEAD + "layers: !!python/object/apply:print [1]", "2:9", "no YAML tag"),
    (HEAD + "layers:\n- Linear(3, __import__('os').getpid())", "3:3", "not something a spec"),
    (HEAD + "layers: &all [relu, *all]", "2:21", "no finished anchor"),
    ("input: [1, 3, 32.5]\nlayers: [relu]", "1:8", "whole number"),
    ("input: [N, 3, None]\nlayers: [relu]", "1:8", "only the batch size"),
]


@pytest.mark.parametrize(("text", "place", "cause"), AMBIGUOUS)
def test_what_is_ambiguous_names_its_cause_and_place(cli, text, place, cause):
    result = cli("-", stdin=text)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"<stdin>:{place}: error: "), result.stderr
    assert cause in result.stderr


def analyze(*layers, input=(1, 4, 32), **keys):
    return convcalc.analyze({"input": input, "layers": list(layers), **keys})


@pytest.mark.parametrize(
    ("short", "in_torch"),
    [
        ("conv:8,k3,s2,p1", ["Conv1d(4, 8, 3, 2, 1)"]),
        ("conv:k3,g4,bias=false", ["Conv1d(4, 4, 3, groups=4, bias=False)"]),
        ("conv:8/16,k3/5,d2", ["Conv1d(4, 8, 3, dilation=2)", "Conv1d(8, 16, 5, dilation=2)"]),
        ("conv:k3,p1,reflect", ["Conv1d(4, 4, 3, padding=1, padding_mode='reflect')"]),
        ("conv:8, k3  relu", ["Conv1d(4, 8, 3)", "ReLU()"]),
        ("maxpool:3,s2,ceil_mode", ["MaxPool1d(3, 2, ceil_mode=True)"]),
        ("upsample:2,linear", ["Upsample(scale_factor=2, mode='linear')"]),
        ("permute:0,2,1 gru:5,batch_first", ["transpose(1, 2)", "GRU(4, 5, batch_first=True)"]),
        (
            "transformer_layer:2 transformer_layer:2 layernorm",
            ["TransformerEncoder(TransformerEncoderLayer(32, 2, activation=F.gelu), 2, ln())"],
        ),
        ("flatten linear:2*5", ["Flatten()", "Linear(4*32, 10)"]),
    ],
)
def test_the_short_form_means_what_torch_would_write(short, in_torch):
    def figures(report):
        return [(row.output, row.rf, row.lookahead, row.weights) for row in report.layers]

    assert figures(analyze(short)) == figures(analyze(*in_torch))


def test_blocks_take_arguments_with_defaults_and_nest_their_names():
    blocks = {"unit": {"args": ["width", "k=width//2 + 1"], "layers": ["conv:width,k=k"]}}
    report = analyze("unit(8)", {"type": "unit", "width": 2, "k": 3, "name": "last"}, blocks=blocks)
    assert [(row.name, row.weights["weight"]) for row in report.layers] == [
        ("unit1.conv1", (8, 4, 5)),
        ("last.conv1", (2, 8, 3)),
    ]
    assert report["last"].output == (1, 2, 26)


def test_repeats_run_over_a_count_or_over_lists():
    assert analyze({"type": "conv:k3", "repeat": 3}).rf == [7]
    assert analyze({"type": "conv:k3", "repeat": 0}, "relu").rf == [1]
    report = analyze({"name": "s", "type": "conv:k=k,d=d", "for": {"k": [2, 3], "d": [1, 4]}})
    assert [report["s.0"].rf, report["s.1"].rf, report["s"].rf] == [[2], [10], [10]]


def test_residuals_and_branches_merge():
    residual = analyze({"residual": ["conv:8,k3,s2,p1"], "shortcut": ["conv:8,k1,s2"]})
    assert (residual.output, residual.rf) == ((1, 8, 16), [3])
    branches = analyze({"branches": [["conv:2,k5,p2"], "conv:3,k1", []]})
    assert (branches.output, branches.rf) == ((1, 9, 32), [5])


def test_from_reaches_a_recurrent_state():
    lstm = {"type": "LSTM(32, 6, batch_first=True)", "name": "lstm"}
    assert analyze(lstm, {"type": "linear:2", "from": "lstm.h"}).output == (1, 1, 2)
    with pytest.raises(convcalc.SpecError, match="unknown layer or state"):
        analyze(lstm, {"type": "linear:2", "from": "lstm.x"})


def test_shared_weights_count_once():
    assert analyze("conv:k3", {"type": "conv:k3", "shares": "conv1"}).params == 4 * 4 * 3 + 4


def test_automatic_names_leave_room_for_the_users():
    report = analyze("relu", {"type": "tanh", "name": "relu1"})
    assert [row.name for row in report.layers] == ["relu2", "relu1"]


@pytest.mark.parametrize(("mid", "channels"), [(0, 128), (None, 128), (5, 10)])
def test_and_and_or_give_an_operand_as_in_python(cli, mid, channels):
    layers = "- Conv2d(3, (mid or 64) * 2, 3)\n- {type: 'conv:1,k1', if: mid and mid > 9}"
    result = cli("-", "--get", "output.1", stdin=f"{HEAD}vars: {{mid: {mid}}}\nlayers:\n{layers}")
    assert (result.returncode, result.stdout) == (0, f"{channels}\n")


def test_an_override_carries_into_later_variables():
    spec = {"input": [1, 1, "n"], "vars": {"k": 3, "n": "4*k"}, "layers": ["conv:k=k"]}
    assert convcalc.analyze(spec, vars={"k": 5}).output == (1, 1, 16)


@pytest.mark.parametrize(
    ("layer", "size", "shape"),
    [
        ("conv:k3", "47", (1, 1, 47)),
        ("Conv2d(3, 8, 3)", "20x30", (1, 3, 20, 30)),
        ("Conv2d(3, 8, 3)", "20", (1, 3, 20, 20)),
        ("LSTM(8, 4, batch_first=True)", "50", (1, 50, 8)),
        ("LSTM(8, 4)", "50", (50, 1, 8)),
        ("Embedding(100, 8)", "50", (1, 50)),
        ("flatten Linear(784, 10)", "28x28", (1, 1, 28, 28)),
        ("maxpool:2 flatten Linear(196, 10)", "28x28", (1, 1, 28, 28)),
    ],
)
def test_size_stands_for_a_batch_of_one_with_the_first_layers_channels(layer, size, shape):
    assert convcalc.analyze([layer], size=size).input == shape


@pytest.mark.parametrize("wrapper", ["weight_norm", "nn.utils.spectral_norm"])
def test_a_wrapper_of_weights_is_not_taken_for_a_norm_layer(cli, wrapper):
    result = cli("-i", "1,2,9", "-l", f"{wrapper}(nn.Conv1d(2, 4, 3))")
    assert (result.returncode, "alone, as 'nn.Conv1d(2, 4, 3)'" in result.stderr) == (2, True)
