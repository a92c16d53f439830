"""What a run of `forward` may change: putting it back, and noticing draws of random numbers."""

from __future__ import annotations

import gc
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from operator import is_
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from convcalc.readers.ops.log import ATOMS
from convcalc.readers.torch.undrawn import DrawingLater

# How far below a module its lists, dictionaries and helper objects are followed.
_DEPTH = 4
_CONTAINERS = frozenset((dict, OrderedDict, list, set))


@contextmanager
def preserved(model: nn.Module) -> Iterator[tuple[nn.Module, ExitStack]]:
    """Undoes a run's changes on exit. Yields the module to run, and the stack of undo steps."""
    with ExitStack() as undo:
        gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            undo.callback(numpy_random.set_state, numpy_random.get_state())
        snapshot = _Snapshot()
        snapshot.take(model, 0)
        undo.callback(snapshot.restore)
        _replace_lazy_tensors(model)
        torch.default_generator.manual_seed(0)
        yield _with_scripts_copied(model), undo


def cast_weights(model: nn.Module, dtype: torch.dtype, undo: ExitStack) -> None:
    """As `model.half()` and its like do, until the run is undone."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.dtype != dtype:
            undo.callback(setattr, tensor, "data", tensor.data)
            with DrawingLater():
                tensor.data = tensor.data.to(dtype)


def _with_scripts_copied(module: nn.Module) -> nn.Module:
    """TorchScript keeps a module's state out of Python's reach, so a copy runs instead."""
    if isinstance(module, torch.jit.ScriptModule):
        return deepcopy(module)
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _with_scripts_copied(child)
    return module


def _replace_lazy_tensors(model: nn.Module) -> None:
    """A lazy module fills in its tensors in place, so it gets fresh ones for the run."""
    for module in model.modules():
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
            for table in tables:
                for name, tensor in table.items():
                    if nn.parameter.is_lazy(tensor):
                        kind: Any = type(tensor)
                        table[name] = kind(tensor.requires_grad, tensor.device, tensor.dtype)


class _Snapshot:
    def __init__(self) -> None:
        self.seen: set[int] = set()
        self.containers: list[tuple[Any, list[Any]]] = []
        self.empty: list[Any] = []
        self.classes: list[tuple[nn.Module, type[nn.Module]]] = []
        self.gradients: list[tuple[nn.Parameter, bool]] = []

    def take(self, thing: Any, depth: int) -> None:
        if id(thing) in self.seen:
            return
        self.seen.add(id(thing))
        inside: Any = ()
        if isinstance(thing, dict):
            self.containers.append((thing, _contents(thing)))
            inside = thing.values()
        elif isinstance(thing, nn.Module):
            self.classes.append((thing, type(thing)))
            self.take(vars(thing), 0)
        elif isinstance(thing, nn.Parameter):
            self.gradients.append((thing, thing.requires_grad))
        elif isinstance(thing, list | set | deque):
            self.containers.append((thing, _contents(thing)))
            inside = thing
        elif isinstance(thing, tuple):
            inside = thing
        elif is_helper(thing):
            self.take(vars(thing), depth)
        if inside and depth < _DEPTH:
            for item in inside:
                if type(item) in _CONTAINERS and not item:  # as most tables of hooks are
                    self.empty.append(item)
                elif type(item) not in ATOMS:
                    self.take(item, depth + 1)

    def restore(self) -> None:
        for container in filter(None, self.empty):
            container.clear()
        for container, contents in self.containers:
            now = _contents(container)
            if len(now) != len(contents) or not all(map(is_, now, contents)):
                container.clear()
                if isinstance(container, dict):
                    half = len(contents) // 2
                    # A Counter would count bare pairs.
                    container.update(dict(zip(contents[:half], contents[half:], strict=True)))
                else:
                    (container.update if isinstance(container, set) else container.extend)(contents)
        for module, kind in self.classes:
            if type(module) is not kind:
                module.__class__ = kind
        for parameter, wanted in self.gradients:
            if parameter.requires_grad != wanted:  # an inference tensor refuses even its own value
                parameter.requires_grad = wanted


def _contents(container: Any) -> list[Any]:
    """Of a dictionary, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def is_helper(thing: Any) -> bool:
    """An object of the model's own, such as a cache, and not a function, logger or thread."""
    own = type(thing).__module__.partition(".")[0] not in sys.stdlib_module_names
    plain = hasattr(thing, "__dict__") and not isinstance(thing, torch.Tensor | type)
    return plain and (own or isinstance(thing, SimpleNamespace))


def seed_generators(number: int) -> None:
    """The global generators, which `preserved` puts back."""
    torch.default_generator.manual_seed(number)
    random.seed(number)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(number)


class Generators:
    """Tells whether a run drew from a generator: a global one, the model's own, or a new one."""

    def __init__(self, model: nn.Module) -> None:
        self.numpy = sys.modules.get("numpy.random")
        of_numpy = (self.numpy.Generator, self.numpy.RandomState) if self.numpy else ()
        own = [m for m in model.modules() if not type(m).__module__.startswith("torch.")]
        kinds = {random.Random, *of_numpy}
        self.own = [thing for thing in _within_reach(own) if type(thing) in kinds]
        self.before, self.imported, self.unseeded = self._states(), len(sys.modules), False

    def __enter__(self) -> Generators:
        """A generator made without a seed asks the system for one, through one of these two."""
        self.urandom, self.seed = vars(random)["_urandom"], random.Random.seed

        def urandom(count: int) -> Any:
            self.unseeded = True
            return self.urandom(count)

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self.unseeded |= a is None
            self.seed(generator, a, version)

        self._install(urandom, seed)
        return self

    def __exit__(self, *error: object) -> None:
        self._install(self.urandom, self.seed)

    @staticmethod
    def _install(urandom: Any, seed: Any) -> None:
        vars(random)["_urandom"], random.Random.seed = urandom, seed  # type: ignore[method-assign]

    def _states(self) -> Any:
        return random.getstate(), pickle.dumps([self.numpy and self.numpy.get_state(), self.own])

    def were_drawn_from(self) -> bool:
        return self.unseeded or bool(self._states() != self.before)

    def in_doubt(self) -> bool:
        """Whether the seed may have been for a package, such as numpy, that the run imported."""
        return self.unseeded and len(sys.modules) > self.imported


def _within_reach(modules: Sequence[nn.Module]) -> Iterator[Any]:
    """Their attributes, their files' globals, and what their functions and helpers hold."""
    files = {sys.modules.get(type(module).__module__) for module in modules} - {None}
    for file in files:
        yield from vars(file).values()
    waiting, seen = [*modules, *{type(module).forward for module in modules}], set()
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        yield thing
        if isinstance(thing, FunctionType):
            waiting += gc.get_referents(*thing.__closure__ or (), thing.__defaults__)
            waiting += map(thing.__globals__.get, thing.__code__.co_names)
        elif isinstance(thing, MethodType | BuiltinMethodType):
            waiting.append(thing.__self__)
        elif isinstance(thing, partial):
            waiting += [thing.func, *thing.args, *thing.keywords.values()]
        elif is_helper(thing):
            waiting += vars(thing).values()
