"""Which of a captured model's operations are too small for a row of the table."""

from __future__ import annotations

import re
from collections.abc import Iterable

from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.graph.tree import Tree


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
        outputs = {one.tensor.node for one in graph.outputs}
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
