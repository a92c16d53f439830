"""Whether something that did not run might have changed the model.

That is a call of a missing package, or the rest of a script that ended early. Either is harmless
only if it cannot reach the model, or a variable that the model's code reads.
"""

from __future__ import annotations

import ast
import gc
import inspect
import re
import symtable
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from numbers import Number
from pathlib import PurePath
from types import FunctionType, ModuleType, NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from convcalc.errors import Place
from convcalc.readers.torch import usercode
from convcalc.readers.torch.scripts.allowances import Missing
from convcalc.readers.torch.scripts.source import bound_by, name_bound

if TYPE_CHECKING:
    from convcalc.readers.torch.scripts.running import ScriptRun

_PLAIN = (Number, str, bytes, NoneType, range, PurePath, torch.device, torch.dtype, Missing)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
# A call of one of these methods leaves a model's layers, or a table of settings, as they are.
_READERS = ("parameters", "named_parameters", "state_dict", "get", "keys", "items")
_RETURNING_IT = ("train", "eval", "zero_grad", "cuda", "cpu")  # so do these, of a module
_DEPTH = 4  # to which an argument is searched for the model, or followed through functions

_Parents = dict[ast.AST, ast.AST]


class Doubt(NamedTuple):
    problem: str
    place: Place | None
    fix: str


def doubt_about(run: ScriptRun, name: str, module: nn.Module) -> Doubt | None:
    """`name` is that of its variable, class or factory."""
    name, scope = name.partition(".")[0], run.variables | run.locals
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    own = {kind.__name__ for kind in kinds if kind.__module__ == run.module.__name__}
    statements = [one for cell in run.source.cells for one in cell.tree.body]
    builders = (one for one in run.source.nodes() if isinstance(one, ast.Assign))
    used = {x for one in builders if name in bound_by(one) for x in _names_in(one)}
    needed = _with_what_they_read({name, *own, *used}, statements)
    # A class from a file beside the script may read settings that the script can reach too.
    homes = {sys.modules.get(kind.__module__) for kind in kinds} - {run.module}
    shared = [x for one in homes if one and _can_change(one) for x in (one, *vars(one).values())]
    members = (one for kind in kinds if _can_change(kind) for one in vars(kind).values())
    parts = (*module.modules(), *kinds, *members, *shared, *map(scope.get, needed))
    watched = {id(one) for one in parts if _can_change(one)}
    for problem, place, arguments in run.skipped:
        if any(id(one) in watched for one in _reached_from(arguments)):
            fix = "install it, or take this call out"
            return Doubt(f"{problem}, and this call of it may change {name}", place, fix)
    if run.ending is None or id(module) in run.calls:
        return None
    if not run.ending.error and any(id(part) in run.calls for part in module.modules()):
        return None  # it is as its training finds it
    early = f"the script ends early, at {run.ending.place} ({run.ending.cause})"
    left_out = run.left_out()
    reachable = _with_what_they_read({n for one in left_out for n in _names_in(one)}, statements)
    functions = (one for one in _unnested(statements) if getattr(one, "name", None) in reachable)
    # Unless it is named, the model may be built with other arguments.
    unseen = set() if run.wanted else {type(module).__name__}
    parents = {child: node for node in run.source.nodes() for child in ast.iter_child_nodes(node)}
    for code in (*left_out, *functions):
        is_function = code not in left_out
        lines = [line for bound, line in _assignments(code, is_function) if bound in needed]
        if not (is_function and getattr(code, "name", None) in needed):
            lines += _uses(code, scope, watched, unseen, parents)
        if lines:
            place = Place(usercode.shortened(run.source.file_of(code)), max(lines))
            fix = "let the script reach its call of the model"
            return Doubt(f"{early}, and this line may change {name}", place, fix)
    return None


def _assignments(code: ast.AST, is_function: bool) -> Iterator[tuple[str, int]]:
    """The global names that it gives a value, each with its line."""
    for node in ast.walk(code):
        if isinstance(node, ast.Global):
            yield from ((name, node.lineno) for name in node.names)
        elif not is_function and (name := name_bound(node)):
            yield name, getattr(node, "lineno", 0)


def _uses(
    code: ast.AST, scope: dict[str, Any], watched: set[int], unseen: set[str], parents: _Parents
) -> Iterator[int]:
    """The lines that write into something watched, call a method of it or hand it on."""
    for use in (node for node in ast.walk(code) if isinstance(node, ast.Name)):
        value = scope.get(use.id)
        may_change = id(value) in watched and not _only_reads(use, value, parents)
        if may_change or use.id in ("exec", "globals", *unseen):
            yield use.lineno


