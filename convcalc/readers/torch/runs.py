"""Running a model until one run has all that it needs, and making a recording of that run."""

from __future__ import annotations

import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from convcalc.dtypes import FLOATS
from convcalc.errors import Place, SpecError
from convcalc.graph import Graph, Output, TensorId, only_output
from convcalc.readers.ops import fallbacks
from convcalc.readers.ops.batch import Recording
from convcalc.readers.ops.log import LayerLog, LoggedLayer, ModuleCall, Rejected, WrongTypes
from convcalc.readers.torch import forward, internals, keras_models, usercode
from convcalc.readers.torch.devices import OnAvailableDevices
from convcalc.readers.torch.dispatch import NMS, FunctionWatcher, OperatorWatcher
from convcalc.readers.torch.dry_runs import cast_to
from convcalc.readers.torch.executor import RANDOM, SELECTION, Executor, Needs, Retry
from convcalc.readers.torch.lowering import Lowering
from convcalc.readers.torch.naming import Naming, layer_of
from convcalc.readers.torch.state import Generators, cast_weights, preserved, seed_generators
from convcalc.readers.torch.tensors import Unrecorded, meta_tensor, tensors_in
from convcalc.readers.torch.undrawn import draw
from convcalc.shapes import Shape, per_sample, shape_text


def record(model: nn.Module, settings: Graph, compute: bool) -> Recording:
    """Record the model on the inputs of `settings`, a graph with no layers and no free batch.

    A model that reads its input's values runs twice, to see whether sizes or costs follow them.
    """
    forward.check_arguments(model, settings)
    if keras_models.is_keras(model) and not model.built:
        # It makes its weights in its first call. If that fails, the recording says where.
        with suppress(Exception):
            forward.call(
                settings,
                model,
                [torch.zeros(per_sample(one.shape or ())) for one in settings.inputs],
            )
    recording, run = _with_accepted_dtype(model, settings, Needs(values=compute))
    read_by = run.low.read_by
    if not read_by:
        return recording
    # With random weights, a detector finds no box, or the most that it allows, in every run.
    selections = run.watcher.selections
    selects = NMS in selections or (selections and run.returned_nothing)
    if selects and (first_part := _before_selection(model, settings, run)):
        return first_part
    if recording.failed:
        return recording
    other, other_run = _complete_run(model, settings, run.needs._replace(other_values=True))
    if not other.failed and run.returned != other_run.returned:
        if first_part := _before_selection(model, settings, run):
            return first_part
        cause = "random numbers" if read_by == RANDOM else f"the input's values, through {read_by}"
        shapes = (", ".join(map(shape_text, one.returned)) or "empty" for one in (run, other_run))
        raise SpecError(
            f"the output's shape depends on {cause}: it was {' and then '.join(shapes)}",
            fix="name the part of the model before that step, such as its backbone",
        )
    if not other.failed and recording.shapes != other.shapes:
        note = "the sizes of some layers follow the input's values; these are those of one run"
        graph = recording.graph._replace(assumptions=[*recording.graph.assumptions, note])
        recording = recording._replace(graph=graph)
    same_work = run.low.log.macs == other_run.low.log.macs or other.failed
    if run.low.hidden_work or selections or not same_work:
        return _with_unknown_cost(recording, read_by)
    return recording


def own_dtypes(model: nn.Module, dtypes: Sequence[torch.dtype]) -> list[torch.dtype]:
    """What the model takes as it is, for inputs that were recorded with its weights cast."""
    return [_first_floats(model, None).dtype if one.is_floating_point else one for one in dtypes]


def _first_floats(model: nn.Module, default: str | None) -> Tensor:
    floats = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
    return next(floats, torch.empty(0, dtype=getattr(torch, default) if default else None))


