"""Running a layer's rule on symbols, which stand for all sizes at once.

The rule is given a `Symbol` in place of each int that depends on the input's size. Arithmetic on
it builds an expression. Where the rule branches on a comparison, the `Path` takes one side, and
`decisions` runs the rule again for the other.

The contract with a rule, or with an index map that it builds:

- It may add, subtract and multiply sizes, take `//` and `%` by a number, compare them, and use
  `min`, `max`, `abs`, `prod`, `isinstance(size, int)` and `floor(size * scale)`.
- Whatever needs the one value of a size, such as `range`, an index, `float`, `/` or `**`, raises
  `Undecided`. The answer stays right, but `solve` then has to try sizes one by one.
- A size prints as "?", and a `Fraction` of two sizes is 1. Neither may decide a shape or a misfit.
- It keeps no size after it returns, so it passes none to a cached function.
- `Misfit` says that the sizes do not fit, and `SpecError` that the rule cannot tell. Any other
  exception is a fault of the rule, and is raised. Only a failed look-up or a division by zero is
  let pass, on a path for which no real sizes can be found.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import ceil, floor
from typing import Any, NamedTuple, NoReturn

from convcalc.limits import Budget
from convcalc.solver import Undecided, algebra, conditions
from convcalc.solver.algebra import Expression
from convcalc.solver.conditions import Condition
from convcalc.solver.regions import Box, Region
from convcalc.solver.sizes import Sizes

_SAMPLED = 32  # sizes of each axis that are searched where a path cannot be solved for all
_IMPOSSIBLE = object()  # the result of a path whose assumptions contradict each other


def _no_formula(*operands: object) -> NoReturn:
    raise Undecided("a layer uses a size in a way that has no formula")


class Path:
    """One run of a rule. At the forks it takes the `planned` sides, and then the true ones."""

    def __init__(self, box: Box, planned: Sequence[bool], budget: Budget) -> None:
        self.box, self.planned, self.budget = box, planned, budget
        self.forks: list[Condition] = []
        self.assumed: dict[Condition, bool] = {}  # these may contradict each other

    def symbol(self, expression: Expression) -> Any:
        return Symbol(expression, self) if expression.terms else expression.constant

    def decide(self, condition: Condition) -> bool:
        if not condition.wanted:
            return not self.decide(condition.negated())
        known = self.assumed.get(condition, conditions.settled(condition, self.box))
        if known is not None:
            return known
        sides = self._sides(condition)
        if sides and not all(sides):
            return bool(sides[0])
        self.budget.spend()
        taken = len(self.forks) >= len(self.planned) or self.planned[len(self.forks)]
        self.forks.append(condition)
        if sides:
            (self.box,) = sides[not taken]
        else:
            self.assumed[condition] = taken
        return taken

    def is_taken(self) -> bool:
        """Whether real sizes can be found that meet all that was assumed."""
        assumed = [c if holds else c.negated() for c, holds in self.assumed.items()]
        with suppress(Undecided):
            return bool(conditions.meeting(assumed, [self.box]))
        smallest = tuple(side & Sizes.span(1, side.least + _SAMPLED) for side in self.box)
        return bool(conditions.meeting(assumed, [smallest]))

    def _sides(self, condition: Condition) -> list[list[Box]] | None:
        """None for a hard condition, which is solved only if it turns out to matter."""
        expression = condition.expression
        if len(algebra.axes_of(expression)) > 1 or algebra.multiplies(expression):
            return None
        try:
            return [conditions.narrowed(c, self.box) for c in (condition, condition.negated())]
        except Undecided:
            return None


def expression_of(value: Any) -> Expression:
    if type(value) is Symbol:
        return value.expression
    if type(value) is Truth:
        return value.as_number()
    return algebra.number(value) if isinstance(value, int) else _no_formula()


class Truth:
    """A comparison. It forks the path only when a rule branches on it."""

    __slots__ = ("condition", "path")

    def __init__(self, condition: Condition, path: Path) -> None:
        self.condition, self.path = condition, path

    def __bool__(self) -> bool:
        return self.path.decide(self.condition)

    def __index__(self) -> int:
        return int(bool(self))

    def __hash__(self) -> int:
        return hash(bool(self))

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def as_number(self) -> Expression:
        """1 or 0. For the sign of a bounded expression that is a floor, and needs no fork."""
        expression, equality, wanted = self.condition
        trend = algebra.trend(expression) if len(algebra.axes_of(expression)) == 1 else None
        if equality or not wanted or not trend or trend.slope or trend.high < 0:
            return algebra.number(int(self))
        reach = max(ceil(-trend.low), floor(trend.high) + 1)
        return algebra.quotient(algebra.shifted(expression, reach), reach)


class _Scaling:
    """A size times a float, on its way to being rounded down."""

    def __init__(self, size: Symbol, scale: float) -> None:
        self.size, self.scale = size, scale

    def __floor__(self) -> Any:
        return self.size.path.symbol(algebra.scaled(self.size.expression, self.scale))

    def __eq__(self, other: Any) -> Any:
        if not algebra.is_exact(self.scale):
            _no_formula()
        numerator, denominator = self.scale.as_integer_ratio()
        return self.size * numerator == other * denominator

    __float__ = __index__ = __round__ = __ceil__ = __lt__ = __le__ = __gt__ = __ge__ = _no_formula
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _no_formula


class Symbol:
    """No subclass of int, so that built-ins such as `range` cannot quietly take one value."""

    __slots__ = ("expression", "path")
    # A fraction of two sizes is a resize's ratio, which says what is read and never what fits.
    numerator = denominator = 1

    def __init__(self, expression: Expression, path: Path) -> None:
        self.expression, self.path = expression, path

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Rules tell a size from the free batch N with isinstance."""
        return int

    def __hash__(self) -> int:
        """Any two may be equal, so a set or a dict has to compare them."""
        return 0

    def __format__(self, spec: str) -> str:
        return "?"

    def __index__(self) -> int:
        low, high = algebra.bounds(self.expression, conditions.intervals(self.path.box))
        if low != high:
            _no_formula()
        return low

    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _no_formula

    def __add__(self, other: Any) -> Any:
        return self.path.symbol(algebra.plus(self.expression, expression_of(other)))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self.path.symbol(algebra.plus(self.expression, expression_of(other), -1))

    def __rsub__(self, other: Any) -> Any:
        return self.path.symbol(algebra.plus(expression_of(other), self.expression, -1))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __mul__(self, other: Any) -> Any:
        if type(other) is float:
            return _Scaling(self, other)
        return self.path.symbol(algebra.product(self.expression, expression_of(other)))

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return self.path.symbol(algebra.quotient(self.expression, other.__index__()))

    def __mod__(self, other: Any) -> Any:
        return self.path.symbol(algebra.remainder(self.expression, other.__index__()))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rfloordiv__(self, other: int) -> int:
        return other // self.__index__()

    def __rmod__(self, other: int) -> Any:
        """An index that counts from either end."""
        if -self <= other < self:
            return other if other >= 0 else self + other
        return other % self.__index__()

    def _truth(self, difference: Any, equality: bool = False, wanted: bool = True) -> Any:
        if type(difference) is Symbol:
            return Truth(Condition(difference.expression, equality, wanted), self.path)
        return (difference == 0 if equality else difference >= 0) == wanted

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __eq__(self, other: object) -> Any:
        return isinstance(other, int) and self._truth(self - other, True)

    def __ne__(self, other: object) -> Any:
        return not isinstance(other, int) or self._truth(self - other, True, False)

    def __ge__(self, other: Any) -> Any:
        return self._truth(self - other)

    def __gt__(self, other: Any) -> Any:
        return self._truth(self - other - 1)

    def __le__(self, other: Any) -> Any:
        return self._truth(other - self)

    def __lt__(self, other: Any) -> Any:
        return self._truth(other - self - 1)


