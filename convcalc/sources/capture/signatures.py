"""What torch declares about each of its operations, and one call of one."""

from __future__ import annotations

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convcalc.sources.capture.ghosts import tensors_in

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


class Call(NamedTuple):
    op: Any
    sig: Signature
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: Named  # every argument but out=, with the defaults
    tensors: list[Tensor]  # among those
    targets: list[Tensor]  # what it writes to


def call_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    sig = _signature_of(op)
    given = sig.defaults | dict(zip(sig.arguments, args, strict=False)) | kwargs
    targets = list(tensors_in([given[name] for name in sig.written]))
    named = {
        name: given[name] for name in sig.arguments if name not in kwargs or name not in sig.written
    }
    return Call(op, sig, args, kwargs, Named(**named), list(tensors_in(named)), targets)


@cache
def _signature_of(op: Any) -> Signature:
    schema = op._schema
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
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"),
        torch.Tag.pointwise in op.tags,
    )
