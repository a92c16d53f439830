"""Writing a network from any source as a spec or as torch code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from convcalc.api import lower, report_of
from convcalc.errors import SpecError, unknown
from convcalc.readers.opening import open_source
from convcalc.readers.origin import Overrides

TARGETS = ("yaml", "json", "torch")


def convert(
    source: Any,
    to: str = "yaml",
    input: Any = None,
    *,
    size: Any = None,
    layout: Any = None,
    vars: Mapping[str, Any] | None = None,
    train: bool | None = None,
    rate: Any = None,
    layers: Sequence[str] = (),
    forward: Mapping[str, Any] | None = None,
    wrt: str | int | None = None,
    dtype: Any = None,
    expect: bool = False,
) -> str:
    """The text of a spec (`to="yaml"` or `"json"`) or of a `torch.nn.Module` (`to="torch"`).

    The source and the overrides are those of `analyze`. With `expect`, a spec gets today's
    figures as its expectations.
    """
    if to not in TARGETS:
        raise unknown("target", to, TARGETS)
    if expect and to == "torch":
        raise SpecError("only a spec holds expectations", fix="convert to yaml, or leave them out")
    origin = open_source(source)
    overrides = Overrides(
        input, size, layout, vars or {}, train, rate, layers, forward or {}, wrt, dtype
    )
    graph = lower(origin, overrides)
    if to == "torch":
        from convcalc.writers.torch_code import torch_code

        return torch_code(report_of(graph).network)
    from convcalc.writers.spec import as_json, spec_text

    text = spec_text(origin, overrides, graph, expect)
    return as_json(text) if to == "json" else text
