"""Which reads a mask hides.

A mask is a value that depends on neither the weights nor an input. This pass follows such values
through the graph, as arrays in which NaN is any value, and turns each layer into routes that
leave out what they hide. A zero factor hides a read, and so does -100 or less before a softmax.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from convcalc import limits
from convcalc.analysis.fields.listing.arrays import (
    NONE,
    Array,
    Keep,
    Move,
    Mover,
    Suffix,
    laid_along,
    narrowed,
)
from convcalc.analysis.shapes import Fitted
from convcalc.graph import Node, TensorId
from convcalc.indexing.maps import (
    Blocks,
    Dense,
    Prefix,
    Repeat,
    Segment,
    Spread,
    Uneven,
    Whole,
    Window,
)
from convcalc.indexing.steps import Along, Merge, Split
from convcalc.shapes import per_sample

BLOCKED = -100.0


class Link(NamedTuple):
    """One way from a tensor that a layer reads to its output. A tensor may have several."""

    source: TensorId
    route: Sequence[Move]


class Known(NamedTuple):
    """What is known of a tensor's values."""

    values: Array
    mask: int  # the node of the constant that they come from


class Masks:
    """Visits the nodes in order. `applied` has, for each node that hides reads, the mask's node."""

    def __init__(self, mover: Mover, joined: set[TensorId]) -> None:
        """`joined` are the tensors that hold a fixed mask joined with another input."""
        self.mover, self.joined = mover, joined
        self.known: dict[TensorId, Known] = {}
        self.applied: dict[int, int] = {}
        # Results of a function with no rule here, which may have zeros where its input is masked.
        self.unsure: set[TensorId] = set()

    def links(self, index: int, node: Node, fitted: Fitted) -> list[Link]:
        routes, function = fitted.fit.routes, fitted.function
        pairs = zip(node.sources, routes, strict=True)
        plain = [Link(source, route) for source, route in pairs if route is not None]
        masks = [self.known[source].mask for source in node.sources if source in self.known]
        if node.mask and node.sources:
            self.applied[index] = index
            return list(_through_kernel(plain[0], node.mask() != 0, fitted))
        if node.mask or function.name == "constant":
            rank = len(fitted.fit.shape)
            own = np.asarray(node.mask() if node.mask else function.operands[0], np.float32)
            if own.ndim and own.shape != per_sample(fitted.fit.shape):  # it differs by sample
                raise limits.Exhausted
            self._learn(index, own.reshape((1,) * (rank + 1 - own.ndim) + own.shape), index)
        unseen = fitted.layer.marks_mask and not fitted.args.known
        if unseen or not (self.unsure.isdisjoint(node.sources) or fitted.fit.weights):
            self.unsure.add(TensorId(index))
        if (
            not (masks or 0 in function.operands)
            or not function.name
            or function.name == "constant"
        ):
            if (
                masks
                and not fitted.fit.weights
                and (fitted.layer.pointwise or not self.joined.isdisjoint(node.sources))
            ):
                self.unsure.add(TensorId(index))
            return [part for link in plain for part in _halves(link)]
        rule = _RULES.get(function.name, _pointwise)
        with np.errstate(all="ignore"):
            values, hidden = rule(self, plain, fitted)
        if values is not None:
            self._learn(index, values, masks[0] if masks else index)
        elif rule is _pointwise and function.name not in _FUNCTIONS:
            self.unsure.add(TensorId(index))
        if hidden != plain:
            self.applied[index] = masks[0] if masks else index
        return hidden

    def may_hide_unseen(self, node: Node, fitted: Fitted) -> bool:
        """Whether the layer may hide reads in a way that no rule here follows."""
        name = fitted.function.name
        if not self.unsure.isdisjoint(self.joined.intersection(node.sources)):
            return True
        if name in _PRODUCTS:
            return not self.unsure.isdisjoint(node.sources)
        if name in _RULES or name in _FUNCTIONS or fitted.fit.weights:
            return False
        blocked = (self.known[s].values <= BLOCKED for s in node.sources if s in self.known)
        return any(some.any() and not some.all() for some in blocked)

    def _learn(self, index: int, values: Array, mask: int) -> None:
        if not np.isnan(values).all():
            self.known[TensorId(index)] = Known(values, mask)

    def values(self, source: TensorId, route: Sequence[Move]) -> Array | None:
        """A tensor's known values, copied along a route that only moves or repeats elements."""
        if source not in self.known:
            return None
        values = self.known[source].values
        for step in route:
            if type(step) is not Along:
                values = self.mover.rearranged(values, step)
            elif not (step.map.identity or isinstance(step.map, Whole)):
                values = copied(self.mover, values, step)
        return values


