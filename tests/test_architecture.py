"""Imports flow one way, as docs/architecture.md lays out."""

import ast
from graphlib import TopologicalSorter

from tests.conftest import ROOT

FLOW = """errors words limits collector shapes dtypes keys examples indexing layers graph readers
    analysis verify report api solver library streaming planned diffing writers verdict checking
    output cli __main__"""
ORDER = FLOW.split()
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "convcalc").rglob("*.py")
    if path != ROOT / "convcalc/__init__.py"
}


def imports(node):
    """All that is imported: inside functions too, and what is imported only for its types."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        named = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in MODULES else node.module for name in named)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


IMPORTS = {name: set(imports(ast.parse(path.read_bytes()))) for name, path in MODULES.items()}


def test_each_folder_imports_only_those_before_it():
    def rank(module):
        return ORDER.index(module.split(".")[1])

    pairs = [(name, other) for name in MODULES for other in IMPORTS[name] & MODULES.keys()]
    assert [(name, other) for name, other in pairs if rank(other) > rank(name)] == []


def test_there_is_no_import_cycle():
    order = TopologicalSorter({name: IMPORTS[name] & MODULES.keys() for name in MODULES})
    assert len(list(order.static_order())) == len(MODULES)


def test_only_verify_and_capture_import_torch():
    users = {name for name in MODULES if any(n.split(".")[0] == "torch" for n in IMPORTS[name])}
    assert users
    assert all(name.startswith(("convcalc.verify", "convcalc.readers.torch")) for name in users)
