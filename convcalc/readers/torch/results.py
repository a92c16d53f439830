"""The tensors that recorded operations return: real ones, or storage-free ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fractions import Fraction
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from convcalc import limits
from convcalc.errors import LimitError, SpecError
from convcalc.graph import Output, TensorId
from convcalc.layers.kinds import Misfit
from convcalc.readers.torch import internals
from convcalc.readers.torch.ghosts import Ghost, Unrecorded, hollow, mapped, tensors_in
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.memory import Value
from convcalc.readers.torch.miniature import Miniatures
from convcalc.readers.torch.recorded import FREE
from convcalc.readers.torch.signatures import Call
from convcalc.readers.torch.views import SAME, View
from convcalc.shapes import shape_text

RANDOM = "random"
SELECTION = "selection"
_TO_OTHER_LIBRARIES = ("numpy", "dlpack", "data_ptr", "storage")
_TRIAL_ELEMENTS = 2**18


class Retry(BaseException):
    """Ends a run early, so that it starts again with other `Needs`."""


class Needs(NamedTuple):
    """What earlier runs have shown that a run of this model needs."""

    values: bool = False  # real tensors, because it reads them
    ids: frozenset[int] = frozenset()  # the inputs that it looks up
    floats: torch.dtype | None = None  # for the other inputs, if not that of its first weight
    random: bool = False  # it draws numbers outside torch
    other_values: bool = False  # this is the second run, which shows what depends on the values
    stop: bool = False  # the run ends where values first decide something


class Results:
    def __init__(self, low: Lowering, undo: ExitStack, device: torch.device, needs: Needs) -> None:
        self.low, self.memory, self.undo = low, low.memory, undo
        self.device, self.needs, self.compute = device, needs, needs.values
        # These are kept as well as raised, since TorchScript or the model may swallow them.
        self.wanted: Needs | None = None  # for the next run
        self.stopped_at: Output | None = None  # the step that `needs.stop` asks for
        self.refusal: SpecError | None = None
        self.miniatures = Miniatures(device)
        self.order_guessed = False  # whether some result's axes may lie otherwise in memory

    def retry(self, **changed: Any) -> Retry:
        self.wanted = self.wanted or self.needs._replace(**changed)
        return Retry()

    def need_values(self) -> None:
        if not self.compute:
            raise self.retry(values=True)

    def need_true_strides(self) -> None:
        """For an operation whose outcome depends on how its operand lies in memory."""
        if self.order_guessed:
            self.need_values()

    def refuse(
        self, problem: str, fix: str | None = None, kind: type[SpecError] = SpecError
    ) -> Unrecorded:
        self.refusal = self.refusal or kind(problem, self.low.tape.place(), fix)
        return Unrecorded(problem)

    def need_ids(self, indices: Tensor) -> None:
        if indices.is_floating_point() and self.low.is_live(indices):
            ids = self.needs.ids.union(self.low.tape.inputs_behind(self.low.source(indices)))
            if ids != self.needs.ids:
                raise self.retry(ids=ids)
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
            raise self.retry(values=True) from None

    def in_miniature(self, call: Call) -> Any:
        """The results of the call's miniature, or None. Raises WrongTypes."""
        if "::" in call.sig.name:  # nothing is known of another library's arguments
            return None
        try:
            return self.miniatures.results(call)
        except Misfit as misfit:
            raise self.low.tape.wrong_types(call.sig.name, misfit.problem, misfit.fix) from None

    def by_trial(self, call: Call) -> Any:
        """On real zeros where that is cheap: unlike the meta device, they are what torch does."""
        operands = (*call.tensors, *call.targets)
        if self.compute or call.sig.aliases:
            return self.by_torch(call.op, call.args, call.kwargs)
        if sum(tensor.numel() for tensor in operands) > _TRIAL_ELEMENTS:
            return self._by_meta_device(call)
        try:
            args, kwargs = mapped(self._sample, (call.args, call.kwargs))
            made = call.op(*args, **kwargs)
            return mapped(lambda t: hollow(t.shape, t.dtype, t.stride()), made)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # It is the zeros that are at fault.
            return self._by_meta_device(call)
        except Exception:
            raise self.retry(values=True) from None

    def _by_meta_device(self, call: Call) -> Any:
        """It is trusted for types only if they are all one, and for strides only if plain."""
        dtype, *others = {tensor.dtype for tensor in (*call.tensors, *call.targets)}
        if (others or dtype not in (torch.float32, torch.float64)) and self.in_miniature(
            call
        ) is None:
            self.need_values()
        twins = self.by_torch(call.op, call.args, call.kwargs)
        plain = all(tensor.is_contiguous() for tensor in tensors_in([call.tensors, twins]))
        self.order_guessed |= not plain or "fft" in call.sig.name
        return twins

    def _sample(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Ghost) or self.low.is_live(tensor):
            options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
            sample = torch.empty_strided(tensor.shape, tensor.stride(), **options)
            cast(Any, sample.untyped_storage()).fill_(0)
            return sample
        return tensor.clone()

    def escape(self, how: str) -> None:
        """Values of the input leave torch, where nothing can follow them."""
        self.need_values()
        self.low.escape = self.low.escape or how
        self.low.hidden_work |= how in _TO_OTHER_LIBRARIES

    def escaped(self, how: str, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.needs.stop:
            read = [tensor for tensor in tensors_in([args, kwargs]) if self.low.is_live(tensor)]
            sources = map(self.low.source, read)
            row = self.low.tape.opaque(SELECTION, read[-1].shape, *sources, macs_each=None)
            self.stopped_at = self.stopped_at or Output(SELECTION, row)
            raise Retry
        self.escape(how)
        return self.by_torch(op, args, kwargs)

    def escape_random(self) -> None:
        """Random values reach Python, so another run may take another path, at another cost."""
        self.low.escape = self.low.escape or RANDOM
        self.low.hidden_work = True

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

    def live(self, name: str, source: TensorId, twin: Tensor) -> Tensor:
        ghost = self._checked(name, source, twin)
        self.memory.made(ghost, lambda: source)
        return ghost

    def alias(
        self, name: str, source: TensorId, twin: Tensor, base: Tensor, view: View | None
    ) -> Tensor:
        ghost = self._checked(name, source, twin)
        value = self.memory.bind(ghost, Value(ghost.shape, self.memory.value(base), view))
        value.content = lambda: source
        return ghost

    def passed_on(self, layer: str, args: dict[str, Any], x: Tensor) -> Tensor:
        """A layer that returns its input itself, so that a later write to either changes both."""
        return self.alias(layer, self.low.add(layer, args, x), self.twin(x), x, SAME)

    def _checked(self, name: str, source: TensorId, twin: Tensor) -> Tensor:
        shape = self.low.tape.shapes[source]
        if shape != twin.shape:
            raise self.refuse(
                f"convcalc's rule for {name} gives {shape_text(shape)}, but torch gives"
                f" {shape_text(twin.shape)}",
                "please report this as a fault of convcalc",
            )
        return self.ghost(twin)

    def unknown(
        self,
        name: str,
        twins: Any,
        read: Sequence[TensorId],
        shown: int = 1,
        macs_each: Fraction | None = FREE,
    ) -> Any:
        """The results of an operation with no rule. Past `shown`, each gets a row only if read.

        The first one's row bears the cost.
        """
        ghosts = mapped(self.ghost, twins)
        for index, ghost in enumerate(some for some in tensors_in(ghosts) if some.numel()):
            cost = FREE if index else macs_each
            row = partial(self.low.tape.opaque, name, ghost.shape, *read, macs_each=cost)
            self.memory.made(ghost, cache(row))
            if index < shown:
                self.low.source(ghost)
            else:
                self.memory.value(ghost).optional = True
        return ghosts

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """`tensor` becomes another name for `new`, as after `tensor.data = new`."""
        with internals.unrecorded():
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
