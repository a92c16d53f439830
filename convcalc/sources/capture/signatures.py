"""What torch declares about each of its operations."""

from __future__ import annotations

from functools import cache
from types import SimpleNamespace as Call
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload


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

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        given = self.defaults | dict(zip(self.arguments, args, strict=False)) | kwargs
        return Call(**{name: given[name] for name in self.arguments})


@cache
def signature_of(op: OpOverload[..., Any]) -> Signature:
    schema = op._schema
    names = [
        a.name if index or a.kwarg_only else "self" for index, a in enumerate(schema.arguments)
    ]
    if "self" in names[1:]:  # as in where(condition, self, other)
        names[names.index("self", 1)] = "input"
    arguments = dict(zip(names, schema.arguments, strict=True))
    written = tuple(n for n, a in arguments.items() if a.alias_info and a.alias_info.is_write)
    name = schema.name.removeprefix("aten::")
    dunder = name.startswith("__")
    return Signature(
        name.removesuffix("_") if written and not dunder else name,
        schema.overload_name or "default",
        tuple(names),
        {name: a.default_value for name, a in arguments.items() if a.has_default_value()},
        written,
        len(schema.returns),
        not written and any(result.alias_info for result in schema.returns),
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"),
        torch.Tag.pointwise in op.tags,
    )
