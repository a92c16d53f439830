"""`convcalc diff`: its sides, its marks and its formats."""

import json

import pytest
import torch
from torch import nn

import convcalc
from convcalc.keys import KEYS
from tests.readers.onnx.building import export
from tests.terminal import in_terminal

SPEC = "input: [1, 2, 32]\nvars: {k: 3, c: 4}\nlayers:\n  - conv:c,k=k relu\n"


def changes(result):
    return [(one.change, (one.new or one.old).name, *one.settings) for one in result.layers]


def figures(content):
    return {one["key"]: (one["old"], one["new"]) for one in content["figures"]}


def of_lines(old, new, input=(1, 2, 32), **keywords):
    return convcalc.diff([old], [new], input=input, **keywords)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "conv:k3 conv:k3 conv:k3",
            "conv:k3 conv:k5 conv:k3",
            [("changed", "conv2", "kernel_size")],
        ),
        ("conv:k3 relu conv:k3", "conv:k3 gelu conv:k3", [("changed", "gelu1", "type")]),
        ("conv:k3,same maxpool:2", "conv:k3,p1,name=renamed maxpool:2,s2", []),
        ("conv:k3,same", "conv:k3,causal", [("changed", "conv1", "padding")]),
        ("conv:k3", "Conv1d(2, 2, 3)", []),
        ("softmax:2 transpose(1,2)", "softmax:-1 transpose(-1,-2)", []),
        ("softmax:2", "softmax:1", [("changed", "softmax1", "dim")]),
        ("avgpool:3,s1,p1", "avgpool:3,s1,tf_same", [("changed", "avgpool1", "padding")]),
        ("ZeroPad2d((1,1,0,0))", "ZeroPad2d((0,0,1,1))", [("changed", "zeropad1", "padding")]),
        ("relu tanh add:from=input", "relu tanh add:from=relu1", [("changed", "add1", "from")]),
        ("relu tanh sigmoid", "relu tanh add:from=input sigmoid", [("added", "add1")]),
    ],
)
def test_rows(old, new, expected):
    assert changes(of_lines(old, new)) == expected


def test_affected_layers_are_listed_on_request():
    result = of_lines("relu conv:k3 tanh", "relu conv:k5 tanh", affected=True)
    assert changes(result) == [("changed", "conv1", "kernel_size"), ("affected", "tanh1")]


def test_later_outputs_are_compared():
    def spec(kernel, second):
        layers = [f"relu:name=a tanh:name=b conv:k{kernel},name=c"]
        return {"input": [1, 2, 32], "layers": layers, "outputs": {"x": "a", "y": second}}

    assert figures(convcalc.diff(spec(3, "c"), spec(5, "c")).to_dict())["outputs.y.rf"] == (
        [3],
        [5],
    )
    assert changes(convcalc.diff(spec(3, "a"), spec(3, "b"))) == [("changed", "outputs.y", "from")]


def test_every_key_can_be_compared():
    for key in KEYS.keys() - {"name", "type", "from", "weights"}:
        result = of_lines("conv:k3", "conv:k5", rate=100, only=key)
        assert {one.key for one in result.figures} <= {key}
    assert figures(of_lines("conv:k3", "conv:k5", rate=100).to_dict())["rf_ms"] == (30, 50)


class Unruled(nn.Module):
    def forward(self, x):
        return x.sort(-1).values + torch.linalg.matrix_exp(x[..., :2]).sum()


def test_a_bound_keeps_its_mark_and_equals_nothing():
    same = convcalc.diff(Unruled(), Unruled(), input=(1, 2, 8))
    assert not same.differs
    assert "macs" in [one.key for one in same.undecided]
    content = convcalc.diff(nn.ReLU(), Unruled(), input=(1, 2, 8)).to_dict()
    assert figures(content)["macs"] == (0, "≥0")


def test_a_guessed_or_open_figure_is_never_a_number():
    guessed = of_lines("linear:32", "conv:k3,same").to_dict()
    assert figures(guessed)["rf"] == ("needs a layout", [3])
    unsized = of_lines("conv:k3", "conv:k5", input=None)
    assert figures(unsized.to_dict())["rf"] == ([3], [5])
    assert "macs" in [one.key for one in unsized.undecided]


def test_options_are_for_both_sides_unless_they_name_one(cli):
    options = ["--set", "c=6", "--new-set", "k=5", "-i", "1,2,20", "--new-size", "40"]
    result = cli("diff", "-", *options, "--format", "json", stdin=SPEC)
    assert result.returncode == 0, result.stderr
    assert figures(json.loads(result.stdout))["output"] == ([1, 6, 18], [1, 6, 36])
    spec = {"vars": {"k": 3, "c": 4}, "layers": ["conv:c,k=k"]}
    found = convcalc.diff(spec, input=(1, 2, 20), vars={"c": 6}, new={"vars": {"k": 5}, "size": 40})
    assert figures(found.to_dict())["output"] == ([1, 6, 18], [1, 6, 36])


