"""What `convcalc show` prints on standard output: values, the table, JSON, CSV or Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convcalc.errors import ShapeError
from convcalc.output.problems import problem_dict
from convcalc.output.text import print_json, printable, say, say_labelled
from convcalc.report.problems import problem_of
from convcalc.report.report import Report
from convcalc.report.values import bare, exact_value
from convcalc.verdict import Verdict


def print_values(verdict: Verdict, keys: Sequence[str], layer: str | None, status: int) -> None:
    """Print the value of each key for `--get`. If anything fails, none is printed."""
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
    if form == "table":
        _print_table(verdict, report, layer, depth, explain)
    elif form == "json":
        print_json(_content(verdict, report))
    else:
        from convcalc.output.records import print_csv, print_markdown

        (print_csv if form == "csv" else print_markdown)(report)


def _print_table(
    verdict: Verdict, report: Report, layer: str | None, depth: int | None, explain: bool
) -> None:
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


def _content(verdict: Verdict, report: Report) -> dict[str, Any]:
    content = report.to_dict()
    if isinstance(verdict.error, ShapeError):
        # No figure of the whole, which a script could take for the answer.
        content = {key: content[key] for key in ("version", "name", "input", "layout", "layers")}
        content["error"] = problem_dict(problem_of(verdict.error)) | {"index": verdict.error.index}
    if assumptions := report.network.graph.assumptions:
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
