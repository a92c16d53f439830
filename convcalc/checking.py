"""Checking many specs, and the cases in them, in one process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from convcalc.api import lower, report_of, with_real_values
from convcalc.errors import Error, Place, SpecError
from convcalc.graph import Expectation, Graph
from convcalc.report.problems import Problem, problem_of
from convcalc.report.report import Report
from convcalc.sources.contract import Contract
from convcalc.sources.opening import STDIN, open_file, open_source
from convcalc.sources.origin import Origin, Overrides
from convcalc.sources.spec import Case, Spec
from convcalc.verdict import Verdict, judge

if TYPE_CHECKING:
    from convcalc.verify import Verification

_SUFFIXES = (".yaml", ".yml", ".json")


class Checked(NamedTuple):
    file: str
    case: str | None
    verdict: Verdict


class Result(NamedTuple):
    networks: Sequence[Checked]
    strict: bool

    @property
    def status(self) -> int:
        """The exit status: 0, 1 or 2."""
        return max(checked.verdict.status(self.strict) for checked in self.networks)

    @property
    def problems(self) -> list[Problem]:
        return [problem for checked in self.networks for problem in checked.verdict.problems]

    def counts(self) -> dict[str, int]:
        verdicts = [checked.verdict for checked in self.networks]
        levels = [problem.level for problem in self.problems]
        return {
            "files": len({checked.file for checked in self.networks if checked.verdict.report}),
            "networks": sum(verdict.report is not None for verdict in verdicts),
            "expectations": sum(len(verdict.outcomes) for verdict in verdicts),
            "verified": sum(bool(v.verification and v.verification.agrees) for v in verdicts),
            "failures": levels.count("failed"),
            "errors": levels.count("error"),
            "warnings": levels.count("warning"),
        }


class Checker(NamedTuple):
    """What holds for every file of one run."""

    overrides: Overrides = Overrides()
    model: Origin | None = None
    expectations: Sequence[Expectation] = ()
    verify: Callable[[Report], Verification] | None = None
    strict: bool = False

    def run(self, paths: Sequence[str]) -> Result:
        """With no paths, the network is the model or the appended layers."""
        if self.verify:
            with_real_values(self.model)
        networks = [checked for path in _files(paths) for checked in self._file(path)]
        if not paths:
            networks += self._spec(Spec({}), "the command line")
        if self.strict and not any(c.verdict.outcomes or c.verdict.error for c in networks):
            fix = "add `expect:` to a spec, or --expect"
            nothing = Problem("failed", "nothing-checked", "no expectation was checked", fix=fix)
            networks.append(Checked("convcalc", None, Verdict(None, None, (), [nothing])))
        return Result(networks, self.strict)

    def _file(self, path: str) -> list[Checked]:
        name = STDIN if path == "-" else path
        try:
            if os.path.isdir(path):
                raise SpecError(f"the folder holds no spec ({', '.join(_SUFFIXES)})")
            return self._spec(open_file(path), name)
        except Error as error:
            return [_located(name, None, Verdict(None, error, (), [problem_of(error)]))]

    def _spec(self, spec: Spec, file: str) -> list[Checked]:
        origin = Contract(spec, self.model) if self.model else spec
        cases = spec.cases()
        has_input = (
            "input" in spec.fields or self.overrides.input is not None or self.overrides.size
        )
        own = [None] if has_input or not cases else []
        return [
            _located(file, case, self._verdict(origin, case, not own)) for case in (*own, *cases)
        ]

    def _verdict(self, origin: Origin, case: Case | None, inherit: bool) -> Verdict:
        """`inherit` applies the spec's own expectations to the case, or nothing would test them."""
        try:
            graph = lower(
                origin, _merged(self.overrides, case.overrides) if case else self.overrides
            )
            return judge(
                lambda: report_of(graph), self._wanted(graph, case, inherit), True, self.verify
            )
        except Error as error:
            return Verdict(None, error, (), [problem_of(error)])

    def _wanted(self, graph: Graph, case: Case | None, inherit: bool) -> list[Expectation]:
        own = case.expectations if case else ()
        rejected = any(e.key == "rejected" and e.condition.value for e in own)
        shared = case is None or (inherit and not rejected)
        return [
            *(graph.expectations if shared else ()),
            *own,
            *(self.expectations if shared else ()),
        ]


def _merged(run: Overrides, case: Overrides) -> Overrides:
    if case.input is not None or case.size is not None:
        run = run._replace(input=None, size=None)
    given = {key: value for key, value in case._asdict().items() if value is not None}
    return run._replace(**{**given, "vars": {**run.vars, **case.vars}, "layers": run.layers})


def _located(file: str, case: Case | None, verdict: Verdict) -> Checked:
    """Notes are for people reading a table; a check reports what may need a change."""
    problems = [
        problem._replace(
            place=problem.place or (case and case.place) or Place(file),
            message=f"[{case.name}] {problem.message}" if case else problem.message,
        )
        for problem in verdict.problems
        if problem.level != "note"
    ]
    return Checked(file, case.name if case else None, verdict._replace(problems=problems))


def _files(paths: Iterable[str]) -> Iterator[str]:
    """Each spec once. A folder with none stands for itself, and is then refused."""
    seen = set()
    for path in paths:
        for file in list(_specs_under(path)) or [path]:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file


def _specs_under(path: str) -> Iterator[str]:
    unreadable: list[OSError] = []
    for folder, inner, files in (
        os.walk(path, onerror=unreadable.append) if os.path.isdir(path) else ()
    ):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        specs = (name for name in files if name.lower().endswith(_SUFFIXES) and name[0] != ".")
        yield from (os.path.join(folder, name) for name in sorted(specs))
    yield from (error.filename for error in unreadable)


def check(
    *paths: str | os.PathLike[str], model: Any = None, verify: bool = False, strict: bool = False
) -> Result:
    """Check every expectation in the files and folders, which are contracts if given a `model`."""
    if not paths:
        raise SpecError("there is nothing to check", fix="name spec files or folders")
    origin = None if model is None else open_source(model)
    checker = Checker(model=origin, verify=Report.verify if verify else None, strict=strict)
    return checker.run([os.fspath(path) for path in paths])
