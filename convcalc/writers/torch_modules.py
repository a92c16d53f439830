"""Arranging a network into the modules that a person would write: Sequentials and classes."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convcalc.analysis.network import Network
from convcalc.graph import Graph, TensorId
from convcalc.graph.builder import stem_of
from convcalc.graph.tree import Tree, tree_of
from convcalc.shapes import N
from convcalc.writers.syntax import automatic_number, call, need_expressible, snake_case
from convcalc.writers.torch_layers import Snippet, snippet_of


@dataclass
class Statement:
    """What a `forward` does for one layer, one block or one Sequential."""

    name: str  # within its class
    anonymous: bool  # nobody chose the name
    snippet: Snippet
    inputs: Sequence[TensorId]
    outputs: Sequence[TensorId]
    nodes: range
    batch: TensorId | None = None  # a tensor to read the batch size from

    def reads(self) -> Sequence[TensorId]:
        return self.inputs if self.batch is None else [*self.inputs, self.batch]


class Instance(NamedTuple):
    """A block that needs a class of its own, or the whole network."""

    tree: Tree
    inputs: Mapping[TensorId, str]  # with the name that `forward` would like for each
    statements: Sequence[Statement]
    outputs: Mapping[str, TensorId]  # by their index or key in what `forward` returns
    constructor: ast.Call  # filled in once its class has a name and arguments


def instances_of(network: Network) -> list[Instance]:
    """Inner blocks come before those around them, and the whole network last."""
    graph, arranger = network.graph, _Arranger(network)
    tree = tree_of(graph, _crossed_by_sharing(graph, arranger.owners))
    statements = arranger.in_sequentials(arranger.statements(tree))
    names = [snake_case(one.name, "input") for one in graph.inputs]
    inputs = {TensorId(i): name for i, name in enumerate(["x"] if names == ["input"] else names)}
    outputs = {output.name: output.tensor for output in graph.outputs}
    return [*arranger.instances, Instance(tree, inputs, statements, outputs, call(""))]


def sequential(statements: Sequence[Statement]) -> ast.Call:
    return call("nn.Sequential", *(part for one in statements for part in one.snippet.parts))


class _Arranger:
    def __init__(self, network: Network) -> None:
        self.network, self.graph = network, network.graph
        self.instances: list[Instance] = []
        self.owners = {
            index: node.shares
            for index, node in enumerate(self.graph.nodes)
            if node.shares is not None and network.fitted[index].fit.weights
        }
        self.sharing = {*self.owners, *self.owners.values()}
        self.last_use = self.graph.last_uses()
        self.readers = Counter(source for node in self.graph.nodes for source in node.sources)
        self.layers = dict(zip(self.graph.layers, self._layers(), strict=True))

    def _layers(self) -> Iterator[Statement]:
        batched = None  # the latest tensor with a free batch
        for index, node in enumerate(self.graph.nodes):
            fitted, given = self.network.fitted[index], node.args
            if index in self.graph.layers:
                need_expressible(node, "written code")
                if given.get("inplace") and not self._may_overwrite(node.sources[0], index):
                    given = {**given, "inplace": False}
                snippet = snippet_of(given, fitted, index in self.sharing)
                outputs = [TensorId(index, state) for state in ("", *fitted.states)]
                anonymous = self._is_anonymous(node.name, stem_of(fitted.layer))
                holders = (s for s in node.sources if N in self.network.tensor(s).shape)
                batch = next(holders, batched) if snippet.batch else None
                if batch:
                    self.last_use[batch] = max(self.last_use.get(batch, 0), index)
                nodes = range(index, index + 1)
                yield Statement(node.name, anonymous, snippet, node.sources, outputs, nodes, batch)
            if N in fitted.output.shape:
                batched = TensorId(index)

    def _may_overwrite(self, source: TensorId, reader: int) -> bool:
        """Whether a tensor is surely no view of another, and nothing else needs it."""
        fitted = self.network.fitted[source.node]
        is_new = bool(fitted.inputs and fitted.fit.weights) or fitted.layer.copies
        return is_new and self.readers[source] == 1 and self.last_use[source] == reader

    def _is_anonymous(self, name: str, stem: str) -> bool:
        own = name.rpartition(".")[2]
        # In a captured model, somebody did choose the name conv1.
        return own.isdecimal() or not (self.graph.frozen or automatic_number(own, stem) is None)

    def statements(self, tree: Tree) -> list[Statement]:
        statements = [
            self._block(member) if isinstance(member, Tree) else self.layers[member]
            for member in tree.members
        ]
        for statement in statements:
            statement.name = tree.local_name(statement.name)
        return statements

    def _block(self, tree: Tree) -> Statement:
        block, inner = tree.block, self.statements(tree)
        read = (source for one in inner for source in one.reads())
        inputs = list(dict.fromkeys(source for source in read if source.node not in block.nodes))
        made = (source for one in inner for source in one.outputs)
        outputs = [source for source in made if self.last_use.get(source, -1) >= block.nodes.stop]
        outputs = outputs or list(inner[-1].outputs[:1])
        is_chain = len(self._chains(inner)) == 1 and self._may_join(inner[0])
        if is_chain and outputs == inner[-1].outputs:
            part = sequential(inner)
        else:
            part = call("")
            taken = {source: "skip" if i else "x" for i, source in enumerate(inputs)}
            given = {str(i): source for i, source in enumerate(outputs)}
            self.instances.append(Instance(tree, taken, self.in_sequentials(inner), given, part))
        anonymous = self._is_anonymous(block.name, block.type)
        snippet = Snippet(len(inputs), len(outputs), part)
        return Statement(block.name, anonymous, snippet, inputs, outputs, block.nodes)

    def _may_join(self, statement: Statement) -> bool:
        first = statement.nodes.start
        shared = first in self.sharing and statement is self.layers[first]
        return statement.anonymous and statement.snippet.fits_a_sequential() and not shared

    def _chains(self, statements: Sequence[Statement]) -> list[list[Statement]]:
        """The statements, cut wherever an nn.Sequential cannot go on or would lose a name."""
        chains: list[list[Statement]] = []
        for statement in statements:
            if (
                chains
                and self._may_join(before := chains[-1][-1])
                and self._may_join(statement)
                and list(statement.inputs) == list(before.outputs)
                and self.last_use[statement.inputs[0]] < statement.nodes.stop
            ):
                chains[-1].append(statement)
            else:
                chains.append([statement])
        return chains

    def in_sequentials(self, statements: Sequence[Statement]) -> list[Statement]:
        joined = []
        for chain in self._chains(statements):
            first, last = chain[0], chain[-1]
            if len(chain) > 1:
                snippet = Snippet(1, 1, sequential(chain))
                nodes = range(first.nodes.start, last.nodes.stop)
                last = Statement("layers", True, snippet, first.inputs, last.outputs, nodes)
            joined.append(last)
        return joined


def _crossed_by_sharing(graph: Graph, owners: dict[int, int]) -> set[int]:
    """The blocks that get no class, as they hold just one of two layers that share weights."""

    def around(block: int | None) -> set[int]:
        return set() if block is None else {block} | around(graph.blocks[block].block)

    crossed: set[int] = set()
    for user, owner in owners.items():
        crossed |= around(graph.nodes[user].block) ^ around(graph.nodes[owner].block)
    return crossed
