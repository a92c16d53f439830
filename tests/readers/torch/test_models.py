"""Models as a whole: names, inputs, failures, and what a recording leaves behind."""

import copy
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from convcalc import ShapeError, SpecError, analyze
from convcalc.layers import pad
from convcalc.readers.origin import Overrides
from convcalc.readers.torch import Model
from tests.readers.torch.models import Net, conv, measured_reads, weight


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.relu = conv(), conv(), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv2(self.relu(self.conv1(x)))
        y += x
        return self.relu(y)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4))
        self.blocks = nn.ModuleList([Residual(), Residual()])
        self.aux = nn.Sequential(conv(), conv())
        self.head = nn.Linear(40, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x.view(x.size(0), -1))
        return {"logits": logits, "aux": self.aux(x)} if self.training else logits


def line_of(text):
    with open(__file__) as file:
        return next(number for number, line in enumerate(file, 1) if line.strip() == text)


def size_of(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_rows_are_named_and_nested_as_the_modules_are():
    model = Classifier()
    report = analyze(model, (1, 2, 12))
    block = ["conv1", "relu", "conv2", "add1", "relu_2"]
    assert [row.name for row in report.layers] == [
        *("aux", "stem.0", "stem.1"),
        *(f"blocks.{index}.{name}" for index in (0, 1) for name in block),
        *("reshape1", "head"),
    ]
    assert [row.name for row in report.blocks] == ["stem", "blocks", "blocks.0", "blocks.1"]
    assert report["blocks.0.add1"].place.line == line_of("y += x")
    for name in ("aux", "stem", "blocks", "blocks.1", "blocks.1.conv2", "head"):
        assert report[name].params == size_of(model.get_submodule(name))
    assert report.params == size_of(model)


def test_train_mode_takes_its_own_path_and_the_first_output():
    model = Classifier().eval()
    report = analyze(model, (2, 2, 12), train=True)
    assert report.output == (2, 3) and report["aux"].output == (2, 4, 10)
    assert report["stem"].global_from == "stem.1"
    assert report.params == size_of(model)


def test_a_norm_that_the_model_keeps_frozen_stays_local_in_train_mode():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    model = Frozen(conv(), nn.BatchNorm1d(4))
    report = analyze(model, (2, 4, 12), train=True)
    assert report.reads([5]) == [measured_reads(model, (2, 4, 12), train=True)[5]]
    assert report.params == size_of(model)


def test_layers_in_a_plain_list_count_as_little_as_they_do_in_torch():
    model = Net(lambda m, x: m.hidden[0](m.a(x)), a=conv(), hidden=[conv()])
    report = analyze(model, (1, 4, 12))
    assert report.params == size_of(model) and report.rf == [5]


def test_token_ids_with_a_tied_head_and_learned_positions():
    def forward(m, ids):
        x = m.table(ids) + m.places(torch.arange(ids.size(1)))
        return m.head(m.rnn(x)[1][-1])

    model = Net(
        forward,
        table=nn.Embedding(11, 4),
        places=nn.Embedding(20, 4),
        rnn=nn.GRU(4, 4, 2, batch_first=True),
        head=nn.Linear(4, 11),
    )
    model.head.weight = model.table.weight
    report = analyze(model, ("N", 7))
    assert report.output == ("N", 11) and report.layout == "NL" and report.exact
    assert report.params == size_of(model)
    assert analyze(model, size=7).input == (1, 7)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda m, x: m.table[x],
        lambda m, x: F.one_hot(x, 4).float(),
        lambda m, x: F.embedding(x + torch.ones(12).long(), m.table),
    ],
)
def test_other_ways_to_look_up_ids(lookup):
    model = Net(lambda m, x: m.a(lookup(m, x).mT), a=conv(), table=weight(9, 4))
    report = analyze(model, (2, 12))
    assert report.output == tuple(model(torch.ones(2, 12).long()).shape)
    assert (report.rf, report.params) == ([3], size_of(model))


@pytest.mark.parametrize(
    ("model", "size", "shape"),
    [
        (nn.Sequential(nn.Conv2d(3, 4, 3)), 9, (1, 3, 9, 9)),
        (nn.Sequential(nn.Conv2d(3, 4, 3)), "9x7", (1, 3, 9, 7)),
        (nn.LSTM(5, 4), 9, (9, 1, 5)),
        (nn.LSTM(5, 4, batch_first=True), 9, (1, 9, 5)),
        (Net(lambda m, x: m.a(x.transpose(1, 2)), a=conv()), 9, (1, 9, 4)),
        (Net(lambda m, x: m.a(x[:, None]), a=conv(channels=1)), 9, (1, 9)),
    ],
)
def test_size_stands_for_the_input_that_the_model_takes(model, size, shape):
    assert analyze(model, size=size).input == shape


def test_each_input_is_recorded_anew():
    model = Model(Net(lambda m, x: F.pad(x, (0, -x.size(-1) % 8))))
    assert [analyze(model, (1, 1, n)).output[-1] for n in (5, 8, 9)] == [8, 8, 16]


