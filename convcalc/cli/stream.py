"""`convcalc stream`."""

from __future__ import annotations

from typing import Annotated

from convcalc.cli import options


@options.takes_network
def stream(
    request: options.Request,
    layer: options.Layer = None,
    get: Annotated[list[str] | None, options.get_option("latency_ms")] = None,
    form: Annotated[str, options.format_option("table", "json")] = "table",
) -> None:
    """Plan how to run a network chunk by chunk.

    It gives what each layer must keep, the size of a chunk, and the latency.

    \b
      convcalc stream -l 'conv:8,k4,s2,causal conv:k3,d2,causal convt:1,k4,s2'
      convcalc stream --model codec.py:Encoder -i 1,1,24000 --rate 24000
      convcalc stream wavenet --rate 16000 --get latency_ms
    """
    from convcalc.output import stream as printing
    from convcalc.output.problems import print_assumptions
    from convcalc.output.progress import progress_reporter
    from convcalc.output.text import print_json
    from convcalc.solver import progress
    from convcalc.streaming import planning

    options.refuse_format_with_get(get, form)
    with progress_reporter() as reporter, progress.told_to(reporter):
        plan = planning.stream(request.origin, **request.overrides.keywords(), layer=layer)
    if form == "json":
        print_json(plan.to_dict())
    print_assumptions(plan.assumptions)
    if get:
        printing.print_values(plan, get)
    if plan.error:
        raise plan.error
    if not get and form == "table":
        printing.print_stream(plan)