def test_exit_code(cli, tmp_path):
    (tmp_path / "net.yaml").write_text(SPEC)

    def status(old, *options):
        return cli(
            "diff", "-", tmp_path / "net.yaml", "--exit-code", *options, stdin=old
        ).returncode

    other = SPEC.replace("relu", "gelu")
    assert [status(SPEC), status(other), status(other, "--only", "rf")] == [0, 1, 0]


@pytest.mark.parametrize("options", ["-i 1,2,32 --only rf_ms", "--only macs"])
def test_a_named_key_that_cannot_be_compared_fails_the_check(cli, options):
    sides = ["--old-layers", "conv:8,k3", "--new-layers", "conv:800,k9"]
    result = cli("diff", *sides, *options.split(), "--exit-code")
    assert result.returncode == 2
    assert "Not compared, as each side needs" in result.stdout


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


UNLIKE = {
    "a mask": (torch.tril, torch.triu),
    "indices": (lambda x: x[:, [0, 1, 1]], lambda x: x[:, [1, 0, 0]]),
    "an axis": (lambda x: x.flip(0), lambda x: x.flip(1)),
    "a fill": (lambda x: x.masked_fill(x > 0, 0), lambda x: x.masked_fill(x > 0, 1)),
    "no rule": (lambda x: x.sort(1)[0], lambda x: x.sort(1, descending=True)[0]),
    "a view with no rule": (lambda x: x.diagonal(1, 2, 3), lambda x: x.diagonal(-1, 2, 3)),
    "strides": (lambda x: x.as_strided((2, 2), (1, 2)), lambda x: x.as_strided((2, 2), (1, 3))),
    "a factor": (lambda x: x.add(x.sin(), alpha=2), lambda x: x.add(x.sin())),
    "its operand": (lambda x: x.add(x.sin(), alpha=2), lambda x: x.sin().add(x, alpha=2)),
    "a cast": (lambda x: x.sin().half().float(), lambda x: x.sin().bfloat16().float()),
    "another result": (lambda x: x.aminmax(dim=1)[0], lambda x: x.aminmax(dim=1)[1]),
    "noise": (lambda x: x + torch.rand_like(x), lambda x: x + torch.randn_like(x)),
    "attention's dropout": (lambda x: attend(x, dropout_p=0.1), lambda x: attend(x, dropout_p=0.5)),
    "attention's bias": (
        lambda x: attend(x, attn_mask=torch.ones(8, 8).tril()),
        lambda x: attend(x, attn_mask=torch.ones(8, 8).triu()),
    ),
}


def attend(x, **options):
    return nn.functional.scaled_dot_product_attention(x, x, x, **options)


@pytest.mark.parametrize("name", UNLIKE)
def test_layers_with_other_results_never_pass_as_equal(name):
    (old, new), x = map(Applying, UNLIKE[name]), torch.linspace(-1, 1, 256).view(2, 2, 8, 8)
    assert not torch.equal(old(x), new(x))
    assert convcalc.diff(old, new, input=x.shape, only="layers").differs
    if name not in ("a mask", "noise", "attention's bias"):  # whose constants have the input's size
        larger = {"input": (2, 2, 9, 9)}
        assert not convcalc.diff(old, old, input=x.shape, new=larger, only="layers").differs
    same = convcalc.diff(old, old, input=x.shape)
    assert not (same.differs or same.undecided_layers)


@pytest.mark.parametrize("name", ["a mask", "indices", "no rule", "a cast", "noise"])
def test_nor_do_their_exports(cli, tmp_path, name):
    x = torch.zeros(2, 2, 8, 8)
    old, new = (export(Applying(f), x, tmp_path / f"{i}.onnx") for i, f in enumerate(UNLIKE[name]))
    assert cli("diff", old, new, "--exit-code").returncode == (2 if name == "no rule" else 1)


def test_a_model_and_an_export_with_another_mask_are_not_called_equal(tmp_path):
    x, mask = torch.ones(1, 2, 8, 8), torch.ones(8, 8).tril()
    model, other = Applying(lambda x: x * mask), Applying(lambda x: x * mask.T)
    assert not torch.equal(model(x), other(x))
    result = convcalc.diff(model, export(other, x, tmp_path / "net.onnx"), input=x.shape)
    assert result.differs or result.undecided_layers


