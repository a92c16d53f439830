"""The bytes of each layer: its weights, all that is alive while it runs, and what autograd keeps.

Each tensor is given a storage, which views and in-place results share. The layer's own rule says
what it keeps. Where a recording has seen the storages and their lifetimes, those are used.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from convcalc import dtypes
from convcalc.analysis.shapes import Fitted
from convcalc.graph import Graph, TensorId
from convcalc.graph.footprints import Footprint, Held
from convcalc.indexing import strides
from convcalc.layers.memory import OUTPUT, Operand, Run, Use
from convcalc.shapes import Shape, at_batch, elements

_UNSEEN = Footprint()
_UNKNOWN = Use()


class LayerMemory(NamedTuple):
    weight_bytes: int
    peak_bytes: int
    saved_bytes: int  # less what an earlier layer keeps already
    peak_exact: bool  # where either is false, the figure is a lower bound
    saved_exact: bool


def float_dtype(graph: Graph) -> str:
    """The dtype of the weights and of the values that are computed."""
    given = (one.dtype for one in graph.inputs if one.dtype in dtypes.FLOATS)
    return graph.dtype or next(given, None) or dtypes.DEFAULT


def memory_of(graph: Graph, fitted: Sequence[Fitted]) -> list[LayerMemory]:
    """One entry for each node, as far as the network fits."""
    return _Pass(graph, fitted).layers()


class _Pass:
    def __init__(self, graph: Graph, fitted: Sequence[Fitted]) -> None:
        self.graph, self.fitted, self.dtype = graph, fitted, float_dtype(graph)
        self.last_uses = graph.last_uses()
        self.held: dict[TensorId, Held] = {}
        self.readers: dict[object, int] = {}  # by storage: its tensors that are still to be read
        self.alive = 0
        self.kept: set[object] = set()  # the storages that autograd keeps already
        self.uses: dict[Hashable, tuple[Use, Operand]] = {}  # a cache, since most layers repeat

    def layers(self) -> list[LayerMemory]:
        ids = _looked_up(self.graph)
        for index, one in enumerate(self.graph.inputs):
            dtype = one.dtype or ("int64" if index in ids else self.dtype)
            dtype = (self.graph.nodes[index].footprint or _UNSEEN).dtype or dtype
            dtype = dtype if dtype in dtypes.ITEMSIZES else self.dtype
            operand = _new(one.shape or (), dtype, False)
            self._hold(TensorId(index), Held(operand, TensorId(index), operand.bytes))
        found = [LayerMemory(0, self.alive, 0, True, True)] * len(self.graph.inputs)
        return found + [self._layer(index) for index in range(len(found), len(self.fitted))]

    def _layer(self, index: int) -> LayerMemory:
        node, fitted = self.graph.nodes[index], self.fitted[index]
        seen, rule = node.footprint or _UNSEEN, fitted.layer.memory
        inputs = [self.held[source] for source in node.sources]
        if seen.inputs:
            inputs = [known or held for known, held in zip(seen.inputs, inputs, strict=True)]
        operands = tuple([held.operand for held in inputs])
        if (key := (id(fitted), id(seen), operands)) not in self.uses:
            self.uses[key] = self._use(fitted, seen, operands)
        use, operand = self.uses[key]
        output = seen.output or self._output(index, seen, use, operand, inputs)
        self._hold(TensorId(index), output)
        for name, state in fitted.states.items():
            final = _new(state.shape, self.dtype, operand.learns)
            self._hold(TensorId(index, name), Held(final, TensorId(index, name), final.bytes))
        peak = self.alive + use.passing
        if seen.moment:
            peak = max(seen.moment.after + use.passing, seen.moment.earlier)
        self._release(index)
        learns = operand.learns and output.operand.learns
        saved = self._saved(use, seen, inputs, output) if learns and seen.autograd else 0
        # An operation whose MACs are unknown may be a whole computation, with tensors of its own.
        hidden = rule is None and not fitted.fit.macs_exact
        knows_held = rule is not None or (seen.single and not hidden)
        knows_kept = rule is not None and seen.autograd is not None and not use.keeps_more
        weights = fitted.params * dtypes.ITEMSIZES[self.dtype]
        return LayerMemory(
            weights if seen.weight_bytes is None else seen.weight_bytes,
            peak,
            saved,
            knows_held and not (seen.holds_more or use.holds_more),
            (knows_kept or not learns) and not seen.keeps_more,
        )

    def _use(
        self, fitted: Fitted, seen: Footprint, inputs: tuple[Operand, ...]
    ) -> tuple[Use, Operand]:
        """What the layer's rule says, and how its output then lies in memory."""
        routes, own = fitted.fit.routes, bool(fitted.params) and not seen.frozen
        read = [one for one, route in zip(inputs, routes, strict=False) if route is not None]
        learns = seen.autograd is not False and (own or any(one.learns for one in read))
        output = _new(fitted.output.shape, seen.dtype or self.dtype, learns)
        if seen.output:
            output = seen.output.operand
        elif read and fitted.layer.keeps_integers and not seen.dtype:
            widest = max(read, key=lambda one: (one.floats, one.itemsize))
            output = output._replace(itemsize=widest.itemsize, floats=widest.floats)
        unlisted = {name: getattr(one, "operand", one) for name, one in seen.unlisted.items()}
        # A call may name its own mode, as F.dropout(x) does, whatever the model's is.
        train = unlisted.get("training", unlisted.get("train", self.graph.train))
        run = Run(fitted.args, train, inputs, output, routes, own, unlisted, seen.returns_more)
        use = fitted.layer.memory(run) if fitted.layer.memory else _UNKNOWN
        if use.dtype and not (seen.dtype or seen.output):
            dtype = self.dtype if use.dtype in dtypes.FLOATS else use.dtype
            output = _new(fitted.output.shape, dtype, learns)
        learns = learns and output.floats
        return use, output._replace(strides=use.strides or output.strides, learns=learns)

    def _output(
        self, index: int, seen: Footprint, use: Use, operand: Operand, inputs: Sequence[Held]
    ) -> Held:
        if use.shares:
            return Held(operand, inputs[0].storage, inputs[0].bytes)
        # One recorded operation may give several rows. No tensor ever lay between those, unless a
        # view had to copy. A constant counts as a buffer.
        imagined = seen.moment is not None and not self.fitted[index].layer.view
        size = max(operand.bytes, use.room) if inputs and not imagined else 0
        return Held(operand, TensorId(index), size)

    def _hold(self, tensor: TensorId, held: Held) -> None:
        self.held[tensor] = held
        readers = self.readers.get(held.storage, 0)
        self.readers[held.storage] = readers + 1
        self.alive += 0 if readers else held.bytes

    def _release(self, index: int) -> None:
        """Lets go of what no later layer reads. The caller holds the inputs throughout."""
        made = [TensorId(index, state) for state in ("", *self.fitted[index].states)]
        for tensor in {*self.graph.nodes[index].sources, *made}:
            if self.last_uses.get(tensor, 0) <= index and tensor.node >= len(self.graph.inputs):
                held = self.held.pop(tensor)
                self.readers[held.storage] -= 1
                self.alive -= 0 if self.readers[held.storage] else held.bytes

    def _saved(self, use: Use, seen: Footprint, inputs: Sequence[Held], output: Held) -> int:
        saved, kept = use.saved, list(seen.also_kept)
        for key in use.kept:
            if isinstance(key, str):
                kept.append(output if key == OUTPUT else seen.unlisted[key])
            elif key == 0 and inputs[0].storage == output.storage:
                saved += inputs[0].operand.bytes  # it is overwritten, so autograd copies it first
            else:
                kept.append(inputs[key])
        for held in kept:
            saved += 0 if held.storage in self.kept else held.bytes
            self.kept.add(held.storage)
        return saved


def _new(shape: Shape, dtype: str, learns: bool) -> Operand:
    sizes, floats = at_batch(shape, 2), dtypes.has_gradients(dtype)
    itemsize = dtypes.ITEMSIZES[dtype]
    return Operand(
        sizes, strides.dense(sizes), elements(shape), itemsize, floats, learns and floats
    )


def _looked_up(graph: Graph) -> set[int]:
    """The nodes that hold token ids."""
    ids: set[int] = set()
    for index in reversed(graph.layers):
        if graph.nodes[index].layer.looks_up_ids or index in ids:
            ids.update(source.node for source in graph.nodes[index].sources)
    return ids
