"""Why one layer reads ahead, judged by its index maps along time, and an edit that stops it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.flows import positions_in
from convcalc.analysis.fixes.edits import (
    After,
    Before,
    Edit,
    Fix,
    NewLayer,
    Replace,
    Retype,
    Set,
    fix,
    padding,
    reordering,
)
from convcalc.analysis.fixes.trying import Trial, trials
from convcalc.analysis.fixes.wording import terms_of, words
from convcalc.analysis.network import Network
from convcalc.analysis.trace.sweep import links_into
from convcalc.graph import TensorId
from convcalc.indexing.maps import Border, Chunks, Dense, IndexMap, Spread, Whole, Window
from convcalc.indexing.resampling import Resample
from convcalc.indexing.steps import Along

Advice = tuple[str, str | None]  # the cause, and an edit that was seen to work, both in words
# Many expectations may fail by one layer, and each trial analyses the whole network.
_KNOWN: WeakKeyDictionary[Network, dict[object, Advice]] = WeakKeyDictionary()


def advice_for(network: Network, culprit: TensorId, allowed: float, it: bool = True) -> Advice:
    """Why the culprit reads ahead, and an edit that brings its lookahead down to `allowed`.

    If `allowed` is inf, any finite lookahead will do. With `it`, the words call the layer "it".
    """
    known, key = _KNOWN.setdefault(network, {}), (culprit, allowed, it)
    if key not in known:
        layer = _Culprit(network, culprit, allowed)
        cause, fixes = layer.diagnosis()
        trial = next((t for t in trials(network.graph, fixes) if layer.is_mended(t)), None)
        known[key] = cause, trial and words(network.graph, trial.fix, culprit.node if it else None)
    return known[key]


def delay_for(network: Network, tensor: TensorId, allowed: int) -> str | None:
    """The fix for a causal network that is expected to have a negative lookahead."""
    excess = (network.fields(tensor)[network.time or 0].lookahead or 0) - allowed
    axis, layer = network.position_axes[network.time or 0], _Culprit(network, tensor, allowed)
    delay = padding(len(network.input), {axis: (excess, -excess)})
    delayed = fix(After(network.graph.input.name, [delay]), reason="delay the input")
    works = any(map(layer.is_mended, trials(network.graph, [delayed])))
    return words(network.graph, delayed) if works else None


def less_delay_for(network: Network, tensor: TensorId, wanted: int) -> str | None:
    """For a lookahead that is too low, because strided windows end before their frames do."""
    edits: list[Edit] = []
    for index in range(len(network.graph.inputs), tensor.node + 1):
        layer = _Culprit(network, TensorId(index), 0)
        for axis, window in layer.maps if hasattr(layer.args, "kernel_size") else ():
            if isinstance(window, Window) and 0 <= window.span - window.stride < window.left:
                edits += layer.padded_at_the_start(axis, window.span - window.stride)
    reason = "a strided window needs only its kernel less its stride at the start"
    for trial in trials(network.graph, [fix(*edits, reason=reason)] if edits else []):
        if _Culprit(network, tensor, wanted).field_after(trial).lookahead == wanted:
            return words(network.graph, trial.fix)
    return None


class _Culprit:
    def __init__(self, network: Network, tensor: TensorId, allowed: float) -> None:
        self.network, self.tensor, self.allowed = network, tensor, allowed
        self.time, self.fitted = network.time or 0, network.fitted[tensor.node]
        self.name, self.args = network.graph.nodes[tensor.node].name, self.fitted.args
        self.field = network.fields(tensor)[self.time]
        self.rank = len(self.fitted.inputs[0].shape) if self.fitted.inputs else 0
        self.maps = list(self._maps_along_time())

    def _maps_along_time(self) -> Iterator[tuple[int, IndexMap]]:
        """The layer's index maps along time, with their axes, up to where it moves an axis."""
        for read, _, route in links_into(self.network, self.tensor):
            roles = self.network.reads.roles(read)
            for step in route:
                if not isinstance(step, Along):
                    break
                if self.time in positions_in(roles[step.axis]):
                    yield step

    def field_after(self, trial: Trial) -> Field:
        network = Network(trial.edited.graph.with_input(layout=self.network.layout))
        return network.fields(TensorId(trial.edited.results[self.name]))[self.time]

    def is_mended(self, trial: Trial) -> bool:
        field = self.field_after(trial)
        return not field.doubt and field.lookahead is not None and field.lookahead <= self.allowed

    def excess(self, measured_at: TensorId) -> int:
        """By how much the lookahead exceeds what is allowed, in steps of `measured_at`."""
        jump = self.network.fields(measured_at)[self.time].jump or 1
        return int(-(((self.field.lookahead or 0) - self.allowed) // -jump))

    def diagnosis(self) -> tuple[str, Sequence[Fix]]:
        if self.field.doubt:
            return "convcalc cannot follow time through it", []
        if self.is_part_of_a_roll():
            return "a roll wraps later steps round to earlier places", []
        chunked = any(isinstance(one, Chunks) and not one.causal for _, one in self.maps)
        if self.field.lookahead is None or chunked:
            return self.reading_all()
        found = [one for step in self.maps if (one := self.reaching_ahead(*step))]
        fixes = [one for _, some in found for one in some]
        if len(found) > 1:
            fixes.append(
                fix(*(edit for _, some in found for one in some[:1] for edit in one.edits))
            )
        steps, rank = self.excess(self.tensor), len(self.network.tensor(self.tensor).shape)
        for axis in self.network.reads.axes_holding(self.tensor, self.time):
            fixes.append(fix(After(self.name, [padding(rank, {axis: (steps, -steps)})])))
        return found[0][0] if found else "its output comes too early", fixes

    def is_part_of_a_roll(self) -> bool:
        """A recording shows a roll as two slices and a cat, which the user's code does not have."""
        graph = self.network.graph
        return (
            bool(graph.captured)
            and self.fitted.layer.name == "slice"
            and any(
                self.tensor in node.sources and re.fullmatch(r"(.*\.)?roll\d+", node.name)
                for node in graph.nodes
            )
        )

    def reaching_ahead(self, axis: int, one: IndexMap) -> tuple[str, Sequence[Fix]] | None:
        if isinstance(one, Border) and one.mode != "replicate" and one.left > 0:
            return f"{one.mode} padding copies later inputs to the start", self.replicating()
        if isinstance(one, Spread) and one.padding and hasattr(self.args, "padding"):
            crop = After(self.name, [padding(self.rank, {axis: (0, -2 * one.padding)})])
            untrimmed = fix(Set(self.name, self.without_padding(axis)), crop)
            if one.padding * (self.field.jump or 0) >= (self.field.lookahead or 0) - self.allowed:
                return f"padding={one.padding} trims the start of its output", [untrimmed]
        if isinstance(one, Resample | Spread) and one.period > one.advance:
            if isinstance(one, Resample) and one.kernel in ("linear", "cubic"):
                return "interpolation reads the next step", []
            return "upsampling shows a frame before its last input has come", []
        if isinstance(one, Window) and one.kernel == 1 and one.left < 0:
            at_the_end = padding(self.rank, {axis: (0, one.left + one.right)})
            cause = "it trims the start, which moves every step earlier"
            return cause, [fix(Replace(self.name, [at_the_end]))] * (len(self.fitted.inputs) == 1)
        return self.window(axis, one) if isinstance(one, Window) and one.kernel > 1 else None

    def replicating(self) -> list[Fix]:
        for name in filter(vars(self.args).__contains__, ("padding_mode", "mode")):
            return [fix(Set(self.name, {name: "replicate"}))]
        return [fix(Retype(self.name, f"ReplicationPad{self.fitted.layer.rank}d"))]

    def window(self, axis: int, window: Window) -> tuple[str, Sequence[Fix]] | None:
        pads = next((one for _, one in self.maps if isinstance(one, Border)), window)
        enough = window.span - window.stride
        if pads.right <= 0 and pads.left >= enough:
            return None
        read = links_into(self.network, self.tensor)[0].read
        steps = self.excess(read)
        delay, longer = (
            fix(Before(self.name, [padding(self.rank, {axis: (steps, end)})]))
            for end in (-steps, 0)
        )
        fixes = [fix(*self.padded_at_the_start(axis, max(pads.left + pads.right, enough))), delay]
        if self.allowed < 0:
            fixes = [delay]
        elif pads.right <= 0 and self.network.fields(read)[self.time].lookahead:
            # An earlier layer pads for it, and may have given it its length already.
            whole = window.size_out * (self.field.jump or 1) >= self.network.input_sizes[self.time]
            fixes = [delay] if whole else [longer, delay]
        elif self.fitted.fit.weights and terms_of(self.network.graph, self.tensor.node) == "spec":
            fixes.insert(0, fix(Set(self.name, {"padding": "causal"})))
        how = "both ends" if min(pads.left, pads.right) > 0 else "too little"
        return f"it pads {how}, so its window reaches ahead", fixes

    def padded_at_the_start(self, axis: int, amount: int) -> list[Edit]:
        before = Before(self.name, [padding(self.rank, {axis: (amount, 0)})])
        unpadded = self.without_padding(axis)
        return [*[Set(self.name, unpadded)] * bool(unpadded), *[before] * bool(amount)]

    def without_padding(self, axis: int) -> dict[str, object]:
        """The layer's `padding` with none on one axis. Empty if it has none there."""
        given, rank = getattr(self.args, "padding", "valid"), self.fitted.layer.rank
        if (
            given == "valid"
            or not rank
            or (isinstance(given, tuple) and not given[axis - self.rank])
        ):
            return {}
        lefts = {
            step.axis: step.map.left
            for step in reversed(self.fitted.fit.routes[0] or ())
            if isinstance(step, Along) and isinstance(step.map, Window | Border)
        }
        axes = range(self.rank - rank, self.rank)
        amounts = given if isinstance(given, tuple) else [lefts.get(a, 0) for a in axes]
        return {"padding": tuple(n * (a != axis) for a, n in zip(axes, amounts, strict=True))}

    def reading_all(self) -> tuple[str, Sequence[Fix]]:
        wholes = [s for s in self.maps if isinstance(s[1], Whole | Chunks) and s[1].size_in > 1]
        if not wholes:
            return (
                "it spreads a summary of the whole sequence back over time, where a causal"
                " convolution or a recurrence would summarise only the past"
            ), []
        (time, whole), fit, source = wholes[0], self.fitted.fit, self.fitted.inputs[0]
        others = [axis for axis in (source.channels, 1, 2) if axis not in (None, time)]
        channels = others[0] or 0
        if channels >= self.rank:
            return fit.leak_cause or "it reads all time steps", []
        width = source.shape[channels]
        flags = {"bidirectional": False, "causal": True, "is_causal": True, "dim": channels}
        fixes = [fix(Set(self.name, {k: v})) for k, v in flags.items() if hasattr(self.args, k)]
        if "S" in fit.roles and (channels, time, self.rank) == (1, 2, 3):
            swap = [reordering((0, 2, 1))]
            edits: list[Edit] = [Before(self.name, swap), After(self.name, swap)]
            if not self.args.batch_first:
                edits.append(Set(self.name, {"batch_first": True}))
            both = [fix(*edits, *flag.edits) for flag in fixes]
            return "it takes the time steps for its features", [fix(*edits), *both]
        if fit.leak_cause:
            over_channels = [NewLayer("LayerNorm", {"normalized_shape": width})]
            if channels != self.rank - 1:
                order = [*range(self.rank)]
                order[channels], order[-1] = order[-1], order[channels]
                over_channels = [reordering(order), *over_channels, reordering(order)]
            return fit.leak_cause, fixes or [fix(Replace(self.name, over_channels))]
        if isinstance(whole, Dense) and fit.weights:
            args = {"in_channels": width, "out_channels": width, "kernel_size": 1}
            mixer = Replace(self.name, [NewLayer("Conv1d", args)])
            return "it mixes all time steps, and not the channels", [fix(mixer)]
        return "it acts along time, and not along the channels", fixes
