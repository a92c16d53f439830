"""A spec: its top-level keys, its variables and its cases."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.errors import LimitError, Place, SpecError, quoted, unknown
from convcalc.graph import Expectation, Graph, Input, TensorId, only_output
from convcalc.readers.origin import Overrides
from convcalc.readers.spec import document, settings
from convcalc.readers.spec.blocks import definitions_of, identifier
from convcalc.readers.spec.document import Text, place_of
from convcalc.readers.spec.entries import silences_of
from convcalc.readers.spec.expansion import Expander
from convcalc.readers.spec.expectations import expectations_of
from convcalc.readers.spec.expression import UNKNOWN, Scope, value_of
from convcalc.shapes import per_sample

VERSION = 1
SETTINGS = ("input", "layout", "rate", "train", "vars")
SPEC_KEYS = (
    *("version", "$schema", "name", "description", "frozen"),
    *SETTINGS,
    *("blocks", "layers", "expect", "ignore", "cases"),
)
CASE_KEYS = ("name", *SETTINGS, "size", "expect", "rejected")


class Case(NamedTuple):
    name: str
    overrides: Overrides
    expectations: Sequence[Expectation]
    place: Place | None


class Spec:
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
        return not document.is_empty(self.fields.get("input"))

    def need_layers(self) -> None:
        if not document.listed(self.fields.get("layers")):
            fix = "list some under `layers:`, or with -l"
            if self.fields.keys() & {"expect", "cases"}:
                fix += "; a contract is checked with `convcalc check FILE --model MODULE:NAME`"
            raise SpecError("there are no layers", self.place, fix)

    def is_changed_by(self, overrides: Overrides, graph: Graph) -> bool:
        """Whether `graph`, lowered with the overrides, is not what the expectations speak of.

        An option that repeats the spec changes nothing, and nor does an input where it has none.
        """
        if overrides.layers:
            return True
        scope = self.variables(Overrides())
        own, given = self.around(Overrides(), scope).input, graph.input
        return (
            scope != self.variables(overrides)
            or own.layout != given.layout
            or (own.shape is not None and given.shape not in (own.shape, per_sample(own.shape)))
        )

    def variables(self, overrides: Overrides) -> dict[str, Any]:
        """Each may use those above it, so an override carries on into them."""
        declared = document.mapping(self.fields.get("vars"), "vars")
        scope: dict[str, Any] = {}
        for key, value in {**declared, **overrides.vars}.items():
            name = identifier(key, "a variable")
            appended = name == UNKNOWN or re.search(rf"\b{name}\b", " ".join(overrides.layers))
            if name not in declared and not appended:
                raise unknown("variable", name, map(str, declared), place_of(key))
            with settings.at(place_of(value), name):
                scope[name] = value_of(value, scope)
        return scope

    def graph(self, overrides: Overrides) -> Graph:
        scope = self.variables(overrides)
        graph = self.around(overrides, scope)
        expander = Expander(graph.inputs, self.definitions, scope)
        expander.sequence(self.fields.get("layers"), expander.top, scope, self.place)
        expander.sequence(flagged(overrides.layers), expander.top, scope, None)
        if len(expander.nodes) == len(graph.inputs):
            self.need_layers()
            raise SpecError("there are no layers: `if` and `repeat` leave none", self.place)
        frozen = settings.flag_of(self.fields.get("frozen", False), scope, "frozen")
        if frozen and (
            overrides.size or graph.input.shape != self.around(Overrides(), scope).input.shape
        ):
            raise SpecError(
                "this spec is frozen: its sizes were recorded from a model, for its own input",
                place_of(self.fields["frozen"]),
                "convert the model again at this size, or remove `frozen` if no size depends on it",
            )
        return graph._replace(
            nodes=expander.nodes,
            blocks=expander.blocks,
            outputs=only_output(expander.top.last),
            frozen=frozen,
            expectations=[*expander.expectations, *graph.expectations],
            silences=[*expander.silences, *graph.silences],
        )

    def around(self, overrides: Overrides, scope: Scope) -> Graph:
        """A graph with everything but the layers."""
        given = {key: value for key, value in self.fields.items() if not document.is_empty(value)}
        given |= {key: value for key, value in overrides._asdict().items() if value is not None}
        only = Input(
            shape=settings.shape_of(given["input"], scope) if "input" in given else None,
            layout=settings.layout_of(given["layout"]) if "layout" in given else None,
            rate=settings.rate_of(given["rate"], scope) if "rate" in given else None,
        )
        return Graph(
            inputs=[only],
            name=document.text(given["name"], "name") if "name" in given else None,
            train=settings.flag_of(given.get("train", False), scope, "train"),
            expectations=expectations_of(given.get("expect"), scope, None, self.place),
            silences=silences_of(given.get("ignore"), None, self.place),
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
        overrides = Overrides(vars=document.mapping(fields.pop("vars", None), "vars"), **fields)
        return Case(
            name, overrides, expectations_of(expect, self.variables(overrides), None, place), place
        )


def flagged(lines: Sequence[str]) -> list[Text]:
    texts = [Text(line) for line in lines]
    for number, text in enumerate(texts, 1):
        text.place = Place(f"-l #{number}")
    return texts


def extended(graph: Graph, overrides: Overrides, scope: Scope) -> Graph:
    """A graph that no spec made, with the request's one-line layers appended."""
    expander = Expander(graph.inputs, {}, scope)
    expander.nodes, expander.blocks = list(graph.nodes), list(graph.blocks)
    names = expander.top
    for index in graph.layers:
        names.made(graph.nodes[index].name, TensorId(index))
    names.everywhere.update({block.name: block.output for block in graph.blocks})
    names.last = graph.output
    expander.sequence(flagged(overrides.layers), names, scope, None)
    return graph._replace(
        nodes=expander.nodes, blocks=expander.blocks, outputs=only_output(names.last)
    )
