"""When each step of each tensor can be computed, and until when it is needed.

Time is counted in the steps of the leading input that have arrived. Every layer computes a step as
soon as it can. At any moment it must therefore keep the steps of its input that are ready and that
an output still to come will read.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from convcalc import limits
from convcalc.analysis.fields.listing.arrays import Array, Move, laid_along, narrowed, varying_axes
from convcalc.analysis.fields.listing.masks import Link
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Fitted
from convcalc.graph import TensorId
from convcalc.indexing.maps import Border, IndexMap, Prefix
from convcalc.indexing.steps import Along
from convcalc.solver import progress
from convcalc.solver.matching import Run


class Wait(NamedTuple):
    """How long one layer needs the steps of one tensor."""

    node: int
    source: TensorId
    ready: Array  # by step: from when it is there
    needed: Array  # by step: until when
    at_the_end: int  # how many of the last steps its padding copies when the stream ends

    def kept(self, times: Array) -> Array:
        """At each time, the number of steps from the oldest still needed to the newest."""
        if self.needed is self.ready:
            return np.zeros_like(times)
        done = np.searchsorted(np.maximum.accumulate(self.needed), times, "right")
        return np.asarray(np.maximum(np.searchsorted(self.ready, times, "right") - done, 0))

    def pending(self, times: Array) -> int:
        """How many steps are ready and still needed at all of these times."""
        return int(((self.ready <= times.min()) & (self.needed > times.max())).sum())


class Schedule:
    """For the tensors that `targets` are made from, on one input. Raises limits.Exhausted."""

    def __init__(self, network: Network, targets: Sequence[TensorId]) -> None:
        self.network, self.run = network, Run(network)
        self.length = network.input_sizes[network.time or 0]
        self.ready: dict[TensorId, Array] = {}  # by step, and never falling
        self.waits: list[Wait] = []
        self.carrying: dict[int, int] = {}  # the layers that carry a state, each with its time axis
        self._labels: dict[TensorId, Array] = {}  # the step of each element
        # The steps that a mask decides alone, as a softmax over one key. Nothing has to keep them.
        self._fixed: dict[TensorId, Array] = {}
        self._scores: set[TensorId] = set()  # masked products of every step with every other
        self._by_element: dict[TensorId, Array] = {}  # the times of the latest copy of scores
        rates = rates_of(network, targets)
        self._series, self.targets = list(rates), targets
        if any(each.reads.listing.exhausted_at is not None for each in self._series):
            raise limits.Exhausted
        self._masked = any(each.reads.listing.masks.applied for each in self._series)
        self._matters = self._elements_behind(targets)
        for each, rate in rates.items():
            counts = np.arange(1, each.input_sizes[each.time or 0] + 1)
            arrivals = -(counts * rate.denominator // -rate.numerator)
            axis = each.position_axes[each.time or 0]
            self._note(each.input_id, laid_along(arrivals, axis + 1, len(each.input) + 1))
        for made, links in self.run.links.items():
            live = [link for link in links if link.source in self.ready]
            if live and made in self._matters:
                progress.tell("scheduling layers", made.node, len(network.graph.nodes))
                self._visit(made, live)

    @property
    def nodes(self) -> set[int]:
        """The layers that the targets need, constants included."""
        return {tensor.node for tensor in self._matters if tensor.node in self.network.graph.layers}

    def count(self, tensor: TensorId, times: Array) -> Array:
        """How many steps of the tensor are ready at each time."""
        return np.asarray(np.searchsorted(self.ready[tensor], times, "right"))

    def _elements_behind(self, targets: Sequence[TensorId]) -> dict[TensorId, Array]:
        """The elements that the targets need. A mask hides some, such as scores of later keys."""
        held = {target: self._all_of(target) for target in targets}
        for made, links in reversed(self.run.links.items()):
            for source, route in links if made in held else ():
                read = self.run.mover.backward(held[made], route) if self._masked else None
                if read is None or not any(each.reads.depends(source) for each in self._series):
                    held[source] = self._all_of(source)
                else:
                    held[source] = self.run.mover.union([held.get(source, read), read])
        return held

    def _all_of(self, tensor: TensorId) -> Array:
        return np.ones([1] * (len(self.run.shape(tensor)) + 1), bool)

    def _visit(self, made: TensorId, links: Sequence[Link]) -> None:
        mover, source = self.run.mover, links[0].source
        if links == [(source, ())] and not self._masked:  # it passes each step on as it comes
            self.ready[made] = ready = self.ready[source]
            self._labels[made] = self._labels[source]
            self.waits.append(Wait(made.node, source, ready, ready, 0))
            return
        arrays = [mover.forward(self._times(source), route) for source, route in links]
        self._note(made, mover.union(arrays))
        function = self.network.fitted[made.node].function.name
        if function == "matmul" and min(self._matters[made].shape[-2:]) >= len(self.ready[made]):
            self._scores.add(made)
        elif function == "copy" and len(links) == 1 and source in self._scores:
            # A relative shift reshapes scores so that one row holds parts of two steps. Each score
            # passes through at once, and must not wait for the rest of its row.
            self._scores.add(made)
            self._by_element = {made: self._counted(made, arrays[0])}
            self.waits.append(Wait(made.node, source, self.ready[source], self.ready[source], 0))
            return
        times = self._counted(made, self._times(made))
        for source in dict.fromkeys(link.source for link in links):
            routes = [self._less_state(made, *link) for link in links if link.source == source]
            last = mover.union([mover.backward(times, route) for route in routes])
            needed = _by_step(last, self._labels[source])
            if source in self._fixed:
                needed[self._fixed[source]] = 0
            borders = [one for route in routes for one in self._along_time(source, route, Border)]
            copied = max((_copied_at_the_end(step.map) for step in borders), default=0)
            self.waits.append(Wait(made.node, source, self.ready[source], needed, copied))

    def _note(self, tensor: TensorId, times: Array) -> None:
        """A step is ready once all its elements are, and all the steps before it."""
        found = (
            each.reads.listing.results[tensor][each.time or 0].labels
            for each in self._series
            if each.reads.depends(tensor)
        )
        labels = next((some for some in found if some is not None), None)
        if labels is None:  # elements that are ready together then count as one step
            labels = np.unique(times, return_inverse=True)[1].reshape(times.shape)
        self._labels[tensor] = labels = np.maximum(labels, 0)
        ready = _by_step(self._counted(tensor, times), labels)
        self.ready[tensor] = np.maximum.accumulate(ready)
        if self._is_partly_hidden(tensor):
            self._fixed[tensor] = ready == 0

    def _times(self, tensor: TensorId) -> Array:
        if tensor in self._by_element:
            return self._by_element[tensor]
        return np.asarray(self.ready[tensor][self._labels[tensor]])

    def _is_partly_hidden(self, tensor: TensorId) -> bool:
        """Whether a mask hides parts of its steps. Whole steps are computed even if unread."""
        along_time = varying_axes(self._labels[tensor])
        return any(axis not in along_time for axis in varying_axes(self._matters[tensor]))

    def _counted(self, tensor: TensorId, times: Array) -> Array:
        """The times, with zero where a mask hides the element."""
        if not self._is_partly_hidden(tensor):
            return times
        self.run.mover.afford(self._matters[tensor].shape, times.shape)
        return narrowed(times * self._matters[tensor])

    def _along_time(self, source: TensorId, route: Sequence[Move], kind: type) -> list[Along]:
        steps = [step for step in route if type(step) is Along and type(step.map) is kind]
        return [step for step in steps if step.axis in varying_axes(self._labels[source])]

    def _less_state(self, made: TensorId, source: TensorId, route: Sequence[Move]) -> list[Move]:
        """A recurrence or a running sum has its past in its state, and reads only the new steps."""
        running = self._along_time(source, route, Prefix)
        if not running or is_attention(self.network.fitted[made.node]):
            return list(route)
        self.carrying[made.node] = running[0].axis
        return [step for step in route if step is not running[0]]


def rates_of(network: Network, targets: Sequence[TensorId]) -> dict[Network, Fraction]:
    """Each series that the targets read, with its steps for each step of the leading one."""
    rates, time = {}, network.time or 0
    for each in (each for each in network.series if any(map(each.reads.depends, targets))):
        # The lengths of two series may be a frame off, so their jumps give a truer ratio.
        pairs = [
            (each.fields(t)[each.time or 0].jump, network.fields(t)[time].jump) for t in targets
        ]
        lengths = Fraction(each.input_sizes[each.time or 0], network.input_sizes[time])
        rates[each] = next((Fraction(a, b) for a, b in pairs if a and b), lengths)
    return rates


def is_attention(fitted: Fitted) -> bool:
    return fitted.layer.attends or ("S" in fitted.fit.roles and not fitted.states)


def _copied_at_the_end(border: IndexMap) -> int:
    assert isinstance(border, Border)
    return {"reflect": border.right + 1, "replicate": 1}.get(border.mode, 0) * (border.right > 0)


def _by_step(values: Array, labels: Array) -> Array:
    """The largest value among the elements of each step."""
    features = tuple(axis for axis, size in enumerate(labels.shape) if size == 1)
    values = np.broadcast_to(values.max(features, keepdims=True), labels.shape)
    most = np.zeros(labels.max() + 1, np.int64)
    np.maximum.at(most, labels.ravel(), values.ravel())
    return most
