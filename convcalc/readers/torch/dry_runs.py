"""A call tried in real torch with its axes cut to size 2.

That tells whether torch accepts the operands' types, and gives the type of each result and the
order of its axes in memory. The meta device checks few types, and loading its rules takes longer
than a whole recording.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convcalc.layers.kinds import Misfit
from convcalc.readers.ops.log import ATOMS, builtin
from convcalc.readers.torch.operators import OpCall
from convcalc.readers.torch.tensors import meta_tensor, tensors_in
from convcalc.readers.torch.usercode import message_of


class Sketch(NamedTuple):
    """A small tensor that is yet to be made."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def resized(self, shape: Sequence[int]) -> Sketch:
        """With the axes in the same order in memory. Those that `expand` repeats stay so."""
        strides, step = [0] * len(shape), 1
        for axis in sorted(range(len(shape)), key=lambda a: (self.strides[a], self.shape[a], -a)):
            if self.strides[axis]:
                strides[axis], step = step, step * max(shape[axis], 1)
        return Sketch(tuple(shape), tuple(strides), self.dtype)


def enlarged(small: Tensor, shape: Sequence[int]) -> Tensor:
    """A storage-free tensor of `shape`, with the type and order of axes of a dry run's result."""
    return meta_tensor(
        shape, small.dtype, _enlarged_strides(small.shape, small.stride(), tuple(shape))
    )


