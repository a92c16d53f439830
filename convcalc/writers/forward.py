"""The body of a `forward`: which variable holds each tensor, and the statements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from convcalc.analysis.network import Network
from convcalc.graph import TensorId
from convcalc.shapes import N
from convcalc.writers.identifiers import CODE_NAMES, Namespace, snake_case
from convcalc.writers.parts import Custom, Step

_PASSING = ("x", "out")  # for a tensor that only the next statement reads


class Statement(NamedTuple):
    lead: str  # such as `x = ` or `return `
    expression: str
    about: str = ""  # the name of its layer


class Forward:
    """`attributes` has the name of each step's part."""

    def __init__(self, custom: Custom, attributes: Sequence[str], network: Network) -> None:
        self._network, self._names = network, Namespace(CODE_NAMES)
        self._last_read = {
            source: at for at, step in enumerate(custom.steps) for source in step.reads()
        }
        self._last_read |= dict.fromkeys(custom.outputs, len(custom.steps))
        self._busy_until = dict.fromkeys(_PASSING, -1)
        self._variables: dict[TensorId, str] = {}
        for index, source in enumerate(custom.inputs):
            self._hold(source, self._names.fresh("skip") if index else "x")
        self.parameters = list(self._variables.values())
        self.statements: list[Statement] = []
        for at, (step, attribute) in enumerate(zip(custom.steps, attributes, strict=True)):
            # A weight that nothing reads only has to exist.
            if step.inputs or any(source in self._last_read for source in step.outputs):
                self._run(at, step, attribute)
        returned = ", ".join(self._variables[source] for source in custom.outputs)
        if self.statements and self.statements[-1].lead == f"{returned} = ":
            self.statements[-1] = self.statements[-1]._replace(lead="return ")
        else:
            self.statements.append(Statement("return ", returned))

    def _hold(self, source: TensorId, variable: str) -> str:
        self._variables[source] = variable
        self._busy_until[variable] = self._last_read.get(source, -1)
        return variable

    def _run(self, at: int, step: Step, attribute: str) -> None:
        snippet, fields = step.snippet, {"own": f"self.{attribute}"}
        inputs = [self._variables[source] for source in step.inputs]
        if step.batch is not None:
            axis = self._network.tensor(step.batch).shape.index(N)
            fields["batch"] = f"{self._variables[step.batch]}.shape[{axis}]"
        for name, text in snippet.steps:
            expression = text.format(*inputs, **fields)
            fields[name] = self._names.fresh(name.rstrip("0123456789"))
            self.statements.append(Statement(f"{fields[name]} = ", expression, step.name))
        results = [result.format(*inputs, **fields) for result in snippet.results]
        targets = [self._target(at, step, source, attribute) for source in step.outputs]
        lead = snippet.unpacked.format(*targets) if snippet.unpacked else ", ".join(targets)
        lead = lead.replace("(_, _)", "_") + " = "
        self.statements.append(Statement(lead, ", ".join(results), step.name))

    def _target(self, at: int, step: Step, source: TensorId, attribute: str) -> str:
        if source not in self._last_read:
            return "_"
        free = [name for name in _PASSING if self._busy_until[name] <= at]
        passing = self._last_read[source] == at + 1
        goes_on = free == ["out"] == [self._variables[one] for one in step.inputs[:1]]
        if free and not source.state and (passing or goes_on or step.anonymous):
            return self._hold(source, free[0])
        wanted = source.state or attribute or snake_case(step.name)
        return self._hold(source, self._names.fresh(wanted))
