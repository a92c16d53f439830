"""Times convcalc beside its peers in one run, and prints the tables of docs/performance.md."""

import argparse
import compileall
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
from timing import process, ratio, row, side_by_side, table

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
HOUR = ["-i", "1,1,57600000"]


def convcalc(*arguments, **options):
    return process(BIN / "convcalc", *arguments, **options)


def python(code):
    return process(sys.executable, "-c", code)


def written(folder, name, text):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def against(work, ours, name, theirs, rounds):
    costs = side_by_side([ours, theirs], rounds)
    row(work, costs[0], f"{name}: {costs[1]}", ratio(*costs))


def targets(folder, vision):
    table("Whole process, beside peers", "Work", "convcalc", "Peer or floor", "Ratio")
    one_liner, import_torch = convcalc(*peers.STEM), python("import torch")
    shapeflow = process(BIN / "tsf", "check", written(folder, "stem.py", peers.SHAPEFLOW_STEM))
    torchvision = process(vision, "-c", peers.TORCHINFO_RESNET)
    against("One-liner to a table", one_liner, "torchinfo", python(peers.TORCHINFO_STEM), 7)
    against("The same", one_liner, "bare Typer and Rich", python(peers.BARE_TYPER), 31)
    against("`--get`", convcalc(*peers.STEM, "--get", "output"), "`tsf check`", shapeflow, 31)
    against("`check`, 1 spec", convcalc("check", "specs/tcn.yaml"), "`tsf check`", shapeflow, 31)
    shipped = sorted((ROOT / "specs").glob("*.yaml"))
    for count in (20, 200):
        for index in range(count):
            text = shipped[index % len(shipped)].read_text(encoding="utf-8")
            written(folder, f"{count}/{index}.yaml", text)
        job = convcalc("check", folder / str(count))
        against(f"`check`, {count} specs", job, "`import torch`", import_torch, 5)
    against(
        "ResNet-50 spec to a table", convcalc("specs/resnet50.yaml"), "torchinfo", torchvision, 5
    )
    model = ["--model", "torchvision.models:resnet50", "-i", "1,3,224,224"]
    job = process(vision, "-m", "convcalc", *model)
    against("ResNet-50 `--model` to a table", job, "torchinfo", torchvision, 5)
    job = convcalc(*peers.STEM, "--verify")
    against("`--verify` of a one-liner", job, "`import torch`", import_torch, 9)


def onnx(folder, vision):
    table("Whole process, ResNet-50 from ONNX", "Work", "convcalc", "Peer or floor", "Ratio")
    for work, dynamo in (("Weights in the file", False), ("Weights beside it", True)):
        path = folder / f"resnet50-{dynamo}.onnx"
        code = peers.EXPORT_RESNET.format(path=str(path), dynamo=dynamo)
        subprocess.run([vision, "-c", code], check=True, capture_output=True)
        load = python(f"import onnx; onnx.load({str(path)!r})")
        against(work, convcalc(path), "`import onnx` and `onnx.load`", load, 11)
        tool = python(f"import onnx_tool; onnx_tool.model_profile({str(path)!r})")
        against("The same", convcalc(path), "onnx-tool", tool, 5)


def library(folder, vision):
    subprocess.run([vision, ROOT / "benchmarks/in_process.py"], check=True)


def attention(folder, vision):
    subprocess.run([vision, ROOT / "benchmarks/attention.py"], check=True)


def scaling(folder, vision):
    counts, forms = (1_000, 10_000, 100_000), ("table", "json", "csv", "markdown")
    table("Whole process, by number of layers", "Network", "Format", *(f"{n:,}" for n in counts))
    for name, make in (("Chain", peers.chain), ("Dense skips", peers.dense_skips)):
        paths = [written(folder, f"{count}.yaml", make(count)) for count in counts]
        for form in forms:
            jobs = [convcalc(path, "--format", form) for path in paths]
            row(name, form, *side_by_side(jobs, 3, warm_up=False))


