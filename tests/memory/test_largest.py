"""`solve --largest`, against trying every value, and against real torch."""

import random
from contextlib import suppress

import pytest
import torch
from torch import nn

import convcalc
from benchmarks import measured_memory as measured

NETWORKS = [
    "conv:4,k3 relu maxpool:2 conv:8,k3",
    "conv:4,k4,s4 convt:1,k4,s4 add:from=input",
    "conv:4,k7,s7 convt:1,k7,s7 add:from=input",
    "conv:4,k3,s2,p1 convt:1,k3,s2,p1 add:from=input",
]


@pytest.mark.parametrize("key", ["peak_bytes", "saved_bytes", "macs"])
@pytest.mark.parametrize("line", NETWORKS)
def test_no_larger_size_meets_the_limit(line, key):
    costs = {}
    for size in range(1, 100):
        with suppress(convcalc.ShapeError):
            costs[size] = convcalc.analyze([line], (1, 1, size, size)).get(key)
    for limit in random.Random(key).sample(range(min(costs.values()), costs[max(costs)]), 5):
        wanted = max(size for size, cost in costs.items() if cost <= limit)
        found = convcalc.solve([line], (1, 1, 30, 30), largest="size", expect=f"{key}<={limit}")
        assert found.size == (wanted, wanted)


def test_the_batch_of_a_model_is_the_last_that_torch_holds_in_the_limit():
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(240, 4))
    batch = convcalc.solve(model, ("N", 2, 32), expect="peak_bytes<=1MiB").value
    fits, too_many = (
        measured.peak_bytes(model, [torch.zeros(n, 2, 32)]) for n in (batch, batch + 1)
    )
    assert fits <= 2**20 < too_many


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(9, 8), nn.Parameter(torch.zeros(50, 8))

    def forward(self, ids, mask):
        return (self.table(ids) + self.positions[: ids.size(1)]) * mask[..., None]


def test_a_mask_grows_with_its_sequence_as_far_as_the_model_goes():
    inputs = {"ids": "2,10:long", "mask": "2,10:bool"}
    found = convcalc.solve(Masked(), inputs, largest="size", expect="peak_bytes<=1GiB")
    assert [one.shape for one in found.report.inputs] == [(2, 50), (2, 50)]
    found = convcalc.solve(Masked(), inputs, largest="batch", expect="activations<=100k")
    assert [one.shape for one in found.report.inputs] == [(found.value, 10)] * 2


def test_a_bound_gives_no_answer():
    class Sorted(nn.Linear):
        def forward(self, x):
            return super().forward(x).sort().values

    with pytest.raises(convcalc.SpecError, match="at most"):
        convcalc.solve(Sorted(4, 4), (1, 4), largest="batch", expect="saved_bytes<=1MiB")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("-i N,1,10 --expect macs<=1000 --get batch", 0, "100"),
        ("-i 1,1,10,20 --largest size --expect macs<=800 --get size", 0, "20,40"),
        ("-i 1,1,10,20 --largest H --expect macs<=800", 0, "H = 40 is the largest"),
        ("-i N,1,10 --expect macs<=1005", 0, "at 101, macs is 5 over"),
        ("-i N,1,10 --expect macs<10", 1, "no batch meets macs <10: at 1, macs is 10"),
        ("-i 1,1,10 --expect macs<=1000", 2, "--largest batch"),
        ("-i 1,1,10 --largest batch", 2, "nothing limits"),
        ("-i 1,1,10 --largest batch --expect rf>=3", 2, "upper limit"),
        ("-i 1,1,10 --largest batch --expect params<=9", 2, "at any batch"),
        ("-i 1,1,10 --largest bach --expect macs<=9", 2, "batch"),
        ("--largest batch --expect macs<=9", 2, "give -i or --size"),
    ],
)
def test_the_command(cli, arguments, status, text):
    result = cli("solve", "-l", "conv:1,k1", *arguments.split())
    assert result.returncode == status
    assert text in result.stdout + result.stderr


def tied(period, size):
    layers = f"add:from=x+y,name=m conv:4,k{period},s{period} convt:1,k{period},s{period}"
    return {"inputs": dict.fromkeys("xy", (1, 1, size)), "layers": [layers, "add:from=-1+m"]}


@pytest.mark.parametrize(("size", "limit"), [(256, 100_000), (2560, 3000), (2560, 9000)])
def test_sizes_that_lie_far_apart(size, limit):
    found = convcalc.solve(tied(256, size), largest="size", expect=f"macs<={limit}")
    assert found.value == limit // 8 // 256 * 256  # each step is read 4 times and written 4 times


def test_a_gap_that_was_not_tried_gives_no_answer():
    with pytest.raises(convcalc.SpecError, match="at least 100000 and below"):
        convcalc.solve(tied(100_000, 100_000), largest="size", expect="macs<=1000000")


def test_widths_that_lie_far_apart():
    spec = {"input": [1, 8, 4], "vars": {"w": 256}, "layers": ["conv:w,k1 gn:256"]}
    width = convcalc.solve(spec, largest="w", expect="params<=100000").value
    fits, too_many = (
        measured.weight_bytes(nn.Sequential(nn.Conv1d(8, w, 1), nn.GroupNorm(256, w))) // 4
        for w in (width, width + 256)
    )
    assert fits <= 100_000 < too_many


@pytest.mark.parametrize(
    ("line", "limit", "make"),
    [
        ("conv:8,k=v,s=v", 1100, lambda v: nn.Conv1d(4, 8, v, v)),
        ("conv:8,k=v", 1500, lambda v: nn.Conv1d(4, 8, v)),
    ],
)
def test_a_cost_that_falls(line, limit, make):
    x, spec = torch.zeros(1, 4, 64), {"input": [1, 4, 64], "vars": {"v": 2}, "layers": [line]}
    wanted = max(v for v in range(1, 65) if measured.peak_bytes(make(v), [x]) <= limit)
    assert convcalc.solve(spec, largest="v", expect=f"peak_bytes<={limit}").value == wanted


class Windowed(nn.Linear):
    def forward(self, x):
        if x.size(1) > 64:
            x = nn.functional.pad(x, (0, 0, 0, -x.size(1) % 16)).reshape(-1, 16, 8)
        return (super().forward(x) @ x.mT).softmax(-1) @ x


def test_a_model_that_saves_memory_on_long_inputs():
    model, limit = Windowed(8, 8), 30_000
    peaks = {n: measured.peak_bytes(model, [torch.zeros(1, n, 8)]) for n in range(1, 250)}
    found = convcalc.solve(
        model, (1, 32, 8), layout="NTC", largest="size", expect=f"peak_bytes<={limit}"
    )
    assert peaks[64] > limit
    assert found.value == max(n for n, peak in peaks.items() if peak <= limit)


def test_a_depth_that_ends_at_a_misfit():
    spec = {"input": [1, 1, 64], "vars": {"v": 2}, "layers": [{"type": "conv:k3", "repeat": "v"}]}
    assert convcalc.solve(spec, largest="v", expect="macs<=1M").value == (64 - 1) // 2


def test_a_variable():
    spec = {"input": [1, 10], "vars": {"width": 4}, "layers": ["linear:width"]}
    assert convcalc.solve(spec, largest="width", expect="params<=1000").value == 1000 // 11
