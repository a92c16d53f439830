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
from convcalc.readers.ops.log import LayerLog
from convcalc.readers.torch import internals
from convcalc.readers.torch.operators import COPIES, OpCall, reads_only_shapes
from convcalc.readers.torch.tensors import Tracker, tensors_in

# The arguments of attention that decide what it keeps, and that its row may leave out.
_UNLISTED = (
    "key",
    "value",
    "attn_mask",
    "dropout_p",
    "is_causal",
    "need_weights",
    "average_attn_weights",
)
# Operations that read no input have no row, and so no rule. These keep at most a few indices.
_KEEPING_NO_VALUES = (*COPIES, "embedding", "index", "cat", "stack", "repeat", "_weight_norm")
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
    tensor: ref[Tensor]


class Ledger:
    """Gives each entry of the log its footprint."""

    def __init__(self, log: LayerLog, tracker: Tracker) -> None:
        self.log, self.tracker = log, tracker
        self.alive, self.numbers = 0, count()
        self._made: dict[int, _Made] = {}  # by id; an entry goes when its tensor does
        self._done = len(log.entries)  # the entries so far that have a footprint
        self._earlier = 0
        self._from_weights = 0  # bytes that were computed from weights since the last layer
        self._no_grad = 0  # how many such blocks the model is in
        self._in_inference = torch.is_inference_mode_enabled()  # as our caller is
        self._switched = False  # it turned gradients on or off in some other way
        self._depth = self._operations = 0
        # Of the operation that is running:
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

    def gives(self, source: TensorId, tensor: Tensor) -> None:
        if self._depth:
            self._given.setdefault(source, tensor)

    def renames(self, tensor: Tensor, base: Tensor) -> None:
        """`tensor` stands for `base` itself."""
        self._place(tensor, [base], self._learns(base))

    def owns(self, index: int, weights: Sequence[Tensor]) -> None:
        self._weights[index] = weights

    def switches_gradients(self, frame: FrameType | None) -> None:
        """A recording runs without gradients, so only the caller shows what a switch means."""
        while frame and frame.f_code not in _NO_GRAD:
            frame = frame.f_back
        self._no_grad += _NO_GRAD[frame.f_code] if frame else 0
        self._switched |= frame is None

    def following(self, call: OpCall, record: Callable[[OpCall], Any]) -> Any:
        """What `record` returns for the call."""
        self.settle()
        self._depth, self._operations = self._depth + 1, self._operations + 1
        before, number = self.alive, self._operations
        try:
            made = record(call)
            # An operation that was recorded by its parts has nothing to add to them.
            if made is not None and number == self._operations:
                self._finish(call, before, list(tensors_in(made)))
            return made
        finally:
            self._depth -= 1
            self._read.clear()
            self._given.clear()

    def settle(self) -> None:
        """For the entries that no operation gave, such as a view that is taken again."""
        if self._done < len(self.log.entries):
            self._stamp(Footprint(moment=Moment(self.alive, self.alive, 0), single=True))

    def close(self) -> None:
        """What follows the last layer, such as a cast, is counted with it."""
        self.settle()
        entry = self.log.entries[-1]
        if entry.footprint and (moment := entry.footprint.moment):
            moment = moment._replace(earlier=max(moment.earlier, self._earlier))
            self.log.entries[-1] = entry._replace(footprint=entry.footprint._replace(moment=moment))

    def _finish(self, call: OpCall, before: int, results: Sequence[Tensor]) -> None:
        autograd, operands = self._autograd(), [*call.tensors, *call.targets]
        stops = autograd is False or call.sig.name == "detach" or reads_only_shapes(call.sig)
        learns = not stops and any(map(self._learns, operands))
        for tensor in results:
            self._place(tensor, operands, learns and _has_gradients(tensor))
        for target in call.targets:
            if (known := self._made.get(id(target))) and known.storage:
                known.storage.learns |= learns and _has_gradients(target)
        if self._done == len(self.log.entries):
            self._earlier = max(self._earlier, self.alive)
            if learns and not (call.sig.aliases or call.sig.name.startswith(_KEEPING_NO_VALUES)):
                self._from_weights += self.alive - before
            return
        attends = "dropout_p" in call.sig.arguments
        unlisted = {name: getattr(call.named, name, None) for name in _UNLISTED if attends}
        *_, caller, module = None, *(one.module for one in self.log.stack)
        may_fuse, masks = _may_fuse(module), ("attn_mask", "key_padding_mask")
        # Whether a mask allows the fast path depends on its dtype, which is lost by now.
        fused = may_fuse and "need_weights" in call.sig.arguments and call.named.self.dim() == 3
        fused &= all(getattr(call.named, name, None) is None for name in masks)
        unlisted |= {"fused": fused} if attends else {}
        in_place = call.sig.name in ("relu", "gelu") and any(map(_is_one_kernel, (caller, module)))
        self._stamp(
            Footprint(
                single=not call.sig.composite,
                moment=Moment(before, before if in_place else self.alive, self._earlier),
                unlisted={
                    name: self._held(value) if isinstance(value, Tensor) else value
                    for name, value in unlisted.items()
                },
                returns_more=len(results) > 1,
                train=getattr(call.named, "training", getattr(call.named, "train", None)),
                holds_more=may_fuse and not fused,
                keeps_more=self._from_weights * NEGLIGIBLE > self.alive,
                autograd=autograd,
            )
        )
        self._earlier = self._from_weights = 0

    def _stamp(self, common: Footprint) -> None:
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
                    frozen=True not in learning, made_weights=made
                )
                if len(learning) > 1 and footprint.autograd:  # no rule knows partly frozen layers
                    footprint = footprint._replace(autograd=None)
            entries[index] = entries[index]._replace(footprint=footprint)
        self._done = len(entries)

    def _stored(self, weight: Tensor) -> Tensor:
        """The parameter itself, where the layer got a cast or another function of it."""
        behind = self.tracker.value(weight).root.learned.values()
        return next((one for one in behind if one.numel() == weight.numel()), weight)

    def _place(self, tensor: Tensor, operands: Sequence[Tensor], learns: bool) -> None:
        if any(tensor is operand for operand in operands):
            return
        root, storage = self.tracker.value(tensor).root, _storage(tensor)
        for operand in operands:
            if self.tracker.value(operand).root is root or _storage(operand) is storage:
                base = self._made.get(id(operand))
                return self._enter(tensor, base.storage if base else None, learns)
        self._enter(tensor, _Storage(self, _storage_bytes(tensor)), learns)

    def _enter(self, tensor: Tensor, storage: _Storage | None, learns: bool) -> None:
        key, made = id(tensor), self._made
        made[key] = _Made(storage, learns, ref(tensor, lambda _: made.pop(key, None)))

    def _learns(self, tensor: Tensor) -> bool:
        if made := self._made.get(id(tensor)):
            return made.learns or bool(
                made.storage and (made.storage.learns or tensor.requires_grad)
            )
        return tensor.requires_grad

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
        while frame and frame.f_code.co_filename != torch.utils.checkpoint.__file__:
            frame = frame.f_back
        return None if frame else True


def with_weights(footprint: Footprint, weights: Iterable[Tensor]) -> Footprint:
    return footprint._replace(weight_bytes=sum(w.numel() * w.element_size() for w in weights))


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
