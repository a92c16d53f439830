"""A torch module as an origin of graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from convcalc.errors import NoInput, SpecError
from convcalc.graph import Captured, Graph, Input
from convcalc.readers.ops.batch import Recording, with_free_batch
from convcalc.readers.origin import Overrides
from convcalc.readers.spec.reading import extended, model_settings
from convcalc.readers.spec.settings import shape_of
from convcalc.shapes import N, Shape

if TYPE_CHECKING:
    import torch

    from convcalc.readers.torch.example_call import ExampleCall


class Model:
    """`example` is the call that its script made, and `notes` say how it was found there."""

    def __init__(
        self,
        module: torch.nn.Module,
        name: str | None = None,
        example: ExampleCall | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        from convcalc.readers.torch.example_call import declared_call

        self.module, self.name = module, name or type(module).__name__
        self.example, self.notes = example or declared_call(module), notes
        # What `--model` puts around each run of the user's code.
        self.guarded: Callable[[Any], Any] = lambda function: function

    def graph(self, overrides: Overrides) -> Graph:
        """Records anew each time, because the sizes that `forward` computes hold for one input."""
        from convcalc.readers.torch.forward import positional_names

        overrides = self._with_example_inputs(overrides)
        names = [name for name in positional_names(self.module) if name not in overrides.forward]
        settings, scope = model_settings(overrides, names)
        forward = self.example.arguments_beside(settings.inputs) | dict(settings.forward)
        settings = settings._replace(
            name=self.name, frozen=True, forward=forward, assumptions=self.notes
        )
        as_called = overrides.input is None and overrides.size is None and overrides.train is None
        if as_called and self._fails_only_in_train_mode(settings):
            note = "the script calls it in train mode; after eval() it would fit"
            settings = settings._replace(train=True, assumptions=[*self.notes, note])
        if overrides.size is not None:
            size = shape_of(overrides.size, scope, "size")
            graph = self._for_size(settings, size, overrides.real_values)
        else:
            graph = self._for_inputs(settings, settings.inputs, overrides.real_values)
        return extended(graph, overrides, scope) if overrides.layers else graph

    def _with_example_inputs(self, overrides: Overrides) -> Overrides:
        """As many inputs as the script's change their shapes. Any others replace them."""
        own, given = self.example.inputs, overrides.input
        if not own or overrides.contract.keys() & {"input", "inputs"}:
            return overrides
        if isinstance(given, Mapping) and (
            len(given) != len(own) or not all(isinstance(key, int) or key in own for key in given)
        ):
            return overrides
        # Of several inputs, one is resized once a first recording has shown its layout.
        size = None if len(own) > 1 else overrides.size
        return overrides._replace(contract={**overrides.contract, "inputs": own}, size=size)

    def _fails_only_in_train_mode(self, settings: Graph) -> bool:
        """As BatchNorm does on a batch of one, which would end the script."""
        has_norms = any(hasattr(part, "running_mean") for part in self.module.modules())
        if not (self.example.training and has_norms and settings.input.example is not None):
            return False
        with suppress(SpecError):
            if self._record(settings._replace(train=True), False, settings.inputs).failed:
                return not self._record(settings, False, settings.inputs).failed
        return False

    def _record(self, settings: Graph, compute: bool, inputs: Sequence[Input]) -> Recording:
        from convcalc.readers.torch import forward
        from convcalc.readers.torch.runs import own_dtypes, record

        inputs = [
            one if getattr(one.example, "shape", None) == one.shape else one._replace(example=None)
            for one in inputs
        ]
        recording: Recording = self.guarded(record)(
            self.module, settings._replace(inputs=inputs), compute
        )
        captured = Captured(
            self.module,
            recording.graph.outputs if recording.whole else (),
            partial(self._for_inputs, settings),
            partial(self.guarded(forward.call), settings),
            own_dtypes(self.module, recording.dtypes) if settings.dtype else recording.dtypes,
        )
        return recording._replace(graph=recording.graph._replace(captured=captured))

    def _for_inputs(self, settings: Graph, inputs: Sequence[Input], compute: bool = False) -> Graph:
        missing = [one.name for one in inputs if one.shape is None]
        if missing and inputs[1:]:
            fix = f"give -i {' -i '.join(f'{one.name}=SHAPE' for one in inputs)}"
            raise NoInput(f"the input {missing[0]} has no shape", fix=fix)
        if missing:
            problem = "; ".join([f"there is no input shape for {self.name}", *self.notes])
            raise NoInput(
                problem, fix=f"give its shape, as in -i {self._likely_input()}, or --size"
            )
        record = partial(self._record, settings, compute)
        free = any(N in (one.shape or ()) for one in inputs)
        return with_free_batch(record, inputs) if free else record(inputs).graph

    def _likely_input(self) -> str:
        """With the first layer's channels, at a size that is usual for its rank."""
        from torch import nn

        from convcalc.readers.torch.forward import inputs_of_size

        layers = (one for one in self.module.modules() if list(one.parameters(recurse=False)))
        is_flat = isinstance(next(layers, None), nn.Linear)
        shape = inputs_of_size(self.module, () if is_flat else (128,), None)[0]
        if len(shape) == 4:
            shape = inputs_of_size(self.module, (224,), None)[0]
        return ",".join(map(str, shape))

    def _for_size(self, settings: Graph, size: Shape, compute: bool) -> Graph:
        """The first likely input that the model accepts, or else the likeliest."""
        from convcalc.readers.torch.forward import inputs_of_size, missing_inputs

        if missing := missing_inputs(self.module, settings):
            problem = (
                f"--size stands for one input, but {self.name} also takes {', '.join(missing)}"
            )
            raise SpecError(problem, fix="give the whole shape of each with -i, in place of --size")

        def attempt(shape: Shape) -> Recording:
            return self._record(settings, compute, settings.with_input(shape=shape).inputs)

        failures = []
        for shape in inputs_of_size(self.module, size, settings.input.layout):
            recording = attempt(shape)
            if recording.failed and (fewer := _before_unshuffle(recording.graph)):
                recording = attempt(fewer)
            if not recording.failed:
                return recording.graph
            failures.append(recording.graph)
        return failures[0]


def _before_unshuffle(graph: Graph) -> Shape | None:
    """The first layer's channels are not the input's if a pixel unshuffle multiplies them."""
    shape = graph.input.shape or ()
    first = next((node for node in graph.nodes if node.layer.name == "PixelUnshuffle"), None)
    if first is None or len(shape) != 4 or not isinstance(shape[1], int):
        return None
    channels, left = divmod(shape[1], first.args["downscale_factor"] ** 2)
    return None if left else (shape[0], channels, *shape[2:])
