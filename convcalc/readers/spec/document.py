"""YAML as a tree of text, lists and mappings that remember their place.

No scalar is converted here, so that `032` never becomes octal and no tag ever builds an object.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from convcalc import limits
from convcalc.collector import uncollected
from convcalc.errors import LimitError, Place, SpecError, quoted, unknown
from convcalc.layers import folded
from convcalc.readers.spec.expression import refuse_thousands

_STRAYS = {
    rb"^\s*//": ("a // comment", "start a comment with #"),
    b"\t": ("a tab", "indent with spaces"),
    "\N{NO-BREAK SPACE}".encode(): ("a no-break space", "type a plain space in its place"),
    b"```": ("a Markdown fence", "remove the lines that start with ```"),
}
_NOTHING = ("", "~", "null", "none")
_SURROGATE_PAIR = rb"\\(?:\\|u((?i:d[89ab][0-9a-f]{2}))\\u((?i:d[c-f][0-9a-f]{2})))"
# Is given the document's first key or first item, and whether it is a key, as soon as that is read.
CheckStart = Callable[[Any, bool], None]


class Text(str):
    """A scalar from a file or an option. `Items` and `Fields` are a list and a mapping."""

    __slots__ = ("place",)
    place: Place


class Items(list[Any]):
    place: Place


class Fields(dict[Any, Any]):
    place: Place


def placed(text: str, place: Place) -> Text:
    """Text from the command line, with the option that it came from for its place."""
    made = Text(text)
    made.place = place
    return made


def place_of(value: object, otherwise: Place | None = None) -> Place | None:
    """Values from Python, not from a file, have none."""
    return getattr(value, "place", otherwise)


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in _NOTHING)


def mapping(value: Any, what: str, place: Place | None = None) -> Mapping[Any, Any]:
    if is_empty(value):
        return {}
    if not isinstance(value, Mapping):
        raise SpecError(f"{what} must be a mapping of `key: value`", place_of(value, place))
    return value


def text(value: Any, what: str, place: Place | None = None) -> str:
    if not isinstance(value, str | int) or value == "":
        raise SpecError(f"{what} must be a word or a line of text", place_of(value, place))
    return str(value)


def listed(value: Any) -> list[Any] | tuple[Any, ...]:
    """One value stands for a list of one."""
    return value if isinstance(value, list | tuple) else [] if is_empty(value) else [value]


def keyed(fields: Mapping[Any, Any], known: Iterable[str], what: str) -> dict[str, Any]:
    """The mapping under its keys' proper spellings. Every key must be known, and given once."""
    spelling = {folded(name): name for name in known}
    found: dict[str, Any] = {}
    for key, value in fields.items():
        name = spelling.get(folded(str(key)))
        if name is None:
            raise unknown(what, key, spelling.values(), place_of(key))
        if name in found:
            raise SpecError(f"{name} is given twice", place_of(key), "remove one")
        found[name] = value
    return found


