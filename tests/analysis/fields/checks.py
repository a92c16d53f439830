"""Holds a report to what the oracle measured."""

from collections import Counter

import convcalc
from convcalc.verify.fields import measure
from tests.analysis.fields import oracle


def check_network(network, counts: Counter):
    """`counts` tallies what could be checked for equality, so that no check is idle unnoticed."""
    report = convcalc.analyze(network.spec)
    for tensor in network.tensors[1:]:
        row = report[tensor.name]
        assert row.output == (1, *tensor.lit.shape[1:]), tensor.name
        counts["exact" if row.exact else "bound"] += 1
        if not row.exact:
            counts[row.doubt.reason] += 1
        clear = all(oracle.shows_every_phase(tensor, p) for p in range(len(tensor.sizes)))
        for position, field in enumerate(row.fields):
            where = f"{tensor.name}, axis {position}: {field}"
            strict = clear and not field.doubt and not tensor.parted
            if field.listed:
                # Behind a reshape that cuts across positions, another axis may count as theirs.
                axis = report.network.reads.places(row.tensor).axes[position]
                if position in tensor.order and (
                    tensor.ordinary or axis == 2 + tensor.order.index(position)
                ):
                    _check_listed(tensor, position, field, counts, where)
            elif tensor.lit[: sum(tensor.sizes)].any():
                _check_spans(tensor, position, field, strict, counts, where)
                _check_timing(tensor, position, field, strict, counts, where)
    return report


def _check_listed(tensor, position, field, counts, where):
    """These figures are of the real outputs, so nothing about padding excuses a difference."""
    reads, axis = tensor.reads(position, "full"), tensor.axes[position]
    widest = max((last - first + 1 for first, last in filter(None, oracle.ends(reads))), default=0)
    if field.jump is None:
        return
    claimed = tensor.sizes[position] if field.rf is None else field.rf
    assert widest == claimed or (field.doubt and widest < claimed), f"span {widest} at {where}"
    measured = oracle.lookahead(reads, field.jump)
    if field.lookahead is not None and not field.doubt:
        assert measured == field.lookahead, f"lookahead {measured} at {where}"
    if axis.regular and len(reads) > 3 and not field.doubt:
        assert field.jump == axis.jump, f"jump {axis.jump} at {where}"
    counts["listed"] += 1


def _check_spans(tensor, position, field, strict, counts, where):
    axis = tensor.axes[position]
    if not tensor.parted and not field.doubt and strict:
        assert (field.rf is None) == axis.mixed, where
        counts["global"] += axis.mixed
    if axis.kept and axis.mixed and position not in tensor.order:
        return
    clear = oracle.clear_outputs(tensor, position)
    for kind, predicted in (("full", field.rf), ("local", field.local_rf)):
        ends = oracle.ends(tensor.reads(position, kind))
        outputs = clear if axis.copies else range(len(ends))
        spans = [ends[t][1] - ends[t][0] + 1 for t in outputs if ends[t]]
        # Between reshapes a convolution may be an axis-wide layer, or padding go unmarked.
        if predicted is None or (not tensor.ordinary and (axis.copies or field.rf is None)):
            continue
        assert max(spans, default=0) <= predicted, f"{kind} span {max(spans)} at {where}"
        spans = [ends[t][1] - ends[t][0] + 1 for t in clear if ends[t]]
        if strict and spans:
            assert max(spans) == predicted, f"{kind} span {max(spans)} at {where}"
            assert kind == "local" or min(spans) == field.rf_min, f"{min(spans)} at {where}"
            counts["span"] += 1


def _check_timing(tensor, position, field, strict, counts, where):
    # A collapsed axis keeps the timing of the last layer that had it.
    timed = tensor.axes[position].kept or tensor
    axis = timed.axes[position]
    strict = strict and all(oracle.shows_every_phase(timed, p) for p in range(len(timed.sizes)))
    if field.jump is None:
        assert field.doubt or field.rf == 0, where
        return
    if axis.regular and not field.doubt:
        assert field.jump == axis.jump, f"jump {axis.jump} at {where}"
        counts["jump"] += 1
    if not tensor.ordinary and field.rf is None:
        return
    measured = oracle.lookahead(timed.reads(position, "full"), field.jump)
    if field.lookahead is not None and measured is not None:
        assert measured <= field.lookahead, f"lookahead {measured} at {where}"
    if not strict:
        return
    expected = None if axis.unbounded else measured
    assert field.lookahead == expected, f"lookahead {expected} at {where}"
    assert field.causal() == (expected is not None and expected <= 0), where
    counts["lookahead"] += 1
    counts["lookahead behind copying padding"] += axis.copies
    counts["lookahead of a collapsed axis"] += timed is not tensor
    ends = oracle.ends(timed.reads(position, "local"))
    for output in oracle.clear_outputs(timed, position):
        if output == 0 or (not axis.listed and output * axis.jump % axis.period == 0):
            start = ends[output] and ends[output][0] - output * axis.jump
            assert field.start == start, f"start {start} at {where}"
            counts["start"] += 1
            break


def check_traces(network, report, counts: Counter):
    tensor = network.tensors[-1]
    if len(tensor.order) < len(tensor.sizes) or not report.exact or not tensor.ordinary:
        return
    for _ in range(3):
        at = [network.pick(0, size - 1, network.random.randrange(size)) for size in tensor.shape]
        by_input_axis = [at[tensor.order.index(p)] for p in range(len(at))]
        expected = [
            tensor.rows(p, "full")[(..., *at)].any(1).nonzero().view(-1).tolist()
            for p in range(len(at))
        ]
        assert list(map(list, report.reads(by_input_axis))) == expected, f"trace at {at}"
        counts["trace"] += 1


def check_probe(report, counts: Counter):
    measurement = measure(report.network)
    assert not measurement.disagreements
    assert all(row.agrees is not False for row in measurement.figures)
    counts.update("confirmed" if row.agrees else "not measured" for row in measurement.figures)
