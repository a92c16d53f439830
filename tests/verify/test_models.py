"""--verify on a model's own forward: no false alarm, and nothing confirmed that it did not see."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convcalc import analyze
from convcalc.graph import Output
from convcalc.verify.fields import measure


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.conv = run, nn.Conv1d(4, 4, 3, padding=1)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return self.run(self, x)


def verified(model):
    return analyze(model, input=(1, 4, 32)).verify()


@pytest.mark.parametrize(
    "branch",
    [
        lambda y: (y >= 30).float(),
        lambda y: torch.sign(y + 30),
        lambda y: torch.where(y > 30, y, 0.0),
        lambda y: 1e-12 * torch.nan_to_num(y),
    ],
)
def test_a_branch_that_swallows_nan_is_neither_an_alarm_nor_confirmed(branch):
    verification = verified(Model(lambda self, x: x + branch(self.conv(x))))
    assert verification.agrees
    assert not verification.complete


def test_a_spec_that_swallows_nan_is_no_alarm():
    layers = ["identity:name=x conv:k3,p1 pointwise(add,30) pointwise(sign) add:from=x"]
    verification = analyze(layers, input=(1, 4, 32)).verify()
    assert verification.agrees
    assert not verification.complete


def test_a_model_with_a_generator_of_its_own_is_not_measured():
    verification = verified(
        Model(lambda self, x: x + torch.randn(x.shape, generator=self.generator))
    )
    assert verification.agrees
    assert not verification.measurement.witnesses
    assert not any(row.agrees for row in verification.measurement.figures)
    assert "different results" in verification.measurement.notes[0]


def test_a_model_that_seldom_differs_gives_no_alarm():
    calls = iter(range(10**6))
    verification = verified(Model(lambda self, x: self.conv(x) + (next(calls) % 9 == 8)))
    assert verification.agrees


def test_an_expanded_buffer_is_left_alone():
    model = nn.Conv1d(4, 4, 3)
    model.register_buffer("ids", torch.arange(8).expand(2, -1))
    assert verified(model).complete


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.float64, torch.bfloat16])
def test_the_input_has_the_dtype_that_was_recorded(dtype):
    assert verified(nn.Conv1d(4, 4, 3, dtype=dtype)).complete


def test_a_model_with_no_values_is_not_measured():
    verification = verified(nn.Conv1d(4, 4, 3, device="meta"))
    assert (verification.agrees, verification.complete) == (True, False)


def test_a_layer_is_not_watched_through_a_hook_that_changes_its_result():
    model = Model(lambda self, x: self.conv(x).softmax(2))
    model.conv.register_forward_hook(lambda module, given, y: F.pad(y, (-1, 1)))
    assert verified(model).agrees


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.wave, self.mel = nn.Conv1d(1, 4, 3), nn.Conv1d(5, 4, 3, padding=1)

    def forward(self, wave, mel):
        dry = self.wave(F.pad(wave, (2, 0)))
        return {"dry": dry, "audio": dry + F.interpolate(self.mel(mel), scale_factor=4)}


INPUTS = {"wave": ("N", 1, 64), "mel": ("N", 5, 16)}
SPEC = {
    "inputs": {name: list(shape) for name, shape in INPUTS.items()},
    "layers": [
        "conv:4,k3,causal,from=wave,name=a",
        "conv:4,k3,same,from=mel upsample:4",
        "add:from=a,name=mix",
    ],
    "outputs": {"dry": "a", "audio": "mix"},
}


@pytest.mark.parametrize("kind", ["model", "spec"])
def test_every_output_is_measured_for_every_series(kind):
    verification = (analyze(SPEC) if kind == "spec" else analyze(Vocoder(), INPUTS)).verify()
    assert verification.complete
    rows = verification.measurement.figures
    assert {(row.output, row.input): row.measured for row in rows if "rf" in row.figure} == {
        ("outputs.dry", "wave"): "3",
        ("outputs.audio", "wave"): "3",
        ("outputs.dry", "mel"): "0",
        ("outputs.audio", "mel"): "3",
    }
    (witness,) = verification.measurement.witnesses
    assert " of outputs.audio reads input " in witness
    assert " of mel " in witness


def test_series_grow_together_to_make_room_for_a_field():
    spec = SPEC | {"layers": [*SPEC["layers"], "conv:k3,d50,same,name=wide"]}
    assert analyze(spec | {"outputs": {"audio": "wide"}}).verify().complete


def test_a_wrong_shape_of_a_returned_state_fails():
    network = analyze(nn.GRU(4, 6, batch_first=True), input=(1, 9, 4)).network
    assert not measure(network).disagreements
    sequence, state = network.graph.captured.outputs
    wrong = network.graph.captured._replace(
        outputs=[sequence, Output(state.name, network.input_id)]
    )
    network.graph = network.graph._replace(captured=wrong)
    assert measure(network).disagreements == [("outputs.1", "torch gives 1×1×6, not 1×9×4")]


def test_a_mask_beside_ids_hides_nothing():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.conv = nn.Embedding(9, 4), nn.Conv1d(4, 4, 5, padding=2)

        def forward(self, ids, mask):
            return self.conv((self.embedding(ids) * mask[..., None]).mT)

    inputs = [torch.zeros(1, 20, dtype=torch.long), torch.ones(1, 20, dtype=torch.bool)]
    verification = analyze(Tagger(), inputs).verify()
    assert verification.agrees
    assert {row.measured for row in verification.measurement.figures if "rf" in row.figure} == {"5"}


def test_a_batch_folded_into_time_is_no_alarm():
    layers = ["conv:4,k3,causal permute(2,0,1) flatten(0,1)"]
    assert analyze(layers, input="N,4,16").verify().complete
    model = Model(lambda self, x: self.conv(x).permute(2, 0, 1).flatten(0, 1))
    assert analyze(model, input="N,4,16").verify().agrees
