"""Random graphs, grown a layer at a time on the tensors that real torch gives."""

import inspect
import random
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod

import torch

from tests.layers.oracle.drawing import DRAWERS, INF, INPUTS, RANKS, Draw
from tests.layers.oracle.running import FUNCTIONS, run

JUNK = [
    *(0, -1, 1, 2, None, True, False, 2.0, 0.5, -0.5, INF, "same", "junk", ""),
    *((), [], (0,), (1,), (2,), [2], (2, 2), [1, 2], (1, 2, 1, 2), (None,), (None, 2)),
    *((True,), (2.0,), (0, 0), (-1, -1), ((1, 1),), ("same",)),
]
# What N stands for. They share no factor, so that neither fits by coincidence with the other.
BATCHES = (2, 3)
NO_ARGUMENTS = ("device", "process_group", "_weight", "_random_samples", "custom_encoder")
LARGEST = 20_000


@dataclass
class Step:
    """One layer, and what torch made of it. A size is None if it varies, but not in step with N."""

    type: str
    text: str
    junk: str | None
    output: tuple | None = None
    states: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    error: Exception | None = None


def written(value):
    return repr(value).replace("inf", "1e999").replace("'N'", "N")


def one_line(name, arguments, unnamed):
    """Up to `unnamed` leading arguments lose their names, in the order of torch's signature."""
    values, named = [], dict(arguments)
    for parameter in _signature(name)[:unnamed]:
        value = named.get(parameter.name, parameter.default)
        if parameter.kind != parameter.POSITIONAL_OR_KEYWORD or value in ("causal", "tf_same"):
            break
        if not named or callable(value) or parameter.name in NO_ARGUMENTS:
            break
        values.append(written(named.pop(parameter.name, value)))
    return f"{name}({', '.join(values + [f'{k}={written(v)}' for k, v in named.items()])})"


def _signature(name):
    if name in FUNCTIONS:
        return []
    kind = getattr(torch.nn, name)
    if issubclass(kind, torch.nn.RNNBase):
        # They declare *args; their base class has the order, after its `mode`.
        parameters = list(inspect.signature(torch.nn.RNNBase).parameters.values())[1:]
        return parameters[: {"RNN": 3, "GRU": 7, "LSTM": 8}[name]]
    parameters = inspect.signature(kind).parameters.values()
    return [parameter for parameter in parameters if not parameter.name.endswith("_value")]


def _shape(tensors):
    sizes = zip(*(tensor.shape for tensor in tensors), strict=False)
    return tuple(s[0] if len(set(s)) == 1 else "N" if s == BATCHES else _multiple(s) for s in sizes)


def _multiple(sizes):
    times = sizes[0] // BATCHES[0]
    return f"{times}N" if sizes == tuple(times * batch for batch in BATCHES) else None


def _is_count(size):
    return isinstance(size, int) and size > 0


class RandomNetwork:
    """`spec` is for convcalc, and `steps` hold torch's answers. It ends at a rejection."""

    def __init__(self, seed):
        self.d = d = Draw(random.Random(seed))
        names = sorted(DRAWERS)
        first = names[seed % len(names)]  # every type gets its turn, on an input meant for it
        shape = [d.of(1, 2, 3, 4, 4, 5, 6, 7, 8, 9, 12) for _ in range(d.of(*RANKS[first]))]
        shape[0] = d.of(1, 2, shape[0])
        free = d.chance(0.3)
        if free:
            shape[d.of(0, 0, 0, min(1, len(shape) - 1))] = "N"
        self.batches = BATCHES if free else (None,)
        self.spec = {"input": shape, "train": d.chance(0.3), "layers": []}
        self.tensors = {
            "input": [torch.ones([n if s == "N" else s for s in shape]) for n in self.batches]
        }
        self.ids = {"input"}  # what would be integers, if the input were
        self.steps = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._grow(first)

    def _grow(self, first):
        d, source = self.d, "input"
        for _ in range(d.int(1, 8)):
            step = self._add(self._type(source) if self.steps else first, source)
            while step.error and len(self.steps) > 1 and d.chance(0.7):  # or few would be deep
                del self.steps[-1], self.spec["layers"][-1]
                step = self._add(self._type(source), source)
            shapes = [step.output, *step.states.values()]
            # tests/layers/test_folded_batch.py goes on from a multiple of N.
            if step.error or not all(size == "N" or _is_count(size) for s in shapes for size in s):
                return
            if prod(size for size in step.output if size != "N") > LARGEST:
                return
            source = d.of(*self.tensors) if d.chance(0.2) else f"n{len(self.steps) - 1}"

    def _type(self, source):
        d, rank = self.d, self.tensors[source][0].dim()
        suited = [name for name in DRAWERS if rank in RANKS[name]]
        if source in self.ids and d.chance(0.15):
            return "Embedding"
        if not suited or d.chance(0.05):
            return d.of(*DRAWERS)
        return d.of(
            *([name for name in suited if INPUTS[name] != (1,)] if d.chance(0.15) else suited)
        )

    def _partner(self, shape):
        shapes = {key: _shape(tensors) for key, tensors in self.tensors.items()}
        ranked = [key for key in shapes if len(shapes[key]) == len(shape)]
        equal = [key for key in ranked if shapes[key] == shape]
        return self.d.of(*self.d.of(equal, ranked, ranked, list(shapes)))

    def _run(self, step, sources, dtype):
        return [
            run(
                step.text,
                [torch.ones_like(self.tensors[key][i], dtype=dtype) for key in sources],
                self.spec["train"],
                n,
            )
            for i, n in enumerate(self.batches)
        ]

    def _add(self, name, source):
        d, label, shape = self.d, f"n{len(self.steps)}", _shape(self.tensors[source])
        arguments, junk = DRAWERS[name](d, name, shape), None
        if arguments and d.chance(0.12):
            arguments[junk := d.of(*arguments)] = d.of(*JUNK)
        count = d.of(*INPUTS[name])
        sources = [source, *(self._partner(shape) for _ in range(count - 1))][:count]
        step = Step(name, one_line(name, arguments, d.of(0, 2, 3, 12)), junk)
        self.steps.append(step)
        self.spec["layers"].append(
            {"type": step.text, "name": label} | ({"from": sources} if sources else {})
        )
        ids = bool(sources) and self.ids.issuperset(sources)
        try:
            runs = self._run(
                step,
                sources,
                torch.int64 if ids and name.startswith("Embedding") else torch.float32,
            )
        except Exception as error:
            step.error = error
            return step
        with suppress(Exception):
            if ids and self._run(step, sources, torch.int64)[0][0].dtype == torch.int64:
                self.ids.add(label)
        outputs, states, weights = zip(*runs, strict=True)
        self.tensors[label], step.output = outputs, _shape(outputs)
        if weights[0] != weights[-1]:
            step.output = (None,)
        step.weights = weights[0]
        for key in states[0]:
            self.tensors[f"{label}.{key}"] = [each[key] for each in states]
            step.states[key] = _shape(self.tensors[f"{label}.{key}"])
        return step
