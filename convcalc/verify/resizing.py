"""The same network on an input of another size, on which a whole field can be measured."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import ceil, gcd, inf, lcm

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.errors import SpecError
from convcalc.graph import TensorId


def resized(network: Network, tensor: TensorId, position: int) -> tuple[Network, TensorId] | None:
    """The network and the tensor on an input that has room for the field, and little more."""
    field, name = network.fields(tensor)[position], network.graph.nodes[tensor.node].name
    sizes = network.input_sizes
    # Other series must grow in proportion, if they are to be merged with this one.
    series = [each for each in network.by_input if len(each.input_sizes) == len(sizes)]
    periods = [
        lcm(network.reads.period(axis), size // gcd(*(each.input_sizes[axis] for each in series)))
        for axis, size in enumerate(sizes)
    ]
    reach = max(abs(field.start or 0), abs(field.lookahead or 0), field.local_rf or 0)
    room = (field.local_rf or 0) + reach + 4 * max(periods[position], ceil(field.jump or 1))
    least = [size % period or period for size, period in zip(sizes, periods, strict=True)]
    for others in (0, 1, 2, 4, 8, 12, 16, 64, inf) if len(sizes) > 1 else (0,):
        wanted = [int(min(least[axis] + others * periods[axis], n)) for axis, n in enumerate(sizes)]
        wanted[position] = least[position] + ceil(room / periods[position]) * periods[position]
        for growing in dict.fromkeys([tuple(series), (network,)]):
            with suppress(SpecError):
                other = _scaled(network, growing, wanted)
                names = [node.name for node in other.graph.nodes[: len(other.fitted)]]
                same = TensorId(names.index(name), tensor.state) if name in names else None
                if same and _alike(other.fields(same)[position], field):
                    return other, same
    return None


def _scaled(network: Network, growing: Sequence[Network], sizes: Sequence[int]) -> Network:
    """With its input at these sizes, and the other inputs of `growing` in proportion."""
    graph = network.graph
    pairs = zip(graph.inputs, network.layouts, strict=True)
    inputs = [one._replace(layout=layout) for one, layout in pairs]
    for each in growing:
        shape = list(each.input)
        for position, axis in enumerate(each.position_axes):
            size = each.input_sizes[position] * sizes[position] // network.input_sizes[position]
            shape[axis] = max(size, 1)
        inputs[each.graph.wrt] = inputs[each.graph.wrt]._replace(shape=tuple(shape), example=None)
    if source := graph.captured or graph.exported:
        graph = source.record(inputs)
    return Network(graph._replace(inputs=inputs, wrt=network.graph.wrt))


def _alike(first: Field, second: Field) -> bool:
    return first._replace(global_from=None) == second._replace(global_from=None)
