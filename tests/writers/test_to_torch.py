import subprocess
import sys

import pytest
import torch
from torch import nn

from convcalc import SpecError, analyze, convert, layers
from convcalc.writers.syntax import MODULE_ATTRIBUTES
from tests.conftest import ROOT
from tests.writers.networks import CASES, SPECS, built, every_type, lint, nested, run_in_torch
from tests.writers.test_to_yaml import Gated

pytestmark = pytest.mark.filterwarnings("ignore")
KEPT = ("output", "rf", "rf_min", "local_rf", "jump", "start", "lookahead", "causal", "exact")


def captured_alike(model, report):
    graph = report.network.graph
    shapes = [one.shape for one in report.inputs]
    again = analyze(model, shapes, layout=report.layout, train=graph.train)
    for key in (*KEPT, "params", "macs"):
        assert getattr(again, key) == getattr(report, key), key


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_a_shipped_spec_runs_and_keeps_its_figures(path):
    report = analyze(path)
    # Without memory for weights or values, which for VGG-16 take seconds to fill.
    with torch.device("meta" if report.macs > 10**8 else "cpu"):
        model = built(convert(path, "torch"))
        run_in_torch(model, report)
    captured_alike(model, report)


def test_the_code_of_shipped_specs_is_clean_and_formatted(tmp_path):
    lint([convert(path, "torch") for path in SPECS], tmp_path)
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--no-cache", "--diff"]
    result = subprocess.run([*command, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


# The random networks draw every type but these.
OTHERS = [
    ["LPPool1d(2, 3)"],  # older torch rejects most that are drawn
    ["pointwise(pow, 2)", "statistic(var, dim=1)", "cumsum(1)", "unused(5)"],
    ["frames(2, 3, 2)"],
    ["Parameter(4, 6)", "precomputed(3)", {"type": "add", "from": ["input", "-1"]}],
    ["transpose(1, 2)", {"type": "matmul", "from": ["input", "-1"]}],
    [{"type": "sdpa(is_causal=True)", "from": ["input"] * 3}],
    ["Parameter(2, 4, 3)", {"type": "convolve(padding=1)", "from": ["input", "-1"]}],
    ["constant(N, 1, 6)", {"type": "cat", "from": ["input", "-1"]}],
    ["Parameter(1, 1, 6)", "expand(N, -1, -1)", {"type": "cat", "from": ["-1", "input"]}],
    [{"type": "TransformerDecoderLayer(6, 2, 8, batch_first=True)", "from": ["input"] * 2}],
    [{"type": "add", "from": ["input"] * 3000}],
    ["conv:k3,causal,reflect", "conv:k4,s3,tf_same", "LazyInstanceNorm1d()"],
    ["lstm:3,batch_first,name=a", {"type": "add", "from": ["a.h", "a.c"]}],
]


def test_every_layer_type_runs_with_the_reported_shape_and_parameters(tmp_path):
    specs = [{"input": ["N", 4, 6], "layers": entries} for entries in OTHERS]
    codes, seen = [], set()
    for spec, report in [*every_type(CASES or 1200), *((spec, analyze(spec)) for spec in specs)]:
        codes.append(convert(spec, "torch"))
        try:
            run_in_torch(built(codes[-1]), report)
        except Exception as error:
            pytest.fail(f"{spec}\n{codes[-1]}\n{error!r}")
        seen |= {row.type for row in report.layers}
    assert {layer.name for layer in layers.BY_NAME.values() if not layer.variants} - seen == set()
    lint(codes, tmp_path)


def test_groups_skips_shared_weights_and_awkward_names_keep_their_figures(tmp_path):
    codes = []
    for spec, report in nested(CASES or 120):
        codes.append(convert(spec, "torch"))
        assert codes[-1].isascii() and "import os" not in codes[-1]
        run_in_torch(model := built(codes[-1]), report)
        captured_alike(model, report)
    assert any(".weight = self." in code for code in codes)
    lint(codes, tmp_path)


def test_a_model_comes_back_as_code_with_its_figures():
    report = analyze(Gated(), ("N", 2, 16))
    code = convert(Gated(), "torch", ("N", 2, 16))
    assert "frozen" in code
    run_in_torch(built(code), report)
    captured_alike(built(code), report)


def test_the_code_computes_what_the_model_did_from_its_weights():
    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(4, width, 3, padding=2), nn.BatchNorm1d(width)
            self.back = nn.Conv1d(width, 4, 1)

        def forward(self, x):
            y = self.back(torch.tanh(self.norm(self.conv(x)[..., :-2])))
            return (x - y) / (2 - torch.sigmoid(x * (y - x)))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(Block(5), Block(7)), nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.body(x).mean(-1))

    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(2, 4, 9)
    twin = built(convert(model, "torch", x.shape)).eval()
    twin.load_state_dict(model.state_dict())
    torch.testing.assert_close(twin(x), model(x))


def test_blocks_that_differ_in_sizes_share_a_class():
    code = convert(ROOT / "specs/wavenet.yaml", "torch")
    assert code.count("class ") == 2
    assert "Gated(padding=(512, 0), dilation=512)," in code


def test_sizes_in_a_forward_become_arguments_too():
    block = {"args": ["d"], "layers": ["conv:k3,d=d,p=2*d crop:right=2*d pointwise(mul, 1e-05)"]}
    spec = {"input": [1, 2, 9], "blocks": {"chomp": block}, "layers": ["chomp:1/2/4"]}
    code = convert(spec, "torch")
    assert code.count("class ") == 2
    captured_alike(built(code), analyze(spec))


def test_an_inplace_layer_never_changes_what_another_reads():
    layers = [{"residual": ["Identity() ReLU(inplace=True)"]}, "ReLU(inplace=True) linear"]
    code = convert(layers, "torch", (1, 2))
    x = -torch.ones(1, 2)
    built(code)(x)
    assert x.tolist() == [[-1, -1]]
    assert code.count("inplace=True") == 1


def test_a_plain_run_is_a_sequential_with_its_sizes_filled_in():
    assert convert(["conv:8,k3,p1 relu flatten LazyLinear(10)"], "torch", "N,3,4,4") == (
        '''from torch import nn


class Network(nn.Module):
    """Maps (N, 3, 4, 4) to (N, 10)."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, kernel_size=3, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(128, 10),
        )

    def forward(self, x):
        return self.layers(x)
'''
    )


def test_no_attribute_of_a_module_is_given_to_a_layer():
    assert {name for name in dir(nn.Module()) if name[0] != "_"} <= MODULE_ATTRIBUTES


def test_writing_code_does_not_import_torch():
    script = "import sys, convcalc; convcalc.convert('specs/unet.yaml', 'torch')"
    script += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("request_", "message"),
    [({"to": "onnx"}, "unknown target"), ({"to": "torch", "expect": True}, "only a spec")],
)
def test_an_unusable_request_is_refused(request_, message):
    with pytest.raises(SpecError, match=message):
        convert(["relu"], input=(1, 2), **request_)
