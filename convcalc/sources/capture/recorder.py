"""Seeing every operation of a run, and choosing how each is lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from types import SimpleNamespace as Call
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from convcalc import layers
from convcalc.graph import Source
from convcalc.layers import captured
from convcalc.sources.capture import arithmetic, constants, operations
from convcalc.sources.capture.ghosts import (
    Ghost,
    hollow,
    hollow_image,
    hollow_in_order,
    mapped,
    tensors_in,
)
from convcalc.sources.capture.memory import Value
from convcalc.sources.capture.results import Results
from convcalc.sources.capture.signatures import Signature, signature_of
from convcalc.sources.capture.views import VIEWS, View, viewed

_RULES = operations.RULES | arithmetic.RULES
_COPIES = ("clone", "_to_copy")
_SCALARS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
# Torch's own parts of these would be a row for each step, or would hide what the call was.
_KEPT_WHOLE = (
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "scaled_dot_product_attention",
    "stft",
    "istft",
)
# They rearrange along the axes that they name, and leave the others alone.
_SHUFFLES = ("flip", "index_select", "sort", "topk", "cumprod", "cummax", "cummin", "logcumsumexp")


class Recorder(TorchDispatchMode):
    """Runs below autograd, where torch's layers arrive whole, also from TorchScript."""

    def __init__(self, results: Results) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results, self.low, self.memory = results, results.low, results.memory

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports torch's compiler, which takes a second."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._record(op, signature_of(op), args, kwargs or {})

    def _record(self, op: Any, sig: Signature, args: Any, kwargs: dict[str, Any]) -> Any:
        call = sig.call(args, kwargs)
        tensors = list(tensors_in(vars(call)))
        view = VIEWS.get(sig.name) or VIEWS.get(f"{sig.name}.{sig.overload}")
        live = any([self.low.is_live(tensor) for tensor in tensors])
        if torch.Tag.inplace_view in op.tags and (view or live):
            with self:
                changed = getattr(torch.ops.aten, sig.name)(*args, **kwargs)
            self.rebind(args[0], changed)
            return args[0]
        if view:
            return self._views(op, sig, view(call), args, kwargs)
        if sig.composite and sig.aliases:
            return self._parts(op, args, kwargs)
        if not live or constants.reads_only_shapes(sig):
            return constants.computed(self.results, op, sig, call, args, kwargs)
        if sig.name in _SCALARS:
            return self.escaped("item" if "scalar" in sig.name else sig.name, op, args, kwargs)
        if sig.name == "embedding" and call.indices.is_floating_point():
            self.ask_for_ids(call.indices)
        if "dropout" in sig.name and not getattr(call, "train", True):
            return call.self
        targets = list(
            tensors_in([vars(call).pop(n) if n != "self" else call.self for n in sig.written])
        )
        if targets and not any(target.numel() for target in targets):
            return targets[0]
        for target in targets if self.results.compute else ():
            self.results.back_up(target)
        source = self._lowered(sig, call) if len(targets) < 2 else None
        if source is not None:
            return self._known(op, sig, call, source, targets, args, kwargs)
        if sig.composite and sig.name not in _KEPT_WHOLE:
            return self._parts(op, args, kwargs)
        return self._unknown(op, sig, call, targets, args, kwargs)

    def _parts(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _is_pointwise(self, sig: Signature) -> bool:
        declared = sig.pointwise and (not sig.composite or sig.name in captured.FUNCTIONS)
        named = sig.name in ("masked_fill", "floor_divide", "rsub")
        return declared or named or layers.folded(sig.name) in arithmetic.ACTIVATIONS

    def _lowered(self, sig: Signature, call: Call) -> Source | None:
        low = self.low
        if sig.name in _COPIES:
            return low.source(call.self)
        if sig.name in ("copy", "fill", "zero"):
            return self._overwritten(call.self, getattr(call, "src", getattr(call, "value", 0)))
        if sig.name != "cat" and not all(tensor.numel() for tensor in tensors_in(vars(call))):
            return None
        if rule := _RULES.get(sig.name):
            return rule(low, call)
        if self._is_pointwise(sig):
            return arithmetic.pointwise(sig.name, low, call, sig.defaults)
        return (
            arithmetic.reduction(sig.name, low, call) if sig.name in arithmetic.REDUCING else None
        )

    def _overwritten(self, target: Tensor, new: Any) -> Source:
        source = self.low.source(new if isinstance(new, Tensor) else torch.zeros(()))
        shape = self.low.tape.shapes[source]
        while len(shape) > target.dim() and shape[0] == 1:
            source, shape = self.low.tape.add("squeeze", {"dim": 0}, source), shape[1:]
        same = shape == target.shape
        return source if same else self.low.tape.add("expand", {"sizes": target.shape}, source)

    def _known(
        self,
        op: Any,
        sig: Signature,
        call: Call,
        source: Source,
        targets: Sequence[Tensor],
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        """The results of an operation with a rule. Several, as of max, read the same."""
        results, shape = self.results, self.low.tape.shapes[source]
        results.afford(shape)
        if results.compute or sig.results > 1 or (targets and shape != targets[0].shape):
            twins = results.by_torch(op, args, kwargs)
        else:
            twins = targets[0] if targets else self._hollow(op, sig, call, shape, args, kwargs)
        if targets:
            results.agree(sig.name, source, targets[0])
            self.memory.write(self.memory.value(targets[0]), source)
            return targets[0]
        return mapped(lambda twin: results.live(sig.name, source, twin), twins)

    def _hollow(
        self, op: Any, sig: Signature, call: Call, shape: Any, args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """Made here, because most of the meta device's rules are slow to load."""
        tensors = list(tensors_in(vars(call)))
        if sig.name in _COPIES:
            dtype, order = kwargs.get("dtype") or call.self.dtype, kwargs.get("memory_format")
            if order not in (None, torch.preserve_format):
                return torch.empty(shape, dtype=dtype, device="meta", memory_format=order)
            return hollow_in_order(shape, dtype, call.self)
        if sig.name in _RULES:
            floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
            dtype = kwargs.get("dtype") or (floats or [tensors[0].dtype])[0]
            image = sig.name in operations.IMAGE_RULES
            return hollow_image(shape, dtype, tensors[0]) if image else hollow(shape, dtype)
        # The same operation on tiny tensors gives the type of the result.
        most = 1 if self._is_pointwise(sig) else 2
        small = mapped(
            lambda t: torch.ones([min(size, most) for size in t.shape], dtype=t.dtype),
            (args, kwargs),
        )
        dtype = op(*small[0], **small[1]).dtype
        like = next((tensor for tensor in tensors if tensor.shape == shape), None)
        return hollow(shape, dtype) if like is None else hollow_in_order(shape, dtype, like)

    def _unknown(
        self,
        op: Any,
        sig: Signature,
        call: Call,
        targets: Sequence[Tensor],
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        results, tensors = self.results, list(tensors_in(vars(call)))
        name = sig.name.lstrip("_")
        if sig.name == "index" and any(t.is_floating_point() for t in tensors[1:]):
            self.ask_for_ids(tensors[1])
        twins = results.by_torch(op, args, kwargs)
        if sig.results and next(tensors_in(twins), None) is None:
            return self.escaped(name, op, args, kwargs)
        sources = [self.low.source(tensor) for tensor in (*tensors, *targets) if tensor.numel()]
        for target in targets:
            written = self.low.tape.opaque(name, target.shape, *sources)
            self.memory.write(self.memory.value(target), written)
        if targets and sig.results <= len(targets):
            return None if not sig.results else targets[0] if sig.results == 1 else tuple(targets)
        if sig.aliases:
            return mapped(lambda twin: self._view(name, tensors[0], None, twin), twins)
        dims = _shuffled_dims(sig, call)
        if (
            dims
            and not any(map(self.low.is_live, tensors[1:]))
            and prod(shape := next(tensors_in(twins)).shape)
        ):
            source = self.low.add(
                captured.shuffled(name), {"shape": shape, "dims": dims}, call.self
            )
            return mapped(lambda twin: results.live(name, source, twin), twins)
        return results.unknown(name, twins, tensors)

    def _views(
        self, op: Any, sig: Signature, views: list[View], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        base = args[0]
        if not self.low.is_live(base):
            return constants.viewed(self.results, op, views, args, kwargs)
        if len(views) == 1 and views[0].layer not in (None, "slice"):
            # A spec's message and fix come before torch's.
            self.low.tape.draft(views[0].layer or "", views[0].args, self.low.source(base))
        twins = self.results.by_torch(op, args, kwargs)
        remaining = iter(views)
        return mapped(lambda twin: self._view(sig.name, base, next(remaining), twin), twins)

    def _view(self, name: str, base: Tensor, view: View | None, twin: Tensor) -> Tensor:
        ghost, tape = self.results.ghost(twin), self.low.tape
        if not twin.numel():
            return ghost
        source = self.low.source(base)
        source = viewed(tape, view, source) if view else tape.opaque(name, twin.shape, source)
        self.results.agree(name, source, twin)
        # A reshape copies where the strides leave it no choice.
        original = self.results.twin(base)
        shared = twin.untyped_storage() is original.untyped_storage() or not isinstance(base, Ghost)
        if shared:
            self.alias(ghost, base, view, source)
        else:
            self.memory.made(ghost, lambda: source)
        return ghost

    def alias(self, ghost: Tensor, base: Tensor, view: View | None, source: Source) -> None:
        value = self.memory.bind(ghost, Value(ghost.shape, self.memory.value(base), view))
        value.content = lambda: source

    def rebind(self, tensor: Tensor, new: Tensor) -> None:
        """`tensor` becomes another name for `new`, as after `tensor.data = new`."""
        results, value = self.results, self.memory.value(new)
        with torch._C._DisableTorchDispatch():
            if not isinstance(tensor, Ghost):
                results.undo.callback(setattr, tensor, "data", tensor.data)
                real = results.compute or not isinstance(new, Ghost)
                tensor.data = getattr(new, "twin", new) if real else tensor.new_empty(new.shape)
            else:
                tensor.twin = results.twin(new)
                tensor.data = Ghost(tensor.twin, tensor.device)
        if isinstance(tensor, torch.nn.Parameter) and not value.root.live:
            value.root.learned = {id(tensor): tensor} | value.root.learned
        self.memory.bind(tensor, value)

    def escaped(self, how: str, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Values of the input leave torch, where nothing can follow them."""
        if not self.results.compute:
            raise self.results.retry("values")
        self.low.escape = self.low.escape or how
        return self.results.by_torch(op, args, kwargs)

    def ask_for_ids(self, indices: Tensor) -> None:
        if self.low.is_live(indices) and not self.results.ids:
            raise self.results.retry("ids")


def _shuffled_dims(sig: Signature, call: Call) -> list[int]:
    if sig.name == "index":
        indexed = [(dim, index) for dim, index in enumerate(call.indices) if index is not None]
        return [indexed[0][0]] if len(indexed) == 1 and indexed[0][1].dim() == 1 else []
    if sig.name not in _SHUFFLES or not call.self.dim():
        return []
    return sorted(dim % call.self.dim() for dim in getattr(call, "dims", None) or [call.dim])
