"""The smallest value of a variable."""

import random

import pytest
import torch
from torch import nn

import convcalc
from tests.solver.networks import seeds


@pytest.mark.parametrize("seed", seeds(60))
def test_the_value_is_the_smallest_for_which_torch_gives_the_output(seed):
    rng = random.Random(seed)
    size, wanted = rng.randint(5, 60), rng.randint(1, 8)
    settings = {"kernel_size": rng.randint(1, 5), "stride": 2, "padding": 1, "dilation": 1}
    # A value that both pads and strides is neither good nor bad in any order.
    unknown = rng.sample(sorted(settings), rng.randint(1, 2))

    def length(value):
        conv = settings | dict.fromkeys(unknown, value)
        try:
            return (
                nn.Conv1d(1, 1, **conv)(torch.ones(1, 1, size)).shape[-1]
                if value or (unknown == ["padding"])
                else None
            )
        except RuntimeError:
            return None

    arguments = ", ".join(f"{k}={'v' if k in unknown else v}" for k, v in settings.items())
    spec = {"input": [1, 1, size], "vars": {"v": 1}, "layers": [f"Conv1d(1, 1, {arguments})"]}
    solution = convcalc.solve(spec, variable="v", expect=f"output=1,1,{wanted}", within="0..70")
    assert solution.value == next((v for v in range(71) if length(v) == wanted), None)
    assert solution.range == [0, 70 if solution.value is None else solution.value]


def test_a_value_between_two_that_fail_is_found():
    layers = ["conv:k=1+(?%7==5)*98+(?>=64)*98"]
    assert convcalc.solve(layers, size=200, expect="rf>=99").value == 5


def test_the_depth_of_a_tcn():
    # Its field is 1 + 4·(2**depth - 1).
    solution = convcalc.solve("specs/tcn.yaml", variable="depth", expect={"rf": ">= 1000"})
    assert (solution.value, solution.report.rf) == (8, [1021])
    assert (solution.get("depth"), solution.get("rf"), solution.history) == (8, [1021], [1020])
    assert solution.to_dict()["network"]["rf"] == [1021]


def test_with_no_expectation_the_network_only_has_to_fit():
    assert convcalc.solve(["conv:6,k5 flatten Linear(?,10)"], (1, 1, 12, 12)).value == 384


def test_the_features_of_a_linear_are_found_however_many_they_are():
    features = nn.Conv2d(3, 64, 3)(torch.ones(1, 3, 100, 100)).numel()
    solution = convcalc.solve(["conv:64,k3 flatten Linear(?,10)"], (1, 3, 100, 100))
    assert (solution.value, solution.range) == (features, [features, features])


def test_a_value_that_also_changes_the_features_is_searched_for():
    # At 1 the Linear asks for 11 features, but a kernel of k leaves 12 - k.
    assert convcalc.solve(["conv:k? flatten Linear(?,10)"], (1, 1, 11)).value == 6


def test_a_field_needs_no_input():
    solution = convcalc.solve(["conv:k3,s2 conv:k?"], expect="rf>=10")
    assert (solution.value, solution.report.rf, solution.size) == (5, [11], [None])


@pytest.mark.parametrize(
    ("layers", "expect"), [("conv:k?", "macs>=100"), ("conv:k3 flatten Linear(?,10)", None)]
)
def test_what_depends_on_the_input_needs_one(layers, expect):
    with pytest.raises(convcalc.SpecError, match="input"):
        convcalc.solve([layers], expect=expect)


def test_a_search_ends_before_its_streams_grow_long():
    solution = convcalc.solve("specs/tcn.yaml", variable="depth", expect="latency>=2")
    assert not solution.solved and solution.range[1] < 13


def test_a_wanted_output_counts_as_an_expectation():
    assert convcalc.solve(["conv:k5,p?"], size=(28, 28), output=(28, 28)).value == 2


def test_the_search_stops_at_a_limit_and_says_so():
    solution = convcalc.solve("specs/tcn.yaml", variable="depth", expect="jump>=2")
    assert not solution.solved and solution.range[1] < 100
    assert f"from 0 to {solution.range[1]}" in solution.error.problem
