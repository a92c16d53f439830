"""A network's inputs, from what its spec declares and what a request changes about them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from convcalc import limits
from convcalc.errors import LimitError, SpecError, quoted, unknown
from convcalc.graph import Input
from convcalc.readers.origin import Overrides
from convcalc.readers.spec import document, settings
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.dtypes import dtype_of
from convcalc.readers.spec.expression import Scope

INPUT_KEYS = ("shape", "dtype", "layout", "rate")


def inputs_of(
    spec: Mapping[str, Any], request: Overrides, scope: Scope, parameters: Sequence[str] | None
) -> tuple[list[Input], int]:
    """The inputs, and the index of the one that field figures are with respect to.

    `parameters` are the names of a model's positional parameters, or None for a spec's layers.
    """
    inputs = _Inputs(scope, parameters)
    inputs.give(declared(spec))
    # A model may take more than its contract lists; a spec's layers read no more than it declares.
    inputs.can_add = parameters is not None or not inputs.found
    inputs.give(request.input)
    inputs.found = inputs.found or [inputs.positional(0)]

    wrt = inputs.index(spec["wrt"]) if "wrt" in spec else 0
    inputs.describe(spec.get("layout"), spec.get("rate"), wrt)
    wrt = wrt if request.wrt is None else inputs.index(request.wrt)
    inputs.describe(request.layout, request.rate, wrt)

    if isinstance(request.input, list | tuple) and _are_ready(request.input):
        return list(request.input), wrt
    if len(inputs.found) == 1 and parameters and not inputs.found[0].by_name:
        return [inputs.found[0]._replace(name="input")], wrt
    return inputs.found, wrt


def declared(fields: Mapping[str, Any]) -> Any:
    """The `input` or the `inputs` of a spec or a case, as `Overrides.input` takes them."""
    if "inputs" not in fields:
        return {0: fields["input"]} if "input" in fields else None
    several, place = fields["inputs"], place_of(fields["inputs"])
    if "input" in fields:
        raise SpecError("give `input` or `inputs`, not both", place)
    if not (several and (isinstance(several, Mapping) or _lists_inputs(several))):
        fix = "write `inputs: {wave: [N, 1, 64], mel: [N, 5, 16]}`, or `input:` for a single one"
        raise SpecError("inputs must map each name to a shape", place, fix)
    return several


def index_of(key: Any, inputs: Sequence[Input]) -> int:
    """Which input a name, or a position from 0, stands for."""
    names, place = [one.name for one in inputs], place_of(key)
    key = document.text(key, "the name of an input")
    if key in names:
        return names.index(key)
    if key in map(str, range(len(names))):
        return int(key)
    raise unknown("input", key, names, place)


def _is_absent(value: Any) -> bool:
    """In a file, `mask:` with no shape declares an input whose shape the request gives."""
    return value is None or (isinstance(value, document.Text) and document.is_empty(value))


def _are_ready(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(one, Input) for one in values)


def _lists_inputs(value: Any) -> bool:
    """Whether it is a list of inputs, and not the list of one input's sizes."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return any(
        isinstance(one, list | tuple | Mapping) or settings.is_tensor(one) for one in value
    ) or all(isinstance(one, str) and settings.entries(one.partition(":")[0]) for one in value)


def _by_key(value: Any) -> Mapping[Any, Any]:
    """Each input under its name, or else under its position."""
    if isinstance(value, Mapping):
        return value
    return {} if value is None else dict(enumerate(value if _lists_inputs(value) else [value]))


class _Inputs:
    """The inputs so far. What is given later changes them, or adds to them."""

    def __init__(self, scope: Scope, parameters: Sequence[str] | None) -> None:
        self.scope, self.parameters = scope, parameters
        self.found: list[Input] = []
        self.can_add = True

    def positional(self, position: int) -> Input:
        if position < len(self.parameters or ()):
            return Input((self.parameters or ())[position])
        return Input(f"input{position + 1}" if position else "input")

    def index(self, key: Any) -> int:
        if key == "input" and all(one.name != key for one in self.found):
            return 0
        return index_of(key, self.found)

    def give(self, value: Any) -> None:
        given, seen = _by_key(value), set()
        if len(given) > limits.INPUTS:
            raise LimitError(f"past the limit of {limits.INPUTS} inputs", place_of(value))
        for key, one in given.items():
            with settings.at(place_of(key, place_of(one))):
                index = self._slot(key)
                if index in seen:
                    raise SpecError(f"the input {self.found[index].name} is given twice")
            seen.add(index)
            self.found[index] = self._changed(self.found[index], one)

    def describe(self, layout: Any, rate: Any, usual: int) -> None:
        """Each is a mapping by input, or one value for the input at `usual`."""
        for what, value in (("layout", layout), ("rate", rate)):
            if value is not None:
                for key, one in value.items() if isinstance(value, Mapping) else [(usual, value)]:
                    index = self.index(key)
                    self.found[index] = self._changed(self.found[index], {what: one})

    def _slot(self, key: Any) -> int:
        """The index of the input that a name or a position stands for, which is added if new."""
        count, names = len(self.found), [one.name for one in self.found]
        if type(key) is int and 0 <= key < count:
            return key
        if key in names:
            return names.index(key)
        if type(key) is int:
            if key != count or not self.can_add:
                raise SpecError(
                    f"there is no input number {key + 1}", fix=f"the inputs are {', '.join(names)}"
                )
            new = self.positional(key)
            if new.name in names:
                raise SpecError(f"the input {new.name} is given twice")
        elif not self.can_add:
            raise unknown("input", key, names)
        elif isinstance(key, str) and key.isidentifier() and len(key) <= limits.NAME_LENGTH:
            new = Input(str(key), by_name=self.parameters is not None)
        else:
            fix = "use letters, digits and _"
            raise SpecError(f"{quoted(key)} cannot be the name of an input", fix=fix)
        self.found.append(new)
        return count

    def _changed(self, old: Input, value: Any) -> Input:
        """`value` is a shape, a mapping with INPUT_KEYS, an example tensor or a ready input."""
        if isinstance(value, Input):
            return old if value.name == "input" else value
        # A torch tensor is kept as an example. A numpy array gives only its shape.
        if settings.is_tensor(value) and hasattr(value, "requires_grad"):
            shape = settings.shape_of(value, {}, old.name)
            return old._replace(shape=shape, dtype=dtype_of(str(value.dtype)), example=value)
        fields = {"shape": value}
        if isinstance(value, Mapping):
            fields = document.keyed(value, INPUT_KEYS, "key of an input")
        given = {key: one for key, one in fields.items() if not _is_absent(one)}
        if "shape" in given:
            text = given["shape"]
            with settings.at(place_of(text), old.name):
                if isinstance(text, str) and (marked := settings.DTYPE_MARK.fullmatch(text)):
                    text, old = marked[1], old._replace(dtype=dtype_of(marked[2]))
                old = old._replace(shape=settings.sizes_of(text, self.scope), example=None)
        if "dtype" in given:
            old = old._replace(dtype=dtype_of(given["dtype"]))
        if "layout" in given:
            old = old._replace(layout=settings.layout_of(given["layout"]))
        if "rate" in given:
            old = old._replace(rate=settings.rate_of(given["rate"], self.scope))
        return old
