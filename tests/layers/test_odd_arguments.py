"""No value of any argument ends in anything but a report or one of our own errors."""

import os
from random import Random

import pytest

import convcalc
from convcalc.layers import FAMILIES
from tests.layers.oracle.drawing import DRAWERS, INPUTS, RANKS, Draw
from tests.layers.oracle.networks import JUNK, one_line

HUGE = 2**63 - 1
ODD = [
    *JUNK,
    HUGE,
    -HUGE,
    10**9,
    1e18,
    1e-300,
    (HUGE, HUGE),
    (1e18, 0.5),
    (1,) * 16,
    "N",
    ("N",) * 2,
]
# A sample of the values for each argument; a long run takes them all.
VALUES = min(len(ODD), int(os.environ.get("CONVCALC_CASES", 2000)) // 200)


def odd_specs(layer):
    draw = Draw(Random(layer.name))
    for param in layer.params:
        for value in draw.rng.sample(ODD, VALUES):
            shape = [draw.of(1, 4, 6, 6) for _ in range(draw.of(*RANKS[layer.name]))]
            shape[0] = draw.of("N", 2)
            arguments = DRAWERS[layer.name](draw, layer.name, shape) | {param.name: value}
            entry = {"type": one_line(layer.name, arguments, 0)}
            if INPUTS[layer.name][0] > 1:
                entry["from"] = ["input", "input"]
            yield {"input": shape, "train": draw.flag(), "layers": [entry]}


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "Tensor operations"])
def test_odd_values_get_a_report_or_an_error(family):
    specs = [spec for layer in FAMILIES[family] if not layer.variants for spec in odd_specs(layer)]
    for spec in specs:
        try:
            assert convcalc.analyze(spec).to_dict()["layers"]
        except convcalc.Error as error:
            assert error.problem
        except Exception as error:
            raise AssertionError(spec) from error
    assert specs
