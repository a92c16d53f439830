"""Following the storages of a run: which tensors share one, and how long the model holds it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from convcalc.graph import TensorId
from convcalc.graph.footprints import Footprint, Held, Moment
from convcalc.layers.memory import NEGLIGIBLE, Operand
from convcalc.readers.ops.log import ATOMS, LayerLog
from convcalc.readers.torch import internals
from convcalc.readers.torch.operators import COPIES, OpCall, reads_only_shapes
from convcalc.readers.torch.tensors import Tracker, tensors_in

# The row of an attention call may not read these, but they decide what it keeps.
_ATTENTION_OPERANDS = ("key", "value", "attn_mask")
# Their rows hold a fixed index as numbers. These are the operands that autograd keeps.
_KEPT = {"gather": slice(None), "index": slice(1, None), "index_select": slice(1, None)}
_LOSSES = ("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")
# Torch allocates their result at the size of their input, and keeps that room if it needs less.
_ALLOCATED_AS_INPUT = ("im2col", "col2im", *_LOSSES)
# Work on weights alone has no row, so what it keeps is unknown. These keep a few indices at most.
_KEEPING_NO_VALUES = (*COPIES, "embedding", "index", "cat", "stack", "repeat", "_weight_norm")
_CHECKPOINTING = vars(torch.utils.checkpoint)
_NO_GRAD = {torch.no_grad.__enter__.__code__: 1, torch.no_grad.__exit__.__code__: -1}


class _Storage:
    """Counts as alive for as long as a tensor of the run refers to it."""

    def __init__(self, ledger: Ledger, size: int) -> None:
        self.ledger, self.bytes, self.number = ledger, size, next(ledger.numbers)
        self.learns = False  # something that needs gradients was written into it
        ledger.alive += size

    def __del__(self) -> None:
        self.ledger.alive -= self.bytes


class _Made(NamedTuple):
    storage: _Storage | None  # None for a view of a weight or a buffer
    learns: bool
    tensor: ref[Tensor]  # held only so that its callback removes this record
    result: int  # its place among the results of its operation


class Ledger:
    """Gives each entry of the log its footprint."""

    def __init__(self, log: LayerLog, tracker: Tracker) -> None:
        self.log, self.tracker = log, tracker
        self.alive, self.numbers = 0, count()
        self._made: dict[int, _Made] = {}  # by id; an entry goes when its tensor does
        self._done = len(log.entries)  # the entries so far that have a footprint
        # Of the operations since the last layer, which have no row:
        self._rowless: list[str] = []  # each with its arguments
        self._earlier = 0  # the most bytes that were alive
        self._from_weights = 0  # the bytes that they computed from weights
        # Of gradients:
        self._no_grad = 0  # how many no_grad blocks the model is in
        self._in_inference = torch.is_inference_mode_enabled()  # before the model ran
        self._switched = False  # it turned gradients on or off in some other way
        self._operations = 0  # how many have begun
        # Of the operation that is running:
        self._depth = 0  # one operation may be recorded by its parts
        self._read: dict[TensorId, Held] = {}
        self._given: dict[TensorId, Tensor] = {}
        self._weights: dict[int, Sequence[Tensor]] = {}

    def take_inputs(self, inputs: Iterable[Tensor]) -> None:
        for tensor in inputs:
            self._enter(tensor, _Storage(self, _storage_bytes(tensor)), False)
        self._given.clear()

    def reads(self, source: TensorId, tensor: Tensor) -> None:
        if self._depth:
            self._read[source] = self._held(tensor)
        # One row stands for all the results of its operation, as for max's values and indices.
        if (made := self._made.get(id(tensor))) and made.result and not source.state:
            self._rowless.append(f"result[{made.result}]")

    def gives(self, source: TensorId, tensor: Tensor) -> None:
        if self._depth:
            self._given.setdefault(source, tensor)

    def renames(self, tensor: Tensor, base: Tensor) -> None:
        """`tensor` stands for `base` itself."""
        self._place(tensor, [base], self._learns(base))

    def owns(self, index: int, weights: Sequence[Tensor]) -> None:
        self._weights[index] = weights

    def switches_gradients(self, frame: FrameType | None) -> None:
        """The model turns gradients on or off.

        They are off throughout a recording, so only the stack shows whether this is `no_grad`.
        """
        while frame and frame.f_code not in _NO_GRAD:
            frame = frame.f_back
        self._no_grad += _NO_GRAD[frame.f_code] if frame else 0
        self._switched |= frame is None

    def following(self, call: OpCall, record: Callable[[OpCall], Any]) -> Any:
        """Records the call with `record`, and gives footprints to the rows that this adds."""
        self.settle()
        self._depth, self._operations = self._depth + 1, self._operations + 1
        before, number = self.alive, self._operations
        try:
            made = record(call)
            # An operation that was recorded by its parts has nothing to add to them.
            if made is not None and number == self._operations:
                self._finish(call, before, list(tensors_in(made)))
            elif call.sig.name == "resize_as":  # its parts make a tensor that is gone by now
                self._enter(made, _Storage(self, _storage_bytes(made)), False)
            return made
        finally:
            self._depth -= 1
            self._read.clear()
            self._given.clear()

    def settle(self) -> None:
        """Gives footprints to the rows that no operation added, such as a view read again."""
        if self._done < len(self.log.entries):
            self._stamp(Footprint(moment=Moment(self.alive, self.alive, 0), single=True))

    def close(self) -> None:
        """What follows the last layer, such as a cast, is counted with it."""
        self.settle()
        entry = self.log.entries[-1]
        if entry.footprint and (moment := entry.footprint.moment):
            moment = moment._replace(earlier=max(moment.earlier, self._earlier))
            beside = [*entry.footprint.beside, *self._rowless]
            footprint = entry.footprint._replace(moment=moment, beside=beside)
            self.log.entries[-1] = entry._replace(footprint=footprint)

    def _finish(self, call: OpCall, before: int, results: Sequence[Tensor]) -> None:
        name, autograd, operands = call.sig.name, self._autograd(), [*call.tensors, *call.targets]
        stops = autograd is False or name == "detach" or reads_only_shapes(call.sig)
        learns = not stops and any(map(self._learns, operands))
        least = operands[0].numel() * operands[0].itemsize if name in _ALLOCATED_AS_INPUT else 0
        for result, tensor in enumerate(results):
            self._place(tensor, operands, learns and _has_gradients(tensor), result, least)
        for target in call.targets:
            if (known := self._made.get(id(target))) and known.storage:
                known.storage.learns |= learns and _has_gradients(target)
        if self._done < len(self.log.entries):
            self._stamp(self._footprint(call, before, autograd, results))
            self._rowless, self._earlier, self._from_weights = [], 0, 0
            return
        self._earlier = max(self._earlier, self.alive)
        if learns and not (call.sig.aliases or name.startswith(_KEEPING_NO_VALUES)):
            self._from_weights += self.alive - before
        if name == "detach" or not (call.sig.aliases or name == "clone"):
            self._rowless.append(_call_text(call))

    def _footprint(
        self, call: OpCall, before: int, autograd: bool | None, results: Sequence[Tensor]
    ) -> Footprint:
        """What all the rows of one call have in common."""
        name, named = call.sig.name, call.named
        *_, caller, module = None, *(one.module for one in self.log.stack[-2:])
        may_fuse = _may_fuse(module)
        fused = may_fuse and _takes_fast_path(call)
        in_place = name in ("relu", "gelu") and any(map(_is_one_kernel, (caller, module)))
        # A view's row says all about it, unless it has no rule, as for a diagonal.
        lacks_rule = (one.base and not one.view for one in map(self.tracker.value, results))
        unlisted = {} if call.sig.aliases and not any(lacks_rule) else _plain_arguments(call)
        if "dropout_p" in call.sig.arguments:
            unlisted["fused"] = fused
            for key in _ATTENTION_OPERANDS:
                if isinstance(operand := getattr(named, key, None), Tensor):
                    unlisted[key] = self._held(operand)
        return Footprint(
            single=not call.sig.composite,
            moment=Moment(before, before if in_place else self.alive, self._earlier),
            also_kept=list(map(self._held, call.tensors[_KEPT[name]])) if name in _KEPT else (),
            unlisted=unlisted,
            beside=self._rowless,
            returns_more=len(results) > 1,
            holds_more=may_fuse and not fused,
            keeps_more=self._from_weights * NEGLIGIBLE > self.alive,
            autograd=autograd,
        )

    def _stamp(self, common: Footprint) -> None:
        """Gives each new row `common`, with its own inputs, output and weights."""
        entries = self.log.entries
        for index in range(self._done, len(entries)):
            given = self._given.get(TensorId(index))
            footprint = common._replace(
                inputs=[self._read.get(source) for source in entries[index].sources],
                output=None if given is None else self._held(given),
            )
            if weights := self._weights.pop(index, None):
                made = [self._held(weight) for weight in weights if id(weight) in self._made]
                learning = set(map(self._learns, weights))
                footprint = with_weights(footprint, map(self._stored, weights))._replace(
                    frozen=not any(learning), also_kept=[*common.also_kept, *made]
                )
                if len(learning) > 1 and footprint.autograd:  # no rule knows partly frozen layers
                    footprint = footprint._replace(autograd=None)
            entries[index] = entries[index]._replace(footprint=footprint)
        self._done = len(entries)

    def _stored(self, weight: Tensor) -> Tensor:
        """The parameter itself, where the layer got a cast or another function of it."""
        behind = self.tracker.value(weight).root.learned.values()
        return next((one for one in behind if one.numel() == weight.numel()), weight)

    def _place(
        self,
        tensor: Tensor,
        operands: Sequence[Tensor],
        learns: bool,
        result: int = 0,
        least: int = 0,
    ) -> None:
        """Puts it in an operand's storage, or else in a new one of at least `least` bytes."""
        if any(tensor is operand for operand in operands):
            return
        root, storage = self.tracker.value(tensor).root, _storage(tensor)
        for operand in operands:
            if self.tracker.value(operand).root is root or _storage(operand) is storage:
                base = self._made.get(id(operand))
                return self._enter(tensor, base.storage if base else None, learns)
        self._enter(tensor, _Storage(self, max(_storage_bytes(tensor), least)), learns, result)

    def _enter(
        self, tensor: Tensor, storage: _Storage | None, learns: bool, result: int = 0
    ) -> None:
        key, made = id(tensor), self._made
        made[key] = _Made(storage, learns, ref(tensor, lambda _: made.pop(key, None)), result)

    def _learns(self, tensor: Tensor) -> bool:
        made = self._made.get(id(tensor))
        if made is None:
            return tensor.requires_grad
        if made.storage is None:
            return made.learns
        return made.learns or made.storage.learns or tensor.requires_grad

    def _held(self, tensor: Tensor) -> Held:
        operand = Operand(
            tuple(tensor.shape),
            tensor.stride() if tensor.layout == torch.strided else (0,) * tensor.dim(),
            tensor.numel(),
            tensor.element_size(),
            _has_gradients(tensor),
            self._learns(tensor),
        )
        made = self._made.get(id(tensor))
        if made and made.storage:
            return Held(operand, made.storage.number, made.storage.bytes)
        return Held(operand, None, 0)

    def _autograd(self) -> bool | None:
        """As `Footprint.autograd`. A custom Function and a checkpoint keep what they like."""
        if self._no_grad or torch.is_inference_mode_enabled() > self._in_inference:
            return None if self._switched else False
        if self._switched or not (self._in_inference or internals.is_forward_grad_enabled()):
            return None
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals is not _CHECKPOINTING:
            frame = frame.f_back
        return None if frame else True


