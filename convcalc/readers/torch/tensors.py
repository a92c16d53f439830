"""Stand-ins for a model's activations, and what each tensor holds after views and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn, strided

from convcalc.graph import TensorId
from convcalc.readers.ops.composites import View, is_partial, patched, unviewed, viewed
from convcalc.readers.ops.log import ATOMS, LayerLog
from convcalc.readers.torch import internals


class StandIn(Tensor):
    """An activation without storage, so that every use of it goes through the watchers.

    `backing` has the same sizes and strides: a meta tensor, or a real one where values matter.
    """

    backing: Tensor

    __torch_function__ = internals.no_function_override

    @staticmethod
    def __new__(cls: type[StandIn], backing: Tensor, device: torch.device) -> StandIn:
        stand_in: StandIn = internals.tensor_without_storage(
            cls,
            backing.shape,
            backing.stride(),
            backing.storage_offset(),
            dtype=backing.dtype,
            device=device,
        )
        stand_in.backing = backing
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **more: Any) -> Any:
        raise Unrecorded(
            "this tensor is convcalc's stand-in for an activation, and has no values outside the"
            " thread and the call that convcalc records"
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


class Unrecorded(RuntimeError):
    """The model did something that a recording cannot follow."""


def has_values(tensor: Tensor) -> bool:
    return not isinstance(tensor, StandIn) and not tensor.is_meta


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            if isinstance(item, Tensor):
                yield item
            elif type(item) not in ATOMS:
                yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """An operation's arguments or results, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        items = [mapped(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    return value


def meta_tensor(
    shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> Tensor:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


# A function, so that a layer enters the log only if something reads it.
Content = Callable[[], TensorId]
Learned = dict[int, Tensor]


class Tracked:
    """One tensor: a root, which owns its memory, or a view of `base`."""

    def __init__(
        self, shape: Iterable[int], base: Tracked | None = None, view: View | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.base, self.view = base, view  # a view of None is one that has no rule
        self.root: Tracked = base.root if base else self
        self.tensor: Callable[[], Tensor | None] = lambda: None  # while it exists
        # A view keeps its base in being, since a write through it leaves some of those values.
        self.base_tensor = base.tensor() if base and not base.root.live else None
        self.content: Content | None = None
        self.version: int = (
            base.root.version if base else 0
        )  # if behind the root's, `content` is stale
        self.parameter: Tensor | None = None  # the one that it is, or is a copy of
        # The rest is kept on roots.
        self.live: bool = False  # it depends on the input
        self.optional = False  # a side result, which has a row only once something reads it
        self.learned: Learned = {}  # the parameters that a constant was made from
        self.free = False  # like a parameter or noise, it might have held any values
        self.random = False  # a constant that was made from random numbers
        self.sample: Tensor | None = None  # the value throughout a constant too large to make
        self.foreign = False  # it was there before the run, and has not been backed up


class Tracker:
    """Finds the tensor of the log that a torch tensor holds now."""

    def __init__(
        self,
        log: LayerLog,
        model: nn.Module,
        constant: Callable[[Tracked], TensorId],
        masks: set[int],
    ) -> None:
        """`masks` has the ids of the parameters that count as buffers."""
        self.log, self.model, self.constant, self.masks = log, model, constant, masks
        self.parameters = {id(tensor): (name, tensor) for name, tensor in model.named_parameters()}
        # By id, since tensors compare by their values. An entry goes when its tensor does.
        self._values: dict[int, tuple[Tracked, ref[Tensor]]] = {}
        self._roots: WeakKeyDictionary[UntypedStorage, Tracked] = WeakKeyDictionary()

    def value(self, tensor: Tensor) -> Tracked:
        if known := self._values.get(id(tensor)):
            return known[0]
        storage = _storage(tensor)
        root = None if storage is None else self._roots.get(storage)
        value = self.bind(tensor, Tracked(tensor.size(), root))  # a lazy one has no `shape`
        value.foreign = True
        if learned := self.registered(tensor):
            value.root.learned, value.parameter = value.root.learned | learned, tensor
        value.free = (
            bool(learned or isinstance(tensor, nn.Parameter)) and id(tensor) not in self.masks
        )
        return value

    def registered(self, tensor: Tensor) -> Learned:
        """The tensor, if torch counts it among the model's parameters, which may grow."""
        if isinstance(tensor, nn.Parameter) and id(tensor) not in self.parameters:
            self.parameters |= {id(p): (name, p) for name, p in self.model.named_parameters()}
        return {id(tensor): tensor} if id(tensor) in self.parameters else {}

    def bind(self, tensor: Tensor, value: Tracked) -> Tracked:
        key, values = id(tensor), self._values
        value.tensor = ref(tensor)
        values[key] = value, ref(tensor, lambda _: values.pop(key, None))
        if (storage := _storage(tensor)) is not None:
            self._roots.setdefault(storage, value.root)
        return value

    def made(self, tensor: Tensor, content: Content) -> None:
        """A new tensor that depends on the input."""
        value = self.bind(tensor, Tracked(tensor.shape))
        value.live, value.content = True, content

    def is_live(self, tensor: Tensor) -> bool:
        return self.value(tensor).root.live

    def is_random(self, tensor: Tensor) -> bool:
        return self.value(tensor).root.random

    def content(self, value: Tracked) -> Content:
        if value.content is None or value.version != value.root.version:
            value.version = value.root.version
            if value.base and value.root.live:
                value.content = cache(partial(self._replayed, value, self.content(value.base)))
            else:
                value.content = cache(partial(self.constant, value))
        return value.content

    def _replayed(self, value: Tracked, base: Content) -> TensorId:
        if value.view is None:
            return self.log.opaque("read_through_view", value.shape, base())
        return viewed(self.log, value.view, base())

    def keep_surroundings(self, value: Tracked) -> None:
        """Record what a write to `value` will leave untouched, while it can still be read."""
        while value.base:
            if is_partial(value.view):
                self.content(value.base)()
            value = value.base

    def write(self, value: Tracked, source: TensorId) -> None:
        """Every view of the same memory now holds something else too."""
        changed: list[tuple[Tracked, Content]] = [(value, lambda: source)]
        while value.base:
            new = changed[-1][1]
            old = self.content(value.base)() if is_partial(value.view) else None
            changed.append((value.base, cache(partial(self._written_back, value, new, old))))
            value = value.base
        value.live = True
        version = value.version + 1
        for each, content in changed:
            each.content, each.version = content, version

    def _written_back(self, value: Tracked, new: Content, old: TensorId | None) -> TensorId:
        if old is not None:
            return patched(self.log, value.view, new(), old)
        assert value.view and value.base
        return unviewed(self.log, value.view, new(), value.base.shape)

    def write_constant(self, target: Tensor, learned: Learned, free: bool, random: bool) -> None:
        value = self.value(target)
        root, value.shape = value.root, tuple(target.shape)
        root.free = free and (root.free or not is_partial(value.view) or value is root)
        root.learned, root.content, root.sample = root.learned | learned, None, None
        root.random |= random
        root.version += 1


def _storage(tensor: Tensor) -> UntypedStorage | None:
    plain = not isinstance(tensor, StandIn) and tensor.layout == strided
    return tensor.untyped_storage() if plain else None
