"""The request for one of a spec's cases."""

from __future__ import annotations

from collections.abc import Mapping

from convcalc.readers.origin import Overrides
from convcalc.readers.spec.reading import Case


def request_for(case: Case, run: Overrides) -> Overrides:
    """The case's own settings, and for all else those of the command line, `run`."""
    own = case.overrides
    given = {key: value for key, value in own.keywords().items() if value is not None}
    for key in ("input", "size", "layout", "rate"):
        ours, theirs = getattr(run, key), given.get(key)
        # Inputs that the case does not name keep what the command line gives them.
        if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
            by_name = all(isinstance(name, str) for name in (*ours, *theirs))
            by_position = all(isinstance(name, int) for name in (*ours, *theirs))
            given[key] = {**ours, **theirs} if by_name or by_position else theirs
    if own.input is not None or own.size is not None:
        run = run._replace(input=None, size=None)
    given |= {"vars": {**run.vars, **own.vars}, "forward": {**run.forward, **own.forward}}
    return run._replace(**{**given, "layers": run.layers})
