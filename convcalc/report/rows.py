"""The figures of one layer, one block or the whole network."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.tracks import Doubt
from convcalc.analysis.network import Network
from convcalc.errors import Place, SpecError
from convcalc.graph import TensorId
from convcalc.report.values import exact_value, plain
from convcalc.shapes import Shape

if TYPE_CHECKING:
    from convcalc.analysis.lint import Finding
    from convcalc.analysis.trace import Trace
    from convcalc.report.report import Report

TIMED = ("rf", "local_rf", "jump", "lookahead")


class Values(tuple[Any, ...]):
    """A shape or a figure per axis. It equals a list too, so either spelling works in a test."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class Row:
    """Each attribute is the report key of that name. A field has an entry per position axis."""

    def __init__(
        self,
        report: Report,
        name: str | None,
        type: str | None,
        source: TensorId,
        nodes: range,
        place: Place | None = None,
        is_layer: bool = False,
    ) -> None:
        self.report = report
        self.network: Network = report.network
        self.name, self.type, self.place = name, type, place
        self.source, self.nodes, self.is_layer = source, nodes, is_layer
        self._fields: tuple[Field, ...] | None = None

    def __repr__(self) -> str:
        return f"<{self.type or 'network'} {self.name}: output={self.output}, rf={self.rf}>"

    @property
    def fields(self) -> tuple[Field, ...]:
        if self._fields is None:
            self._fields = self.network.fields(self.source)
        return self._fields

    @property
    def sources(self) -> list[TensorId]:
        """The tensors from outside that it reads."""
        nodes = self.network.graph.nodes
        if self.is_layer:
            return list(nodes[self.nodes.start].sources)
        read = (source for index in self.nodes for source in nodes[index].sources)
        return list(dict.fromkeys(source for source in read if source.node < self.nodes.start))

    @property
    def input(self) -> Values:
        sources = self.sources
        return Values(self.network.tensor(sources[0]).shape if sources else ())

    @property
    def layout(self) -> str:
        return self.network.layout

    @property
    def output(self) -> Values:
        return Values(self.network.tensor(self.source).shape)

    @property
    def rf(self) -> Values:
        return Values(field.rf for field in self.fields)

    @property
    def rf_min(self) -> Values:
        return Values(field.rf_min for field in self.fields)

    @property
    def local_rf(self) -> Values:
        return Values(field.local_rf for field in self.fields)

    @property
    def jump(self) -> Values:
        return Values(plain(field.jump) for field in self.fields)

    @property
    def start(self) -> Values:
        return Values(field.start for field in self.fields)

    @property
    def lookahead(self) -> Values:
        return Values(field.lookahead for field in self.fields)

    @property
    def global_from(self) -> str | None:
        mixing = [field.global_from for field in self.fields if field.global_from is not None]
        return self.network.graph.nodes[min(mixing)].name if mixing else None

    @property
    def causal(self) -> bool | None:
        return self.network.causal(self.source)

    @property
    def layout_choices(self) -> list[str]:
        """The layouts to choose from, where its figures depend on a guess among them."""
        network, source = self.network, self.source
        matters = network.disputed(source, Field.causal, True) or network.rests_on_a_guess(source)
        return [reading.layout for reading in network.readings] if matters else []

    @property
    def doubt(self) -> Doubt | None:
        doubts = [field.doubt for field in self.fields if field.doubt]
        return min(doubts) if doubts else None

    @property
    def exact(self) -> bool:
        return self.doubt is None

    @property
    def params(self) -> int:
        return self.report.total("params", self.nodes)

    @property
    def macs(self) -> int:
        return self.report.total("macs", self.nodes)

    @property
    def macs_exact(self) -> bool:
        return not self.report.total("uncounted", self.nodes)

    @property
    def activations(self) -> int:
        return self.report.total("activations", self.nodes)

    @property
    def weights(self) -> dict[str, Values]:
        return _shapes(
            self.network.fitted[self.source.node].fit.weights.items() if self.is_layer else ()
        )

    @property
    def state(self) -> dict[str, Values]:
        states = self.network.fitted[self.source.node].states if self.source.node >= 0 else {}
        return _shapes((name, tensor.shape) for name, tensor in states.items())

    @property
    def warnings(self) -> list[Finding]:
        findings = self.report.findings
        return [
            finding for finding in findings if finding.is_warning and finding.node in self.nodes
        ]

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

        return trace(self.network, self.source, at, input_at, counts)

    def reads(self, at: Sequence[int]) -> list[list[int]]:
        """Per position axis, the sorted real input positions that the output at `at` reads."""
        trace = self.trace(at)
        if not trace.exact:
            raise SpecError(
                "what this output reads is only bounded", fix="use trace(), which marks it"
            )
        return trace.positions

    def milliseconds(self, key: str) -> float | None:
        """A figure of the time axis, where there is one and a rate."""
        time, rate = self.network.time, self.network.graph.rate
        positions = None if time is None else getattr(self.fields[time], key)
        return None if positions is None or not rate else float(positions * 1000 / rate)

    def _field_figures(self) -> dict[str, Any]:
        fields, doubt = self.fields, self.doubt
        figures: dict[str, Any] = {
            "rf": [field.rf for field in fields],
            "rf_min": [field.rf_min for field in fields],
            "local_rf": [field.local_rf for field in fields],
            "global_from": self.global_from,
            "jump": [plain(field.jump) for field in fields],
            "start": [field.start for field in fields],
            "lookahead": [field.lookahead for field in fields],
            "causal": self.causal,
            "exact": doubt is None,
        }
        if doubt:
            layer = self.network.graph.nodes[doubt.node].name
            figures["bound"] = {"layer": layer, "reason": doubt.reason}
        if self.network.graph.rate:
            figures |= {f"{key}_ms": self.milliseconds(key) for key in TIMED}
        return figures

    def to_dict(self) -> dict[str, Any]:
        figures = {
            "name": self.name,
            "type": self.type,
            "from": [self.report.name_of(source) for source in self.sources],
            "output": list(self.network.tensor(self.source).shape),
            **self._field_figures(),
            "params": self.params,
            "macs": self.macs,
            "macs_exact": self.macs_exact,
            "activations": self.activations,
        }
        if self.is_layer:
            fitted = self.network.fitted[self.source.node]
            figures["weights"] = {name: list(shape) for name, shape in fitted.fit.weights.items()}
        if self.source.node >= 0 and self.network.fitted[self.source.node].states:
            figures["state"] = {name: list(shape) for name, shape in self.state.items()}
        return figures


def _shapes(named: Iterable[tuple[str, Shape]]) -> dict[str, Values]:
    return {name: Values(shape) for name, shape in named}
