"""The tree of modules that pasted text describes, and its graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from convcalc import layers, limits
from convcalc.dtypes import DEFAULT
from convcalc.errors import Place, SpecError, nearest, quoted
from convcalc.graph import Graph, Node
from convcalc.graph.builder import Builder
from convcalc.layers.declare import Args, Call, LayerType
from convcalc.layers.kinds import Misfit
from convcalc.readers.origin import NeedsRunning
from convcalc.readers.spec.arguments import matched_arguments, values_of
from convcalc.readers.spec.document import too_deep
from convcalc.readers.spec.dtypes import OneDtype
from convcalc.readers.spec.expression import Scope
from convcalc.readers.spec.oneline import LayerText
from convcalc.readers.spec.settings import at

# By exact name: somebody's own Swish, Permute or Conv need not be the spec's type of that name.
MODULES = {
    layer.name: layer
    for layer in layers.BY_NAME.values()
    if layer.name[0].isupper() and not layer.variants and layer.inputs == (1, 1)
}


@dataclass(eq=False)
class Leaf:
    """A module that is one layer. One object that is used twice shares its weights."""

    layer: LayerType
    args: Mapping[str, Any]
    place: Place
    dtype: str = DEFAULT


@dataclass(eq=False)
class Sequential:
    children: dict[str, Module]
    place: Place


Module = Leaf | Sequential


def module_type(name: str) -> LayerType:
    if name in MODULES:
        return MODULES[name]
    same = [known for known in MODULES if known.lower() == name.lower()]
    problem = f"{quoted(name)} is no layer of torch.nn that convcalc knows"
    if same:
        raise SpecError(problem, fix=nearest(name, same))
    raise NeedsRunning(f"{problem}, and text does not show its forward")


def arguments_of(layer: LayerType, line: LayerText, scope: Scope) -> dict[str, Any]:
    return values_of(layer, matched_arguments(layer, line, {}, ()), scope)


def lowered(top: Sequential, settings: Graph) -> Graph:
    builder, dtype = Builder(settings._replace(pasted=True)), OneDtype()
    first_use: dict[Leaf, int] = {}

    def add(sequential: Sequential) -> None:
        for name, child in sequential.children.items():
            if len(name) > limits.NAME_LENGTH:
                problem = f"a name is past the limit of {limits.NAME_LENGTH} characters"
                raise SpecError(problem, child.place)
            source = builder.names.last
            while builder.names.is_taken(name):
                name += "_"
            if isinstance(child, Leaf):
                dtype.add(child.layer, child.dtype, child.place)
                layer = _as_called(child.layer, builder.nodes[source.node])
                builder.add(name, layer, child.args, (source,), child.place, first_use.get(child))
                first_use.setdefault(child, builder.names.last.node)
            else:
                if builder.names.depth >= limits.NESTING:
                    raise too_deep(child.place)
                builder.open(name, "Sequential", source, child.place)
                builder.names.inputs.clear()  # torch lets a module be called `input`
                add(child)
                builder.close()

    with at(top.place):
        add(top)
    return dtype.given_to(builder.finished())


def _as_called(layer: LayerType, before: Node) -> LayerType:
    """A Sequential hands one value on as it is, where a spec would take a tuple apart."""
    if layer.name == "MultiheadAttention":
        problem = "needs a query, a key and a value, and a Sequential gives it one tensor"
    elif layer.name != "Identity" and _gives_tuple(before):
        problem = f"got the tuple that {before.layer.name} returns, needs a tensor"
    else:
        return layer

    def rule(call: Call, args: Args) -> NoReturn:
        raise Misfit(problem, "call the layer from a forward of your own, or write a spec")

    return layer._replace(rule=rule)


def _gives_tuple(node: Node) -> bool:
    return bool(node.layer.states) or bool(node.args.get("return_indices"))
