"""What stops one layer from reading ahead, judged by its index maps along time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.fields.flows import positions_in
from convcalc.analysis.network import Network
from convcalc.analysis.trace.sweep import links_into
from convcalc.graph import TensorId
from convcalc.indexing.maps import Border, Chunks, Dense, IndexMap, Resample, Spread, Whole, Window
from convcalc.indexing.steps import Along


class Fixes:
    def __init__(self, network: Network, time: int, allowed: int) -> None:
        self.network, self.time, self.allowed = network, time, allowed

    def _field(self, tensor: TensorId) -> Field:
        return self.network.fields(tensor)[self.time]

    def _excess(self, tensor: TensorId, measured_at: TensorId) -> str:
        """How far `tensor` reads too far ahead, in the steps of `measured_at`."""
        excess = (self._field(tensor).lookahead or 0) - self.allowed
        count = -(excess // -(self._field(measured_at).jump or 1))
        return f"{count:,} step{'' if count == 1 else 's'}"

    def _delay(self, tensor: TensorId) -> str:
        steps = self._excess(tensor, tensor)
        return f"pad {steps} at the start of its output, and drop as many at the end"

    def for_too_little_delay(self, tensor: TensorId) -> str:
        steps = self._excess(tensor, self.network.input_id)
        return f"delay the input: pad {steps} at its start, and drop as many at its end"

    def of(self, culprit: TensorId) -> str:
        field, maps = self._field(culprit), list(self._maps_along_time(culprit))
        if field.doubt:
            return "keep time an axis of its own, in layers that convcalc has a rule for"
        if field.lookahead is None:
            return self._unbounded(culprit, maps)
        if any(isinstance(one, Chunks) and not one.causal for one in maps):
            return self.network.fitted[culprit.node].fit.leak_advice
        fixes = [self._copying(m) or self._upsampling(m, culprit) for m in maps]
        fixes += [self._window(m, maps, culprit) for m in maps if isinstance(m, Window)]
        return "; ".join(filter(None, fixes)) or f"delay it: {self._delay(culprit)}"

    def _maps_along_time(self, tensor: TensorId) -> Iterator[IndexMap]:
        """Those that come before any axis moves."""
        for read, _, route in links_into(self.network, tensor):
            roles = self.network.reads.roles(read)
            for step in route:
                if not isinstance(step, Along):
                    break
                if self.time in positions_in(roles[step.axis]):
                    yield step.map

    def _copying(self, border: IndexMap) -> str | None:
        if not isinstance(border, Border) or border.mode == "replicate" or border.left <= 0:
            return None
        return f"{border.mode} padding copies later inputs to the start: use zeros or replicate"

    def _upsampling(self, index_map: IndexMap, culprit: TensorId) -> str | None:
        field = self._field(culprit)
        trimmed = index_map.padding if isinstance(index_map, Spread) else 0
        if trimmed * (field.jump or 0) >= (field.lookahead or 0) - self.allowed:
            return (
                f"padding={trimmed} trims the start of its output: use padding=0, and crop"
                f" {2 * trimmed} from the end"
            )
        if not isinstance(index_map, Resample | Spread) or index_map.period <= index_map.advance:
            return None
        if isinstance(index_map, Resample) and index_map.kernel in ("linear", "cubic"):
            return f"interpolation reads the next step: {self._delay(culprit)}"
        return f"upsampling shows a frame before its last input has come: {self._delay(culprit)}"

    def _window(self, window: Window, maps: Sequence[IndexMap], culprit: TensorId) -> str | None:
        if window.kernel == 1:
            cause = "it trims the start, which moves every step earlier"
            return (
                f"{cause}: trim {-window.left:,} from the end instead" if window.left < 0 else None
            )
        padding = next((one for one in maps if isinstance(one, Border)), window)
        if padding.right <= 0 and padding.left >= window.span - window.stride:
            return None
        read = links_into(self.network, culprit)[0].read
        cause = (
            "it pads both ends" if min(padding.left, padding.right) > 0 else "it pads too little"
        )
        # A layer with weights and a window is a convolution, which can pad by itself.
        can_pad = self.network.fitted[culprit.node].fit.weights
        if self.allowed < 0 or (padding.right <= 0 and self._field(read).lookahead):
            remedy = f"pad {self._excess(culprit, read)} more at the start of its input"
        elif can_pad:
            remedy = f"use padding=causal, which pads {window.span - 1:,} at the start only"
        else:
            remedy = f"pad {window.span - 1:,} at the start only, in a layer of its own"
        return f"{cause}, so its window reaches ahead: {remedy}"

    def _unbounded(self, culprit: TensorId, maps: Sequence[IndexMap]) -> str:
        if not any(isinstance(one, Whole) and one.size_in > 1 for one in maps):
            return (
                "it spreads a summary of the whole sequence back over time: summarise the past"
                " only, with a causal convolution or a recurrence"
            )
        if advice := self.network.fitted[culprit.node].fit.leak_advice:
            return advice
        if any(isinstance(one, Dense) for one in maps):
            return "it mixes all time steps: transpose, so that it acts on the channels"
        return "it acts along time: give it the channel axis"
