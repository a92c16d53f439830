"""Code that asks for a GPU which this machine lacks gets the CPU."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOVES = (Tensor.to, torch._C._nn._parse_to)  # the second serves Module.to


class OnAvailableDevices(TorchFunctionMode):
    was_needed = False  # by any code of this process

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.cuda, Tensor.pin_memory) and self._is_absent("cuda"):
            return args[0]
        if self._is_absent(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        if func in _MOVES:
            at = int(func is Tensor.to)
            if args[at:] and self._is_absent(args[at]):
                args = (*args[:at], "cpu", *args[at + 1 :])
        return func(*args, **kwargs)

    def _is_absent(self, device: Any) -> bool:
        if not isinstance(device, str | int | torch.device):
            return False
        kind = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
        absent = kind in ("cuda", "mps") and not getattr(torch, kind).device_count()
        OnAvailableDevices.was_needed |= absent
        return absent


def if_ever_needed() -> AbstractContextManager[Any]:
    """For a run as the model ships: any such mode turns off torch's fused transformer kernels."""
    return OnAvailableDevices() if OnAvailableDevices.was_needed else nullcontext()
