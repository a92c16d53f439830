"""`convcalc trace`."""

import sys
from typing import Annotated

import typer

from convcalc.cli import options


@options.takes_network
def trace(
    request: options.Request,
    layer: options.Layer = None,
    at: Annotated[
        str | None,
        typer.Option(
            "--at",
            metavar="POSITION",
            help="The output to follow, such as 40 or 12,-1; negative counts from the end."
            " Default: the middle, or the last of a causal series.",
        ),
    ] = None,
    input_at: Annotated[
        str | None,
        typer.Option("--input-at", metavar="POSITION", help="Show what this input reaches."),
    ] = None,
    counts: Annotated[
        bool,
        typer.Option(
            "--counts",
            help="Count the paths to each input: from all outputs, unless a position is given.",
        ),
    ] = False,
    form: Annotated[str, options.format_option("table", "json")] = "table",
    get: Annotated[list[str] | None, options.get_option("positions")] = None,
) -> None:
    """Show exactly which inputs an output reads.

    \b
      convcalc trace specs/tcn.yaml --at 40
      convcalc trace specs/resnet50.yaml --layer layer2 --at 0,-1 --counts
      convcalc trace specs/unet.yaml --input-at 100,100
    """
    from convcalc.analysis import trace as tracing
    from convcalc.api import lower, report_of
    from convcalc.output.problems import print_assumptions
    from convcalc.output.summary import unread_input
    from convcalc.output.text import print_json, say
    from convcalc.output.trace import print_trace, value_text

    options.refuse_format_with_get(get, form)
    report = report_of(lower(request.origin, request.overrides))
    row = report.row(layer)
    name = layer or report.network.graph.name_of(row.tensor)
    if len(report.outputs) > 1 and not layer:
        name = str(report.outputs[0].name)
    unread = unread_input(report.network, row.tensor, name)
    counts |= any(key.startswith("counts") for key in get or ())
    found = tracing.trace(report.network, row.tensor, None if unread else at, input_at, counts)
    if get:
        print("\n".join([value_text(found, key) for key in get]))
    elif form == "json":
        print_json(
            {"version": 1, "layer": name, "wrt": report.network.graph.input.name, **found.to_dict()}
        )
    elif not unread:
        print_trace(found, name)
    if unread:
        say(unread, sys.stderr if get or form == "json" else sys.stdout)
    print_assumptions(report.network.graph.assumptions)
