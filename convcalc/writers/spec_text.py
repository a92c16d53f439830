"""A graph as the text of a spec."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from convcalc import limits
from convcalc.api import lower
from convcalc.errors import LimitError, SpecError
from convcalc.graph import Expectation, Graph, Node
from convcalc.layers import BY_NAME
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec import document
from convcalc.readers.spec.reading import Spec
from convcalc.report.report import Report
from convcalc.words import counted
from convcalc.writers.flow import flow
from convcalc.writers.spec_expect import expect_lines, todays_figures
from convcalc.writers.spec_layers import Layers, layer_lines

_FROZEN = (
    "# Captured from a model. The sizes that its forward computed are frozen at this input,",
    "# so for another input convert the model again.",
)
_GUARDED = ("# From a printed model, which omits settings that matter at other inputs than this.",)


def spec_text(
    origin: Origin, overrides: Overrides, graph: Graph, report: Report | None, expect: bool
) -> str:
    settled = report.network.fitted if report else graph.nodes
    layers = Layers(graph, [one.layer for one in settled])
    changed = isinstance(origin, Spec) and origin.is_changed_by(overrides, graph)
    cases = origin.cases() if isinstance(origin, Spec) else []
    kept_cases = [] if changed else [case for case in cases if not case.overrides.vars]
    kept = [] if changed else list(graph.expectations)

    description = origin.fields.get("description") if isinstance(origin, Spec) else None
    doubt = _first_guarded(graph)
    if doubt and report is None:
        problem = f"{doubt.name}: what this text omits matters at some input sizes"
        raise SpecError(problem, doubt.place, "give -i or --size")
    lines = list(_FROZEN if graph.frozen else _GUARDED if doubt else ())
    if changed and (graph.expectations or cases):
        lines.append("# The source's expectations were for other settings, and are left out.")
    elif len(kept_cases) < len(cases):
        lines.append(f"# Left out: {counted(len(cases) - len(kept_cases), 'case')} with `vars`.")
    lines += _key_lines(
        {
            "name": graph.name,
            "description": description,
            **_settings(graph),
            "frozen": graph.frozen or bool(doubt) or None,
        }
    )

    if report and expect:
        stated = {one.key for one in kept if one.layer is None and one.condition.operator == "="}
        kept += [one for one in todays_figures(report) if one.key not in stated]
    ending = list(expect_lines(_renamed(kept, layers)))
    ending += _key_lines({"ignore": _place_silences(graph, layers) or None})
    ending += ["cases:"] * bool(kept_cases)
    for case in kept_cases:
        train = overrides.train if case.overrides.train is None else case.overrides.train
        request = case.overrides._replace(train=train, rate=case.overrides.rate or overrides.rate)
        own, usual = _settings(lower(origin, request)), _settings(graph)
        differing = {key: value or False for key, value in own.items() if value != usual[key]}
        ending += [f"  - name: {flow(case.name)}", *_key_lines(differing, "    ")]
        ending += expect_lines(_renamed(case.expectations, layers), "    ")

    text = "\n".join([*lines, "layers:", *layer_lines(layers.entries), *ending, ""])
    _need_readable(text, graph)
    return text


def _first_guarded(graph: Graph) -> Node | None:
    """A layer whose source added a check on its input, which a spec cannot carry."""
    known = set(map(id, BY_NAME.values()))
    return next(
        (node for node in graph.nodes[graph.layers.start :] if id(node.layer) not in known), None
    )


def _settings(graph: Graph) -> dict[str, Any]:
    given = graph.input
    rate = int(given.rate) if given.rate and given.rate.is_integer() else given.rate
    return {
        "input": given.shape,
        "layout": given.layout,
        "rate": rate,
        "train": graph.train or None,
    }


def _key_lines(fields: dict[str, Any], indent: str = "") -> Iterator[str]:
    return (f"{indent}{key}: {flow(value)}" for key, value in fields.items() if value is not None)


def _renamed(expectations: Sequence[Expectation], layers: Layers) -> Iterator[Expectation]:
    for expectation in expectations:
        if expectation.layer in layers.by_name:
            name, entry = layers.by_name[expectation.layer]
            entry.mentioned = True
            expectation = expectation._replace(layer=name)
        yield expectation


def _place_silences(graph: Graph, layers: Layers) -> list[str]:
    """Put each on its layer or group. Returns the codes that hold everywhere."""
    for code, layer, _ in graph.silences:
        if layer in layers.by_name:
            layers.by_name[layer][1].options.setdefault("ignore", []).append(code)
    return [silence.code for silence in graph.silences if silence.layer is None]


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
