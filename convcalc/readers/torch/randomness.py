"""The random generators of Python and numpy, whose draws no operation of torch shows."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

import torch
from torch import nn


def seed(number: int) -> None:
    """The global generators, which `state.preserved` puts back."""
    torch.default_generator.manual_seed(number)
    random.seed(number)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(number)


class Generators:
    """The global ones, and those that the model's own classes hold or have beside them."""

    def __init__(self, model: nn.Module) -> None:
        self.numpy = sys.modules.get("numpy.random")
        kinds = {
            random.Random,
            *([self.numpy.Generator, self.numpy.RandomState] if self.numpy else []),
        }
        own = [
            module for module in model.modules() if not type(module).__module__.startswith("torch.")
        ]
        files = {sys.modules.get(type(module).__module__) for module in own} - {None}
        self.own = [
            v for holder in (*own, *files) for v in vars(holder).values() if type(v) in kinds
        ]
        self.before = self._states()

    def _states(self) -> Any:
        return random.getstate(), pickle.dumps([self.numpy and self.numpy.get_state(), self.own])

    def were_drawn_from(self) -> bool:
        return bool(self._states() != self.before)

    def missed_numpy(self) -> bool:
        """Whether numpy's was only loaded since, so that its draws could not be seen."""
        return self.numpy is not sys.modules.get("numpy.random")
