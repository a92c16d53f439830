"""Importing and building the model that `--model` names."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from convcalc.errors import Place, SpecError, quoted, unknown
from convcalc.readers.torch.model import Model
from convcalc.readers.torch.usercode import described, place_of_error, prints_to_stderr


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
