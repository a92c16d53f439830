"""Sizes as expressions of the input's sizes: sums of floors, products and float scalings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from math import floor, gcd, lcm, prod
from typing import NamedTuple

from convcalc import limits
from convcalc.solver import Undecided

Interval = tuple[int, int]  # both ends included


class Variable(NamedTuple):
    axis: int


class Floor(NamedTuple):
    """inner // divisor"""

    inner: Expression
    divisor: int


class Scaled(NamedTuple):
    """int(inner * scale), in floats."""

    inner: Expression
    scale: float


class Product(NamedTuple):
    factors: tuple[Expression, ...]


Atom = Variable | Floor | Scaled | Product


class Expression(NamedTuple):
    """`constant` plus each atom times its coefficient."""

    terms: frozenset[tuple[Atom, int]]
    constant: int = 0


def number(value: int) -> Expression:
    return Expression(frozenset(), value)


def alone(atom: Atom) -> Expression:
    return Expression(frozenset([(atom, 1)]))


def plus(a: Expression, b: Expression, times: int = 1) -> Expression:
    """a + times·b"""
    constant = a.constant + times * b.constant
    if not b.terms:
        return Expression(a.terms, constant)
    terms = dict(a.terms)
    for atom, coefficient in b.terms:
        terms[atom] = terms.get(atom, 0) + times * coefficient
    return Expression(frozenset([term for term in terms.items() if term[1]]), constant)


def shifted(a: Expression, amount: int) -> Expression:
    return Expression(a.terms, a.constant + amount)


def multiple(a: Expression, times: int) -> Expression:
    return a if times == 1 else plus(number(0), a, times)


@lru_cache(maxsize=4096)
def product(a: Expression, b: Expression) -> Expression:
    if not (a.terms and b.terms):
        return multiple(a, b.constant) if a.terms else multiple(b, a.constant)
    times, found = 1, list[Expression]()
    for side in (a, b):
        common = gcd(side.constant, *(coefficient for _, coefficient in side.terms))
        times, side = times * common, quotient(side, common)
        atom = next(iter(side.terms))[0]
        found += atom.factors if type(atom) is Product and side == alone(atom) else [side]
    found.sort(key=lambda factor: (min(axes_of(factor)), hash(factor)))
    return multiple(alone(Product(tuple(found))), times)


