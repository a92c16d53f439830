"""The lines under the table, which sum up the whole network or the row that was asked about."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.output import figures
from convcalc.output.outline import LISTED_STATES
from convcalc.report.report import Row
from convcalc.report.values import field_value
from convcalc.shapes import N, shape_text
from convcalc.words import bytes_text, counted, in_words

_LISTED_LEAKS = 3
_OPEN_VERDICT = "depends on the input's size"


def ignores_input(row: Row) -> bool:
    """Whether there are several inputs, and the row does not read the one of `--wrt`."""
    return len(row.network.graph.inputs) > 1 and not row.network.reads.depends(row.tensor)


def unread_input(network: Network, tensor: TensorId, name: str) -> str | None:
    """As `ignores_input`, but a sentence that names the inputs which the tensor does read."""
    if len(network.graph.inputs) == 1 or network.reads.depends(tensor):
        return None
    read = [each.graph.input.name for each in network.by_input if each.reads.depends(tensor)]
    instead = f"; it reads {in_words(read)}, as --wrt {read[0]} shows" if read else ""
    return f"{name} does not read {network.graph.input.name}{instead}"


def layout_note(network: Network) -> str:
    of = f" for {network.graph.input.name}" if len(network.graph.inputs) > 1 else ""
    options = " or ".join(f"--layout {option}" for option in network.layout_options)
    return f"{network.layout}{of} is a guess, and these figures depend on it: give {options}"


def summary(row: Row, table: Sequence[Row] = ()) -> Iterator[tuple[str, str]]:
    """Each line with its label. `table` has the rows that are printed above it."""
    network = row.network
    several_inputs = len(network.graph.inputs) > 1
    yield from _open_input(row)
    if several_inputs:
        yield from (
            ("Inputs", _input(each, network.series, each is network)) for each in network.by_input
        )
    if row.kind == "network" and (several_inputs or len(network.outputs) > 1):
        yield from _several(row)
    else:
        yield from _single(row)
    yield from _leak_through_mask(row)
    if not row.rows.open and any(one.listed for one in (row, *table)):
        yield "Listed", "the field figures hold for this input size alone"
    guessing = row.guessing
    if guessing and (
        _has_time(guessing) or any(guessing.rests_on_a_guess(one) for _, one in row.covered)
    ):
        yield "Layout", layout_note(guessing)
    if doubt := row.doubt:
        yield "Bound", f"not exact from {network.graph.nodes[doubt.node].name} on: {doubt.reason}"
    if row.rows.open:
        yield from _open_cost(row, table)
        return
    each = " a sample" if any(N in (one.shape or ()) for one in row.inputs) else ""
    macs = ("" if row.macs_exact else "≥") + counted(row.macs, "MAC")
    yield "Cost", f"{counted(row.params, 'parameter')}, {macs}{each}"
    yield "Memory", _memory(row, each)


def _memory(row: Row, each: str) -> str:
    peak = ("" if row.peak_exact else "≥") + bytes_text(row.peak_bytes)
    saved = ("" if row.saved_exact else "≥") + bytes_text(row.saved_bytes)
    weights = f"{bytes_text(row.weight_bytes)} of {row.dtype} weights"
    return f"{weights}, {peak} peak in inference, {saved} saved for backward{each}"


def _open_input(row: Row) -> Iterator[tuple[str, str]]:
    if known := row.rows.open:
        letters: dict[str, list[str]] = {}
        for letter, rule in known.rules.items():
            letters.setdefault(rule, []).append(letter)
        letters.pop("any size from 1", None)
        rules = [f"{in_words(some)}: {rule}" for rule, some in letters.items()]
        rules += ["`convcalc solve` lists other sizes that work"] * known.has_other_sizes
        shape = figures.sizes_text(row.inputs[0].shape or ())
        yield "Input", "; ".join([f"none was given, so it is taken as {shape}", *rules])


def _open_cost(row: Row, table: Sequence[Row]) -> Iterator[tuple[str, str]]:
    if row.lacks("params"):
        yield "Cost", "the parameters and the MACs depend on the input: give -i or --size"
    else:
        yield "Cost", f"{counted(row.params, 'parameter')}; for MACs, give -i or --size"
    keys = ["rf", "jump", "params", *["lookahead"] * _has_time(row.network)]
    if any(one.lacks(key) for one in (row, *table) for key in keys):
        yield figures.OPEN, "marks a figure that depends on the input"


def _leak_through_mask(row: Row) -> Iterator[tuple[str, str]]:
    """A mask is usually there to make a network causal, so its leak is shown unasked."""
    for network, tensor in row.timed:
        leaks = _has_time(network) and network.causal(tensor) is False
        if leaks and not row.rows.open and network.reads.is_listed(tensor):
            from convcalc.analysis.lint.leaks import find_leak

            if (leak := find_leak(network, tensor)) and leak.mask is not None:
                node = network.graph.nodes[leak.node]
                place = f" ({node.place})" if node.place else ""
                yield "Leak", f"at {node.name}{place}: {leak.witness}"
                yield "Leak", f"fix: {leak.fix}"
                return


def _input(network: Network, series: Sequence[Network], chosen: bool) -> str:
    own = (each for each in series if each.input_id == network.input_id)
    timed = next(filter(_has_time, own), None)
    time = f"time is {_time_axis(timed)}" if timed else "no time axis"
    mark = "; the fields are with respect to it" if chosen else ""
    return f"{network.graph.input.name} {shape_text(network.input)}, {time}{mark}"


def _single(row: Row) -> Iterator[tuple[str, str]]:
    where = f" at {row.name}" if row.kind != "network" else ""
    yield "Output", figures.sizes_text(row.output) + where
    yield from _states(row)
    if row.fields:
        yield "Field", _field(row)
    if any(each is not row.network for each in row.network.series):
        yield "Causal", _causality(row)
        yield from (("Time", line) for line in (_durations(row) if row.fields else ()))
    elif _has_time(row.network) and not ignores_input(row):
        answers = {True: "yes", False: "no", None: "not proven"}
        answer = _OPEN_VERDICT if row.lacks("causal") else answers[row.causal]
        along = f"along input {_time_axis(row.network)}{_causal_up_to(row)}"
        yield "Causal", f"{answer} {along}, {_lookahead(row)}{_stamping([row])}"
        yield from (("Time", line) for line in _durations(row))


def _several(report: Row) -> Iterator[tuple[str, str]]:
    timed = _has_time(report.network)
    for row in report.outputs:
        line = f"{str(row.name).removeprefix('outputs.')}: {figures.sizes_text(row.output)}"
        if row.fields:
            line += f", {'' if ignores_input(row) else 'field '}{_field(row)}"
        if timed and not ignores_input(row):
            line += f", {_lookahead(row)}" + ((last := _causal_up_to(row)) and f", causal{last}")
        yield "Outputs", line
    yield from _states(report)
    reading = [row for row in report.outputs if timed and not ignores_input(row)]
    if any(map(_has_time, report.network.series)):
        yield "Causal", _causality(report) + _stamping(reading)
    for row in reading:
        yield from (("Time", f"{row.name}: {line}") for line in _durations(row))


def _states(row: Row) -> Iterator[tuple[str, str]]:
    states = [
        f"outputs.{one.name} ({figures.sizes_text(row.rows.shape(one.tensor))})"
        for one in row.returned
        if one.is_state
    ]
    if more := len(states[LISTED_STATES:]):
        states[LISTED_STATES:] = [f"{more:,} more, which --format json lists"]
    if states:
        yield "States", in_words(states)


def _field(row: Row) -> str:
    if ignores_input(row):
        return f"does not read {row.network.graph.input.name}"
    field = figures.field_text(row, shorten=False)
    mixed = f" from {row.global_from}" if not row.lacks("global_from") and row.global_from else ""
    jump = figures.OPEN if row.lacks("jump") else figures.jump_text(row.fields, shorten=False)
    return f"{field}{mixed}, jump {jump}"


def _causality(row: Row) -> str:
    """The verdict along every series, with the outputs that leak or may leak."""
    if row.lacks("causal"):
        return _OPEN_VERDICT
    leaks, unproven, series = [], [], row.network.series
    outputs = row.outputs if row.kind == "network" else [row]
    for network, output in product(series, outputs):
        name, causal = network.graph.input.name, network.causal(output.tensor)
        if causal is None:
            unproven.append(f"{output.name} along {name}")
        elif not causal:
            ahead = network.fields(output.tensor)[network.time or 0].lookahead
            reach = f"{counted(ahead, 'step')} ahead" if ahead else "ahead without limit"
            leaks.append(f"{output.name} reads {name} {'ahead' if row.rows.open else reach}")
    names = [network.graph.input.name for network in series]
    single = len(row.network.graph.inputs) == 1
    along = f"along input {_time_axis(series[0])}" if single else f"along {in_words(names)}"
    if not (found := leaks or unproven):
        return f"yes for every output, {along}" if row.kind == "network" else f"yes {along}"
    if more := len(found[_LISTED_LEAKS:]):
        found[_LISTED_LEAKS:] = [f"{more:,} more"]
    verdict = "no" if leaks else "not proven"
    return f"{verdict}{f' {along}' if single else ''}: {in_words(found)}"


def _has_time(network: Network) -> bool:
    """Images have a first axis too, but nobody asks whether they are causal along it."""
    return network.series_axis is not None


def _time_axis(network: Network) -> str:
    axis = network.position_axes[network.time or 0]
    return f"axis {axis} ({network.layout[axis]})"


def _causal_up_to(row: Row) -> str:
    """Names the last layer with a time axis, if a head such as a pool removes that axis."""
    network, causal = row.network, not row.lacks("causal") and row.causal
    last = network.reads.last_with_axis(row.tensor, network.time or 0) if causal else None
    return f" up to {network.graph.name_of(last)}" if last and last != row.tensor else ""


def _lookahead(row: Row) -> str:
    if row.lacks("lookahead"):
        return f"lookahead {figures.OPEN}"
    ahead = field_value(row.fields[row.network.time or 0], "lookahead")
    return f"lookahead {str(ahead).replace('global', 'unbounded')}"


def _stamping(rows: Sequence[Row]) -> str:
    """What lookahead is counted from, if some output is shorter than the input."""
    for row in rows:
        network, time = row.network, row.network.time or 0
        length = network.reads.length(row.tensor, time)
        if (row.fields[time].jump or 0) > 1 and length != network.input_sizes[time]:
            return "; an output is stamped at its frame's last input"
    return ""


def _durations(row: Row) -> Iterator[str]:
    field, rate = row.fields[row.network.time or 0], row.network.rate
    if rate and not (field.doubt or any(map(row.lacks, ("local_rf", "jump", "lookahead")))):
        span = "field" if field.rf is not None else "local field"
        named = {span: field.local_rf, "jump": field.jump, "lookahead": field.lookahead}
        known = [
            f"{name} {figures.duration_text(n, rate)}" for name, n in named.items() if n is not None
        ]
        yield f"{', '.join(known)} at {rate:,.10g} Hz"