def _only_reads(use: ast.expr, value: Any, parents: _Parents, depth: int = _DEPTH) -> bool:
    match parents[use]:
        case ast.Attribute(attr=attr, ctx=ast.Load()) as part:
            inner, call = inspect.getattr_static(value, attr, value), parents[part]
            if attr in _READERS or isinstance(inner, _PLAIN):
                return True
            if not (isinstance(call, ast.Call) and call.func is part):
                return _only_reads(part, inner, parents, depth)
            given = ", ".join(map(ast.unparse, (*call.args, *call.keywords)))
            moves = attr == "to" and re.fullmatch("(?i)[^,]*(device|cuda|cpu)[^,]*", given)
            is_torchs = inner is getattr(nn.Module, attr, None) and (moves or attr in _RETURNING_IT)
            return bool(is_torchs) and _only_reads(call, value, parents, depth)
        case ast.Subscript(slice=ast.Constant(key), ctx=ast.Load()) as part if type(value) is dict:
            return not _can_change(value.get(key)) or _only_reads(part, value[key], parents, depth)
        case ast.Call(func=function) if function is use:
            return True
        case ast.Call(func=ast.Name("print" | "len")):
            return True
        case ast.Call() | ast.keyword():
            inside = _uses_as_parameter(use, parents) if depth else None
            return inside is not None and all(
                _only_reads(one, value, parents, depth - 1) for one in inside
            )
        case other:
            return isinstance(other, ast.FormattedValue | ast.Compare | ast.Expr)


def _uses_as_parameter(argument: ast.expr, parents: _Parents) -> list[ast.Name] | None:
    """Those in the script's own function that is given it. None if that is not known."""
    holder = parents[argument]
    call = parents[holder] if isinstance(holder, ast.keyword) else holder
    if not isinstance(call, ast.Call) or any(isinstance(one, ast.Starred) for one in call.args):
        return None
    match [
        one
        for one, parent in parents.items()
        if name_bound(one) == ast.unparse(call.func) and not isinstance(parent, ast.ClassDef)
    ]:
        case [ast.FunctionDef(args=ast.arguments(posonlyargs=[], args=own)) as function]:
            names = [one.arg for one in own]
            given = dict(zip(call.args, names, strict=False))
            name = holder.arg if isinstance(holder, ast.keyword) else given.get(argument)
            if name in names:
                return [n for n in ast.walk(function) if isinstance(n, ast.Name) and n.id == name]
    return None


def _can_change(value: Any) -> bool:
    """Installed packages and their classes are taken to stay as they are."""
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    if inspect.isclass(value) or inspect.isroutine(value):
        if (home := getattr(value, "__module__", "")) == "__main__":
            return True  # that was the script's name, and by now is ours again
        value = sys.modules.get(home)
    if isinstance(value, ModuleType):
        return not (getattr(value, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)
    return not isinstance(value, _PLAIN)


def _reached_from(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    yield value
    if not depth or isinstance(value, (*_PLAIN, type, ModuleType, torch.Tensor)):
        return
    if isinstance(value, nn.Module):
        yield from value.modules()
    elif not (inspect.isgenerator(value) and value.__name__ in _READERS):
        held = value.__closure__ if isinstance(value, FunctionType) else gc.get_referents(value)
        for one in held or ():
            yield from _reached_from(one, depth - 1)


def _with_what_they_read(names: set[str], statements: list[ast.stmt]) -> set[str]:
    """Also the global names that the statements which give them a value read, and so on."""
    sources = [(set(_targets(one)), one) for one in _unnested(statements)]
    waiting = set(names)
    while waiting:
        current = waiting.pop()
        for targets, statement in sources:
            if current in targets:
                table = symtable.symtable(ast.unparse(statement), "", "exec")
                waiting |= set(_globals_in(table)) - names
                names = names | waiting
    return names


def _unnested(code: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The definitions and assignments at a script's top level, also inside its blocks."""
    for node in code:
        if isinstance(node, (*_DEFINITIONS, ast.Assign, ast.AnnAssign, ast.AugAssign)):
            yield node
        else:
            yield from _unnested(ast.iter_child_nodes(node))


def _targets(node: ast.AST) -> Iterator[str]:
    return iter([node.name]) if isinstance(node, _DEFINITIONS) else bound_by(node)


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # A class's body may read a global under the name that it then assigns.
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "class"):
            yield symbol.get_name()
    for inner in table.get_children():
        yield from _globals_in(inner)


def _names_in(code: ast.AST) -> Iterator[str]:
    return (node.id for node in ast.walk(code) if isinstance(node, ast.Name))
