"""Going through a file's nodes: each is folded into a constant, lowered by a rule, or bounded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np
import onnx

from convcalc import limits
from convcalc.errors import Place, SpecError, quoted
from convcalc.graph import TensorId
from convcalc.readers.onnx import inference, masks
from convcalc.readers.onnx.arithmetic_rules import ARITHMETIC_RULES, COMPARISONS
from convcalc.readers.onnx.file import File, stored
from convcalc.readers.onnx.layer_rules import LAYER_RULES
from convcalc.readers.onnx.lowering import Lowering, Rule
from convcalc.readers.onnx.movement_rules import MOVEMENT_RULES
from convcalc.readers.onnx.resize_rules import RESIZE_RULES
from convcalc.readers.onnx.values import Array, NoRule, Op, Value, domain_of
from convcalc.readers.onnx.window_rules import WINDOW_RULES
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.log import LayerLog, Rejected
from convcalc.shapes import per_sample

RULES: dict[str, Rule] = {
    **WINDOW_RULES,
    **RESIZE_RULES,
    **MOVEMENT_RULES,
    **ARITHMETIC_RULES,
    **LAYER_RULES,
}
# They read the shape of their operand, and not its values.
SHAPE_READERS = ("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike")
# With no rule, the MACs of all other operators are unknown.
_COSTLESS = """BatchNormalization Compress GatherElements
    GridSample InstanceNormalization LayerNormalization MaxUnpool NonMaxSuppression NonZero OneHot
    Range RoiAlign Scatter ScatterElements"""
FREE_OF_MACS = frozenset((*_COSTLESS.split(), *MOVEMENT_RULES, *RESIZE_RULES, "Pad"))
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class OpenShape(Exception):
    """Nothing gives the shape of a node's result, so the graph ends before that node."""

    def __init__(self, op: Op, countable: bool) -> None:
        self.op = op
        self.countable = countable  # one number would settle it


