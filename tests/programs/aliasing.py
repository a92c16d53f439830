"""Blocks of views, copies and in-place writes, in which a write may reach other tensors."""

from tests.programs.blocks import FIRST, IDLE, SIZED, WINDOW, Block

# Each keeps the shape. Some share memory with their argument, and some only if its strides allow.
MOVES = [
    "<<nn.Conv1d(4, 4, 3, padding=1)>>(@)",
    "<<nn.Identity()>>(@)",
    "@.tanh()",
    "@.clone()",
    "@.detach()",
    "@.contiguous()",
    "@.mT.contiguous().mT",
    "@[:, :, None].to(memory_format=torch.channels_last)[:, :, 0]",
    "@.unflatten(1, (2, 2)).flatten(1, 2)",
    "@.flatten(0, 1).view(x.shape)",
    "@.softmax(1)",
    "@.new_zeros(x.shape)",
    "F.pad(@, (2, -2))",
    "F.dropout(@, 0.5, False)",
    "F.avg_pool1d(@, 3, 1, 1)",
    "F.avg_pool2d(@[:, :, None], (1, 3), 1, (0, 1))[:, :, 0]",
    "F.layer_norm(@.mT, (4,)).mT",
    "torch.cat(@.chunk(2, 1)[::-1], 1)",
    "torch.zeros_like(@)",
]
PARTS = [
    "",
    ".mT",
    ".permute(2, 0, 1)",
    "[..., :5]",
    "[..., 3:]",
    "[:, 1]",
    "[:, 2:].mT[:, 1:4]",
    ".reshape(-1, x.shape[2])",
]
WRITES = ["add_(@.clone())", "copy_(@.clone())", "tanh_()"]


def aliasing(rng):
    names, lines = ["x"], []
    for _ in range(rng.randint(3, 9)):
        first, second = rng.choice(names), rng.choice(names)
        if rng.random() < 0.6:
            names.append(f"y{len(names)}")
            lines.append(f"{names[-1]} = {rng.choice(MOVES).replace('@', first)}")
        else:
            part = rng.choice(PARTS)
            lines.append(f"{first}{part}.{rng.choice(WRITES).replace('@', second + part)}")
    lines.append(f"x = {rng.choice(names)} + 0")
    # With a batch of one, a reshape may be a view where the oracle's larger batch makes a copy.
    needs = "n > 1 and c == 4 and t > 5"
    return Block("aliasing", FIRST, "\n".join(lines), needs=needs, traits=[SIZED, WINDOW, IDLE])
