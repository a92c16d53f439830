"""What `show` prints on standard output, in each format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convcalc.errors import ShapeError
from convcalc.output.problems import problem_dict
from convcalc.output.text import printable, say, say_labelled
from convcalc.report.problems import problem_of
from convcalc.report.values import bare, exact_value
from convcalc.verdict import Verdict


def print_values(verdict: Verdict, keys: Sequence[str], layer: str | None, status: int) -> None:
    """All of them or, on any failure, none."""
    if verdict.error and not status:
        raise verdict.error
    if verdict.report and not verdict.error:
        lines = [bare(exact_value(verdict.report.row(layer), key)) for key in keys]
        if not status:
            print(*map(printable, lines), sep="\n")


def print_verdict(
    verdict: Verdict, form: str, layer: str | None, depth: int | None, explain: bool
) -> None:
    report = verdict.report
    if report is None:
        return
    layer = None if verdict.error else layer
    report.row(layer)  # an unknown name is refused before anything is printed
    if form != "table":
        from convcalc.output import formats

        if form == "json":
            formats.print_json(_content(verdict))
        else:
            (formats.print_csv if form == "csv" else formats.print_markdown)(report)
        return
    from convcalc.output.table import print_report

    print_report(report, depth, layer)
    if verdict.outcomes:
        passed = sum(outcome.passed for outcome in verdict.outcomes)
        say_labelled([("Expected", f"{passed:,} of {len(verdict.outcomes):,} met")])
    if explain:
        from convcalc.output.explanation import print_explanation

        print_explanation(report, layer)
    if verdict.verification:
        from convcalc.output.verification import print_verification

        print_verification(verdict.verification)
    if verdict.problems:
        say()


def _content(verdict: Verdict) -> dict[str, Any]:
    assert verdict.report
    content = verdict.report.to_dict()
    if isinstance(verdict.error, ShapeError):
        # No figure of the whole, which a script could take for the answer.
        content = {key: content[key] for key in ("version", "name", "input", "layout", "layers")}
        content["error"] = problem_dict(problem_of(verdict.error)) | {"index": verdict.error.index}
    if assumptions := verdict.report.network.graph.assumptions:
        content["assumptions"] = list(assumptions)
    if verdict.outcomes:
        content["expectations"] = [
            {
                "layer": o.expectation.layer,
                "expected": o.expected,
                "actual": o.actual,
                "ok": o.passed,
            }
            for o in verdict.outcomes
        ]
    if verdict.verification:
        content["verify"] = verdict.verification.to_dict()
    return content
