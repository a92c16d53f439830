"""What `print(model)` shows of a Sequential, which is not quite how its layers are constructed."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from convcalc import limits
from convcalc.errors import Place, SpecError, quoted
from convcalc.graph.builder import too_many
from convcalc.layers.declare import Args, Call, Fit, LayerType
from convcalc.layers.kinds import Misfit
from convcalc.readers.origin import NeedsRunning
from convcalc.readers.pasted import modules
from convcalc.readers.pasted.cleaning import CHILD, PastedLine
from convcalc.readers.pasted.modules import Leaf, Module, Sequential
from convcalc.readers.spec.document import too_deep
from convcalc.readers.spec.expression import parse
from convcalc.readers.spec.oneline import line_of_call
from convcalc.readers.spec.settings import at
from convcalc.shapes import Shape
from convcalc.words import in_words

ASSUMED = (
    "assuming that each printed layer is torch's own, with no hook such as weight_norm, and is used"
    " once: a module that is used twice has its parameters counted twice"
)
_USE_MODEL = "give the model's code with --model FILE.py"
_LISTED_LAYERS = 40
_MODULE = re.compile(r"(?:(\d{1,9}) x )?(\w+)\((.*\))?")
_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})")
Read = tuple[LayerType, Mapping[str, Any]]


def read_printed(rows: Sequence[PastedLine], file: str) -> Sequential:
    top: Sequential | None = None
    open_ones: list[Sequential] = []
    known: dict[tuple[str, str], Read] = {}
    repeats: list[tuple[Sequential, list[str]] | None] = []
    budget = limits.Budget(2 * limits.LAYERS, lambda: too_many(place))
    for row in rows:
        place = row.place(file)
        if row.text.startswith("#") or (top is None and row.text.startswith("print(")):
            continue
        if row.text == ")" and open_ones:
            closed, names = open_ones.pop(), repeats.pop()
            if names:
                names[0].children |= {name: _copied(closed, budget) for name in names[1]}
            continue
        if top and not open_ones:
            raise SpecError("more text follows the printed Sequential", place, "remove it")
        child = CHILD.match(row.text)
        match = _MODULE.fullmatch(row.after(child).text)
        if match is None or (top and child is None):
            fix = "paste all that print(model) shows, with no line cut or wrapped"
            raise SpecError(f"cannot read the line {quoted(row.text)}", place, fix)
        count, name, arguments = match.groups()
        module: Module
        if name == "Sequential" and arguments in (None, ")"):
            module = Sequential({}, place)
        elif arguments is None or top is None:
            raise _not_a_chain(name, arguments is None, place, rows)
        else:
            if (name, arguments) not in known:
                try:
                    with at(place):
                        known[name, arguments] = _layer(name, arguments)
                except NeedsRunning as error:
                    raise SpecError(error.problem, place, _line_to_edit(rows)) from None
            module = Leaf(*known[name, arguments], place)
        if not (child and open_ones):
            assert isinstance(module, Sequential)
            top, later = module, None
        else:
            parent, (first, *rest) = open_ones[-1], _names(child[1], count, open_ones[-1], place)
            parent.children[first], later = module, (parent, rest)
            if arguments is not None:
                parent.children |= {other: _copied(module, budget) for other in rest}
        if arguments is None and isinstance(module, Sequential):
            open_ones.append(module)
            repeats.append(later)
            if len(open_ones) > limits.NESTING:
                raise too_deep(place)
    if open_ones or top is None:
        unclosed = open_ones[-1].place if open_ones else Place(file)
        raise SpecError("this Sequential is not closed", unclosed, "paste it up to its last )")
    return top


def _copied(module: Module, budget: limits.Budget) -> Module:
    """Repeated modules print alike, but have weights of their own."""
    budget.spend()
    if isinstance(module, Leaf):
        return Leaf(module.layer, module.args, module.place)
    children = {name: _copied(child, budget) for name, child in module.children.items()}
    return Sequential(children, module.place)


def _names(label: str, count: str | None, parent: Sequential, place: Place) -> list[str]:
    names = [label]
    if count is not None:
        ends = _RANGE.fullmatch(label)
        numbers = range(int(ends[1]), int(ends[2]) + 1) if ends else range(0)
        if not numbers or len(numbers) != int(count):
            raise SpecError(f"{quoted(label)} is no range of {count} numbers", place)
        if len(numbers) > limits.LAYERS:
            raise too_many(place)
        names = list(map(str, numbers))
    if any(name in parent.children for name in names):
        raise SpecError(f"the name {quoted(label)} is taken", place, "give each layer its own")
    return names


def _not_a_chain(
    name: str, has_children: bool, place: Place, rows: Sequence[PastedLine]
) -> SpecError:
    if not has_children:
        problem = "this layer is in no Sequential, so nothing shows what it is connected to"
    elif name in modules.MODULES:
        return SpecError(f"a printed {name} does not show its settings", place, _USE_MODEL)
    else:
        problem = f"a printed {name} does not show its forward, so it need not be a chain of layers"
    return SpecError(problem, place, _line_to_edit(rows))


def _line_to_edit(rows: Sequence[PastedLine]) -> str:
    """The fix for a printed class: its layers in the order of the print, for the user to mend."""
    layers, left_out = [], []
    for row in rows:
        match = _MODULE.fullmatch(row.after(CHILD.match(row.text)).text)
        if match and match[3] is not None and match[2] in modules.MODULES:
            layers += [f"{match[2]}({match[3]}"] * min(int(match[1] or 1), _LISTED_LAYERS + 1)
        elif match and match[3] is not None:
            left_out.append(match[2])
        elif match and (match[1] or match[2] in modules.MODULES):
            return _USE_MODEL  # the lines inside it are not its layers, each taken once
    if not 0 < len(layers) <= _LISTED_LAYERS:
        return _USE_MODEL
    missing = in_words([*list(dict.fromkeys(left_out))[:3], "what forward does between them"])
    return (
        f"{_USE_MODEL}; or put its layers in order, add {missing}, such as flatten, maxpool:2 or"
        f" add:from=NAME, and run: convcalc -l {shlex.quote(' '.join(layers))}"
    )


def _layer(name: str, arguments: str) -> Read:
    layer = modules.module_type(name)
    call = parse("layer(" + re.sub(r"\binplace\)$", "inplace=True)", arguments))
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise SpecError(f"cannot read the arguments of {name}")
    # Shown, although the constructor does not take them.
    extra = {*layer.hidden, *["mode"] * name.startswith("Upsampling")}
    extra.update(["value"] * name.startswith("ZeroPad"))
    line = line_of_call(name, call, extra)
    if layer.hidden:
        line = line._replace(positional=call.args[1:])
    args = modules.arguments_of(layer, line, {})
    return _wary_of_omissions(layer, args), args


def _omitted(name: str, key: str, effect: str, values: str = "False or True") -> SpecError:
    return SpecError(
        f"a printed {name} does not show {key}, which {effect}",
        fix=f"add {key}={values} to that line, or {_USE_MODEL}",
    )


def _wary_of_omissions(layer: LayerType, args: Mapping[str, Any]) -> LayerType:
    """Refuse what the text leaves open, at once or for the inputs where it matters."""
    name = layer.name
    if name == "LayerNorm" and args.get("elementwise_affine", True) and "bias" not in args:
        raise _omitted(f"{name} of older torch", "bias", "changes the parameters", "True or False")
    if name == "Upsample" and str(args.get("mode")).endswith(("linear", "cubic")):  # noqa: SIM102
        if "align_corners" not in args:
            raise _omitted(name, "align_corners", "changes the receptive field")
    if name.startswith("AvgPool") and "ceil_mode" not in args and args.get("stride") != 1:
        return _guarded(layer, "ceil_mode", "changes the output at this size", _rounds)
    if name == "Upsample" and "recompute_scale_factor" not in args:
        return _guarded(layer, "recompute_scale_factor", "changes what is read here", _rescales)
    return layer


def _guarded(
    layer: LayerType, key: str, effect: str, matters: Callable[[LayerType, Call, Args], bool]
) -> LayerType:
    def rule(call: Call, args: Args) -> Fit:
        if matters(layer, call, args):
            raise _omitted(layer.name, key, effect)
        return layer.rule(call, args)

    return layer._replace(rule=rule)


def _rounds(layer: LayerType, call: Call, args: Args) -> bool:
    shapes: list[Shape | None] = []
    for ceil_mode in (False, True):
        shapes.append(None)
        with suppress(Misfit):
            shapes[-1] = layer.rule(call, Args(**vars(args) | {"ceil_mode": ceil_mode})).shape
    return shapes[0] != shapes[1]


def _rescales(layer: LayerType, call: Call, args: Args) -> bool:
    """Whether the ratio of the sizes is other than the scale."""
    shape = layer.rule(call, args).shape
    scaled = enumerate(args.scale_factor or (), start=2)
    return args.mode != "area" and any(call.size(i) * scale != shape[i] for i, scale in scaled)
