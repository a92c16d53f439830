"""A graph as the text of a spec."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from convcalc import limits
from convcalc.api import lower, report_of
from convcalc.dtypes import DEFAULT, FLOATS
from convcalc.errors import LimitError, SpecError
from convcalc.graph import Graph
from convcalc.layers import BY_NAME
from convcalc.readers.cases import request_for
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec import document
from convcalc.readers.spec.reading import Case, Spec
from convcalc.report.report import Report
from convcalc.words import counted
from convcalc.writers.spec_expectations import expect_value, todays_figures
from convcalc.writers.spec_layers import Entries, layer_lines
from convcalc.writers.yaml_text import yaml_lines

_FROZEN = (
    "Captured from a model. The sizes that its forward computed are frozen at this input,",
    "so for another input convert the model again.",
)
_GUARDED = ("From a printed model, which omits settings that matter at other inputs than this.",)


def spec_text(origin: Origin, overrides: Overrides, graph: Graph, expect: bool) -> str:
    """`graph` is what `origin` gave for the overrides. With `expect`, expect its figures."""
    # A spec can return the state of a recurrent layer, but no other cache.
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
    case_graphs = [lower(origin, request_for(case, overrides)) for case in cases]
    if report and expect:
        stated = {(one.layer, one.key) for one in expected if one.condition.operator == "="}
        today = todays_figures(report, case_graphs)
        expected += [one for one in today if (one.layer, one.key) not in stated]

    entries, settings = Entries(graph, report), _settings(graph)
    opening = {"name": graph.name, "description": description, **settings, "frozen": frozen}
    defaults = {"wrt": graph.inputs[0].name, "train": False, "dtype": DEFAULT, "frozen": False}
    ending = {
        "outputs": entries.outputs,
        "expect": expect_value(expected, entries),
        "ignore": [one.code for one in graph.silences if one.layer is None] or None,
        "cases": [
            {"name": case.name}
            | _differing(
                _settings(own) | {"expect": expect_value(case.expectations, entries)}, settings
            )
            for case, own in zip(cases, case_graphs, strict=True)
        ]
        or None,
    }
    lines = [f"# {comment}" for comment in comments]
    lines += [*yaml_lines(_differing(opening, defaults)), "layers:", *layer_lines(entries.top)]
    text = "\n".join([*lines, *yaml_lines(_differing(ending, {})), ""])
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
    """The comment that says why the spec holds for one input alone. Empty if it holds for any."""
    # A printed model's layer may have a check on its input added, which a spec cannot carry.
    plain = set(map(id, BY_NAME.values()))
    guarded = [node for node in graph.nodes[graph.layers.start :] if id(node.layer) not in plain]
    if guarded and report is None:
        problem = f"{guarded[0].name}: what this text omits matters at some input sizes"
        raise SpecError(problem, guarded[0].place, "give -i or --size")
    return list(_FROZEN if graph.frozen else _GUARDED if guarded else ())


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


def _need_readable(text: str, graph: Graph) -> None:
    """Read the text back: it may pass a limit, or one of its names may hide another."""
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
