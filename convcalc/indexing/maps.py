"""The index maps that layers lower to, each along one axis. Resizes are in `resampling`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from math import gcd
from typing import NamedTuple

from convcalc.indexing import runs
from convcalc.indexing.runs import Runs


class Cone(NamedTuple):
    """Output t reads only from (slope·t + low) / scale to (slope·t + high) / scale."""

    slope: int
    low: int
    high: int
    scale: int = 1

    def inputs(self, outputs: range) -> range:
        first = -((self.slope * outputs.start + self.low) // -self.scale)
        return range(first, (self.slope * (outputs.stop - 1) + self.high) // self.scale + 1)

    def outputs(self, inputs: range) -> range:
        first = -((inputs.start * self.scale - self.high) // -self.slope)
        return range(first, ((inputs.stop - 1) * self.scale - self.low) // self.slope + 1)


class IndexMap:
    """What each of `size_out` outputs reads of `size_in` inputs.

    `taps` answers for an unending axis, where padding is more input; `real` for the axis as it
    is. Every `period` outputs the pattern repeats, `advance` inputs further on.
    """

    period = 1
    advance = 1
    repeats = True  # False where the pattern holds only on the real positions
    solid = False  # each output reads a run, and neighbouring outputs leave no gap between them
    gaps = False  # some outputs may read nothing
    identity = False
    fixed = False  # it keeps a set number of positions, however long the axis is
    doubt: str | None = None  # why the true reads may be fewer than `taps` says

    def __init__(self, size_in: int, size_out: int, *settings: object) -> None:
        self.size_in = size_in
        self.size_out = size_out
        self.key: tuple[object, ...] = (type(self), size_in, size_out, settings)

    def taps(self, output: int) -> Sequence[int]:
        """The inputs read, in rising order."""
        raise NotImplementedError

    def cone(self) -> Cone:
        raise NotImplementedError

    def formula(self) -> str | None:
        """How `size_out` follows from `size_in`, with the numbers filled in."""
        return None

    def real(self, output: int) -> Sequence[int]:
        taps = self.taps(output)
        return taps[bisect_left(taps, 0) : bisect_left(taps, self.size_in)]

    def pull_unending(self, outputs: Runs) -> Runs:
        """The inputs that any of `outputs` reads, padding included."""
        if self.solid:
            return runs.joined((self.taps(a)[0], self.taps(b - 1)[-1] + 1) for a, b in outputs)
        taps = [self.taps(output) for output in runs.members(outputs)]
        runs.afford(sum(map(len, taps)))
        return runs.of(tap for some in taps for tap in some)

    def pull(self, outputs: Runs) -> Runs:
        """The real inputs that any of `outputs` reads."""
        return runs.clipped(self.pull_unending(outputs), 0, self.size_in)

    def push(self, inputs: Runs) -> Runs:
        """The real outputs that read any of `inputs`."""
        if self.solid:
            every = range(self.size_out)
            return runs.joined(
                (
                    bisect_left(every, start, key=lambda output: self.taps(output)[-1]),
                    bisect_left(every, stop, key=lambda output: self.taps(output)[0]),
                )
                for start, stop in inputs
            )
        cone = self.cone()
        near = [cone.outputs(range(*run)) for run in inputs]
        candidates = runs.joined((span.start, span.stop) for span in near)
        return self._reading(runs.clipped(candidates, 0, self.size_out), inputs)

    def _reading(self, candidates: Runs, inputs: Runs) -> Runs:
        return runs.of(
            output
            for output in runs.members(candidates)
            if any(runs.holds(inputs, tap) for tap in self.real(output))
        )


class Window(IndexMap):
    """A sliding kernel. With a kernel of one it is a pad, a crop or a strided slice."""

    def __init__(
        self,
        size: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        left: int = 0,
        right: int = 0,
        ceil: bool = False,
    ) -> None:
        self.span = dilation * (kernel - 1) + 1
        slack = size + left + right - self.span
        size_out = (slack + (stride - 1 if ceil else 0)) // stride + 1
        # torch drops a last window that would start in the right padding.
        self.dropped = ceil and (size_out - 1) * stride >= size + left
        super().__init__(size, size_out - self.dropped, kernel, stride, dilation, left)
        self.kernel, self.stride, self.dilation = kernel, stride, dilation
        self.left, self.right, self.ceil = left, right, ceil
        self.advance = stride
        self.solid = stride <= kernel == self.span
        self.identity = kernel == stride == 1 and left == right == 0

    def taps(self, output: int) -> range:
        first = output * self.stride - self.left
        return range(first, first + self.span, self.dilation)

    def cone(self) -> Cone:
        return Cone(self.stride, -self.left, self.span - 1 - self.left)

    def formula(self) -> str:
        padded = _padded(self.size_in, self.left, self.right)
        if self.kernel == self.stride == 1:
            return padded
        opening, closing = "⌈⌉" if self.ceil else "⌊⌋"
        slack = f"{padded} − {self.dilation}·({self.kernel} − 1) − 1"
        dropped = " − 1 (the last window starts in padding)" if self.dropped else ""
        return f"{opening}({slack}) / {self.stride}{closing} + 1{dropped}"

    def pull_unending(self, outputs: Runs) -> Runs:
        if self.solid or self.stride > 1:
            return super().pull_unending(outputs)
        return self._smeared(outputs, -self.left)

    def push(self, inputs: Runs) -> Runs:
        if self.solid or self.stride > 1:
            return super().push(inputs)
        return runs.clipped(self._smeared(inputs, self.left - self.span + 1), 0, self.size_out)

    def _smeared(self, some: Runs, shift: int) -> Runs:
        """`some` moved by `shift` and by each tap; a run as long as the dilation stays whole."""
        long = [(a + shift, b + shift + self.span - 1) for a, b in some if b - a >= self.dilation]
        short = [(a, b) for a, b in some if b - a < self.dilation]
        runs.afford(len(short) * self.kernel)
        taps = range(shift, shift + self.span, self.dilation)
        return runs.joined(long + [(a + tap, b + tap) for a, b in short for tap in taps])


class Excerpt(Window):
    """A slice whose length does not follow the axis's, such as the first four steps."""

    fixed = True


