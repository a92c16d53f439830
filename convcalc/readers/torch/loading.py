"""Loading the model that `--model` names."""

from __future__ import annotations

import ast
import importlib
import inspect
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import nn

from convcalc.errors import Error, Place, ShapeError, SpecError, quoted, unknown
from convcalc.readers.torch import undrawn
from convcalc.readers.torch.devices import OnAvailableDevices
from convcalc.readers.torch.example_call import ExampleCall, example_call, run_through
from convcalc.readers.torch.model import Model
from convcalc.readers.torch.scripts import choosing
from convcalc.readers.torch.scripts.doubts import doubt_about
from convcalc.readers.torch.scripts.files import KeptFiles
from convcalc.readers.torch.scripts.running import Ending, ScriptRun, failed_in_call
from convcalc.readers.torch.scripts.source import read_source
from convcalc.readers.torch.state import seed_generators
from convcalc.readers.torch.usercode import described, place_of_error, staying_here

_CODE = (".py", ".ipynb")
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".h5", ".keras")
_NEEDS_NO_RUNNING = (".onnx", ".yaml", ".yml", ".json")


def load(name: str, args: Mapping[str, str], words: Sequence[str]) -> Model:
    where, attribute = _split(name)
    arguments = {key: _literal(value) for key, value in args.items()}
    files = KeptFiles()
    seed_generators(0)  # so that a model that branches on its values always takes the same path
    try:
        with _as_if_alone([where, *words]), files.in_force(), undrawn.building():
            sys.path.insert(0, os.getcwd())
            if _is_file(where):
                model = _from_file(where, attribute, arguments)
            else:
                found = _attribute(_imported(where), attribute)
                model = Model(_module(found, name, arguments), attribute.rpartition(".")[2])
            model.guarded = files.in_force()
            return model
    except Error as error:
        raise error.at(place_of_error(error)) from None
    except (Exception, SystemExit) as error:
        raise SpecError(f"cannot load {name}: {described(error)}", place_of_error(error)) from error


def _split(name: str) -> tuple[str, str]:
    """The file or module, and the name in it, which a file may leave out."""
    where, _, attribute = name.rpartition(":")
    if name.endswith(_NEEDS_NO_RUNNING):
        raise SpecError("--model takes Python code", Place(name), "give this file without --model")
    if name.endswith(_WEIGHTS):
        fix = "name the code that builds the model, or export it to ONNX"
        raise SpecError("--model takes Python code, not saved weights", Place(name), fix)
    if name == "-" or name.endswith(_CODE) or os.path.isfile(name):
        return name, ""
    if not where or not attribute:
        raise SpecError(
            f"--model takes FILE, FILE:NAME or MODULE:NAME, not {quoted(name)}",
            fix="write train.py, nets/unet.py:UNet or torchvision.models:resnet50",
        )
    return where, attribute


def _is_file(where: str) -> bool:
    return where == "-" or where.endswith(_CODE) or os.sep in where or os.path.isfile(where)


def _literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


@contextmanager
def _as_if_alone(command_line: list[str]) -> Iterator[None]:
    """The user's code gets its own command line, and all that it prints goes to standard error."""
    os.environ["KERAS_BACKEND"] = "torch"
    with ExitStack() as undo:
        ours, saved = sys.stdout, os.dup(1)
        ours.flush()
        undo.callback(os.close, saved)
        undo.callback(os.dup2, saved, 1)
        undo.callback(ours.flush)
        os.dup2(2, 1)
        undo.enter_context(staying_here())
        undo.enter_context(patch.object(sys, "argv", command_line))
        for stream in ("stdout", "stderr"):
            # Streams of its own, which it may close or replace, and its loggers may keep.
            own = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
            undo.enter_context(patch.object(sys, stream, own))
        yield


def _imported(where: str) -> ModuleType:
    try:
        return importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise
        fix = "install it, run from the folder that holds it, or name a file, as in net.py:Net"
        raise SpecError(f"there is no module {quoted(error.name)}", fix=fix) from None


