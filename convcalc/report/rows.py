"""The figures of each layer, block and output, and of the whole network."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.strands import Jump
from convcalc.analysis.fields.tracks import Doubt
from convcalc.analysis.network import Network
from convcalc.errors import Place, SpecError, unknown
from convcalc.graph import Input, Output, TensorId
from convcalc.keys import keys_about
from convcalc.report.open_input import ALWAYS_OPEN, OpenFigures, depends_on_input, has_formula

if TYPE_CHECKING:
    from convcalc.analysis.lint import Finding

RowKind = Literal["network", "block", "layer", "output", "state"]
_FIELD_KEYS, _COST_KEYS = keys_about("field"), keys_about("cost")
_DURATION_KEYS = [key for key in keys_about("field", durations=True) if key not in _FIELD_KEYS]


class Values(tuple[Any, ...]):
    """A shape or a figure per axis. It equals a list too, so either spelling works in a test."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def plain(number: Jump | None) -> float | None:
    """A fraction as a float, which JSON can hold."""
    return number if number is None or isinstance(number, int) else float(number)


class _PerAxis:
    """A row's attribute that lists the `Field` attribute of that name for each position axis."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, row: Figures, owner: type) -> Values:
        row.need_known(self.name)
        return Values([plain(getattr(field, self.name)) for field in row.fields])


class _Total:
    """A row's attribute that sums a count over its layers."""

    def __init__(
        self, count: Callable[[Any], int], once_if_shared: bool = False, of_memory: bool = False
    ) -> None:
        """`count` takes a layer's `Fitted`, or else its `LayerMemory`."""
        self.count, self.once_if_shared, self.of_memory = count, once_if_shared, of_memory

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _running(self, network: Network) -> list[int]:
        counts = list(map(self.count, network.memory if self.of_memory else network.fitted))
        if self.once_if_shared:
            pairs = zip(counts, network.graph.nodes, strict=False)
            counts = [count if node.shares is None else 0 for count, node in pairs]
        return list(accumulate(counts, initial=0))

    def __get__(self, row: Figures, owner: type) -> int:
        rows, nodes = row.rows, row.nodes
        if rows.open:
            row.need_known(self.name)
        running = rows.running_totals.get(self)
        if running is None:
            running = rows.running_totals[self] = self._running(row.network)
        if type(nodes) is range:
            return running[nodes.stop] - running[nodes.start]
        if self.once_if_shared:
            shared = [row.network.graph.nodes[index].shares for index in nodes]
            nodes = list({*nodes, *(owner for owner in shared if owner is not None)})
        return sum(running[index + 1] - running[index] for index in nodes)


