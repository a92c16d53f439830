"""Draws a program from a seed. What runs is the source that a failure prints."""

import random
import re
from dataclasses import dataclass, field, replace
from itertools import count
from textwrap import dedent, indent

import torch

from tests.programs.aliasing import aliasing
from tests.programs.blocks import (
    BLOCKS,
    EMBEDDING,
    IMAGE,
    REJECTED,
    SCRAMBLES,
    SIDE_INPUTS,
    TAPS,
    Block,
)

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

    def forward(self, {inputs}):
{forward}
        return {returned}
"""


@dataclass(frozen=True)
class Port:
    """An input or output. In its layout, T is time and F the other position axis."""

    layout: str
    shape: tuple
    dtype: str = "float"

    @property
    def positions(self):
        return [letter for letter in self.layout if letter not in "NC"]

    def size(self, letter):
        return self.shape[self.layout.index(letter)] if letter in self.layout else 1

    def resized(self, letter, size):
        sizes = dict(zip(self.layout, self.shape, strict=True)) | {letter: size}
        return replace(self, shape=tuple(sizes.values()))

    def sample(self):
        if self.dtype == "bool":
            return torch.rand(self.shape) < 0.8
        return torch.randint(50, self.shape) if self.dtype == "long" else torch.randn(self.shape)


@dataclass(frozen=True)
class Program:
    input: Port
    output: Port | None  # None if torch rejects the program
    blocks: tuple = ()
    init: tuple = ()
    forward: tuple = ()
    spec: tuple | None = ()  # None if one-line layers cannot say it
    before: "Program | None" = field(default=None, repr=False)  # without its last block
    sides: tuple = ()  # the inputs after `x`, as pairs of name and port
    taps: tuple = ()  # the tensors that it returns beside `x`, as pairs of variable and layout
    returned: str = "x"
    names: tuple = (("0", "x"),)  # of its outputs, each with its variable

    @property
    def inputs(self):
        return {"x": self.input, **dict(self.sides)}

    @property
    def source(self):
        init, forward = (indent("\n".join(lines), " " * 8) for lines in (self.init, self.forward))
        inputs = ", ".join(self.inputs)
        return SOURCE.format(init=init, forward=forward, inputs=inputs, returned=self.returned)

    def has(self, *traits):
        return any(block.traits.intersection(traits) for block in self.blocks)

    def build(self):
        names = {"__name__": "program"}
        exec(self.source, names)
        return names["Program"]().eval()

    def __str__(self):
        spec = f"# as a spec: {' '.join(self.spec)}\n" if self.spec else ""
        inputs = "".join(f"# {name}: {port}\n" for name, port in self.inputs.items())
        return f"{inputs}{spec}{self.source}"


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
            program := _assemble(_port(layout, shape), blocks, rng, may_misfit=bool(lap))
        ):
            return program
    raise AssertionError(f"no input fits the block {lead.name!r}")


def draw_several(seed):
    """A program with several inputs or outputs. Each block that adds one leads in turn."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    adding = [*SIDE_INPUTS, *TAPS]
    lap, turn = divmod(seed, len(adding))
    for _ in range(2000):
        as_spec = adding[turn].spec and rng.random() < 0.5
        adders, plain = (
            [block for block in table if block.spec or not as_spec] for table in (adding, BLOCKS)
        )
        plain = [b for b in plain if len(b.form) == 3 and not (_ends(b) or SCRAMBLES in b.traits)]
        blocks = [adding[turn], *rng.choices(adders, k=rng.randint(0, 2))]
        blocks += rng.choices(plain, k=rng.randint(0, 2) if lap else 0)
        rng.shuffle(blocks)
        layout = rng.choice(LAYOUTS[1])
        port = _port(layout, tuple(rng.choice(SIZES[letter]) for letter in layout))
        if port.size("T") > 4 and (program := _assemble(port, blocks, rng, may_misfit=False)):
            return _returning_all(program, rng)
    raise AssertionError(f"no input fits the block {adding[turn].name!r}")


def _returning_all(program, rng):
    """As a tuple, a dict, or a tuple that holds a list."""
    if not program.taps:
        return program
    variables = ["x", *dict(program.taps)]
    rng.shuffle(variables)
    first, *rest = variables
    returned, names = rng.choice(
        [
            (", ".join(variables), map(str, count())),
            (f"dict({', '.join(f'y_{v}={v}' for v in variables)})", (f"y_{v}" for v in variables)),
            (f"{first}, [{', '.join(rest)}]", ["0", *(f"1.{i}" for i in range(len(rest)))]),
        ]
    )
    return replace(program, returned=returned, names=tuple(zip(names, variables, strict=False)))


def _port(layout, shape):
    return Port(layout, shape, "float" if "C" in layout else "long")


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
    values |= {name: f"{name}{len(program.blocks)}" for name in ("side", "tap", "here")}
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
    if block.side:
        layout, sizes, dtype = block.side
        port = Port(layout, (values["n"], *eval(sizes, dict(values))), dtype)
        program = replace(program, sides=(*program.sides, (values["side"], port)))
    if block.tap:
        program = replace(program, taps=(*program.taps, (values["tap"], block.tap)))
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
            shape = tuple(model(*(port.sample() for port in program.inputs.values())).shape)
    except TORCH_ERRORS:
        return replace(program, output=None)
    if min(shape) == 0 or max(shape) > LONGEST:
        return None
    return replace(program, output=Port(layout, shape))
