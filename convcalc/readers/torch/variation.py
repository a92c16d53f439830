"""Along which axes a constant varies, and a checksum by which two recordings compare it."""

from __future__ import annotations

import ctypes
import zlib

import torch
from torch import Tensor

from convcalc.readers.torch.ghosts import has_values


def narrowed(tensor: Tensor, by_values: bool) -> Tensor:
    """The tensor cut to size 1 along each axis on which it does not vary.

    Without `by_values`, only the axes that `expand` repeats count: weights that are equal today
    may differ after training.
    """
    for axis in range(tensor.dim()):
        if tensor.size(axis) > 1:
            first = tensor.narrow(axis, 0, 1)
            repeated = tensor.stride(axis) == 0
            if repeated or (by_values and torch.equal(tensor, first.expand_as(tensor))):
                tensor = first
    return tensor


def only_value(tensor: Tensor) -> float | None:
    """The number in a tensor of one element, if a spec can write it."""
    if tensor.numel() > 1 or tensor.is_complex() or tensor.isnan():
        return None
    number = tensor.item()
    return int(number) if float(number).is_integer() and abs(number) < 2**53 else number


def checksum(tensor: Tensor) -> int | None:
    if not has_values(tensor):
        return None
    plain = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    return zlib.crc32(ctypes.string_at(plain.data_ptr(), plain.nbytes))
