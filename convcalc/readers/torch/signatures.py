"""What torch declares about each of its operations, and one call of one."""

from __future__ import annotations

import inspect
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convcalc.readers.torch import internals
from convcalc.readers.torch.ghosts import tensors_in

Named = SimpleNamespace


class Signature(NamedTuple):
    name: str  # without the underscore of an in-place form; with its library if not torch's own
    overload: str
    arguments: tuple[str, ...]  # the first is always called self
    defaults: dict[str, Any]
    written: tuple[str, ...]
    results: int
    aliases: bool  # the result may share memory with the first argument
    composite: bool  # torch defines it by other operations
    pointwise: bool
    tags: frozenset[torch.Tag] = frozenset()


class Call(NamedTuple):
    op: Any
    sig: Signature
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: Named  # every argument but out=, with the defaults
    tensors: list[Tensor]  # among those
    targets: list[Tensor]  # what it writes to

    @property
    def statistics(self) -> list[Tensor]:
        """A norm may write to these too, though torch does not declare it."""
        names = ("running_mean", "running_var")
        return list(tensors_in([getattr(self.named, name, None) for name in names]))


def call_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return _call(op, _signature_of(op), args, kwargs)


def _call(op: Any, sig: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    given = sig.defaults | dict(zip(sig.arguments, args, strict=False)) | kwargs
    targets = list(tensors_in([given[name] for name in sig.written]))
    named = {
        name: given[name] for name in sig.arguments if name not in kwargs or name not in sig.written
    }
    return Call(op, sig, args, kwargs, Named(**named), list(tensors_in([*named.values()])), targets)


@cache
def _signature_of(op: Any) -> Signature:
    schema = internals.schema_of(op)
    names = [argument.name for argument in schema.arguments]
    if names and not schema.arguments[0].kwarg_only:
        names = ["self", *("input" if name == "self" else name for name in names[1:])]
    arguments = dict(zip(names, schema.arguments, strict=True))
    written = tuple(n for n, a in arguments.items() if a.alias_info and a.alias_info.is_write)
    name = schema.name.removeprefix("aten::")
    return Signature(
        name.removesuffix("_") if written and not name.startswith("__") else name,
        schema.overload_name or "default",
        tuple(names),
        {name: a.default_value for name, a in arguments.items() if a.has_default_value()},
        written,
        len(schema.returns),
        not written and any(result.alias_info for result in schema.returns),
        internals.is_composite(op),
        torch.Tag.pointwise in op.tags,
        frozenset(op.tags),
    )


def call_of_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """A call of a function of torch.nn.functional, with every argument passed by position."""
    bound = _python_signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    names = ("self", *list(bound.arguments)[1:])
    written = ("self",) if bound.arguments.get("inplace") else ()
    sig = Signature(function.__name__, "default", names, {}, written, 1, False, True, False)
    return _call(function, sig, bound.args, {})


_python_signature = cache(inspect.signature)
