"""Whether a tile computes some outputs as the whole input does, element by element.

Both are followed back from those outputs. The elements needed of a tensor pair up in their order,
and every layer must connect the pairs alike. Padding in place of a real value leaves an element
without a partner, and a mask may differ wherever it is not needed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convcalc import limits
from convcalc.analysis.fields.listing.arrays import Array, Keep, Mover, laid_along, narrowed
from convcalc.analysis.fields.listing.masks import BLOCKED, Link, Masks
from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.shapes import per_sample


class Run:
    """The network on one input, with the links into every tensor, those from constants too."""

    def __init__(self, network: Network) -> None:
        self.network, self.mover = network, Mover()
        self.links: dict[TensorId, list[Link]] = {}
        masks = Masks(self.mover, network.reads.listing.masks.beside_input)
        last_uses = network.graph.last_uses()
        for index in network.graph.layers:
            node, fitted = network.graph.nodes[index], network.fitted[index]
            links = masks.links(index, node, fitted)
            if fitted.function.name == "matmul":
                links = [_less_zeros(link, masks) for link in links]
            self.links[TensorId(index)] = links
            for name, state in fitted.fit.states.items():
                self.links[TensorId(index, name)] = [Link(node.sources[0], state.route)]
            for source in node.sources:
                if last_uses[source] == index:
                    masks.known.pop(source, None)

    def shape(self, tensor: TensorId) -> tuple[int, ...]:
        return per_sample(self.network.tensor(tensor).shape)

    def labels(self, tensor: TensorId, axis: int) -> Array:
        """The output that each element belongs to, along a position axis that the tensor has."""
        labels = self.network.reads.listing.results[tensor][axis].labels
        assert labels is not None
        return labels

    def readers(self, target: TensorId, axis: int) -> tuple[Array, Array, Array]:
        """The input positions that are read, and the first and the last output that reads each."""
        self.mover.budget.left = limits.LISTED_WORK
        network, labels = self.network, self.labels(target, axis)
        size = int(labels.max()) + 1
        held = {target: np.concatenate([size - labels, labels + 1]).astype(np.int32)}
        for made, links in reversed(self.links.items()):
            if (array := held.pop(made, None)) is not None:
                for source, route in links:
                    if network.reads.depends(source):
                        self.add(held, source, self.mover.backward(array, route))
        ends = np.moveaxis(held[network.input_id], network.position_axes[axis] + 1, 1)
        ends = ends.reshape(*ends.shape[:2], -1).max(2).astype(np.int64)
        firsts, lasts = np.broadcast_to(ends, (2, network.input_sizes[axis]))
        read = np.flatnonzero(lasts)
        return read, size - firsts[read], lasts[read] - 1

    def add(self, held: dict[TensorId, Array], tensor: TensorId, array: Array) -> None:
        held[tensor] = self.mover.union([held[tensor], array] if tensor in held else [array])


def _less_zeros(link: Link, masks: Masks) -> Link:
    """A sum of products does not need the factors that a mask has made zero."""
    if link.source not in masks.known:
        return link
    return Link(link.source, [Keep(masks.known[link.source].values != 0), *link.route])


class Needed(NamedTuple):
    """How a tensor that the outputs need compares between the whole and the tile."""

    node: int
    connected_alike: bool
    same_places: bool = False  # of a tensor made from no other: the same elements are needed
    same_mask: bool = False  # or it is a mask, and the needed elements have equal values


class Match:
    """`tile` runs on a stretch of the input of `whole`, from `start` on a position axis."""

    def __init__(self, whole: Run, tile: Run, axis: int, start: int) -> None:
        self.runs, self.axis, self.start = (whole, tile), axis, start

    def needed(self, target: TensorId, outputs: range, shift: int) -> Iterator[Needed]:
        """From the target back. The tile's first output is number `shift` of the whole."""
        whole, tile = self.runs
        whole.mover.budget.left = tile.mover.budget.left = limits.LISTED_WORK
        labels = whole.labels(target, self.axis), tile.labels(target, self.axis) + shift
        kept = [(some + 1) * ((some >= outputs.start) & (some < outputs.stop)) for some in labels]
        yield Needed(target.node, self._equal(target, kept))
        held = [{target: some > 0} for some in kept]
        inputs = map(TensorId, range(len(whole.network.graph.inputs)))
        for tensor in (*reversed(whole.links), *inputs):
            if tensor in held[0]:
                needed = self._spread(tensor, [some.pop(tensor) for some in held])
                if whole.links.get(tensor):
                    yield Needed(tensor.node, self._follow(tensor, needed, held))
                else:
                    yield self._source(tensor, needed)

    def _follow(
        self, made: TensorId, needed: Sequence[Array], held: Sequence[dict[TensorId, Array]]
    ) -> bool:
        """Adds what the layer needs to `held`, and says whether both runs connect it alike."""
        ours, theirs = (run.links[made] for run in self.runs)
        if [link.source for link in ours] != [link.source for link in theirs]:
            return False
        ranks = list(map(_ranks, needed))
        for links in zip(ours, theirs, strict=True):
            source, readers = links[0].source, []
            for run, link, array, some in zip(self.runs, links, ranks, held, strict=True):
                readers.append(run.mover.backward(array, link.route))
                run.add(some, source, narrowed(readers[-1][:1] > 0))
            if not self._equal(source, readers):
                return False
        return True

    def _source(self, tensor: TensorId, needed: Sequence[Array]) -> Needed:
        network = self.runs[0].network
        if tensor == network.input_id:
            axis = network.position_axes[self.axis] + 1
            places = [
                some * laid_along(np.arange(some.shape[axis]) + start + 1, axis, some.ndim)
                for some, start in zip(needed, (0, self.start), strict=True)
            ]
            return Needed(tensor.node, self._equal(tensor, places))
        same_places, values = np.array_equal(needed[0], needed[1]), []
        for run, some in zip(self.runs, needed, strict=True):
            mask = run.network.graph.nodes[tensor.node].mask
            if mask is None or not (((own := mask()) == 0) | (own <= BLOCKED)).any():
                return Needed(tensor.node, True, same_places)
            own, some = np.broadcast_arrays(own, some)
            values.append(own[some])
        return Needed(tensor.node, True, same_places, np.array_equal(values[0], values[1]))

    def _spread(self, tensor: TensorId, arrays: Sequence[Array]) -> list[Array]:
        """In full along each axis on which either array varies, or the two tensors differ."""
        shapes = [run.shape(tensor) for run in self.runs]
        sizes = zip(*shapes, *(array.shape[1:] for array in arrays), strict=True)
        full = [ours != theirs or max(held) > 1 for ours, theirs, *held in sizes]
        spread = []
        for run, array, shape in zip(self.runs, arrays, shapes, strict=True):
            wanted = (len(array), *(n if f else 1 for n, f in zip(shape, full, strict=True)))
            run.mover.afford(wanted)
            spread.append(np.broadcast_to(array, wanted))
        return spread

    def _equal(self, tensor: TensorId, arrays: Sequence[Array]) -> bool:
        """Whether the entries other than zero are the same, in order."""
        ours, theirs = self._spread(tensor, arrays)
        return np.array_equal(ours[ours > 0], theirs[theirs > 0])


def _ranks(needed: Array) -> Array:
    """The needed elements numbered from each end, so that maxima give the first and the last."""
    counts = needed.cumsum(dtype=np.int32).reshape(needed.shape)
    return np.asarray(np.concatenate([counts, counts.max() + 1 - counts]) * needed)
