"""What real torch holds and keeps for a module, measured with nothing of convcalc."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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


class _LiveTensors(TorchDispatchMode):
    """Counts each storage from the operator that makes it until torch frees it."""

    def __init__(self, alive: int) -> None:
        super().__init__()
        self.alive = self.peak = alive

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = _addresses(tree_leaves((args, kwargs)))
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
    # Torch's fused transformer layer is one operator, which would hide all its tensors from us.
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), _LiveTensors(sum(one.nbytes for one in inputs)) as live:
            model(*inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
    return live.peak
