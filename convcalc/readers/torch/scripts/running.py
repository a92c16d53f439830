"""Running a script, and stopping it for good at its first call of a model.

An exception could not stop it: the script might catch it, or save a checkpoint in a `finally`.
So it runs in a thread of its own, which a trace function puts to sleep and nothing ever wakes.
"""

from __future__ import annotations
import __future__

import ast
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any, NamedTuple, NoReturn

from torch import nn

from convcalc.errors import Place
from convcalc.readers.torch import keras_models, usercode
from convcalc.readers.torch.devices import OnAvailableDevices
from convcalc.readers.torch.scripts.allowances import Allowances
from convcalc.readers.torch.scripts.choosing import (
    has_forward,
    has_weights,
    is_accessory,
    is_model_class,
    own_methods,
    unwrapped,
)
from convcalc.readers.torch.scripts.source import Source, is_main_block
from convcalc.readers.torch.tensors import tensors_in

_CALLS = (nn.Module.__call__.__name__, "forward")
_EXPORTS = ("trace", "export")  # torch's, which take a model and its inputs
_WATCHED = frozenset((*_CALLS, *_EXPORTS, "__init__", "backward", "start"))
_PREPARING = ("torch.utils.data", "torch.nn.utils.parametriz")  # a batch, or a weight
_CHOOSING_A_DEVICE = ("torch.device", "torch.cuda.is_available", "torch.backends.mps.is_available")
_TRAINS = re.compile(r"fit|train.*|.*_step")  # methods that are more than a run of their model


class Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place | None
    method: str = "forward"


class Ending(NamedTuple):
    """Why a script did not reach its last line."""

    cause: str
    place: Place | None
    error: BaseException | None = None


