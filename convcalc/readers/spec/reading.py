"""A spec: its top-level keys, its variables and its cases."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc import layers, limits
from convcalc.collector import uncollected
from convcalc.dtypes import FLOATS
from convcalc.errors import LimitError, Place, SpecError, quoted, unknown
from convcalc.graph import Expectation, Graph, Output, TensorId, only_output
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec import document, settings
from convcalc.readers.spec.document import Text, place_of, placed
from convcalc.readers.spec.dtypes import floats_of
from convcalc.readers.spec.entries import (
    definitions_of,
    identifier,
    name_of,
    read_entry,
    silences_of,
)
from convcalc.readers.spec.expansion import Expander
from convcalc.readers.spec.expectations import expectations_of
from convcalc.readers.spec.expression import UNKNOWN, Scope, value_of
from convcalc.readers.spec.inputs import declared, inputs_of
from convcalc.shapes import per_sample

VERSION = 1
SETTINGS = ("input", "inputs", "layout", "rate", "train", "dtype", "vars", "forward", "wrt")
SPEC_KEYS = (
    *("version", "$schema", "name", "description", "frozen"),
    *SETTINGS,
    *("blocks", "layers", "outputs", "expect", "ignore", "cases"),
)
CASE_KEYS = ("name", *SETTINGS, "size", "expect", "rejected")


class Case(NamedTuple):
    name: str
    overrides: Overrides
    expectations: Sequence[Expectation]
    place: Place | None


class Spec:
    """A spec that has been parsed, and can be lowered to a graph for any request."""

    def __init__(self, content: Any, file: str | None = None) -> None:
        self.place = Place(file) if file else None
        if isinstance(content, list | tuple):
            content = {"layers": content}
        if not isinstance(content, Mapping):
            problem = "the spec is empty" if document.is_empty(content) else "this is not a spec"
            raise SpecError(
                problem, self.place, "write `input:` and `layers:`, or a list of layers"
            )
        own = {key: value for key, value in content.items() if not str(key).startswith("x-")}
        self.fields = document.keyed(own, SPEC_KEYS, "key")
        version = self.fields.get("version", VERSION)
        if str(version) != str(VERSION):
            problem = f"this release reads specs of version {VERSION}, not {quoted(version)}"
            raise SpecError(problem, place_of(version), "upgrade convcalc")
        self.definitions = definitions_of(self.fields.get("blocks"))

    @property
    def has_input(self) -> bool:
        return not all(document.is_empty(self.fields.get(key)) for key in ("input", "inputs"))

    def need_layers(self) -> None:
        if not document.listed(self.fields.get("layers")):
            fix = "list some under `layers:`, or with -l"
            if self.fields.keys() & {"expect", "cases"}:
                fix += "; a contract is checked with `convcalc check FILE --model MODULE:NAME`"
            raise SpecError("there are no layers", self.place, fix)

    def is_changed_by(self, overrides: Overrides, graph: Graph, but_for_wrt: bool = False) -> bool:
        """Whether the overrides made `graph` another network than the spec's expectations are for.

        An option that repeats the spec changes nothing, and nor does an input where it has none.
        """
        if overrides.layers:
            return True
        scope = self.variables(Overrides())
        own = self.without_layers(Overrides(), scope)
        return (
            scope != self.variables(overrides)
            or (own.wrt != graph.wrt and not but_for_wrt)
            or any(
                mine.layout != given.layout
                or (mine.shape and given.shape not in (mine.shape, per_sample(mine.shape)))
                for mine, given in zip(own.inputs, graph.inputs, strict=False)
            )
        )

    def variables(self, overrides: Overrides) -> dict[str, Any]:
        """The variables' values. Each may use those above it, and then sees their overrides."""
        own = document.mapping(self.fields.get("vars"), "vars")
        scope: dict[str, Any] = {}
        for key, value in {**own, **overrides.vars}.items():
            name = identifier(key, "a variable")
            if name not in own and name != UNKNOWN and not self._lines_use(name, overrides):
                raise unknown("variable", name, map(str, own), place_of(key))
            with settings.at(place_of(value), name):
                scope[name] = value_of(value, scope)
        return scope

    def _lines_use(self, name: str, overrides: Overrides) -> bool:
        """One-line layers need no `vars` for a variable that the request sets."""
        lines = [*document.listed(self.fields.get("layers")), *overrides.layers]
        return any(isinstance(line, str) and re.search(rf"\b{name}\b", line) for line in lines)

    @uncollected()
    def graph(self, overrides: Overrides) -> Graph:
        scope = self.variables(overrides)
        expander = Expander(self.without_layers(overrides, scope), self.definitions, scope)
        expander.sequence(self.fields.get("layers"), scope, self.place)
        outputs = _outputs(self.fields.get("outputs"), expander)
        expander.names.last = outputs[0].tensor
        expander.sequence(_appended(overrides), scope, None)
        graph = expander.dtype.given_to(expander.finished(outputs))
        if not graph.layers:
            self.need_layers()
            raise SpecError("there are no layers: `if` and `repeat` leave none", self.place)
        if "inputs" not in self.fields:
            refuse_unread_inputs(graph)
        frozen = settings.flag_of(self.fields.get("frozen", False), scope, "frozen")
        if frozen and (
            overrides.size or _shapes(graph) != _shapes(self.without_layers(Overrides(), scope))
        ):
            raise SpecError(
                "this spec is frozen: its sizes were recorded from a model, for its own input",
                place_of(self.fields["frozen"]),
                "convert the model again at this size, or remove `frozen` if no size depends on it",
            )
        return graph._replace(
            frozen=frozen,
            expectations=[*expander.expectations, *graph.expectations],
            silences=[*expander.silences, *graph.silences],
        )

    def without_layers(
        self, overrides: Overrides, scope: Scope, parameters: Sequence[str] | None = None
    ) -> Graph:
        """A graph with everything but the layers. Only a model has `parameters`."""
        given = {key: value for key, value in self.fields.items() if not document.is_empty(value)}
        inputs, wrt = inputs_of(given, overrides, scope, parameters)
        forward = {**document.mapping(given.get("forward"), "forward"), **overrides.forward}
        if forward and parameters is None:
            fix = "a spec's variables are `vars`, which --set changes"
            place = place_of(next(iter(forward.values())))
            raise SpecError("only a model's forward takes arguments", place, fix)
        for one in inputs:
            if one.name in forward:
                problem = f"{one.name} is given both as an input and as an argument of forward"
                raise SpecError(problem, place_of(forward[one.name]))
        train = given.get("train", False) if overrides.train is None else overrides.train
        train, forward = settings.flag_of(train, scope, "train"), settings.forward_of(forward)
        dtype = given.get("dtype") if overrides.dtype is None else overrides.dtype
        if dtype is not None:
            dtype = floats_of(dtype)
            inputs = [one._replace(dtype=dtype) if one.dtype in FLOATS else one for one in inputs]
        graph = Graph(inputs, wrt=wrt, forward=forward, train=train, dtype=dtype)
        return self.annotated(graph, scope)

    def annotated(self, graph: Graph, scope: Scope) -> Graph:
        """The graph with the spec's name, and its top-level `expect` and `ignore`."""
        name = self.fields.get("name")
        return graph._replace(
            name=graph.name if document.is_empty(name) else document.text(name, "name"),
            expectations=expectations_of(self.fields.get("expect"), scope, None, self.place),
            silences=silences_of(self.fields.get("ignore"), None, self.place),
        )

    def cases(self) -> list[Case]:
        cases = self.fields.get("cases")
        if isinstance(cases, Mapping):
            raise SpecError("cases must be a list", place_of(cases), "start each case with `- `")
        if len(document.listed(cases)) > limits.CASES:
            raise LimitError(f"past the limit of {limits.CASES:,} cases", place_of(cases))
        return [self._case(case, number) for number, case in enumerate(document.listed(cases), 1)]

    def _case(self, case: Any, number: int) -> Case:
        place = place_of(case, self.place)
        fields = document.keyed(document.mapping(case, "a case", place), CASE_KEYS, "key of a case")
        name = document.text(fields.pop("name", f"case {number}"), "name", place)
        expect = [*document.listed(fields.pop("expect", None))]
        if "rejected" in fields:
            expect.append({"rejected": fields.pop("rejected")})
        fields |= {key: document.mapping(fields.get(key), key) for key in ("vars", "forward")}
        fields["input"] = declared(fields)
        fields.pop("inputs", None)
        overrides = Overrides(**fields)
        return Case(
            name, overrides, expectations_of(expect, self.variables(overrides), None, place), place
        )


