"""A network as a user holds it, who reads the words of a fix and edits it. Real torch runs it.

It is written as a spec, as a pasted Sequential, or as a module with a forward of its own.
"""

import ast
import re
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import nn

import convcalc
from convcalc.layers import find
from tests.layers.oracle.running import FUNCTIONS, parsed


@dataclass(frozen=True)
class Layer:
    name: str
    text: str  # a call as in a spec, or code that a fix gave
    others: tuple = ()  # what it reads after the layer before it
    before: dict = field(default_factory=dict)  # by source: the layers put in between
    after: tuple = ()


def arguments(text):
    kind, values, keywords = parsed(text)
    params = find(kind).params
    if params and params[0].variadic:
        return kind, {params[0].name: tuple(values)} if values else keywords
    return kind, dict(zip((param.name for param in params), values, strict=False)) | keywords


def call_of(kind, args):
    return f"{kind}({', '.join(f'{key}={value!r}' for key, value in args.items())})"


class Step(nn.Module):
    """One call in real torch. In code, only torch's own names exist."""

    def __new__(cls, text, in_spec):
        if text.startswith("nn."):
            return eval(text, {"nn": nn})
        if not text.startswith(("x.", "F.")) and hasattr(nn, text.partition("(")[0]):
            kind, args = arguments(text)
            if not in_spec or args.get("padding") != "causal":
                return getattr(nn, kind)(**args)
        return super().__new__(cls)

    def __init__(self, text, in_spec):
        super().__init__()
        self.text = text

    def forward(self, x, *others):
        if self.text.startswith(("x.", "F.")):
            return eval(self.text, {"x": x, "F": F})
        kind, args = arguments(self.text)
        if args.get("padding") == "causal":
            conv = nn.Conv1d(**args | {"padding": 0})
            return conv(F.pad(x, (conv.dilation[0] * (conv.kernel_size[0] - 1), 0)))
        return FUNCTIONS[kind](x, *others, **args)


class Forward(nn.Module):
    def __init__(self, layers, in_spec=False):
        super().__init__()
        self.layers, self.in_spec = layers, in_spec
        for layer in layers:
            step = Step(layer.text, in_spec)
            self.add_module(layer.name, step)

    def through(self, texts, x, made):
        for text in texts:
            like = re.fullmatch(r"(\w+) \(with (\w+) as its second input\)", text)
            assert self.in_spec or text.startswith(("x.", "F.", "nn.")), f"{text} is no code"
            step = Step(f"{like[1]}()" if like else text, self.in_spec).eval()
            x = step(x, *([made[like[2]]] if like else []))
        return x

    def forward(self, x, until=None):
        made, last = {"input": x}, "input"
        for layer in self.layers:
            sources = (last, *layer.others)
            inputs = [self.through(layer.before.get(s, ()), made[s], made) for s in sources]
            x = getattr(self, layer.name)(*inputs)
            x = self.through(layer.after, x[0] if isinstance(x, tuple) else x, made)
            made[last := layer.name] = x
            if layer.name == until:
                break
        return x


@dataclass
class Written:
    layers: list
    shape: tuple
    form: str  # spec, pasted or module

    def analyze(self, folder):
        if self.form == "module":
            return convcalc.analyze(Forward(self.layers), self.shape)
        if self.form == "pasted":
            pairs = ", ".join(f"('{one.name}', nn.{one.text})" for one in self.layers)
            (folder / "net.py").write_text(f"nn.Sequential(OrderedDict([{pairs}]))")
            return convcalc.analyze(folder / "net.py", self.shape)
        entries = [
            {"type": one.text, "name": one.name, "from": ["-1", *one.others]} for one in self.layers
        ]
        return convcalc.analyze(entries, self.shape)

    def in_torch(self, until=None, x=None):
        model = Forward(self.layers, self.form == "spec").eval()
        return model(torch.ones(self.shape) if x is None else x, until)

    def following(self, fix, it=None):
        """The network after doing just what the words say. Words that say nothing are an error."""
        layers, shape = {one.name: one for one in self.layers}, self.shape
        previous = dict(zip(layers, ["input", *layers], strict=False))
        edits = fix.rpartition(": ")[2].partition("; any ")[0]  # these calls have only an input
        clauses = re.split(r", (?:and )?(?=put |set |use |re[pm]|give )", edits)
        for clause in clauses:
            clause = clause.replace(" (in a module of your own)", "")
            match clause.split(" "):
                case ["give", "the", "input", "the", "shape", sizes]:
                    shape = ast.literal_eval(sizes)
                case ["put", *new, "between", source, "and", name]:
                    layers[name] = _fed(layers[name], source, _calls(new))
                case ["put", *new, "before", name]:
                    name = it if name == "it" else name
                    layers[name] = _fed(layers[name], previous[name], _calls(new))
                case ["put", *new, "after", "input"]:
                    first = self.layers[0]
                    layers[first.name] = _fed(first, "input", _calls(new))
                case ["put", *new, "after", name]:
                    name = it if name == "it" else name
                    layers[name] = replace(layers[name], after=_calls(new))
                case ["replace", name, "with", *new]:
                    name, (first, *rest) = it if name == "it" else name, _calls(new)
                    assert self.form == "spec" or first.startswith(("x.", "F.", "nn."))
                    layers[name] = replace(layers[name], text=first, after=tuple(rest))
                case ["use", kind]:
                    args = arguments(layers[it].text)[1]
                    layers[it] = replace(layers[it], text=call_of(kind.removeprefix("nn."), args))
                case _:
                    pattern = r"(set|remove) (.*?)(?: (?:in|from) (\w+|the Linear that reads it))?"
                    verb, text, name = re.fullmatch(pattern, clause).groups()
                    if name and " " in name:
                        later = self.layers[[*layers].index(it) :]
                        name = next(one.name for one in later if one.text.startswith("Linear"))
                    name = name or it
                    layers[name] = _changed(layers[name], verb, text.replace(" and ", ", "))
        return Written(list(layers.values()), shape, self.form)


def _calls(words):
    call = r"[\w.]+ ?\((?:[^()]|\([^()]*\))*\)"
    text = " ".join(words).replace(" then ", " ")
    assert " ".join(re.findall(call, text)) == text
    return tuple(re.findall(call, text))


def _fed(layer, source, calls):
    return replace(layer, before=layer.before | {source: (*layer.before.get(source, ()), *calls)})


def _changed(layer, verb, text):
    kind, args = arguments(layer.text)
    if verb == "remove":
        args = {key: value for key, value in args.items() if key not in text.split(", ")}
    else:
        args |= parsed("f({})".format(re.sub(r"=([a-z]\w+)", r"='\1'", text)))[2]
    return replace(layer, text=call_of(kind, args))
