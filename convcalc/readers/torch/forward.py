"""How a model's `forward` is called: the inputs that it gets, and the names of its outputs."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass
from inspect import Parameter
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from convcalc.errors import SpecError, unknown
from convcalc.graph import Graph
from convcalc.readers.torch import devices, keras_models
from convcalc.readers.torch.state import is_helper
from convcalc.shapes import Shape, batch_of_one, for_each_position

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
POSITIONAL = "*"  # in a graph's `forward`, all arguments by position, where they have no names
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


@dataclass
class Slot:
    """Where an input goes inside an argument, as in `model({"image": x})`."""

    name: str


def replaced(change: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """An argument with each item changed, given its path. Lists, tuples and mappings are opened."""
    if isinstance(value, Mapping):
        parts = {key: replaced(change, item, f"{path}_{key}") for key, item in value.items()}
        return parts if any(parts[key] is not value[key] for key in parts) else value
    if isinstance(value, tuple | list):
        items = [replaced(change, item, f"{path}_{index}") for index, item in enumerate(value)]
        return (
            getattr(value, "_make", type(value))(items) if any(map(is_not, items, value)) else value
        )
    return change(path, value)


def slots_in(value: Any) -> list[str]:
    items: list[Any] = []
    replaced(lambda path, item: items.append(item), value)
    return [item.name for item in items if isinstance(item, Slot)]


def _signature(model: nn.Module) -> inspect.Signature:
    """TorchScript's `forward` shows none, and checks its arguments itself."""
    known = inspect.ismethod(model.forward) or inspect.isfunction(model.forward)
    return inspect.signature(model.forward) if known else _ANYTHING


def positional_names(model: nn.Module) -> list[str]:
    return [p.name for p in _signature(model).parameters.values() if p.kind in _POSITIONAL]


