"""Reads a solution's words and formulas as a person or a program would."""

import ast
import operator
import re

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
}


def computed(formula, **sizes):
    def value(node):
        match node:
            case ast.Constant(number):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(ast.Name("int"), [inner]):
                return int(value(inner))
            case ast.IfExp(test, yes, no):
                return value(yes if value(test) else no)
            case ast.BoolOp(op, values):
                return (all if isinstance(op, ast.And) else any)(map(value, values))
            case ast.Compare(left, ops, others):
                ends = [value(each) for each in (left, *others)]
                return all(_OPERATORS[type(op)](*ends[i : i + 2]) for i, op in enumerate(ops))
        raise AssertionError(f"unexpected Python in {formula}")

    return value(ast.parse(formula, mode="eval").body)


def in_data(stretches, size):
    return any(
        each["from"] <= size <= (each["to"] or size)
        and any(first <= size % each["period"] <= last for first, last in each["remainders"])
        for each in stretches
    )


def in_rule(rule, size):
    rule = rule.partition(" (")[0]
    return rule != "none" and any(_in_clause(clause, size) for clause in rule.split("; "))


def _in_run(text, size):
    first, _, last = text.partition(" to ")
    return int(first) <= size <= int(last or first)


def _in_clause(clause, size):
    if simple := re.fullmatch(r"(?:only )?([\d to]+)", clause):
        return _in_run(simple[1], size)
    pattern, first, last = re.fullmatch(r"(.*?),? from (\d+)(?: to (\d+))?", clause).groups()
    if not int(first) <= size <= int(last or size):
        return False
    if pattern in ("any size", "odd sizes"):
        return pattern == "any size" or size % 2 == 1
    if multiples := re.fullmatch(r"multiples of (\d+)", pattern):
        return size % int(multiples[1]) == 0
    remainders, period = pattern.split(" more than a multiple of ")
    return any(_in_run(run, size % int(period)) for run in re.split(", | or ", remainders))
