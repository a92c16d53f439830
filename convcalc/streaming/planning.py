"""From a source to the plan for streaming it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from math import inf
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.analysis.lint.leak_fixes import advice_for
from convcalc.analysis.memory import float_dtype
from convcalc.analysis.network import Network
from convcalc.api import report_of
from convcalc.dtypes import ITEMSIZES
from convcalc.errors import LimitError, SpecError
from convcalc.graph import Graph, TensorId, only_output
from convcalc.readers.opening import open_source
from convcalc.readers.origin import Origin, Overrides
from convcalc.report.report import Report
from convcalc.shapes import Shape, elements, with_axis
from convcalc.solver.question import Unsolvable
from convcalc.solver.solving import lowered
from convcalc.solver.trials import OpenInput, Trials, open_input_of, working_size
from convcalc.streaming import lengths
from convcalc.streaming.plan import Kept, Stream
from convcalc.streaming.schedule import Schedule, Wait, is_attention
from convcalc.streaming.steady import CannotStream, Steady, TooShort, need_same_stream, steady_state

_LONGER = (1, 4)  # the lengths to try, as multiples of the one that should be enough


def stream(
    source: Any,
    input: Any = None,
    *,
    size: Any = None,
    layout: Any = None,
    vars: Mapping[str, Any] | None = None,
    train: bool | None = None,
    rate: Any = None,
    layers: Sequence[str] = (),
    forward: Mapping[str, Any] | None = None,
    wrt: str | int | None = None,
    dtype: Any = None,
    layer: str | None = None,
) -> Stream:
    """What each layer must keep between chunks, the size of a chunk, and the latency.

    The network is given as to `analyze`. With `layer`, only the layers up to that one are streamed.
    Where the network cannot stream, the result is falsy and its `error` names the layer.
    """
    origin = open_source(source)
    overrides = Overrides(
        input, size, layout, vars or {}, train, rate, layers, forward or {}, wrt, dtype
    )
    return stream_of(report_of(_with_an_input(origin, overrides)), origin, overrides, layer)


def _with_an_input(origin: Origin, overrides: Overrides) -> Graph:
    """The graph on the user's input, or else on one that fits."""
    graph, given = lowered(origin, overrides)
    if given or len(graph.inputs) > 1:
        return graph
    trials = Trials(origin, overrides, graph, open_input_of(graph, graph.input.shape or ()))
    size = working_size(trials)
    return trials.graph(size) if size else graph


def stream_of(report: Report, origin: Origin, overrides: Overrides, layer: str | None) -> Stream:
    """`report` is that of `origin` under `overrides`."""
    network = report.network
    if layer is not None:  # the layers behind it may take only one length
        tensor = report[layer].tensor
        _leading(network, [tensor])  # a guessed layout is refused before it is made explicit
        origin, graph = _UpTo(origin, tensor), _up_to(network.graph, tensor)
        layouts = zip(graph.inputs, network.layouts, strict=True)
        inputs = [one._replace(layout=one.layout or letters) for one, letters in layouts]
        network = Network(graph._replace(inputs=inputs))
    network = _leading(network, [output.tensor for output in network.outputs])
    plan = Stream(report.name, network.graph.input.name, layer, network.rate)
    overrides = overrides._replace(wrt=network.graph.wrt)
    trials = Trials(origin, overrides, network.graph, OpenInput(network.input, network.layout))
    sizes = lengths.Lengths(network, _streamed(network), trials)
    refusal: CannotStream | None = None
    for times in _LONGER:
        _need_room(sizes.network, times * sizes.least)
        if (pair := sizes.pair(times * sizes.least)) is None:
            break
        try:
            if layer is not None:  # the graph was cut at an index, which must mean the same layer
                lengths.need_same_layers(sizes.network, pair[0])
            return _planned(plan, sizes, *pair)
        except limits.Exhausted:
            raise LimitError("the field is too long to plan a stream for") from None
        except CannotStream as why:
            refusal, network = why, pair[1]
            if not isinstance(why, TooShort):
                break
    return _refused(plan, network, refusal or sizes.why_none_fits())


def _need_room(network: Network, length: int) -> None:
    layers = len(network.graph.layers)
    if layers * length > limits.STREAM_STEPS:
        raise LimitError(
            f"planning this stream takes {layers:,} layers over {length:,} steps, which is past"
            f" the limit of {limits.STREAM_STEPS:,} in all",
            fix="plan the first part of it with --layer",
        )


def _streamed(network: Network) -> list[TensorId]:
    """The outputs that read a series, except those that only hand a state to the next call."""
    series = {each.graph.wrt for each in network.series}
    states = [each.input for each in network.by_input if each.is_state]
    first, *others = (output.tensor for output in network.outputs)
    tensors = [first, *(t for t in others if network.tensor(t).shape not in states)]
    return [t for t in tensors if any(network.by_input[i].reads.depends(t) for i in series)]


def _refused(plan: Stream, network: Network, why: CannotStream) -> Stream:
    if why.node is None and isinstance(why, TooShort):
        problem = f"cannot tell whether it streams: {why.reason}"
        raise SpecError(problem, fix="give a longer input, if it takes one")
    if why.node is None:
        return replace(plan, error=Unsolvable(f"cannot stream: {why.reason}", fix=why.fix))
    node, kind = network.graph.nodes[why.node], network.fitted[why.node].layer.name
    problem = f"cannot stream {node.name} ({kind}): {why.reason}"
    error = Unsolvable(problem, node.place, "; or ".join(_fixes(network, why.node)) or None)
    return replace(plan, blocked_by=node.name, error=error)


