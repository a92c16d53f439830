"""The networks that conversion is tested on, and the ways to read its results back."""

import os
import random
import subprocess
import sys

import torch
import yaml

import convcalc
from convcalc.readers.spec import document
from convcalc.readers.spec.reading import Spec
from convcalc.shapes import at_batch
from tests.conftest import ROOT
from tests.layers.oracle.networks import RandomNetwork

CASES = int(os.environ.get("CONVCALC_CASES", 0))
SPECS = sorted((ROOT / "specs").glob("*.yaml"))
AWKWARD_NAMES = [
    *("class", "None", "null", "true", "forward", "training", "to", "self", "x", "out", "l", "F"),
    *("nn", "torch", "super", "float", "layers", "skip1", "output", "conv1", "conv2", "relu1"),
    *("0", "1", "007", "2x3", "a b", "a,b", "a: b", "# a", "[a]", "{0}", "a'b", 'a"""b', "a\\"),
    *("a\nimport os", "é", "ﬁ", "fi", "\u202e", "a\u2028b", "_", "__init__", "*a", "- a", "N"),
]


def every_type(count):
    """Specs that real torch ran, each cut before the layer that it rejected, with their reports."""
    for seed in range(count):
        network = RandomNetwork(seed)
        good = [step for step in network.steps if not (step.error or step.junk)]
        spec = {**network.spec, "layers": network.spec["layers"][: len(good)]}
        types, read = {step.type for step in good}, [one.get("from") for one in spec["layers"]]
        chain = [["input"], *([one["name"]] for one in spec["layers"])]
        if types & {"Embedding", "EmbeddingBag"} and (
            read != chain[: len(read)] or "Threshold" in types
        ):
            continue  # another branch may need the input as floats, or the ids go negative
        if good and good == network.steps[: len(good)]:
            try:
                yield spec, convcalc.analyze(spec)
            except convcalc.Error:
                continue  # one of torch's accidents, such as an empty axis


class Nested:
    """A random spec of groups, repeats, skips and shared weights, whose layers all keep a shape."""

    def __init__(self, seed, inputs=()):
        self.random = random.Random(seed)
        self.tensors, self.convs = list(inputs), []
        self.spec = {
            "name": self.random.choice(AWKWARD_NAMES),
            "input": [self.random.choice(["N", 2]), 4, 23],
            "vars": {"d": 1},
            "layers": [{"name": "start", "layers": []}, *self.entries(0, "")],
        }
        if inputs:
            self.spec["inputs"] = dict.fromkeys(inputs, self.spec.pop("input"))

    def entries(self, depth, prefix):
        pick, listed = self.random.choice, []
        names = self.random.sample(AWKWARD_NAMES, 6)
        for name in names[: self.random.randint(1, 6 - depth)]:
            named = prefix is not None and self.random.random() < 0.5
            entry = self.entry(depth, f"{prefix}{name}." if named else None)
            if "from" not in entry and self.random.random() < 0.2:
                entry["from"] = [pick(["input", "start", *self.tensors])]
            if named:
                entry["name"] = name
                self.tensors.append(prefix + name)
                if entry.get("type", "").startswith("Conv"):
                    self.convs.append(prefix + name)
            listed.append(entry)
        return listed

    def entry(self, depth, prefix):
        pick = self.random.choice
        kind = pick(["conv", "conv", "plain", "plain", "merge", *["group"] * 3 * (depth < 3)])
        if kind == "conv":
            padding = pick(["'same'", "'causal'"])
            entry = {"type": f"Conv1d(4, 4, 3, padding={padding}, dilation={pick('12d')})"}
            share = self.convs and self.random.random() < 0.3
            return entry | ({"shares": pick(self.convs)} if share else {})
        if kind == "plain":
            return {"type": pick(["relu", "bn", "maxpool:3,s1,p1", "reshape(-1, 4, 23)", "tanh"])}
        if kind == "merge":
            others = [pick(["input", "start", "-1", *self.tensors]) for _ in range(pick([1, 1, 2]))]
            return {"type": pick(["add", "mul"]), "from": [*others, "-1"]}
        body = pick(["layers", "layers", "residual", "loop"])
        if body == "loop":
            return {"layers": self.entries(depth + 1, None), "for": {"d": [1, 2, 3]}}
        return {body: self.entries(depth + 1, prefix)}


def nested(count):
    for seed in range(count):
        spec = Nested(seed).spec
        try:
            yield spec, convcalc.analyze(spec)
        except convcalc.Error:
            continue  # a name drawn at random meant another layer


def reread(text):
    yaml.safe_load(text)  # other tools must be able to read it too
    return Spec(document.load(text.encode(), "converted.yaml"))


def figures(report):
    """All of the JSON, but for what groups are called a type of."""
    whole = report.to_dict()
    if report.network.graph.frozen:  # a spec cannot say how long a model's code holds a tensor
        for row in (whole, *whole["layers"], *whole["blocks"], *whole["outputs"]):
            for inner in (row, *row.get("outputs", ())):
                inner |= dict.fromkeys(("peak_bytes", "peak_exact", "saved_bytes", "saved_exact"))
    return whole | {"blocks": [block | {"type": None} for block in whole["blocks"]]}


def built(code):
    """The last class of the code, which is the network."""
    names = {}
    exec(compile(code, "converted.py", "exec"), names)
    return list(names.values())[-1]()


def run_in_torch(model, report, batch=3):
    ids = any(row.type.startswith("Embedding") for row in report.layers)
    dtype = torch.int64 if ids else torch.float32
    inputs = [torch.zeros(at_batch(one.shape, batch), dtype=dtype) for one in report.inputs]
    with torch.no_grad():
        output = model.train(report.network.graph.train)(*inputs)
    if isinstance(output, dict):
        output = next(iter(output.values()))
    assert output.shape == at_batch(report.output, batch)
    assert sum(weight.numel() for weight in model.parameters()) == report.params


def lint(codes, folder):
    for number, code in enumerate(codes):
        (folder / f"net{number}.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", folder]
    result = subprocess.run([*command, "--select", "B,E,F,I,W"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[:3000]