def test_settings_and_appended_layers():
    report = analyze(
        Residual(), (1, 4, 12), layout="NCT", rate=100, layers=["conv:k3,p1", "add:from=conv1"]
    )
    assert (report.layout, report.rf, report.to_dict()["rf_ms"]) == ("NCT", [7], 70)


def test_a_free_batch():
    def forward(m, x):
        token = m.token.expand(len(x), -1, -1)
        x = torch.cat([token, x.flatten(2).transpose(1, 2), x.new_zeros(len(x), 1, 4)], 1)
        return torch.einsum("nlc,oc->nol", x, m.w).reshape(len(x), 3, -1)

    model = Net(forward, token=weight(1, 1, 4), w=weight(3, 4))
    assert analyze(model, ("N", 4, 2, 3)).output == ("N", *model(torch.ones(5, 4, 2, 3)).shape[1:])
    assert analyze(nn.BatchNorm1d(6, track_running_stats=False), ("N", 6)).output == ("N", 6)
    assert analyze(Classifier(), ("N", 2, 12), train=True).output == ("N", 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.reshape(-1, 12).cumsum(0),
        lambda m, x: x[:2],
        lambda m, x: x.squeeze(),
        lambda m, x: x.view(1, 48),
        lambda m, x: x.view(2, -1),
        lambda m, x: torch.cat([x, x]),
        lambda m, x: torch.stack([sample * 2 for sample in x]),
        lambda m, x: x[..., : len(x)],
        lambda m, x: x if len(x) == 1 else x[..., 1:],
        lambda m, x: x if len(x) < 16 else x[..., 1:],
    ],
)
def test_a_model_that_needs_its_batch_size_says_so(function):
    with pytest.raises(SpecError, match="needs the batch size"):
        analyze(Net(function), ("N", 4, 12))


@pytest.mark.parametrize("batch", [1, "N"])
def test_a_failure_has_the_rows_and_fix_of_a_spec_and_the_users_line(batch):
    with pytest.raises(ShapeError) as caught:
        analyze(Classifier(), (batch, 2, 13))
    with pytest.raises(ShapeError) as spec:
        analyze(["Linear(40, 3)"], (batch, 44))
    error = caught.value
    assert (error.layer, error.fix) == ("head", spec.value.fix)
    assert error.place.line == line_of("logits = self.head(x.view(x.size(0), -1))")
    assert error.report.layers[-1].output == (batch, 44)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x + m.a(x)[..., 1:], "cannot add 1×4×12 and 1×4×11"),
        (lambda m, x: m.a(x).transpose(1, 2).view(1, -1), "view size is not compatible"),
        (lambda m, x: m.a(x).gather(5, x.long()), "Dimension out of range"),
        (lambda m, x: m.a(x)[:, :1].add_(x), "doesn't match the broadcast shape"),
        (lambda m, x: m.a(x)[..., :-0], "empty tensor"),
        (lambda m, x: m.a(m.a(x)[..., :-0]), "size"),
        (lambda m, x: F.conv1d(m.a(x), m.a.weight, dilation=0), "dilation must be"),
        (lambda m, x: m.a(x) + m.missing, "no attribute 'missing'"),
        (lambda m, x: m.a(x) + sys.exit(3), "SystemExit"),
    ],
)
def test_other_failures_keep_the_rows_so_far(function, message):
    with pytest.raises(ShapeError, match=message) as caught:
        analyze(Net(function, a=conv()), (1, 4, 12))
    assert caught.value.report["a"].output == (1, 4, 12)


def test_a_model_may_catch_its_own_failure():
    def forward(m, x):
        try:
            return m.long(x)
        except RuntimeError:
            return m.a(x)

    report = analyze(Net(forward, a=conv(), long=nn.Sequential(conv(9, padding=0))), (1, 4, 5))
    assert report["a"].output == report.output == (1, 4, 5)


def in_a_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(m.a, x).result()


def in_a_bare_thread(m, x):
    results = [x]
    thread = Thread(target=lambda: results.append(m.a(x)))
    thread.start()
    thread.join()
    return results[-1]


def nested(layout):
    return Net(lambda m, x: torch.nested.nested_tensor([x[0], x[0, :2]], layout=layout).values())


class Timed(nn.Module):
    def forward(self, x, step=None, label=None, scale=1):
        return x + step[:, None]


def test_a_failure_on_none_names_the_arguments_that_were_not_given():
    with pytest.raises(ShapeError, match="not given step, label: add"):
        analyze(Timed(), (1, 4))
    with pytest.raises(ShapeError) as raised:
        analyze(Timed(), [(1, 4), (1, 3, 3)])
    assert "not given" not in str(raised.value)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.ModuleList([conv()]), "has no forward"),
        (nn.Bilinear(2, 2, 2), "add -i input2=SHAPE"),
        (Net(lambda m, x: None), "holds no tensor"),
        (Net(lambda m, x: x[x > 0]), "depends on the input's values"),
        (Net(lambda m, x: torch.autograd.grad(x.sum(), x)), "takes gradients"),
        (Net(in_a_thread, a=conv()), "cannot record"),
        (Net(in_a_bare_thread, a=conv()), "another thread"),
        (nested(torch.strided), "nested tensors"),
        (nested(torch.jagged), "nested tensors"),
        (Net(lambda m, x: torch.add(x, x, out=torch.empty(0))), "out="),
    ],
)
def test_what_cannot_be_recorded_is_refused(model, message):
    with pytest.raises(SpecError, match=message):
        analyze(model, (1, 4, 12))


