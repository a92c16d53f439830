"""--verify: it confirms what is right, catches what is wrong, and refuses what would not fit."""

import io
import json
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import convcalc
from convcalc import layers
from convcalc.layers.declare import Fit, State, cannot_rebuild
from convcalc.layers.kinds import Misfit
from convcalc.output import verification as output
from convcalc.output.progress import progress_reporter
from convcalc.verify import memory, verify
from tests.conftest import ROOT


def report_of(source, shape=None, **options):
    try:
        return convcalc.analyze(source, input=shape, **options)
    except convcalc.ShapeError as error:
        return error.report


def verified(source, shape=None, **options):
    return report_of(source, shape, **options).verify()


@pytest.fixture
def plant(monkeypatch):
    """Makes a layer type's rule give `change(fit)`."""

    def planted(name, change=lambda fit: fit, **fields):
        layer = layers.find(name)
        wrong = layer._replace(rule=lambda call, args: change(layer.rule(call, args)), **fields)
        monkeypatch.setitem(layers.BY_NAME, layers.folded(name), wrong)

    return planted


@pytest.mark.parametrize("path", sorted((ROOT / "specs").glob("*.yaml")), ids=lambda p: p.stem)
def test_every_shipped_spec_passes(path):
    verification = convcalc.analyze(path).verify()
    assert verification.disagreements == []
    assert verification.unchecked == []
    assert verification.params[0] == verification.params[1]


def test_a_wrong_shape_rule_fails_once(plant, capsys):
    like_flatten = convcalc.analyze(["flatten"], input=(2, 3, 4)).network.fitted[1].fit
    plant("Tanh", lambda fit: like_flatten)
    verification = verified(["tanh linear:5"], (2, 3, 4))
    assert verification.disagreements == [("tanh1", "output: predicted 2×12, torch gives 2×3×4")]
    assert not verification.agrees
    assert verification.to_dict()["layers"][0]["real"]["output"] == [2, 3, 4]
    output.print_verification(verification)
    assert "✗ torch disagrees" in capsys.readouterr().out


def test_wrong_weights_fail_even_with_the_right_count(plant):
    plant("Linear", lambda fit: fit._replace(weights={**fit.weights, "weight": (3, 5)}))
    message = "weight: predicted 3×5, torch gives 5×3"
    assert verified(["linear:5"], (2, 3)).disagreements == [("linear1", message)]


def test_a_missing_bias_fails(plant):
    plant("Linear", lambda fit: fit._replace(weights={"weight": (5, 3)}))
    messages = [message for _, message in verified(["linear:5"], (2, 3)).disagreements]
    assert "parameter count: predicted 15, torch gives 20" in messages


def test_a_wrong_state_fails(plant):
    plant("GRU", lambda fit: fit._replace(states={"h": State(fit.shape, fit.routes[0])}))
    message = "state h: predicted 7×2×5, torch gives 1×2×5"
    assert verified(["gru:5"], (7, 2, 3)).disagreements == [("gru1", message)]


def test_accepting_what_torch_rejects_fails(monkeypatch):
    lax = layers.find("Softmax")._replace(rule=lambda call, args: Fit(call.shape))
    monkeypatch.setitem(layers.BY_NAME, "softmax", lax)
    ((_, message),) = verified(["Softmax(5)"], (2, 3)).disagreements
    assert "torch raises IndexError" in message


@pytest.mark.parametrize("layer", ["Conv1d(3, 4, 3)", "conv1d:4,k3"])
def test_rejecting_what_torch_accepts_fails(monkeypatch, layer):
    def refuse(call, args):
        raise Misfit("no")

    monkeypatch.setitem(layers.BY_NAME, "conv1d", layers.find("Conv1d")._replace(rule=refuse))
    message = "convcalc rejects it, but torch gives 2×4×6"
    assert verified([layer], (2, 3, 8)).disagreements == [("conv1", message)]


def test_a_layer_that_cannot_be_rebuilt_is_not_confirmed(plant, capsys):
    plant("Linear", torch_form=cannot_rebuild)
    verification = verify(report_of(["linear:5 relu"], (2, 3)).network, field=False)
    assert [layer.agrees for layer in verification.layers] == [None, True]
    assert verification.unchecked == ["linear1"]
    assert verification.params == (20, None)
    output.print_verification(verification)
    assert "1 of 2 layers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "layer", "verdict"),
    [
        ("1,1,8", "conv:k9", "confirmed"),
        ("N,8", "Conv1d(2, 4, 3)", "confirmed"),  # a batch of 2 would fit
        ("N,6", "view(-1, 4)", "confirmed"),
        ("1,1,5", "ZeroPad1d((-2, -3))", "empty"),
        ("1,4,4", "LazyConvTranspose1d(3, 1, groups=2, bias=False)", "quirk"),
        ("5,7", "AdaptiveAvgPool2d(1)", "quirk"),
    ],
)
def test_a_rejection_is_put_to_torch(shape, layer, verdict):
    verification = verified(["relu", layer], shape)
    assert (verification.agrees, verification.rejection.verdict) == (True, verdict)


