"""The rules on symbols against the same rules on numbers, for random graphs of every layer type."""

import random
from contextlib import suppress

import pytest

import convcalc
from tests.layers.oracle.networks import RandomNetwork
from tests.solver.networks import seeds
from tests.solver.reading import computed, in_rule


@pytest.mark.parametrize("seed", seeds(200))
def test_symbols_agree_with_numbers(seed):
    spec, rng = RandomNetwork(seed).spec, random.Random(seed)
    with suppress(convcalc.Error):
        spec["layout"] = convcalc.analyze(spec).layout  # a guessed one would be refused
    try:
        solution = convcalc.solve(spec)
    except convcalc.SpecError as refusal:
        assert "no position axis" in refusal.problem or output(spec) is None
        return
    boxes = [solution.rule, *solution.alternatives] if solution.solved else []
    if solution.searched or "…" in str(boxes):
        assert not all(solution.min_size) or output(spec, solution, solution.min_size) is not None
        return
    for _ in range(25):
        point = [
            rng.choice((size, rng.randint(1, 4), rng.randint(1, 24))) for size in solution.size
        ]
        point = point[:1] * len(point) if solution.equal_sides else point
        found = output(spec, solution, point)
        assert (found is not None) == any(all(map(in_rule, box, point)) for box in boxes), point
        if found is not None and solution.output_formula is not None:
            sizes = dict(zip(solution.axes, point, strict=True), N="N")
            assert found == [computed(text, **sizes) for text in solution.output_formula], point


def output(spec, solution=None, size=None):
    sizes, layout = iter(size or ()), solution and solution.layout
    axes = zip(spec["input"], layout or "C" * 16, strict=False)
    shape = [own if letter in "NC" else next(sizes) for own, letter in axes]
    try:
        return convcalc.analyze(spec, shape, layout=layout).output
    except convcalc.Error:
        return None
