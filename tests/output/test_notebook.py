"""The library's results under `print`, and in a notebook."""

from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

import convcalc

LINE = "conv:4,k3,d2,causal conv:k3,d2,causal"
HOSTILE = "<script>$x$&amp;\x1b[31m"


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_print_shows_what_the_command_line_does(cli, monkeypatch):
    printed = [
        cli(*command, "-i", "1,2,47", "-l", LINE, env={"NO_COLOR": "1"})
        for command in (["show"], ["solve"], ["trace", "--at", "40"])
    ]
    monkeypatch.setenv("FORCE_COLOR", "1")  # as Jupyter's kernel does
    report = convcalc.analyze([LINE], (1, 2, 47))
    table = str(report).replace(f"{report.layers[0].place}: ", "")
    assert table.split() == (printed[0].stdout + printed[0].stderr).replace("-l #1: ", "").split()
    assert str(convcalc.solve([LINE], (1, 2, 47))) + "\n" == printed[1].stdout
    assert str(report.trace([40])) + "\n" == printed[2].stdout
    assert "1×4×47 at conv1" in str(report["conv1"]) and "\n" not in repr(report.layers)


def test_a_failure_prints_too():
    assert "no input size works" in str(convcalc.solve(["Conv1d(1,2,3) Conv1d(3,1,1)"], (1, 1, 9)))
    with pytest.raises(convcalc.ShapeError) as caught:
        convcalc.analyze(["relu conv:k9"], (1, 1, 8))
    for text in (str(caught.value.report), "".join(Page(caught.value.report).texts)):
        assert "relu1" in text and "error: conv1" in text


def test_a_cell_shows_a_table_in_which_names_stay_text():
    spec = [{"type": "conv:k3,d2", "name": HOSTILE}]
    report = convcalc.analyze(spec, (1, 2, 47))
    assert {"Layer", "RF", "5", "1×2×43"} <= set(Page(report).texts)
    solution = convcalc.solve(spec, (1, 2, 47), layer=HOSTILE)
    for result in (report, report[0], report.trace([3]), solution, convcalc.analyze(spec)):
        page = Page(result)
        assert page.tags <= {"div", "table", "thead", "tbody", "tr", "th", "td", "pre"}
        assert "<script>$x$&amp;\\x1b[31m" in "".join(page.texts)


def test_a_plot_shows_inline():
    picture = convcalc.plot(convcalc.analyze([LINE], (1, 2, 47)))
    assert picture._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(convcalc.SpecError, match="-i or --size"):
        convcalc.plot(convcalc.analyze([LINE]))


@pytest.mark.parametrize("x", [torch.zeros(2, 3, 16), np.zeros((2, 3, 16))], ids=["torch", "numpy"])
def test_an_example_tensor_stands_for_its_shape(x):
    model = nn.Conv1d(3, 4, 5)
    y = model(torch.zeros(x.shape))
    for source in (model, ["Conv1d(3,4,5)"]):
        report = convcalc.analyze(source, x)
        assert report.output == y.shape
        report.expect(input=x, output=y)
        assert convcalc.solve(source, x, output=y).min_size == (16,)
        assert "[2, 3, 16]" in convcalc.convert(source, input=x)
    with pytest.raises(AssertionError, match="expected output = 2,3,16, got 2,4,12"):
        report.expect(output=x)
    assert convcalc.analyze({"input": x, "layers": ["relu"]}).output == x.shape
    with pytest.raises(convcalc.SpecError, match="input="):
        convcalc.analyze(model, size=x)
