"""Exactly which sizes meet a condition on an expression."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import ceil, floor, isqrt
from typing import NamedTuple

from convcalc import limits
from convcalc.indexing import runs
from convcalc.indexing.runs import Runs
from convcalc.limits import Budget
from convcalc.solver import Undecided, algebra, regions
from convcalc.solver.algebra import Atom, Expression, Floor, Interval, Product, Variable
from convcalc.solver.regions import Box, Region
from convcalc.solver.sizes import END, Sizes, Stretch

_IRREGULAR = "a float scale factor or a product of sizes leaves no pattern to prove"


class Entangled(Undecided):
    """Several axes depend on each other in a way that no list of boxes describes."""


class Condition(NamedTuple):
    """`expression` is zero if `equality`, else at least zero. `wanted` False negates that."""

    expression: Expression
    equality: bool = False
    wanted: bool = True

    def negated(self) -> Condition:
        return Condition(self.expression, self.equality, not self.wanted)


def equal(a: Expression, b: Expression) -> Condition:
    return Condition(algebra.plus(a, b, -1), True)


def intervals(box: Box) -> list[Interval]:
    return [(side.stretches[0].start, side.stretches[-1].stop - 1) for side in box]


def settled(condition: Condition, box: Box) -> bool | None:
    """Whether it holds, if a quick look shows that to be the same all over the box."""
    low, high = algebra.bounds(condition.expression, intervals(box))
    if high < 0 or (condition.equality and low > 0):
        return not condition.wanted
    if low == high if condition.equality else low >= 0:
        return condition.wanted
    return None


def meeting(conditions: Iterable[Condition], region: Region) -> Region:
    for condition in conditions:
        region = [part for box in region for part in narrowed(condition, box)]
    return region


def narrowed(condition: Condition, box: Box) -> Region:
    """The part of the box in which the condition holds."""
    if (everywhere := settled(condition, box)) is not None:
        return [box] * everywhere
    axis, *others = algebra.axes_of(condition.expression)
    if others:
        return _coupled(condition, box)
    return regions.with_side(box, axis, _on_side(condition, axis, box[axis]))


@lru_cache(maxsize=4096)
def _on_side(condition: Condition, axis: int, side: Sizes) -> Sizes:
    expression, equality, wanted = condition
    if not wanted:
        return side - _on_side(condition.negated(), axis, side)
    side &= _not_negative(expression, axis, side)
    if side and equality:
        side &= _not_negative(algebra.multiple(expression, -1), axis, side)
    return side


def _not_negative(expression: Expression, axis: int, side: Sizes) -> Sizes:
    """Where an expression of one axis is at least zero. It is right at least within `side`."""
    if len(expression.terms) == 1:
        ((atom, times),) = expression.terms
        if times < 0:
            return ~_not_negative(algebra.plus(algebra.number(-1), expression, -1), axis, side)
        least = -(expression.constant // times)
        if isinstance(atom, Variable):
            return Sizes.span(least)
        if isinstance(atom, Floor):
            return _not_negative(algebra.shifted(atom.inner, -least * atom.divisor), axis, side)
    start, stop = side.least, side.stretches[-1].stop
    trend = algebra.trend(expression)
    if trend is None:
        return Sizes.listed(_bisected(expression, axis, start, stop))
    slope, low, high, period = trend
    before = after = Sizes()
    if slope:
        # Outside these ends the slope alone decides the sign.
        first, last = sorted((-low / slope, -high / slope))
        start, stop = max(start, floor(first)), min(stop, ceil(last) + 1)
        before, after = (before, Sizes.span(stop)) if slope > 0 else (Sizes.span(1, start), after)
    elif low > -1 or high < 0:
        return Sizes.span() if low > -1 else Sizes()
    elif period and period < stop - start:
        return Sizes([Stretch(1, END, period, _bisected(expression, axis, 0, period))])
    if period is None and stop - start > limits.SOLVE_RUNS and len(expression.terms) > 1:
        raise Undecided(_IRREGULAR)
    return before | Sizes.listed(_bisected(expression, axis, start, stop)) | after


def _bisected(expression: Expression, axis: int, start: int, stop: int) -> Runs:
    """Halves the range until the bounds on each piece agree in sign."""
    budget = Budget(limits.SOLVE_RUNS, lambda: Undecided(_IRREGULAR))
    found, waiting = [], [(start, stop)] if start < stop else []
    while waiting:
        budget.spend()
        start, stop = waiting.pop()
        low, high = algebra.bounds(expression, [(start, stop - 1)] * (axis + 1))
        if low >= 0:
            found.append((start, stop))
        elif high >= 0:
            middle = (start + stop) // 2
            waiting += [(start, middle), (middle, stop)]
    return runs.joined(found)


def _coupled(condition: Condition, box: Box) -> Region:
    expression = condition.expression
    (atom, times), *others = expression.terms
    if condition.equality and condition.wanted and not others and isinstance(atom, Product):
        total, rest = divmod(-expression.constant, times)
        return [] if rest else _factored(atom, total, box)
    if condition.equality and (found_modulus := _modulus(expression)):
        dividing = _divisible(*found_modulus, box)
        return dividing if condition.wanted else regions.without([box], dividing)
    # Take the values of one axis in turn, until the bounds settle all that is left.
    atom, found = _atom_of_one_axis(expression), list[Box]()
    for _ in range(limits.SOLVE_COUPLED):
        if (everywhere := settled(condition, box)) is not None:
            return regions.joined(found + [box] * everywhere)
        value = algebra.bounds(algebra.alone(atom), intervals(box))[0]
        at_value = equal(algebra.alone(atom), algebra.number(value))
        fixed = condition._replace(expression=algebra.replaced(expression, atom, value))
        found += meeting([at_value, fixed], [box])
        if not (left := narrowed(at_value.negated(), box)):
            return regions.joined(found)
        (box,) = left
    raise Entangled("the axes depend on each other")


def _atom_of_one_axis(expression: Expression) -> Atom:
    atom = min(expression.terms, key=lambda term: min(algebra.axes_of(algebra.alone(term[0]))))[0]
    if len(algebra.axes_of(algebra.alone(atom))) == 1:
        return atom
    return _atom_of_one_axis(algebra.parts(atom)[0])


def _divisors(total: int) -> list[int]:
    if total > limits.SOLVE_PRODUCT:
        raise Entangled("the axes must multiply to a very large number")
    small = [value for value in range(1, isqrt(max(total, 0)) + 1) if total % value == 0]
    return sorted({*small, *(total // value for value in small)})


def _modulus(expression: Expression) -> tuple[Product, int] | None:
    """(P, d) if the expression is zero just where d divides the product P, as for a reshape."""
    floors = [atom for atom, _ in expression.terms if isinstance(atom, Floor)]
    if len(floors) != 1 or len(floors[0].inner.terms) != 1 or floors[0].inner.constant:
        return None
    (inner, divisor), ((atom, _),) = floors[0], floors[0].inner.terms
    times = dict(expression.terms)[floors[0]]
    remainder = algebra.multiple(algebra.remainder(inner, divisor), -times)
    alike = algebra.multiple(expression, divisor) == remainder
    return (atom, divisor) if alike and isinstance(atom, Product) else None


def _divisible(atom: Product, divisor: int, box: Box) -> Region:
    """Where `divisor` divides the product: each way to share it between the factors."""
    first, rest = atom.factors[0], algebra.product_of(atom.factors[1:])
    left, found = [box], list[Box]()
    for share in reversed(_divisors(divisor)):
        holds = Condition(algebra.remainder(first, share), True)
        found += meeting([holds, Condition(algebra.remainder(rest, divisor // share), True)], left)
        left = meeting([holds.negated()], left)
    return found


def _factored(atom: Product, total: int, box: Box) -> Region:
    """Each way to write `total` as the product of the factors."""
    first, rest = atom.factors[0], algebra.product_of(atom.factors[1:])
    return [
        part
        for value in _divisors(total)
        for part in meeting(
            [equal(first, algebra.number(value)), equal(rest, algebra.number(total // value))],
            [box],
        )
    ]


def holds_throughout(condition: Condition, region: Region) -> bool:
    try:
        return not meeting([condition.negated()], region)
    except Undecided:
        return False


@lru_cache(maxsize=4096)
def shortest(expression: Expression) -> Expression:
    """The expression as a single floor where that is equal, as after a pool with ceil_mode."""
    plain = len(expression.terms) < 2 and not any(
        len(part.terms) > 1 for atom, _ in expression.terms for part in algebra.parts(atom)
    )
    axes = () if plain else algebra.axes_of(expression)
    trend = algebra.trend(expression) if len(axes) == 1 else None
    if not (trend and trend.period and trend.slope > 0):
        return expression
    axis = min(axes)
    anywhere = [(Sizes.span(),) * (axis + 1)]
    at_zero = algebra.value_at(expression, [0] * (axis + 1))
    rises = meeting([Condition(algebra.shifted(expression, -at_zero - 1))], anywhere)
    for step in (trend.slope.denominator, trend.period) if rises else ():
        size = algebra.shifted(algebra.alone(Variable(axis)), step - rises[0][axis].least)
        steps = algebra.multiple(algebra.quotient(size, step), int(trend.slope * step))
        if holds_throughout(equal(algebra.shifted(steps, at_zero), expression), anywhere):
            return algebra.shifted(steps, at_zero)
    return expression
