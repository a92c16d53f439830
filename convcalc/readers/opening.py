"""Telling what kind of source a request names, and reading it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, Place, SpecError, nearest
from convcalc.readers.origin import Origin
from convcalc.readers.spec import document
from convcalc.readers.spec.reading import Spec

STDIN = "<stdin>"


def open_source(source: Any) -> Origin:
    """A path (`-` is standard input), a spec as a mapping, a list of layers, or a torch module."""
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        return _open_onnx(path) if is_onnx(path) else open_file(path)
    if source is None or isinstance(source, Mapping | list | tuple):
        return Spec(source or {})
    if hasattr(source, "named_modules"):
        from convcalc.readers.torch import Model

        return Model(source)
    if hasattr(source, "graph"):
        origin: Origin = source
        return origin
    raise SpecError(f"cannot read a network from a {type(source).__name__}")


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx") and os.path.isfile(path)


def _open_onnx(path: str) -> Origin:
    from convcalc.readers.onnx import open_onnx

    return open_onnx(path)


def open_file(path: str) -> Spec:
    name = STDIN if path == "-" else path
    data = _read(path, name)
    try:
        return Spec(document.load(data, name), name)
    except SpecError:
        # Only what is no spec can be pasted code, so a spec is never misread or slowed.
        from convcalc.readers.pasted import open_pasted

        if pasted := open_pasted(data, name):
            return pasted
        raise


def _read(path: str, name: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
        raise SpecError(f"cannot read it: {problem}", Place(name), _other_path(path)) from None
    if len(data) > limits.FILE_BYTES:
        raise LimitError(f"past the limit of {limits.FILE_BYTES >> 20} MiB for a file", Place(name))
    return data


def _other_path(path: str) -> str | None:
    if os.path.isdir(path):
        return f"`convcalc check {path}` takes a folder"
    if ":" in path or "(" in path:
        return "a layer goes after -l, and a module after --model"
    folder, file = os.path.split(path)
    guess = nearest(file, os.listdir(folder or ".") if os.path.isdir(folder or ".") else ())
    return guess if guess and guess.startswith("did") else "`convcalc examples` lists ready specs"
