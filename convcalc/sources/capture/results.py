"""The tensors that recorded operations return: real ones, or storage-free ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from convcalc import limits
from convcalc.errors import SpecError
from convcalc.graph import Source
from convcalc.shapes import shape_text
from convcalc.sources.capture.ghosts import Ghost, Unrecorded, hollow, mapped, tensors_in
from convcalc.sources.capture.lowering import Lowering


class Retry(BaseException):
    """The run must start again: with real values, or with token ids as its input."""


class Results:
    def __init__(
        self, low: Lowering, undo: ExitStack, device: torch.device, needs: Collection[str]
    ) -> None:
        self.low, self.memory, self.undo = low, low.memory, undo
        self.device, self.compute, self.ids = device, "values" in needs, "ids" in needs
        self.wanted: str | None = None  # what the next run needs: "values" or "ids"
        self.refusal: SpecError | None = None

    def retry(self, wanted: str) -> Retry:
        """It is noted too, since TorchScript or the model may swallow the exception."""
        self.wanted = self.wanted or wanted
        return Retry()

    def refuse(self, problem: str, fix: str | None = None) -> Unrecorded:
        self.refusal = self.refusal or SpecError(problem, self.low.tape.place(), fix)
        return Unrecorded(problem)

    def afford(self, shape: Sequence[Any]) -> None:
        if self.compute and prod(shape) > limits.COMPUTED_ELEMENTS:
            raise self.refuse(
                f"this model must run on real values, and {shape_text(shape)} is past the limit"
                f" of {limits.COMPUTED_ELEMENTS:,} for one tensor",
                "use a smaller input",
            )

    def twin(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Ghost):
            return tensor.twin
        return tensor if self.compute else hollow(tensor.shape, tensor.dtype, tensor.stride())

    def ghost(self, twin: Tensor) -> Tensor:
        """An empty tensor holds nothing of the input, so it is simply real."""
        if not twin.numel():
            return torch.empty(twin.shape, dtype=twin.dtype, device=self.device)
        return Ghost(twin, self.device)

    def by_torch(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The meta device lacks some operations and differs on some errors, so real ones decide."""
        if not self.compute and "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        try:
            return op(*mapped(self.twin, args), **mapped(self.twin, kwargs))
        except Exception:
            if self.compute:
                raise
            raise self.retry("values") from None

    def back_up(self, tensor: Tensor) -> None:
        """Before a write, if the tensor belongs to the caller."""
        root = self.memory.value(tensor).root
        if root.foreign and not isinstance(tensor, Ghost) and not tensor.is_meta:
            root.foreign, storage = False, tensor.untyped_storage()
            self.undo.callback(storage.copy_, storage.clone())

    def agree(self, name: str, source: Source, twin: Tensor) -> None:
        shape = self.low.tape.shapes[source]
        if shape != twin.shape:
            raise self.refuse(
                f"convcalc's rule for {name} gives {shape_text(shape)}, but torch gives"
                f" {shape_text(twin.shape)}",
                "please report this as a fault of convcalc",
            )

    def live(self, name: str, source: Source, twin: Tensor) -> Tensor:
        self.agree(name, source, twin)
        ghost = self.ghost(twin)
        self.memory.made(ghost, lambda: source)
        return ghost

    def unknown(self, name: str, twins: Any, tensors: Sequence[Tensor]) -> Any:
        """The results of an operation with no rule. Those after the first get a row if read."""
        sources = [self.low.source(tensor) for tensor in tensors if tensor.numel()]
        ghosts = mapped(self.ghost, twins)
        for index, ghost in enumerate(g for g in tensors_in(ghosts) if g.numel()):
            self.memory.made(
                ghost, cache(partial(self.low.tape.opaque, name, ghost.shape, *sources))
            )
            if index == 0:
                self.low.source(ghost)
        return ghosts
