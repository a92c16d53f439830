"""The code of a script or a notebook, and what its syntax shows without running it."""

from __future__ import annotations

import ast
import json
import linecache
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from importlib.util import decode_source
from textwrap import dedent
from typing import NamedTuple

from convcalc.errors import Place, SpecError
from convcalc.readers.pasted.cleaning import code_among, rows_of

# A notebook's own commands, such as %matplotlib and !pip, are no Python.
_MAGIC = re.compile(r"^([ \t]*)[%!]+[A-Za-z].*", re.MULTILINE)
_CELL_IN_ANOTHER_LANGUAGE = re.compile(r"\s*%%(?!time|capture)")


class Cell(NamedTuple):
    """A whole script, or one cell of a notebook."""

    file: str  # as tracebacks name it
    tree: ast.Module


class Source(NamedTuple):
    path: str  # as the user gave it
    cells: list[Cell]

    @property
    def place(self) -> Place:
        return Place("<stdin>" if self.path == "-" else self.path)

    def nodes(self) -> Iterator[ast.AST]:
        return (node for cell in self.cells for node in ast.walk(cell.tree))

    def lines_in_try(self) -> set[tuple[str, int]]:
        """Where the author has planned for a failure, so that nothing must make up for it."""
        return {
            (cell.file, line)
            for cell in self.cells
            for node in ast.walk(cell.tree)
            if isinstance(node, ast.Try) and node.handlers
            for line in range(node.lineno, node.handlers[0].lineno)
        }

    def only_a_program_assigns(self, name: str) -> bool:
        """Whether only a function, or `if __name__ == "__main__"`, gives it a value."""
        binders = [s for cell in self.cells for s in cell.tree.body if name in bound_by(s)]
        return bool(binders) and all(
            (isinstance(one, ast.FunctionDef) and one.name != name) or is_main_block(one)
            for one in binders
        )

    def assigned_once(self) -> set[str]:
        counts = Counter(name for cell in self.cells for name in bound_by(cell.tree))
        return {name for name, count in counts.items() if count == 1}

    def file_of(self, code: ast.AST) -> str:
        return next(cell.file for cell in self.cells if code in ast.walk(cell.tree))


def is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def name_bound(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else None


def bound_by(code: ast.AST) -> Iterator[str]:
    return filter(None, map(name_bound, ast.walk(code)))


def read_source(path: str) -> Source:
    """`-` is standard input."""
    if path == "-":
        return Source(path, [_cell("<stdin>", decode_source(sys.stdin.buffer.read()))])
    if not os.path.isfile(path):
        raise SpecError("there is no such Python file", Place(path))
    with open(path, "rb") as stream:
        text, file = decode_source(stream.read()), os.path.abspath(path)
    if not path.endswith(".ipynb"):
        return Source(path, [_cell(file, text)])
    cells = enumerate(_code_cells(text, path), 1)
    return Source(path, [_cell(f"{file}[{number}]", code) for number, code in cells])


def _code_cells(text: str, path: str) -> list[str]:
    try:
        cells = [
            "".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"
        ]
    except (ValueError, KeyError, TypeError):
        raise SpecError("this is not a Jupyter notebook", Place(path)) from None
    return ["" if _CELL_IN_ANOTHER_LANGUAGE.match(code) else code for code in cells]


def _cell(file: str, text: str) -> Cell:
    try:
        tree = ast.parse(text, file)
    except SyntaxError:
        text = _as_pasted(text)
        tree = ast.parse(text, file)
    if not os.path.isfile(file):  # TorchScript and tracebacks look the text up by its name
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    return Cell(file, tree)


def _as_pasted(text: str) -> str:
    """Without what came along from a notebook, a terminal or a page. Lines keep their numbers."""
    rows = rows_of(_MAGIC.sub(r"\1pass", text).expandtabs().encode())
    code = {row.line: " " * (row.column - 1) + row.text for row in code_among(rows)}
    return dedent("\n".join(code.get(row.line, "") for row in rows))
