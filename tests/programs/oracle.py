"""What a program really reads and costs, by brute force in torch. Nothing here uses convcalc."""

import random
from contextlib import contextmanager
from functools import cached_property
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.programs.drawing import TORCH_ERRORS, Port

# The spread of the input and of the nudge. A flat input lets any step win a max pool.
SCALES = ((1, 1), (0.01, 3), (1, 0.1), (0.3, 20))
QUICK, THOROUGH = 3, 60
INTERPOLATE = F.interpolate


def _interpolate(x, size=None, scale_factor=None, mode="nearest", *rest, **options):
    """Picks the inputs that the model's own float32 picks, without weights that are only noise."""
    if x.dim() != 3:
        return INTERPOLATE(x, size, scale_factor, mode, *rest, **options)
    steps = torch.eye(x.shape[2], dtype=torch.float32 if "nearest" in mode else torch.float64)
    weights = INTERPOLATE(steps[None], size, scale_factor, mode, *rest, **options)[0].double()
    return x @ (weights * (weights > 1e-9))


@contextmanager
def _float64():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def _seed(draw):
    torch.default_generator.manual_seed(draw)
    random.seed(draw)


def _draw_weights(model):
    for weight in model.parameters():
        weight.normal_(0, weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.5)
    # A recurrence must remember its first step to the end.
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.RNN):
                nn.init.orthogonal_(weight) if "weight_hh" in name else weight.mul_(0.1)
            elif "bias_ih" in name:
                weight[module.hidden_size : 2 * module.hidden_size] += 3


class Oracle:
    """Measures one program on an input of one size."""

    def __init__(self, program, port=None):
        self.program, self.input = program, port or program.input
        self.model = program.build().double()
        self.draws, self._measured = QUICK, {}
        y = self.run(self.sample())
        self.output = None if y is None else Port(program.output.layout, tuple(y.shape))

    def sample(self, spread=1):
        x = self.input.sample()
        return x.double() * spread if x.is_floating_point() else x

    def run(self, x, draw=0):
        """The output, or None if torch rejects the input. A draw fixes any random branch."""
        _seed(draw)
        with _float64(), patch.object(F, "interpolate", _interpolate):
            try:
                return self.model(x.clone())
            except TORCH_ERRORS:
                return None

    def changed(self, places):
        """For each place, such as `{"T": 3}`, which elements of a sample's output it changes."""
        key = (self.draws, str(places))
        if key not in self._measured:
            nudged = torch.zeros(len(places) + 1, *self.input.shape[1:], dtype=torch.bool)
            for row, place in zip(nudged, places, strict=False):
                row[tuple(place.get(letter, slice(None)) for letter in self.input.layout[1:])] = (
                    True
                )
            found = [self._changed_in(draw, nudged) for draw in range(self.draws)]
            found = torch.stack(found).any(0)
            assert not found[-1].any(), "the row that was left alone changed: samples are mixed"
            self._measured[key] = found[:-1]
        return self._measured[key]

    def _changed_in(self, draw, nudged):
        _seed(draw + 1000)
        with torch.no_grad():
            _draw_weights(self.model)
        spread, nudge = SCALES[draw % len(SCALES)]
        x = self.sample(spread)[:1].expand(nudged.shape).contiguous()
        if x.is_floating_point():
            other = x + nudge * torch.randn(x.shape, dtype=x.dtype)
        elif x.dtype == torch.bool:
            other = ~x
        else:
            other = (x + torch.randint(1, 50, x.shape)) % 50
        # Two runs of one shape round alike, so any difference at all is a read.
        before, after = self.run(x, draw), self.run(torch.where(nudged, other, x), draw)
        assert before.isfinite().all() and after.isfinite().all()
        return before != after

    def reached(self, places, letters):
        """As `changed`, on the output's axes of these letters. One that it lacks has size 1."""
        changed, layout = self.changed(places), self.output.layout
        kept = [layout.index(letter) for letter in letters if letter in layout]
        changed = changed.movedim(kept, list(range(1, len(kept) + 1)))
        return changed.reshape(len(places), *map(self.output.size, letters), -1).any(-1)

    def reads(self, letter, letters):
        """[input position along `letter`, output position along each of `letters`]."""
        return self.reached([{letter: i} for i in range(self.input.size(letter))], letters)

    def span(self, letter):
        """The widest span that one output position reads along an axis. None if none reads."""
        reads = self.reads(letter, self.input.positions).flatten(1)
        from_first = reads.cumsum(0) > 0
        up_to_last = reads.flip(0).cumsum(0).flip(0) > 0
        return int((from_first & up_to_last).sum(0).max()) or None

    def lookahead(self, letter, jump):
        """How far an output reads past its frame, at most. None if no output reads anything."""
        pairs = self.reads(letter, [letter]).nonzero()
        ends = -(-(pairs[:, 1] + 1) * jump.numerator // jump.denominator) - 1
        return int((pairs[:, 0] - ends).max()) if len(pairs) else None

    @cached_property
    def macs(self):
        """Fused kernels go uncounted, so they are off. In float64 a recurrence is not fused."""
        x, counter = self.sample(), FlopCounterMode(display=False)
        with (
            _float64(),
            patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False),
            sdpa_kernel(SDPBackend.MATH),
            counter,
        ):
            self.model.requires_grad_(False)(x)
        return counter.get_total_flops() // 2

    def tiles_agree(self, letter, jump, tile, before, after):
        """Whether tiles give the output of the whole input. The last takes whatever is left."""
        x, size = self.sample(), self.input.size(letter)
        axis, output_axis = self.input.layout.index(letter), self.output.layout.index(letter)
        whole = self.run(x).movedim(output_axis, 0)
        starts = range(0, size - tile + 1, tile)
        for start in starts:
            stop = size if start == starts[-1] else start + tile
            first, last = max(start - before, 0), min(stop + after, size)
            part = self.run(x.narrow(axis, first, last - first).contiguous())
            if part is None:
                return False
            wanted = whole[int(start / jump) : None if stop == size else int(stop / jump)]
            got = part.movedim(output_axis, 0)[int((start - first) / jump) :][: len(wanted)]
            if got.shape != wanted.shape or not torch.allclose(got, wanted, 1e-9, 1e-9):
                return False
        return True
