"""Checking many specs, and the cases in them, in one process."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from convcalc.api import lower, report_of
from convcalc.errors import Error, Place, SpecError
from convcalc.graph import Expectation, Graph
from convcalc.library import open_report_of
from convcalc.readers.cases import request_for
from convcalc.readers.folders import SUFFIXES, spec_files
from convcalc.readers.opening import STDIN, is_onnx, open_file, open_source
from convcalc.readers.origin import Origin, Overrides
from convcalc.readers.spec.reading import Case, Contract, Spec
from convcalc.report.expect import names_of
from convcalc.report.problems import Problem, problem_of
from convcalc.report.report import Report
from convcalc.verdict import ASSUMED, Verdict, judge

if TYPE_CHECKING:
    from convcalc.verify import Verification

_NO_FILE = "the command line"
# An expectation's place and key. Unlike its value, they are the same in every case of a spec.
Identity = tuple[Place | None, str]


class Checked(NamedTuple):
    """The verdict on one spec, or on one of its cases."""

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

    def __bool__(self) -> bool:
        """True only for a pass, so that `assert check(path)` is a test."""
        return self.status == 0

    def __repr__(self) -> str:
        failures = [f"{p.place}: {p.message}" for p in self.problems if p.fails(self.strict)]
        return f"<check {'; '.join(failures) or 'ok'}>"

    @property
    def problems(self) -> list[Problem]:
        return [problem for checked in self.networks for problem in checked.verdict.problems]

    def counts(self) -> dict[str, int]:
        verdicts = [checked.verdict for checked in self.networks]
        agreeing = [v.verification for v in verdicts if v.verification and v.verification.agrees]
        levels = [problem.level for problem in self.problems]
        files = {checked.file for checked in self.networks if checked.verdict.report}
        return {
            "files": len(files - {_NO_FILE}),
            "networks": sum(verdict.report is not None for verdict in verdicts),
            "expectations": sum(len(verdict.outcomes) for verdict in verdicts),
            "verified": sum(verification.complete for verification in agreeing),
            "partly_verified": sum(not verification.complete for verification in agreeing),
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
        networks = [checked for path in spec_files(paths) for checked in self._file(path)]
        if not paths:
            networks += self._spec(Spec({}), _NO_FILE)
        return Result(networks, self.strict)

    def _file(self, path: str) -> list[Checked]:
        name = STDIN if path == "-" else path
        try:
            if os.path.isdir(path):
                raise SpecError(f"the folder holds no spec ({', '.join(SUFFIXES)})")
            if is_onnx(path):
                return self._replace(model=open_source(path))._spec(Spec({}), name)
            return self._spec(open_file(path), name)
        except Error as error:
            return [_located(name, None, Verdict(None, error, (), [problem_of(error)]))]

    def _spec(self, spec: Spec, file: str) -> list[Checked]:
        origin = Contract(spec, self.model) if self.model else spec
        cases = spec.cases()
        if not (self.model or self.overrides.layers):
            spec.need_layers()
        given_input = self.overrides.input is not None or self.overrides.size is not None
        own = [None] if spec.has_input or given_input or not cases else []
        stated = {_identity(e): e for e in self.expectations}
        at_own_input: set[Identity] = set()
        request = self.overrides._replace(real_values=self.verify is not None)
        checked = []
        for case in (*own, *cases):
            try:
                graph = lower(origin, request_for(case, request) if case else request)
                stated |= {_identity(e): e for e in graph.expectations}
                if case is None and spec.has_input:
                    at_own_input = set(map(_identity, graph.expectations))
                wanted = self._wanted(graph, case, at_own_input)
                analyse = partial(report_of if self.strict else open_report_of, graph)
                verdict = judge(analyse, wanted, verify=self.verify)
            except Error as error:
                verdict = Verdict(None, error, (), [problem_of(error)])
            checked.append(_located(file, case, verdict))
        return self._with_omissions(checked, stated.values())

    def _wanted(
        self, graph: Graph, case: Case | None, at_own_input: Collection[Identity]
    ) -> list[Expectation]:
        """The expectations to test on a spec, or on one of its cases.

        A case inherits `causal`, and whatever could not be tested at the spec's own input.
        """
        if case is None:
            return [*graph.expectations, *self.expectations]
        if any(map(_wants_rejection, case.expectations)):
            return list(case.expectations)
        own_causal = [e for e in case.expectations if e.key == "causal"]
        names = {None, *names_of(graph)}

        def is_inherited(expectation: Expectation) -> bool:
            unchecked = _identity(expectation) not in at_own_input
            if expectation.key != "causal":
                return unchecked
            overruled = any(
                own.layer in (None, expectation.layer) and own.condition != expectation.condition
                for own in own_causal
            )
            # The case's variables may have removed the layer.
            return not overruled and (unchecked or expectation.layer in names)

        return [*filter(is_inherited, graph.expectations), *case.expectations, *self.expectations]

    def _with_omissions(
        self, checked: list[Checked], stated: Iterable[Expectation]
    ) -> list[Checked]:
        """A file must not pass because what it expects was never looked at."""
        if any(one.verdict.status(strict=False) for one in checked):
            return checked
        tested = {_identity(o.expectation) for one in checked for o in one.verdict.outcomes}
        fix = "give the spec an input, or a case that is not rejected and takes this expectation"
        problems = [
            Problem(
                "failed", "nothing-checked", f"{e.key} was never checked", e.place, e.layer, fix
            )
            for e in stated
            if _identity(e) not in tested
        ]
        if self.strict and not tested:
            fix = "add `expect:` to the spec, or --expect"
            problems.append(
                Problem("failed", "nothing-checked", "no expectation was checked", fix=fix)
            )
        first, *others = checked
        added = _located(first.file, None, Verdict(None, None, (), problems)).verdict.problems
        verdict = first.verdict._replace(problems=[*first.verdict.problems, *added])
        return [first._replace(verdict=verdict), *others]


def _identity(expectation: Expectation) -> Identity:
    return expectation.place, expectation.key


def _wants_rejection(expectation: Expectation) -> bool:
    operator, value, _ = expectation.condition
    return expectation.key == "rejected" and bool(value) == (operator == "=")


def _located(file: str, case: Case | None, verdict: Verdict) -> Checked:
    """Name the spec and the case in each problem, and drop all notes but the assumptions."""

    def located(problem: Problem) -> Problem:
        place, labels = problem.place, [case.name] if case else []
        if place is None or (place.file.startswith("-") and file not in (place.file, _NO_FILE)):
            place = (case and case.place) or Place(file)  # in place of an option, such as --expect
        elif file not in (place.file, _NO_FILE):
            labels.insert(0, file)  # the place is in the model's code
        lead = f"[{', '.join(labels)}] " if labels else ""
        return problem._replace(place=place, message=lead + problem.message)

    problems = [located(p) for p in verdict.problems if p.level != "note" or p.code == ASSUMED]
    return Checked(file, case.name if case else None, verdict._replace(problems=problems))


def check(
    *paths: str | os.PathLike[str], model: Any = None, verify: bool = False, strict: bool = False
) -> Result:
    """Check every expectation in the files and folders, which are contracts if given a `model`."""
    if not paths:
        raise SpecError("there is nothing to check", fix="name spec files or folders")
    origin = None if model is None else open_source(model)
    checker = Checker(model=origin, verify=Report.verify if verify else None, strict=strict)
    return checker.run([os.fspath(path) for path in paths])
