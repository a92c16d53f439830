"""What --verify measures, and that it notices a wrong index map."""

import pytest

from convcalc import analyze
from convcalc.analysis.fields.figures import Figures
from convcalc.indexing import maps
from convcalc.layers import attention, conv, norm, pad
from convcalc.verify.fields import measure
from tests.conftest import ROOT

# The others take seconds, or have a field that is local only in part.
SPECS = [
    ROOT / f"specs/{name}.yaml" for name in ("alexnet", "conv_pool", "lenet5", "tcn", "wavenet")
]


def measured(layers, shape=(1, 2, 64)):
    return measure(analyze([layers], input=shape).network)


def by_figure(measurement):
    return {row.figure: row.measured for row in measurement.figures}


@pytest.mark.parametrize("spec", SPECS, ids=lambda path: path.stem)
def test_every_figure_of_the_examples_is_confirmed(spec):
    measurement = measure(analyze(spec).network)
    assert measurement.figures
    assert all(row.agrees for row in measurement.figures)
    assert not measurement.disagreements


def test_a_field_wider_than_the_input_is_measured_on_a_longer_one():
    figures = by_figure(
        measured("conv:k7,s2,p3 conv:k3,d8,p8 gap flatten linear:2", (1, 3, 16, 16))
    )
    assert (figures["rf H"], figures["local_rf H"], figures["jump W"]) == ("global", "39", "2")


def test_a_very_long_input_is_measured_on_a_shorter_one():
    figures = by_figure(measured("conv:k3,d1/2/4,causal", (1, 1, 10**9)))
    assert figures == {"rf L": "15", "jump L": "1", "lookahead L": "0"}


def test_borders_are_measured():
    assert by_figure(measured("ReflectionPad1d((6,0)) conv:k7"))["lookahead L"] == "6"


def test_a_power_pool_with_an_infinite_norm_is_measured():
    assert by_figure(measured("LPPool1d(-inf,(2,))"))["rf L"] == "2"


@pytest.mark.parametrize(
    ("layers", "shape", "why"),
    [
        ("InstanceNorm1d(1) conv:k3", (1, 1, 20), "an axis-wide layer hides it"),
        ("reshape:1,1,4 conv:k9,same", (1, 1, 4), "no output was seen to reach it"),
        ("conv:k3,same transpose(1,2) reshape:1,4,12", (1, 4, 12), "it is a bound"),
        ("conv:4096,k3 conv:k4001", (1, 1, 5000), "too large"),
    ],
)
def test_what_cannot_be_measured_is_not_confirmed(layers, shape, why):
    measurement = measured(layers, shape)
    assert not measurement.disagreements
    assert any(row.agrees is None for row in measurement.figures)
    assert why in " ".join(measurement.notes)


@pytest.mark.parametrize(
    ("layers", "shape", "layout"),
    [
        ("PReLU()", (1, 1, 1), "NHW"),
        ("transformer_layer:nhead=1,batch_first=true,norm_first=true", (1, 3, 1), "NHW"),
        ("adaptivemaxpool:3 LSTM(3,3)", (1, 4, 8), "NCL"),
        ("LocalResponseNorm(6)", (1, 2, 3), "NHW"),
        ("CrossMapLRN2d(1)", (1, 4, 3, 3), "NDHW"),
        ("CircularPad1d((1,-1))", (1, 2, 9), "NCL"),
    ],
)
def test_degenerate_layers_raise_no_false_alarm(layers, shape, layout):
    assert not measure(analyze([layers], input=shape, layout=layout).network).disagreements


def shifted(size, kernel, stride, dilation, left, right):
    return maps.Window(size, kernel, stride, dilation, left + 1, right - 1)


def wider(size, kernel, stride, dilation, left, right):
    return maps.Window(size, kernel + 1, stride, dilation, left + dilation, right)


def narrower(size, kernel, stride, dilation, left, right):
    return maps.Window(size, kernel - 1, stride, dilation, left - dilation, right)


def late(size, kernel, stride, dilation, padding, extra):
    return maps.Spread(size, kernel, stride, dilation, padding + 1, extra + 2)


def replicating(size, left, right, mode):
    return maps.Border(size, left, right, "replicate")


@pytest.mark.parametrize(
    ("family", "name", "planted", "layers"),
    [
        (conv, "Window", shifted, "conv:k3,p1"),
        (conv, "Window", wider, "conv:k3,p1"),
        (conv, "Window", narrower, "conv:k3,p1"),
        (conv, "Window", wider, "conv:k3,d64,p64"),  # only a longer input shows this one
        (conv, "Spread", late, "convtranspose:k4,s2"),
        (pad, "Border", replicating, "ReflectionPad1d((6,0))"),
        (norm, "Whole", maps.Window, "InstanceNorm1d(2)"),
        (attention, "Whole", maps.Prefix, "transpose:1,2 mha:num_heads=1,batch_first=true"),
    ],
)
def test_a_planted_index_map_fails(monkeypatch, family, name, planted, layers):
    layers = [f"relu {layers}", "relu"]
    assert analyze(layers, input=(1, 2, 64)).verify().agrees
    as_class = type(name, (), {"__new__": lambda _, *args: planted(*args)})
    monkeypatch.setattr(family, name, as_class)
    report = analyze(layers, input=(1, 2, 64))
    assert not report.verify().agrees


def test_a_read_that_only_nan_makes_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(attention, "Prefix", maps.Whole)
    layers = ["transpose:1,2 mha:num_heads=1,batch_first=true,causal"]
    measurement = analyze(layers, input=(1, 2, 64)).verify().measurement
    assert not measurement.witnesses
    assert [row.agrees for row in measurement.figures if "lookahead" in row.figure] == [None]


@pytest.mark.parametrize("figure", ["widest", "lookahead"])
@pytest.mark.parametrize("error", [-1, 1])
def test_a_planted_figure_is_not_confirmed(monkeypatch, figure, error):
    right = Figures._from_table

    def wrong(self, strand):
        spans = right(self, strand)
        return spans._replace(**{figure: getattr(spans, figure) + error}) if strand.map else spans

    monkeypatch.setattr(Figures, "_from_table", wrong)
    verification = analyze(["conv:k3,s2 convtranspose:k3,s2"], input=(1, 2, 64)).verify()
    assert not verification.complete
    assert verification.agrees == (error > 0)  # an output that reads too little is no proof


def test_a_longer_input_that_torch_cannot_hold_is_no_disagreement():
    found = measured(f"conv:k1,s{2**63 - 1}", (1, 1, 6))
    assert found.disagreements == []
    assert "jump L was not measured" in found.notes[0]
