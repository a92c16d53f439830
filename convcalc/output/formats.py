"""A report for programs and documents: JSON, CSV and Markdown."""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from convcalc.keys import KEYS
from convcalc.output.figures import settings_text
from convcalc.output.text import printable, with_ascii_signs
from convcalc.report.report import Report
from convcalc.report.values import bare, field_value

_FIELD_KEYS = [name for name, key in KEYS.items() if key.kind == "axes"]
_TEXT_COLUMNS = ("name", "type", "from", "settings")
_COLUMNS = (
    *_TEXT_COLUMNS,
    "output",
    *_FIELD_KEYS,
    "causal",
    "exact",
    "params",
    "macs",
    "activations",
)
_IN_MARKDOWN = ("name", "type", "settings", "output", "rf", "jump", "lookahead", "params", "macs")


def print_json(content: Mapping[str, Any]) -> None:
    """A key a line, and a layer a line, which suits people, diff and grep alike."""

    def value_text(value: Any) -> str:
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    entries = (f"  {json.dumps(key)}: {value_text(value)}" for key, value in content.items())
    print("{\n" + ",\n".join(entries) + "\n}")


def _records(report: Report) -> Iterator[dict[str, str]]:
    settings: dict[int, str] = {}
    figures: dict[int, dict[str, str]] = {}
    for row in report.layers:
        fields, fitted = row.fields, report.network.fitted[row.tensor.node]
        if id(fitted) not in settings:
            settings[id(fitted)] = with_ascii_signs(settings_text(fitted))
        if id(fields) not in figures:
            figures[id(fields)] = {
                **{
                    key: with_ascii_signs(bare([field_value(f, key) for f in fields]))
                    for key in _FIELD_KEYS
                },
                "exact": bare(row.exact),
            }
        yield {
            "name": str(row.name),
            "type": fitted.layer.name,
            "from": ",".join(map(report.network.graph.name_of, row.sources)),
            "settings": settings[id(fitted)],
            "output": ",".join(map(str, fitted.output.shape)),
            **figures[id(fields)],
            "causal": "" if row.causal is None else bare(row.causal),
            "params": str(row.params),
            "macs": ("" if row.macs_exact else ">=") + str(row.macs),
            "activations": str(row.activations),
        }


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
