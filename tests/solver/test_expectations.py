"""The figures of `solve` and `stream` in expectations."""

import pytest
from torch import nn

import convcalc
from convcalc.keys import PLANNED

# By hand: an output reads 4 inputs back, and the frame of 2 that it stands at.
CAUSAL = ["conv:4,k3,causal", "ConstantPad1d((2,0),0)", "conv:4,k4,s2,name=down"]


def report(layers=CAUSAL, **options):
    return convcalc.analyze(layers, **({"size": 64, "rate": 1000} | options))


@pytest.mark.parametrize(
    ("met", "missed"),
    [
        ("halo=4", "halo<4"),
        ("halo_after.0=0", "halo_after.0>0"),
        ("history<=4ms", "history<=3ms"),
        ("align=2", "align=1"),
        ("min_size=2", "min_size<2"),
        ("max_size=unbounded", "max_size<=1M"),
        ("ratio=0.5", "ratio=1"),
        ("!coupled", "coupled"),
        ("streams", "!streams"),
        ("chunk=2", "chunk=1"),
        ("latency<=2ms", "latency<2ms"),
        ("latency_ms=2", "latency_ms=1"),
        ("state_bytes<=2MiB", "state_bytes<8B"),
        ("cache.conv1=2", "cache.conv1=1"),
    ],
)
@pytest.mark.parametrize("size", [64, None])
def test_met_and_missed(met, missed, size):
    found = report(size=size)
    found.expect(met)
    with pytest.raises(AssertionError, match="expected"):
        found.expect(missed)


def test_every_key_has_a_figure():
    found = report()
    for name, key in PLANNED.items():
        found["down"].expect(f"{name}>=0" if key.kind != "flag" else "streams")


def test_nothing_is_planned_unless_asked_for():
    found = report()
    found.expect("rf=6")
    found.to_dict()
    assert not found.rows.plans


@pytest.mark.parametrize(
    ("layers", "lines", "reason"),
    [
        (["conv:k3,p1,padding_mode=circular"], ["halo<=99", "halo!=1", "align>=1"], "other end"),
        (["conv:4,k3", "groupnorm:2"], ["halo<=99", "latency<=1s", "state_bytes!=1"], "groupnorm1"),
    ],
)
def test_what_is_not_known_passes_nothing(layers, lines, reason):
    for line in lines:
        with pytest.raises(AssertionError, match=reason):
            report(layers).expect(line)


def test_a_halo_that_depends_on_the_size_needs_one():
    layers = ["conv:k3,s2,tf_same"]  # it pads at the start only on an odd length
    report(layers, size=64).expect(halo_before=0)
    report(layers, size=65).expect(halo_before=2)
    with pytest.raises(convcalc.SpecError, match="depends on the input"):
        report(layers, size=None).expect(halo_before=0)


def test_a_bound_passes_only_what_it_proves():
    layers = ["convt:k1,s4", "conv:k3,p1"]
    solution = convcalc.solve(layers, size=64)
    assert solution.halo_exact == [False]
    report(layers).expect(f"halo<={solution.halo[0]}")
    with pytest.raises(AssertionError, match="shorter one may do"):
        report(layers).expect(halo=solution.halo[0])


def test_a_model_a_search_and_a_spec(tmp_path):
    convcalc.analyze(nn.Conv1d(1, 1, 5, padding=2), (1, 1, 32)).expect(halo=2, latency=3)
    assert convcalc.solve(["conv:k?"], size=64, expect="latency>=7").value == 7
    spec = tmp_path / "net.yaml"
    for halo, status in (2, 0), (1, 1):
        spec.write_text(f"input: [1, 1, 32]\nlayers: ['conv:k5,p2']\nexpect: {{halo: {halo}}}")
        assert convcalc.check(spec).status == status
