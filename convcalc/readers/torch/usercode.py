"""Finding the user's own lines among torch's and ours, and keeping their prints off stdout."""

from __future__ import annotations

import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from types import FrameType

from convcalc.errors import Error, Place

_STANDARD = ("importlib", "contextlib", "functools", "threading", "concurrent", "tokenize")
_LIBRARIES = ("torch", "keras", "convcalc", *_STANDARD)
_MESSAGE_LENGTH = 400
_FOLDERS: list[str] = []
_BUILT_AT: dict[int, Place] = {}  # by the id of a module


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    with redirect_stdout(sys.stderr):
        yield


@contextmanager
def staying_here() -> Iterator[None]:
    """For code that may change the working directory: places stay relative to this one."""
    _FOLDERS.append(os.getcwd())
    try:
        yield
    finally:
        os.chdir(_FOLDERS.pop())


def place_of_call(entry: FrameType, folder: str) -> Place | None:
    """The user's line that is running now, below the frame `entry`, as seen from `folder`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not entry:
        if _is_users_module(frame.f_globals.get("__name__")):
            return Place(_relative(frame.f_code.co_filename, folder), frame.f_lineno)
        frame = frame.f_back
    return None


def place_of_frame(frame: FrameType) -> Place | None:
    """The user's line that the frame runs, or that led to it."""
    return innermost(traceback.walk_stack(frame))


def note_building(module: object, constructor: FrameType) -> None:
    if place := place_of_frame(constructor):
        _BUILT_AT[id(module)] = place
        weakref.finalize(module, _BUILT_AT.pop, id(module), None)


def place_of_building(module: object) -> Place | None:
    """The line of a script that built it, for a layer that no line calls, as in a Sequential."""
    return _BUILT_AT.get(id(module))


def place_of_error(error: BaseException) -> Place | None:
    if isinstance(error, SyntaxError) and error.filename:
        return Place(shortened(error.filename), error.lineno or 0)
    return innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def innermost(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    own = ((frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame))
    return next((Place(shortened(file), line) for file, line in own), None)


def described(error: BaseException) -> str:
    if isinstance(error, Error):
        return error.problem
    return f"{type(error).__name__}: {message_of(error)}"


def message_of(error: BaseException) -> str:
    text = str(error).strip()
    if "TorchScript" in text:  # its own traceback comes first
        text = text.splitlines()[-1]
    text = re.sub(r"\x1b\[\d*m", "", text)  # Keras sets parts in bold
    text = " ".join(text.split()) or "no message"
    return text if len(text) <= _MESSAGE_LENGTH else text[: _MESSAGE_LENGTH - 3] + "..."


def _is_users(frame: FrameType) -> bool:
    return _is_users_module(frame.f_globals.get("__name__"))


@cache
def _is_users_module(name: str | None) -> bool:
    return str(name).partition(".")[0] not in _LIBRARIES


def shortened(file: str) -> str:
    return _relative(file, _FOLDERS[-1] if _FOLDERS else os.getcwd())


@cache
def _relative(file: str, folder: str) -> str:
    return file.removeprefix(os.path.join(folder, ""))
