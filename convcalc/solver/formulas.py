"""A tensor's sizes as functions of the input's, across all the sizes that work."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from operator import or_

from convcalc.shapes import Dim
from convcalc.solver import Undecided, algebra, conditions, regions
from convcalc.solver.algebra import Atom, Expression, Floor, Product, Scaled, Variable
from convcalc.solver.conditions import Condition
from convcalc.solver.regions import Box, Point, Region
from convcalc.solver.shape_pass import Formulas, as_expression
from convcalc.solver.sizes import END, Sizes

Pieces = dict[Expression, Region]


def _variable(axis: int) -> Expression:
    return algebra.alone(Variable(axis))


class OutputFormulas:
    """A tensor's shape in each region of sizes. `shape` is its formula on the largest inputs."""

    def __init__(self, shapes: Sequence[tuple[Formulas, Region]]) -> None:
        self.shapes = shapes
        self.shape: Formulas = max(self.shapes, key=lambda pair: max(map(_extent, pair[1])))[0]
        # With `squeeze`, small inputs lose axes.
        self.same_rank = all(len(shape) == len(self.shape) for shape, _ in self.shapes)

    def axes_following(self, variable: int) -> list[int]:
        sizes = enumerate(map(as_expression, self.shape))
        return [axis for axis, size in sizes if algebra.axes_of(size) == {variable}]

    def giving(self, wanted: dict[int, Dim]) -> Region:
        """The inputs for which the given axes have the given sizes."""
        found: Region = []
        for shape, region in self.shapes:
            if len(shape) == len(self.shape):
                pairs = [(shape[axis], size) for axis, size in wanted.items()]
                equal = [conditions.equal(*map(as_expression, pair)) for pair in pairs]
                found += conditions.meeting(equal, region)
        return regions.simplified(found)

    def nearest(self, wanted: dict[int, Dim], box: Box, step: int) -> tuple[Point, Point] | None:
        """An input in the box with the next smaller or larger sizes on those axes, and those."""
        found: list[tuple[Point, Point]] = []
        for shape, region in self.shapes if self.same_rank else ():
            sizes = [as_expression(shape[axis]) for axis in wanted]
            gaps = [
                algebra.plus(a, as_expression(b), -1)
                for a, b in zip(sizes, wanted.values(), strict=True)
            ]
            if any(len(algebra.axes_of(gap)) > 1 for gap in gaps):
                continue
            beyond = [Condition(algebra.multiple(gap, step)) for gap in gaps]
            for part in conditions.meeting(beyond, regions.common(region, box)):
                point = tuple(side.least if step > 0 else side.most or side.least for side in part)
                found.append((point, tuple(algebra.value_at(size, point) for size in sizes)))
        return min(found, key=lambda pair: step * sum(pair[1]), default=None)

    def _pieces(self, axis: int) -> Pieces:
        """The formula for the largest inputs comes first."""
        pieces: Pieces = {as_expression(self.shape[axis]): []}
        for shape, region in self.shapes:
            pieces.setdefault(as_expression(shape[axis]), []).extend(region)
        return pieces

    def text(self, axis: int, names: Sequence[str]) -> str | None:
        """Python for one axis, right for every size that works."""
        if not self.same_rank:
            return None
        if isinstance(size := self.shape[axis], str):
            return size
        pieces = self._pieces(axis)
        for candidate in (*_constant(pieces), *_straight(pieces), *pieces):
            if all(_agree(candidate, other, region) for other, region in pieces.items()):
                return _python(candidate, names)
        return _conditional(pieces, names)

    def ratio(self, axis: int) -> Fraction | None:
        """Outputs for each input, in the long run."""
        size = as_expression(self.shape[axis])
        trend = algebra.trend(size) if len(algebra.axes_of(size)) == 1 else None
        if not (trend and trend.slope > 0 and self.same_rank):
            return None
        return trend.slope if trend.period else trend.slope.limit_denominator(10**6)

    def proportional(self, axis: int, variable: int, ratio: Fraction, box: Box) -> Sizes | None:
        """The sizes for which the axis is exactly `ratio` times as long as the input's."""
        wanted, missed = algebra.multiple(_variable(variable), ratio.numerator), list[Box]()
        try:
            for size, region in self._pieces(axis).items():
                exact = conditions.equal(algebra.multiple(size, ratio.denominator), wanted)
                missed += conditions.meeting([exact.negated()], regions.common(region, box))
            return box[variable] - reduce(or_, (part[variable] for part in missed), Sizes())
        except Undecided:
            return None