def copied(mover: Mover, values: Array, step: Along) -> Array:
    """After a map whose outputs each copy one input. NaN fills those that copy none."""
    axis, taps = step.axis + 1, mover.taps(step.map)[0]
    if values.shape[axis] > 1:
        mover.afford((values.size // values.shape[axis] * len(taps),))
        values = values.take(taps, axis)
    if (taps == NONE).any():
        mover.afford(values.shape, laid_along(taps, axis, values.ndim).shape)
        values = np.where(laid_along(taps == NONE, axis, values.ndim), np.nan, values)
    return narrowed(values)


Result = tuple[Array | None, list[Link]]  # the output's known values, and the links that are left


def _keeping(link: Link, mask: Array | bool) -> Link:
    if np.all(mask):
        return link
    return Link(link.source, [*link.route, Keep(np.asarray(mask))])


def _copy(masks: Masks, links: list[Link], fitted: Fitted) -> Result:
    pieces = [values for link in links if (values := masks.values(*link)) is not None]
    masks.mover.afford(*(piece.shape for piece in pieces))
    return narrowed(reduce(np.fmax, pieces)) if pieces else None, links


def _pointwise(masks: Masks, links: list[Link], fitted: Fitted) -> Result:
    name, operands = fitted.function
    if name not in _FUNCTIONS:
        return None, links
    unknown = np.full([1] * (len(fitted.fit.shape) + 1), np.nan, np.float32)
    inputs = (unknown if (v := masks.values(*link)) is None else v for link in links)
    values = [
        next(inputs) if n is None else np.full_like(unknown, n)
        for n in operands or [None] * len(links)
    ]
    masks.mover.afford(*(value.shape for value in values))
    result = narrowed(np.asarray(_FUNCTIONS[name](*values), np.float32))
    # An operand is read wherever the other operands leave the result open.
    reads: Sequence[Array | bool] = (
        _READS[name](*values) if name in _READS else [True] * len(values)
    )
    tensors = [
        read for read, n in zip(reads, operands or [None] * len(links), strict=True) if n is None
    ]
    return result, [_keeping(link, read) for link, read in zip(links, tensors, strict=True)]


def _times(*factors: Array) -> Array:
    zero = reduce(np.logical_or, (factor == 0 for factor in factors))
    return np.where(zero, 0, reduce(np.multiply, factors))


def _plus(*terms: Array) -> Array:
    """A blocking term stays blocking whatever is added to it."""
    known = reduce(np.add, map(np.nan_to_num, terms))
    return np.where(known <= BLOCKED, known, reduce(np.add, terms))


def _truth(values: Array) -> Array:
    return np.where(np.isnan(values), np.nan, values != 0)


def _either(a: Array, b: Array) -> Array:
    return 1 - _times(1 - _truth(a), 1 - _truth(b))


def _where(condition: Array, a: Array, b: Array) -> Array:
    both = np.where((a == b) | (np.maximum(a, b) <= BLOCKED), np.maximum(a, b), np.nan)
    return np.where(np.isnan(condition), both, np.where(condition != 0, a, b))


def _compared(relation: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: np.where(np.isnan(a + b), np.nan, relation(a, b))


def _vanishing(at_zero: float) -> Callable[[Array], Array]:
    """For a function that is all but zero far below zero."""
    return lambda x: np.where(x <= BLOCKED, 0, np.where(x == 0, at_zero, np.nan))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": _plus,
    "sub": lambda a, *others: _plus(a, *(-other for other in others)),
    "rsub": lambda a, b: _plus(b, -a),
    "neg": np.negative,
    "mul": _times,
    "div": lambda a, *others: _times(a, *(1 / other for other in others)),
    "pow": np.power,
    "square": np.square,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "tanh": np.tanh,
    "maximum": np.maximum,
    "clamp_min": np.maximum,
    "and": lambda a, b: _times(_truth(a), _truth(b)),
    "or": _either,
    "not": lambda a: 1 - _truth(a),
    "eq": _compared(np.equal),
    "ne": _compared(np.not_equal),
    "where": _where,
    "masked_fill": lambda x, condition, fill: _where(condition, fill, x),
    "exp": _vanishing(1),
    "sigmoid": _vanishing(0.5),
    "relu": _vanishing(0),
}


def _unless_zero(*factors: Array) -> list[Array]:
    return [reduce(np.logical_and, (factor != 0 for factor in factors))] * len(factors)


def _chosen(condition: Array, a: Array, b: Array) -> list[Array]:
    return [~(a == b), condition != 0, ~(np.abs(condition) > 0)]


_READS: dict[str, Callable[..., Sequence[Array]]] = {
    "mul": _unless_zero,
    "and": _unless_zero,
    "div": lambda a, *others: [a != 0] * (1 + len(others)),
    "or": lambda a, b: _unless_zero(1 - _truth(a), 1 - _truth(b)),
    "where": _chosen,
    "masked_fill": lambda x, condition, fill: [_chosen(condition, fill, x)[i] for i in (2, 0, 1)],
    **dict.fromkeys(("exp", "sigmoid", "relu"), lambda x: [~(x <= BLOCKED)]),
}


def _open(scores: Array, axis: int) -> Array:
    """Where a softmax along the axis gives weight. A row that is all blocked weighs it all."""
    blocked = scores <= BLOCKED
    opened: Array = ~blocked | blocked.all(axis, keepdims=True)
    return opened


def _softmax(masks: Masks, links: list[Link], fitted: Fitted) -> Result:
    ((source, route),) = links
    if not route or not isinstance(step := route[0], Along):
        return None, links
    opened = _open(masks.known[source].values, step.axis + 1)
    if opened.all():
        return None, links
    weights = np.where(opened, np.float32(np.nan), np.float32(0))
    return weights, [Link(source, [Keep(opened), step, Keep(opened)])]


def _summed_over(link: Link, at: int, axis: int, size: int, opened: Array) -> Link:
    """The link, whose step number `at` sums over an axis, with only some pairs left in the sum.

    A new axis of `size` entries goes in at `axis` first, and `opened` says which pairs count.
    """
    source, route = link
    step = route[at]
    assert isinstance(step, Along)
    summed = step.axis + (axis <= step.axis)
    pairs: list[Move] = [Merge(axis, ()), Along(axis, Repeat(size)), Keep(opened)]
    pairs += [Along(summed, Dense(step.map.size_in, 1)), Split(summed, ())]
    return Link(source, [*route[:at], *pairs, *route[at + 1 :]])


def _matmul(masks: Masks, links: list[Link], fitted: Fitted) -> Result:
    """Rows by inner entries on the left, and inner entries by columns on the right."""
    sums = [max(i for i, s in enumerate(route) if _is_sum(s)) for _, route in links]
    left, right = (masks.values(s, route[:at]) for (s, route), at in zip(links, sums, strict=True))
    links = list(links)
    for side, other in enumerate((right, left)):
        if other is not None and (other == 0).any():
            step, rank = links[side].route[sums[side]], other.ndim - 1
            assert isinstance(step, Along)
            axis, opened = (
                (rank - 2, (other != 0)[..., None])
                if side
                else (rank, (other != 0)[..., None, :, :])
            )
            links[side] = _summed_over(links[side], sums[side], axis, step.map.size_out, opened)
    return None, links


def _is_sum(step: Move) -> bool:
    return type(step) is Along and type(step.map) is Dense


def _attention(masks: Masks, links: list[Link], fitted: Fitted) -> Result:
    """The inputs are the query, the key, the value, and a mask of queries by keys."""
    if len(links) < 4 or links[3].source not in masks.known:
        return None, links
    (hidden,) = fitted.function.operands or (None,)  # the value that hides, in a mask of truths
    mask, queries = masks.known[links[3].source].values, per_sample(fitted.fit.shape)[-2]
    rank = len(fitted.fit.shape)
    mask = mask.reshape((1,) * (rank + 1 - mask.ndim) + mask.shape)
    opened = _open(mask, -1) if hidden is None else mask != hidden
    links = list(links)
    for index in (1, 2):
        at, step = len(links[index].route) - 1, links[index].route[-1]
        assert isinstance(step, Along)
        own = opened
        if isinstance(step.map, Prefix):
            masks.mover.afford((queries, queries))
            own = opened & np.tri(queries, dtype=bool)
        links[index] = _summed_over(links[index], at, rank - 2, queries, own[..., None])
    source, route = links[3]
    at = next(index for index, step in enumerate(route) if _is_sum(step))
    links[3] = Link(source, [*route[:at], Keep(opened), *route[at:]])
    return None, links


_RULES: dict[str, Callable[[Masks, list[Link], Fitted], Result]] = {
    "copy": _copy,
    "softmax": _softmax,
    "matmul": _matmul,
    "attention": _attention,
}
_PRODUCTS = ("mul", "and", "matmul")


def _through_kernel(link: Link, kernel: Array, fitted: Fitted) -> Iterator[Link]:
    """A convolution or a Linear with zeros in its weight, as one route for each tap."""
    mixing, *others = link.route
    assert isinstance(mixing, Along)
    slides = [s for s in others if type(s) is Along and isinstance(s.map, Window | Spread)]
    borders = [step for step in others if step not in slides]
    size_in, size_out = mixing.map.size_in, mixing.map.size_out
    groups = size_in // mixing.map.advance if isinstance(mixing.map, Blocks) else 1
    transposed = any(isinstance(step.map, Spread) for step in slides)
    by_tap = np.moveaxis(kernel, (0, 1), (-2, -1))
    for taps in product(*map(range, kernel.shape[2:])):
        matrix = by_tap[taps].reshape(groups, -1, kernel.shape[1])
        if not matrix.any():
            continue
        route: list[Move] = [mixing]
        if not matrix.all():
            axis, inner = mixing.axis, size_in // groups
            matrix = matrix.transpose(0, 2, 1) if transposed else matrix
            opened = matrix.reshape(*[1] * (axis + 1), *matrix.shape, *[1] * len(slides))
            route = [Split(axis, (groups, 1, inner)), Along(axis + 1, Repeat(size_out // groups))]
            route += [Keep(narrowed(opened)), Along(axis + 2, Dense(inner, 1))]
            route.append(Merge(axis, (groups, size_out // groups, 1)))
        route += borders
        route += [_one_tap(step, tap) for step, tap in zip(slides, taps, strict=True)]
        yield Link(link.source, route)


def _one_tap(step: Along, tap: int) -> Along:
    slide = step.map
    assert isinstance(slide, Window | Spread)
    if isinstance(slide, Window):
        left = slide.left - tap * slide.dilation
        right = (slide.size_out - 1) * slide.stride + 1 - slide.size_in - left
        return Along(step.axis, Window(slide.size_in, 1, slide.stride, 1, left, right))
    padding = slide.padding - tap * slide.dilation
    extra = slide.size_out - ((slide.size_in - 1) * slide.stride - 2 * padding + 1)
    return Along(step.axis, Spread(slide.size_in, 1, slide.stride, 1, padding, extra))


def _halves(link: Link) -> list[Link]:
    """A bidirectional layer as one route for each direction."""
    source, route = link
    if not (route and type(last := route[-1]) is Along and type(last.map) is Uneven):
        return [link]
    along, half = route[-2], last.map.size_out // 2
    assert isinstance(along, Along)
    directions: list[Move] = [Along(along.axis, Prefix(along.map.size_in)), Suffix(along.axis)]
    mixing = Along(last.axis, Dense(last.map.size_in, half))
    return [
        Link(source, [*route[:-2], way, mixing, Along(last.axis, Segment(half, 2 * half, offset))])
        for way, offset in zip(directions, (0, half), strict=True)
    ]
