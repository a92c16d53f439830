"""A report as CSV or Markdown, with one record for each layer."""

from __future__ import annotations

import csv
import re
import sys
from collections.abc import Iterator
from functools import partial

from convcalc.analysis.fields.figures import Field
from convcalc.keys import KEYS, LACKS
from convcalc.output.figures import settings_text
from convcalc.output.summary import layout_note
from convcalc.output.text import printable, say, with_ascii_signs
from convcalc.report.report import Report, Row
from convcalc.report.values import bare, field_value

_FIELD_KEYS = [name for name in Field._fields if name in KEYS and KEYS[name].kind == "axes"]
_BYTE_KEYS = [name for name, key in KEYS.items() if key.kind == "bytes"]
_TEXT_COLUMNS = ("name", "type", "from", "settings")
_IN_MARKDOWN = ("name", "type", "settings", "output", "rf", "jump", "lookahead", "params", "macs")
_COLUMNS = (
    *_TEXT_COLUMNS,
    "output",
    *_FIELD_KEYS,
    "causal",
    "exact",
    "params",
    "macs",
    "activations",
    *_BYTE_KEYS,
)


def _records(report: Report) -> Iterator[dict[str, str]]:
    """A row for each layer, and for each output if there are several."""
    network, blanked = report.network, False
    several = len(network.graph.outputs) > 1 and not network.rejection
    settings: dict[int, str] = {}
    figures: dict[int, dict[str, str]] = {}
    for row in [*report.layers, *(report.outputs if several else ())]:
        fields, fitted = row.fields, network.fitted[row.tensor.node]
        if id(fields) not in figures or report.rows.open:
            figures[id(fields)] = {
                key: with_ascii_signs(bare([field_value(f, key) for f in fields]))
                for key in _FIELD_KEYS
                if not row.lacks(key)
            } | {"exact": _cell(row, "exact")}
        record = {
            "name": str(row.name),
            "type": str(row.type),
            "from": ",".join(map(network.graph.name_of, row.sources)),
            "output": bare(row.output),
            **figures[id(fields)],
            "causal": _cell(row, "causal"),
        }
        # An output has no cost of its own, so that the columns add up.
        if row.kind == "layer":
            if id(fitted) not in settings or report.rows.open:
                settings[id(fitted)] = with_ascii_signs(settings_text(row))
            record["settings"] = settings[id(fitted)]
            record |= {
                key: _cell(row, key) for key in ("params", "activations", "macs", *_BYTE_KEYS)
            }
            for key, lack in LACKS.items():
                if record[key] and not getattr(row, lack.flag):
                    record[key] = ">=" + record[key]
        if network.readings and network.rests_on_a_guess(row.tensor):
            record |= dict.fromkeys(_guessed_keys(row), "")
            blanked = True
        yield dict.fromkeys(_COLUMNS, "") | record
    for name, tensor, is_state in network.graph.outputs if several else ():
        if is_state:
            yield dict.fromkeys(_COLUMNS, "") | {
                "name": f"outputs.{name}",
                "type": "state",
                "from": network.graph.name_of(tensor),
                "output": bare(report.rows.shape(tensor)),
            }
    if blanked:
        sys.stdout.flush()
        say(f"some cells are empty: the layout {layout_note(network)}", sys.stderr, "note")


def _cell(row: Row, key: str) -> str:
    value = None if row.lacks(key) else getattr(row, key)
    return "" if value is None else bare(value)


def _guessed_keys(row: Row) -> Iterator[str]:
    """The columns in which another possible layout would give another figure."""
    for key in _FIELD_KEYS:
        if row.network.disputed(row.tensor, partial(field_value, key=key)):
            yield key
    if row.network.disputed(row.tensor, lambda field: bool(field.doubt)):
        yield "exact"


def print_csv(report: Report) -> None:
    writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for record in _records(report):
        for key in _TEXT_COLUMNS:
            # A spreadsheet would run a cell that starts with one of these.
            record[key] = "'" * record[key].lstrip().startswith(("=", "+", "-", "@")) + record[key]
        writer.writerow({key: printable(cell) for key, cell in record.items()})


def markdown_text(cell: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(cell))


def print_markdown(report: Report) -> None:
    print(f"| {' | '.join(_IN_MARKDOWN)} |")
    print(
        "|"
        + "".join("---|" if key in (*_TEXT_COLUMNS, "output") else "--:|" for key in _IN_MARKDOWN)
    )
    for record in _records(report):
        print(f"| {' | '.join(markdown_text(record[key]) for key in _IN_MARKDOWN)} |")
