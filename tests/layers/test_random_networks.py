"""Random graphs of every layer type, against torch built from the same text."""

import os
import re
from collections import Counter
from random import Random

import pytest
import torch

import convcalc
from convcalc.layers import FAMILIES
from convcalc.layers.kinds import Quirk
from convcalc.verify import verify
from tests.layers.oracle.drawing import DRAWERS, Draw
from tests.layers.oracle.networks import RandomNetwork

CASES = int(os.environ.get("CONVCALC_CASES", 2000))


def listed_quirk(step, network, rejection):
    """Well-formed layers that torch lets pass and convcalc does not. docs/verify.md lists them."""
    if step.type.startswith("Embedding"):
        return any("Pool" in other.type or "Dropout" in other.type for other in network.steps)
    if step.type.startswith("LazyConvTranspose"):
        return "multiple of groups" in str(rejection)
    any_rank = step.type in ("AdaptiveAvgPool2d", "AdaptiveAvgPool3d")
    return any_rank or "circular" in step.text.lower()


def judged(network):
    """How the network ended, once everything up to there is known to match torch."""
    rejection = None
    try:
        report = convcalc.analyze(network.spec)
    except convcalc.ShapeError as error:
        report, rejection = error.report, error.report.network.rejection
    except convcalc.SpecError as error:
        if "needs the batch size" in error.problem:
            assert "N" in network.spec["input"]
            return "needs the batch size"
        if "cannot tell" in error.problem:
            assert any(step.type == "LocalResponseNorm" for step in network.steps)
            return "cannot tell"
        assert any(step.junk for step in network.steps), error
        return "malformed"
    for row, step in zip(report.layers, network.steps, strict=False):
        assert step.error is None, f"accepted {step.text}, torch: {step.error!r}"
        assert tuple(row.output) == step.output, step.text
        assert {key: tuple(shape) for key, shape in row.state.items()} == step.states
        assert {key: tuple(shape) for key, shape in row.weights.items()} == step.weights
    verification = verify(report.network, field=False)
    assert verification.disagreements == [], verification.disagreements
    assert verification.unchecked == []
    if rejection is None:
        return "accepted"
    step = network.steps[rejection.index - 1]
    if step.error:
        return "rejected"
    if 0 in step.output:
        return "empty"
    assert isinstance(rejection.misfit, Quirk), f"torch takes {step.text}: {rejection}"
    assert step.junk or listed_quirk(step, network, rejection), (
        f"torch takes {step.text}: {rejection}"
    )
    return "malformed" if step.junk else "quirk"


def test_random_networks_match_torch():
    torch.set_num_threads(1)
    endings, accepted, layers = Counter(), set(), 0
    for seed in range(CASES):
        network = RandomNetwork(seed)
        try:
            ending = judged(network)
        except Exception as error:
            # The rules follow today's torch, in which these have gained arguments and checks.
            changed = re.search(r"(Batch|Instance|Group)Norm|LPPool", str(network.spec))
            if changed and torch.__version__ < "2.13":
                continue
            raise AssertionError(f"seed {seed}: {network.spec}") from error
        endings[ending] += 1
        layers += len(network.steps)
        accepted |= {step.type for step in network.steps if ending == "accepted"}
    print(f"{CASES:,} networks, {layers:,} layers: {dict(endings.most_common())}")
    assert accepted == set(DRAWERS) or torch.__version__ < "2.13"
    assert min(endings["accepted"], endings["rejected"]) > CASES / 4


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "Tensor operations"])
def test_every_type_and_argument_is_drawn(family):
    draw = Draw(Random(0))
    for layer in FAMILIES[family]:
        if not layer.variants:
            drawn = [DRAWERS[layer.name](draw, layer.name, (2, 4, 6, 6)) for _ in range(50)]
            assert set().union(*drawn) == {param.name for param in layer.params}, layer.name
