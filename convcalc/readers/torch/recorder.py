"""Seeing every operation of a run, and choosing how each is lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convcalc.graph import TensorId
from convcalc.readers.torch import (
    arithmetic,
    constants,
    costs,
    functions,
    internals,
    miniature,
    operations,
    products,
    recorded,
    sequences,
)
from convcalc.readers.torch.ghosts import Ghost, mapped, tensors_in
from convcalc.readers.torch.module_rows import layer_of
from convcalc.readers.torch.operations import Rule
from convcalc.readers.torch.results import Results
from convcalc.readers.torch.signatures import Call, Signature, call_of, call_of_function
from convcalc.readers.torch.tape import Rejected
from convcalc.readers.torch.views import SAME, VIEWS, View, viewed
from convcalc.shapes import per_sample

_RULES = operations.RULES | products.RULES
_SCALARS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
# Torch's own parts of these would be a row for each step, or would hide what the call was.
_KEPT_WHOLE = (*costs.RECURRENT, "_pad_packed_sequence", "scaled_dot_product_attention", "istft")
# Of constants, their parts are run one by one, so that the products among them are counted.
_MADE_OF_PRODUCTS = (
    "einsum",
    "tensordot",
    "inner",
    "linalg_multi_dot",
    *(f"{name}_cell" for name in costs.RECURRENT),
)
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


class Recorder(internals.DispatchMode):
    """Runs below autograd, where torch's layers arrive whole, also from TorchScript."""

    def __init__(self, results: Results) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.results, self.low, self.memory = results, results.low, results.memory
        self.selects_boxes = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_function_modes():
            return self._record(call_of(op, args, kwargs or {}))

    def _record(self, call: Call) -> Any:
        sig = call.sig
        view = VIEWS.get(sig.name) or VIEWS.get(f"{sig.name}.{sig.overload}")
        live = any(map(self.memory.is_live, call.tensors))
        if torch.Tag.inplace_view in sig.tags and (view or live):
            return self._restrided(call)
        if view and not sig.written:
            views = view(call.named)
            return self._views(call, views) if live else constants.viewed(self.results, call, views)
        if sig.composite and sig.aliases:
            return self._parts(call)
        if not live or constants.reads_only_shapes(sig):
            return self._constant(call)
        if sig.name == "_nested_tensor_from_mask_left_aligned":
            return False  # it only chooses a fused kernel, which a recording never takes
        if sig.name in _SCALARS:
            return self.results.escaped("item", call.op, call.args, call.kwargs)
        if sig.name in ("embedding", "one_hot", "index"):
            self.results.need_ids(call.tensors[-1])
        if "dropout" in sig.name and sig.composite and not (call.named.train and call.named.p):
            return call.named.self
        if sig.written == ("self",) and not any(target.numel() for target in call.targets):
            return call.named.self
        made = self._by_rule(call, _rule_for(sig))
        if made is not None:
            return made
        if sig.composite and sig.name not in _KEPT_WHOLE:
            return self._parts(call)
        return self._unknown(call)

    def record_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One of `functions.WHOLE`: as one layer if it can be, and else by its operators."""
        call, made = call_of_function(function, args, kwargs), None
        with internals.unrecorded():
            if self.low.is_live(call.named.self):
                call = self._with_doubts(call)
                made = self._function(call)
        return function(*call.args) if made is None else made

    def _function(self, call: Call) -> Any:
        name, named = call.sig.name, call.named
        if name in functions.DROPOUTS and not (named.training and named.p):
            # It does nothing, and has a row only to stand for its module.
            kind: type = type(self.low.tape.stack[-1].module)
            own = (layer := layer_of(kind)) and layer.name == functions.DROPOUTS[name]
            return (
                self.results.passed_on(functions.DROPOUTS[name], vars(named), named.self)
                if own
                else None
            )
        if name == "embedding":
            self.results.need_ids(named.self)
            if named.max_norm is not None and self.results.compute:
                self.results.back_up(named.weight)
        elif name == "local_response_norm":  # it takes a view
            self.results.need_true_strides()
        return self._by_rule(call, functions.RULES.get(name))

    def _with_doubts(self, call: Call) -> Call:
        """Attention that torch's kernels mask differently becomes a bound on them all."""
        if call.sig.name != sequences.ATTENTION or not sequences.kernels_may_differ(
            self.low, call.named
        ):
            return call
        x = call.named.self
        marked = self.low.tape.masked(self.low.source(x), [0])
        x = self.results.alias("mask", marked, self.results.twin(x), x, SAME)
        changed = vars(call.named) | {"self": x, "key": x, "value": x, "is_causal": False}
        return call_of_function(call.op, tuple(changed.values()), {})

    def _constant(self, call: Call) -> Any:
        sig = call.sig
        if sig.name in _MADE_OF_PRODUCTS and sig.composite:
            return self._parts(call)
        decides = sig.name in _SCALARS or _shape_follows_values(call, self.memory.is_random)
        if decides and any(map(self.memory.is_random, call.tensors)):
            self.results.escape_random()
        made = constants.computed(self.results, call)
        first = next(tensors_in(made), None)
        sums = costs.sums_of(call, first.shape) if first is not None and first.numel() else None
        if sums and sums.terms:
            self.low.tape.precomputed(*sums)
        return made

    def _parts(self, call: Call) -> Any:
        with self:
            return internals.run_parts(call.op, call.args, call.kwargs)

    def _restrided(self, call: Call) -> Any:
        """A view taken in place, such as `unsqueeze_`."""
        with self:
            if call.sig.name == "resize_as" and not call.args[0].numel():  # it reads only a shape
                changed = call.args[0].new_empty(call.args[1].shape)
            else:
                changed = getattr(torch.ops.aten, call.sig.name)(*call.args, **call.kwargs)
        self.results.rebind(call.args[0], changed)
        return call.args[0]

    def _by_rule(self, call: Call, rule: Rule | None) -> Any:
        """The call's results, or None if no rule describes it.

        Torch accepts some arguments that a spec may not have, so there it has the last word.
        """
        results, name = self.results, call.sig.name
        for statistic in call.statistics if results.compute else ():
            results.back_up(statistic)
        for target in call.targets:
            results.before_write(target)
            if call.tensors[1:] or name in ("fill", "zero"):  # it changes what its aliases read
                results.need_true_strides()
            if 0 in target.stride():  # torch may refuse to write to one element twice
                results.need_values()
        if call.targets[1:] or (name != "cat" and not all(map(Tensor.numel, call.tensors))):
            return None
        try:
            if name in sequences.RULES:
                return sequences.RULES[name](results, call)
            if rule is None:
                return None
            small = results.in_miniature(call)
            source = rule(self.low, call.named)
        except Rejected as rejected:
            if rejected.certain or not self._torch_accepts(call):
                raise
            return None
        return None if source is None else self._known(call, source, small)

    def _torch_accepts(self, call: Call) -> bool:
        self.results.need_values()
        try:
            args, kwargs = mapped(lambda t: self.results.twin(t).clone(), (call.args, call.kwargs))
            call.op(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return False
        return True

    def _known(self, call: Call, source: TensorId, small: Any) -> Any:
        """The results of an operation with a rule. Several, as of max, all read the same."""
        results, shape = self.results, per_sample(self.low.tape.shapes[source])
        results.afford(shape)
        ranks = set(map(Tensor.dim, tensors_in(small)))
        if results.compute or ranks != {len(shape)} or any(t.shape != shape for t in call.targets):
            twins = results.by_trial(call)
        elif not call.targets:
            twins = mapped(lambda result: miniature.enlarged(result, shape), small)
            results.order_guessed |= not miniature.order_is_certain(call)
        if call.targets:
            return self._written(call, [source])
        return mapped(lambda twin: results.live(call.sig.name, source, twin), twins)

    def _written(self, call: Call, sources: Sequence[TensorId]) -> Any:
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
        results.in_miniature(call)
        self.selects_boxes |= name.endswith("::nms")
        if name.endswith("::nms") or _shape_follows_values(
            call, lambda index: isinstance(index, Ghost)
        ):
            twins = results.escaped(name, call.op, call.args, call.kwargs)
        else:
            twins = results.by_trial(call)
        if not all(isinstance(twin, Tensor | list | None) for twin in _listed(twins)):
            results.escape(name)
        if call.sig.aliases:
            return mapped(lambda twin: self._view(name, call.tensors[0], None, twin), twins)
        first = next(tensors_in([twins, call.targets]), None)
        cost = recorded.FREE if first is None else costs.macs_each(call, first.shape)
        dims = _shuffled_dims(call)
        alone = not call.targets and not any(map(self.low.is_live, call.tensors[1:]))
        if dims and alone and first is not None and first.numel():
            for index in call.tensors[1:]:
                self.low.count(self.memory.value(index))
            args = {"shape": first.shape, "dims": dims}
            source = self.low.add(recorded.shuffled(name, cost is not None), args, call.tensors[0])
            return mapped(lambda twin: results.live(name, source, twin), twins)
        read = [self.low.source(t) for t in (*call.tensors, *call.targets) if t.numel()]
        if call.targets:
            shapes = [results.twin(target).shape for target in call.targets]
            shapes = (
                [t.shape for t in tensors_in(twins)] if call.sig.results == len(shapes) else shapes
            )
            sources = []
            for shape in shapes:
                sources.append(self.low.tape.opaque(name, shape, *read, macs_each=cost))
                cost = recorded.FREE
            written = self._written(call, sources)
            if call.sig.results <= len(call.targets):
                return written
        return results.unknown(name, twins, read, macs_each=cost)

    def _views(self, call: Call, views: list[View]) -> Any:
        base, (layer, args) = call.args[0], views[0] if views else (None, {})
        if layer not in (None, "slice") and 0 not in args.get("sizes", ()):
            # A spec's message and fix come before torch's.
            self.low.tape.draft(str(layer), args, self.low.source(base))
        if call.sig.name == "view":
            self.results.need_true_strides()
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


def _rule_for(sig: Signature) -> Rule | None:
    if sig.name in _RULES:
        return _RULES[sig.name]
    if arithmetic.is_pointwise(sig):
        inplace = sig.written == ("self",)
        return partial(arithmetic.pointwise, sig.name, defaults=sig.defaults, inplace=inplace)
    return partial(arithmetic.reduction, sig.name) if sig.name in arithmetic.REDUCING else None


def _shape_follows_values(call: Call, varies: Callable[[Tensor], bool]) -> bool:
    """As for nonzero: the result's size then tells the model something about its operands."""
    if call.sig.name == "index":
        return any(
            index.dtype in (torch.bool, torch.uint8) and varies(index) for index in call.tensors[1:]
        )
    return torch.Tag.dynamic_output_shape in call.sig.tags


def _shuffled_dims(call: Call) -> list[int]:
    named, rank = call.named, call.tensors[0].dim()
    if call.sig.name == "index":
        indexed = [dim for dim, index in enumerate(named.indices) if index is not None]
        return indexed if [index.dim() for index in call.tensors[1:]] == [1] else []
    if call.sig.name not in _SHUFFLES or not rank:
        return []
    dims = named.dims if hasattr(named, "dims") else named.dim
    return sorted(dim % rank for dim in (dims if isinstance(dims, list) else [dims]))
