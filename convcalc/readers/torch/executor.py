"""Producing what an operation returns to the model: a stand-in, or a real constant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fractions import Fraction
from functools import cache, partial
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from convcalc import limits
from convcalc.errors import LimitError, SpecError
from convcalc.graph import Output, TensorId
from convcalc.layers.kinds import Misfit
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import SAME, View
from convcalc.readers.torch import internals
from convcalc.readers.torch.dry_runs import DryRuns
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.operators import COPIES, LIKE, NEW, OpCall, reads_only_shapes
from convcalc.readers.torch.tensors import (
    StandIn,
    Tracked,
    Unrecorded,
    mapped,
    meta_tensor,
    tensors_in,
)
from convcalc.readers.torch.undrawn import draw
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


class Executor:
    """Makes each operation's results, and keeps what the run turns out to need."""

    def __init__(self, low: Lowering, undo: ExitStack, device: torch.device, needs: Needs) -> None:
        self.low, self.tracker, self.undo = low, low.tracker, undo
        self.device, self.needs, self.compute = device, needs, needs.values
        # These are kept as well as raised, since TorchScript or the model may swallow them.
        self.wanted: Needs | None = None  # for the next run
        self.stopped_at: Output | None = None  # the step that `needs.stop` asks for
        self.refusal: SpecError | None = None
        self.dry_runs = DryRuns(device)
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
        self.refusal = self.refusal or kind(problem, self.low.log.place(), fix)
        return Unrecorded(problem)

    def need_ids(self, indices: Tensor) -> None:
        if indices.is_floating_point() and self.low.is_live(indices):
            ids = self.needs.ids.union(self.low.log.inputs_behind(self.low.source(indices)))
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

    def backing(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, StandIn):
            return tensor.backing
        if self.compute:
            draw([tensor])
            return tensor
        return meta_tensor(tensor.shape, tensor.dtype, tensor.stride())

    def stand_in(self, backing: Tensor) -> Tensor:
        """What the model is handed for `backing`. An empty tensor needs no stand-in."""
        if backing.layout != torch.strided or backing.is_quantized or backing.is_nested:
            raise self.refuse("sparse, nested and quantised activations cannot be recorded")
        if not backing.numel():
            return torch.empty(backing.shape, dtype=backing.dtype, device=self.device)
        return StandIn(backing, self.device)

    def by_torch(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs it on the backing tensors. A failure on the meta device asks for real values."""
        if not self.compute and "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        try:
            return op(*mapped(self.backing, args), **mapped(self.backing, kwargs))
        except Exception:
            if self.compute:
                raise
            raise self.retry(values=True) from None

    def dry_run(self, call: OpCall) -> Any:
        """The results of the call's dry run, or None. Raises WrongTypes."""
        if "::" in call.sig.name:  # nothing is known of another library's arguments
            return None
        try:
            return self.dry_runs.results(call)
        except Misfit as misfit:
            raise self.low.log.wrong_types(call.sig.name, misfit.problem, misfit.fix) from None

    def by_trial(self, call: OpCall) -> Any:
        """The results' backings, found on real zeros if that is cheap, or on the meta device."""
        operands = (*call.tensors, *call.targets)
        if self.compute or call.sig.aliases:
            return self.by_torch(call.op, call.args, call.kwargs)
        if sum(tensor.numel() for tensor in operands) > _TRIAL_ELEMENTS:
            return self._by_meta_device(call)
        try:
            args, kwargs = mapped(self._sample, (call.args, call.kwargs))
            made = call.op(*args, **kwargs)
            return mapped(lambda t: meta_tensor(t.shape, t.dtype, t.stride()), made)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # It is the zeros that are at fault.
            return self._by_meta_device(call)
        except Exception:
            raise self.retry(values=True) from None

    def _by_meta_device(self, call: OpCall) -> Any:
        """The meta device is trusted on dtypes only if all are equal, and on contiguous strides."""
        dtype, *others = {tensor.dtype for tensor in (*call.tensors, *call.targets)}
        if (others or dtype not in (torch.float32, torch.float64)) and self.dry_run(call) is None:
            self.need_values()
        backings = self.by_torch(call.op, call.args, call.kwargs)
        plain = all(tensor.is_contiguous() for tensor in tensors_in([call.tensors, backings]))
        self.order_guessed |= not plain or "fft" in call.sig.name
        return backings

    def _sample(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, StandIn) or self.low.is_live(tensor):
            options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
            sample = torch.empty_strided(tensor.shape, tensor.stride(), **options)
            cast(Any, sample.untyped_storage()).fill_(0)
            return sample
        draw([tensor])
        return tensor.clone()

    def note_read(self, how: str) -> None:
        """Values of the input leave torch, where nothing can follow them."""
        self.need_values()
        self.low.read_by = self.low.read_by or how
        self.low.hidden_work |= how in _TO_OTHER_LIBRARIES

    def read_values(
        self, how: str, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Runs an operation that shows values to Python, or stops there if `needs` says so."""
        if self.needs.stop:
            read = [tensor for tensor in tensors_in([args, kwargs]) if self.low.is_live(tensor)]
            sources = map(self.low.source, read)
            row = self.low.log.opaque(SELECTION, read[-1].shape, *sources, macs_each=None)
            self.stopped_at = self.stopped_at or Output(SELECTION, row)
            raise Retry
        self.note_read(how)
        return self.by_torch(op, args, kwargs)

    def note_random_read(self) -> None:
        """Random values reach Python, so another run may take another path, at another cost."""
        self.low.read_by = self.low.read_by or RANDOM
        self.low.hidden_work = True

    def back_up(self, tensor: Tensor) -> None:
        """Saves a tensor of the caller's that is about to change, to restore it after the run."""
        draw([tensor])
        root = self.tracker.value(tensor).root
        if root.foreign and not isinstance(tensor, StandIn) and not tensor.is_meta:
            root.foreign, storage = False, cast(Any, tensor.untyped_storage())
            self.undo.callback(storage.copy_, storage.clone())

    def before_write(self, target: Tensor) -> None:
        """Prepares for a write of live values into `target`."""
        self.tracker.keep_surroundings(self.tracker.value(target))
        if not isinstance(target, StandIn):
            # Memory that numpy shares is fixed in size.
            if not target.untyped_storage().resizable():
                self.note_read("numpy")
            if self.compute:
                self.back_up(target)

    def live(self, name: str, source: TensorId, backing: Tensor) -> Tensor:
        """A stand-in, with memory of its own, for the log's tensor `source`."""
        stand_in = self._checked(name, source, backing)
        self.tracker.made(stand_in, lambda: source)
        return stand_in

    def alias(
        self, name: str, source: TensorId, backing: Tensor, base: Tensor, view: View | None
    ) -> Tensor:
        """A stand-in for `source` that shares the memory of `base`."""
        stand_in = self._checked(name, source, backing)
        value = self.tracker.bind(stand_in, Tracked(stand_in.shape, self.tracker.value(base), view))
        value.content = lambda: source
        return stand_in

    def passed_on(self, layer: str, args: dict[str, Any], x: Tensor) -> Tensor:
        """A layer that returns its input itself, so that a later write to either changes both."""
        same = self.alias(layer, self.low.add(layer, args, x), self.backing(x), x, SAME)
        self.low.ledger.renames(same, x)
        return same

    def _checked(self, name: str, source: TensorId, backing: Tensor) -> Tensor:
        shape = self.low.log.shapes[source]
        if shape != backing.shape:
            raise self.refuse(
                f"convcalc's rule for {name} gives {shape_text(shape)}, but torch gives"
                f" {shape_text(backing.shape)}",
                "please report this as a fault of convcalc",
            )
        stand_in = self.stand_in(backing)
        self.low.ledger.gives(source, stand_in)
        return stand_in

    def unknown(
        self,
        name: str,
        backings: Any,
        read: Sequence[TensorId],
        shown: int = 1,
        macs_each: Fraction | None = fallbacks.FREE,
    ) -> Any:
        """The results of an operation with no rule. Past `shown`, each gets a row only if read.

        The first one's row bears the cost.
        """
        stand_ins = mapped(self.stand_in, backings)
        for index, stand_in in enumerate(some for some in tensors_in(stand_ins) if some.numel()):
            cost = fallbacks.FREE if index else macs_each
            row = partial(self.low.log.opaque, name, stand_in.shape, *read, macs_each=cost)
            self.tracker.made(stand_in, cache(row))
            if index < shown:
                self.low.ledger.gives(self.low.source(stand_in), stand_in)
            else:
                self.tracker.value(stand_in).optional = True
        return stand_ins

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """`tensor` becomes another name for `new`, as after `tensor.data = new`."""
        with internals.unrecorded():
            value = self.tracker.value(new)
            if isinstance(tensor, StandIn):
                tensor.backing = self.backing(new)
                tensor.data = StandIn(tensor.backing, tensor.device)
            else:
                self.undo.callback(setattr, tensor, "data", tensor.data)
                real = self.compute or not isinstance(new, StandIn)
                tensor.data = getattr(new, "backing", new) if real else tensor.new_empty(new.shape)
            if not value.root.live:
                value.root.learned = self.tracker.registered(tensor) | value.root.learned
            self.tracker.bind(tensor, value)


_SIZED = ("empty", "zeros", "ones", "full", "rand", "randn", "empty_strided")
# What these make of a parameter can hold any values too.
_REARRANGING = (*COPIES, "_weight_norm", "repeat", "cat", "stack", "upsample_")
_LOOKUPS = ("embedding", "index", "index_select")
_FILLS = {"empty": 0, "zeros": 0, "ones": 1, "full": None}
_RANDOM = torch.Tag.nondeterministic_seeded


def run_constant(executor: Executor, call: OpCall) -> Any:
    """An operation that reads no input. It really runs, unless its result is huge."""
    tracker, sig = executor.tracker, call.sig
    for target in (*call.targets, *call.statistics):
        executor.back_up(target)
    if reads_only_shapes(sig):
        call = call._replace(args=mapped(_same_shape, call.args), tensors=[])
    draw(call.tensors)
    made = _constant_result(executor, call)
    roots = [tracker.value(tensor).root for tensor in call.tensors]
    learned = {key: parameter for root in roots for key, parameter in root.learned.items()}
    weights = roots[:1] if sig.name in _LOOKUPS else roots
    keeps_freedom = sig.pointwise or sig.name in _LOOKUPS or sig.name.startswith(_REARRANGING)
    free = keeps_freedom and all(root.free for root in weights)
    free |= _RANDOM in sig.tags and not sig.composite and (not roots or bool(call.targets))
    random = _draws(call) or any(root.random for root in roots)
    for target in call.targets:
        tracker.write_constant(target, learned, free, random)
    if call.targets and sig.results == 1:
        return call.targets[0]
    for tensor in tensors_in(made):
        if not any(tensor is operand for operand in (*call.tensors, *call.targets)):
            base = tracker.value(call.tensors[0]) if sig.aliases else None
            value = tracker.bind(tensor, Tracked(tensor.shape, base))
            value.learned, value.free, value.random = learned, free, random
            kind = sig.name.removeprefix("new_").removesuffix("_like")
            if kind in _FILLS and isinstance(tensor, StandIn):
                value.sample = torch.tensor(getattr(call.named, "fill_value", _FILLS[kind]))
            if sig.name in COPIES:
                value.parameter = tracker.value(call.tensors[0]).parameter
    return made


def _draws(call: OpCall) -> bool:
    """Torch also tags layers as random whose dropout is off."""
    switches = ("train", "training", "dropout_p", "dropout")
    return _RANDOM in call.sig.tags and all(getattr(call.named, name, True) for name in switches)


def _constant_result(executor: Executor, call: OpCall) -> Any:
    shape = _large_shape(call)
    executor.afford(shape)
    too_large = any(isinstance(tensor, StandIn) for tensor in (*call.tensors, *call.targets))
    # A matrix may be an attention mask, whose values decide whether the model is causal.
    most = limits.CONSTANT_ELEMENTS * (16 if len(shape) == 2 else 1)
    if executor.compute or not (too_large or prod(shape) > most):
        return call.op(*mapped(_real, call.args), **mapped(_real, call.kwargs))
    if not all(isinstance(target, StandIn) for target in call.targets):
        raise executor.retry(values=True)
    device = {"device": None} if "device" in call.sig.arguments else {}
    return mapped(executor.stand_in, executor.by_torch(call.op, call.args, call.kwargs | device))


def view_constant(executor: Executor, call: OpCall, views: list[View]) -> Any:
    tracker, base = executor.tracker, call.args[0]
    if not base.is_contiguous():  # a reshape may then copy it
        draw([base])
    made = _constant_result(executor, call)
    if call.sig.name == "lift_fresh":  # a new tensor from a list, or numpy's own memory
        tracker.value(made).foreign = not made.untyped_storage().resizable()
        return made
    source = tracker.value(base)
    for view, tensor in zip(views, tensors_in(made), strict=False):
        if tensor is not base:
            dense = base.layout == torch.strided
            shared = dense and _real(tensor).untyped_storage() is _real(base).untyped_storage()
            value = tracker.bind(tensor, Tracked(tensor.shape, source if shared else None, view))
            value.learned, value.free = source.root.learned, source.root.free
            value.random = source.root.random
    return made


def _real(tensor: Tensor) -> Tensor:
    return tensor.backing if isinstance(tensor, StandIn) else tensor


def _same_shape(tensor: Tensor) -> Tensor:
    if tensor.numel() <= limits.CONSTANT_ELEMENTS and tensor.layout == torch.strided:
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _large_shape(call: OpCall) -> tuple[int, ...]:
    """The result's shape, where it may be much larger than what the operation is given."""
    name, tensors = call.sig.name, call.tensors
    if name in _SIZED or name in NEW:
        return tuple(call.named.self if name in _SIZED else call.named.size)
    if name in LIKE:
        return tuple(call.named.self.shape)
    if name == "repeat":
        return (tensors[0].numel(), *call.named.repeats)
    if name.startswith("upsample") and call.named.output_size:
        return (*tensors[0].shape[:2], *call.named.output_size)
    if tensors and (call.sig.pointwise or name in (*COPIES, "stack")):
        shape = tuple(map(max, zip_longest(*(t.shape[::-1] for t in tensors), fillvalue=1)))[::-1]
        return shape if prod(shape) > max(map(_stored, tensors)) else ()
    return ()


def _stored(tensor: Tensor) -> int:
    """Its elements, less those that `expand` only repeats."""
    if tensor.layout != torch.strided:
        return tensor.numel()
    return prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