class Walk:
    def __init__(
        self,
        file: File,
        place: Place,
        inputs: Sequence[Value],
        declared: Mapping[str, tuple[int, tuple[int, ...]]],
        counts: Mapping[str, int],
        floats: str | None = None,
    ) -> None:
        """`declared` has the dtypes and shapes that the file states, if they hold for `inputs`.

        `counts` has, by operator in lower case, the size that its results take from their values.
        """
        self.file, self.place, self.declared, self.counts = file, place, declared, counts
        self.log = LayerLog([value.shape for value in inputs], False, lambda: place)
        readers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        for node in file.model.graph.node:
            for name in names_read(node):
                readers[name].append(node)
        for output in file.model.graph.output:
            readers[output.name].append(None)
        self.low = Lowering(self.log, readers, floats)
        for value in inputs:
            self.low.footprints.typed(value)
        self.values = self.low.values
        self.values |= file.initializers | {value.name: value for value in inputs}
        self.makers: list[onnx.NodeProto | None] = [None] * len(inputs)  # by entry of the log
        self.tensors: dict[TensorId, str] = {}  # the file's name for each
        self.counted = False  # a size came from --set, so a real run may give other shapes
        self.folding = limits.Budget(limits.COMPUTED_ELEMENTS, limits.Exhausted)

    def through(self, graph: onnx.GraphProto) -> None:
        """Raises Rejected, whose layer is then the log's last, or OpenShape."""
        for node in graph.node:
            try:
                self._node(node)
            except Rejected as rejected:
                if TensorId(len(self.log.entries) - 1) in self.log.shapes:
                    self.log.append(rejected.entry)
                raise
            except _MALFORMED as error:
                problem = f"{described(node)} is damaged: {str(error).partition(chr(10))[0]}"
                raise SpecError(problem, self.place, "export the model again") from error
            finally:
                self.makers += [node] * (len(self.log.entries) - len(self.makers))

    def unfinished(self) -> list[str]:
        """The live tensors that the nodes after an early end would read, the largest first."""
        waiting = [
            self.values[name]
            for name, readers in self.low.readers.items()
            if name in self.values and self.values[name].source not in (None, *self.log.inputs)
            if any(not node or node.output[0] not in self.values for node in readers)
        ]
        return [value.name for value in sorted(waiting, key=lambda value: -value.size)]

    def _node(self, node: onnx.NodeProto) -> None:
        if missing := [name for name in names_read(node) if name not in self.values]:
            raise ValueError(f"it reads {quoted(missing[0])}, which nothing before it gives")
        domain = domain_of(node.domain)
        inputs = [self.values[name] if name else None for name in node.input]
        op = Op(node, inputs, self.file.opsets.get(domain, 1))
        first = len(self.log.entries)
        results = None if domain else self._without_layers(op) or self._by_rule(op)
        for name, value in zip(node.output, results or self._by_inference(op), strict=False):
            self.values[name] = value._replace(name=name)
            self.low.footprints.note(op, self.values[name], first)
            if value.source is not None and name and not self.counted:
                self.tensors.setdefault(value.source, name)

    def _without_layers(self, op: Op) -> list[Value] | None:
        if op.type == "Identity":
            return [op[0]]
        if op.type == "Constant":
            ((kind, given),) = op.attributes.items()
            if isinstance(given, onnx.TensorProto):
                return [stored(given)._replace(stored=False)]
            if kind != "sparse_value":
                return [_fixed(np.array(given, np.float32 if "float" in kind else None))]
        if op.type == "Shape":
            return [_fixed(np.array(op[0].shape[op.get("start") : op.get("end")], np.int64))]
        if op.type == "Size":
            return [_fixed(np.array(op[0].size, np.int64))]
        if op.type == "If" and op[0].values is not None:
            branch = op.get("then_branch" if op[0].values.item() else "else_branch")
            self.values |= {tensor.name: stored(tensor) for tensor in branch.initializer}
            named = len(self.tensors)
            self.through(branch)
            self.tensors = dict([*self.tensors.items()][:named])  # a runtime cannot show the rest
            return [self.values[output.name] for output in branch.output]
        return None

    def _by_rule(self, op: Op) -> list[Value] | None:
        read = op.operands[: 1 if op.type == "CastLike" else None]
        if op.type not in RULES or not any(value.live for value in read):
            return None
        if op.type != "Concat" and not op[0].size:
            return None
        try:
            made = self.low.absorbed.get(op.node.output[0]) or RULES[op.type](self.low, op)
        except NoRule:
            return None
        except Rejected as rejected:
            if rejected.certain:
                raise
            return None
        sources = made if isinstance(made, list) else [made]
        return [self._live(source, _dtype(op, index)) for index, source in enumerate(sources)]

    def _live(self, source: TensorId, dtype: int) -> Value:
        return Value("", per_sample(self.log.shapes[source]), dtype, source)

    def _by_inference(self, op: Op) -> list[Value]:
        operands = [self.values[name] for name in dict.fromkeys(names_read(op.node))]
        types = inference.inferred(op, operands, self.file.opsets)
        if op.type in SHAPE_READERS:
            operands = []
        elif op.type == "CastLike":
            operands = operands[:1]
        is_stored = any(value.stored and value.is_float for value in operands)
        known = all(value.values is not None for value in operands)
        if known and (folded := self._folded(op, types)):
            return [_fixed(values)._replace(stored=is_stored) for values in folded]
        results = [self._result(op, name, types.get(name)) for name in op.node.output]
        if not any(value.live for value in operands):
            free = op.type.startswith("Random") or any(value.free for value in operands)
            # What is made from weights that are no masks, as a resized position table is, is none.
            weights = [value for value in operands if value.stored and value.size > 8]
            free |= (
                bool(weights)
                and op.type not in inference.FOLDED
                and all(value.values is not None and not masks.is_mask(value) for value in weights)
            )
            return [value._replace(stored=is_stored, free=free) for value in results]
        read = [
            self.low.source(v)
            for v in operands
            if v.live or (v.stored and v.is_float and v.size > 1)
        ]
        cost = fallbacks.FREE if op.type in FREE_OF_MACS else None
        for index, value in enumerate(results):
            if value.name and value.size:
                source = self.log.opaque(op.type, value.shape, *read, macs_each=cost)
                results[index] = value._replace(source=source)
        return results

    def _folded(self, op: Op, types: Mapping[str, onnx.TypeProto]) -> list[Array] | None:
        if op.type not in inference.FOLDED or domain_of(op.node.domain):
            return None
        if any(one.t.data_location == onnx.TensorProto.EXTERNAL for one in op.node.attribute):
            return None  # the evaluator would open that file
        if op.type in ("CastLike", "EyeLike"):  # the values of the last operand are not read
            last = op.operands[-1]
            zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(last.dtype))
            blank = last._replace(values=np.broadcast_to(zero, last.shape))
            op = Op(op.node, [*op.inputs[:-1], blank], op.opset)
        size = op[0].size * op[0].rank
        if op.type != "NonZero":
            shapes = [inference.sizes_of(types.get(name)) for name in op.node.output]
            if any(shape is None or str in map(type, shape) for shape in shapes):
                return None
            size = sum(prod(map(int, shape or ())) for shape in shapes)
        with suppress(limits.Exhausted):
            if size <= limits.CONSTANT_ELEMENTS:
                self.folding.spend(size)
                return inference.evaluated(op, self.file.opsets)
        return None

    def _result(self, op: Op, name: str, kind: onnx.TypeProto | None) -> Value:
        """With ONNX's own shape for it, or else the file's, or else the user's count."""
        sizes, dtype = inference.sizes_of(kind), kind.tensor_type.elem_type if kind else 0
        open_axes = [size for size in sizes or () if isinstance(size, str)]
        count = self.counts.get(op.type.lower())
        if not name:
            shape: tuple[int, ...] = ()
        elif sizes is not None and (not open_axes or (len(open_axes) == 1 and count)):
            shape = tuple(size if isinstance(size, int) else count or 0 for size in sizes)
            self.counted |= bool(open_axes)
        elif name in self.declared:
            dtype, shape = self.declared[name]
        else:
            raise OpenShape(op, len(open_axes) == 1)
        empty = (
            None if prod(shape) else np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(dtype))
        )
        return Value(name, shape, dtype, values=empty)