class Contract(NamedTuple):
    """A spec with no layers, applied to a model that the command line names."""

    spec: Spec
    model: Origin

    def graph(self, overrides: Overrides) -> Graph:
        fields = self.spec.fields
        for key in ("layers", "blocks", "outputs"):
            if key in fields:
                raise SpecError(
                    f"a contract for --model has no {key} of its own",
                    place_of(fields[key], self.spec.place),
                    "put expectations on named layers and outputs under `expect: layers:`",
                )
        # Of several inputs, one is resized once a first recording has shown its layout.
        several = isinstance(inputs := fields.get("inputs"), Mapping | list) and len(inputs) > 1
        size = None if several else overrides.size
        graph = self.model.graph(overrides._replace(contract=fields, size=size))
        return self.spec.annotated(graph, self.spec.variables(overrides))


def refuse_a_false_start(first: Any, is_key: bool) -> None:
    """Refuse a large file by its first key or layer, before the rest of it is parsed."""
    if not is_key:
        with settings.at(place_of(first)):
            for line in read_entry(first, {}).lines:
                layers.find(line.type)
    elif isinstance(first, str) and first != "<<":
        Spec({first: VERSION if layers.folded(first) == "version" else None})


def model_settings(overrides: Overrides, parameters: Sequence[str]) -> tuple[Graph, Scope]:
    """A model's graph with everything but the layers, and the request's variables.

    `parameters` are the names of the positional parameters of its `forward`. Inputs that are given
    by position take those names, except that a lone one is called `input`.
    """
    if isinstance(overrides.size, Mapping):
        fix = "give the whole shape of each with -i"
        raise SpecError("--size cannot stand for several or named inputs of a model", fix=fix)
    spec = Spec(overrides.contract)
    scope = spec.variables(overrides)
    return spec.without_layers(overrides, scope, parameters), scope


