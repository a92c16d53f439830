"""The tensors that recorded operations return: real ones, or storage-free ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cache, partial
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from convcalc import limits
from convcalc.errors import LimitError, SpecError
from convcalc.graph import Source
from convcalc.shapes import shape_text
from convcalc.sources.capture.ghosts import Ghost, Unrecorded, hollow, mapped, tensors_in
from convcalc.sources.capture.lowering import Lowering
from convcalc.sources.capture.memory import Value
from convcalc.sources.capture.signatures import Call
from convcalc.sources.capture.views import View

_TRIAL_ELEMENTS = 2**18


class Retry(BaseException):
    """The run must start again: with real values, or with token ids as its input."""


class Results:
    def __init__(
        self, low: Lowering, undo: ExitStack, device: torch.device, needs: Collection[str]
    ) -> None:
        self.low, self.memory, self.undo = low, low.memory, undo
        self.device, self.compute, self.ids = device, "values" in needs, "ids" in needs
        # These are kept as well as raised, since TorchScript or the model may swallow them.
        self.wanted: str | None = None  # what the next run needs: "values" or "ids"
        self.refusal: SpecError | None = None

    def retry(self, wanted: str) -> Retry:
        self.wanted = self.wanted or wanted
        return Retry()

    def refuse(
        self, problem: str, fix: str | None = None, kind: type[SpecError] = SpecError
    ) -> Unrecorded:
        self.refusal = self.refusal or kind(problem, self.low.tape.place(), fix)
        return Unrecorded(problem)

    def need_ids(self, indices: Tensor) -> None:
        if indices.is_floating_point() and self.low.is_live(indices):
            if not self.ids:
                raise self.retry("ids")
            raise TypeError(f"indices must be integers, not {indices.dtype}")

    def afford(self, shape: Sequence[Any]) -> None:
        if self.compute and prod(shape) > limits.COMPUTED_ELEMENTS:
            raise self.refuse(
                f"this model must run on real values, and {shape_text(shape)} is past the limit"
                f" of {limits.COMPUTED_ELEMENTS:,} for one tensor",
                "use a smaller input",
                LimitError,
            )

    def twin(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Ghost):
            return tensor.twin
        if self.compute:
            return tensor
        return hollow(tensor.shape, tensor.dtype, tensor.stride())

    def ghost(self, twin: Tensor) -> Tensor:
        """An empty tensor holds nothing of the input, so it is simply real."""
        if twin.layout != torch.strided or twin.is_quantized or twin.is_nested:
            raise self.refuse("sparse, nested and quantised activations cannot be recorded")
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

    def by_trial(self, call: Call) -> Any:
        """On real zeros where that is cheap: unlike the meta device, they are what torch does."""
        operands = (*call.tensors, *call.targets)
        if self.compute or call.sig.aliases or sum(t.numel() for t in operands) > _TRIAL_ELEMENTS:
            return self.by_torch(call.op, call.args, call.kwargs)
        try:
            args, kwargs = mapped(self._sample, (call.args, call.kwargs))
            made = call.op(*args, **kwargs)
            return mapped(lambda t: hollow(t.shape, t.dtype, t.stride()), made)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # It is the zeros that are at fault.
            return self.by_torch(call.op, call.args, call.kwargs)
        except Exception:
            raise self.retry("values") from None

    def _sample(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Ghost) or self.low.is_live(tensor):
            options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
            sample = torch.empty_strided(tensor.shape, tensor.stride(), **options)
            cast(Any, sample.untyped_storage()).fill_(0)
            return sample
        return tensor.clone()

    def escape(self, how: str) -> None:
        """Values of the input leave torch, where nothing can follow them."""
        if not self.compute:
            raise self.retry("values")
        self.low.escape = self.low.escape or how

    def escaped(self, how: str, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.escape(how)
        return self.by_torch(op, args, kwargs)

    def back_up(self, tensor: Tensor) -> None:
        """Before it is changed, if the tensor belongs to the caller."""
        root = self.memory.value(tensor).root
        if root.foreign and not isinstance(tensor, Ghost) and not tensor.is_meta:
            root.foreign, storage = False, cast(Any, tensor.untyped_storage())
            self.undo.callback(storage.copy_, storage.clone())

    def before_write(self, target: Tensor) -> None:
        """Something that depends on the input is about to go there."""
        self.memory.keep_surroundings(self.memory.value(target))
        if not isinstance(target, Ghost):
            # Memory that numpy shares is fixed in size.
            if not target.untyped_storage().resizable():
                self.escape("numpy")
            if self.compute:
                self.back_up(target)

    def live(self, name: str, source: Source, twin: Tensor) -> Tensor:
        ghost = self._checked(name, source, twin)
        self.memory.made(ghost, lambda: source)
        return ghost

    def alias(
        self, name: str, source: Source, twin: Tensor, base: Tensor, view: View | None
    ) -> Tensor:
        ghost = self._checked(name, source, twin)
        value = self.memory.bind(ghost, Value(ghost.shape, self.memory.value(base), view))
        value.content = lambda: source
        return ghost

    def _checked(self, name: str, source: Source, twin: Tensor) -> Tensor:
        shape = self.low.tape.shapes[source]
        if shape != twin.shape:
            raise self.refuse(
                f"convcalc's rule for {name} gives {shape_text(shape)}, but torch gives"
                f" {shape_text(twin.shape)}",
                "please report this as a fault of convcalc",
            )
        return self.ghost(twin)

    def unknown(self, name: str, twins: Any, read: Sequence[Source], shown: int = 1) -> Any:
        """The results of an operation with no rule. Past `shown`, each gets a row only if read."""
        ghosts = mapped(self.ghost, twins)
        for index, ghost in enumerate(some for some in tensors_in(ghosts) if some.numel()):
            self.memory.made(ghost, cache(partial(self.low.tape.opaque, name, ghost.shape, *read)))
            if index < shown:
                self.low.source(ghost)
        return ghosts

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """`tensor` becomes another name for `new`, as after `tensor.data = new`."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            value = self.memory.value(new)
            if isinstance(tensor, Ghost):
                tensor.twin = self.twin(new)
                tensor.data = Ghost(tensor.twin, tensor.device)
            else:
                self.undo.callback(setattr, tensor, "data", tensor.data)
                real = self.compute or not isinstance(new, Ghost)
                tensor.data = getattr(new, "twin", new) if real else tensor.new_empty(new.shape)
            if not value.root.live:
                value.root.learned = self.memory.registered(tensor) | value.root.learned
            self.memory.bind(tensor, value)
