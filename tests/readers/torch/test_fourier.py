"""Convolution by FFT, against the Jacobian that real torch gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fft import irfft, irfft2, rfft, rfft2

from convcalc import analyze
from tests.readers.torch.models import Net

T = 12


def filtered(x, spectrum, n):
    return irfft(rfft(x, n) * spectrum, n)


def centred(kernel):
    return F.pad(kernel, (0, 2 * T - 5)).roll(-2, -1)


FORMS = {
    "short kernel": lambda m, x: filtered(x, rfft(m.short, 2 * T), 2 * T)[..., :T],
    "long kernel": lambda m, x: filtered(x, rfft(m.long, 2 * T)[None] / 9, 2 * T)[..., :T],
    "not padded": lambda m, x: filtered(x, rfft(m.short, T), T),
    "padded too little": lambda m, x: filtered(x, rfft(m.short, T + 3), T + 3)[..., :T],
    "long and not padded": lambda m, x: filtered(x, rfft(m.long), T),
    "cropped late": lambda m, x: filtered(x, rfft(m.short, 2 * T), 2 * T)[..., 2 : T + 2],
    "correlation": lambda m, x: filtered(x, rfft(m.short, T + 4).conj(), T + 4)[..., :T],
    "centred": lambda m, x: filtered(x, rfft(centred(m.short)), 2 * T)[..., :T],
    "delayed": lambda m, x: filtered(x, rfft(F.pad(m.short, (3, 0)), 2 * T), 2 * T)[..., :T],
    "learned spectrum": lambda m, x: filtered(x, m.spectrum, T),
}
UNFOLLOWED = {
    "high bins dropped": lambda m, x: irfft((rfft(x) * rfft(m.short, T))[..., :3], T),
    "another length": lambda m, x: irfft(rfft(x) * rfft(m.short, T), T + 1),
    "one gain": lambda m, x: filtered(x, m.spectrum[:, :1], T),
    "phase turned": lambda m, x: filtered(x, rfft(m.short, T) * 1j, T),
    "inverted": lambda m, x: filtered(x, torch.div(1, rfft(m.short, T)), T),
    "signal reversed": lambda m, x: irfft(rfft(x).conj() * rfft(m.short, T), T),
    "product reversed": lambda m, x: irfft((rfft(x) * rfft(m.short, T)).conj(), T),
    "hfft": lambda m, x: torch.fft.hfft(rfft(x) * rfft(m.short, T), T),
    "magnitudes": lambda m, x: filtered(x, rfft(m.short, T).abs(), T),
    "kernel with holes": lambda m, x: filtered(x, rfft(m.long * (torch.arange(T) % 2)), T),
    "kernel from the input": lambda m, x: filtered(x, rfft(x[..., :3], T), T),
}


def model_of(forward):
    torch.manual_seed(0)
    model = Net(forward)
    model.short, model.long = nn.Parameter(torch.randn(2, 5)), nn.Parameter(torch.randn(2, T))
    model.spectrum = nn.Parameter(torch.randn(2, T // 2 + 1, dtype=torch.complex64))
    return model


def reads_of(model):
    jacobian = torch.autograd.functional.jacobian(model, torch.randn(1, 2, T))
    return [row.nonzero().flatten().tolist() for row in jacobian.abs().sum((0, 1, 3, 4)) > 1e-4]


@pytest.mark.parametrize("name", FORMS)
def test_a_convolution_by_fft_reads_what_its_kernel_covers(name):
    model = model_of(FORMS[name])
    report, real = analyze(model, (1, 2, T), layout="NCT"), reads_of(model)
    assert report.exact and not report.macs_exact
    assert [list(report.reads([t])[0]) for t in range(T)] == real
    assert report.causal == all(t >= max(reads, default=0) for t, reads in enumerate(real))
    assert report.verify().agrees


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_other_work_on_a_spectrum_is_a_bound(name):
    assert not analyze(model_of(UNFOLLOWED[name]), (1, 2, T), layout="NCT").exact


@pytest.mark.parametrize("part", [torch.real, torch.imag])
def test_a_conjugate_has_a_real_and_an_imaginary_part(part):
    model, x = Net(lambda m, x: part(rfft(x).conj())), torch.rand(1, 2, T)
    assert analyze(model, x.shape, layout="NCT").output == list(model(x).shape)


def test_a_convolution_by_fft_in_two_dimensions():
    model = Net(lambda m, x: irfft2(rfft2(x, (12, 14)) * rfft2(m.kernel, (12, 14)))[..., :8, :8])
    model.kernel = nn.Parameter(torch.rand(1, 3, 5) + 1)
    x = torch.ones(1, 1, 8, 8, requires_grad=True)
    model(x)[..., 5, 6].sum().backward()
    real = [(x.grad[0, 0] > 1e-3).any(other).nonzero().flatten().tolist() for other in (1, 0)]
    assert list(map(list, analyze(model, (1, 1, 8, 8), layout="NCHW").reads([5, 6]))) == real
