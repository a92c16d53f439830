"""A report on a network with no input shape: sizes as formulas, and the fields that never vary.

The fields are taken on a few real inputs, chosen so that a figure which depends on the size differs
between two of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import lcm
from typing import Any

from convcalc.analysis.lint import Finding, findings
from convcalc.analysis.network import Network
from convcalc.errors import NoInput
from convcalc.graph import Graph, TensorId
from convcalc.keys import keys_about
from convcalc.report.open_input import GIVE_ONE, OpenFigures
from convcalc.report.report import Report
from convcalc.shapes import shape_text
from convcalc.solver import ORDINARY, Undecided, regions
from convcalc.solver.open_pass import OpenPass, all_formulas, fitting_form
from convcalc.solver.sizes import rule

_PROBED_LAYERS = 30_000  # every remainder of the size is tried if that builds no more layers
_FIELD_KEYS = keys_about("field")
_FLAGS = {"exact", "listed"}
_OF_A_GLOBAL_FIELD = {*_FLAGS, "rf", "rf_min", "global_from"}
_OF_ONE_SIZE = ("dropped-tail", "short-input", "wasted-taps")


def report_for_any_input(graph: Graph) -> Report:
    """Raises NoInput if no input can be found that fits, since its form is only a guess."""
    try:
        shapes = fitting_form(graph)
        networks, unprobed = _probes(shapes)
        box, names = regions.main_box(shapes.region, None), shapes.names
        figures = OpenFigures(
            {
                name: rule(side)
                for name, side in zip(names, box, strict=True)
                if side.most != side.least
            },
            bool(regions.without(shapes.region, [box])),
            *all_formulas(shapes, networks[0]),
            _varying(networks, unprobed),
            list(_findings(networks[0], networks[1])),
        )
    except Undecided as reason:
        problem = f"there is no input shape, and these layers need one: {reason}"
        raise NoInput(problem, fix=GIVE_ONE) from None
    return Report(networks[0], figures)


def _probes(shapes: OpenPass) -> tuple[list[Network], set[int]]:
    """The network on several inputs, and the layers whose patterns were too many to try.

    The first two are long inputs of different lengths. The others try each range of sizes with
    formulas of its own and, if a pattern depends on the size, each remainder by the strides.
    """
    period = _period(shapes)
    base = period * max(ORDINARY // period, 4)
    sizes, unsteady = [base, 3 * base], {i for i in shapes.graph.layers if not shapes.is_steady(i)}
    if unsteady and period * len(shapes.graph.nodes) <= _PROBED_LAYERS:
        sizes, unsteady = [*sizes, *range(base + 1, base + period)], set()
    points = [shapes.near(shapes.region, size) for size in sizes]
    boxes = {box for results in shapes.made.values() for _, region in results for box in region}
    parts = {part for box in boxes for part in regions.common(shapes.region, box)}
    for part in parts:
        far = 3 * max(base, *regions.corner(part))
        points += [shapes.near([part], base), shapes.near([part], far, more_channels=True)]
    others = sorted(set(points) - {*points[:2]})
    if len(others) * len(shapes.graph.nodes) > 10 * _PROBED_LAYERS:
        raise Undecided("they behave in too many different ways")
    return [shapes.network(point) for point in (*points[:2], *others)], unsteady


def _period(shapes: OpenPass) -> int:
    """How many inputs make whole steps of every layer whose jump does not follow the size."""

    def jumps(size: int) -> list[Any]:
        network = shapes.network(shapes.near(shapes.region, size))
        return [field.jump for i in shapes.graph.layers for field in network.fields(TensorId(i))]

    pairs = zip(jumps(ORDINARY), jumps(2 * ORDINARY), strict=True)
    return lcm(*(jump.numerator for jump, other in pairs if jump and jump == other))


def _varying(networks: Sequence[Network], unprobed: set[int]) -> dict[TensorId, set[str]]:
    """For each tensor, the keys of its field that cannot be given."""
    first, varying = networks[0], {}
    irregular = set(unprobed)  # nodes at which equal figures on the probes may be a coincidence
    for index, node in enumerate(first.graph.nodes):
        for state in ("", *first.fitted[index].states):
            tensor = TensorId(index, state)
            each = [network.fields(tensor) for network in networks]
            keys = {
                key
                for key in ("rf", "rf_min", "local_rf", "global_from", "jump", "start", "lookahead")
                if len({tuple(getattr(field, key) for field in fields) for fields in each}) > 1
            }
            if len({network.causal(tensor) for network in networks}) > 1:
                keys.add("causal")
            for axis in range(len(first.position_axes)):
                if len({network.reads.local_lookahead(tensor, axis) for network in networks}) > 1:
                    keys.add("local_lookahead")
            fields = [field for fields in each for field in fields]
            if (
                "jump" in keys
                or any(source.node in irregular for source in node.sources)
                or not all(_repeats(network, tensor) for network in networks)
            ):
                irregular.add(index)
            if any(field.doubt or field.listed for field in fields):
                keys = set(_FIELD_KEYS)
            elif index in irregular:
                is_global = all(field.rf is None for field in fields)
                keys |= set(_FIELD_KEYS) - (_OF_A_GLOBAL_FIELD if is_global else _FLAGS)
            varying[tensor] = keys
    return varying


def _repeats(network: Network, tensor: TensorId) -> bool:
    """False where the pattern of reads belongs to one size, as behind `align_corners`."""
    strands = (network.reads.strand(tensor, axis) for axis in range(len(network.position_axes)))
    return not any(one and one.table and one.table.advance is None for one in strands)


def _findings(network: Network, longer: Network) -> Iterator[Finding]:
    on_both = set(findings(longer))
    for finding in findings(network):
        if finding.code not in _OF_ONE_SIZE:
            example = f"on an input such as {shape_text(network.input)}, {finding.message}"
            yield finding if finding in on_both else finding._replace(message=example)
