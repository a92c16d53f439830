"""Reports on networks that are given no input."""

import json

import pytest
import torch
from torch import nn

import convcalc
from convcalc.errors import NoInput
from tests.solver.networks import EVERY_KIND, Network, seeds

FIELD = ("rf", "rf_min", "local_rf", "global_from", "jump", "start", "lookahead", "causal")
LAZY = "Conv2d(3,6,5) maxpool:2 flatten LazyLinear(10)"


def test_the_field_of_a_stack(cli):
    result = cli("-l", "conv:k3,d1/2/4", "--get", "rf", "--get", "jump", "--expect", "rf>=15")
    assert (result.returncode, result.stdout) == (0, "15\n1\n")
    assert cli("-l", "conv:k3,d1/2/4", "--expect", "causal").returncode == 1
    table = cli("-l", "Conv1d(2,4,3,2) conv:k3").stdout
    assert "(N, 4, (L - 3) // 2 + 1)" in table and "80 parameters" in table
    assert "256" not in table and "MACs\n" not in table


@pytest.mark.parametrize(
    ("layers", "key", "wanted"),
    [
        (LAZY, "params", "params>0"),
        (LAZY, "macs", "macs>0"),
        (LAZY, "activations", "activations>0"),
        (LAZY, "warnings", "warnings=none"),
        ("conv:8,k3", "params", "params<1000"),
        ("conv:8,k3", "output", "output=N,8,254"),
        ("conv:8,k3", "output.2", "output.2!=7"),
        ("conv:8,k3", "input", "rejected=false"),
        ("conv:k3 AdaptiveAvgPool1d(7)", "rf", "rf>=3"),
        ("conv:k3 Upsample(size=100000) conv:k3", "rf", "rf<=9"),
        ("maxpool:8 conv:k3,s16,tf_same", "lookahead", "lookahead<=999"),
        ("conv:k3,s2,tf_same", "causal", "causal=false"),
        ("slice(-1,0,5000) gap", "rf", "rf>=1"),
        ("conv:k3,p1,padding_mode=circular", "lookahead", "lookahead>=1"),
    ],
)
def test_what_depends_on_the_input_is_refused(layers, key, wanted):
    report = convcalc.analyze([layers])
    for ask in (lambda: report.get(key), lambda: report.expect(wanted)):
        with pytest.raises(NoInput, match="-i or --size"):
            ask()
    if key not in ("output", "output.2", "input"):
        assert key not in report.to_dict()
        with pytest.raises(NoInput):
            getattr(report, key)


@pytest.mark.parametrize(
    "options",
    [["--get", "params"], ["--expect", "macs>0"], ["--strict"], ["--verify"], ["--explain"]],
)
def test_the_command_line_refuses_it_too(cli, options):
    result = cli("-l", LAZY, *options)
    assert (result.returncode, result.stdout) == (2, "")
    assert "-i or --size" in result.stderr


def test_what_is_known_stands_beside_what_is_not(cli):
    report = convcalc.analyze([LAZY])
    report.expect(output=("N", 10), rf="global")
    assert report["conv1"].params == sum(map(torch.numel, nn.Conv2d(3, 6, 5).parameters()))
    report["conv1"].expect(output=("N", 6, "_", "_"), rf=5)
    for work in (report.verify, report.trace, lambda: report.reads([0, 0])):
        with pytest.raises(NoInput):
            work()
    content = json.loads(cli("-l", LAZY, "--format", "json").stdout)
    assert content["needs_input"] == [
        "params",
        "macs",
        "activations",
        "weight_bytes",
        "peak_bytes",
        "saved_bytes",
    ]
    assert content["layers"][0]["output"] == ["N", 6, "H - 4", "W - 4"]
    assert cli("-l", LAZY, "--format", "csv").stdout.endswith(",true,,,,,,\n")


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ("conv:k3x5", ("N", "C", "H", "W")),
        ("bn Conv3d(2,2,1)", ("N", 2, "D", "H", "W")),
        ("Linear(784,10) bn relu linear:3", ("N", 784)),
        ("Embedding(10,4) lstm:8,batch_first", ("N", "L")),
        ("GRU(5,7)", ("L", "N", 5)),
    ],
)
def test_the_layers_show_the_form_of_the_input(layers, shape):
    assert convcalc.analyze([layers]).input == shape


def test_check_tests_what_is_known(cli):
    for expected, status in (("rf: 5", 0), ("rf: 7", 1), ("params: 4", 2)):
        result = cli("check", "-", stdin=f"layers: ['conv:k3,d1/1']\nexpect: {{{expected}}}")
        assert result.returncode == status


def test_a_misfit_on_a_guessed_input_is_no_verdict(cli):
    result = cli("-l", "Conv1d(2,4,3) Conv1d(5,4,3)")
    assert result.returncode == 2 and "in_channels needs 5" in result.stderr


@pytest.mark.parametrize("seed", seeds(60))
def test_every_figure_that_is_given_holds_at_real_sizes(seed):
    network = Network(seed, 1, EVERY_KIND, heads=0.15)
    spec = {"layers": network.spec()["layers"], "layout": "NCL"}
    try:
        report = convcalc.analyze(spec)
    except NoInput as refusal:
        assert "need one" in refusal.problem or not any(network.shapes([n]) for n in range(1, 50))
        return
    for size in (*range(101, 108), 1021, 5040):
        if shapes := network.shapes([size]):
            sized = convcalc.analyze(spec, (1, 1, size))
            for row, real, shape in zip(report.layers, sized.layers, shapes[1:], strict=True):
                names = {"N": 1, "C": 1, "L": size}
                assert tuple(eval(str(formula), names) for formula in row.output) == shape
                for key in (key for key in FIELD if not row.lacks(key)):
                    assert getattr(row, key) == getattr(real, key), (row.name, key, size)
