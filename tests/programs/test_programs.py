"""Random programs and specs, against what real torch does with them.

A bound, a null or a refusal passes as long as it is true. A wrong exact figure never does.

    CONVCALC_CASES=10000 pytest -n 2 -rP tests/programs    # a long run
    CONVCALC_SEED=123 pytest -rP tests/programs            # one program, with its source
"""

import os
import traceback

import pytest
import torch

from tests.programs.drawing import draw, draw_several
from tests.programs.judging import judge
from tests.programs.several import judge_several

CASES = int(os.environ.get("CONVCALC_CASES", 200))
SEED = os.environ.get("CONVCALC_SEED")
SEEDS = [int(SEED)] if SEED else range(CASES)
SEVERAL = SEEDS[: len(SEEDS) // 4 or 1]  # a program with several inputs or outputs costs more
CHUNK = 100


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", range(0, len(SEEDS), CHUNK))
def test_no_figure_is_wrong(start):
    hold(draw, judge, SEEDS[start : start + CHUNK])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", range(0, len(SEVERAL), CHUNK))
def test_no_figure_of_any_output_for_any_input_is_wrong(start):
    hold(draw_several, judge_several, SEVERAL[start : start + CHUNK])


def hold(draw, judge, seeds):
    torch.set_num_threads(1)
    failures, reports = [], []
    for seed in seeds:
        program = draw(seed)
        if SEED:
            print(program)
        try:
            faults, report = judge(program, seed)
        except Exception:
            faults, report = [traceback.format_exc()], None
        if program.output:
            reports.append(report)
        if faults:
            failures.append("\n".join([f"CONVCALC_SEED={seed}", *faults, str(program)]))
    exact = sum(bool(report and report.exact) for report in reports)
    share = exact / max(len(reports), 1)
    print(f"exact figures for {exact} of the {len(reports)} programs that run ({share:.0%})")
    if failures:
        pytest.fail(
            "\n".join([f"{len(failures)} programs have faults\n", *failures]), pytrace=False
        )
    assert SEED or share > 0.4, "bounds always pass, so most of the test would be idle"
