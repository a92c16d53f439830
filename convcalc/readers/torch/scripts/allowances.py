"""Making up for what a script forgot or this machine lacks, where the model does not need it."""

from __future__ import annotations

import atexit
import builtins
import inspect
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader

from convcalc.errors import SpecError
from convcalc.readers.torch.scripts import files
from convcalc.readers.torch.scripts.source import Source
from convcalc.readers.torch.usercode import described, message_of

_OFTEN_FORGOTTEN = {"torch": torch, "nn": nn, "F": nn.functional, "np": numpy, "math": math}

# Packages that show or log what they are given, and leave it as it is.
_ONLOOKERS = {"torchinfo", "torchsummary", "torchviz", "thop", "ptflops", "tqdm", "matplotlib"}
_ONLOOKERS |= {"wandb", "mlflow", "comet_ml", "tensorboard", "tensorboardX", "IPython"}

# Given a call's arguments, and why they may have changed, whether the call can be left out.
MaySkip = Callable[[list[Any], str | None], bool]


class Missing:
    """Stands for a package or a checkpoint that is not here, and for all that comes from it.

    It can be passed around and called, but any use of it as a value is an error.
    """

    __all__ = ()

    def __init__(self, problem: str, may_skip: MaySkip, only_looks: bool = False) -> None:
        self._problem, self._may_skip, self._only_looks = problem, may_skip, only_looks

    def __getattr__(self, name: str) -> Missing:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __getitem__(self, key: Any) -> Missing:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        risk = None if self._only_looks else self._problem
        if not self._may_skip([*args, *kwargs.values()], risk):
            self._needed()
        is_decorator = len(args) == 1 and (inspect.isclass(args[0]) or inspect.isfunction(args[0]))
        is_progress_bar = len(args) == 1 and "import tqdm" in self._problem
        return args[0] if is_decorator or is_progress_bar else self

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        """A class can extend it, but cannot then be built."""
        return (type("Missing", (), {"__init__": self._needed}),)

    def _needed(self, *_: Any, **__: Any) -> NoReturn:
        fix = "supply it, or name a model that does not need it, as in --model FILE:NAME"
        raise SpecError(self._problem, fix=fix)

    __bool__ = __iter__ = __len__ = __index__ = __float__ = __eq__ = __enter__ = __exit__ = _needed


class Allowances:
    def __init__(self, source: Source, may_skip: MaySkip) -> None:
        self.may_skip, self.lines_in_try = may_skip, source.lines_in_try()
        self.lacking: dict[str, None] = {}  # in words, each once

    def builtins(self) -> dict[str, Any]:
        """For the script alone. What it defines or imports itself hides these."""
        notebook = {"display": print, "get_ipython": Missing("it needs IPython", self.may_skip)}
        return vars(builtins) | _OFTEN_FORGOTTEN | notebook | {"__import__": self._import}

    def _import(self, name: str, *context: Any, **more: Any) -> Any:
        os.environ["KERAS_BACKEND"] = "torch"  # even if the script has just chosen another
        try:
            if name.partition(".")[0] == "tensorflow" and not find_spec("tensorflow"):
                return self._keras_alone(name, *context)
            return builtins.__import__(name, *context, **more)
        except Exception as error:
            if self._is_planned_for(sys._getframe(1)):
                raise
            only_looks = not _ONLOOKERS.isdisjoint(name.split("."))
            return self._missing(f"`import {name}` failed ({described(error)})", only_looks)

    def _keras_alone(self, name: str, *context: Any) -> Any:
        """`tensorflow.keras` is Keras, which needs no TensorFlow."""
        keras, inner = import_module("keras"), name.removeprefix("tensorflow.")
        takes_names = len(context) > 2 and context[2]
        if takes_names and inner != name:
            return builtins.__import__(inner, *context)
        tensorflow = Missing("TensorFlow is not installed", self.may_skip)
        vars(tensorflow)["keras"] = keras
        return tensorflow

    def _is_planned_for(self, caller: FrameType) -> bool:
        return (caller.f_code.co_filename, caller.f_lineno) in self.lines_in_try

    def _missing(self, problem: str, only_looks: bool = False) -> Missing:
        self.lacking[problem] = None
        return Missing(problem, self.may_skip, only_looks)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        real = SimpleNamespace(
            load=torch.load,
            load_state_dict=nn.Module.load_state_dict,
            batches=DataLoader.__iter__,
            register=atexit.register,
        )

        def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
            try:
                device = map_location if torch.cuda.is_available() else "cpu"
                return real.load(file, device, *args, **kwargs)
            except FileNotFoundError as error:
                if self._is_planned_for(sys._getframe(1)):
                    raise
                return self._missing(f"torch.load failed ({message_of(error)})")

        def load_state_dict(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(state_dict, Missing):
                return state_dict
            return real.load_state_dict(module, state_dict, *args, **kwargs)

        def batches(loader: DataLoader[Any]) -> Any:
            loader.num_workers = loader.timeout = 0  # one batch is not worth a process
            return real.batches(loader)

        def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            """Libraries still clean up at exit, but the script's own handler may save."""
            if sys._getframe(1).f_builtins.get("__import__") == self._import:
                return function
            real.register(files.kept_during(function), *args, **kwargs)
            return function

        replacements: list[tuple[Any, str, Any]] = [
            (torch, "load", load),
            (nn.Module, "load_state_dict", load_state_dict),
            (DataLoader, "__iter__", batches),
            (atexit, "register", register),
            (signal, "signal", lambda number, handler: signal.getsignal(number)),
        ]
        if not torch.cuda.is_available():
            idle = ("set_device", "synchronize")
            replacements += [(torch.cuda, name, lambda *_, **__: None) for name in idle]
        os.environ["MPLBACKEND"] = "agg"  # with no window, `plt.show()` does not wait
        with ExitStack() as undo:
            for replacement in replacements:
                undo.enter_context(patch.object(*replacement))
            yield
