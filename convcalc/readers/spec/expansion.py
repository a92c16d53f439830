"""Expanding entries, with their blocks, repeats and residuals, into a flat list of nodes."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from convcalc import layers, limits
from convcalc.errors import LimitError, Place, SpecError, quoted
from convcalc.graph import Expectation, Graph, Silence, TensorId
from convcalc.graph.builder import Builder, stem_of, too_many
from convcalc.layers.declare import LayerType
from convcalc.readers.spec import document
from convcalc.readers.spec.arguments import matched_arguments, values_of
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.dtypes import OneDtype
from convcalc.readers.spec.entries import (
    Definition,
    Entry,
    name_of,
    read_entry,
    repetitions,
    silences_of,
)
from convcalc.readers.spec.expectations import expectations_of
from convcalc.readers.spec.expression import Scope, evaluate, frozen, names_in
from convcalc.readers.spec.oneline import LayerText

References = Sequence[Any] | None


class Template:
    """A line matched to its type once, however often it is expanded."""

    def __init__(
        self,
        line: LayerText,
        more: Mapping[Any, Any],
        definitions: Mapping[str, Definition],
        scope: Scope,
    ) -> None:
        # A spec's own block hides a layer type of its name, so a new type breaks no spec.
        self.definition = definitions.get(layers.folded(line.type))
        if self.definition:
            self.layer, self.stem = self.definition.signature, self.definition.signature.name
        else:
            self.layer = layers.find(
                line.type, tuple(d.signature.name for d in definitions.values())
            )
            self.stem = stem_of(self.layer)
        self._arguments = matched_arguments(self.layer, line, more, scope)
        self._variables = list({n for value in self._arguments.values() for n in names_in(value)})
        self._values: dict[Hashable, dict[str, Any]] = {}

    def arguments(self, scope: Scope) -> dict[str, Any]:
        """The same object for the same values, which lets equal layers share their fitting."""
        # By repr, because 1, 1.0 and True are equal and torch tells them apart.
        key = repr([scope.get(name, ...) for name in self._variables]) if self._variables else None
        if key not in self._values:
            self._values[key] = values_of(self.layer, self._arguments, scope)
        return self._values[key]


class Expander(Builder):
    """Adds a spec's entries to a graph. `place` is that of the entry being expanded."""

    def __init__(
        self, start: Graph, definitions: Mapping[str, Definition], variables: Scope
    ) -> None:
        super().__init__(start)
        self.definitions, self.variables = definitions, variables
        self.expectations: list[Expectation] = []
        self.silences: list[Silence] = []
        self.place: Place | None = None
        # These are keyed by id, and keep the object alive so that its id is not reused.
        self._entries: dict[Hashable, tuple[Any, Entry]] = {}
        self._own_names: dict[int, tuple[Any, set[str]]] = {}
        self._lines: dict[str, list[LayerText]] = {}
        self._templates: dict[Hashable, Template] = {}
        self._blocks_made: dict[int | None, int] = {}
        self._repetitions = limits.Budget(2 * limits.LAYERS, too_many)
        merges = f"past the limit of {limits.LAYER_INPUTS:,} inputs of merges"
        self._links = limits.Budget(limits.LAYER_INPUTS, lambda: LimitError(merges))
        self.dtype = OneDtype()

    def sequence(self, items: Any, scope: Scope, place: Place | None) -> None:
        listed, before = document.listed(items), len(self.blocks)
        # A YAML alias makes as many blocks as last time, so nested ones can be refused early.
        aliasable = id(items) if scope is self.variables and listed is items else None
        if before + self._blocks_made.get(aliasable, 0) > limits.BLOCKS:
            raise too_many()
        self.names.reserved = self.names.reserved or self._names_in(items, listed)
        try:
            for item in listed:
                self.place = place_of(item, place)
                self._entry(self._read(item), scope)
        except SpecError as error:
            raise error.at(self.place) from None
        self.place = place
        if aliasable:
            self._blocks_made[aliasable] = len(self.blocks) - before

    def resolve(self, reference: Any) -> TensorId:
        try:
            return self.names.resolve(document.text(reference, "`from`").strip())
        except SpecError as error:
            raise error.at(place_of(reference)) from None

    def _read(self, item: Any) -> Entry:
        key = item if isinstance(item, str) else id(item)
        if key not in self._entries:
            self._entries[key] = item, read_entry(item, self._lines)
        return self._entries[key][1]

    def _names_in(self, items: Any, listed: Sequence[Any]) -> set[str]:
        """The names that the user gave, which automatic ones must avoid."""
        if id(items) not in self._own_names:
            mappings = (item for item in listed if isinstance(item, dict))
            own = {item["name"] for item in mappings if isinstance(item.get("name"), str)}
            lines = (item for item in listed if isinstance(item, str) and "name=" in item)
            own.update(name for line in lines for name in re.findall(r"name=(\w+)", line))
            self._own_names[id(items)] = items, own
        return self._own_names[id(items)][1]

    def _entry(self, entry: Entry, scope: Scope) -> None:
        options = entry.options
        if not options:
            for line in entry.lines:
                self._line(line, entry, scope)
            return
        annotated = "expect" in options or "ignore" in options
        if "repeat" not in options and "for" not in options:
            made = self._once(entry, entry.name, entry.references, annotated, scope)
        elif entry.name or annotated:
            stem = entry.lines[0].type if len(entry.lines) == 1 else "block"
            name = entry.name or self.names.automatic(stem)
            before = self.names.history[-2:]
            self.open(name, "block", self.names.last, self.place)
            self.names.history = before
            self._loop(entry, True, scope)
            made = self.close()
        else:
            self._loop(entry, False, scope)
            return
        if annotated and made:
            self.expectations += expectations_of(options.get("expect"), scope, made, self.place)
            self.silences += silences_of(options.get("ignore"), made, self.place)

    def _loop(self, entry: Entry, numbered: bool, scope: Scope) -> None:
        count, settings = repetitions(entry.options, scope)
        self._repetitions.spend(count)
        start, references, inner = len(self.nodes), entry.references, dict(scope)
        for index in range(count):
            for variable, values in settings.items():
                inner[variable] = values[index]
            self._once(entry, str(index) if numbered else None, references, False, inner)
            # One input feeds the first repetition only; a merge takes its inputs each time.
            references = references if references and len(references) > 1 else None
            if index == 0 and not settings and (len(self.nodes) - start) * count > limits.LAYERS:
                raise too_many()

    def _once(
        self,
        entry: Entry,
        name: str | None,
        references: References,
        grouped: bool,
        scope: Scope,
    ) -> str | None:
        """Expand the entry once. Returns its full name, if it is one layer or one block."""
        if not entry.applies(scope):
            return None
        if len(entry.lines) == 1:
            return self._line(entry.lines[0], entry, scope, name, references)
        if references and len(references) > 1:
            raise SpecError("a group of layers reads one input, but `from` names several")
        start = self.resolve(references[0]) if references else self.names.last
        if not (name or grouped or "layers" in entry.options):
            self.names.last = start
            self._body(entry, scope)
            return None
        label = next((body for body in ("residual", "branches") if body in entry.options), "block")
        self.open(name or self.names.automatic(label), label, start, self.place)
        self._body(entry, scope)
        return self.close()

    def _body(self, entry: Entry, scope: Scope) -> None:
        options, start = entry.options, self.names.last
        for line in entry.lines:
            self._line(line, entry, scope)
        if "layers" in options:
            self.sequence(options["layers"], scope, self.place)
        elif "residual" in options:
            self.sequence(options["residual"], scope, self.place)
            ends = [
                self.names.last,
                self._side(options.get("shortcut"), "shortcut", start, scope),
            ]
            self._merge(options.get("merge", "add"), ends, scope)
        elif "branches" in options:
            branches = document.listed(options["branches"])
            ends = [self._side(branch, "branch", start, scope) for branch in branches]
            self._merge(options.get("merge", "cat"), ends, scope)

    def _side(self, items: Any, label: str, start: TensorId, scope: Scope) -> TensorId:
        if not document.listed(items):
            return start
        alone = label == "shortcut" and self.names.outer and not self.names.is_taken(label)
        self.open(label if alone else self.names.automatic(label), label, start, self.place)
        self.sequence(items, scope, self.place)
        self.close()
        return self.names.last

    def _merge(self, text: Any, ends: Sequence[TensorId], scope: Scope) -> None:
        if len(ends) < 2:
            raise SpecError("branches needs two or more lists of layers")
        entry = self._read(document.text(text, "merge"))
        for index, line in enumerate(entry.lines):
            self._line(line, entry, scope, None, None if index else ends)

    def _line(
        self,
        line: LayerText,
        entry: Entry,
        scope: Scope,
        name: str | None = None,
        references: References = None,
    ) -> str:
        key = (id(line), id(entry.arguments)) if entry.arguments else id(line)
        template = self._templates.get(key)
        if template is None:
            template = Template(line, entry.arguments, self.definitions, scope)
            self._templates[key] = template
            self.dtype.add(template.layer, line.dtype, self.place)
        if (line.name and name) or (line.sources and references):
            raise SpecError("name or from is given twice")
        name = name or (name_of(line.name) if line.name else self.names.automatic(template.stem))
        layer, args = template.layer, template.arguments(scope)
        sources = self._sources(layer, references or line.sources)
        if template.definition is None:
            shares = entry.options.get("shares")
            owner = None if shares is None else self._owner(shares, layer)
            return self.add(name, layer, args, sources, self.place, owner)
        if "shares" in entry.options:
            raise SpecError("`shares` goes on a layer, not on a block")
        scope = dict(self.variables)
        for param in layer.params:
            given = args[param.name] if param.name in args else evaluate(param.default, scope)
            scope[param.name] = frozen(given)
        self.open(name, layer.name, sources[0], self.place)
        self.names.inputs.update(zip(template.definition.inputs, sources, strict=False))
        self.sequence(template.definition.layers, scope, self.place)
        return self.close()

    def _sources(self, layer: LayerType, references: Sequence[Any] | None) -> tuple[TensorId, ...]:
        """What a layer reads. A merge with one source joins it to the layer before."""
        least, most = layer.inputs
        if references is None and least < 2:
            return (self.names.last,) * least
        sources = [r if isinstance(r, TensorId) else self.resolve(r) for r in references or ()]
        if len(sources) == 1 and least == 2:
            sources.insert(0, self.names.last)
        if len(sources) < least or (most is not None and len(sources) > most):
            wanted = f"{least} or more" if most is None else str(least)
            raise SpecError(
                f"{layer.name} is given {len(sources) or 1} inputs, and takes {wanted}",
                fix="name them, as in `from: [conv1, -1]` or add:from=conv1" if least > 1 else None,
            )
        self._links.spend(len(sources))
        return tuple(sources)

    def _owner(self, reference: Any, layer: LayerType) -> int:
        index = self.resolve(reference).node
        if self.nodes[index].layer.rule is not layer.rule:
            raise SpecError(f"{quoted(reference)} is no {layer.name}, so it has no weights for one")
        shared = self.nodes[index].shares
        return index if shared is None else shared
