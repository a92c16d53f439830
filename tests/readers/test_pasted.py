import contextlib
import json
import random
import re
from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn

from convcalc import Error, ShapeError, SpecError, analyze, convert
from convcalc.readers.pasted.modules import MODULES
from tests.layers.oracle.drawing import DRAWERS, RANKS, Draw
from tests.writers.networks import CASES, figures, reread

pytestmark = pytest.mark.filterwarnings("ignore")
FIGURES = ("output", "rf", "rf_min", "jump", "start", "lookahead", "params", "macs")


@pytest.fixture
def pasted(tmp_path):
    def write(text):
        path = tmp_path / "pasted.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def agrees_with_torch(report, model, shape, dtype=torch.float32):
    output = model.eval()(torch.zeros(shape, dtype=dtype))
    assert report.output == tuple((output[0] if isinstance(output, tuple) else output).shape)
    assert report.params == sum(weight.numel() for weight in model.parameters())


SOURCE = "nn.Sequential(\n    nn.Conv2d(3, 8, 3),  # (0): first\n    nn.MaxPool2d(2),\n)\n"
PRINTED = f"{nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2))}\n"


@pytest.mark.parametrize(
    "text",
    [
        SOURCE,
        f"import torch\nfrom torch import nn\n\n# a: b\nmodel = torch.{SOURCE}print(model)",
        "        self.features = " + SOURCE.replace("\n", "\n        "),
        f"super().__init__()\n\t\tself.net: nn.Module = {SOURCE}",
        f"model: nn.Sequential = {SOURCE}",
        f"return {SOURCE}",
        f'"""A model."""\n{SOURCE}',
        SOURCE.replace("\n", "\r\n").replace("    ", "\xa0\xa0"),
        SOURCE.encode("utf-8-sig"),
        SOURCE.replace("nn.", ""),
        SOURCE.replace("nn.MaxPool2d(2),", "(nn.MaxPool2d(2)),  # f(x): Pool()"),
        ">>> model = " + SOURCE.strip().replace("\n", "\n... ") + f"\n>>> model\n{PRINTED}",
        "In [3]: " + SOURCE.strip().replace("\n", "\n   ...: "),
        f"My model:\n\n```python\n{SOURCE}```\nWhy does it fail?",
        PRINTED,
        PRINTED.replace("\n", "\r\n").encode("utf-16"),
        f">>> print(model)\n{PRINTED}>>> ",
        f"In [1]: model\nOut[1]: \n{PRINTED}",
        f"```\n{PRINTED}```",
        f"  (features): {PRINTED}",
        ">>> model = " + SOURCE,
        "\x1b[1;32mIn [1]: \x1b[0m" + SOURCE.replace("3", "\x1b[36m3\x1b[39m"),
        SOURCE.replace("8, 3)", "8, 3, padding=‘valid’, padding_mode=“zeros”)") + "print('it’s')",
        "She wrote:\n> " + SOURCE.replace("\n", "\n> ") + "\nAny idea (thanks)?",
        "> > " + PRINTED.replace("\n", "\n>> "),
        f"%matplotlib inline\n!pip install torch\nmodel = {SOURCE}model.train()",
        "Conv2d(3, 8, 3)\nMaxPool2d(2)\n",
        "# mine\n  nn.Conv2d(3, 8,  # in, out\n            3),\n  nn.MaxPool2d(2),\n",
        "```\nconv:8,k3 F.relu\n\nmaxpool:2\n```",
    ],
)
def test_text_is_read_as_people_paste_it(pasted, text):
    report = analyze(pasted(text), (1, 3, 12, 12))
    assert (report.output, report.params, report.rf) == ((1, 8, 5, 5), 224, (4, 4))


