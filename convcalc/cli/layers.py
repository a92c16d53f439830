"""`convcalc layers`."""

from typing import Annotated

import typer

from convcalc.cli import options


def layers(
    name: Annotated[
        str | None, typer.Argument(metavar="[TYPE]", help="The type to describe.")
    ] = None,
    form: Annotated[str, options.format_option("table", "markdown")] = "table",
) -> None:
    """List the layer types, or one type's arguments.

    \b
      convcalc layers
      convcalc layers conv2d
    """
    from convcalc.layers import find
    from convcalc.output import reference

    layer = find(name) if name else None
    if form == "markdown":
        print(reference.markdown(layer), end="")
    elif layer:
        reference.print_type(layer)
    else:
        reference.print_types()