class Figures:
    """One row of a report. Each key in convcalc/keys.py is an attribute of it."""

    rf, rf_min, local_rf = _PerAxis(), _PerAxis(), _PerAxis()
    jump, start, lookahead = _PerAxis(), _PerAxis(), _PerAxis()
    params = _Total(lambda fitted: fitted.params, once_if_shared=True)
    macs = _Total(lambda fitted: fitted.fit.macs)
    activations = _Total(lambda fitted: fitted.activations)
    _uncounted = _Total(lambda fitted: not fitted.fit.macs_exact)
    weight_bytes = _Total(lambda layer: layer.weight_bytes, once_if_shared=True, of_memory=True)
    saved_bytes = _Total(lambda layer: layer.saved_bytes, of_memory=True)
    _may_hold_more = _Total(lambda layer: not layer.peak_exact, of_memory=True)
    _may_save_more = _Total(lambda layer: not layer.saved_exact, of_memory=True)

    def __init__(
        self,
        rows: Rows[Any],
        kind: RowKind,
        name: str | None,
        type: str | None,
        tensor: TensorId,
        nodes: Sequence[int],
        place: Place | None = None,
        returned: Sequence[Output] = (),
    ) -> None:
        """`nodes` are the layers whose cost it has. It returns `tensor`, or all of `returned`."""
        self.rows, self.network = rows, rows.network
        self.kind, self.name, self.type, self.place = kind, name, type, place
        self.tensor, self.nodes, self.returned = tensor, nodes, returned

    def __repr__(self) -> str:
        rf = "" if self.lacks("rf") else f", rf={self.rf}"
        return f"<{self.type or 'network'} {self.name}: output={self.output}{rf}>"

    def lacks(self, key: str) -> bool:
        """Whether the figure depends on an input shape that was not given."""
        if (known := self.rows.open) is None:
            return False
        if key in ("params", "weight_bytes"):
            weights = (shape for index in self.nodes for shape in known.weights[index].values())
            return any(map(has_formula, weights))
        whole = key in ("causal", "exact", "listed")
        tensors = [tensor for _, tensor in self.covered] if whole else [self.tensor]
        return key in ALWAYS_OPEN or any(
            key.removesuffix("_ms") in known.varying[tensor] for tensor in tensors
        )

    def need_known(self, key: str) -> None:
        if self.rows.open and self.lacks(key):
            raise depends_on_input(key)

    def need_input(self, what: str) -> None:
        """Refuse work that takes a real input, such as a trace, if the report has none."""
        if self.rows.open:
            raise depends_on_input(what)

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.network.fields(self.tensor)

    @property
    def covered(self) -> list[tuple[Network, TensorId]]:
        """What `exact` speaks of: of a whole network, every output and every series."""
        if self.kind != "network":
            return [(self.network, self.tensor)]
        return [(each, one.tensor) for each in self.network.judged for one in each.outputs]

    @property
    def timed(self) -> list[tuple[Network, TensorId]]:
        """What `causal` speaks of: every series, so that naming a row cannot hide a leak."""
        whole = self.kind == "network"
        tensors = [one.tensor for one in self.network.outputs] if whole else [self.tensor]
        return [(each, tensor) for each in self.network.series for tensor in tensors]

    @property
    def sources(self) -> list[TensorId]:
        """The tensors from outside that it reads."""
        nodes = self.network.graph.nodes
        if self.kind == "output":
            return [self.tensor]
        if self.kind == "layer":
            return list(nodes[self.tensor.node].sources)
        read = (source for index in self.nodes for source in nodes[index].sources)
        return list(dict.fromkeys(source for source in read if source.node not in self.nodes))

    @property
    def input(self) -> Values:
        if self.kind == "network":
            return self.rows.shape(self.network.input_id)
        sources = self.sources
        return self.rows.shape(sources[0]) if sources else Values()

    @property
    def inputs(self) -> list[Input]:
        """The network's, each with the layout that was given or inferred."""
        pairs = zip(self.network.graph.inputs, self.network.layouts, strict=True)
        return [
            one._replace(shape=self.rows.shape(TensorId(index)), layout=layout)
            for index, (one, layout) in enumerate(pairs)
        ]

    @property
    def layout(self) -> str:
        return self.network.layout

    @property
    def output(self) -> Values:
        return self.rows.shape(self.tensor)

    @property
    def local_lookahead(self) -> Values:
        self.need_known("local_lookahead")
        reads = self.network.reads
        return Values([reads.local_lookahead(self.tensor, a) for a in range(len(self.fields))])

    @property
    def global_from(self) -> str | None:
        self.need_known("global_from")
        mixing = [field.global_from for field in self.fields if field.global_from is not None]
        return self.network.graph.nodes[min(mixing)].name if mixing else None

    @property
    def causal(self) -> bool | None:
        self.need_known("causal")
        timed = [each.causal(tensor) for each, tensor in self.timed]
        return False if False in timed else None if None in timed or not timed else True

    @property
    def doubt(self) -> Doubt | None:
        return None if self.lacks("exact") else self.doubt_about("exact")

    def doubt_about(self, key: str) -> Doubt | None:
        """Why a figure is only a bound."""
        covered = self.timed if key == "causal" else self.covered
        fields = (field for each, tensor in covered for field in each.fields(tensor))
        return min((field.doubt for field in fields if field.doubt), default=None)

    @property
    def exact(self) -> bool:
        self.need_known("exact")
        return self.doubt is None

    @property
    def listed(self) -> bool:
        self.need_known("listed")
        return any(field.listed for each, tensor in self.covered for field in each.fields(tensor))

    @property
    def guessing(self) -> Network | None:
        """The network with respect to an input whose guessed layout the figures depend on."""
        for each, tensor in self.covered:
            own = each is self.network and each.rests_on_a_guess(tensor)
            if own or each.disputed(tensor, Field.causal, of_time=True):
                return each
        return None

    @property
    def layout_choices(self) -> list[str]:
        return guessing.layout_options if (guessing := self.guessing) else []

    @property
    def macs_exact(self) -> bool:
        return not self._uncounted

    @property
    def peak_bytes(self) -> int:
        self.need_known("peak_bytes")
        layers = self.network.memory
        return max((layers[index].peak_bytes for index in self.nodes), default=0)

    @property
    def peak_exact(self) -> bool:
        return not self._may_hold_more

    @property
    def saved_exact(self) -> bool:
        return not self._may_save_more

    @property
    def dtype(self) -> str:
        from convcalc.analysis.memory import float_dtype

        return float_dtype(self.network.graph)

    @property
    def weights(self) -> dict[str, Values]:
        if self.kind != "layer":
            return {}
        known, index = self.rows.open, self.tensor.node
        weights = known.weights[index] if known else self.network.fitted[index].fit.weights
        return {name: Values(shape) for name, shape in weights.items()}

    @property
    def state(self) -> dict[str, Values]:
        """The states that it returns, or else those of the layer that makes its output."""
        index = self.tensor.node
        states = {one.name: one.tensor for one in self.returned if one.is_state}
        states = states or {n: TensorId(index, n) for n in self.network.fitted[index].states}
        return {name: self.rows.shape(tensor) for name, tensor in states.items()}

    @property
    def warnings(self) -> list[Finding]:
        self.need_known("warnings")
        return [one for one in self.rows.findings if one.is_warning and one.node in self.nodes]

    def milliseconds(self, key: str) -> float | None:
        """A figure of the time axis, where there is one and a rate."""
        self.need_known(key)
        time, rate = self.network.time, self.network.rate
        positions = None if time is None else getattr(self.fields[time], key)
        return None if positions is None or not rate else float(positions * 1000 / rate)

    def _known(self, keys: list[str]) -> list[str]:
        return [key for key in keys if not self.lacks(key)] if self.rows.open else keys

    def _field_figures(self) -> dict[str, Any]:
        figures = {key: getattr(self, key) for key in self._known(_FIELD_KEYS)}
        if doubt := self.doubt:
            layer = self.network.graph.nodes[doubt.node].name
            figures["bound"] = {"layer": layer, "reason": doubt.reason}
        if self.network.rate:
            durations = self._known(_DURATION_KEYS)
            figures |= {key: self.milliseconds(key.removesuffix("_ms")) for key in durations}
        return figures

    def to_dict(self) -> dict[str, Any]:
        # Most rows have the field of the row before, and working its figures out is the slow part.
        known = {} if self.kind == "network" or self.rows.open else self.rows.field_figures
        alike = tuple([id(each.fields(self.tensor)) for each in self.rows.networks])
        if (field := known.get(alike)) is None:
            field = known[alike] = self._field_figures()
        figures = {
            "name": self.name,
            "type": self.type,
            "from": list(map(self.network.graph.name_of, self.sources)),
            "output": list(self.output),
            **{
                key: list(value) if type(value) is Values else value for key, value in field.items()
            },
            **{key: getattr(self, key) for key in self._known(_COST_KEYS)},
        }
        if self.rows.open:
            figures["needs_input"] = [key for key in (*_FIELD_KEYS, *_COST_KEYS) if self.lacks(key)]
        if self.kind == "layer":
            figures["weights"] = {name: list(shape) for name, shape in self.weights.items()}
        if (self.returned or self.network.fitted[self.tensor.node].states) and self.state:
            figures["state"] = {name: list(shape) for name, shape in self.state.items()}
        if self.returned:
            figures["outputs"] = [row.to_dict() for row in self.rows.outputs_of(self)]
        return figures


