"""One recorded run of a model."""

from __future__ import annotations

import inspect
import re
import sys
import threading
import warnings
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from convcalc.errors import SpecError
from convcalc.graph import INPUT, Graph, Source
from convcalc.layers.declare import LayerType
from convcalc.shapes import per_sample, shape_text
from convcalc.sources.capture import recorded, stock, usercode
from convcalc.sources.capture.escapes import Escapes
from convcalc.sources.capture.ghosts import Unrecorded, hollow, tensors_in
from convcalc.sources.capture.lowering import Lowering
from convcalc.sources.capture.outline import Outline, Recording
from convcalc.sources.capture.recorder import Recorder
from convcalc.sources.capture.results import Results, Retry
from convcalc.sources.capture.state import preserved
from convcalc.sources.capture.tape import Entry, Frame, Rejected, Tape


def record(model: nn.Module, settings: Graph, compute: bool) -> Recording:
    """`settings` is a graph without layers, whose input has no free batch."""
    _check_forward(model)
    needs = {"values"} if compute else set()
    recording, escape = _settled(model, settings, needs)
    if escape and not recording.failed:
        other, _ = _settled(model, settings, needs | {"other values"})
        shapes = [run.shapes[run.graph.output.node] for run in (recording, other) if not run.failed]
        if len(set(shapes)) > 1:
            raise SpecError(
                f"the output's shape depends on the input's values, through {escape}: it was"
                f" {' and then '.join(map(shape_text, shapes))}",
                fix="name the part of the model before that step, such as its backbone",
            )
    return recording


def _settled(model: nn.Module, settings: Graph, needs: set[str]) -> tuple[Recording, str | None]:
    """Runs until `needs` holds all that the model asks for. Also gives how values left torch."""
    while True:
        with (
            preserved(model) as (running, undo),
            usercode.prints_to_stderr(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            run = Run(running, settings, undo, needs)
            if recording := run.recording():
                return recording, run.low.escape
        needs.add(str(run.results.wanted))


def _check_forward(model: nn.Module) -> None:
    name = type(model).__name__
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        raise SpecError(f"{name} has no forward", fix="name the module that runs the network")
    if inspect.ismethod(model.forward):
        try:
            inspect.signature(model.forward).bind(None)
        except TypeError as error:
            raise SpecError(
                f"convcalc gives a model one input, but {name}.forward differs: {error}",
                fix="wrap it in a module whose forward takes one tensor and makes the others",
            ) from None


class Run:
    def __init__(
        self, model: nn.Module, settings: Graph, undo: ExitStack, needs: Collection[str]
    ) -> None:
        self.model, self.settings, self.needs = model, settings, needs
        self.shape = per_sample(settings.input or ())
        self.tape = Tape(
            self.shape, settings.train, partial(usercode.place_of_call, sys._getframe(1))
        )
        self.low = Lowering(self.tape, model)
        own = chain(model.parameters(), model.buffers())
        first = next((t for t in own if t.is_floating_point()), torch.empty(0))
        self.dtype = torch.long if "ids" in needs else first.dtype
        self.results = Results(self.low, undo, first.device, needs)
        self.thread = threading.get_ident()
        self.raised: tuple[BaseException | None, list[Frame]] = None, []  # and in which calls

    def recording(self) -> Recording | None:
        """None if the model must run again, with what `results.wanted` names."""
        results, failure = self.results, None
        try:
            output = self._forward()
        except (Exception, Retry, SystemExit) as error:
            failure = error
        if results.refusal:
            raise results.refusal
        if results.wanted:
            return None
        outline = Outline(self.tape, self.model)
        if failure:
            self.tape.stack = self.raised[1] if failure is self.raised[0] else self.tape.stack
            output = self.tape.append(self._entry_at_fault(failure))
        else:
            named = self.model.named_parameters()
            left = [(n, p) for n, p in named if id(p) not in self.low.counted]
            sizes = {n: p.numel() for n, p in left if not nn.parameter.is_lazy(p) and p.numel()}
            outline.add_unused(sizes)
        return outline.recording(self.settings, output, results.compute)

    def _forward(self) -> Source:
        x = self.results.live("input", INPUT, self._input())
        for module in self.model.modules():
            kind: type = type(module)
            if "forward" not in vars(module) and (layer := stock.layer_of(kind)):
                vars(module)["forward"] = partial(self._stock_forward, layer, module)
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            torch.no_grad(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            with Escapes(self.results), Recorder(self.results):
                self.model.train(self.settings.train)
                returned = self.model(x)
            return self._output(returned)

    def _input(self) -> Tensor:
        results = self.results
        if not results.compute:
            return hollow(self.shape, self.dtype)
        results.afford(self.shape)
        if results.device.type == "meta":
            raise results.refuse("this model must run on real values, but it is on the meta device")
        x = torch.rand(self.shape, device=results.device)
        if "other values" in self.needs:
            x = (x > 0.5) * (1 if results.ids else torch.randn_like(x))
        return x.to(self.dtype)

    def _output(self, returned: Any) -> Source:
        tensors = list(tensors_in(returned))
        if not tensors:
            raise SpecError(f"forward returned {type(returned).__name__}, which holds no tensor")
        output = next(filter(self.low.is_live, tensors), tensors[0])
        if not output.numel():
            raise ValueError(f"forward returned an empty tensor, of shape {tuple(output.shape)}")
        source = self.low.source(output)
        return self.tape.add("Identity", {}, source) if source == INPUT else source

    def _entry_at_fault(self, error: BaseException) -> Entry:
        place, message = usercode.place_of_error(error), usercode.message_of(error)
        if isinstance(error, Rejected):
            return error.entry
        if isinstance(error, SpecError):
            raise error.at(place)
        if re.search("data is not allocated|data pointer", message):
            problem = "cannot record this model: compiled code reads a tensor's memory directly"
            fix = "register that code as an operator, with torch.library.custom_op"
            raise SpecError(problem, place, fix) from error
        if isinstance(error, Unrecorded):
            raise SpecError(f"cannot record this model: {message}", place) from error
        return Entry(recorded.failing(type(error).__name__, message), {}, (), "error", place)

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == self.thread:
            self.tape.enter(module)

    def _leave(self, module: nn.Module, inputs: Any, returned: Any) -> None:
        if threading.get_ident() != self.thread or self.tape.stack[-1].module is not module:
            return
        if (error := sys.exc_info()[1]) and error is not self.raised[0]:
            self.raised = error, list(self.tape.stack)
        output = next(filter(self.low.is_live, tensors_in(returned)), None)
        self.tape.leave(None if output is None else self.low.source(output))

    def _stock_forward(self, layer: LayerType, module: nn.Module, *inputs: Any, **more: Any) -> Any:
        if threading.get_ident() != self.thread:
            return type(module).forward(module, *inputs, **more)
        return stock.forward(self.results, layer, module, inputs, more)
