"""The library's `Report` and `Row`: the figures, with what a user can ask of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from convcalc.analysis.network import Network
from convcalc.collector import uncollected
from convcalc.errors import SpecError
from convcalc.report.display import Displayed
from convcalc.report.open_input import OpenFigures
from convcalc.report.rows import Figures, Rows
from convcalc.report.values import exact_value

if TYPE_CHECKING:
    from convcalc.analysis.lint import Finding
    from convcalc.analysis.trace import Trace
    from convcalc.verify import Verification

VERSION = 1


class Row(Figures, Displayed):
    """A layer, a block or an output. A field figure has an entry for each position axis."""

    rows: Rows[Row]

    @property
    def outputs(self) -> list[Row]:
        return self.rows.outputs_of(self)

    def get(self, key: str) -> Any:
        """What `--get KEY` prints. An unbounded figure is `math.inf`; a bound is refused."""
        return exact_value(self, key)

    def expect(self, *lines: str, **conditions: Any) -> None:
        """Raise AssertionError unless all hold, as in `expect("rf>=96", output=("N", 10))`."""
        __tracebackhide__ = True  # pytest then points at the caller
        from convcalc.report.problems import unmet

        if problems := unmet(self, [*lines, conditions]):
            raise AssertionError(
                "\n".join(line for problem in problems for line in problem.lines())
            )

    def trace(
        self,
        at: Sequence[int] | None = None,
        input_at: Sequence[int] | None = None,
        counts: bool = False,
    ) -> Trace:
        """What the output at `at` reads, or which outputs the input at `input_at` reaches."""
        from convcalc.analysis.trace import trace
        from convcalc.report.tracing import NamedTrace

        self.need_input("a trace")
        name = self.network.graph.name_of(self.tensor) if self.kind == "network" else self.name
        return NamedTrace(trace(self.network, self.tensor, at, input_at, counts), str(name))

    def reads(self, at: Sequence[int]) -> list[list[int]]:
        """Per position axis, the sorted real input positions that the output at `at` reads."""
        trace = self.trace(at)
        if not trace.exact:
            raise SpecError(
                "what this output reads is only bounded", fix="use trace(), which marks it"
            )
        return trace.positions


class Report(Row):
    """Describes the first output, with the cost of all layers.

    `causal` and `exact` cover every output, and every input that is a series.
    """

    def __init__(self, network: Network, open: OpenFigures | None = None) -> None:
        rows, graph = Rows(network, Row, open), network.graph
        returned = network.outputs if network.rejection else graph.outputs
        super().__init__(
            rows, "network", graph.name, None, network.output, rows.fitting, None, returned
        )

    @property
    def layers(self) -> list[Row]:
        return self.rows.layers

    @property
    def blocks(self) -> list[Row]:
        return self.rows.blocks

    @property
    def findings(self) -> list[Finding]:
        """The warnings and the notes."""
        return self.rows.findings

    def __getitem__(self, name: str | int) -> Row:
        """A layer, block or output by name, or a layer by its index."""
        return self.layers[name] if isinstance(name, int) else self.rows.find(name)

    def row(self, name: str | None) -> Row:
        return self if name is None else self[name]

    def verify(self, progress: Any = None) -> Verification:
        """Run the network in real torch and compare. `.agrees` has the verdict."""
        from convcalc.verify import verify

        self.need_input("a run in torch")
        return verify(self.network, progress)

    def _findings_as_dicts(self, warnings: bool) -> list[dict[str, Any]]:
        nodes = self.network.graph.nodes
        return [
            {"code": f.code, "layer": nodes[f.node].name, "message": f.message, "fix": f.fix}
            for f in self.findings
            if f.is_warning == warnings
        ]

    @uncollected()
    def to_dict(self) -> dict[str, Any]:
        own = super().to_dict()
        del own["type"], own["from"]
        outputs = own.pop("outputs")
        findings = {
            key: self._findings_as_dicts(key == "warnings") for key in ("warnings", "notes")
        }
        return {
            "version": VERSION,
            "name": self.name,
            "input": list(self.input),
            "layout": self.layout,
            "layout_choices": self.layout_choices,
            **own,
            **({} if self.rows.open else findings),
            "dtype": self.dtype,
            "wrt": self.network.graph.input.name,
            "inputs": [
                {"name": one.name, "shape": list(one.shape or ()), "layout": one.layout}
                | {key: value for key in ("rate", "dtype") if (value := getattr(one, key))}
                for one in self.inputs
            ],
            "outputs": outputs,
            "layers": [row.to_dict() for row in self.layers],
            "blocks": [row.to_dict() for row in self.blocks],
        }
