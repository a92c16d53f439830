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
    varying_axes,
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
_FAR_BELOW = -1e4  # beyond any bias, and any shift of the data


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

    def __init__(self, mover: Mover, beside_input: set[TensorId]) -> None:
        """`beside_input` are the tensors that hold a fixed mask joined with another input."""
        self.mover, self.beside_input = mover, beside_input
        self.known: dict[TensorId, Known] = {}
        self.applied: dict[int, int] = {}
        self.doubtful: set[int] = set()  # nodes that may hide reads in a way that no rule follows
        self._unsure: set[TensorId] = set()  # tensors that may have zeros which are not known here
        self._maxima: dict[TensorId, TensorId] = {}  # each with the tensor that it was taken of
        self._shifted: set[TensorId] = set()  # scores less their maximum, which a softmax undoes

    def links(self, index: int, node: Node, fitted: Fitted) -> list[Link]:
        routes, function = fitted.fit.routes, fitted.function
        pairs = zip(node.sources, routes, strict=True)
        links = plain = [Link(source, route) for source, route in pairs if route is not None]
        masks = [self.known[source].mask for source in node.sources if source in self.known]
        rule = _RULES.get(function.name, _pointwise if function.name in _FUNCTIONS else None)
        if node.mask and node.sources:
            links = list(_through_kernel(plain[0], node.mask() != 0, fitted))
        elif node.mask or function.name == "constant":
            self._learn(index, _own_values(node, fitted), index)
        elif rule and (masks or 0 in function.operands):
            with np.errstate(all="ignore"):
                values, links = rule(self, plain, fitted)
            if values is not None:
                self._learn(index, values, masks[0] if masks else index)
        if list(map(id, links)) != list(map(id, plain)):
            self.applied[index] = masks[0] if masks and not node.mask else index
        self._note_what_is_lost(TensorId(index), node, fitted, followed=rule is not None)
        return [part for link in links for part in _halves(link)]

    def _note_what_is_lost(
        self, made: TensorId, node: Node, fitted: Fitted, followed: bool
    ) -> None:
        """A mask that is not followed here must leave a doubt wherever it could hide a read."""
        name, sources = fitted.function.name, set(node.sources)
        given = [self.known[source].values for source in sources if source in self.known]
        unsure = sources & self._unsure
        # Scores are blocked until something uses that, or overwrites it with a known value.
        used = made in self.known or name in ("attention", "where", "masked_fill")
        scaled = name in ("mul", "div") and not (
            made in self.known and _blocks(self.known[made].values)
        )
        dropped = any(map(_blocks, given)) and (scaled or not used) and name != "softmax"
        undone = name == "softmax" and made.node in self.applied and sources & self._shifted
        if (
            (dropped and not fitted.fit.weights)
            or undone
            or unsure & self.beside_input
            or (unsure and name in _PRODUCTS)
        ):
            self.doubtful.add(made.node)
        zeros = [values for values in given if (values == 0).any()]
        # Zeros for pairs of positions outlast sums and weights. Others rarely meet a product again.
        lasting = fitted.layer.pointwise or name or sources & self.beside_input
        lost = not followed and any(lasting or len(varying_axes(some == 0)) > 1 for some in zeros)
        if name == "matmul":  # zeros that meet zeros, or that the sum does not run over
            lost = any(given[1:] or 1 in some.shape[-2:] for some in zeros) or (
                bool(zeros) and len(sources) == 1
            )
        unseen = fitted.layer.marks_mask and not fitted.args.known
        if unseen or lost or (unsure and name not in ("exp", "sigmoid", "softmax")):
            self._unsure.add(made)
        if fitted.layer.name == "max":
            self._maxima[made] = node.sources[0]
        less_maximum = name == "sub" and self._maxima.get(node.sources[-1]) == node.sources[0]
        if less_maximum or (sources & self._shifted and (name == "copy" or name in _FUNCTIONS)):
            self._shifted.add(made)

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


def _own_values(node: Node, fitted: Fitted) -> Array:
    own = np.asarray(node.mask() if node.mask else fitted.function.operands[0], np.float32)
    if own.ndim and own.shape != per_sample(fitted.fit.shape):  # it differs from sample to sample
        raise limits.Exhausted
    return own.reshape((1,) * (len(fitted.fit.shape) + 1 - own.ndim) + own.shape)


def _blocks(values: Array) -> bool:
    """Whether some of them would be hidden from a softmax."""
    blocked = values <= _threshold(values)
    return bool(blocked.any() and (not blocked.all() or values.min() < values.max() + BLOCKED))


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
    """A blocking term stays blocking when data is added. So it is no number that could cancel."""
    known = reduce(np.add, (np.where(np.isnan(term), 0, term) for term in terms))
    rough = reduce(np.logical_or, (~(term > BLOCKED) for term in terms))
    return np.where(rough & ~(_blocks(known) & (known <= _threshold(known))), np.nan, known)


def _threshold(addends: Array) -> float:
    """A bias that falls little by little, as ALiBi's does, is no mask however low it gets."""
    graded = ((addends > BLOCKED) & (addends < BLOCKED / 2)).any()
    return _FAR_BELOW if graded else BLOCKED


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
    "relu": lambda x: np.where((x <= _FAR_BELOW) | (x == 0), 0, np.nan),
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
    **dict.fromkeys(("exp", "sigmoid"), lambda x: [~(x <= BLOCKED)]),
    "relu": lambda x: [~(x <= _FAR_BELOW)],
}


def _open(scores: Array, axis: int) -> Array:
    """Where a softmax along the axis gives weight: near its row's best, even if that is low."""
    scores = np.where(scores <= _threshold(scores), scores, 0)
    opened: Array = ~(scores - scores.max(axis, keepdims=True) <= BLOCKED) & (scores > -np.inf)
    return opened


def _shared(opened: Array, axis: int) -> Array:
    """The open scores that matter. A row's only open score has all the weight, whatever it is."""
    return opened if opened.shape[axis] == 1 else opened & (opened.sum(axis, keepdims=True) > 1)


def _softmax(masks: Masks, links: list[Link], fitted: Fitted) -> Result:
    ((source, route),) = links
    if not route or not isinstance(step := route[0], Along):
        return None, links
    opened = _open(masks.known[source].values, step.axis + 1)
    if opened.all():
        return None, links
    weights = np.where(opened, np.float32(np.nan), np.float32(0))
    shared = _shared(opened, step.axis + 1)
    return weights, [Link(source, [Keep(shared), step, Keep(shared)])]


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
    along = links[1].route[-1]
    if isinstance(along, Along) and isinstance(along.map, Prefix):
        masks.mover.afford((queries, queries))
        opened = opened & np.tri(queries, dtype=bool)
    shared = _shared(opened, -1)
    links[0] = _keeping(links[0], np.asarray(shared.any(-1, keepdims=True)))
    for index, pairs in ((1, shared), (2, opened)):
        at = len(links[index].route) - 1
        links[index] = _summed_over(links[index], at, rank - 2, queries, pairs[..., None])
    source, route = links[3]
    at = next(index for index, step in enumerate(route) if _is_sum(step))
    links[3] = Link(source, [*route[:at], Keep(shared), *route[at:]])
    return None, links


_RULES: dict[str, Callable[[Masks, list[Link], Fitted], Result]] = {
    "copy": _copy,
    "softmax": _softmax,
    "matmul": _matmul,
    "attention": _attention,
}
_PRODUCTS = ("mul", "and", "div", "matmul")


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
