"""The layer to show for an error that a model raised."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

from convcalc.errors import SpecError
from convcalc.readers.torch import recorded, usercode
from convcalc.readers.torch.ghosts import Unrecorded
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.miniature import cast_to
from convcalc.readers.torch.module_rows import layer_of
from convcalc.readers.torch.tape import Entry, Frame, Rejected

# What torch, and a model's own checks and arithmetic, raise for an input of the wrong size.
_MISFITS = (RuntimeError, ValueError, AssertionError, IndexError, ZeroDivisionError)
_NEVER_MISFITS = (NotImplementedError, RecursionError)


def entry_at_fault(error: BaseException) -> Entry:
    """Raises SpecError if it is the recording that failed, and not the model."""
    place, message = usercode.place_of_error(error), usercode.message_of(error)
    if isinstance(error, Rejected):
        return error.entry
    if isinstance(error, SpecError):
        raise error.at(place)
    if re.search("data is not allocated|data pointer", message):
        problem = "cannot record this model: compiled code reads a tensor's memory directly"
        fix = "register that code as an operator, with torch.library.custom_op"
        raise SpecError(problem, place, fix) from error
    if isinstance(error, Unrecorded):
        raise SpecError(f"cannot record this model: {message}", place) from error
    layer = recorded.failing(type(error).__name__, message)
    misfit = isinstance(error, _MISFITS) and not isinstance(error, _NEVER_MISFITS)
    return Entry(layer, {}, (), "error", place, misfit=misfit)


def explained(low: Lowering, frame: Frame, x: Any, error: BaseException) -> Rejected | None:
    """A spec's message and fix for an error in a torch.nn layer, if its settings explain it.

    Many layers check their input in Python, before any operation shows what they were to do.
    """
    module = frame.module
    kind: type = type(module)
    layer = layer_of(kind)
    if not layer or layer.inputs != (1, 1) or not low.is_live(x) or x.numel() == 0:
        return None
    if isinstance(error, SpecError | Unrecorded) or not isinstance(error, Exception):
        return None
    if isinstance(error, Rejected) and error.entry.layer is layer and not frame.items:
        return None  # it already comes from the layer's rule, with the arguments that really ran
    settings = {p.name: getattr(module, p.name) for p in layer.params if hasattr(module, p.name)}
    settings = {n: v for n, v in settings.items() if n not in ("bias", "kdim", "vdim")}
    try:
        low.tape.draft(layer, settings, low.source(x))
    except Rejected as rejected:
        return rejected if rejected.certain else None
    weight: Tensor | None = next(module.parameters(), None)
    if weight is None or weight.dtype == x.dtype or layer.integers == "need":
        return None
    problem = f"got {x.dtype}, but its weights are {weight.dtype}"
    return low.tape.wrong_types(
        layer.name, problem, f"convert its input with {cast_to(weight.dtype)}"
    )
