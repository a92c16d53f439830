"""What each tensor holds now, through views and in-place writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from weakref import WeakKeyDictionary, ref

from torch import Tensor, UntypedStorage, nn, strided

from convcalc.graph import TensorId
from convcalc.readers.torch import views
from convcalc.readers.torch.ghosts import Ghost, has_values
from convcalc.readers.torch.tape import Tape
from convcalc.readers.torch.views import View

# Layers are put on the tape only if something reads them.
Content = Callable[[], TensorId]
Learned = dict[int, Tensor]


class Value:
    """One tensor: a root, which owns its memory, or a view of `base`."""

    def __init__(
        self, shape: Iterable[int], base: Value | None = None, view: View | None = None
    ) -> None:
        self.shape = tuple(shape)
        self.base, self.view = base, view  # a view of None is one that has no rule
        self.root: Value = base.root if base else self
        self.tensor: Callable[[], Tensor | None] = lambda: None  # while it exists
        # A view keeps its base in being, since a write through it leaves some of those values.
        self.base_tensor = base.tensor() if base and not base.root.live else None
        self.content: Content | None = None
        self.version: int = base.root.version if base else 0  # behind the root's, it is stale
        self.parameter: Tensor | None = None  # the one that it is, or is a copy of
        # The rest is kept on roots.
        self.live: bool = False  # it depends on the input
        self.optional = False  # a side result, which has a row only once something reads it
        self.learned: Learned = {}  # the parameters that a constant was made from
        self.free = False  # like a parameter or noise, it might have held any values
        self.random = False  # a constant that was made from random numbers
        self.sample: Tensor | None = None  # the value throughout a constant too large to make
        self.foreign = False  # it was there before the run, and has not been backed up


class Memory:
    def __init__(self, tape: Tape, model: nn.Module, constant: Callable[[Value], TensorId]) -> None:
        self.tape, self.model, self.constant = tape, model, constant
        self.parameters = {id(tensor): (name, tensor) for name, tensor in model.named_parameters()}
        self._masks = {key for key, (_, tensor) in self.parameters.items() if _is_mask(tensor)}
        # By id, since tensors compare by their values. An entry goes when its tensor does.
        self._values: dict[int, tuple[Value, ref[Tensor]]] = {}
        self._roots: WeakKeyDictionary[UntypedStorage, Value] = WeakKeyDictionary()

    def value(self, tensor: Tensor) -> Value:
        if known := self._values.get(id(tensor)):
            return known[0]
        storage = _storage(tensor)
        root = None if storage is None else self._roots.get(storage)
        value = self.bind(tensor, Value(tensor.size(), root))  # a lazy one has no `shape`
        value.foreign = True
        if learned := self.registered(tensor):
            value.root.learned, value.parameter = value.root.learned | learned, tensor
        value.free = (
            bool(learned or isinstance(tensor, nn.Parameter)) and id(tensor) not in self._masks
        )
        return value

    def registered(self, tensor: Tensor) -> Learned:
        """The tensor, if torch counts it among the model's parameters, which may grow."""
        if isinstance(tensor, nn.Parameter) and id(tensor) not in self.parameters:
            self.parameters |= {id(p): (name, p) for name, p in self.model.named_parameters()}
        return {id(tensor): tensor} if id(tensor) in self.parameters else {}

    def bind(self, tensor: Tensor, value: Value) -> Value:
        key, values = id(tensor), self._values
        value.tensor = ref(tensor)
        values[key] = value, ref(tensor, lambda _: values.pop(key, None))
        if (storage := _storage(tensor)) is not None:
            self._roots.setdefault(storage, value.root)
        return value

    def made(self, tensor: Tensor, content: Content) -> None:
        """A new tensor that depends on the input."""
        value = self.bind(tensor, Value(tensor.shape))
        value.live, value.content = True, content

    def is_live(self, tensor: Tensor) -> bool:
        return self.value(tensor).root.live

    def is_random(self, tensor: Tensor) -> bool:
        return self.value(tensor).root.random

    def content(self, value: Value) -> Content:
        if value.content is None or value.version != value.root.version:
            value.version = value.root.version
            if value.base and value.root.live:
                value.content = cache(partial(self._replayed, value, self.content(value.base)))
            else:
                value.content = cache(partial(self.constant, value))
        return value.content

    def _replayed(self, value: Value, base: Content) -> TensorId:
        if value.view is None:
            return self.tape.opaque("read_through_view", value.shape, base())
        return views.viewed(self.tape, value.view, base())

    def keep_surroundings(self, value: Value) -> None:
        """Record what a write to `value` will leave untouched, while it can still be read."""
        while value.base:
            if views.is_partial(value.view):
                self.content(value.base)()
            value = value.base

    def write(self, value: Value, source: TensorId) -> None:
        """Every view of the same memory now holds something else too."""
        changed: list[tuple[Value, Content]] = [(value, lambda: source)]
        while value.base:
            new = changed[-1][1]
            old = self.content(value.base)() if views.is_partial(value.view) else None
            changed.append((value.base, cache(partial(self._written_back, value, new, old))))
            value = value.base
        value.live = True
        version = value.version + 1
        for each, content in changed:
            each.content, each.version = content, version

    def _written_back(self, value: Value, new: Content, old: TensorId | None) -> TensorId:
        if old is not None:
            return views.patched(self.tape, value.view, new(), old)
        assert value.view and value.base
        return views.unviewed(self.tape, value.view, new(), value.base.shape)

    def write_constant(self, target: Tensor, learned: Learned, free: bool, random: bool) -> None:
        value = self.value(target)
        root, value.shape = value.root, tuple(target.shape)
        root.free = free and (root.free or not views.is_partial(value.view) or value is root)
        root.learned, root.content, root.sample = root.learned | learned, None, None
        root.random |= random
        root.version += 1


def _is_mask(parameter: Tensor) -> bool:
    """A frozen parameter that holds only a mask's values is a buffer in all but name."""
    if parameter.requires_grad or nn.parameter.is_lazy(parameter) or not has_values(parameter):
        return False
    flat = parameter.detach().flatten()
    return all(((some == 0) | (some == 1) | some.isinf()).all() for some in (flat[:64], flat))


def _storage(tensor: Tensor) -> UntypedStorage | None:
    plain = not isinstance(tensor, Ghost) and tensor.layout == strided
    return tensor.untyped_storage() if plain else None
