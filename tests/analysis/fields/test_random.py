"""Fields of random networks against dependencies measured on torch."""

import os
from collections import Counter

import pytest

from convcalc import limits
from tests.analysis.fields.checks import check_network, check_probe, check_traces
from tests.analysis.fields.graphs import Network

CASES = int(os.environ.get("CONVCALC_CASES", 400))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tally(seeds, probe=False, plain=False):
    counts = Counter()
    for seed in seeds:
        network = Network(seed, plain)
        try:
            report = check_network(network, counts)
            check_traces(network, report, counts)
            if probe:
                check_probe(report, counts)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {network.spec}") from error
    return counts


def test_figures_traces_and_the_probe_agree_with_torch():
    counts = tally(range(CASES), probe=True)
    for kind in ("span", "jump", "start", "lookahead", "trace", "confirmed"):
        assert counts[kind] > CASES, kind
    for kind in ("global", "lookahead behind copying padding", "lookahead of a collapsed axis"):
        assert counts[kind] > CASES / 5, kind
    assert counts["listed"] > CASES / 5
    assert counts["bound"] < counts["exact"] / 50


def test_everyday_layers_are_always_exact():
    counts = tally(range(CASES // 2), plain=True)
    assert counts["bound"] == 0
    assert counts["span"] > CASES


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [
        ("PERIOD", 2, "its pattern of reads is too long to list"),
        ("CHANNEL_PARTS", 1, "it takes apart channels that read different inputs"),
        ("CHANNEL_WIDTH", 1, "it takes apart channels that read different inputs"),
        ("BORDER_WORK", 3, "its borders are too wide to list"),
    ],
)
def test_listing_and_then_bounds_hold_past_each_limit(monkeypatch, limit, value, reason):
    seeds, reason = range(CASES // 2), f"{reason}, and the input is too large to list its reads"
    usual = tally(seeds)["listed"]
    monkeypatch.setattr(limits, limit, value)
    assert tally(seeds)["listed"] > usual
    monkeypatch.setattr(limits, "LISTED_WORK", 0)
    assert tally(seeds)[reason]
