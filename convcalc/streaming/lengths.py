"""A stream has no length, so its network must compute alike on inputs of different lengths."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from math import ceil, gcd, lcm

import numpy as np

from convcalc.analysis.fitting import shapes_of
from convcalc.analysis.network import Network
from convcalc.graph import Node, TensorId
from convcalc.indexing.maps import Spread, Take, Window
from convcalc.indexing.resampling import Resample
from convcalc.indexing.steps import Route
from convcalc.shapes import per_sample, with_axis
from convcalc.solver.tiling import has_same_numbers, maps_of
from convcalc.solver.trials import Trials, wiring
from convcalc.streaming.schedule import Schedule, rates_of
from convcalc.streaming.steady import CannotStream, TooShort


class Lengths:
    """Gives the network on inputs that are long enough to show its steady state."""

    def __init__(self, network: Network, targets: Sequence[TensorId], trials: Trials) -> None:
        self.network, self.trials, self.given = network, trials, _length(network)
        self.rates = rates_of(network, targets)
        fields = (each.fields(one)[each.time or 0] for each in self.rates for one in targets)
        self.listed = any(field.listed for field in fields)
        self.period = self._period(network)
        # A reshape that mixes steps, as a relative shift does, has a period for each length.
        if self.listed and self.period > 1 and (longer := self._at(2 * self.given)):
            self.period = gcd(self.period, self._period(longer))
        reach = max(_reach(each, self.listed) / rate for each, rate in self.rates.items())
        # The steady state is read off the middle third, which must hold two periods.
        self.needed = ceil(3 * reach) + 6 * self.period
        # A mask may change further on, so listed reads are taken on at least the given length.
        self.least = max(self.needed * 4 // 3 + 24, self.given * self.listed)

    def _period(self, network: Network) -> int:
        """A shift of the leading input that moves every strided layer by whole steps."""
        periods = (
            network.by_input[each.graph.wrt].reads.period(each.time or 0) / rate
            for each, rate in self.rates.items()
        )
        return lcm(*(period.numerator for period in periods))

    def pair(self, least: int) -> tuple[Network, Network] | None:
        """The network on two lengths that fit, shorter first, and from `least` on if possible."""
        for step in (self.period, self.given):
            size = least + (self.given - least) % step
            if (short := self._at(size)) and (long := self._at(size + step)):
                return short, long
        # A table of positions may allow no longer input. Both lengths stay below the given one,
        # since a model may skip slicing the table at its full length.
        for step in (self.period, self.given // 4) if least == self.least else ():
            size = self.given - 2 * step
            if (
                size >= self.needed
                and (short := self._at(size))
                and (long := self._at(size + step))
            ):
                return (short, long) if step else None
        return None

    def why_none_fits(self) -> CannotStream:
        graph, axis = self.network.graph, self.network.position_axes[self.network.time or 0]
        longer = with_axis(self.network.input, axis, self.given + self.least)
        rejection = shapes_of(graph.with_input(shape=longer)).rejection
        if rejection is None or graph.frozen or len(self.rates) > 1:
            return TooShort(None, f"the network does not take {self.least:,} steps or so")
        return CannotStream(rejection.index, "it does not take longer inputs")

    def by_remainder(self, network: Network, nodes: Collection[int]) -> Iterator[str]:
        """An assumption for padding that follows the length, as TensorFlow's does."""
        other = self._at(_length(network) + 1) if self.period > 1 else None
        if other and wiring(other.graph) == wiring(network.graph):
            for index in sorted(nodes):
                if _placement(network, index) != _placement(other, index):
                    yield (
                        f"{network.graph.nodes[index].name} pads by the input's length, which is"
                        f" taken to be {self.given % self.period} past a multiple of {self.period}"
                    )
                    return

    def _at(self, size: int) -> Network | None:
        shapes = [list(one.shape or ()) for one in self.network.graph.inputs]
        for each, rate in self.rates.items():
            length = _length(each) + (size - self.given) * rate
            if length.denominator > 1 or length < 1:
                return None
            shapes[each.graph.wrt][each.position_axes[each.time or 0]] = int(length)
        return self.trials.fitting(tuple(map(tuple, shapes)), self.network.layouts)


def _length(network: Network) -> int:
    return network.input_sizes[network.time or 0]


