"""A graph as the text of a spec."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from math import inf
from typing import Any

from convcalc import limits
from convcalc.api import lower, report_of
from convcalc.errors import LimitError, ShapeError, SpecError
from convcalc.graph import Condition, Expectation, Graph, Input, TensorId, only_output
from convcalc.graph.builder import Builder, Names, numbered, stem_of
from convcalc.graph.tree import Tree, tree_of
from convcalc.keys import KEYS
from convcalc.layers import BY_NAME
from convcalc.layers.declare import LayerType
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec import document
from convcalc.readers.spec.reading import Case, Spec
from convcalc.readers.spec.settings import entries as listed_in
from convcalc.report.report import Report
from convcalc.shapes import holds_batch
from convcalc.words import counted, visible
from convcalc.writers.syntax import (
    Namespace,
    arguments_of,
    automatic_number,
    layer_call,
    need_expressible,
)

_PLAIN = re.compile(r"-?\w[\w.]*(?:\([\w.=-]*\))?", re.ASCII)
_BOUNDS = {"≤": "<=", "≥": ">="}
_FROZEN = (
    "# Captured from a model. The sizes that its forward computed are frozen at this input,",
    "# so for another input convert the model again.",
)
_GUARDED = ("# From a printed model, which omits settings that matter at other inputs than this.",)


def spec_text(origin: Origin, overrides: Overrides, graph: Graph, expect: bool) -> str:
    """`graph` is the origin's for the overrides. With `expect`, today's figures are expected."""
    # Of all states, a spec can only return those of a recurrent layer.
    caches = [one for one in graph.outputs if one.is_state and not one.tensor.state]
    graph = graph._replace(outputs=[one for one in graph.outputs if one not in caches])
    # A spec may leave its input to the command line.
    report = report_of(graph) if expect or all(i.shape is not None for i in graph.inputs) else None
    entries = Entries(
        graph, [one.layer for one in (report.network.fitted if report else graph.nodes)]
    )
    lines = _opening_comment(graph, report)
    frozen, description = bool(lines), None
    if caches:
        lines.append(f"# Left out: {counted(len(caches), 'cache')} that the model returns.")
    expected, cases = list(graph.expectations), list[Case]()
    if isinstance(origin, Spec):
        description, cases = origin.fields.get("description"), origin.cases()
        if (expected or cases) and origin.is_changed_by(overrides, graph):
            expected, cases = [], []
            lines.append("# The source's expectations were for other settings, and are left out.")
        elif left_out := sum(bool(case.overrides.vars) for case in cases):
            cases = [case for case in cases if not case.overrides.vars]
            lines.append(f"# Left out: {counted(left_out, 'case')} with `vars`.")
    case_graphs = [_graph_of(case, origin, overrides) for case in cases]
    if report and expect:
        stated = {(one.layer, one.key) for one in expected if one.condition.operator == "="}
        today = _todays_figures(report, case_graphs)
        expected += [one for one in today if (one.layer, one.key) not in stated]

    settings = _settings(graph)
    usual = {"wrt": graph.inputs[0].name, "train": False}
    lines += _key_lines({"name": graph.name, "description": description})
    lines += _key_lines(_differing(settings, usual) | {"frozen": frozen or None})
    # What follows the layers is made first, since it decides which of their names must show.
    numbered_outputs = list(entries.outputs) == list(map(str, range(len(entries.outputs))))
    outputs = list(entries.outputs.values()) if numbered_outputs else entries.outputs
    ending = [*_key_lines({"outputs": outputs or None}), *_expect_lines(expected, entries)]
    for code, layer, _ in graph.silences:
        if layer in entries.by_name:
            entries.by_name[layer][1].options.setdefault("ignore", []).append(code)
    ending += _key_lines({"ignore": [s.code for s in graph.silences if s.layer is None] or None})
    ending += ["cases:"] * bool(cases)
    for case, own in zip(cases, case_graphs, strict=True):
        ending.append(f"  - name: {flow(case.name)}")
        ending += _key_lines(_differing(_settings(own), settings), "    ")
        ending += _expect_lines(case.expectations, entries, "    ")

    text = "\n".join([*lines, "layers:", *_layer_lines(entries.top), *ending, ""])
    _need_readable(text, graph)
    return text


def _opening_comment(graph: Graph, report: Report | None) -> list[str]:
    """Why the spec holds for one input alone, if it does."""
    # A printed model's layer may have a check on its input added, which a spec cannot carry.
    plain = set(map(id, BY_NAME.values()))
    guarded = [node for node in graph.nodes[graph.layers.start :] if id(node.layer) not in plain]
    if guarded and report is None:
        problem = f"{guarded[0].name}: what this text omits matters at some input sizes"
        raise SpecError(problem, guarded[0].place, "give -i or --size")
    return list(_FROZEN if graph.frozen else _GUARDED if guarded else ())


def _graph_of(case: Case, origin: Origin, overrides: Overrides) -> Graph:
    own = case.overrides
    train = overrides.train if own.train is None else own.train
    return lower(origin, own._replace(train=train, rate=own.rate or overrides.rate))


def _settings(graph: Graph) -> dict[str, Any]:
    """The keys that a spec and a case have in common."""
    inputs = {one.name: _input_fields(one) for one in graph.inputs}
    if list(inputs) == ["input"]:
        fields = inputs["input"]
        beside = {key: fields.pop(key, None) for key in ("layout", "rate")}
        given = {"input": _shape_or_all(fields) if fields else None, **beside}
    else:
        given = {"inputs": {name: _shape_or_all(fields) for name, fields in inputs.items()}}
    return given | {"wrt": graph.input.name, "train": graph.train}


def _input_fields(one: Input) -> dict[str, Any]:
    rate = int(one.rate) if one.rate and one.rate.is_integer() else one.rate
    return _differing(
        {"shape": one.shape, "dtype": one.dtype, "layout": one.layout, "rate": rate}, {}
    )


def _shape_or_all(fields: dict[str, Any]) -> Any:
    return fields["shape"] if list(fields) == ["shape"] else fields


def _differing(fields: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value != usual.get(key)}


def _key_lines(fields: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in fields.items():
        if key in ("inputs", "outputs") and isinstance(value, dict):
            yield f"{indent}{key}:"
            yield from (f"{indent}  {flow(name)}: {flow(one)}" for name, one in value.items())
        elif value is not None:
            yield f"{indent}{key}: {flow(value)}"


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, Mapping):
        pairs = (f"{flow(key)}: {flow(inner)}" for key, inner in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    text = str(value)
    if _PLAIN.fullmatch(text):
        return text
    return '"' + visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _need_readable(text: str, graph: Graph) -> None:
    """Written out, a network may pass a limit that its source did not, or hide a name."""
    data = text.encode()
    try:
        if len(data) > limits.FILE_BYTES:
            raise LimitError(f"past the limit of {limits.FILE_BYTES >> 20} MiB for a file")
        read = Spec(document.load(data, "")).graph(Overrides())
    except SpecError as error:
        raise SpecError(f"a spec cannot express this network: {error.problem}") from None
    for node, again in zip(graph.nodes, read.nodes, strict=True):
        if (node.sources, node.shares) != (again.sources, again.shares):
            problem = f"{node.name}: a spec cannot name what it reads, as another name hides it"
            raise SpecError(problem, node.place, "rename one of the two")
    if [one.tensor for one in graph.outputs] != [one.tensor for one in read.outputs]:
        raise SpecError("a spec cannot name an output's layer", fix="rename that layer")


def _todays_figures(report: Report, cases: Sequence[Graph]) -> Iterator[Expectation]:
    """A bound is expected only as a bound, and what is unknown not at all."""

    def each(operator: str, values: Iterable[Any]) -> Condition:
        return Condition("=", tuple(Condition(operator, inf if v is None else v) for v in values))

    for row in report.outputs:
        layer = row.name if len(report.outputs) > 1 else None
        yield Expectation("output", each("=", row.output), "", layer)
        if row.fields and not report.network.rests_on_a_guess(row.tensor):
            for key in ("rf", *["local_rf"] * (row.local_rf != row.rf), "jump", "lookahead"):
                operator = "=" if row.exact else _BOUNDS.get(KEYS[key].bound)
                values = getattr(row, key)
                if operator and (None not in values or (row.exact and key == "rf")):
                    yield Expectation(key, each(operator, values), "", layer)
    # Cases inherit `causal`, so it has to hold in each of them too.
    verdicts = {report.causal}
    for graph in cases:
        with suppress(ShapeError):
            verdicts.add(report_of(graph).causal)
    if verdicts in ({True}, {False}) and not report.layout_choices:
        yield Expectation("causal", Condition("=", report.causal), "")
    yield Expectation("params", Condition("=", report.params), "")


def _condition_text(condition: Any) -> Any:
    if not isinstance(condition, Condition):
        return condition  # a wildcard or a word
    operator, value = condition.operator, condition.value
    if isinstance(value, tuple):
        listed = [_condition_text(entry) for entry in value]
        return listed if operator == "=" else f"{operator} [{', '.join(map(str, listed))}]"
    if isinstance(value, Fraction):
        value = format(Decimal(value.numerator) / value.denominator, "f")
    value = "global" if value == inf else f"{value}ms" if condition.milliseconds else value
    return value if operator == "=" else f"{operator} {value}"


def _as_value(pairs: list[tuple[str, Any]]) -> Any:
    """A mapping, or a list of them where a key has several conditions."""
    return dict(pairs) if len(dict(pairs)) == len(pairs) else [dict([pair]) for pair in pairs]


def _expect_lines(
    expectations: Iterable[Expectation], entries: Entries, indent: str = ""
) -> Iterator[str]:
    by_layer: dict[str | None, list[tuple[str, Any]]] = {}
    for key, condition, _, layer, _ in expectations:
        if layer in entries.by_name:
            layer, entry = entries.by_name[layer]
            entry.mentioned = True
        by_layer.setdefault(layer, []).append((key, _condition_text(condition)))
    if by_layer:
        yield f"{indent}expect:"
    own = by_layer.pop(None, [])
    lead = indent + ("  " if isinstance(_as_value(own), dict) else "  - ")
    yield from (f"{lead}{flow(key)}: {flow(value)}" for key, value in own)
    if by_layer:
        yield f"{lead}layers:"
    for layer, pairs in by_layer.items():
        yield f"{' ' * len(lead)}  {flow(layer)}: {flow(_as_value(pairs))}"


@dataclass
class Entry:
    """One item under `layers`: a layer, or a group of them."""

    name: str  # within its group
    stem: str = ""  # of the name that it would get if it had none
    call: str = ""  # a group has none
    members: Sequence[Entry] = ()
    label: str = ""  # the type of the block that a group stands for
    options: dict[str, Any] = field(default_factory=dict)
    mentioned: bool = False  # by a `from` or an expectation, so that its name must show


class Entries:
    """A graph's layers as entries, with a name or a `from` only where a reader needs one."""

    def __init__(self, graph: Graph, types: Sequence[LayerType]) -> None:
        self.graph, self.types = graph, types
        self.by_name: dict[str, tuple[str, Entry]] = {}  # with the full name that it is written as
        self._calls: dict[Hashable, tuple[str, str]] = {}
        # For each node, the names that stand for it: of the blocks that it ends, then its own.
        self._known_as = {i: [(one.name, Entry(one.name))] for i, one in enumerate(graph.inputs)}
        self._aliases: dict[str, list[Entry]] = {}  # waiting to enter the group of each prefix
        names = Builder(Graph(graph.inputs)).names
        self.top = self._members(tree_of(graph), names)
        self.outputs: dict[str, str] = {}
        if list(graph.outputs) != only_output(names.last):
            self.outputs = {o.name: self._name_for(o.tensor, names) for o in graph.outputs}
            self.top += self._aliases.pop(names.prefix, ())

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

    def _entry(self, name: str, group: Tree, names: Names) -> tuple[str, Entry]:
        own = group.local_name(name).strip()
        while names.is_taken(own):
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
            text = ast.unparse(layer_call(layer, arguments)).replace('"', "'")
            # add, not add()
            self._calls[key] = text.removesuffix("()" * layer.name.islower()), stem_of(layer)
        entry.call, entry.stem = self._calls[key]
        if len(node.sources) > 1:
            entry.options["from"] = [self._reference(source, names) for source in node.sources]
        elif node.sources and node.sources[0] != names.last:
            entry.options["from"] = _one(self._reference(node.sources[0], names))
        if node.shares is not None:
            entry.options["shares"] = self._name_for(TensorId(node.shares), names, of_layer=True)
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

    def _reference(self, source: TensorId, names: Names) -> str:
        """What `from` calls a tensor."""
        if source.node < len(self.graph.inputs) and self.graph.name_of(source) != "input":
            return self._name_for(source, names)
        if source == names.inputs["input"]:
            return "input"
        return "-1" if source == names.last else self._name_for(source, names)

    def _name_for(self, source: TensorId, names: Names, of_layer: bool = False) -> str:
        known, state = self._known_as[source.node], f".{source.state}" * bool(source.state)
        for full, entry in known[-1:] if of_layer else known:
            for scope in _scopes_holding(full, names):
                name = full.removeprefix(scope.prefix) + state
                if not re.fullmatch(r"-\d+", name) and names.resolve(name) == source:
                    entry.mentioned = True
                    return name
        # A nearer name hides it, as a group's `input` hides the network's. An empty group gives
        # it a second name, in the list where its own still holds.
        full = known[-1][0]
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
    plain = listed_in(reference) is None and not document.is_empty(reference)
    return reference if plain else [reference]


def _bare_batch(value: Any) -> Any:
    if isinstance(value, tuple | list) and any(map(holds_batch, value)):
        return tuple(ast.Name(size) if holds_batch(size) else size for size in value)
    return value


def _layer_lines(listed: Sequence[Entry], indent: str = "  ") -> Iterator[str]:
    taken = {entry.name for entry in listed}
    counts: dict[str, int] = {}
    for entry in listed:
        name = {} if _implied(entry, counts, taken) else {"name": entry.name}
        if entry.members:
            label = f"  # {visible(entry.label)}" if entry.label != "block" else ""
            yield f"{indent}- name: {flow(entry.name)}{label}"
            yield from (f"{indent}  {key}: {flow(value)}" for key, value in entry.options.items())
            yield f"{indent}  layers:"
            yield from _layer_lines(entry.members, indent + "    ")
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
