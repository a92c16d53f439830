"""The example specs."""

from __future__ import annotations

from pathlib import Path

from convcalc.errors import unknown

_PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout keeps them beside it.
_FOLDER = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def example(name: str) -> Path:
    """The path of an example spec, such as `resnet50`."""
    if name.removesuffix(".yaml") not in names():
        raise unknown("example", name, names())
    return _FOLDER / f"{name.removesuffix('.yaml')}.yaml"


def description(name: str) -> str:
    """The first sentence of the comment that opens it."""
    lines = example(name).read_text(encoding="utf-8").splitlines()
    comment = " ".join(line.removeprefix("# ") for line in lines if line.startswith("#"))
    return comment.split(". ")[0].removesuffix(".") + "."
