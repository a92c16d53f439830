"""From a source and a question to a solution."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from convcalc import limits
from convcalc.analysis.network import Network
from convcalc.api import lower
from convcalc.errors import LimitError, NoInput, Place, SpecError, Unsolved, quoted
from convcalc.graph import Expectation, Graph
from convcalc.readers.opening import open_source
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec.expectations import expectations_of
from convcalc.readers.spec.expression import UNKNOWN
from convcalc.readers.spec.settings import shape_of
from convcalc.report.rows import Values
from convcalc.shapes import N, Shape
from convcalc.solver import ORDINARY, Undecided
from convcalc.solver import largest as growing
from convcalc.solver.conditions import Entangled
from convcalc.solver.following import following
from convcalc.solver.proving import Proof
from convcalc.solver.question import Question, Unsolvable
from convcalc.solver.regions import Point
from convcalc.solver.scanning import scanned
from convcalc.solver.solution import Solution
from convcalc.solver.trials import Trials, open_input_of, working_size
from convcalc.solver.variables import VariableSearch


def solve(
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
    output: Any = None,
    variable: str | None = None,
    expect: Any = None,
    layer: str | None = None,
    within: str | range | None = None,
    largest: str | None = None,
) -> Solution:
    """Which input sizes work, the output's formula, and how to tile.

    The network is given as to `analyze`. `output` narrows the sizes to those that give it. With a
    `variable`, or a `?` in a layer, this finds its smallest value `within` a range that meets
    `expect`. With `largest`, it finds the largest "batch", "size", axis or variable whose costs
    meet `expect`. `layer` is the layer or block that all these speak of. Where there is no answer,
    the result is falsy and its `error` says why.
    """
    origin = open_source(source)
    overrides = Overrides(
        input, size, layout, vars or {}, train, rate, layers, forward or {}, wrt, dtype
    )
    wanted = None if output is None else shape_of(output, {}, "output")
    expectations = expectations_of(expect, {}, layer, Place("--expect"))
    if largest is not None:
        if (variable, output, within) != (None, None, None):
            raise SpecError("--largest takes none of --for, --output and --range")
        return _largest(origin, overrides, largest, expectations)
    if variable is None:
        try:
            graph, given = lowered(origin, overrides)
        except Unsolved:
            pass
        else:
            capped = expectations and all(map(growing.is_limit, expectations))
            if capped and given and N in (graph.input.shape or ()) and not (within or output):
                return _largest(origin, overrides, growing.BATCH, expectations)
            if expectations or within is not None:
                fix = "name a variable with --for, or write ? for a value in a layer"
                fix = "give --largest batch or --largest size, or " * bool(capped) + fix
                raise SpecError("there is nothing to search for", fix=fix)
            return sizes_of(origin, overrides, graph, given, wanted, layer)
    if wanted is not None:
        line = "output=" + ",".join(map(str, ("...", *wanted)))
        expectations += expectations_of(line, {}, layer, Place("--output"))
    return _value(origin, overrides, variable or UNKNOWN, expectations, _range(within), layer)


def _largest(
    origin: Origin, overrides: Overrides, name: str, caps: Sequence[Expectation]
) -> Solution:
    growing.need_limits(caps)
    graph, given = lowered(origin, overrides)
    scale = growing.Scale(origin, overrides, graph, name)
    if not (given or scale.sets_the_size):
        raise NoInput(
            f"the largest {scale.name} depends on the input's size", fix="give -i or --size"
        )
    return growing.largest(
        scale, caps, partial(sizes_of, origin, overrides, graph, False, None, None)
    )


def lowered(origin: Origin, overrides: Overrides) -> tuple[Graph, bool]:
    """The graph, and whether its input is the user's."""
    with suppress(NoInput):
        graph = lower(origin, overrides)
        if graph.input.shape is not None:
            return graph, True
    return lower(origin, overrides._replace(size=ORDINARY)), False


