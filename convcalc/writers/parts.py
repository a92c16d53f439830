"""Arranging a network into the modules that a person would write: Sequentials and classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convcalc.analysis.network import Network
from convcalc.graph import Graph, TensorId
from convcalc.graph.builder import stem_of
from convcalc.graph.tree import Tree, tree_of
from convcalc.shapes import N
from convcalc.writers.calls import need_expressible
from convcalc.writers.identifiers import automatic_number
from convcalc.writers.recorder import Layer, Snippet, Weight, snippet_of


class Sequential(NamedTuple):
    parts: Sequence[Part]


class Custom(NamedTuple):
    """One instance of a class that has to be written."""

    group: Tree
    inputs: Sequence[TensorId]
    steps: Sequence[Step]
    outputs: Sequence[TensorId]


Part = Layer | Weight | Sequential | Custom


@dataclass
class Step:
    """One statement of a `forward`, with the part that `__init__` makes for it."""

    name: str  # within its class
    anonymous: bool  # nobody chose the name
    part: Part | None
    snippet: Snippet
    inputs: Sequence[TensorId]
    outputs: Sequence[TensorId]
    nodes: range
    batch: TensorId | None = None  # a tensor to read the batch size from
    shares: int | None = None  # the node that owns its weights
    weights: Sequence[str] = ()

    def reads(self) -> Sequence[TensorId]:
        return self.inputs if self.batch is None else [*self.inputs, self.batch]


def _call(inputs: int, outputs: int) -> Snippet:
    arguments, targets = (", ".join(f"{{{i}}}" for i in range(n)) for n in (inputs, outputs))
    return Snippet(None, (), [f"{{own}}({arguments})"], targets * (outputs > 1), frozenset())


_MODULE_CALL = _call(1, 1)


class Arranger:
    def __init__(self, network: Network) -> None:
        self.network, self.graph = network, network.graph
        pairs = ((index, node.shares) for index, node in enumerate(self.graph.nodes))
        self.sharing = {
            node
            for index, owner in pairs
            if owner is not None and network.fitted[index].fit.weights
            for node in (index, owner)
        }
        self.layers = dict(zip(self.graph.layers, self._layer_steps(), strict=True))
        self.last_read = {
            source: index for index, step in self.layers.items() for source in step.reads()
        }
        self.last_read[self.graph.output] = len(self.graph.nodes)

    def whole(self) -> Custom:
        top = tree_of(self.graph, _crossed_by_sharing(self.graph, self.layers))
        return Custom(top, [TensorId(0)], self._in_runs(self._steps(top)), [self.graph.output])

    def _layer_steps(self) -> Iterator[Step]:
        snippets: dict[Hashable, tuple[Snippet, bool, str]] = {}
        readers = Counter(source for node in self.graph.nodes for source in node.sources)
        readers[self.graph.output] += 1
        batched = TensorId(0)
        for index in self.graph.layers:
            node, fitted = self.graph.nodes[index], self.network.fitted[index]
            if node.args.get("inplace") and not self._is_spare(node.sources[0], readers):
                node = node._replace(args={**node.args, "inplace": False})
            key = id(fitted), index in self.sharing, node.args.get("inplace")
            if key not in snippets:
                need_expressible(node, "written code")
                snippet = snippet_of(node, fitted, index in self.sharing)
                snippets[key] = snippet, snippet.uses("batch"), stem_of(fitted.layer)
            snippet, needs_batch, stem = snippets[key]
            outputs = [TensorId(index, state) for state in ("", *fitted.states)]
            anonymous = self._is_anonymous(node.name, stem)
            nodes = range(index, index + 1)
            part = (
                Sequential([snippet.pad, snippet.part])
                if snippet.pad and snippet.part
                else snippet.part
            )
            step = Step(node.name, anonymous, part, snippet, node.sources, outputs, nodes)
            if needs_batch:
                holders = (s for s in node.sources if N in self.network.tensor(s).shape)
                step.batch = next(holders, batched)
            if index in self.sharing and node.shares is not None:
                step.shares, step.weights = node.shares, list(fitted.fit.weights)
            if N in fitted.output.shape:
                batched = TensorId(index)
            yield step

    def _is_spare(self, source: TensorId, readers: Mapping[TensorId, int]) -> bool:
        """Whether a tensor is surely no view of another, and only one layer reads it."""
        if source == TensorId(0) or readers[source] > 1:
            return False
        fitted = self.network.fitted[source.node]
        return bool(fitted.inputs and fitted.fit.weights) or fitted.layer.name == "add"

    def _is_anonymous(self, name: str, stem: str) -> bool:
        own = name.rpartition(".")[2]
        # In a captured model, somebody did choose the name conv1.
        return own.isdecimal() or not (self.graph.frozen or automatic_number(own, stem) is None)

    def _steps(self, group: Tree) -> list[Step]:
        steps = [
            self._block(member) if isinstance(member, Tree) else self.layers[member]
            for member in group.members
        ]
        for step in steps:
            step.name = group.local_name(step.name)
        return steps

    def _block(self, group: Tree) -> Step:
        block, steps = group.block, self._steps(group)
        first, end = steps[0].nodes.start, steps[-1].nodes.stop
        read = (source for step in steps for source in step.reads())
        inputs = list(dict.fromkeys(source for source in read if source.node < first))
        made = (source for step in steps for source in step.outputs)
        outputs = [source for source in made if self.last_read.get(source, -1) >= end]
        outputs = outputs or list(steps[-1].outputs[:1])
        chained = self._runs(steps)
        part: Part
        if len(chained) == 1 and self._may_join(steps[0]) and outputs == list(steps[-1].outputs):
            part = _sequential(steps)
        else:
            part = Custom(group, inputs, self._in_runs(steps), outputs)
        anonymous, call = (
            self._is_anonymous(block.name, block.type),
            _call(len(inputs), len(outputs)),
        )
        return Step(block.name, anonymous, part, call, inputs, outputs, range(first, end))

    def _may_join(self, step: Step) -> bool:
        shared = isinstance(step.part, Layer) and step.nodes.start in self.sharing
        return step.anonymous and step.snippet.is_module_call() and not shared

    def _runs(self, steps: Sequence[Step]) -> list[list[Step]]:
        """Cut wherever an nn.Sequential cannot go on, or would lose a name."""
        runs: list[list[Step]] = []
        for before, step in zip([None, *steps], steps, strict=False):
            if (
                before
                and self._may_join(before)
                and self._may_join(step)
                and list(step.inputs) == list(before.outputs)
                and self.last_read[step.inputs[0]] < step.nodes.stop
            ):
                runs[-1].append(step)
            else:
                runs.append([step])
        return runs

    def _in_runs(self, steps: Sequence[Step]) -> list[Step]:
        joined = []
        for run in self._runs(steps):
            first, last = run[0], run[-1]
            if len(run) > 1:
                part, nodes = _sequential(run), range(first.nodes.start, last.nodes.stop)
                last = Step("layers", True, part, _MODULE_CALL, first.inputs, last.outputs, nodes)
            joined.append(last)
        return joined


def _sequential(steps: Sequence[Step]) -> Sequential:
    parts: list[Any] = []
    for step in steps:
        parts += [step.snippet.pad, step.snippet.part] if step.snippet.pad else [step.part]
    return Sequential(parts)


def _crossed_by_sharing(graph: Graph, layers: Mapping[int, Step]) -> set[int]:
    """The blocks that hold one of two layers with the same weights, which one class must hold."""

    def around(node: int) -> set[int]:
        found, block = set(), graph.nodes[node].block
        while block is not None:
            found.add(block)
            block = graph.blocks[block].block
        return found

    crossed: set[int] = set()
    for index, step in layers.items():
        if step.shares is not None:
            crossed |= around(index) ^ around(step.shares)
    return crossed
