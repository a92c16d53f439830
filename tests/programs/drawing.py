"""Draws a program from a seed. What runs is the source that a failure prints."""

import random
import re
from dataclasses import dataclass, field, replace
from itertools import count
from textwrap import dedent, indent

import torch

from tests.programs.aliasing import aliasing
from tests.programs.blocks import BLOCKS, EMBEDDING, IMAGE, REJECTED, Block

SIZES = {
    "N": (1, 1, 2, 4),
    "C": (1, 2, 3, 4, 4, 4, 8),
    "T": (1, 2, 4, 8, 8, 9, 12, 12, 16, 16, 17, 20, 24, 26),
    "F": (1, 4, 4, 6, 8),
}
LAYOUTS = {1: ("NCT", "NCT", "NTC", "NTC", "NT"), 2: ("NCTF", "NCFT", "NCFT", "NTFC")}
LONGEST = 96
TORCH_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)

SOURCE = """\
import random

import torch
import torch.nn.functional as F
from torch import nn


class Program(nn.Module):
    def __init__(self):
        super().__init__()
{init}

    def forward(self, x):
{forward}
        return x
"""


@dataclass(frozen=True)
class Port:
    """An input or output. In its layout, T is time and F the other position axis."""

    layout: str
    shape: tuple

    @property
    def positions(self):
        return [letter for letter in self.layout if letter not in "NC"]

    def size(self, letter):
        return self.shape[self.layout.index(letter)] if letter in self.layout else 1

    def resized(self, letter, size):
        sizes = dict(zip(self.layout, self.shape, strict=True)) | {letter: size}
        return Port(self.layout, tuple(sizes.values()))

    def sample(self):
        return torch.randn(self.shape) if "C" in self.layout else torch.randint(50, self.shape)


@dataclass(frozen=True)
class Program:
    input: Port
    output: Port | None  # None if torch rejects the program
    blocks: tuple = ()
    init: tuple = ()
    forward: tuple = ()
    spec: tuple | None = ()  # None if one-line layers cannot say it
    before: "Program | None" = field(default=None, repr=False)  # without its last block

    @property
    def source(self):
        init, forward = (indent("\n".join(lines), " " * 8) for lines in (self.init, self.forward))
        return SOURCE.format(init=init, forward=forward)

    def has(self, *traits):
        return any(block.traits.intersection(traits) for block in self.blocks)

    def build(self):
        names = {"__name__": "program"}
        exec(self.source, names)
        return names["Program"]().eval()

    def __str__(self):
        spec = f"# as a spec: {' '.join(self.spec)}\n" if self.spec else ""
        return (
            f"# input {self.input.shape}, whose axes are {self.input.layout}\n{spec}{self.source}"
        )


def draw(seed):
    """Each block leads a program in turn, and on the first lap it stands alone."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lap, turn = divmod(seed, len(BLOCKS) + len(BLOCKS) // 6)
    for _ in range(2000):
        lead = BLOCKS[turn] if turn < len(BLOCKS) else aliasing(rng)
        rank = 2 if len(lead.form) == 4 else 1
        others = rng.choice((0, 1, 1, 2, 2, 3)) if lap else 0
        as_spec = lead.spec and rng.random() < 0.6
        pool = [
            block
            for block in BLOCKS
            if len(block.form) == rank + 2 and not _ends(block) and (block.spec or not as_spec)
        ]
        blocks = rng.choices(pool, k=others)
        blocks.insert(others if _ends(lead) else rng.randint(0, others), lead)
        layout = rng.choice(LAYOUTS[rank]) if lap else lead.form.replace("HW", "TF")
        shape = tuple(rng.choice(SIZES[letter]) for letter in layout)
        if (lap or shape[layout.index("T")] > 4 or "t in" in lead.needs) and (
            program := _assemble(Port(layout, shape), blocks, rng, may_misfit=bool(lap))
        ):
            return program
    raise AssertionError(f"no input fits the block {lead.name!r}")


def _ends(block):
    return REJECTED in block.traits or block.gives == "NC"


def _assemble(port, blocks, rng, may_misfit):
    program = Program(port, port)
    for block in blocks if "C" in port.layout else [EMBEDDING, *blocks]:
        program = _extended(program, block, rng)
        if program is None:
            return None
        if program.output is None:
            wanted = REJECTED in block.traits or (may_misfit and rng.random() < 0.03)
            return program if wanted else None
        if REJECTED in block.traits:
            return None
    return program


def _extended(program, block, rng):
    """With the block at its end, or None if that is not worth testing."""
    now = program.output
    values = {letter.lower(): now.size(letter) for letter in "NCTF"}
    values["length"] = program.input.size("T")
    values |= {name: rng.choice(options) for name, options in block.choices.items()}
    if not eval(block.needs, dict(values)):
        return None
    form = "NC" + "".join(program.input.positions) if block.form == IMAGE else block.form
    order = tuple(now.layout.index(letter) for letter in form)
    turned = program
    if form != now.layout:
        turn = Block("permute", form, f"x = x.permute{order}", f"permute{order}".replace(" ", ""))
        turned = _written(program, turn, values)
    grown = _run(_written(turned, block, values), block.gives or form)
    if grown and grown.output and rng.random() < 0.2 and program.blocks:
        shape = tuple(now.shape[axis] for axis in order)
        if grown.output == Port(form, shape):
            grown = _run(_with_skip(turned, block, values), form)
    return grown and replace(grown, before=program)


def _with_skip(program, block, values):
    skip = f"skip{len(program.blocks)}"
    start = Block("skip", block.form, f"{skip} = x.clone()", f"identity:name={skip}")
    join = Block("join", block.form, f"x = x + {skip}", f"add:from={skip}")
    for part in (start, block, join):
        program = _written(program, part, values)
    return program


def _written(program, block, values):
    """With the block's text filled in and appended."""
    step, numbers, built = len(program.blocks), count(1), []

    def filled(text):
        text = re.sub(r"\{(.*?)\}", lambda found: str(eval(found[1], dict(values))), text)
        return re.sub(r"self\.([a-z]+)", rf"self.\g<1>{step}", dedent(text).strip())

    def member(found):
        name = f"self.m{step}_{next(numbers)}"
        built.append(f"{name} = {found[1]}")
        return name

    code = re.sub(r"<<(.*?)>>", member, filled(block.code))
    spec = None
    if program.spec is not None and block.spec:
        spec = (*program.spec, *filled(block.spec).split())
    return replace(
        program,
        blocks=(*program.blocks, block),
        init=(*program.init, *filled(block.init).splitlines(), *built),
        forward=(*program.forward, f"# {block.name}", code),
        spec=spec,
    )


def _run(program, layout):
    """With the output that torch gives."""
    try:
        model = program.build()
    except TORCH_ERRORS:
        return None
    try:
        with torch.no_grad():
            shape = tuple(model(program.input.sample()).shape)
    except TORCH_ERRORS:
        return replace(program, output=None)
    if min(shape) == 0 or max(shape) > LONGEST:
        return None
    return replace(program, output=Port(layout, shape))
