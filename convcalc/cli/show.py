"""`convcalc show`, the default command."""

import json

from convcalc.cli.options import Request, takes_network


@takes_network
def show(request: Request) -> None:
    """Print each layer's output shape and receptive field."""
    from convcalc.api import lower, report_of

    print(json.dumps(report_of(lower(request.origin, request.overrides)).to_dict()))
