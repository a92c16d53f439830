"""Running a layer's torch form against stand-ins that write down its source code."""

from __future__ import annotations

import re
from ast import literal_eval
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from convcalc import layers
from convcalc.analysis.shapes import Fitted
from convcalc.graph import Node
from convcalc.layers.declare import LayerType
from convcalc.shapes import Dim, N, per_sample
from convcalc.writers.calls import Code, arguments_of, is_default, literal

# Python's precedences, loosest first.
_COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(6)
# Python's compiler recurses, so a long sum is cut into statements.
_DEEPEST = 50
_PADDED_CALL = re.compile(r'\{own\}\(F\.pad\(\{0\}, (\([\d, ]+\))(?:, mode="(\w+)")?\)\)')
_PAD_MODULES = {
    None: "ZeroPad",
    "reflect": "ReflectionPad",
    "replicate": "ReplicationPad",
    "circular": "CircularPad",
}
_TAKE_SIZES_UNPACKED = (".reshape", ".permute", ".expand", ".repeat")


class Layer(NamedTuple):
    """A torch.nn module to construct."""

    type: LayerType
    arguments: Mapping[str, Any]


class Weight(NamedTuple):
    shape: tuple[int, ...]
    learned: bool


class Snippet(NamedTuple):
    """A layer's code. {0}, {1} are its inputs, {own} its part, {batch} the batch size."""

    part: Layer | Weight | None  # what `__init__` has to make for it
    steps: Sequence[tuple[str, str]]  # a local name, which later text has in braces, and its value
    results: Sequence[str]  # the output, then each state
    unpacked: str  # if one call gives all results, its targets, as in {0}, ({1}, {2})
    imports: frozenset[str]
    pad: Layer | None = None  # a module that comes before the part

    def is_module_call(self) -> bool:
        return not self.steps and not self.unpacked and list(self.results) == ["{own}({0})"]

    def uses(self, name: str) -> bool:
        return any(f"{{{name}}}" in text for text in (*dict(self.steps).values(), *self.results))


def _binary(sign: str, level: int) -> tuple[Callable[..., Value], Callable[..., Value]]:
    def apply(left: Any, right: Any) -> Value:
        tape = left.tape_ if isinstance(left, Value) else right.tape_
        tight = level in (_POWER, _COMPARISON)
        pieces = [*_pieces(left, level + tight), f" {sign} ", *_pieces(right, level + 1)]
        return Value(tape, pieces, level)

    return apply, lambda right, left: apply(left, right)


class Value:
    """Stands in for a tensor, a size or a function. Its own fields end in _, unlike theirs."""

    def __init__(self, tape: list[Value], pieces: Sequence[Piece], level: int = _ATOM) -> None:
        self.tape_, self.pieces_, self.level_, self.index_ = tape, pieces, level, len(tape)
        self.item_of_: tuple[Value, int] | None = None
        tape.append(self)

    def __getattr__(self, name: str) -> Value:
        return Value(self.tape_, [(self, _ATOM), f".{name}"])

    def __call__(self, *values: Any, **named: Any) -> Value:
        if self.pieces_[-1] in _TAKE_SIZES_UNPACKED and isinstance(values[0], tuple | list):
            values = tuple(values[0]) or values
        listed = [_pieces(value) for value in values]
        listed += [[f"{key}=", *_pieces(value)] for key, value in named.items()]
        return Value(self.tape_, [(self, _ATOM), "(", *_joined(listed), ")"])

    def __getitem__(self, index: Any) -> Value:
        listed = [_pieces(entry) for entry in (index if isinstance(index, tuple) else [index])]
        item = Value(self.tape_, [(self, _ATOM), "[", *(_joined(listed) or ["()"]), "]"])
        item.item_of_ = (self, index) if isinstance(index, int) else None
        return item

    def __neg__(self) -> Value:
        return Value(self.tape_, ["-", (self, _SIGN)], _SIGN)

    __iter__ = None  # or unpacking would take items without end
    __add__, __radd__ = _binary("+", _SUM)
    __sub__, __rsub__ = _binary("-", _SUM)
    __mul__, __rmul__ = _binary("*", _PRODUCT)
    __truediv__, __rtruediv__ = _binary("/", _PRODUCT)
    __floordiv__, __rfloordiv__ = _binary("//", _PRODUCT)
    __mod__, __rmod__ = _binary("%", _PRODUCT)
    __matmul__, __rmatmul__ = _binary("@", _PRODUCT)
    __pow__, __rpow__ = _binary("**", _POWER)


Piece = str | tuple[Value, int]  # text, or a value and the precedence that its place needs


def _joined(listed: Sequence[Sequence[Piece]]) -> list[Piece]:
    return [piece for pieces in listed for piece in (", ", *pieces)][1:]


def _pieces(value: Any, level: int = _COMPARISON) -> list[Piece]:
    if isinstance(value, Value):
        return [(value, level)]
    if isinstance(value, list):
        return ["[", *_joined([_pieces(entry) for entry in value]), "]"]
    if isinstance(value, tuple):
        return ["(", *_joined([_pieces(entry) for entry in value]), "," * (len(value) == 1), ")"]
    if isinstance(value, slice):
        ends = [value.start, value.stop, *([] if value.step is None else [value.step])]
        spaced = any(isinstance(end, Value) for end in ends) and None not in ends
        parts = [[] if end is None else _pieces(end) for end in ends]
        return [piece for part in parts for piece in (" : " if spaced else ":", *part)][1:]
    text = "..." if value is ... else literal(value).replace("{", "{{").replace("}", "}}")
    return [f"({text})" if text.startswith("-") and level > _SIGN else text]


