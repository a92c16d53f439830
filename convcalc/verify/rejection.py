"""Asks torch about the layer that convcalc rejects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convcalc.analysis.shapes import Rejection
from convcalc.errors import SpecError
from convcalc.graph import Node
from convcalc.layers.declare import INFERRED, Call, cannot_rebuild
from convcalc.layers.kinds import Quirk
from convcalc.shapes import batch_axes, shape_text
from convcalc.verify import memory
from convcalc.verify.kit import RealLayer, Setup, Weights
from convcalc.verify.results import Refused, Sizes


def complaint(layer: str, error: Exception) -> str:
    """What torch raised, in one line. Running out of memory is no verdict on the layer."""
    if isinstance(error, SpecError):
        raise error
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        raise memory.exhausted(layer) from None
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def confirm(
    node: Node, rejection: Rejection, types: Sequence[torch.dtype], setup: Setup, shared: Weights
) -> Refused:
    def refused(verdict: str, message: str) -> Refused:
        return Refused(node.name, rejection.call.layer.name, verdict, message)

    call = rejection.call
    if call.layer.torch_form is cannot_rebuild:
        return refused("unchecked", "it cannot be rebuilt in torch")
    if call.layer.integers == "need" and isinstance(rejection.misfit, Quirk):
        return refused("unchecked", "the layers before it ran on floats, which it never takes")
    # N promises every batch size, and one of them may fit by coincidence.
    for batch in range(setup.batch, setup.batch + 1 + any(map(batch_axes, call.shapes))):
        outcome = _outcome(node, call, types, setup._replace(batch=batch), shared)
        if isinstance(outcome, str):
            return refused("confirmed", f"torch rejects it too, with {outcome}")
    shape = shape_text(outcome)
    if 0 in outcome:
        return refused("empty", f"torch gives an empty tensor, {shape}, which convcalc refuses")
    if isinstance(rejection.misfit, Quirk):
        return refused("quirk", f"torch lets it pass, as {shape}; convcalc refuses it on purpose")
    return refused("disagrees", f"convcalc rejects it, but torch gives {shape}")


def _outcome(
    node: Node, call: Call, types: Sequence[torch.dtype], setup: Setup, shared: Weights
) -> Sizes | str:
    """The output's shape if torch takes the layer in any reading, else its first complaint."""
    complaints = []
    for arguments in _readings(node, call, setup):
        try:
            with _Rationed(node.name):
                pairs = zip(call.shapes, types, strict=True)
                inputs = [torch.zeros(setup.sizes(shape), dtype=dtype) for shape, dtype in pairs]
                ran = RealLayer(call.layer, arguments, call.time_axis, setup, shared)(inputs)
            return tuple(ran.output.shape)
        except Exception as error:
            complaints.append(complaint(node.name, error))
    return complaints[0]


def _readings(node: Node, call: Call, setup: Setup) -> Iterator[Mapping[str, Any]]:
    """A size that the rule had not yet inferred may be that of any axis."""
    settled = {**node.args, **call.inferred}
    unsettled = [p.name for p in call.layer.params if p.default is INFERRED]
    sizes = setup.sizes(call.shape) or (1,)
    likeliest_first = dict.fromkeys((*sizes[1:2], *reversed(sizes)))
    for size in likeliest_first if set(unsettled) - set(settled) else sizes[:1]:
        yield dict.fromkeys(unsettled, size) | settled


class _Rationed(TorchFunctionMode):
    """A rejected layer has no predicted weights, so they are counted as torch asks for them."""

    def __init__(self, layer: str) -> None:
        self.layer, self.bytes = layer, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.ones):
            self.bytes += func(*args, **kwargs | {"device": "meta"}).nbytes
            if self.bytes > memory.allowance():
                raise memory.too_large(self.layer, self.bytes, "fix that layer first")
        return func(*args, **kwargs)
