"""Networks whose answers were recorded from torch 2.14.1 on the CPU, in eval mode."""

import json
from pathlib import Path

import pytest

import convcalc
from convcalc.verify import verify


def recorded(*names):
    for name in names:
        lines = (
            (Path(__file__).parents[1] / "cases" / f"{name}.jsonl").read_text("utf-8").splitlines()
        )
        for number, line in enumerate(lines, start=1):
            yield pytest.param(json.loads(line), id=f"{name}:{number}")


@pytest.mark.parametrize("case", list(recorded("shapes", "edges", "reports", "torch_facts")))
def test_recorded_answer(case):
    """`refused` marks what torch lets pass and convcalc does not."""
    try:
        report, failed = convcalc.analyze(case["layers"], input=case["input"]), None
    except convcalc.ShapeError as error:
        report, failed = error.report, error.index
    assert failed == (0 if "refused" in case else case["fails_at"])
    if "outputs" in case:
        assert [list(row.output) for row in report.layers] == case["outputs"]
        assert case["params"] in (None, report.params)
    elif failed is None:
        assert list(report.output) == case["output"]
    verification = verify(report.network, field=False)
    assert verification.disagreements == []
    if failed is not None:
        # Whether torch returns an empty tensor or raises depends on its backend.
        assert verification.rejection.verdict in ("confirmed", case.get("refused"))


@pytest.mark.parametrize("shape", [(0, 4, 8), (1, 0, 8), (1, 4, 0)])
def test_an_empty_input_is_refused(shape):
    with pytest.raises(convcalc.SpecError, match="not 0"):
        convcalc.analyze(["Conv1d(4, 6, 1)"], input=shape)


def test_only_lstm_has_a_projection():
    with pytest.raises(convcalc.SpecError, match="proj_size"):
        convcalc.analyze(["GRU(4, 6, proj_size=0)"], input=(5, 2, 4))
