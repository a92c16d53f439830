"""The source of an nn.Sequential, with the constants and lists that it is built from."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, Place, SpecError, quoted
from convcalc.graph.builder import too_many
from convcalc.readers.origin import NeedsRunning
from convcalc.readers.pasted import modules
from convcalc.readers.pasted.cleaning import PastedLine
from convcalc.readers.pasted.constants import Constants, dotted
from convcalc.readers.pasted.modules import Leaf, Module, Sequential
from convcalc.readers.spec.dtypes import dtype_named
from convcalc.readers.spec.oneline import LayerText, line_of_call
from convcalc.readers.spec.settings import at

_COMPOUND = re.compile(r"(class|def) \w|(for|while|if|with|try)\b[^#]*:\s*(?:#|$)")
_RETURN_SELF = ("to", "cuda", "cpu", "eval", "train", "float", "double", "half")
_ONLY_LOOK = (*_RETURN_SELF, "parameters", "named_parameters", "state_dict", "load_state_dict")
_FUNCTIONS = ("F.", "nn.functional.", "torch.")
_MOST_CODE = 2**19  # Python's parser takes some hundred times the text's size in memory
_OWN_NAMES = "give each layer its own: torch silently keeps only one of them"
_NO_SEQUENTIAL = "there is no nn.Sequential here, and other code has to run"
_OBSERVERS = ("print", "summary", "len")


def read_code(
    rows: Sequence[PastedLine], file: str, settings: Mapping[str, Any]
) -> tuple[Sequential, dict[str, Any]]:
    """The one Sequential that the code builds, and the settings that it has no name for."""
    reader = _Reader(rows, file, settings)
    try:
        for statement in _parsed(rows, file):
            with at(reader.place(statement)):
                reader.statement(statement)
    except RecursionError:
        raise SpecError("the code is nested too deeply", Place(file)) from None
    first, second, *_ = [*reader.loose, None, None]
    if not any(isinstance(module, Sequential) for module in reader.loose):
        raise NeedsRunning(_NO_SEQUENTIAL, first.place if first else Place(file))
    if second or not isinstance(first, Sequential):
        problem = "there are several modules here, and only a forward says how they connect"
        raise NeedsRunning(problem, second.place if second else Place(file))
    return first, reader.constants.unused_settings()


def _parsed(rows: Sequence[PastedLine], file: str) -> list[ast.stmt]:
    """With no blocks of statements, indentation means nothing, so any is accepted."""
    if sum(len(row.text) for row in rows) > _MOST_CODE:
        problem = f"this is no spec, and is past the limit of {_MOST_CODE >> 10} KiB for code"
        raise LimitError(problem, Place(file), "give only the lines that build the network")
    for row in rows:
        if compound := _COMPOUND.match(row.text):
            problem = (
                f"`{compound[1] or compound[2]}` would have to run, and pasted code never does"
            )
            if compound[1] == "class":
                problem = "a class connects its layers in its forward, and pasted code is never run"
            raise NeedsRunning(problem, row.place(file))
    if not any("Sequential" in row.text for row in rows):
        raise NeedsRunning(_NO_SEQUENTIAL, rows[0].place(file) if rows else Place(file))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("\n".join(row.text for row in rows)).body
    except SyntaxError as error:
        row = rows[min(error.lineno or 1, len(rows)) - 1]
        place = row.place(file, max((error.offset or 1) - 1, 0))
        problem = re.sub(r" \(?(?:on|detected at) line \d+\)?", "", error.msg)
        raise SpecError(f"not valid Python: {problem}", place) from None
    except (ValueError, MemoryError) as error:
        raise SpecError(f"not valid Python: {error}", Place(file)) from None


class _Reader:
    def __init__(self, rows: Sequence[PastedLine], file: str, settings: Mapping[str, Any]) -> None:
        self.rows, self.file = rows, file
        self.constants = Constants(settings)
        self.imported: dict[str, str] = {}
        self.held: dict[str, Any] = {}  # the names of modules and of lists of them
        self.unreadable: dict[str, SpecError] = {}  # other names, and the error if used as a layer
        self.loose: dict[Module, None] = {}  # not yet inside a Sequential
        self._arguments: dict[str, dict[str, Any]] = {}
        self._spend = limits.Budget(5 * limits.LAYERS, too_many).spend

    def place(self, node: ast.expr | ast.stmt) -> Place:
        return self.rows[node.lineno - 1].place(self.file, node.col_offset)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Import(names):
                self.imported |= {name.asname: name.name for name in names if name.asname}
            case ast.ImportFrom(module, names):
                self.imported |= {n.asname or n.name: f"{module}.{n.name}" for n in names}
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign([target], value)
            case ast.AugAssign(target, operation, value) if dotted(target) not in self.held:
                self._assign([target], ast.copy_location(ast.BinOp(target, operation, value), node))
            case ast.AugAssign(target, ast.Add(), value) if type(self._built(target)) is list:
                self._extend(self._built(target), value)
            case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "add_module"), values, [])) if (
                dotted(owner) in self.held
            ):
                self._append(self._built(owner), values)
            case ast.Expr(ast.Call(ast.Attribute(owner, "extend"), [value], [])) if (
                dotted(owner) in self.held
            ):
                self._extend(self._built(owner), value)
            case ast.Expr(ast.Call(ast.Name("print"), [value])):
                self._assign([], value)
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                self._assign([], value)
            case _:
                raise NeedsRunning("this statement would have to run")

    def _append(self, owner: Any, values: Sequence[ast.expr]) -> None:
        match owner, values:
            case list(), [value]:
                owner.append(self._built(value))
            case Sequential(children), [*key, value] if len(key) < 2:
                name = self.constants.value(key[0]) if key else str(len(children))
                self._add_child(children, name, self._module(value))
            case _:
                raise NeedsRunning("this statement would have to run")

    def _extend(self, owner: Any, value: ast.expr) -> None:
        items = self._spent(self._list(value))
        if isinstance(owner, list):
            owner.extend(items)
        elif isinstance(owner, Sequential) and all(isinstance(item, Module) for item in items):
            for item in items:
                self._add_child(owner.children, str(len(owner.children)), item)
        else:
            raise self._unusable(value, "a list of layers")

    def _add_child(self, children: dict[str, Module], name: Any, child: Module) -> None:
        if _named([(name, child)]).keys() & children.keys():
            raise SpecError(f"the name {quoted(name)} is taken", fix=_OWN_NAMES)
        children[name] = child
        self.loose.pop(child, None)

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        built: Any = None
        problem, count = None, len(self.loose)
        try:
            built = self._built(value)
        except SpecError as error:
            if any(_last(node) == "Sequential" for node in ast.walk(value)):
                raise
            self._need_untouched(value)
            problem = error
            while len(self.loose) > count:
                self.loose.popitem()
        for target in targets:
            if name := dotted(target):
                self._need_untouched(target.value if isinstance(target, ast.Attribute) else None)
                self.held.pop(name, None)
                self.unreadable.pop(name, None)
                if problem:
                    self.unreadable[name] = problem
                else:
                    self.held[name] = built
            else:
                self._need_untouched(target)
        self.constants.assign(targets, None if built else value)

    def _need_untouched(self, node: ast.AST | None) -> None:
        """Code that is skipped may look at a module or call it, but must not change it."""
        if node is None:
            return
        if dotted(node) in self.held:
            raise NeedsRunning(f"this may change {dotted(node)}, and it is never run")
        inner = list(ast.iter_child_nodes(node))
        match node:
            case ast.Call(function) if _last(function) in _OBSERVERS:
                shown = (one.value if isinstance(one, ast.Subscript) else one for one in inner)
                inner = [one for one in shown if dotted(one) not in self.held]
            case ast.Call(function) if dotted(function) in self.held:
                inner.remove(function)
            case ast.Call(ast.Attribute(owner, method) as function) if method in _ONLY_LOOK:
                inner = [owner] * (dotted(owner) not in self.held) + inner[1:]
        for child in inner:
            self._need_untouched(child)

    def _built(self, node: ast.expr) -> Any:
        """A module, a list of them or of (name, module) pairs, or a dict of them."""
        self._spend(1)
        match node:
            case ast.Call(ast.Attribute(owner, method)) if method in _RETURN_SELF:
                built = self._built(owner)
                if dtype := _dtype_cast_to(method, node):
                    self._cast(built, dtype)
                return built
            case ast.Call():
                with at(self.place(node)):
                    return self._called(node)
            case ast.Tuple([first, second]) if self.constants.is_text(first):
                return self.constants.value(first), self._module(second)
            case ast.List(items) | ast.Tuple(items):
                return self._listed(items)
            case ast.Dict(keys, values) if None not in keys:
                names = [self.constants.value(key) for key in keys if key]
                return _named([*zip(names, map(self._module, values), strict=True)])
            case ast.BinOp(left, ast.Add(), right):
                return self._spent([*self._list(left), *self._list(right)])
            case ast.BinOp(left, ast.Mult(), right):
                items, count = self._list(left), self.constants.value(right)
                if type(count) is int:
                    self._spend(len(items) * max(count, 0))
                    return items * count
            case ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop]):
                return [self._built(item) for _ in self.constants.looping(loop, self._spend)]
            case ast.IfExp(test, body, otherwise):
                return self._built(body if self.constants.value(test) else otherwise)
            case _ if (name := dotted(node)) in self.held:
                return self.held[name]
            case _ if (name := dotted(node)) in self.unreadable:
                raise self.unreadable[name]
        raise self._unusable(node, "a layer")

    def _cast(self, module: Module, dtype: str) -> None:
        self._spend(1)
        if isinstance(module, Leaf):
            module.dtype = dtype
        elif isinstance(module, Sequential):
            for child in module.children.values():
                self._cast(child, dtype)

    def _spent(self, items: list[Any]) -> list[Any]:
        self._spend(len(items))
        return items

    def _unusable(self, node: ast.expr, wanted: str) -> SpecError:
        problem = f"cannot read {quoted(ast.unparse(node))} as {wanted} without running it"
        return NeedsRunning(problem, self.place(node))

    def _module(self, node: ast.expr) -> Module:
        if not isinstance(built := self._built(node), Module):
            raise self._unusable(node, "a layer")
        return built

    def _list(self, node: ast.expr) -> list[Any]:
        built = self._built(node)
        if isinstance(built, Sequential):
            self.loose.pop(built, None)
            return list(built.children.values())
        if not isinstance(built, list):
            raise self._unusable(node, "a list of layers")
        return built

    def _listed(self, items: Sequence[ast.expr]) -> list[Any]:
        listed = []
        for item in items:
            starred = isinstance(item, ast.Starred) and item.value
            listed += self._spent(self._list(starred)) if starred else [self._built(item)]
        return listed

    def _called(self, node: ast.Call) -> Any:
        head, dot, rest = (dotted(node.func) or ast.unparse(node.func)).partition(".")
        full = self.imported.get(head, head) + dot + rest
        name = re.sub(r"^(?:(?:torch\.)?nn\.(?:modules\.(?:\w+\.)?)?|collections\.)", "", full)
        if self.constants.is_assigned(head):
            raise self._unusable(node, "a layer")
        module: Module
        if name == "OrderedDict":
            pairs = [(word.arg, self._module(word.value)) for word in node.keywords]
            given = [self._built(argument) for argument in node.args[:1]] or [[]]
            return _named(
                [*(given[0].items() if type(given[0]) is dict else _pairs(given[0])), *pairs]
            )
        if name == "Sequential":
            module = Sequential(self._children(node), self.place(node))
            for child in module.children.values():
                self.loose.pop(child, None)
        else:
            layer = modules.module_type(name)
            line = line_of_call(name, node)
            if name == "Identity":  # takes any arguments, and ignores them
                line = LayerText(name)
            positional = [self.constants.known(value) for value in line.positional]
            keywords = [(key, self._argument(value)) for key, value in line.keywords]
            args = modules.arguments_of(
                layer, LayerText(name, positional, keywords), self.constants.scope
            )
            # Layers with one object for their arguments are fitted once.
            args = self._arguments.setdefault(repr(args), args)
            module = Leaf(layer, args, self.place(node), line.dtype)
        self.loose[module] = None
        return module

    def _argument(self, node: ast.expr) -> ast.expr:
        """`activation=F.gelu` names one of torch's functions, and no constant of the code."""
        return node if dotted(node).startswith(_FUNCTIONS) else self.constants.known(node)

    def _children(self, node: ast.Call) -> dict[str, Module]:
        items = self._listed(node.args)
        if len(items) == 1 and type(items[0]) is dict and not node.keywords:
            return items[0]
        if node.keywords or not all(isinstance(item, Module) for item in items):
            fix = "unpack a list, as in nn.Sequential(*layers)"
            raise SpecError("nn.Sequential takes modules, or one OrderedDict of them", fix=fix)
        return {str(index): item for index, item in enumerate(items)}


def _dtype_cast_to(method: str, call: ast.Call) -> str | None:
    if method in ("float", "double", "half"):
        return dtype_named(method)
    given = (*call.args, *(word.value for word in call.keywords))
    named = (name for name in map(dotted, given) if name.startswith("torch."))
    return next(map(dtype_named, named), None)


def _last(node: ast.AST) -> str:
    return dotted(node).rpartition(".")[2]


def _pairs(built: Any) -> list[Any]:
    return built if isinstance(built, list) else [built]


def _named(pairs: Sequence[Any]) -> dict[str, Module]:
    for pair in pairs:
        if not (isinstance(pair, tuple) and isinstance(pair[0], str)):
            raise SpecError("an OrderedDict of layers takes (name, module) pairs")
        if not pair[0] or "." in pair[0]:
            raise SpecError(f"torch takes no name that is empty or has a dot: {quoted(pair[0])}")
    if len(named := dict(pairs)) < len(pairs):
        raise SpecError("two layers of an OrderedDict have the same name", fix=_OWN_NAMES)
    return named
