"""Random programs of views, copies and in-place writes, against what they really read."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from convcalc import ShapeError, analyze
from tests.capture.models import Net, conv, measured_reads

SHAPE = (2, 4, 8)
CASES = int(os.environ.get("CONVCALC_CASES", 120))

# Each keeps the shape. Some share memory with their argument, and some only if its strides allow.
MOVES = {
    "conv": lambda m, x: m.a(x),
    "tanh": lambda m, x: x.tanh(),
    "shift": lambda m, x: F.pad(x, (2, -2)),
    "clone": lambda m, x: x.clone(),
    "detach": lambda m, x: x.detach(),
    "identity": lambda m, x: m.identity(x),
    "dropout": lambda m, x: F.dropout(x, 0.5, False),
    "contiguous": lambda m, x: x.contiguous(),
    "time outermost": lambda m, x: x.mT.contiguous().mT,
    "channels last": lambda m, x: x[:, :, None].to(memory_format=torch.channels_last)[:, :, 0],
    "image pool": lambda m, x: F.avg_pool2d(x[:, :, None], (1, 3), 1, (0, 1))[:, :, 0],
    "pool": lambda m, x: F.avg_pool1d(x, 3, 1, 1),
    "grouped": lambda m, x: x.reshape(2, 2, 2, 8).flatten(1, 2),
    "flat": lambda m, x: x.flatten(0, 1).view(SHAPE),
    "cat": lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "layer norm": lambda m, x: F.layer_norm(x.mT, (4,)).mT,
    "softmax": lambda m, x: x.softmax(1),
    "zeros": lambda m, x: torch.zeros_like(x),
    "new zeros": lambda m, x: x.new_zeros(SHAPE),
}
PARTS = {
    "all": lambda x: x,
    "transposed": lambda x: x.mT,
    "permuted": lambda x: x.permute(2, 0, 1),
    "early": lambda x: x[..., :5],
    "late": lambda x: x[..., 3:],
    "channel": lambda x: x[:, 1],
    "corner": lambda x: x[:, 2:].mT[:, 1:4],
    "reshaped": lambda x: x.reshape(8, 8),
}
WRITES = {
    "add": lambda target, other: target.add_(other.clone()),
    "copy": lambda target, other: target.copy_(other.clone()),
    "tanh": lambda target, other: target.tanh_(),
}


def program(seed):
    rng, steps, count = random.Random(seed), [], 1
    for _ in range(rng.randint(3, 9)):
        first, second = rng.randrange(count), rng.randrange(count)
        if rng.random() < 0.6:
            steps.append((rng.choice(list(MOVES)), max(first, second)))
            count += 1
        else:
            steps.append((rng.choice(list(WRITES)), first, rng.choice(list(PARTS)), second))
    return steps, rng.randrange(count)


def model_of(steps, result):
    def forward(m, x):
        tensors = [x]
        for name, index, *write in steps:
            if write:
                part, other = PARTS[write[0]], tensors[write[1]]
                WRITES[name](part(tensors[index]), part(other))
            else:
                tensors.append(MOVES[name](m, tensors[index]))
        return tensors[result] + 0

    return Net(forward, a=conv(), identity=torch.nn.Identity())


@pytest.mark.parametrize("seed", range(CASES))
def test_no_read_is_missed_or_invented(seed):
    torch.manual_seed(seed)
    model = model_of(*program(seed))
    try:
        measured = measured_reads(model, SHAPE)
    except RuntimeError:
        with pytest.raises(ShapeError):
            analyze(model, SHAPE, layout="NCL")
        return
    report = analyze(model, SHAPE, layout="NCL")
    if report.rf == [0]:
        assert not any(measured)
        return
    traces = [report.trace([position]) for position in range(SHAPE[-1])]
    for trace, reads in zip(traces, measured, strict=True):
        found = set(trace.positions[0])
        assert found == set(reads) if trace.exact else found >= set(reads), program(seed)
