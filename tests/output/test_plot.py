"""Pictures: what they hold, and how they are written."""

import sys
from xml.etree import ElementTree

import pytest
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.image import imread

import convcalc
from tests.conftest import ROOT


def words_in(path):
    return [text.text for text in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture
def panels(monkeypatch, tmp_path):
    """Plots a report, and returns the panels of the figure that was saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (saved.append(a[0]), save(*a, **k)))

    def draw(report, **options):
        convcalc.plot(report, tmp_path / "picture.svg", **options)
        return saved[-1].axes

    return draw


def test_a_series_gets_its_growth_and_its_cone(panels):
    growth, cone = panels(convcalc.analyze(["conv:k2,d1/2,causal"], size=8), at=[5])
    curve, input_size = growth.lines
    assert (list(curve.get_xdata()), input_size.get_xdata()[0]) == ([1, 2, 4], 8)
    lines = [
        line.tolist()
        for drawn in cone.collections
        if isinstance(drawn, LineCollection)
        for line in drawn.get_segments()
    ]
    assert sorted(lines) == [
        [[3, 1], [2, 0]],
        [[3, 1], [3, 0]],
        [[5, 1], [4, 0]],
        [[5, 1], [5, 0]],
        [[5, 2], [3, 1]],
        [[5, 2], [5, 1]],
    ]


def test_an_image_gets_its_path_counts(panels):
    _, paths = panels(convcalc.analyze(["conv:k2x1 conv:k2x3"], size=(4, 4)), at=[0, 1])
    shares = paths.images[0].get_array().filled(0)
    assert (2 * shares).tolist() == [[0, 1, 1, 1], [0, 2, 2, 2], [0, 1, 1, 1], [0, 0, 0, 0]]


def test_a_norm_over_the_whole_image_does_not_hide_the_local_field(panels):
    _, paths = panels(convcalc.analyze(["conv:k3,same inorm conv:k3,same"], size=(64, 64)))
    assert paths.images[0].get_array().count() == 5 * 5
    assert "4,096 inputs" in paths.get_title("left")


def test_long_names_stay_apart(panels):
    names = [f"{'x' * 30}{part}{'y' * 30}" for part in ("enc", "mid", "dec")]
    growth, _ = panels(convcalc.analyze([f"conv:k3,name={name}" for name in names], size=(9, 9)))
    labels = [label.get_text() for label in growth.get_yticklabels()]
    assert all(part in label for part, label in zip(("enc", "mid", "dec"), labels[1:], strict=True))


@pytest.mark.parametrize(
    ("source", "size", "words"),
    [
        ("specs/wavenet.yaml", 57_600_000, "receptive field: 1024"),
        ("specs/wav2vec2.yaml", None, "receptive field: global (local 400)"),
        ("specs/resnet50.yaml", None, "input: 224"),
        (["conv:k3 maxpool:2"], (8, 9, 10), "input W: 10"),
        (["conv:k3,name=a gap mul:from=a"], (10**5, 10**5), "share read (too many paths to count)"),
        (["convt:k1,s2"], 2, "output 1 of convtranspose1 reads 0 inputs"),
        (["relu"], 1, "relu1"),
    ],
)
def test_awkward_networks_are_drawn(tmp_path, source, size, words):
    source = ROOT / source if isinstance(source, str) else source
    at = [1] if "reads 0" in words else None
    convcalc.plot(convcalc.analyze(source, size=size), tmp_path / "a.svg", at=at)
    assert words in words_in(tmp_path / "a.svg")


def test_names_stay_text(tmp_path):
    title, name = "<script>&$\\frac$", "$a^$<b>"
    spec = {"name": title, "input": [1, 1, 9], "layers": [{"type": "conv:k3", "name": name}]}
    convcalc.plot(convcalc.analyze(spec), tmp_path / "a.svg")
    assert {name, f"{title} on 1×1×9"} <= set(words_in(tmp_path / "a.svg"))


def test_a_file_is_replaced_only_with_force(cli, tmp_path):
    path = tmp_path / "field.PNG"
    path.write_text("mine")
    arguments = ("plot", "specs/tcn.yaml", "--layer", "level2", "--at", "40", "-o", path)
    assert (cli(*arguments).returncode, path.read_text()) == (2, "mine")
    assert cli(*arguments, "--force").returncode == 0
    assert imread(path).std() > 0


def test_what_cannot_be_drawn_is_refused(tmp_path, monkeypatch):
    report = convcalc.analyze(["conv:k3"], size=9)
    with pytest.raises(convcalc.SpecError, match=r"\.svg or \.png"):
        convcalc.plot(report, tmp_path / "a.yaml")
    with pytest.raises(convcalc.SpecError, match="no position axis"):
        convcalc.plot(convcalc.analyze(["linear:2"], (4, 8)), tmp_path / "a.svg")
    with pytest.raises(convcalc.SpecError, match="at most 1,000,000,000,000 positions"):
        convcalc.plot(convcalc.analyze(["conv:k3"], size=2**62), tmp_path / "a.svg")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(convcalc.SpecError, match="pip install matplotlib"):
        convcalc.plot(report, tmp_path / "a.svg")
    assert list(tmp_path.iterdir()) == []
