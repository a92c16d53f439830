"""Exports the zoo's convolutional models with both of torch's exporters, and compares reports.

make zoo-onnx                        everything
make zoo-onnx ARGS='resnet50 vgg*'   the models whose names match
make zoo-onnx ARGS='--keep exports'  keep the files in that folder, and use those that are there
"""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import torch
import zoo_small
from huggingface_hub import hf_hub_download
from zoo_models import Entry, entries

import convcalc

FIGURES = ("output", "macs", "rf", "local_rf", "jump", "lookahead", "exact")
EXPORTERS = {"script": False, "dynamo": True}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def compare(entry: Entry, folder: Path) -> dict[str, str]:
    # Weights are drawn in full: the newer exporter merges branches whose weights are equal.
    torch.manual_seed(0)
    model = entry.build().eval()
    shape = entry.input or (1, *model.default_cfg["input_size"])
    wanted, outcomes = convcalc.analyze(model, shape).to_dict(), {}
    for exporter, dynamo in EXPORTERS.items():
        path = folder / f"{entry.name}.{exporter}.onnx"
        try:
            if not path.exists():
                torch.onnx.export(
                    model, (entry.example(shape),), path, dynamo=dynamo, verbose=False
                )
        except Exception:
            outcomes[exporter] = "not exported"
            continue
        try:
            got = convcalc.analyze(path).to_dict()
            wrong = [f"{k} {got[k]}, not {wanted[k]}" for k in FIGURES if got[k] != wanted[k]]
        except convcalc.Error as error:
            wrong = [str(error)]
        outcomes[exporter] = f"DIFFERS: {'; '.join(wrong)}" if wrong else "equal"
    return outcomes


def piper_voice() -> str:
    """A deployed file with sizes that depend on values. onnxruntime judges the rows before them."""
    path = hf_hub_download("rhasspy/piper-voices", VOICE)
    report = convcalc.analyze(path, size=50, vars={"nonzero": 50, "range": 300})
    return "equal" if report.verify().agrees else "DIFFERS: see --verify"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], help="patterns of model names")
    parser.add_argument("--keep", type=Path, help="a folder for the exported files")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    counts: Counter[tuple[str, str]] = Counter()
    for entry in (*entries(), *zoo_small.entries()):
        if entry.convolutional and any(fnmatch(entry.name, name) for name in options.names):
            with tempfile.TemporaryDirectory() as scratch:
                outcomes = compare(entry, options.keep or Path(scratch))
            print(f"{entry.name:30}", *(f"{k}: {v}" for k, v in outcomes.items()), flush=True)
            counts.update((name, text.partition(":")[0]) for name, text in outcomes.items())
    if any(fnmatch("piper", name) for name in options.names):
        print(f"{'piper':30}", outcome := piper_voice())
        counts["piper", outcome.partition(":")[0]] += 1
    if not counts:
        parser.error("no model has such a name")
    print("", *(f"{name}: {n} {what}" for (name, what), n in sorted(counts.items())), sep="\n")
    return any(what == "DIFFERS" for _, what in counts)


if __name__ == "__main__":
    sys.exit(main())