@lru_cache(1024)
def _enlarged_strides(
    small: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[int, ...]:
    return Sketch(small, strides, torch.float32).resized(shape).strides


@lru_cache(1024)
def _shrunk(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Sketch:
    return Sketch(shape, strides, dtype).resized([min(size, 2) for size in shape])


def _each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For an argument that is one number or a list of them. None and words stay."""

    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        return change(value) if isinstance(value, int | float) else value

    return changed


# The arguments that must shrink with the tensors, by torch's name for them.
_SHRINKING = {
    **dict.fromkeys(
        ("kernel_size", "stride", "num_groups", "upscale_factor", "downscale_factor", "hop_length"),
        _each(lambda size: 1),
    ),
    **dict.fromkeys(
        ("size", "output_size", "normalized_shape", "repeats", "groups", "k", "num_classes"),
        _each(lambda size: min(size, 2)),
    ),
    **dict.fromkeys(("padding", "output_padding", "padding_idx"), _each(lambda amount: 0)),
    **dict.fromkeys(("scale_factor", "scale_factors"), _each(lambda factor: 1.0)),
    **dict.fromkeys(("n_fft", "last_dim_size", "win_length"), _each(lambda size: 2)),
    **dict.fromkeys(("device", "pin_memory"), lambda value: None),
    "pad": _each(lambda amount: int(amount > 0)),
}
_CASTS = {
    torch.float16: ".half()",
    torch.bfloat16: ".bfloat16()",
    torch.float32: ".float()",
    torch.float64: ".double()",
    torch.int64: ".long()",
    torch.bool: ".bool()",
}


def cast_to(dtype: torch.dtype) -> str:
    return _CASTS.get(dtype, f".to({dtype})")


class DryRuns:
    """Each distinct dry run runs once."""

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cpu") if device.type == "meta" else device
        self._known: dict[Any, Any] = {}

    def results(self, call: OpCall) -> Any:
        """What the dry run returns, or None if it fails for another reason than its types.

        Raises Misfit if it fails, and works once its operands are converted.
        """
        given = _shrunk_arguments(call)
        key = (
            call.op,
            torch.is_autocast_enabled(self.device.type),
            *given.items(),
            *map(type, given.values()),
        )
        if key not in self._known:
            try:
                self._known[key] = self._run(call, given)
            except Exception as error:
                self._blame_types(call, given, error)
                self._known[key] = None
        return self._known[key]

    def _run(self, call: OpCall, given: dict[str, Any]) -> Any:
        # Zero is an index into any table, and one is a divisor.
        fill = int(call.sig.pointwise or call.sig.name == "floor_divide")

        def made(sketch: Sketch) -> Tensor:
            tensor = torch.empty_strided(*sketch[:2], dtype=sketch.dtype, device=self.device)
            return tensor.fill_(fill)

        real = {name: _with_sketches(made, value) for name, value in given.items()}
        args = [real.pop(name) for name in call.sig.arguments[: len(call.args)]]
        return call.op(*args, **real)

    def _blame_types(self, call: OpCall, given: dict[str, Any], error: Exception) -> None:
        for fix, converted in _conversions(call, given):
            try:
                self._run(call, converted)
            except Exception:
                continue
            raise Misfit(message_of(error), fix) from None


def _shrunk_arguments(call: OpCall) -> dict[str, Any]:
    given = dict(zip(call.sig.arguments, call.args, strict=False)) | call.kwargs
    for name, value in given.items():
        if type(value) not in ATOMS:
            given[name] = _sketched(value)
        if name in _SHRINKING:
            given[name] = _SHRINKING[name](given[name])
    if call.sig.name == "glu" and given["self"].shape:
        given["self"] = given["self"].resized([size * size for size in given["self"].shape])
    elif call.sig.name == "_grouped_mm":  # its rows must be multiples of 16 bytes
        for name in ("self", "mat2"):
            given[name] = given[name].resized([*given[name].shape[:-2], 8, 8])
    elif _is_convolution(call) and given["weight"].shape:
        rows, *others = given["weight"].shape
        columns = others[:1] if call.named.groups == 1 else []
        given["weight"] = given["weight"].resized([rows, *columns, *[1] * 4][: len(others) + 1])
    return given


def _sketched(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _shrunk(value.shape, value.stride(), value.dtype)
    return tuple(map(_sketched, value)) if isinstance(value, tuple | list) else builtin(value)


def _with_sketches(change: Callable[[Sketch], Any], value: Any) -> Any:
    if isinstance(value, Sketch):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_with_sketches(change, item) for item in value)
    return value


def _conversions(call: OpCall, given: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Casts that may cure the call, likeliest first: of one operand, and then of all."""
    present = [tensor.dtype for tensor in (*call.tensors, *call.targets)]
    floats = [dtype for dtype in reversed(present) if dtype.is_floating_point or dtype.is_complex]
    operands = [name for name in given if any(True for _ in tensors_in(vars(call.named).get(name)))]
    if any(index.dtype == torch.bool for index in tensors_in(vars(call.named).get("indices"))):
        operands.remove("indices")  # as numbers, a mask would select other entries
    for names in (*([name] for name in operands), operands):
        for dtype in dict.fromkeys([*floats, torch.float32, torch.long, torch.bool]):
            cast = {
                name: _with_sketches(lambda sketch: sketch._replace(dtype=dtype), given[name])  # noqa: B023
                for name in names
            }
            subject = "operands" if names[1:] else "input" if names == ["self"] else names[0]
            yield f"convert the {subject} of {call.sig.name} with {cast_to(dtype)}", given | cast


def order_is_certain(call: OpCall) -> bool:
    """Whether the result's axes lie in memory as the dry run's do.

    Torch picks among its kernels for convolution and attention by size, and they order some
    results differently.
    """
    named = call.named
    if call.sig.name == "scaled_dot_product_attention":
        fused = named.self.stride(-1) == 1 and named.self.size(-1) == named.value.size(-1)
        return bool(fused or named.self.dim() != 4 or named.self.is_contiguous())
    if not _is_convolution(call):
        return True
    if named.weight.dim() == 5:
        return not (_has_channels_last(named.self) or _has_channels_last(named.weight))
    return bool(named.weight.size(1) > 1) or not _has_channels_last(named.weight)


def _is_convolution(call: OpCall) -> bool:
    return "groups" in call.sig.arguments and "weight" in call.sig.arguments


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) < prod(tensor.shape[2:])
