"""What a check reports."""

from __future__ import annotations

from typing import NamedTuple

WARNINGS = {
    "along-batch": "Recurrence or attention runs along the batch.",
    "mixed-axes": "A reshape mixes axes where a transpose was probably meant.",
    "changed-batch": "A reshape gives the output another batch than the input's.",
    "holes": "An output skips inputs inside its own field.",
    "unread-input": "Some inputs are read by no output.",
    "unequal-rates": "Series with stated rates are joined in steps of different durations.",
    "short-input": "A time series is shorter than the field, so every output reads padding.",
}
NOTES = {
    "dropped-tail": "The last inputs, less than one jump or a deliberate delay, are never read.",
    "train-leak": "A causal network would read the future in train mode.",
    "shifted": "An unpadded stack's outputs are shifted against its inputs.",
    "wasted-taps": "A kernel's outer taps can only ever read padding.",
    "unchecked": "The check for holes and skipped inputs gave up.",
}
CODES = WARNINGS | NOTES


class Finding(NamedTuple):
    code: str
    is_warning: bool  # False for a note, which never fails a run
    node: int
    message: str
    fix: str


def finding(code: str, node: int, message: str, fix: str) -> Finding:
    return Finding(code, code in WARNINGS, node, message, fix)
