"""Lines matched to their types once, and their arguments worked out once for each setting."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from convcalc import layers
from convcalc.readers.spec.blocks import Definition
from convcalc.readers.spec.expression import Scope, evaluate, names_in
from convcalc.readers.spec.naming import stem_of
from convcalc.readers.spec.oneline import Line, bound


class Template:
    def __init__(
        self,
        line: Line,
        more: Mapping[Any, Any],
        definitions: Mapping[str, Definition],
        scope: Scope,
    ) -> None:
        # A spec's own block hides a layer type of its name, so a new type breaks no spec.
        self.definition = definitions.get(layers.folded(line.type))
        if self.definition:
            self.layer, self.stem = self.definition.signature, self.definition.signature.name
        else:
            self.layer = layers.find(
                line.type, tuple(d.signature.name for d in definitions.values())
            )
            self.stem = stem_of(self.layer)
        self._arguments = bound(self.layer, line, more, scope)
        self._variables = list({n for value in self._arguments.values() for n in names_in(value)})
        self._values: dict[Hashable, dict[str, Any]] = {}

    def arguments(self, scope: Scope) -> dict[str, Any]:
        """The same object for the same values, which lets equal layers share their fitting."""
        # By repr, because 1, 1.0 and True are equal and torch tells them apart.
        key = repr([scope.get(name, ...) for name in self._variables]) if self._variables else None
        if key not in self._values:
            values = {}
            for param in self.layer.params:
                if param.name in self._arguments:
                    value = evaluate(self._arguments[param.name], scope, param.kind.words)
                    single = param.variadic and not isinstance(value, list | tuple)
                    values[param.name] = (value,) if single else value
            self._values[key] = values
        return self._values[key]
