"""Finding the user's own lines among torch's and ours, and keeping their prints off stdout."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from types import FrameType

from convcalc.errors import Place

_LIBRARIES = ("torch", "convcalc", "importlib", "contextlib", "functools")
_MESSAGE_LENGTH = 400


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    with redirect_stdout(sys.stderr):
        yield


def place_of_call(entry: FrameType, folder: str) -> Place | None:
    """The user's line that is running now, below the frame `entry`, as seen from `folder`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not entry:
        if _is_users_module(frame.f_globals.get("__name__")):
            return Place(_relative(frame.f_code.co_filename, folder), frame.f_lineno)
        frame = frame.f_back
    return None


def place_of_error(error: BaseException) -> Place | None:
    if isinstance(error, SyntaxError) and error.filename:
        return Place(_shortened(error.filename), error.lineno or 0)
    frames: Iterable[tuple[FrameType, int]] = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]
    return Place(_shortened(lines[-1][0]), lines[-1][1]) if lines else None


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}"


def message_of(error: BaseException) -> str:
    text = str(error).strip()
    if "TorchScript" in text:  # its own traceback comes first
        text = text.splitlines()[-1]
    text = " ".join(text.split()) or "no message"
    return text if len(text) <= _MESSAGE_LENGTH else text[: _MESSAGE_LENGTH - 3] + "..."


def _is_users(frame: FrameType) -> bool:
    return _is_users_module(frame.f_globals.get("__name__"))


@cache
def _is_users_module(name: str | None) -> bool:
    return str(name).partition(".")[0] not in _LIBRARIES


def _shortened(file: str) -> str:
    return _relative(file, os.getcwd())


@cache
def _relative(file: str, folder: str) -> str:
    return file.removeprefix(os.path.join(folder, ""))
