"""The shapes of a file's inputs, from what it declares and what a request says."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx

from convcalc.errors import NoInput, Place, SpecError
from convcalc.graph import Input
from convcalc.readers.onnx.file import File
from convcalc.readers.onnx.inference import sizes_of
from convcalc.readers.onnx.naming import word
from convcalc.shapes import Dim, Shape, shape_text

# What a first axis is called if it is the batch, or if an exporter made its name up.
_PLAIN = re.compile(r"(axis_)?(n|b|bs|none|\d*)|s\d+|unk_+\d+|.*dynamic.*", re.IGNORECASE)


class Declared(NamedTuple):
    """An input as the file has it."""

    name: str
    key: str  # the name that a request knows it by
    dtype: int
    sizes: Sequence[int | str] | None  # as `sizes_of` gives them, with names that `--set` takes

    def is_batch(self, axis: int) -> bool:
        names = [str(size).lower() for size in self.sizes or ()]
        if any("batch" in name for name in names):
            return "batch" in names[axis]
        return axis == 0 and len(names) > 1 and bool(_PLAIN.fullmatch(names[0]))

    def open_axes(self) -> list[int]:
        """Those without a size, but for the batch."""
        sizes = enumerate(self.sizes or ())
        return [axis for axis, size in sizes if isinstance(size, str) and not self.is_batch(axis)]

    def takes(self, shape: Shape) -> bool:
        if self.sizes is None:
            return True
        pairs = zip(self.sizes, shape, strict=False)
        return len(shape) == len(self.sizes) and all(
            isinstance(a, str) or a in (b, 0) for a, b in pairs
        )

    def text(self) -> str:
        return shape_text(size or "?" for size in self.sizes or ())


def variable(name: str) -> str:
    """The name of an axis, as `--set` takes it. N is not one, since it is the free batch."""
    name = word(name)
    return name if name.isidentifier() and name != "N" else f"axis_{name}" if name else ""


def axes_of(kind: onnx.TypeProto) -> list[int | str] | None:
    sizes = sizes_of(kind)
    return sizes and [variable(size) if isinstance(size, str) else size for size in sizes]


def declared_inputs(file: File, place: Place) -> list[Declared]:
    """Old files list their weights as inputs too."""
    found: list[Declared] = []
    for one in file.model.graph.input:
        if one.name in file.initializers:
            continue
        if not one.type.tensor_type.elem_type:
            raise SpecError(f"its input {word(one.name)} is not a tensor", place)
        if one.type.tensor_type.elem_type not in onnx.TensorProto.DataType.values():
            raise SpecError(f"it is damaged: its input {word(one.name)} has no known type", place)
        key = word(one.name)
        if not key.isidentifier() or key in (other.key for other in found):
            key = f"input{len(found) + 1}"
        found.append(Declared(one.name, key, one.type.tensor_type.elem_type, axes_of(one.type)))
    if not found:
        raise SpecError("the model has no input", place)
    return found


def named_sizes(declared: Sequence[Declared], inputs: Sequence[Input]) -> dict[str, Dim]:
    """The size that the inputs give to each named axis."""
    return {
        name: size
        for one, given in zip(declared, inputs, strict=True)
        for name, size in zip(one.sizes or (), given.shape or (), strict=False)
        if isinstance(name, str) and name
    }


def all_completed(
    declared: Sequence[Declared],
    inputs: Sequence[Input],
    variables: Mapping[str, Dim],
    sizes: Mapping[int, Shape],
    place: Place,
) -> list[Input]:
    """`sizes` has those of some inputs, by index. The others follow the axes that they share."""
    inputs, named = list(inputs), {**variables, **named_sizes(declared, inputs)}
    for index, size in sizes.items():
        inputs[index] = _completed(declared[index], inputs[index], named, size, place)
    named |= named_sizes(declared, inputs)
    if any(one.sized for one in inputs):
        for index in sizes:
            if not declared[index].open_axes():
                problem = f"the input {declared[index].key} has no open axis for a size"
                raise SpecError(problem, place, "give whole shapes with -i")
    pairs = zip(declared, inputs, strict=True)
    return [_completed(own, one, named, None, place) for own, one in pairs]


def _completed(
    one: Declared, given: Input, named: Mapping[str, Dim], size: Shape | None, place: Place
) -> Input:
    """An open axis takes its size from `named`, or else from `size`. An open batch is 1."""
    if given.shape is not None:
        return given
    if one.sizes is None or 0 in one.sizes:
        raise NoInput(
            f"the file gives {one.key} no usable shape", place, f"give -i {one.key}=SHAPE"
        )
    shape = [named.get(dim, 1) if isinstance(dim, str) else dim for dim in one.sizes]
    axes = [axis for axis in one.open_axes() if one.sizes[axis] not in named]
    least = len(axes) if 0 in axes else 1  # a first axis may be a batch by another name
    if axes and (size is None or len(size) not in (least, len(axes))):
        names = [one.sizes[axis] for axis in axes]
        example = ",".join("256" if axis in axes else str(n) for axis, n in enumerate(shape))
        by_name = "".join(f" --set {name}=256" for name in dict.fromkeys(names))
        made_up = any(_PLAIN.fullmatch(str(name)) for name in names)
        by_size = "--size 256 or " * (least == 1)
        raise NoInput(
            f"the input {one.key} is {one.text()}, which leaves its size open",
            place,
            f"give one, as in {by_size}-i {one.key}={example}" + f" or{by_name}" * (not made_up),
        )
    for index, axis in enumerate(axes):
        shape[axis] = (size or ())[index % len(size or ())]
    return given._replace(shape=tuple(shape), sized=bool(axes))
