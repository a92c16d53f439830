"""Which of a captured model's operations and blocks need no row of their own in the table."""

from __future__ import annotations

import re
from collections.abc import Iterable

from convcalc.analysis.network import Network
from convcalc.graph import Block, TensorId
from convcalc.graph.tree import Tree


def has_several_outputs(block: Block) -> bool:
    return sum(not one.is_state for one in block.outputs) > 1


def reads_an_input(network: Network, tensor: TensorId) -> bool:
    return any(each.reads.depends(tensor) for each in (network, *network.by_input))


class Folding:
    """An operation keeps its row if it has a cost, joins two rows or changes the field."""

    def __init__(self, network: Network, active: bool) -> None:
        self.network, graph = network, network.graph
        self.active = active
        self.small: set[int] = set()
        self.behind: dict[TensorId, list[TensorId]] = {}  # the rows that a small result comes from
        if not active:
            return
        self._modules = set(graph.exported.modules if graph.exported else ())
        if graph.captured:
            paths = graph.captured.module.named_modules(remove_duplicate=False)
            self._modules = {path.rpartition(".")[2] for path, _ in paths}
        returned = {block.output for block in graph.blocks}
        returned.update(one.tensor for block in graph.blocks for one in block.outputs)
        outputs = {o.tensor.node for o in network.outputs if reads_an_input(network, o.tensor)}
        for index in (index for index in graph.layers if index not in outputs):
            rows = self.rows_behind(graph.nodes[index].sources)
            if len(rows) < 2 and not self._is_module(index) and self._is_slight(index):
                self.small.add(index)
                if TensorId(index) not in returned:  # that one goes by its block's name
                    self.behind[TensorId(index)] = rows

    def rows_behind(self, sources: Iterable[TensorId]) -> list[TensorId]:
        """The sources, with each small operation replaced by what it reads."""
        rows = [row for source in sources for row in self.behind.get(source, [source])]
        return list(dict.fromkeys(rows)) if self.active else rows

    def is_one_row(self, tree: Tree) -> bool:
        """Whether it is a module that calls no other, as a hand-written norm or activation is."""
        return self.active and all(
            isinstance(member, int) and not self._is_module(member) for member in tree.members
        )

    def repeats(self, earlier: int | Tree, later: int | Tree) -> bool:
        """Whether a block continues from the one before it, and would only repeat its row."""
        if not (self.active and isinstance(earlier, Tree) and isinstance(later, Tree)):
            return False
        network, pair = self.network, (earlier.block, later.block)
        first, second = (
            (
                block.type,
                network.tensor(block.output).shape,
                network.fields(block.output),
                sum(network.fitted[index].params for index in block.nodes),
            )
            for block in pair
        )
        nodes = (network.graph.nodes[index] for index in later.block.nodes)
        continues = any(earlier.block.output in node.sources for node in nodes)
        return first == second and continues and not any(map(has_several_outputs, pair))

    def _is_module(self, index: int) -> bool:
        name = self.network.graph.nodes[index].name.rpartition(".")[2]
        return name in self._modules or re.sub(r"_\d+$", "", name) in self._modules

    def _is_slight(self, index: int) -> bool:
        def spans(tensor: TensorId) -> list[object]:
            return [(f.rf, f.jump, f.lookahead is None) for f in self.network.fields(tensor)]

        fitted, sources = self.network.fitted[index], self.network.graph.nodes[index].sources
        if fitted.params or fitted.fit.macs or not fitted.fit.macs_exact:
            return False
        return fitted.layer.view or not sources or spans(TensorId(index)) in map(spans, sources)