def _extent(box: Box) -> tuple[int, int]:
    return sum(side.most is None for side in box), sum(side.most or 0 for side in box)


def _agree(a: Expression, b: Expression, region: Region) -> bool:
    return conditions.holds_throughout(conditions.equal(a, b), region)


def _constant(pieces: Pieces) -> list[Expression]:
    """A candidate formula: where only a bounded range of sizes works, all may give one value."""
    expression, (box, *_) = next(iter(pieces.items()))
    if not all(box[axis].most for axis in algebra.axes_of(expression)):
        return []
    return [algebra.number(algebra.value_at(expression, regions.corner(box)))]


def _straight(pieces: Pieces) -> list[Expression]:
    """A candidate formula: a straight line. A U-Net's 16 * (L // 16) is L wherever it works."""
    expression, region = next(iter(pieces.items()))
    axes, box = algebra.axes_of(expression), max(region, key=_extent)
    trend = algebra.trend(expression) if len(axes) == 1 else None
    if not (trend and trend.period) or box[min(axes)].most is not None:
        return []
    rise, run, point = trend.slope.numerator, trend.slope.denominator, regions.corner(box)
    offset = run * algebra.value_at(expression, point) - rise * point[min(axes)]
    line = algebra.shifted(algebra.multiple(_variable(min(axes)), rise), offset)
    return [algebra.quotient(line, run)]


def _conditional(pieces: Pieces, names: Sequence[str]) -> str:
    (last, _), *others = pieces.items()
    everywhere = regions.hull([box for region in pieces.values() for box in region])
    text = _python(last, names)
    for expression, region in others:
        tests = [_test(box, everywhere, names) for box in regions.joined(region)]
        text = f"{_python(expression, names)} if {' or '.join(tests)} else {text}"
    return text


def _test(box: Box, everywhere: Box, names: Sequence[str]) -> str:
    sides = zip(box, everywhere, names, strict=False)
    tests = [_membership(side, name) for side, whole, name in sides if whole - side]
    return " and ".join(
        f"({test})" if len(tests) > 1 and " or " in test else test for test in tests
    )


def _membership(sizes: Sizes, name: str) -> str:
    """A Python condition that holds for just these sizes."""
    tests = []
    for start, stop, period, residues in sizes.stretches:
        test = _within(name, start, stop) if stop < END else f"{name} >= {start}"
        if period > 1:
            some = " or ".join(_within(f"{name} % {period}", *run) for run in residues)
            test += f" and ({some})" if len(residues) > 1 else f" and {some}"
        tests.append(test)
    return " or ".join(tests)


def _within(text: str, start: int, stop: int) -> str:
    return f"{text} == {start}" if stop == start + 1 else f"{start} <= {text} <= {stop - 1}"


def _python(expression: Expression, names: Sequence[str]) -> str:
    terms = [(_term(atom, abs(n), names), n) for atom, n in _textbook(expression).terms]
    terms.sort(key=lambda term: (term[1] < 0, term[0]))
    constant = _textbook(expression).constant
    terms += [(str(abs(constant)), constant)] if constant or not terms else []
    text = "".join(f" {'-' if sign < 0 else '+'} {term}" for term, sign in terms)
    return text[3:] if terms[0][1] >= 0 else f"0{text}"


def _textbook(expression: Expression) -> Expression:
    """One floor as (L + 31) // 32 if that needs no minus, and else as (L - 400) // 320 + 1."""
    if len(expression.terms) != 1:
        return expression
    ((atom, times),) = expression.terms
    if not isinstance(atom, Floor) or times != 1 or not atom.inner.constant:
        return expression
    outside = int(expression.constant < 0)
    inner = algebra.shifted(atom.inner, (expression.constant - outside) * atom.divisor)
    return algebra.shifted(algebra.alone(Floor(inner, atom.divisor)), outside)


def _term(atom: Atom, times: int, names: Sequence[str]) -> str:
    if isinstance(atom, Variable):
        text = names[atom.axis]
    elif isinstance(atom, Product):
        text = " * ".join(_operand(factor, names) for factor in atom.factors)
    elif isinstance(atom, Scaled):
        text = f"int({_operand(atom.inner, names)} * {atom.scale!r})"
    else:
        text = f"{_operand(atom.inner, names)} // {atom.divisor}"
        text = text if times == 1 else f"({text})"
    return text if times == 1 else f"{times} * {text}"


def _operand(expression: Expression, names: Sequence[str]) -> str:
    text = _python(expression, names)
    return text if text.isalnum() else f"({text})"