def _empty_module(path: str, as_main: bool) -> ModuleType:
    """For the file's code to fill. It knows its package, so that relative imports work."""
    folder, file = os.path.split(os.path.abspath(path))
    beside = folder
    packages: list[str] = []
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
        packages.insert(0, package)
    sys.path.insert(0, folder)
    # A file of a package may have the name of an installed one, which an import must not hide.
    sys.path.insert(0 if as_main else len(sys.path), beside)
    own = [] if file == "__init__.py" else [os.path.splitext(file)[0]]
    module = ModuleType("__main__" if as_main else ".".join(packages + own))
    module.__file__, module.__package__ = os.path.abspath(path), ".".join(packages)
    if not own:
        module.__path__ = [os.path.dirname(module.__file__)]
    return module


def _from_file(path: str, attribute: str, arguments: Mapping[str, Any]) -> Model:
    """The file runs as a program, unless importing it would give the name."""
    source, variable = read_source(path), attribute.partition(".")[0]
    as_main = not attribute or source.only_a_program_assigns(variable)
    script = _empty_module(path, as_main)
    run = ScriptRun(source, script, variable)
    with run.allowances.in_force(), OnAvailableDevices(), ExitStack() as undo:
        if as_main:
            undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = script
        sys.modules.setdefault(script.__name__, script)
        run.run()
        name, found = (attribute, _named(run, attribute)) if attribute else _chosen(run)
        try:
            module = _module(found, name, arguments, _factories(script, name))
        except NameError:  # for want of a line that did not run
            if run.ending:
                raise _ended_early(run, run.ending) from None
            raise
        except SpecError as error:
            if run.ending and not attribute and not arguments and "--arg" in (error.fix or ""):
                problem = _ended_early(run, run.ending).problem
                fix = f"name its class, as in --model {shlex.quote(f'{path}:{name}')}; {error.fix}"
                raise SpecError(problem, run.ending.place, fix) from None
            raise
    if doubt := doubt_about(run, name, module):
        fix, kind = doubt.fix, type(module).__name__
        if isinstance(found, nn.Module) or not attribute:
            named = shlex.quote(f"{path}:{kind if kind in vars(script) else 'CLASS'}")
            fix += f"; or, for the model as its class builds it, use --model {named}"
            fix += ", with any arguments as --arg KEY=VALUE"
        raise SpecError(doubt.problem, doubt.place, fix)
    return Model(
        module, name.rpartition(".")[2], _example(run, name, module), _notes(run, name, module)
    )


def _example(run: ScriptRun, name: str, module: nn.Module) -> ExampleCall | None:
    call = run.calls.get(id(module))
    if call is None:
        return None
    if call.method not in ("forward", "__call__"):
        run_through(module, call.method)
    example = example_call(module, call.args, call.kwargs)
    if call.method != "forward" and not example:
        whole, part = f"{run.source.path}:{name}", next(iter(dict(module.named_children())))
        problem = f"{name}.{call.method} calls parts of {name}, so no call is the whole model's"
        fix = f"name it or a part, as in --model {whole} or --model {whole}.{part}"
        raise SpecError(problem, call.place, fix)
    return example


def _named(run: ScriptRun, attribute: str) -> Any:
    scope = SimpleNamespace(**run.variables | run.locals) if run.stops_at_call else run.module
    if run.ending and run.ending.error and not hasattr(scope, run.wanted):
        raise _ended_early(run, run.ending)
    return choosing.unwrapped(_attribute(scope, attribute))


def _chosen(run: ScriptRun) -> tuple[str, Any]:
    """The module or the class that stands for the script, and its name."""
    modules = choosing.outermost(run.variables | run.locals, run.built)
    if run.call:
        called = run.call.module
        names = (name for name, one in modules.items() if one is called and name.isidentifier())
        return next(names, type(called).__name__), called
    found = choosing.candidates(run.source, run.module, modules)
    error = run.ending and run.ending.error
    if run.ending and (
        not found or isinstance(error, SystemExit) or (error and failed_in_call(error))
    ):
        raise _ended_early(run, run.ending)
    if len(found) == 1:
        return next(iter(found.items()))
    path = run.source.path
    if not found and run.allowances.lacking:
        problem = "; ".join(["it builds no module", *run.allowances.lacking])
        raise SpecError(problem, run.source.place, "install what its model needs")
    if not found:
        fix = f"if a function builds one, name it: --model {shlex.quote(f'{path}:FUNCTION')}"
        raise SpecError("it builds no module, and defines none", run.source.place, fix)
    last = shlex.quote(f"{path}:{list(found)[-1].split()[0]}")
    problem = f"it calls no model, and has several: {', '.join(found)}"
    raise SpecError(problem, run.source.place, f"name one, as in --model {last}")


