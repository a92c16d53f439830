"""Writing a file without ever losing one or leaving half of one."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from convcalc.errors import Place, SpecError


def write_file(path: str | os.PathLike[str], content: bytes, force: bool = False) -> None:
    place, target = Place(os.fspath(path)), Path(path)
    try:
        if target.is_dir() or place.file.endswith(("/", os.sep)):
            raise SpecError("this names a folder", place, "give the name of a file in it")
        if target.exists() and not target.is_file():
            target.write_bytes(content)  # a device or a pipe, which must stay what it is
            return
        if target.exists() and not force:
            raise SpecError("it exists already", place, "add --force to replace it")
        target = target.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            draft.write_bytes(content)
            if target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot write it: {getattr(error, 'strerror', error)}", place) from None
