"""Each captured operation, against what real torch computes and reads."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn

import convcalc
from convcalc.readers.origin import Overrides
from convcalc.readers.torch import Model
from tests.readers.torch.models import Net, conv, measured_reads, weight

SHAPE = (2, 4, 12)
torch.manual_seed(0)


def net(function, **members):
    """Every model has the convolutions a and b, whether or not it uses them."""
    return Net(function, a=conv(3), b=conv(5), **members)


def steps(*actions):
    """The last of several statements, for lambdas."""
    return actions[-1]


def put(target, index, value):
    target[index] = value
    return target


def tokens(x):
    return x.transpose(1, 2)


def attend(m, x, **options):
    t = tokens(x)
    return tokens(F.scaled_dot_product_attention(t, t * 0.1, tokens(m.a(x)), **options))


def self_attend(m, x, **options):
    t = tokens(x)
    return tokens(m.mha(t, t, t, **options)[0])


def unrolled(m, x):
    state, outputs = None, []
    for step in x.unbind(-1):
        state = m.r(step, state)
        outputs.append(state[0])
    return torch.stack(outputs, -1)


def reversed_by_writes(m, x):
    y = torch.zeros_like(x)
    for step in range(12):
        y[..., step] = x[..., 11 - step]
    return y


def packed(m, x):
    sequences = nn.utils.rnn.pack_padded_sequence(tokens(x), [12, 9], batch_first=True)
    return tokens(nn.utils.rnn.pad_packed_sequence(m.r(sequences)[0], batch_first=True)[0])


def spectrum(x, **options):
    return torch.stft(x[:, 0], 4, 2, return_complex=True, **options).abs()


def set_data(m, x):
    y = m.a(x)
    y.data = m.b(x)
    return y


def old_weight_norm(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = nn.utils.weight_norm(module)
    module.weight = module.weight.detach()  # or it could not be copied
    return module


def scripted(function):
    if not hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript; the plain case remains
        return function
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(function)


@scripted
def shifted_in_place(x: torch.Tensor, y: torch.Tensor):
    x[..., 2:].add_(y[..., :-2])


@scripted
def scaled_by_item(x: torch.Tensor):
    return x * float(x.mean().item())


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return F.pad(x, (2, -2))


def tied():
    model = net(lambda m, x: m.c(m.a(x)), c=conv(3, dilation=2, padding=2))
    model.c.weight = model.a.weight
    return model


PAST = torch.ones(12, 12).tril().bool()
LINEAR = {"w": weight(5, 4), "v": weight(5)}
MHA = nn.MultiheadAttention(4, 2, batch_first=True)

EXACT = {
    "residual": net(lambda m, x: F.relu(m.b(m.a(x)) + x)),
    "in-place residual": net(lambda m, x: m.a(x).add_(m.b(x)).tanh_()),
    "reused module": net(lambda m, x: m.a(m.a(x))),
    "tied weight": tied(),
    "conv1d": net(lambda m, x: F.conv1d(x, m.w, m.v, 2, 1), w=weight(6, 4, 3), v=weight(6)),
    "conv1d same": net(lambda m, x: F.conv1d(x, m.w, padding="same"), w=weight(6, 4, 4)),
    "conv_transpose1d": net(lambda m, x: F.conv_transpose1d(x, m.w, None, 2, 1), w=weight(4, 2, 4)),
    "output_size": net(lambda m, x: m.c(x, output_size=[26]), c=nn.ConvTranspose1d(4, 2, 3, 2)),
    "fixed kernel": net(lambda m, x: F.conv1d(x, m.k, stride=2, groups=4), k=torch.ones(4, 1, 3)),
    "sliced kernel": net(lambda m, x: F.conv1d(x, m.b.weight[:2, :, 1:], m.b.bias[:2])),
    "reflect conv": net(lambda m, x: m.c(x), c=conv(5, padding_mode="reflect")),
    "weight norm": net(lambda m, x: m.c(m.c(x)), c=parametrizations.weight_norm(conv())),
    "old weight norm": net(lambda m, x: m.c(x), c=old_weight_norm(conv())),
    "spectral norm": net(lambda m, x: m.c(x), c=parametrizations.spectral_norm(conv())),
    "lazy": net(lambda m, x: m.c(x), c=nn.LazyConv1d(3, 3)),
    "numpy sizes": net(lambda m, x: m.c(x), c=nn.Conv1d(np.int64(4), np.int64(2), np.int64(3))),
    "max_pool1d": net(lambda m, x: F.max_pool1d(x, 3, 2, 1, ceil_mode=True)),
    "functional indices": net(lambda m, x: F.max_pool1d(x, 2, return_indices=True)[0]),
    "pool indices": net(lambda m, x: m.p(x)[0], p=nn.MaxPool1d(2, return_indices=True)),
    "avg_pool2d": net(lambda m, x: F.avg_pool2d(x[:, :, None], (1, 3))[:, :, 0]),
    "lp_pool1d": net(lambda m, x: F.lp_pool1d(x, 2, 3)),
    "adaptive pool": net(lambda m, x: F.adaptive_avg_pool1d(x, 5)),
    "adaptive max": net(lambda m, x: F.adaptive_max_pool1d(x, 4)),
    "pad": net(lambda m, x: m.a(F.pad(x, (3, -1)))),
    "pad reflect": net(lambda m, x: F.pad(x, (3, 0), mode="reflect")),
    "pad circular": net(lambda m, x: F.pad(x, (1, 2), mode="circular")),
    "nearest": net(lambda m, x: F.interpolate(m.a(x), scale_factor=2)),
    "linear resize": net(lambda m, x: F.interpolate(x, size=x.shape[-1] * 2, mode="linear")),
    "aligned resize": net(lambda m, x: F.interpolate(x, 7, mode="linear", align_corners=True)),
    "area resize": net(lambda m, x: F.interpolate(x, 5, mode="area")),
    "slice": net(lambda m, x: m.a(x)[:, 1:, 1:-2:2]),
    "narrow": net(lambda m, x: m.a(x).narrow(2, 2, 5)),
    "chunk": net(lambda m, x: torch.mul(*m.a(x).chunk(2, 1))),
    "split": net(lambda m, x: torch.cat([m.a(x), m.b(x)], 1).split([4, 4], 1)[0]),
    "unbind": net(lambda m, x: sum(m.a(x).unbind(1))),
    "cat with empty": net(lambda m, x: torch.cat([x[..., :0], m.a(x)], -1)),
    "cat as padding": net(lambda m, x: torch.cat([x.new_zeros(len(x), 4, 2), x], -1)),
    "stack": net(lambda m, x: torch.stack([m.a(x), m.b(x)], 1).sum(1)),
    "roll": net(lambda m, x: m.a(x).roll(3, -1)),
    "repeat": net(lambda m, x: m.a(x).repeat(1, 2, 1)),
    "repeat_interleave": net(lambda m, x: m.a(x).repeat_interleave(2, -1)),
    "shuffle": net(lambda m, x: m.a(x).view(-1, 2, 2, 12).transpose(1, 2).reshape(x.shape)),
    "movedim": net(lambda m, x: m.a(x).movedim(1, -1).contiguous().mT),
    "flip channels": net(lambda m, x: m.a(x).flip(1)),
    "pick channels": net(lambda m, x: m.a(x)[:, [2, 0]]),
    "in-place unsqueeze": net(lambda m, x: m.a(x).unsqueeze_(1).squeeze_(1)),
    "linear": net(lambda m, x: tokens(F.linear(tokens(m.a(x)), m.w, m.v)), **LINEAR),
    "matmul": net(lambda m, x: m.w @ m.a(x), **LINEAR),
    "vector product": net(lambda m, x: m.v @ (m.w @ m.a(x)), **LINEAR),
    "einsum": net(lambda m, x: torch.einsum("oc,ncl->nol", m.w, m.a(x)), **LINEAR),
    "linear over time": net(lambda m, x: m.c(x), c=nn.Linear(12, 3)),
    "scalars": net(lambda m, x: (1 - 2 * m.a(x)) ** 2 / 3 + 2 / (x.exp() + 1)),
    "clamp": net(lambda m, x: m.a(x).clamp(-9, 9) + x.clamp(min=0) - x.abs()),
    "where": net(lambda m, x: torch.where(x > 0, m.a(x), m.b(x)).masked_fill(x > 99, 0)),
    "alpha": net(lambda m, x: torch.add(x, m.a(x), alpha=2)),
    "out": net(lambda m, x: torch.add(x, m.a(x), out=torch.empty_like(x))),
    "activations": net(lambda m, x: F.gelu(F.leaky_relu(F.silu(m.a(x), inplace=True), 0.2))),
    "prelu": net(lambda m, x: F.prelu(m.a(x), m.w), w=weight(4)),
    "cross-map norm": net(lambda m, x: m.n(x[:, :, None])[:, :, 0], n=nn.CrossMapLRN2d(3)),
    "any over no axes": net(lambda m, x: (m.a(x) * 1e3).round().any(dim=()) * m.a(x)),
    "glu": net(lambda m, x: F.glu(m.a(x), 1)),
    "dropout": net(lambda m, x: F.dropout(m.a(x), 0.5, m.training)),
    "casts": net(lambda m, x: m.a(x).double().to(x.dtype).type_as(x).clone().detach()),
    "layer scale": net(lambda m, x: x + m.g.view(1, -1, 1) * m.a(x), g=weight(4)),
    "position embedding": net(lambda m, x: m.a(x + m.p[..., : x.size(2)]), p=weight(1, 4, 50)),
    "batch_norm": net(
        lambda m, x: F.batch_norm(m.a(x), m.s, m.s, m.w, m.v),
        s=torch.ones(4),
        w=weight(4),
        v=weight(4),
    ),
    "frozen norm": net(lambda m, x: F.batch_norm(m.a(x), m.s, m.s, m.s, m.s), s=torch.ones(4)),
    "batch statistics": net(lambda m, x: F.batch_norm(x, None, None, training=True)),
    "group_norm": net(lambda m, x: F.group_norm(x, 2, m.w), w=weight(4)),
    "instance_norm": net(lambda m, x: F.instance_norm(x)),
    "layer_norm": net(lambda m, x: tokens(F.layer_norm(tokens(m.a(x)), (4,), m.w)), w=weight(4)),
    "rms_norm": net(lambda m, x: F.rms_norm(x, (12,))),
    "normalize": net(lambda m, x: F.normalize(m.a(x), dim=1)),
    "own norm": net(lambda m, x: (x - x.mean(1, keepdim=True)) / x.var(1, keepdim=True).sqrt()),
    "std over time": net(lambda m, x: x / x.std(-1, keepdim=True)),
    "max over channels": net(lambda m, x: m.a(x).max(1)[0] + x.prod(1)),
    "squeeze and excite": net(lambda m, x: x * m.a(x).mean(-1, keepdim=True).sigmoid()),
    "softmax": net(lambda m, x: m.a(x).softmax(1)),
    "cumsum": net(lambda m, x: x.cumsum(-1)),
    "attention": net(attend),
    "causal attention": net(lambda m, x: attend(m, x, is_causal=True)),
    "causal mask": net(lambda m, x: attend(m, x, attn_mask=PAST)),
    "MultiheadAttention": net(self_attend, mha=MHA),
    "causal MultiheadAttention": net(lambda m, x: self_attend(m, x, attn_mask=~PAST), mha=MHA),
    "transformer": net(
        lambda m, x: tokens(m.t(tokens(x))),
        t=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
    ),
    "LSTM": net(lambda m, x: tokens(m.r(tokens(x))[0]), r=nn.LSTM(4, 3, batch_first=True)),
    "GRU from zeros": net(
        lambda m, x: m.r(x.permute(2, 0, 1), x.new_zeros(1, len(x), 3))[0].permute(1, 2, 0),
        r=nn.GRU(4, 3),
    ),
    "unfold": net(lambda m, x: m.a(x).unfold(2, 4, 2).mean(-1)),
    "stft": net(lambda m, x: spectrum(x, window=torch.hamming_window(4, dtype=x.dtype))),
    "fft of channels": net(lambda m, x: torch.fft.rfft(m.a(x), dim=1).abs()),
    "loose arguments": net(lambda m, x: m.r(m.s(x)), r=nn.LeakyReLU(True), s=nn.SiLU(0.2)),
    "einsum of two axes": net(
        lambda m, x: torch.einsum("...gcl,cog->...ol", m.a(x).unflatten(1, (2, 2)), m.w),
        w=weight(2, 3, 2),
    ),
    "grouped attention": net(
        lambda m, x: F.scaled_dot_product_attention(
            tokens(x).unflatten(2, (4, 1)).transpose(1, 2),
            *[tokens(x).unflatten(2, (4, 1)).transpose(1, 2)[:, :2]] * 2,
            is_causal=True,
            enable_gqa=True,
        )[..., 0]
    ),
    "branch on a size": net(lambda m, x: m.a(x) if x.shape[-1] % 2 else m.b(x)),
    "autograd function": net(lambda m, x: Shift.apply(m.a(x))),
    "TorchScript module": net(lambda m, x: m.s(x), s=scripted(nn.Sequential(conv(), nn.Tanh()))),
    # Writes through views and aliases.
    "write to a slice": net(lambda m, x: put(m.a(x), (..., slice(3, 8)), m.b(x)[..., :5])),
    "write to channels": net(lambda m, x: put(x.clone(), (slice(None), 1), m.b(x)[:, 0])),
    "write to zeros": net(
        lambda m, x: put(torch.zeros_like(x), (..., slice(2, None)), x[..., :-2])
    ),
    "write a number": net(lambda m, x: put(m.a(x), (..., slice(4)), 0)),
    "write to a buffer": net(
        lambda m, x: m.a(put(m.c, (..., slice(2, None)), x)), c=torch.zeros(2, 4, 14)
    ),
    "write to a transpose": net(lambda m, x: steps(y := m.a(x), y.mT.add_(m.b(x).mT), y)),
    "write to a flat view": net(lambda m, x: steps(y := m.a(x), y[:, None].mul_(x[:, None]), y)),
    "write under a view": net(lambda m, x: steps(v := x[..., 2:], x.add_(m.b(x)), v)),
    "write to a copy": net(lambda m, x: steps(x.mT.contiguous().add_(m.b(x).mT), x)),
    "write to a reshaped copy": net(lambda m, x: steps(x.mT.flatten(1).zero_(), x)),
    "write to detach": net(lambda m, x: steps(x.detach().add_(m.b(x)), x)),
    "write to data": net(lambda m, x: steps(x.data.add_(m.b(x)), x)),
    "write after Identity": net(lambda m, x: steps(m.i(x).add_(m.b(x)), x), i=nn.Identity()),
    "write after Dropout": net(lambda m, x: steps(y := m.d(x), x.add_(m.b(x)), y), d=nn.Dropout()),
    "set data": net(set_data),
    "write in TorchScript": net(lambda m, x: steps(shifted_in_place(x, m.a(x)), x)),
}

KERNEL_MASK = torch.tensor([1.0, 1, 0])
BAND = PAST & ~torch.ones(12, 12).tril(-3).bool()

# Masks, loops and fixed indices.
EXACT |= {
    "flip": net(lambda m, x: m.a(x).flip(-1)),
    "stft with a Hann window": net(lambda m, x: spectrum(x, window=torch.hann_window(4).to(x))),
    "frozen mask": net(lambda m, x: x @ m.p, p=nn.Parameter(PAST.T.float(), requires_grad=False)),
    "LSTMCell": net(unrolled, r=nn.LSTMCell(4, 3)),
    "steps in reverse": net(lambda m, x: torch.stack(x.unbind(-1)[::-1], -1)),
    "steps written in reverse": net(reversed_by_writes),
    "gather": net(lambda m, x: x.gather(2, torch.arange(12).roll(5).expand(x.shape))),
    "index": net(lambda m, x: x[..., torch.tensor([7, 1, 1])]),
    "write to a stride": net(lambda m, x: put(x, (..., slice(0, 12, 2)), m.a(x)[..., 6:])),
    "masked kernel": net(lambda m, x: F.conv1d(x, m.a.weight * KERNEL_MASK, padding=1)),
    "kernel masked in place": net(lambda m, x: steps(m.a.weight.data.mul_(KERNEL_MASK), m.a(x))),
    "position mask": net(lambda m, x: m.a(x * (torch.arange(12) % 3 == 0))),
    "triangular matrix": net(lambda m, x: x @ PAST.T.to(x)),
    "banded attention": net(lambda m, x: attend(m, x, attn_mask=BAND)),
    "attention by hand": net(
        lambda m, x: x @ (x.mT @ x / 99).masked_fill(~PAST, -torch.inf).softmax(-1).mT
    ),
    "strided writes": net(
        lambda m, x: put(
            put(torch.zeros_like(x), (..., slice(0, 12, 2)), x[..., :6]),
            (..., slice(1, 12, 2)),
            m.a(x)[..., :6],
        )
    ),
    "write to every third": net(lambda m, x: put(x, (..., slice(1, 11, 3)), m.a(x)[..., 8:])),
    "flip, conv, flip": net(lambda m, x: m.a(F.pad(x, (1, 0))[..., :12].flip(-1)).flip(-1)),
    "fixed boolean index": net(lambda m, x: x[..., torch.arange(12) % 3 > 0]),
    "frames by index": net(
        lambda m, x: x[..., torch.arange(5)[:, None] * 2 + torch.arange(3)].sum(-1)
    ),
    "packed to one length": net(
        lambda m, x: (
            rnn.pad_packed_sequence(
                m.r(rnn.pack_padded_sequence(x.mT, [9, 9], True, False))[0], True, total_length=12
            )[0].mT
        ),
        r=nn.LSTM(4, 3),
    ),
    **{
        f"antialiased {mode} to {size}": net(
            lambda m, x, mode=mode, size=size: F.interpolate(
                F.pad(x, (12, 12))[:, :, None], (1, size), mode=mode, antialias=True
            )[:, :, 0]
        )
        for mode, size in [
            ("bilinear", 12),
            ("bilinear", 27),
            ("bicubic", 18),
            ("bilinear", 72),
        ]
    },
    "max_unpool": net(lambda m, x: F.max_unpool1d(*F.max_pool1d(x, 3, return_indices=True), 3)),
    "distances": net(
        lambda m, x: torch.cdist(x.mT, m.codes).mT, codes=nn.Parameter(torch.randn(5, 4))
    ),
    "state from the first step": net(
        lambda m, x: m.r(x.mT, x[None, ..., 2].contiguous())[0].mT, r=nn.GRU(4, 4, batch_first=True)
    ),
    "kernel from a summary": net(
        lambda m, x: F.conv1d(x, m.a.weight * x[0, :, 5, None, None], padding=1)
    ),
    "strided queries": net(
        lambda m, x: F.scaled_dot_product_attention(x.mT[:, ::2] / 9, x.mT, x.mT, BAND[::2]).mT
    ),
    "own step dimmed": net(
        lambda m, x: (
            x @ (x.mT @ x / 99 - 5e4 * torch.eye(12)).masked_fill(~PAST, -torch.inf).softmax(-1).mT
        )
    ),
    "only the step before": net(
        lambda m, x: F.scaled_dot_product_attention(*[x.mT] * 3, torch.eye(12).roll(1, 0).bool()).mT
    ),
    "cumprod": net(lambda m, x: x.sigmoid().cumprod(-1)),
    "logcumsumexp": net(lambda m, x: x.logcumsumexp(-1)),
    "squared error": net(lambda m, x: F.mse_loss(m.a(x), x, reduction="none")),
    "tril": net(lambda m, x: x @ (x.mT @ x).tril(1).mT),
    "mask of -100": net(lambda m, x: x @ (x.mT @ x / 99 - 100 * ~BAND).softmax(-1).mT),
    "mask by where": net(lambda m, x: x @ torch.where(BAND, x.mT @ x / 99, -1e9).softmax(-1).mT),
    "mask after the softmax": net(lambda m, x: x @ ((x.mT @ x / 99).sigmoid() * BAND).mT),
    "banded module": net(lambda m, x: m.mha(*[tokens(x)] * 3, attn_mask=~BAND)[0].mT, mha=MHA),
    "fewer causal queries": net(
        lambda m, x: F.scaled_dot_product_attention(x.mT[:, :6] / 9, x.mT, x.mT, is_causal=True).mT
    ),
    "masked linear": net(
        lambda m, x: F.linear(x, m.fc.weight * BAND), fc=nn.Linear(12, 12, bias=False)
    ),
    "view_as_real": net(lambda m, x: torch.view_as_real(torch.complex(x, m.a(x))).sum(-1)),
    "stft and back": net(
        lambda m, x: torch.istft(
            m.gain
            * torch.stft(
                x[:, 0],
                4,
                2,
                window=(w := torch.hann_window(4).to(x)),
                return_complex=True,
                pad_mode="constant",
            ),
            4,
            2,
            window=w,
        )[:, None],
        gain=nn.Parameter(torch.rand(3, 1)),
    ),
}


def banded(x):
    return (x.mT @ x / 99).masked_fill(~BAND, -torch.inf).softmax(-1)


BOUNDED = {
    "probabilities averaged": net(lambda m, x: x @ banded(x)[:, None].mean(1).mT),
    "two hops": net(lambda m, x: x @ (banded(x) @ banded(x)).mT),
    "renormalised": net(lambda m, x: x @ F.normalize((x.mT @ x / 99).softmax(-1) * BAND, 1, -1).mT),
    "raised scores": net(lambda m, x: x @ (x.mT @ x / 99 + 1e4 * BAND).softmax(-1).mT),
    "learned temperature": net(
        lambda m, x: x @ (m.t * (x.mT @ x / 99).masked_fill(~BAND, -1e9)).softmax(-1).mT,
        t=nn.Parameter(torch.ones(())),
    ),
    "maximum taken first": net(
        lambda m, x: (
            x @ ((s := x.mT @ x / 99) - s.amax(-1, True)).masked_fill(~BAND, -1e9).softmax(-1).mT
        )
    ),
    "a shift of 120 and back": net(
        lambda m, x: (
            (((x - (s := torch.tensor([[120], [0], [0], [0]]))) + s) * x.flip(-1)) @ BAND.to(x)
        )
    ),
    "sort": net(lambda m, x: x.sort(-1)[0]),
    "fft": net(lambda m, x: torch.fft.rfft(x).abs()),
    "packed sequence": net(packed, r=nn.GRU(4, 3, batch_first=True)),
    "numpy view taken early": net(
        lambda m, x: steps(
            array := (y := torch.zeros(SHAPE)).numpy(), y.copy_(x), torch.tensor(array).flip(-1)
        )
    ),
    "boolean index": net(lambda m, x: x * x[x > 0].sum()),
    "as_strided": net(lambda m, x: x.as_strided((2, 4, 10), (48, 12, 1), 2)),
    "write through unfold": net(
        lambda m, x: steps(x.unfold(2, 1, 2).add_(x[..., 6:, None].clone()), x)
    ),
    "write by index": net(lambda m, x: put(x, (..., [0, 1]), m.a(x)[..., 10:])),
    "dynamic kernel": net(lambda m, x: F.conv1d(x, x[:1, :, -3:])),
    "item": net(lambda m, x: m.a(x) * x.mean().item()),
    "item into a constant": net(lambda m, x: torch.full((2, 4, 12), float(x.sum()))),
    "branch on a value": net(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x)),
    "tolist": net(lambda m, x: x.new_tensor(x.tolist()[::-1]).flip(-1)),
    "list of tensors": net(lambda m, x: x * torch.tensor([x.sum()])),
    "numpy": net(lambda m, x: torch.from_numpy(x.numpy()[..., ::-1].copy())),
    "numpy write": net(lambda m, x: steps(np.cumsum(x.numpy(), -1, out=x.numpy()), x)),
    "asarray": net(lambda m, x: torch.as_tensor(np.roll(np.asarray(x), 3, -1))),
    "item in TorchScript": net(lambda m, x: scaled_by_item(x)),
    "attention weights": net(lambda m, x: m.mha(*[tokens(x)] * 3)[1], mha=MHA),
    "deep LSTM from a state": net(
        lambda m, x: m.r(x.permute(2, 0, 1), (x[None, ..., -1].repeat(2, 1, 1),) * 2)[0].permute(
            1, 2, 0
        ),
        r=nn.LSTM(4, 4, 2),
    ),
}


def checked_report(model):
    """Its shape and parameters are torch's, and real values give the same graph."""
    report = convcalc.analyze(model, input=SHAPE, layout="NCL")
    real = Model(model).graph(Overrides(input=SHAPE, real_values=True))
    assert [node[:4] for node in real.nodes] == [node[:4] for node in report.network.graph.nodes]
    with torch.no_grad():
        used = copy.deepcopy(model).eval()
        assert report.output == tuple(used(torch.randn(SHAPE)).shape)
    assert report.params == sum(parameter.numel() for parameter in used.parameters())
    return report, used


@pytest.mark.parametrize("name", EXACT)
def test_reads_are_the_measured_ones(name):
    if name == "grouped attention" and torch.__version__ < "2.5":
        pytest.skip("enable_gqa is new in torch 2.5")
    report, used = checked_report(EXACT[name])
    assert report.exact
    measured = measured_reads(used, SHAPE)
    if name == "linear over time":
        assert report.rf == [None] and all(len(reads) == 12 for reads in measured)
    else:
        widest = max(reads[-1] - reads[0] + 1 for reads in measured if reads)
        assert report.rf in ([None], [widest])
        assert [list(report.trace([t]).positions[0]) for t in range(len(measured))] == measured


@pytest.mark.parametrize("name", BOUNDED)
def test_what_has_no_rule_is_a_true_bound(name):
    report, used = checked_report(BOUNDED[name])
    assert not report.exact
    measured = measured_reads(used, SHAPE)
    widest = max(reads[-1] - reads[0] + 1 for reads in measured if reads)
    assert report.rf == [None] or report.rf[0] >= widest
    causal = all(reads[-1] <= t for t, reads in enumerate(measured) if reads)
    assert report.causal in (None, causal)
