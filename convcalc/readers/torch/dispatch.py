"""Intercepting every operation of a run, and choosing how each is lowered."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convcalc.graph import TensorId
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import SAME, View, as_pairs, viewed
from convcalc.readers.ops.log import LayerLog, Rejected
from convcalc.readers.torch import internals
from convcalc.readers.torch.arithmetic_rules import PRODUCT_RULES, pointwise, reduction
from convcalc.readers.torch.dry_runs import enlarged, order_is_certain
from convcalc.readers.torch.executor import Executor, run_constant, view_constant
from convcalc.readers.torch.fourier_rules import note_filter
from convcalc.readers.torch.layer_rules import (
    DROPOUTS,
    FUNCTION_RULES,
    LAYER_RULES,
    VIEWS,
    WHOLE_FUNCTIONS,
    Rule,
)
from convcalc.readers.torch.naming import layer_of
from convcalc.readers.torch.operators import (
    RECURRENT,
    REDUCING,
    VALUE_READERS,
    OpCall,
    Signature,
    call_of,
    call_of_function,
    is_pointwise,
    macs_each,
    reads_only_shapes,
    sums_of,
)
from convcalc.readers.torch.sequence_rules import (
    ATTENTION,
    SEQUENCE_RULES,
    hint_is_overruled,
    kernels_may_differ,
    scaled_dot_product,
    unpacked,
)
from convcalc.readers.torch.tensors import StandIn, Tracked, mapped, tensors_in
from convcalc.shapes import per_sample

_RULES = LAYER_RULES | PRODUCT_RULES | {"scaled_dot_product_attention": scaled_dot_product}
NMS = "torchvision::nms"
_SCALARS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
# Torch's own parts of these would be a row for each step, or would hide what the call was.
_KEPT_WHOLE = (*RECURRENT, "_pad_packed_sequence", "scaled_dot_product_attention", "istft")
# Of constants, their parts are run one by one, so that the products among them are counted.
_MADE_OF_PRODUCTS = (
    "einsum",
    "tensordot",
    "inner",
    "linalg_multi_dot",
    *(f"{name}_cell" for name in RECURRENT),
)
# They rearrange along the axes that they name, and leave the others alone.
_FOURIER = ("_fft_r2c", "_fft_c2c", "_fft_c2r")
_SHUFFLES = (*_FOURIER, "flip", "index_select", "sort", "topk")


# What they read is known, though a write through one is not followed.
_COMPLEX_VIEWS: dict[str, Callable[[LayerLog, TensorId], TensorId]] = {
    "view_as_real": as_pairs,
    "view_as_complex": lambda log, x: log.add("sum", {"dim": -1}, x, stem="as_complex"),
    "conj": lambda log, x: log.add(fallbacks.elementwise("conj"), {}, x),
}


class OperatorWatcher(internals.DispatchMode):
    """Sees each operator below autograd, where layers arrive whole, also from TorchScript."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.executor, self.low, self.tracker = executor, executor.low, executor.tracker
        self.selections: set[str] = set()  # the operators whose result's size followed values
        self.measured: set[Tracked] = set()  # running statistics that took in the input

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_function_modes():
            return self.low.ledger.following(call_of(op, args, kwargs or {}), self._record)

    def _record(self, call: OpCall) -> Any:
        sig = call.sig
        view = VIEWS.get(sig.name) or VIEWS.get(f"{sig.name}.{sig.overload}")
        live = any(map(self.tracker.is_live, call.tensors))
        self._follow_statistics(call, live)
        if torch.Tag.inplace_view in sig.tags and (view or live):
            return self._restrided(call)
        if view and not sig.written:
            views = view(call.named)
            return self._views(call, views) if live else view_constant(self.executor, call, views)
        if sig.composite and sig.aliases:
            return self._parts(call)
        if not live or reads_only_shapes(sig):
            return self._constant(call)
        if sig.name == "_nested_tensor_from_mask_left_aligned":
            return False  # it only chooses a fused kernel, which a recording never takes
        if sig.name in _SCALARS:
            return self.executor.read_values("item", call.op, call.args, call.kwargs)
        if sig.name in ("embedding", "one_hot", "index"):
            self.executor.need_ids(call.tensors[-1])
        if "dropout" in sig.name and sig.composite and not (call.named.train and call.named.p):
            return call.named.self
        if sig.written == ("self",) and not any(target.numel() for target in call.targets):
            return call.named.self
        if plainly := unpacked(sig.name, self.low, call.named):
            with self:
                return plainly()
        made = self._by_rule(call, _rule_for(sig))
        if made is not None:
            return made
        if sig.composite and sig.name not in _KEPT_WHOLE:
            return self._parts(call)
        return self._unknown(call)

    def _follow_statistics(self, call: OpCall, live: bool) -> None:
        """A norm that updates its running statistics leaves values of the input in them."""
        if any(getattr(call.named, flag, False) for flag in ("training", "use_input_stats")):
            self.measured.update(self.tracker.value(t).root for t in call.statistics if live)
        elif self.measured and any(
            self.tracker.value(t).root in self.measured for t in call.tensors
        ):
            self.executor.note_read("running_statistics")

    def record_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One of `WHOLE_FUNCTIONS`: as one layer if it can be, and else by its operators."""
        call, made = call_of_function(function, args, kwargs), None
        with internals.unrecorded():
            if self.low.is_live(call.named.self):
                call = self._bounded_if_ambiguous(call)
                made = self.low.ledger.following(call, self._function)
        return function(*call.args) if made is None else made

    def _function(self, call: OpCall) -> Any:
        name, named = call.sig.name, call.named
        if name in DROPOUTS and not (named.training and named.p):
            # It does nothing, and has a row only to stand for its module.
            kind: type = type(self.low.log.stack[-1].module)
            own = (layer := layer_of(kind)) and layer.name == DROPOUTS[name]
            return self.executor.passed_on(DROPOUTS[name], vars(named), named.self) if own else None
        if name == "embedding":
            self.executor.need_ids(named.self)
            if named.max_norm is not None and self.executor.compute:
                self.executor.back_up(named.weight)
        elif name == "local_response_norm":  # it takes a view
            self.executor.need_true_strides()
        return self._by_rule(call, FUNCTION_RULES.get(name))

    def _bounded_if_ambiguous(self, call: OpCall) -> OpCall:
        """Attention that torch's kernels mask differently becomes a bound on them all."""
        if call.sig.name != ATTENTION or not kernels_may_differ(self.low, call.named):
            return call
        x, mask = call.named.self, call.named.attn_mask
        if not hint_is_overruled(self.low, call.named):
            marked = self.low.log.masked(self.low.source(x), [0], known=False)
            x = self.executor.alias("mask", marked, self.executor.backing(x), x, SAME)
            # A kernel that follows the hint reads what the mask hides.
            if call.named.is_causal and self.low.is_known(mask):
                mask = torch.zeros_like(mask)
        changed = vars(call.named) | {"self": x, "key": x, "value": x}
        changed |= {"attn_mask": mask, "is_causal": False}
        return call_of_function(call.op, tuple(changed.values()), {})

    def _constant(self, call: OpCall) -> Any:
        sig = call.sig
        if sig.name in _MADE_OF_PRODUCTS and sig.composite:
            return self._parts(call)
        decides = sig.name in _SCALARS or _shape_follows_values(call, self.tracker.is_random)
        if decides and any(map(self.tracker.is_random, call.tensors)):
            self.executor.note_random_read()
        made = run_constant(self.executor, call)
        note_filter(self.low, call, made)
        first = next(tensors_in(made), None)
        sums = sums_of(call, first.shape) if first is not None and first.numel() else None
        if sums and sums.terms:
            self.low.log.precomputed(*sums)
        return made

    def _parts(self, call: OpCall) -> Any:
        """Records the operators by which torch defines this one."""
        with self:
            return internals.run_parts(call.op, call.args, call.kwargs)

    def _restrided(self, call: OpCall) -> Any:
        """A view taken in place, such as `unsqueeze_`."""
        with self:
            if call.sig.name == "resize_as" and not call.args[0].numel():  # it reads only a shape
                changed = call.args[0].new_empty(call.args[1].shape)
            else:
                changed = getattr(torch.ops.aten, call.sig.name)(*call.args, **call.kwargs)
        self.executor.rebind(call.args[0], changed)
        return call.args[0]

    def _by_rule(self, call: OpCall, rule: Rule | None) -> Any:
        """The call's results, or None if no rule describes it.

        Torch accepts some arguments that a spec may not have, so there it has the last word.
        """
        executor, name = self.executor, call.sig.name
        for statistic in call.statistics if executor.compute else ():
            executor.back_up(statistic)
        for target in call.targets:
            executor.before_write(target)
            if call.tensors[1:] or name in ("fill", "zero"):  # it changes what its aliases read
                executor.need_true_strides()
            if 0 in target.stride():  # torch may refuse to write to one element twice
                executor.need_values()
        if call.targets[1:] or (name != "cat" and not all(map(Tensor.numel, call.tensors))):
            return None
        try:
            if name in SEQUENCE_RULES:
                return SEQUENCE_RULES[name](executor, call)
            if rule is None:
                return None
            small = executor.dry_run(call)
            source = rule(self.low, call.named)
        except Rejected as rejected:
            if rejected.certain or not self._torch_accepts(call):
                raise
            return None
        return None if source is None else self._known(call, source, small)

    def _torch_accepts(self, call: OpCall) -> bool:
        self.executor.need_values()
        try:
            args, kwargs = mapped(
                lambda t: self.executor.backing(t).clone(), (call.args, call.kwargs)
            )
            call.op(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return False
        return True

    def _known(self, call: OpCall, source: TensorId, small: Any) -> Any:
        """The results of an operation with a rule. If there are several, all are that row."""
        executor, shape = self.executor, per_sample(self.low.log.shapes[source])
        executor.afford(shape)
        ranks = set(map(Tensor.dim, tensors_in(small)))
        if executor.compute or ranks != {len(shape)} or any(t.shape != shape for t in call.targets):
            backings = executor.by_trial(call)
        elif not call.targets:
            backings = mapped(lambda result: enlarged(result, shape), small)
            executor.order_guessed |= not order_is_certain(call)
        if call.targets:
            return self._written(call, [source])
        made = mapped(lambda backing: executor.live(call.sig.name, source, backing), backings)
        if "max_pool" in call.sig.name and isinstance(made, tuple):
            self.low.note_indices(made[1], source)
        return made

    def _written(self, call: OpCall, sources: Sequence[TensorId]) -> Any:
        for target, source in zip(call.targets, sources, strict=True):
            value = self.tracker.value(target)
            if value.shape != self.low.log.shapes[source]:
                problem = f"{call.sig.name} resizes its out= tensor, which cannot be recorded"
                raise self.executor.refuse(problem, "use the value that it returns")
            self.tracker.write(value, source)
            self.low.ledger.gives(source, target)
        returned = call.targets[: call.sig.results]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _unknown(self, call: OpCall) -> Any:
        """An operator with no rule: torch gives the shape, and the field becomes a bound."""
        executor, name = self.executor, call.sig.name.lstrip("_")
        for target in call.targets:
            if target.numel():
                self.low.source(target)  # before the operation overwrites it
        executor.dry_run(call)
        if name == NMS or _shape_follows_values(call, lambda index: isinstance(index, StandIn)):
            self.selections.add(name)
            backings = executor.read_values(name, call.op, call.args, call.kwargs)
        else:
            backings = executor.by_trial(call)
        if not all(isinstance(backing, Tensor | list | None) for backing in _listed(backings)):
            executor.note_read(name)
        if call.sig.aliases:
            return mapped(
                lambda backing: self._view(name, call.tensors[0], None, backing), backings
            )
        first = next(tensors_in([backings, call.targets]), None)
        cost = fallbacks.FREE if first is None else macs_each(call, first.shape)
        dims = _shuffled_dims(call)
        alone = not call.targets and not any(map(self.low.is_live, call.tensors[1:]))
        if dims and alone and first is not None and first.numel():
            for index in call.tensors[1:]:
                self.low.count(self.tracker.value(index))
            args = {"shape": first.shape, "dims": dims}
            source = self.low.add(fallbacks.shuffled(name, cost is not None), args, call.tensors[0])
            return mapped(lambda backing: executor.live(name, source, backing), backings)
        read = [self.low.source(t) for t in (*call.tensors, *call.targets) if t.numel()]
        if call.targets:
            shapes = [executor.backing(target).shape for target in call.targets]
            shapes = (
                [t.shape for t in tensors_in(backings)]
                if call.sig.results == len(shapes)
                else shapes
            )
            sources = []
            for shape in shapes:
                sources.append(self.low.log.opaque(name, shape, *read, macs_each=cost))
                cost = fallbacks.FREE
            written = self._written(call, sources)
            if call.sig.results <= len(call.targets):
                return written
        return executor.unknown(name, backings, read, macs_each=cost)

    def _views(self, call: OpCall, views: list[View]) -> Any:
        base, (layer, args) = call.args[0], views[0] if views else (None, {})
        if layer not in (None, "slice") and 0 not in args.get("sizes", ()):
            # A spec's message and fix come before torch's.
            self.low.log.draft(str(layer), args, self.low.source(base))
        if call.sig.name == "view":
            self.executor.need_true_strides()
        backings = self.executor.by_torch(call.op, call.args, call.kwargs)
        remaining = iter(views)
        return mapped(
            lambda backing: self._view(call.sig.name, base, next(remaining), backing), backings
        )

    def _view(self, name: str, base: Tensor, view: View | None, backing: Tensor) -> Tensor:
        executor, log = self.executor, self.low.log
        if not backing.numel():
            return executor.stand_in(backing)
        source = self.low.source(base)
        if view:
            source = viewed(log, view, source)
        elif name in _COMPLEX_VIEWS:
            source = _COMPLEX_VIEWS[name](log, source)
        else:
            source = log.opaque(name, backing.shape, source)
        # A reshape copies where the strides leave it no choice.
        if (
            isinstance(base, StandIn)
            and backing.untyped_storage() is not base.backing.untyped_storage()
        ):
            return executor.live(name, source, backing)
        # A stand-in does not show a pending conjugation, so nothing else would resolve it.
        return executor.alias(name, source, backing.resolve_conj(), base, view)


def _listed(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _rule_for(sig: Signature) -> Rule | None:
    if sig.name in _RULES:
        return _RULES[sig.name]
    if is_pointwise(sig):
        inplace = sig.written == ("self",)
        return partial(pointwise, sig.name, defaults=sig.defaults, inplace=inplace)
    return partial(reduction, sig.name) if sig.name in REDUCING else None


def _shape_follows_values(call: OpCall, varies: Callable[[Tensor], bool]) -> bool:
    """As for nonzero: the result's size then tells the model something about its operands."""
    if call.sig.name == "index":
        return any(
            index.dtype in (torch.bool, torch.uint8) and varies(index) for index in call.tensors[1:]
        )
    return torch.Tag.dynamic_output_shape in call.sig.tags


def _shuffled_dims(call: OpCall) -> list[int]:
    named, rank = call.named, call.tensors[0].dim()
    if call.sig.name == "index":
        indexed = [dim for dim, index in enumerate(named.indices) if index is not None]
        return indexed if [index.dim() for index in call.tensors[1:]] == [1] else []
    if call.sig.name not in _SHUFFLES or not rank:
        return []
    dims = named.dims if hasattr(named, "dims") else named.dim
    return sorted(dim % rank for dim in (dims if isinstance(dims, list) else [dims]))


_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_SET_DATA: Any = Tensor.data.__set__  # type: ignore[attr-defined]
_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_WATCHED = {*_GRADIENTS, *VALUE_READERS, *_FROM_LISTS, _SET_DATA, Tensor.__deepcopy__}
_WATCHED |= {Tensor.__repr__, *WHOLE_FUNCTIONS, internals.set_grad_enabled}


class FunctionWatcher(TorchFunctionMode):
    """Sees what no operator shows, such as `.numpy()`, `.tolist()` and assignments to `.data`.

    While a function mode is on, torch also leaves out its fused transformer kernels.
    """

    def __init__(self, watcher: OperatorWatcher) -> None:
        super().__init__()
        self.watcher, self.executor = watcher, watcher.executor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        executor, kwargs = self.executor, kwargs or {}
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if func in WHOLE_FUNCTIONS:
            return self.watcher.record_function(func, args, kwargs)
        if func is internals.set_grad_enabled:
            executor.low.ledger.switches_gradients(sys._getframe(1))
            return func(*args, **kwargs)
        if func in _GRADIENTS:
            raise executor.refuse("a forward that takes gradients cannot be recorded")
        if func == _SET_DATA:
            return executor.rebind(*args)
        given = [*args, *kwargs.values()]
        if func in _FROM_LISTS:
            given = [arg for arg in given if not isinstance(arg, Tensor)]
        tensors = list(tensors_in(given))
        if (func in VALUE_READERS or func in _FROM_LISTS) and any(
            map(executor.tracker.is_random, tensors)
        ):
            executor.note_random_read()
        if not any(
            executor.low.is_live(tensor) or isinstance(tensor, StandIn) for tensor in tensors
        ):
            if func not in VALUE_READERS:
                return func(*args, **kwargs)
            with internals.without_dispatch_modes():
                executor.back_up(args[0])
                return func(*args, **kwargs)
        if func is Tensor.__deepcopy__:
            return args[0].clone()
        if func is Tensor.__repr__:
            return StandIn.__repr__(args[0])
        with internals.without_dispatch_modes():
            return executor.read_values(VALUE_READERS.get(func, "tensor"), func, args, kwargs)
