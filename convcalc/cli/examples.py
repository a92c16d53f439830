"""`convcalc examples`."""

import sys
from typing import Annotated

import typer


def examples(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The spec to print.")] = None,
) -> None:
    """List the example specs, or print one.

    \b
      convcalc examples resnet50 | convcalc -
      convcalc examples tcn > my_net.yaml
    """
    from convcalc.examples import description, example, names
    from convcalc.output.text import say

    if name is not None:
        sys.stdout.buffer.write(example(name).read_bytes())
        return
    width = max(map(len, names())) + 2
    for known in names():
        say(f"{known:<{width}}{description(known)}", hanging=width)
