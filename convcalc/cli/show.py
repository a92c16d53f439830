"""`convcalc show`, the default command."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from convcalc.cli import options
from convcalc.errors import SpecError

if TYPE_CHECKING:
    from convcalc.graph import Expectation, Graph
    from convcalc.report.problems import Problem

SKIPPED = "skipped"


@options.takes_network
def show(
    request: options.Request,
    form: Annotated[str, options.format_option("table", "json", "csv", "markdown")] = "table",
    get: Annotated[list[str] | None, options.get_option("rf")] = None,
    layer: options.Layer = None,
    expect: options.Expect = None,
    depth: Annotated[
        int | None,
        typer.Option(
            "--depth",
            min=0,
            metavar="N",
            help="Open N levels of blocks. Default: what fits a screen.",
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show each size's formula, and the weights.")
    ] = False,
    verify: options.Verify = False,
    strict: options.Strict = False,
) -> None:
    """Print each layer's output shape and receptive field.

    \b
      convcalc specs/resnet50.yaml -i 1,3,320,320 --verify
      convcalc -i 1x3x224x224 -l 'conv:64,k7,s2,p3 relu maxpool:3,s2,p1'
      convcalc --size 47 -l conv:k3,d1/2/4,causal --expect causal --get rf
    """
    from convcalc.api import lower, report_of
    from convcalc.library import open_report_of
    from convcalc.output.problems import print_problem
    from convcalc.output.show import print_values, print_verdict
    from convcalc.verdict import ASSUMED, judge

    options.refuse_format_with_get(get, form)
    if explain and (get or form != "table"):
        raise SpecError("--explain goes with the table")
    expectations = options.expectations(expect, layer)
    graph = lower(request.origin, request.overrides._replace(real_values=verify))
    own = _still_expected(request, graph)
    analyse = report_of if verify or strict or explain else open_report_of
    verdict = judge(
        lambda: analyse(graph), [*expectations, *own], strict or not get, options.verifier(verify)
    )
    if len(own) < len(graph.expectations):
        verdict = verdict._replace(problems=[*verdict.problems, _skip(own, strict)])
    status = verdict.status(strict)
    if get:
        print_values(verdict, get, layer, status)
    else:
        print_verdict(verdict, form, layer, depth, explain)
    for problem in verdict.problems:
        if problem.fails(strict) or problem.code in (ASSUMED, SKIPPED) or not get:
            print_problem(problem, sys.stderr)
    raise typer.Exit(status)


def _still_expected(request: options.Request, graph: "Graph") -> "Sequence[Expectation]":
    """The spec's own expectations, without those that the request's settings make meaningless."""
    from convcalc.readers.spec.reading import Spec

    spec, overrides = request
    if not (graph.expectations and isinstance(spec, Spec) and spec.is_changed_by(overrides, graph)):
        return graph.expectations
    if spec.is_changed_by(overrides, graph, but_for_wrt=True):
        return []
    # Only --wrt differs, and `causal` covers every input.
    return [one for one in graph.expectations if one.key == "causal"]


def _skip(kept: "Sequence[Expectation]", strict: bool) -> "Problem":
    from convcalc.report.problems import Problem

    message = "skipped the spec's own expectations, because its network was changed"
    if kept:
        message = "skipped the spec's own expectations except causal, because of --wrt"
    if not strict:
        return Problem("note", SKIPPED, message)
    fix = "add these settings to its `cases` and run `convcalc check`, or leave out --strict"
    return Problem("failed", SKIPPED, message, fix=fix)
