"""A fix in words, in the terms of what the user wrote: a spec, a Sequential or a forward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from convcalc import layers
from convcalc.analysis.fixes.edits import (
    After,
    Before,
    Edit,
    Fix,
    NewLayer,
    OtherInput,
    Replace,
    Retype,
    Set,
)
from convcalc.graph import Graph, Node
from convcalc.layers.causes import REMOVED
from convcalc.words import in_words

Terms = Literal["spec", "sequential", "forward"]
_CAUSAL_MASK = "nn.Transformer.generate_square_subsequent_mask(length)"
# These are recorded as their inner layers, but a fix has to name the outer module's arguments.
_MADE_BY_TORCH = ("TransformerEncoderLayer", "TransformerDecoderLayer")
_OUTER_NAMES = {"embed_dim": "d_model", "normalized_shape": "d_model", "num_heads": "nhead"}


def terms_of(graph: Graph, index: int) -> Terms:
    if graph.pasted:
        return "sequential"
    if not graph.captured:
        return "spec"
    own = graph.captured.outputs
    if own and index > max(output.tensor.node for output in own):
        return "spec"  # it was appended to the model
    block = graph.nodes[index].block
    holder = type(graph.captured.module).__name__ if block is None else graph.blocks[block].type
    return "sequential" if holder == "Sequential" else "forward"


def words(graph: Graph, fix: Fix, subject: int | None = None) -> str:
    """`subject` is the node that the message is about, which is called "it"."""
    wording = _Wording(graph, subject)
    *first, last = [clause for edit in fix.edits for clause in wording.clauses(edit)]
    text = f"{', '.join(first)}, and {last}" if first else last
    text = "; ".join([text, *wording.caveats])
    return f"{fix.reason}: {text}" if fix.reason else text


class _Wording:
    def __init__(self, graph: Graph, subject: int | None) -> None:
        self.graph, self.subject = graph, subject
        self.caveats: dict[str, None] = {}
        self.indices = {node.name: index for index, node in enumerate(graph.nodes)}

    def name(self, index: int) -> str:
        name = self.graph.nodes[index].name
        return f"layer {name}" if name.isdigit() else name

    def clauses(self, edit: Edit) -> list[str]:
        index = self.indices[edit.node]
        node, terms = self.graph.nodes[index], terms_of(self.graph, index)
        it = "it" if index == self.subject else self.name(index)
        if (
            terms != "spec"
            and node.block is not None
            and self.graph.blocks[node.block].type in _MADE_BY_TORCH
        ):
            it = self.graph.blocks[node.block].name
            if isinstance(edit, Set):
                edit = edit._replace(args={_OUTER_NAMES.get(k, k): v for k, v in edit.args.items()})
        match edit:
            case OtherInput(name, shape):
                called = "the input" if len(self.graph.inputs) == 1 else name
                return [f"give {called} the shape {','.join(map(str, shape))}"]
            case Retype(_, name):
                return [f"use {'nn.' * (terms != 'spec')}{name}" + f" for {it}" * (it != "it")]
            case Before(_, news, slot) if len(node.sources) > 1:
                source = self.graph.name_of(node.sources[slot])
                return [f"put {_layers(news, terms)} between {source} and {self.name(index)}"]
            case Before(_, news):
                return [f"put {_layers(news, terms)} before {it}"]
            case After(_, news):
                return [f"put {_layers(news, terms)} after {it}"]
            case Replace(_, news):
                return [f"replace {it} with {_layers(news, terms)}"]
            case Set(_, args):
                return self.settings(node, it, args, terms)

    def settings(self, node: Node, it: str, args: Mapping[str, Any], terms: Terms) -> list[str]:
        if args == {"causal": True} and terms != "spec":  # torch's modules have no such argument
            return [f"call {it} with the mask {_CAUSAL_MASK}"]
        clauses = []
        if node.shares is not None and terms == "spec":
            clauses.append(f"remove shares from {it}")
        elif node.shares is not None or self.is_called_again(node):
            clauses.append(f"give {it} a module of its own")
        removed = [name for name, value in args.items() if value is REMOVED]
        changed = [f"{k}={_value(v, terms)}" for k, v in args.items() if v is not REMOVED]
        if removed:
            clauses.append(f"remove {in_words(removed)}" + f" from {it}" * (it != "it"))
        if changed:
            clauses.append(f"set {in_words(changed)}" + f" in {it}" * (it != "it"))
        if terms == "forward" and (caveat := _of_the_call(node, args)):
            self.caveats[caveat] = None
        return clauses

    def is_called_again(self, node: Node) -> bool:
        """A recording names a module's second call NAME_2."""
        stem, _, count = node.name.rpartition("_")
        again = node.name if count.isdigit() and stem in self.indices else f"{node.name}_2"
        if not (self.graph.captured and again in self.indices):
            return False
        return again not in dict(self.graph.captured.module.named_modules())


