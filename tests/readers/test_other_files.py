"""Files that are no spec: each is read, or is named with the way on."""

import json
import shlex

import pytest
import torch
from torch import nn

from convcalc import SpecError, analyze, convert, example
from convcalc.readers.origin import NeedsRunning

HEADER = "Layer (type)   Output Shape   Param #\n"


@pytest.mark.parametrize(
    ("name", "content", "what", "way_on"),
    [
        ("a.txt", f'Model: "m"\n{HEADER}c (Conv2D)  (None, 8, 8, 5)  95', "Keras summary", "onnx"),
        ("a.txt", "┃ Layer (type) ┃ Output Shape ┃ Param # ┃", "Keras summary", "--model"),
        ("a.txt", f"-----\n  {HEADER}Conv2d-1  [-1, 4, 8, 8]  40", "torchsummary", "--model"),
        ("a.txt", "====\nLayer (type:depth-idx)  Output Shape\n", "torchinfo", "--model"),
        ("a.yaml", "nc: 8\nbackbone:\n  # from\n  - [-1, 1, Conv, [8, 3]]", "YOLO", "yolo export"),
        ("a.yaml", "backbone:\n  # [from, n]\n  [[-1, 1, Conv, [8, 3]]]", "YOLO", "onnx"),
        ("a.cfg", "[net]\nbatch=1\n\n[convolutional]\nsize=3", "Darknet", "ONNX"),
        ("a.txt", 'name: "a"\nlayer {\n type: "ReLU"\n}', "Caffe", "ONNX"),
        ("config.json", '{"a": 1, "model_type": "bert"}', "Hugging Face", "--model"),
        ("a.json", '{"class_name": "Sequential", "config": {}}', "Keras config", "--model"),
        ("a.ipynb", '{"cells": []}', "notebook", "convcalc --model"),
        ("a.py", "import keras\nm = keras.Sequential([])", "Keras code", "convcalc --model"),
        ("a.py", "net = models.resnet18()", "has to run", "convcalc --model"),
        ("a.py", "while True: pass", "has to run", "convcalc --model"),
        ("weights", b'\x02\0\0\0\0\0\0\0{"', "weights alone", "--model"),
        ("a.h5", b"\x89HDF\r\n", "Keras model", "onnx"),
        ("a.tflite", b"\x1c\0\0\0TFL3", "TensorFlow", "tf2onnx"),
        ("a.model", b"\x08\x08\x12\x07pytorch", "ONNX", ".onnx"),
    ],
)
def test_a_format_is_named_with_the_way_on(tmp_path, name, content, what, way_on):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(SpecError) as caught:
        analyze(tmp_path / name)
    assert what in caught.value.problem and way_on in caught.value.fix


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_is_named_whatever_its_name_or_size(tmp_path):
    torch.save(nn.Linear(2200, 2200).state_dict(), tmp_path / "large")
    with pytest.raises(SpecError, match="does not read a torch checkpoint"):
        analyze(tmp_path / "large")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_torchscript_file_is_named(tmp_path):
    torch.jit.trace(nn.ReLU(), torch.zeros(1)).save(str(tmp_path / "traced.pt"))
    with pytest.raises(SpecError, match="does not read a TorchScript file"):
        analyze(tmp_path / "traced.pt")


def test_a_script_is_not_run_and_gets_the_command_to_copy(cli, tmp_path):
    (tmp_path / "my net.py").write_text("print('it', 'ran')\nclass Net(nn.Module): ...")
    options = ["-i", "1,3,8", "--expect", "rf>=3"]
    result = cli("solve", *options, "my net.py", cwd=tmp_path)
    command = shlex.split(result.stderr.partition("run it: ")[2])
    assert command == ["convcalc", "solve", *options, "--model", "my net.py"]
    assert result.returncode == 2 and "it ran" not in result.stdout + result.stderr
    with pytest.raises(NeedsRunning, match="--model '/"):
        analyze(tmp_path / "my net.py")


def test_a_printed_class_gets_the_line_to_edit(tmp_path):
    class Sorter(nn.Module):
        def __init__(self):
            super().__init__()
            self.look, self.decide = nn.Conv2d(1, 7, 3, padding="valid"), nn.Linear(252, 4)

    (tmp_path / "a.txt").write_text(str(model := Sorter()))
    with pytest.raises(SpecError) as caught:
        analyze(tmp_path / "a.txt")
    _, option, line = shlex.split(caught.value.fix.partition("run: ")[2])
    report = analyze([line.replace(" Linear", " flatten Linear")], (1, 1, 8, 8))
    assert (option, report.params) == ("-l", sum(map(torch.numel, model.parameters())))