def arguments(
    model: nn.Module, settings: Graph, tensors: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Inputs without a name fill, in order, the parameters that nothing else names."""
    pairs = list(zip(settings.inputs, tensors, strict=True))
    unnamed = [tensor for one, tensor in pairs if not one.by_name]
    named = {one.name: tensor for one, tensor in pairs if one.by_name}

    def filled(path: str, item: Any) -> Any:
        return named.pop(item.name) if isinstance(item, Slot) else item

    kwargs = {key: replaced(filled, value) for key, value in settings.forward.items()} | named
    if settings.train and keras_models.is_keras(model):  # it pays no heed to `train()`
        kwargs["training"] = True
    args = list(kwargs.pop(POSITIONAL, ()))
    for name in positional_names(model):
        if unnamed:
            args.append(kwargs.pop(name) if name in kwargs else unnamed.pop(0))
    return args + unnamed, kwargs


def check_arguments(model: nn.Module, settings: Graph) -> None:
    """Raises SpecError, with the options to change, if `forward` cannot be called with these."""
    name, signature = type(model).__name__, _signature(model)
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        raise SpecError(f"{name} has no forward", fix="name the module that runs the network")
    args, kwargs = arguments(model, settings, settings.inputs)
    names = [p.name for p in signature.parameters.values() if p.kind not in _VARIADIC]
    try:
        signature.bind_partial(*args, **kwargs)
    except TypeError as error:
        if strange := [key for key in kwargs if key not in names]:
            raise unknown(f"argument of {name}.forward", strange[0], names) from None
        fix = f"it takes {', '.join(names) or 'nothing'}"
        raise SpecError(f"cannot call {name}.forward: {error}", fix=fix) from None
    if missing := _missing(model, settings):
        raise SpecError(
            f"{name}.forward also needs {', '.join(p.name for p in missing)}",
            fix=f"add {' '.join(map(_option_for, missing))}"
            " (-i NAME=SHAPE gives a tensor, and --forward NAME=VALUE anything else)",
        )


def _missing(model: nn.Module, settings: Graph, default: Any = Parameter.empty) -> list[Parameter]:
    args, kwargs = arguments(model, settings, settings.inputs)
    given = {*positional_names(model)[: len(args)], *kwargs}
    own = (p for p in _signature(model).parameters.values() if p.kind not in _VARIADIC)
    return [p for p in own if p.default is default and p.name not in given]


def left_none(model: nn.Module, settings: Graph) -> list[str]:
    return [p.name for p in _missing(model, settings, default=None)]


def fix_for(message: str, left_none: list[str]) -> str | None:
    """For an error that speaks of None, or of an argument that was left None."""
    words = set(re.findall(r"\w+", message))
    if not left_none or words.isdisjoint(("None", "NoneType", *left_none)):
        return None
    return (
        f"forward was not given {', '.join(left_none)}: add what it needs,"
        " with -i NAME=SHAPE for a tensor or --forward NAME=VALUE for anything else"
    )


def missing_inputs(model: nn.Module, settings: Graph) -> list[str]:
    return [p.name for p in _missing(model, settings) if not _is_plain(p)]


def _is_plain(parameter: Parameter) -> bool:
    return any(parameter.annotation in (kind, kind.__name__) for kind in (int, float, bool, str))


def _option_for(p: Parameter) -> str:
    return f"--forward {p.name}=VALUE" if _is_plain(p) else f"-i {p.name}=SHAPE"


def input_values(
    shape: Sequence[int], dtype: torch.dtype, example: Tensor | None, is_ids: bool, again: bool
) -> Tensor:
    """For a run on real values. `again` asks for unlike ones, though given integers stay."""
    floats = dtype.is_floating_point or dtype.is_complex
    if example is not None and example.shape == shape and not (floats and again):
        return example.detach()
    x = torch.rand(shape)
    if floats:
        return (x > 0.5) * torch.randn_like(x) if again else x
    if is_ids:  # 0 is in any table
        return (x > 0.5) * again
    if len(shape) < 2:  # lengths or steps
        return x.fill_(1 + again)
    return x >= 0.5 * again  # a mask, which at first hides nothing


def call(settings: Graph, model: nn.Module, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Runs the model on one tensor for each input, and gives its outputs by name."""
    args, kwargs = arguments(model, settings, tensors)
    with devices.if_ever_needed():
        return named_tensors(model(*args, **kwargs))


def named_tensors(returned: Any) -> dict[str, Tensor]:
    """Each tensor in what a module returned, by its index or key. Dots join nested ones."""
    if isinstance(returned, Tensor):
        return {"0": returned}
    named: dict[str, Tensor] = {}
    for name, item in _items_below(returned, "", set()):
        if isinstance(item, Tensor):
            while name in named:  # as for the keys 0 and "0"
                name += "_"
            named[name] = item
    return named


def refuse_hidden_outputs(returned: Any) -> None:
    """A set has no order, and a generator would compute its tensors after the run."""
    for item in (returned, *(item for _, item in _items_below(returned, "", set()))):
        members = item if isinstance(item, Set) else ()
        if isinstance(item, Iterator) or any(isinstance(one, Tensor) for one in members):
            problem = f"forward returned a {type(item).__name__}, whose tensors cannot be listed"
            raise SpecError(problem, fix="return a list, a tuple or a dictionary")


def _items_below(value: Any, prefix: str, around: set[int]) -> Iterator[tuple[str, Any]]:
    for key, item in _members(value):
        yield f"{prefix}{key}", item
        if not isinstance(item, Tensor) and id(item) not in around:
            yield from _items_below(item, f"{prefix}{key}.", around | {id(value)})


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list | deque | ValuesView):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if hasattr(value, "__dataclass_fields__"):
        return [(name, getattr(value, name, None)) for name in value.__dataclass_fields__]
    if is_helper(value) and not isinstance(value, nn.Module):  # such as a cache or a distribution
        return [(name, item) for name, item in vars(value).items() if not name.startswith("_")]
    return []


_WIDTHS = ("in_channels", "num_features", "input_size", "embed_dim", "in_features")
_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def inputs_of_size(model: nn.Module, size: Shape, layout: str | None) -> list[Shape]:
    """What `--size` may mean, likeliest first: a batch of one, with the first layer's channels."""
    if shape := keras_models.input_of_size(model, size):
        return [shape]
    first = next((m for m in model.modules() if _width(m) or isinstance(m, nn.Embedding)), model)
    if layout:
        return [batch_of_one(layout, _width(first) or 1, for_each_position(size, layout))]
    kernels = (m.kernel_size for m in model.modules() if isinstance(m, _CONVOLUTIONS))
    size = size * len(next(kernels, (1,))) if len(size) == 1 else size
    patterns = ["NC{}", "N{}C", "N{}"]
    if isinstance(first, nn.Embedding):
        patterns = ["N{}"]
    elif not getattr(first, "batch_first", True):
        patterns = ["{}NC", *patterns]
    elif isinstance(first, nn.Linear | nn.RNNBase | nn.MultiheadAttention):
        patterns = ["N{}C", "NC{}", "N{}"]
    return [
        batch_of_one(pattern.format("P" * len(size)), channels, size)
        for channels in dict.fromkeys((_width(first) or 1, 1))
        for pattern in patterns
    ]


def _width(module: nn.Module) -> int | None:
    """The channels that a layer with weights of its own expects."""
    if next(module.parameters(recurse=False), None) is None and not is_parametrized(module):
        return None
    widths = (getattr(module, name, None) for name in _WIDTHS)
    return next((width for width in widths if type(width) is int and width), None)
