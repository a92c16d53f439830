"""One layer as Python. Its torch form runs on stand-ins, which build syntax in place of tensors."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from convcalc import layers
from convcalc.analysis.shapes import Fitted
from convcalc.shapes import Dim, N, batch_axes, elements
from convcalc.writers.syntax import arguments_of, call, expression

# Python's compiler recurses, so a long sum is cut into statements of about this many nodes.
_LARGEST = 150
_PAD_MODULES = {
    "zeros": "ZeroPad",
    "reflect": "ReflectionPad",
    "replicate": "ReplicationPad",
    "circular": "CircularPad",
}
_TAKE_SIZES_UNPACKED = ("reshape", "permute", "expand", "repeat")


@dataclass(eq=False)
class Slot:
    """A value in the code that may become an argument of its class. It prints as the value."""

    name: str
    value: Any

    def __repr__(self) -> str:
        return ast.unparse(expression(self.value))


class Snippet:
    """The code of one layer or block. Whoever puts it in a class fills in each `ast.Name`.

    It starts as a plain call of its part: `outputs = own(*inputs)`.
    """

    def __init__(self, inputs: int, outputs: int, *parts: ast.Call) -> None:
        self.inputs = [ast.Name("x") for _ in range(inputs)]
        self.outputs = [ast.Name("x") for _ in range(outputs)]
        self.own = ast.Name("own")
        self.parts = list(parts)  # what `__init__` makes for it: at most a padding and a module
        self.is_buffer = False
        self.batch: ast.Name | None = None  # the batch size, if the code needs it
        self.locals: dict[ast.Name, ast.expr] = {}  # worked out before `value`
        self.targets: Sequence[ast.expr] = self.outputs
        self.value: ast.expr = call(self.own, *self.inputs)

    def fits_a_sequential(self) -> bool:
        match self.value:
            case ast.Call(self.own, self.inputs, []):
                return len(self.inputs) == len(self.outputs) == 1
        return False


def _operator(op: ast.operator) -> tuple[Callable[..., StandIn], Callable[..., StandIn]]:
    return (
        lambda self, other: self._gives(ast.BinOp(self._name, op, _syntax(other))),
        lambda self, other: self._gives(ast.BinOp(_syntax(other), op, self._name)),
    )


class StandIn:
    """A tensor, a size or a function. Each operation on it defines a new name in the recorder."""

    def __init__(self, recorder: Recorder, name: ast.Name) -> None:
        self._recorder, self._name = recorder, name

    def _gives(self, value: ast.expr, is_size: bool = False) -> StandIn:
        name = ast.Name("amount" if is_size or self._name.id == "amount" else "part")
        self._recorder.definitions[name] = value
        return StandIn(self._recorder, name)

    def __getattr__(self, name: str) -> StandIn:
        return self._gives(ast.Attribute(self._name, name), name.startswith(("shape", "sym_")))

    def __call__(self, *values: Any, **named: Any) -> StandIn:
        method = getattr(self._recorder.definitions.get(self._name), "attr", None)
        if method in _TAKE_SIZES_UNPACKED and isinstance(values[0], tuple | list):
            values = tuple(values[0]) or values
        unset = self._recorder.unset
        named = {k: _syntax(v) for k, v in named.items() if unset.get(k, ...) is not v}
        return self._gives(call(self._name, *map(_syntax, values), **named))

    def __getitem__(self, index: Any) -> StandIn:
        index = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        return self._gives(ast.Subscript(self._name, _syntax(index)))

    def __neg__(self) -> StandIn:
        return self._gives(ast.UnaryOp(ast.USub(), self._name))

    __iter__ = None  # or unpacking would take items without end
    __add__, __radd__ = _operator(ast.Add())
    __sub__, __rsub__ = _operator(ast.Sub())
    __mul__, __rmul__ = _operator(ast.Mult())
    __truediv__, __rtruediv__ = _operator(ast.Div())
    __floordiv__, __rfloordiv__ = _operator(ast.FloorDiv())
    __mod__, __rmod__ = _operator(ast.Mod())
    __matmul__, __rmatmul__ = _operator(ast.MatMult())
    __pow__, __rpow__ = _operator(ast.Pow())


def _syntax(value: Any) -> ast.expr:
    if isinstance(value, tuple | list):
        value = (list if isinstance(value, list) else tuple)(map(_syntax, value))
    elif isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        value = slice(*(None if end is None else _syntax(end) for end in ends))
    return value._name if isinstance(value, StandIn) else expression(value)


class Recorder:
    """The `Backend` that writes a layer's code into a snippet."""

    def __init__(self, given: Mapping[str, Any], fitted: Fitted, snippet: Snippet) -> None:
        self.given, self.fitted, self.snippet = given, fitted, snippet
        self.definitions: dict[ast.Name, ast.expr] = {}
        # Defaults that a torch form passes explicitly, and that written code leaves out.
        self.unset = {p.name: p.default for p in fitted.layer.params if p.default in (None, False)}
        self.torch, self.F = StandIn(self, ast.Name("torch")), StandIn(self, ast.Name("F"))
        self.own = StandIn(self, snippet.own)
        self.rank = len(fitted.inputs[0].shape) if fitted.inputs else 0
        self.layer_rank = fitted.layer.rank
        self.time_axis = None if fitted.time_axis is None else fitted.time_axis - self.rank

    def module(self, *without: str, **changed: Any) -> StandIn:
        layer = self.fitted.layer
        values = {**vars(layer.complete(self.given)), **self.fitted.inferred, **changed}
        if layer.eager_name:  # with its sizes known, nothing is left to be lazy about
            layer = layers.find(layer.eager_name)
        kept = {name: value for name, value in values.items() if name not in without}
        self.snippet.parts = [_module(layer.name, arguments_of(layer, kept))]
        return self.own

    def sizes(self, shape: Sequence[Dim]) -> tuple[Any, ...]:
        return tuple(self._times_batch(size) if isinstance(size, str) else size for size in shape)

    def _times_batch(self, size: str) -> ast.expr:
        batch = self.snippet.batch = self.snippet.batch or ast.Name("batch")
        return batch if size == N else ast.BinOp(batch, ast.Mult(), ast.Constant(elements([size])))

    def ones(self, shape: Sequence[Dim]) -> StandIn:
        stored = tuple(1 if isinstance(size, str) else size for size in shape)
        self.snippet.parts = [call("torch.ones", Slot("shape", stored))]
        self.snippet.is_buffer = True
        return self.own.expand(self.sizes(shape)) if batch_axes(shape) else self.own

    def parameter(self, shape: Sequence[int]) -> StandIn:
        zeros = call("torch.zeros", Slot("shape", tuple(shape)))
        self.snippet.parts = [call("nn.Parameter", zeros)]
        return self.own


