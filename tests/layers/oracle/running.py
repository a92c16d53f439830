"""Runs a layer's one-line text in real torch."""

import ast
import operator
from functools import reduce

import torch
from torch import nn
from torch.nn import functional as F


def parsed(text):
    call = ast.parse(text, mode="eval").body
    value = lambda node: "N" if isinstance(node, ast.Name) else _literal(node, value)  # noqa: E731
    return call.func.id, list(map(value, call.args)), {k.arg: value(k.value) for k in call.keywords}


def _literal(node, value):
    return tuple(map(value, node.elts)) if isinstance(node, ast.Tuple) else ast.literal_eval(node)


def _along(x, dim, wanted):
    return x.movedim(dim, 0)[wanted].movedim(0, dim)


def _centre(x, sizes):
    assert x.dim() >= 3
    sizes = (sizes,) * (x.dim() - 2) if isinstance(sizes, int) else sizes
    for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), start=2):
        assert 0 <= new <= old
        x = _along(x, axis, slice((old - new) // 2, (old - new) // 2 + new))
    return x


def _pad_like(x, like):
    assert x.dim() >= 3
    gaps = [new - old for old, new in zip(x.shape[2:], like.shape[2:], strict=True)]
    assert min(gaps) >= 0
    return F.pad(x, [side for gap in reversed(gaps) for side in (gap // 2, gap - gap // 2)])


def _crop(x, left=0, right=0, dim=-1):
    assert left >= 0 and right >= 0
    return _along(x, dim, slice(left, max(x.shape[dim] - right, 0)))


def _reduction(function):
    return lambda x, dim=None, keepdim=False: function(
        x, dim=() if dim is None else dim, keepdim=keepdim
    )


def _folded(function):
    return lambda *inputs: reduce(function, inputs)


FUNCTIONS = {
    "add": _folded(operator.add),
    "sub": _folded(operator.sub),
    "mul": _folded(operator.mul),
    "div": _folded(operator.truediv),
    "cat": lambda *inputs, dim=1: torch.cat(inputs, dim),
    "expand": lambda x, sizes: x.expand(sizes),
    "constant": lambda shape, value=1: torch.ones(shape) * value,
    "Parameter": lambda shape: nn.Parameter(torch.ones(shape)),
    "transpose": torch.transpose,
    "permute": lambda x, dims: x.permute(dims),
    "reshape": lambda x, shape: x.reshape(shape),
    "squeeze": lambda x, dim=None: x.squeeze() if dim is None else x.squeeze(dim),
    "unsqueeze": torch.unsqueeze,
    "mean": _reduction(torch.mean),
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "pad": F.pad,
    "slice": lambda x, dim, start=None, stop=None, step=1: _along(x, dim, slice(start, stop, step)),
    "crop": _crop,
    "select": lambda x, dim, index=-1: x.select(dim, index),
    "center_crop": lambda x, size: _centre(x, size),
    "crop_like": lambda x, like: _centre(x, like.shape[2:]),
    "pad_like": _pad_like,
    "resize_like": lambda x, like, **options: F.interpolate(x, like.shape[2:], **options),
}


def _padded_conv(kind, args, keywords, x):
    """Causal and TensorFlow padding by their definitions."""
    conv = kind(*args, **keywords | {"padding": 0})
    rank = conv.weight.dim() - 2 if conv.in_channels else int(kind.__name__[-2])
    spread = lambda value: value * rank if len(value) == 1 else value  # noqa: E731
    settings = conv.kernel_size, spread(conv.stride), spread(conv.dilation)
    amounts = []
    for size, kernel, stride, dilation in zip(x.shape[-rank:], *settings, strict=True):
        total = dilation * (kernel - 1)
        if keywords["padding"] == "tf_same":
            total = max((-(-size // stride) - 1) * stride + total + 1 - size, 0)
        causal = keywords["padding"] == "causal" and not amounts
        amounts[:0] = (total, 0) if causal else (total // 2, total - total // 2)
    mode, conv.padding_mode = conv.padding_mode, "zeros"
    return conv, F.pad(x, amounts, "constant" if mode == "zeros" else mode)


def _tf_same(kind, args, keywords, x):
    """A pool or a transposed convolution, by TensorFlow's definition of its output's size."""
    module, rank = kind(*args, **keywords | {"padding": 0}), int(kind.__name__[-2])
    spread = lambda v: [v] * rank if isinstance(v, int) else [*v] * (rank if len(v) == 1 else 1)  # noqa: E731
    window = module.kernel_size, module.stride or module.kernel_size, getattr(module, "dilation", 1)
    amounts, transposed = [], "Transpose" in kind.__name__
    for size, kernel, stride, dilation in zip(x.shape[-rank:], *map(spread, window), strict=True):
        span = dilation * (kernel - 1) + 1
        total = (
            span - stride if transposed else max((-(-size // stride) - 1) * stride + span - size, 0)
        )
        amounts[:0] = max(total, 0) // 2, total - max(total, 0) // 2
    if not transposed:
        return module, F.pad(x, amounts)
    assert not any(module.output_padding)
    module.register_forward_hook(lambda _, inputs, y: F.pad(y, [-side for side in amounts]))
    return module, x


def _module(name, args, keywords, inputs):
    for mask in ("causal", "window", "chunk"):  # a mask changes no shape
        keywords.pop(mask, None)
    if keywords.get("padding") == "tf_same" and ("Pool" in name or "Transpose" in name):
        module, padded = _tf_same(getattr(nn, name), args, keywords, inputs[0])
        return module, [padded]
    if name.startswith("MaxUnpool"):
        unpool, (x, before) = getattr(nn, name)(*args, **keywords), inputs
        window = unpool.kernel_size, unpool.stride, unpool.padding
        indices = getattr(F, f"max_pool{name[-2:]}")(before, *window, return_indices=True)[1]
        return unpool, [x, indices, before.shape[-int(name[-2]) :]]
    if name == "LSTMCell" and inputs[1:]:
        inputs = [inputs[0], tuple(inputs[1:])]
    if keywords.get("padding") in ("causal", "tf_same"):
        conv, padded = _padded_conv(getattr(nn, name), args, keywords, inputs[0])
        return conv, [padded]
    return getattr(nn, name)(*args, **keywords), inputs * (1 + 2 * (name == "MultiheadAttention"))


def run(text, inputs, train=False, batch=None):
    """The output, the recurrent states and the weights' shapes. Raises what torch raises."""
    name, args, keywords = parsed(text)
    inputs = [tensor.clone() for tensor in inputs]
    if name in FUNCTIONS:
        for key, value in keywords.items():
            if isinstance(value, tuple):
                keywords[key] = tuple(batch if size == "N" else size for size in value)
        output = FUNCTIONS[name](*inputs, *args, **keywords)
        weights = {"weight": tuple(output.shape)} if name == "Parameter" else {}
        return output.detach(), {}, weights
    module, inputs = _module(name, args, keywords, inputs)
    if name.startswith("Embedding"):
        inputs = [torch.zeros_like(inputs[0])]
    with torch.no_grad():
        result = module.train(train)(*inputs)
    output, rest = result if isinstance(result, tuple) else (result, None)
    states = {}
    if isinstance(module, nn.RNNBase):
        states = dict(zip("hc", rest if name == "LSTM" else [rest], strict=False))
    if name == "LSTMCell" and not inputs[1:]:
        states = {"c": rest}
    return output, states, {key: tuple(p.shape) for key, p in module.named_parameters()}
