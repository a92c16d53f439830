"""Where a network begins to read the future, an output that does, and what would stop it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from math import inf
from typing import NamedTuple

from convcalc.analysis.fields.figures import Field
from convcalc.analysis.network import Network
from convcalc.analysis.trace import Trace
from convcalc.analysis.trace.sweep import links_into
from convcalc.graph import TensorId
from convcalc.indexing.maps import Whole
from convcalc.indexing.runs import TooScattered
from convcalc.indexing.steps import Along
from convcalc.words import counted

Advice = tuple[str, str | None]  # the cause in words, and the fix if there is one


class Leak(NamedTuple):
    node: int  # from this layer on, the lookahead stays too high
    witness: str
    advise: Callable[[], Advice]  # it tries edits, so it is called only on demand
    output: int | None = None  # the witness's real positions, where the input is long enough
    input: int | None = None
    mask: int | None = None  # the node that holds the mask, if the leak goes through one

    @property
    def fix(self) -> str | None:
        return self.advise()[1]


def find_leak(network: Network, source: TensorId, allowed: int = 0) -> Leak | None:
    """None where the lookahead of `source` on the time axis is at most `allowed`."""
    if network.time is None or source == network.input_id:
        return None
    search = _Search(network, network.time, allowed)
    if search.lookahead(source) <= allowed:
        return None
    path = search.path_to(source)
    # Once time has collapsed, the lookahead is that of the last layer that had it.
    timed = next(filter(search.has_time, path), path[-1])
    # The witness reads as far as all the layers together do, so it is not the first one's.
    grows = search.lookahead(timed) > search.lookahead(path[-1])
    witness, output, read = search.witness(timed, named=timed != source or grows)
    if leak := search.through_mask(path[::-1]):
        return leak._replace(witness=f"{leak.witness}; {witness}", output=output, input=read)
    return Leak(path[-1].node, witness, lambda: search.advice(path[::-1]), output, read)


class _Search:
    def __init__(self, network: Network, time: int, allowed: int) -> None:
        self.network, self.time, self.allowed = network, time, allowed

    def field(self, tensor: TensorId) -> Field:
        return self.network.fields(tensor)[self.time]

    def name(self, node: int) -> str:
        return self.network.graph.nodes[node].name

    def lookahead(self, tensor: TensorId) -> float:
        field = self.field(tensor)
        return field.lookahead if field.lookahead is not None else -inf if field.rf == 0 else inf

    def has_time(self, tensor: TensorId) -> bool:
        return self.network.reads.has_axis(tensor, self.time)

    def path_to(self, source: TensorId) -> list[TensorId]:
        """From `source` back to the layer at which the leak begins, along the worst inputs."""
        path, leaks = [source], 1  # the first `leaks` entries lead back to the cause
        while read := [link.read for link in links_into(self.network, path[-1])]:
            worst = max(read, key=self.lookahead)
            if worst == self.network.input_id:
                break
            if self.lookahead(worst) > self.allowed:
                # A pad in between ends the earlier leak, unless the next window uses it up.
                ends = (worst, path[leaks - 1])
                if any(self._extent(dip) <= max(map(self._extent, ends)) for dip in path[leaks:]):
                    break
                leaks = len(path) + 1
            path.append(worst)
        return path[:leaks]

    def _extent(self, tensor: TensorId) -> float:
        """How many input positions its outputs stand for."""
        return float(self.network.reads.length(tensor, self.time) * (self.field(tensor).jump or 1))

    def through_mask(self, path: list[TensorId]) -> Leak | None:
        """The leak, if it begins at a masked layer or at attention scores that are then masked."""
        reads, fitted = self.network.reads, self.network.fitted
        if self.allowed < 0 or not reads.is_listed(path[-1]) or self.field(path[-1]).doubt:
            return None
        applied = reads.listing.masks.applied
        at = next((at for at, tensor in enumerate(path) if tensor.node in applied), None)
        scores = fitted[path[0].node].function.name == "matmul"
        if at is None or (at and not scores) or any(fitted[t.node].fit.macs for t in path[1:at]):
            return None
        masked = path[at]
        mask, ahead = applied[masked.node], self.lookahead(masked)
        its = "its mask" if mask == masked.node else f"its mask {self.name(mask)}"
        if mixer := next(filter(self._mixes, path[1:at]), None):
            cause = f"{its} comes after {self.name(mixer.node)}, which has read every step"
            fix = f"fill the hidden scores with -inf before {self.name(mixer.node)}"
            return Leak(masked.node, cause, lambda: (cause, fix), mask=mask)
        reach = "later steps" if ahead == inf else f"{counted(int(ahead), 'step')} ahead"
        if fitted[masked.node].fit.weights and mask == masked.node:
            fix = "make the mask zero at every weight that reads a later step"
        else:
            fix = "hide every key after its query: keep only what torch.ones(T, T).tril() keeps"
        cause = f"{its} lets a step read {reach}"
        return Leak(masked.node, cause, lambda: (cause, fix), mask=mask)

    def _mixes(self, tensor: TensorId) -> bool:
        steps = (step for link in links_into(self.network, tensor) for step in link.route)
        maps = (step.map for step in steps if isinstance(step, Along))
        return any(isinstance(one, Whole) and one.size_in > 1 for one in maps)

    def advice(self, path: list[TensorId]) -> Advice:
        """The cause and the fix at the first layer of `path`, and what that fix would leave."""
        from convcalc.analysis.lint.leak_fixes import advice_for, delay_for

        network, first, last = self.network, self.lookahead(path[0]), self.lookahead(path[-1])
        if first <= 0 and self.allowed < 0:
            late = path[-1] if last <= 0 else path[0]
            cause, fix = "it is delayed too little", delay_for(network, late, self.allowed)
        else:
            cause, edit = advice_for(network, path[0], self.allowed)
            fix = edit and f"{cause}: {edit}"
        if fix and last == inf > first:
            worst = next(tensor for tensor in path if self.lookahead(tensor) == inf)
            then = ": ".join(filter(None, advice_for(network, worst, inf, it=False)))
            return cause, f"{fix}. Then at {self.name(worst.node)}, {then}"
        # Behind padding that copies inputs, later layers only seem to add to the lookahead.
        if fix and last > max(first, 0) and not network.reads.copies_borders:
            later = next(tensor for tensor in path if self.lookahead(tensor) > first)
            fix += f". From {self.name(later.node)} on, more layers add to the lookahead"
            fix += self._largest_share(path)
        return cause, fix

    def _largest_share(self, path: list[TensorId]) -> str:
        """Words for a later layer that adds more than half of the lookahead, if one does."""
        total = self.lookahead(path[-1])
        # Attention scores read further, until their mask is applied.
        kept = [tensor for tensor in path if self.lookahead(tensor) <= total]
        for before, tensor in pairwise(kept):
            if (added := self.lookahead(tensor) - self.lookahead(before)) > total / 2:
                return f": {self.name(tensor.node)} adds {added:,} of the {total:,}"
        return ""

    def witness(self, tensor: TensorId, named: bool) -> tuple[str, int | None, int | None]:
        field, of = self.field(tensor), f" of {self.name(tensor.node)}" if named else ""
        ahead, output, last = max(self._traced(tensor), key=lambda t: t[0], default=(-inf, 0, 0))
        if ahead > self.allowed:
            frame = f"its own frame ends at input {last - ahead}"
            sentence = f"output {output}{of} reads input {last}"
            return (
                f"{sentence} ({_offset(ahead) if last - ahead == output else frame})",
                output,
                last,
            )
        if doubt := field.doubt:
            sentence = f"it may be none, but at {self.name(doubt.node)} {doubt.reason}"
        elif field.lookahead is None:
            sentence = f"an output{of} can read any number of steps ahead"
        elif field.jump == 1:
            sentence = (
                f"on a long enough input, output t{of} reads input {_offset(field.lookahead)}"
            )
        else:
            sentence = (
                f"on a long enough input, an output{of} reads {field.lookahead:,} past its frame"
            )
        return sentence, None, None

    def _traced(self, tensor: TensorId) -> Iterator[tuple[float, int, int]]:
        """For a few likely outputs: how far ahead each really reads, itself, and its last input."""
        field, axes = self.field(tensor), range(len(self.network.position_axes))
        if not self.has_time(tensor):
            return
        with suppress(TooScattered):
            for output in self.network.reads.telling_outputs(tensor, self.time):
                at = tuple(output if axis == self.time else None for axis in axes)
                trace = Trace(self.network, tensor, at, forward=False)
                frame = self.network.reads.frame_end(tensor, self.time, output)
                if frame is not None and trace.exact and (read := trace.runs[self.time]):
                    ahead = read[-1][1] - 1 - frame
                    yield ahead, output, read[-1][1] - 1
                    if ahead == field.lookahead:
                        return


def _offset(steps: float) -> str:
    return f"t {'−' if steps < 0 else '+'} {abs(steps):,}" if steps else "t"
