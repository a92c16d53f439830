"""From the log of a run to a graph whose names and blocks follow the model's modules."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import Any

from torch import nn

from convcalc import layers
from convcalc.graph import Graph, Output, TensorId, footprints
from convcalc.graph.builder import Builder
from convcalc.layers.declare import LayerType
from convcalc.readers.ops.log import LayerLog, LoggedLayer, ModuleCall, plainest
from convcalc.readers.torch import keras_models
from convcalc.readers.torch.ledger import with_weights


class Naming:
    """Builds the graph of a finished run. A path is torch's dotted name for a module."""

    def __init__(self, log: LayerLog, model: Any, settings: Graph) -> None:
        self.log, self.model = log, model
        self.paths: dict[int, list[str]] = {}
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        for path, module in self.modules.items():
            self.paths.setdefault(id(module), []).append(path)
        self.calls = list(_calls(log.stack[0]))
        # Modules keep torch's names, so an input's row gives way to one of its name.
        self.inputs = settings.inputs
        rows = [
            one._replace(name=f"inputs.{one.name}")
            if one.name in self.modules and self.inputs[1:]
            else one
            for one in self.inputs
        ]
        self.builder = Builder(settings._replace(inputs=rows))
        self.shapes = [log.shapes[one] for one in log.inputs]  # by node of the graph
        self.node_of = {one.node: one.node for one in log.inputs}  # by index in the log
        self.counts: Counter[str] = Counter()

    def add_unused(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Parameters by name, each put first in the innermost module around it that ran."""
        if not parameters:
            return
        calls = {id(call.module): call for call in reversed(self.calls)}
        ran = {path for path, module in self.modules.items() if id(module) in calls} | {""}
        around = {prefix for path in ran for prefix in _prefixes(path)}
        groups: dict[tuple[str, str], list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            owner = [prefix for prefix in _prefixes(name) if prefix in ran][-1]
            idle = next(prefix for prefix in _prefixes(name) if prefix not in around)
            groups.setdefault((owner, idle.removeprefix(f"{owner}.")), []).append(parameter)
        for (owner, name), group in reversed(groups.items()):
            call = calls.get(id(self.modules[owner]), self.log.stack[0])
            self.log.stack.append(ModuleCall(None))
            entry, fit = self.log.draft("unused", {"count": sum(one.numel() for one in group)})
            footprint = with_weights(footprints.Footprint(), group)
            source = self.log.keep(
                entry._replace(name=name, place=call.place, footprint=footprint), fit
            )
            call.items.insert(0, source.node)

    def graph(self, outputs: Sequence[Output]) -> Graph:
        join_rows(self.log, self.calls, outputs)
        items: list[ModuleCall | int] = []
        for item in self.log.stack[0].items:
            items += (
                item.items if isinstance(item, ModuleCall) and item.module is self.model else [item]
            )
        self._items(items, "")
        return self.builder.finished()._replace(
            inputs=self.inputs, outputs=self._moved_outputs(outputs)
        )

    def _moved_outputs(self, outputs: Sequence[Output]) -> list[Output]:
        return [one._replace(tensor=self._moved(one.tensor)) for one in outputs]

    def _moved(self, source: TensorId) -> TensorId:
        return TensorId(self.node_of[source.node], source.state)

    def _items(self, items: Sequence[ModuleCall | int], path: str) -> None:
        """Adds the contents of the module at `path`."""
        named = [
            (item, self._local(item, path) if isinstance(item, ModuleCall) else "")
            for item in items
            if isinstance(item, int) or next(_entries(item), None) is not None
        ]
        lists = [(name.partition(".")[0] if "." in name else "") for _, name in named]
        runs = [(key, len(list(run))) for key, run in groupby(lists)]
        stretches, start = Counter(key for key, _ in runs), 0
        for key, length in runs:
            run, start = named[start : start + length], start + length
            inner = _joined(path, key)
            # A ModuleList whose items run one after another is a block too.
            if key and stretches[key] == 1:
                calls = [item for item, _ in run]
                last = calls[-1]
                assert isinstance(last, ModuleCall)
                whole = ModuleCall(self.modules[inner], last.place, calls, last.outputs)
                self._block(whole, inner, key)
                continue
            for item, name in run:
                if isinstance(item, ModuleCall):
                    self._module(item, _joined(path, name), name)
                else:
                    self._node(item, self._own_name(self.log.entries[item], path))

    def path_of(self, module: Any) -> str:
        own = module.name if keras_models.is_keras(module) else _type_name(module).lower()
        return self.paths.get(id(module), [""])[0] or own

    def _local(self, call: ModuleCall, path: str) -> str:
        """A module's name as seen from its caller."""
        paths, inside = self.paths.get(id(call.module), []), f"{path}." if path else ""
        below = [some.removeprefix(inside) for some in paths if some.startswith(inside) and some]
        if below:
            return min(below, key=lambda name: name.count("."))
        return self.path_of(call.module).rpartition(".")[2]

    def _module(self, call: ModuleCall, path: str, name: str) -> None:
        """A module that made one layer is that layer, and any other is a block."""
        if self.modules.get(path) is not call.module:
            path = self.paths.get(id(call.module), [path])[0]
        own = [item for item in call.items if isinstance(item, int)]
        if len(own) == 1 and own == list(_entries(call)):
            self._node(own[0], name)
        else:
            self._block(call, path, name)

    def _block(self, call: ModuleCall, path: str, name: str) -> None:
        builder, index = self.builder, len(self.builder.blocks)
        builder.open(self._unique(name), _type_name(call.module), builder.names.last, call.place)
        builder.names.inputs.clear()  # a module may have a part that it calls `input`
        self._items(call.items, path)
        outputs = self._moved_outputs(call.outputs)
        builder.names.last = outputs[0].tensor if outputs else TensorId(len(builder.nodes) - 1)
        builder.close()
        if outputs[1:]:
            builder.blocks[index] = builder.blocks[index]._replace(outputs=outputs)

    def _node(self, index: int, name: str) -> None:
        entry, nodes = self.log.entries[index], self.builder.nodes
        self.node_of[index] = len(nodes)
        owner = None if entry.shares is None else self.node_of[entry.shares]
        sources = tuple(map(self._moved, entry.sources))
        self.builder.add(self._unique(name), entry.layer, entry.args, sources, entry.place, owner)
        nodes[-1] = nodes[-1]._replace(
            checksum=entry.checksum, mask=entry.mask, misfit=entry.misfit, footprint=entry.footprint
        )
        if TensorId(index) in self.log.shapes:
            self.shapes.append(self.log.shapes[TensorId(index)])

    def _own_name(self, entry: LoggedLayer, path: str) -> str:
        """For a layer that is no module: a parameter's name, or else one such as add1."""
        if entry.name:
            name = entry.name.rpartition("/")[2]  # Keras puts the path of its layer before that
            return name.removeprefix(f"{path}.").replace("parametrizations.", "")
        while True:
            name = self.builder.names.automatic(re.sub(r"_?[123]d$", "", entry.stem.lower()))
            if _joined(path, name) not in self.modules:
                return name

    def _unique(self, name: str) -> str:
        """A module's second call is NAME_2."""
        names = self.builder.names
        if not names.prefix:  # the rows of the network's outputs have that name
            name = re.sub(r"^outputs(?=\.|$)", "outputs_", name)
        free = name
        while names.is_taken(free) or (free != name and names.prefix + free in self.modules):
            self.counts[names.prefix + name] += 1
            free = f"{name}_{self.counts[names.prefix + name] + 1}"
        return free


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _prefixes(path: str) -> list[str]:
    """For a.b: the empty path, a and a.b."""
    return ["", *accumulate(path.split("."), _joined)]


def _type_name(module: Any) -> str:
    return str(getattr(module, "original_name", type(module).__name__)).removeprefix("Parametrized")


def _calls(call: ModuleCall) -> Iterator[ModuleCall]:
    for item in call.items:
        if isinstance(item, ModuleCall):
            yield item
            yield from _calls(item)


def _entries(call: ModuleCall) -> Iterator[int]:
    for item in call.items:
        if isinstance(item, ModuleCall):
            yield from _entries(item)
        else:
            yield item


# Types that are another type with some arguments fixed. A name without a rank covers all three.
_SPECIAL_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "ReLU6": ("Hardtanh", {"min_val": 0, "max_val": 6}),
    "Softmax2d": ("Softmax", {"dim": -3}),
    "SyncBatchNorm": ("BatchNorm", {}),
    "UpsamplingNearest2d": ("Upsample", {}),
    "UpsamplingBilinear2d": ("Upsample", {"mode": "bilinear", "align_corners": True}),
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


def join_rows(log: LayerLog, calls: Sequence[ModuleCall], outputs: Sequence[Output]) -> None:
    """Rewrites the log, so that a torch.nn layer has the one row that a spec would have for it.

    Every argument comes from the operations that ran, so a patched module cannot mislead.
    """
    readers = Counter(source.node for entry in log.entries for source in entry.sources)
    readers.update(one.tensor.node for one in outputs)
    readers.update(one.tensor.node for call in calls for one in call.outputs)
    moved: dict[int, int] = {}
    for call in calls:
        kind: type = type(call.module)
        if not (layer := layer_of(kind)):
            continue
        own = [item for item in call.items if isinstance(item, int) and log.entries[item].sources]
        if not own or (len(own) == 1 and log.entries[own[0]].layer is layer):
            continue
        *inner, last = own
        entries = [log.entries[index] for index in own]
        chained = [entry.sources for entry in entries[1:]] == [(TensorId(i),) for i in inner]
        if not chained or TensorId(last) not in log.shapes or any(readers[i] > 1 for i in inner):
            continue
        if joined := _as_one_layer(layer, entries):
            args = plainest(joined.layer, joined.args)
            footprint = footprints.joined(
                entries[0].footprint, joined.footprint, entries[-1].footprint
            )
            log.entries[last] = joined._replace(
                args=args, sources=entries[0].sources, footprint=footprint
            )
            call.items = [item for item in call.items if item not in inner]
            moved |= dict.fromkeys(inner, last)
    for index, entry in enumerate(log.entries if moved else ()):
        if entry.shares in moved:
            log.entries[index] = entry._replace(shares=moved[entry.shares])


def _as_one_layer(layer: LayerType, entries: Sequence[LoggedLayer]) -> LoggedLayer | None:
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
    return layer.unranked_name or layer.name


def _as_special_case(layer: LayerType, entry: LoggedLayer) -> LoggedLayer | None:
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


def _with_padding(conv: LoggedLayer, pad: Mapping[str, Any]) -> LoggedLayer | None:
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
