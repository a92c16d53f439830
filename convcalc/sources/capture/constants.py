"""Operations that do not depend on the input. They really run, unless their result is huge."""

from __future__ import annotations

from itertools import zip_longest
from math import prod
from types import SimpleNamespace as Call
from typing import Any

import torch
from torch import Tensor

from convcalc import limits
from convcalc.sources.capture.ghosts import Ghost, mapped, tensors_in
from convcalc.sources.capture.memory import Value
from convcalc.sources.capture.results import Results
from convcalc.sources.capture.signatures import Signature
from convcalc.sources.capture.views import View

_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
_NEW = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
_SIZED = ("empty", "zeros", "ones", "full", "rand", "randn", "empty_strided")
_ABOUT_TYPES = (
    "result_type",
    "is_same_size",
    "_has_compatible_shallow_copy_type",
    "size",
    "sym_size",
)
# Torch does not declare that these update their running statistics.
STATISTICS = ("running_mean", "running_var")


def reads_only_shapes(sig: Signature) -> bool:
    return sig.name in _LIKE or sig.name in _NEW or sig.name in _ABOUT_TYPES


def computed(
    results: Results, op: Any, sig: Signature, call: Call, args: Any, kwargs: dict[str, Any]
) -> Any:
    memory, tensors = results.memory, list(tensors_in(vars(call)))
    targets = list(tensors_in([getattr(call, name) for name in sig.written]))
    for target in (*targets, *tensors_in([getattr(call, name, None) for name in STATISTICS])):
        results.back_up(target)
    shape = _shape(sig, call, tensors)
    results.afford(shape)
    huge = prod(shape) > limits.CONSTANT_ELEMENTS and not results.compute
    if reads_only_shapes(sig):
        args, tensors = mapped(_stand_in, args), []
    if huge or (any(isinstance(tensor, Ghost) for tensor in tensors) and not results.compute):
        if not all(isinstance(target, Ghost) for target in targets):
            raise results.retry("values")
        device = {"device": None} if "device" in sig.arguments else {}
        made = mapped(results.ghost, results.by_torch(op, args, kwargs | device))
    else:
        made = op(*mapped(_real, args), **mapped(_real, kwargs))
    roots = [memory.value(tensor).root for tensor in tensors]
    learned = {key: parameter for root in roots for key, parameter in root.learned.items()}
    for target in targets:
        memory.write_constant(memory.value(target), learned)
    if targets and sig.results == 1:
        return targets[0]
    for tensor in tensors_in(made):
        if not any(tensor is operand for operand in tensors):
            base = memory.value(tensors[0]) if sig.aliases else None
            value = memory.bind(tensor, Value(tensor.shape, base))
            value.learned = learned
            value.free = sig.name in ("clone", "_to_copy") and roots[0].free
    return made


def viewed(results: Results, op: Any, views: list[View], args: Any, kwargs: dict[str, Any]) -> Any:
    memory, base = results.memory, args[0]
    hollow = isinstance(base, Ghost)
    made = (
        mapped(results.ghost, results.by_torch(op, args, kwargs)) if hollow else op(*args, **kwargs)
    )
    if op is torch.ops.aten.lift_fresh.default:
        memory.bind(made, Value(made.shape))
        return made
    source = memory.value(base)
    for view, tensor in zip(views, tensors_in(made), strict=True):
        if tensor is not base:
            shared = _real(tensor).untyped_storage() is _real(base).untyped_storage()
            value = memory.bind(tensor, Value(tensor.shape, source if shared else None, view))
            value.learned, value.free = source.root.learned, source.root.free
    return made


def _real(tensor: Tensor) -> Tensor:
    return tensor.twin if isinstance(tensor, Ghost) else tensor


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _shape(sig: Signature, call: Call, tensors: list[Tensor]) -> tuple[int, ...]:
    """The result's shape, where it may be much larger than what the operation is given."""
    if sig.name in _SIZED or sig.name in _NEW:
        return tuple(call.self if sig.name in _SIZED else call.size)
    if sig.name in _LIKE:
        return tuple(call.self.shape)
    if sig.pointwise and len(tensors) > 1:
        shape = tuple(map(max, zip_longest(*(t.shape[::-1] for t in tensors), fillvalue=1)))[::-1]
        return shape if prod(shape) > max(tensor.numel() for tensor in tensors) else ()
    return ()
