"""A reshape that gives the output a different batch size from the input."""

from __future__ import annotations

from collections.abc import Iterator

from convcalc.analysis.lint.finding import Finding, finding
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Tensor
from convcalc.graph import TensorId
from convcalc.layers.movement import RESHAPE
from convcalc.shapes import Shape, elements, shape_text


def changed_batch(network: Network, output: TensorId) -> Iterator[Finding]:
    graph, made = network.graph, network.tensor(output)
    if not network.layout.startswith("N") or len(made.shape) < 2:
        return
    batch, new = network.input[0], made.shape[0]
    if new == batch or 0 in made.origins[graph.wrt][1:]:
        return
    # Go back to the layer that first made an axis 0 of that size.
    while sources := graph.nodes[output.node].sources:
        if network.tensor(sources[0]).shape[:1] != (new,):
            break
        output = sources[0]
    fitted = network.fitted[output.node]
    if fitted.layer.rule is not RESHAPE.rule:
        return
    before, after = fitted.inputs[0], fitted.fit.shape
    if before.shape[:1] != (batch,) or _is_deliberate(before, after):
        return
    from convcalc.analysis.fixes.reshapes import batch_fix

    message = (
        f"it turns {shape_text(before.shape)} into {shape_text(after)}, so the output has a batch"
        f" of {new} where the input has {batch}"
    )
    mended = batch_fix(graph, network.fitted, output.node)
    yield finding("changed-batch", output.node, message, mended or "keep the batch as axis 0")


def _is_deliberate(before: Tensor, after: Shape) -> bool:
    """The batch is moved or split, has steps folded into it, or is made of one lone sample."""
    shape, channels = before.shape, before.channels
    batch, moved = elements(shape[:1]), len(after) > 2 and shape[0] in after
    if moved or any(elements(after[:count]) == batch > 1 for count in range(2, len(after))):
        return True
    if channels is not None:
        return channels > 1 and elements(after[:1]) % elements(shape[:channels]) == 0
    keeps_the_rest = len(after) < len(shape) and shape[1 - len(after) :] == after[1:]
    return keeps_the_rest or (before.raw and after[0] == 1 and len(shape) < 4)
