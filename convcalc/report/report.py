"""The report of a network: its own figures, and those of each layer and block."""

from __future__ import annotations

from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from convcalc.analysis.network import Network
from convcalc.errors import SpecError, unknown
from convcalc.graph import INPUT, TensorId
from convcalc.report.rows import Row, Values

if TYPE_CHECKING:
    from convcalc.analysis.lint import Finding
    from convcalc.verify import Verification

VERSION = 1


class Report(Row):
    """Describes the last layer, with `params`, `macs` and `activations` summed."""

    def __init__(self, network: Network) -> None:
        self.network = network
        super().__init__(self, network.graph.name, None, network.output, range(len(network.fitted)))

    @property
    def input(self) -> Values:
        return Values(self.network.input)

    @cached_property
    def layers(self) -> list[Row]:
        pairs = zip(self.network.graph.nodes, self.network.fitted, strict=False)
        return [
            Row(self, node.name, fitted.layer.name, TensorId(i), range(i, i + 1), node.place, True)
            for i, (node, fitted) in enumerate(pairs)
        ]

    @cached_property
    def blocks(self) -> list[Row]:
        """Those that hold layers, and fitted to their end."""
        return [
            Row(self, block.name, block.type, block.output, block.nodes, block.place)
            for block in self.network.graph.blocks
            if block.nodes and block.nodes.stop <= self.nodes.stop
        ]

    @cached_property
    def _named(self) -> dict[str, Row]:
        return {str(row.name): row for row in (*self.layers, *self.blocks)}

    def __getitem__(self, name: str | int) -> Row:
        """A layer or block by name, or a layer by its index."""
        if isinstance(name, int):
            return self.layers[name]
        if name in self._named:
            return self._named[name]
        layer, _, state = name.rpartition(".")
        if (row := self._named.get(layer)) and state in row.state:
            return Row(self, name, row.type, TensorId(row.source.node, state), row.nodes, row.place)
        endings = [known for known in self._named if known.endswith(f".{name}")]
        if endings:
            raise SpecError(f"unknown layer {name!r}", fix=f"use a full name, such as {endings[0]}")
        raise unknown("layer", name, list(self._named)[:2000])

    def row(self, name: str | None) -> Row:
        return self if name is None else self[name]

    def name_of(self, source: TensorId) -> str:
        name = "input" if source == INPUT else self.network.graph.nodes[source.node].name
        return f"{name}.{source.state}" if source.state else name

    @cached_property
    def _running_totals(self) -> dict[str, list[int]]:
        pairs = list(zip(self.network.graph.nodes, self.network.fitted, strict=False))
        counts: dict[str, list[int]] = {
            "params": [fitted.params if node.shares is None else 0 for node, fitted in pairs],
            "macs": [fitted.fit.macs for _, fitted in pairs],
            "uncounted": [not fitted.fit.macs_exact for _, fitted in pairs],
            "activations": [fitted.activations for _, fitted in pairs],
        }
        return {key: list(accumulate(values, initial=0)) for key, values in counts.items()}

    def total(self, key: str, nodes: range) -> int:
        running = self._running_totals[key]
        return running[nodes.stop] - running[nodes.start]

    @cached_property
    def all_findings(self) -> list[Finding]:
        """The warnings and the notes."""
        from convcalc.analysis.lint import findings

        return [] if self.network.rejection else findings(self.network)

    @cached_property
    def findings(self) -> list[Finding]:
        """At most a few of each kind."""
        from convcalc.analysis.lint import few

        return few(self.all_findings)

    def verify(self, progress: Any = None) -> Verification:
        """Build the real torch layers, run them and compare. `.agrees` has the verdict."""
        from convcalc.verify import verify

        return verify(self.network, progress)

    def _findings_as_dicts(self, warnings: bool) -> list[dict[str, Any]]:
        nodes = self.network.graph.nodes
        return [
            {"code": f.code, "layer": nodes[f.node].name, "message": f.message, "fix": f.fix}
            for f in self.findings
            if f.is_warning == warnings
        ]

    def to_dict(self) -> dict[str, Any]:
        own = super().to_dict()
        del own["type"], own["from"]
        return {
            "version": VERSION,
            "name": self.name,
            "input": list(self.input),
            "layout": self.layout,
            "layout_choices": self.layout_choices,
            **own,
            "warnings": self._findings_as_dicts(True),
            "notes": self._findings_as_dicts(False),
            "layers": [row.to_dict() for row in self.layers],
            "blocks": [row.to_dict() for row in self.blocks],
        }
