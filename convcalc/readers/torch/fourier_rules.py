"""Convolution by FFT, as in `irfft(rfft(x, n) * rfft(kernel, n), n)`.

Each transform reads its whole axis, but together they read only what the kernel covers. So the
inverse transform is recorded as a window over `x` itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import Any

from convcalc.graph import TensorId
from convcalc.indexing.maps import Border, Whole, Window
from convcalc.indexing.steps import Along, Step
from convcalc.layers.declare import Args, Call, Fit, LayerType, cannot_rebuild
from convcalc.readers.torch import internals
from convcalc.readers.torch.lowering import Filter, Lowering
from convcalc.readers.torch.operators import COPIES, Named, OpCall

_TRANSFORMS = ("fft_rfft", "fft_rfft2", "fft_rfftn")


def note_filter(low: Lowering, call: OpCall, made: Any) -> None:
    """Called for each operation on constants, to keep track of the spectra of kernels."""
    name, found = call.sig.name, None
    if name in _TRANSFORMS:
        with internals.unrecorded():
            found = _filter_of(low, call.named)
    elif name in ("mul", "div", *COPIES) and len(call.tensors) == 1 and made.is_complex():
        scale = getattr(call.named, "other", 1)
        if isinstance(scale, int | float) and scale:
            found = low.filter_in(low.tracker.value(call.tensors[0]))
    if found:
        value = low.tracker.value(made)
        low.filters[value.root] = value.root.version, made.stride(), found


def _filter_of(low: Lowering, call: Named) -> Filter | None:
    """None unless the kernel is a box of taps, the same for every channel."""
    kernel = call.self
    sizes = getattr(call, "s", None) or [getattr(call, "n", None)] * hasattr(call, "n")
    dims = [call.dim] if isinstance(call.dim, int) else call.dim
    dims = dims or range(-len(sizes) or -kernel.dim(), 0)
    lengths = {
        dim % kernel.dim() - kernel.dim(): size if size and size > 0 else kernel.size(dim)
        for dim, size in zip(dims, sizes or [None] * len(dims), strict=True)
    }
    if not low.has_zeros(kernel):
        return {dim: (n, range(min(n, kernel.size(dim)))) for dim, n in lengths.items()}
    if not low.is_known(kernel):
        return None
    for dim, n in lengths.items():
        kernel = kernel.narrow(dim, 0, min(n, kernel.size(dim)))
    indices = (kernel != 0).nonzero()
    taps = {dim: indices[:, dim].unique().tolist() for dim in lengths}
    channels = kernel.numel() // prod(map(kernel.size, lengths))
    if not 0 < len(indices) == channels * prod(map(len, taps.values())):
        return None
    lags = {dim: _as_lags(taps[dim], n) for dim, n in lengths.items()}
    return {dim: (n, lags[dim]) for dim, n in lengths.items()} if all(lags.values()) else None


def _as_lags(taps: list[int], n: int) -> range:
    """Taps at the end of the axis stand for negative lags. Empty if they leave several gaps."""
    first = next((tap - n for before, tap in pairwise(taps) if tap > before + 1), taps[0])
    lags = range(first, first + len(taps))
    return lags if sorted(lag % n for lag in lags) == taps else range(0)


def inverse_transform(low: Lowering, call: Named) -> TensorId | None:
    log, rank = low.log, call.self.dim()
    product = log.entries[low.source(call.self).node]
    if product.layer.name != "mul" or len(product.sources) != 2:
        return None
    spectrum, kernel = sorted(product.sources, key=low.filter_rows.__contains__)
    transform, found = log.entries[spectrum.node], low.filter_rows.get(kernel)
    dims = [dim % rank for dim in call.dim]
    if found is None or transform.layer.name != "fft_r2c" or list(transform.args["dims"]) != dims:
        return None
    (signal,) = transform.sources
    shape = log.shapes[signal]
    if log.shapes[spectrum] != call.self.shape or shape[dims[-1]] != call.last_dim_size:
        return None
    bins = dict(enumerate(log.shapes[kernel], rank - len(log.shapes[kernel])))
    if any(bins.get(dim) != call.self.size(dim) for dim in dims):
        return None
    if found and {dim + rank: n for dim, (n, _) in found.items()} != {d: shape[d] for d in dims}:
        return None
    steps: list[Step] = []
    for dim in dims:
        n, lags = found.get(dim - rank) or (int(shape[dim]), range(int(shape[dim])))
        steps += _circular(dim, n, lags, _zeros_after(low, signal, rank - 1 - dim))
    return log.add(_convolution(steps), {}, signal)


def _zeros_after(low: Lowering, signal: TensorId, from_end: int) -> int:
    """How many zeros a pad has just put at the end of an axis."""
    entry = low.log.entries[signal.node]
    args: Mapping[str, Any] = entry.args
    if entry.layer.name != "pad" or args.get("value") or args.get("mode", "constant") != "constant":
        return 0
    return int([*args["pad"][2 * from_end + 1 :], 0][0])


def _circular(axis: int, n: int, lags: range, zeros: int) -> list[Step]:
    """Output t reads t − lag for each lag, wrapped round an axis that ends in `zeros` zeros."""
    if len(lags) == n:
        return [Along(axis, Whole(n))]
    back, ahead = lags[-1], -lags[0]
    before, after = back * (back > zeros), max(ahead, 0)
    wrapped = [Along(axis, Border(n, before, after, "circular"))] * bool(before or after)
    window = Window(n + before + after, len(lags), 1, 1, back - before, ahead - after)
    return [*wrapped, Along(axis, window)]


def _convolution(steps: list[Step]) -> LayerType:
    def rule(call: Call, args: Args) -> Fit:
        return Fit(call.shape, (steps,), macs_exact=False)

    return LayerType("fft_convolution", "Recorded from a model.", (), rule, cannot_rebuild)
