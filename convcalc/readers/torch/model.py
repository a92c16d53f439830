"""A torch module as an origin of graphs, and loading the one that `--model` names."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from convcalc.errors import NoInput, Place, SpecError, quoted, unknown
from convcalc.graph import Captured, Graph, Input
from convcalc.readers.ops.batch import Recording, with_free_batch
from convcalc.readers.origin import Overrides
from convcalc.readers.spec.reading import extended, model_settings
from convcalc.readers.spec.settings import shape_of
from convcalc.readers.torch.usercode import described, place_of_error, prints_to_stderr
from convcalc.shapes import N, Shape

if TYPE_CHECKING:
    import torch


class Model:
    def __init__(self, module: torch.nn.Module, name: str | None = None) -> None:
        self.module, self.name = module, name or type(module).__name__

    def graph(self, overrides: Overrides) -> Graph:
        """Records anew each time, because the sizes that `forward` computes hold for one input."""
        from convcalc.readers.torch.forward import positional_names

        names = [name for name in positional_names(self.module) if name not in overrides.forward]
        settings, scope = model_settings(overrides, names)
        settings = settings._replace(name=self.name, frozen=True)
        if overrides.size is not None:
            size = shape_of(overrides.size, scope, "size")
            graph = self._for_size(settings, size, overrides.real_values)
        else:
            graph = self._for_inputs(settings, settings.inputs, overrides.real_values)
        return extended(graph, overrides, scope) if overrides.layers else graph

    def _record(self, settings: Graph, compute: bool, inputs: Sequence[Input]) -> Recording:
        from convcalc.readers.torch import forward
        from convcalc.readers.torch.runs import record

        recording = record(self.module, settings._replace(inputs=inputs), compute)
        captured = Captured(
            self.module,
            recording.graph.outputs if recording.whole else (),
            partial(self._for_inputs, settings),
            partial(forward.call, settings),
            recording.dtypes,
        )
        return recording._replace(graph=recording.graph._replace(captured=captured))

    def _for_inputs(self, settings: Graph, inputs: Sequence[Input], compute: bool = False) -> Graph:
        if any(one.shape is None for one in inputs):
            raise NoInput("there is no input shape", fix="give -i 1,3,224,224, or --size")
        record = partial(self._record, settings, compute)
        free = any(N in (one.shape or ()) for one in inputs)
        return with_free_batch(record, inputs) if free else record(inputs).graph

    def _for_size(self, settings: Graph, size: Shape, compute: bool) -> Graph:
        """The first likely input that the model accepts, or else the likeliest."""
        from convcalc.readers.torch.forward import inputs_of_size

        failures = []
        for shape in inputs_of_size(self.module, size, settings.input.layout):
            recording = self._record(settings, compute, settings.with_input(shape=shape).inputs)
            if not recording.failed:
                return recording.graph
            failures.append(recording.graph)
        return failures[0]


def load_model(name: str, args: Mapping[str, str] | None = None) -> Model:
    """`name` is `package.module:name` or `file.py:Name`, and `args` are a factory's, as text."""
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise SpecError(
            f"--model takes MODULE:NAME, not {quoted(name)}",
            fix="write torchvision.models:resnet50, or nets/unet.py:UNet",
        )
    try:
        import torch
    except ImportError:
        raise SpecError("--model needs torch", fix="run `pip install torch`") from None
    arguments = {key: _literal(value) for key, value in (args or {}).items()}
    command_line, sys.argv = sys.argv, [where]  # a script may parse its options on import
    try:
        with prints_to_stderr():
            found = _attribute(_imported(where), attribute)
            if not isinstance(found, torch.nn.Module):
                found = _built(found, name, arguments)
            elif arguments:
                raise SpecError(f"{name} is already built, so it takes no --arg")
    except SpecError:
        raise
    except (Exception, SystemExit) as error:
        raise SpecError(f"cannot load {name}: {described(error)}", place_of_error(error)) from error
    finally:
        sys.argv = command_line
    if not isinstance(found, torch.nn.Module):
        raise SpecError(f"{name} gave a {type(found).__name__}, not a torch.nn.Module")
    return Model(found, attribute.rpartition(".")[2])


def _literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _imported(where: str) -> ModuleType:
    _make_importable(os.getcwd())
    if where.endswith(".py") or os.sep in where:
        return _imported_file(where)
    try:
        return importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise
        fix = "install it, run from the folder that holds it, or name a file, as in net.py:Net"
        raise SpecError(f"there is no module {quoted(error.name)}", fix=fix) from None


def _imported_file(path: str) -> ModuleType:
    """Under the name that it has in its package, so that its relative imports work."""
    folder, file = os.path.split(os.path.abspath(path))
    if not os.path.isfile(path) or not file.endswith(".py"):
        raise SpecError("there is no such Python file", Place(path))
    _make_importable(folder, first=False)
    parts = [] if file == "__init__.py" else [file.removesuffix(".py")]
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    _make_importable(folder)
    name = ".".join(parts)
    spec = importlib.util.spec_from_file_location(name, os.path.abspath(path))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: str, first: bool = True) -> None:
    if folder not in sys.path:
        sys.path.insert(0 if first else len(sys.path), folder)


def _attribute(found: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        if not hasattr(found, part):
            raise unknown("name", part, (name for name in dir(found) if not name.startswith("_")))
        found = getattr(found, part)
    return found


def _built(factory: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    if not callable(factory):
        raise SpecError(f"{name} is a {type(factory).__name__}, not a module, class or function")
    try:
        signature = inspect.signature(factory)
        signature.bind(**arguments)
    except TypeError as error:
        fix = f"it takes {', '.join(signature.parameters) or 'nothing'}: use --arg KEY=VALUE"
        raise SpecError(f"cannot build {name}: {error}", fix=fix) from None
    return factory(**arguments)
