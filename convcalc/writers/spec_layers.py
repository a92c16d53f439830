"""The `layers` of a written spec: their names, their groups and what each reads from."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from convcalc.graph import Graph, TensorId, only_output
from convcalc.graph.builder import Builder, Names, numbered, stem_of
from convcalc.graph.tree import Tree, tree_of
from convcalc.readers.spec import document
from convcalc.readers.spec.settings import entries as listed_in
from convcalc.report.report import Report
from convcalc.shapes import holds_batch
from convcalc.words import visible
from convcalc.writers.syntax import (
    Namespace,
    arguments_of,
    automatic_number,
    layer_call,
    need_expressible,
)
from convcalc.writers.yaml_text import flow


@dataclass
class Entry:
    """One item under `layers`: a layer, or a group of them."""

    name: str  # within its group
    full_name: str = ""
    stem: str = ""  # of the name that it would get if it had none
    call: str = ""  # a group has none
    members: Sequence[Entry] = ()
    label: str = ""  # the type of the block that a group stands for
    options: dict[str, Any] = field(default_factory=dict)
    mentioned: bool = False  # by a `from` or an expectation, so that its name must show


class Entries:
    """A graph's layers as entries, with a name or a `from` only where a reader needs one."""

    def __init__(self, graph: Graph, report: Report | None) -> None:
        self.graph = graph
        # With a report, each type has its rank: Conv2d where the source said conv.
        self.types = [one.layer for one in (report.network.fitted if report else graph.nodes)]
        self.by_name: dict[str, Entry] = {}  # by its name in the graph
        # For each node, the entries that stand for it: the blocks that it ends, then its own.
        self._known_as = {i: [Entry(one.name, one.name)] for i, one in enumerate(graph.inputs)}
        self._aliases: dict[str, list[Entry]] = {}  # waiting to enter the group of each prefix
        taken = (one.name for some in (graph.nodes, graph.blocks) for one in some)
        self._spare_names = Namespace(part for name in taken for part in name.split("."))
        names = Builder(Graph(graph.inputs)).names
        self.top = self._members(tree_of(graph), names)
        self.outputs: Any = None
        if list(graph.outputs) != only_output(names.last):
            self.outputs = {one.name: self._name_for(one.tensor, names) for one in graph.outputs}
            self.top += self._aliases.pop(names.prefix, ())
            if all(name == str(index) for index, name in enumerate(self.outputs)):
                self.outputs = tuple(self.outputs.values())
        for code, layer, _ in graph.silences:
            if layer in self.by_name:
                self.by_name[layer].options.setdefault("ignore", []).append(code)

    def _members(self, group: Tree, names: Names) -> list[Entry]:
        listed = []
        for member in group.members:
            if isinstance(member, Tree):
                entry = self._group(member, group, names)
            else:
                entry = self._layer(member, group, names)
            listed += [*self._aliases.pop(names.prefix, ()), entry]
        if names.outer and names.last != group.block.output:
            # A group gives what its last entry gives, and an empty one passes its `from` on.
            reference = self._reference(group.block.output, names)
            listed.append(self._alias("output", group.block.output, reference, names))
        return listed

    def _entry(self, name: str, group: Tree, names: Names) -> Entry:
        own = group.local_name(name).strip()
        while names.is_taken(own):
            own += "_"
        self.by_name[name] = Entry(own, names.claim(own))
        return self.by_name[name]

    def _layer(self, index: int, group: Tree, names: Names) -> Entry:
        node, layer = self.graph.nodes[index], self.types[index]
        entry = self._entry(node.name, group, names)
        need_expressible(node, "a spec")
        arguments = {k: _bare_batch(v) for k, v in arguments_of(layer, node.args).items()}
        text = ast.unparse(layer_call(layer, arguments)).replace('"', "'")
        entry.call = text.removesuffix("()") if layer.name.islower() else text  # add, but ReLU()
        entry.stem = stem_of(layer)
        if len(node.sources) > 1:
            entry.options["from"] = [self._reference(source, names) for source in node.sources]
        elif node.sources and node.sources[0] != names.last:
            entry.options["from"] = _one(self._reference(node.sources[0], names))
        if node.shares is not None:
            entry.options["shares"] = self._name_for(TensorId(node.shares), names, of_layer=True)
        names.made(entry.full_name, TensorId(index))
        self._known_as[index] = [entry]
        return entry

    def _group(self, group: Tree, outer: Tree, names: Names) -> Entry:
        block = group.block
        entry = self._entry(block.name, outer, names)
        read = (source for index in block.nodes for source in self.graph.nodes[index].sources)
        start = next((source for source in read if source.node < block.nodes.start), names.last)
        entry.members = self._members(group, Names(start, names, entry.full_name))
        entry.label = block.type
        if start != names.last:
            entry.options["from"] = _one(self._reference(start, names))
        names.made(entry.full_name, block.output)
        if block.output.node in block.nodes and not block.output.state:
            self._known_as[block.output.node].insert(0, entry)
        return entry

    def _reference(self, source: TensorId, names: Names) -> str:
        """What `from` calls a tensor."""
        if source.node < len(self.graph.inputs) and self.graph.name_of(source) != "input":
            return self._name_for(source, names)
        if source == names.inputs["input"]:
            return "input"
        return "-1" if source == names.last else self._name_for(source, names)

    def _name_for(self, source: TensorId, names: Names, of_layer: bool = False) -> str:
        known, state = self._known_as[source.node], f".{source.state}" * bool(source.state)
        for entry in known[-1:] if of_layer else known:
            for scope in _scopes_holding(entry.full_name, names):
                name = entry.full_name.removeprefix(scope.prefix) + state
                if not re.fullmatch(r"-\d+", name) and names.resolve(name) == source:
                    entry.mentioned = True
                    return name
        # A nearer name hides it, as a group's `input` hides the network's. So an empty group is
        # added further out, where the name is not hidden, to give the tensor a second name.
        full = known[-1].full_name
        scope = next(_scopes_holding(full, names))
        alias = self._alias("skip", source, full.removeprefix(scope.prefix) + state, scope)
        self._aliases.setdefault(scope.prefix, []).append(alias)
        return alias.name

    def _alias(self, wanted: str, source: TensorId, reference: str, names: Names) -> Entry:
        name = self._spare_names.fresh(wanted)
        names.made(names.claim(name), source)
        return Entry(name, options={"from": _one(reference)})


def _scopes_holding(full_name: str, names: Names | None) -> Iterator[Names]:
    while names:
        if full_name.startswith(names.prefix):
            yield names
        names = names.outer


def _one(reference: str) -> str | list[str]:
    """A lone `from`. A name such as `a,b` or `none` goes in a list, or it would be misread."""
    plain = listed_in(reference) is None and not document.is_empty(reference)
    return reference if plain else [reference]


def _bare_batch(value: Any) -> Any:
    if isinstance(value, tuple | list) and any(map(holds_batch, value)):
        return tuple(ast.Name(size) if holds_batch(size) else size for size in value)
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
