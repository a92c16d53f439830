"""The shape pass: fit each layer to its inputs, in order."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from convcalc import limits
from convcalc.dtypes import FLOATS
from convcalc.errors import LimitError, SpecError, unknown
from convcalc.graph import INPUT_TYPE, Graph, Node, TensorId
from convcalc.indexing.maps import Border, Prefix, Repeat, Window
from convcalc.indexing.steps import Along, Merge, Opaque, Permute, Route, Split
from convcalc.layers.declare import Args, Call, Fit, Function, LayerType, Order
from convcalc.layers.kinds import Misfit, Quirk
from convcalc.shapes import Shape, elements, per_sample

Origins = tuple[int | None, ...]
_SOME_INTEGER = "an integer type"  # of unknown width, since sums and merges widen it
_ID_DTYPES = ("int64", "int32", _SOME_INTEGER)


class Tensor(NamedTuple):
    shape: Shape
    origins: tuple[Origins, ...]  # by input: for each axis, the input's axis that it continues
    raw: bool  # only moved since the input, so it may still hold token ids
    channels: int | None = None  # the axis that the last layer with weights read as channels
    order: Order | None = None  # of its axes in memory
    dtype: str | None = None  # where it follows from the dtypes that a spec gives its inputs


class Fitted(NamedTuple):
    """One layer on its inputs. Equal layers on equal inputs share one of these."""

    layer: LayerType  # with its rank settled
    args: Args  # checked, with the defaults and what was inferred
    inferred: Mapping[str, Any]
    time_axis: int | None  # of the first input
    inputs: tuple[Tensor, ...]
    fit: Fit
    output: Tensor
    states: Mapping[str, Tensor]
    params: int
    activations: int

    @property
    def function(self) -> Function:
        return self.fit.function or Function("copy" if self.layer.view else self.layer.function)


class Rejection(Exception):
    """The node at `index` does not fit. `call` holds what had been settled by then."""

    def __init__(self, index: int, call: Call, misfit: Misfit) -> None:
        super().__init__(misfit.problem)
        self.index = index
        self.call = call
        self.misfit = misfit


def walk(graph: Graph, times: Sequence[int | None] = ()) -> Iterator[Fitted]:
    """Each node fitted, until one is rejected. `times` has each input's time axis."""
    done = [_input(graph, index) for index in range(len(graph.inputs))]
    tensors = {TensorId(index): fitted.output for index, fitted in enumerate(done)}
    known: dict[Hashable, Fitted] = {}
    yield from done
    for index in graph.layers:
        node = graph.nodes[index]
        try:
            inputs = tuple([tensors[source] for source in node.sources])
        except KeyError as error:
            (source,) = error.args
            raise missing_state(graph, source, done[source.node], node) from None
        key = (id(node.layer), id(node.args), inputs, node.shares)
        fitted = known.get(key)
        if fitted is None:
            owner = None if node.shares is None else done[node.shares]
            fitted = known[key] = _fit(graph, index, inputs, times, owner)
        tensors[TensorId(index)] = fitted.output
        for state, tensor in fitted.states.items():
            tensors[TensorId(index, state)] = tensor
        done.append(fitted)
        yield fitted


def _input(graph: Graph, index: int) -> Fitted:
    shape = graph.inputs[index].shape
    assert shape is not None
    origins = [
        tuple(range(len(shape))) if other == index else (None,) * len(shape)
        for other in range(len(graph.inputs))
    ]
    # A recording leaves out `.contiguous()`, and torch has already run it.
    order = None if graph.frozen else Order(tuple(range(len(shape))))
    dtype = None if graph.frozen else graph.inputs[index].dtype  # it leaves out casts too
    tensor = Tensor(shape, tuple(origins), True, order=order, dtype=dtype)
    return Fitted(INPUT_TYPE, Args(), {}, None, (), Fit(shape, ()), tensor, {}, 0, 0)


def missing_state(graph: Graph, source: TensorId, fitted: Fitted, reader: Node) -> SpecError:
    name = graph.nodes[source.node].name
    known = [name, *(f"{name}.{state}" for state in fitted.states)]
    return unknown("layer or state", f"{name}.{source.state}", known, reader.place)


