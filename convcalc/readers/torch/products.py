"""Matrix products and attention, and the masks among their operands."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from convcalc.graph import TensorId
from convcalc.readers.torch.arithmetic import varying
from convcalc.readers.torch.ghosts import has_values, tensors_in
from convcalc.readers.torch.lowering import Lowering, hiding
from convcalc.readers.torch.operations import Rule, repeated
from convcalc.readers.torch.signatures import Named

# Added before a softmax, this leaves a weight of exactly zero.
_BLOCKING = -1e9


def _matmul(low: Lowering, call: Named) -> TensorId:
    left, right = tensors_in(vars(call))
    sources = [low.source(left), low.source(right)]
    if low.has_zeros(right):
        sources[0] = low.tape.masked(sources[0], range(-left.dim(), 0) if right.dim() > 2 else [-1])
    if low.has_zeros(left):
        inner = [-min(right.dim(), 2)]
        sources[1] = low.tape.masked(
            sources[1], range(-right.dim(), 0) if left.dim() > 2 else inner
        )
    return low.tape.add("matmul", {}, *sources)


def _scaled(low: Lowering, source: TensorId, factor: float) -> TensorId:
    scale = {"function": "mul", "number": factor}
    return source if factor == 1 else low.tape.add("pointwise", scale, source, stem="mul")


def _add_product(low: Lowering, call: Named) -> TensorId | None:
    bias, left, right = tensors_in(vars(call))
    if not call.alpha:
        return None
    source = _scaled(low, _matmul(low, Named(self=left, other=right)), call.alpha)
    if not call.beta:
        return source
    source = low.tape.add("add", {}, source, _scaled(low, low.source(bias), call.beta))
    return low.tape.masked(source, varying(bias)) if low.hides(bias) else source


def _einsum_terms(equation: str, tensors: Sequence[Tensor]) -> tuple[str, str, str] | None:
    """The letters of two operands and their result, if it is a plain contraction."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or given.count(",") != 1 or len(tensors) != 2:
        return None
    # Digits stand for the axes under an ellipsis, counted from the last.
    left, right = (
        term.replace("...", "9876543210"[7 + len(term) - tensor.dim() :])
        for term, tensor in zip(given.split(","), tensors, strict=True)
    )
    result = result.replace("...", "".join(sorted(filter(str.isdigit, {*left, *right}))[::-1]))
    inner = set(left) - set(result)
    ranks = [len(set(left)), len(set(right)), len(set(result) & {*left, *right})]
    if ranks != [len(left), len(right), len(result)] or ranks[:2] != [t.dim() for t in tensors]:
        return None
    if not inner or inner != set(right) - set(result):
        return None
    sizes = ((tensors[0].size(left.index(c)), tensors[1].size(right.index(c))) for c in inner)
    return (left, right, result) if all(a == b for a, b in sizes) else None


def _einsum(low: Lowering, call: Named) -> TensorId | None:
    """As one broadcast matmul. Torch's own parts would merge the batch with the positions."""
    terms = _einsum_terms(call.self, call.tensors)
    if terms is None:
        return None
    left, right, result = terms
    inner = [letter for letter in left if letter not in result]
    # The last axis that only one operand has is its rows or columns; the rest broadcast.
    rows = [letter for letter in result if letter not in right][-1:] or ["<"]
    columns = [letter for letter in result if letter not in left][-1:] or [">"]
    batch = [letter for letter in result if letter not in rows + columns]
    masked = [low.has_zeros(tensor) for tensor in call.tensors]
    operands = []
    for index, (term, order) in enumerate(((left, rows + inner), (right, inner + columns))):
        source = low.source(call.tensors[index])
        if masked[1 - index]:
            source = low.tape.masked(source, [term.index(c) for c in term if c in terms[1 - index]])
        source = _arranged(low, source, list(term), batch + order)
        if inner[1:]:
            first = len(batch) + 1 - index
            ends = {"start_dim": first, "end_dim": first + len(inner) - 1}
            source = low.tape.add("Flatten", ends, source)
        operands.append(source)
    product = low.tape.add("matmul", {}, *operands, stem="einsum")
    return _arranged(low, product, batch + rows + columns, list(result))


def _arranged(low: Lowering, source: TensorId, have: list[str], want: list[str]) -> TensorId:
    """Axes that only one of the two lists names have size one."""
    if dropped := [axis for axis, letter in enumerate(have) if letter not in want]:
        source = low.tape.add("squeeze", {"dim": dropped}, source)
    have = [letter for letter in have if letter in want]
    order = [have.index(letter) for letter in want if letter in have]
    if order != sorted(order):
        source = low.tape.add("permute", {"dims": order}, source)
    for axis, letter in enumerate(want):
        if letter not in have:
            source = low.tape.add("unsqueeze", {"dim": axis}, source)
    return source


def mask_kind(
    low: Lowering, mask: Tensor | None, lengths: tuple[int, int], true_hides: bool
) -> str:
    """What an attention mask is sure to hide: "nothing", the "future", or something "else".

    `lengths` are those of the queries and the keys.
    """
    if mask is None or low.is_live(mask):
        return "nothing"
    if low.memory.is_random(mask):
        return "else"
    if lengths == (1, 1):
        return "future"
    if mask.is_floating_point() and not low.hides(mask):
        return "nothing"
    if not has_values(mask):
        return "else"
    hidden = mask <= _BLOCKING if mask.is_floating_point() else mask == true_hides
    dimmed = hiding(mask) if mask.is_floating_point() else hidden
    if not dimmed.any():
        return "nothing"
    if mask.shape[-2:] != lengths or lengths[0] != lengths[1]:
        return "else"
    future = torch.ones_like(hidden).triu(1)
    return "future" if (hidden == future).all() and (dimmed == future).all() else "else"


def _attention(low: Lowering, call: Named) -> TensorId | None:
    query, key, mask = call.self, call.key, call.attn_mask
    if min(query.dim(), key.dim()) < 2:
        return None
    scores, lengths = (*query.shape[:-1], key.size(-2)), (query.size(-2), key.size(-2))
    if mask is not None:
        pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
        if mask.dim() > len(scores) or any(size not in (1, whole) for size, whole in pairs):
            return None
    hides = mask_kind(low, mask, lengths, true_hides=False)
    sources = [low.source(tensor) for tensor in (query, key, call.value)]
    sources[0] = low.also_reading("attention_mask", sources[0], [mask])
    if call.enable_gqa and (copies := query.size(-3) // key.size(-3)) > 1:
        sources[1:] = [repeated(low, source, -3, copies) for source in sources[1:]]
    causal, square = call.is_causal or hides == "future", lengths[0] == lengths[1]
    args = {"is_causal": causal and square, "scale": call.scale}
    if hides == "else" or (causal and not square):
        sources[1:] = [low.tape.masked(source, [-2]) for source in sources[1:]]
    return low.tape.add("sdpa", args, *sources, stem="attention")


RULES: dict[str, Rule] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
}
