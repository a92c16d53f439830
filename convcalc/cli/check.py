"""`convcalc check`."""

from typing import Annotated

import typer

from convcalc.cli import options
from convcalc.errors import SpecError


@options.takes_settings
def check(
    settings: options.Settings,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Spec files and folders; - is standard input."),
    ] = None,
    form: Annotated[str, options.format_option("text", "json", "github", "junit")] = "text",
    expect: options.Expect = None,
    layer: options.Layer = None,
    verify: options.Verify = False,
    strict: options.Strict = False,
) -> None:
    """Check every expectation and case in specs, for CI.

    With --model, each spec is a contract: an input, cases and expectations, but no layers.

    \b
      convcalc check specs/ --strict
      convcalc check specs/ --format github
      convcalc check contract.yaml --model my_package.nets:Net
    """
    from convcalc.checking import Checker
    from convcalc.output.results import PRINTERS

    if not (paths or settings.model or settings.overrides.layers):
        raise SpecError("there is nothing to check", fix="name spec files or folders")
    if layer and not expect:
        raise SpecError("--layer says what --expect speaks of, but there is no --expect")
    expectations = options.expectations(expect, layer)
    checker = Checker(
        settings.overrides, settings.model, expectations, options.verifier(verify), strict
    )
    result = checker.run(paths or [])
    PRINTERS[form](result)
    raise typer.Exit(result.status)
