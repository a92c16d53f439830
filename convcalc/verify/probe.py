"""Finding what an output really reads, by disturbing an input and running the whole network.

There are two kinds of disturbance. Noise proves a read, but fades in a deep network. NaN never
fades, but it also crosses a mask, since zero times NaN is NaN. So only noise can show that an
output reads more than was predicted, and only NaN that it reads less, if no layer swallows it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.verify.runners import (
    UNSTEADY,
    Runner,
    Unmeasurable,
    differs,
    folds_batch,
    has_fractions,
    uniform,
)

# How much an output changed. Rounding alone can spread a faint change, as through an FFT.
UNCHANGED, FAINT, CLEAR, POISONED = range(4)
NAN = -1  # in place of the number of a draw of noise
_CLEAR_SHARE = 1e-4  # of the tensor's largest value
_PATIENT_DRAWS = 12  # before a read is said not to exist


class Edge(NamedTuple):
    """The first or the last input that one output reads."""

    position: int
    certain: bool  # False where the output may read further out, too faintly to show


class Probe:
    """Watches one tensor while stretches of one position axis of `network.input` are disturbed."""

    def __init__(
        self,
        runner: Runner,
        network: Network,
        tensor: TensorId,
        position: int,
        ran: Callable[[], None],
    ) -> None:
        """Raises Contradiction or Unmeasurable. `ran` is called after each run."""
        self.runner, self.tensor, self.ran, self.wrt = runner, tensor, ran, network.graph.wrt
        self.axis, self.length = network.position_axes[position], network.input_sizes[position]
        self.places, self.position = network.reads.places(tensor), position
        self.output_axis = self.places.axes[position]
        if runner.setup.batch > 1 and folds_batch(network.tensor(tensor).shape):
            raise Unmeasurable("the batch shares an axis with something else: give 1 for N")
        self.inputs, self.y = runner.undisturbed(tensor)
        if self.output_axis is None and network.fields(tensor)[position].doubt:
            # The analysis has lost the axis. One of the input's length stands for it.
            axes = [axis for axis, size in enumerate(self.y.shape) if size == self.length > 1]
            self.output_axis = self.axis if self.axis in axes else next(iter(axes), None)
        self.refused_noise = False  # then an output that did not change proves nothing
        self._known: dict[tuple[int, int, int], list[int] | None] = {}

    def changes(self, start: int, stop: int, draw: int) -> list[int] | None:
        """How much each output changes with the inputs in a stretch. None if it cannot run so."""
        if (start, stop, draw) not in self._known:
            changes = self._known[start, stop, draw] = self._disturbed(start, stop, draw)
            self.refused_noise |= changes is None and draw != NAN
        return self._known[start, stop, draw]

    def repeat(self) -> None:
        """Makes every run again. A model that seldom branches at random is found out here."""
        repeated = all(self._disturbed(*run) == changes for run, changes in self._known.items())
        if not repeated or any(self._disturbed(0, 0, 0) or ()):
            raise Unmeasurable(UNSTEADY)

    def _disturbed(self, start: int, stop: int, draw: int) -> list[int] | None:
        inputs = list(self.inputs)
        x = inputs[self.wrt] = inputs[self.wrt].clone(memory_format=torch.contiguous_format)
        part = x.narrow(self.axis, start, stop - start)
        noise = uniform(part.shape, draw + 2)
        if has_fractions(x.dtype):
            part += torch.nan if draw == NAN else (0.5 + noise) * (-1) ** draw
        elif draw == NAN:
            return None
        else:
            part ^= (noise < 0.5) | (draw == 0)  # 0 and 1 trade places
        try:
            y = self.runner.run(inputs, self.tensor)
        except Exception:
            return None
        self.ran()
        return self._by_output(_levels(self.y, y, draw == NAN)) if y.shape == self.y.shape else None

    def _by_output(self, levels: Tensor) -> list[int]:
        if self.output_axis is None:
            return [int(levels.max())]
        if self.places.labels and (labels := self.places.labels[self.position]) is not None:
            # Elements of no output, as a class token, go to a first entry that is then dropped.
            slots = torch.from_numpy(labels[0] + 1).expand(levels.shape).flatten()
            most = levels.new_zeros(self.places.sizes[self.position] + 1)
            return most.scatter_reduce(0, slots, levels.flatten(), "amax")[1:].tolist()
        if self.places.axes[self.position] is not None:
            for axis, sizes in self.places.unpacking:
                levels = torch.unflatten(levels, axis, sizes)
        levels = levels.movedim(self.output_axis, 0)
        return levels.reshape(len(levels), -1).amax(1).tolist()

    def level(self, output: int, edge: int, side: int, *draws: int) -> int:
        """How much `output` changes with the inputs from `edge` on to the start (-1) or end (1)."""
        start, stop = (edge, self.length) if side > 0 else (0, edge + 1)
        most = UNCHANGED
        for draw in draws if start < stop else ():
            if most < CLEAR and (changes := self.changes(start, stop, draw)):
                most = max(most, changes[output])
        return most

    def edge(self, output: int, side: int, predicted: int | None, hurried: bool) -> Edge | None:
        """The outermost input that `output` reads on one side, looked for first at `predicted`.

        If `hurried`, it is enough that NaN gets exactly that far.
        """
        innermost = 0 if side > 0 else self.length - 1
        start = innermost if predicted is None else predicted + side
        if hurried and predicted is not None and 0 <= start < self.length:
            inside, outside = (self.level(output, edge, side, NAN) for edge in (predicted, start))
            if inside and not outside:
                return Edge(predicted, True)
        if self.level(output, start, side, 0, 1) == CLEAR:
            found = self._outermost(output, start, side, CLEAR, 0, 1)
            return Edge(found, not self.level(output, found + side, side, NAN, 0, 1))
        if predicted is None or self.level(output, start, side, 0, 1):
            return None
        if self.level(output, predicted, side, 0):
            return Edge(predicted, True)
        if self.level(output, innermost, side, 0, 1) and any(
            self.level(output, predicted, side, draw) for draw in range(_PATIENT_DRAWS)
        ):
            return Edge(predicted, True)
        return self._edge_that_noise_misses(output, side, predicted, innermost)

    def _edge_that_noise_misses(
        self, output: int, side: int, predicted: int, innermost: int
    ) -> Edge | None:
        if not self.level(output, predicted, side, NAN):
            arrives = self.level(output, innermost, side, NAN) == POISONED
            if arrives and self.y.isfinite().all() and self.runner.carries_nan():
                return Edge(self._outermost(output, innermost, side, FAINT, NAN), True)
            return None
        # Noise fades step by step. If it stops all at once, a mask may hide what NaN crosses.
        masked = self.level(output, predicted + side, side, NAN)
        if not self.level(output, innermost, side, 0):
            return None if masked else Edge(predicted, True)
        found = self._outermost(output, innermost, side, FAINT, 0)
        masked = masked or self.level(output, found, side, 0) == CLEAR
        return Edge(found, False) if masked else Edge(predicted, True)

    def _outermost(self, output: int, start: int, side: int, level: int, *draws: int) -> int:
        """The outermost input that changes the output by `level`, at `start` or further out."""
        edges = range(start, self.length if side > 0 else -1, side)
        beyond = bisect_left(
            edges, True, 1, key=lambda e: self.level(output, e, side, *draws) < level
        )
        return edges[beyond - 1]


def _levels(before: Tensor, after: Tensor, poisoned: bool) -> Tensor:
    levels = differs(before, after).to(torch.uint8)
    if poisoned:
        return levels.masked_fill(after.isnan() & ~before.isnan(), POISONED)
    if not has_fractions(before.dtype):
        return levels * CLEAR
    finite = before.isfinite() & after.isfinite()
    before, after = before.where(finite, 0), after.where(finite, 0)
    largest = max(before.abs().max().item(), after.abs().max().item())
    share = max(_CLEAR_SHARE, 8 * torch.finfo(before.dtype).eps)
    return levels.masked_fill((after - before).abs() > share * largest, CLEAR)