def apply_rule(
    graph: Graph,
    index: int,
    shapes: Sequence[Shape],
    time_axis: int | None,
    channel_axis: int | None = None,
    order: Order | None = None,
) -> tuple[Call, Args, Fit]:
    """One node's rule on inputs of the given shapes. Raises Rejection."""
    node = graph.nodes[index]
    rank = min(max(len(shapes[0]) - 2, 1), 3) if shapes else 1
    layer = node.layer.variants.get(rank, node.layer)
    call = Call(layer, shapes, graph.train, time_axis, channel_axis, node.args, order)
    try:
        args = layer.checked(node.args, layer.rank or rank)
        return call, args, layer.fit(call, args)
    except Misfit as misfit:
        raise Rejection(index, call, misfit) from None
    except SpecError as error:
        raise error.at(node.place, node.name) from None


def _fit(
    graph: Graph,
    index: int,
    inputs: tuple[Tensor, ...],
    times: Sequence[int | None],
    owner: Fitted | None,
) -> Fitted:
    node = graph.nodes[index]
    first = inputs[0] if inputs else Tensor((), (), True)
    pairs = zip(first.origins, times, strict=False)
    time_axis = next(
        (own.index(time) for own, time in pairs if time is not None and time in own), None
    )
    shapes = [tensor.shape for tensor in inputs]
    call, args, fit = apply_rule(graph, index, shapes, time_axis, first.channels, first.order)
    layer = call.layer
    if layer.looks_up_ids and not first.raw:
        problem = "needs integer token ids, but an earlier layer has computed with them"
        raise Rejection(index, call, Quirk(problem))
    dtype = _dtype_after(graph, node, layer, fit, inputs)
    if owner and owner.fit.weights != fit.weights:
        problem = f"its weights differ in shape from those of the {owner.layer.name} it shares"
        raise Rejection(index, call, Misfit(problem, {}))
    if len(fit.shape) > limits.RANK or max(per_sample(fit.shape), default=0) > limits.NUMBER:
        problem = f"the output is past the limit of {limits.RANK} axes below 2**63"
        raise LimitError(f"{node.name}: {problem}", node.place)
    raw = layer.keeps_integers and all(tensor.raw for tensor in inputs)
    origins = tuple([_origins(inputs, fit, of) for of in range(len(graph.inputs))])
    states = {
        name: Tensor(state.shape, tuple([follow(own, state.route) for own in first.origins]), False)
        for name, state in fit.states.items()
    }
    params = sum(map(prod, fit.weights.values()))
    order = fit.order or (None if graph.frozen else _likely_order(layer, fit, inputs))
    output = Tensor(fit.shape, origins, raw, _channel_axis(layer, fit, first), order, dtype)
    return Fitted(
        layer,
        args,
        call.inferred,
        time_axis,
        inputs,
        fit,
        output,
        states,
        params,
        elements(fit.shape),
    )


def _likely_order(layer: LayerType, fit: Fit, inputs: Sequence[Tensor]) -> Order:
    """Axes most likely stay in order. Once they are out of order, each kernel has its own way."""
    orders = [tensor.order for tensor in inputs if tensor.order]
    in_order = all(
        one.axes and one.axes == tuple(sorted(one.axes)) and not one.overlaps for one in orders
    )
    kept = in_order and "S" not in fit.roles and not layer.attends
    return Order(tuple(range(len(fit.shape))) if kept else (), certain=False)


def _dtype_after(
    graph: Graph, node: Node, layer: LayerType, fit: Fit, inputs: Sequence[Tensor]
) -> str | None:
    """The output's dtype, where it is known. Raises SpecError if the layer cannot take an input.

    A spec has no casts, so this is a contradiction in the request, like weights of two dtypes.
    """
    read = [one.dtype for one, route in zip(inputs, fit.routes, strict=True) if route is not None]
    known = [dtype for dtype in read if dtype]
    floats = [dtype for dtype in known if "float" in dtype or "complex" in dtype]
    for dtype in known:
        if needed := _needed_instead(graph, layer, fit, dtype, dtype in floats):
            raise SpecError(
                f"{node.name} ({layer.name}): got {dtype}, but needs {needed[0]}",
                node.place,
                f"give the input the dtype {needed[1]}, or none if your code casts it"
                + f"; or give --dtype {dtype} for the whole network"
                * (dtype in FLOATS and not layer.looks_up_ids),
            )
    # A function that the arguments name may give any dtype, as `sin` and `gt` do.
    if not known or known != read or fit.function or layer.looks_up_ids:
        return None
    if floats:
        return floats[0] if len(set(floats)) == 1 else None
    picks = "P" in fit.roles and _other_dtypes(layer, fit)  # a pool or a resize
    if len(set(known)) == 1 and (layer.view or layer.function == "copy" or picks):
        return known[0]
    return _SOME_INTEGER if layer.keeps_integers else None


