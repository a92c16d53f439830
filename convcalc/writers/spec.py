"""A graph as the text of a spec."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from math import inf
from typing import Any

from convcalc import limits
from convcalc.api import lower, report_of
from convcalc.dtypes import DEFAULT, FLOATS
from convcalc.errors import LimitError, ShapeError, SpecError
from convcalc.graph import Condition, Expectation, Graph, TensorId, only_output
from convcalc.graph.builder import Builder, Names, numbered, stem_of
from convcalc.graph.tree import Tree, tree_of
from convcalc.keys import KEYS
from convcalc.layers import BY_NAME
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
    "Captured from a model. The sizes that its forward computed are frozen at this input,",
    "so for another input convert the model again.",
)
_GUARDED = ("From a printed model, which omits settings that matter at other inputs than this.",)
_ONE_LINE_EACH = ("inputs", "outputs", "expect", "layers", "cases")


def spec_text(origin: Origin, overrides: Overrides, graph: Graph, expect: bool) -> str:
    """`graph` is the origin's for the overrides. With `expect`, today's figures are expected."""
    # Of all states, a spec can only return those of a recurrent layer.
    caches = [one for one in graph.outputs if one.is_state and not one.tensor.state]
    graph = graph._replace(outputs=[one for one in graph.outputs if one not in caches])
    # A spec may leave its input to the command line.
    report = report_of(graph) if expect or all(i.shape is not None for i in graph.inputs) else None
    comments = _why_frozen(graph, report)
    frozen = bool(comments)
    if caches:
        comments.append(f"Left out: {counted(len(caches), 'cache')} that the model returns.")

    expected, cases, description = list(graph.expectations), list[Case](), None
    if isinstance(origin, Spec):
        description, cases = origin.fields.get("description"), origin.cases()
        if (expected or cases) and origin.is_changed_by(overrides, graph):
            expected, cases = [], []
            comments.append("The source's expectations were for other settings, and are left out.")
        elif left_out := sum(bool(case.overrides.vars) for case in cases):
            cases = [case for case in cases if not case.overrides.vars]
            comments.append(f"Left out: {counted(left_out, 'case')} with `vars`.")
    case_graphs = [_graph_of(case, origin, overrides) for case in cases]
    if report and expect:
        stated = {(one.layer, one.key) for one in expected if one.condition.operator == "="}
        today = _todays_figures(report, case_graphs)
        expected += [one for one in today if (one.layer, one.key) not in stated]

    entries, settings = Entries(graph, report), _settings(graph)
    opening = {"name": graph.name, "description": description, **settings, "frozen": frozen}
    defaults = {"wrt": graph.inputs[0].name, "train": False, "dtype": DEFAULT, "frozen": False}
    ending = {
        "outputs": entries.outputs,
        "expect": _expect(expected, entries),
        "ignore": [one.code for one in graph.silences if one.layer is None] or None,
        "cases": [
            {"name": case.name}
            | _differing(_settings(own) | {"expect": _expect(case.expectations, entries)}, settings)
            for case, own in zip(cases, case_graphs, strict=True)
        ]
        or None,
    }
    lines = [f"# {comment}" for comment in comments]
    lines += [*_yaml_lines(_differing(opening, defaults)), "layers:", *_layer_lines(entries.top)]
    text = "\n".join([*lines, *_yaml_lines(_differing(ending, {})), ""])
    _need_readable(text, graph)
    return text


def as_json(text: str) -> str:
    """The spec that `spec_text` wrote, with its opening comments under `x-notes`."""

    def typed(value: Any) -> Any:
        # YAML's own types would turn the name of the layer 1.10 into 1.1.
        if isinstance(value, Mapping):
            return {key: typed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [typed(inner) for inner in value]
        return json.loads(value) if re.fullmatch("true|false|0|-?[1-9][0-9]*", value) else value

    notes = [line[2:] for line in text.splitlines() if line.startswith("# ")]
    content = ({"x-notes": notes} if notes else {}) | typed(
        document.load(text.encode(), "the spec")
    )
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _why_frozen(graph: Graph, report: Report | None) -> list[str]:
    """The comment of a spec that holds for one input alone."""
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
    return lower(
        origin,
        own._replace(
            train=train, rate=own.rate or overrides.rate, dtype=own.dtype or overrides.dtype
        ),
    )


def _settings(graph: Graph) -> dict[str, Any]:
    """The keys that a spec and a case have in common."""
    inputs, beside = {}, {}
    for one in graph.inputs:
        rate = int(one.rate) if one.rate and one.rate.is_integer() else one.rate
        fields = {"shape": one.shape, "dtype": one.dtype, "layout": one.layout, "rate": rate}
        if len(graph.inputs) == 1:
            beside = {key: fields.pop(key) for key in ("layout", "rate")}
        fields = _differing(fields, {})
        inputs[one.name] = one.shape if list(fields) == ["shape"] else fields
    given = _differing(inputs, {"input": {}}) if list(inputs) == ["input"] else {"inputs": inputs}
    return {
        **given,
        **beside,
        "wrt": graph.input.name,
        "train": graph.train,
        "dtype": graph.dtype if graph.dtype in FLOATS else None,
    }


def _differing(fields: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, usual.get(key))}


def _yaml_lines(fields: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in fields.items():
        if key in _ONE_LINE_EACH and value and isinstance(value, dict):
            yield from (f"{indent}{key}:", *_yaml_lines(value, indent + "  "))
        elif key in _ONE_LINE_EACH and isinstance(value, list):
            yield f"{indent}{key}:"
            for item in value:
                first, *others = _yaml_lines(item, indent + "    ")
                yield from (f"{indent}  - {first.lstrip()}", *others)
        else:
            yield f"{indent}{_flow(key)}: {_flow(value)}"


def _flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, Mapping):
        pairs = (f"{_flow(key)}: {_flow(inner)}" for key, inner in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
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
        listed = tuple(map(_condition_text, value))
        return listed if operator == "=" else f"{operator} [{', '.join(map(str, listed))}]"
    if isinstance(value, Fraction):
        value = format(Decimal(value.numerator) / value.denominator, "f")
    value = "global" if value == inf else f"{value}ms" if condition.milliseconds else value
    return value if operator == "=" else f"{operator} {value}"


def _expect(expectations: Iterable[Expectation], entries: Entries) -> Any:
    """The value of `expect`. The layers that it speaks of will show their names."""

    def mapping(pairs: list[tuple[str, Any]]) -> Any:
        """Or a list of mappings, where a key has several conditions."""
        return dict(pairs) if len(dict(pairs)) == len(pairs) else [dict([pair]) for pair in pairs]

    by_layer: dict[str | None, list[tuple[str, Any]]] = {}
    for key, condition, _, layer, _ in expectations:
        if layer in entries.by_name:
            entries.by_name[layer].mentioned = True
            layer = entries.by_name[layer].full_name
        by_layer.setdefault(layer, []).append((key, _condition_text(condition)))
    own = by_layer.pop(None, [])
    layers = {layer: mapping(pairs) for layer, pairs in by_layer.items()}
    return mapping([*own, ("layers", layers)] if layers else own) or None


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
        # A nearer name hides it, as a group's `input` hides the network's. An empty group gives
        # it a second name, in the list where its own still holds.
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
            yield f"{indent}- name: {_flow(entry.name)}{label}"
            yield from (f"{indent}  {key}: {_flow(value)}" for key, value in entry.options.items())
            yield f"{indent}  layers:"
            yield from _layer_lines(entry.members, indent + "    ")
        elif name or entry.options:
            body: dict[str, Any] = {"type": entry.call} if entry.call else {"layers": []}
            yield f"{indent}- {_flow({**name, **body, **entry.options})}"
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
