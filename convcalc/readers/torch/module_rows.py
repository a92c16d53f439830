"""Giving a torch.nn module the one row that a spec would have for it.

Every argument comes from the operations that ran, so a patched or edited module cannot mislead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import nn

from convcalc import layers
from convcalc.graph import Output, TensorId
from convcalc.layers.declare import LayerType
from convcalc.readers.torch.tape import Entry, Frame, Tape, plainest

# Types that are another type with some arguments fixed. Names leave out 1d, 2d and 3d.
_SPECIAL_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "ReLU6": ("Hardtanh", {"min_val": 0, "max_val": 6}),
    "Softmax": ("Softmax", {"dim": -3}),
    "SyncBatchNorm": ("BatchNorm", {}),
    "UpsamplingNearest": ("Upsample", {}),
    "UpsamplingBilinear": ("Upsample", {"mode": "bilinear", "align_corners": True}),
    "ZeroPad": ("pad", {}),
    "ConstantPad": ("pad", {}),
    "ReflectionPad": ("pad", {"mode": "reflect"}),
    "ReplicationPad": ("pad", {"mode": "replicate"}),
    "CircularPad": ("pad", {"mode": "circular"}),
}
_SWAP = {"dim0": 1, "dim1": 0}


@cache
def layer_of(kind: type) -> LayerType | None:
    """The layer type named after the torch.nn class that `kind` is or extends."""
    name = next((c.__name__ for c in kind.__mro__ if getattr(nn, c.__name__, None) is c), "")
    layer = layers.BY_NAME.get(layers.folded(name))
    return layer if layer and layer.name == name else None


def join_rows(tape: Tape, frames: Sequence[Frame], outputs: Sequence[Output]) -> None:
    """Rewrites the tape, so that each of these calls has one entry of its own type if it can."""
    readers = Counter(source.node for entry in tape.entries for source in entry.sources)
    readers.update(one.tensor.node for one in outputs)
    readers.update(one.tensor.node for frame in frames for one in frame.outputs)
    moved: dict[int, int] = {}
    for frame in frames:
        kind: type = type(frame.module)
        if not (layer := layer_of(kind)):
            continue
        own = [item for item in frame.items if isinstance(item, int) and tape.entries[item].sources]
        if not own or (len(own) == 1 and tape.entries[own[0]].layer is layer):
            continue
        *inner, last = own
        entries = [tape.entries[index] for index in own]
        chained = [entry.sources for entry in entries[1:]] == [(TensorId(i),) for i in inner]
        if not chained or TensorId(last) not in tape.shapes or any(readers[i] > 1 for i in inner):
            continue
        if joined := _joined(layer, entries):
            args = plainest(joined.layer, joined.args)
            tape.entries[last] = joined._replace(args=args, sources=entries[0].sources)
            frame.items = [item for item in frame.items if item not in inner]
            moved |= dict.fromkeys(inner, last)
    for index, entry in enumerate(tape.entries if moved else ()):
        if entry.shares in moved:
            tape.entries[index] = entry._replace(shares=moved[entry.shares])


def _joined(layer: LayerType, entries: Sequence[Entry]) -> Entry | None:
    """One entry of type `layer` that does what the chain of entries does."""
    names = [entry.layer.name for entry in entries]
    if len(entries) == 1:
        return _as_special_case(layer, entries[0])
    if names == ["pad", layer.name] and issubclass(getattr(nn, layer.name), _CONVOLUTIONS):
        return _with_padding(entries[1], entries[0].args)
    if names == ["transpose", "MultiheadAttention", "transpose"]:
        swapped = entries[0].args == entries[2].args == _SWAP
        args = {**entries[1].args, "batch_first": True}
        return entries[1]._replace(args=args) if swapped else None
    return None


_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _family(layer: LayerType) -> str:
    return layer.name[:-2] if layer.name.endswith(("1d", "2d", "3d")) else layer.name


def _as_special_case(layer: LayerType, entry: Entry) -> Entry | None:
    general, fixed = _SPECIAL_CASES.get(_family(layer), ("", {}))
    args = {"padding" if name == "pad" else name: value for name, value in entry.args.items()}
    own = [param.name for param in layer.params]
    if general != _family(entry.layer) or fixed != {n: v for n, v in args.items() if n not in own}:
        return None
    if amounts := args.get("padding"):
        if len(amounts) != 2 * layer.rank:
            return None
        args = {"value": 0} | args | {"padding": amounts if len(set(amounts)) > 1 else amounts[0]}
    return entry._replace(layer=layer, args=args, stem=layer.name)


def _with_padding(conv: Entry, pad: Mapping[str, Any]) -> Entry | None:
    """A convolution pads in a step of its own, unless it pads with zeros."""
    before, after = pad["pad"][-2::-2], pad["pad"][::-2]
    if "mode" not in pad or "padding" in conv.args or len(before) != conv.layer.rank:
        return None
    args = conv.layer.checked(conv.args, conv.layer.rank)
    totals = [d * (k - 1) for d, k in zip(args.dilation, args.kernel_size, strict=True)]
    same = [(total // 2, total - total // 2) for total in totals]
    if before != after and ("stride" in conv.args or same != list(zip(before, after, strict=True))):
        return None
    padding = before if before == after else "same"
    return conv._replace(args={**conv.args, "padding": padding, "padding_mode": pad["mode"]})