def test_a_huge_input_is_never_allocated():
    model = Net(lambda m, x: m.a(x + torch.zeros_like(x)).flip(1), a=nn.Conv2d(3, 8, 3))
    report = analyze(model, (64, 3, 10**5, 10**5))
    assert (report.output, report.rf, report.exact) == ((64, 8, 99_998, 99_998), [3, 3], True)
    with pytest.raises(SpecError, match="must run on real values"):
        analyze(Net(lambda m, x: x * x.max().item()), (64, 3, 10**5, 10**5))


def test_a_long_causal_mask_is_still_read():
    def forward(m, x):
        past = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(x, x, x, past)

    assert analyze(Net(forward), (1, 3000, 4), layout="NLC").causal is True


def test_a_rule_that_differs_from_torch_is_reported(monkeypatch):
    monkeypatch.setattr(pad, "padding_map", lambda size, *_: pad.Window(size))
    with pytest.raises(SpecError, match="gives 1×4×12, but torch gives 1×4×14"):
        Model(nn.ZeroPad1d(1)).graph(Overrides((1, 4, 12), real_values=True))


class Restless(nn.Module):
    """Changes everything that it can."""

    def __init__(self, ending):
        super().__init__()
        self.ending = ending
        self.body = nn.Sequential(
            nn.LazyConv1d(4, 3),
            nn.BatchNorm1d(4).eval(),
            nn.Dropout(),
            parametrizations.spectral_norm(conv()),
        )
        self.scale = weight(1)
        self.register_buffer("cache", torch.ones(2, 4, 2))
        self.calls, self.history = 0, {"outputs": []}

    def forward(self, x):
        x = self.body(x) * torch.rand(1) * random.random() * np.random.rand()
        self.calls += 1
        self.last = x
        self.history["outputs"].append(x)
        self.cache[:] = x[..., -2:]
        self.scale.data.mul_(2)
        self.scale.data = self.scale.data + 1
        self.scale.requires_grad_(False)
        self.extra = conv()
        self.register_forward_hook(lambda *_: None)
        return self.ending(x)


def fingerprint(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [
            (id(t), t.requires_grad, "lazy" if nn.parameter.is_lazy(t) else t.tolist())
            for t in tensors
        ],
        [(type(m), m.training, list(vars(m))) for m in model.modules()],
        [(list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()],
        (model.calls, copy.copy(model.history["outputs"])),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (len(nn.modules.module._global_forward_hooks), torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("ending", [torch.relu, lambda x: x * x.sum().item(), lambda x: x.view(7)])
def test_the_module_comes_back_unchanged(ending, train):
    model = Restless(ending)
    before = fingerprint(model)
    try:
        assert analyze(model, (2, 3, 12), train=train).output == (2, 4, 10)
    except ShapeError as error:
        assert error.layer == "reshape1"
    assert fingerprint(model) == before
    model.body(torch.ones(2, 5, 12)).sum().backward()


SCRIPTING = [
    lambda model: torch.jit.script(model),
    lambda model: torch.jit.trace(model, torch.ones(1, 4, 12)),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrapped",
    [
        *(SCRIPTING if hasattr(torch.jit, "script") else []),  # torch 2.16 has no TorchScript
        nn.DataParallel,
        lambda model: model.to("meta"),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.requires_grad_(False),
        lambda model: Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=model),
        lambda model: Net(torch.inference_mode()(lambda m, x: m.inner(x)), inner=model),
        lambda model: Net(torch.enable_grad()(lambda m, x: m.inner(x)), inner=model),
        lambda model: Net(torch.autocast("cpu")(lambda m, x: m.inner(x)), inner=model),
    ],
)
def test_wrapped_models(wrapped):
    model = Residual()
    reads, size = measured_reads(model, (1, 4, 12))[6], size_of(model)
    model = wrapped(model)
    for _ in range(3):  # TorchScript optimises after its first runs
        report = analyze(model, (1, 4, 12))
        assert (report.reads([6]), report.params) == ([reads], size)
    assert model.training


def test_inside_inference_mode():
    model = Classifier()
    with torch.inference_mode():
        assert analyze(model, (1, 2, 12)).output == (1, 3)


def test_recording_loads_neither_the_compiler_nor_sympy():
    code = (
        "import sys, convcalc; from tests.readers.torch.test_models import Classifier;"
        "heavy = {'sympy', 'torch._dynamo'} - set(sys.modules);"  # an old torch loads sympy itself
        "convcalc.analyze(Classifier(), (1, 2, 12));"
        "assert heavy and not heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
