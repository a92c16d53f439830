"""The layer families. Each module declares its types; this one finds them by name."""

from __future__ import annotations

from convcalc.errors import SpecError, nearest, quoted
from convcalc.layers import (
    activation,
    attention,
    captured,
    conv,
    dense,
    merge,
    movement,
    norm,
    pad,
    patches,
    pool,
    recurrent,
    reduce,
    resize,
    slicing,
)
from convcalc.layers.declare import LayerType

FAMILIES: dict[str, list[LayerType]] = {
    "Convolution": conv.TYPES,
    "Pooling": pool.TYPES,
    "Resizing": resize.TYPES,
    "Patches": patches.TYPES,
    "Padding": pad.TYPES,
    "Slicing": slicing.TYPES,
    "Rearranging": movement.TYPES,
    "Reduction": reduce.TYPES,
    "Dense": dense.TYPES,
    "Normalisation": norm.TYPES,
    "Activation and dropout": activation.TYPES,
    "Recurrence": recurrent.TYPES,
    "Attention": attention.TYPES,
    "Merging": merge.TYPES,
    "Tensor operations": captured.TYPES,
}


def folded(name: str) -> str:
    """A name without the case and separators that people vary: max_pool2d is MaxPool2d."""
    return name.lower().replace("_", "").replace("-", "")


BY_NAME = {
    folded(name): layer
    for family in FAMILIES.values()
    for layer in family
    for name in (layer.name, *layer.aliases)
}
# Strings that some argument takes, which need no quotes anywhere.
WORDS = frozenset(
    word for layer in BY_NAME.values() for param in layer.params for word in param.kind.words
)


def find(name: str, also_known: tuple[str, ...] = ()) -> LayerType:
    """The type called `name`, with or without `nn.` or `torch.nn.`."""
    bare = name.removeprefix("torch.").removeprefix("nn.")
    if layer := BY_NAME.get(folded(bare)):
        return layer
    names = [name for layer in BY_NAME.values() for name in (layer.name, *layer.aliases)]
    fix = nearest(bare, [*names, *also_known]) or "`convcalc layers` lists the types"
    raise SpecError(f"unknown layer type {quoted(name)}", fix=fix)