def extended(graph: Graph, overrides: Overrides, scope: Scope) -> Graph:
    """A graph that no spec made, with the request's layers after its first output."""
    expander = Expander(graph, {}, scope)
    expander.sequence(_appended(overrides), scope, None)
    return expander.finished()


def refuse_unread_inputs(graph: Graph) -> None:
    """An input that a request adds and nothing reads is a slip, such as -i given twice."""
    used = graph.last_uses() if len(graph.inputs) > 1 else None
    for index, one in enumerate(graph.inputs):
        if used and TensorId(index) not in used:
            fix = f"leave it out, or read it, as in -l add:from={one.name}"
            raise SpecError(f"no layer reads the input {quoted(one.name)}", fix=fix)


def _appended(overrides: Overrides) -> list[Text]:
    return [placed(line, Place(f"-l #{n}")) for n, line in enumerate(overrides.layers, 1)]


def _shapes(graph: Graph) -> list[Any]:
    return [one.shape for one in graph.inputs]


def _outputs(value: Any, built: Expander) -> list[Output]:
    """From `{audio: mix}`, or from a list, whose outputs are numbered."""
    if document.is_empty(value):
        return only_output(built.names.last)
    outputs: list[Output] = []
    with settings.at(place_of(value)):
        if not isinstance(value, Mapping):
            value = dict(enumerate(settings.items_of(value)))
        if not 0 < len(value) <= limits.OUTPUTS:
            problem = f"outputs must name 1 to {limits.OUTPUTS:,} layers"
            raise SpecError(problem, fix="leave it out for the last layer")
        for name, reference in value.items():
            with settings.at(place_of(reference)):
                tensor = built.resolve(document.text(reference, "an output"))
                node = built.nodes[tensor.node]
                if tensor.state and tensor.state not in node.layer.states:
                    raise SpecError(f"{node.name} has no state {quoted(tensor.state)}")
            # A state is an output like any other unless it comes after a sequence.
            is_state = bool(tensor.state and outputs and not outputs[0].tensor.state)
            outputs.append(Output(name_of(name), tensor, is_state))
    return outputs
