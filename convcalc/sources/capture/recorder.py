"""Seeing every operation of a run, and choosing how each is lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from convcalc.graph import Source
from convcalc.sources.capture import arithmetic, constants, operations, products, recorded
from convcalc.sources.capture.ghosts import Ghost, mapped, tensors_in
from convcalc.sources.capture.prediction import predicted
from convcalc.sources.capture.results import Results
from convcalc.sources.capture.signatures import Call, call_of
from convcalc.sources.capture.tape import Rejected
from convcalc.sources.capture.views import VIEWS, View, viewed

_RULES = operations.RULES | products.RULES
_SCALARS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
# Torch's own parts of these would be a row for each step, or would hide what the call was.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "_pad_packed_sequence")
_KEPT_WHOLE = (*_RECURRENT, "scaled_dot_product_attention", "istft")
# They rearrange along the axes that they name, and leave the others alone.
_FOURIER = ("_fft_r2c", "_fft_c2c", "_fft_c2r")
_SHUFFLES = (
    *_FOURIER,
    "flip",
    "index_select",
    "sort",
    "topk",
    "cumprod",
    "cummax",
    "cummin",
    "logcumsumexp",
)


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
            return self._record(call_of(op, args, kwargs or {}))

    def _record(self, call: Call) -> Any:
        sig = call.sig
        view = VIEWS.get(sig.name) or VIEWS.get(f"{sig.name}.{sig.overload}")
        live = any(map(self.low.is_live, call.tensors))
        if torch.Tag.inplace_view in call.op.tags and (view or live):
            return self._restrided(call)
        if view and not sig.written:
            views = view(call.named)
            return self._views(call, views) if live else constants.viewed(self.results, call, views)
        if sig.composite and sig.aliases:
            return self._parts(call)
        if not live or constants.reads_only_shapes(sig):
            return constants.computed(self.results, call)
        if sig.name in _SCALARS:
            return self.results.escaped("item", call.op, call.args, call.kwargs)
        if sig.name in ("embedding", "one_hot", "index"):
            self.results.need_ids(call.tensors[-1])
        if "dropout" in sig.name and sig.composite and not (call.named.train and call.named.p):
            return call.named.self
        if sig.written == ("self",) and not any(target.numel() for target in call.targets):
            return call.named.self
        for target in call.targets:
            self.results.before_write(target)
        source = self._lowered(call) if len(call.targets) < 2 else None
        if source is not None:
            return self._known(call, source)
        if sig.composite and sig.name not in _KEPT_WHOLE:
            return self._parts(call)
        return self._unknown(call)

    def _parts(self, call: Call) -> Any:
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        with self:
            return call.op._op_dk(key, *call.args, **call.kwargs)

    def _restrided(self, call: Call) -> Any:
        """A view taken in place, such as `unsqueeze_`."""
        with self:
            changed = getattr(torch.ops.aten, call.sig.name)(*call.args, **call.kwargs)
        self.results.rebind(call.args[0], changed)
        return call.args[0]

    def _lowered(self, call: Call) -> Source | None:
        """Torch accepts some arguments that a spec may not have, so there it has the last word."""
        try:
            return self._by_rule(call)
        except Rejected as rejected:
            if rejected.certain:
                raise
            if not self.results.compute:
                raise self.results.retry("values") from None
            try:
                copies = mapped(lambda t: self.results.twin(t).clone(), (call.args, call.kwargs))
                call.op(*copies[0], **copies[1])
            except (RuntimeError, ValueError, IndexError):
                raise rejected from None
            return None

    def _by_rule(self, call: Call) -> Source | None:
        low, name = self.low, call.sig.name
        if name != "cat" and not all(tensor.numel() for tensor in call.tensors):
            return None
        if rule := _RULES.get(name):
            return rule(low, call.named)
        if arithmetic.is_pointwise(call.sig):
            return arithmetic.pointwise(name, low, call.named, call.sig.defaults)
        return arithmetic.reduction(name, low, call.named) if name in arithmetic.REDUCING else None

    def _known(self, call: Call, source: Source) -> Any:
        """The results of an operation with a rule. Several, as of max, all read the same."""
        results, shape = self.results, self.low.tape.shapes[source]
        results.afford(shape)
        twins = None
        if results.compute or call.sig.results > 1 or any(t.shape != shape for t in call.targets):
            twins = results.by_trial(call)
        if call.targets:
            return self._written(call, [source])
        twins = predicted(call, shape) if twins is None else twins
        return mapped(lambda twin: results.live(call.sig.name, source, twin), twins)

    def _written(self, call: Call, sources: Sequence[Source]) -> Any:
        for target, source in zip(call.targets, sources, strict=True):
            value = self.memory.value(target)
            if value.shape != self.low.tape.shapes[source]:
                problem = f"{call.sig.name} resizes its out= tensor, which cannot be recorded"
                raise self.results.refuse(problem, "use the value that it returns")
            self.memory.write(value, source)
        returned = call.targets[: call.sig.results]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _unknown(self, call: Call) -> Any:
        results, name = self.results, call.sig.name.lstrip("_")
        for target in call.targets:
            if target.numel():
                self.low.source(target)  # before the operation overwrites it
        if _shape_follows_values(call):
            twins = results.escaped(name, call.op, call.args, call.kwargs)
        else:
            twins = results.by_trial(call)
        if not all(isinstance(twin, Tensor | list | None) for twin in _listed(twins)):
            results.escape(name)
        if call.sig.aliases:
            return mapped(lambda twin: self._view(name, call.tensors[0], None, twin), twins)
        first = next(tensors_in(twins), None)
        dims = _shuffled_dims(call)
        alone = not call.targets and not any(map(self.low.is_live, call.tensors[1:]))
        if dims and alone and first is not None and first.numel():
            for index in call.tensors[1:]:
                self.low.count(self.memory.value(index))
            args = {"shape": first.shape, "dims": dims}
            source = self.low.add(recorded.shuffled(name), args, call.tensors[0])
            return mapped(lambda twin: results.live(name, source, twin), twins)
        read = [self.low.source(t) for t in (*call.tensors, *call.targets) if t.numel()]
        if call.targets:
            shapes = [results.twin(target).shape for target in call.targets]
            shapes = (
                [t.shape for t in tensors_in(twins)] if call.sig.results == len(shapes) else shapes
            )
            written = self._written(call, [self.low.tape.opaque(name, s, *read) for s in shapes])
            if call.sig.results <= len(call.targets):
                return written
        return results.unknown(name, twins, read)

    def _views(self, call: Call, views: list[View]) -> Any:
        base, (layer, args) = call.args[0], views[0] if views else (None, {})
        if layer not in (None, "slice") and 0 not in args.get("sizes", ()):
            # A spec's message and fix come before torch's.
            self.low.tape.draft(str(layer), args, self.low.source(base))
        twins = self.results.by_torch(call.op, call.args, call.kwargs)
        remaining = iter(views)
        return mapped(lambda twin: self._view(call.sig.name, base, next(remaining), twin), twins)

    def _view(self, name: str, base: Tensor, view: View | None, twin: Tensor) -> Tensor:
        results, tape = self.results, self.low.tape
        if not twin.numel():
            return results.ghost(twin)
        source = self.low.source(base)
        source = viewed(tape, view, source) if view else tape.opaque(name, twin.shape, source)
        # A reshape copies where the strides leave it no choice.
        if isinstance(base, Ghost) and twin.untyped_storage() is not base.twin.untyped_storage():
            return results.live(name, source, twin)
        return results.alias(name, source, twin, base, view)


def _listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _shape_follows_values(call: Call) -> bool:
    """As for nonzero: the result's size then tells the model something about its input."""
    if call.sig.name == "index":
        return any(
            index.dtype in (torch.bool, torch.uint8) and isinstance(index, Ghost)
            for index in call.tensors[1:]
        )
    return torch.Tag.dynamic_output_shape in call.op.tags


def _shuffled_dims(call: Call) -> list[int]:
    named, rank = call.named, call.tensors[0].dim()
    if call.sig.name == "index":
        indexed = [dim for dim, index in enumerate(named.indices) if index is not None]
        return indexed if [index.dim() for index in call.tensors[1:]] == [1] else []
    if call.sig.name not in _SHUFFLES or not rank:
        return []
    dims = named.dims if hasattr(named, "dims") else named.dim
    return sorted(dim % rank for dim in (dims if isinstance(dims, list) else [dims]))