def _of_the_call(node: Node, args: Mapping[str, Any]) -> str | None:
    """What the user must also change where forward calls the layer, which we cannot see."""
    if "bidirectional" in args:
        return "any first state in its call needs half as many rows"
    if "padding" in args and node.layer.name.startswith("ConvTranspose"):
        return "any output_size in its call must grow by the padding at both ends"
    return None


def _value(value: Any, terms: Terms) -> str:
    if isinstance(value, tuple) and len(set(value)) == 1:
        value = value[0]
    return value if isinstance(value, str) and terms == "spec" else repr(value)


def _layers(news: Sequence[NewLayer], terms: Terms) -> str:
    if terms == "spec":
        return " ".join(map(as_spec, news))
    if terms == "forward":
        return " then ".join(map(_as_code, news))
    text = " then ".join(_as_module(new) or _as_code(new) for new in news)
    return text if all(map(_as_module, news)) else f"{text} (in a module of your own)"


def _arguments(new: NewLayer) -> str:
    """The arguments as text: by position until one is skipped, and by name after that."""
    written, by_position = list[str](), True
    for param in layers.find(new.type).params:
        by_position &= param.name in new.args
        value = new.args.get(param.name)
        if param.variadic:
            written += map(str, value or ())
        elif param.name in new.args:
            text = _value(value, "forward") if param.kind.per_axis else repr(value)
            written.append(text if by_position else f"{param.name}={text}")
    return ", ".join(written)


def as_spec(new: NewLayer) -> str:
    if new.like:
        return f"{new.type} (with {new.like} as its second input)"
    return "Flatten()" if new.args == {"start_dim": 1} else f"{new.type}({_arguments(new)})"


def _as_code(new: NewLayer) -> str:
    if new.type == "pad":
        return f"F.pad(x, ({_arguments(new)}))"
    if new.type == "reshape":  # fixes keep the batch
        return f"x.reshape({', '.join(['x.size(0)', *map(str, new.args['shape'][1:])])})"
    if new.type == "Flatten":
        return f"x.flatten({_arguments(new)})"
    return f"{'x' if new.type.islower() else 'nn'}.{new.type}({_arguments(new)})"


def _as_module(new: NewLayer) -> str | None:
    """The module of torch.nn that does the same, if there is one."""
    match new.type, *new.args.values():
        case "Flatten", 1:
            return "nn.Flatten()"
        case "unsqueeze", 0:
            return "nn.Unflatten(0, (1, -1))"
        case "unsqueeze", int(axis):
            return f"nn.Unflatten({axis - 1}, (-1, 1))"
        case "squeeze", int(axis) if axis:
            return f"nn.Flatten({axis - 1}, {axis})"
        case "pad", amounts if len(amounts) <= 6:
            return f"nn.ZeroPad{len(amounts) // 2}d({amounts})"
    return None if new.type.islower() else f"nn.{new.type}({_arguments(new)})"