def _reach(network: Network, listed: bool) -> Fraction:
    """How far from the input's ends, in its steps, some layer may not be in its steady state.

    A layer is steady once its own cache is full, so in a deep causal stack this is far less than
    the field. Listed fields do not show a layer's share, so there the whole field counts.
    """
    time = network.time or 0
    back = ahead = unseen = Fraction(0)
    for index in filter(lambda i: network.reads.depends(TensorId(i)), network.graph.layers):
        node, routes = network.graph.nodes[index], network.fitted[index].fit.routes
        field = network.fields(TensorId(index))[time]
        ahead = max(ahead, Fraction(abs(field.lookahead or 0) + (field.jump or 0)))
        for source, route in zip(node.sources, routes, strict=True):
            if route and network.reads.depends(source):
                before = network.fields(source)[time]
                own = field.local_rf if listed else (field.start or 0) - (before.start or 0)
                back = max(back, Fraction(abs(own or 0)))
                unseen += _unseen_steps(node, route, listed) * (before.jump or 1)
    return max(back + ahead, unseen)


def _unseen_steps(node: Node, route: Route, listed: bool) -> int:
    """What a field may not show on a short input: a slice of the last steps, or listed padding."""
    spans = [
        one.span - 1 for one in maps_of([route]) if listed and isinstance(one, Window | Spread)
    ]
    return max([*spans, -(node.args.get("start") or 0), 0])


def need_same_layers(short: Network, long: Network) -> None:
    ours, theirs = wiring(short.graph), wiring(long.graph)
    if ours != theirs:
        raise CannotStream(
            None,
            "the model runs other layers on a longer input, as a loop over time does",
            "if it is a recurrence, give its state to forward and stream it by that",
        )


def assumptions(short: Network, schedule: Schedule) -> Iterator[str]:
    """What is left to assume. Raises CannotStream if a layer's values depend on the length."""
    long = schedule.network
    for index in sorted(schedule.nodes):
        ours, theirs = short.graph.nodes[index], long.graph.nodes[index]
        if _is_table_of_distances(short, schedule, index):
            yield f"{ours.name} is taken to be read by the distance between steps"
        elif ours.sources:
            alike = _placement(short, index) == _placement(long, index)
            alike &= ours.checksum == theirs.checksum
            if not (alike and (ours.args == theirs.args or has_same_numbers(short, long, index))):
                raise CannotStream(index, "it computes with the input's length")
        elif not _begins_alike(ours, theirs):
            raise CannotStream(index, "its values depend on the input's length")
        elif ours.checksum != theirs.checksum and not _is_known(ours):
            yield f"{ours.name} is taken to depend on the position, and not on the input's length"


def _is_table_of_distances(short: Network, schedule: Schedule, index: int) -> bool:
    """Whether the node makes a table of 2n - 1 entries for n steps that grows at both ends alike.

    Relative-position attention has one, as a constant or as a slice of a parameter.
    """
    long, made = schedule.network, TensorId(index)
    steps = {len(ready) for ready in schedule.ready.values()}
    shapes = [per_sample(one.tensor(made).shape) for one in (short, long)]
    pairs = enumerate(zip(*shapes, strict=True), -len(shapes[0]))
    grown = [(axis, few, more) for axis, (few, more) in pairs if few != more]
    if made in schedule.ready or len(grown) != 1 or not long.reads.is_listed(long.output):
        return False
    ((axis, few, more),) = grown
    if more in steps or (more + 1) / 2 not in steps:
        return False
    ours, theirs, extra = short.graph.nodes[index], long.graph.nodes[index], (more - few) // 2
    if ours.layer.name == "slice":
        return bool((ours.args.get("start") or 0) - extra == theirs.args.get("start"))
    if ours.sources or not (ours.mask and theirs.mask):
        return False
    middle = theirs.mask().take(range(extra, more - extra), axis, mode="clip")
    return bool(np.allclose(ours.mask(), middle, atol=1e-6, equal_nan=True))


def _placement(network: Network, index: int) -> list[object]:
    """Where each of a layer's maps begins to read, and the ratio of each resize."""
    maps = maps_of(network.fitted[index].fit.routes)
    ratios = [one.key[3 * one.repeats :] for one in maps if isinstance(one, Resample)]
    return [*ratios, *(one.taps(0)[:1] for one in maps if isinstance(one, Window | Take))]


def _begins_alike(ours: Node, theirs: Node) -> bool:
    if not (ours.mask and theirs.mask):
        return ours.args.get("value") == theirs.args.get("value")
    few, more = ours.mask(), theirs.mask()
    corner = tuple(slice(min(sizes)) for sizes in zip(few.shape, more.shape, strict=True))
    return bool(np.allclose(few[corner], more[corner], atol=1e-6, equal_nan=True))


def _is_known(constant: Node) -> bool:
    return bool(constant.mask and not np.isnan(constant.mask()).any())
