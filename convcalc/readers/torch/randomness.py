"""The random generators of Python and numpy, whose draws no operation of torch shows."""

from __future__ import annotations

import gc
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from convcalc.readers.torch.state import is_helper


def seed(number: int) -> None:
    """The global generators, which `state.preserved` puts back."""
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