R = TypeVar("R", bound=Figures)


class Rows(Generic[R]):
    """All the rows of one network, made when they are first asked for, and what they share."""

    def __init__(self, network: Network, row_type: type[R], open: OpenFigures | None) -> None:
        self.network, self.row_type = network, row_type
        self.open = open  # where no input was given
        self.running_totals: dict[_Total, list[int]] = {}
        self.field_figures: dict[tuple[int, ...], dict[str, Any]] = {}
        self.plans: dict[tuple[str, str | None], Any] = {}  # by command and layer, once asked for
        self.fitting = range(len(network.graph.inputs), len(network.fitted))  # the layers that fit
        self._outputs: dict[str, R] = {}

    @cached_property
    def networks(self) -> list[Network]:
        """All that a row's field figures come from: each series, under each possible layout."""
        judged = self.network.judged
        return list({*judged, *(reading.network for each in judged for reading in each.readings)})

    def shape(self, tensor: TensorId) -> Values:
        return Values(self.open.shapes[tensor] if self.open else self.network.tensor(tensor).shape)

    def layer(self, index: int) -> R:
        """The row of the node at `index`."""
        return self.layers[index - self.fitting.start]

    @cached_property
    def layers(self) -> list[R]:
        nodes, fitted, row = self.network.graph.nodes, self.network.fitted, self.row_type
        return [
            row(
                self,
                "layer",
                nodes[index].name,
                fitted[index].layer.name,
                TensorId(index),
                range(index, index + 1),
                nodes[index].place,
            )
            for index in self.fitting
        ]

    @cached_property
    def blocks(self) -> list[R]:
        """Those that hold layers, and fitted to their end."""
        return [
            self.row_type(self, "block", b.name, b.type, b.output, b.nodes, b.place, b.outputs)
            for b in self.network.graph.blocks
            if b.nodes and b.nodes.stop <= self.fitting.stop
        ]

    def outputs_of(self, row: Figures) -> list[R]:
        """A row for each output of the network or a block, states aside."""
        returned = self._returned_by(row).items()
        return [self._output(name, one, row.nodes) for name, one in returned if not one.is_state]

    def _returned_by(self, row: Figures | None) -> dict[str, Output]:
        """By the names of their rows. None stands for the network."""
        if row is None or row.kind == "network":
            prefix = ""
            returned = (self.network if self.network.rejection else self.network.graph).outputs
        else:
            prefix, returned = f"{row.name}.", row.returned or [Output("0", row.tensor)]
        return {f"{prefix}outputs.{one.name}": one for one in returned}

    def _output(self, name: str, output: Output, among: Sequence[int]) -> R:
        """Its cost is that of the layers that it needs."""
        if name not in self._outputs:
            nodes, needed = self.network.graph.nodes, {output.tensor.node}
            for index in reversed(among):
                if index in needed:
                    needed.update([source.node for source in nodes[index].sources])
            own, place = [i for i in among if i in needed], nodes[output.tensor.node].place
            row = self.row_type(self, "output", name, "output", output.tensor, own, place)
            self._outputs[name] = row
        return self._outputs[name]

    @cached_property
    def _named(self) -> dict[str, R]:
        return {str(row.name): row for row in (*self.layers, *self.blocks)}

    def find(self, name: str) -> R:
        """A layer, a block, a state such as `gru.h`, or an output such as `outputs.1`."""
        owner, marker, _ = f".{name}".rpartition(".outputs.")
        block, outputs = self._named.get(owner[1:]), {}
        if marker and (block if owner else not self.network.rejection):
            outputs = self._returned_by(block)
        if name in outputs:
            return self._output(name, outputs[name], block.nodes if block else self.fitting)
        if found := self._named.get(name):
            return found
        layer, _, state = name.rpartition(".")
        if (row := self._named.get(layer)) and state in self.network.fitted[row.tensor.node].states:
            tensor = TensorId(row.tensor.node, state)
            return self.row_type(self, "state", name, row.type, tensor, row.nodes, row.place)
        if outputs:
            raise unknown("output", name, outputs)
        if endings := [known for known in self._named if known.endswith(f".{name}")]:
            raise SpecError(f"unknown layer {name!r}", fix=f"use a full name, such as {endings[0]}")
        raise unknown("layer", name, list(self._named)[:2000])

    @cached_property
    def all_findings(self) -> list[Finding]:
        """The warnings and the notes."""
        from convcalc.analysis.lint import findings

        if self.open:
            return list(self.open.findings)
        return [] if self.network.rejection else findings(self.network)

    @cached_property
    def findings(self) -> list[Finding]:
        """At most a few of each kind."""
        from convcalc.analysis.lint import few

        return few(self.all_findings)
