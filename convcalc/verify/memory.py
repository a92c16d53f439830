"""The memory that a verification needs, worked out before torch is imported."""

from __future__ import annotations

import os
from collections.abc import Mapping
from math import ceil
from typing import TypeVar

from convcalc.analysis.network import Network
from convcalc.errors import SpecError, quoted
from convcalc.graph import TensorId
from convcalc.shapes import N, Shape, at_batch, batch_axes, elements

BATCH = 2  # what a free N runs as: the smallest size that neither broadcasts nor squeezes
VARIABLE = "CONVCALC_VERIFY_GIB"
_DEFAULT_GIB = 4
_GIB = 2**30
FLOAT_BYTES = 4
T = TypeVar("T")


def allowance() -> float:
    """In bytes."""
    text = os.environ.get(VARIABLE) or str(_DEFAULT_GIB)
    if not text.replace(".", "", 1).isdecimal():
        raise SpecError(f"{VARIABLE} must be a number of GiB, not {quoted(text)}")
    return float(text) * _GIB


def still_needed(
    held: Mapping[TensorId, T], last_uses: Mapping[TensorId, int], node: int
) -> dict[TensorId, T]:
    """What is held for the tensors that something after `node` reads."""
    return {tensor: value for tensor, value in held.items() if last_uses.get(tensor, 0) > node}


def peak(network: Network) -> tuple[int, str, int]:
    """The most bytes held at once, the layer where that is, and how many of them are weights."""
    nodes, last_uses = network.graph.nodes, network.graph.last_uses()
    owners = {node.shares for node in nodes}
    live: dict[TensorId, int] = {}
    kept = 0
    most = (0, "input", 0)
    for index, (node, fitted) in enumerate(zip(nodes, network.fitted, strict=False)):
        named = {"": fitted.output, **fitted.states}
        made = {TensorId(index, state): _values(one.shape) for state, one in named.items()}
        read = sum(_values(tensor.shape) for tensor in fitted.inputs)
        scratch = fitted.fit.scratch * (BATCH if batch_axes(fitted.output.shape) else 1)
        # Kernels copy their inputs, outputs and weights into layouts of their own.
        weights = kept + 2 * fitted.params
        copies = 3 if index in network.graph.layers else 1
        held = sum(live.values()) + read + copies * sum(made.values()) + scratch + weights
        most = max(most, (held, node.name, weights))
        kept += fitted.params * (index in owners)
        live = still_needed(live | made, last_uses, index)
    return most[0] * FLOAT_BYTES, most[1], most[2] * FLOAT_BYTES


def _values(shape: Shape) -> int:
    return elements(at_batch(shape, BATCH))


def check(network: Network) -> None:
    needed, layer, weights = peak(network)
    if needed <= allowance():
        return
    sizes = dict(zip(network.layout, network.input, strict=True))
    if weights > allowance():
        smaller = "verify a narrower network"
    elif sizes.get("N") == N:
        smaller = "give a batch of 1 or a smaller input"
    else:
        smaller = "give a smaller " + ("input" if sizes.get("N", 1) == 1 else "batch or input")
    raise too_large(layer, needed, smaller)


def too_large(layer: str, needed: int, smaller: str) -> SpecError:
    return SpecError(
        f"verifying needs about {needed / _GIB:,.1f} GiB at {layer},"
        f" past the allowance of {allowance() / _GIB:g} GiB",
        fix=f"{smaller}, or set {VARIABLE}={ceil(needed / _GIB)} if the machine has that much",
    )


def exhausted(what: str) -> SpecError:
    return SpecError(
        f"torch ran out of memory for {what}", fix="verify with a smaller batch or input"
    )
