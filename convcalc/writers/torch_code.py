"""A network as the source of a torch.nn.Module. Blocks that differ only in sizes share a class."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from textwrap import wrap
from typing import Any, NamedTuple

from convcalc.analysis.network import Network
from convcalc.shapes import Shape
from convcalc.writers.calls import Code, argument_text, literal
from convcalc.writers.forward import Forward
from convcalc.writers.identifiers import (
    CODE_NAMES,
    MODULE_ATTRIBUTES,
    Namespace,
    camel_case,
    snake_case,
)
from convcalc.writers.parts import Arranger, Custom, Part, Sequential
from convcalc.writers.recorder import Layer, Weight
from convcalc.writers.wrapping import INDENT, WIDTH, statement_lines

_BODY = INDENT * 2
_IMPORTS = {
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
}
# Arguments that may be one quantity, by their last word. Others agree only by chance.
_MEANINGS = {
    **dict.fromkeys(("channels", "features", "groups", "dim", "model", "shape"), "width"),
    **dict.fromkeys(("padding", "dilation"), "reach"),
}
_INTEGER = re.compile(r"(?<![\w.])(?<!\de[-+])\d+(?![\w.])")
_ONES = "The buffers hold ones, in place of their real values."
_FROZEN = "Sizes that the captured forward computed are frozen at that input."


class Slot(NamedTuple):
    """One argument of a constructor, or one integer of a `forward`."""

    name: str
    value: Any


@dataclass(eq=False)
class Class:
    label: str
    parts: dict[str, Part]  # of its first instance, by attribute
    ties: Sequence[tuple[str, str]]  # a weight, and the one that it is to be
    forward: Forward
    instances: list[Sequence[Slot]] = field(default_factory=list)
    name: str = ""
    parameters: dict[str, int] = field(default_factory=dict)  # each with a slot that it fills
    values: list[Any] = field(default_factory=list)  # for each slot, a constant or a parameter


class Writer:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.classes: dict[Hashable, Class] = {}
        self.class_of: dict[int, Class] = {}
        self.imports = {"nn"}

    def survey(self, part: Part, slots: list[Slot]) -> Hashable:
        """Adds the part's arguments to `slots`, and returns what is left: its form."""
        if isinstance(part, Layer):
            slots += [Slot(*pair) for pair in part.arguments.items()]
            return part.type.name, len(part.arguments)
        if isinstance(part, Weight):
            self.imports.add("torch")
            slots.append(Slot("shape", part.shape))
            return part.learned
        if isinstance(part, Sequential):
            return tuple([self.survey(inner, slots) for inner in part.parts])
        attributes, parts, ties = _attributes(part)
        forward, first = Forward(part, attributes, self.network), len(slots)
        forms = tuple([(name, self.survey(inner, slots)) for name, inner in parts.items()])
        self.imports.update(*(step.snippet.imports for step in part.steps))
        label = part.group.block.type
        for _, expression, about in forward.statements:
            numbers = _INTEGER.findall(expression)
            slots += [Slot(f"{snake_case(about)}_size", int(number)) for number in numbers]
        body = tuple([(lead, _INTEGER.sub("0", text)) for lead, text, _ in forward.statements])
        key = (label, forms, tuple(ties), tuple(forward.parameters), body)
        known = self.class_of[id(part)] = self.classes.setdefault(
            key, Class(label, parts, ties, forward)
        )
        known.instances.append(slots[first:])
        return known

    def class_lines(self, written: Class, summary: Sequence[str]) -> Iterator[str]:
        yield from ("", "", f"class {written.name}(nn.Module):", *summary)
        values = iter(written.values)
        if written.parts or written.parameters:
            yield from _definition("__init__", list(written.parameters))
            yield f"{_BODY}super().__init__()"
            for name, part in written.parts.items():
                if isinstance(part, Weight) and not part.learned:
                    buffer = f'self.register_buffer("{name}", torch.ones({literal(next(values))}))'
                    yield from statement_lines("", buffer, _BODY)
                else:
                    yield from self._constructor(f"self.{name} = ", part, values, _BODY)
            for weight, owner in written.ties:
                yield from statement_lines(f"self.{weight} = ", f"self.{owner}", _BODY)
            in_forward = list(values)
            kept = dict.fromkeys(value for value in in_forward if isinstance(value, Code))
            yield from (f"{_BODY}self.{name} = {name}" for name in kept)
            yield ""
            values = (f"self.{value}" if value in kept else value for value in in_forward)
        yield from _definition("forward", written.forward.parameters)
        for lead, text, _ in written.forward.statements:
            yield from statement_lines(lead, _INTEGER.sub(lambda _: str(next(values)), text), _BODY)

    def _constructor(self, lead: str, part: Part, values: Iterator[Any], indent: str) -> list[str]:
        if isinstance(part, Sequential):
            lines = [f"{indent}{lead}nn.Sequential("]
            for inner in part.parts:
                lines += self._constructor("", inner, values, indent + INDENT)
                lines[-1] += ","
            return [*lines, f"{indent})"]
        if isinstance(part, Layer):
            arguments = dict(zip(part.arguments, values, strict=False))
            call = f"nn.{part.type.name}({argument_text(part.type, arguments)})"
        elif isinstance(part, Weight):
            call = f"nn.Parameter(torch.zeros({literal(next(values))}))"
        else:
            known = self.class_of[id(part)]
            own = list(islice(values, len(known.values)))
            named = (f"{name}={literal(own[slot])}" for name, slot in known.parameters.items())
            call = f"{known.name}({', '.join(named)})"
        # Inside a Sequential a comma follows.
        return statement_lines(lead, call, indent, WIDTH - (not lead))


