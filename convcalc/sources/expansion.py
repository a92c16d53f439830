"""Expanding entries, with their blocks, repeats and residuals, into a flat list of nodes."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from convcalc import layers, limits
from convcalc.errors import Place, SpecError, quoted
from convcalc.graph import INPUT, Block, Expectation, Node, Silence, Source
from convcalc.layers.declare import LayerType
from convcalc.sources import document
from convcalc.sources.blocks import Definition, identifier
from convcalc.sources.document import place_of
from convcalc.sources.entries import Entry, read_entry, references_of
from convcalc.sources.expectations import expectations_of
from convcalc.sources.expression import Expression, Scope, evaluate, frozen, names_in, value_of
from convcalc.sources.naming import Names
from convcalc.sources.oneline import Line, bound, lines_of
from convcalc.sources.settings import at, entries, flag_of


class Template(NamedTuple):
    """A line matched to its type. `values` holds its arguments for each setting of `variables`."""

    layer: LayerType
    definition: Definition | None
    stem: str
    arguments: Mapping[str, Expression]
    variables: Sequence[str]
    values: dict[Hashable, dict[str, Any]]


class Expander:
    def __init__(self, definitions: Mapping[str, Definition], variables: Scope) -> None:
        self.definitions, self.variables = definitions, variables
        self.nodes: list[Node] = []
        self.blocks: list[Block] = []
        self.expectations: list[Expectation] = []
        self.silences: list[Silence] = []
        self.top = Names(INPUT)
        self._entries: dict[Hashable, tuple[Any, Entry]] = {}
        self._templates: dict[Hashable, tuple[Any, Template]] = {}
        self._own_names: dict[int, tuple[Any, set[str]]] = {}
        self._steps = self._links = 0

    def sequence(self, items: Any, names: Names, scope: Scope, place: Place | None) -> None:
        listed = document.listed(items)
        if len(listed) > limits.LAYERS:
            raise _too_many(place_of(items, place))
        if not names.spoken_for:
            names.spoken_for = self._names_in(items, listed)
        for item in listed:
            where = place_of(item, place)
            try:
                key = item if isinstance(item, str) else id(item)
                if key not in self._entries:
                    self._entries[key] = item, read_entry(item, where)
                self._entry(self._entries[key][1], names, scope, where)
            except SpecError as error:
                raise (
                    error if error.place else SpecError(error.problem, where, error.fix)
                ) from None

    def _names_in(self, items: Any, listed: Sequence[Any]) -> set[str]:
        """The names that the user gave, which automatic ones must avoid."""
        if id(items) not in self._own_names:
            mappings = (item for item in listed if isinstance(item, dict))
            own = {item["name"] for item in mappings if isinstance(item.get("name"), str)}
            lines = (item for item in listed if isinstance(item, str) and "name=" in item)
            own.update(name for line in lines for name in re.findall(r"name=(\w+)", line))
            self._own_names[id(items)] = items, own
        return self._own_names[id(items)][1]

    def _step(self) -> None:
        self._steps += 1
        if len(self.nodes) > limits.LAYERS or self._steps > 2 * limits.LAYERS:
            raise _too_many(None)

    def _entry(self, entry: Entry, names: Names, scope: Scope, place: Place | None) -> None:
        options = entry.options
        if not options:
            for line in entry.lines:
                self._line(line, entry, None, None, names, scope, place)
            return
        name = _name_of(options["name"]) if "name" in options else None
        references = references_of(options["from"]) if "from" in options else None
        annotated = "expect" in options or "ignore" in options
        before = len(names.history)
        if "repeat" not in options and "for" not in options:
            made = self._once(entry, name, references, annotated, names, scope, place)
        elif name or annotated:
            label = entry.lines[0].type if len(entry.lines) == 1 else "block"
            with self._group(name, "block", label, names, names.last, place) as inner:
                inner.history = names.history[-2:]
                self._loop(entry, references, True, inner, scope, place)
            made = inner.prefix[:-1]
        else:
            self._loop(entry, references, False, names, scope, place)
            return
        if annotated and len(names.history) > before:
            self.expectations += expectations_of(options.get("expect"), scope, made, place)
            self.silences += silences_of(options.get("ignore"), made, place)

    def _loop(
        self,
        entry: Entry,
        references: Sequence[Any] | None,
        numbered: bool,
        names: Names,
        scope: Scope,
        place: Place | None,
    ) -> None:
        count, settings = _repetitions(entry.options, scope)
        start = len(self.nodes)
        for index in range(count):
            inner = {**scope, **{key: values[index] for key, values in settings.items()}}
            name = str(index) if numbered else None
            self._once(entry, name, references, False, names, inner, place)
            # One input feeds the first repetition only; a merge takes its inputs each time.
            references = references if references and len(references) > 1 else None
            if index == 0 and not settings and (len(self.nodes) - start) * count > limits.LAYERS:
                raise _too_many(None)

    def _once(
        self,
        entry: Entry,
        name: str | None,
        references: Sequence[Any] | None,
        whole: bool,
        names: Names,
        scope: Scope,
        place: Place | None,
    ) -> str | None:
        """Expand the entry once. Returns its full name, if it is one layer or one group."""
        self._step()
        options = entry.options
        if "if" in options and not flag_of(options["if"], scope, "if"):
            return None
        if len(entry.lines) == 1:
            return self._line(entry.lines[0], entry, name, references, names, scope, place)
        if references and len(references) > 1:
            raise SpecError("a group of layers reads one input, but `from` names several")
        start = names.resolve(references[0]) if references else names.last
        if not (name or whole or "layers" in options):
            names.last = start
            self._body(entry, names, scope, place)
            return None
        label = next((body for body in ("residual", "branches") if body in options), "block")
        with self._group(name, label, label, names, start, place) as inner:
            self._body(entry, inner, scope, place)
        return inner.prefix[:-1]

    def _body(self, entry: Entry, names: Names, scope: Scope, place: Place | None) -> None:
        options, start = entry.options, names.last
        for line in entry.lines:
            self._line(line, entry, None, None, names, scope, place)
        if "layers" in options:
            self.sequence(options["layers"], names, scope, place)
        ends = []
        if "residual" in options:
            self.sequence(options["residual"], names, scope, place)
            ends = [
                names.last,
                self._side(options.get("shortcut"), "shortcut", start, names, scope, place),
            ]
        for branch in document.listed(options.get("branches")):
            ends.append(self._side(branch, "branch", start, names, scope, place))
        if "residual" in options or "branches" in options:
            merge = options.get("merge", "add" if "residual" in options else "cat")
            if merge not in self._entries:
                self._entries[merge] = (
                    merge,
                    Entry(lines_of(document.text(merge, "merge")), {}, {}, place),
                )
            merging = self._entries[merge][1]
            self._line(merging.lines[0], merging, None, ends, names, scope, place)
            for line in merging.lines[1:]:
                self._line(line, merging, None, None, names, scope, place)

    def _side(
        self, items: Any, label: str, start: Source, names: Names, scope: Scope, place: Place | None
    ) -> Source:
        first = label == "shortcut" and names.outer and names.prefix + label not in names.everywhere
        if document.listed(items):
            with self._group(label if first else None, label, label, names, start, place) as inner:
                self.sequence(items, inner, scope, place)
            return inner.last
        return start

    @contextmanager
    def _group(
        self,
        name: str | None,
        stem: str,
        label: str,
        names: Names,
        start: Source,
        place: Place | None,
    ) -> Iterator[Names]:
        self._step()
        if names.depth >= limits.NESTING:
            fix = "does a block use itself, or hide the layer type of its name?"
            raise SpecError(
                f"blocks nest past the limit of {limits.NESTING}, as recursive ones do", fix=fix
            )
        full, index, first = (
            names.claim(name or names.automatic(stem)),
            len(self.blocks),
            len(self.nodes),
        )
        self.blocks.append(Block(full, label, range(0), start))
        inner = Names(start, names, full, index)
        yield inner
        nodes = range(first, len(self.nodes))
        self.blocks[index] = Block(full, label, nodes, inner.last, place, names.block)
        names.made(full, inner.last)

    def _line(
        self,
        line: Line,
        entry: Entry,
        name: str | None,
        references: Sequence[Any] | None,
        names: Names,
        scope: Scope,
        place: Place | None,
    ) -> str:
        template = self._template(line, entry, scope)
        if (line.name and name) or (line.sources and references):
            raise SpecError("name or from is given twice")
        name = name or (line.name and _name_of(line.name))
        sources = self._sources(template.layer, references or line.sources, names)
        args = _values(template, scope)
        if template.definition:
            return self._call(template, template.definition, args, name, sources, names, place)
        self._step()
        shares = (
            self._owner(entry.options["shares"], template.layer, names)
            if "shares" in entry.options
            else None
        )
        full = names.claim(name or names.automatic(template.stem))
        self.nodes.append(Node(full, template.layer, args, sources, place, names.block, shares))
        names.made(full, Source(len(self.nodes) - 1))
        return full

    def _owner(self, reference: Any, layer: LayerType, names: Names) -> int:
        index = names.resolve(reference).node
        if index < 0 or self.nodes[index].layer.rule is not layer.rule:
            raise SpecError(
                f"{quoted(reference)} is no {layer.name}, so its weights cannot be shared"
            )
        shared = self.nodes[index].shares
        return index if shared is None else shared

    def _sources(
        self, layer: LayerType, references: Sequence[Any] | None, names: Names
    ) -> tuple[Source, ...]:
        least, most = layer.inputs
        if references is None and least < 2:
            return (names.last,) * least
        sources = [r if isinstance(r, Source) else names.resolve(r) for r in references or ()]
        if len(sources) == 1 and least == 2:
            sources.insert(0, names.last)
        if not least <= len(sources) <= (len(sources) if most is None else most):
            wanted = (
                f"{least} or more inputs" if most is None else f"{least} input" + "s" * (least != 1)
            )
            fix = "name them, as in `from: [conv1, -1]` or add:from=conv1" if least > 1 else None
            raise SpecError(f"{layer.name} takes {wanted}, not {len(sources) or 1}", fix=fix)
        self._links += len(sources)
        if self._links > limits.LAYER_INPUTS:
            raise SpecError(f"past the limit of {limits.LAYER_INPUTS:,} inputs of merges")
        return tuple(sources)

    def _call(
        self,
        template: Template,
        definition: Definition,
        args: Mapping[str, Any],
        name: str | None,
        sources: Sequence[Source],
        names: Names,
        place: Place | None,
    ) -> str:
        scope = {**self.variables}
        for param in template.layer.params:
            scope[param.name] = frozen(
                args[param.name] if param.name in args else evaluate(param.default, scope)
            )
        with self._group(
            name, template.stem, template.layer.name, names, sources[0], place
        ) as inner:
            inner.inputs.update(zip(definition.inputs, sources, strict=False))
            self.sequence(definition.layers, inner, scope, place)
        return inner.prefix[:-1]

    def _template(self, line: Line, entry: Entry, scope: Scope) -> Template:
        key = (id(line), id(entry.arguments) if entry.arguments else None)
        if key not in self._templates:
            definition = self.definitions.get(layers.folded(line.type))
            own = tuple(block.signature.name for block in self.definitions.values())
            layer = definition.signature if definition else layers.find(line.type, own)
            arguments = bound(layer, line, entry.arguments, scope)
            used = sorted({name for value in arguments.values() for name in names_in(value)})
            stem = layer.name if definition else re.sub(r"^lazy|[123]d$", "", layer.name.lower())
            self._templates[key] = entry, Template(layer, definition, stem, arguments, used, {})
        return self._templates[key][1]


def _values(template: Template, scope: Scope) -> dict[str, Any]:
    # By repr, because 1, 1.0 and True are equal and torch tells them apart.
    key = tuple([repr(scope.get(name, ...)) for name in template.variables])
    if key not in template.values:
        values = {}
        for param in template.layer.params:
            if param.name in template.arguments:
                value = evaluate(template.arguments[param.name], scope, param.kind.words)
                single = param.variadic and not isinstance(value, list | tuple)
                values[param.name] = (value,) if single else value
        template.values[key] = values
    return template.values[key]


def _too_many(place: Place | None) -> SpecError:
    return SpecError(f"this expands past the limit of {limits.LAYERS:,} layers", place)


def _name_of(value: Any) -> str:
    name = document.text(value, "a name").strip()
    if len(name) > limits.NAME_LENGTH or not name:
        raise SpecError(f"a name must have 1 to {limits.NAME_LENGTH} characters", place_of(value))
    return name


def _repetitions(options: Mapping[str, Any], scope: Scope) -> tuple[int, dict[str, Sequence[Any]]]:
    """How often an entry repeats, and each loop variable's values."""
    if "repeat" in options and "for" in options:
        raise SpecError("an entry takes repeat or for, not both", fix="nest one inside `layers`")
    loop = options.get("for", options.get("repeat"))
    with at(place_of(loop)):
        if not isinstance(loop, Mapping) or not loop:
            count = value_of(loop, scope) if "repeat" in options else None
            if type(count) is not int or count < 0:
                fix = "write `repeat: 3`, or `for: {d: [1, 2, 4]}`"
                raise SpecError(f"cannot repeat over {quoted(loop)}", fix=fix)
            if count > limits.LAYERS:
                raise _too_many(None)
            return count, {}
        settings = {
            identifier(key, "a variable"): value_of(values, scope) for key, values in loop.items()
        }
        lengths = {
            len(values) if isinstance(values, tuple) else None for values in settings.values()
        }
        if len(lengths) > 1 or (count := lengths.pop()) is None:
            raise SpecError("each variable of `for` needs a list, and all of one length")
        return count, settings


def silences_of(value: Any, layer: str | None, place: Place | None) -> list[Silence]:
    codes = entries(value) or document.listed(value)
    return [
        Silence(document.text(code, "ignore", place), layer, place_of(code, place))
        for code in codes
    ]
