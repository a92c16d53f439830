"""The memory that a verification needs, worked out before torch is imported."""

from __future__ import annotations

import os
from collections.abc import Mapping
from math import ceil
from typing import TypeVar

from convcalc.analysis.memory import memory_of
from convcalc.analysis.network import Network
from convcalc.dtypes import DEFAULT, ITEMSIZES
from convcalc.errors import SpecError, quoted
from convcalc.graph import TensorId
from convcalc.shapes import N, batch_axes, elements

BATCH = 2  # what a free N runs as: the smallest size that neither broadcasts nor squeezes
VARIABLE = "CONVCALC_VERIFY_GIB"
_DEFAULT_GIB = 4
_GIB = 2**30
FLOAT_BYTES = ITEMSIZES[DEFAULT]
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
    # It runs the layers one by one in float32, whatever their source does.
    nodes = [node._replace(footprint=None) for node in network.graph.nodes]
    layers = memory_of(network.graph._replace(nodes=nodes, dtype=DEFAULT), network.fitted)
    batch = BATCH if any(batch_axes(one.shape or ()) for one in network.graph.inputs) else 1
    owners, kept, most = {node.shares for node in nodes}, 0, (0, "input", 0)
    for index, (node, fitted, layer) in enumerate(zip(nodes, network.fitted, layers, strict=False)):
        # Kernels copy their inputs, outputs and weights into layouts of their own.
        read = sum(elements(tensor.shape) for tensor in fitted.inputs)
        copies = FLOAT_BYTES * (read + 2 * fitted.activations + fitted.fit.scratch)
        weights = kept + 2 * layer.weight_bytes
        most = max(most, (batch * (layer.peak_bytes + copies) + weights, node.name, weights))
        kept += layer.weight_bytes * (index in owners)
    return most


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
