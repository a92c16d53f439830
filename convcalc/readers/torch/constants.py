"""Operations that do not depend on the input. They really run, unless their result is huge."""

from __future__ import annotations

from itertools import zip_longest
from math import prod
from typing import Any

import torch
from torch import Tensor

from convcalc import limits
from convcalc.readers.torch.ghosts import Ghost, mapped, tensors_in
from convcalc.readers.torch.memory import Value
from convcalc.readers.torch.operations import COPIES
from convcalc.readers.torch.results import Results
from convcalc.readers.torch.signatures import Call, Signature
from convcalc.readers.torch.views import View

_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
_NEW = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
_SIZED = ("empty", "zeros", "ones", "full", "rand", "randn", "empty_strided")
_ABOUT_TYPES = ("result_type", "is_same_size", "is_pinned", "_has_compatible_shallow_copy_type")
# What these make of a parameter can hold any values too.
_REARRANGING = (*COPIES, "_weight_norm", "repeat", "cat", "stack", "upsample_")
_LOOKUPS = ("embedding", "index", "index_select")
_FILLS = {"empty": 0, "zeros": 0, "ones": 1, "full": None}
_RANDOM = torch.Tag.nondeterministic_seeded


def reads_only_shapes(sig: Signature) -> bool:
    return sig.name in _LIKE or sig.name in _NEW or sig.name in _ABOUT_TYPES


def computed(results: Results, call: Call) -> Any:
    memory, sig = results.memory, call.sig
    for target in (*call.targets, *call.statistics):
        results.back_up(target)
    if reads_only_shapes(sig):
        call = call._replace(args=mapped(_stand_in, call.args), tensors=[])
    made = _result(results, call)
    roots = [memory.value(tensor).root for tensor in call.tensors]
    learned = {key: parameter for root in roots for key, parameter in root.learned.items()}
    weights = roots[:1] if sig.name in _LOOKUPS else roots
    keeps_freedom = sig.pointwise or sig.name in _LOOKUPS or sig.name.startswith(_REARRANGING)
    free = keeps_freedom and all(root.free for root in weights)
    free |= _RANDOM in sig.tags and not sig.composite and (not roots or bool(call.targets))
    random = _draws(call) or any(root.random for root in roots)
    for target in call.targets:
        memory.write_constant(target, learned, free, random)
    if call.targets and sig.results == 1:
        return call.targets[0]
    for tensor in tensors_in(made):
        if not any(tensor is operand for operand in (*call.tensors, *call.targets)):
            base = memory.value(call.tensors[0]) if sig.aliases else None
            value = memory.bind(tensor, Value(tensor.shape, base))
            value.learned, value.free, value.random = learned, free, random
            kind = sig.name.removeprefix("new_").removesuffix("_like")
            if kind in _FILLS and isinstance(tensor, Ghost):
                value.sample = torch.tensor(getattr(call.named, "fill_value", _FILLS[kind]))
            if sig.name in COPIES:
                value.parameter = memory.value(call.tensors[0]).parameter
    return made


def _draws(call: Call) -> bool:
    """Torch also tags layers as random whose dropout is off."""
    switches = ("train", "training", "dropout_p", "dropout")
    return _RANDOM in call.sig.tags and all(getattr(call.named, name, True) for name in switches)


def _result(results: Results, call: Call) -> Any:
    shape = _large_shape(call)
    results.afford(shape)
    hollow = any(isinstance(tensor, Ghost) for tensor in (*call.tensors, *call.targets))
    # A matrix may be an attention mask, whose values decide whether the model is causal.
    most = limits.CONSTANT_ELEMENTS * (16 if len(shape) == 2 else 1)
    if results.compute or not (hollow or prod(shape) > most):
        return call.op(*mapped(_real, call.args), **mapped(_real, call.kwargs))
    if not all(isinstance(target, Ghost) for target in call.targets):
        raise results.retry(values=True)
    device = {"device": None} if "device" in call.sig.arguments else {}
    return mapped(results.ghost, results.by_torch(call.op, call.args, call.kwargs | device))


def viewed(results: Results, call: Call, views: list[View]) -> Any:
    memory, base = results.memory, call.args[0]
    made = _result(results, call)
    if call.sig.name == "lift_fresh":  # a new tensor from a list, or numpy's own memory
        memory.value(made).foreign = not made.untyped_storage().resizable()
        return made
    source = memory.value(base)
    for view, tensor in zip(views, tensors_in(made), strict=False):
        if tensor is not base:
            dense = base.layout == torch.strided
            shared = dense and _real(tensor).untyped_storage() is _real(base).untyped_storage()
            value = memory.bind(tensor, Value(tensor.shape, source if shared else None, view))
            value.learned, value.free = source.root.learned, source.root.free
            value.random = source.root.random
    return made


def _real(tensor: Tensor) -> Tensor:
    return tensor.twin if isinstance(tensor, Ghost) else tensor


def _stand_in(tensor: Tensor) -> Tensor:
    if tensor.numel() <= limits.CONSTANT_ELEMENTS and tensor.layout == torch.strided:
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _large_shape(call: Call) -> tuple[int, ...]:
    """The result's shape, where it may be much larger than what the operation is given."""
    name, tensors = call.sig.name, call.tensors
    if name in _SIZED or name in _NEW:
        return tuple(call.named.self if name in _SIZED else call.named.size)
    if name in _LIKE:
        return tuple(call.named.self.shape)
    if name == "repeat":
        return (tensors[0].numel(), *call.named.repeats)
    if name.startswith("upsample") and call.named.output_size:
        return (*tensors[0].shape[:2], *call.named.output_size)
    if tensors and (call.sig.pointwise or name in (*COPIES, "stack")):
        shape = tuple(map(max, zip_longest(*(t.shape[::-1] for t in tensors), fillvalue=1)))[::-1]
        return shape if prod(shape) > max(map(_stored, tensors)) else ()
    return ()


def _stored(tensor: Tensor) -> int:
    """Its elements, less those that `expand` only repeats."""
    if tensor.layout != torch.strided:
        return tensor.numel()
    return prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
