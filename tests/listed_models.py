"""Models whose reads the periodic tables cannot prove, so that they are listed."""

import torch
import torch.nn.functional as F
from torch import nn


class Wired(nn.Module):
    def __init__(self, run, *parts):
        super().__init__()
        self.run, self.parts = run, nn.ModuleList(parts)

    def forward(self, x):
        return self.run(x, *self.parts)


def attention(allowed, depth=3, before=lambda x: x):
    """On batch × time × 4. `allowed` says whether step t attends to step s."""

    def run(x, *projections):
        x = before(x)
        steps = torch.arange(x.shape[1])
        for projection in projections:
            query, key, value = projection(x).chunk(3, -1)
            scores = (query @ key.mT).masked_fill(~allowed(steps[:, None], steps), -torch.inf)
            x = x + scores.softmax(-1) @ value
        return x

    return Wired(run, *(nn.Linear(4, 12) for _ in range(depth)))


def band(t, s):
    return (s <= t) & (s > t - 8)


def chunks(t, s):
    return (s // 8 <= t // 8) & (s // 8 >= t // 8 - 1)


def _windows(image):
    """Channels last, to one row of tokens for each 4×4 window."""
    batch, height, width, channels = image.shape
    cut = image.reshape(batch, height // 4, 4, width // 4, 4, channels)
    return cut.transpose(2, 3).reshape(-1, 16, channels)


def _in_windows(x, shift=0, masked=True):
    batch, height, width, channels = x.shape
    tokens, mask = _windows(x.roll((-shift, -shift), (1, 2)) if shift else x), None
    if shift and masked:
        rows, columns = (torch.arange(size) >= size - shift for size in (height, width))
        sides = _windows((2 * rows[:, None] + columns)[None, :, :, None])
        mask = sides == sides.mT
    tokens = F.scaled_dot_product_attention(tokens, tokens, tokens, mask)
    y = tokens.view(batch, height // 4, width // 4, 4, 4, channels).transpose(2, 3).reshape(x.shape)
    return x + (y.roll((shift, shift), (1, 2)) if shift else y)


def shifted_windows(masked=True, finish=lambda x: x.permute(0, 3, 1, 2)):
    """A stage as Swin has it, on patches of 2×2."""

    def run(x, embed):
        return finish(_in_windows(_in_windows(embed(x).permute(0, 2, 3, 1)), 2, masked))

    return Wired(run, nn.Conv2d(2, 3, 2, 2))


def first_frame_repeated():
    def run(x, conv):
        return conv(torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2))

    return Wired(run, nn.Conv3d(2, 2, 3, padding=(0, 1, 1)))


class MaskedKernel(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 2, 5, padding=2)
        self.register_buffer("keep", torch.tensor([1.0, 1, 1, 0, 0]))

    def forward(self, x):
        return F.conv1d(x, self.weight * self.keep, self.bias, padding=2)


def time_loop():
    def run(x, step):
        states = [x.new_zeros(len(x), 4)]
        for frame in x.unbind(1):
            states.append(torch.tanh(step(states[-1]) + frame))
        return torch.stack(states[1:], 1)

    return Wired(run, nn.Linear(4, 4))