def with_weights(footprint: Footprint, weights: Iterable[Tensor]) -> Footprint:
    return footprint._replace(weight_bytes=sum(w.numel() * w.element_size() for w in weights))


def _plain_arguments(call: OpCall) -> dict[str, Any]:
    """Its numbers, flags, words and dtypes, and lists of those."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return type(value) in ATOMS or isinstance(value, torch.dtype)

    return {name: value for name, value in vars(call.named).items() if is_plain(value)}


def _call_text(call: OpCall) -> str:
    given = _plain_arguments(call).items()
    words = [f"{name}={value}" for name, value in given if value != call.sig.defaults.get(name)]
    return f"{call.sig.name.lstrip('_')}({', '.join(words)})"


def _takes_fast_path(call: OpCall) -> bool:
    """For a call by a module that has one. With a mask, that rests on a dtype that is lost here."""
    if "need_weights" not in call.sig.arguments or call.named.self.dim() != 3:
        return False
    return call.named.attn_mask is None and call.named.key_padding_mask is None


def _may_fuse(module: Any) -> bool:
    """Whether it is attention that has a fast path in inference. A recording never takes that."""
    return (
        isinstance(module, nn.MultiheadAttention)
        and torch.backends.mha.get_fastpath_enabled()
        and not (module.training or module.add_zero_attn or torch.is_autocast_enabled())
        and bool(module.batch_first and module.num_heads % 2 == 0)
        and module.in_proj_bias is not None
        and module.bias_k is None
    )


def _is_one_kernel(module: Any) -> bool:
    """Whether it is an encoder layer that inference runs whole, with its activation in place."""
    return (
        getattr(type(module), "forward", None) is nn.TransformerEncoderLayer.forward
        and _may_fuse(module.self_attn)
        and bool(module.activation_relu_or_gelu)
        and not any(one._forward_hooks or one._forward_pre_hooks for one in module.modules())
    )


def _has_gradients(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _storage(tensor: Tensor) -> Any:
    """A sparse tensor has none, and stands for its own."""
    backing = getattr(tensor, "backing", tensor)
    return backing.untyped_storage() if backing.layout == torch.strided else backing


def _storage_bytes(tensor: Tensor) -> int:
    return int(_storage(tensor).nbytes()) if tensor.layout == torch.strided else 0
