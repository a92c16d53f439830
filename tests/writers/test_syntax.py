import ast
import random

from convcalc.writers.syntax import call, expression
from convcalc.writers.wrapping import WIDTH, wrapped

OPERATORS = [ast.Add(), ast.Sub(), ast.Mult(), ast.Div(), ast.Pow(), ast.MatMult()]


def drawn(pick, depth):
    if depth == 0:
        return pick.choice([ast.Name("n" * pick.randint(1, 30)), expression(-2), expression("a'é")])
    first, second = drawn(pick, depth - 1), drawn(pick, pick.randrange(depth))
    return pick.choice(
        [
            *(ast.BinOp(first, op, second) for op in OPERATORS),
            *(ast.BinOp(second, op, first) for op in OPERATORS),
            *map(expression, [(first,), [first, second], {"a": first, "b": second}]),
            call("f", first, dim=second),
            call(ast.Attribute(first, "narrow"), second),
            ast.Subscript(first, expression(0)),
        ]
    )


def test_breaking_an_expression_into_lines_keeps_its_meaning():
    pick, broken = random.Random(0), 0
    for _ in range(400):
        node = drawn(pick, 5)
        lines = wrapped("", "x = ", node)
        whole = ast.parse(f"x = {ast.unparse(node)}")
        assert ast.dump(ast.parse("\n".join(lines))) == ast.dump(whole), lines
        assert max(map(len, lines)) <= WIDTH, lines
        broken += len(lines) > 1
    assert broken > 200