@lru_cache(maxsize=4096)
def quotient(a: Expression, divisor: int) -> Expression:
    """a // divisor, with nested floors folded into one."""
    if divisor < 0:
        return quotient(multiple(a, -1), -divisor)
    even = frozenset([(atom, n // divisor) for atom, n in a.terms if n % divisor == 0])
    whole = Expression(even, a.constant // divisor)
    rest = [(atom, n) for atom, n in a.terms if n % divisor]
    if not rest:
        return whole
    if all(n < 0 for _, n in rest):
        opposite = Expression(frozenset([(atom, -n) for atom, n in rest]), -(a.constant % divisor))
        return plus(whole, quotient(shifted(opposite, divisor - 1), divisor), -1)
    common = gcd(divisor, *(n for _, n in rest))
    offset, divisor = a.constant % divisor // common, divisor // common
    rest = [(atom, n // common) for atom, n in rest]
    atom, coefficient = rest[0]
    if len(rest) == coefficient == 1 and type(atom) is Floor:
        inner = shifted(atom.inner, offset * atom.divisor)
        return plus(whole, quotient(inner, divisor * atom.divisor))
    return plus(whole, alone(Floor(Expression(frozenset(rest), offset), divisor)))


def remainder(a: Expression, divisor: int) -> Expression:
    return plus(a, quotient(a, divisor), -divisor)


def is_exact(scale: float) -> bool:
    """Floats multiply exactly by a short binary fraction, such as 1.5, but not by 1.15."""
    return float(scale).as_integer_ratio()[0].bit_length() <= 16


def scaled(a: Expression, scale: float) -> Expression:
    """int(a * scale)"""
    if is_exact(scale):
        numerator, denominator = scale.as_integer_ratio()
        return quotient(multiple(a, numerator), denominator)
    return alone(Scaled(a, scale)) if a.terms else number(floor(a.constant * scale))


def parts(atom: Atom) -> Sequence[Expression]:
    if isinstance(atom, Variable):
        return ()
    return atom.factors if isinstance(atom, Product) else (atom.inner,)


def factors(a: Expression) -> Sequence[Expression]:
    """The sizes that a flattened size was made from, or else the size itself."""
    atoms = [atom for atom, _ in a.terms]
    return atoms[0].factors if len(atoms) == 1 and isinstance(atoms[0], Product) else (a,)


def replaced(a: Expression, old: Atom, value: int) -> Expression:
    total = number(a.constant)
    for atom, coefficient in a.terms:
        inner = [replaced(part, old, value) for part in parts(atom)]
        if atom == old:
            new = number(value)
        elif isinstance(atom, Floor):
            new = quotient(inner[0], atom.divisor)
        elif isinstance(atom, Scaled):
            new = scaled(inner[0], atom.scale)
        else:
            new = product_of(inner) if inner else alone(atom)
        total = plus(total, new, coefficient)
    return total


def product_of(sizes: Iterable[Expression]) -> Expression:
    total = number(1)
    for size in sizes:
        total = product(total, size)
    return total


def axes_of(a: Expression) -> frozenset[int]:
    return _survey(a.terms)[0]


def multiplies(a: Expression) -> bool:
    return any(type(atom) is Product or any(map(multiplies, parts(atom))) for atom, _ in a.terms)


@lru_cache(maxsize=4096)
def _survey(terms: frozenset[tuple[Atom, int]]) -> tuple[frozenset[int], int]:
    """The axes in a sum, and how many atoms it takes to write it."""
    inner = [_survey(part.terms) for atom, _ in terms for part in parts(atom)]
    length = len(terms) + sum(length for _, length in inner)
    if length > limits.SOLVE_TERMS:
        raise Undecided("the formula of a size grows too long")
    own = [atom.axis for atom, _ in terms if isinstance(atom, Variable)]
    return frozenset(own).union(*(axes for axes, _ in inner)), length


def bounds(a: Expression, sizes: Sequence[Interval]) -> Interval:
    """An interval that holds every value. It is exact where each axis has one size."""
    low = high = a.constant
    for atom, coefficient in a.terms:
        if isinstance(atom, Variable):
            least, most = sizes[atom.axis]
        elif isinstance(atom, Floor):
            least, most = bounds(atom.inner, sizes)
            least, most = least // atom.divisor, most // atom.divisor
        elif isinstance(atom, Scaled):
            least, most = (floor(end * atom.scale) for end in bounds(atom.inner, sizes))
        else:
            # Only sizes are multiplied, and wherever a size counts it is at least one.
            ends = [bounds(factor, sizes) for factor in atom.factors]
            least, most = (prod(max(end[side], 0) for end in ends) for side in (0, 1))
        low += coefficient * (least if coefficient > 0 else most)
        high += coefficient * (most if coefficient > 0 else least)
    return low, high


def value_at(a: Expression, point: Sequence[int]) -> int:
    return bounds(a, [(size, size) for size in point])[0]


class Trend(NamedTuple):
    """An expression of one size L is slope·L, plus something from `low` to `high`."""

    slope: Fraction
    low: Fraction
    high: Fraction
    period: int | None  # after which that something repeats


@lru_cache(maxsize=4096)
def trend(a: Expression) -> Trend | None:
    """None where sizes are multiplied."""
    slope, low, high = Fraction(0), Fraction(a.constant), Fraction(a.constant)
    period: int | None = 1
    for atom, coefficient in a.terms:
        own = _trend_of(atom)
        if own is None:
            return None
        ends = sorted((coefficient * own.low, coefficient * own.high))
        slope, low, high = slope + coefficient * own.slope, low + ends[0], high + ends[1]
        period = period and own.period and lcm(period, own.period)
    return Trend(slope, low, high, period)


@lru_cache(maxsize=4096)
def _trend_of(atom: Atom) -> Trend | None:
    if isinstance(atom, Variable):
        return Trend(Fraction(1), Fraction(0), Fraction(0), 1)
    if isinstance(atom, Product) or (inner := trend(atom.inner)) is None:
        return None
    if isinstance(atom, Scaled):
        scale = Fraction(atom.scale)
        return Trend(inner.slope * scale, inner.low * scale - 1, inner.high * scale + 1, None)
    slope, divisor = inner.slope / atom.divisor, atom.divisor
    period = inner.period and inner.period * (slope * inner.period).denominator
    return Trend(slope, (inner.low - divisor + 1) / divisor, inner.high / divisor, period)
