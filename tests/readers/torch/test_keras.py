"""Keras code, through its torch backend. The expected figures are Keras's own."""

import os
import sys

import pytest

from convcalc import ShapeError, analyze
from convcalc.readers.torch import load_model

STACK = "[layers.Conv2D(4, 3), layers.BatchNormalization(), layers.MaxPooling2D(name='pool')]"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", {**os.environ, "KERAS_HOME": str(tmp_path)})

    def load(text):
        imports = "import tensorflow as tf\nfrom tensorflow.keras import layers\nkeras = tf.keras\n"
        (tmp_path / "net.py").write_text(imports + text)
        return load_model("net.py")

    return load


@pytest.mark.parametrize(
    ("text", "given"),
    [
        (f"net = keras.Sequential([keras.Input((12, 12, 2)), *{STACK}])", {}),
        (f"net = keras.Sequential([keras.Input((None, None, 2)), *{STACK}])", {"size": 12}),
        (f"net = keras.Sequential({STACK})", {"input": (1, 12, 12, 2)}),
        (f"net = keras.Sequential({STACK})\nnet.predict(np.zeros((1, 12, 12, 2)))", {}),
        (
            f"net = keras.Sequential({STACK})\nnet.compile('sgd', 'mse')\n"
            "net.fit(np.zeros((4, 12, 12, 2)), np.zeros((4, 5, 5, 4)), batch_size=1, epochs=10**9)",
            {},
        ),
    ],
)
def test_a_sequential(script, text, given):
    model = script(text)
    report = analyze(model, **given)
    assert report.output == model.module.compute_output_shape((1, 12, 12, 2))
    assert report.params == model.module.count_params()
    assert report["pool"].rf == (4, 4) and report.verify().agrees


def test_several_inputs(script):
    model = script(
        "a, b = keras.Input((16, 2)), keras.Input((16, 3))\n"
        "conv = layers.Conv1D(4, 3, padding='causal')\n"
        "net = keras.Model([a, b], conv(layers.Concatenate()([a, b])))"
    )
    report = analyze(model)
    assert (report.output, report.rf, report.causal) == ((1, 16, 4), (3,), True)


def test_keras_own_shape_error_is_told_at_its_line(script):
    with pytest.raises(ShapeError, match=r"net.py:5: .*\(15, 2\)"):
        script("a = keras.Input((16, 2))\nlayers.Add()([a, layers.Conv1D(2, 2)(a)])")


def test_the_backend_is_torch_whatever_was_asked_for(cli, tmp_path):
    text = "import os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras\n"
    text += "net = keras.Sequential([keras.Input((9, 1)), keras.layers.Conv1D(2, 5)])"
    result = cli("--model", "-", "--get", "rf", stdin=text, env={"KERAS_HOME": str(tmp_path)})
    assert (result.returncode, result.stdout) == (0, "5\n")
