"""Names and blocks from the scopes that exporters leave in a file's nodes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise, takewhile

import onnx

from convcalc import limits
from convcalc.graph import Graph, Output, TensorId
from convcalc.graph.builder import Builder
from convcalc.readers.ops.log import LayerLog
from convcalc.shapes import elements

Scope = tuple[str, ...]
_DEEPEST = 16


def word(text: object) -> str:
    """A name from the file, in the characters that an option or a spec can refer to."""
    return re.sub(r"\W+", "_", str(text)).strip("_")[: limits.NAME_LENGTH // 2]


def _scope(node: onnx.NodeProto, from_tensorflow: bool) -> list[str] | None:
    """The modules around a node, outermost first. None if it does not say."""
    name = str(node.name)
    owner = re.fullmatch(r"([\w.]+)\.weight", str(node.input[1])) if node.input[1:] else None
    if owner and node.op_type.startswith("Conv") and not name.startswith("/"):
        return owner[1].split(".")  # a conv with a norm folded in has the norm's scope
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            paths = re.findall("'([^']*)'", str(entry.value))
            return paths[-2].split(".") if len(paths) > 1 else None
    if name.startswith("/"):
        # An item of a list repeats the list's name, as in /layer1/layer1.0/conv1/Conv.
        parts = name.split("/")[:-1]
        own = (part.removeprefix(f"{outer}.") for outer, part in pairwise(parts))
        return ".".join(own).split(".")
    if from_tensorflow:
        return name.split("/")[:-1] or None
    if re.fullmatch(rf"(node_.*|n?[\d_]*|{re.escape(str(node.op_type))}[\d_]*)", name):
        return None
    return re.split("[/.]", name)


def _layers_only(scope: list[str]) -> list[str]:
    """Without the scopes that TensorFlow's own functions open inside a layer."""
    inner = re.compile(
        r"([A-Z][A-Za-z]*|convolution|batchnorm|moments|resize|separable_conv2d)(_\d+)?"
    )
    return [*scope[:1], *takewhile(lambda part: not inner.fullmatch(part), scope[1:])]


def _shared(scopes: Sequence[list[str]]) -> list[str]:
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False))
    return [parts[0] for parts in levels]


def scopes_of(makers: Sequence[onnx.NodeProto | None], producer: str) -> list[Scope]:
    """For each entry of the log. A node that has none lies in what its neighbours share."""
    from_tensorflow = bool(re.search("tf|keras|tensorflow", str(producer)))
    found = [_scope(node, from_tensorflow) if node else None for node in makers]
    if from_tensorflow:  # every layer is inside the model, and often inside a wrapper too
        shared = len(_shared([scope[:-1] for scope in found if scope]))
        found = [scope and _layers_only(scope[shared:]) for scope in found]
    scopes: list[Scope] = []
    for unknown, run in groupby(enumerate(found), lambda pair: pair[1] is None):
        indices = [index for index, _ in run]
        around = [
            found[i] if 0 <= i < len(found) else [] for i in (indices[0] - 1, indices[-1] + 1)
        ]
        for index in indices:
            parts = _shared([one or [] for one in around]) if unknown else found[index]
            scopes.append(tuple(filter(None, map(word, parts or ())))[:_DEEPEST])
    return scopes


class Naming:
    """Builds the graph. Its nodes are the log's entries, in the same order."""

    def __init__(self, log: LayerLog, scopes: Sequence[Scope], settings: Graph) -> None:
        self.log, self.scopes, self.builder = log, scopes, Builder(settings)
        self.repeats: Counter[str] = Counter()
        self.last_reader = {
            source.node: index
            for index, entry in enumerate(log.entries)
            for source in entry.sources
        }

    def graph(self, outputs: Sequence[Output]) -> Graph:
        self.last_reader |= {one.tensor.node: len(self.log.entries) for one in outputs}
        self._members(range(len(self.log.inputs), len(self.log.entries)), 0)
        return self.builder.finished()._replace(outputs=outputs)

    def _members(self, indices: Sequence[int], depth: int) -> None:
        """A scope that made one layer is that layer, and any other is a block."""
        builder = self.builder
        runs = [
            (part, [*run]) for part, run in groupby(indices, lambda i: self.scopes[i][depth:][:1])
        ]
        builder.names.reserved = {part[0] for part, _ in runs if part}
        for part, run in runs:
            if not part:
                for index in run:
                    stem = re.sub(r"_?[123]d$", "", word(self.log.entries[index].stem).lower())
                    self._node(index, builder.names.automatic(stem or "op"))
            elif len(run) == 1 and len(self.scopes[run[0]]) == depth + 1:
                self._node(run[0], self._unique(part[0]))
            else:
                builder.open(self._unique(part[0]), "block", builder.names.last, None)
                builder.names.inputs.clear()  # a module may have a part that it calls `input`
                self._members(run, depth + 1)
                read_later = [i for i in run if self.last_reader.get(i, 0) > run[-1]]
                builder.names.last = TensorId(max(reversed(read_later or run[-1:]), key=self._size))
                builder.close()

    def _size(self, index: int) -> int:
        return elements(self.log.shapes.get(TensorId(index), ()))

    def _node(self, index: int, name: str) -> None:
        entry, nodes = self.log.entries[index], self.builder.nodes
        self.builder.add(name, entry.layer, entry.args, entry.sources, entry.place, entry.shares)
        nodes[-1] = nodes[-1]._replace(
            checksum=entry.checksum, mask=entry.mask, footprint=entry.footprint
        )

    def _unique(self, name: str) -> str:
        """A scope that is entered again is NAME_2."""
        names, free = self.builder.names, name
        while names.is_taken(free) or (free != name and free in names.reserved):
            self.repeats[names.prefix + name] += 1
            free = f"{name}_{self.repeats[names.prefix + name] + 1}"
        return free