def _fixes(network: Network, index: int) -> Iterator[str]:
    graph, time, made = network.graph, network.time or 0, TensorId(index)
    sources = list(filter(network.reads.depends, graph.nodes[index].sources))
    for other in network.series if not sources else ():
        if other.reads.depends(made):
            name, letters = other.graph.input.name, re.sub("[^N]", "C", other.layout)
            yield f"if {name} is given whole at the start, say so with --layout {name}={letters}"
    if sources and network.fields(made)[time].lookahead is None:
        yield from filter(None, advice_for(network, made, inf)[1:])
    last = network.reads.last_with_axis(sources[0], time) if sources else None
    if last and last.node in graph.layers:
        yield f"stream the layers before it with --layer {graph.name_of(last)}"


class _UpTo(NamedTuple):
    """A source without its layers behind one tensor."""

    origin: Origin
    tensor: TensorId

    def graph(self, overrides: Overrides) -> Graph:
        return _up_to(self.origin.graph(overrides), self.tensor)


def _up_to(graph: Graph, tensor: TensorId) -> Graph:
    return graph._replace(nodes=graph.nodes[: tensor.node + 1], outputs=only_output(tensor))


def _leading(network: Network, targets: Sequence[TensorId]) -> Network:
    """The series in whose steps the figures are counted. Refuses one that rests on a guess."""
    series = [each for each in network.series if any(map(each.reads.depends, targets))]
    if not series:
        fix = "if one axis is time, say so with a layout such as NCT"
        raise SpecError("there is nothing to stream: the output reads no series", fix=fix)
    for each in series:
        if each.readings and (each.series_axis is None or any(map(each.rests_on_a_guess, targets))):
            raise each.needs_layout("how to stream")
        for target in targets:
            if doubt := each.fields(target)[each.time or 0].doubt:
                node = network.graph.nodes[doubt.node]
                problem = f"cannot tell whether it streams: at {node.name}, {doubt.reason}"
                raise SpecError(problem, node.place, "ask about an earlier layer with --layer")
    return network if network in series else series[0]


def _planned(plan: Stream, sizes: lengths.Lengths, *pair: Network) -> Stream:
    """From the network on a shorter and a longer input. Raises CannotStream."""
    lengths.need_same_layers(*pair)
    short, long = (Schedule(network, _streamed(network)) for network in pair)
    assumed = chain(lengths.assumptions(pair[0], long), sizes.by_remainder(pair[0], long.nodes))
    try:
        steady, other = (steady_state(one, sizes.period) for one in (long, short))
    except TooShort as why:
        if why.node is None:
            list(assumed)  # these checks may raise a refusal that names the layer
        raise
    assumptions = [*long.network.graph.assumptions, *assumed]
    need_same_stream(short, long, other, steady)
    layers, inputs = list(_layers(long, steady)), enumerate(long.network.graph.inputs)
    return replace(
        plan,
        chunk=steady.chunk,
        lookahead=steady.lookahead,
        latency=steady.chunk + steady.lookahead,
        first_chunk=steady.first_chunk,
        start_lookahead=steady.first_chunk - steady.chunk,
        chunks={one.name: n for index, one in inputs if (n := steady.steps.get(TensorId(index)))},
        state_bytes=sum(layer.state_bytes for layer in layers),
        listed_at=long.length if sizes.listed else None,
        assumptions=assumptions,
        layers=layers,
    )


def _layers(schedule: Schedule, steady: Steady) -> Iterator[Kept]:
    network, graph = schedule.network, schedule.network.graph
    for index, group in groupby(schedule.waits, lambda wait: wait.node):
        waits = list({wait.source: wait for wait in group}.values())
        fitted, made = network.fitted[index], TensorId(index)
        attends = is_attention(fitted)
        # The first operand of a product holds the queries, which only ever wait for their keys.
        product = attends or fitted.function.name == "matmul"
        queries = graph.nodes[index].sources[0]
        held = [w.source for w in waits if waits[1:] and (w.source == queries or not product)]
        kept = {wait.source: steady.kept[index, wait.source] for wait in waits}
        state: dict[str, Shape] = {}
        if index in schedule.carrying:
            running = with_axis(fitted.output.shape, schedule.carrying[index], 1)
            state = {name: one.shape for name, one in fitted.states.items()} or {"running": running}
        copies = 2 if attends and len(waits) == 1 else 1  # keys and values, made inside the layer
        values = sum(kept[w.source] * copies * _step_size(network, w) for w in waits)
        values += sum(map(elements, state.values()))
        yield Kept(
            graph.nodes[index].name,
            fitted.layer.name,
            steady.steps.get(made, 0),
            max((steps for source, steps in kept.items() if source not in held), default=0),
            max(steady.firsts.get((index, source), 0) for source in kept),
            {graph.name_of(source): kept[source] for source in held if kept[source]},
            state,
            inf if values == inf else round(values * ITEMSIZES[float_dtype(graph)]),
            product,
        )


def _step_size(network: Network, wait: Wait) -> float:
    return elements(network.tensor(wait.source).shape) / len(wait.ready)
