"""The keys of a report. JSON, CSV, `--get`, expectations and the schema all follow this table.

Each key is also an attribute of a row, in report/rows.py.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

KeyKind = Literal["shape", "shapes", "axes", "count", "bytes", "duration", "flag", "text", "words"]


class Key(NamedTuple):
    kind: KeyKind
    summary: str
    # The field of one output, or the cost of the layers in a row. Others say what the row is,
    # or name the command that works them out.
    topic: Literal["field", "cost", "solve", "stream", ""] = ""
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
    "local_lookahead": Key("axes", "lookahead with axis-wide layers as pointwise.", "field", "≤"),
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
        "bytes",
        "The most activation memory alive at once in a pass without gradients.",
        "cost",
        "≥",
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

# Figures of `solve` and `stream`. No report holds them: they are worked out for an expectation.
PLANNED = {
    "min_size": Key("axes", "The smallest input size that works.", "solve"),
    "max_size": Key("axes", "The largest.", "solve"),
    "coupled": Key("flag", "Whether the sizes of the axes depend on each other.", "solve"),
    "ratio": Key("axes", "Outputs for each input, in the long run.", "solve"),
    "lossless_size": Key("axes", "The next size that leaves no input unread.", "solve"),
    "lossless_padding": Key("axes", "The padding that reaches it.", "solve"),
    "proportional_size": Key("axes", "The next size that gives exactly the ratio.", "solve"),
    "proportional_padding": Key("axes", "The padding that reaches it.", "solve"),
    "halo": Key("axes", "The overlap that a tile needs, on its larger side.", "solve", "≤"),
    "halo_before": Key("axes", "The overlap before a tile.", "solve", "≤"),
    "halo_after": Key("axes", "The overlap after a tile.", "solve", "≤"),
    "local_halo": Key("axes", "halo with axis-wide layers counted as pointwise.", "solve", "≤"),
    "local_halo_before": Key("axes", "halo_before likewise.", "solve", "≤"),
    "local_halo_after": Key("axes", "halo_after likewise.", "solve", "≤"),
    "align": Key("axes", "What tiles start at multiples of.", "solve"),
    "history": Key("axes", "The past inputs that a chunk needs.", "solve", "≤"),
    "streams": Key("flag", "Whether the network can run chunk by chunk.", "stream"),
    "chunk": Key("axes", "The least input by which a stream advances.", "stream"),
    "latency": Key("axes", "chunk plus the lookahead away from the borders.", "stream"),
    "first_chunk": Key("axes", "The input that a stream needs to start.", "stream"),
    "start_lookahead": Key("axes", "The lookahead at the start of a stream.", "stream"),
    "chunk_ms": Key("duration", "chunk in milliseconds, given a rate.", "stream"),
    "latency_ms": Key("duration", "latency likewise.", "stream"),
    "first_chunk_ms": Key("duration", "first_chunk likewise.", "stream"),
    "start_lookahead_ms": Key("duration", "start_lookahead likewise.", "stream"),
    "state_bytes": Key("bytes", "All that a stream keeps between chunks.", "stream"),
    "cache": Key("count", "The steps of its input that a layer keeps.", "stream"),
    "delay": Key("count", "The steps by which a merge holds an input back.", "stream"),
}
EXPECTABLE = KEYS | PLANNED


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
