"""A network as the source of a torch.nn.Module. Blocks that differ only in sizes share a class."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from textwrap import wrap
from typing import Any

from convcalc import layers
from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.graph.tree import Tree
from convcalc.layers.merge import CONSTANT
from convcalc.shapes import N
from convcalc.writers import syntax
from convcalc.writers.syntax import CODE_NAMES, Namespace, call, expression, snake_case
from convcalc.writers.torch_layers import Slot
from convcalc.writers.torch_modules import Instance, Statement, instances_of, sequential
from convcalc.writers.wrapping import INDENT, WIDTH, wrapped

_IMPORTS = {
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
}
# Arguments with equal values share a parameter of their class only if they mean the same, as
# out_channels and num_features do. This gives the meaning by the last word of the name.
_MEANINGS = {
    **dict.fromkeys(("channels", "features", "groups", "dim", "model", "shape"), "width"),
    **dict.fromkeys(("padding", "dilation"), "reach"),
}
_PASSING = ("x", "out")  # the variables for a tensor that only the next statement reads
Body = list[tuple[str, ast.expr]]  # each line's start, such as `x = ` or `return `, and the rest


def torch_code(network: Network) -> str:
    *inner, whole = instances_of(network)
    names, top = Namespace(CODE_NAMES), Class(whole, network)
    top.name = names.fresh(syntax.camel_case(top.name, "Network"))
    classes = []
    # Innermost first: two blocks can be compared once the classes that they use are settled.
    inner.sort(key=lambda instance: _height(instance.tree))
    for _, level in groupby(inner, lambda instance: _height(instance.tree)):
        alike: dict[Hashable, list[Class]] = {}
        for instance in level:
            written = Class(instance, network)
            alike.setdefault(written.blanked(), []).append(written)
        for first, *others in alike.values():
            # A block that needs a class is no Sequential, even if it was one in the source.
            label = "" if first.name == "Sequential" else first.name
            first.stand_for(others, names.fresh(syntax.camel_case(label, "Block")))
            classes.append(first)
    classes.append(top)

    nodes = (node for one in classes for node in _walk(one.init + one.forward))
    used = {"nn", *(node.id.partition(".")[0] for node in nodes if isinstance(node, ast.Name))}
    lines = [line for name, line in _IMPORTS.items() if name in used]
    for one in classes:
        docstring = _docstring(network, one.inputs) if one is top else []
        lines += ["", "", f"class {one.name}(nn.Module):", *docstring, *one.lines()]
    return "\n".join([*lines, ""])


class Class:
    """The class that one instance would have alone. `stand_for` makes it serve others too."""

    def __init__(self, instance: Instance, network: Network) -> None:
        self.instance, self.network, self.name = instance, network, instance.tree.block.type
        self.parameters: list[str] = []
        self.init: Body = []
        self.forward: Body = []
        self._attributes = Namespace(syntax.MODULE_ATTRIBUTES)
        self._parts: dict[int | None, tuple[str, ast.Call]] = {}  # by their first node

        statements = instance.statements
        self._last_read = {s: at for at, one in enumerate(statements) for s in one.reads()}
        self._last_read |= dict.fromkeys(instance.outputs.values(), len(statements))
        self._variables: dict[TensorId, str] = {}
        self._busy_until = dict.fromkeys(_PASSING, -1)
        fresh = Namespace(CODE_NAMES).fresh
        self.inputs = [self._hold(one, fresh(name)) for one, name in instance.inputs.items()]
        self._names = Namespace([*CODE_NAMES, *_PASSING, *self.inputs])

        for at, statement in enumerate(statements):
            attribute = self._construct(statement)
            # A weight that nothing reads only has to exist.
            if statement.inputs or any(source in self._last_read for source in statement.outputs):
                self._run(at, statement, attribute)
        self._return()
        self.slots = _slots(self.init + self.forward)
        self.values = [slot.value for slot in self.slots]

    def _construct(self, statement: Statement) -> str:
        """Add the statement's part to `__init__`. Returns its attribute, if it has one."""
        snippet, first = statement.snippet, statement.nodes.start
        if not snippet.parts:
            return ""
        part = sequential([statement]) if len(snippet.parts) > 1 else snippet.parts[0]
        weights = self.network.fitted[first].fit.weights
        shares = self.network.graph.nodes[first].shares
        owner = self._parts.get(shares) if weights else None
        if owner and ast.unparse(owner[1]) == ast.unparse(part):
            return owner[0]
        name = self._attributes.fresh(snake_case(statement.name))
        self._parts[first] = name, part
        if snippet.is_buffer:
            self.init.append(("", call("self.register_buffer", name, part)))
        else:
            self.init.append((f"self.{name} = ", part))
        if owner:
            self.init += [
                (f"self.{name}.{w} = ", ast.Name(f"self.{owner[0]}.{w}")) for w in weights
            ]
        return name

    def _run(self, at: int, statement: Statement, attribute: str) -> None:
        """Add the statement to `forward`."""
        snippet = statement.snippet
        snippet.own.id = f"self.{attribute}"
        for name, source in zip(snippet.inputs, statement.inputs, strict=True):
            name.id = self._variables[source]
        if snippet.batch and statement.batch:
            axis = self.network.tensor(statement.batch).shape.index(N)
            snippet.batch.id = f"{self._variables[statement.batch]}.shape[{axis}]"
        body = []
        for name, value in snippet.locals.items():
            name.id = self._names.fresh(name.id)
            body.append((f"{name.id} = ", value))
        for name, source in zip(snippet.outputs, statement.outputs, strict=True):
            name.id = self._variable_for(source, at, statement, attribute)
        targets = ", ".join(map(ast.unparse, snippet.targets)).replace("(_, _)", "_")
        body.append((f"{targets} = ", snippet.value))
        for node in _walk(body):
            if isinstance(node, ast.Constant) and type(node.value) is int:
                vars(node)["value"] = Slot(f"{snake_case(statement.name)}_size", node.value)
        self.forward += body

    def _variable_for(self, made: TensorId, at: int, statement: Statement, attribute: str) -> str:
        if made not in self._last_read:
            return "_"
        free = [name for name in _PASSING if self._busy_until[name] <= at]
        passing = self._last_read[made] == at + 1
        goes_on = free == ["out"] == [self._variables[one] for one in statement.inputs[:1]]
        if free and not made.state and (passing or goes_on or statement.anonymous):
            return self._hold(made, free[0])
        wanted = made.state or attribute or snake_case(statement.name)
        return self._hold(made, self._names.fresh(wanted))

    def _hold(self, tensor: TensorId, variable: str) -> str:
        self._variables[tensor] = variable
        self._busy_until[variable] = self._last_read.get(tensor, -1)
        return variable

    def _return(self) -> None:
        named = [
            (key, ast.Name(self._variables[one])) for key, one in self.instance.outputs.items()
        ]
        value = named[0][1] if list(self.instance.outputs) == ["0"] else expression(_packed(named))
        if self.forward and self.forward[-1][0] == f"{ast.unparse(value).strip('()')} = ":
            value = self.forward.pop()[1]
        self.forward.append(("return ", value))

    def blanked(self) -> Hashable:
        """Empty the slots, and return the code that is left. Equal code can be one class."""
        for slot in self.slots:
            slot.value = ...
        lines = (lead + ast.unparse(value) for lead, value in self.init + self.forward)
        return self.name, *self.inputs, *lines

    def stand_for(self, others: Sequence[Class], name: str) -> None:
        """Make a parameter of each slot that differs, and have every instance call this class."""
        self.name = name
        names = Namespace([*CODE_NAMES, *(attribute for attribute, _ in self._parts.values())])
        everyone, in_forward = [self, *others], set(_slots(self.forward))
        known: dict[Hashable, str] = {}  # slots that always differ alike share a parameter
        stored: dict[str, None] = {}  # the parameters that `forward` needs
        for one in everyone:
            one.instance.constructor.func = ast.Name(name)
        for index, slot in enumerate(self.slots):
            column = [one.values[index] for one in everyone]
            slot.value = column[0]
            if len(set(texts := tuple(map(repr, column)))) == 1:
                continue
            ending = slot.name.rpartition("_")[2]
            if (key := (_MEANINGS.get(ending, ending), texts)) not in known:
                known[key] = names.fresh(slot.name)
                for one, value in zip(everyone, column, strict=True):
                    argument = expression(Slot(slot.name, value))
                    one.instance.constructor.keywords.append(ast.keyword(known[key], argument))
            slot.value = ast.Name(f"self.{known[key]}" if slot in in_forward else known[key])
            if slot in in_forward:
                stored[known[key]] = None
        self.parameters = list(known.values())
        self.init += [(f"self.{parameter} = ", ast.Name(parameter)) for parameter in stored]

    def lines(self) -> Iterator[str]:
        # Now that each slot is settled, a module's defaults can be left out.
        for node in list(_walk(self.init)):
            match node:
                case ast.Call(ast.Name(name), [], [_, *_]) if name.startswith("nn."):
                    given = {slot.name: slot.value for slot in _slots([("", node)])}
                    short = syntax.layer_call(layers.find(name.removeprefix("nn.")), given)
                    node.args, node.keywords = short.args, short.keywords
        if self.init:
            yield from _method(
                "__init__", self.parameters, [("super().", call("__init__")), *self.init]
            )
            yield ""
        yield from _method("forward", self.inputs, self.forward)


