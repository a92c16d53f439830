"""What real torch holds and keeps for a module, measured with nothing of convcalc."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Each is one operator, whose tensors only the allocator sees.
_FUSED = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


def _addresses(tensors: Iterable[Any]) -> set[int]:
    return {one.untyped_storage().data_ptr() for one in tensors if isinstance(one, Tensor)}


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def saved_bytes(model: nn.Module, inputs: Sequence[Tensor]) -> int:
    """The storages that autograd keeps in one forward pass, but for parameters and buffers."""
    own, saved = _addresses([*model.parameters(), *model.buffers()]), {}

    def pack(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in own:
            saved[storage.data_ptr()] = storage  # held, so that no other gets its address

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        model(*inputs)
    return sum(storage.nbytes() for storage in saved.values())


def allocated_bytes(run: Callable[[], Any]) -> int:
    """The most that torch's allocator has handed out at once during a call without gradients."""
    with torch.no_grad(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


class _LiveTensors(TorchDispatchMode):
    """Counts each storage from the operator that makes it until torch frees it."""

    def __init__(self, alive: int) -> None:
        super().__init__()
        self.alive = self.peak = alive

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = _addresses(tree_leaves((args, kwargs)))
        if op.overloadpacket.__name__ in _FUSED:
            inside = allocated_bytes(lambda: op(*args, **(kwargs or {})))
            self.peak = max(self.peak, self.alive + inside)
        results = op(*args, **(kwargs or {}))
        for result in tree_leaves(results):
            if _addresses([result]) - known:
                storage, known = result.untyped_storage(), known | _addresses([result])
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return results

    def _free(self, size: int) -> None:
        self.alive -= size


def peak_bytes(model: nn.Module, inputs: Sequence[Tensor]) -> int:
    """The most that the inputs and the tensors of one pass without gradients hold at once."""
    with torch.no_grad(), _LiveTensors(sum(one.nbytes for one in inputs)) as live:
        model(*inputs)
    return live.peak
