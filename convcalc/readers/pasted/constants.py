"""The numbers and words that pasted code gives names to."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, SpecError, quoted
from convcalc.readers.spec.expression import evaluate, value_of
from convcalc.readers.spec.settings import at


def dotted(node: ast.AST) -> str:
    """self.width or nn.Conv2d; empty for anything but a name."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _names_in(target: ast.AST) -> list[str]:
    if name := dotted(target):
        return [name]
    inner = [target.value] if isinstance(target, ast.Subscript) else ast.iter_child_nodes(target)
    return [name for node in inner for name in _names_in(node)]


class Constants(ast.NodeTransformer):
    """A setting from the request takes the place of a name's first value, or gives it one."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.scope: dict[str, Any] = {}
        for name, value in settings.items():
            with at(None, name):
                self.scope[name] = value_of(value, self.scope)
        self._assigned: set[str] = set()
        self._read: set[str] = set()

    def unused_settings(self) -> dict[str, Any]:
        used = self._assigned | self._read
        return {name: value for name, value in self.settings.items() if name not in used}

    def is_assigned(self, name: str) -> bool:
        return name in self._assigned

    def assign(self, targets: Sequence[ast.expr], node: ast.expr | None) -> None:
        """A module (None) or a value that cannot be worked out leaves its names without one."""
        names = [name for target in targets for name in _names_in(target)]
        kept = {n: self.scope[n] for n in names if n in self.settings and n not in self._assigned}
        if not (node and self._bound(targets, node)):
            for name in names:
                self.scope.pop(name, None)
        self.scope |= kept
        self._assigned.update(names)

    def _bound(self, targets: Sequence[ast.expr], node: ast.expr) -> bool:
        try:
            value = self.value(node)
            for target in targets:
                self._bind(target, value)
        except SpecError:
            self._forget_lists_if_named([node, *targets])
            return False
        return True

    def _forget_lists_if_named(self, nodes: Sequence[ast.expr]) -> None:
        """Skipped code may change a list that it names, and other names may hold the same list."""
        named = (dotted(inner) for node in nodes for inner in ast.walk(node))
        if any(isinstance(self.scope.get(name), list) for name in named):
            self.scope = {k: v for k, v in self.scope.items() if not isinstance(v, list)}

    def _bind(self, target: ast.expr, value: Any) -> None:
        if name := dotted(target):
            self.scope[name] = value
        elif isinstance(target, ast.Tuple | ast.List) and isinstance(value, tuple | list):
            if len(value) != len(target.elts):
                raise SpecError(f"cannot unpack {quoted(value)} into {len(target.elts)} names")
            for inner, item in zip(target.elts, value, strict=True):
                self._bind(inner, item)
        else:
            raise SpecError(f"cannot assign to {quoted(ast.unparse(target))}")

    def looping(self, loop: ast.comprehension, spend: Callable[[int], None]) -> Iterator[None]:
        """Gives the loop's variables each of their values in turn."""
        items, outside = self.value(loop.iter), self.scope
        if not isinstance(items, tuple | list):
            raise SpecError(f"cannot loop over {quoted(items)}")
        spend(len(items) + len(outside))
        self.scope = dict(outside)
        try:
            for item in items:
                self._bind(loop.target, item)
                if all(map(self.value, loop.ifs)):
                    yield
        finally:
            self.scope = outside

    def is_text(self, node: ast.expr) -> bool:
        value = node.value if isinstance(node, ast.Constant) else self.scope.get(dotted(node))
        return isinstance(node, ast.JoinedStr) or isinstance(value, str)

    def value(self, node: ast.expr) -> Any:
        return evaluate(self.known(node), self.scope)

    def known(self, node: ast.expr) -> ast.expr:
        """The expression as a spec can evaluate it. All its names must have values."""
        known: ast.expr = node if type(node) is ast.Constant else self.visit(node)
        return known

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """On a copy, because a loop reads one expression many times."""
        twin = copy(node)
        for field, value in ast.iter_fields(node):
            if isinstance(value, list):
                setattr(twin, field, list(value))
        return super().generic_visit(twin)

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        name = dotted(node)
        if name and name not in self.scope:
            fix = f"define it above, or give it with --set {name}=VALUE"
            raise SpecError(f"the value of {quoted(name)} is not known", fix=fix)
        self._read.add(name)
        return ast.Name(name) if name else node

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Call(node.func, [self.visit(value) for value in node.args], node.keywords)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        text = ""
        for piece in node.values:
            match piece:
                case ast.FormattedValue(inner, -1, None) | inner:
                    text += str(self.value(inner))
            if len(text) > limits.NAME_LENGTH:
                raise LimitError(f"a name is past the limit of {limits.NAME_LENGTH} characters")
        return ast.Constant(text)
