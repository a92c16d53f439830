"""Large random weights take no memory, and whatever reads them sees what torch would have drawn."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from convcalc import analyze, limits
from convcalc.errors import LimitError
from convcalc.readers.torch.undrawn import building, draw, is_undrawn
from tests.conftest import ROOT
from tests.readers.torch.test_scripts import scripting

WIDE = """
import torch
from torch import nn

def wide(width):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(16)))
    nn.init.trunc_normal_(model[0].weight, std=0.02)
    return model.to(torch.bfloat16).float()
"""
PEAK = r"""
import re
from convcalc import analyze
from convcalc.readers.torch import load_model

def peak(width):
    report = analyze(load_model("wide.py:wide", {"width": str(width)}), (1, width), dtype="half")
    assert report.params == 16 * width**2
    return int(re.search(r"VmHWM:\D*(\d+)", open("/proc/self/status").read())[1])

small = peak(8)
print(peak(4096) / small)
"""


def test_a_gibibyte_of_weights_takes_no_memory(tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{PEAK}"
    assert float(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)) < 1.1


READS = {
    "an operator": lambda weight: weight + 0,
    "a view": lambda weight: weight.t()[:].clone(),
    "numpy": lambda weight: torch.tensor(weight.detach().numpy()),
    "a list": lambda weight: torch.tensor(weight.tolist()),
    "another thread": lambda weight: ThreadPoolExecutor(1).submit(weight.add, 0).result(),
    "a copy": lambda weight: deepcopy(weight) + 0,
    "a cast": lambda weight: weight.double() + 0,
    "a checkpoint": lambda weight: torch.empty(512, 512).copy_(weight.detach()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_sees_the_draw_and_every_write_since(read):
    with building():
        table = nn.Embedding(512, 512, padding_idx=0)
        table.weight.data.mul_(3)
        values = read(table.weight)
    assert int((values == 0).sum()) == 512
    assert values.std().item() == pytest.approx(3, rel=0.02)


def test_a_copy_equals_its_original_and_a_seed_repeats():
    def built():
        torch.manual_seed(0)
        return nn.Linear(512, 512)

    with building():
        first, again, other = built(), built(), nn.Linear(512, 512)
        assert is_undrawn(first.weight)
        assert torch.equal(deepcopy(first).weight, again.weight)
        assert not torch.equal(first.weight, other.weight)


def test_a_weight_prints_its_values():
    with building():
        weight = nn.Linear(512, 512).weight
        assert repr(weight) == repr(nn.Parameter(weight + 0))


def test_a_checkpoint_replaces_the_draw():
    saved = nn.Linear(512, 512).state_dict()
    with building():
        model = nn.Linear(512, 512)
        model.load_state_dict(saved)
        assert torch.equal(model.weight, saved["weight"])


class Triangular(nn.Module):
    """Mixes time by a weight that a frozen mask makes causal."""

    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv1d(2, 2, 1), nn.Linear(256, 256)
        self.mask = nn.Parameter(torch.empty(256, 256), requires_grad=False)
        self.mask.normal_().fill_(1).tril_()

    def forward(self, x):
        return nn.functional.linear(self.conv(x), self.mix.weight * self.mask)


def test_a_large_mask_keeps_its_values():
    with building():
        model = Triangular()
    report = analyze(model, (1, 2, 256))
    assert report.causal is True
    assert report.verify().agrees


def frozen(conv):
    return conv.requires_grad_(False).eval()


def filled_by_taps(conv):
    for tap, value in enumerate((1, 1, 0)):
        conv.weight.data[:, :, tap] = value
    return frozen(conv)


def scaled_by_taps(conv):
    conv.weight.data.mul_(0)[:, :, :2].add_(1)
    return frozen(conv)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("prepared", "rf"),
    [
        (frozen, 3),
        (filled_by_taps, 2),
        (scaled_by_taps, 2),
        scripting(lambda conv: torch.jit.script(frozen(conv)), 3),
    ],
)
def test_a_frozen_weight_is_a_mask_only_by_its_true_values(prepared, rf):
    with building():
        model = prepared(nn.Conv1d(512, 512, 3))
    assert analyze(model, (1, 512, 8)).rf == [rf]
    draw(model.parameters())
    x = torch.zeros(1, 512, 8, requires_grad=True)
    model(x)[0, 0, 2].backward()
    assert int(x.grad.any(1).sum()) == rf


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.std() > 0.1 else y[:, :1]


def test_a_run_on_real_values_has_its_weights_or_is_refused(monkeypatch):
    with building():
        first, second = Branching(512, 512), Branching(512, 512)
    assert analyze(first, (1, 512)).output == (1, 512)
    monkeypatch.setattr(limits, "DRAWN_WEIGHTS", 1000)
    with pytest.raises(LimitError, match="values of 262,144 weights"):
        analyze(second, (1, 512))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4, 256, 512))
        nn.init.normal_(self.weight)

    def forward(self, x):
        ends = torch.histc(x[:, 0].sigmoid(), 4, 0, 1).cumsum(0).int()
        return nn.functional.grouped_mm(x, self.weight, offs=ends)


def test_a_mixture_of_experts_needs_no_values():
    with building():
        model = Experts()
    report = analyze(model, (24, 256))
    assert is_undrawn(model.weight)
    with FlopCounterMode(display=False) as counter:
        torch.ones(24, 256) @ model.weight[0].detach()
    assert report.macs == counter.get_total_flops() // 2
    assert report.output == Experts()(torch.rand(24, 256)).shape
