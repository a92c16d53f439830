"""Times convcalc beside its peers in one run, and prints the tables of docs/performance.md."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import networks
import peers
from timing import beside, process, ratio, row, side_by_side, table

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TOOLS = ROOT / "benchmarks/tools.py"
COMPARED = ("Work", "convcalc", "Beside", "Ratio")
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


def in_process(vision, *arguments):
    subprocess.run([vision, ROOT / "benchmarks/in_process.py", *arguments], check=True)


def against(work, ours, name, theirs, rounds, *target, warm_up=True):
    costs = side_by_side([ours, theirs], rounds, warm_up)
    beside(work, costs[0], name, costs[1], *target)


def llamas(folder, vision):
    path = written(folder, "llamas.py", networks.LLAMA)
    small, large = (
        process(vision, "-m", "convcalc", "--model", f"{path}:{name}", "-i", "1,128")
        for name in ("small", "large")
    )
    # The small one's weights would take 4.6 GiB, and the large one's 263 GiB.
    if small().mebibytes > 4096:
        raise SystemExit("weights take storage, so the Llama of 70 billion would not fit")
    *costs, imports = side_by_side([small, large, process(vision, path)], 3, warm_up=False)
    for billions, cost in zip((1.2, 70), costs, strict=True):
        work = f"`--model`, a Llama of {billions} billion parameters"
        beside(work, cost, "its imports", imports, "1.3x the time and memory")


def headline(folder, vision):
    table("The headline figures", *COMPARED, "Target")
    llamas(folder, vision)

    deeplab = ["--model", "torchvision.models.segmentation:deeplabv3_resnet50"]
    deeplab += ["--arg", "weights_backbone=None", "-i", "1,3,224,224"]
    solve, show = (process(vision, "-m", "convcalc", verb, *deeplab) for verb in ("solve", "show"))
    work = "`solve --model`, DeepLabV3, which resizes to another tensor's size"
    against(work, solve, "its table", show, 3, "Under 3x the time", warm_up=False)

    search = ["--size", 224, "-l", "convt:k3,s? conv:k3", "--expect", "rf=100"]
    solve = convcalc("solve", *search, status=1)
    show = convcalc("--size", 224, "-l", "convt:k3,s2 conv:k3")
    against("A search for `?` that fails", solve, "one table", show, 3, "Under 2 s")

    in_process(vision, "headline")

    one_liner = convcalc(*networks.STEM)
    torchinfo, bare = python(peers.TORCHINFO_STEM), python(peers.BARE_TYPER)
    against("A one-liner, whole process", one_liner, "torchinfo", torchinfo, 7, "15x faster")
    against("The same", one_liner, "bare Typer and Rich", bare, 31, "1.04x the time")


def tools(folder, vision):
    table("Whole process, each tool on ResNet-50", "Tool", "Cost", "Beside torchinfo")
    model = ["--model", "torchvision.models:resnet50", "-i", "1,3,224,224"]
    jobs = {
        "convcalc, from a spec": convcalc("specs/resnet50.yaml"),
        "convcalc, from the module": process(vision, "-m", "convcalc", *model),
        **{name: process(vision, TOOLS, name) for name in ("torchinfo", "TorchLens", "torchscan")},
    }
    costs = dict(zip(jobs, side_by_side(jobs.values(), 3, warm_up=False), strict=True))
    for name, cost in costs.items():
        row(name, cost, ratio(cost, costs["torchinfo"]))
    in_process(vision, "answers")


def targets(folder, vision):
    table("Whole process, beside peers", *COMPARED)
    import_torch = python("import torch")
    shapeflow = process(BIN / "tsf", "check", written(folder, "stem.py", peers.SHAPEFLOW_STEM))
    against("`--get`", convcalc(*networks.STEM, "--get", "output"), "`tsf check`", shapeflow, 31)
    against("`check`, 1 spec", convcalc("check", "specs/tcn.yaml"), "`tsf check`", shapeflow, 31)
    shipped = sorted((ROOT / "specs").glob("*.yaml"))
    for index in range(200):
        text = shipped[index % len(shipped)].read_text(encoding="utf-8")
        written(folder, f"specs/{index}.yaml", text)
    job = convcalc("check", folder / "specs")
    against("`check`, 200 specs", job, "`import torch`", import_torch, 3)
    job = convcalc(*networks.STEM, "--verify")
    against("`--verify` of a one-liner", job, "`import torch`", import_torch, 5)
    script, untrained = (
        written(folder, f"train{epochs}.py", networks.TRAINING_SCRIPT.format(epochs=epochs))
        for epochs in (100, 0)
    )
    job, setup = convcalc("--model", script), process(sys.executable, untrained)
    against("`--model` on a training script", job, "the script up to its loop", setup, 3)


def onnx(folder, vision):
    table("Whole process, ResNet-50 from ONNX", *COMPARED)
    for work, dynamo in (("Weights in the file", False), ("Weights beside it", True)):
        path = folder / f"resnet50-{dynamo}.onnx"
        code = peers.EXPORT_RESNET.format(path=str(path), dynamo=dynamo)
        subprocess.run([vision, "-c", code], check=True, capture_output=True)
        jobs = [
            convcalc(path),
            python(f"import onnx; onnx.load({str(path)!r})"),
            python(f"import onnx_tool; onnx_tool.model_profile({str(path)!r})"),
        ]
        ours, load, tool = side_by_side(jobs, 5)
        beside(work, ours, "`import onnx` and `onnx.load`", load)
        beside("The same", ours, "onnx-tool", tool)


def attention(folder, vision):
    table("In process, attention", *COMPARED, "convcalc's answer", "TorchLens's answer")
    in_process(vision, "attention")


def large(folder, vision):
    table("In process, large inputs", "Work", "Tool", "Answer", "Time and peak", "Peak before")
    in_process(vision, "large", "torchinfo", "ResNet-50", "2048")
    for model, sizes in (("ResNet-50", [2048]), ("Swin-T", [1024, 2048]), ("GPT-2", [2048, 4096])):
        for size in sizes:
            in_process(vision, "large", "convcalc", model, str(size))


def waits(folder, vision):
    table("Whole process, failures", *COMPARED)
    counts = (200, 400, 800)
    paths = [written(folder, f"leaking{count}.yaml", networks.leaking(count)) for count in counts]
    costs = side_by_side([convcalc("check", path, status=1) for path in paths], 3)
    for count, cost in zip(counts, costs, strict=True):
        beside(f"A failing `causal` on each of {count} layers", cost, "200 layers", costs[0])
    log, line = (
        convcalc(written(folder, f"{count}.log", networks.training_log(count)), status=2)
        for count in (60_000, 1)
    )
    against("A 4 MB log given by mistake", log, "its first line", line, 3)


def scaling(folder, vision):
    counts = (1_000, 10_000, 100_000)
    table("Whole process, to JSON by number of layers", "Network", *(f"{n:,}" for n in counts))
    for name, make in (("Chain", networks.chain), ("Dense skips", networks.dense_skips)):
        paths = [written(folder, f"{count}.yaml", make(count)) for count in counts]
        jobs = [convcalc(path, "--format", "json") for path in paths]
        row(name, *side_by_side(jobs, 1, warm_up=False))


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
    beside_table("`stream`, WaveNet", wavenet, command="stream")
    beside_table("`diff`, ResNet-50 at two sizes", resnet, "--new-size", 320, command="diff")
    for what, name, network in (("batch", "ResNet-50", resnet), ("size", "U-Net", unet)):
        budget = ["--largest", what, "--expect", "peak_bytes<=8GiB"]
        beside_table(f"`solve --largest {what}`, {name}", network, *budget, command="solve")
    beside_table("`plot`, ResNet-50", resnet, *picture, command="plot", rounds=3)
    beside_table("`--verify`, ResNet-50", resnet, "--verify", rounds=3)
    beside_table("`--verify`, U-Net", unet, "--verify", rounds=3)
    beside_table("`convert --to torch`, ResNet-50", resnet, "--to", "torch", command="convert")
    beside_table("A misfit, with the nearest sizes", unet, "-l", "add:from=input", status=1)
    beside_table("A misspelt layer", unet, "-l", "cnov:3", status=2)
    huge = ["--size", 2 * 10**9, "-l", f"conv:k{10**9} maxpool:2"]
    beside_table("`solve`, smallest size near 1,000,000,000", huge, command="solve")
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
    vocoder = written(folder, "vocoder.yaml", networks.VOCODER)
    chain = written(folder, "chain.yaml", networks.chain(10_000))
    completing = {
        "_CONVCALC_COMPLETE": "complete_bash",
        "COMP_WORDS": "convcalc ch",
        "COMP_CWORD": "1",
    }
    jobs = {
        "`--help`": convcalc("--help"),
        "Completion": convcalc(**completing),
        "A report with no input": convcalc("-l", "conv:k3,d1/2/4,causal"),
        **{
            f"ResNet-50 at {side:,}×{side:,}": convcalc("specs/resnet50.yaml", "--size", side)
            for side in (224, 10**9)
        },
        **{
            f"U-Net with `align_corners` at {side:,}×{side:,}": convcalc(
                aligned, "--set", "bilinear=true", "--size", side
            )
            for side in (256, 2**20)
        },
        "Vocoder with reflect padding, 800 frames": convcalc(vocoder),
        "The same, an hour": convcalc(vocoder, "--size", 310_000),
        "A table of 10,000 layers": convcalc(chain),
    }
    for work, cost in zip(jobs, side_by_side(jobs.values(), 5), strict=True):
        row(work, cost)


def main():
    # A child's peak memory starts from this process's, so the parts with large files come last.
    order = (headline, tools, targets, onnx, attention, large, commands, others, waits, scaling)
    parts = {part.__name__: part for part in order}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vision-python", required=True, help="a Python that has torchvision")
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    vision = os.path.abspath(options.vision_python)
    os.chdir(ROOT)
    # Compiled as installing would, and as the peers are.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "convcalc"], check=True)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only or parts:
            parts[name](Path(folder), vision)


if __name__ == "__main__":
    main()
