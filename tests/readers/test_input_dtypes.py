"""The dtype that a spec gives an input is held against its layers, as torch does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convcalc

SHAPE = (2, 3, 8)
INTEGERS = ["int64", "int32", "int16", "uint8", "bool"]
NETWORKS = {
    "conv:4,k3": nn.Conv1d(3, 4, 3),
    "linear:4": nn.Linear(8, 4),
    "GRU(8, 4)": nn.GRU(8, 4),
    "BatchNorm1d(3)": nn.BatchNorm1d(3),
    "LayerNorm(8)": nn.LayerNorm(8),
    "embedding:4,3": nn.Embedding(4, 3),
    "Flatten() embedding:4,3": nn.Sequential(nn.Flatten(), nn.Embedding(4, 3)),
    "ZeroPad1d(1) conv:4,k3": nn.Sequential(nn.ZeroPad1d(1), nn.Conv1d(3, 4, 3)),
    "sigmoid conv:4,k3": nn.Sequential(nn.Sigmoid(), nn.Conv1d(3, 4, 3)),
    "pointwise(sin) linear:4": lambda x: F.linear(x.sin(), torch.ones(4, 8)),
    "cumsum(2) embedding:4,3": lambda x: F.embedding(x.cumsum(2), torch.ones(4, 3)),
    "cumsum(2) linear:4": lambda x: F.linear(x.cumsum(2), torch.ones(4, 8)),
}


def succeeds(call, refusal):
    try:
        call()
    except refusal:
        return False
    return True


@pytest.mark.parametrize("dtype", ["float32", *INTEGERS])
@pytest.mark.parametrize("layers", NETWORKS)
def test_a_dtype_is_refused_where_torch_rejects_it(layers, dtype):
    x = torch.zeros(SHAPE, dtype=getattr(torch, dtype))
    real = succeeds(lambda: NETWORKS[layers](x), (RuntimeError, ValueError))
    assert succeeds(lambda: convcalc.analyze([layers], x), convcalc.SpecError) == real


def by_rank_and_arguments():
    for rank, linear in enumerate(["linear", "bilinear", "trilinear"], 1):
        for module in (
            f"MaxPool{rank}d(2)",
            f"MaxPool{rank}d(2, return_indices=True)",
            f"AvgPool{rank}d(2)",
            f"LPPool{rank}d(2, 2)",
            f"LPPool{rank}d(float('inf'), 2)",
            *(f"{mode}Pad{rank}d(1)" for mode in ("Zero", "Reflection", "Replication", "Circular")),
            *(f"Upsample(8, mode={mode!r})" for mode in ("nearest", "area", linear)),
        ):
            yield module, rank
    yield from [("Upsample(8, mode='bicubic')", 2), ("Unfold(2)", 2), ("Fold(3, 2)", 1)]


@pytest.mark.parametrize(("module", "rank"), list(by_rank_and_arguments()))
def test_the_rank_and_the_arguments_decide_which_integers_pass(module, rank):
    for dtype in INTEGERS:
        x = torch.ones((1, 4, *[4] * rank), dtype=getattr(torch, dtype))
        real = succeeds(partial(eval(f"nn.{module}"), x), RuntimeError)
        assert succeeds(partial(convcalc.analyze, [module], x), convcalc.SpecError) == real, dtype


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_merge_promotes_its_inputs(dtype):
    x, mask = torch.zeros(SHAPE, dtype=getattr(torch, dtype)), torch.ones(SHAPE, dtype=torch.bool)
    real = succeeds(lambda: nn.Linear(8, 4)(mask * x), RuntimeError)
    layers, inputs = ["mul:from=x linear:4"], {"mask": mask, "x": x}
    assert succeeds(lambda: convcalc.analyze(layers, inputs), convcalc.SpecError) == real


def test_a_model_may_cast_its_input():
    class Casting(nn.Conv1d):
        def forward(self, x):
            return super().forward(x.float())

    model, x = Casting(3, 4, 3), torch.zeros(SHAPE, dtype=torch.uint8)
    assert convcalc.analyze(model, x).output == model(x).shape


@pytest.mark.parametrize("command", ["show", "solve"])
@pytest.mark.parametrize(
    ("shape", "layer", "message"),
    [
        ("N,3,8:long", "conv:4,k3", "conv1 (Conv1d): got int64, but needs floats"),
        ("N,8:float", "embedding:4,3", "got float32, but needs token ids"),
    ],
)
def test_the_command_names_the_layer(cli, command, shape, layer, message):
    result = cli(command, "-i", shape, "-l", layer)
    assert (result.returncode, message in result.stderr) == (2, True)
