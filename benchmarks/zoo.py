"""Checks `--model` on public models: shapes, parameters, fields and round trips.

make zoo                          everything
make zoo ARGS='resnet50 vgg*'     the models whose names match
make zoo ARGS='--log zoo.jsonl'   keep each result, and skip the models that already passed
make zoo ARGS=--analysis-only     count the exact figures and the bounds, and measure nothing
"""

from __future__ import annotations

import argparse
import json
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
import zoo_checks as checks
import zoo_memory
import zoo_several
import zoo_small
from zoo_models import Entry, QuickInit, entries

import convcalc

SPECS = Path(__file__).parent.parent / "specs"
Result = dict[str, Any]
FAILED = "FAILED"
COLUMNS = {
    "Shapes and parameters equal": ("shapes", "equal"),
    "Exact": ("figures", "exact"),
    "Bound": ("figures", "bound"),
    "Field measured": ("field", "measured"),
    "Only seen to be global": ("field", "global"),
    "Not reached": ("field", "not reached"),
    "Round trips keep every figure": ("trips", "kept"),
    "Refused by name": ("trips", "refused"),
    "Bytes measured": ("memory", "measured"),
}


def outcome(check: Callable[[], str]) -> str:
    try:
        return check()
    except Exception as error:
        return f"{FAILED}: {type(error).__name__}: {error}"


def check_model(entry: Entry, measure: bool) -> Result:
    torch.manual_seed(0)
    with QuickInit():
        model = entry.build().eval()
    try:
        report = convcalc.analyze(model, entry.input or (1, *model.default_cfg["input_size"]))
    except convcalc.Error as error:
        return {"shapes": f"{FAILED}: {error}"}
    found = {"figures": outcome(partial(checks.figures, report)), "rf": list(report.rf)}
    if failed(found) or not measure:
        return found
    return found | {
        "shapes": outcome(partial(checks.shapes, entry, model, report)),
        "trips": outcome(partial(checks.round_trips, model, report)),
        "field": outcome(partial(checks.field, entry, model.requires_grad_(False), report)),
    }


def check_several(check: Callable[[], Result]) -> Result:
    try:
        return check()
    except (convcalc.Error, checks.Wrong) as error:
        return {"shapes": f"{FAILED}: {error}"}


def check_spec(path: Path) -> Result:
    return {"trips": outcome(partial(checks.through_torch, path))}


def failed(result: Result) -> bool:
    return any(str(value).startswith(FAILED) for value in result.values())


def summary(results: list[Result]) -> str:
    lines = [["Group", "Networks", *COLUMNS, "Wrong"], ["---", *["---:"] * (len(COLUMNS) + 2)]]
    for group, count in Counter(result["group"] for result in results).items():
        own = [result for result in results if result["group"] == group]
        counts = [
            sum(result.get(key, "").startswith(word) for result in own)
            for key, word in COLUMNS.values()
        ]
        lines.append([group, *map(str, (count, *counts, sum(map(failed, own))))])
    table = [f"| {' | '.join(line)} |" for line in lines]
    bounds = [one for one in results if one.get("figures", "").startswith("bound")]
    return "\n".join([*table, "", *(f"- {one['name']}: {one['figures']}" for one in bounds)])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], help="patterns of model names")
    parser.add_argument("--log", type=Path, help="a file of results, one JSON object a line")
    parser.add_argument("--analysis-only", action="store_true", help="measure no field")
    options = parser.parse_args()
    if options.analysis_only and options.log:
        parser.error("a log holds whole checks: leave out --log or --analysis-only")
    warnings.simplefilter("ignore")
    torch.set_flush_denormal(True)
    jobs = [
        (entry.name, entry.group, partial(check_model, entry, not options.analysis_only))
        for entry in (*entries(), *zoo_small.entries())
    ]
    for name, check in zoo_several.CHECKS.items():
        jobs.append((name, "several inputs or outputs", partial(check_several, check)))
    for name, case in () if options.analysis_only else zoo_memory.CASES.items():
        jobs.append(
            (f"memory.{name}", "memory", partial(check_several, partial(zoo_memory.check, case)))
        )
    for path in sorted(SPECS.glob("*.yaml")):
        jobs.append((f"specs/{path.name}", "example specs", partial(check_spec, path)))
    jobs = [job for job in jobs if any(fnmatch(job[0], name) for name in options.names)]
    if not jobs:
        parser.error("no model has such a name")
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    earlier = {result["name"]: result for result in map(json.loads, logged)}
    results = []
    for name, group, check in jobs:
        result = earlier.get(name)
        if result is None or failed(result):
            start = time.process_time()
            found = check()
            seconds = round(time.process_time() - start, 1)
            print(f"{name:30} {seconds:5} s ", *found.values(), sep="  ", flush=True)
            result = {"name": name, "group": group, **found}
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(result), file=log)
        results.append(result)
    print(f"\n{summary(results)}")
    return any(map(failed, results))


if __name__ == "__main__":
    sys.exit(main())