def _before_selection(model: nn.Module, settings: Graph, run: Run) -> Recording | None:
    """The layers up to the step at which values first decide a size, if a module ends before it."""
    if run.low.read_by == RANDOM:
        return None
    recording, _ = _complete_run(model, settings, run.needs._replace(stop=True, values=False))
    graph = recording.graph
    if len(graph.outputs) < 2 or graph.outputs[-1].name != SELECTION:
        return None
    node = graph.nodes[graph.outputs[-1].tensor.node]
    boxes = NMS in run.watcher.selections or "boxes" in str(run.names)
    step = "selects boxes by their values" if boxes else "reads values of its input"
    note = (
        f"this covers the layers up to {node.name}, where the model {step}"
        + (f" ({node.place})" if node.place else "")
        + "; the size of its output depends on them"
    )
    graph = graph._replace(assumptions=[*graph.assumptions, note])
    return recording._replace(graph=graph, whole=False)


def _with_unknown_cost(recording: Recording, read_by: str) -> Recording:
    """Marks the cost as unknown at each row where values left torch."""
    free, unknown = fallbacks.opaque(read_by, fallbacks.FREE), fallbacks.opaque(read_by, None)
    nodes = [n._replace(layer=unknown) if n.layer is free else n for n in recording.graph.nodes]
    return recording._replace(graph=recording.graph._replace(nodes=nodes))


def _with_accepted_dtype(model: nn.Module, settings: Graph, needs: Needs) -> tuple[Recording, Run]:
    """Tries floats of the first weight's dtype, and if torch rejects them, the model's others."""
    first = _complete_run(model, settings, needs)
    if first[1].wrong_types and first[1].floats in first[1].dtypes:
        own = [tensor.dtype for tensor in chain(model.parameters(), model.buffers())]
        for dtype in dict.fromkeys([*own, torch.get_default_dtype()]):
            if dtype != first[1].floats and (dtype.is_floating_point or dtype.is_complex):
                recording, run = _complete_run(
                    model, settings, first[1].needs._replace(floats=dtype)
                )
                if not recording.failed:
                    return recording, run
    return first


