"""`convcalc plot`."""

from typing import Annotated

import typer

from convcalc.cli import options


@options.takes_network
def plot(
    request: options.Request,
    path: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="The picture: .svg or .png.")
    ],
    force: options.Force = False,
    layer: options.Layer = None,
    at: Annotated[
        str | None,
        typer.Option("--at", metavar="POSITION", help="The output to follow, as in trace."),
    ] = None,
) -> None:
    """Draw the field's growth, and what one output reads.

    \b
      convcalc plot specs/tcn.yaml -o tcn.svg
      convcalc plot specs/resnet50.yaml --layer layer3 --at 0,0 -o corner.png
    """
    from convcalc.api import lower, report_of
    from convcalc.output.plot import plot as draw
    from convcalc.output.problems import print_assumptions

    report = report_of(lower(request.origin, request.overrides))
    draw(report, path, layer, at, force)
    print_assumptions(report.network.graph.assumptions)
