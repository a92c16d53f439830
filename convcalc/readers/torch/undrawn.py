"""Large random weights are drawn only once something reads them.

A recording needs only their shapes. They stay ordinary tensors, but the system gives a tensor no
memory until it is written, so a model of any size is built at once. Whatever is not random, such as
a mask or a checkpoint, is written as usual.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from convcalc import limits
from convcalc.dtypes import FLOATS
from convcalc.errors import LimitError
from convcalc.readers.torch import internals
from convcalc.readers.torch.operators import (
    COPIES,
    VALUE_READERS,
    OpCall,
    call_of,
    reads_only_shapes,
)
from convcalc.readers.torch.tensors import tensors_in

_DRAWS = ("uniform", "normal")
_OVERWRITES = ("fill", "zero", "copy")
# What initialisers do after a draw.
_ADJUSTMENTS = (*_DRAWS, "erfinv", "mul", "div", "add", "clamp", "fill", "zero")
_PRINTERS = (Tensor.__repr__, Tensor.__format__)  # they turn dispatch modes off


class _Write(NamedTuple):
    op: Any
    dtype: torch.dtype
    view: tuple[Any, ...]  # offset, sizes and strides; the tensor itself would keep its storage
    args: tuple[Any, ...]


class _Weight(NamedTuple):
    seed: int = 0
    writes: tuple[_Write, ...] = ()  # those that wait. The first is a draw of the whole


_WEIGHTS: WeakKeyDictionary[UntypedStorage, _Weight] = WeakKeyDictionary()


def _storage(tensor: Tensor) -> UntypedStorage | None:
    with internals.without_function_modes():
        plain = type(tensor) in (Tensor, nn.Parameter) and internals.has_storage(tensor)
        return tensor.untyped_storage() if plain and tensor.is_cpu else None


def _weight_in(tensor: Tensor) -> _Weight | None:
    storage = _storage(tensor) if _WEIGHTS else None
    return None if storage is None else _WEIGHTS.get(storage)


def is_undrawn(tensor: Tensor) -> bool:
    """Whether it is random throughout, and has no values yet."""
    writes = weight.writes if (weight := _weight_in(tensor)) else ()
    if not writes:
        return False
    with internals.unrecorded(), torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        sample = torch.empty(16, dtype=writes[0].dtype, device="cpu")
        # A fill, a factor of 0 or a narrow clamp may leave a mask.
        return all(len(set(write.op(sample, *write.args).tolist())) > 2 for write in writes)


def draw(tensors: Iterable[Tensor]) -> None:
    """Gives their values to those that still lack them."""
    if _WEIGHTS:
        _draw(storage for storage in map(_storage, tensors) if storage is not None)


def _draw(storages: Iterable[UntypedStorage]) -> None:
    waiting = {one: weight for one in storages if (weight := _WEIGHTS.get(one)) and weight.writes}
    count = sum(one.nbytes() // weight.writes[0].dtype.itemsize for one, weight in waiting.items())
    if count > limits.DRAWN_WEIGHTS:
        raise LimitError(
            f"this needs the values of {count:,} weights, past the limit of"
            f" {limits.DRAWN_WEIGHTS:,}",
            fix="build the model with fewer or narrower layers",
        )
    for storage, (seed, writes) in waiting.items():
        _WEIGHTS[storage] = _Weight()
        with internals.unrecorded(), torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(seed)
            for op, dtype, view, args in writes:
                op(torch.empty(0, dtype=dtype, device="cpu").set_(storage, *view), *args)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _note_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    storage = _storage(parameter)
    if storage is not None and parameter.numel() >= limits.UNDRAWN_WEIGHT:
        _WEIGHTS.setdefault(storage, _Weight())


class _Operators(internals.DispatchMode):  # type: ignore[no-untyped-call]
    """Puts off the writes that initialise a weight, and makes them before any other use of it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_function_modes():
            call = call_of(op, args, kwargs or {})
            if call.tensors and _weight_in(call.tensors[0]):
                in_place = call.sig.written == ("self",)
                made = _write_later(call) if in_place else _copy_later(call)
                if made is not None:
                    return made
            is_view = call.sig.aliases and not call.sig.composite
            if not (is_view or reads_only_shapes(call.sig)):
                draw([*call.tensors, *call.targets])
            return op(*args, **call.kwargs)


def _write_later(call: OpCall) -> Tensor | None:
    """The tensor that is written to, or None if the write cannot wait."""
    name, (x, *operands) = call.sig.name, call.tensors
    storage = x.untyped_storage()
    if _is_whole(x) and name in (*_DRAWS, *_OVERWRITES):
        draw(operands)
        _WEIGHTS[storage] = _Weight(int(torch.randint(2**62, ())))
        if name in _OVERWRITES:
            return None
    elif not _WEIGHTS[storage].writes:
        return None
    if operands or name not in _ADJUSTMENTS or call.kwargs.keys() - {"generator"}:
        return None
    seed, writes = _WEIGHTS[storage]
    view = x.storage_offset(), x.shape, x.stride()
    write = _Write(call.op, x.dtype, view, call.args[1:])
    _WEIGHTS[storage] = _Weight(seed, (*writes, write))
    return x


def _copy_later(call: OpCall) -> Tensor | None:
    """A copy or a cast of an undrawn weight is undrawn too."""
    x = call.tensors[0]
    seed, writes = _WEIGHTS[x.untyped_storage()]
    if call.sig.name not in COPIES or not (writes and _is_whole(x)):
        return None
    options = {name: call.kwargs.get(name) for name in ("dtype", "device", "memory_format")}
    copy: Tensor = torch.empty_like(x, **options)
    if not (copy.is_cpu and _is_whole(copy) and str(copy.dtype).removeprefix("torch.") in FLOATS):
        return None
    cast = tuple(write._replace(dtype=copy.dtype) for write in writes)
    _WEIGHTS[copy.untyped_storage()] = _Weight(seed, cast)
    return copy


class DrawingLater(TorchFunctionMode):
    """For a thread that builds or casts a model. Calls that touch no large weight run as ever."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [one for one in tensors_in([args, kwargs]) if _weight_in(one)]
        if tensors and func not in VALUE_READERS and func not in _PRINTERS:
            with _Operators():  # type: ignore[no-untyped-call]
                return func(*args, **kwargs)
        draw(tensors)
        return func(*args, **kwargs)


@contextmanager
def building() -> Iterator[None]:
    """While the user's code makes its model."""
    real, start_script = internals.truncated_normal, torch.jit.ScriptModule.__init__
    start_thread = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        """A mode holds for one thread only."""
        run = thread.run

        def run_in_mode() -> None:
            with DrawingLater():
                run()

        vars(thread)["run"] = run_in_mode
        start_thread(thread)

    def scripted(module: torch.jit.ScriptModule) -> None:
        """TorchScript copies and folds weights where no mode sees it."""
        _draw(list(_WEIGHTS))
        start_script(module)

    def truncated_normal(
        x: Tensor, mean: float, std: float, a: float, b: float, **more: Any
    ) -> Any:
        """Torch's own reads its draws, to reject some."""
        if _weight_in(x) is None:
            return real(x, mean, std, a, b, **more)
        return x.detach().normal_(mean, std).clamp_(a, b)

    with (
        register_module_parameter_registration_hook(_note_parameter),
        patch.object(nn.init, real.__name__, truncated_normal),
        patch.object(torch.jit.ScriptModule, "__init__", scripted),
        patch.object(threading.Thread, "start", start),
        DrawingLater(),
    ):
        yield
