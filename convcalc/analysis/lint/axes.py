"""Layers that take one axis for another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import mul

from convcalc.analysis.fields.flows import BATCH, FEATURES, PLAIN, Packed, Role, positions_in
from convcalc.analysis.lint.finding import Finding, finding
from convcalc.analysis.network import Network
from convcalc.analysis.shapes import Fitted
from convcalc.graph import TensorId
from convcalc.indexing.maps import Segment, Window
from convcalc.indexing.steps import Along, Merge, Split
from convcalc.shapes import per_sample, shape_text

Factor = tuple[int, Role]


def misused_axes(network: Network) -> Iterator[Finding]:
    distinct = {id(fitted): fitted for fitted in network.fitted}
    suspects = {key for key, one in distinct.items() if "S" in one.fit.roles or _regroups(one)}
    for index, fitted in enumerate(network.fitted if suspects else ()):
        if id(fitted) in suspects:
            roles = network.reads.roles(network.graph.nodes[index].sources[0])
            check = _along_batch if "S" in fitted.fit.roles else _mixed_axes
            found = check(index, fitted, roles)
            if found and not (check is _mixed_axes and _skews(network, index)):
                yield found


def _regroups(fitted: Fitted) -> bool:
    route = fitted.fit.routes[0] if len(fitted.inputs) == 1 else None
    return bool(route) and all(isinstance(step, Merge | Split) for step in route or ())


def _skews(network: Network, index: int) -> bool:
    """Whether a reshape shifts each row on purpose, as relative-position attention does.

    That pads the rows, reshapes them to another length and crops. It may then reshape them back.
    """
    nodes, fitted = network.graph.nodes, network.fitted
    source = nodes[index].sources[0].node
    if _length_change(fitted[source]) < 0:
        earlier = nodes[source].sources[0].node
        return _regroups(fitted[earlier]) and _skews(network, earlier)
    readers = (
        one for node, one in zip(nodes, fitted, strict=False) if TensorId(index) in node.sources
    )
    return _length_change(fitted[source]) > 0 and any(_length_change(one) < 0 for one in readers)


def _length_change(fitted: Fitted) -> int:
    """Above 0 for a pad or a cat, below 0 for a crop, and 0 for any other layer."""
    match fitted.fit.routes[:1]:
        case [[Along(_, Window(kernel=1, stride=1) | Segment() as one)]]:
            return one.size_out - one.size_in
    return 0


def _holds_batch(role: Role) -> bool:
    return role == BATCH or (isinstance(role, Packed) and any(r == BATCH for _, r in role.factors))


def _along_batch(index: int, fitted: Fitted, roles: Sequence[Role]) -> Finding | None:
    read_as = dict(zip(reversed(fitted.fit.roles), reversed(roles), strict=False))
    # If its batch axis holds the batch too, that was split on purpose, as into clips and frames.
    if not _holds_batch(read_as["S"]) or _holds_batch(read_as.get("N", PLAIN)):
        return None
    axis = len(roles) - len(fitted.fit.roles) + fitted.fit.roles.index("S")
    shape = shape_text(fitted.inputs[0].shape)
    if "N" not in read_as:
        fix = "keep the batch and the sequence as separate axes, and set batch_first=True"
    elif axis == 0 and fitted.inputs[0].channels == 1 and positions_in(read_as["C"]):
        fix = "put transpose(1, 2) before it to move the channels last, and set batch_first=True"
    elif axis == 0:
        fix = "set batch_first=True"
    else:
        fix = "set batch_first=False, or transpose the batch to the front"
    message = (
        f"it runs along axis {axis} of {shape}, which is the batch, so samples read each other"
    )
    return finding("along-batch", index, message, fix)


def _mixed_axes(index: int, fitted: Fitted, roles: Sequence[Role]) -> Finding | None:
    before, after = fitted.inputs[0].shape, fitted.fit.shape
    axes: list[list[Factor]] = [
        list(role.factors) if isinstance(role, Packed) else [(size, role)]
        for size, role in zip(per_sample(before), roles, strict=True)
    ]
    for step in fitted.fit.routes[0] or ():
        if isinstance(step, Merge):
            merged = slice(step.axis, step.axis + len(step.sizes))
            axes[merged] = [[factor for axis in axes[merged] for factor in axis]]
        elif isinstance(step, Split):
            old = [factor for factor in axes[step.axis] if factor[0] > 1]
            if _looks_transposed(old, [size for size in step.sizes if size > 1]):
                message = (
                    f"reshaping {shape_text(before)} to {shape_text(after)} keeps the order of the"
                    " values, so it mixes the axes instead of swapping them"
                )
                return finding("mixed-axes", index, message, _reordering(before, after))
            axes[step.axis : step.axis + 1] = [[(size, PLAIN)] for size in step.sizes]
    return None


def _looks_transposed(old: Sequence[Factor], new: Sequence[int]) -> bool:
    """Whether the old sizes come back in another order, as in reshaping 5×3 to 3×5.

    Splitting or joining neighbouring axes does not count, even if it happens to repeat a size.
    """
    sizes = [size for size, _ in old]
    if min(len(old), len(new)) < 2 or sizes == new or not any(positions_in(r) for _, r in old):
        return False
    if sorted(sizes) == sorted(new):
        return True
    old_ends, new_ends = set(accumulate(sizes, mul)), set(accumulate(new, mul))
    if old_ends <= new_ends or new_ends <= old_ends:
        return False
    ends = [(old[0], new[-1]), (old[-1], new[0])]
    if any(size == other and role in FEATURES for (size, role), other in ends):
        return True
    nested = all(larger % end == 0 for end, larger in pairwise(sorted(old_ends | new_ends)))
    return not nested and any(size in new for size in sizes)


def _reordering(before: Sequence[object], after: Sequence[object]) -> str:
    from convcalc.analysis.fixes.edits import order_of, reordering
    from convcalc.analysis.fixes.wording import as_spec

    if sorted(map(str, before)) != sorted(map(str, after)):
        return "reshape only to split or join neighbouring axes, and reorder them with permute"
    return f"use {as_spec(reordering(order_of(before, after)))}"