@pytest.mark.parametrize(
    ("shape", "layers", "train", "rejected"),
    [
        ("3", "sum() Dropout3d()", True, True),
        ("3", "Dropout2d(1.0)", True, False),
        ("2,4,3", "BatchNorm1d(4, eps=0)", True, True),
        ("2,9,5", "LazyInstanceNorm2d()", False, True),
        ("1,1,6", "LPPool1d(2, (3,))", False, True),
        ("1,1,6,6", "MaxPool2d(2, 2**31)", False, True),
        ("1,1,6", "conv:k1,p4611686018427387800,s9223372036854775807", False, True),
        ("1,2,1,1", "Conv2d(2, 2, 1, stride=4025277750, padding=1341759250)", False, True),
        ("1,1,6", "Conv1d(1, 1, 3, dilation=2**62, padding=2**62)", False, True),
        ("1,1,1,1", "ConvTranspose2d(1, 1, 1, stride=2**31)", False, True),
        ("1,1,3,3", "ConvTranspose2d(1, 1, 1, dilation=2**31)", False, True),
        ("2,3,5,5,5,5", "center_crop(3)", False, False),
    ],
)
def test_rare_cases_that_long_random_runs_found(shape, layers, train, rejected):
    verification = verified([layers], shape, train=train)
    assert verification.agrees
    assert (verification.rejection and verification.rejection.verdict) == (
        "confirmed" if rejected else None
    )


def test_shared_weights_count_once():
    spec = [{"type": "conv:k3", "name": "a"}, {"type": "conv:k3,d2", "shares": "a"}]
    verification = verified(spec, (1, 4, 20))
    assert (verification.agrees, verification.params) == (True, (52, 52))
    spec[1]["type"] = "conv:k5"
    assert verified(spec, (1, 4, 20)).rejection.verdict == "confirmed"


def test_the_callers_torch_is_left_alone():
    state = torch.get_rng_state()
    with torch.device("meta"):
        assert verified(["conv:4,k3 dropout"], "N,1,9", train=True).agrees
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("shape", "layer", "fix"),
    [
        ("4096,3,1024,1024", "conv:64,k3", "smaller batch or input"),
        ("1,200000,8", "attention:2,batch_first,causal", "smaller input"),
        ("1,100000", "linear:100000", "narrower"),
        ("1,8", "Linear(1000000, 1000000)", "fix that layer first"),
    ],
)
def test_what_would_not_fit_is_refused(shape, layer, fix):
    with pytest.raises(convcalc.SpecError, match="GiB") as caught:
        verified([layer], shape)
    assert fix in caught.value.fix
    assert memory.VARIABLE in caught.value.fix


@pytest.mark.parametrize(
    ("allowed", "error"), [("0.001", "GiB"), ("0.5", None), ("lots", "number")]
)
def test_the_allowance_can_be_set(monkeypatch, allowed, error):
    monkeypatch.setenv(memory.VARIABLE, allowed)
    with pytest.raises(convcalc.SpecError, match=error) if error else nullcontext():
        assert verified(["relu"], (1, 1, 1000, 1000)).agrees


def test_depth_costs_no_memory():
    needed = [memory.peak(report_of(["relu"] * depth, "1,8,99").network)[0] for depth in (2, 200)]
    assert needed[0] == needed[1]


def test_missing_torch_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(convcalc.SpecError) as caught:
        verified(["relu"], (1, 3))
    assert "pip install torch" in caught.value.fix


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_once_it_is_slow(monkeypatch, terminal):
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    stream.isatty = lambda: terminal
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys, "stderr", stream)
    now = [100]
    monkeypatch.setattr("convcalc.output.progress.monotonic", lambda: now[0])
    with progress_reporter() as progress:
        step = partial(progress, "running layers", total=4)
        step(done=1)
        now[0] += 1
        step(done=2)
    shown = stream.buffer.getvalue().decode()
    assert "1/4" not in shown
    assert ("running layers 2/4" in shown and shown.endswith(" " * 59 + "\r")) == terminal


def test_the_command_shows_both_sides_and_no_warning_of_torchs(cli):
    # torch warns about 'same' with an even kernel, and about dropout in a single layer.
    layers = "conv:4,k4,same transpose(1,2) lstm:5,batch_first,dropout=0.5"
    result = cli("-i", "N,3,9", "-l", layers, "--verify")
    assert result.returncode == 0
    assert "Warning" not in result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["conv1", "2×4×9", "2×4×9", "52", "52", "✓"] in rows
    assert [".c", "1×2×5", "1×2×5", "✓"] in rows


def test_the_command_confirms_a_rejection_in_json(cli):
    result = cli("-i", "1,3,9", "-l", "Conv1d(4, 4, 3)", "--verify", "--format", "json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["verify"]["rejection"]["verdict"] == "confirmed"


def test_the_table_says_that_torch_accepts_what_is_refused_on_purpose(cli):
    result = cli("-i", "8,8", "-l", "AdaptiveAvgPool2d(1)", "--verify")
    assert ["rejected", "accepted", "?"] in [
        line.split()[1:] for line in result.stdout.splitlines()
    ]
