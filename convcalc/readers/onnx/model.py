"""An ONNX file as an origin of graphs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import onnx

from convcalc.errors import Place, SpecError
from convcalc.graph import Exported, Graph, Input, Output, TensorId, only_output
from convcalc.readers.onnx import inputs as declaring
from convcalc.readers.onnx.file import load
from convcalc.readers.onnx.footprints import first_floats
from convcalc.readers.onnx.naming import Naming, scopes_of, word
from convcalc.readers.onnx.values import Value
from convcalc.readers.onnx.walking import SHAPE_READERS, OpenShape, Walk, described, names_read
from convcalc.readers.ops.batch import Recording, with_free_batch
from convcalc.readers.ops.log import Rejected
from convcalc.readers.origin import Overrides
from convcalc.readers.spec.inputs import index_of
from convcalc.readers.spec.reading import Spec, extended
from convcalc.readers.spec.settings import shape_of
from convcalc.shapes import N, Shape, per_sample

# Operators whose result has as many entries as the values of an input say.
_COUNTING = ("NonZero", "NonMaxSuppression", "Compress", "Range", "Unique", "TopK")
_MOST_ENDS = 4  # the outputs of a graph that ends early
_UNREAD = "its weights are in another file, which is not read, so a mask inside one is not seen"


class OnnxModel:
    def __init__(self, path: str) -> None:
        self.place, self.file = Place(path), load(path)
        self.declared = declaring.declared_inputs(self.file, self.place)

    def graph(self, overrides: Overrides) -> Graph:
        """Lowers it anew each time, because the sizes that it computes hold for one input."""
        axes = [size for one in self.declared for size in one.sizes or () if isinstance(size, str)]
        known = filter(None, [*axes, *(name.lower() for name in self._counting())])
        spec = Spec(
            {"inputs": {one.key: {} for one in self.declared}, "vars": dict.fromkeys(known, 1)}
        )
        scope = {
            key: value for key, value in spec.variables(overrides).items() if key in overrides.vars
        }
        settings = spec.without_layers(overrides, scope)
        if settings.train:
            raise SpecError("an ONNX file has no train mode", self.place, "leave out --train")
        given = {
            key: shape_of(scope[key], {}, key)[0] for key in spec.fields["vars"] if key in scope
        }
        name = os.path.splitext(os.path.basename(self.place.file))[0]
        settings = settings._replace(name=name, frozen=True)
        sizes: dict[int, Shape] = {}
        if isinstance(overrides.size, Mapping):
            for key, size in overrides.size.items():
                sizes[index_of(key, settings.inputs)] = shape_of(size, scope, "size")
        elif overrides.size is not None:
            size = shape_of(overrides.size, scope, "size")
            sizes = {i: size for i, own in enumerate(self.declared) if own.open_axes()}
        inputs = declaring.all_completed(self.declared, settings.inputs, given, sizes, self.place)
        counts = {key: count for key, count in given.items() if isinstance(count, int)}
        graph = self._for_inputs(settings, counts, inputs)
        return extended(graph, overrides, scope) if overrides.layers else graph

    def _for_inputs(
        self, settings: Graph, counts: Mapping[str, int], inputs: Sequence[Input]
    ) -> Graph:
        record = partial(self._record, settings, counts)
        free = any(N in (one.shape or ()) for one in inputs)
        return with_free_batch(record, inputs) if free else record(inputs).graph

    def _record(
        self, settings: Graph, counts: Mapping[str, int], inputs: Sequence[Input]
    ) -> Recording:
        pairs = list(
            zip(self.declared, (per_sample(one.shape or ()) for one in inputs), strict=True)
        )
        values = [
            Value(own.name, shape, own.dtype, TensorId(i)) for i, (own, shape) in enumerate(pairs)
        ]
        notes = [
            f"the file fixes {own.key} at {own.text()}, so a runtime refuses any other shape, and"
            " sizes that its exporter computed stay as they were"
            for own, shape in pairs
            if not own.takes(shape)
        ]
        walk = Walk(
            self.file,
            self.place,
            values,
            {} if notes else self._stated(inputs),
            counts,
            settings.dtype,
        )
        log, whole = walk.log, True
        try:
            walk.through(self.file.model.graph)
            outputs = self._outputs(walk, [one.name for one in self.file.model.graph.output])
        except Rejected:
            outputs = only_output(TensorId(len(log.entries) - 1))
        except OpenShape as end:
            notes.append(self._ending(end, counts, bool(walk.unfinished())))
            ends, whole = self._outputs(walk, walk.unfinished()[:_MOST_ENDS]), False
            outputs = [one._replace(name=str(index)) for index, one in enumerate(ends)]
        notes += self._caveats(walk, counts)
        makers = walk.makers + [None] * (len(log.entries) - len(walk.makers))
        scopes = scopes_of(makers, self.file.model.producer_name)
        exported = Exported(
            self.place.file,
            partial(self._for_inputs, settings, counts),
            [own.name for own in self.declared],
            walk.tensors,
            {part for scope in scopes for part in scope},
        )
        dtype = settings.dtype or first_floats([*values, *self.file.initializers.values()])
        settings = settings._replace(
            inputs=inputs, assumptions=notes, exported=exported, dtype=dtype
        )
        shapes = [shape for tensor, shape in log.shapes.items() if not tensor.state]
        return Recording(Naming(log, scopes, settings).graph(outputs), shapes, False, (), whole)

    def _caveats(self, walk: Walk, counts: Mapping[str, int]) -> Iterator[str]:
        if disputed := walk.low.disputed:
            yield (
                f"{described(disputed[0])} follows ONNX's definition of auto_pad, from which"
                " onnxruntime may differ here; --verify compares them"
            )
        counted = [name for name in self._counting() if name.lower() in counts]
        if used := [f"{name} gives {counts[name.lower()]:,} entries" for name in counted]:
            yield f"sizes that depend on values are as set: each {', and each '.join(used)}"
        if any(one.values is None and one.rank > 1 for one in self.file.initializers.values()):
            yield _UNREAD

    def _stated(self, inputs: Sequence[Input]) -> dict[str, tuple[int, tuple[int, ...]]]:
        """The dtypes and the whole shapes that the file states for its tensors."""
        graph, named = self.file.model.graph, declaring.named_sizes(self.declared, inputs)
        stated = {}
        for one in (*graph.value_info, *graph.output):
            sizes = declaring.axes_of(one.type)
            shape = [named.get(size) if isinstance(size, str) else size for size in sizes or ()]
            if sizes is not None and all(shape):
                stated[one.name] = one.type.tensor_type.elem_type, per_sample(filter(None, shape))
        return stated

    def _outputs(self, walk: Walk, names: Sequence[str]) -> list[Output]:
        """Those that depend on an input, if any do."""
        if missing := [name for name in names if name not in walk.values]:
            raise SpecError(
                f"it is damaged: no node gives its output {word(missing[0])}", self.place
            )
        values = [walk.values[name] for name in dict.fromkeys(names) if walk.values[name].size]
        sources: dict[str, TensorId] = {}
        for value in [value for value in values if value.live] or values:
            source = walk.low.source(value)
            is_input = source in walk.log.inputs
            sources[str(value.name)] = walk.log.add("Identity", {}, source) if is_input else source
        if not sources:
            raise SpecError("all its outputs are empty on this input", self.place)
        keys = list(map(word, sources))
        if len(keys) == 1 == len(self.declared) or not all(keys) or len(set(keys)) < len(keys):
            keys = list(map(str, range(len(keys))))
        states = walk.log.states_among(sources)
        pairs = zip(keys, sources.items(), strict=True)
        return [Output(key, source, name in states) for key, (name, source) in pairs]

    def _counting(self) -> list[str]:
        """The operators here whose results may take a size from the values of an input."""
        nodes: Sequence[onnx.NodeProto] = self.file.model.graph.node
        if not any(node.op_type in _COUNTING for node in nodes):
            return []
        live, found = {one.name for one in self.declared}, []
        for node in nodes:
            if node.op_type not in SHAPE_READERS and live.intersection(names_read(node)):
                if node.op_type in _COUNTING and live.intersection(
                    node.input[node.op_type == "TopK" :]
                ):
                    found.append(node.op_type)
                live.update(node.output)
        return list(dict.fromkeys(found))

    def _ending(self, end: OpenShape, counts: Mapping[str, int], has_layers: bool) -> str:
        """Why the graph ends early. With no layer before that, it is an error."""
        why = f"neither ONNX nor the file gives the shape of what {described(end.op.node)} returns"
        fix = "export the model with its shapes, or without that step"
        if end.countable and end.op.type in self._counting():
            why = f"the size of what {described(end.op.node)} returns depends on values"
            unset = [name.lower() for name in self._counting() if name.lower() not in counts]
            fix = f"to go on, give {' '.join(f'--set {name}=COUNT' for name in unset)}"
        if not has_layers:
            raise SpecError(why, self.place, fix)
        return f"this covers only the first layers, since {why}; {fix}"
