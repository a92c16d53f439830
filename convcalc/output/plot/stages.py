"""The layers that a picture shows: those on the widest path at which the field changes."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.analysis.trace.sweep import links_into
from convcalc.graph import TensorId

_MOST = 40


class Stage(NamedTuple):
    first: TensorId  # the layer that changed the field, which names the stage
    last: TensorId  # the last tensor that has this field, with any shortcut added
    fields: tuple[Field, ...]


def stages_to(network: Network, source: TensorId) -> list[Stage]:
    """From the input on. Of very many, an even sample."""

    def reach(tensor: TensorId) -> list[tuple[bool, int]]:
        return [(field.rf is None, field.local_rf or 0) for field in network.fields(tensor)]

    def look(tensor: TensorId) -> object:
        figures = [(f.rf, f.local_rf, f.jump) for f in network.fields(tensor)]
        return figures, network.reads.places(tensor).sizes

    path = [source]
    while path[-1] != network.input_id:
        read = (link.read for link in links_into(network, path[-1]))
        path.append(max(read, key=reach, default=network.input_id))
    groups = [list(group) for _, group in groupby(reversed(path), look)]
    # Pointwise layers at the start are the input's stage, unless there is nothing else to show.
    groups[:1] = (
        [[network.input_id]]
        if len(groups) > 1 or source == network.input_id
        else [[network.input_id], [source]]
    )
    if len(groups) > _MOST:
        groups = [groups[slot * (len(groups) - 1) // (_MOST - 1)] for slot in range(_MOST)]
    return [Stage(group[0], group[-1], network.fields(group[-1])) for group in groups]
