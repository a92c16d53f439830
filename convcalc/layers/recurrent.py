"""RNN, GRU and LSTM, and their cells."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError
from convcalc.indexing import strides
from convcalc.indexing.maps import Dense, Pick, Prefix, Repeat, Uneven, Whole
from convcalc.indexing.steps import Along, Merge, Split, Step
from convcalc.layers import checks, kinds, memory
from convcalc.layers.causes import Wants
from convcalc.layers.declare import INFERRED, Args, Backend, Call, Fit, LayerType, Param, State
from convcalc.layers.kinds import Misfit
from convcalc.layers.memory import OUTPUT, Run, Use
from convcalc.shapes import elements, per_sample, shape_text, with_axis


def sequence_roles(call: Call, batch_first: bool) -> str:
    """How a sequence layer reads its input; S marks the axis that it runs along."""
    call.need_rank("NLC" if batch_first else "LNC", "LC")
    return "SC" if len(call.shape) == 2 else "NSC" if batch_first else "SNC"


def _weights(args: Args, gates: int, width: int) -> dict[str, tuple[int, ...]]:
    rows, suffixes = gates * args.hidden_size, ["", "_reverse"][: 1 + args.bidirectional]
    weights: dict[str, tuple[int, ...]] = {}
    for layer in range(args.num_layers):
        for suffix in suffixes:
            tail = f"_l{layer}{suffix}"
            weights["weight_ih" + tail] = (
                rows,
                width * len(suffixes) if layer else args.input_size,
            )
            weights["weight_hh" + tail] = (rows, width)
            if args.bias:
                weights["bias_ih" + tail] = weights["bias_hh" + tail] = (rows,)
            if width != args.hidden_size:
                weights["weight_hr" + tail] = (width, args.hidden_size)
    return weights


def _recurrent(gates: int, call: Call, args: Args) -> Fit:
    roles = sequence_roles(call, args.batch_first)
    features = checks.channels(call, args, "input_size", -1)
    if getattr(args, "proj_size", 0) >= args.hidden_size:
        raise Misfit(
            f"proj_size {args.proj_size} must be below hidden_size, {args.hidden_size}",
            {"proj_size": 0},
        )
    width, directions = getattr(args, "proj_size", 0) or args.hidden_size, 1 + args.bidirectional
    axis, last = roles.index("S"), len(roles) - 1
    length, depth = per_sample(call.shape)[axis], args.num_layers * directions
    along = Along(axis, Whole(length) if args.bidirectional else Prefix(length))
    # Each direction's half of the output reads only its own side.
    mixing = Uneven if args.bidirectional and args.num_layers == 1 else Dense

    def state(size: int) -> State:
        steps: list[Step] = [along, Along(last, Dense(features, size))]
        steps += [Along(axis, Pick(length, length - 1)), Split(axis, ())]
        steps += [Merge(0, ()), Along(0, Repeat(depth))]
        return State((depth, *with_axis(call.shape, axis)[:-1], size), steps)

    states = dict(zip(call.layer.states, map(state, (width, args.hidden_size)), strict=False))
    weights = _weights(args, gates, width)
    per_step = sum(prod(shape) for shape in weights.values() if len(shape) == 2)
    return Fit(
        (*call.shape[:-1], width * directions),
        ([along, Along(last, mixing(features, width * directions))],),
        weights,
        elements(call.shape[:-1]) * per_step,
        states,
        roles,
        elements(call.shape[:-1]) * (gates + 2) * args.hidden_size * directions,
        leak_cause="its second direction starts at the end" if args.bidirectional else "",
    )


def _cell(gates: int, call: Call, args: Args) -> Fit:
    call.need_rank("NC", "C")
    features, size = checks.channels(call, args, "input_size", -1), args.hidden_size
    shape, last = (*call.shape[:-1], size), len(call.shape) - 1
    if call.layer.states and len(call.shapes) == 2:
        raise Misfit("it takes both h and c after its input, or neither")
    for slot, state in enumerate(call.shapes[1:], start=1):
        if state != shape:
            problem = f"got a state of {shape_text(state)}, needs {shape_text(shape)}"
            raise Misfit(problem, Wants(shape, slot))
    weights = {"weight_ih": (gates * size, features), "weight_hh": (gates * size, size)}
    biases = dict.fromkeys(["bias_ih", "bias_hh"] if args.bias else [], (gates * size,))
    routes = [[Along(last, Dense(call.size(-1, one), size))] for one in call.shapes]
    # The fields of a state follow the first input alone, so there is none beside more inputs.
    states = {} if routes[1:] else dict.fromkeys(call.layer.states, State(shape, routes[0]))
    macs = elements(shape) * gates * (features + size)
    return Fit(shape, routes, {**weights, **biases}, macs, states, "C")


def _lstm_cell_in_torch(backend: Backend, args: Args, x: Any, *states: Any) -> Any:
    return backend.module()(x, states)[0] if states else _in_torch(backend, args, x)


_MANY_STEPS = 32


def _workspace(length: int, batch: int, features: int, hidden: int) -> int:
    """What oneDNN keeps of an LSTM in float32. Rows fill cache lines, and arrays fill pages."""

    def row(width: int) -> int:
        lines = -(-width // 16)
        return 64 * (lines + (lines % 16 == 0))

    steps, states = length * batch, 2 * (length + 1) * batch
    arrays = [steps * row(4 * hidden), steps * row(hidden)]
    arrays += [states * row(max(features, hidden))] * 3 + [states * 4 * hidden] * 2
    return sum(-(-size // 4096) * 4096 for size in arrays)


def _memory(gates: int, run: Run) -> Use:
    """A plain LSTM in float32 runs in one kernel. All others run step by step."""
    x, args, size = run.input, run.args, run.input.itemsize
    order = [1, 0, 2] if args.batch_first and len(x.sizes) == 3 else list(range(len(x.sizes)))
    steps, length = x.elements // x.sizes[-1], x.sizes[order[0]]
    hidden, directions = args.hidden_size, 1 + args.bidirectional
    projected, batch = getattr(args, "proj_size", 0), steps // length
    fused = gates == 4 and size == 4 and not projected
    use = memory.or_its_copy(0, x, not strides.is_dense(x.sizes, x.strides, order))
    between, dropped = run.output.bytes, bool(run.train and args.dropout)
    if fused:
        widths = [x.sizes[-1], *[run.output.sizes[-1]] * (args.num_layers - 1)]
        saved = directions * sum(_workspace(length, batch, width, hidden) for width in widths)
        saved += (args.num_layers - 1) * between * (2 * dropped if directions == 1 else 2 + dropped)
        saved += between * (args.num_layers - 1 if directions == 1 else 1)
        saved += 4 * args.num_layers * directions * batch * hidden * size
        use = use.plus(Use((OUTPUT,) * (directions == 1)))
        passing = between * (directions - 1 + (args.num_layers > 1) * (1 + dropped))
    else:
        # The gates, a few steps between them, and the state.
        each = hidden * (1 if gates == 1 else 7) + projected
        first = batch * hidden * (gates == 1)
        saved = args.num_layers * directions * (steps * each + first) * size
        saved += (args.num_layers - 1) * between * (1 + dropped)
        saved += use.saved * (directions - 1)  # each direction makes its own copy of the input
        # A copy of the input is gone by the time that the steps are stacked.
        waiting = between * (directions + (args.num_layers > 1))
        passing = steps * gates * hidden * size + max(waiting - use.passing, -between)
    use = memory.unless_frozen(run, use.plus(Use(saved=saved, passing=passing)))
    # Left out are the states, the tensors of one step, and what one direction leaves to the other.
    if length < _MANY_STEPS or (directions > 1 and not fused):
        gating = steps * gates * hidden * size
        use = use._replace(passing=passing if fused else gating, holds_more=True)
    # Some CPUs run half floats in the one kernel too. Given no bias, it makes one of zeros.
    if gates == 4 and not projected and (size < 4 or not args.bias):
        use = use._replace(passing=0, holds_more=True, keeps_more=True)
    return use._replace(strides=strides.dense(run.output.sizes, order))


def _is_depth(value: Any) -> bool:
    """Checks the limit first: --verify builds even a rejected layer in torch, at full depth."""
    if kinds.is_integer(value) and value > limits.RECURRENT_LAYERS:
        raise LimitError(f"num_layers is past the limit of {limits.RECURRENT_LAYERS:,}")
    return kinds.COUNT.accepts(value)


def _lstm_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    result = backend.module()(x)
    return result[0], result[1][0], result[1][1]


def _in_torch(backend: Backend, args: Args, x: Any) -> Any:
    result = backend.module()(x)
    return result[0], result[1]


DEPTH = kinds.COUNT._replace(accepts=_is_depth)
_SIZES = (
    Param("input_size", kinds.COUNT, INFERRED, aliases=("in",)),
    Param("hidden_size", kinds.COUNT, aliases=("hidden", "units")),
    Param("num_layers", DEPTH, 1),
)
_OPTIONS = (
    Param("bias", kinds.FLAG, True),
    Param("batch_first", kinds.FLAG, False),
    Param("dropout", kinds.PROBABILITY, 0.0),
    Param("bidirectional", kinds.FLAG, False),
)
_NONLINEARITY = Param("nonlinearity", kinds.choice("tanh", "relu"), "tanh")


def _type(name: str, summary: str, gates: int, *params: Param) -> LayerType:
    states, in_torch = (("h", "c"), _lstm_in_torch) if gates == 4 else (("h",), _in_torch)
    rule = partial(_recurrent, gates)
    return LayerType(
        name,
        summary,
        (*_SIZES, *params),
        rule,
        in_torch,
        states=states,
        strict_dtype=True,
        memory=partial(_memory, gates),
    )


def _cell_memory(gates: int, run: Run) -> Use:
    """It keeps what it reads, with zeros for a state that is not given, and its gates."""
    state = run.output.bytes
    use = Use(tuple(range(len(run.inputs)))).plus(memory.own(state * (len(run.inputs) == 1)))
    if gates == 1:
        return memory.unless_frozen(run, use.plus(Use((OUTPUT,), passing=2 * state)))
    saved = state * (5 if gates == 4 else 6)
    return memory.unless_frozen(run, use.plus(Use(saved=saved, passing=6 * state)))


def _cell_type(name: str, gates: int, *params: Param) -> LayerType:
    return LayerType(
        f"{name}Cell",
        f"One step of {name}. A second input is the state before it.",
        (*_SIZES[:2], Param("bias", kinds.TRUTH, True), *params),
        partial(_cell, gates),
        memory=partial(_cell_memory, gates),
        inputs=(1, 2),
        strict_dtype=True,
    )


TYPES = [
    _type("RNN", "Plain recurrence. Its final state is NAME.h.", 1, _NONLINEARITY, *_OPTIONS),
    _type("GRU", "Gated recurrence. Its final state is NAME.h.", 3, *_OPTIONS),
    _type(
        "LSTM",
        "Long short-term memory. Its final states are NAME.h and NAME.c.",
        4,
        *_OPTIONS,
        Param("proj_size", kinds.at_least(0), 0),
    ),
    _cell_type("RNN", 1, _NONLINEARITY),
    _cell_type("GRU", 3),
    _cell_type("LSTM", 4)._replace(
        summary="One step of LSTM, which gives h. Give it h and c too, or else its c is NAME.c.",
        torch_form=_lstm_cell_in_torch,
        inputs=(1, 3),
        states=("c",),
    ),
]
