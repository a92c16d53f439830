"""The layers that a reader has seen, in order, each checked and filed under its module's call."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from convcalc import layers, limits
from convcalc.errors import LimitError, Place
from convcalc.graph import INPUT_TYPE, Output, TensorId
from convcalc.graph.footprints import Footprint
from convcalc.layers.declare import Call, Fit, LayerType
from convcalc.layers.kinds import NUMBER, TRUTH, Misfit, Quirk
from convcalc.readers.ops import fallbacks
from convcalc.shapes import Shape

ATOMS = frozenset({int, float, bool, str, type(None)})
# The keys under which libraries return a cache, whatever was done to its tensors.
_CACHE = re.compile(r"(^|\.)(past_key_values?|presents?|(kv_)?caches?|cache_params)(\.|$)")


class LoggedLayer(NamedTuple):
    """A node before it has its name."""

    layer: LayerType
    args: Mapping[str, Any]
    sources: tuple[TensorId, ...]
    stem: str  # of its automatic name, as add is of add1
    place: Place | None
    shares: int | None = None
    name: str | None = None  # a parameter's own
    checksum: int | None = None
    mask: Callable[[], Any] | None = None
    misfit: bool = True
    footprint: Footprint | None = None


@dataclass
class ModuleCall:
    """One call of a module. Its items are inner calls and indices of entries."""

    module: Any
    place: Place | None = None
    items: list[ModuleCall | int] = field(default_factory=list)
    outputs: Sequence[Output] = ()  # those that depend on an input


class Rejected(RuntimeError):
    """A layer does not fit. A model may catch this, as it may catch torch's own error."""

    def __init__(self, entry: LoggedLayer, misfit: Misfit) -> None:
        super().__init__(misfit.problem)
        self.entry = entry
        self.certain = not isinstance(misfit, Quirk)  # whether torch is sure to reject it too


class WrongTypes(Rejected):
    """Torch rejects an operation for the types of its operands."""


def fitted(layer: LayerType, args: Mapping[str, Any], shapes: Sequence[Shape], train: bool) -> Fit:
    rank = layer.rank or min(max(len(shapes[0] if shapes else ()) - 2, 1), 3)
    try:
        checked = layer.checked(args, rank)
    except Misfit as misfit:
        raise Quirk(misfit.problem, misfit.fix) from None
    return layer.fit(Call(layer, shapes, train, None), checked)