class ScriptRun:
    """A program stops at a call of its model, which is the variable `wanted` if that is given.

    A file that runs as if imported stops only where it would train.
    """

    def __init__(self, source: Source, module: ModuleType, wanted: str) -> None:
        self.source, self.module, self.wanted = source, module, wanted
        self.stops_at_call = module.__name__ == "__main__"
        self.allowances = Allowances(source, self._may_skip)
        self.variables = vars(module)
        self.variables["__builtins__"] = self.allowances.builtins()
        self.built: list[nn.Module] = []
        self.calls: dict[int, Call] = {}  # the first of each module, by its id
        self.call: Call | None = None  # at which it was stopped, or failed
        self.ending: Ending | None = None
        self.locals: dict[str, Any] = {}  # of its functions that were running then
        self.skipped: list[tuple[str, Place | None, list[Any]]] = []  # calls of what is missing
        self._reached = len(source.cells), 0  # the cell and the line of its last statement
        self._ran_late: list[ast.stmt] = []
        self._methods: set[str] = set()  # the names of its modules' own methods
        self._entered: dict[int, Call] = {}  # calls of those, by the id of their frame
        self._over = threading.Event()

    def run(self) -> None:
        self._until_stopped(self._execute)
        if self._may_lack_its_model():
            self._until_stopped(self._define_the_rest)

    def _until_stopped(self, work: Callable[[], None]) -> None:
        def then_end() -> None:
            try:
                with OnAvailableDevices():
                    work()
            finally:
                self._over.set()

        tracer = threading.gettrace()
        threading.settrace(self._trace)
        self._over.clear()
        try:
            threading.Thread(target=then_end, daemon=True).start()
            self._over.wait()
        finally:
            threading.settrace(tracer)

    def _may_lack_its_model(self) -> bool:
        if self.ending is None or (self.call and self.stops_at_call):
            return False
        if self.wanted and self.wanted not in self.variables | self.locals:
            return True
        if self.ending.error:
            return not isinstance(self.ending.error, SystemExit)
        return not any(map(has_weights, self.built))

    def _execute(self) -> None:
        try:
            for file, tree in self.source.cells:
                exec(compile(tree, file, "exec", dont_inherit=True), self.variables)
        except BaseException as error:
            sys.settrace(None)
            if not isinstance(error, SystemExit) or error.code:
                self._note_failure(error)

    def _note_failure(self, error: BaseException) -> None:
        frames = list(traceback.walk_tb(error.__traceback__))
        own = [one for one in reversed(frames) if one[0].f_globals is self.variables]
        is_own_line = own and not (failed_in_call(error) or isinstance(error, SyntaxError))
        place = usercode.innermost(own) if is_own_line else usercode.place_of_error(error)
        self.ending = Ending(usercode.described(error), place, error)
        self._note_position(frames)
        called = (_module_of(frame) for frame, _ in frames if frame.f_code.co_name in _CALLS)
        self.call = self.calls.get(id(next(called, None)))

    def _note_position(self, frames: list[tuple[FrameType, int]]) -> None:
        files = [cell.file for cell in self.source.cells]
        for frame, line in frames:
            if frame.f_globals is self.variables and frame.f_code.co_name == "<module>":
                if frame.f_code.co_filename in files:
                    self._reached = files.index(frame.f_code.co_filename), line
            elif frame.f_globals is self.variables and _module_of(frame) is None:
                self.locals |= frame.f_locals

    def _trace(self, frame: FrameType, event: str, arg: Any) -> None:
        """Python calls this as each function of the script's threads starts."""
        name = frame.f_code.co_name
        if name in self._methods and (module := _module_of(frame)) is not None:
            self._entered[id(frame)] = Call(module, *_arguments(frame), None, name)
        if name not in _WATCHED:
            return
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if name == "__init__":
            if frame.f_code is nn.Module.__init__.__code__:
                self.built.append(frame.f_locals["self"])
                self._methods |= own_methods(type(self.built[-1]))
                usercode.note_building(self.built[-1], frame)
        elif name in _CALLS:
            self._on_call(frame)
        elif name in _EXPORTS and package == "torch":
            self._on_handing_over(list(frame.f_locals.values()), frame)
        elif name == "backward" and package == "torch":
            self._stop(frame, "it starts to train")
        elif name == "start" and package == "multiprocessing":
            self._stop(frame, "it starts another process")

    def _on_call(self, frame: FrameType) -> None:
        module = _module_of(frame)
        if module is None or any(map(_is_preparing, _callers(frame))):
            return
        call = Call(unwrapped(module), *_arguments(frame), self._place(frame))
        if not keras_models.is_symbolic(call.args):
            self.calls.setdefault(id(call.module), call)
            self._note_call(self._call_around(call, frame), frame)

    def _call_around(self, call: Call, frame: FrameType) -> Call:
        """A layer that a method of its model calls, as in `net.predict(x)`, is not the model."""
        methods: list[Call] = [
            self._entered[id(one)]._replace(place=self._place(one))
            for one in _callers(frame)
            if one.f_code.co_name in self._methods and id(one) in self._entered
            if (owner := _module_of(one)) is not None and call.module in owner.modules()
            if owner is not call.module and not (self.wanted and has_forward(owner))
        ]
        if not methods or not has_weights(call.module):
            return call
        for outer in methods[::-1]:
            takes_tensors = next(tensors_in([outer.args, outer.kwargs]), None) is not None
            if takes_tensors and not _TRAINS.fullmatch(outer.method):
                return outer
        owner = methods[-1].module
        if self.wanted or set(owner.parameters()) == set(call.module.parameters()):
            return call
        return methods[-1]._replace(args=(), kwargs={})

    def _note_call(self, call: Call, frame: FrameType) -> None:
        self.calls.setdefault(id(call.module), call)
        if self.stops_at_call and self._is_the_model(call.module, frame):
            self._stop(frame, "it calls a model", call)

    def _own_frames(self, frame: FrameType) -> Iterator[FrameType]:
        return (one for one in _callers(frame) if one.f_globals is self.variables)

    def _place(self, frame: FrameType) -> Place | None:
        return usercode.place_of_frame(next(self._own_frames(frame), frame))

    def _is_the_model(self, module: nn.Module, frame: FrameType) -> bool:
        if self.wanted:
            values = (one.f_locals.get(self.wanted) for one in self._own_frames(frame))
            return any(unwrapped(value) is module for value in values)
        if is_accessory(module):
            return False
        if has_weights(module):
            return True
        # One without weights may only prepare the data, unless the script has nothing else.
        own = set(map(type, module.modules()))
        classes = (c for c in self.variables.values() if is_model_class(c, self.module))
        return own.issuperset(classes) and not any(map(has_weights, self.built))

    def _on_handing_over(self, arguments: list[Any], frame: FrameType) -> None:
        """A model and tensors that go to an exporter or a profiler are as good as a call."""
        modules = [one for one in arguments if isinstance(one, nn.Module)]
        others = (one if isinstance(one, tuple) else (one,) for one in arguments)
        args = next((one for one in others if any(True for _ in tensors_in(one))), None)
        if len(modules) == 1 and args and not any(map(_is_preparing, _callers(frame))):
            self._note_call(Call(unwrapped(modules[0]), args, {}, self._place(frame)), frame)

    def _may_skip(self, arguments: list[Any], risk: str | None) -> bool:
        """Whether a call of something missing can have no part in the model's input or its run."""
        frame = sys._getframe(1)
        if self._over.is_set() or any(_module_of(one) is not None for one in _callers(frame)):
            return False
        self._on_handing_over(arguments, frame)
        if next(tensors_in(arguments), None) is not None:
            return False
        if risk:
            self.skipped.append((risk, self._place(frame), arguments))
        return True

    def _stop(self, frame: FrameType, cause: str, call: Call | None = None) -> NoReturn:
        if not self._over.is_set() and not self.ending:
            self.call, self.ending = call, Ending(cause, self._place(frame))
            self._note_position([(one, one.f_lineno) for one in _callers(frame)][::-1])
        for caller in _callers(frame):  # or importing a module that it was in would wait for ever
            if getattr(spec := caller.f_globals.get("__spec__"), "_initializing", False):
                vars(spec)["_initializing"] = False
        self._over.set()
        # Python waits for a pool's threads as it exits, so those cannot be left asleep.
        if any(f.f_globals.get("__name__") == "concurrent.futures.thread" for f in _callers(frame)):
            raise SystemExit
        while True:
            threading.Event().wait()

    def _define_the_rest(self) -> None:
        """A script that ended early, say for want of its data, may define its model further on."""
        settled, flags = self.source.assigned_once(), __future__.annotations.compiler_flag
        for index, (file, tree) in enumerate(self.source.cells):
            for statement in tree.body:
                if (index, statement.lineno) > self._reached and self._defines(statement, settled):
                    with suppress(Exception, SystemExit):
                        exec(
                            compile(ast.Module([statement], []), file, "exec", flags),
                            self.variables,
                        )
                        self._ran_late.append(statement)

    def left_out(self) -> list[ast.stmt]:
        """The statements that did not run, or not to their end."""
        return [
            statement
            for index, cell in enumerate(self.source.cells)
            for statement in cell.tree.body
            if (index, statement.end_lineno) >= self._reached and statement not in self._ran_late
            if self.stops_at_call or not is_main_block(statement)
        ]

    def _defines(self, statement: ast.stmt, settled: set[str]) -> bool:
        """Whether it has no side effect, and means the same whatever was left out before it."""
        if not isinstance(statement, ast.Assign):
            return isinstance(
                statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
            )
        # A list or a dictionary may be filled by lines that do not run.
        if isinstance(statement.value, ast.List | ast.Dict):
            return False
        called = (node.func for node in ast.walk(statement.value) if isinstance(node, ast.Call))
        return all(getattr(t, "id", None) in settled for t in statement.targets) and all(
            map(self._only_builds, called)
        )

    def _only_builds(self, expression: ast.expr) -> bool:
        """Whether a call of it makes a module, chooses a device, or moves a new module there."""
        if isinstance(expression, ast.Attribute) and isinstance(expression.value, ast.Call):
            return expression.attr in ("to", "cuda", "cpu")
        if ast.unparse(expression) in _CHOOSING_A_DEVICE:
            return True
        first, *rest = ast.unparse(expression).split(".")
        found = self.variables.get(first, self.variables["__builtins__"].get(first))
        for name in rest:
            found = getattr(found, name, None)
        return isinstance(found, type) and issubclass(found, nn.Module)


def failed_in_call(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(map(keras_models.hides_call, frames)):
        return True
    calls = (frame for frame in frames if frame.f_code.co_name in (*_CALLS, "__call__"))
    return any(_module_of(frame) is not None for frame in calls)


def _callers(frame: FrameType) -> Iterator[FrameType]:
    while frame.f_back:
        frame = frame.f_back
        yield frame


def _module_of(frame: FrameType) -> nn.Module | None:
    """The module whose method the frame runs."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return first if isinstance(first, nn.Module) else None


def _is_preparing(caller: FrameType) -> bool:
    """Whether a call below it is part of another call, of building a model, or of loading data."""
    name = caller.f_code.co_name
    if name in (*_CALLS, "__init__"):
        return _module_of(caller) is not None
    is_helping = str(caller.f_globals.get("__name__")).startswith(_PREPARING)
    return is_helping or name in keras_models.BUILDING


def _arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those of a method that has just been entered."""
    names, more, keywords, values = inspect.getargvalues(frame)
    args, kwargs = values[more] if more else (), dict(values[keywords]) if keywords else {}
    count = frame.f_code.co_argcount
    kwargs |= {name: values.get(name) for name in names[count:]}
    return (*map(values.get, names[1:count]), *args), kwargs
