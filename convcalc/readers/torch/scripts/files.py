"""Leaving the user's files as they were before their code ran.

An audit hook refuses whatever would change one. The usual functions on paths are wrapped so that
they answer such a refusal by giving the path a stand-in in a temporary folder, and trying again.
The code then goes on, and reads back what it wrote. A new file is really made, so that compiled
code finds it, and moves to a stand-in once the code stops.
"""

from __future__ import annotations

import builtins
import bz2
import io
import os
import re
import shutil
import sys
import tarfile
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, reduce, wraps
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from numpy.lib import _datasource
from torch.utils.data import Dataset

_ON_PATHS = {
    builtins: "open",
    io: "open",
    # These three took the real `open` as they were imported.
    _datasource: "open",
    bz2: "_builtin_open",
    tarfile: "bltn_open",
    shutil: "rmtree",
    os: "open stat lstat access listdir scandir chdir chmod chown utime mkdir symlink truncate"
    " remove unlink rmdir rename replace",
}
if sys.version_info < (3, 11):  # its pathlib took all of these as it was imported
    _ON_PATHS[vars(Path)["_accessor"]] = (
        "open stat listdir scandir chmod mkdir symlink unlink rmdir rename replace"
    )
_PATH_KEYWORDS = ("file", "path", "src", "dst", "filename", "name")
# Compiled code raises no audit event. Each of these takes a path as one of its first two arguments.
_COMPILED_WRITERS = (
    ("torch._C", "PyTorchFileWriter.__init__"),
    ("torch._C", "ScriptModule.save"),
    ("torch._C", "ScriptModule._save_for_mobile"),
    ("torch._C", "ScriptFunction.save"),
    ("safetensors", "serialize_file"),
    ("safetensors.torch", "serialize_file"),
    ("h5py", "File.__init__"),
    ("cv2", "imwrite"),
    ("sqlite3", "connect"),
    ("sqlite3.dbapi2", "connect"),
)
_CACHES = ("~/.cache", "~/.keras", "$XDG_CACHE_HOME", "$HF_HOME/hub", "$TORCH_HOME/hub")
_EVENTS = {"open", "shutil.rmtree", "os.truncate", "os.remove", "os.rmdir", "os.rename", "os.mkdir"}
_EVENTS |= {"os.symlink"}
_LASTING = re.compile(
    "download|urlretrieve|extractall|mkdtemp|_cache_bytecode"
)  # names of functions
# Another program cannot be watched, so the usual commands that write are not run.
_WRITING_COMMAND = re.compile(
    r"(^|[\s;&|(/])(rm|mv|cp|rsync|tee|wget|curl|tar|unzip|-delete|sed -i)\s"
    r"|\s[\d&]?>>?(?![>&=]|\s*/dev/)"
)
_LARGEST_COPY = 2**28

_unwrapped_writers = set(_COMPILED_WRITERS)
_is_looking = ContextVar("at the real files", default=False)
_in_force: list[KeptFiles] = []
_left_running: WeakKeyDictionary[threading.Thread, KeptFiles] = WeakKeyDictionary()


class _Refused(PermissionError):
    def __init__(self, path: Path, deletes: bool = False, needs_content: bool = False) -> None:
        super().__init__(f"convcalc does not let the script change {path}")
        self.path, self.deletes, self.needs_content = path, deletes, needs_content


