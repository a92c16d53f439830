"""Timing whole processes and calls side by side.

With BENCH_ONCE=1 each job runs once, which shows that it works but not how fast it is.
"""

import os
import statistics
import subprocess
import time
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    mebibytes: float = 0.0

    def __str__(self):
        duration = f"{self.seconds:.2f} s" if self.seconds >= 1 else f"{self.seconds * 1e3:.3g} ms"
        return duration + (f", {self.mebibytes:,.0f} MiB" if self.mebibytes else "")


def process(*command, status=0, **variables):
    """A job that runs the command, which must end with `status`."""

    def run():
        start = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **variables},
        )
        _, ended, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(ended)
        if child.returncode != status:
            raise SystemExit(f"{command} ended with {child.returncode}")
        return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)

    return run


def call(function, *arguments):
    def run():
        start = time.perf_counter()
        function(*arguments)
        return Cost(time.perf_counter() - start)

    return run


def side_by_side(jobs, rounds, warm_up=True):
    """The median cost of each job, taking turns so that all meet the same machine."""
    if os.environ.get("BENCH_ONCE"):
        rounds, warm_up = 1, False
    runs = [[job() for job in jobs] for _ in range(rounds + warm_up)][warm_up:]
    return [
        Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*runs, strict=True)
    ]


def ratio(ours, theirs):
    factor = theirs.seconds / ours.seconds
    speed = f"{factor:,.1f}x faster" if factor > 1.5 else f"{1 / factor:.2f}x the time"
    if not ours.mebibytes:
        return speed
    return f"{speed}, {ours.mebibytes / theirs.mebibytes:.2f}x the memory"


def beside(work, ours, name, theirs, *target):
    """A row that compares two costs."""
    row(work, ours, f"{name}: {theirs}", ratio(ours, theirs), *target)


def table(title, *headers):
    print(f"\n### {title}\n")
    row(*headers)
    row(*["---"] * len(headers))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
