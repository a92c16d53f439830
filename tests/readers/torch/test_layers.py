"""The layer types that models need, as a spec writes them, against real torch."""

import pytest
import torch
import torch.nn.functional as F

from convcalc import ShapeError, analyze
from convcalc.layers import captured
from convcalc.readers.torch import load_model
from convcalc.writers import convert

SHAPE = (2, 4, 6)
ONES = torch.ones


def merged(kind, *shapes):
    constants = [{"type": f"constant{shape}", "name": f"c{n}"} for n, shape in enumerate(shapes)]
    return [*constants, {"type": kind, "from": ["input", *(c["name"] for c in constants)]}]


CASES = [
    (["pointwise(pow, 2)"], lambda x: x**2),
    (["pointwise(clamp, 0.2, 0.7)"], lambda x: x.clamp(0.2, 0.7)),
    (merged("pointwise(maximum)", (3, 1, 1, 1)), lambda x: x.maximum(ONES(3, 1, 1, 1))),
    (["statistic(var, 1, correction=0)"], lambda x: x.var(1, correction=0)),
    (["statistic(vector_norm, (1, 2), True, ord=1)"], lambda x: x.norm(1, (1, 2), True)),
    (["statistic(logsumexp)"], lambda x: x.logsumexp((0, 1, 2))),
    (["frames(1, 3)"], lambda x: x.unfold(1, 3, 1)),
    (["frames(2, 7)"], lambda x: x.unfold(2, 7, 1)),
    (["precomputed(5)"], lambda x: x.unsqueeze(-1).repeat(1, 1, 1, 5) @ ONES(5)),
    (["cumsum(-1)"], lambda x: x.cumsum(-1)),
    (merged("matmul", (5, 1, 6, 3)), lambda x: x @ ONES(5, 1, 6, 3)),
    (merged("matmul", (6,)), lambda x: x @ ONES(6)),
    (merged("matmul", (4, 3)), lambda x: x @ ONES(4, 3)),
    (
        merged("sdpa", (2, 7, 6), (2, 7, 3)),
        lambda x: F.scaled_dot_product_attention(x, ONES(2, 7, 6), ONES(2, 7, 3)),
    ),
    (
        merged("sdpa", (2, 7, 5), (2, 7, 3)),
        lambda x: F.scaled_dot_product_attention(x, ONES(2, 7, 5), ONES(2, 7, 3)),
    ),
    (
        merged("convolve:s2,p1,g2", (6, 2, 3), (6,)),
        lambda x: F.conv1d(x, ONES(6, 2, 3), ONES(6), 2, 1, groups=2),
    ),
    (
        merged("convolve:s2,transposed,op1", (4, 3, 3)),
        lambda x: F.conv_transpose1d(x, ONES(4, 3, 3), stride=2, output_padding=1),
    ),
    (merged("convolve", (6, 3, 3)), lambda x: F.conv1d(x, ONES(6, 3, 3))),
    (merged("convolve", (6, 4, 3), (5,)), lambda x: F.conv1d(x, ONES(6, 4, 3), ONES(5))),
    (["pointwise(exp, 2)"], lambda x: x.exp(2)),
    (["pointwise(maximum, 2)"], lambda x: x.maximum(2)),
]


@pytest.mark.parametrize(("layers", "function"), CASES)
def test_shapes_rejections_and_torch_forms(layers, function, tmp_path):
    x = torch.rand(SHAPE)
    try:
        expected = function(x)
    except (RuntimeError, TypeError):
        with pytest.raises(ShapeError):
            analyze(layers, SHAPE)
        return
    assert analyze(layers, SHAPE).output == tuple(expected.shape)
    file = tmp_path / "made.py"
    file.write_text(convert({"name": "Made", "layers": layers}, "torch", SHAPE))
    torch.testing.assert_close(load_model(f"{file}:Made").module(x), expected)


@pytest.mark.parametrize(("name", "operands"), captured.FUNCTIONS.items())
def test_each_pointwise_function_is_pointwise_in_torch(name, operands):
    tensors = [torch.rand(5) + 0.5 for _ in range(operands)]
    alone = [getattr(torch, name)(*(tensor[index] for tensor in tensors)) for index in range(5)]
    torch.testing.assert_close(getattr(torch, name)(*tensors), torch.stack(alone))
