"""One recorded run of a model."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from convcalc.errors import SpecError
from convcalc.graph import Graph, Output, TensorId, only_output
from convcalc.readers.torch import failures, forward, internals, randomness, recorded, usercode
from convcalc.readers.torch.escapes import Escapes
from convcalc.readers.torch.ghosts import hollow
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.outline import Outline, Recording
from convcalc.readers.torch.recorder import Recorder
from convcalc.readers.torch.results import RANDOM, SELECTION, Needs, Results, Retry
from convcalc.readers.torch.state import preserved
from convcalc.readers.torch.tape import Frame, Rejected, Tape, WrongTypes
from convcalc.shapes import Shape, per_sample, shape_text


def record(model: nn.Module, settings: Graph, compute: bool) -> Recording:
    """`settings` is a graph without layers, whose inputs have no free batch."""
    forward.check_arguments(model, settings)
    recording, run = _of_accepted_type(model, settings, Needs(values=compute))
    escape = run.low.escape
    if not escape:
        return recording
    selects = run.recorder.selects_boxes or run.returned_nothing
    if selects and (first_part := _before_selection(model, settings, run)):
        return first_part
    if recording.failed:
        return recording
    other, other_run = _settled(model, settings, run.needs._replace(other_values=True))
    if not other.failed and run.returned != other_run.returned:
        if first_part := _before_selection(model, settings, run):
            return first_part
        cause = "random numbers" if escape == RANDOM else f"the input's values, through {escape}"
        shapes = (", ".join(map(shape_text, one.returned)) or "empty" for one in (run, other_run))
        raise SpecError(
            f"the output's shape depends on {cause}: it was {' and then '.join(shapes)}",
            fix="name the part of the model before that step, such as its backbone",
        )
    same_work = run.low.tape.macs == other_run.low.tape.macs or other.failed
    if run.low.hidden_work or not same_work:
        return _with_unknown_cost(recording, escape)
    return recording


def _before_selection(model: nn.Module, settings: Graph, run: Run) -> Recording | None:
    """The layers up to the step at which values first decide a size, if a module ends before it."""
    if run.low.escape == RANDOM:
        return None
    recording, _ = _settled(model, settings, run.needs._replace(stop=True, values=False))
    graph = recording.graph
    if len(graph.outputs) < 2 or graph.outputs[-1].name != SELECTION:
        return None
    node = graph.nodes[graph.outputs[-1].tensor.node]
    what = "boxes" if run.recorder.selects_boxes or "boxes" in str(run.names) else "elements"
    note = (
        f"this covers the layers up to {node.name}, where the model selects {what} by their values"
        + (f" ({node.place})" if node.place else "")
        + "; every size after that depends on the data"
    )
    graph = graph._replace(assumptions=[*graph.assumptions, note])
    return recording._replace(graph=graph, whole=False)


def _with_unknown_cost(recording: Recording, escape: str) -> Recording:
    """The rows at which values left torch stand for the work that was not seen."""
    free, unknown = recorded.opaque(escape, recorded.FREE), recorded.opaque(escape, None)
    nodes = [n._replace(layer=unknown) if n.layer is free else n for n in recording.graph.nodes]
    return recording._replace(graph=recording.graph._replace(nodes=nodes))


def _of_accepted_type(model: nn.Module, settings: Graph, needs: Needs) -> tuple[Recording, Run]:
    """Floats have the type of the first weight, unless only another of the model's will do."""
    first = _settled(model, settings, needs)
    if first[1].wrong_types and first[1].floats in first[1].dtypes:
        own = [tensor.dtype for tensor in chain(model.parameters(), model.buffers())]
        for dtype in dict.fromkeys([*own, torch.get_default_dtype()]):
            if dtype != first[1].floats and (dtype.is_floating_point or dtype.is_complex):
                recording, run = _settled(model, settings, first[1].needs._replace(floats=dtype))
                if not recording.failed:
                    return recording, run
    return first


