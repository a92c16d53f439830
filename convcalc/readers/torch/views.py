"""Operations that return another view of the same memory, and how a write flows back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from convcalc.graph import TensorId
from convcalc.readers.torch.signatures import Named
from convcalc.readers.torch.tape import Tape


class View(NamedTuple):
    layer: str | None  # None: the same elements in the same places
    args: Mapping[str, Any] = {}


SAME = View(None)
RESHAPES = ("reshape", "Flatten", "Unflatten", "squeeze", "unsqueeze")


def _sliced(dim: int, start: int | None, stop: int | None, step: int = 1) -> View:
    return View("slice", {"dim": dim, "start": start or None, "stop": stop, "step": step})


def _slice(call: Named) -> list[View]:
    stop = None if call.end is None or call.end >= 2**62 else call.end
    whole = not call.start and stop is None and call.step == 1
    return [SAME if whole else _sliced(call.dim, call.start, stop, call.step)]


def _pieces(dim: int, sizes: Sequence[int]) -> list[View]:
    return [_sliced(dim, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _split(call: Named) -> list[View]:
    if isinstance(call.split_size, list):
        return _pieces(call.dim, call.split_size)
    whole, rest = divmod(call.self.size(call.dim), max(call.split_size, 1))
    return _pieces(call.dim, [call.split_size] * whole + [rest] * bool(rest))


def _one(layer: str, **renamed: str) -> Callable[[Named], list[View]]:
    def rule(call: Named) -> list[View]:
        args = {name: value for name, value in vars(call).items() if name != "self"}
        return [View(layer, args | {name: args[torch] for name, torch in renamed.items()})]

    return rule


# Each gives one view for each result. Others are either made of these, or unknown.
VIEWS: dict[str, Callable[[Named], list[View]]] = {
    **dict.fromkeys(("alias", "detach", "lift_fresh"), lambda call: [SAME]),
    "view.default": _one("reshape", shape="size"),
    "_unsafe_view": _one("reshape", shape="size"),
    "reshape": _one("reshape"),
    "flatten": _one("Flatten"),
    "unflatten": _one("Unflatten", unflattened_size="sizes"),
    "squeeze": _one("squeeze"),
    "unsqueeze": _one("unsqueeze"),
    "transpose": _one("transpose"),
    "permute": _one("permute"),
    "t": lambda call: [View("transpose", {"dim0": 0, "dim1": -1})],
    "expand": _one("expand", sizes="size"),
    "select": _one("select"),
    "slice": _slice,
    "unfold": _one("frames", dim="dimension"),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    "split_with_sizes": lambda call: _pieces(call.dim, call.split_sizes),
    "unbind": lambda call: [
        View("select", {"dim": call.dim, "index": index})
        for index in range(call.self.size(call.dim))
    ],
}


def viewed(tape: Tape, view: View, source: TensorId) -> TensorId:
    return source if view.layer is None else tape.add(view.layer, view.args, source)


def is_partial(view: View | None) -> bool:
    """Whether a write through it leaves some of the base as it was."""
    return view is None or view.layer in ("slice", "select", "expand", "frames")


def unviewed(tape: Tape, view: View, new: TensorId, shape: Sequence[int]) -> TensorId:
    """The base, of `shape`, after `new` was written through a view of all of it."""
    if view.layer in RESHAPES:
        return tape.add("reshape", {"shape": shape}, new)
    if view.layer == "permute":
        order = [dim % len(shape) for dim in view.args["dims"]]
        return tape.add("permute", {"dims": [order.index(a) for a in range(len(shape))]}, new)
    return viewed(tape, view, new)


def patched(tape: Tape, view: View | None, new: TensorId, old: TensorId) -> TensorId:
    """The base after `new` was written over a part of `old`."""
    shape: Any = tape.shapes[old]
    if view and view.layer in ("slice", "select"):
        dim = view.args["dim"] % len(shape)
        if view.layer == "select":
            start = view.args["index"] % shape[dim]
            part, new = range(start, start + 1), tape.add("unsqueeze", {"dim": dim}, new)
        else:
            part = range(shape[dim])[view.args["start"] : view.args["stop"] : view.args["step"]]
        if part.step == 1:
            before = [viewed(tape, _sliced(dim, 0, part.start), old)] if part.start else []
            after = (
                [viewed(tape, _sliced(dim, part.stop, None), old)] if part.stop < shape[dim] else []
            )
            return tape.add("cat", {"dim": dim}, *before, new, *after) if before or after else new
    return tape.opaque("write_through_view", shape, old, new)
