"""The index maps of resizes and adaptive pools, with the rounding that torch does."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from math import floor
from struct import pack, unpack

from convcalc.indexing.maps import Cone, IndexMap

_ROUNDING_CHECKS = 4096
_SHORT_PERIOD = 256


class Resample(IndexMap):
    """A resize or an adaptive pool, at `ratio` inputs per output, in exact fractions.

    `kernel` is nearest, nearest-exact, linear, cubic or area.
    """

    def __init__(
        self,
        size_in: int,
        size_out: int,
        kernel: str,
        scale: float | None = None,
        ratio: Fraction | None = None,
        align_corners: bool = False,
    ) -> None:
        ratio = ratio or Fraction(size_in, size_out)
        super().__init__(size_in, size_out, kernel, ratio, align_corners)
        self.kernel, self.scale = kernel, scale
        self.advance, self.period = ratio.numerator, ratio.denominator
        if align_corners:
            self.repeats = False
        self.solid = kernel == "area" or (kernel != "cubic" and ratio <= 1)
        self.identity = ratio == 1 and size_in == size_out
        # Output t samples the input at (slope·t + offset) / unit.
        self.slope, self.unit = 2 * self.advance, 2 * self.period
        offsets = {"nearest": 0, "area": 0, "nearest-exact": self.advance}
        self.offset = offsets.get(kernel, self.advance - self.period)
        if align_corners:
            self.slope, self.offset, self.unit = size_in - 1, 0, max(size_out - 1, 1)

    def taps(self, output: int) -> Sequence[int]:
        point = self.slope * output + self.offset
        below, rest = divmod(point, self.unit)
        if self.kernel == "area":
            return range(below, -((point + self.slope) // -self.unit))
        if not rest or self.kernel.startswith("nearest"):
            return (below,)
        return range(below - 1, below + 3) if self.kernel == "cubic" else (below, below + 1)

    def cone(self) -> Cone:
        reach = (2 if self.kernel == "cubic" else 1) * self.unit - 1
        ahead = {"area": self.slope - 1, "linear": reach, "cubic": reach}.get(self.kernel, 0)
        return Cone(self.slope, self.offset - reach, self.offset + ahead, self.unit)

    def formula(self) -> str | None:
        return f"⌊{self.size_in}·{self.scale}⌋" if self.scale else None


class Antialiased(Resample):
    """A linear or cubic resize that shrinks the axis, with its kernel widened by the ratio."""

    def taps(self, output: int) -> Sequence[int]:
        point, reach = self.slope * output + self.offset, self._reach()
        near = range(-((reach - point) // self.unit), (point + reach) // self.unit + 1)
        # A cubic kernel is zero at one step from its centre.
        return [tap for tap in near if abs(tap * self.unit - point) != self.slope]

    def cone(self) -> Cone:
        return Cone(self.slope, self.offset - self._reach(), self.offset + self._reach(), self.unit)

    def _reach(self) -> int:
        return (2 if self.kernel == "cubic" else 1) * self.slope - 1


class Nearest(Resample):
    """A nearest resize. torch computes its indices in float32, which can pick a neighbour.

    In 2-D, one of torch's two kernels ignores the scale if the size stays or doubles. Where the
    kernels differ, an output counts as reading what either would.
    """

    def __init__(
        self,
        size_in: int,
        size_out: int,
        kernel: str,
        scale: float | None,
        by_scale: bool,
        rank: int,
    ) -> None:
        ratio = ratio_of(scale) if by_scale else None
        super().__init__(size_in, size_out, kernel, scale, ratio)
        self.by_scale, self.rank = by_scale, rank
        self.key += (by_scale, rank == 2)

    @property
    def repeats(self) -> bool:  # type: ignore[override]
        return not self._rounded

    @property
    def doubt(self) -> str | None:  # type: ignore[override]
        differ = any(len(taps) > 1 for taps in self._rounded)
        return "torch's kernels round this nearest resize differently" if differ else None

    @cached_property
    def _rounded(self) -> list[Sequence[int]]:
        """What torch reads where that is not the exact index, among a few thousand outputs."""
        outputs = range(self.size_out)
        if self.period > _SHORT_PERIOD or self._may_ignore_scale():
            outputs = outputs[:: 1 + len(outputs) // _ROUNDING_CHECKS]
        elif self.kernel == "nearest" and self._step() >= Fraction(self.advance, self.period):
            return []
        else:
            # Rounding decides the index only where an output samples exactly at an input's edge.
            edges = (
                t for t in range(self.period) if (self.slope * t + self.offset) % self.unit == 0
            )
            outputs = outputs[next(edges, self.size_out) :: self.period][:_ROUNDING_CHECKS]
        picks = ((self._in_floats(t), Resample.taps(self, t)) for t in outputs)
        return [taps for taps, exact in picks if taps != exact]

    def _step(self) -> float:
        return _float32(
            1 / self.scale if self.scale and self.by_scale else self.size_in / self.size_out
        )

    def _may_ignore_scale(self) -> bool:
        simple = self.size_out in (self.size_in, 2 * self.size_in) and self.kernel == "nearest"
        return (
            self.rank == 2 and simple and self.size_in * self.period != self.size_out * self.advance
        )

    def _in_floats(self, output: int) -> Sequence[int]:
        if self.kernel == "nearest":
            points = [_float32(output * self._step())]
        else:
            centre = _float32((output + 0.5) * self._step())
            points = [centre, _float32(centre - 0.5) + 0.5]
        if self._may_ignore_scale():
            points.append(output * self.size_in // self.size_out)
        return tuple(sorted({min(floor(point), self.size_in - 1) for point in points}))

    def taps(self, output: int) -> Sequence[int]:
        rounded = self._rounded and 0 <= output < self.size_out
        return self._in_floats(output) if rounded else super().taps(output)

    def cone(self) -> Cone:
        slope, low, high, unit = super().cone()
        slack = 2 * unit if self._rounded else 0
        return Cone(slope, low - slack, high + slack, unit)


def ratio_of(scale: float | None) -> Fraction:
    """Inputs per output, as the fraction that a scale such as 1.15 was written for."""
    return 1 / Fraction(scale or 1).limit_denominator(10**9)


def _float32(number: float) -> float:
    rounded: float = unpack("f", pack("f", number))[0]
    return rounded