class KeptFiles:
    def __init__(self) -> None:
        self.stand_ins: dict[Path, Path] = {}
        self._caches = {_target(os.path.expanduser(os.path.expandvars(one))) for one in _CACHES}
        # A project may itself lie in a cache.
        self._caches -= {Path.cwd(), *Path.cwd().parents}
        self._made: dict[Path, bool] = {}  # by the code, and whether it is to stay
        self._bystanders: set[threading.Thread] = set()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        threads = set(threading.enumerate())
        self._bystanders = threads - {threading.current_thread(), *_left_running}
        with ExitStack() as undo:
            undo.callback(self._clear_away)
            for owner, names in _ON_PATHS.items():
                for name in names.split():
                    # Like a builtin, it must not become a method of a class that keeps it.
                    wrapper = staticmethod(_diverting(getattr(owner, name)))
                    undo.enter_context(patch.object(owner, name, wrapper))
            undo.enter_context(patch.object(builtins, "__import__", _importing(__import__)))
            undo.enter_context(patch.object(os, "system", _system))
            _wrap_writers()
            _in_force.append(self)
            undo.callback(_in_force.remove, self)
            try:
                yield
            finally:
                _left_running.update(dict.fromkeys(set(threading.enumerate()) - threads, self))

    def check(self, event: str, args: tuple[Any, ...]) -> None:
        """Raises `_Refused`, or notes what the code makes: that is its own to change."""
        if not _is_path(args[0]):
            return
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT):
                path = _target(args[0])
                if self._is_users(path) and path.is_file() and not args[2] & os.O_EXCL:
                    raise _Refused(path, needs_content=not args[2] & os.O_TRUNC)
                self._note_making(path)
        elif event == "os.truncate":
            self.check("open", (args[0], None, os.O_RDWR))
        elif event == "os.mkdir":
            self._note_making(_entry(args[0], args[2]))
        elif event == "os.symlink":
            self._note_making(_entry(args[1], args[2]))
        elif event == "os.rename":
            old, new = _entry(args[0], args[2]), _entry(args[1], args[3])
            if self._is_users(old):
                raise _Refused(old, needs_content=True)
            if self._is_users(new):
                raise _Refused(new)
            self._note_moving(old, new)
        elif self._is_users(path := _entry(*args)):
            # `os.removedirs` climbs until it meets a folder that is not empty.
            fails_anyway = event == "os.rmdir" and os.listdir(path)
            if not fails_anyway:
                raise _Refused(path, deletes=True)

    def _is_in_cache(self, path: Path) -> bool:
        return ".pyc" in path.suffixes or not self._caches.isdisjoint((path, *path.parents))

    def _is_users(self, path: Path) -> bool:
        is_own = any(one in self._made for one in (path, *path.parents))
        return not (is_own or self._is_in_cache(path)) and _exists(path)

    def _note_making(self, path: Path) -> None:
        if not _exists(path):
            self._made[path] = threading.current_thread() in self._bystanders or _makes_to_last()

    def _note_moving(self, old: Path, new: Path) -> None:
        if old in self._made or not self._is_in_cache(old):
            self._note_making(new)
        for path, stays in list(self._made.items()) if old.is_dir() else ():
            if old in path.parents:
                self._made[new / path.relative_to(old)] = stays

    def _clear_away(self) -> None:
        """A real run must not find a checkpoint of untrained weights, or its run folder taken."""
        made, self._made = dict(self._made), {}
        going = {one for one, stays in made.items() if not (stays or self._is_in_cache(one))}
        for path in filter(_exists, going):
            # A folder that also holds a download, or another program's file, is of use only whole.
            inside = () if path.is_symlink() else path.rglob("*")
            if going.isdisjoint(path.parents) and going.issuperset(inside):
                with suppress(OSError):
                    self.stand_ins[path] = Path(shutil.move(path, self._empty_folder()))

    def located(self, path: Any) -> Any:
        """Its stand-in, if it or a folder above it has one."""
        if self.stand_ins and _is_path(path):
            entry = _entry(path)
            for real in (entry, _target(entry)):
                for above in (*reversed(real.parents), real):
                    if above in self.stand_ins:
                        return str(self.stand_ins[above] / real.relative_to(above))
        return path

    def listed(self, folder: Any, entries: Iterable[Any]) -> list[Any]:
        """Without those that the code has deleted."""
        real = _target(folder)
        gone = {
            path.name
            for path, stand_in in self.stand_ins.items()
            if path.parent == real and not _exists(stand_in)
        }
        return [one for one in entries if getattr(one, "name", one) not in gone]

    def _empty_folder(self) -> Path:
        self._caches.add(_target(_scratch().name))
        return Path(tempfile.mkdtemp(dir=_scratch().name))

    def divert(self, path: Path, with_content: bool) -> None:
        stand_in = self._empty_folder() / path.name
        if with_content and path.is_dir():
            shutil.copytree(path, stand_in, copy_function=_copy)
        elif with_content:
            _copy(path, stand_in)
        self.stand_ins[path] = stand_in


class _Entries(chain[Any], AbstractContextManager[Any]):
    """What `os.scandir` gives."""

    def close(self, *error: Any) -> None:
        pass

    __exit__ = close


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It is removed as the process ends, when a thread of the script may still write to it."""
    return tempfile.TemporaryDirectory(prefix="convcalc-", ignore_cleanup_errors=True)


def _makes_to_last() -> bool:
    """Whether the running code fetches or prepares data, which is slow, or tidies up for itself."""
    return any(
        _LASTING.search(name := frame.f_code.co_name)
        or (name == "__init__" and Dataset in type(frame.f_locals.get("self")).__mro__)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def kept_during(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the user's code that runs later: the same files are kept, with the same stand-ins."""
    files = _current()
    return files.in_force()(function) if files else function


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and (files := _current()):
        files.check(event, args)
    elif event == "subprocess.Popen" and _current():
        _check_command(" ".join(map(os.fsdecode, args[1])))