def _fixed(values: Array) -> Value:
    return Value(
        "", values.shape, onnx.helper.np_dtype_to_tensor_dtype(values.dtype), values=values
    )


def _dtype(op: Op, index: int) -> int:
    """Of one result of an operator that has a rule."""
    kinds = onnx.TensorProto
    if op.type in COMPARISONS or (op.type == "Dropout" and index):
        return kinds.BOOL
    if op.type.startswith("Arg") or (op.type in ("MaxPool", "TopK") and index):
        return kinds.INT64
    if op.type == "DynamicQuantizeLinear":
        return kinds.FLOAT if index == 1 else kinds.UINT8
    if op.type.endswith("Integer"):
        return kinds.INT32
    like = {"Where": 1, "CastLike": 1, "DequantizeLinear": 1, "QuantizeLinear": 2}.get(op.type, 0)
    operand = op.optional(7 if op.type.startswith("QLinear") else like)
    return int(
        op.get("to") or op.get("output_dtype") or (operand.dtype if operand else kinds.UINT8)
    )


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches and bodies read from outside."""
    yield from filter(None, node.input)
    for graph in (one.g for one in node.attribute if one.type == onnx.AttributeProto.GRAPH):
        own = {value.name for value in graph.input} | {value.name for value in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        yield from (name for name in (*read, *(v.name for v in graph.output)) if name not in own)


def described(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {quoted(node.name or next(iter(node.output), ''))}"
