"""Telling what kind of source a request names, and reading it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from convcalc import examples, limits
from convcalc.errors import LimitError, Place, SpecError, nearest
from convcalc.readers.origin import STDIN as STDIN
from convcalc.readers.origin import Origin
from convcalc.readers.spec import document
from convcalc.readers.spec.reading import Spec, refuse_a_false_start

_LARGE = 2**18  # bytes; a larger file may be a log, so its start is judged first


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
    if callable(getattr(source, "graph", None)):
        origin: Origin = source
        return origin
    fix = "give the path of its .onnx file" if type(source).__module__.startswith("onnx") else None
    raise SpecError(f"cannot read a network from a {type(source).__name__}", fix=fix)


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx") and os.path.isfile(path)


def _open_onnx(path: str) -> Origin:
    from convcalc.readers.onnx import open_onnx

    return open_onnx(path)


def open_file(path: str) -> Spec:
    """A file, standard input, or the example of that name if there is no such file."""
    if not os.path.isfile(path) and path in examples.names():
        path = os.fspath(examples.example(path))
    name = STDIN if path == "-" else path
    data = _read(path, name)
    too_large = len(data) > limits.FILE_BYTES
    try:
        if too_large:
            problem = f"past the limit of {limits.FILE_BYTES >> 20} MiB for a file"
            raise LimitError(problem, Place(name))
        check = refuse_a_false_start if len(data) > _LARGE else None
        return Spec(document.load(data, name, check), name)
    except SpecError:
        # Only what is no spec can be anything else, so a spec is never misread or slowed.
        from convcalc.readers.formats import refuse_known_format
        from convcalc.readers.pasted import open_pasted

        refuse_known_format(data, name)
        if not too_large and (pasted := open_pasted(data, name)):
            return pasted
        raise


def _read(path: str, name: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
        raise SpecError(f"cannot read it: {problem}", Place(name), _other_path(path)) from None


def _other_path(path: str) -> str | None:
    if os.path.isfile(os.path.join(path, "saved_model.pb")):
        return "convert this TensorFlow model to ONNX with tf2onnx, and give the .onnx file"
    if os.path.isdir(path):
        return f"`convcalc check {path}` takes a folder"
    if ":" in path or "(" in path:
        return "a layer goes after -l, and a module after --model"
    folder, file = os.path.split(path)
    files = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    guess = nearest(file, files if folder else [*files, *examples.names()])
    return guess if guess and guess.startswith("did") else "`convcalc examples` lists ready specs"