PROGRAMS = [
    "w = 4\nk, p = 5, 2\nw *= 2\nmodel = nn.Sequential(nn.Conv1d(3, w, k, padding=p))\nw = 1",
    "N = 6\nsame = 2\nmodel = nn.Sequential(nn.Conv1d(3, N, 3, padding=same, device='cpu'))",
    "w = [3, 5, 7]\nmodel = nn.Sequential(*[nn.Conv1d(w[i], w[i + 1], 3) for i in range(2)])",
    "conv = nn.Conv1d(3, 3, 3)\nmodel = nn.Sequential(conv, nn.ReLU(True), conv)",
    "block = nn.Sequential(nn.Conv1d(3, 3, 3))\nmodel = nn.Sequential(block, *block, block)",
    "parts = [nn.Conv1d(3, 3, 3)] * 3 + [nn.Identity(4, a=1)]\nmodel = nn.Sequential(*parts)",
    "parts = [nn.Conv1d(3, 3, 3)]\nparts += [nn.MaxPool1d(2)]\nmodel = nn.Sequential(*parts)",
    "model = nn.Sequential(OrderedDict([('input', nn.Conv1d(3, 4, 3)), ('b', nn.Tanh())]))",
    "model = nn.Sequential(OrderedDict(a=nn.Conv1d(3, 4, 3), b=nn.Sequential())).to('cpu')",
    "model = nn.Sequential(OrderedDict({'a b': nn.Conv1d(3, 4, 3)}))\nmodel.eval()",
    "model = nn.Sequential(OrderedDict((f'c{d}', nn.Conv1d(3, 3, 2, d)) for d in (1, 2)))",
    "model = nn.Sequential()\nmodel.add_module('a', nn.PReLU())\nmodel.append(nn.MaxPool1d(2))",
    "a = []\nb = a\na.append(nn.Conv1d(3, 5, 3))\nmodel = nn.Sequential(*b)",
    "bn = False\nmodel = nn.Sequential(nn.BatchNorm1d(3) if bn else nn.PReLU())",
    "import torch.nn as t\nfrom torch.nn import Conv1d as C\nmodel = t.Sequential(C(3, 4, 3))",
    "model = nn.Sequential(nn.LazyLinear(2))\nx = torch.ones(2, 3, 16)\nprint(model(x).shape)",
    "model = nn.Sequential(nn.PReLU(3))\nloss = nn.MSELoss()\nw = list(model.parameters())",
    "a = [nn.PReLU()]\na.extend([nn.Conv1d(3, 5, 3), nn.PReLU()])\nmodel = nn.Sequential(*a)",
    "model = nn.Sequential(nn.PReLU())\nmodel.extend([nn.Conv1d(3, 5, 3), nn.MaxPool1d(2)])",
    "model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, activation=nn.GELU()))",
    "model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, activation=nn.functional.gelu))",
    "linear = nn.Linear(16, 2)\nmodel = nn.Sequential(linear)",
    "mid = 0\nmodel = nn.Sequential(nn.Conv1d(3, (mid or 64) * 2, 3))",
    "mid = None\nmodel = nn.Sequential(nn.Conv1d(3, mid or 0 or 5, 3, padding=2 and 1))",
    "mid = 7\nmodel = nn.Sequential(nn.Conv1d(3, mid or 1 // 0, 3, padding=0 and 4))",
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_source_means_what_it_means_to_python(pasted, code):
    names = {"nn": nn, "torch": torch, "OrderedDict": OrderedDict}
    exec(code, names)
    agrees_with_torch(analyze(pasted(code), (2, 3, 16)), names["model"], (2, 3, 16))


FIRST = "model = nn.Sequential(nn.Conv1d(3, 4, 3))"
LATER = ["k = 5", "model.append(", "    nn.Conv1d(4, 6, k))", "model.append(nn.MaxPool1d(2))"]
TENSOR = "tensor([[0.1,\n\n         0.2]],\n       dtype=torch.float64)"
TRACEBACK = """Traceback (most recent call last):
  File "container.py", line 9, in forward
    model = module(input)
RuntimeError: expected input[1, 2] (of model)"""


@pytest.mark.parametrize(
    "lines",
    [
        [f"In [1]: {FIRST}", *(f"        {line}" for line in LATER)],
        [f"In [1]: {FIRST}", *LATER, "print(model)", PRINTED],
        [f"In [1]: {FIRST}", "   ...: model", "Out[1]: " + PRINTED, *LATER],
        [f">>> {FIRST}", *LATER, ">>> model(x)", TENSOR],
        [f">>> {FIRST}", ">>> model(x)", TRACEBACK, ">>> k = 1", *LATER],
        [">>> model = nn.Sequential(", "nn.Conv1d(3, 4, 3))", *LATER],
        ["My model (sorry :(", FIRST, *LATER[:-1], f">>> {LATER[-1]}", PRINTED],
        ["```", FIRST, "```", "and then (as the model grows", *LATER, "Why does model(x) fail?"],
    ],
)
def test_code_without_a_prompt_or_a_fence_is_read_too(cli, lines):
    names = {"nn": nn}
    exec("\n".join([FIRST, *LATER]), names)
    shape = names["model"](torch.zeros(1, 3, 16)).shape
    result = cli("-", "-i", "1,3,16", "--get", "output", stdin="\n".join(lines))
    assert (result.stdout, result.stderr) == (",".join(map(str, shape)) + "\n", "")


@pytest.mark.parametrize(
    "line",
    [
        "model[0] = nn.ReLU()",
        "del model[0]",
        "grow(model)",
        "[grow(model) for k in (3, 5)]",
        "for k in (3, 5): grow(model, k)",
    ],
)
def test_a_change_without_a_prompt_is_refused(pasted, line):
    with pytest.raises(SpecError, match="run") as caught:
        analyze(pasted(f"In [1]: {FIRST}\n        {line}"), (1, 3, 16))
    assert caught.value.place.line == 2


@pytest.mark.parametrize(
    ("second", "cast", "runs"),
    [
        ("nn.Conv1d(3, 3, 1, dtype=torch.float64)", "", False),
        ("nn.Conv1d(3, 3, 1).double()", "", False),
        ("nn.Conv1d(3, 3, 1).to(torch.half)", ".to('cpu')", False),
        ("nn.Conv1d(3, 3, 1, dtype=torch.float)", "", True),
        ("nn.Conv1d(3, 3, 1, dtype=torch.float64)", ".float()", True),
    ],
)
def test_weights_of_two_dtypes_are_refused_as_in_torch(cli, second, cast, runs):
    source = f"nn.Sequential(nn.Conv1d(3, 3, 1), {second}){cast}"
    with contextlib.nullcontext() if runs else pytest.raises(RuntimeError):
        eval(source)(torch.zeros(1, 3, 8))
    assert cli("-", "-i", "1,3,8", stdin=source).returncode == (0 if runs else 2)
    if source.endswith("))") and "dtype=" in source:
        assert cli("-l", source, "-i", "1,3,8").returncode == (0 if runs else 2)


def test_what_a_printed_model_cannot_show_is_stated(cli):
    conv = nn.Conv1d(3, 3, 1)
    printed = str(nn.Sequential(conv, conv))
    for command in (["-"], ["-", "--get", "params"], ["check", "-"]):
        result = cli(*command, "-i", "1,3,8", stdin=printed)
        assert (result.returncode, "counted twice" in result.stdout + result.stderr) == (0, True)
    content = json.loads(cli("-", "-i", "1,3,8", "--format", "json", stdin=printed).stdout)
    assert "counted twice" in content["assumptions"][0]
    assert "assuming" not in cli("-", "-i", "1,3,8", stdin=FIRST).stderr


def test_settings_replace_constants_and_layers_are_appended(pasted):
    path = pasted("w = 4\nwide = 2 * w\nnn.Sequential(nn.Linear(3, wide), nn.Linear(wide, self.n))")
    report = analyze(path, (1, 3), vars={"w": 5, "self.n": 2}, layers=["linear:7"])
    assert [row.output[1] for row in report.layers] == [10, 2, 7]
    with pytest.raises(SpecError, match=r"--set self\.n=VALUE"):
        analyze(path, (1, 3))
    with pytest.raises(SpecError, match="unknown variable"):
        analyze(path, (1, 3), vars={"self.n": 2, "typo": 1})


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 3, 1)


