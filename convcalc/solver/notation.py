"""Sets of sizes in plain words, and expressions as Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from convcalc.solver import algebra
from convcalc.solver.algebra import Atom, Expression, Floor, Product, Scaled, Variable
from convcalc.solver.sizes import END, Sizes, Stretch

_LISTED = 12


def rule(sizes: Sizes) -> str:
    if not sizes:
        return "none"
    if sizes.least == sizes.most:
        return f"only {sizes.least}"
    return "; ".join(_shortened(map(_stretch_rule, sizes.stretches)))


def rule_so_far(sizes: Sizes, last: int) -> str:
    """The rule of sizes that were tried up to `last`, which must not read as the largest."""
    *earlier, final = sizes.stretches
    if final.up(final.stop) <= last:
        return f"{rule(sizes)} (larger sizes that were not tried may work too)"
    return f"{rule(Sizes([*earlier, final._replace(stop=END)]))} (as far as tried)"


def _shortened(items: Iterable[str]) -> list[str]:
    listed = list(items)
    return listed if len(listed) <= _LISTED else [*listed[: _LISTED - 1], "…", listed[-1]]


def _run(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start} to {stop - 1}"


def _stretch_rule(stretch: Stretch) -> str:
    start, stop, period, residues = stretch
    if period == 1:
        return _run(start, stop) if stop < END else f"any size from {start}"
    ends = f"from {start}" + (f" to {stop - 1}" if stop < END else "")
    if residues == ((0, 1),):
        return f"multiples of {period}, {ends}"
    if period == 2:
        return f"odd sizes, {ends}"
    *first, last = _shortened(_run(*run) for run in residues)
    remainders = f"{', '.join(first)} or {last}" if first else last
    return f"{remainders} more than a multiple of {period}, {ends}"


def data(sizes: Sizes) -> list[dict[str, Any]]:
    """The whole set for a program. Every range includes both of its ends."""
    return [
        {
            "from": start,
            "to": stop - 1 if stop < END else None,
            "period": period,
            "remainders": [[first, after - 1] for first, after in residues],
        }
        for start, stop, period, residues in sizes.stretches
    ]


def membership(sizes: Sizes, name: str) -> str:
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


def python(expression: Expression, names: Sequence[str]) -> str:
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
    text = python(expression, names)
    return text if text.isalnum() else f"({text})"
