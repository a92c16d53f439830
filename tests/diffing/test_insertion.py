"""One edit to a random network is one row, with the figures that it changed and no others."""

import os
import random
from itertools import pairwise

import pytest
import torch
from torch import nn

import convcalc

CASES = int(os.environ.get("CONVCALC_CASES", 150))
KEEP_SIZE = ["conv:4,k3,same", "conv:4,k3,causal", "conv:4,k3,same,d2", "relu", "gelu", "batchnorm"]
OTHERS = ["conv:6,k3", "conv:4,k2,s2", "maxpool:2", "upsample:2", "instancenorm", "conv:8,k1"]
FIGURES = """output rf rf_min local_rf jump start lookahead causal params macs activations"""


def drawn(rng):
    """Few kinds of layer, so that many are alike, some of them inside a skip."""
    parts = []
    for _ in range(rng.randint(1, 6)):
        if rng.random() < 0.4:
            parts.append(["conv:4,k1", *rng.choices(KEEP_SIZE, k=rng.randint(1, 4))])
        else:
            parts.append([rng.choice(KEEP_SIZE + OTHERS)])
    return parts


def report(parts, skips):
    layers = []
    for part, skip in zip(parts, skips, strict=True):
        layers += [*part, f"add:from=-{len(part)}"] if skip else part
    return convcalc.analyze(layers, (1, 4, 1024), layout="NCL")


@pytest.mark.parametrize("seed", range(CASES))
def test_an_inserted_layer_is_one_row(seed):
    rng = random.Random(seed)
    parts = drawn(rng)
    skips = [len(part) > 1 for part in parts]
    old = report(parts, skips)
    at = rng.randrange(len(parts))
    if skips[at]:
        layer = rng.choice(KEEP_SIZE)
        parts[at].insert(rng.randint(1, len(parts[at])), layer)
    else:
        layer = rng.choice(KEEP_SIZE + OTHERS)
        parts[at].insert(rng.randint(0, 1), layer)
    new = report(parts, skips)
    kind = convcalc.analyze([layer], (1, 4, 8))[0].type

    added, removed = convcalc.diff(old, new), convcalc.diff(new, old)
    assert [(one.change, one.new.type) for one in added.layers] == [("added", kind)]
    assert [(one.change, one.old.type) for one in removed.layers] == [("removed", kind)]
    shown = {one.key for one in added.figures}
    before, after = old.to_dict(), new.to_dict()
    assert shown & set(FIGURES.split()) == {k for k in FIGURES.split() if before[k] != after[k]}
    assert [key for key in shown - {"global_from"} if before[key] == after[key]] == []
    # Only a new layer that mixes an axis can be the first to do so; its name alone may shift.
    assert "global_from" not in shown or layer == "instancenorm"
    assert not convcalc.diff(new, new).differs


@pytest.mark.parametrize("seed", range(8))
def test_a_module_inserted_into_a_sequential_changes_what_torch_measures(seed):
    rng = random.Random(seed)
    makers = [nn.ReLU, lambda: nn.Conv1d(2, 2, 3), lambda: nn.Conv1d(2, 2, 3, 2), nn.PReLU]
    layers = [rng.choice(makers)() for _ in range(rng.randint(2, 5))]
    longer = list(layers)
    longer.insert(rng.randint(0, len(layers)), inserted := rng.choice(makers)())
    models, x = [nn.Sequential(*layers), nn.Sequential(*longer)], torch.zeros(1, 2, 200)
    result = convcalc.diff(*models, input=x.shape).to_dict()
    assert [(one["change"], one["new"]["type"]) for one in result["layers"]] == [
        ("added", type(inserted).__name__)
    ]
    shown = {one["key"]: [one["old"], one["new"]] for one in result["figures"]}
    for key, measured in {
        "output": [list(model(x).shape) for model in models],
        "params": [sum(p.numel() for p in model.parameters()) for model in models],
    }.items():
        assert shown.get(key) == (measured if measured[0] != measured[1] else None)


def test_edits_far_apart_among_thousands_of_equal_layers():
    old = ["conv:2,k1", "relu"] * 1500
    new = list(old)
    new[2900], new[1001] = "conv:2,k3,same", "gelu"
    del new[2001]
    new.insert(10, "batchnorm")
    result = convcalc.diff(old, new, input=(1, 2, 8))
    assert [(one.change, (one.new or one.old).type) for one in result.layers] == [
        ("added", "BatchNorm1d"),
        ("changed", "GELU"),
        ("removed", "ReLU"),
        ("changed", "Conv1d"),
    ]


@pytest.mark.parametrize("counts", [(1, 900), (900, 1), (800, 2400)])
def test_unrelated_networks_list_every_layer_once_and_in_order(counts):
    old, new = ["relu"] * counts[0], ["conv:2,k1"] * counts[1]
    result = convcalc.diff(old, new, input=(1, 2, 8), only="layers")
    for side, count in zip(("old", "new"), counts, strict=True):
        rows = [row for one in result.layers if (row := getattr(one, side)) and row.kind == "layer"]
        assert len(rows) == count
        assert all(a.tensor.node < b.tensor.node for a, b in pairwise(rows))
