"""Pictures of a field, as SVG or PNG."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from convcalc import limits
from convcalc.errors import Place, SpecError
from convcalc.output.files import write_file
from convcalc.output.summary import unread_input
from convcalc.report.report import Report

_FORMATS = ("svg", "png")


class Picture:
    """A plot that a notebook shows inline."""

    def __init__(self, png: bytes) -> None:
        self.png = png

    def _repr_png_(self) -> bytes:
        return self.png


def plot(
    report: Report,
    path: str | os.PathLike[str] | None = None,
    layer: str | None = None,
    at: Any = None,
    force: bool = False,
) -> Picture | None:
    """Draw how the field grows up to `layer`, and what its output at `at` reads.

    The suffix of `path` chooses the format. An existing file is replaced only with `force`.
    With no `path`, the picture is returned.
    """
    report.need_input("a plot")
    form = "png" if path is None else Path(path).suffix.lower().removeprefix(".")
    if path is not None and form not in _FORMATS:
        fix = "end the name in .svg or .png"
        raise SpecError("this is no picture format", Place(os.fspath(path)), fix)
    if max(report.network.input_sizes, default=0) > limits.PLOT_POSITIONS:
        problem = f"a plot takes at most {limits.PLOT_POSITIONS:,} positions on an axis"
        raise SpecError(problem, fix="use a smaller input")
    tensor = report.row(layer).tensor
    if unread := unread_input(report.network, tensor, layer or str(report.outputs[0].name)):
        raise SpecError(f"there is nothing to draw: {unread}")
    if find_spec("matplotlib") is None:
        fix = "pip install matplotlib, or pip install '.[plot]' in a clone"
        raise SpecError("plots need matplotlib", fix=fix)
    from convcalc.output.plot.figure import picture

    content = picture(report, tensor, at, form)
    if path is None:
        return Picture(content)
    write_file(path, content, force)
    return None
