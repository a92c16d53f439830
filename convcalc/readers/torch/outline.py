"""From a tape to a graph whose names and blocks follow the model's modules."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from convcalc.graph import Block, Graph, Node, Output, TensorId, input_nodes
from convcalc.readers.torch.module_rows import join_rows
from convcalc.readers.torch.tape import Entry, Frame, Tape
from convcalc.shapes import Shape


class Recording(NamedTuple):
    graph: Graph  # if the model failed, it ends with the layer at fault
    shapes: list[Shape]  # of the nodes that fit
    computed: bool  # whether the run needed real values
    dtypes: Sequence[Any]  # of the inputs
    whole: bool = True  # false if it ends before forward does, at a selection by values

    @property
    def failed(self) -> bool:
        return len(self.shapes) < len(self.graph.nodes)


class Outline:
    def __init__(self, tape: Tape, model: Any) -> None:
        self.tape, self.model = tape, model
        self.paths: dict[int, list[str]] = {}
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        for path, module in self.modules.items():
            self.paths.setdefault(id(module), []).append(path)
        self.frames = list(_frames(tape.stack[0]))
        self.nodes: list[Node] = []
        self.blocks: list[Block] = []
        self.shapes = [tape.shapes[one] for one in tape.inputs]
        self.moved = {one.node: one.node for one in tape.inputs}
        self.taken: set[str] = set()
        self.counts: Counter[str] = Counter()

    def add_unused(self, sizes: Mapping[str, int]) -> None:
        """Parameters by name, each put first in the innermost module around it that ran."""
        if not sizes:
            return
        frames = {id(frame.module): frame for frame in reversed(self.frames)}
        ran = {path for path, module in self.modules.items() if id(module) in frames} | {""}
        around = {prefix for path in ran for prefix in _prefixes(path)}
        groups: Counter[tuple[str, str]] = Counter()
        for name, size in sizes.items():
            owner = [prefix for prefix in _prefixes(name) if prefix in ran][-1]
            idle = next(prefix for prefix in _prefixes(name) if prefix not in around)
            groups[owner, idle.removeprefix(f"{owner}.")] += size
        for (owner, name), size in reversed(groups.items()):
            frame = frames.get(id(self.modules[owner]), self.tape.stack[0])
            self.tape.stack.append(Frame(None))
            entry, fit = self.tape.draft("unused", {"count": size})
            source = self.tape.keep(entry._replace(name=name, place=frame.place), fit)
            frame.items.insert(0, source.node)

    def graph(self, settings: Graph, outputs: Sequence[Output]) -> Graph:
        join_rows(self.tape, self.frames, outputs)
        self.nodes, root = input_nodes(settings.inputs), Frame(self.model)
        self.taken.update(node.name for node in self.nodes)
        for item in self.tape.stack[0].items:
            root.items += (
                item.items if isinstance(item, Frame) and item.module is self.model else [item]
            )
        self._items(root.items, "", "", None)
        return settings._replace(
            nodes=self.nodes, blocks=self.blocks, outputs=self._moved_outputs(outputs)
        )

    def _moved_outputs(self, outputs: Sequence[Output]) -> list[Output]:
        return [one._replace(tensor=self._moved(one.tensor)) for one in outputs]

    def _moved(self, source: TensorId) -> TensorId:
        return TensorId(self.moved[source.node], source.state)

    def _items(
        self, items: Sequence[Frame | int], path: str, prefix: str, block: int | None
    ) -> None:
        """The contents of the module at `path`, under names that start with `prefix`."""
        named = [
            (item, self._local(item, path) if isinstance(item, Frame) else "")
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
                frames = [item for item, _ in run]
                last = frames[-1]
                assert isinstance(last, Frame)
                whole = Frame(self.modules[inner], last.place, frames, last.outputs)
                self._block(whole, inner, self._unique(prefix + key), block)
                continue
            for item, name in run:
                if isinstance(item, Frame):
                    self._call(item, _joined(path, name), self._unique(prefix + name), block)
                else:
                    self._node(item, self._own_name(self.tape.entries[item], path, prefix), block)

    def path_of(self, module: Any) -> str:
        return self.paths.get(id(module), [""])[0] or _type_name(module).lower()

    def _local(self, frame: Frame, path: str) -> str:
        """A module's name as seen from its caller."""
        paths, inside = self.paths.get(id(frame.module), []), f"{path}." if path else ""
        below = [some.removeprefix(inside) for some in paths if some.startswith(inside) and some]
        if below:
            return min(below, key=lambda name: name.count("."))
        return self.path_of(frame.module).rpartition(".")[2]

    def _call(self, frame: Frame, path: str, name: str, block: int | None) -> None:
        if self.modules.get(path) is not frame.module:
            path = self.paths.get(id(frame.module), [path])[0]
        own = [item for item in frame.items if isinstance(item, int)]
        if len(own) == 1 and own == list(_entries(frame)):
            self._node(own[0], name, block)
        else:
            self._block(frame, path, name, block)

    def _block(self, frame: Frame, path: str, name: str, outer: int | None) -> None:
        index, first = len(self.blocks), len(self.nodes)
        self.blocks.append(
            Block(name, _type_name(frame.module), range(0), TensorId(0), frame.place, outer)
        )
        self._items(frame.items, path, f"{name}.", index)
        outputs = self._moved_outputs(frame.outputs)
        self.blocks[index] = self.blocks[index]._replace(
            nodes=range(first, len(self.nodes)),
            output=outputs[0].tensor if outputs else TensorId(len(self.nodes) - 1),
            outputs=outputs if outputs[1:] else (),
        )

    def _node(self, index: int, name: str, block: int | None) -> None:
        entry = self.tape.entries[index]
        self.moved[index] = len(self.nodes)
        owner = None if entry.shares is None else self.moved[entry.shares]
        sources = tuple(map(self._moved, entry.sources))
        node = Node(name, entry.layer, entry.args, sources, entry.place, block, owner)
        self.nodes.append(node._replace(checksum=entry.checksum, misfit=entry.misfit))
        if TensorId(index) in self.tape.shapes:
            self.shapes.append(self.tape.shapes[TensorId(index)])

    def _own_name(self, entry: Entry, path: str, prefix: str) -> str:
        if entry.name:
            return self._unique(
                prefix + entry.name.removeprefix(f"{path}.").replace("parametrizations.", "")
            )
        stem = re.sub(r"_?[123]d$", "", entry.stem.lower())
        stem += "_" * stem[-1].isdigit()
        while True:
            self.counts[prefix + stem] += 1
            name = f"{stem}{self.counts[prefix + stem]}"
            if _joined(path, name) not in self.modules and prefix + name not in self.taken:
                return self._unique(prefix + name)

    def _unique(self, name: str) -> str:
        """A module's second call is NAME_2."""
        free = name
        while free in self.taken or (free != name and free in self.modules):
            self.counts[f"{name} again"] += 1
            free = f"{name}_{self.counts[f'{name} again'] + 1}"
        self.taken.add(free)
        return free


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _prefixes(path: str) -> list[str]:
    """For a.b: the empty path, a and a.b."""
    return ["", *accumulate(path.split("."), _joined)]


def _type_name(module: Any) -> str:
    return str(getattr(module, "original_name", type(module).__name__)).removeprefix("Parametrized")


def _frames(frame: Frame) -> Iterator[Frame]:
    for item in frame.items:
        if isinstance(item, Frame):
            yield item
            yield from _frames(item)


def _entries(frame: Frame) -> Iterator[int]:
    for item in frame.items:
        if isinstance(item, Frame):
            yield from _entries(item)
        else:
            yield item
