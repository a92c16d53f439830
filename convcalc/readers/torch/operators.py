"""What is known of each of torch's operators: its signature, its kind and its cost."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convcalc import layers
from convcalc.layers import activation, captured
from convcalc.readers.torch import internals
from convcalc.readers.torch.tensors import tensors_in

Named = SimpleNamespace


class Signature(NamedTuple):
    name: str  # without the underscore of an in-place form; with its library if not torch's own
    overload: str
    arguments: tuple[str, ...]  # the first is always called self
    defaults: dict[str, Any]
    written: tuple[str, ...]
    results: int
    aliases: bool  # the result may share memory with the first argument
    composite: bool  # torch defines it by other operations
    pointwise: bool
    tags: frozenset[torch.Tag] = frozenset()


class OpCall(NamedTuple):
    op: Any
    sig: Signature
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: Named  # every argument but out=, with the defaults
    tensors: list[Tensor]  # among those
    targets: list[Tensor]  # what it writes to

    @property
    def statistics(self) -> list[Tensor]:
        """A norm may write to these too, though torch does not declare it."""
        names = ("running_mean", "running_var")
        return list(tensors_in([getattr(self.named, name, None) for name in names]))


def call_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
    return _call(op, _signature_of(op), args, kwargs)


def _call(op: Any, sig: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
    given = sig.defaults | dict(zip(sig.arguments, args, strict=False)) | kwargs
    targets = list(tensors_in([given[name] for name in sig.written]))
    named = {
        name: given[name] for name in sig.arguments if name not in kwargs or name not in sig.written
    }
    return OpCall(
        op, sig, args, kwargs, Named(**named), list(tensors_in([*named.values()])), targets
    )


@cache
def _signature_of(op: Any) -> Signature:
    schema = internals.schema_of(op)
    names = [argument.name for argument in schema.arguments]
    if names and not schema.arguments[0].kwarg_only:
        names = ["self", *("input" if name == "self" else name for name in names[1:])]
    arguments = dict(zip(names, schema.arguments, strict=True))
    written = tuple(n for n, a in arguments.items() if a.alias_info and a.alias_info.is_write)
    name = schema.name.removeprefix("aten::")
    return Signature(
        name.removesuffix("_") if written and not name.startswith("__") else name,
        schema.overload_name or "default",
        tuple(names),
        {name: a.default_value for name, a in arguments.items() if a.has_default_value()},
        written,
        len(schema.returns),
        not written and any(result.alias_info for result in schema.returns),
        internals.is_composite(op),
        torch.Tag.pointwise in op.tags,
        frozenset(op.tags),
    )


def call_of_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
    """A call of a function of torch.nn.functional, with every argument passed by position."""
    bound = _python_signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    names = ("self", *list(bound.arguments)[1:])
    written = ("self",) if bound.arguments.get("inplace") else ()
    sig = Signature(function.__name__, "default", names, {}, written, 1, False, True, False)
    return _call(function, sig, bound.args, {})


_python_signature = cache(inspect.signature)


# They reach a tensor's memory through no operator.
VALUE_READERS = {
    Tensor.numpy: "numpy",
    Tensor.__array__: "numpy",
    Tensor.tolist: "tolist",
    Tensor.data_ptr: "data_ptr",
    Tensor.untyped_storage: "storage",
    Tensor.storage: "storage",
    Tensor.__dlpack__: "dlpack",
    Tensor.__reduce_ex__: "pickle",
    Tensor.apply_: "apply",
    Tensor.map_: "map",
}
COPIES = ("clone", "_to_copy")
# By torch's name of the operation, folded.
ACTIVATIONS = {
    layers.folded(layer.name): layer.name for layer in activation.TYPES if layer.pointwise
} | {"featuredropout": "Dropout"}
_UNTAGGED = (
    "masked_fill",
    "floor_divide",
    "rsub",
    "where",
    "complex",
    "polar",
)
REDUCTIONS = {
    "mean": "mean",
    "sum": "sum",
    "amax": "max",
    "amin": "min",
    "max": "max",
    "min": "min",
}
REDUCING = frozenset(
    (*REDUCTIONS, "var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm", "norm")
) | {"prod", "argmax", "argmin", "any", "all", "median", "nansum", "nanmean", "aminmax"}


LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
NEW = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
_ABOUT_TYPES = ("result_type", "is_same_size", "is_pinned", "_has_compatible_shallow_copy_type")


def reads_only_shapes(sig: Signature) -> bool:
    return sig.name in LIKE or sig.name in NEW or sig.name in _ABOUT_TYPES


def is_pointwise(sig: Signature) -> bool:
    """By torch's own tag, or by name. An operation made of others is judged by its parts."""
    if sig.name == "where" and len(sig.arguments) == 1:
        return False
    tagged = sig.pointwise and (not sig.composite or sig.name in captured.FUNCTIONS)
    return tagged or sig.name in _UNTAGGED or layers.folded(sig.name) in ACTIVATIONS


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


def sums_of(call: OpCall, shape: Sequence[int]) -> Sums | None:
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


def macs_each(call: OpCall, shape: Sequence[int]) -> Fraction | None:
    """For each element of a result of `shape`; None if the operation's cost is unknown."""
    if sums := sums_of(call, shape):
        return Fraction(prod(sums.shape) * sums.terms, max(prod(shape), 1))
    sig = call.sig
    own = "::" not in sig.name and not sig.name.lstrip("_").startswith(("linalg", "fft"))
    free = (
        sig.aliases
        or is_pointwise(sig)
        or sig.name in REDUCING
        or (own and _WITHOUT_PRODUCTS.search(sig.name))
    )
    return Fraction(0) if free else None