class Scaled(nn.Linear):
    def __init__(self, factor, *more):
        super().__init__(8, 8)
        self.factor, self.more = factor, nn.Sequential(*more)

    def forward(self, x):
        weight = self.weight * self.factor
        return nn.functional.linear(self.more(x.tanh()), weight)


def test_work_on_weights_is_compared_and_stays_apart_from_an_inserted_layer():
    result = convcalc.diff(Scaled(2), Scaled(3), input=(1, 8))
    assert "beside mul(other=3)" in str(result)
    result = convcalc.diff(Scaled(2), Scaled(2, nn.ReLU()), input=(1, 8))
    assert [one.change for one in result.layers] == ["added"]


def test_the_mode_and_the_dtype_change_no_layer():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), Scaled(2))
    for setting in ({"train": True}, {"dtype": "float64"}):
        assert not convcalc.diff(model, input=(2, 8), new=setting, only="layers").differs


def test_whose_weights_are_shared():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    old, new = (nn.Sequential(first, second, last) for last in (first, second))
    assert [one.settings for one in convcalc.diff(old, new, input=(1, 8)).layers] == [["shares"]]


def test_outputs_that_swap_their_names():
    old, new = (
        Applying(lambda x, names=names: dict(zip(names, (x.tanh(), x.relu()), strict=True)))
        for names in ("ab", "ba")
    )
    assert convcalc.diff(old, new, input=(1, 8)).differs


def test_a_lost_output_differs_in_its_figures():
    both, one = Applying(lambda x: (x.tanh(), x.relu())), Applying(torch.tanh)
    assert convcalc.diff(both, one, input=(1, 2, 8), only="output").differs


def test_a_side_that_does_not_fit(cli):
    result = cli("diff", "-", "--new-set", "k=99", stdin=SPEC)
    assert result.returncode == 1
    assert "The new side does not fit" in result.stdout
    assert "No differences" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unet"], "needs two networks"),
        (["unet", "unet", "unet"], "there are more"),
        (["unet", "missing.yaml"], "new side: cannot read it"),
        (["--new-layers", "relu"], "old side: there is no network"),
        (["unet", "unet", "--only", "parms"], "did you mean params?"),
    ],
)
def test_unusable_requests(cli, arguments, message):
    result = cli("diff", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_markdown_keeps_names_as_text(cli, tmp_path):
    name = "<b>|[x](y).yaml"
    (tmp_path / name).write_text(SPEC.replace("relu", "relu tanh:name=_a_"))
    result = cli("diff", "-", name, "--format", "markdown", stdin=SPEC, cwd=tmp_path)
    assert r"- New: \<b\>\|\[x\](y).yaml" in result.stdout
    assert r"| + | \_a\_ | Tanh |" in result.stdout


@pytest.mark.parametrize("columns", [80, 100])
def test_it_fits_the_terminal(columns):
    printed = in_terminal(["diff", "unet", "unet_padded"], columns, NO_COLOR="1")
    assert "crop_like" in printed
    assert max(map(len, printed.splitlines())) <= columns


def test_each_model_imports_the_files_beside_it(cli, tmp_path):
    code = "import torch, sizes\ndef net(c): return torch.nn.Conv1d(2, c, sizes.KERNEL)\n"
    for folder, kernel in ((tmp_path, 3), (tmp_path / "other", 5)):
        folder.mkdir(exist_ok=True)
        (folder / "nets.py").write_text(code)
        (folder / "sizes.py").write_text(f"KERNEL = {kernel}\n")
    models = ["--model", "nets.py:net", "--model", "other/nets.py:net", "--arg", "c=4"]
    result = cli("diff", *models, "-i", "1,2,9", "--format", "json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert figures(json.loads(result.stdout))["output"] == ([1, 4, 7], [1, 4, 5])


def test_a_model_and_its_export(tmp_path):
    model = nn.Sequential()
    layers = [nn.Conv1d(2, 4, 3), nn.ReLU(inplace=True), nn.MaxPool1d(2), nn.SiLU()]
    for name, layer in zip(["stem", "relu", "pool", "gate"], layers, strict=True):
        model.add_module(name, layer)
    path = export(model, torch.zeros(1, 2, 16), tmp_path / "net.onnx")
    result = convcalc.diff(model, path, input=(1, 2, 16))
    assert changes(result) == [("changed", "gate", "type")]
    assert not {one.key for one in result.figures} & {"output", "rf", "params", "macs", "inputs"}


def test_a_result_prints_as_the_command_does():
    assert "+  tanh1  Tanh" in str(of_lines("conv:k3", "conv:k3 tanh"))
    assert str(of_lines("conv:k3", "conv:k3")) == "No differences."
