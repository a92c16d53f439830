"""Multiply-accumulates against torch's own counter, which counts each as two operations."""

from random import Random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import convcalc
from tests.oracle.drawing import DRAWERS, INPUTS, RANKS, Draw
from tests.oracle.networks import one_line
from tests.oracle.running import run

COUNTED = [
    *(f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)),
    *("Linear", "RNN", "GRU", "LSTM"),
    *("MultiheadAttention", "TransformerEncoderLayer", "TransformerDecoderLayer"),
]


def counted_by_torch(text, inputs):
    # The counter sees only plain matrix products, which train mode and these switches bring out.
    unfused = torch.backends.mkldnn.flags(enabled=False)
    with unfused, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run(text, inputs, train=True)
    return counter.get_total_flops()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COUNTED)
def test_macs_are_half_of_torchs_flops(name):
    draw, compared = Draw(Random(name)), 0
    while compared < 12:
        shape = [draw.int(2, 8) for _ in range(draw.of(*RANKS[name]))]
        arguments = DRAWERS[name](draw, name, shape)
        layer = {"type": one_line(name, arguments, 0)}
        inputs = [torch.ones(shape)]
        if INPUTS[name] == (2,):  # a memory of another length
            axis = -2 if arguments.get("batch_first") else 0
            layer["from"] = ["input", -1]
            inputs.append(inputs[0].narrow(axis, 1, shape[axis] - 1))
        memory = [f"slice({axis}, 1)"] if "from" in layer else []
        try:
            report = convcalc.analyze([*memory, layer], input=shape, train=True)
        except convcalc.ShapeError:
            continue
        assert 2 * report.macs == counted_by_torch(layer["type"], inputs), (shape, layer)
        compared += 1
