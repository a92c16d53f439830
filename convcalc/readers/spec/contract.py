"""A spec with no layers, applied to a model that the command line names."""

from __future__ import annotations

from typing import NamedTuple

from convcalc.errors import SpecError
from convcalc.graph import Graph
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec.document import place_of
from convcalc.readers.spec.reading import Spec


class Contract(NamedTuple):
    spec: Spec
    model: Origin

    def graph(self, overrides: Overrides) -> Graph:
        for key in ("layers", "blocks"):
            if key in self.spec.fields:
                raise SpecError(
                    f"a contract for --model has no {key} of its own",
                    place_of(self.spec.fields[key], self.spec.place),
                    "put expectations on named layers under `expect: layers:`",
                )
        terms = self.spec.around(overrides, self.spec.variables(overrides))
        shape = terms.input.shape if overrides.size is None else None
        request = Overrides(
            shape, overrides.size, terms.input.layout, {}, terms.train, terms.input.rate
        )
        graph = self.model.graph(request._replace(layers=overrides.layers))
        return graph._replace(
            name=terms.name or graph.name, expectations=terms.expectations, silences=terms.silences
        )