class Recorder:
    """The `Kit` whose results are source code."""

    def __init__(self, given: Mapping[str, Any], fitted: Fitted) -> None:
        self.given, self.fitted = given, fitted
        self.tape: list[Value] = []
        self.part: Layer | Weight | None = None
        self.torch, self.F, self.own = self.named("torch"), self.named("F"), self.named("{own}")
        self.rank = len(fitted.inputs[0].shape) if fitted.inputs else 0
        self.layer_rank = fitted.layer.rank
        self.time_axis = None if fitted.time_axis is None else fitted.time_axis - self.rank

    def named(self, text: str) -> Value:
        return Value(self.tape, [text])

    def module(self, *without: str, **changed: Any) -> Value:
        layer = self.fitted.layer
        values = {**vars(layer.complete(self.given)), **self.fitted.inferred, **changed}
        if layer.hidden:  # with its sizes known, nothing is left to be lazy about
            layer = layers.find(layer.name.removeprefix("Lazy"))
        kept = {name: value for name, value in values.items() if name not in without}
        self.part = Layer(layer, arguments_of(layer, kept))
        return self.own

    def sizes(self, shape: Sequence[Dim]) -> tuple[Any, ...]:
        return tuple(self.named("{batch}") if size == N else size for size in shape)

    def ones(self, shape: Sequence[Dim]) -> Any:
        self.part = Weight(per_sample(shape), learned=False)
        return self.own.expand(self.sizes(shape)) if N in shape else self.own

    def parameter(self, shape: Sequence[int]) -> Value:
        self.part = Weight(tuple(shape), learned=True)
        return self.own


def snippet_of(node: Node, fitted: Fitted, shared: bool) -> Snippet:
    snippet = _recorded(node, fitted)
    padded = _PADDED_CALL.fullmatch(snippet.results[0])
    if shared or not padded or len(amounts := literal_eval(padded[1])) != 2 * fitted.layer.rank:
        return snippet
    # As a module the padding can stand in a Sequential, and vary between instances of a class.
    layer = layers.find(f"{_PAD_MODULES[padded[2]]}{fitted.layer.rank}d")
    return Snippet(
        snippet.part, (), ["{own}({0})"], "", frozenset(), Layer(layer, {"padding": amounts})
    )


def _recorded(node: Node, fitted: Fitted) -> Snippet:
    kit = Recorder(node.args, fitted)
    inputs = [kit.named(f"{{{index}}}") for index in range(len(node.sources))]
    made = fitted.layer.torch_form(kit, fitted.layer.complete(node.args), *inputs)
    results = list(made) if isinstance(made, tuple) else [made]
    unpacked = ""
    if len(results) > 1 and (whole := _unpacking(results)):
        results, unpacked = [whole[0]], whole[1]
    uses = Counter(result.index_ for result in results)
    for value in reversed(kit.tape):
        if uses[value.index_]:
            uses.update(piece[0].index_ for piece in value.pieces_ if isinstance(piece, tuple))
    steps, texts = _written([value for value in kit.tape if uses[value.index_]], uses)
    imports = frozenset(name for name in ("torch", "F") if uses[getattr(kit, name).index_])
    # What the form passes on although torch assumes it anyway.
    idle = [
        f", {param.name}={param.default}"
        for param in fitted.layer.params
        if param.default is None or param.default is False
        if is_default(param, node.args.get(param.name, param.default))
    ]
    written = [texts[result.index_] for result in results]
    for text in idle:
        written = [result.replace(text, "") for result in written]
    return Snippet(kit.part, steps, written, unpacked, imports)


def _unpacking(results: Sequence[Value]) -> tuple[Value, str] | None:
    """The one value that all results are items of, and the targets that take it apart."""
    tree: dict[int, Any] = {}
    roots = {}
    for number, value in enumerate(results):
        path = []
        while value.item_of_:
            value, index = value.item_of_
            path.append(index)
        if not path:
            return None
        roots[value.index_], branch = value, tree
        for index in reversed(path[1:]):
            branch = branch.setdefault(index, {})
        branch[path[0]] = f"{{{number}}}"

    def targets(branch: Any) -> str:
        if isinstance(branch, str):
            return branch
        return f"({', '.join(targets(branch[index]) for index in sorted(branch))})"

    return (value, targets(tree)[1:-1]) if len(roots) == 1 else None


def _written(
    values: Sequence[Value], uses: Mapping[int, int]
) -> tuple[list[tuple[str, str]], dict[int, str]]:
    """Each value's text. What is worked out once and used twice gets a statement of its own."""
    steps: list[tuple[str, str]] = []
    texts: dict[int, str] = {}
    levels: dict[int, int] = {}
    depths: dict[int, int] = {}
    sizes: set[int] = set()
    for value in values:
        at, text, operands = value.index_, "", []
        for piece in value.pieces_:
            if isinstance(piece, tuple):
                inner = piece[0].index_
                operands.append(inner)
                piece = texts[inner] if levels[inner] >= piece[1] else f"({texts[inner]})"
            text += piece
        if text.endswith((".shape", "{batch}")) or ".sym_" in text or _all_in(operands, sizes):
            sizes.add(at)
        levels[at], depths[at] = value.level_, 1 + max(map(depths.__getitem__, operands), default=0)
        costly = value.level_ < _ATOM or "(" in text
        if (uses[at] > 1 and costly) or depths[at] > _DEEPEST:
            name = f"{'amount' if at in sizes else 'part'}{len(steps) + 1}"
            steps.append((name, text))
            text, levels[at], depths[at] = Code(f"{{{name}}}"), _ATOM, 1
        texts[at] = text
    return steps, texts


def _all_in(operands: Sequence[int], sizes: set[int]) -> bool:
    return bool(operands) and sizes.issuperset(operands)