def test_bare_lines_keep_their_places_and_take_variables(tmp_path):
    (tmp_path / "a.txt").write_text("Conv1d(4, w, 5)\n\n  Conv1d(9, 3, 3)\n")
    assert analyze(tmp_path / "a.txt", (1, 4, 9), vars={"w": 9}).output == (1, 3, 3)
    with pytest.raises(SpecError, match=r"a\.txt:1:1: .*unknown name 'w'"):
        analyze(tmp_path / "a.txt", (1, 4, 9))


@pytest.mark.parametrize(
    ("line", "message"),
    [("loss=0.25\n", "512 KiB"), ("- {step: 1, loss: 2}\n", "no type"), ("step: [1]\n", "'step'")],
)
def test_a_long_log_is_refused_before_it_is_parsed(tmp_path, line, message):
    # Had the parser reached the end, it would have complained of the open bracket.
    (tmp_path / "a.log").write_text(line * 70_000 + "a: [(")
    with pytest.raises(SpecError, match=message):
        analyze(tmp_path / "a.log")


def test_a_long_spec_is_still_read(tmp_path):
    padding = "# a comment\n" * 30_000
    for text in ("- conv:k3\n", "version: 1\nlayers: [conv:k3]\n", "x-a: 1\nlayers: [conv:k3]\n"):
        (tmp_path / "a.yaml").write_text(text + padding)
        assert analyze(tmp_path / "a.yaml").rf == (3,)


def test_an_examples_name_stands_for_it_unless_a_file_has_that_name(cli, tmp_path):
    assert cli("resnet50", "--get", "params", cwd=tmp_path).stdout == "25557032\n"
    assert cli("unet", "--get", "name", cwd=tmp_path).stdout == "unet\n"
    (tmp_path / "resnet50").write_text("- Linear(2, 1)")
    assert cli("resnet50", "--get", "params", cwd=tmp_path).stdout == "3\n"


def test_json_with_an_emoji(tmp_path):
    name = "🙂 \\ud83d\\ude42"
    (tmp_path / "a.json").write_text(json.dumps({"name": name, "layers": ["relu"]}))
    assert analyze(tmp_path / "a.json").name == name


def test_spellings_from_code_work_in_a_line():
    line = "F.relu SyncBatchNorm(3, process_group=None) torch.nn.functional.leaky_relu(0.2)"
    report = analyze([line], (2, 3, 4))
    assert [row.type for row in report.layers] == ["ReLU", "SyncBatchNorm", "LeakyReLU"]
    with pytest.raises(SpecError, match=r"write it in a spec, as \{type: .*, repeat: "):
        analyze(["conv:k3,repeat=2"])


def test_a_stack_of_decoder_layers():
    stack = "TransformerDecoder(TransformerDecoderLayer(4, 2, 8, batch_first=True), 3, LayerNorm(4)"
    layer = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True)
    model, inputs = (
        nn.TransformerDecoder(layer, 3, nn.LayerNorm(4)),
        {"x": (1, 8, 4), "m": (1, 5, 4)},
    )
    report = analyze([f"{stack}, memory=m)"], inputs)
    assert report.output == model(*map(torch.zeros, inputs.values())).shape
    assert report.params == sum(map(torch.numel, model.parameters()))
    assert [row.get("from")[1] for row in report.layers[:3]] == ["m"] * 3
    with pytest.raises(SpecError, match="memory=encoder"):
        analyze([f"{stack})"], inputs)


def test_convert_goes_by_the_name_of_its_output(cli, tmp_path):
    assert cli("convert", "tcn", "--set", "depth=11", "-o", "a.json", cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "a.json").read_text())["input"] == ["N", 8, 128]
    again, original = analyze(tmp_path / "a.json"), analyze(example("tcn"), vars={"depth": 11})
    assert [(r.name, r.rf) for r in again.layers] == [(r.name, r.rf) for r in original.layers]
    named = convert([{"type": "relu", "name": name} for name in ("1.10", "on", "007")], "json")
    assert [row.name for row in analyze(json.loads(named)).layers] == ["1.10", "on", "007"]
    result = cli("convert", "tcn", "-o", "folder/", cwd=tmp_path)
    assert result.returncode == 2 and not (tmp_path / "folder").exists()


def test_force_color_colours_a_pipe_unless_no_color_is_set(cli):
    for variables, coloured in (
        ({"FORCE_COLOR": "1", "NO_COLOR": ""}, True),
        ({"FORCE_COLOR": "0", "NO_COLOR": ""}, False),
        ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False),
    ):
        result = cli("-l", "conv:k3", env=variables)
        assert ("\x1b[" in result.stdout, "\x1b[" in result.stderr) == (coloured, coloured)
