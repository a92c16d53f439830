"""Padding in every mode. Negative amounts crop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from convcalc.indexing.maps import Border, IndexMap, Window
from convcalc.indexing.steps import Along
from convcalc.layers import kinds, memory
from convcalc.layers.causes import REMOVED, Wants
from convcalc.layers.declare import (
    INTEGER_DTYPES,
    Args,
    Backend,
    Call,
    Fit,
    LayerType,
    Param,
    in_ranks,
)
from convcalc.layers.kinds import Misfit, Quirk
from convcalc.layers.memory import Run, Use
from convcalc.shapes import Shape, shape_text, with_axis


def padding_map(
    size: int, left: int, right: int, mode: str, axis: int, shape: Shape = ()
) -> IndexMap:
    """Padding on one axis, within the limits that torch sets for its mode."""
    kept = size + min(left, 0) + min(right, 0)
    most = {"reflect": size - 1, "circular": max(kept, 0)}.get(mode)
    # torch checks a circular pad against the whole axis, then copies from what the crop leaves.
    refusal = Quirk if mode == "circular" and max(left, right) <= size else Misfit
    if most is not None and max(left, right) > most:
        raise refusal(
            f"{mode} padding of {max(left, right)} on axis {axis} needs a longer axis than"
            f" {most + (mode == 'reflect')}",
            {"padding_mode": "replicate"},
            {"mode": "replicate"},
            Wants(with_axis(shape, axis, size + max(left, right) - most)) if shape else None,
        )
    if size + left + right < 1 or (mode == "constant" and kept < 0):
        raise Misfit(f"cropping {size - kept} leaves nothing of the {size} on axis {axis}")
    if mode == "constant" or max(left, right) <= 0:
        return Window(size, left=left, right=right)
    return Border(size, left, right, mode)


def padded(call: Call, amounts: Sequence[int], mode: str) -> Fit:
    """`amounts` are pairs that start at the last axis, as in torch."""
    shape, steps = call.shape, []
    if len(amounts) % 2 or len(amounts) > 2 * len(shape):
        raise Misfit(
            f"{len(amounts)} padding values do not fit {shape_text(shape)}: each padded axis takes"
            " a (before, after) pair, starting at the last",
        )
    for pair, (left, right) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = len(shape) - 1 - pair
        if left or right:
            border = padding_map(call.size(axis), left, right, mode, axis, call.shape)
            steps.append(Along(axis, border))
            shape = with_axis(shape, axis, steps[-1].map.size_out)
    roles = ""
    if mode != "constant":
        rank = len(amounts) // 2
        if not 1 <= rank <= 3:
            raise Misfit(f"{mode} padding takes 1 to 3 axes, not {rank}")
        call.spatial(rank)
        roles = call.channels_first(rank)
    others = INTEGER_DTYPES if mode in ("reflect", "replicate") else None
    return Fit(shape, (steps[::-1],), roles=roles, other_dtypes=others)


def _pad_module(mode: str, call: Call, args: Args) -> Fit:
    rank, amounts = call.layer.rank, args.padding
    if isinstance(amounts, int):
        amounts = (amounts,) * 2 * rank
    if mode == "circular":
        call.spatial(rank)
    return padded(call, amounts, mode)


def _pad(call: Call, args: Args) -> Fit:
    if args.mode != "constant" and args.value:
        raise Misfit(f"mode {args.mode} takes no value", {"value": REMOVED})
    return padded(call, args.pad, args.mode)


def _pad_in_torch(backend: Backend, args: Args, x: Any) -> Any:
    mode = {} if args.mode == "constant" else {"mode": args.mode}
    return backend.F.pad(x, args.pad, **mode, value=args.value)


def _memory(mode: str, run: Run) -> Use:
    return memory.in_input_format(run, Use((0,) * (mode in ("reflect", "replicate"))))


def _modules(name: str, mode: str, summary: str, *extra: Param) -> list[LayerType]:
    params = (Param("padding", kinds.ONE_OR_MORE, letter="p"), *extra)
    return in_ranks(
        name,
        summary,
        params,
        partial(_pad_module, mode),
        keeps_integers=True,
        memory=partial(_memory, mode),
    )


TYPES = [
    *_modules("ZeroPad", "constant", "Pad with zeros; pairs start at the last axis."),
    *_modules("ConstantPad", "constant", "Pad with a value.", Param("value", kinds.NUMBER)),
    *_modules("ReflectionPad", "reflect", "Pad with the mirrored input."),
    *_modules("ReplicationPad", "replicate", "Pad with the edge value."),
    *_modules("CircularPad", "circular", "Pad with the other end of the input."),
    LayerType(
        "pad",
        "F.pad: pairs of (before, after), starting at the last axis.",
        (
            Param("pad", kinds.INTEGERS, letter="p", aliases=("padding",), variadic=True),
            Param("mode", kinds.choice("constant", "reflect", "replicate", "circular"), "constant"),
            Param("value", kinds.optional(kinds.NUMBER), None),
        ),
        _pad,
        _pad_in_torch,
        memory=lambda run: _memory(run.args.mode, run),
        keeps_integers=True,
    ),
]