ONE = "model = nn.Sequential(nn.Conv1d(3, 3, 1))\n"


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (str(Residual()), 1, "--model"),
        (str(nn.Sequential(nn.ReLU(), Residual())), 3, "forward"),
        (str(nn.ModuleList([nn.ReLU()])), 1, "--model"),
        (str(nn.Sequential(nn.TransformerEncoderLayer(8, 2))), 2, "does not show its settings"),
        ("(0): ReLU()\n(1): ReLU()", 1, "in no Sequential"),
        ("Sequential(\n  (0): Swish()\n)", 2, "--model"),
        (PRINTED[:-2], 1, "not closed"),
        (PRINTED + PRINTED, 5, "more text"),
        ("Sequential(\n  (0): ReLU()\n  ...\n)", 3, "cannot read"),
        ("Sequential(\n  (0-2): 4 x ReLU()\n)", 2, "no range"),
        ("Sequential(\n  (0-999998): 999999 x ReLU()\n)", 2, "limit"),
        ("Sequential(\n(0): LayerNorm((8,), eps=1e-05, elementwise_affine=True)\n)", 2, "bias"),
        (str(nn.Sequential(nn.Upsample(scale_factor=2, mode="linear"))), 2, "align_corners"),
        (str(nn.Sequential(nn.Upsample(scale_factor=1.7))), 2, "recompute_scale_factor"),
        (str(nn.Sequential(nn.AvgPool1d(3))), 2, "ceil_mode"),
        ("import torch\n\nclass Net(nn.Module):\n  def forward(self, x): ...", 3, "--model"),
        (f"{ONE}for i in range(3):\n    model.append(nn.ReLU())", 2, "--model"),
        (f"{ONE}model.insert(0, nn.ReLU())", 2, "may change model"),
        (f"{ONE}model.add_module('0', nn.ReLU())", 2, "taken"),
        (f"{ONE}model[0] = nn.ReLU()", 2, "may change model"),
        (f"{ONE}model.head = nn.ReLU()", 2, "may change model"),
        (f"{ONE}model = wrap(model)", 2, "may change model"),
        (f"{ONE}print(model.pop(0))", 2, "may change model"),
        (f"{ONE}print(model.pop(0), 1)", 2, "may change model"),
        (f"{ONE}del model[0]", 2, "--model"),
        (f"{ONE}fc = nn.Linear(8, 2)", 2, "several modules"),
        ("nn.Sequential(nn.ReLU())[:1]", 1, "without running"),
        ("nn.Sequential([nn.ReLU()])", 1, "unpack"),
        ("nn.Sequential(\n  nn.ReLU(),\n  Permute(0, 2, 1),\n)", 3, "--model"),
        ("from mine import Conv1d\nnn.Sequential(Conv1d(3, 3, 1))", 2, "--model"),
        ("Conv1d = partial(nn.Conv1d, stride=2)\nnn.Sequential(Conv1d(3, 3, 1))", 2, "--model"),
        ("a = mine()\nnn.Sequential(a)", 1, "--model"),
        ("k = 3\nk = pick()\nnn.Sequential(nn.Conv1d(3, 3, k))", 3, "not known"),
        ("k = [3]\nk.insert(0, 5)\nnn.Sequential(nn.Conv1d(3, 3, k[0]))", 3, "not known"),
        ("k = [3]\nk[0] = 5\nnn.Sequential(nn.Conv1d(3, 3, k[0]))", 3, "not known"),
        ("\n\nnn.Sequential(\n  nn.Conv1d(3, 3, 1, strid=2))", 4, "did you mean stride"),
        ("nn.Sequential(\n  nn.ReLU()\n  nn.ReLU())", 2, "not valid Python"),
        ("nn.Sequential(OrderedDict([('a', nn.ReLU()), ('a', nn.Tanh())]))", 1, "same name"),
        ("nn.Sequential(*[nn.ReLU()] * 10**12)", 1, "limit"),
        ("a = nn.Sequential()\n" + "a = nn.Sequential(a, a)\n" * 40, 41, "limit"),
        ("r = range(10**5)\nnn.Sequential(*[[a for a in r if 0] for b in r])", 2, "limit"),
        ("nn.Sequential()", 1, "no layers"),
        ("conv = nn.Conv1d(3, 3, 1)", 1, "no nn.Sequential"),
    ],
)
def test_what_the_text_leaves_open_is_refused_with_its_line(pasted, text, line, message):
    with pytest.raises(SpecError, match=message) as caught:
        analyze(pasted(text), (1, 3, 8))
    assert caught.value.place.line == line


