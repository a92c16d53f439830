"""The figures of `solve` and `stream` for a report, worked out when an expectation asks for one."""

from __future__ import annotations

from math import inf

from convcalc.api import report_of
from convcalc.errors import SpecError, quoted
from convcalc.keys import PLANNED
from convcalc.report.expect import Figure
from convcalc.report.open_input import depends_on_input
from convcalc.report.rows import Figures
from convcalc.report.values import UNPROVEN, Value
from convcalc.solver.solution import Solution
from convcalc.solver.solving import sizes_of
from convcalc.solver.tiling import Tiling

_UNKNOWN = Value(None, UNPROVEN)


def figure(row: Figures, path: str) -> Figure:
    key, _, index = path.partition(".")
    command, layer = PLANNED[key].topic, None if row.kind == "network" else row.name
    if key in ("cache", "delay"):  # a layer's share in the stream of the whole network
        path, layer = f"{key}.{index or layer or ''}", None
    elif index and (command == "stream" or PLANNED[key].kind == "flag"):
        raise SpecError(f"{key} has no entry {quoted(index)}")
    if (command, layer) not in row.rows.plans:
        row.rows.plans[command, layer] = _plan(row, command, layer)
    plan = row.rows.plans[command, layer]
    if command == "solve":
        found = _of_solution(plan, key, index)
        if row.rows.open and key in Tiling._fields and set(plan.tiled_remainder) != {None}:
            raise depends_on_input(key)
    elif plan.error and key != "streams":
        found = Figure(_UNKNOWN, plan.error.problem)
    else:
        found = Figure(Value(plan.get(path)), plan.error.problem if plan.error else "")
    return found._replace(assumptions=plan.assumptions)


def _plan(row: Figures, command: str, layer: str | None) -> object:
    graph, given = row.network.graph, not row.rows.open
    origin, overrides = graph.request
    overrides = overrides._replace(real_values=False)  # so that huge sizes cost no memory
    if command == "solve":
        return sizes_of(origin, overrides, graph, given, None, layer)
    from convcalc.streaming.planning import stream_of  # it imports numpy

    return stream_of(report_of(graph), origin, overrides, layer)


def _of_solution(solution: Solution, key: str, index: str) -> Figure:
    if PLANNED[key].kind == "flag":
        return Figure(*_entry(solution, key, key))
    count = len(solution.axes)
    if index and index not in map(str, range(-count, count)):
        raise SpecError(f"{key} has no entry {quoted(index)}")
    values, reasons = [], []
    for axis in [int(index)] if index else range(count):
        value, reason = _entry(solution, f"{key}.{axis}", key)
        if solution.is_bound(key, axis):
            value, reason = Value(getattr(solution, key)[axis], "≤"), "a shorter one may do"
        elif value.value == inf:
            reason = "there is no largest size" if key == "max_size" else solution.no_halo[axis]
        values.append(value)
        reasons.append(reason)
    return Figure(values[0] if index else values, next(filter(None, reasons), ""))


def _entry(solution: Solution, path: str, key: str) -> tuple[Value, str]:
    """The value, or why it is not known."""
    if solution.error:
        return _UNKNOWN, solution.error.problem
    try:
        value = solution.get(path)
    except SpecError as refusal:
        return _UNKNOWN, "; ".join(filter(None, (refusal.problem, refusal.fix)))
    return Value(inf if value is None and key == "max_size" else value), ""