class Pick(Excerpt):
    """A single position taken out of the axis, which is then gone."""

    repeats = False

    def __init__(self, size: int, index: int) -> None:
        super().__init__(size, left=-index, right=index + 1 - size)
        self.identity = False


class Masked(Window):
    """Each output reads its own position, unless a fixed mask hides it.

    With `known`, the graph holds the mask's values, and the layer beside this step applies them.
    """

    doubt = "a fixed mask hides some of its reads"

    def __init__(self, size: int, known: bool = False) -> None:
        super().__init__(size)
        self.identity, self.known = False, known


class Stretch(Window):
    """Stands in for an axis-wide layer that changes the length: it pads or crops the end."""


class Spread(IndexMap):
    """The inverse of a window, as in a transposed convolution. Some outputs may read nothing."""

    def __init__(
        self,
        size: int,
        kernel: int,
        stride: int,
        dilation: int = 1,
        padding: int = 0,
        extra: int = 0,
    ) -> None:
        self.span = dilation * (kernel - 1) + 1
        size_out = (size - 1) * stride - 2 * padding + self.span + extra
        super().__init__(size, size_out, kernel, stride, dilation, padding)
        self.kernel, self.stride, self.dilation = kernel, stride, dilation
        self.padding, self.extra = padding, extra
        self.period = stride
        self.solid = stride <= kernel == self.span
        self.gaps = not self.solid

    def taps(self, output: int) -> range:
        # Solve input·stride + slot·dilation = output + padding for the kernel's slots.
        common = gcd(self.stride, self.dilation)
        target, rest = divmod(output + self.padding, common)
        stride, dilation = self.stride // common, self.dilation // common
        slots = range(target * pow(dilation, -1, stride) % stride, self.kernel, stride)
        if rest or not slots:
            return range(0)
        first, last = ((target - slot * dilation) // stride for slot in (slots[-1], slots[0]))
        return range(first, last + 1, dilation)

    def cone(self) -> Cone:
        return Cone(1, self.padding - self.span + 1, self.padding, self.stride)

    def formula(self) -> str:
        return (
            f"({self.size_in} − 1)·{self.stride} − 2·{self.padding}"
            f" + {self.dilation}·({self.kernel} − 1) + {self.extra} + 1"
        )


class Border(IndexMap):
    """Padding that copies real inputs: reflect, replicate or circular."""

    solid = True

    def __init__(self, size: int, left: int, right: int, mode: str) -> None:
        super().__init__(size, size + left + right, left, mode)
        self.left, self.right, self.mode = left, right, mode
        self.inside = (left, left + size)

    def taps(self, output: int) -> Sequence[int]:
        return (output - self.left,)

    def cone(self) -> Cone:
        return Cone(1, -self.left, -self.left)

    def formula(self) -> str:
        return _padded(self.size_in, self.left, self.right)

    def real(self, output: int) -> Sequence[int]:
        index, last = output - self.left, self.size_in - 1
        if self.mode == "replicate":
            return (min(max(index, 0), last),)
        if self.mode == "reflect":
            return (last - abs(last - abs(index)),)
        # torch wraps around what the crops leave.
        cropped = max(-self.left, 0)
        kept = self.size_in - cropped - max(-self.right, 0)
        return (cropped + (index - cropped) % kept,)

    def pull(self, outputs: Runs) -> Runs:
        copies = runs.of(self.real(output)[0] for output in runs.members(self._padding(outputs)))
        return runs.joined(super().pull(outputs) + copies)

    def push(self, inputs: Runs) -> Runs:
        padding = self._padding(((0, self.size_out),))
        return runs.joined(super().push(inputs) + self._reading(padding, inputs))

    def _padding(self, outputs: Runs) -> Runs:
        before = runs.clipped(outputs, 0, self.inside[0])
        return runs.joined(before + runs.clipped(outputs, self.inside[1], self.size_out))


class Frames(IndexMap):
    """Each window's taps laid out side by side, as Unfold does."""

    def __init__(self, window: Window) -> None:
        super().__init__(window.size_in, window.size_out * window.kernel, window.key)
        self.window = window
        self.period, self.advance = window.kernel, window.stride

    def taps(self, output: int) -> Sequence[int]:
        frame, slot = divmod(output, self.period)
        return (self.window.taps(frame)[slot],)

    def cone(self) -> Cone:
        kernel, window = self.period, self.window
        drift = (kernel - 1) * (kernel * window.dilation - window.stride)
        shift = -kernel * window.left
        return Cone(window.stride, shift + min(drift, 0), shift + max(drift, 0), kernel)

    def formula(self) -> str:
        return f"({self.window.formula()}) windows of {self.period}"


class Overlap(IndexMap):
    """The inverse of `Frames`: Fold adds each tap back where it came from."""

    def __init__(self, window: Window) -> None:
        super().__init__(window.size_out * window.kernel, window.size_in, window.key)
        self.window = window
        self.period, self.advance = window.stride, window.kernel
        self.frames = Spread(1, window.kernel, window.stride, window.dilation, window.left)
        self.gaps = self.frames.gaps

    def taps(self, output: int) -> Sequence[int]:
        window, frames = self.window, self.frames.taps(output)
        runs.afford(len(frames))
        return sorted(frame * window.kernel + window.taps(frame).index(output) for frame in frames)

    def cone(self) -> Cone:
        slope, low, high, scale = Frames(self.window).cone()
        return Cone(scale, -high, -low, slope)


class Interleave(IndexMap):
    """Each input fills the given `slots` of its `factor` outputs, as in a pixel shuffle."""

    def __init__(self, size: int, factor: int, slots: Runs) -> None:
        super().__init__(size, size * factor, slots)
        self.period, self.slots = factor, slots
        self.solid = slots == ((0, factor),)
        self.gaps = not self.solid

    def taps(self, output: int) -> Sequence[int]:
        index, slot = divmod(output, self.period)
        return (index,) if runs.holds(self.slots, slot) else ()

    def cone(self) -> Cone:
        return Cone(1, 1 - self.period, 0, self.period)


class Segment(IndexMap):
    """One piece of a concatenation. Only the outer pieces go on past the ends."""

    repeats = False
    gaps = True

    def __init__(self, size_in: int, size_out: int, offset: int) -> None:
        super().__init__(size_in, size_out, offset)
        self.offset = offset
        self.identity = size_in == size_out

    @cached_property
    def shift(self) -> Window:
        return Window(
            self.size_in, left=self.offset, right=self.size_out - self.size_in - self.offset
        )

    def taps(self, output: int) -> Sequence[int]:
        index = output - self.offset
        inside = 0 <= min(max(output, 0), self.size_out - 1) - self.offset < self.size_in
        return (index,) if inside else ()

    def cone(self) -> Cone:
        return self.shift.cone()

    def pull(self, outputs: Runs) -> Runs:
        return self.shift.pull(outputs)

    def push(self, inputs: Runs) -> Runs:
        return self.shift.push(inputs)


class Blocks(IndexMap):
    """The axis in equal groups, each output reading all of its own group."""

    solid = True

    def __init__(self, size_in: int, size_out: int, groups: int) -> None:
        super().__init__(size_in, size_out, groups)
        self.period, self.advance = size_out // groups, size_in // groups
        self.identity = size_in == size_out == groups

    def taps(self, output: int) -> range:
        first = output // self.period * self.advance
        return range(first, first + self.advance)

    def cone(self) -> Cone:
        low, high = -self.advance * (self.period - 1), self.period * (self.advance - 1)
        return Cone(self.advance, low, high, self.period)


class Whole(IndexMap):
    """Every output reads the whole axis, which stays in place: attention, statistics."""

    solid = True

    def __init__(self, size_in: int, size_out: int | None = None) -> None:
        super().__init__(size_in, size_out or size_in)

    def taps(self, output: int) -> range:
        return range(self.size_in)


class Dense(Whole):
    """Every output reads the whole axis and replaces it: a Linear, a reduction."""


class Uneven(Dense):
    """The features of a bidirectional layer, whose halves each read one side of its axis.

    It follows the `Whole` step along that axis, which is right only for both halves together.
    """


class Repeat(Whole):
    """One value broadcast along the axis."""

    def __init__(self, size_out: int) -> None:
        super().__init__(1, size_out)


class Shuffled(Whole):
    """An output may read any entries of the axis, by a rule that is not known: a sort, an FFT."""


class Take(IndexMap):
    """Each output copies the input that `indices` names, or none for -1: a flip, an index list."""

    def __init__(self, size_in: int, indices: Sequence[int]) -> None:
        super().__init__(size_in, len(indices), tuple(indices))
        self.indices = indices

    def taps(self, output: int) -> Sequence[int]:
        return (int(self.indices[output]),) if self.indices[output] >= 0 else ()

    def push(self, inputs: Runs) -> Runs:
        return self._reading(((0, self.size_out),), inputs)


class Chunks(IndexMap):
    """Attention by chunks. Each output reads the last `window` steps up to the end of its chunk.

    If `causal`, it reads none after its own. Chunks of one step make a sliding window, which may
    end `ahead` steps later.
    """

    solid = True

    def __init__(self, size: int, chunk: int, window: int, causal: bool, ahead: int = 0) -> None:
        super().__init__(size, size, chunk, window, causal, ahead)
        self.period = self.advance = chunk
        self.window, self.causal, self.ahead = window, causal, ahead

    def taps(self, output: int) -> range:
        stop = (output // self.period + 1) * self.period + self.ahead
        return range(stop - self.window, output + 1 if self.causal else stop)

    def cone(self) -> Cone:
        furthest = 0 if self.causal else self.period - 1 + self.ahead
        return Cone(1, 1 + self.ahead - self.window, furthest)


class Prefix(IndexMap):
    """Each output reads everything up to its own position: recurrence, masked attention."""

    solid = True

    def __init__(self, size: int) -> None:
        super().__init__(size, size)

    def taps(self, output: int) -> range:
        return range(min(output, 0), output + 1)

    def cone(self) -> Cone:
        """Bounds the last read only: the first is unbounded."""
        return Cone(1, 0, 0)


def _padded(size: int, *pads: int) -> str:
    return " ".join([str(size), *(f"{'+' if pad > 0 else '−'} {abs(pad)}" for pad in pads if pad)])
