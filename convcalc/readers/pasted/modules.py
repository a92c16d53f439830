"""The tree of modules that pasted text describes, and its graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from convcalc import layers, limits
from convcalc.errors import LimitError, Place, SpecError, nearest, quoted
from convcalc.graph import Block, Graph, Node, TensorId, input_nodes, only_output
from convcalc.layers.declare import Args, Call, LayerType
from convcalc.layers.kinds import Misfit
from convcalc.readers.spec.document import too_deep
from convcalc.readers.spec.dtypes import DEFAULT, OneDtype
from convcalc.readers.spec.expression import Scope, evaluate
from convcalc.readers.spec.oneline import Line, bound

USE_MODEL = "give the model itself, as in --model path/to/file.py:Name"
# By exact name: somebody's own Swish, Permute or Conv need not be the spec's type of that name.
MODULES = {
    layer.name: layer
    for layer in layers.BY_NAME.values()
    if layer.name[0].isupper() and not layer.variants and layer.inputs == (1, 1)
}
_WITHOUT_EFFECT = ("device", "dtype", "process_group")


@dataclass(eq=False)
class Leaf:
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
    raise SpecError(
        f"{quoted(name)} is no layer of torch.nn that convcalc knows, and text does not show"
        " its forward",
        fix=nearest(name, same) or USE_MODEL,
    )


def without_placement(line: Line) -> Line:
    if line.type == "Identity":  # takes any arguments, and ignores them
        return Line(line.type)
    return line._replace(
        keywords=[word for word in line.keywords if word[0] not in _WITHOUT_EFFECT]
    )


def arguments_of(layer: LayerType, line: Line, scope: Scope) -> dict[str, Any]:
    given = bound(layer, line, {}, ())
    return {
        param.name: evaluate(given[param.name], scope, param.kind.words)
        for param in layer.params
        if param.name in given
    }


def too_many(place: Place | None = None) -> SpecError:
    return LimitError(f"this is past the limit of {limits.LAYERS:,} layers", place)


def lowered(top: Sequential, settings: Graph) -> Graph:
    nodes = input_nodes(settings.inputs)
    blocks: list[Block] = []
    first_use: dict[Leaf, int] = {}
    taken, dtype = {"input"}, OneDtype()

    def add(sequential: Sequential, prefix: str, block: int | None, depth: int) -> None:
        if depth > limits.NESTING:
            raise too_deep(sequential.place)
        for key, child in sequential.children.items():
            name, first = prefix + key, len(nodes)
            while name in taken:
                name += "_"
            taken.add(name)
            if len(key) > limits.NAME_LENGTH:
                problem = f"a name is past the limit of {limits.NAME_LENGTH} characters"
                raise SpecError(problem, child.place)
            if max(first, len(blocks)) >= limits.LAYERS:
                raise too_many(top.place)
            if isinstance(child, Leaf):
                dtype.add(child.layer, child.dtype, child.place)
                layer = _as_called(child.layer, nodes[-1])
                sources, shares = (TensorId(first - 1),), first_use.get(child)
                nodes.append(Node(name, layer, child.args, sources, child.place, block, shares))
                first_use.setdefault(child, first)
            else:
                index = len(blocks)
                blocks.append(Block(name, "Sequential", range(0), TensorId(0), child.place, block))
                add(child, f"{name}.", index, depth + 1)
                inside = range(first, len(nodes))
                blocks[index] = blocks[index]._replace(
                    nodes=inside, output=TensorId(inside.stop - 1)
                )

    add(top, "", None, 0)
    return settings._replace(
        nodes=nodes, blocks=blocks, outputs=only_output(TensorId(len(nodes) - 1))
    )


def _as_called(layer: LayerType, before: Node | None) -> LayerType:
    """A Sequential hands one value on as it is, where a spec would take a tuple apart."""
    if layer.name == "MultiheadAttention":
        problem = "needs a query, a key and a value, and a Sequential gives it one tensor"
    elif before and layer.name != "Identity" and _gives_tuple(before):
        problem = f"got the tuple that {before.layer.name} returns, needs a tensor"
    else:
        return layer

    def rule(call: Call, args: Args) -> NoReturn:
        raise Misfit(problem, "call the layer from a forward of your own, or write a spec")

    return layer._replace(rule=rule)


def _gives_tuple(node: Node) -> bool:
    return node.layer.name in ("RNN", "GRU", "LSTM") or bool(node.args.get("return_indices"))