class Fork(NamedTuple):
    condition: Condition
    yes: Any  # a result, or another fork
    no: Any


def decisions(run: Callable[[Path], Any], box: Box, budget: Budget) -> Any:
    """The tree of everything that `run` returns in the box, less the forks that change nothing."""

    def grown(planned: Sequence[bool]) -> Any:
        path = Path(box, planned, budget)
        tree = _result(run, path)
        for depth in reversed(range(len(planned), len(path.forks))):
            other = grown([*planned, *[True] * (depth - len(planned)), False])
            if tree is _IMPOSSIBLE:
                tree = other
            elif other is not _IMPOSSIBLE and other != tree:
                tree = Fork(path.forks[depth], tree, other)
        return tree

    return grown(())


def _result(run: Callable[[Path], Any], path: Path) -> Any:
    try:
        return run(path)
    except (LookupError, ZeroDivisionError):
        # A reshape runs out of axes on a path that takes equal products to be unequal.
        if path.is_taken():
            raise
        return _IMPOSSIBLE


def results(tree: Any, region: Region) -> Iterator[tuple[Any, Region]]:
    """Each result but None, with the part of the region that leads to it."""
    if type(tree) is not Fork:
        if tree is not None:
            yield tree, region
        return
    for condition, branch in ((tree.condition, tree.yes), (tree.condition.negated(), tree.no)):
        if branch is not None and (part := conditions.meeting([condition], region)):
            yield from results(branch, part)
