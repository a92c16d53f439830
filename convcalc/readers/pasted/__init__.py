"""Pasted text: bare layers, or the source or the print of an nn.Sequential. Nothing is run."""

from __future__ import annotations

import re
from collections.abc import Sequence

from convcalc.errors import SpecError
from convcalc.graph import Graph
from convcalc.readers.origin import Overrides
from convcalc.readers.pasted.bare import are_bare_layers, layer_lines
from convcalc.readers.pasted.cleaning import PastedLine, code_among, is_printed, rows_of
from convcalc.readers.pasted.code import read_code
from convcalc.readers.pasted.modules import lowered
from convcalc.readers.pasted.printed import ASSUMED, read_printed
from convcalc.readers.spec.reading import SPEC_KEYS, Spec, extended, refuse_unread_inputs

_TENSOR = re.compile(r"torch\.(?:rand|zeros|ones|empty|tensor)")
_OWN_INPUT = "the tensors that the code makes are not read, since it is not run: --model runs it"


class Pasted(Spec):
    """A spec that has only layers, and takes all else from the request."""

    def __init__(self, rows: Sequence[PastedLine], file: str) -> None:
        super().__init__({}, file)
        self.rows, self.file = rows, file
        self.fields["layers"] = rows

    def graph(self, overrides: Overrides) -> Graph:
        """Read anew each time, because `--set` replaces the constants of the code."""
        printed = is_printed(self.rows)
        if printed:
            top, left = read_printed(self.rows, self.file), overrides.vars
        else:
            top, left = read_code(self.rows, self.file, overrides.vars)
        scope = self.variables(overrides._replace(vars=left))
        settings = self.without_layers(overrides, scope)._replace(assumptions=[ASSUMED] * printed)
        has_input = overrides.input is not None or overrides.size is not None
        if not has_input and any(_TENSOR.search(row.text) for row in self.rows):
            settings = settings._replace(assumptions=[_OWN_INPUT])
        graph = lowered(top, settings)
        graph = extended(graph, overrides, scope) if overrides.layers else graph
        if not graph.layers:
            raise SpecError("there are no layers in this Sequential", top.place)
        refuse_unread_inputs(graph)
        return graph


# How Python and a printed module begin, and a spec never does.
_CODE = re.compile(
    r"""(?:import|from|class|def|return|for|if|with)\s+[^\s:]|@\w|r?(?:\"\"\"|''')"""
    r"|[\w.]+\s*(?:\(|(?::\s*[\w.\[\]]+\s*)?=)|\w+(?:\s*,\s*\w+)+\s*=|\([^()]+\): "
)


def open_pasted(data: bytes, file: str) -> Spec | None:
    """None if the text does not begin as code or a layer does."""
    is_python = file.lower().endswith(".py")
    rows = rows_of(data)
    if not is_python and _first(rows).partition(":")[0] in SPEC_KEYS:
        return None
    rows = code_among(rows)
    if are_bare_layers(rows) and not is_printed(rows):
        return Spec(layer_lines(rows, file), file)
    return Pasted(rows, file) if is_python or _CODE.match(_first(rows)) else None


def _first(rows: Sequence[PastedLine]) -> str:
    return next((row.text for row in rows if row.text and not row.text.startswith("#")), "")