def _method(name: str, parameters: Sequence[str], body: Body) -> Iterator[str]:
    yield from wrapped(INDENT, "def ", call(name, *map(ast.Name, ["self", *parameters])), ":")
    for lead, value in body:
        yield from wrapped(INDENT * 2, lead, value)


def _walk(body: Body) -> Iterator[ast.AST]:
    """Every syntax node, in the order of the text."""
    waiting: list[ast.AST] = [value for _, value in reversed(body)]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(list(ast.iter_child_nodes(node)))


def _slots(body: Body) -> list[Slot]:
    values = (getattr(node, "value", None) for node in _walk(body))
    return [value for value in values if isinstance(value, Slot)]


def _height(tree: Tree) -> int:
    return 1 + max(map(_height, tree.subtrees), default=0)


def _packed(named: Sequence[tuple[str, ast.Name]]) -> Any:
    """Outputs called 0, 1.0 and 1.1 as the tuple (a, (b, c)), and any others as a dict."""
    if [name for name, _ in named] == [""]:
        return named[0][1]
    groups = [
        (head, [(name.partition(".")[2], value) for name, value in group])
        for head, group in groupby(named, lambda pair: pair[0].partition(".")[0])
    ]
    if all(head == str(index) for index, (head, _) in enumerate(groups)):
        return tuple(_packed(group) for _, group in groups)
    return dict(named)


def _docstring(network: Network, parameters: Sequence[str]) -> list[str]:
    def shape(tensor: TensorId) -> str:
        return f"({', '.join(map(str, network.tensor(tensor).shape))})"

    graph = network.graph
    taken = [
        shape(TensorId(index)) + f" of {one.dtype}" * bool(one.dtype)
        for index, one in enumerate(graph.inputs)
    ]
    if len(taken) > 1:
        taken = [f"{name} {text}" for name, text in zip(parameters, taken, strict=True)]
    elif any(fitted.layer.looks_up_ids for fitted in network.fitted):
        taken = [f"token ids {shape(TensorId(0))}"]
    made = [shape(output.tensor) for output in graph.outputs]
    text = f'"""Maps {" and ".join(taken)} to {" and ".join(made)}.'
    lines = wrap(text, WIDTH - 3, initial_indent=INDENT, subsequent_indent=INDENT)
    notes = ["Sizes that the captured forward computed are frozen at that input."] * graph.frozen
    if any(one.layer is CONSTANT and one.args.value is None for one in network.fitted):
        notes.append("The buffers hold ones, in place of their real values.")
    if notes:
        lines += ["", *(INDENT + note for note in notes), INDENT]
    return [*lines[:-1], lines[-1] + '"""', ""]