def _settled(model: nn.Module, settings: Graph, needs: Needs) -> tuple[Recording, Run]:
    """Runs until `needs` holds all that the model asks for."""
    while True:
        with (
            preserved(model) as (running, undo),
            usercode.prints_to_stderr(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            run = Run(running, settings, undo, needs)
            if recording := run.recording():
                return recording, run
        needs = run.results.wanted or needs


class Run:
    def __init__(self, model: nn.Module, settings: Graph, undo: ExitStack, needs: Needs) -> None:
        self.model, self.settings, self.needs = model, settings, needs
        self.tape = Tape(
            [per_sample(one.shape or ()) for one in settings.inputs],
            settings.train,
            partial(usercode.place_of_call, sys._getframe(1), os.getcwd()),
        )
        self.low = Lowering(self.tape, model)
        own = chain(model.parameters(), model.buffers())
        first = next((t for t in own if t.is_floating_point()), torch.empty(0))
        self.floats = needs.floats or first.dtype
        self.dtypes = [self._dtype(index) for index in range(len(settings.inputs))]
        self.results = Results(self.low, undo, first.device, needs)
        self.recorder = Recorder(self.results)
        self.thread = threading.get_ident()
        self.raised: tuple[BaseException | None, list[Frame]] = None, []  # and in which calls
        self.explanation: Rejected | None = None  # of that error, by the module that raised it
        self.wrong_types = self.returned_nothing = False
        self.names: list[str] = []  # of all that forward returned
        self.returned: list[Shape] = []  # their shapes
        self.last_call: Frame | None = None  # of those that gave something of an input
        if needs.random:
            self.results.escape_random()

    def recording(self) -> Recording | None:
        """None if the model must run again, with `results.wanted`."""
        results, failure = self.results, None
        try:
            outputs = self._forward()
        except (Exception, Retry, SystemExit) as error:
            failure = error
        if results.refusal:
            raise results.refusal
        if results.wanted:
            return None
        outline = Outline(self.tape, self.model)
        if results.stopped_at:
            outputs, failure = [*self._last_outputs(outline), results.stopped_at], None
        if failure:
            if failure is self.raised[0]:
                self.tape.stack = self.raised[1]
                if self.explanation:
                    failure, self.tape.stack[-1].items = self.explanation, []
            self.wrong_types = isinstance(failure, WrongTypes)
            outputs = only_output(self.tape.append(failures.entry_at_fault(failure)))
        else:
            named = self.model.named_parameters()
            left = [(n, p) for n, p in named if id(p) not in self.low.counted]
            sizes = {n: p.numel() for n, p in left if not nn.parameter.is_lazy(p) and p.numel()}
            outline.add_unused(sizes)
        graph = outline.graph(self.settings, outputs)
        return Recording(graph, outline.shapes, results.compute, self.dtypes)

    def _forward(self) -> list[Output]:
        randomness.seed(int(self.needs.other_values))
        inputs = [self.results.live("input", one, self._input(one)) for one in self.tape.inputs]
        with (
            randomness.Generators(self.model) as generators,
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            torch.no_grad(),
            internals.below_autograd(),
        ):
            args, kwargs = forward.arguments(self.model, self.settings, inputs)
            with Escapes(self.recorder), self.recorder:
                self.model.train(self.settings.train)
                returned = self.model(*args, **kwargs)
            if generators.in_doubt():
                raise self.results.retry()
            if generators.were_drawn_from() and not self.needs.random:
                raise self.results.retry(random=True)
            return self._outputs(returned)

    def _dtype(self, index: int) -> torch.dtype:
        given = self.settings.inputs[index].dtype
        if given is None:
            return torch.long if index in self.needs.ids else self.floats
        dtype: torch.dtype = getattr(torch, given)
        return dtype

    def _input(self, tensor: TensorId) -> Tensor:
        results, again = self.results, self.needs.other_values
        shape, dtype = per_sample(self.tape.shapes[tensor]), self.dtypes[tensor.node]
        if not results.compute:
            return hollow(shape, dtype)
        results.afford(shape)
        if results.device.type == "meta":
            raise results.refuse("this model must run on real values, but it is on the meta device")
        example, floats = self.settings.inputs[tensor.node].example, _is_inexact(dtype)
        if example is not None and example.shape == shape and not (floats and again):
            copy: Tensor = example.detach().to(results.device, dtype, copy=True)
            return copy
        x = torch.rand(shape, device=results.device)
        if floats:
            x = (x > 0.5) * torch.randn_like(x) if again else x
        elif tensor.node in self.needs.ids:  # 0 is in any table
            x = (x > 0.5) * again
        elif len(shape) < 2:  # lengths or steps
            x = x.fill_(1 + again)
        else:  # a mask, which at first hides nothing
            x = x >= 0.5 * again
        return x.to(dtype)

    def _outputs(self, returned: Any) -> list[Output]:
        """First comes the first that depends on an input and is no state."""
        tensors = forward.named_tensors(returned)
        if not tensors:
            raise SpecError(f"forward returned {type(returned).__name__}, which holds no tensor")
        self.names, self.returned = list(tensors), [tuple(t.shape) for t in tensors.values()]
        live = [name for name, tensor in tensors.items() if self.low.is_live(tensor)]
        if not live and 0 in self.returned[0]:
            self.returned_nothing = True
            raise ValueError(f"forward returned an empty tensor, of shape {self.returned[0]}")
        sources = {name: self.low.source(t) for name, t in tensors.items() if t.numel()}
        for name, source in sources.items():
            if source in self.tape.inputs:
                sources[name] = self.tape.add("Identity", {}, source)
        outputs = self.tape.outputs(sources)
        first = min(outputs, key=lambda one: (one.is_state, one.name not in live))
        return [first, *(one for one in outputs if one is not first)]

    def _last_outputs(self, outline: Outline) -> list[Output]:
        """Those of the last module that ended, named after it."""
        if self.last_call is None:
            return []
        outputs, path = self.last_call.outputs, outline.path_of(self.last_call.module)
        return [one._replace(name=f"{path}.{one.name}" if outputs[1:] else path) for one in outputs]

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == self.thread:
            self.tape.enter(module)

    def _leave(self, module: nn.Module, inputs: Any, returned: Any) -> Any:
        frame = self.tape.stack[-1]
        if threading.get_ident() != self.thread or frame.module is not module:
            return None
        x: Any = next(iter(inputs), None)
        if (error := sys.exc_info()[1]) and error is not self.raised[0]:
            self.raised = error, list(self.tape.stack)
            with internals.unrecorded():
                self.explanation = failures.explained(self.low, frame, x, error)
        if isinstance(module, nn.Identity) and self.low.is_live(returned) and x is returned:
            with internals.unrecorded():
                returned = self.results.passed_on("Identity", {}, returned)
        live = [
            pair for pair in forward.named_tensors(returned).items() if self.low.is_live(pair[1])
        ]
        shown = live[:1] + [
            pair for pair in live[1:] if not self.low.memory.value(pair[1]).optional
        ]
        self.tape.leave(self.tape.outputs({name: self.low.source(t) for name, t in shown}))
        self.last_call = frame if shown else self.last_call
        return returned


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
