"""Makes a result of the library print as on the command line, and show in a notebook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal

Form = Literal["text", "html"]


class Displayed:
    # The printers import the results, so the results cannot import them. convcalc/__init__.py
    # sets this instead.
    render: ClassVar[Callable[[Any, Form], str]]
    # Set likewise: works out a figure of `solve` or `stream`, for an expectation.
    planned: ClassVar[Callable[[Any, str], Any]]

    def __str__(self) -> str:
        return Displayed.render(self, "text")

    def _repr_html_(self) -> str:
        return Displayed.render(self, "html")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For IPython. Inside a list or a dict it stays one line."""
        printer.text(repr(self) if len(printer.stack) > 1 else str(self))
