"""What a verification found."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.shapes import shape_text

Progress = Callable[[str, int, int], None]  # the stage, steps done, steps in all or 0
RealShape = tuple[int, ...]


class LayerSizes(NamedTuple):
    """What is compared of one layer, with the real batch size in place of N."""

    output: RealShape
    states: Mapping[str, RealShape]
    params: int
    weights: Mapping[str, RealShape]

    def texts(self) -> dict[str, str]:
        return {
            "output": shape_text(self.output),
            **{f"state {name}": shape_text(sizes) for name, sizes in self.states.items()},
            "parameter count": f"{self.params:,}",
            **{name: shape_text(sizes) for name, sizes in self.weights.items()},
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "output": list(self.output),
            "state": {name: list(sizes) for name, sizes in self.states.items()},
            "params": self.params,
            "weights": {name: list(sizes) for name, sizes in self.weights.items()},
        }


class Compared(NamedTuple):
    """A layer that convcalc accepts. With neither `real` nor `error` it was not checked."""

    name: str
    type: str
    predicted: LayerSizes
    real: LayerSizes | None = None
    error: str | None = None  # what torch raised

    @property
    def agrees(self) -> bool | None:
        return self.real == self.predicted if self.real or self.error else None

    def differences(self, runtime: str = "torch") -> Iterator[str]:
        if self.error:
            yield f"convcalc accepts it, but {runtime} raises {self.error}"
        elif self.real and not self.agrees:
            ours, theirs = self.predicted.texts(), self.real.texts()
            for key in ours | theirs:
                predicted, real = ours.get(key, "none"), theirs.get(key, "none")
                if predicted != real:
                    yield f"{key}: predicted {predicted}, {runtime} gives {real}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "type": self.type,
            "agrees": self.agrees,
            "predicted": self.predicted.to_dict(),
            "real": self.real and self.real.to_dict(),
            "error": self.error,
        }


class Refused(NamedTuple):
    """The layer that convcalc rejects, and what torch made of it."""

    name: str
    type: str
    verdict: str  # confirmed, empty, quirk, unchecked or disagrees
    message: str


class FieldCheck(NamedTuple):
    """One figure of an output along an axis of an input. `agrees` is None if not measured."""

    figure: str
    predicted: str
    measured: str
    agrees: bool | None
    output: str
    input: str


class Measurement(NamedTuple):
    """What running the whole network showed of its field."""

    figures: list[FieldCheck]
    disagreements: list[tuple[str, str]]  # the layer's name, and what torch does there
    witnesses: list[str]  # outputs that were seen to read ahead
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "figures": [figure._asdict() for figure in self.figures],
            "disagreements": [{"layer": name, "message": why} for name, why in self.disagreements],
            "witnesses": self.witnesses,
            "notes": self.notes,
        }


class Verification(NamedTuple):
    version: str  # of the runtime
    inputs: Mapping[str, RealShape]
    train: bool
    layers: Sequence[Compared]
    params: tuple[int, int | None]  # in all, predicted and real; None if some were not counted
    rejection: Refused | None = None
    measurement: Measurement | None = None
    runtime: str = "torch"  # or onnxruntime

    @property
    def disagreements(self) -> list[tuple[str, str]]:
        """Each as the layer's name and a message."""
        found = [
            (layer.name, text) for layer in self.layers for text in layer.differences(self.runtime)
        ]
        predicted, real = self.params
        if not found and real not in (None, predicted):
            message = f"parameters in all: predicted {predicted:,}, torch gives {real:,}"
            found.append((self.layers[-1].name, message))
        if self.rejection and self.rejection.verdict == "disagrees":
            found.append((self.rejection.name, self.rejection.message))
        return found + list(self.measurement.disagreements if self.measurement else [])

    @property
    def agrees(self) -> bool:
        """Nothing that was checked differs; `unchecked` names the layers that were not."""
        return not self.disagreements

    @property
    def complete(self) -> bool:
        """Every layer was run and every figure of the field was measured, and all agree."""
        if self.rejection:
            measured = self.rejection.verdict == "confirmed"
        else:
            found = self.measurement
            measured = bool(found and not found.notes and all(f.agrees for f in found.figures))
        return self.agrees and measured and not self.unchecked

    @property
    def unchecked(self) -> list[str]:
        return [layer.name for layer in self.layers if layer.agrees is None]

    def to_dict(self) -> dict[str, Any]:
        return {
            "agrees": self.agrees,
            "complete": self.complete,
            "torch": None,
            self.runtime: self.version,
            "input": list(next(iter(self.inputs.values()))),
            "inputs": {name: list(sizes) for name, sizes in self.inputs.items()},
            "train": self.train,
            "disagreements": [
                {"layer": layer, "message": message} for layer, message in self.disagreements
            ],
            "unchecked": self.unchecked,
            "params": dict(zip(("predicted", "real"), self.params, strict=True)),
            "layers": [layer.to_dict() for layer in self.layers],
            "rejection": self.rejection and self.rejection._asdict(),
            "field": self.measurement and self.measurement.to_dict(),
        }