def test_mangled_text_is_read_or_refused_without_a_crash(pasted):
    texts = [PRINTED, ">>> m = " + SOURCE, "```\n" + PRINTED, *PROGRAMS]
    words = [word for text in texts for word in re.findall(r"\w+|\W", text)]
    rng, outcomes = random.Random(0), Counter()
    for _ in range(CASES or 2000):
        pieces = re.findall(r"\w+|\W", rng.choice(texts))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(pieces) + 1)
            pieces[at : at + rng.randint(0, 3)] = rng.sample(words, rng.randint(0, 2))
        try:
            outcomes[type(analyze(pasted("".join(pieces)), (2, 3, 16)))] += 1
        except Error as error:
            outcomes[type(error)] += 1
    assert len(outcomes) == 4


def test_nothing_is_run(pasted, tmp_path):
    touch = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert analyze(pasted(f"{touch}\n{ONE}"), (1, 3, 8)).params == 12
    with pytest.raises(SpecError):
        analyze(pasted(f"nn.Sequential(nn.Conv1d(3, 3, {touch}))"), (1, 3, 8))
    assert not (tmp_path / "ran").exists()


def test_a_tuple_stops_a_sequential_as_in_torch(pasted):
    model = nn.Sequential(nn.LSTM(4, 6), nn.Linear(6, 2))
    with pytest.raises(TypeError):
        model(torch.zeros(5, 1, 4))
    with pytest.raises(ShapeError, match="tuple") as caught:
        analyze(pasted(str(model)), (5, 1, 4))
    assert caught.value.place.line == 3