def _ended_early(run: ScriptRun, ending: Ending) -> Error:
    error, place = ending.error, ending.place or run.source.place
    fix = f"name a class or a function of it: --model {shlex.quote(f'{run.source.path}:NAME')}"
    if error is None:
        return SpecError(f"the script has no model yet where {ending.cause}", place, fix)
    if isinstance(error, SystemExit):
        fix = f"give it its own options after `--`, or {fix}"
        return SpecError(f"the script exits with {quoted(error.code)}", place, fix)
    problem = "; ".join(dict.fromkeys([ending.cause, *run.allowances.lacking]))
    if isinstance(error, RuntimeError | ValueError) and failed_in_call(error):
        return ShapeError(problem, place, None, "", 0)
    return SpecError(f"the script fails before it calls a model: {problem}", place)


def _notes(run: ScriptRun, name: str, module: nn.Module) -> list[str]:
    call = run.calls.get(id(module))
    notes = [f"{problem}; the script went on without it" for problem in run.allowances.lacking]
    if call and (run.stops_at_call or call.method != "forward"):
        modules = choosing.outermost(run.variables | run.locals, [])
        others = [other for other, one in modules.items() if one is not call.module]
        note = f"this is the call of {name}.{call.method}".removesuffix(".forward")
        note += f" at {call.place}"
        if others and not run.wanted:
            note += f"; it leaves out {', '.join(others)}: name one, as in"
            note += f" {run.source.path}:{others[0]}, or call them from one module"
        notes.append(note)
    if run.ending and not (run.call and module in run.call.module.modules()):
        how = "failed" if run.ending.error else "was stopped"
        later = f", so this leaves out any later change to {name}"
        later = later if call else f", before any call of {name}"
        notes.append(f"the script {how} at {run.ending.place} ({run.ending.cause}){later}")
    return notes


def _attribute(found: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        if not hasattr(found, part):
            raise unknown("name", part, (name for name in dir(found) if not name.startswith("_")))
        found = getattr(found, part)
    return found


def _factories(script: ModuleType, class_name: str) -> list[str]:
    """The script's functions that mention a class."""
    functions = ((name, one) for name, one in vars(script).items() if inspect.isfunction(one))
    users = (name for name, one in functions if class_name in one.__code__.co_names)
    return [name for name in users if name not in ("main", "train", "test")]


def _module(
    found: Any, name: str, arguments: Mapping[str, Any], factories: Sequence[str] = ()
) -> nn.Module:
    if not isinstance(found, nn.Module):
        found = _built(found, name, arguments, factories)
    elif arguments:
        fix = f"to build it anew, name its class, as in --model FILE:{type(found).__name__}"
        raise SpecError(f"{name} is already built, so it takes no --arg", fix=fix)
    if not isinstance(found, nn.Module):
        raise SpecError(f"{name} gave a {type(found).__name__}, not a torch.nn.Module")
    return found


def _built(factory: Any, name: str, arguments: Mapping[str, Any], others: Sequence[str]) -> Any:
    if not callable(factory):
        raise SpecError(f"{name} is a {type(factory).__name__}, not a module, class or function")
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        own = (p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD)
        needed = [p.name for p in own if p.default is p.empty and p.name not in arguments]
        options = " ".join(f"--arg {key}=VALUE" for key in needed or ["KEY"])
        fix = f"it takes {', '.join(signature.parameters) or 'nothing'}: use {options}"
        if others:
            fix += f", or name a function that builds it, as in --model FILE:{others[0]}"
        raise SpecError(f"cannot build {name}: {error}", fix=fix) from None
    return factory(**arguments)
