"""The keys of a report. JSON, CSV, `--get`, expectations and the schema all follow this table.

Each key is also an attribute of a row, in report/rows.py.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

KeyKind = Literal["shape", "shapes", "axes", "count", "bytes", "duration", "flag", "text", "words"]


class Key(NamedTuple):
    kind: KeyKind
    summary: str
    # The field of one output, or the cost of the layers in a row. Others say what the row is.
    topic: Literal["field", "cost", ""] = ""
    bound: str = ""  # where it is not exact, the true value is at most (≤) or at least (≥) this

    @property
    def timed(self) -> bool:
        """Whether, with a rate, it may be given in milliseconds."""
        return self.kind == "axes"


KEYS = {
    "name": Key("text", "The name of the network, layer or block."),
    "type": Key("text", "The layer's type."),
    "from": Key("words", "The layers that it reads."),
    "input": Key("shape", "The input shape."),
    "layout": Key("text", "A letter for each axis of the network's input."),
    "output": Key("shape", "The output shape."),
    "rf": Key("axes", "The widest span of inputs that one output reads.", "field", "≤"),
    "rf_min": Key("axes", "The narrowest such span.", "field", "≤"),
    "local_rf": Key("axes", "rf with axis-wide layers counted as pointwise.", "field", "≤"),
    "global_from": Key("text", "The first layer that mixes a whole axis.", "field"),
    "jump": Key("axes", "Input positions per output step.", "field"),
    "start": Key("axes", "The first input that output 0 reads, padding counted.", "field", "≥"),
    "lookahead": Key("axes", "How far past its own frame an output reads.", "field", "≤"),
    "causal": Key("flag", "Whether lookahead is at most 0 along every input with time.", "field"),
    "exact": Key("flag", "False where the field's figures are only bounds.", "field"),
    "listed": Key("flag", "True where they hold for this input size alone.", "field"),
    "rf_ms": Key("duration", "rf on the time axis in milliseconds, given a rate.", "field", "≤"),
    "local_rf_ms": Key("duration", "local_rf likewise.", "field", "≤"),
    "jump_ms": Key("duration", "jump likewise.", "field"),
    "lookahead_ms": Key("duration", "lookahead likewise.", "field", "≤"),
    "params": Key("count", "Parameters, a shared one once.", "cost"),
    "macs": Key("count", "Multiply-accumulates.", "cost", "≥"),
    "macs_exact": Key("flag", "False where the cost of some operation is not known.", "cost"),
    "activations": Key("count", "Output elements.", "cost"),
    "weight_bytes": Key("bytes", "The parameters in bytes.", "cost"),
    "peak_bytes": Key(
        "bytes", "The most activation memory alive at once in inference.", "cost", "≥"
    ),
    "peak_exact": Key("flag", "False where some operation may hold more as it runs.", "cost"),
    "saved_bytes": Key("bytes", "What autograd keeps for backward, weights aside.", "cost", "≥"),
    "saved_exact": Key("flag", "False where what some operation keeps is not known.", "cost"),
    "dtype": Key("text", "The dtype of the network's floats, which the bytes are for."),
    "weights": Key("shapes", "The shape of each weight, as in weights.bias."),
    "state": Key("shapes", "Final recurrent states and caches, as in state.h."),
    "inputs": Key("shapes", "The shape of each input, as in inputs.mel."),
    "outputs": Key("shapes", "The shape of each output, as in outputs.1."),
    "warnings": Key("words", "The codes of the warnings."),
}


class Lack(NamedTuple):
    """What makes a cost only a lower bound."""

    flag: str  # the key that is then false
    reason: str  # with {} for the layer


LACKS = {
    "macs": Lack("macs_exact", "the cost of {} is not known"),
    "peak_bytes": Lack("peak_exact", "what {} holds as it runs is not known"),
    "saved_bytes": Lack("saved_exact", "what {} keeps for backward is not known"),
}


def keys_about(topic: str, durations: bool = False) -> list[str]:
    return [
        name
        for name, key in KEYS.items()
        if key.topic == topic and (durations or key.kind != "duration")
    ]
