"""Keras models, which its torch backend makes torch modules. Only the user imports Keras."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from torch import nn

from convcalc.shapes import Shape

# Below functions of these names, Keras calls layers only to learn their shapes.
BUILDING = ("compute_output_spec", "_maybe_build", "build_wrapper")


def is_keras(module: object) -> bool:
    return "keras" in sys.modules and isinstance(module, sys.modules["keras"].Layer)


def is_symbolic(args: Sequence[Any]) -> bool:
    """Whether a call only joins layers into a model."""
    return "keras" in sys.modules and any(map(is_symbol, _flat(args)))


def is_symbol(value: object) -> bool:
    return type(value).__name__ == "KerasTensor"


def without_added(module: nn.Module, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A call's keywords, less the mode and the absent masks that Keras adds by itself."""
    if not is_keras(module):
        return kwargs
    given = ((name, value) for name, value in kwargs.items() if name != "training")
    return {name: value for name, value in given if any(x is not None for x in _flat(value))}


def _flat(value: Any) -> list[Any]:
    return list(sys.modules["keras"].tree.flatten(value))


def hides_call(frame: FrameType) -> bool:
    """Whether it is the one frame that Keras leaves of a layer's call in a traceback."""
    return frame.f_globals.get("__name__") == "keras.src.utils.traceback_utils"


def layers_of(model: Any) -> list[nn.Module]:
    return list(model._flatten_layers())


def declared_inputs(model: Any) -> Any:
    """What a model was built for, in the structure that it takes. None if it does not say."""
    if not is_keras(model):
        return None
    inputs = getattr(model, "inputs", None)
    return inputs[0] if inputs and len(inputs) == 1 else getattr(model, "input", None)


def as_input(symbol: Any) -> dict[str, Any]:
    """A `keras.Input`, as a spec gives it. An open batch is 1, and an open size leaves no shape."""
    batch, *sizes = symbol.shape
    return {"shape": None if None in sizes else [batch or 1, *sizes], "dtype": symbol.dtype}


def input_of_size(model: nn.Module, size: Shape) -> Shape | None:
    """Its declared input, with other sizes between the batch and the channels."""
    symbol = declared_inputs(model)
    if not is_symbol(symbol) or len(symbol.shape) < 3 or symbol.shape[-1] is None:
        return None
    return (1, *(size if size[1:] else size * (len(symbol.shape) - 2)), symbol.shape[-1])
