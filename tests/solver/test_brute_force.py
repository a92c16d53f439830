"""Every answer about sizes, against real torch layers run at each size."""

import random
from fractions import Fraction
from itertools import product

import pytest

import convcalc
from convcalc.solver.nearest import nearest_sizes
from tests.solver.networks import EVERY_KIND, Network, seeds
from tests.solver.reading import computed, in_data, in_rule

SIZES = range(1, 81)


def solved(network, **options):
    """None where the solver says that it can prove nothing and found nothing."""
    try:
        return convcalc.solve(network.spec(), **options)
    except convcalc.SpecError as error:
        assert "no rule can be proven" in error.problem
        return None


def check_rule(rule, expected):
    if "…" not in rule:
        assert [size for size in SIZES if in_rule(rule, size)] == expected, rule


def check_first(found, expected, is_right):
    """`expected` is the first within SIZES; one beyond them is put to torch."""
    assert found == expected or (expected is None and found > SIZES[-1] and is_right(found))


@pytest.mark.parametrize("seed", seeds(150))
def test_one_axis(seed):
    network, given = Network(seed, 1, EVERY_KIND, heads=0.15), random.Random(seed).randint(1, 60)
    shapes = {size: found for size in SIZES if (found := network.shapes([size]))}
    working, solution = list(shapes), solved(network, size=given)
    if solution is None or not solution.solved:
        assert not working
        return

    def works(size):
        return network.shapes([size])

    assert [size for size in SIZES if in_data(solution.sizes[0], size)] == working
    check_rule(solution.rule[0], working)
    assert solution.fits == (given in working)
    check_first(solution.min_size[0], min(working, default=None), works)
    check_first(solution.above[0], min((s for s in working if s >= given), default=None), works)
    assert solution.below[0] == max((s for s in working if s <= given), default=None)
    if solution.searched:
        return
    if largest := solution.max_size[0]:
        assert works(largest) and not any(map(works, range(largest + 1, largest + 40)))
    far = random.Random(seed).randint(2000, 3000)
    for size in range(far, far + 12):
        shapes |= {size: works(size)} if works(size) else {}
        assert in_data(solution.sizes[0], size) == (size in shapes)
    for size, found in shapes.items():
        assert tuple(computed(text, L=size) for text in solution.output_formula) == found[-1]
        assert network.has_head or computed(solution.formula[0], L=size) == found[-1][2]
    if solution.lossless[0]:
        lossless = [size for size in working if network.loses_nothing(shapes[size])]
        check_rule(solution.lossless[0], lossless)
        first = min((size for size in lossless if size >= given), default=None)
        check_first(solution.lossless_size[0], first, lambda s: network.loses_nothing(works(s)))
        assert first is None or solution.lossless_padding[0] == first - given
    if solution.proportional[0] and not network.has_head:
        ratio = Fraction(solution.ratio[0]).limit_denominator(10**6)
        exact = [size for size in working if shapes[size][-1][2] == size * ratio]
        check_rule(solution.proportional[0], exact)
        first = min((size for size in exact if size >= given), default=None)
        check_first(solution.proportional_size[0], first, lambda s: works(s)[-1][2] == s * ratio)


@pytest.mark.parametrize("seed", seeds(80))
def test_a_wanted_output(seed):
    network, wanted = Network(seed, 1, EVERY_KIND), random.Random(seed).randint(1, 12)
    outputs = {size: found[-1][2] for size in SIZES if (found := network.shapes([size]))}
    giving = [size for size in outputs if outputs[size] == wanted]
    solution = solved(network, output=wanted)
    if solution is None or not solution.solved:
        assert not giving
        return
    assert [size for size in SIZES if in_data(solution.sizes[0], size)] == giving
    for size in filter(None, (solution.min_size[0], solution.max_size[0])):
        assert network.shapes([size])[-1][2] == wanted


@pytest.mark.parametrize("seed", seeds(50))
def test_two_axes(seed):
    network, rng = Network(seed, 2, EVERY_KIND, heads=0.4), random.Random(seed)
    points = list(product(range(1, 17), repeat=2))
    points += [(rng.randint(1, 60), rng.randint(1, 60)) for _ in range(40)]
    shapes = {point: network.shapes(point) for point in points}
    solution = solved(network, size=points[-1])
    if solution is None or not solution.solved:
        assert solution is None or not any(shapes.values())
        return
    for key in ("min_size", "max_size", "below", "above", "nearest", "lossless_size"):
        point = getattr(solution, key)
        assert not all(point) or network.shapes(point), key
    boxes = [solution.rule, *solution.alternatives]
    if solution.searched or "…" in str(boxes):
        return
    for (h, w), found in shapes.items():
        if h == w or not solution.equal_sides:
            assert bool(found) == any(in_rule(a, h) and in_rule(b, w) for a, b in boxes), (h, w)
            formula = solution.output_formula
            assert not found or tuple(computed(text, H=h, W=w) for text in formula) == found[-1]
    assert solution.coupled or not solution.alternatives


@pytest.mark.parametrize("seed", seeds(80))
def test_the_sizes_that_an_error_names(seed):
    network = Network(seed, 1, EVERY_KIND[:-1], heads=0.3)
    working = [size for size in SIZES if network.shapes([size])]
    for given in [size for size in SIZES[:40] if size not in working][::7]:
        with pytest.raises(convcalc.ShapeError) as raised:
            convcalc.analyze(network.spec(), size=given)
        sentence = nearest_sizes(raised.value.report.network)
        named = [int(word) for word in (sentence or "").split() if word.isdigit()]
        assert all(network.shapes([size]) for size in named)
        # Where only a few sizes work, or another batch would, they may do so by chance.
        solution = solved(network, size=given) if working else None
        if not solution or solution.searched or solution.max_size[0] or network.has_head:
            continue
        near = [size for size in working if size < given][-1:]
        near += [size for size in working if size > given][:1]
        assert [size for size in named if size in SIZES] == near