@uncollected()
def load(data: bytes, file: str, check_start: CheckStart | None = None) -> Any:
    """The file's one document; None if it is empty."""
    import yaml

    # Every value needs one of these, and counting them is far quicker than parsing.
    if sum(map(data.count, b",:-[{\n")) > limits.YAML_SEPARATORS:
        limit = f"{limits.YAML_SEPARATORS:,} commas, colons, dashes, brackets and line ends"
        raise LimitError(f"past the limit of {limit}", Place(file))
    data = re.sub(_SURROGATE_PAIR, _as_one_escape, data)
    try:
        return _TreeBuilder(file, check_start).build(yaml.parse(data, yaml.CBaseLoader))
    except yaml.reader.ReaderError as error:
        raise SpecError(
            f"not text at byte {error.position}: {error.reason}", Place(file), "save it as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _malformed(error, data, file) from None


def _as_one_escape(pair: re.Match[bytes]) -> bytes:
    """JSON writes an emoji as two escapes, and YAML takes only one."""
    if not pair[1]:
        return pair[0]
    return b"\\U%08x" % ord(bytes.fromhex((pair[1] + pair[2]).decode()).decode("utf-16-be"))


def _malformed(error: Any, data: bytes, file: str) -> SpecError:
    mark, problem = error.problem_mark, " ".join(filter(None, [error.context, error.problem]))
    place = Place(file, mark.line + 1, mark.column + 1)
    if "nesting depth" in problem:
        return too_deep(place)
    # The parser often stumbles a line after the cause.
    lines = data.replace(b"\0", b"").splitlines()
    for number in (mark.line, mark.line - 1, 0):
        for stray, (name, fix) in _STRAYS.items():
            if re.search(stray, b"".join(lines[number : number + 1])):
                where = place if number == mark.line else Place(file, number + 1)
                return SpecError(f"{name}, which YAML does not allow here", where, fix)
    advice = (
        'quote a value that starts with >, as in rf: ">= 7"' if "block scalar" in problem else None
    )
    return SpecError(f"not valid YAML: {problem}", place, advice)


class _TreeBuilder:
    """Builds from parser events, so that depth and size are checked before they cost anything."""

    # yaml.dump writes tuples with this tag.
    TAGS = frozenset(
        f"tag:yaml.org,2002:{name}"
        for name in ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
    )

    def __init__(self, file: str, check_start: CheckStart | None) -> None:
        self.file, self.check_start = file, check_start
        self.anchors: dict[str, Any] = {}
        self.merged = 0

    def build(self, events: Iterable[Any]) -> Any:
        values = Items()
        values.place = Place(self.file)
        open_ones: list[tuple[Items, Any]] = []
        inline = False
        comma_at = plain_end = -2
        for event in events:
            kind, mark = type(event).__name__, event.start_mark
            value: Any
            if kind == "ScalarEvent":
                value = Text(event.value)
                value.place = Place(self.file, mark.line + 1, mark.column + 1)
                if inline and not event.style:
                    if mark.index == comma_at + 1 or value.count("(") > value.count(")"):
                        raise _split_call(values[-1] if mark.index == comma_at + 1 else value)
                    comma_at = event.end_mark.index if ":" in value else -2
                    if mark.index == plain_end + 1 and value[:1] == "0" and values:
                        _refuse_split_number(values[-1], value)
                    plain_end = event.end_mark.index
            elif kind in ("SequenceEndEvent", "MappingEndEvent"):
                value, (values, event) = values, open_ones.pop()
                value = self._fields(value) if kind == "MappingEndEvent" else value
                inline, comma_at = bool(open_ones and open_ones[-1][1].flow_style), -2
            else:
                place = Place(self.file, mark.line + 1, mark.column + 1)
                if kind in ("SequenceStartEvent", "MappingStartEvent"):
                    open_ones.append((values, event))
                    values, inline, comma_at = Items(), event.flow_style, -2
                    values.place = place
                    if len(open_ones) > limits.NESTING:
                        raise too_deep(place)
                elif kind == "AliasEvent":
                    if event.anchor not in self.anchors:
                        raise SpecError(f"*{event.anchor} names no finished anchor above it", place)
                    values.append(self.anchors[event.anchor])
                elif kind == "DocumentStartEvent" and values and is_empty(values[0]):
                    values.clear()
                continue
            if len(values) > limits.LAYERS:
                raise LimitError(f"past the limit of {limits.LAYERS:,} entries", values.place)
            if event.tag and event.tag not in self.TAGS:
                fix = "remove it, or quote a value that starts with !"
                raise SpecError(f"a spec takes no YAML tag: {quoted(event.tag)}", value.place, fix)
            if event.anchor:
                self.anchors[event.anchor] = value
            if self.check_start and not values and len(open_ones) == 1:
                self.check_start(value, type(open_ones[0][1]).__name__ == "MappingStartEvent")
            values.append(value)
        documents = [document for document in values if document != ""]
        if len(documents) > 1:
            fix = "give each network a file of its own, or use `cases`"
            raise SpecError("several YAML documents in one file", documents[1].place, fix)
        return documents[0] if documents else None

    def _fields(self, flat: Items) -> Fields:
        fields = Fields()
        fields.place = flat.place
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            if not isinstance(key, str):
                raise SpecError("a key must be a word, not a list or a mapping", key.place)
            if key in fields:
                raise SpecError(f"duplicate key {quoted(key)}", place_of(key), "remove one")
            fields[key] = value
        for defaults in listed(fields.pop("<<", None)):
            self.merged += len(mapping(defaults, "what << merges"))
            if self.merged > limits.YAML_SEPARATORS:
                raise LimitError(
                    f"past the limit of {limits.YAML_SEPARATORS:,} merged keys", flat.place
                )
            for key, value in mapping(defaults, "what << merges").items():
                fields.setdefault(key, value)
        return fields


def too_deep(place: Place) -> SpecError:
    return LimitError(f"nested past the limit of {limits.NESTING} levels", place)


def _refuse_split_number(start: Text, rest: Text) -> None:
    try:
        refuse_thousands(f"{start},{rest}")
    except SpecError as error:
        raise error.at(place_of(start)) from None


def _split_call(start: Text) -> SpecError:
    return SpecError(
        f"the commas inside [...] or {{...}} split this call after {quoted(start)}",
        start.place,
        "put quotes around it, or write each layer on a line of its own",
    )
