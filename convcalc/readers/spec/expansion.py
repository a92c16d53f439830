"""Expanding entries, with their blocks, repeats and residuals, into a flat list of nodes."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from convcalc import limits
from convcalc.errors import Place, SpecError
from convcalc.graph import Expectation, Input, Silence, TensorId
from convcalc.readers.spec import document
from convcalc.readers.spec.blocks import Definition
from convcalc.readers.spec.building import Builder, too_many
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.dtypes import OneDtype
from convcalc.readers.spec.entries import Entry, name_of, read_entry, repetitions, silences_of
from convcalc.readers.spec.expectations import expectations_of
from convcalc.readers.spec.expression import Scope, evaluate, frozen
from convcalc.readers.spec.naming import Names
from convcalc.readers.spec.oneline import Line
from convcalc.readers.spec.templates import Template

References = Sequence[Any] | None


class Expander(Builder):
    """`place` is that of the entry being expanded."""

    def __init__(
        self, inputs: Sequence[Input], definitions: Mapping[str, Definition], variables: Scope
    ) -> None:
        super().__init__(inputs)
        self.definitions, self.variables = definitions, variables
        self.expectations: list[Expectation] = []
        self.silences: list[Silence] = []
        self.place: Place | None = None
        # Each holds the object whose id is its key, so that no other takes that id.
        self._entries: dict[Hashable, tuple[Any, Entry]] = {}
        self._own_names: dict[int, tuple[Any, set[str]]] = {}
        self._lines: dict[str, list[Line]] = {}
        self._templates: dict[Hashable, Template] = {}
        self._blocks_made: dict[int | None, int] = {}
        self._repetitions = 0
        self._dtype = OneDtype()

    def sequence(self, items: Any, names: Names, scope: Scope, place: Place | None) -> None:
        listed, before = document.listed(items), len(self.blocks)
        # An alias makes as many blocks as it did before, so a tower of them is refused early.
        aliasable = id(items) if scope is self.variables and listed is items else None
        if before + self._blocks_made.get(aliasable, 0) > limits.BLOCKS:
            raise too_many()
        names.spoken_for = names.spoken_for or self._names_in(items, listed)
        try:
            for item in listed:
                self.place = place_of(item, place)
                self._entry(self._read(item), names, scope)
        except SpecError as error:
            raise error.at(self.place) from None
        self.place = place
        if aliasable:
            self._blocks_made[aliasable] = len(self.blocks) - before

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

    def _entry(self, entry: Entry, names: Names, scope: Scope) -> None:
        options = entry.options
        if not options:
            for line in entry.lines:
                self._line(line, entry, names, scope)
            return
        annotated = "expect" in options or "ignore" in options
        if "repeat" not in options and "for" not in options:
            made = self._once(entry, entry.name, entry.references, annotated, names, scope)
        elif entry.name or annotated:
            stem = entry.lines[0].type if len(entry.lines) == 1 else "block"
            name = entry.name or names.automatic(stem)
            inner = self.open(name, "block", names.last, names, self.place)
            inner.history = names.history[-2:]
            self._loop(entry, True, inner, scope)
            made = self.close(inner)
        else:
            self._loop(entry, False, names, scope)
            return
        if annotated and made:
            self.expectations += expectations_of(options.get("expect"), scope, made, self.place)
            self.silences += silences_of(options.get("ignore"), made, self.place)

    def _loop(self, entry: Entry, numbered: bool, names: Names, scope: Scope) -> None:
        count, settings = repetitions(entry.options, scope)
        self._repetitions += count
        if self._repetitions > 2 * limits.LAYERS:
            raise too_many()
        start, references, inner = len(self.nodes), entry.references, dict(scope)
        for index in range(count):
            for variable, values in settings.items():
                inner[variable] = values[index]
            self._once(entry, str(index) if numbered else None, references, False, names, inner)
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
        names: Names,
        scope: Scope,
    ) -> str | None:
        """Expand the entry once. Returns its full name, if it is one layer or one block."""
        if not entry.applies(scope):
            return None
        if len(entry.lines) == 1:
            return self._line(entry.lines[0], entry, names, scope, name, references)
        if references and len(references) > 1:
            raise SpecError("a group of layers reads one input, but `from` names several")
        start = names.resolve(references[0]) if references else names.last
        if not (name or grouped or "layers" in entry.options):
            names.last = start
            self._body(entry, names, scope)
            return None
        label = next((body for body in ("residual", "branches") if body in entry.options), "block")
        inner = self.open(name or names.automatic(label), label, start, names, self.place)
        self._body(entry, inner, scope)
        return self.close(inner)

    def _body(self, entry: Entry, names: Names, scope: Scope) -> None:
        options, start = entry.options, names.last
        for line in entry.lines:
            self._line(line, entry, names, scope)
        if "layers" in options:
            self.sequence(options["layers"], names, scope, self.place)
        elif "residual" in options:
            self.sequence(options["residual"], names, scope, self.place)
            ends = [
                names.last,
                self._side(options.get("shortcut"), "shortcut", start, names, scope),
            ]
            self._merge(options.get("merge", "add"), ends, names, scope)
        elif "branches" in options:
            branches = document.listed(options["branches"])
            ends = [self._side(branch, "branch", start, names, scope) for branch in branches]
            self._merge(options.get("merge", "cat"), ends, names, scope)

    def _side(
        self, items: Any, label: str, start: TensorId, names: Names, scope: Scope
    ) -> TensorId:
        if not document.listed(items):
            return start
        alone = label == "shortcut" and names.outer and names.prefix + label not in names.everywhere
        inner = self.open(
            label if alone else names.automatic(label), label, start, names, self.place
        )
        self.sequence(items, inner, scope, self.place)
        self.close(inner)
        return inner.last

    def _merge(self, text: Any, ends: Sequence[TensorId], names: Names, scope: Scope) -> None:
        if len(ends) < 2:
            raise SpecError("branches needs two or more lists of layers")
        entry = self._read(document.text(text, "merge"))
        for index, line in enumerate(entry.lines):
            self._line(line, entry, names, scope, None, None if index else ends)

    def _line(
        self,
        line: Line,
        entry: Entry,
        names: Names,
        scope: Scope,
        name: str | None = None,
        references: References = None,
    ) -> str:
        key = (id(line), id(entry.arguments)) if entry.arguments else id(line)
        template = self._templates.get(key)
        if template is None:
            template = Template(line, entry.arguments, self.definitions, scope)
            self._templates[key] = template
            self._dtype.add(template.layer, line.dtype, self.place)
        if (line.name and name) or (line.sources and references):
            raise SpecError("name or from is given twice")
        name = name or (name_of(line.name) if line.name else names.automatic(template.stem))
        layer, args = template.layer, template.arguments(scope)
        sources = self.sources(layer, references or line.sources, names)
        if template.definition is None:
            return self.add(
                name, layer, args, sources, names, self.place, entry.options.get("shares")
            )
        if "shares" in entry.options:
            raise SpecError("`shares` goes on a layer, not on a block")
        scope = dict(self.variables)
        for param in layer.params:
            given = args[param.name] if param.name in args else evaluate(param.default, scope)
            scope[param.name] = frozen(given)
        inner = self.open(name, layer.name, sources[0], names, self.place)
        inner.inputs.update(zip(template.definition.inputs, sources, strict=False))
        self.sequence(template.definition.layers, inner, scope, self.place)
        return self.close(inner)