def commands(folder, vision):
    table("Whole process, beside the same network's table", "Work", "Time", "Table", "Ratio")

    def beside_table(work, network, *arguments, command="show", status=0, rounds=5):
        job = convcalc(command, *network, *arguments, status=status)
        ours, base = side_by_side([job, convcalc(*network, "--depth", "0")], rounds)
        row(work, ours, base, ratio(ours, base))

    unet, wavenet, resnet = ([f"specs/{name}.yaml"] for name in ("unet", "wavenet", "resnet50"))
    picture = ["-o", folder / "plot.svg", "--force"]
    beside_table("`trace`, U-Net", unet, "--at", "200,200", command="trace")
    beside_table("`trace`, WaveNet on an hour", wavenet + HOUR, "--at", "-1", command="trace")
    beside_table("`trace --counts`, U-Net", unet, "--at", "200,200", "--counts", command="trace")
    beside_table("`plot`, TCN", ["specs/tcn.yaml"], *picture, command="plot", rounds=3)
    beside_table("`plot`, ResNet-50", resnet, *picture, command="plot", rounds=3)
    beside_table("`--verify`, ResNet-50", resnet, "--verify", rounds=3)
    beside_table("`--verify`, U-Net", unet, "--verify", rounds=3)
    for target in ("yaml", "torch"):
        beside_table(
            f"`convert --to {target}`, ResNet-50", resnet, "--to", target, command="convert"
        )
    beside_table("A misfit, with the nearest sizes", unet, "-l", "add:from=input", status=1)
    beside_table("A misspelt layer", unet, "-l", "cnov:3", status=2)
    for kernel in (100, 10**9):
        network = ["--size", 2 * 10**9, "-l", f"conv:k{kernel} maxpool:2"]
        beside_table(f"`solve`, smallest size near {kernel:,}", network, command="solve")
    solved = {
        path.stem: side_by_side([convcalc("solve", path), convcalc(path)], 3)
        for path in sorted((ROOT / "specs").glob("*.yaml"))
    }
    worst = max(solved, key=lambda name: solved[name][0].seconds / solved[name][1].seconds)
    row(f"`solve`, the slowest shipped spec ({worst})", *solved[worst], ratio(*solved[worst]))


def others(folder, vision):
    table("Whole process, the rest", "Work", "Time")
    text = (ROOT / "specs/unet_padded.yaml").read_text(encoding="utf-8")
    aligned = written(
        folder, "aligned.yaml", text.replace("2,bilinear", "2,bilinear,align_corners")
    )
    vocoder = written(folder, "vocoder.yaml", peers.VOCODER)
    completing = {
        "_CONVCALC_COMPLETE": "complete_bash",
        "COMP_WORDS": "convcalc ch",
        "COMP_CWORD": "1",
    }
    jobs = {
        "`--help`": convcalc("--help"),
        "Completion": convcalc(**completing),
        **{
            f"ResNet-50 at {side:,}×{side:,}": convcalc("specs/resnet50.yaml", "--size", side)
            for side in (224, 10**9)
        },
        **{
            f"U-Net with `align_corners` at {side:,}×{side:,}": convcalc(
                aligned, "--set", "bilinear=true", "--size", side
            )
            for side in (256, 4096, 2**20)
        },
        "Vocoder with reflect padding, 800 frames": convcalc(vocoder),
        "The same, an hour": convcalc(vocoder, "--size", 310_000),
    }
    for work, cost in zip(jobs, side_by_side(jobs.values(), 5), strict=True):
        row(work, cost)


def main():
    # A child's peak memory starts from this process's, so the part with large files comes last.
    parts = {
        part.__name__: part
        for part in (targets, onnx, library, attention, commands, others, scaling)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vision-python", required=True, help="a Python that has torchvision")
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    vision = os.path.abspath(options.vision_python)
    os.chdir(ROOT)
    compileall.compile_dir("convcalc", quiet=1)  # as installing does, and as the peers are
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only or parts:
            parts[name](Path(folder), vision)


if __name__ == "__main__":
    main()
