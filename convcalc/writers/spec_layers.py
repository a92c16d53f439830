"""The `layers` of a written spec: a line for each layer, in groups as the blocks nest."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from convcalc.graph import Graph, TensorId
from convcalc.graph.builder import Names, numbered, stem_of
from convcalc.graph.tree import Tree, tree_of
from convcalc.layers.declare import LayerType
from convcalc.readers.spec import document
from convcalc.readers.spec.settings import entries
from convcalc.shapes import N
from convcalc.words import visible
from convcalc.writers.calls import Code, argument_text, arguments_of, need_expressible
from convcalc.writers.flow import flow
from convcalc.writers.identifiers import Namespace, automatic_number


@dataclass
class Entry:
    name: str  # within its group
    stem: str = ""  # of the name that it would get if it had none
    call: str = ""  # a group has none
    members: Sequence[Entry] = ()
    label: str = ""  # the type of the block that a group stands for
    options: dict[str, Any] = field(default_factory=dict)
    mentioned: bool = False  # by a `from` or an expectation, so that its name must show


class Layers:
    def __init__(self, graph: Graph, types: Sequence[LayerType]) -> None:
        self.graph, self.types = graph, types
        self.by_name: dict[str, tuple[str, Entry]] = {}  # with the full name that it is written as
        self._calls: dict[Hashable, tuple[str, str]] = {}
        self._known_as: dict[int, list[tuple[str, Entry]]] = {}
        self._aliases: dict[str, list[Entry]] = {}  # waiting to enter the group of each prefix
        self.entries = self._members(tree_of(graph), Names(TensorId(0)))

    def _members(self, group: Tree, names: Names) -> list[Entry]:
        listed = []
        for member in group.members:
            if isinstance(member, Tree):
                entry = self._group(member, group, names)
            else:
                entry = self._layer(member, group, names)
            listed += [*self._aliases.pop(names.prefix, ()), entry]
        if names.last != group.block.output:
            # A group gives what its last entry gives, and an empty one passes its `from` on.
            reference = self._reference(group.block.output, names)
            listed.append(self._alias("output", group.block.output, reference, names))
        return listed

    def _entry(self, name: str, group: Tree, names: Names) -> tuple[str, Entry]:
        own = group.local_name(name).strip()
        while own == "input" or names.prefix + own in names.everywhere:
            own += "_"
        self.by_name[name] = names.claim(own), Entry(own)
        return self.by_name[name]

    def _layer(self, index: int, group: Tree, names: Names) -> Entry:
        node, layer = self.graph.nodes[index], self.types[index]
        full, entry = self._entry(node.name, group, names)
        key = (id(layer), id(node.args))
        if key not in self._calls:
            need_expressible(node, "a spec")
            arguments = {k: _bare_batch(v) for k, v in arguments_of(layer, node.args).items()}
            text = argument_text(layer, arguments).replace('"', "'")
            bare = not text and layer.name.islower()  # add, not add()
            self._calls[key] = layer.name if bare else f"{layer.name}({text})", stem_of(layer)
        entry.call, entry.stem = self._calls[key]
        if len(node.sources) > 1:
            entry.options["from"] = [self._reference(source, names) for source in node.sources]
        elif node.sources and node.sources[0] != names.last:
            entry.options["from"] = _one(self._reference(node.sources[0], names))
        if node.shares is not None:
            entry.options["shares"] = self._reference(TensorId(node.shares), names, by_name=True)
        names.made(full, TensorId(index))
        self._known_as[index] = [(full, entry)]
        return entry

    def _group(self, group: Tree, outer: Tree, names: Names) -> Entry:
        block = group.block
        full, entry = self._entry(block.name, outer, names)
        read = (source for index in block.nodes for source in self.graph.nodes[index].sources)
        start = next((source for source in read if source.node < block.nodes.start), names.last)
        entry.members, entry.label = self._members(group, Names(start, names, full)), block.type
        if start != names.last:
            entry.options["from"] = _one(self._reference(start, names))
        names.made(full, block.output)
        if block.output.node in block.nodes and not block.output.state:
            self._known_as[block.output.node].insert(0, (full, entry))
        return entry

    def _reference(self, source: TensorId, names: Names, by_name: bool = False) -> str:
        if source == names.inputs["input"] and not by_name:
            return "input"
        if source == names.last and not by_name:
            return "-1"
        known, state = self._known_as.get(source.node, []), f".{source.state}" * bool(source.state)
        for full, entry in known[-1:] if by_name else known:
            for scope in _scopes_holding(full, names):
                name = full.removeprefix(scope.prefix) + state
                if not re.fullmatch(r"-\d+", name) and names.resolve(name) == source:
                    entry.mentioned = True
                    return name
        # A nearer name hides it, as a group's `input` hides the network's. An empty group gives
        # it a second name, in the list where its own still holds.
        full = known[-1][0] if known else "input"
        scope = next(_scopes_holding(full, names))
        alias = self._alias("skip", source, full.removeprefix(scope.prefix) + state, scope)
        self._aliases.setdefault(scope.prefix, []).append(alias)
        return alias.name

    def _alias(self, wanted: str, source: TensorId, reference: str, names: Names) -> Entry:
        name = self._spare_names.fresh(wanted)
        names.made(names.claim(name), source)
        return Entry(name, options={"from": _one(reference)})

    @cached_property
    def _spare_names(self) -> Namespace:
        names = (one.name for some in (self.graph.nodes, self.graph.blocks) for one in some)
        return Namespace(part for name in names for part in name.split("."))


def _scopes_holding(full_name: str, names: Names | None) -> Iterator[Names]:
    while names:
        if full_name.startswith(names.prefix):
            yield names
        names = names.outer


def _one(reference: str) -> str | list[str]:
    """In a list if, alone, it would be read as several names or as none."""
    plain = entries(reference) is None and not document.is_empty(reference)
    return reference if plain else [reference]


def _bare_batch(value: Any) -> Any:
    if isinstance(value, tuple | list) and N in value:
        return tuple(Code(N) if size == N else size for size in value)
    return value


def layer_lines(listed: Sequence[Entry], indent: str = "  ") -> Iterator[str]:
    taken = {entry.name for entry in listed}
    counts: dict[str, int] = {}
    for entry in listed:
        name = {} if _implied(entry, counts, taken) else {"name": entry.name}
        if entry.members:
            label = f"  # {visible(entry.label)}" if entry.label != "block" else ""
            yield f"{indent}- name: {flow(entry.name)}{label}"
            yield from (f"{indent}  {key}: {flow(value)}" for key, value in entry.options.items())
            yield f"{indent}  layers:"
            yield from layer_lines(entry.members, indent + "    ")
        elif name or entry.options:
            body: dict[str, Any] = {"type": entry.call} if entry.call else {"layers": []}
            yield f"{indent}- {flow({**name, **body, **entry.options})}"
        else:
            yield f"{indent}- {entry.call}"


def _implied(entry: Entry, counts: dict[str, int], taken: set[str]) -> bool:
    """Whether the reader would give the entry its name anyway."""
    number, count = automatic_number(entry.name, entry.stem), counts.get(entry.stem, 0)
    if number is None or number <= count or entry.mentioned:
        return False
    if not all(numbered(entry.stem, skipped) in taken for skipped in range(count + 1, number)):
        return False
    counts[entry.stem] = number
    return True
