"""Whatever the text, reading it ends in a report or a convcalc.Error."""

import contextlib
import os
import random
import re

import pytest

import convcalc
from convcalc.layers import BY_NAME
from tests.conftest import ROOT

CASES = int(os.environ.get("CONVCALC_CASES", 600))
NUMBERS = "0 1 2 3 -1 -2 7 032 0.5 1e3 1e999 2**62 10**6 2**-1 1/0 1j"
OTHERS = "None True inf N _ ... ? w x3 3x5 'same' causal reflect linear '' b'' input *w **w"
LISTS = "() [] (1,) (2,3) [1,2,3] (None,2) ((1,2),3) range(3) min() (1,2)[5] -(1,)"
ATOMS = [*f"{NUMBERS} {OTHERS} {LISTS}".split(), "1 if 0 else 2"]
SIGNS = [*"()[]{},:=/+-*%<>!&|#'\"\\@~.×\t\n\0 ", "- ", ": ", "//", "**", "é", "٣", "²", "<<: "]
KEYS = "type name from repeat for if layers residual shortcut branches merge expect ignore shares"
EXPECTED = "rf output causal params jump_ms warnings state.h weights from name rejected start.0"


def junk(rng):
    return "".join(rng.choice(rng.choice([ATOMS, SIGNS])) for _ in range(rng.randint(1, 6)))


def value(rng):
    return junk(rng) if rng.random() < 0.1 else rng.choice(ATOMS[: rng.choice([4, 7, 99])])


def one_line(rng):
    layer = rng.choice(list(BY_NAME.values()))
    named = rng.sample(layer.params, min(len(layer.params), rng.randint(0, 2)))
    pieces = [value(rng) for _ in range(rng.randint(0, 3))]
    pieces += [f"{param.name}={value(rng)}" for param in named]
    if rng.random() < 0.5:
        return f"{layer.name}({', '.join(pieces)})"
    return f"{layer.name}:{','.join(pieces)}"


def tree(rng, depth=0):
    """Keys that a spec knows, holding anything."""
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind == 4:
        return [tree(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    if kind == 5:
        keys = rng.sample([*KEYS.split(), *EXPECTED.split()[:4], "conv", "w"], rng.randint(0, 3))
        return {key: tree(rng, depth + 1) for key in keys}
    return [value(rng), one_line(rng), "relu", rng.choice([None, 2, True, 0.5])][kind]


def mutated(rng, text):
    tokens = re.findall(r"\w+|\s+|.", re.sub("#.*", "", text))
    for _ in range(rng.randint(1, 3)):
        choices = [[], [rng.choice(ATOMS)], [rng.choice(SIGNS)], [rng.choice(tokens)]]
        index = rng.randrange(len(tokens))
        tokens[index : index + rng.randint(0, 1)] = rng.choice(choices)
    return "".join(tokens)


def from_one_lines(rng, _):
    shape = rng.choice(["N,4,9", "2,4,6,6", "4,9", "1,2,4,4,4", "5"])
    convcalc.analyze([one_line(rng) for _ in range(rng.randint(1, 2))], shape).to_dict()


def from_expressions(rng, _):
    spec = {"input": "1,2,9", "vars": {"w": junk(rng)}, "layers": ["conv:k=w"]}
    convcalc.analyze(
        spec, **{rng.choice(["size", "layout", "rate", "input"]): value(rng)}
    ).to_dict()


def from_expectations(rng, _):
    report = convcalc.analyze(["conv:k3 gru:2"], "N,2,9", rate=rng.choice([None, 8]))
    key = rng.choice(EXPECTED.split())
    with contextlib.suppress(AssertionError):
        report.expect(
            key + rng.choice(["=", "<", "!=", ">="]) + value(rng) + rng.choice(["", "ms"])
        )
    with contextlib.suppress(AssertionError):
        report.expect(**{key: tree(rng)})


def from_trees(rng, _):
    spec = {"input": "N,2,9", "vars": {"w": 2}, "layers": ["relu", tree(rng), tree(rng)]}
    top = ["blocks", "expect", "vars", "name", "ignore", "input", "layout", "rate", "train"]
    if rng.random() < 0.5:
        spec |= {"layers": ["relu"], rng.choice(top): tree(rng)}
    convcalc.analyze(spec).to_dict()


def from_files(rng, folder):
    text = rng.choice(sorted((ROOT / "specs").glob("*.yaml"))).read_text(encoding="utf-8")
    (folder / "net.yaml").write_text(mutated(rng, text), encoding="utf-8")
    result = convcalc.check(folder / "net.yaml")
    if result.status:
        raise convcalc.Error(result.problems[0].message)


@pytest.mark.parametrize(
    "attempt", [from_one_lines, from_expressions, from_expectations, from_trees, from_files]
)
def test_it_ends_in_a_report_or_an_error(attempt, tmp_path):
    refused = 0
    for seed in range(CASES):
        try:
            attempt(random.Random(seed), tmp_path)
        except convcalc.Error:
            refused += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert 0 < refused < CASES
