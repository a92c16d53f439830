"""The multiply-accumulates of operations that are recorded without a layer's rule."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fractions import Fraction
from math import prod
from typing import NamedTuple

import torch

from convcalc.readers.torch import arithmetic
from convcalc.readers.torch.signatures import Call

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# The operand whose last axis is summed over.
_PRODUCTS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "vdot", "_int_mm", "_scaled_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), 1),
}
_CONVOLUTION = re.compile(r"_?convolution|conv(_transpose)?[123]d|torchvision::deform_conv2d")
# Torch's own operations that have no sum of products: words of their names, or starts of words.
_WITHOUT_PRODUCTS = re.compile(
    r"""(?<![a-z])(
        index|gather|scatter|take|put|masked|select|slice|diag|tri[lu]$|flip|roll|rot90|repeat|cat
        |stack|copy|clone|fill|zero|view|as_strided|unfold|im2col|col2im|resize|set|pack|pad|split
        |nonzero|unique|sort|argsort|topk|kthvalue|mode|(nan)?median|searchsorted|bucketize|isin
        |bincount|hist|count|cum|logcum|trace|complex|polar|conj|embedding|pixel|channel|glu|prelu
        |upsample|grid_sampler|pool|unpool|norm|renorm|softmax|sigmoid|rrelu|dropout|loss|entropy
        |bernoulli|uniform|normal|random|multinomial|poisson|exponential|fake_quantize|assert|addr
    )""",
    re.VERBOSE,
)


class Sums(NamedTuple):
    """One sum of `terms` products for each element of `shape`."""

    shape: Sequence[int]
    terms: int


def sums_of(call: Call, shape: Sequence[int]) -> Sums | None:
    """The work of a product, convolution, recurrence or attention whose result has `shape`."""
    name, named = call.sig.name, call.named
    if name in _PRODUCTS:
        return Sums(shape, call.tensors[_PRODUCTS[name]].size(-1))
    if _CONVOLUTION.fullmatch(name):
        transposed = getattr(named, "transposed", "transpose" in name)
        return Sums(named.self.shape if transposed else shape, prod(named.weight.shape[1:]))
    if name == "conv_tbc":
        return Sums(shape, prod(named.weight.shape[:2]))
    if name in RECURRENT:
        return Sums(shape[:-1], sum(weight.numel() for weight in named.params if weight.dim() == 2))
    if name.lstrip("_").startswith("scaled_dot_product"):
        return Sums(shape[:-1], named.key.size(-2) * (named.key.size(-1) + named.value.size(-1)))
    if name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        inner = named.ffn_weight_1.size(0) if hasattr(named, "ffn_weight_1") else 0
        return Sums(shape, 4 * shape[-1] + 2 * shape[-2] + 2 * inner)
    return None


def macs_each(call: Call, shape: Sequence[int]) -> Fraction | None:
    """For each element of a result of `shape`; None if the operation's cost is unknown."""
    if sums := sums_of(call, shape):
        return Fraction(prod(sums.shape) * sums.terms, max(prod(shape), 1))
    sig = call.sig
    own = "::" not in sig.name and not sig.name.lstrip("_").startswith(("linalg", "fft"))
    free = (
        sig.aliases
        or arithmetic.is_pointwise(sig)
        or sig.name in arithmetic.REDUCING
        or torch.Tag.reduction in sig.tags
        or (own and _WITHOUT_PRODUCTS.search(sig.name))
    )
    return Fraction(0) if free else None
