"""The bytes as keys, by the command line."""

import csv
import json

import pytest

import convcalc

# Floats: 100 in, 4·98 after the convolution and after the ReLU, 4·49 after the pool; 16 weights.
SMALL = ("-i", "1,1,100", "-l", "conv:4,k3 relu avgpool:2")


def test_each_format_has_them(cli):
    wanted = {"weight_bytes": 64, "peak_bytes": 4 * (100 + 2 * 392), "saved_bytes": 4 * (100 + 392)}
    asked = [word for key in wanted for word in ("--get", key)]
    assert list(map(int, cli(*SMALL, *asked).stdout.split())) == list(wanted.values())
    assert json.loads(cli(*SMALL, "--format", "json").stdout).items() >= wanted.items()
    rows = list(csv.DictReader(cli(*SMALL, "--format", "csv").stdout.splitlines()))
    assert [row["saved_bytes"] for row in rows] == ["400", "1568", "0"]
    assert [row["peak_bytes"] for row in rows] == ["1968", "3536", "2752"]
    line = "Memory     32 B of float16 weights, 1.73 KiB peak in inference, 984 B saved"
    assert line in cli(*SMALL, "--dtype", "half").stdout


@pytest.mark.parametrize(
    ("condition", "status"),
    [("<=3536", 0), ("<3536B", 1), ("<=3.5KiB", 0), ("<=3.5 kB", 1), ("<=8G", 2), ("<=8ms", 2)],
)
def test_units(cli, condition, status):
    assert cli(*SMALL, "--expect", f"peak_bytes{condition}").returncode == status


def test_where_the_dtype_comes_from():
    spec = {"input": [1, 8], "layers": ["linear:2"]}
    assert convcalc.analyze(spec | {"dtype": "bf16"}).weight_bytes == 36
    assert convcalc.analyze(spec | {"dtype": "bf16"}, dtype="double").weight_bytes == 144
    assert convcalc.analyze(["relu"], "1,8:half").peak_bytes == 32
    with pytest.raises(convcalc.SpecError, match="--dtype float16"):
        convcalc.analyze(spec, "1,8:half")
    assert convcalc.analyze(["Linear(8,2,dtype=torch.float64)"], (1, 8)).weight_bytes == 144
    assert "dtype: bfloat16" in convcalc.convert(spec, to="yaml", dtype="bf16")
    with pytest.raises(convcalc.SpecError, match="one of float32"):
        convcalc.analyze(spec, dtype="int8")


def test_a_block_has_the_largest_peak_of_its_layers_and_the_sum_of_the_rest():
    report = convcalc.analyze("specs/resnet50.yaml")
    inside = [row for row in report.layers if row.name.startswith("layer2.")]
    assert report["layer2"].peak_bytes == max(row.peak_bytes for row in inside)
    assert report["layer2"].saved_bytes == sum(row.saved_bytes for row in inside)
    assert report.weight_bytes == 4 * 25_557_032  # torchvision's count


def test_with_no_input_only_the_weights_are_known():
    report = convcalc.analyze(["Conv1d(2,4,3)"])
    assert report.weight_bytes == 4 * 28
    with pytest.raises(convcalc.SpecError, match="depends on the input"):
        report.get("peak_bytes")