class LayerLog:
    """Its TensorIds index `entries`, whose order is not yet that of the graph's nodes."""

    def __init__(
        self, shapes: Sequence[Shape], train: bool, place: Callable[[], Place | None]
    ) -> None:
        self.train, self.place = train, place
        self.inputs = [TensorId(index) for index in range(len(shapes))]
        self.entries = [LoggedLayer(INPUT_TYPE, {}, (), "input", None) for _ in shapes]
        self.shapes = dict(zip(self.inputs, shapes, strict=True))
        self.raw = set(self.inputs)  # tensors that may still hold token ids
        self.unknown: set[TensorId] = set()  # tensors that may read any input
        self.fills: dict[TensorId, float] = {}  # what a tensor's last axis was once padded with
        self.macs = 0
        self._aside: set[int] = set()  # the entries that `precomputed` made
        self._states: set[TensorId] = set()  # of recurrent layers, and views of them
        self._keys_and_values: list[tuple[TensorId, ...]] = []  # of each attention
        self._drafts: dict[Hashable, tuple[dict[str, Any], Fit]] = {}  # most layers repeat
        self.stack = [ModuleCall(None)]

    def draft(
        self, layer: LayerType | str, args: Mapping[str, Any], *sources: TensorId, stem: str = ""
    ) -> tuple[LoggedLayer, Fit]:
        """A layer checked against its inputs, but not yet in the log: `keep` adds it."""
        layer = layers.find(layer) if isinstance(layer, str) else layer
        shapes, place = [self.shapes[source] for source in sources], self.place()
        given = {param.name: args[param.name] for param in layer.params if param.name in args}
        key = layer.rule, layer.name, repr(given), *shapes
        plain, fit = self._drafts.get(key) or (plainest(layer, given), None)
        entry = LoggedLayer(layer, plain, sources, stem or layer.name, place)
        if fit is None:
            try:
                fit = fitted(layer, plain, shapes, self.train)
            except Misfit as misfit:
                raise Rejected(entry, misfit) from None
            self._drafts[key] = plain, fit
        return entry, fit

    def keep(self, entry: LoggedLayer, fit: Fit) -> TensorId:
        source = self.append(entry)
        self.shapes[source] = fit.shape
        self.macs += fit.macs
        for name, state in fit.states.items():
            self.shapes[TensorId(source.node, name)] = state.shape
            self._states.add(TensorId(source.node, name))
        if entry.layer.keeps_integers and self.raw.issuperset(entry.sources):
            self.raw.add(source)
        if entry.layer.view or entry.layer.function == "copy":
            for padded in self.fills.keys() & entry.sources:
                self.fills[source] = self.fills[padded]
        if entry.layer.view and self._states.issuperset(entry.sources):
            self._states.add(source)
        if entry.layer.attends and len(set(entry.sources[:3])) == 3:
            self._keys_and_values.append(tuple(map(self._unmarked, entry.sources[1:3])))
        return source

    def _unmarked(self, source: TensorId) -> TensorId:
        entry = self.entries[source.node]
        return self._unmarked(entry.sources[0]) if entry.layer.marks_mask else source

    def append(self, entry: LoggedLayer) -> TensorId:
        """Adds a layer with no shape, as for the one at which a model fails."""
        if len(self.entries) >= limits.LAYERS:
            raise LimitError(f"the model runs past the limit of {limits.LAYERS:,} layers")
        source = TensorId(len(self.entries))
        self.entries.append(entry)
        self.stack[-1].items.append(source.node)
        if entry.sources and self.unknown.issuperset(entry.sources):
            self.unknown.add(source)
        return source

    def add(
        self, layer: LayerType | str, args: Mapping[str, Any], *sources: TensorId, stem: str = ""
    ) -> TensorId:
        return self.keep(*self.draft(layer, args, *sources, stem=stem))

    def opaque(
        self,
        name: str,
        shape: Sequence[int],
        *sources: TensorId,
        macs_each: Fraction | None = fallbacks.FREE,
    ) -> TensorId:
        return self.add(
            fallbacks.opaque(name, macs_each), {"shape": shape}, *dict.fromkeys(sources)
        )

    def precomputed(self, shape: Sequence[int], terms: int) -> None:
        """Count a product that reads no input. Nothing reads these rows."""
        first = self.add("constant", {"shape": shape, "value": 1}).node
        self._aside |= {first, self.add("precomputed", {"terms": terms}, TensorId(first)).node}

    def wrong_types(self, name: str, problem: str, fix: str | None) -> WrongTypes:
        entry = LoggedLayer(fallbacks.failing(name, problem, fix), {}, (), name, self.place())
        return WrongTypes(entry, Misfit(problem, fix))

    def masked(self, source: TensorId, dims: Sequence[int], known: bool) -> TensorId:
        """Marks that a mask may hide some of what is read along `dims`.

        It is `known` if the log has its values, and the layer beside this mark has a `Function`.
        """
        rank = len(self.shapes[source])
        axes = sorted(dim % rank for dim in dims)
        return (
            self.add(fallbacks.MASKED, {"dims": axes, "known": known}, source) if axes else source
        )

    def inputs_behind(self, source: TensorId) -> list[int]:
        """The numbers of the inputs that a tensor was computed from."""
        wanted = {source.node}
        for index in reversed(range(source.node + 1)):
            if index in wanted:
                wanted.update(read.node for read in self.entries[index].sources)
        return [one.node for one in self.inputs if one.node in wanted]

    def states_among(self, named: Mapping[str, TensorId]) -> list[str]:
        """Which of a module's outputs are states or caches. There must be another beside them."""
        returned = set(named.values())
        cached = {t for pair in self._keys_and_values if returned.issuperset(pair) for t in pair}
        states = [
            name
            for name, tensor in named.items()
            if tensor in cached or tensor in self._states or _CACHE.search(name)
        ]
        return states if len(states) < len(named) else []

    def enter(self, module: Any) -> None:
        call = ModuleCall(module, self.place())
        self.stack[-1].items.append(call)
        self.stack.append(call)

    def leave(self, outputs: Sequence[Output]) -> None:
        call = self.stack.pop()
        call.outputs = outputs
        # A module that gives a constant has no row for its output, so its cost goes to its caller.
        if not outputs:
            moved = [item for item in call.items if isinstance(item, int) and item in self._aside]
            call.items = [item for item in call.items if item not in moved]
            self.stack[-1].items += moved


def plainest(layer: LayerType, args: Mapping[str, Any]) -> dict[str, Any]:
    """The type's own arguments as one would write them: no defaults, and 3 for (3, 3)."""
    plain = {}
    for param in layer.params:
        if param.name in args:
            value = builtin(args[param.name])
            if param.kind is TRUTH and value is not None:
                value = bool(value)
            if param.kind is NUMBER and isinstance(value, bool):  # as in LeakyReLU(True)
                value = int(value)
            if param.kind.per_axis and isinstance(value, tuple) and len(set(value)) == 1:
                lengths = (layer.rank or len(value), 1 if param.kind.broadcasts else 0)
                value = value[0] if len(value) in lengths and value[0] is not None else value
            if value != param.default:
                plain[param.name] = value
    return plain


def builtin(value: Any) -> Any:
    """Models often hold their sizes as numpy's numbers, which torch accepts."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, tuple | list):
        return tuple(map(builtin, value))
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return builtin(value.tolist())
    return value