def _module(name: str, arguments: Mapping[str, Any]) -> ast.Call:
    """Defaults are spelt out until it is known whether they differ between instances of a class."""
    return call(f"nn.{name}", **{key: Slot(key, value) for key, value in arguments.items()})


def snippet_of(given: Mapping[str, Any], fitted: Fitted, shared: bool) -> Snippet:
    """The code of a layer with these arguments. `shared` says that another has its weights."""
    snippet = Snippet(len(fitted.inputs), 1 + len(fitted.states))
    recorder = Recorder(given, fitted, snippet)
    inputs = [StandIn(recorder, name) for name in snippet.inputs]
    made = fitted.layer.torch_form(recorder, fitted.layer.complete(given), *inputs)
    if isinstance(made, tuple):
        # A module with states returns (output, state) or (output, (h, c)): take that apart.
        whole = recorder.definitions[made[0]._name]
        assert isinstance(whole, ast.Subscript)
        output, *states = snippet.outputs
        snippet.targets = [output, states[0] if len(states) == 1 else expression(tuple(states))]
        made = whole.value
    snippet.locals, snippet.value = _inlined(recorder.definitions, _syntax(made))
    if not shared:
        _pad_by_module(snippet, fitted.layer.rank)
    return snippet


def _inlined(
    definitions: Mapping[ast.Name, ast.expr], result: ast.expr
) -> tuple[dict[ast.Name, ast.expr], ast.expr]:
    """The result as one expression, and the definitions that it still needs: those used twice."""
    uses = Counter[ast.AST]([result])
    for name, value in reversed(list(definitions.items())):
        if uses[name]:
            uses.update(ast.walk(value))
    kept: dict[ast.Name, ast.expr] = {}
    inlined: dict[ast.Name, ast.expr] = {}

    class Inliner(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return inlined.get(node, node)

    for name in filter(uses.__contains__, definitions):
        nodes = list(ast.walk(value := Inliner().visit(definitions[name])))
        computes = any(isinstance(node, ast.Call | ast.BinOp) for node in nodes)
        stays = (uses[name] > 1 and computes) or len(nodes) > _LARGEST
        (kept if stays else inlined)[name] = value
    return kept, Inliner().visit(result)


def _pad_by_module(snippet: Snippet, rank: int) -> None:
    """Make `conv(F.pad(x, (2, 0)))` two modules, which can stand in a Sequential."""
    match snippet.value:
        case ast.Call(
            snippet.own, [ast.Call(ast.Attribute(_, "pad"), [x, ast.Tuple(sides)], mode)]
        ):
            amounts = tuple(side.value for side in sides if isinstance(side, ast.Constant))
            if len(amounts) == len(sides) == 2 * rank:
                name = _PAD_MODULES[
                    ast.literal_eval(ast.unparse(mode[0].value)) if mode else "zeros"
                ]
                snippet.parts.insert(0, _module(f"{name}{rank}d", {"padding": amounts}))
                snippet.value = call(snippet.own, x)
