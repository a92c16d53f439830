"""The keys of a report: what JSON holds, `--get` prints and expectations test."""

from __future__ import annotations

from typing import Literal, NamedTuple

KeyKind = Literal["shape", "shapes", "axes", "count", "duration", "flag", "text", "words"]


class Key(NamedTuple):
    kind: KeyKind
    summary: str
    bound: str = ""  # where `exact` is false, the true value is at most (≤) or at least (≥) this
    timed: bool = False  # with a rate, it may be given in milliseconds


KEYS = {
    "name": Key("text", "The name of the network, layer or block."),
    "type": Key("text", "The layer's type."),
    "from": Key("words", "The layers that it reads."),
    "input": Key("shape", "The input shape."),
    "layout": Key("text", "A letter for each axis of the network's input."),
    "output": Key("shape", "The output shape."),
    "rf": Key("axes", "The widest span of inputs that one output reads.", "≤", True),
    "rf_min": Key("axes", "The narrowest such span.", "≤", True),
    "local_rf": Key("axes", "rf with axis-wide layers counted as pointwise.", "≤", True),
    "global_from": Key("text", "The first layer that mixes a whole axis."),
    "jump": Key("axes", "Input positions per output step.", "", True),
    "start": Key("axes", "The first input that output 0 reads, padding counted.", "≥", True),
    "lookahead": Key("axes", "How far past its own frame an output reads.", "≤", True),
    "causal": Key("flag", "Whether lookahead is at most 0 on the time axis."),
    "exact": Key("flag", "False where the field's figures are only bounds."),
    "rf_ms": Key("duration", "rf on the time axis in milliseconds, given a rate.", "≤"),
    "local_rf_ms": Key("duration", "local_rf likewise.", "≤"),
    "jump_ms": Key("duration", "jump likewise."),
    "lookahead_ms": Key("duration", "lookahead likewise.", "≤"),
    "params": Key("count", "Parameters, a shared one once."),
    "macs": Key("count", "Multiply-accumulates."),
    "macs_exact": Key("flag", "False where the cost of some operation is not known."),
    "activations": Key("count", "Output elements."),
    "weights": Key("shapes", "The shape of each weight, as in weights.bias."),
    "state": Key("shapes", "A recurrent layer's final states, as in state.h."),
    "warnings": Key("words", "The codes of the warnings."),
}