def _check_command(command: str) -> None:
    if _WRITING_COMMAND.search(command):
        raise PermissionError(f"convcalc does not run `{command}`, which may change your files")


def _system(command: str, real: Callable[[str], int] = os.system) -> int:
    """`os.system` tells of a failure by its result."""
    try:
        _check_command(os.fsdecode(command))
    except PermissionError as refusal:
        print(refusal, file=sys.stderr)
        return 1
    return real(command)


sys.addaudithook(_audit)


def _current() -> KeptFiles | None:
    return _in_force[-1] if _in_force else _left_running.get(threading.current_thread())


def _diverting(function: Callable[..., Any], is_compiled: bool = False) -> Callable[..., Any]:
    """A module may keep the wrapper for good, so it looks up whose files are kept at each call."""
    name = function.__name__
    count = 2 if is_compiled or name in ("rename", "replace", "symlink") else 1

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        files = _current()
        if not files or _is_looking.get() or kwargs.get("dir_fd") is not None:
            return function(*args, **kwargs)
        while True:
            paths = tuple(map(files.located, args[:count]))
            named = {key: files.located(kwargs[key]) for key in _PATH_KEYWORDS if key in kwargs}
            try:
                for path in (*paths, *named.values()) if is_compiled else ():
                    files.check("open", (path, None, _flags(function, args, kwargs)))
                if name in ("rename", "replace") and paths != args[:count]:
                    return shutil.move(*paths, **named)  # a stand-in may be on another disk
                result = function(*paths, *args[count:], **kwargs | named)
                folder = (*paths, *named.values(), ".")[0]
                if name in ("listdir", "scandir") and files.stand_ins and _is_path(folder):
                    return (list if name == "listdir" else _Entries)(files.listed(folder, result))
                return result
            except _Refused as refusal:
                if files.located(refusal.path) != refusal.path:
                    raise
                files.divert(refusal.path, refusal.needs_content)
                if refusal.deletes:
                    return None

    return wrapper


def _flags(writer: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """How a compiled writer opens its file. Only h5py's has a mode."""
    if writer.__qualname__ != "File.__init__":
        return os.O_RDWR if writer.__name__ == "connect" else os.O_TRUNC
    mode = args[2] if args[2:] else kwargs.get("mode", "r")
    return {"w": os.O_TRUNC, "a": os.O_RDWR, "r+": os.O_RDWR}.get(mode, os.O_RDONLY)


def _importing(real: Callable[..., Any]) -> Callable[..., Any]:
    def then_wrap(*args: Any, **kwargs: Any) -> Any:
        module = real(*args, **kwargs)
        _wrap_writers()
        return module

    return then_wrap


def _wrap_writers() -> None:
    """Those that have been imported by now."""
    for module, dotted in list(_unwrapped_writers):
        *owners, name = dotted.split(".")
        if dotted.partition(".")[0] in getattr(sys.modules.get(module), "__dict__", ()):
            _unwrapped_writers.discard((module, dotted))
            owner = reduce(getattr, owners, sys.modules[module])
            setattr(owner, name, _diverting(getattr(owner, name), is_compiled=True))


def _copy(path: str | Path, to: str | Path) -> None:
    if os.path.getsize(path) > _LARGEST_COPY:
        raise PermissionError(f"convcalc does not let the script change {path}, too large to copy")
    shutil.copy(path, to)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


@contextmanager
def _past_stand_ins() -> Iterator[None]:
    token = _is_looking.set(True)
    try:
        yield
    finally:
        _is_looking.reset(token)


@_past_stand_ins()
def _exists(path: Path) -> bool:
    return os.path.lexists(path)


@_past_stand_ins()
def _target(path: Any) -> Path:
    """What opening it reaches."""
    return Path(os.path.realpath(os.fsdecode(path)))


def _entry(path: Any, folder_fd: int | None = None) -> Path:
    """What deleting it removes: a link, not its target."""
    start = "" if folder_fd in (None, -1) else f"/proc/self/fd/{folder_fd}"
    whole = Path(start, os.fsdecode(path))
    return _target(whole) if whole.name == ".." else _target(whole.parent) / whole.name
