"""Kernels that are wider than what they slide over, so that some weights only meet padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from convcalc.analysis.lint.finding import Finding, finding
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Fitted
from convcalc.indexing.maps import Window
from convcalc.indexing.steps import Along
from convcalc.shapes import shape_text
from convcalc.words import counted


def wasted_taps(network: Network) -> Iterator[Finding]:
    nodes, fitted = network.graph.nodes, network.fitted
    shared = {node.shares for node in nodes}
    known: dict[tuple[int, int], tuple[str, str] | None] = {}
    for index in network.graph.layers:
        node, own = nodes[index], fitted[index]
        # Shared weights may all matter in the other layer.
        if own.params and own.layer.rank and index not in shared and node.shares is None:
            before = fitted[node.sources[0].node]
            if (key := (id(own), id(before))) not in known:
                known[key] = _waste(own, before)
            if words := known[key]:
                yield finding("wasted-taps", index, *words)


def _windows(fitted: Fitted) -> dict[int, Window]:
    steps = (step for route in fitted.fit.routes[:1] for step in route or ())
    return {s.axis: s.map for s in steps if type(s) is Along and type(s.map) is Window}


def _waste(conv: Fitted, before: Fitted) -> tuple[str, str] | None:
    """The message and the fix. `before` made its input, and may have done the padding."""
    own = _windows(conv)
    pads = {axis: pad for axis, pad in _windows(before).items() if _only_pads(before, pad)}
    windows = [_through(pads.get(axis), window) for axis, window in own.items()]
    kernel, live = [window.kernel for window in windows], list(map(_live_taps, windows))
    if kernel == list(map(len, live)):
        return None
    taps, wasted = prod(kernel), prod(kernel) - prod(map(len, live))
    weights = prod(conv.fit.weights["weight"]) // taps * wasted
    message = (
        f"its input is only {shape_text(window.size_in for window in windows)}, so {wasted:,} of"
        f" its {taps:,} taps, with {counted(weights, 'weight')}, can only ever read padding"
    )
    fix = "use a larger input, or less stride or dilation up to here"
    if not pads and (smaller := _smaller(windows, live, conv.args.padding == "causal")):
        fix = f"at this size {smaller} does the same; or {fix}"
    return message, fix


def _only_pads(fitted: Fitted, window: Window) -> bool:
    plain = window.kernel == window.stride == 1 and min(window.left, window.right) >= 0
    return plain and not fitted.params and window.size_out > window.size_in


def _through(pad: Window | None, window: Window) -> Window:
    """The convolution's window over the padding layer's input."""
    if pad is None or pad.size_out != window.size_in:  # the convolution first pads with copies
        return window
    left, right = pad.left + window.left, pad.right + window.right
    return Window(pad.size_in, window.kernel, window.stride, window.dilation, left, right)


def _live_taps(window: Window) -> range:
    """From the first tap that reaches the input for some output, to the last that does."""
    first = -((window.left - (window.size_out - 1) * window.stride) // -window.dilation)
    last = (window.size_in - 1 + window.left) // window.dilation
    return range(max(first, 0), min(last + 1, window.kernel))


def _smaller(windows: Sequence[Window], live: Sequence[range], causal: bool) -> str | None:
    """The arguments of a kernel of just the live taps, if it gives the same outputs."""
    pads, keeps_word = [], causal and len(windows) == 1  # padding="causal" follows the kernel
    for window, taps in zip(windows, live, strict=True):
        left = window.left - taps.start * window.dilation
        right = 0 if keeps_word else left
        cut = Window(window.size_in, len(taps), window.stride, window.dilation, left, right)
        if not taps or left < 0 or cut.size_out != window.size_out:
            return None
        pads.append(left)
    kernel = f"kernel_size={_written(list(map(len, live)))}"
    return kernel if keeps_word else f"{kernel} with padding={_written(pads)}"


def _written(values: Sequence[int]) -> str:
    return str(values[0] if len(set(values)) == 1 else tuple(values))
