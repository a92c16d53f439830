"""The uses of a tensor that bypass torch's operations, such as numpy, lists and `.data`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convcalc.readers.torch import functions, internals
from convcalc.readers.torch.ghosts import Ghost, tensors_in
from convcalc.readers.torch.recorder import Recorder

_VALUES = {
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
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_SET_DATA: Any = Tensor.data.__set__  # type: ignore[attr-defined]
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_WATCHED = {*_GRADIENTS, *_VALUES, *_FROM_LISTS, _SET_DATA, Tensor.__deepcopy__, Tensor.__repr__}
_WATCHED |= functions.WHOLE


class Escapes(TorchFunctionMode):
    """While a function mode is on, torch also leaves out its fused transformer kernels."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.results = recorder, recorder.results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results, kwargs = self.results, kwargs or {}
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if func in functions.WHOLE:
            return self.recorder.record_function(func, args, kwargs)
        if func in _GRADIENTS:
            raise results.refuse("a forward that takes gradients cannot be recorded")
        if func == _SET_DATA:
            return results.rebind(*args)
        given = [*args, *kwargs.values()]
        if func in _FROM_LISTS:
            given = [arg for arg in given if not isinstance(arg, Tensor)]
        tensors = list(tensors_in(given))
        if (func in _VALUES or func in _FROM_LISTS) and any(map(results.memory.is_random, tensors)):
            results.escape_random()
        if not any(results.low.is_live(tensor) or isinstance(tensor, Ghost) for tensor in tensors):
            if func not in _VALUES:
                return func(*args, **kwargs)
            with internals.without_dispatch_modes():
                results.back_up(args[0])
                return func(*args, **kwargs)
        if func is Tensor.__deepcopy__:
            return args[0].clone()
        if func is Tensor.__repr__:
            return Ghost.__repr__(args[0])
        with internals.without_dispatch_modes():
            return results.escaped(_VALUES.get(func, "tensor"), func, args, kwargs)