def _complete_run(model: nn.Module, settings: Graph, needs: Needs) -> tuple[Recording, Run]:
    """Starts the model again, each time with what it turned out to need, until a run ends."""
    while True:
        with (
            preserved(model) as (running, undo),
            usercode.prints_to_stderr(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            if needs.values:
                draw(running.parameters())
            if settings.dtype:
                cast_weights(running, getattr(torch, settings.dtype), undo)
            run = Run(running, settings, undo, needs)
            if recording := run.recording():
                return recording, run
        needs = run.executor.wanted or needs


class Run:
    """One call of the model's forward, with the hooks that follow its modules."""

    def __init__(self, model: nn.Module, settings: Graph, undo: ExitStack, needs: Needs) -> None:
        self.model, self.settings, self.needs = model, settings, needs
        self.running_line = partial(usercode.place_of_call, sys._getframe(1), os.getcwd())
        shapes = [per_sample(one.shape or ()) for one in settings.inputs]
        self.log = LayerLog(shapes, settings.train, self._place)
        self.low = Lowering(self.log, model)
        first = _first_floats(model, settings.dtype)
        self.floats = needs.floats or first.dtype
        self.dtypes = [self._dtype(index) for index in range(len(settings.inputs))]
        self.executor = Executor(self.low, undo, first.device, needs)
        self.watcher = OperatorWatcher(self.executor)
        self.thread = threading.get_ident()
        # The last error that a module raised, and the calls that were open then.
        self.raised: tuple[BaseException | None, list[ModuleCall]] = None, []
        self.explanation: Rejected | None = None  # of that error, by the module that raised it
        self.wrong_types = self.returned_nothing = False
        self.names: list[str] = []  # of all that forward returned
        self.returned: list[Shape] = []  # their shapes
        self.last_call: ModuleCall | None = None  # the last that returned a live tensor
        if needs.random:
            self.executor.note_random_read()

    def _place(self) -> Place | None:
        return self.running_line() or usercode.place_of_building(self.log.stack[-1].module)

    def recording(self) -> Recording | None:
        """None if the model must run again, with `executor.wanted`."""
        executor, failure = self.executor, None
        try:
            outputs = self._forward()
        except (Exception, Retry, SystemExit) as error:
            failure = error
        if executor.refusal:
            raise executor.refusal
        if executor.wanted:
            return None
        naming = Naming(self.log, self.model, self.settings)
        if executor.stopped_at:
            outputs, failure = [*self._last_outputs(naming), executor.stopped_at], None
        if failure:
            if failure is self.raised[0]:
                self.log.stack = self.raised[1]
                if self.explanation:
                    failure, self.log.stack[-1].items = self.explanation, []
            self.wrong_types = isinstance(failure, WrongTypes)
            entry = _layer_at_fault(failure, forward.left_none(self.model, self.settings))
            outputs = only_output(
                self.log.append(entry._replace(place=entry.place or self._place()))
            )
        else:
            named = self.model.named_parameters()
            left = [(n, p) for n, p in named if id(p) not in self.low.counted]
            naming.add_unused({n: p for n, p in left if not nn.parameter.is_lazy(p) and p.numel()})
        floats = str(self.floats).removeprefix("torch.")
        graph = naming.graph(outputs)._replace(dtype=floats if floats in FLOATS else None)
        return Recording(graph, naming.shapes, executor.compute, self.dtypes)

    def _forward(self) -> list[Output]:
        seed_generators(int(self.needs.other_values))
        inputs = [self.executor.live("input", one, self._input(one)) for one in self.log.inputs]
        self.low.ledger.take_inputs(inputs)
        with (
            Generators(self.model) as generators,
            patch.object(threading, "excepthook", partial(self._on_thread, threading.excepthook)),
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            torch.no_grad(),
            internals.below_autograd(),
        ):
            args, kwargs = forward.arguments(self.model, self.settings, inputs)
            with FunctionWatcher(self.watcher), OnAvailableDevices(), self.watcher:
                self.model.train(self.settings.train)
                returned = self.model(*args, **kwargs)
            if generators.in_doubt():
                raise self.executor.retry()
            if generators.were_drawn_from() and not self.needs.random:
                raise self.executor.retry(random=True)
            outputs = self._outputs(returned)
            self.low.ledger.close()
            return outputs

    def _on_thread(self, usual: Any, failure: threading.ExceptHookArgs) -> None:
        """An error that ends another thread never reaches `forward`."""
        if isinstance(failure.exc_value, Unrecorded):
            self.executor.refuse("cannot record this model: it hands activations to another thread")
        else:
            usual(failure)

    def _dtype(self, index: int) -> torch.dtype:
        given = self.settings.inputs[index].dtype
        if given is None:
            return torch.long if index in self.needs.ids else self.floats
        dtype: torch.dtype = getattr(torch, given)
        return dtype

    def _input(self, tensor: TensorId) -> Tensor:
        executor = self.executor
        shape, dtype = per_sample(self.log.shapes[tensor]), self.dtypes[tensor.node]
        if not executor.compute:
            return meta_tensor(shape, dtype)
        executor.afford(shape)
        if executor.device.type == "meta":
            raise executor.refuse(
                "this model must run on real values, but it is on the meta device"
            )
        example, is_ids = self.settings.inputs[tensor.node].example, tensor.node in self.needs.ids
        values = forward.input_values(shape, dtype, example, is_ids, self.needs.other_values)
        return values.to(executor.device, dtype, copy=True)

    def _outputs(self, returned: Any) -> list[Output]:
        """In forward's order, but led by the first that is live and no state."""
        forward.refuse_hidden_outputs(returned)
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
            if source in self.log.inputs:
                sources[name] = self.log.add("Identity", {}, source)
        states = self.log.states_among({name: sources[name] for name in live})
        outputs = [Output(name, source, name in states) for name, source in sources.items()]
        first = min(outputs, key=lambda one: (one.is_state, one.name not in live))
        return [first, *(one for one in outputs if one is not first)]

    def _last_outputs(self, naming: Naming) -> list[Output]:
        """Those of the last module that ended, named after it."""
        if self.last_call is None:
            return []
        outputs, path = self.last_call.outputs, naming.path_of(self.last_call.module)
        return [one._replace(name=f"{path}.{one.name}" if outputs[1:] else path) for one in outputs]

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == self.thread:
            # Rows that a write has left waiting belong to the caller.
            for tensor in filter(self.low.is_live, tensors_in(inputs)):
                if not (value := self.low.tracker.value(tensor)).optional:
                    self.low.tracker.content(value)()
            self.log.enter(module)

    def _leave(self, module: nn.Module, inputs: Any, returned: Any) -> Any:
        call = self.log.stack[-1]
        if threading.get_ident() != self.thread or call.module is not module:
            return None
        x: Any = next(iter(inputs), None)
        if (error := sys.exc_info()[1]) and error is not self.raised[0]:
            self.raised = error, list(self.log.stack)
            with internals.unrecorded():
                self.explanation = _explained(self.low, call, x, error)
        if isinstance(module, nn.Identity) and self.low.is_live(returned) and x is returned:
            with internals.unrecorded():
                returned = self.executor.passed_on("Identity", {}, returned)
        shown: dict[str, TensorId] = {}
        for name, tensor in forward.named_tensors(returned).items():
            if self.low.is_live(tensor) and not (shown and self.low.tracker.value(tensor).optional):
                shown[name] = self.low.source(tensor)
        states = self.log.states_among(shown)
        self.log.leave([Output(name, source, name in states) for name, source in shown.items()])
        self.last_call = call if shown else self.last_call
        return returned


# What torch, and a model's own checks and arithmetic, raise for an input of the wrong size.
_MISFITS = (RuntimeError, ValueError, AssertionError, IndexError, ZeroDivisionError)
_NEVER_MISFITS = (NotImplementedError, RecursionError)


def _layer_at_fault(error: BaseException, left_none: list[str]) -> LoggedLayer:
    """Raises SpecError if it is the recording that failed, and not the model."""
    place, message = usercode.place_of_error(error), usercode.message_of(error)
    if isinstance(error, Rejected):
        return error.entry
    if isinstance(error, SpecError):
        raise error.at(place)
    if re.search("data is not allocated|data pointer", message):
        problem = "cannot record this model: compiled code reads a tensor's memory directly"
        fix = "register that code as an operator, with torch.library.custom_op"
        raise SpecError(problem, place, fix) from error
    files = {
        str(one.f_globals.get("__name__")) for one, _ in traceback.walk_tb(error.__traceback__)
    }
    if "NestedTensor" in message or any(name.startswith("torch.nested") for name in files):
        fix = "pad them to one size, and give a mask"
        raise SpecError("cannot record this model: it uses nested tensors", place, fix) from error
    if "torch._functorch.vmap" in files:
        fix = "write that step with a batch axis, or as a loop"
        raise SpecError("cannot record this model: it calls torch.vmap", place, fix) from error
    if isinstance(error, Unrecorded):
        raise SpecError(f"cannot record this model: {message}", place) from error
    layer = fallbacks.failing(type(error).__name__, message, forward.fix_for(message, left_none))
    misfit = isinstance(error, _MISFITS) and not isinstance(error, _NEVER_MISFITS)
    return LoggedLayer(layer, {}, (), "error", place, misfit=misfit)


def _explained(low: Lowering, call: ModuleCall, x: Any, error: BaseException) -> Rejected | None:
    """A spec's message and fix for an error in a torch.nn layer, if its settings explain it.

    Many layers check their input in Python, before any operation shows what they were to do.
    """
    module = call.module
    kind: type = type(module)
    layer = layer_of(kind)
    if not layer or layer.inputs != (1, 1) or not low.is_live(x) or x.numel() == 0:
        return None
    if isinstance(error, SpecError | Unrecorded) or not isinstance(error, Exception):
        return None
    if isinstance(error, Rejected) and error.entry.layer is layer and not call.items:
        return None  # it already comes from the layer's rule, with the arguments that really ran
    settings = {p.name: getattr(module, p.name) for p in layer.params if hasattr(module, p.name)}
    settings = {n: v for n, v in settings.items() if n not in ("bias", "kdim", "vdim")}
    try:
        low.log.draft(layer, settings, low.source(x))
    except Rejected as rejected:
        return rejected if rejected.certain else None
    weight: Tensor | None = next(module.parameters(), None)
    if weight is None or weight.dtype == x.dtype or layer.looks_up_ids:
        return None
    problem = f"got {x.dtype}, but its weights are {weight.dtype}"
    return low.log.wrong_types(
        layer.name, problem, f"convert its input with {cast_to(weight.dtype)}"
    )
