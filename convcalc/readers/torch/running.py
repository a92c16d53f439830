"""One recorded run of a model."""

from __future__ import annotations

import inspect
import os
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
from convcalc.graph import Graph, TensorId
from convcalc.readers.torch import failures, internals, randomness, recorded, usercode
from convcalc.readers.torch.escapes import Escapes
from convcalc.readers.torch.ghosts import hollow, tensors_in
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.outline import Outline, Recording
from convcalc.readers.torch.recorder import Recorder
from convcalc.readers.torch.results import RANDOM, Results, Retry
from convcalc.readers.torch.state import preserved
from convcalc.readers.torch.tape import Frame, Rejected, Tape, WrongTypes
from convcalc.shapes import per_sample, shape_text


def record(model: nn.Module, settings: Graph, compute: bool) -> Recording:
    """`settings` is a graph without layers, whose input has no free batch."""
    _check_forward(model)
    needs = {"values"} if compute else set()
    recording, run = _of_accepted_type(model, settings, needs)
    if not run.low.escape or recording.failed:
        return recording
    other, other_run = _settled(model, settings, needs | {"other values"}, run.dtype)
    shapes = [one.shapes[one.graph.output.node] for one in (recording, other) if not one.failed]
    if len(set(shapes)) > 1:
        escape = run.low.escape
        cause = "random numbers" if escape == RANDOM else f"the input's values, through {escape}"
        raise SpecError(
            f"the output's shape depends on {cause}: it was"
            f" {' and then '.join(map(shape_text, shapes))}",
            fix="name the part of the model before that step, such as its backbone",
        )
    same_work = run.low.tape.macs == other_run.low.tape.macs or other.failed
    if run.low.hidden_work or not same_work:
        return _with_unknown_cost(recording, run.low.escape)
    return recording


def _with_unknown_cost(recording: Recording, escape: str) -> Recording:
    """The rows at which values left torch stand for the work that was not seen."""
    free, unknown = recorded.opaque(escape, recorded.FREE), recorded.opaque(escape, None)
    nodes = [n._replace(layer=unknown) if n.layer is free else n for n in recording.graph.nodes]
    return recording._replace(graph=recording.graph._replace(nodes=nodes))


def _of_accepted_type(model: nn.Module, settings: Graph, needs: set[str]) -> tuple[Recording, Run]:
    """The input has the type of the first weight, unless only another of the model's will do."""
    first = _settled(model, settings, needs, None)
    if first[1].wrong_types and "ids" not in needs:
        own = [tensor.dtype for tensor in chain(model.parameters(), model.buffers())]
        for dtype in dict.fromkeys([*own, torch.get_default_dtype()]):
            if dtype != first[1].dtype and (dtype.is_floating_point or dtype.is_complex):
                recording, run = _settled(model, settings, needs, dtype)
                if not recording.failed:
                    return recording, run
    return first


def _settled(
    model: nn.Module, settings: Graph, needs: set[str], dtype: torch.dtype | None
) -> tuple[Recording, Run]:
    """Runs until `needs` holds all that the model asks for."""
    while True:
        with (
            preserved(model) as (running, undo),
            usercode.prints_to_stderr(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            run = Run(running, settings, undo, needs, dtype)
            if recording := run.recording():
                return recording, run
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
        self,
        model: nn.Module,
        settings: Graph,
        undo: ExitStack,
        needs: Collection[str],
        dtype: torch.dtype | None,
    ) -> None:
        self.model, self.settings, self.needs = model, settings, needs
        self.shape = per_sample(settings.input.shape or ())
        self.tape = Tape(
            [self.shape],
            settings.train,
            partial(usercode.place_of_call, sys._getframe(1), os.getcwd()),
        )
        self.low = Lowering(self.tape, model)
        own = chain(model.parameters(), model.buffers())
        first = next((t for t in own if t.is_floating_point()), torch.empty(0))
        self.dtype = torch.long if "ids" in needs else dtype or first.dtype
        self.results = Results(self.low, undo, first.device, needs)
        self.thread = threading.get_ident()
        self.raised: tuple[BaseException | None, list[Frame]] = None, []  # and in which calls
        self.explanation: Rejected | None = None  # of that error, by the module that raised it
        self.wrong_types = False
        if RANDOM in needs:
            self.results.escape_random()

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
            if failure is self.raised[0]:
                self.tape.stack = self.raised[1]
                if self.explanation:
                    failure, self.tape.stack[-1].items = self.explanation, []
            self.wrong_types = isinstance(failure, WrongTypes)
            output = self.tape.append(failures.entry_at_fault(failure))
        else:
            named = self.model.named_parameters()
            left = [(n, p) for n, p in named if id(p) not in self.low.counted]
            sizes = {n: p.numel() for n, p in left if not nn.parameter.is_lazy(p) and p.numel()}
            outline.add_unused(sizes)
        return outline.recording(self.settings, output, results.compute)

    def _forward(self) -> TensorId:
        randomness.seed(int("other values" in self.needs))
        x = self.results.live("input", self.tape.inputs[0], self._input())
        generators, recorder = randomness.Generators(self.model), Recorder(self.results)
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            torch.no_grad(),
            internals.below_autograd(),
        ):
            with Escapes(recorder), recorder:
                self.model.train(self.settings.train)
                returned = self.model(x)
            if generators.were_drawn_from() and RANDOM not in self.needs:
                raise self.results.retry(RANDOM)
            if generators.missed_numpy():
                raise self.results.retry("nothing more")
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

    def _output(self, returned: Any) -> TensorId:
        tensors = list(tensors_in(returned))
        if not tensors:
            raise SpecError(f"forward returned {type(returned).__name__}, which holds no tensor")
        output = next(filter(self.low.is_live, tensors), tensors[0])
        if not output.numel():
            raise ValueError(f"forward returned an empty tensor, of shape {tuple(output.shape)}")
        source = self.low.source(output)
        return self.tape.add("Identity", {}, source) if source in self.tape.inputs else source

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == self.thread:
            self.tape.enter(module)

    def _leave(self, module: nn.Module, inputs: Any, returned: Any) -> Any:
        if threading.get_ident() != self.thread or self.tape.stack[-1].module is not module:
            return None
        x: Any = next(iter(inputs), None)
        if (error := sys.exc_info()[1]) and error is not self.raised[0]:
            self.raised = error, list(self.tape.stack)
            with internals.unrecorded():
                self.explanation = failures.explained(self.low, self.tape.stack[-1], x, error)
        if isinstance(module, nn.Identity) and self.low.is_live(returned) and x is returned:
            with internals.unrecorded():
                returned = self.results.passed_on("Identity", {}, returned)
        output = next(filter(self.low.is_live, tensors_in(returned)), None)
        self.tape.leave(None if output is None else self.low.source(output))
        return returned
