"""Keeping the files that were there before the user's code ran.

An audit hook refuses whatever would change one. The usual functions on paths are wrapped so that
they answer such a refusal by giving the path a stand-in in a temporary folder, and trying again.
The code then goes on, and reads back what it wrote.
"""

from __future__ import annotations

import builtins
import io
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, reduce, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

_ON_PATHS = {
    builtins: "open",
    io: "open",
    shutil: "rmtree",
    os: "open stat lstat access listdir scandir chdir chmod utime mkdir symlink truncate"
    " remove unlink rmdir rename replace",
}
_PATH_KEYWORDS = ("file", "path", "src", "dst", "filename", "name")
# Compiled code raises no audit event. Each of these takes a path as one of its first two arguments.
_COMPILED_WRITERS = (
    ("torch._C", "PyTorchFileWriter.__init__"),
    ("torch._C", "ScriptModule.save"),
    ("torch._C", "ScriptModule._save_for_mobile"),
    ("torch._C", "ScriptFunction.save"),
    ("safetensors", "serialize_file"),
    ("h5py", "File.__init__"),
    ("cv2", "imwrite"),
)
_CACHES = ("~/.cache", "~/.keras", "$XDG_CACHE_HOME", "$HF_HOME/hub", "$TORCH_HOME/hub")
_EVENTS = {"open", "shutil.rmtree", "os.truncate", "os.remove", "os.rmdir", "os.rename", "os.mkdir"}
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
        self._free = {_target(os.path.expanduser(os.path.expandvars(one))) for one in _CACHES}
        # A project may itself lie in a cache.
        self._free -= {Path.cwd(), *Path.cwd().parents}

    @contextmanager
    def in_force(self) -> Iterator[None]:
        threads = set(threading.enumerate())
        with ExitStack() as undo:
            for owner, names in _ON_PATHS.items():
                for name in names.split():
                    # Like a builtin, it must not become a method of a class that keeps it.
                    wrapper = staticmethod(_diverting(getattr(owner, name)))
                    undo.enter_context(patch.object(owner, name, wrapper))
            undo.enter_context(patch.object(builtins, "__import__", _importing(__import__)))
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
            if args[2] & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
                path = _target(args[0])
                if self._is_users(path) and path.is_file() and not args[2] & os.O_EXCL:
                    raise _Refused(path, needs_content=not args[2] & os.O_TRUNC)
                self._note_making(path)
        elif event == "os.truncate":
            self.check("open", (args[0], None, os.O_RDWR))
        elif event == "os.mkdir":
            self._note_making(_entry(args[0], args[2]))
        elif event == "os.rename":
            old, new = _entry(args[0], args[2]), _entry(args[1], args[3])
            if self._is_users(old):
                raise _Refused(old, needs_content=True)
            if self._is_users(new):
                raise _Refused(new)
            self._note_making(new)
        elif self._is_users(path := _entry(*args)):
            # `os.removedirs` climbs until it meets a folder that is not empty.
            fails_anyway = event == "os.rmdir" and any(map(os.path.lexists, path.iterdir()))
            if not fails_anyway:
                raise _Refused(path, deletes=True)

    def _is_users(self, path: Path) -> bool:
        free = path.suffix == ".pyc" or not self._free.isdisjoint((path, *path.parents))
        return not free and _exists(path)

    def _note_making(self, path: Path) -> None:
        if not _exists(path):
            self._free.add(path)

    def located(self, path: Any) -> Any:
        """Its stand-in, if it or a folder above it has one."""
        if self.stand_ins and _is_path(path):
            entry = _entry(path)
            for real in (entry, _target(entry)):
                for above in (*reversed(real.parents), real):
                    if above in self.stand_ins:
                        return str(self.stand_ins[above] / real.relative_to(above))
        return path

    def divert(self, path: Path, with_content: bool) -> None:
        stand_in = Path(tempfile.mkdtemp(dir=_scratch().name), path.name)
        if with_content and path.is_dir():
            shutil.copytree(path, stand_in, copy_function=_copy)
        elif with_content:
            _copy(path, stand_in)
        self.stand_ins[path] = stand_in


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It is removed as the process ends."""
    return tempfile.TemporaryDirectory(prefix="convcalc-")


def kept_during(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the user's code that runs later: the same files are kept, with the same stand-ins."""
    files = _current()
    return files.in_force()(function) if files else function


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and (files := _current()):
        files.check(event, args)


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
                return function(*paths, *args[count:], **kwargs | named)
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
        return os.O_TRUNC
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
