"""Timing whole processes and calls side by side."""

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
        return duration + (f", {self.mebibytes:.0f} MiB" if self.mebibytes else "")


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


def call(function, *arguments, clock=time.perf_counter):
    def run():
        start = clock()
        function(*arguments)
        return Cost(clock() - start)

    return run


def side_by_side(jobs, rounds, warm_up=True):
    """The median cost of each job, taking turns so that all meet the same machine."""
    runs = [[job() for job in jobs] for _ in range(rounds + warm_up)][warm_up:]
    return [
        Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*runs, strict=True)
    ]


def ratio(ours, theirs):
    factor = theirs.seconds / ours.seconds
    return f"{factor:,.1f}x faster" if factor > 1.5 else f"{1 / factor:.2f}x the time"


def table(title, *headers):
    print(f"\n### {title}\n")
    row(*headers)
    row(*["---"] * len(headers))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