def _attributes(custom: Custom) -> tuple[list[str], dict[str, Part], list[tuple[str, str]]]:
    """Each step's attribute, the parts to construct, and the weights to tie."""
    names = Namespace(MODULE_ATTRIBUTES)
    attributes: list[str] = []
    parts: dict[str, Part] = {}
    ties: list[tuple[str, str]] = []
    by_node: dict[int | None, str] = {}
    for step in custom.steps:
        owner, name = by_node.get(step.shares, ""), ""
        if owner and parts[owner] == step.part:
            name = owner
        elif step.part is not None:
            name = by_node[step.nodes.start] = names.fresh(snake_case(step.name))
            parts[name] = step.part
            ties += [(f"{name}.{weight}", f"{owner}.{weight}") for weight in step.weights]
        attributes.append(name)
    return attributes, parts, ties


def _choose_parameters(written: Class) -> None:
    """What differs between instances is a parameter; what always differs alike is the same one."""
    if len(written.instances) == 1:
        written.values = [slot.value for slot in written.instances[0]]
        return
    names = Namespace([*CODE_NAMES, *written.parts])
    by_column: dict[Hashable, Code] = {}
    for index, column in enumerate(zip(*written.instances, strict=True)):
        texts, name = tuple([literal(slot.value) for slot in column]), column[0].name
        key = _MEANINGS.get(ending := name.rpartition("_")[2], ending), texts
        if len(set(texts)) > 1 and key not in by_column:
            by_column[key] = Code(names.fresh(name))
            written.parameters[by_column[key]] = index
        written.values.append(by_column.get(key, column[0].value))


def _definition(name: str, parameters: Sequence[str]) -> list[str]:
    return statement_lines("def ", f"{name}({', '.join(['self', *parameters])}):", INDENT)


def _summary(network: Network) -> list[str]:
    def shown(shape: Shape) -> str:
        return f"({', '.join(map(str, shape))})"

    ids = "token ids " * any(fitted.layer.integers == "need" for fitted in network.fitted)
    text = f'"""Maps {ids}{shown(network.input)} to {shown(network.tensor(network.output).shape)}.'
    lines = wrap(text, WIDTH - 3, initial_indent=INDENT, subsequent_indent=INDENT)
    notes = [_FROZEN] * network.graph.frozen
    constants = (fitted for fitted in network.fitted if fitted.layer.name == "constant")
    notes += [_ONES] * any(fitted.args.value is None for fitted in constants)
    if notes:
        lines += ["", *(INDENT + note for note in notes), INDENT]
    return [*lines[:-1], lines[-1] + '"""', ""]


def torch_code(network: Network) -> str:
    writer, whole = Writer(network), Arranger(network).whole()
    writer.survey(whole, [])
    top = writer.class_of[id(whole)]
    names = Namespace(CODE_NAMES)
    top.name = names.fresh(camel_case(top.label, "Network"))
    lines = [line for name, line in _IMPORTS.items() if name in writer.imports]
    # A class is surveyed after those that it uses, so they stand above it.
    for written in writer.classes.values():
        # A Sequential that holds a function call is one no longer.
        label = "" if written.label == "Sequential" else written.label
        written.name = written.name or names.fresh(camel_case(label, "Block"))
        _choose_parameters(written)
        lines += writer.class_lines(written, _summary(network) if written is top else ())
    return "\n".join([*lines, ""])