def test_an_omitted_setting_can_be_added_and_is_never_carried_to_another_size(pasted):
    text = str(nn.Sequential(nn.AvgPool1d(2)))
    added = text.replace("padding=(0,)", "padding=(0,), ceil_mode=True")
    assert analyze(pasted(added), (1, 1, 7)).output == (1, 1, 4)
    with pytest.raises(SpecError, match="frozen"):
        analyze(reread(convert(pasted(text), input=(1, 1, 8))), (1, 1, 7))
    with pytest.raises(SpecError, match="omits"):
        convert(pasted(text))


def test_the_counted_form_and_older_spellings(pasted):
    text = """Sequential(
      (0-1): 2 x Sequential(
        (0-2): 3 x Conv2d(3, 3, kernel_size=(3, 3), stride=(1, 1))
        (3): ReLU(inplace)
      )
      (2): ZeroPad2d(padding=(1, 1, 1, 1), value=0.0)
      (3): Upsample(scale_factor=2.0, mode=nearest)
    )"""
    stages = [nn.Sequential(*[nn.Conv2d(3, 3, 3) for _ in range(3)]) for _ in range(2)]
    model = nn.Sequential(*stages, nn.ZeroPad2d(1), nn.Upsample(scale_factor=2))
    report = analyze(pasted(text), (1, 3, 16, 16))
    agrees_with_torch(report, model, (1, 3, 16, 16))
    assert report["1.2"].output == (1, 3, 4, 4)


PRINTED_BARE = {"FractionalMaxPool2d", "FractionalMaxPool3d"}  # torch prints no arguments


