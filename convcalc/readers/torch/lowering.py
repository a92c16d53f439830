"""What the rules are written against: torch's tensors as tensors of the log, and their weights."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from convcalc.graph import TensorId
from convcalc.layers.declare import LayerType
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.composites import indices_of, viewed
from convcalc.readers.ops.log import LayerLog
from convcalc.readers.ops.thresholds import CHANCE, DIMMING, HIDING
from convcalc.readers.torch import internals
from convcalc.readers.torch.ledger import Ledger
from convcalc.readers.torch.tensors import Tracked, Tracker, has_values, tensors_in
from convcalc.readers.torch.undrawn import draw, is_undrawn

# The spectrum of a kernel. For each axis, counted from the end: its length and the kernel's lags.
# It is empty for a learned spectrum, which may be that of any kernel.
Filter = dict[int, tuple[int, range]]


class Lowering:
    """A rule gets this and a call's arguments, adds layers to `log`, and returns the last."""

    def __init__(self, log: LayerLog, model: nn.Module) -> None:
        self.log = log
        masks = {id(parameter) for parameter in model.parameters() if _is_mask(parameter)}
        self.tracker = Tracker(log, model, self._constant, masks)
        self.ledger = Ledger(log, self.tracker)
        self.read_by: str | None = None  # how values of the input, or random ones, first left torch
        self.hidden_work = False  # whether the model may have computed with them out of sight
        self.counted: set[int] = set()  # parameters, each on one layer
        self.filters: dict[Tracked, tuple[int, Sequence[int], Filter]] = {}  # version and strides
        self.filter_rows: dict[TensorId, Filter] = {}
        self.pools: dict[Tracked, TensorId] = {}  # the max pool that gave these indices
        self._after_read: dict[TensorId, TensorId] = {}
        self._users: dict[tuple[Any, ...], int] = {}
        self._parameters: dict[int, TensorId] = {}

    def is_live(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and self.tracker.is_live(tensor)

    def source(self, tensor: Tensor) -> TensorId:
        """The log's tensor for it. Once values have left torch, it may read all of any input."""
        source = self.tracker.content(self.tracker.value(tensor))()
        if self.read_by is not None and source not in self.log.unknown:
            source = self._unfollowed(self.read_by, source, tensor.shape)
        self.ledger.reads(source, tensor)
        return source

    def _unfollowed(self, how: str, source: TensorId, shape: Sequence[int]) -> TensorId:
        if source not in self._after_read:
            self._after_read[source] = self.log.opaque(how, shape, source, *self.log.inputs)
            self.log.unknown.add(self._after_read[source])
        return self._after_read[source]

    def add(
        self, layer: LayerType | str, args: Mapping[str, Any], *tensors: Tensor, stem: str = ""
    ) -> TensorId:
        return self.log.add(layer, args, *map(self.source, tensors), stem=stem)

    def weighted(
        self,
        layer: str,
        args: Mapping[str, Any],
        x: Tensor,
        weights: Sequence[Tensor | None],
        before: Callable[[TensorId], TensorId] | None = None,
        mask: Callable[[], Any] | None = None,
    ) -> TensorId | None:
        """Adds a layer that owns or shares `weights`. None unless each is one whole parameter.

        `before` may put rows between `x` and the layer, which keep its shape.
        """
        entry, fit = self.log.draft(layer, args, self.source(x))
        values = [self.tracker.value(weight) for weight in weights if weight is not None]
        owners = [_parameter_behind(value) for value in values]
        key = (layer, *fit.weights.values(), *map(id, owners))
        sizes = sorted(prod(value.shape) for value in values)
        if any(owner is None for owner in owners) or sizes != sorted(
            map(prod, fit.weights.values())
        ):
            return None
        if key in self._users:
            entry = entry._replace(shares=self._users[key])
        elif len(set(map(id, owners)) - self.counted) < len(owners):
            return None
        self.counted.update(map(id, owners))
        for value in values:
            self.count(value)
        if before:
            entry = entry._replace(sources=(before(entry.sources[0]),))
        source = self.log.keep(entry._replace(mask=mask), fit)
        self.ledger.owns(source.node, list(tensors_in(weights)))
        if owners:
            self._users.setdefault(key, source.node)
        return source

    def also_reading(
        self, name: str, source: TensorId, others: Sequence[Tensor | None]
    ) -> TensorId:
        """`source`, marked as reading all of those `others` that depend on the input."""
        live = []
        for tensor in tensors_in(others):
            if self.is_live(tensor):
                live.append(self.source(tensor))
            else:
                self.count(self.tracker.value(tensor))
        return self.log.add(fallbacks.also_reading(name), {}, source, *live) if live else source

    def count(self, value: Tracked) -> None:
        """Give a row to each parameter behind a constant that has none yet."""
        for key, parameter in value.root.learned.items():
            if key not in self.counted and parameter.numel():
                self.counted.add(key)
                entry, fit = self.log.draft("Parameter", {"shape": parameter.shape})
                name, _ = self.tracker.parameters[key]
                with internals.unrecorded():
                    mask = self.mask_of(self.tracker.value(parameter), parameter)
                self._parameters[key] = self.log.keep(entry._replace(name=name, mask=mask), fit)
                self.ledger.owns(self._parameters[key].node, [parameter])

    def note_indices(self, indices: Tensor, pooled: TensorId) -> None:
        """Those of a max pool get rows only if something other than an unpool reads them."""
        value = self.tracker.value(indices)
        value.content, value.optional = cache(partial(indices_of, self.log, pooled)), True
        self.pools[value] = pooled

    def filter_in(self, value: Tracked) -> Filter | None:
        """The kernel whose spectrum a constant holds, if that is known."""
        tensor, root = value.tensor(), value.root
        if tensor is None or not tensor.is_complex():
            return None
        if root not in self.filters:
            return {} if root.free and 0 not in tensor.stride() else None
        version, strides, found = self.filters[root]
        whole = all(
            tensor.dim() >= -dim
            and (tensor.size(dim), tensor.stride(dim)) == (root.shape[dim], strides[dim])
            for dim in found
        )
        if not whole or version != root.version:
            return None
        if tensor.is_conj():  # that of the kernel reversed
            return {dim: (n, range(-lags[-1], 1 - lags[0])) for dim, (n, lags) in found.items()}
        return found

    def _constant(self, value: Tracked) -> TensorId:
        row = self._row_of(value)
        if (found := self.filter_in(value)) is not None:
            self.filter_rows[row] = found
        return row

    def _row_of(self, value: Tracked) -> TensorId:
        self.count(value)
        if row := self._parameters.get(id(value.parameter)):
            return row
        if value.base and value.view and id(value.root.parameter) in self._parameters:
            return viewed(self.log, value.view, self.tracker.content(value.base)())
        with internals.unrecorded():
            return self._described(value)

    def _described(self, value: Tracked) -> TensorId:
        """A constant with its one value; or else without the axes that only repeat it."""
        root, shape = value.root, value.shape
        tensor = value.tensor() if root.sample is None else root.sample
        if tensor is None or tensor.layout != torch.strided or not tensor.numel():
            return self.log.add("constant", {"shape": shape})
        fixed = has_values(tensor) and not (root.free or root.random or root.learned)
        core = _narrowed(getattr(tensor, "backing", tensor), by_values=fixed)
        number = _only_value(core) if fixed else None
        args = {"shape": core.shape} if number is None else {"shape": shape, "value": number}
        entry, fit = self.log.draft("constant", args)
        if root.parameter is None:
            checksum = _checksum(core)
        else:  # its place in the parameter tells as much, and a large one is slow to read
            checksum = hash((id(root.parameter), core.storage_offset(), core.stride()))
        mask = self.mask_of(value, core) if number is None else None
        source = self.log.keep(entry._replace(checksum=checksum, mask=mask), fit)
        return source if fit.shape == shape else self.log.add("expand", {"sizes": shape}, source)

    def mask_of(self, value: Tracked, tensor: Tensor) -> Callable[[], Any] | None:
        """The values of a constant, as `Node.mask` gives them. `tensor` holds them now."""
        if not self._has_fixed_values(value, tensor):
            return None
        return partial(
            _as_mask, tensor.detach().clone(), not self.tracker.masks.issuperset(value.root.learned)
        )

    @staticmethod
    def _has_fixed_values(value: Tracked, tensor: Tensor) -> bool:
        root = value.root
        plain = tensor.layout == torch.strided and has_values(tensor)
        return plain and not (root.live or root.free or root.random)

    def is_known(self, tensor: Tensor) -> bool:
        """Whether the log gets the values of this constant."""
        value = self.tracker.value(tensor)
        return self._has_fixed_values(
            value, tensor if value.root.sample is None else value.root.sample
        )

    def fixed_mask(self, values: Tensor) -> TensorId:
        """A mask that an operation implies, as tril does."""
        entry, fit = self.log.draft("constant", {"shape": values.shape})
        mask = partial(_as_mask, values, False)
        return self.log.keep(entry._replace(checksum=_checksum(values), mask=mask), fit)

    def _fixed(self, tensor: Tensor) -> Tensor | None:
        """Its values or a sample of them, if it is a constant that could not hold other ones."""
        root = self.tracker.value(tensor).root
        return None if root.live or root.free else tensor if root.sample is None else root.sample

    def has_zeros(self, tensor: Tensor) -> bool:
        """Whether a constant is zero in places by design, as a mask is.

        One made from parameters that is zero throughout has only been initialised so.
        """
        values = self._fixed(tensor)
        if values is None or not has_values(values):
            return values is not None
        size = values.numel()
        zeros = size - int(values.count_nonzero())
        return (
            size // CHANCE < zeros < size if self.tracker.value(tensor).root.learned else zeros > 0
        )

    def hides(self, tensor: Tensor) -> bool:
        """Whether a constant is an additive mask."""
        values = self._fixed(tensor)
        if values is None or not values.is_floating_point():
            return False
        return not has_values(values) or bool(hiding(values).any())

    def raises(self, tensor: Tensor, sign: int) -> bool:
        """Whether a constant, times `sign`, lifts some entries far above zero."""
        values = self._fixed(tensor)
        return values is not None and has_values(values) and bool((sign * values >= HIDING).any())


def hiding(mask: Tensor) -> Tensor:
    """Where an addend hides. Shifts as large as a pixel mean do only beside entries near zero."""
    sizes = mask.abs()
    return sizes >= (DIMMING if (sizes < DIMMING / 4).any() else HIDING)


def _is_mask(parameter: Tensor) -> bool:
    """A frozen parameter that holds only a mask's values is a buffer in all but name."""
    if parameter.requires_grad or nn.parameter.is_lazy(parameter) or not has_values(parameter):
        return False
    if is_undrawn(parameter):
        return False
    draw([parameter])
    flat = parameter.detach().flatten()
    return all(((some == 0) | (some == 1) | some.isinf()).all() for some in (flat[:64], flat))


def _as_mask(tensor: Tensor, learned: bool) -> Any:
    """Of one that was made from parameters, only the zeros and what hides are sure to stay."""
    values = (tensor.abs() if tensor.is_complex() else tensor).float().cpu()
    if learned:
        zeros = values == 0
        by_design = zeros.numel() // CHANCE < zeros.sum() < zeros.numel()
        sure = values.where(zeros & by_design, torch.nan)
        values = (values.sign() * values.abs().clamp(min=100)).where(values.abs() >= DIMMING, sure)
    return values.numpy()


def _parameter_behind(value: Tracked) -> Tensor | None:
    """The parameter that it is, or one of its size that it was made from, as by a weight norm."""
    if value.root.live or value.parameter is not None:
        return None if value.root.live else value.parameter
    return next((p for p in value.root.learned.values() if p.numel() == prod(value.shape)), None)


def _narrowed(tensor: Tensor, by_values: bool) -> Tensor:
    """The tensor cut to size 1 along each axis on which it does not vary.

    Without `by_values`, only the axes that `expand` repeats count: weights that are equal today
    may differ after training.
    """
    for axis in range(tensor.dim()):
        if tensor.size(axis) > 1:
            first = tensor.narrow(axis, 0, 1)
            repeated = tensor.stride(axis) == 0
            if repeated or (by_values and torch.equal(tensor, first.expand_as(tensor))):
                tensor = first
    return tensor


def _only_value(tensor: Tensor) -> float | None:
    """The number in a tensor of one element, if a spec can write it."""
    if tensor.numel() > 1 or tensor.is_complex() or tensor.isnan():
        return None
    number = tensor.item()
    return int(number) if float(number).is_integer() and abs(number) < 2**53 else number


def _checksum(tensor: Tensor) -> int | None:
    if not has_values(tensor):
        return None
    draw([tensor])
    plain = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    return zlib.crc32(ctypes.string_at(plain.data_ptr(), plain.nbytes))