def sizes_of(
    origin: Origin,
    overrides: Overrides,
    graph: Graph,
    given: bool,
    wanted: Shape | None,
    layer: str | None,
) -> Solution:
    assert graph.input.shape is not None
    if missing := [one.name for one in graph.inputs if one.shape is None]:
        problem = f"only {graph.input.name} is solved for, so {missing[0]} needs a shape"
        raise NoInput(problem, fix=f"give -i {missing[0]}=SHAPE")
    opened = open_input_of(graph, graph.input.shape)
    if not opened.axes:
        raise SpecError(
            f"there is no size to solve for: layout {opened.layout or 'none'} has no position axis",
            fix="if one axis is a position, say so with a layout such as NL",
        )
    if given:
        network = Network(graph)
        outputs = () if network.rejection else network.outputs
        if any(network.rests_on_a_guess(output.tensor) for output in outputs):
            raise network.needs_layout("what there is to solve")
    trials = Trials(origin, overrides, graph, opened)
    question = Question(trials, opened.size if given else None, wanted, layer)
    solution = _of_model(question) if graph.frozen else _of_spec(question)
    question.add_ties(solution)
    if solution.error and solution.held:
        solution.error.problem += f" (solved for {solution.wrt}, with the other inputs as given)"
    return solution


def _of_spec(question: Question) -> Solution:
    size = question.trials.input.size
    try:
        with suppress(Entangled):
            return Proof(question, size, equal_sides=False).solved()
        return Proof(question, size, equal_sides=True).solved()
    except Undecided as reason:
        return scanned(question, None, str(reason))


def _of_model(question: Question) -> Solution:
    anchor = working_size(question.trials)
    try:
        if anchor is None:
            raise Undecided("none of the usual sizes works")
        solution = _proven(question, anchor)
    except Undecided as reason:
        solution = scanned(question, anchor, str(reason))
    solution.confirmed = Values(sorted(p for p, fits in question.trials.tried.items() if fits))
    return solution


def _proven(question: Question, anchor: Point) -> Solution:
    """From the recording as it is, or else with its sizes following other tensors."""
    try:
        return Proof(question, anchor, equal_sides=False).solved()
    except Undecided:
        with suppress(Undecided, SpecError):
            if follows := following(question.trials, anchor):
                return Proof(question, anchor, False, follows).solved()
        raise


def _range(within: str | range | None) -> range | None:
    if isinstance(within, str):
        ends = re.fullmatch(r"\s*(-?\d{1,18})\s*(?:\.\.|:)\s*(-?\d{1,18})\s*", within)
        if ends is None:
            raise SpecError(f"cannot read the range {quoted(within)}", fix="write it as 1..64")
        within = range(int(ends[1]), int(ends[2]) + 1)
    if within is not None and not (isinstance(within, range) and within and within.step == 1):
        raise SpecError("the range must rise in steps of one", fix="write it as 1..64")
    if within and within.stop - within.start > limits.SOLVE_RANGE + 1:
        raise LimitError(f"the range is past the limit of {limits.SOLVE_RANGE:,} values")
    return within


def _value(
    origin: Origin,
    overrides: Overrides,
    name: str,
    expectations: Sequence[Expectation],
    values: range | None,
    layer: str | None,
) -> Solution:
    shown = "?" if name == UNKNOWN else name
    if name in overrides.vars:
        raise SpecError(f"{shown} is both set and searched for", fix="leave it out of --set")
    variable = VariableSearch(origin, overrides, name, expectations)
    tried, report, misses, known = variable.smallest(values)
    ends = Values((tried.start, tried.stop - 1))
    if report is None:
        problem = f"no value of {shown} from {ends[0]} to {ends[1]} works: {'; '.join(misses)}"
        fix = f"{known} works: search on with --range {tried.stop}..{known}" if known else None
        return Solution(variable=shown, range=ends, layer=layer, error=Unsolvable(problem, fix=fix))
    solution = Solution(name=report.name, layout=report.layout, layer=layer)
    solution.assumptions = Values(report.network.graph.assumptions)
    report.row(layer)
    # The value stands even if the sizes cannot be solved for.
    with suppress(SpecError):
        found = variable.overrides_at(ends[1])
        solution = sizes_of(origin, found, report.network.graph, not report.rows.open, None, layer)
    return replace(solution, variable=shown, value=ends[1], range=ends, report=report, error=None)