def random_sequential(seed):
    """Real modules that fit their input, the first of each type in turn, as source code."""
    draw, names = Draw(random.Random(seed)), sorted(MODULES.keys() & DRAWERS.keys())
    names = [name for name in names if name not in PRINTED_BARE]
    name = names[seed % len(names)]
    shape = [draw.of(2, 3, 4, 4, 6, 8, 9) for _ in range(draw.of(*RANKS[name]))]
    x = torch.zeros(shape, dtype=torch.int64 if "Embedding" in name else torch.float32)
    dtype, calls = x.dtype, []
    for _ in range(4):
        with contextlib.suppress(Exception):
            arguments = DRAWERS[name](draw, name, tuple(x.shape))
            call = f"nn.{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
            call = call.replace("inf", "float('inf')")
            x = eval(call).eval()(x)
            calls.append(call)
        if not calls or isinstance(x, tuple) or not 0 < x.numel() < 5000:
            break
        name = draw.of(*[name for name in names if x.dim() in RANKS[name]] or names)
    if len(calls) > 2:
        pairs = f"('a', {calls[1]}), ('b (c)', {calls[2]})"
        calls[1:3] = [f"nn.Sequential(OrderedDict([{pairs}]))"]
    return f"nn.Sequential({', '.join(calls)})", shape, dtype


def test_random_sequentials_read_back_from_source_and_from_print(pasted):
    seen, omitted = set(), set()
    for seed in range(CASES or 1400):
        source, shape, dtype = random_sequential(seed)
        try:
            report = analyze(pasted(source), shape)
        except Error:
            continue  # empty, or one of torch's accidents
        model = eval(source, {"nn": nn, "OrderedDict": OrderedDict})
        printed = str(model)
        agrees_with_torch(report, model, shape, dtype)
        try:
            again = analyze(pasted(printed), shape)
        except SpecError as error:
            assert "does not show" in error.problem, printed
            omitted.add(error.problem.partition("does not show ")[2].partition(",")[0])
            continue
        seen |= {row.type for row in again.layers}
        for first, second in zip(report.layers, again.layers, strict=True):
            for key in ("name", *FIGURES):
                assert getattr(first, key) == getattr(second, key), source
    assert MODULES.keys() - seen == {"MultiheadAttention", "TransformerEncoderLayer", *PRINTED_BARE}
    omitted.discard("bias")  # older torch does not print that of a norm
    assert omitted == {"ceil_mode", "align_corners", "recompute_scale_factor", "its settings"}


def test_pasted_text_converts(pasted):
    path = pasted(str(nn.Sequential(nn.Conv1d(3, 4, 3), nn.Sequential(nn.ReLU()))))
    converted, original = (
        figures(analyze(one, (1, 3, 8))) for one in (reread(convert(path)), path)
    )
    assert converted | {"notes": []} == original | {
        "notes": []
    }  # fixes for code are worded as code


@pytest.mark.parametrize(
    "text",
    [
        "# model = nn.Sequential(nn.Tanh())\nlayers: [relu]",
        "name: a = nn.Sequential(nn.Tanh())\nlayers: [relu]",
        'description: "\n```\nnn.Sequential(nn.Tanh())\n```\n"\nlayers: [relu]',
        "blocks: {Sequential: [relu]}\nlayers:\n- Sequential()",
    ],
)
def test_a_spec_is_never_read_as_code(pasted, text):
    assert analyze(pasted(text), (1, 2)).layers[0].type == "ReLU"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nn.Sequential(\nlayers: [relu", "not valid YAML"),
        ('// mine\n{\n"name": "a",\n"layers": ["relu"]}', "a // comment"),
        ("name: a=b\nlayer: [relu]", "unknown key"),
        ("description: |\n  ```\n  f(x)\n  ```\nlayer: [relu]", "unknown key"),
    ],
)
def test_a_broken_spec_keeps_its_own_error(pasted, text, message):
    with pytest.raises(SpecError, match=message):
        analyze(pasted(text), (1, 2))


def test_standard_input_without_torch(cli, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    result = cli("-", "--size", "12x12", "--get", "output", stdin=PRINTED, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "1,8,5,5\n")
    result = cli("-", "-i", "1,4,12,12", stdin=SOURCE)
    assert result.returncode == 1 and "<stdin>:2:5" in result.stderr
    assert cli("-", "-i", "1,3,8", stdin=str(Residual())).returncode == 2
