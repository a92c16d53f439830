"""`convcalc convert`."""

import os
import sys
from typing import Annotated

import typer

from convcalc.cli.options import Force, Request, takes_network

_BY_SUFFIX = {".py": "torch", ".json": "json"}


@takes_network
def convert(
    request: Request,
    to: Annotated[
        str | None,
        typer.Option(
            "--to",
            metavar="yaml|json|torch",
            help="What to write. Default: by the suffix of -o, or yaml.",
        ),
    ] = None,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="PATH", help="The file; - is standard output.")
    ] = "-",
    force: Force = False,
    with_expect: Annotated[
        bool, typer.Option("--with-expect", help="Add today's figures as the spec's expectations.")
    ] = False,
) -> None:
    """Write the network as a spec, or as a torch module.

    \b
      convcalc convert specs/unet.yaml -o unet.py
      convcalc convert --model nets.py:Net -i 1,3,224,224 --with-expect
    """
    from convcalc import writers
    from convcalc.output.files import write_file

    suffix = os.path.splitext(output)[1].lower()
    target = to.lower() if to is not None else _BY_SUFFIX.get(suffix, "yaml")
    settings = request.overrides.keywords()
    # Both kinds of file are UTF-8, whatever the terminal's encoding.
    data = writers.convert(request.origin, target, **settings, expect=with_expect).encode()
    if output == "-":
        sys.stdout.buffer.write(data)
    else:
        write_file(output, data, force)
