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
        for key in ("layers", "blocks", "outputs"):
            if key in self.spec.fields:
                raise SpecError(
                    f"a contract for --model has no {key} of its own",
                    place_of(self.spec.fields[key], self.spec.place),
                    "put expectations on named layers under `expect: layers:`",
                )
        # Names of inputs can only be resolved by the model, so they are left out here.
        own = {key: self.spec.fields.get(key) for key in ("name", "expect", "ignore")}
        terms = Spec(own, self.spec.place and self.spec.place.file).around(
            Overrides(), self.spec.variables(overrides)
        )
        graph = self.model.graph(overrides._replace(contract=self.spec.fields))
        return graph._replace(
            name=terms.name or graph.name, expectations=terms.expectations, silences=terms.silences
        )
