"""Checks `--model` on public models: shapes, parameters, fields and round trips.

make zoo                          everything
make zoo ARGS='resnet50 vgg*'     the models whose names match
make zoo ARGS='--log zoo.jsonl'   keep each result, and skip the models that already passed
make zoo ARGS=--analysis-only     count the exact figures and the bounds, and measure nothing
make zoo ARGS='--workers 1'       one model at a time, in half the memory
"""

from __future__ import annotations

import argparse
import json
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import cache, partial
from multiprocessing import get_context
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


@cache
def jobs(measure: bool) -> dict[str, tuple[str, Callable[[], Result]]]:
    """Each check with its group, by name."""
    found = {
        entry.name: (entry.group, partial(check_model, entry, measure))
        for entry in (*entries(), *zoo_small.entries())
    }
    for name, check in zoo_several.CHECKS.items():
        found[name] = "several inputs or outputs", partial(check_several, check)
    for name, case in zoo_memory.CASES.items() if measure else ():
        found[f"memory.{name}"] = "memory", partial(check_several, partial(zoo_memory.check, case))
    for path in sorted(SPECS.glob("*.yaml")):
        found[f"specs/{path.name}"] = "example specs", partial(check_spec, path)
    return found


def start_worker() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # much of a check is Python, so a core does more for another worker
    torch.set_flush_denormal(True)


def run(name: str, measure: bool) -> Result:
    group, check = jobs(measure)[name]
    torch.manual_seed(0)
    start = time.process_time()
    found = check()
    seconds = round(time.process_time() - start, 1)
    print(f"{name:30} {seconds:5} s ", *found.values(), sep="  ", flush=True)
    return {"name": name, "group": group, **found}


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
    parser.add_argument("--workers", type=int, default=2, help="how many models to check at once")
    options = parser.parse_args()
    if options.analysis_only and options.log:
        parser.error("a log holds whole checks: leave out --log or --analysis-only")
    measure = not options.analysis_only
    names = [name for name in jobs(measure) if any(fnmatch(name, one) for one in options.names)]
    if not names:
        parser.error("no model has such a name")
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    earlier = {result["name"]: result for result in map(json.loads, logged)}
    results = [earlier[name] for name in names if name in earlier and not failed(earlier[name])]
    passed = {result["name"] for result in results}
    waiting = [name for name in names if name not in passed]
    with ProcessPoolExecutor(options.workers, get_context("spawn"), start_worker) as workers:
        for result in workers.map(partial(run, measure=measure), waiting):
            results.append(result)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(result), file=log)
    results.sort(key=lambda result: names.index(result["name"]))
    print(f"\n{summary(results)}")
    return any(map(failed, results))


if __name__ == "__main__":
    sys.exit(main())
