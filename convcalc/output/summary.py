"""The lines under the table, which sum up the whole network or the row that was asked about."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.output import figures
from convcalc.output.folding import reads_an_input
from convcalc.report.report import Row
from convcalc.report.values import field_value
from convcalc.shapes import N, shape_text
from convcalc.words import bytes_text, counted, in_words

_LISTED_LEAKS = 3
_NAMED_TENSORS = 2  # a language model returns two states for each of its layers
_LISTED_SHAPES = 3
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
    yield from _joined_jumps(row)
    yield from _leak_through_mask(row)
    if not row.rows.open and any(map(_has_listed_figures, (row, *table))):
        yield "Listed", "the field figures hold for this input size alone"
    guessing = row.guessing
    if guessing and (
        _has_time(guessing) or any(guessing.rests_on_a_guess(one) for _, one in row.covered)
    ):
        yield "Layout", layout_note(guessing)
    elif layouts := _layouts_with_time(network):
        named = f"{network.graph.input.name}=" * several_inputs
        options = " or ".join(f"--layout {named}{layout}" for layout in layouts)
        yield "Layout", f"{network.layout} is a guess; if an axis is time (T), give {options}"
    if doubt := row.doubt:
        yield "Bound", f"not exact from {network.graph.nodes[doubt.node].name} on: {doubt.reason}"
    if row.rows.open:
        yield from _open_cost(row, table)
        return
    each = " a sample" if any(N in (one.shape or ()) for one in row.inputs) else ""
    macs = ("" if row.macs_exact else "≥") + counted(row.macs, "MAC")
    yield "Cost", f"{counted(row.params, 'parameter')}, {macs}{each}"
    yield "Memory", _memory(row, each)


def _has_listed_figures(row: Row) -> bool:
    fields = (field for each, tensor in row.covered for field in each.fields(tensor))
    return any(field.listed and not (field.doubt and field.rf is None) for field in fields)


def _layouts_with_time(network: Network) -> list[str]:
    """For an input that was taken to have no time, but has the shape of a series or a video."""
    if network.graph.input.layout or any(map(_has_time, network.series)):
        return []
    return {"NHW": ["NTC", "NCT"], "NCDHW": ["NCTHW"]}.get(network.layout, [])


def _joined_jumps(row: Row) -> Iterator[tuple[str, str]]:
    """A detector joins the heads of several scales, and one jump cannot describe them all."""
    network, joins = row.network, {}

    def jumps(tensor: TensorId) -> tuple[float, ...]:
        return tuple(float(field.jump or 0) for field in network.fields(tensor))

    for output in () if row.rows.open else row.outputs if row.kind == "network" else [row]:
        for index in output.nodes:
            node = network.graph.nodes[index]
            if node.layer.name in ("cat", "stack"):
                branches = {jumps(one): one for one in node.sources if all(jumps(one))}
                is_largest = branches and max(branches) == jumps(TensorId(index))
                if len(branches) > 1 and is_largest and max(branches) == jumps(output.tensor):
                    joins[node.name] = [network.fields(branches[one]) for one in sorted(branches)]
    for name, fields in list(joins.items())[:1]:
        steps = in_words([figures.jump_text(one) for one in fields])
        yield "Jump", f"only the largest is shown: {name} joins branches with jumps of {steps}"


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
        if row.network.disputed(row.tensor, Field.causal, of_time=True):
            yield "Causal", "not proven: it depends on the layout"
        else:
            yield "Causal", f"{answer} {along}, {_lookahead(row)}{_stamping([row])}"
        yield from (("Time", line) for line in _durations(row))


def _several(report: Row) -> Iterator[tuple[str, str]]:
    timed = _has_time(report.network)
    live = [row for row in report.outputs if reads_an_input(row.network, row.tensor)]
    for row in live:
        line = f"{str(row.name).removeprefix('outputs.')}: {figures.sizes_text(row.output)}"
        if row.fields:
            line += f", {'' if ignores_input(row) else 'field '}{_field(row)}"
        if timed and not ignores_input(row):
            line += f", {_lookahead(row)}" + ((last := _causal_up_to(row)) and f", causal{last}")
        yield "Outputs", line
    if fixed := {str(row.name): row.output for row in report.outputs if row not in live}:
        yield "Constant", _briefly(fixed, "output")
    yield from _states(report)
    reading = [row for row in live if timed and not ignores_input(row)]
    if any(map(_has_time, report.network.series)):
        yield "Causal", _causality(report) + _stamping(reading)
    for row in reading:
        yield from (("Time", f"{row.name}: {line}") for line in _durations(row))


def _states(row: Row) -> Iterator[tuple[str, str]]:
    states = [one for one in row.returned if one.is_state]
    if shapes := {f"outputs.{one.name}": row.rows.shape(one.tensor) for one in states}:
        yield "States", _briefly(shapes, "tensor")


def _briefly(shapes: Mapping[str, Sequence[object]], noun: str) -> str:
    """A few tensors by name, or many by the count of each shape."""
    sizes = {name: figures.sizes_text(shape) for name, shape in shapes.items()}
    if len(sizes) <= _NAMED_TENSORS:
        return in_words([f"{name} ({size})" for name, size in sizes.items()])
    common = Counter(sizes.values()).most_common(_LISTED_SHAPES)
    counts = [f"{counted(count, noun)} ({size})" for size, count in common]
    if more := len(sizes) - sum(count for _, count in common):
        counts.append(f"{more:,} more")
    return f"{in_words(counts)}, which --format json lists"


def _field(row: Row) -> str:
    if ignores_input(row):
        return f"does not read {row.network.graph.input.name}"
    field = figures.field_text(row, shorten=False)
    mixed = f" from {row.global_from}" if not row.lacks("global_from") and row.global_from else ""
    jump = figures.OPEN if row.lacks("jump") else figures.jump_text(row.fields, shorten=False)
    return f"{field}{mixed or _nearly_global(row)}, jump {jump}"


def _nearly_global(row: Row) -> str:
    """A listed field is not called global if a stride leaves the input's last steps unread."""
    network = row.network

    def spans_all(tensor: TensorId) -> bool:
        return all(
            field.listed and not field.doubt and 0 < size - (field.rf_min or 0) < (field.jump or 0)
            for field, size in zip(network.fields(tensor), network.input_sizes, strict=True)
        )

    if row.rows.open or not spans_all(first := row.tensor):
        return ""
    while earlier := next(filter(spans_all, network.graph.nodes[first.node].sources), None):
        first = earlier
    return f" (nearly global) from {network.graph.name_of(first)}"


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
