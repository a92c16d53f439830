"""`convcalc solve`."""

from typing import Annotated

import typer

from convcalc.cli import options


@options.takes_network
def solve(
    request: options.Request,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", metavar="SIZE", help="Find the inputs whose output has this size."
        ),
    ] = None,
    variable: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="VAR",
            help="Find the smallest value of this variable that meets --expect.",
        ),
    ] = None,
    within: Annotated[
        str | None,
        typer.Option("--range", metavar="FIRST..LAST", help="The values that --for or ? tries."),
    ] = None,
    largest: Annotated[
        str | None,
        typer.Option(
            "--largest",
            metavar="batch|size|AXIS|VAR",
            help="Find the largest value of this whose costs meet --expect.",
        ),
    ] = None,
    expect: options.Expect = None,
    layer: options.Layer = None,
    get: Annotated[list[str] | None, options.get_option("min_size")] = None,
    form: Annotated[str, options.format_option("table", "json")] = "table",
) -> None:
    """Find input sizes that work, or a setting that meets a target.

    It also says how to cut a large input into tiles.

    \b
      convcalc solve specs/unet_padded.yaml --size 350x525
      convcalc solve specs/unet.yaml --output 388x388 --get min_size
      convcalc solve --size 28 -l 'conv:k5,p?' --expect output=1,1,28
      convcalc solve resnet50 --largest batch --expect 'peak_bytes<=8GiB'
    """
    from convcalc.output import solution as printing
    from convcalc.output.problems import print_assumptions
    from convcalc.output.progress import progress_reporter
    from convcalc.output.text import print_json
    from convcalc.solver import progress, solving

    options.refuse_format_with_get(get, form)
    with progress_reporter() as reporter, progress.told_to(reporter):
        solution = solving.solve(
            request.origin,
            **request.overrides.keywords(),
            output=output,
            variable=variable,
            expect=expect,
            layer=layer,
            within=within,
            largest=largest,
        )
    if form == "json":
        print_json(solution.to_dict())
    print_assumptions(solution.assumptions)
    if solution.error:
        raise solution.error
    if get:
        printing.print_values(solution, get)
    elif form == "table":
        printing.print_solution(solution)