def _needed_instead(
    graph: Graph, layer: LayerType, fit: Fit, dtype: str, is_float: bool
) -> tuple[str, str] | None:
    """If the layer rejects `dtype`: what it needs in words, and a dtype that would do."""
    if layer.looks_up_ids:
        return None if dtype in _ID_DTYPES else ("token ids of int64 or int32", "long")
    if is_float:
        differs = layer.strict_dtype and dtype != graph.dtype
        return (f"{graph.dtype} like its weights", graph.dtype) if graph.dtype and differs else None
    others = () if fit.weights else _other_dtypes(layer, fit)
    taken = others is None or dtype in others or (others and dtype == _SOME_INTEGER)
    return None if taken else ("floats", graph.dtype or "float")


def _other_dtypes(layer: LayerType, fit: Fit) -> tuple[str, ...] | None:
    return layer.other_dtypes if fit.other_dtypes is None else fit.other_dtypes


def _origins(inputs: Sequence[Tensor], fit: Fit, of: int) -> Origins:
    """Which axes of input number `of` the output's axes continue. The first claim on one holds."""
    origins: Origins = (None,) * len(fit.shape)
    for tensor, route in zip(inputs, fit.routes, strict=True):
        if route is not None and None in origins:
            more = follow(tensor.origins[of], route)
            origins = tuple([b if a is None else a for a, b in zip(origins, more, strict=True)])
    return origins


def _channel_axis(layer: LayerType, fit: Fit, first: Tensor) -> int | None:
    if layer.looks_up_ids:
        return len(fit.shape) - 1
    if fit.weights and "C" in fit.roles:
        return len(fit.shape) - len(fit.roles) + fit.roles.index("C")
    if first.channels is None or fit.routes[0] is None:
        return None
    axes = follow(tuple(range(len(first.shape))), fit.routes[0])
    return axes.index(first.channels) if first.channels in axes else None


def slid_axes(fitted: Fitted, route: Route) -> Iterator[int]:
    """The axes along which a layer slides, pads, recurs or repeats, and that it leaves long."""
    rank = len(fitted.inputs[0].shape)
    roles = fitted.fit.roles.rjust(rank, "?")[-rank:]
    for step in route if route is fitted.fit.routes[0] else ():
        if type(step) is not Along:
            break
        axis, index_map = step
        pads = isinstance(index_map, Window | Border) and max(index_map.left, index_map.right) > 0
        repeats = type(index_map) is Repeat and len(fitted.inputs) == 1
        recurs = type(index_map) is Prefix
        slides = roles[axis] in "PS" or (roles[axis] == "?" and (pads or repeats or recurs))
        if slides and index_map.size_out > 1:
            yield axis


def follow(origins: Origins, route: Route) -> Origins:
    """A split axis goes on in its outermost part; axes that merge lose their identity."""
    for step in route:
        if type(step) is Permute:
            origins = tuple(origins[axis] for axis in step.order)
        elif type(step) is Split:
            parts: list[int | None] = [None] * len(step.sizes)
            if parts:
                parts[_outermost(step.sizes)] = origins[step.axis]
            origins = (*origins[: step.axis], *parts, *origins[step.axis + 1 :])
        elif type(step) is Merge:
            alone = step.sizes and max(step.sizes) == prod(step.sizes)
            kept = origins[step.axis + _outermost(step.sizes)] if alone else None
            origins = (*origins[: step.axis], kept, *origins[step.axis + len(step.sizes) :])
        elif type(step) is Opaque:
            origins = (None,) * len(step.shape_out)
    return origins


def _outermost(sizes: tuple[int, ...]) -> int:
    return next((index for index, size in enumerate(sizes) if size > 1), 0)
